//! A cache in miniature: with one key in N and an Nth of the memory, it hits about as often.
//!
//! It holds no keys or values, and samples fewer keys whenever it has too many items.

use super::access::{Access, FOR_EVER, Kind};
use super::model::Model;
use super::queues::{Item, Queues, Slot};

const ALL_PLACES: f64 = (1u64 << 32) as f64;
/// A miniature that is full with fewer items than the first of these says little.
const FEWEST_ITEMS: usize = 100;
const MOST_ITEMS: usize = 2048;
/// The longest that keys which have joined the sample are left out of the counts.
const SETTLING_SECONDS: u32 = 300;

#[derive(Clone)]
pub struct Miniature {
    /// That of the cache which it stands for.
    pub memory: u64,
    /// Reads that the real pool missed and that cache would have hit, and the reverse.
    pub gained: f64,
    pub lost: f64,
    model: Model,
    queues: Queues,
    /// It has the keys whose place is below this.
    bound: u32,
    /// Lower for a while after the bound has risen, since the new keys miss at first.
    counted: u32,
    settled_at: u32,
    /// How many items it had when it last evicted.
    full_at: Option<usize>,
    has_ttls: bool,
}

impl Miniature {
    pub fn new(model: Model, bound: u32) -> Self {
        Self {
            memory: *model.sizes().start(),
            gained: 0.0,
            lost: 0.0,
            model,
            queues: Queues::default(),
            bound,
            counted: bound,
            settled_at: 0,
            full_at: None,
            has_ttls: false,
        }
    }

    pub fn bound(&self) -> u32 {
        self.bound
    }

    /// The share of all keys whose reads it counts.
    pub fn share(&self) -> f64 {
        f64::from(self.counted) / ALL_PLACES
    }

    pub fn items(&self) -> usize {
        self.model.items(&self.queues)
    }

    pub fn is_telling(&self) -> bool {
        self.full_at.is_none_or(|items| items >= FEWEST_ITEMS)
    }

    fn capacity(&self) -> u64 {
        (self.memory as f64 * f64::from(self.bound) / ALL_PLACES) as u64
    }

    pub fn would_evict(&self, access: &Access, bytes: u32) -> bool {
        access.place < self.bound
            && self.queues.bytes.iter().sum::<u64>() + u64::from(bytes) > self.capacity()
    }

    /// `bytes` is the footprint of the item, should the access store one.
    pub fn apply(&mut self, access: &Access, bytes: u32) {
        let (&Access { id, place, ttl, now, .. }, model) = (access, self.model);
        if place >= self.bound {
            return;
        }
        self.has_ttls |= ttl.is_some_and(|ttl| ttl != FOR_EVER);
        let (stored, used) = (now, now);
        let new = Item {
            id,
            place,
            bytes,
            stored,
            used,
            ttl: ttl.unwrap_or(FOR_EVER),
            ..Item::default()
        };
        match (access.kind, self.find(id, now)) {
            (Kind::Read { hit }, Some(slot)) => {
                self.gained += self.weight(place, !hit);
                self.queues.item(slot).awaits_fill = !hit;
                self.touch(slot, access);
            }
            // With this much memory the client would have missed, and stored the item again.
            (Kind::Read { hit: true }, None) => {
                self.lost += self.weight(place, true);
                self.store(new);
            }
            (Kind::Store, Some(slot)) if self.queues.item(slot).awaits_fill => self.fill(slot, new),
            (Kind::Store, _) => self.store(new),
            (Kind::Grow, Some(slot)) => {
                let old = *self.queues.item(slot);
                self.store(Item {
                    bytes: old.bytes.saturating_add(access.len as u32),
                    used,
                    ..old
                });
            }
            (Kind::Use, Some(slot)) => self.touch(slot, access),
            (Kind::Delete, Some(slot)) => model.retire(&mut self.queues, slot),
            _ => {}
        }
    }

    /// How many reads this one stands for, if it `counts`.
    fn weight(&self, place: u32, counts: bool) -> f64 {
        if counts && place < self.counted { 1.0 / self.share() } else { 0.0 }
    }

    fn find(&mut self, id: u32, now: u32) -> Option<Slot> {
        let slot = self.queues.find(id).filter(|&slot| !self.model.is_ghost(&self.queues, slot))?;
        if self.queues.item(slot).is_expired(now) {
            self.model.retire(&mut self.queues, slot);
            return None;
        }
        Some(slot)
    }

    fn touch(&mut self, slot: Slot, access: &Access) {
        let item = self.queues.item(slot);
        if let Some(ttl) = access.ttl {
            (item.stored, item.ttl) = (access.now, ttl);
        }
        self.model.read(&mut self.queues, slot, access.now);
    }

    /// Takes the write that follows a real miss which was a hit here. It is no write to this
    /// cache, but it tells the TTL of an item that was only ever seen in reads.
    fn fill(&mut self, slot: Slot, new: Item) {
        let item = self.queues.item(slot);
        (item.ttl, item.awaits_fill) = (new.ttl, false);
        let (was_expired, is_resized) = (item.is_expired(new.stored), item.bytes != new.bytes);
        self.lost += self.weight(new.place, was_expired);
        if was_expired || is_resized {
            self.store(new);
        }
    }

    fn store(&mut self, item: Item) {
        let (old, capacity) = (self.queues.find(item.id), self.capacity());
        self.model.store(&mut self.queues, old, item, capacity);
        if self.model.fit(&mut self.queues, capacity, item.used) {
            (self.full_at, self.counted) = (Some(self.items()), self.bound);
        }
        while self.items() > MOST_ITEMS {
            self.narrow(self.bound - self.bound.div_ceil(8));
        }
    }

    fn narrow(&mut self, bound: u32) {
        (self.bound, self.counted) = (bound, self.counted.min(bound));
        self.queues.sweep(|item| item.place >= bound);
    }

    /// Drops what has expired, and samples as many keys as `ceiling` and its own room allow.
    pub fn tidy(&mut self, ceiling: u32, now: u32) {
        if self.has_ttls {
            self.queues.sweep(|item| item.is_expired(now));
        }
        if now >= self.settled_at {
            self.counted = self.bound;
        }
        if self.bound > ceiling {
            self.narrow(ceiling);
        } else if self.counted == self.bound && self.items() < MOST_ITEMS / 4 {
            self.bound = (2 * self.bound).clamp(1, ceiling);
            self.settled_at = now + SETTLING_SECONDS;
        }
    }

    pub fn flush(&mut self) {
        self.queues.sweep(|_| true);
    }
}
