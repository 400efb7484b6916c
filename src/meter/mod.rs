//! What the data path counts. Each thread writes its own counters; readers add them up.

mod events;
mod family;
mod fold;
mod hot;
mod mask;
mod reading;
pub mod tap;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub use events::Event;
pub use family::Family;
pub use hot::{Sampler, Stride};
pub use mask::Mask;
pub use reading::Reading;

use crate::protocol::{Command, Reply, Request, Status};

/// Upper bounds of the latency buckets. One more bucket takes the rest.
pub const BUCKET_MICROS: [u64; 14] = [
    50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000,
    2_500_000,
];

/// The bucket of each multiple of the first bound, which divides all the others.
const USUAL_BUCKETS: [u8; 256] = {
    let (mut table, mut index) = ([0; _], 0);
    while index < table.len() {
        table[index] = bucket(index as u64 * BUCKET_MICROS[0]) as u8;
        index += 1;
    }
    table
};

#[inline(never)]
const fn bucket(micros: u64) -> usize {
    let mut index = 0;
    while index < BUCKET_MICROS.len() && micros > BUCKET_MICROS[index] {
        index += 1;
    }
    index
}

/// All that one proxy counts.
#[derive(Default)]
pub struct Meters {
    /// By the prefix that matched, or `default`.
    pub routes: Family<Meter>,
    /// Which of them `/metrics` shows by name.
    pub fold: parking_lot::Mutex<fold::Fold>,
    pub pools: Family<Meter>,
    /// The replies of remote servers, by address. Only `SERVER_ERROR` is an error here.
    pub servers: Family<Meter>,
    /// Requests through each node of the route tree, by its number.
    pub nodes: Family<Counter>,
    /// The counters that scripts name.
    pub scripted: Family<Counter>,
    pub workers: Family<Totals>,
    pub hot_keys: Sampler,
    pub watchers: Arc<tap::Watchers>,
    pub mask: Arc<Mask>,
    events: [AtomicU64; Event::ALL.len()],
}

impl Meters {
    pub fn count(&self, event: Event) {
        self.events[event as usize].fetch_add(1, Relaxed);
    }

    pub fn total(&self, event: Event) -> u64 {
        self.events[event as usize].load(Relaxed)
    }

    /// This thread's meter of the route with this label.
    pub fn route(&self, label: &str) -> Arc<Meter> {
        let meter = self.routes.get(label);
        meter.route.get_or_init(|| label.into());
        meter
    }

    /// Forgets the series that no route tree holds any more.
    pub fn prune(&self) {
        [&self.routes, &self.pools, &self.servers].into_iter().for_each(Family::prune);
        [&self.nodes, &self.scripted].into_iter().for_each(Family::prune);
    }
}

/// A counter that one thread writes, which needs no locked instruction.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn add_to(&self, sum: &mut u64) {
        *sum += self.get();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Hit,
    Miss,
    Ok,
    NotFound,
    NotStored,
    Exists,
    Error,
}

impl Outcome {
    pub const ALL: [(Self, &str); 7] = [
        (Self::Hit, "hit"),
        (Self::Miss, "miss"),
        (Self::Ok, "ok"),
        (Self::NotFound, "not_found"),
        (Self::NotStored, "not_stored"),
        (Self::Exists, "exists"),
        (Self::Error, "error"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    #[inline]
    pub fn of(request: &Request, reply: &Reply) -> Self {
        match (reply.status, request.command.retrieves()) {
            (Status::Ok, true) => Self::Hit,
            (Status::Miss, true) => Self::Miss,
            (Status::Ok, false) => Self::Ok,
            (Status::Miss, false) => Self::NotFound,
            (Status::NotStored, _) => Self::NotStored,
            (Status::Exists, _) => Self::Exists,
            _ => Self::Error,
        }
    }
}

/// Outcomes and latency of a route, a pool or a server.
#[derive(Default)]
pub struct Meter {
    outcomes: [Counter; Outcome::ALL.len()],
    buckets: [Counter; BUCKET_MICROS.len() + 1],
    micros: Counter,
    route: OnceLock<Box<str>>,
}

impl Meter {
    /// Its label, if it is a route's.
    pub fn route(&self) -> Option<&str> {
        self.route.get().map(|label| &**label)
    }

    #[inline]
    pub fn record(&self, outcome: Outcome, micros: u64) {
        self.time(1, micros);
        self.count(outcome);
    }

    #[inline]
    pub fn count(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].add(1);
    }

    /// So many requests took this long each.
    #[inline]
    pub fn time(&self, requests: u64, micros: u64) {
        const STEP: u32 = BUCKET_MICROS[0] as u32;
        #[allow(clippy::manual_div_ceil)]
        let index = match micros <= 255 * BUCKET_MICROS[0] {
            // In 32 bits, and rounded up by hand, the division is one multiplication.
            true => USUAL_BUCKETS[usize::from(((micros as u32 + STEP - 1) / STEP) as u8)].into(),
            false => bucket(micros),
        };
        self.buckets[index].add(requests);
        self.micros.add(requests * micros);
    }

    pub fn add_to(&self, reading: &mut Reading) {
        add_all(&mut reading.outcomes, &self.outcomes);
        add_all(&mut reading.buckets, &self.buckets);
        reading.micros += self.micros.get();
    }
}

/// One worker's traffic with its clients.
#[derive(Default)]
pub struct Totals {
    pub requests: [[Counter; Outcome::ALL.len()]; Command::ALL.len()],
    pub bytes_read: Counter,
    pub bytes_written: Counter,
    pub opened: Counter,
    pub closed: Counter,
}

/// [`Totals`] summed over the workers.
#[derive(Default)]
pub struct Traffic {
    pub requests: [[u64; Outcome::ALL.len()]; Command::ALL.len()],
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub opened: u64,
    pub open: u64,
}

impl Traffic {
    pub fn read(meters: &Meters) -> Self {
        let sums = meters.workers.sum(|worker, sum: &mut Self| {
            sum.requests.iter_mut().zip(&worker.requests).for_each(|(to, from)| add_all(to, from));
            sum.bytes_read += worker.bytes_read.get();
            sum.bytes_written += worker.bytes_written.get();
            sum.opened += worker.opened.get();
            sum.open += worker.opened.get().saturating_sub(worker.closed.get());
        });
        sums.into_values().next().unwrap_or_default()
    }

    /// How many of these commands came to one of these outcomes, or to any if none is given.
    pub fn count(&self, commands: &[Command], outcomes: &[Outcome]) -> u64 {
        let wanted = |outcome: &Outcome| outcomes.is_empty() || outcomes.contains(outcome);
        let of = |&command: &Command| -> u64 {
            let counts = Outcome::ALL.iter().zip(self.requests[command as usize]);
            counts.filter(|((outcome, _), _)| wanted(outcome)).map(|(_, count)| count).sum()
        };
        commands.iter().map(of).sum()
    }
}

fn add_all(sums: &mut [u64], counters: &[Counter]) {
    sums.iter_mut().zip(counters).for_each(|(sum, counter)| counter.add_to(sum));
}

#[test]
fn a_latency_falls_in_the_first_bucket_that_holds_it() {
    for micros in (0..20_000).chain([2_500_000, 2_500_001]) {
        let meter = Meter::default();
        meter.time(1, micros);
        let wanted = BUCKET_MICROS.iter().filter(|&&bound| bound < micros).count();
        assert_eq!(meter.buckets[wanted].get(), 1, "{micros}");
    }
}
