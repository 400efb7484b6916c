//! Decides whether a server is slow, from what one survey after another finds.
//!
//! It takes a run of findings to change, a longer one to recover, and a longer one still after a
//! relapse: a server that is slow under load looks well as soon as its reads have gone elsewhere.

use std::time::Duration;

use crate::clock::Time;

const TO_ENTER: u32 = 4;
/// A server that keeps up gains `KEPT_UP` of this with each finding, and one in between gains 1.
const TO_LEAVE: u32 = 8 * KEPT_UP;
const KEPT_UP: u32 = 4;
/// Each relapse doubles `TO_LEAVE`, so many times at most.
const MOST_RELAPSES: u32 = 5;
/// To become slow again after this long is no relapse.
const FORGIVEN: Duration = Duration::from_secs(60);

/// How a server has compared with its peers since the survey before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Lagging,
    /// Not late enough to become slow, but not far from it.
    Between,
    KeepingUp,
    /// It was sent nothing, while its peers had work.
    Unmeasured,
    /// Each of its peers is slow or down, so there is nothing better.
    Alone,
}

#[derive(Default)]
pub struct Slowness {
    is_slow: bool,
    /// What the findings in a row that speak for a change add up to.
    run: u32,
    relapses: u32,
    recovered: Option<Time>,
}

impl Slowness {
    pub fn is_slow(&self) -> bool {
        self.is_slow
    }

    /// Returns whether that has changed [`Self::is_slow`].
    pub fn note(&mut self, finding: Finding, now: Time) -> bool {
        self.run = match (finding, self.is_slow) {
            (Finding::Unmeasured, _) => self.run,
            (Finding::Lagging, false) | (Finding::Between, true) => self.run + 1,
            (Finding::KeepingUp, true) => self.run + KEPT_UP,
            (Finding::Alone, true) => u32::MAX,
            _ => 0,
        };
        if self.run < if self.is_slow { TO_LEAVE << self.relapses } else { TO_ENTER } {
            return false;
        }
        (self.is_slow, self.run) = (!self.is_slow, 0);
        if self.is_slow {
            let is_relapse = self.recovered.is_some_and(|then| now < then + FORGIVEN);
            self.relapses = if is_relapse { (self.relapses + 1).min(MOST_RELAPSES) } else { 0 };
        } else {
            self.recovered = Some(now);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::Finding::*;
    use super::*;

    /// How many such findings it takes to change, if a thousand do.
    fn count(slowness: &mut Slowness, finding: Finding, seconds: u64) -> Option<u32> {
        (1..1000).find(|_| slowness.note(finding, Time(seconds * 1_000_000)))
    }

    #[test]
    fn only_an_unbroken_run_changes_it() {
        let slowness = &mut Slowness::default();
        let stays = |slowness: &mut Slowness, findings: &[Finding]| {
            findings.iter().cycle().take(10 * findings.len()).all(|it| !slowness.note(*it, Time(0)))
        };
        assert!(stays(slowness, &[Lagging, Lagging, Lagging, Between, Lagging, Alone]));
        assert_eq!(count(slowness, Lagging, 0), Some(4));
        assert!(stays(slowness, &[[KeepingUp; 7].as_slice(), &[Unmeasured, Lagging]].concat()));
        assert_eq!(count(slowness, Between, 0), Some(32));
    }

    #[test]
    fn each_relapse_doubles_the_way_back_until_it_is_forgiven() {
        let slowness = &mut Slowness::default();
        let ways_back = [0, 1, 2, 3, 4, 5, 6, 66].map(|seconds| {
            count(slowness, Lagging, seconds);
            count(slowness, KeepingUp, seconds).unwrap()
        });
        assert_eq!(ways_back, [8, 16, 32, 64, 128, 256, 256, 8]);
    }

    #[test]
    fn a_server_without_a_better_peer_is_not_slow() {
        let slowness = &mut Slowness::default();
        assert_eq!(count(slowness, Alone, 0), None);
        count(slowness, Lagging, 0);
        assert_eq!((count(slowness, Alone, 0), slowness.is_slow()), (Some(1), false));
    }
}
