//! What is really known of each server. One that is in service has only not failed yet, and an
//! idle proxy sends nothing that could fail.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::clock::Time;
use crate::generation::Generation;
use crate::pool::{Endpoint, Health, Member, ServerId};

/// A server that has said nothing for this long is no longer known to be up.
const SILENCE: Duration = Duration::from_secs(10);
/// A server is failing if this share of its recent requests got no answer.
const FAILING_SHARE: f64 = 0.01;

/// A counter, and when it was last seen to grow.
#[derive(Clone, Copy, Default)]
pub struct Growth {
    total: u64,
    pub at: Option<Time>,
}

impl Growth {
    fn to(self, total: u64, now: Time) -> Self {
        if total == self.total { self } else { Self { total, at: Some(now) } }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Sighting {
    pub answered: Growth,
    pub forgotten: Growth,
}

#[derive(Clone, Default)]
pub struct Sightings(BTreeMap<ServerId, Sighting>);

impl Sightings {
    pub fn update(&mut self, generation: &Generation, now: Time) {
        let each = generation.servers.iter().map(|(health, _)| (health.id, self.of(health, now)));
        self.0 = each.collect();
    }

    /// As of now, with whatever has happened since the last update.
    pub fn of(&self, health: &Health, now: Time) -> Sighting {
        let before = self.0.get(&health.id).copied().unwrap_or_default();
        Sighting {
            answered: before.answered.to(health.counts.bytes_received.load(Relaxed), now),
            forgotten: before.forgotten.to(health.counts.forgotten.load(Relaxed), now),
        }
    }
}

impl Sighting {
    /// The server's `state` in `/status`.
    pub fn state(&self, Member { health, endpoint, .. }: &Member, now: Time) -> &'static str {
        let recent = health.recent();
        let is_failing = recent.error_replies_per_second > 0.0
            || recent.errors_per_second > FAILING_SHARE * recent.requests_per_second;
        match self.answered.at {
            _ if !health.is_up() => "down",
            _ if matches!(**endpoint, Endpoint::Embedded(_)) => "up",
            _ if is_failing => "failing",
            _ if health.is_slow() => "slow",
            None => "unreached",
            _ if health.counts.received_at_hang_up.load(Relaxed) == self.answered.total => {
                "hung_up"
            }
            Some(at) if at + SILENCE < now => "idle",
            Some(_) => "up",
        }
    }
}
