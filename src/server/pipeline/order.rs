//! Keeps one client's commands on a key in order.
//!
//! Requests on the plain path do so by sharing a server connection. Any other request is
//! *guarded*: it does not start while an earlier one on its key is unfinished, nor a later one
//! while it is, unless both are classic reads. An `mg` counts, since the first may win the item.
//!
//! Keys are compared by their [stem](crate::route::spelling), so two spellings count as one key.

use foldhash::HashMap;

use super::Pipeline;
use super::slots::{Slot, State};
use crate::generation::Tree;
use crate::pool::ServerId;

/// Up to this many slots are searched as they are.
const FEW: usize = 32;

/// The keys of a deep pipeline, which spare each new key a search through all the others.
#[derive(Default)]
pub(super) struct Keys {
    /// The number of the last request on each key, by its stem.
    latest: HashMap<u32, u32>,
    /// That of the last one that drops a namespace, and so may be on any key.
    latest_drop: Option<u32>,
    next_number: u32,
}

impl Slot {
    fn shares_key(&self, other: &Self) -> bool {
        self.stem == other.stem || self.request.is_drop() || other.request.is_drop()
    }

    fn has_gone(&self) -> bool {
        !matches!(self.state(), State::Queued { .. } | State::Dropped(_))
    }
}

impl Pipeline {
    #[inline(never)]
    pub(super) fn find_stem(&mut self, index: usize, tree: &Tree) {
        let slot = &mut self.slots[index];
        slot.stem = tree.routes.stem(&slot.request.key) as u32;
    }

    /// For the requests that outlive a tree, since the next may spell keys in other ways.
    #[cold]
    pub fn find_stems(&mut self, tree: &Tree) {
        self.keys = None;
        for index in 0..self.slots.len() {
            self.find_stem(index, tree);
            self.slots[index].is_first = false;
        }
    }

    /// Whether an earlier request on the same key is unfinished.
    #[inline(never)]
    pub(super) fn must_wait(&mut self, index: usize) -> bool {
        if self.slots.counts().in_order == 0 {
            return false;
        } else if index > FEW {
            self.note_keys(index);
        }
        let slot = &self.slots[index];
        let is_in_the_way = |earlier: &Slot| {
            (earlier.needs_order || slot.needs_order)
                && earlier.shares_key(slot)
                && !matches!(earlier.state(), State::Done(_))
        };
        !slot.is_first && self.slots.range(..index).rev().any(is_in_the_way)
    }

    /// Marks which of the slots up to this one are the first on their key.
    fn note_keys(&mut self, last: usize) {
        let (keys, slots) = (self.keys.get_or_insert_default(), &mut self.slots);
        if keys.latest.len() > 2 * slots.len() {
            keys.latest.retain(|_, number| slots.index_of(*number) < slots.len());
        }
        let next = Some(slots.index_of(keys.next_number)).filter(|&it| it <= slots.len());
        for index in next.unwrap_or(0)..=last {
            let (request, number) = (&slots[index].request, slots.number(index));
            let (same_key, is_drop) =
                (keys.latest.insert(slots[index].stem, number), request.is_drop());
            let mut earlier = [same_key, keys.latest_drop].into_iter().flatten();
            slots[index].is_first = !is_drop && !earlier.any(|it| slots.index_of(it) < index);
            if is_drop {
                keys.latest_drop = Some(number);
            }
            keys.next_number = number.wrapping_add(1);
        }
    }

    /// Whether a later request on the same key has gone ahead, so that this one cannot go again.
    pub(super) fn is_overtaken(&self, index: usize) -> bool {
        let slot = &self.slots[index];
        let went = |later: &Slot| {
            (later.writes || slot.writes) && later.shares_key(slot) && later.has_gone()
        };
        self.slots.counts().in_order > 0 && self.slots.range(index + 1..).any(went)
    }

    /// The servers that a later write on this read's key was sent to, before its route was called.
    /// Even one that failed may have taken effect, and a second read there would see it.
    pub(super) fn written_ahead(&self, index: usize) -> Vec<ServerId> {
        let slot = &self.slots[index];
        if slot.writes || self.slots.counts().in_order == 0 {
            return Vec::new();
        }
        let writes = self.slots.range(index + 1..).filter(|it| it.writes && it.shares_key(slot));
        let server = |write: &Slot| match write.state() {
            State::Queued { replay: Some(it), .. } if it.reply.sent => {
                Some(it.leaf.server.health.id)
            }
            _ => None,
        };
        writes.filter_map(server).collect()
    }

    /// Whether a later write has gone ahead that leaves nothing of this one.
    pub(super) fn is_superseded(&self, index: usize) -> bool {
        let key = &self.slots[index].request.key;
        let went = |later: &Slot| {
            later.request.supersedes() && later.request.key == *key && later.has_gone()
        };
        self.slots.range(index + 1..).any(went)
    }
}
