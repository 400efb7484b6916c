//! What `shuntly top` is fed: sampled requests, added up by key, prefix, route, client and server.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::lines::cut;
use super::{Finished, Line, client_name};
use crate::meter::{Family, Outcome};

/// A table that reaches this many rows forgets the half with the fewest requests.
pub const MOST_ROWS: usize = 1024;
const MOST_LARGEST: usize = 10;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub requests: u64,
    pub hits: u64,
    pub misses: u64,
    pub errors: u64,
    pub bytes: u64,
    pub micros: u64,
    pub most_micros: u64,
}

impl Counts {
    fn of(request: &Finished<'_>, weight: u64) -> Self {
        let count = |outcome| weight * u64::from(request.outcome == outcome);
        Self {
            requests: weight,
            hits: count(Outcome::Hit),
            misses: count(Outcome::Miss),
            errors: count(Outcome::Error),
            bytes: weight * request.size as u64,
            micros: weight * request.micros,
            most_micros: request.micros,
        }
    }

    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.hits += other.hits;
        self.misses += other.misses;
        self.errors += other.errors;
        self.bytes += other.bytes;
        self.micros += other.micros;
        self.most_micros = self.most_micros.max(other.most_micros);
    }
}

/// Each row has its name, and lies under a hash of what it counts.
#[derive(Default)]
pub struct Table(HashMap<u64, (Vec<u8>, Counts)>);

impl Table {
    fn add(&mut self, id: u64, name: impl FnOnce() -> Vec<u8>, counts: &Counts) {
        self.0.entry(id).or_insert_with(|| (name(), Counts::default())).1.add(counts);
        if self.0.len() == MOST_ROWS {
            let mut ranks = Vec::from_iter(self.0.iter().map(|(id, row)| (row.1.requests, *id)));
            let median = *ranks.select_nth_unstable(MOST_ROWS / 2).1;
            self.0.retain(|id, row| (row.1.requests, *id) >= median);
        }
    }

    fn add_named(&mut self, name: &[u8], counts: &Counts) {
        self.add(id_of(name), || name.into(), counts);
    }

    fn absorb(&mut self, other: Self) {
        for (id, (name, counts)) in other.0 {
            self.0.entry(id).or_insert((name, Counts::default())).1.add(&counts);
        }
    }

    /// Every row, highest first.
    pub fn ranked(self, by: impl Fn(&Counts) -> u64) -> Vec<(Vec<u8>, Counts)> {
        let mut rows = Vec::from_iter(self.0.into_values());
        rows.sort_unstable_by(|a, b| (by(&b.1), &a.0).cmp(&(by(&a.1), &b.0)));
        rows
    }
}

fn id_of(thing: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(thing)
}

/// A key up to its first colon, or else up to the first other mark that people set words apart by.
pub fn prefix_of(key: &[u8]) -> &[u8] {
    let mark = || key.iter().skip(1).position(|byte| b"_-./|".contains(byte)).map(|at| at + 1);
    &key[..memchr::memchr(b':', key).or_else(mark).map_or(0, |at| at + 1)]
}

#[derive(Default)]
pub struct Tally {
    pub total: Counts,
    pub keys: Table,
    pub prefixes: Table,
    pub routes: Table,
    /// By IP address, since connections come and go.
    pub clients: Table,
    pub servers: Table,
    /// One request for each key, largest first.
    pub largest: Vec<Line>,
}

impl Tally {
    pub(super) fn add(&mut self, request: &Finished<'_>, weight: u64) {
        let (counts, key) = (&Counts::of(request, weight), cut(request.key));
        self.total.add(counts);
        self.keys.add(request.key.hash(), || key.into(), counts);
        self.prefixes.add_named(prefix_of(key), counts);
        request.route.inspect(|route| self.routes.add_named(route.as_bytes(), counts));
        request.server.inspect(|server| self.servers.add_named(server.as_bytes(), counts));
        let ip = request.client.map(|client| client.ip());
        self.clients.add(id_of(ip), || client_name(ip).into(), counts);
        if self.is_among_largest(key, request.size) {
            self.rank(Line::of(request));
        }
    }

    /// A read does not displace the write of its value, which names the client to blame.
    fn is_among_largest(&self, key: &[u8], size: usize) -> bool {
        size > self.largest.get(MOST_LARGEST - 1).map_or(0, |last| last.size)
            && !self.largest.iter().any(|line| line.size >= size && line.key == key)
    }

    fn rank(&mut self, line: Line) {
        self.largest.retain(|other| other.key != line.key);
        self.largest.push(line);
        self.largest.sort_by_key(|line| Reverse(line.size));
        self.largest.truncate(MOST_LARGEST);
    }
}

/// One tally for each worker, so that they do not contend.
#[derive(Default)]
pub struct Tallies(Family<Mutex<Tally>>);

impl Tallies {
    pub(super) fn own(&self) -> Arc<Mutex<Tally>> {
        self.0.get("")
    }

    /// All that has been counted since the last call.
    pub fn take(&self) -> Tally {
        let taken = self.0.sum(|tally, all: &mut Vec<Tally>| {
            all.push(std::mem::take(&mut tally.lock()));
        });
        let (mut sum, mut largest) = (Tally::default(), Vec::new());
        for tally in taken.into_values().flatten() {
            sum.total.add(&tally.total);
            sum.keys.absorb(tally.keys);
            sum.prefixes.absorb(tally.prefixes);
            sum.routes.absorb(tally.routes);
            sum.clients.absorb(tally.clients);
            sum.servers.absorb(tally.servers);
            largest.extend(tally.largest);
        }
        largest.sort_by_key(|line| line.at.0);
        for line in largest {
            if sum.is_among_largest(&line.key, line.size) {
                sum.rank(line);
            }
        }
        sum
    }
}
