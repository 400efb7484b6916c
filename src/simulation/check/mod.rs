//! Holds a history against the promises. `docs/testing.md` lists what each route may bend.

mod tests;

use std::collections::BTreeMap;

use super::history::{Key, Kind, Operation, Outcome, Protocol, UNIT, parts};

/// An item with a shorter life may be gone, or due for a refresh, at any time.
pub const LONG_LIFE: u64 = 1000;

/// The numbers of clients' commands, as often as servers saw each.
#[derive(Default)]
pub struct Arrivals {
    /// Those that are not safe to repeat.
    pub unrepeatable: Vec<u64>,
    /// Those whose value was stored.
    pub stored: Vec<u64>,
    /// A refill, a hedge or the check of a copy may have held the right to recompute an item.
    pub has_borrowed: bool,
}

type Verdict = Result<(), String>;

fn breach(what: &str, operations: &[&Operation]) -> Verdict {
    Err(operations.iter().fold(what.into(), |text, it| format!("{text}\n  {it}")))
}

/// Every breach, each starting with its kind and a colon.
pub fn check(history: &[Operation], keys: &[Key], arrivals: &Arrivals) -> Vec<String> {
    let tally = |ids: &[u64]| {
        let mut times = BTreeMap::new();
        ids.iter().for_each(|&id| *times.entry(id).or_default() += 1);
        move |id| times.get(&id).copied().unwrap_or(0)
    };
    let (sent, stored) = (tally(&arrivals.unrepeatable), tally(&arrivals.stored));
    let mut verdicts = vec![tokens_differ(history)];
    for key in keys {
        let bears = |it: &&Operation| it.covers(&key.name);
        let item = Item { key, operations: history.iter().filter(bears).collect() };
        for it in &item.operations {
            verdicts.extend([
                item.value_is_current(it),
                item.arrived_duly(it, sent(it.id), stored(it.id)),
                item.error_is_explained(it),
                item.miss_is_explained(it, history),
                item.one_client_recomputes(it, arrivals.has_borrowed),
            ]);
        }
    }
    verdicts.into_iter().filter_map(Result::err).collect()
}

/// The simulation's servers count their tokens far apart, so no two keys have the same.
fn tokens_differ(history: &[Operation]) -> Verdict {
    let mut first = BTreeMap::new();
    for read in history.iter().filter(|it| it.kind.retrieves() && it.token.is_some()) {
        let other = *first.entry((read.proxy, read.token)).or_insert(read);
        if other.key != read.key {
            return breach("wrong reply: two keys have one token", &[other, read]);
        }
    }
    Ok(())
}

/// One key, and the operations that bear on it.
struct Item<'a> {
    key: &'a Key,
    operations: Vec<&'a Operation>,
}

impl Item<'_> {
    /// Whether the promises tie the two together at once. The simulation's `fleet` has what holds
    /// only after a second.
    fn binds(&self, one: &Operation, other: &Operation) -> bool {
        let Key { traits, is_shared, .. } = *self.key;
        if one.proxy != other.proxy {
            let is_one_place =
                !(traits.copies || traits.is_local || traits.refuses || traits.moves)
                    && traits.lag == 0;
            // A proxy that was killed took its log with it, however calm things are by now.
            return is_one_place && self.operations.iter().all(|it| it.is_calm);
        }
        // A generation that the lost log would have removed can come back, and its items with it.
        !(is_shared && traits.copies || one.is_after_restart && traits.has_namespace)
    }

    fn orders(&self, first: &Operation, second: &Operation) -> bool {
        first.precedes(second) && self.binds(first, second)
    }

    fn is_acknowledged(&self, write: &Operation) -> bool {
        // Where nothing can fail, a `noreply` write has taken effect by the time of later replies.
        let is_sure =
            write.is_calm && !self.key.traits.refuses && write.outcome == Outcome::Unknown;
        write.is_done() || (is_sure && (write.kind == Kind::Set || write.kind.removes()))
    }

    /// Promises 1 and 3.
    fn value_is_current(&self, read: &Operation) -> Verdict {
        let Some(value) = read.value.as_ref().filter(|_| read.is_done()) else { return Ok(()) };
        let find = |id: &u64| self.operations.iter().copied().find(|it| it.id == *id);
        let seen = parts(&read.key, value).and_then(|ids| ids.iter().map(find).collect());
        let is_whole = |seen: &Vec<&Operation>| {
            seen[0].kind.stores()
                && seen[1..].iter().all(|it| it.kind == Kind::Append)
                && (!read.kind.retrieves() || read.padding == seen[0].padding)
        };
        let Some(seen) = seen.filter(is_whole) else {
            return breach("wrong reply: no such value was written to the key", &[read]);
        };
        for (index, write) in seen.iter().enumerate() {
            let earlier = &seen[..index];
            if write.outcome == Outcome::Declined
                || self.orders(read, write)
                || read.answered < write.sent
                || earlier.iter().any(|it| self.orders(write, it))
            {
                return breach("wrong order: a write shows where it cannot", &[write, read]);
            } else if earlier.iter().any(|it| it.id == write.id) {
                return breach("repeated: an append shows twice", &[read]);
            } else if self.key.traits.moves
                && (write.editions.1 < read.editions.0 || read.editions.1 < write.editions.0)
            {
                return breach("wrong reply: the value lies in another place", &[write, read]);
            }
        }
        let outdates = |write: &&&Operation| {
            let number = |it: &Operation| it.value.as_ref()?.parse::<u64>().ok();
            self.orders(write, read)
                && self.is_acknowledged(write)
                && self.orders(seen[0], write)
                && match write.kind {
                    Kind::Append => seen.iter().all(|part| self.orders(part, write)),
                    Kind::Incr => number(write).filter(|it| it / UNIT == seen[0].id) > number(read),
                    Kind::Drop => self.key.traits.drops,
                    kind => kind.stores() || kind.removes(),
                }
        };
        match self.operations.iter().find(outdates) {
            Some(write) => breach("resurrection: old, new, read", &[seen[0], write, read]),
            None => Ok(()),
        }
    }

    /// Promise 2, and `min_writes`.
    fn arrived_duly(&self, write: &Operation, sent: usize, stored: usize) -> Verdict {
        let traits = self.key.traits;
        let least = if write.is_done() { traits.min_writes } else { 0 };
        // Nobody watches an embedded store, and under a capped expiry an `add` looks like a copy.
        let must_show =
            write.is_done() && !traits.is_local && !(write.kind == Kind::Add && traits.refuses);
        match write.kind {
            _ if sent > 1 => breach(&format!("repeated: sent {sent} times"), &[write]),
            Kind::Add | Kind::Cas | Kind::Append | Kind::Incr if sent == 0 && must_show => {
                breach("invented: never sent", &[write])
            }
            Kind::Set if stored < least => {
                breach(&format!("invented: stored {stored} times, not {least}"), &[write])
            }
            _ => Ok(()),
        }
    }

    fn error_is_explained(&self, it: &Operation) -> Verdict {
        let Outcome::Failed(error) = &it.outcome else { return Ok(()) };
        let cannot_join = self.key.traits.is_chunked && error.contains("to a chunked value");
        match it.is_calm && !self.key.traits.refuses && !cannot_join {
            true => breach("needless error: nothing was wrong", &[it]),
            false => Ok(()),
        }
    }

    /// A read must hit if the last write stored a lasting value, and overlapped no other.
    fn miss_is_explained(&self, read: &Operation, history: &[Operation]) -> Verdict {
        let needs_item = read.kind.retrieves()
            || matches!(read.kind, Kind::Touch | Kind::Replace | Kind::Incr | Kind::MarkStale);
        let traits = self.key.traits;
        if !(needs_item && read.is_calm && read.outcome == Outcome::Declined)
            || traits.refuses
            || traits.forgets
        {
            return Ok(());
        }
        let is_last = |write: &&&Operation| {
            let is_aside = |it: &&Operation| {
                matches!(it.kind, Kind::Get | Kind::Gets)
                    || [write.id, read.id].contains(&it.id)
                    || it.precedes(write)
                    || read.precedes(it)
            };
            write.kind.stores()
                && write.is_calm
                && self.is_acknowledged(write)
                && !(1..LONG_LIFE).contains(&write.ttl)
                && self.orders(write, read)
                && (!traits.moves || write.editions.0 == read.editions.1)
                && self.operations.iter().all(is_aside)
        };
        let stops_fill = |it: &Operation| {
            (traits.copies && traits.has_namespace && read.kind != Kind::Get)
                && (it.kind, it.proxy) == (Kind::Drop, read.proxy)
                && !(it.precedes(read) || read.precedes(it))
        };
        match self.operations.iter().find(is_last).filter(|_| !history.iter().any(stops_fill)) {
            Some(write) => breach("needless miss: write, read", &[write, read]),
            None => Ok(()),
        }
    }

    /// After `md` with `I`, the first `mg` gets `W`, and only the later ones get `Z`.
    fn one_client_recomputes(&self, read: &Operation, has_borrowed: bool) -> Verdict {
        if read.mark.is_none() || self.key.traits.refuses {
            return Ok(());
        }
        let is_new_item = |it: &&&Operation| {
            it.kind == Kind::Set && it.is_calm && it.is_done() && self.orders(it, read)
        };
        let set = self.operations.iter().rfind(is_new_item);
        let all = || {
            self.operations.iter().copied().filter(|it| !set.is_some_and(|set| it.precedes(set)))
        };
        if !all().all(|it| it.is_calm && self.binds(it, read)) {
            return Ok(());
        }
        let marks = || all().filter(|it| it.kind == Kind::MarkStale);
        let mut winners = all().filter(|it| it.mark == Some('W') && it.id != read.id);
        if read.mark == Some('W') {
            let is_renewed = |first: &Operation| {
                marks().any(|mark| !mark.precedes(first) && !read.precedes(mark))
            };
            return match winners.find(|first| first.precedes(read) && !is_renewed(first)) {
                Some(first) => breach("wrong reply: two clients recompute", &[first, read]),
                None => Ok(()),
            };
        }
        let is_spent = |it: &Operation| {
            marks().any(|mark| mark.is_done() && it.precedes(mark) && mark.precedes(read))
        };
        // The proxy may hold the right for a moment, on behalf of a command that cannot take it.
        let may_hold = |it: &Operation| {
            let can_win = it.protocol == Protocol::Meta && it.kind.retrieves();
            !(it.id == read.id || can_win || it.precedes(read) || read.precedes(it))
        };
        let may_be_held = has_borrowed || all().any(may_hold);
        match winners.any(|it| !read.precedes(it) && !is_spent(it)) || may_be_held {
            true => Ok(()),
            false => breach("wrong reply: told that another recomputes, but none does", &[read]),
        }
    }
}
