//! What an operator is told of the fleet: open notices, and each time the promise was not kept.

use std::collections::{BTreeMap, VecDeque};

use crate::clock::Time;
use crate::logging::limited;
use crate::pool::{Health, ServerId};

const MOST_RECENT: usize = 20;

/// A moment after which some proxy may serve a stale value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lapse {
    Unread,
    Unposted,
    Full,
    Lost,
}

impl Lapse {
    pub const ALL: [Self; 4] = [Self::Unread, Self::Unposted, Self::Full, Self::Lost];

    pub fn name(self) -> &'static str {
        ["unread", "unposted", "full", "lost"][self as usize]
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Unread => "no witness could be read, so the server was used unchecked",
            Self::Unposted => "no witness took the server's missed writes",
            Self::Full => {
                "the witnesses hold `missed_writes` keys for the server, and take no more"
            }
            Self::Lost => "some of the server's missed writes were lost before they were delivered",
        }
    }
}

/// Lapses of one kind on one server, less than a minute apart.
#[derive(Clone)]
pub struct Spell {
    pub lapse: Lapse,
    pub server: String,
    pub count: u64,
    pub first: Time,
    pub last: Time,
}

#[derive(Clone, Default)]
pub struct Report {
    /// The servers that have an open notice, and when this proxy first saw it.
    pub notices: BTreeMap<ServerId, Time>,
    /// By [`Lapse`].
    pub lapses: [u64; Lapse::ALL.len()],
    /// Oldest first.
    pub recent: VecDeque<Spell>,
}

impl Health {
    pub(super) fn lapse(&self, lapse: Lapse) {
        // No proxy may be left that has the server, and one that has it will see the gap.
        if self.is_phantom && lapse == Lapse::Full {
            return;
        }
        let (now, mut report) = (self.host.clock.now(), self.host.fleet.report.lock());
        report.lapses[lapse as usize] += 1;
        let goes_on = |it: &&mut Spell| {
            it.lapse == lapse && it.server == self.address && now.seconds() < it.last.seconds() + 60
        };
        if let Some(spell) = report.recent.iter_mut().find(goes_on) {
            (spell.count, spell.last) = (spell.count + 1, now);
            return;
        }
        if report.recent.len() == MOST_RECENT {
            report.recent.pop_front();
        }
        let server = self.address.clone();
        limited!(warn, server, "{}; stale values may be served", lapse.meaning());
        report.recent.push_back(Spell { lapse, server, count: 1, first: now, last: now });
    }
}
