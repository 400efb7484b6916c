//! The hand, which goes round a shard's pages and offers each item to the [`Policy`].
//!
//! It meets items in the order of their addresses, so they need no links. A new item mostly fills
//! a hole that the hand has just made, and so has a whole lap in which to be read. One that lands
//! ahead of the hand is *sheltered*: the hand passes it once.

use std::iter;

use super::arena::Chunk;
use super::layout::Tag;
use super::policy::{Policy, WORTHLESS};
use super::shard::Shard;
use super::slabs::Position;

/// Items that one write may spare, which bounds its pause, and keeps a lap from being too short.
const SPARED_PER_WRITE: usize = 128;
/// A large write evicts many items, and may spare this many more for each.
const SPARED_PER_VICTIM: usize = 32;
/// Pages that such a write then tries, since items of like worth often lie together.
const PROBES: usize = 16;
/// The worth of a sheltered item.
const SHELTERED: i32 = i32::MAX - 1;
/// The items that `age` looks at.
const NEXT_IN_LINE: usize = 16;

#[derive(Default)]
pub struct Hand {
    pub policy: Policy,
    pub position: Position,
    patience: usize,
}

impl Hand {
    pub fn begin_write(&mut self) {
        self.patience = SPARED_PER_WRITE;
    }
}

impl Shard {
    /// The item to evict: the next that falls short, or else the least worthy of those it has
    /// seen. `None` if there are no items.
    pub fn victim(&mut self, now: u32) -> Option<Chunk> {
        self.hand.patience += SPARED_PER_VICTIM;
        let (mut least, mut victim) = (i32::MAX, None);
        for _ in 0..self.hand.patience.min(self.hand.policy.items) {
            let mut next = || self.slabs.next_item(&self.arena, &mut self.hand.position);
            let chunk = next().or_else(next)?;
            let tag = self.arena.tag(chunk);
            let met = tag.with_history(self.hand.policy.meet(tag.history()));
            if met != tag {
                self.arena.set_tag(chunk, met);
            }
            let worth = self.worth(chunk, now);
            if worth == SHELTERED {
                self.arena.set_sheltered(chunk, false);
            } else if self.hand.policy.condemns(worth) {
                return Some(chunk);
            }
            self.hand.patience -= 1;
            if worth < least {
                (least, victim) = (worth, Some(chunk));
            }
        }
        let probes = self.slabs.items_ahead(&self.arena, self.hand.position, PROBES);
        let probes = probes.map(|chunk| (self.worth(chunk, now), chunk));
        let seen = iter::once((least, victim?)).chain(probes);
        seen.min_by_key(|(worth, _)| *worth).map(|(_, chunk)| chunk)
    }

    #[inline]
    fn worth(&self, chunk: Chunk, now: u32) -> i32 {
        let (arena, history) = (&self.arena, self.arena.tag(chunk).history());
        if arena.is_expired(chunk, now) {
            WORTHLESS
        } else if arena.is_sheltered(chunk) {
            SHELTERED
        } else {
            self.hand.policy.worth(history, arena.item_bytes(chunk), arena.idle_seconds(chunk, now))
        }
    }

    /// Keeps an item that has just been put in this chunk from being the next victim.
    pub fn shelter(&mut self, chunk: Chunk) {
        if self.slabs.is_close_ahead(self.hand.position, chunk) {
            self.arena.set_sheltered(chunk, true);
        }
    }

    /// Whether the item has been read, or its key had been before it.
    pub fn is_proven(&self, chunk: Chunk) -> bool {
        let tag = self.arena.tag(chunk);
        tag.has(Tag::FETCHED) || tag.history().count() > 0
    }

    /// The longest idle time among the items that the hand will meet next.
    pub fn age(&self, now: u32) -> u32 {
        let mut position = self.hand.position;
        let next =
            (0..NEXT_IN_LINE).filter_map(|_| self.slabs.next_item(&self.arena, &mut position));
        next.map(|chunk| self.arena.idle_seconds(chunk, now)).max().unwrap_or(0)
    }
}
