//! A miniature's items, each in one of three queues and found by its id.

use foldhash::HashMap;

use crate::store::policy::{History, Policy};

/// The queue whose items the store's policy counts.
pub const HELD: usize = 0;

/// An item's position, which holds until it is removed.
pub type Slot = u16;

#[derive(Clone, Copy, Default)]
pub struct Item {
    pub id: u32,
    pub place: u32,
    pub bytes: u32,
    /// It expires `ttl` seconds after `stored`.
    pub stored: u32,
    pub ttl: u32,
    pub used: u32,
    /// In memcached, reads that have not yet bought it anything.
    pub credit: u8,
    /// In the store.
    pub history: History,
    /// The real pool has missed it, so the next write is one that this cache would not have had.
    pub awaits_fill: bool,
}

impl Item {
    pub fn is_expired(&self, now: u32) -> bool {
        self.stored.saturating_add(self.ttl) <= now
    }
}

#[derive(Clone, Copy, Default)]
struct Link {
    item: Item,
    queue: u8,
    older: Slot,
    newer: Slot,
}

#[derive(Clone)]
pub struct Queues {
    /// Each queue is a ring through the link that has its number, which holds no item.
    links: Vec<Link>,
    free: Vec<Slot>,
    slots: HashMap<u32, Slot>,
    pub bytes: [u64; 3],
    pub lens: [usize; 3],
    pub policy: Policy,
}

impl Default for Queues {
    fn default() -> Self {
        let links = (0..3).map(|it| Link { older: it, newer: it, ..Link::default() }).collect();
        let (slots, policy) = Default::default();
        Self { links, free: Vec::new(), slots, bytes: [0; 3], lens: [0; 3], policy }
    }
}

impl Queues {
    pub fn find(&self, id: u32) -> Option<Slot> {
        self.slots.get(&id).copied()
    }

    /// Its `id` and `bytes` must stay as they are, and only the policy changes its `history`.
    pub fn item(&mut self, slot: Slot) -> &mut Item {
        &mut self.link(slot).item
    }

    pub fn queue_of(&self, slot: Slot) -> usize {
        self.links[usize::from(slot)].queue.into()
    }

    pub fn oldest(&self, queue: usize) -> Option<Slot> {
        (self.lens[queue] > 0).then(|| self.links[queue].newer)
    }

    /// Adds an item whose id is not here yet.
    pub fn push(&mut self, queue: usize, item: Item) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.links.push(Link::default());
            (self.links.len() - 1) as Slot
        });
        self.slots.insert(item.id, slot);
        *self.item(slot) = item;
        self.attach(slot, queue);
    }

    pub fn remove(&mut self, slot: Slot) -> Item {
        self.detach(slot);
        let item = *self.item(slot);
        self.slots.remove(&item.id);
        self.free.push(slot);
        item
    }

    /// Makes it the newest of that queue.
    pub fn requeue(&mut self, slot: Slot, queue: usize) {
        self.detach(slot);
        self.attach(slot, queue);
    }

    /// Removes the items that are `unwanted`.
    pub fn sweep(&mut self, unwanted: impl Fn(&Item) -> bool) {
        for queue in 0..3 {
            let mut slot = self.link(queue).newer;
            while slot != queue {
                let Link { item, newer, .. } = *self.link(slot);
                if unwanted(&item) {
                    self.remove(slot);
                }
                slot = newer;
            }
        }
    }

    fn link(&mut self, slot: Slot) -> &mut Link {
        &mut self.links[usize::from(slot)]
    }

    fn attach(&mut self, slot: Slot, queue: usize) {
        let older = std::mem::replace(&mut self.links[queue].older, slot);
        self.link(older).newer = slot;
        let link = self.link(slot);
        (link.queue, link.older, link.newer) = (queue as u8, older, queue as Slot);
        let Item { bytes, history, .. } = link.item;
        self.bytes[queue] += u64::from(bytes);
        self.lens[queue] += 1;
        if queue == HELD {
            self.policy.enter(history, bytes as usize);
        }
    }

    fn detach(&mut self, slot: Slot) {
        let Link { item, queue, older, newer } = *self.link(slot);
        self.link(older).newer = newer;
        self.link(newer).older = older;
        self.bytes[usize::from(queue)] -= u64::from(item.bytes);
        self.lens[usize::from(queue)] -= 1;
        if usize::from(queue) == HELD {
            self.policy.leave(item.history, item.bytes as usize);
        }
    }
}
