//! Holds a history against the promise across proxies: no read returns a value that was replaced,
//! through any proxy, over a second before. `docs/testing.md` lists the excuses.

pub mod events;

use std::collections::BTreeMap;
use std::fmt;

use self::events::{Events, Landing, Segment, Span};
use super::history::{Key, Kind, Operation, Outcome, UNIT, is_counter, parts};
use super::scenario::{Lag, Scenario};

const SECOND: u64 = 1000;
/// How long a reading of the boards lets a proxy use a server.
const CLEARANCE: u64 = 700;
/// How long after its trouble a server may still be marked down: a timeout and the longest
/// wait for a probe.
const SHUNNED: u64 = 350;
/// The longest that faults hold up a write, or the check of a copy.
const DELAY: u64 = 2500;
const HELD: &str = "held";

/// The reads that came over a second after a write through another proxy, in runs with faults: how
/// many were held to the promise, and how many had each excuse.
#[derive(Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, count)| *self.0.entry(name).or_default() += count);
    }

    pub fn percent_held(&self) -> u64 {
        100 * self.0.get(HELD).unwrap_or(&0) / self.0.values().sum::<u64>().max(1)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all: u64 = self.0.values().sum();
        write!(f, "{all} reads across proxies in runs with faults")?;
        let percent = |count| 100.0 * count as f64 / all as f64;
        self.0.iter().try_for_each(|(name, &it)| write!(f, "\n  {:4.1}% {name}", percent(it)))
    }
}

/// A whole run.
pub struct Run<'a> {
    pub scenario: &'a Scenario,
    pub events: &'a Events,
    /// The time of each tick.
    pub times: &'a [u64],
    /// The machine of each proxy.
    pub machines: &'a [usize],
}

impl Run<'_> {
    pub fn check(&self, history: &[Operation]) -> (Vec<String>, Tally) {
        let (mut breaches, mut tally) = (Vec::new(), Tally::default());
        let with_hidden = |it| (it, self.events.hidden(it, SHUNNED + self.scenario.timeout));
        let segments = Vec::from_iter(self.events.segments.iter().map(with_hidden));
        for key in &self.scenario.keys {
            let operations = Vec::from_iter(history.iter().filter(|it| it.covers(&key.name)));
            let homes = operations.iter().filter_map(|it| self.events.landings.get(&it.id));
            // Pieces and generations lie elsewhere, and a new member may never have stored the key.
            let is_anywhere =
                key.traits.is_chunked || key.traits.has_namespace || self.scenario.members_change;
            let servers = homes
                .flatten()
                .fold(if is_anywhere { u32::MAX } else { 0 }, |all, it| all | 1 << it.server);
            let segments = segments.iter().filter(|it| servers >> it.0.server & 1 == 1).collect();
            let item = Item { run: self, key, operations, servers, segments };
            for read in &item.operations {
                breaches.extend(item.breach(read));
                let verdict = item.verdict_if_stale(read).filter(|_| self.scenario.has_faults);
                verdict.inspect(|it| *tally.0.entry(it).or_default() += 1);
            }
        }
        (breaches, tally)
    }

    fn span(&self, it: &Operation) -> Span {
        let time = |tick| self.times.get(tick as usize).copied().unwrap_or(u64::MAX / 2);
        Span::new(time(it.sent), time(it.answered))
    }
}

/// One key, and all that bears on it.
struct Item<'a> {
    run: &'a Run<'a>,
    key: &'a Key,
    operations: Vec<&'a Operation>,
    servers: u32,
    /// Those of its servers, and when each was hidden.
    segments: Vec<&'a (&'a Segment, Vec<Span>)>,
}

impl Item<'_> {
    /// Whether the second has passed between the two, with the lifetimes that routes add to it.
    fn binds(&self, first: &Operation, second: &Operation) -> bool {
        self.run.span(first).until + SECOND + self.key.traits.lag < self.run.span(second).from
    }

    /// Whether it must do away with any older value.
    fn replaces(&self, write: &Operation) -> bool {
        let traits = self.key.traits;
        match write.outcome {
            Outcome::Done if write.kind == Kind::Drop => traits.drops,
            Outcome::Done => write.kind.stores() || write.kind.removes(),
            // Unless a route refused it, or could not find out where the key lies.
            Outcome::Failed(_) => {
                write.kind == Kind::Delete && !traits.refuses && !traits.has_namespace
            }
            _ => false,
        }
    }

    fn breach(&self, read: &Operation) -> Option<String> {
        let value = read.value.as_ref().filter(|_| read.is_done())?;
        let find = |id: &u64| self.operations.iter().copied().find(|it| it.id == *id);
        let seen: Vec<_> = parts(&read.key, value)?.iter().map(find).collect::<Option<_>>()?;
        let number = |it: &Operation| it.value.as_ref()?.parse::<u64>().ok();
        // The conditional commands that may have made the value.
        let has_counted = is_counter(&read.key) && number(read) != Some(seen[0].id * UNIT);
        let counts = self.operations.iter().filter(|it| {
            has_counted && it.kind == Kind::Incr && it.id != read.id && !read.precedes(it)
        });
        let changes = Vec::from_iter(seen[1..].iter().chain(counts));
        let outdates = |write: &&&Operation| {
            let is_newer = match write.kind {
                Kind::Append => write.is_done() && seen.iter().all(|it| self.binds(it, write)),
                Kind::Incr => {
                    number(write).filter(|it| it / UNIT == seen[0].id) > number(read)
                        && self.binds(seen[0], write)
                }
                _ => self.replaces(write) && seen[0].precedes(write),
            };
            // One inside the second acts on the older value, and its result is copied.
            let is_rival = |it: &&&Operation| {
                let is_before = match write.kind {
                    Kind::Incr => self.binds(it, write),
                    _ => it.precedes(write),
                };
                it.id != write.id && !is_before && !self.binds(write, it)
            };
            is_newer
                && self.binds(write, read)
                && !(self.key.traits.copies && changes.iter().any(is_rival))
                && self.excuse(seen[0], write, read).is_none()
        };
        let write = self.operations.iter().find(outdates)?;
        let lines = [seen[0], write, read].map(|it| format!("{it}, {:?}", self.run.span(it)));
        Some(format!("stale: old, new, read\n  {}", lines.join("\n  ")))
    }

    /// What would be said if the read had returned the value that another proxy last replaced.
    fn verdict_if_stale(&self, read: &Operation) -> Option<&'static str> {
        if !read.kind.retrieves() || !matches!(read.outcome, Outcome::Done | Outcome::Declined) {
            return None;
        }
        let last = |fits: &dyn Fn(&Operation) -> bool| {
            self.operations.iter().filter(|it| fits(it)).max_by_key(|it| it.answered)
        };
        let asked = self.run.span(read).from;
        let write = last(&|it| {
            it.proxy != read.proxy && self.replaces(it) && self.run.span(it).until + SECOND < asked
        })?;
        let old = last(&|it| it.kind.stores() && it.is_done() && it.precedes(write))?;
        Some(match self.binds(write, read) {
            true => self.excuse(old, write, read).unwrap_or(HELD),
            false => "within the lifetime of `near` or `namespace`",
        })
    }

    /// The end of the promise, if any, that lets `read` return the value of `old` after `write`.
    fn excuse(&self, old: &Operation, write: &Operation, read: &Operation) -> Option<&'static str> {
        let (Run { events, scenario, machines, .. }, traits) = (self.run, self.key.traits);
        let [stored, replaced, asked] = [old, write, read].map(|it| self.run.span(it));
        let life = Span::new(stored.from, asked.until);
        let second = Span::new(replaced.from, replaced.until + SECOND);
        // The readings that can have let the value through. A copy keeps what an earlier one did.
        let readings = match traits.copies {
            true => Span::new(replaced.from, asked.until),
            false => Span::new(asked.from.saturating_sub(CLEARANCE + traits.lag), asked.until),
        };
        let is_troubled = |servers: u32, machines: u32, span: Span| {
            events.troubles.iter().any(|it| {
                let until = it.span.until + SHUNNED + scenario.timeout;
                it.servers & servers != 0
                    && it.machines & machines != 0
                    && span.meets(Span::new(it.span.from, until))
            })
        };
        let died = |it: &Operation, span: Span| {
            events.deaths.iter().any(|death| death.0 == it.proxy && span.has(death.1))
        };
        let has_lapse =
            |span| events.lapses.iter().any(|it| self.servers >> it.0 & 1 == 1 && it.1.meets(span));
        let may_have_missed = |servers: u32, it: &Operation| {
            let (machine, span) = (machines[it.proxy], self.run.span(it));
            let is_its = |it: &Segment| it.machine == machine && span.has(it.posted);
            !it.is_done()
                || is_troubled(servers, 1 << machine, span)
                || has_lapse(span)
                || self.segments.iter().any(|it| is_its(it.0))
        };
        // Two writes that reached all their servers need no notice, unless a route made a copy.
        // A namespace's stamp has writes of its own.
        let needs_notice = |servers: u32| {
            servers != 0
                && (traits.copies
                    || traits.has_namespace
                    || [old, write].iter().any(|it| may_have_missed(servers, it)))
        };
        let segments = || self.segments.iter().filter(|it| life.has(it.0.posted));
        // The older value went to a stand-in, and the newer one's proxy could not deliver that.
        let was_left = |(segment, hidden): &&&(&Segment, Vec<Span>)| {
            Span::new(stored.from, replaced.until).has(segment.posted)
                && segment.machine == machines[old.proxy]
                && segment.delivered >= readings.from
                && (died(write, second)
                    || is_troubled(1 << segment.server, 1 << machines[write.proxy], second)
                    || hidden.iter().any(|it| it.meets(second)))
        };
        let landings = events.landings.get(&old.id).into_iter().flatten();
        let mut crossings = landings.filter(|it| it.at >= replaced.from);
        // Its proxy deletes it once it reaches the server again, but not the copies made meanwhile.
        let is_late = |it: &Landing| {
            let lately = Span::new(asked.from.saturating_sub(SECOND + traits.lag), asked.until);
            let stays = traits.copies
                || died(old, life)
                || it.at >= lately.from
                || is_troubled(1 << it.server, 1 << it.machine, lately);
            // Where none times out, one that was acknowledged is checked, unless it was a broadcast's.
            let is_checked = scenario.lag == Lag::Alone
                && !["broadcast", "routing_prefix"]
                    .iter()
                    .any(|it| scenario.first.script.contains(it));
            !it.is_copy && it.at <= stored.until + DELAY && stays && !is_checked
        };
        let is_unchecked = |it: &Landing| {
            let check = Span::new(it.at.saturating_sub(SHUNNED), it.at + DELAY);
            it.is_copy
                && events
                    .deaths
                    .iter()
                    .any(|death| machines[death.0] == it.machine && check.has(death.1))
        };
        let before = Span::new(0, asked.until);
        let has_rival_stamps = || {
            let stamps = || events.stamps.iter().filter(|it| before.has(it.0));
            stamps().any(|&(at, machine)| {
                let second = Span::new(at, at + SECOND + DELAY);
                stamps().any(|it| it.1 != machine && second.has(it.0))
                    && is_troubled(u32::MAX, u32::MAX, second)
            })
        };
        let had_no_list = |layout: &u32| {
            (0..u32::BITS).filter(|it| layout >> it & 1 == 1).all(|server| {
                is_troubled(1 << server, u32::MAX, before)
                    || events.losses.iter().any(|it| it.0 == server as usize && before.has(it.1))
            })
        };
        // A proxy that starts asks its own members for the list.
        let is_unknowable = |layouts: &Vec<u32>| {
            events.deaths.iter().any(|it| before.has(it.1))
                && layouts.iter().any(|one| layouts.iter().any(|other| one & other == 0))
        };
        let has_changed = [old, write].iter().any(|it| it.editions.0 != read.editions.1);
        let lone = self.servers & scenario.lone_servers & events.unwitnessed;
        Some(if traits.is_local {
            "an embedded pool"
        } else if needs_notice(lone) && is_troubled(lone, u32::MAX, life) {
            "a lone server"
        } else if needs_notice(self.servers) && has_lapse(life) {
            "a lapse"
        } else if needs_notice(self.servers)
            && segments().flat_map(|it| &it.1).any(|it| it.meets(readings))
        {
            "no witness of a segment could show it"
        } else if segments().any(|it| was_left(&it)) {
            "a write in the first moments of a partition"
        } else if crossings.clone().any(is_late) {
            "a write that landed late"
        } else if old.outcome == Outcome::Unknown && died(old, stored) {
            "a write whose proxy was killed"
        } else if traits.copies_into_source && crossings.clone().any(|it| it.is_copy) {
            "a copy into its own source"
        } else if crossings.any(is_unchecked) {
            "a proxy that was killed after a copy"
        } else if traits.has_namespace && has_rival_stamps() {
            "stamps of a namespace that two proxies made at once"
        } else if traits.moves && has_changed {
            "a change of routes"
        } else if scenario.members_change
            && has_changed
            && (scenario.layouts.iter().flatten().any(had_no_list)
                || scenario.layouts.iter().any(is_unknowable))
        {
            "a change of members that no witness could show"
        } else {
            return None;
        })
    }
}
