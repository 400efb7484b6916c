//! Turns the servers' counts into figures of the last few seconds, and finds the servers that are
//! slow. It runs on the control thread, so that workers only count.

mod peers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;

pub(super) use self::peers::LEAST_LAG;
use self::peers::Latency;
pub use self::peers::{Hedge, Peers};
use super::link::STALL;
use super::{Health, Host, ServerId};
use crate::clock::Time;
use crate::meter::{Meter, Outcome, Reading};

/// [`Recent`] covers from one to two of these.
const SPAN: Duration = Duration::from_secs(5);

/// What a server has done lately. A figure of nothing, such as a ratio of no reads, is `None`.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Recent {
    pub requests_per_second: f64,
    pub errors_per_second: f64,
    pub error_replies_per_second: f64,
    pub hit_ratio: Option<f64>,
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
}

/// A server's counts at one time.
#[derive(Clone, Default)]
struct Mark {
    at: Time,
    replies: Reading,
    errors: u64,
    stalls: u64,
}

impl Mark {
    fn since(&self, earlier: &Self) -> Recent {
        let replies = self.replies.since(&earlier.replies);
        let error_replies = replies.count(Outcome::Error);
        let rate = |count: u64| count as f64 * 1e6 / self.at.micros_since(earlier.at).max(1) as f64;
        Recent {
            requests_per_second: rate(replies.total()),
            errors_per_second: rate(self.errors.saturating_sub(earlier.errors) + error_replies),
            error_replies_per_second: rate(error_replies),
            hit_ratio: replies.hit_ratio(),
            p50_seconds: replies.quantile(0.5),
            p99_seconds: replies.quantile(0.99),
        }
    }
}

struct Record {
    older: Mark,
    newer: Mark,
    last: Mark,
    latency: Latency,
}

impl Record {
    fn add(&mut self, mark: Mark) -> Recent {
        if mark.at >= self.newer.at + SPAN {
            self.older = std::mem::replace(&mut self.newer, mark.clone());
        }
        let recent = mark.since(&self.older);
        // A server that is silent has no replies to be timed by.
        let silence = (mark.stalls > self.last.stalls).then_some(STALL);
        let median = mark.since(&self.last).p50_seconds.map(Duration::from_secs_f64).or(silence);
        self.latency = Latency {
            median: median.or(self.latency.median),
            is_fresh: median.is_some(),
            p99: recent.p99_seconds.map(Duration::from_secs_f64),
        };
        self.last = mark;
        recent
    }
}

pub struct Survey {
    host: Arc<Host>,
    taken: Time,
    records: BTreeMap<ServerId, Record>,
}

impl Survey {
    /// How often it is to be taken.
    pub const STEP: Duration = Duration::from_millis(250);

    pub fn new(host: Arc<Host>) -> Self {
        Self { taken: host.clock.now(), host, records: BTreeMap::new() }
    }

    pub fn take<'a>(
        &mut self,
        servers: impl Iterator<Item = &'a Arc<Health>> + Clone,
        peers: &[Peers],
    ) {
        let (now, mut readings) =
            (self.host.clock.now(), self.host.meters.servers.sum(Meter::add_to));
        let mut before = std::mem::take(&mut self.records);
        for health in servers.clone() {
            let replies = readings.remove(&health.address).unwrap_or_default();
            let [errors, stalls] =
                [&health.counts.errors, &health.counts.stalls].map(|it| it.load(Relaxed));
            let mut record = before.remove(&health.id).unwrap_or_else(|| {
                let start = Mark { at: self.taken, ..Mark::default() };
                Record {
                    older: start.clone(),
                    newer: start.clone(),
                    last: start,
                    latency: Latency::default(),
                }
            });
            *health.recent.lock() = record.add(Mark { at: now, replies, errors, stalls });
            self.records.insert(health.id, record);
        }
        self.taken = now;
        Peers::judge(peers, |it| self.records.get(&it.id).map(|it| it.latency).unwrap_or_default());
        self.host.has_slow.store(servers.into_iter().any(|it| it.is_slow()), Relaxed);
    }
}
