//! A shard's bytes, the 32-bit handles that name chunks in them, and lists of chunks.
//!
//! Every chunk opens with a tag. In a free chunk or a piece of a value, its two neighbours on a list
//! come next: the class's free list, or the pieces of that value.

use std::io;

use memmap2::{Advice, MmapMut, MmapOptions};

/// Chunks start on multiples of this many bytes.
pub const ALIGN: usize = 4;
/// Bytes in a tag and two links.
pub const LINK_BYTES: usize = 12;
const PREV: usize = 4;
const NEXT: usize = 8;
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// From here on, the unused part of the last huge page is at most an eighth of what is in use.
const HUGE_AHEAD_FROM: usize = 8 * HUGE_PAGE_BYTES;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Chunk(pub u32);

impl Chunk {
    pub fn at(offset: usize) -> Self {
        Self((offset / ALIGN) as u32)
    }

    pub fn offset(self) -> usize {
        self.0 as usize * ALIGN
    }
}

pub struct Arena(MmapMut);

impl Arena {
    /// Reserves addresses only: the kernel supplies memory on first touch.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
        // Only a hint, which a kernel without huge pages refuses.
        let _ = map.advise(Advice::NoHugePage);
        Ok(Self(map))
    }

    /// Notes that use has grown to this many bytes. Huge pages spare lookups their TLB misses,
    /// but become resident whole. So at first it asks for them only where all is in use already.
    pub fn reached(&self, bytes: usize) {
        if bytes.is_multiple_of(HUGE_PAGE_BYTES) && bytes <= HUGE_AHEAD_FROM {
            let len = if bytes == HUGE_AHEAD_FROM { self.0.len() } else { bytes };
            let _ = self.0.advise_range(Advice::HugePage, 0, len);
        }
    }

    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        &self.0[offset..offset + len]
    }

    /// Asks the processor to load these bytes into its cache, without waiting for them.
    pub fn prefetch(&self, offset: usize, len: usize) {
        let lines = (offset..offset + len).step_by(64);
        lines.filter_map(|at| self.0.get(at)).for_each(crate::sys::prefetch);
    }

    pub fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        &mut self.0[offset..offset + len]
    }

    pub fn copy(&mut self, from: Chunk, to: Chunk, len: usize) {
        let start = from.offset();
        self.0.copy_within(start..start + len, to.offset());
    }

    pub fn word(&self, offset: usize) -> u32 {
        let mut word = [0; 4];
        word.copy_from_slice(self.bytes(offset, 4));
        u32::from_le_bytes(word)
    }

    pub fn set_word(&mut self, offset: usize, word: u32) {
        self.bytes_mut(offset, 4).copy_from_slice(&word.to_le_bytes());
    }

    fn link(&self, offset: usize) -> Option<Chunk> {
        let word = self.word(offset);
        (word != u32::MAX).then_some(Chunk(word))
    }

    fn set_link(&mut self, offset: usize, to: Option<Chunk>) {
        self.set_word(offset, to.map_or(u32::MAX, |chunk| chunk.0));
    }

    pub fn prev(&self, chunk: Chunk) -> Option<Chunk> {
        self.link(chunk.offset() + PREV)
    }

    pub fn next(&self, chunk: Chunk) -> Option<Chunk> {
        self.link(chunk.offset() + NEXT)
    }

    pub fn set_prev(&mut self, chunk: Chunk, to: Option<Chunk>) {
        self.set_link(chunk.offset() + PREV, to);
    }

    pub fn set_next(&mut self, chunk: Chunk, to: Option<Chunk>) {
        self.set_link(chunk.offset() + NEXT, to);
    }
}

#[derive(Clone, Copy, Default)]
pub struct List {
    pub oldest: Option<Chunk>,
    pub newest: Option<Chunk>,
}

impl List {
    pub fn push(&mut self, arena: &mut Arena, chunk: Chunk) {
        self.join(arena, self.newest, Some(chunk));
        self.join(arena, Some(chunk), None);
    }

    pub fn unlink(&mut self, arena: &mut Arena, chunk: Chunk) {
        self.join(arena, arena.prev(chunk), arena.next(chunk));
    }

    fn join(&mut self, arena: &mut Arena, prev: Option<Chunk>, next: Option<Chunk>) {
        match prev {
            Some(prev) => arena.set_next(prev, next),
            None => self.oldest = next,
        }
        match next {
            Some(next) => arena.set_prev(next, prev),
            None => self.newest = prev,
        }
    }
}
