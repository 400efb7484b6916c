//! Decides whether a server is in service, and what its keeper does next. It touches nothing:
//! events and the time go in, and actions come out.

mod slowness;

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::time::Duration;

use serde::Deserialize;

pub use self::slowness::Finding;
use self::slowness::Slowness;
use crate::clock::Time;
use crate::pool::ServerId;

/// The wait between probes doubles up to this multiple of `probe_interval`.
const MOST_BACKOFF: u32 = 8;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Rejoin {
    #[default]
    Serve,
    Flush,
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub max_failures: u32,
    pub probe_interval: Duration,
    pub rejoin: Rejoin,
    pub down_if_slow: bool,
}

/// A *visit* is one round of the keeper's: a probe unless the server is `Up`, then the flush that
/// is owed, if any, then one pass over the missed-write log.
///
/// | From | Event | To |
/// |---|---|---|
/// | `Up`, `Suspect` | `Failed` | `Suspect`; `Down` if refused, or at `max_failures` in a row |
/// | `Suspect` | `Replied` | `Up` |
/// | `Up`, `Suspect` | `FlushMissed`, or `Overflowed` under `rejoin = "flush"` | `Down` |
/// | `Up`, `Suspect` | `Surveyed`, if it is slow under `down_if_slow` | `Down` |
/// | `Down` | `Idle` | `Down` with a time for the probe; `Returning` once that has come |
/// | `Down` | `VisitNow` | `Returning` |
/// | `Returning` | `VisitFailed`, or `Probed` while it is slow under `down_if_slow` | `Down` |
/// | `Returning` | `StandInsTold` | `Up`; `Suspect` if its last exchange failed; `Down` if it owes a flush |
///
/// No other event changes the state. Beside it a server may be *slow*; see [`Slowness`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Up,
    /// In service, but its last exchange failed.
    Suspect,
    /// Out of service. The wait for the probe begins when the keeper is idle.
    Down { probe_at: Option<Time> },
    /// Out of service, with a visit under way that may have `emptied` it.
    Returning { emptied: bool },
}

#[derive(Clone, Debug)]
pub enum Event {
    Replied,
    /// An exchange failed, through the server's fault.
    Failed {
        refused: bool,
    },
    Surveyed(Finding),
    /// The log may have a key to deliver.
    Owed,
    /// The full log left out a write, which these servers took instead.
    Overflowed {
        stand_ins: Vec<ServerId>,
    },
    /// The server must get a `flush_all` that takes effect at this time.
    FlushMissed(Time),
    /// The keeper has no task. The jitter is a random number from 0 to 1.
    Idle {
        jitter: f64,
    },
    /// A visit is wanted whatever the backoff, as when the proxy stops.
    VisitNow,
    Probed,
    Flushed {
        emptied: bool,
    },
    /// The pass is over. The server may have refused some deletes.
    Delivered {
        took_all: bool,
    },
    StandInsTold,
    /// The server did not answer the keeper.
    VisitFailed,
}

/// What the keeper is to do. With no task, it waits to be woken.
#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    SleepUntil(Time),
    Probe,
    Flush(Time),
    Deliver,
    /// Make these servers owe a flush. It must be done before this one takes a newer write.
    TellStandIns(BTreeSet<ServerId>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Only in answer to one of the keeper's own events.
    Start(Task),
    WakeKeeper,
    ReportDown,
    ReportUp,
    /// It has become slow, or is slow no more.
    ReportSlow(bool),
    ReportFullLog(Rejoin),
}

#[derive(Default)]
pub struct Machine {
    state: State,
    /// Failures since the last reply.
    failures: u32,
    /// A `flush_all` that the server must get before it serves again, and when it takes effect.
    flush_owed: Option<Time>,
    /// Stand-ins that took writes which the full log could not record.
    unrecorded: BTreeSet<ServerId>,
    overflowed: bool,
    /// Something has happened that calls for a visit.
    visit_due: bool,
    /// The last visit left work undone. Refusals must not make the keeper spin.
    rest_due: bool,
    /// The last wait for a probe, as a multiple of `probe_interval`.
    backoff: u32,
    /// When the last attempt to return ended, well or badly.
    attempted: Time,
    slowness: Slowness,
    /// It is slow and has no traffic, so only a probe can show that it has recovered.
    probe_due: bool,
}

impl Machine {
    pub fn is_emptied(&self) -> bool {
        matches!(self.state, State::Returning { emptied: true })
    }

    pub fn is_up(&self) -> bool {
        match self.state {
            State::Up | State::Suspect => true,
            State::Down { .. } | State::Returning { .. } => false,
        }
    }

    pub fn is_slow(&self) -> bool {
        self.slowness.is_slow()
    }

    fn is_out_as_slow(&self, rules: &Rules) -> bool {
        rules.down_if_slow && self.is_slow()
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    pub fn owes_flush(&self) -> bool {
        self.flush_owed.is_some()
    }

    pub fn handle(&mut self, event: Event, now: Time, rules: &Rules) -> Vec<Action> {
        match event {
            Event::Replied => {
                self.failures = 0;
                if self.state == State::Suspect {
                    self.state = State::Up;
                }
                vec![]
            }
            Event::Failed { refused } => {
                self.failures = self.failures.saturating_add(1);
                if refused || self.failures >= rules.max_failures {
                    // What returns may be another process, and is judged afresh.
                    let was_slow = take(&mut self.slowness).is_slow();
                    let report = was_slow.then_some(Action::ReportSlow(false));
                    return report.into_iter().chain(self.go_down()).collect();
                } else if self.state == State::Up {
                    self.state = State::Suspect;
                }
                self.want_visit()
            }
            Event::Surveyed(finding) => self.survey(finding, now, rules),
            Event::Owed => self.want_visit(),
            Event::Overflowed { stand_ins } => self.overflow(stand_ins, now, rules.rejoin),
            Event::FlushMissed(at) => self.owe_flush(at),
            Event::Idle { jitter } => {
                Vec::from_iter(self.next_task(now, jitter, rules).map(Action::Start))
            }
            Event::VisitNow => {
                // Being slow must not keep it from what it is owed.
                self.slowness = Slowness::default();
                vec![Action::Start(self.begin_visit())]
            }
            Event::Probed if self.is_out_as_slow(rules) && !self.is_up() => self.stay_down(now),
            // Taken now, so that a flush which becomes owed while this one runs is not lost.
            Event::Probed => {
                vec![Action::Start(self.flush_owed.take().map_or(Task::Deliver, Task::Flush))]
            }
            Event::Flushed { emptied } => {
                if let State::Returning { .. } = self.state {
                    self.state = State::Returning { emptied };
                }
                vec![Action::Start(Task::Deliver)]
            }
            Event::Delivered { took_all } => {
                self.rest_due = !took_all;
                let State::Returning { .. } = self.state else { return vec![] };
                vec![Action::Start(Task::TellStandIns(take(&mut self.unrecorded)))]
            }
            Event::StandInsTold => self.rejoin(now),
            Event::VisitFailed => match self.state {
                State::Returning { .. } => self.stay_down(now),
                _ => {
                    self.rest_due = true;
                    vec![]
                }
            },
        }
    }

    fn survey(&mut self, finding: Finding, now: Time, rules: &Rules) -> Vec<Action> {
        let has_changed = (self.is_up() || self.is_slow()) && self.slowness.note(finding, now);
        let mut actions = Vec::from_iter(has_changed.then_some(Action::ReportSlow(self.is_slow())));
        if self.is_out_as_slow(rules) {
            actions.extend(self.go_down());
        } else if self.is_slow() && finding == Finding::Unmeasured {
            self.probe_due = true;
            actions.extend(self.want_visit());
        }
        actions
    }

    /// One that is out of service is visited by the clock alone.
    fn want_visit(&mut self) -> Vec<Action> {
        let is_news = self.is_up() && !replace(&mut self.visit_due, true);
        Vec::from_iter(is_news.then_some(Action::WakeKeeper))
    }

    fn go_down(&mut self) -> Vec<Action> {
        if !self.is_up() {
            return vec![];
        }
        self.state = State::Down { probe_at: None };
        vec![Action::ReportDown, Action::WakeKeeper]
    }

    fn owe_flush(&mut self, at: Time) -> Vec<Action> {
        self.flush_owed = Some(self.flush_owed.filter(|owed| *owed < at).unwrap_or(at));
        self.go_down()
    }

    fn overflow(&mut self, stand_ins: Vec<ServerId>, now: Time, rejoin: Rejoin) -> Vec<Action> {
        let is_first = !replace(&mut self.overflowed, true);
        let mut actions = Vec::from_iter(is_first.then_some(Action::ReportFullLog(rejoin)));
        actions.extend(match rejoin {
            Rejoin::Serve => self.want_visit(),
            Rejoin::Flush => {
                self.unrecorded.extend(stand_ins);
                self.owe_flush(now)
            }
        });
        actions
    }

    fn next_task(&mut self, now: Time, jitter: f64, rules: &Rules) -> Option<Task> {
        let (must_rest, interval) = (take(&mut self.rest_due), rules.probe_interval);
        match self.state {
            State::Up | State::Suspect if must_rest => {
                self.visit_due = true;
                Some(Task::SleepUntil(now + interval / 10))
            }
            State::Up | State::Suspect => self.visit_due.then(|| self.begin_visit()),
            // Its way back takes many probes, and has a backoff of its own.
            State::Down { probe_at: None } if self.is_out_as_slow(rules) => {
                self.state = State::Down { probe_at: Some(now + interval / 4) };
                Some(Task::SleepUntil(now + interval / 4))
            }
            State::Down { probe_at: None } => {
                // A server that fails again soon after it returned is kept out for longer.
                let is_forgiven = now > self.attempted + interval * MOST_BACKOFF;
                self.backoff =
                    if is_forgiven { 1 } else { (self.backoff * 2).clamp(1, MOST_BACKOFF) };
                let at = now + (interval * self.backoff).mul_f64(0.8 + 0.2 * jitter);
                self.state = State::Down { probe_at: Some(at) };
                Some(Task::SleepUntil(at))
            }
            State::Down { probe_at: Some(at) } if now < at => Some(Task::SleepUntil(at)),
            State::Down { .. } => Some(self.begin_visit()),
            // Somebody else is visiting, and the keeper is woken when that ends.
            State::Returning { .. } => None,
        }
    }

    fn begin_visit(&mut self) -> Task {
        self.visit_due = false;
        let probe_due = take(&mut self.probe_due);
        match self.state {
            State::Up if !probe_due => Task::Deliver,
            State::Up | State::Suspect => Task::Probe,
            State::Down { .. } | State::Returning { .. } => {
                self.state = State::Returning { emptied: false };
                Task::Probe
            }
        }
    }

    fn stay_down(&mut self, now: Time) -> Vec<Action> {
        (self.state, self.attempted) = (State::Down { probe_at: None }, now);
        vec![Action::WakeKeeper]
    }

    fn rejoin(&mut self, now: Time) -> Vec<Action> {
        let State::Returning { emptied } = self.state else { return vec![] };
        // One that was emptied has had no write since, so a second flush would remove nothing;
        // under load it would always owe one.
        self.flush_owed.take_if(|at| emptied && self.unrecorded.is_empty() && *at <= now);
        if self.owes_flush() {
            return self.stay_down(now);
        }
        self.state = if self.is_failing() { State::Suspect } else { State::Up };
        // The visit is for the keys that it came to owe during the last pass.
        (self.overflowed, self.visit_due, self.attempted) = (false, true, now);
        vec![Action::ReportUp, Action::WakeKeeper]
    }
}

#[cfg(test)]
mod tests;
