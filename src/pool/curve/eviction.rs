//! The eviction policies in brief: the store's own, and memcached's segmented LRU.
//!
//! tests/admin/curve.rs holds them to the real ones.

use super::model::Model;
use super::queues::{HELD, Item, Queues, Slot};
use crate::store::ghosts::{GHOST_BYTES, MEMORY_PARTS};

/// The store's items are `HELD`, in the order in which its hand meets them. A ghost is a key that
/// has left.
const GHOSTS: usize = 2;
/// Bounds a miniature of large items, whose store has room for many ghosts.
const MOST_GHOSTS: usize = 2048;
/// memcached's queues.
const HOT: usize = 0;
const WARM: usize = 1;
const COLD: usize = 2;

/// memcached marks an item as active at its second read.
const ACTIVE: u8 = 2;

impl Model {
    pub fn items(self, queues: &Queues) -> usize {
        let ghosts = if let Self::Store { .. } = self { queues.lens[GHOSTS] } else { 0 };
        queues.lens.iter().sum::<usize>() - ghosts
    }

    pub fn is_ghost(self, queues: &Queues, slot: Slot) -> bool {
        matches!(self, Self::Store { .. }) && queues.queue_of(slot) == GHOSTS
    }

    pub fn read(self, queues: &mut Queues, slot: Slot, now: u32) {
        let Item { credit, history, .. } = *queues.item(slot);
        // memcached renews an item's age only as it becomes active.
        if matches!(self, Self::Store { .. }) || credit + 1 == ACTIVE {
            queues.item(slot).used = now;
        }
        match self {
            Self::Store { .. } => queues.item(slot).history = queues.policy.read(history),
            Self::Memcached if credit + 1 >= ACTIVE && queues.queue_of(slot) == COLD => {
                queues.item(slot).credit = 1;
                queues.requeue(slot, WARM);
            }
            Self::Memcached => queues.item(slot).credit = (credit + 1).min(ACTIVE),
        }
    }

    /// Stores an item in place of `old`, which may be a ghost.
    pub fn store(self, queues: &mut Queues, old: Option<Slot>, item: Item, capacity: u64) {
        let old = old.map(|slot| (queues.queue_of(slot), queues.remove(slot).history));
        let history = match (self, old) {
            (Self::Memcached, _) => return queues.push(HOT, item),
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
        match self {
            Self::Store { .. } => {
                while is_over(queues)
                    && let Some(slot) = queues.oldest(HELD)
                {
                    self.meet(queues, slot, now);
                }
                let most = (capacity as usize / MEMORY_PARTS / GHOST_BYTES).min(MOST_GHOSTS);
                while let Some(slot) = queues.oldest(GHOSTS).filter(|_| queues.lens[GHOSTS] > most)
                {
                    queues.remove(slot);
                }
            }
            Self::Memcached => {
                balance(queues, now);
                while is_over(queues) {
                    let victim = [COLD, HOT, WARM].into_iter().find_map(|it| queues.oldest(it));
                    victim.into_iter().for_each(|slot| _ = queues.remove(slot));
                }
            }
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

/// Keeps memcached's hot and warm queues within their 20% and 40% of the bytes, and their items
/// within a fifth of and twice the age of the oldest cold one.
fn balance(queues: &mut Queues, now: u32) {
    let total: u64 = queues.bytes.iter().sum();
    let age = |item: &Item| now.saturating_sub(item.used);
    let cold_age = queues.oldest(COLD).map_or(0, |slot| age(queues.item(slot)));
    for (queue, fifths, most_age) in [(HOT, 1, cold_age / 5), (WARM, 2, cold_age.saturating_mul(2))]
    {
        while let Some(slot) = queues.oldest(queue) {
            let is_full = queues.bytes[queue] > total * fifths / 5;
            let item = queues.item(slot);
            let next = match item.credit >= ACTIVE {
                true => WARM,
                false if is_full || age(item) > most_age => COLD,
                false => break,
            };
            item.credit = item.credit.min(1);
            queues.requeue(slot, next);
        }
    }
}
