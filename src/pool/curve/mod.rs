//! The hit ratio that a pool would have with more or less memory: its miss-ratio curve.
//!
//! Keys are sampled by their hash, as in SHARDS (Waldspurger et al., FAST 2015), so that every
//! request for a sampled key is seen. Neither memcached nor the store evicts by plain LRU, so one
//! stack of distances would not do: each size of memory has a [`Miniature`] of the cache.
//!
//! A miniature counts only the reads on which it differs from the real pool, whose own hits are
//! known exactly. So it hardly matters whether the few hottest keys are in the sample.

mod access;
mod eviction;
mod miniature;
mod model;
mod queues;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use self::access::{Access, Kind};
use self::miniature::Miniature;
use self::model::Model;
use crate::clock::{Clock, Time};
use crate::meter::{Outcome, Reading};
use crate::protocol::{Key, Reply, Request, exptime};
use crate::store::Settings;

/// At most one key in 16 is sampled.
const WIDEST: u32 = 1 << 28;
/// Past this many samples in a second, half as many keys are sampled.
const MOST_SAMPLES: u32 = 5_000;
/// After this long at under a quarter of that, twice as many are.
const CALM_SECONDS: u32 = 60;
const HALF_LIFE_SECONDS: f64 = 60.0;
/// A point rests on at least the first number of sampled reads, and keeps the second however old.
const FEWEST_READS: f64 = 200.0;
const ENOUGH_READS: f64 = 4000.0;

pub struct Curve {
    /// Keys whose [`place`] is below this are sampled. It is all that other requests read.
    bound: AtomicU32,
    /// In a box, so that taking the lock does not take `bound` out of other cores' caches.
    ladder: Box<Mutex<Ladder>>,
}

/// What is predicted for one size of memory.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub memory_bytes: u64,
    /// All the reads so far that missed and would have hit, and the reverse.
    pub gained: u64,
    pub lost: u64,
    /// Of recent reads. `None` while the sample is too small to tell.
    pub hit_ratio: Option<f64>,
    /// What the same reads had with the memory that there is.
    pub actual_hit_ratio: f64,
}

/// Sums in which old reads count for less.
#[derive(Clone, Copy, Default)]
struct Window {
    reads: f64,
    hits: f64,
    surplus: f64,
    sampled: f64,
}

#[derive(Clone)]
struct Rung {
    miniature: Miniature,
    recent: Window,
    /// Its gained less its lost hits at the last reading.
    surplus: f64,
}

struct Ladder {
    model: Model,
    /// Each has twice the memory of the one before. The last has never been full, so it stands
    /// for all larger sizes too.
    rungs: Vec<Rung>,
    /// The highest bound that the budget of samples allows.
    ceiling: u32,
    second: u32,
    samples: u32,
    busy_at: u32,
    flush_at: Option<u32>,
    /// The latest length that was told. It stands in where a read asks for no value.
    len: usize,
    /// The pool's hits and reads at the last reading, and its time.
    last: (u64, u64, Time),
}

/// The multiplication keeps the sample apart from placement, which uses the same hash.
#[inline]
fn place(key: &Key) -> u32 {
    (key.hash().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

impl Curve {
    /// For an embedded store with these settings, or else for memcached servers.
    pub fn new(store: Option<&Settings>) -> Self {
        let model = Model::of(store);
        let miniature = Miniature::new(model, WIDEST);
        let ladder = Ladder {
            model,
            rungs: vec![Rung { miniature, recent: Window::default(), surplus: 0.0 }],
            ceiling: WIDEST,
            second: 0,
            samples: 0,
            busy_at: 0,
            flush_at: None,
            len: 0,
            last: Default::default(),
        };
        Self { bound: WIDEST.into(), ladder: Box::new(ladder.into()) }
    }

    /// One that samples nothing, for requests that are no client's.
    pub fn blind() -> Self {
        Self { bound: 0.into(), ..Self::new(None) }
    }

    #[inline]
    pub fn samples(&self, key: &Key) -> bool {
        place(key) < self.bound.load(Relaxed)
    }

    /// Takes in an exchange on a sampled key. `server` tells the key's copies apart.
    #[inline(never)]
    pub fn record(&self, request: &Request, reply: &Reply, server: u64, clock: &Clock) {
        let access = Access::of(request, reply, server, clock);
        let ladder = &mut *self.ladder.lock();
        if ladder.pace(access.now) {
            let bounds = ladder.rungs.iter().map(|rung| rung.miniature.bound());
            self.bound.store(bounds.fold(0, u32::max), Relaxed);
        }
        ladder.apply(&access);
    }

    /// Notes a `flush_all`.
    pub fn flush(&self, delay: i32, clock: &Clock) {
        let seconds = exptime::remaining(delay, || clock.unix_seconds()).unwrap_or(0);
        self.ladder.lock().flush_at = Some(clock.now().seconds().saturating_add(seconds));
    }

    /// The curve, smallest memory first. `pool` is all that the pool's meter has counted.
    pub fn read(&self, pool: &Reading, now: Time) -> Vec<Point> {
        let [hits, misses] = [Outcome::Hit, Outcome::Miss].map(|it| pool.count(it));
        let ladder = &mut *self.ladder.lock();
        ladder.age(hits, hits + misses, now);
        let mut best = 0.0;
        let mut points =
            Vec::from_iter(ladder.rungs.iter().map(|Rung { miniature, recent, .. }| {
                let is_known = recent.sampled >= FEWEST_READS && miniature.is_telling();
                // A dip would be noise, since each point has a sample of its own.
                let hit_ratio = is_known.then(|| {
                    best = ((recent.hits + recent.surplus) / recent.reads).clamp(best, 1.0);
                    best
                });
                let (gained, lost) = (miniature.gained as u64, miniature.lost as u64);
                let actual_hit_ratio = recent.hits / recent.reads;
                Point { memory_bytes: miniature.memory, gained, lost, hit_ratio, actual_hit_ratio }
            }));
        while let Some(&last) = points.last().filter(|it| it.memory_bytes < ladder.model.shown()) {
            points.push(Point { memory_bytes: 2 * last.memory_bytes, ..last });
        }
        points
    }
}

impl Ladder {
    /// Counts a sample against the budget. Returns whether bounds may have changed.
    fn pace(&mut self, now: u32) -> bool {
        self.samples += 1;
        if self.samples > MOST_SAMPLES / 4 {
            self.busy_at = now;
        }
        if self.samples > MOST_SAMPLES {
            self.ceiling = (self.ceiling / 2).max(1);
        } else if now <= self.second {
            return false;
        } else if now >= self.busy_at + CALM_SECONDS {
            (self.ceiling, self.busy_at) = ((2 * self.ceiling).min(WIDEST), now);
        }
        (self.second, self.samples) = (now, 0);
        self.rungs.iter_mut().for_each(|rung| rung.miniature.tidy(self.ceiling, now));
        true
    }

    fn apply(&mut self, access: &Access) {
        if self.flush_at.take_if(|at| *at <= access.now).is_some() {
            self.rungs.iter_mut().for_each(|rung| rung.miniature.flush());
        }
        if access.len > 0 && access.kind != Kind::Grow {
            self.len = access.len;
        }
        let bytes = self.model.footprint(self.len);
        while let Some(top) = self.rungs.last()
            && top.miniature.would_evict(access, bytes)
            && top.miniature.memory < *self.model.sizes().end()
        {
            let mut larger = top.clone();
            larger.miniature.memory *= 2;
            self.rungs.push(larger);
        }
        self.rungs.iter_mut().for_each(|rung| rung.miniature.apply(access, bytes));
    }

    /// Adds the reads since the last reading to each rung's window.
    fn age(&mut self, hits: u64, reads: u64, now: Time) {
        let (hits_then, reads_then, then) = self.last;
        // Another reader has overtaken this one.
        if reads < reads_then || hits < hits_then {
            return;
        }
        self.last = (hits, reads, now);
        let (hits, reads) = ((hits - hits_then) as f64, (reads - reads_then) as f64);
        let fading = 0.5f64.powf(now.micros_since(then) as f64 / 1e6 / HALF_LIFE_SECONDS);
        for Rung { miniature, recent, surplus } in &mut self.rungs {
            let sampled = reads * miniature.share();
            let kept = ((ENOUGH_READS - sampled) / recent.sampled.max(1.0)).clamp(fading, 1.0);
            let before = std::mem::replace(surplus, miniature.gained - miniature.lost);
            *recent = Window {
                reads: kept * recent.reads + reads,
                hits: kept * recent.hits + hits,
                surplus: kept * recent.surplus + *surplus - before,
                sampled: kept * recent.sampled + sampled,
            };
        }
    }
}
