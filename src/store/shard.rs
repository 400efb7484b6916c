//! One independent part of the store: finding, storing and removing its items.
//!
//! Between calls, every item is in the index, and the expiry tree covers it.
//! Allocating may move or evict any item, so a chunk handle does not outlive an allocation.

use std::ops::Range;
use std::{io, iter, mem};

use super::arena::{Arena, Chunk, LINK_BYTES, List};
use super::disk::Shelf;
use super::eviction::Hand;
use super::expiry::Expiry;
use super::ghosts::Ghosts;
use super::index::{Hash, Index};
use super::layout::{Item, MAX_INLINE_BYTES, Tag};
use super::settings::Geometry;
use super::slabs::Slabs;
use super::stats::Counters;

/// A value is split if its chunk would waste more than this and more than a 32nd of it.
const TOLERATED_WASTE: usize = 48;

// Aligned so that neighbouring shards' locks share no cache line.
#[repr(align(128))]
pub struct Shard {
    pub arena: Arena,
    pub slabs: Slabs,
    pub index: Index,
    pub hand: Hand,
    pub ghosts: Ghosts,
    pub expiry: Expiry,
    pub counters: Counters,
    /// The pieces written so far of the value being stored.
    pub unfinished: List,
    /// What is left of the block of CAS values that it last took from the store.
    pub cas_block: Range<u64>,
    pub flush_at: Option<u32>,
    pub shelf: Option<Box<Shelf>>,
}

impl Shard {
    pub fn new(geometry: &Geometry, seed: u64) -> io::Result<Self> {
        Ok(Self {
            arena: Arena::new(geometry.pages_per_shard * geometry.page_bytes)?,
            slabs: Slabs::new(geometry),
            index: Index::new(seed, geometry),
            hand: Hand::default(),
            ghosts: Ghosts::new(geometry.ghost_bytes),
            expiry: Expiry::new(geometry.pages_per_shard),
            counters: Counters::new(geometry.chunk_sizes.len()),
            unfinished: List::default(),
            cas_block: 0..0,
            flush_at: None,
            shelf: None,
        })
    }

    /// Runs before every use, so whatever the shard holds by then was stored before the flush.
    pub fn flush_if_due(&mut self, now: u32) {
        if self.flush_at.take_if(|at| *at <= now).is_some() {
            self.slabs.clear();
            self.index.clear();
            self.expiry.clear();
            self.hand = Hand::default();
            self.counters.clear_contents();
            self.shelf.iter_mut().for_each(|shelf| shelf.flushed());
        }
    }

    pub fn find(&mut self, hash: Hash, key: &[u8], now: u32) -> Option<Chunk> {
        let chunk = self.index.find(&self.arena, hash, key)?;
        if self.arena.is_expired(chunk, now) {
            self.reclaim(chunk);
            return None;
        }
        Some(chunk)
    }

    pub fn value(&self, chunk: Option<Chunk>) -> impl Iterator<Item = &[u8]> {
        let first = chunk.and_then(|chunk| self.arena.first_piece(chunk));
        iter::successors(first, |&piece| self.arena.next(piece))
            .map(|piece| {
                let len = self.slabs.piece_bytes(self.slabs.class_of(piece));
                self.arena.bytes(piece.offset() + LINK_BYTES, len)
            })
            .chain(chunk.map(|chunk| self.arena.inline_value(chunk)))
    }

    /// Stores an item in place of `old`, whose history it inherits.
    /// Fails only if the item would not fit an empty shard.
    pub fn put(
        &mut self,
        (hash, key): (Hash, &[u8]),
        old: Option<Chunk>,
        item: &Item,
        value: &[&[u8]],
        now: u32,
    ) -> Option<Chunk> {
        let replaced = old.map(|old| self.arena.tag(old).history());
        let ghost = match old {
            Some(old) => {
                self.remove(hash, old);
                None
            }
            None => self.slabs.has_filled().then(|| self.ghosts.take(hash)).flatten(),
        };
        self.hand.begin_write();
        self.fit_slots(0, now);
        if self.index.needs_page() {
            let page = self.allocate_page(now)?;
            self.index.add_page(page);
        }
        let Some(chunk) = self.write(key, item, value, now) else {
            let pieces = mem::take(&mut self.unfinished);
            self.free_pieces(pieces.oldest);
            return None;
        };
        while let Err(in_the_way) = self.index.insert(&mut self.arena, hash, chunk) {
            self.evict(in_the_way, now);
        }
        let (bytes, policy) = (self.arena.item_bytes(chunk), &mut self.hand.policy);
        if replaced.is_none() {
            policy.take_in(bytes, self.slabs.capacity(), now);
        }
        let history = replaced.map_or(policy.arriving(ghost), |old| policy.replacing(old));
        policy.enter(history, bytes);
        self.arena.set_tag(chunk, self.arena.tag(chunk).with_history(history));
        self.shelter(chunk);
        self.expiry.note(self.slabs.page_of(chunk), item.expires);
        Some(chunk)
    }

    /// Removes an item that is not being replaced. Its ghost keeps its count for the key's next
    /// value, which matters only in a shard that has to evict.
    pub fn retire(&mut self, hash: Hash, chunk: Chunk) {
        if self.slabs.has_filled() {
            self.ghosts.leave(hash, self.arena.tag(chunk).history().count());
        }
        self.remove(hash, chunk);
    }

    /// Removes an expired item.
    pub fn reclaim(&mut self, chunk: Chunk) {
        let counters = &mut self.counters.classes[self.slabs.class_of(chunk)];
        counters.reclaimed += 1;
        counters.expired_unfetched += u64::from(!self.arena.tag(chunk).has(Tag::FETCHED));
        let hash = self.index.hash_of(&self.arena, chunk);
        // Its record has expired with it, and would only be read in vain.
        self.shelf.iter_mut().for_each(|shelf| shelf.forget(&mut self.arena, hash));
        self.retire(hash, chunk);
    }

    pub fn remove(&mut self, hash: Hash, chunk: Chunk) {
        if let Some(page) = self.index.remove(&mut self.arena, hash, chunk) {
            self.slabs.return_page(page);
        }
        self.hand.policy.leave(self.arena.tag(chunk).history(), self.arena.item_bytes(chunk));
        self.free_pieces(self.arena.first_piece(chunk));
        let used = self.arena.tag(chunk).header_bytes() + self.arena.inline_value(chunk).len();
        let counters = &mut self.counters.classes[self.slabs.class_of(chunk)];
        counters.number -= 1;
        counters.mem_requested -= used as u64;
        self.slabs.free(&mut self.arena, chunk);
    }

    fn free_pieces(&mut self, mut next: Option<Chunk>) {
        while let Some(piece) = next {
            next = self.arena.next(piece);
            let class = self.slabs.class_of(piece);
            self.counters.classes[class].mem_requested -=
                self.slabs.classes[class].chunk_bytes as u64;
            self.slabs.free(&mut self.arena, piece);
        }
    }

    /// Fills pieces until the rest of the value suits one chunk, then writes the item there.
    fn write(&mut self, key: &[u8], item: &Item, value: &[&[u8]], now: u32) -> Option<Chunk> {
        let mut source = Source { part: &[], rest: value };
        let mut left = item.len;
        let mut header = Tag::new(key, item, false).header_bytes();
        let class = loop {
            let class = self.slabs.class_for(header + left);
            let Some(piece) = self.piece_class(class, header, left, item.len) else {
                break class;
            };
            left -= self.write_piece(piece, &mut source, now)?;
            header = Tag::new(key, item, true).header_bytes();
        };
        let chunk = self.allocate(class, now)?;
        let first = mem::take(&mut self.unfinished).oldest;
        let tag = Tag::new(key, item, first.is_some());
        source.fill(self.arena.write_header(chunk, tag, key, item, left));
        if let Some(first) = first {
            self.arena.set_first_piece(chunk, first);
        }
        self.counters.total_items += 1;
        let counters = &mut self.counters.classes[class];
        counters.number += 1;
        counters.mem_requested += (header + left) as u64;
        Some(chunk)
    }

    /// The largest piece that the `left` bytes of a value fill, unless `class` suits them as is.
    fn piece_class(&self, class: usize, header: usize, left: usize, len: usize) -> Option<usize> {
        let tolerated = TOLERATED_WASTE.max(len / 32);
        match self.slabs.classes.get(class) {
            Some(it) if left <= MAX_INLINE_BYTES && it.chunk_bytes - header - left <= tolerated => {
                None
            }
            _ => self.slabs.class_for(LINK_BYTES + left + 1).checked_sub(1),
        }
    }

    fn write_piece(&mut self, class: usize, source: &mut Source, now: u32) -> Option<usize> {
        let piece = self.allocate(class, now)?;
        let len = self.slabs.piece_bytes(class);
        self.arena.set_tag(piece, Tag::PIECE);
        self.unfinished.push(&mut self.arena, piece);
        source.fill(self.arena.bytes_mut(piece.offset() + LINK_BYTES, len));
        self.counters.classes[class].mem_requested += (LINK_BYTES + len) as u64;
        Some(len)
    }
}

/// The unread bytes of a value given in parts.
struct Source<'a> {
    part: &'a [u8],
    rest: &'a [&'a [u8]],
}

impl Source<'_> {
    fn fill(&mut self, mut target: &mut [u8]) {
        while target.len() > self.part.len() {
            let (filled, unfilled) = target.split_at_mut(self.part.len());
            filled.copy_from_slice(self.part);
            target = unfilled;
            (self.part, self.rest) = (self.rest[0], &self.rest[1..]);
        }
        let (taken, left) = self.part.split_at(target.len());
        target.copy_from_slice(taken);
        self.part = left;
    }
}
