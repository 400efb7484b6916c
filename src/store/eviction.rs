//! Chooses which live item goes: S3-FIFO, over all size classes at once.
//!
//! A new item waits in the probation queue. If it is read there, or left a ghost not long ago, it
//! joins the main queue, where each read buys another lap, up to three. Every item is in the queue
//! that its tag names. A read changes only the item's own header.

use super::arena::{Arena, Chunk, List};
use super::layout::Tag;

/// Probation gives the victim while it holds more than one part in this many of the bytes.
const PROBATION_PARTS: usize = 10;
/// Main gives the victim anyway once its oldest item has been idle this many times as long as
/// probation's. Otherwise items popular long ago would stay until others earned their place.
const ABANDONED_RATIO: u64 = 64;
/// Items that one write may spare, which bounds its pause when everything has been read.
const SPARED_PER_WRITE: usize = 1024;
/// A large write evicts many items, and may spare this many more for each.
const SPARED_PER_VICTIM: usize = 8;

#[derive(Default)]
struct Queue {
    list: List,
    bytes: usize,
}

#[derive(Default)]
pub struct Queues {
    probation: Queue,
    main: Queue,
    patience: usize,
}

impl Queues {
    pub fn push(&mut self, arena: &mut Arena, chunk: Chunk) {
        let queue = self.queue_of(arena, chunk);
        queue.list.push(arena, chunk);
        queue.bytes += arena.item_bytes(chunk);
    }

    pub fn unlink(&mut self, arena: &mut Arena, chunk: Chunk) {
        let queue = self.queue_of(arena, chunk);
        queue.list.unlink(arena, chunk);
        queue.bytes -= arena.item_bytes(chunk);
    }

    /// Lets the copy of a moved item take its place in line.
    pub fn adopt(&mut self, arena: &mut Arena, copy: Chunk) {
        self.queue_of(arena, copy).list.adopt(arena, copy);
    }

    pub fn begin_write(&mut self) {
        self.patience = SPARED_PER_WRITE;
    }

    /// The item to evict, still linked; `None` if there are no items.
    pub fn victim(&mut self, arena: &mut Arena, now: u32) -> Option<Chunk> {
        self.patience += SPARED_PER_VICTIM;
        loop {
            let chunk = self.candidate(arena, now)?;
            let tag = arena.tag(chunk);
            if tag.credit() == 0 || self.patience == 0 || arena.is_expired(chunk, now) {
                return Some(chunk);
            }
            self.patience -= 1;
            self.unlink(arena, chunk);
            let spared = tag.with(Tag::IN_MAIN, true).with_credit(tag.credit() - 1);
            arena.set_tag(chunk, spared);
            self.push(arena, chunk);
        }
    }

    /// The bytes in probation and in the main queue.
    pub fn bytes(&self) -> [usize; 2] {
        [self.probation.bytes, self.main.bytes]
    }

    /// Sends a queue's oldest item to its back. This visits the items without holding a place.
    pub fn rotate(&mut self, arena: &mut Arena, in_main: bool) -> Option<Chunk> {
        let list = if in_main { &mut self.main.list } else { &mut self.probation.list };
        let chunk = list.oldest?;
        list.unlink(arena, chunk);
        list.push(arena, chunk);
        Some(chunk)
    }

    /// The longer idle time of the two items next in line.
    pub fn age(&self, arena: &Arena, now: u32) -> u32 {
        let idle = |queue: &Queue| Some(arena.idle_seconds(queue.list.oldest?, now));
        idle(&self.probation).max(idle(&self.main)).unwrap_or(0)
    }

    fn candidate(&self, arena: &Arena, now: u32) -> Option<Chunk> {
        let (Some(young), Some(old)) = (self.probation.list.oldest, self.main.list.oldest) else {
            return self.probation.list.oldest.or(self.main.list.oldest);
        };
        let idle = |chunk| u64::from(arena.idle_seconds(chunk, now));
        let crowded = self.probation.bytes * (PROBATION_PARTS - 1) > self.main.bytes;
        let abandoned = idle(old) > (idle(young) + 1) * ABANDONED_RATIO;
        Some(if crowded && !abandoned { young } else { old })
    }

    fn queue_of(&mut self, arena: &Arena, chunk: Chunk) -> &mut Queue {
        if arena.tag(chunk).has(Tag::IN_MAIN) { &mut self.main } else { &mut self.probation }
    }
}
