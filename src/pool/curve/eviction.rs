//! The eviction policies in brief: the store's S3-FIFO, and memcached's segmented LRU.
//!
//! tests/admin/curve.rs holds them to the real ones.

use super::model::Model;
use super::queues::{Item, Queues, Slot};

/// The store's queues. A ghost is a key that has left, and takes no memory.
const PROBATION: usize = 0;
const MAIN: usize = 1;
const GHOSTS: usize = 2;
/// memcached's.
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

    pub fn read(self, queues: &mut Queues, slot: Slot) {
        let item = queues.item(slot);
        item.credit = (item.credit + 1).min(3);
        if let Self::Memcached = self
            && item.credit >= ACTIVE
            && queues.queue_of(slot) == COLD
        {
            queues.item(slot).credit = 1;
            queues.requeue(slot, WARM);
        }
    }

    /// Stores an item in place of `old`, which may be a ghost.
    pub fn store(self, queues: &mut Queues, old: Option<Slot>, item: Item) {
        let old = old.map(|slot| (queues.queue_of(slot), queues.remove(slot).credit));
        match (self, old) {
            (Self::Memcached, _) => queues.push(HOT, item),
            (_, None) => queues.push(PROBATION, item),
            (_, Some((queue, credit))) => queues.push(queue.min(MAIN), Item { credit, ..item }),
        }
    }

    /// Removes an item that was deleted or has expired.
    pub fn retire(self, queues: &mut Queues, slot: Slot) {
        let has_proved_itself = queues.queue_of(slot) == MAIN || queues.item(slot).credit > 0;
        let item = queues.remove(slot);
        if matches!(self, Self::Store { .. }) && has_proved_itself {
            leave_ghost(queues, item);
        }
    }

    /// Evicts until the items fit. Returns whether that took any.
    pub fn fit(self, queues: &mut Queues, capacity: u64, now: u32) -> bool {
        let is_over = |queues: &Queues| queues.bytes.iter().sum::<u64>() > capacity;
        let was_over = is_over(queues);
        if let Self::Memcached = self {
            balance(queues);
        }
        while is_over(queues) {
            match self {
                Self::Store { .. } => advance(queues, now),
                Self::Memcached => {
                    let victim = [COLD, HOT, WARM].into_iter().find_map(|it| queues.oldest(it));
                    victim.into_iter().for_each(|slot| _ = queues.remove(slot));
                }
            }
        }
        was_over
    }
}

/// Evicts or spares the store's next candidate.
fn advance(queues: &mut Queues, now: u32) {
    let slot = match (queues.oldest(PROBATION), queues.oldest(MAIN)) {
        (Some(young), Some(old)) => {
            let mut idle = |slot| u64::from(now.saturating_sub(queues.item(slot).used));
            let is_abandoned = idle(old) > (idle(young) + 1) * 64;
            let is_crowded = queues.bytes[PROBATION] * 9 > queues.bytes[MAIN];
            if is_crowded && !is_abandoned { young } else { old }
        }
        (Some(only), None) | (None, Some(only)) => only,
        (None, None) => return,
    };
    if let Some(credit) = queues.item(slot).credit.checked_sub(1) {
        queues.item(slot).credit = credit;
        return queues.requeue(slot, MAIN);
    }
    let (queue, item) = (queues.queue_of(slot), queues.remove(slot));
    if queue == PROBATION {
        leave_ghost(queues, item);
    }
}

/// The store's index has room for about one ghost an item.
fn leave_ghost(queues: &mut Queues, Item { id, place, .. }: Item) {
    queues.push(GHOSTS, Item { id, place, ttl: u32::MAX, ..Item::default() });
    while queues.lens[GHOSTS] > queues.lens[PROBATION] + queues.lens[MAIN]
        && let Some(oldest) = queues.oldest(GHOSTS)
    {
        queues.remove(oldest);
    }
}

/// Keeps memcached's hot and warm queues within their 20% and 40% of the bytes.
fn balance(queues: &mut Queues) {
    let total: u64 = queues.bytes.iter().sum();
    for (queue, fifths) in [(HOT, 1), (WARM, 2)] {
        while queues.bytes[queue] > total * fifths / 5
            && let Some(slot) = queues.oldest(queue)
        {
            let item = queues.item(slot);
            let next = if item.credit >= ACTIVE { WARM } else { COLD };
            item.credit = item.credit.min(1);
            queues.requeue(slot, next);
        }
    }
}
