//! The tap on finished requests, which feeds the slow log, `shuntly watch` and `shuntly top`.
//!
//! Each worker has a [`Tap`]. It is closed while there is no slow log and no watcher, and a request
//! then pays one branch for it. It never sees a value, and never waits for a watcher.

mod lines;
mod sample;
mod tally;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use lines::{Filter, Line, Lines};
use parking_lot::Mutex;
pub use tally::{Counts, Tallies, Tally};

use self::sample::Sample;
use super::{Counter, Mask, Meters, Outcome};
use crate::clock::Time;
use crate::logging::limited;
use crate::protocol::{Command, Key};

pub const MOST_WATCHERS: usize = 8;

/// A request that has its reply.
pub struct Finished<'a> {
    pub at: Time,
    /// `None` on a Unix socket.
    pub client: Option<SocketAddr>,
    pub listener: &'a str,
    pub command: Command,
    pub key: &'a Key,
    /// Of the value that it wrote or found.
    pub size: usize,
    /// `None` if it was refused before it was routed.
    pub route: Option<&'a str>,
    /// The one that it waited for longest.
    pub server: Option<&'a str>,
    pub outcome: Outcome,
    /// Why it failed, in the proxy's words, since a server's or a script's could hold a key.
    pub cause: Option<&'static str>,
    pub micros: u64,
}

/// A client as an operator sees it.
pub fn client_name(client: Option<impl ToString>) -> String {
    client.map_or("unix".into(), |it| it.to_string())
}

#[derive(Clone)]
pub enum Watcher {
    Lines(Arc<Lines>),
    Tallies(Arc<Tallies>),
}

#[derive(Default)]
pub struct Watchers {
    /// Rises with each change of the list.
    version: AtomicU64,
    /// Each with the version at which it came.
    list: Mutex<Vec<(u64, Watcher)>>,
}

/// A watcher is fed until this is dropped.
pub struct Watching(Arc<Watchers>, u64);

impl Watchers {
    /// `None` if there are too many.
    pub fn add(self: &Arc<Self>, watcher: Watcher) -> Option<Watching> {
        let mut list = self.list.lock();
        (list.len() < MOST_WATCHERS).then(|| {
            let version = self.version.fetch_add(1, Relaxed);
            list.push((version, watcher));
            Watching(self.clone(), version)
        })
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        let mut list = self.0.list.lock();
        list.retain(|(version, _)| *version != self.1);
        self.0.version.fetch_add(1, Relaxed);
    }
}

/// One worker's share of each watcher.
#[derive(Default)]
struct Outlets {
    /// Each with this worker's count of the lines that it has lost.
    lines: Vec<(Arc<Lines>, Arc<Counter>)>,
    tallies: Vec<Arc<Mutex<Tally>>>,
}

pub struct Tap {
    watchers: Arc<Watchers>,
    mask: Arc<Mask>,
    outlets: RefCell<Outlets>,
    /// The version of the watchers that the outlets are for, and the last at which there were none.
    version: Cell<u64>,
    unwatched: Cell<u64>,
    /// From how many microseconds on a request is wanted: by the log, by some `watch`, by either.
    slow_from: Cell<u64>,
    watched_from: Cell<u64>,
    wanted_from: Cell<u64>,
    is_sampling: Cell<bool>,
    sample: Sample,
}

impl Tap {
    pub fn new(meters: &Meters, seed: u64) -> Self {
        Self {
            watchers: meters.watchers.clone(),
            mask: meters.mask.clone(),
            outlets: RefCell::default(),
            version: Cell::new(0),
            unwatched: Cell::new(0),
            slow_from: Cell::new(u64::MAX),
            watched_from: Cell::new(u64::MAX),
            wanted_from: Cell::new(u64::MAX),
            is_sampling: Cell::new(false),
            sample: Sample::new(seed),
        }
    }

    /// Readies it for a batch of requests, unless nobody wants them. `slow` is the log's setting.
    #[inline]
    pub fn open(&self, slow: Option<Duration>, now: Time) -> Option<&Self> {
        let version = self.watchers.version.load(Relaxed);
        (version != self.unwatched.get() || slow.is_some()).then(|| self.ready(version, slow, now))
    }

    #[inline(never)]
    fn ready(&self, version: u64, slow: Option<Duration>, now: Time) -> &Self {
        if self.version.replace(version) != version {
            self.connect();
        }
        self.slow_from.set(slow.map_or(u64::MAX, |slow| slow.as_micros() as u64 + 1));
        self.wanted_from.set(self.slow_from.get().min(self.watched_from.get()));
        self.sample.keep_time(now);
        self
    }

    #[cold]
    fn connect(&self) {
        let (list, mut outlets) = (self.watchers.list.lock().clone(), Outlets::default());
        for (_, watcher) in &list {
            match watcher {
                Watcher::Lines(lines) => outlets.lines.push((lines.clone(), lines.own_losses())),
                Watcher::Tallies(tallies) => outlets.tallies.push(tallies.own()),
            }
        }
        if list.is_empty() {
            self.unwatched.set(self.version.get());
        }
        let least = outlets.lines.iter().map(|(lines, _)| lines.filter.min_micros).min();
        self.watched_from.set(least.unwrap_or(u64::MAX));
        self.is_sampling.set(!outlets.tallies.is_empty());
        self.sample.restart();
        self.outlets.replace(outlets);
    }

    /// Takes a request. The first three arguments tell whether it is worth describing.
    #[inline(always)]
    pub fn pass<'a>(
        &self,
        size: usize,
        outcome: Outcome,
        micros: u64,
        describe: impl FnOnce() -> Finished<'a>,
    ) {
        let weight = if self.is_sampling.get() { self.sample.weigh(size, outcome) } else { 0 };
        if weight > 0 || micros >= self.wanted_from.get() {
            self.deliver(&describe(), weight);
        }
    }

    #[inline(never)]
    fn deliver(&self, request: &Finished<'_>, weight: u32) {
        if request.micros >= self.slow_from.get() {
            limited!(
                warn,
                command = request.command.name(),
                key = self.mask.show(request.key),
                listener = request.listener,
                client = client_name(request.client),
                server = request.server,
                size = request.size,
                result = request.outcome.name(),
                millis = request.micros / 1000,
                "slow request"
            );
        }
        let outlets = self.outlets.borrow();
        outlets.lines.iter().for_each(|(lines, lost)| lines.offer(request, &self.mask, lost));
        if weight > 0 {
            outlets.tallies.iter().for_each(|tally| tally.lock().add(request, weight.into()));
        }
    }
}

#[cfg(test)]
mod tests;
