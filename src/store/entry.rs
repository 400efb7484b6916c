//! One key, present or not, with its shard locked.
//!
//! Everything done through one entry is atomic. A thread must drop its entry before it makes any
//! other call on the store, which might need the same lock.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::Store;
use super::arena::Chunk;
use super::index::Hash;
use super::layout::{Item, Tag};
use super::shard::Shard;
use crate::buffer::{Buf, Bytes};

pub struct Entry<'a> {
    pub(super) store: &'a Store,
    pub(super) shard: MutexGuard<'a, Shard>,
    pub(super) key: &'a [u8],
    pub(super) hash: Hash,
    pub(super) now: u32,
    pub(super) chunk: Option<Chunk>,
}

impl<'a> Entry<'a> {
    pub(super) fn new(store: &'a Store, key: &'a [u8], now: u32) -> Self {
        let hash = Hash::new(key, store.seed.load(Relaxed));
        let mut shard = store.lock(hash.shard(store.shards.len()), now);
        let chunk = shard.find(hash, key, now);
        Self { store, shard, key, hash, now, chunk }
    }

    pub fn item(&self) -> Option<Item> {
        self.chunk.map(|chunk| self.shard.arena.item(chunk, self.now))
    }

    /// The value where it lies, in pieces of up to a page; nothing if the item is absent.
    pub fn value(&self) -> impl Iterator<Item = &[u8]> {
        self.shard.value(self.chunk)
    }

    /// A copy of the value of `item`, which is this entry's.
    #[inline]
    pub fn copy_value(&self, item: &Item) -> Bytes {
        let mut copy = Buf::with_capacity(item.len);
        self.value().for_each(|part| copy.put(part));
        copy.freeze()
    }

    /// Records a client's read.
    pub fn bump(&mut self) {
        let Some(chunk) = self.chunk else { return };
        let Shard { arena, hand, .. } = &mut *self.shard;
        let tag = arena.tag(chunk);
        let read = tag.with(Tag::FETCHED, true).with_history(hand.policy.read(tag.history()));
        // A hot item's cache line stays shared among cores as long as nobody writes to it.
        if read != tag || arena.idle_seconds(chunk, self.now) > 0 {
            arena.set_tag(chunk, read);
            arena.set_last_access(chunk, self.now);
        }
    }

    /// Takes `expires`, `cas`, `stale` and `token_sent` from `item`, if the key is present.
    pub fn update(&mut self, item: &Item) {
        let Some(chunk) = self.chunk else { return };
        self.forget_record();
        let shard = &mut *self.shard;
        if shard.arena.tag(chunk).can_hold(item) {
            shard.arena.update(chunk, item);
            shard.expiry.note(shard.slabs.page_of(chunk), item.expires);
            return;
        }
        // A long value has every field from the start, so this one is short.
        let value = Vec::from_iter(shard.value(Some(chunk))).concat();
        let widened = Item {
            expires: item.expires,
            cas: item.cas,
            stale: item.stale,
            token_sent: item.token_sent,
            ..shard.arena.item(chunk, self.now)
        };
        self.put(&widened, &[&value]);
        self.shard.counters.total_items -= 1;
    }

    /// A CAS value that the store has not given before, above any that it gave this key.
    pub fn next_cas(&mut self) -> u64 {
        if self.shard.cas_block.is_empty() {
            self.shard.cas_block = self.store.take_cas_block();
        }
        self.shard.cas_block.start += 1;
        self.shard.cas_block.start - 1
    }

    /// Stores the concatenated parts, evicting as needed; `item.len` is ignored. An item that
    /// [`Store::fits`] refuses leaves the key absent.
    pub fn put(&mut self, item: &Item, value: &[&[u8]]) {
        let len = value.iter().map(|part| part.len()).sum();
        if !self.store.fits(self.key.len(), len) {
            return self.remove();
        }
        self.forget_record();
        let (key, item) = ((self.hash, self.key), Item { len, ..*item });
        self.chunk = self.shard.put(key, self.chunk, &item, value, self.now);
    }

    pub fn remove(&mut self) {
        self.forget_record();
        if let Some(chunk) = self.chunk.take() {
            self.shard.retire(self.hash, chunk);
        }
    }
}
