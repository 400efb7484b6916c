//! Keeps one client's commands on a key in order.
//!
//! Requests on the plain path do so by sharing a server connection. Any other request is
//! *guarded*: it does not start while an earlier one on its key is unfinished, nor a later one
//! while it is, unless both only read.

use foldhash::HashMap;

use super::{Pipeline, Slot, State};

/// Up to this many slots are searched as they are.
const FEW: usize = 32;

/// The keys of a deep pipeline, which spare each new key a search through all the others.
#[derive(Default)]
pub(super) struct Keys {
    /// The last ticket on each key, by its hash.
    latest: HashMap<u64, u32>,
    /// The last ticket that drops a namespace, and so may be on any key.
    latest_drop: Option<u32>,
    next_ticket: u32,
}

impl Slot {
    fn conflicts(&self, other: &Self) -> bool {
        (self.writes || other.writes)
            && (self.request.key.hash() == other.request.key.hash()
                || self.request.is_drop()
                || other.request.is_drop())
    }

    fn has_gone(&self) -> bool {
        !matches!(self.state, State::Held { .. } | State::Dropped(_))
    }
}

impl Pipeline {
    pub(super) fn guard(&mut self, index: usize) {
        self.guarded += usize::from(!std::mem::replace(&mut self.slots[index].guarded, true));
    }

    /// Whether an earlier request on the same key is unfinished.
    #[inline(never)]
    pub(super) fn must_wait(&mut self, index: usize) -> bool {
        if self.writes == 0 {
            return false;
        } else if index > FEW {
            self.note_keys(index);
        }
        let slot = &self.slots[index];
        let is_in_the_way =
            |earlier: &Slot| earlier.conflicts(slot) && !matches!(earlier.state, State::Done(_));
        !slot.is_first && self.slots.range(..index).rev().any(is_in_the_way)
    }

    /// Marks which of the slots up to this one are the first on their key.
    fn note_keys(&mut self, last: usize) {
        let (keys, base, len) = (self.keys.get_or_insert_default(), self.base, self.slots.len());
        let place = |ticket: u32| ticket.wrapping_sub(base) as usize;
        if keys.latest.len() > 2 * len {
            keys.latest.retain(|_, ticket| place(*ticket) < len);
        }
        let next = Some(place(keys.next_ticket)).filter(|&next| next <= len).unwrap_or(0);
        for index in next..=last {
            let (slot, ticket) = (&mut self.slots[index], base.wrapping_add(index as u32));
            let same_key = keys.latest.insert(slot.request.key.hash(), ticket);
            let follows =
                [same_key, keys.latest_drop].into_iter().flatten().any(|it| place(it) < index);
            slot.is_first = !follows && !slot.request.is_drop();
            if slot.request.is_drop() {
                keys.latest_drop = Some(ticket);
            }
            keys.next_ticket = ticket.wrapping_add(1);
        }
    }

    /// Whether a later request on the same key has gone ahead, so that this one cannot go again.
    pub(super) fn is_overtaken(&self, index: usize) -> bool {
        let went = |later: &Slot| later.conflicts(&self.slots[index]) && later.has_gone();
        self.writes > 0 && self.slots.range(index + 1..).any(went)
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
