//! One shard's part of the log, used under the shard's lock.
//!
//! Every record that a restart could bring back has a slot here, or else a tombstone on its way to
//! the journal, for which replies about its key wait. So a write that finds no slot has nothing
//! to undo.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::HashMap;

use super::log::Log;
use super::slots::{Slot, Slots};
use crate::store::arena::{Arena, Chunk};
use crate::store::index::Hash;
use crate::store::shard::Shard;

/// An item that expires this soon is not worth a write.
const LEAST_SECONDS_LEFT: u32 = 2;

pub struct Shelf {
    pub log: Arc<Log>,
    pub(super) shard: usize,
    pub(super) slots: Slots,
    pub(super) most_pages_per_table: usize,
    /// By the start of their segment, how many items are there and not in memory.
    pub(super) counts: VecDeque<(u64, u64)>,
    /// Items lost from the log to make room.
    pub(super) evicted: u64,
    /// The tickets of tombstones that may not be committed yet, by fingerprint.
    pub(super) tombstones: HashMap<u64, u64>,
    pub(super) last_ticket: u64,
}

impl Shelf {
    pub(super) fn fingerprint(&self, hash: Hash) -> u64 {
        #[cfg(test)]
        return hash.fingerprint() & self.log.mask.load(SeqCst);
        #[cfg(not(test))]
        hash.fingerprint()
    }

    /// The slot that may be this key's, with its position.
    pub(super) fn find(&self, arena: &Arena, hash: Hash) -> Option<(Slot, u64)> {
        let slot =
            self.slots.get(arena, self.fingerprint(hash)).filter(|_| !self.log.has_failed())?;
        Some((slot, slot.position(self.log.floor.load(SeqCst))?))
    }

    pub fn has(&self, arena: &Arena, hash: Hash) -> bool {
        self.find(arena, hash).is_some()
    }

    /// The ticket that a reply about this key must wait for, if any.
    #[inline]
    pub fn hold(&mut self, hash: Hash) -> Option<u64> {
        let mut ticket = self.log.barrier.load(SeqCst);
        if !self.tombstones.is_empty() {
            match self.log.is_committed(self.last_ticket) {
                true => self.tombstones = HashMap::default(),
                false => {
                    ticket = ticket.max(*self.tombstones.get(&self.fingerprint(hash)).unwrap_or(&0))
                }
            }
        }
        (!self.log.is_committed(ticket)).then_some(ticket)
    }

    /// The key is changing, so whatever record has its fingerprint goes.
    pub fn forget(&mut self, arena: &mut Arena, hash: Hash) {
        if let Some(slot) = self.slots.remove(arena, self.fingerprint(hash)) {
            self.bury(slot);
        }
    }

    fn bury(&mut self, slot: Slot) {
        if slot.position(self.log.floor.load(SeqCst)).is_none() {
            return;
        }
        self.count(Some(slot), -1);
        let ticket = self.log.bury(slot.fingerprint());
        if self.tombstones.len() == self.tombstones.capacity() {
            self.tombstones.retain(|_, ticket| !self.log.is_committed(*ticket));
            self.tombstones.reserve(self.tombstones.len());
        }
        if ticket > 0 {
            self.tombstones.insert(slot.fingerprint(), ticket);
            self.last_ticket = ticket;
        }
    }

    pub(super) fn insert(&mut self, arena: &mut Arena, segment: u64, slot: Slot) {
        if self.counts.back().is_none_or(|(start, _)| *start < segment) {
            self.drop_old_counts();
            self.counts.push_back((segment, 0));
        }
        let old = self.slots.insert(arena, slot);
        self.count(old, -1);
        self.counts.back_mut().into_iter().for_each(|(_, count)| *count += 1);
    }

    /// Notes that the key's item has come into memory or left it. Returns whether that is news.
    pub fn set_in_memory(&mut self, arena: &mut Arena, hash: Hash, on: bool) -> bool {
        let found = self.find(arena, hash).filter(|(slot, _)| slot.in_memory() != on);
        let Some((slot, _)) = found else { return false };
        self.slots.insert(arena, slot.with_in_memory(on));
        self.count(Some(slot.with_in_memory(false)), if on { -1 } else { 1 });
        true
    }

    pub(super) fn count(&mut self, slot: Option<Slot>, change: i64) {
        let slot = slot.filter(|slot| !slot.in_memory());
        let Some(position) = slot.and_then(|it| it.position(self.log.floor.load(SeqCst))) else {
            return;
        };
        if let Some(at) = self.counts.partition_point(|it| it.0 <= position).checked_sub(1) {
            self.counts[at].1 = self.counts[at].1.saturating_add_signed(change);
        }
    }

    fn drop_old_counts(&mut self) {
        let floor = self.log.floor.load(SeqCst);
        while let Some((_, count)) = self.counts.pop_front_if(|(start, _)| *start < floor) {
            self.evicted += count;
        }
    }

    /// Items that are only in the log, items lost from it, and the bytes of the slots.
    pub fn figures(&mut self) -> (u64, u64, u64) {
        self.drop_old_counts();
        let items = self.counts.iter().filter(|_| !self.log.has_failed()).map(|it| it.1).sum();
        (items, self.evicted, self.slots.bytes() as u64)
    }

    /// The shard has been flushed, and has taken its pages back.
    pub fn flushed(&mut self) {
        self.slots.clear();
        self.counts.clear();
        self.log.flushed(self.shard);
    }

    fn is_needed(&self) -> bool {
        !self.log.has_failed() && (self.log.is_tier || self.log.is_loading())
    }
}

impl Shard {
    /// Offers the log an item that is about to be evicted. Returns whether it has it now.
    pub fn demote(&mut self, hash: Hash, chunk: Chunk, now: u32) -> bool {
        let Some(mut shelf) = self.shelf.take() else { return false };
        let (item, fingerprint) = (self.arena.item(chunk, now), shelf.fingerprint(hash));
        let is_wanted = shelf.log.is_tier && !shelf.log.has_failed() && !item.transient;
        let mut is_kept = is_wanted && shelf.set_in_memory(&mut self.arena, hash, false);
        if is_wanted
            && !is_kept
            && (item.expires == 0 || item.expires - now >= LEAST_SECONDS_LEFT)
            && shelf.slots.has_room(fingerprint)
        {
            let likely = self.is_proven(chunk);
            let (key, value) = (self.arena.key(chunk), self.value(Some(chunk)));
            let offered = shelf.log.offer((fingerprint, key), &item, value, (likely, now));
            if let Some((segment, position, len)) = offered {
                shelf.insert(&mut self.arena, segment, Slot::new(fingerprint, position, len));
                is_kept = true;
            }
        }
        self.shelf = Some(shelf);
        is_kept
    }

    /// Resizes the tables that need it, to hold `expected` slots each if that is more than they
    /// have. Like any allocation, this may evict.
    #[inline]
    pub fn fit_slots(&mut self, expected: usize, now: u32) {
        while let Some(table) = self.shelf.as_mut().and_then(|shelf| shelf.slots.unfit.pop()) {
            self.fit_table(table, expected, now);
        }
    }

    #[cold]
    fn fit_table(&mut self, table: usize, expected: usize, now: u32) -> Option<()> {
        let shelf = self.shelf.as_ref()?;
        let floor = shelf.log.floor.load(SeqCst);
        let is_live = |slot: &Slot| slot.position(floor).is_some();
        let live = shelf.slots.all(&self.arena, table).filter(is_live).count();
        let wanted = match shelf.is_needed() {
            true => shelf.slots.pages_for(live.max(expected)).min(shelf.most_pages_per_table),
            false => 0,
        };
        let mut pages = shelf.slots.pages(table).to_vec();
        while pages.len() < wanted
            && let Some(page) = self.allocate_page(now)
        {
            pages.push(page);
        }
        pages.drain(wanted.min(pages.len())..).for_each(|page| self.slabs.return_page(page));
        let shelf = self.shelf.as_mut()?;
        let mut slots = Vec::from_iter(shelf.slots.all(&self.arena, table).filter(is_live));
        // Allocating has demoted a few more, which fit unless the table is as large as it may be.
        let room = shelf.slots.room_in(pages.len());
        if slots.len() > room + room / 16 {
            slots.select_nth_unstable_by_key(room, |slot| std::cmp::Reverse(slot.position(floor)));
            for oldest in slots.drain(room..) {
                shelf.evicted += u64::from(!oldest.in_memory());
                shelf.bury(oldest);
            }
        }
        shelf.slots.rebuild(&mut self.arena, table, pages, &slots);
        Some(())
    }

    /// Gives back the pages of slots that are of no more use.
    pub fn release_slots(&mut self) {
        let Some(shelf) = self.shelf.as_mut().filter(|shelf| !shelf.is_needed()) else { return };
        for table in 0..shelf.slots.tables() {
            shelf.slots.pages(table).iter().for_each(|page| self.slabs.return_page(*page));
        }
        shelf.slots.clear();
        shelf.slots.unfit.clear();
        shelf.counts.clear();
    }
}
