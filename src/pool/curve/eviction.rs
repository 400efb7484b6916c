//! The eviction policies in brief: the store's own, and plain LRU for memcached.
//!
//! memcached's segments are aged and fed by a background thread, so that it hits about as often as
//! LRU does. A model of the segments without that predicts up to six points too many hits.
//! tests/admin/curve.rs holds them to the real ones.

use super::model::Model;
use super::queues::{HELD, Item, Queues, Slot};
use crate::store::ghosts::{GHOST_BYTES, MEMORY_PARTS};

/// The store's items are `HELD`, in the order in which its hand meets them. A ghost is a key that
/// has left.
const GHOSTS: usize = 1;
/// Bounds a miniature of large items, whose store has room for many ghosts.
const MOST_GHOSTS: usize = 2048;

impl Model {
    pub fn items(self, queues: &Queues) -> usize {
        queues.lens[HELD]
    }

    pub fn is_ghost(self, queues: &Queues, slot: Slot) -> bool {
        queues.queue_of(slot) == GHOSTS
    }

    pub fn read(self, queues: &mut Queues, slot: Slot) {
        let history = queues.item(slot).history;
        match self {
            Self::Store { .. } => queues.item(slot).history = queues.policy.read(history),
            Self::Memcached => queues.requeue(slot, HELD),
        }
    }

    /// Stores an item in place of `old`, which may be a ghost.
    pub fn store(self, queues: &mut Queues, old: Option<Slot>, item: Item, capacity: u64) {
        let old = old.map(|slot| (queues.queue_of(slot), queues.remove(slot).history));
        let history = match (self, old) {
            (Self::Memcached, _) => return queues.push(HELD, item),
            (_, Some((HELD, history))) => queues.policy.replacing(history),
            (_, ghost) => {
                queues.policy.take_in(item.bytes as usize, capacity as usize, item.used);
                queues.policy.arriving(ghost.map(|(_, history)| history.count()))
            }
        };
        queues.push(HELD, Item { history, ..item });
    }

    /// Removes an item that was deleted, has expired or is evicted.
    pub fn retire(self, queues: &mut Queues, slot: Slot) {
        let Item { id, place, history, .. } = queues.remove(slot);
        if let Self::Store { .. } = self {
            queues.push(GHOSTS, Item { id, place, history, ttl: u32::MAX, ..Item::default() });
        }
    }

    /// Evicts until the items fit. Returns whether that took any.
    pub fn fit(self, queues: &mut Queues, capacity: u64, now: u32) -> bool {
        let is_over = |queues: &Queues| queues.bytes.iter().sum::<u64>() > capacity;
        let was_over = is_over(queues);
        while is_over(queues)
            && let Some(slot) = queues.oldest(HELD)
        {
            match self {
                Self::Store { .. } => self.meet(queues, slot, now),
                Self::Memcached => self.retire(queues, slot),
            }
        }
        let most = (capacity as usize / MEMORY_PARTS / GHOST_BYTES).min(MOST_GHOSTS);
        while let Some(slot) = queues.oldest(GHOSTS).filter(|_| queues.lens[GHOSTS] > most) {
            queues.remove(slot);
        }
        was_over
    }

    /// The store's hand evicts the item or passes it.
    fn meet(self, queues: &mut Queues, slot: Slot, now: u32) {
        let Item { history, bytes, used, .. } = *queues.item(slot);
        let history = queues.policy.meet(history);
        let worth = queues.policy.worth(history, bytes as usize, now.saturating_sub(used));
        queues.item(slot).history = history;
        match queues.policy.condemns(worth) {
            true => self.retire(queues, slot),
            false => queues.requeue(slot, HELD),
        }
    }
}
