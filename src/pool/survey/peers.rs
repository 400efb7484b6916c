//! Compares each server with its peers: whether it lags, and how long it is worth waiting for.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::pool::health::{Event, Finding, Waits};
use crate::pool::{Health, Pool, ServerId};
use crate::units;

/// A server *lags* while its median is over this, and over `TIMES` the usual one of its peers. It
/// keeps up while it is within half of either.
pub const LEAST_LAG: Duration = Duration::from_millis(5);
const TIMES: u32 = 4;
/// Timers are no finer.
const LEAST_HEDGE: Duration = Duration::from_millis(1);

/// The `hedge` setting: when a read is sent to a second copy too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Hedge {
    #[default]
    Auto,
    /// Never, and copies are treated alike however slow they are.
    Off,
    After(Duration),
}

impl FromStr for Hedge {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => (units::duration(text).ok().filter(|it| *it >= LEAST_HEDGE).map(Self::After))
                .ok_or_else(|| {
                    format!(r#"expected "auto", "off" or a delay of "1ms" or more, not {text:?}"#)
                }),
        }
    }
}

/// What is known of one server's latency.
#[derive(Clone, Copy, Default)]
pub(super) struct Latency {
    /// In the last step in which it had work.
    pub median: Option<Duration>,
    /// That was the step which has just ended.
    pub is_fresh: bool,
    pub p99: Option<Duration>,
}

/// One pool's servers, and those of the pools that a route joins it to.
pub struct Peers {
    members: Vec<Arc<Health>>,
    joined: Vec<Arc<Health>>,
}

/// What one server is held against.
struct Standard<'a> {
    health: &'a Health,
    peers: &'a Peers,
    median: Duration,
    p99: Option<Duration>,
    has_work: bool,
}

impl Peers {
    pub fn all(pools: &[Pool], are_joined: impl Fn(&str, &str) -> bool) -> Vec<Self> {
        let remote = || pools.iter().filter(|pool| pool.store.is_none());
        let servers = |pool: &Pool| {
            let distinct = pool.all_members().map(|it| (it.health.id, it.health.clone()));
            BTreeMap::from_iter(distinct).into_values()
        };
        let of = |pool: &Pool| {
            let joined =
                remote().filter(|it| it.name != pool.name && are_joined(&pool.name, &it.name));
            Self { members: servers(pool).collect(), joined: joined.flat_map(servers).collect() }
        };
        remote().map(of).collect()
    }

    /// Another pool may be far away, so it is compared with only for want of anything else.
    fn compared(&self) -> impl Iterator<Item = &Arc<Health>> {
        self.members.iter().chain(self.joined.iter().filter(|_| self.members.len() == 1))
    }

    /// Tells each server's health how it compares. One in several pools gets the mildest standard.
    pub(super) fn judge(all: &[Self], latency: impl Fn(&Health) -> Latency) {
        let mut standards = BTreeMap::<ServerId, Standard<'_>>::new();
        for peers in all {
            let compared = || peers.compared().filter(|it| it.is_up()).map(|it| latency(it));
            let median = usual(compared().filter_map(|it| it.median)).unwrap_or_default();
            let has_work = compared().any(|it| it.is_fresh);
            let tail =
                |servers: &[Arc<Health>]| usual(servers.iter().filter_map(|it| latency(it).p99));
            let p99 = [tail(&peers.members), tail(&peers.joined)].into_iter().flatten().min();
            for health in &peers.members {
                if standards.get(&health.id).is_none_or(|other| other.median < median) {
                    standards.insert(health.id, Standard { health, peers, median, p99, has_work });
                }
            }
        }
        for standard in standards.values() {
            let (health, own) = (standard.health, latency(standard.health));
            health.set_waits(standard.waits(own));
            standard.finding(own).inspect(|finding| _ = health.handle(Event::Surveyed(*finding)));
        }
    }
}

/// The lower quartile, which holds while most of a pool lags and is not one lucky server's.
fn usual(latencies: impl Iterator<Item = Duration>) -> Option<Duration> {
    let mut latencies = Vec::from_iter(latencies);
    latencies.sort_unstable();
    latencies.get(latencies.len().saturating_sub(1) / 4).copied()
}

impl Standard<'_> {
    fn finding(&self, own: Latency) -> Option<Finding> {
        let (health, limit) = (self.health, LEAST_LAG.max(self.median * TIMES));
        let median = own.median.filter(|_| own.is_fresh);
        let is_better =
            |peer: &Arc<Health>| peer.id != health.id && peer.is_up() && !peer.is_slow();
        if (health.is_slow() || median > Some(limit)) && !self.peers.compared().any(is_better) {
            return Some(Finding::Alone);
        }
        match median {
            Some(median) if median > limit => Some(Finding::Lagging),
            Some(median) if median > limit / 2 => Some(Finding::Between),
            Some(_) => Some(Finding::KeepingUp),
            None => self.has_work.then_some(Finding::Unmeasured),
        }
    }

    /// The peers cap a read's wait, or a sick server would raise it until nothing is hedged.
    fn waits(&self, own: Latency) -> Waits {
        let least = Waits::default();
        let read = [own.p99, self.p99.map(|it| 2 * it)].into_iter().flatten().min();
        Waits {
            read: read.map_or(least.read, |it| it.max(LEAST_HEDGE)),
            write: least.write.max(self.median * TIMES),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Host;
    use crate::pool::health::tests::server;

    /// Three servers, of which the first `members` are one pool and each other is a pool of its own.
    struct Rig(Vec<Arc<Health>>, Vec<Peers>);

    impl Rig {
        fn new(members: usize) -> Self {
            let host = Arc::new(Host::real());
            let all = Vec::from(["a:1", "b:1", "c:1"].map(|address| server(&host, address)));
            let pools = [&all[..members]].into_iter().chain(all[members..].chunks(1));
            let peers = pools.map(|members| {
                let joined = all.iter().filter(|it| members.iter().all(|own| own.id != it.id));
                Peers { members: members.into(), joined: joined.cloned().collect() }
            });
            let peers = peers.collect();
            Self(all, peers)
        }

        /// Which are slow after many surveys that find these latencies, in milliseconds.
        fn slow_at(&self, millis: [f64; 3]) -> [bool; 3] {
            for _ in 0..100 {
                Peers::judge(&self.1, |health| {
                    let index = self.0.iter().position(|it| it.id == health.id).unwrap();
                    let latency = Some(Duration::from_secs_f64(millis[index] / 1e3));
                    Latency { median: latency, is_fresh: true, p99: latency }
                });
                assert!(!self.0.iter().all(|it| it.is_slow()));
            }
            [0, 1, 2].map(|index| self.0[index].is_slow())
        }
    }

    #[test]
    fn a_server_is_slow_beside_its_peers_and_none_is_when_all_are() {
        let rig = Rig::new(3);
        for (millis, slow) in [
            ([4.0, 0.1, 0.1], [false, false, false]),
            ([100.0, 0.1, 0.1], [true, false, false]),
            ([6.0, 0.1, 0.1], [true, false, false]),
            ([100.0, 100.0, 0.1], [true, true, false]),
            ([100.0, 100.0, 900.0], [false, false, true]),
            ([100.0, 100.0, 100.0], [false, false, false]),
        ] {
            assert_eq!(rig.slow_at(millis), slow, "{millis:?}");
        }
    }

    #[test]
    fn hedge_is_a_word_or_a_delay() {
        let delay = Hedge::After(Duration::from_millis(5));
        assert_eq!(
            ["auto", "off", "5ms"].map(str::parse),
            [Hedge::Auto, Hedge::Off, delay].map(Ok)
        );
        assert!(["on", "0s", "5", ""].iter().all(|it| it.parse::<Hedge>().is_err()));
    }

    #[test]
    fn only_a_lone_server_is_compared_with_other_pools() {
        assert_eq!(Rig::new(2).slow_at([70.0, 70.0, 0.1]), [false; 3]);
        assert_eq!(Rig::new(2).slow_at([0.1, 0.1, 70.0]), [false, false, true]);
    }

    #[test]
    fn peers_cap_the_wait_for_a_read_and_a_distant_pool_gets_longer_for_a_write() {
        let (rig, millis) = (Rig::new(3), Duration::from_millis);
        rig.slow_at([100.0, 3.0, 4.0]);
        assert_eq!([0, 1, 2].map(|it| rig.0[it].waits().read), [6, 3, 4].map(millis));
        assert_eq!(rig.0[0].waits().write, millis(50));
        rig.slow_at([0.1; 3]);
        assert_eq!(rig.0[0].waits().read, millis(1));
        rig.slow_at([70.0; 3]);
        assert_eq!(rig.0[0].waits().write, millis(280));
    }
}
