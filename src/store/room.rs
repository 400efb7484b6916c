//! Makes room in a shard, cheapest way first: a free chunk, an unused page, a page that another
//! class can spare, expired items, and last a live item.
//!
//! Victims are chosen without regard to class. Once a class has a page's worth of holes, the items
//! on one of its pages move into them and the page is free for any use. So pages follow demand,
//! and moving one evicts nothing.

use super::arena::Chunk;
use super::layout::Tag;
use super::shard::Shard;
use super::slabs::Page;

impl Shard {
    /// Fails only when there is nothing left to evict.
    pub fn allocate(&mut self, class: usize, now: u32) -> Option<Chunk> {
        loop {
            if let Some(chunk) = self.slabs.take_chunk(&mut self.arena, class) {
                return Some(chunk);
            }
            match self.slabs.take_page(&self.arena) {
                Some(page) => self.slabs.carve(&mut self.arena, page, class),
                None => self.make_room(now)?,
            }
        }
    }

    /// Fails only when there is nothing left to evict.
    pub fn allocate_page(&mut self, now: u32) -> Option<Page> {
        loop {
            match self.slabs.take_page(&self.arena) {
                Some(page) => return Some(page),
                None => self.make_room(now)?,
            }
        }
    }

    /// Does one page's worth of the work that harms no live item; `None` if there is none.
    pub fn tidy(&mut self, now: u32) -> Option<()> {
        self.vacate().or_else(|| self.sweep(now))
    }

    fn make_room(&mut self, now: u32) -> Option<()> {
        self.tidy(now).or_else(|| {
            let victim = self.victim(now)?;
            self.evict(victim, now);
            Some(())
        })
    }

    fn vacate(&mut self) -> Option<()> {
        let page = self.slabs.detach_spare_page(&mut self.arena)?;
        for chunk in self.slabs.chunks(page) {
            if self.arena.tag(chunk) != Tag::FREE {
                self.relocate(chunk);
            }
        }
        self.expiry.forget(page);
        self.slabs.return_page(page);
        self.counters.slabs_moved += 1;
        Some(())
    }

    fn relocate(&mut self, chunk: Chunk) {
        let (arena, class) = (&mut self.arena, self.slabs.class_of(chunk));
        let copy = (self.slabs.take_chunk(arena, class))
            .expect("a class gives up a page only if it has a page's worth of free chunks");
        arena.copy(chunk, copy, self.slabs.classes[class].chunk_bytes);
        if arena.tag(copy) == Tag::PIECE {
            return self.relink_piece(chunk, copy);
        }
        let hash = self.index.hash_of(arena, copy);
        self.index.redirect(arena, hash, chunk, copy);
        self.expiry.note(self.slabs.page_of(copy), arena.expires(copy));
        if let Some(first) = arena.first_piece(copy) {
            arena.set_first_piece(copy, first);
        }
        self.shelter(copy);
    }

    fn relink_piece(&mut self, piece: Chunk, copy: Chunk) {
        let arena = &mut self.arena;
        match arena.prev(copy) {
            Some(item) if arena.tag(item).is_item() => arena.set_first_piece(item, copy),
            Some(prev) => arena.set_next(prev, Some(copy)),
            None => self.unfinished.oldest = Some(copy),
        }
        if let Some(next) = arena.next(copy) {
            arena.set_prev(next, Some(copy));
        }
        if self.unfinished.newest == Some(piece) {
            self.unfinished.newest = Some(copy);
        }
    }

    fn sweep(&mut self, now: u32) -> Option<()> {
        let page = self.expiry.due(now)?;
        self.expiry.forget(page);
        let (mut inspected, mut found) = (0, 0);
        for chunk in self.slabs.chunks(page) {
            inspected += 1;
            if !self.arena.tag(chunk).is_item() {
                continue;
            }
            if self.arena.is_expired(chunk, now) {
                found += 1;
                self.reclaim(chunk);
            } else {
                self.expiry.note(page, self.arena.expires(chunk));
            }
        }
        self.expiry.charge(inspected, found);
        Some(())
    }

    pub fn evict(&mut self, chunk: Chunk, now: u32) {
        if self.arena.is_expired(chunk, now) {
            return self.reclaim(chunk);
        }
        let tag = self.arena.tag(chunk);
        let hash = self.index.hash_of(&self.arena, chunk);
        if !self.demote(hash, chunk, now) {
            let counters = &mut self.counters.classes[self.slabs.class_of(chunk)];
            counters.evicted += 1;
            counters.evicted_nonzero += u64::from(self.arena.expires(chunk) != 0);
            counters.evicted_unfetched += u64::from(!tag.has(Tag::FETCHED));
            counters.evicted_time = self.arena.idle_seconds(chunk, now).into();
        }
        self.retire(hash, chunk);
    }
}
