//! How an item lies in its chunk.
//!
//! ```text
//! 0    4     8     12     16       20           24   28
//! tag  prev  next  chain  expires  last_access  cas  key [cas high] [flags] [split] value
//! ```
//!
//! The bracketed fields exist only if the tag says so, and that never changes while the item
//! lives. A split value starts in a list of pieces, each a full chunk, and ends in the item's own
//! chunk; `split` holds the first piece, the whole length and the length of that ending.

use super::arena::{Arena, Chunk};

pub const MAX_KEY_BYTES: usize = 250;
const CHAIN: usize = 12;
const EXPIRES: usize = 16;
const LAST_ACCESS: usize = 20;
const CAS: usize = 24;
const KEY: usize = 28;
/// The top bit of `last_access`.
const TRANSIENT: u32 = 1 << 31;
const SPLIT_BYTES: usize = 12;

/// What is known about an item besides its key and value.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct Item {
    pub flags: u32,
    /// The first second at which the item is absent; 0 for never.
    pub expires: u32,
    pub cas: u64,
    pub len: usize,
    pub last_access: u32,
    pub fetched: bool,
    pub stale: bool,
    pub token_sent: bool,
    pub base64_key: bool,
    /// It means something only to this process, so it never goes to disk.
    pub transient: bool,
}

/// A chunk's first word: 8 bits of key length, 7 flags, 2 bits of credit, 15 of value length.
#[derive(Clone, Copy, PartialEq)]
pub struct Tag(u32);

impl Tag {
    // No key has these lengths.
    pub const FREE: Self = Self(0);
    pub const PIECE: Self = Self(0xff);

    pub const FETCHED: u32 = 1 << 8;
    pub const IN_MAIN: u32 = 1 << 9;
    const STALE: u32 = 1 << 10;
    const TOKEN_SENT: u32 = 1 << 11;
    const BASE64_KEY: u32 = 1 << 12;
    const HAS_FLAGS: u32 = 1 << 13;
    const WIDE_CAS: u32 = 1 << 14;
    const CREDIT_SHIFT: u32 = 15;
    const MAX_CREDIT: u32 = 3;
    const LEN_SHIFT: u32 = 17;
    /// In place of a length, marks a split value.
    const SPLIT: u32 = 0x7fff;

    pub fn new(key: &[u8], item: &Item, split: bool) -> Self {
        let len = if split { Self::SPLIT } else { item.len as u32 };
        Self(key.len() as u32 | len << Self::LEN_SHIFT)
            .with(Self::FETCHED, item.fetched)
            .with(Self::BASE64_KEY, item.base64_key)
            .with(Self::HAS_FLAGS, item.flags != 0)
            // Widening later means copying the value, which is only cheap within one chunk.
            .with(Self::WIDE_CAS, split || item.cas > u32::MAX.into())
    }

    pub fn is_item(self) -> bool {
        (1..=MAX_KEY_BYTES).contains(&self.key_len())
    }

    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    pub fn with(self, flag: u32, on: bool) -> Self {
        Self(if on { self.0 | flag } else { self.0 & !flag })
    }

    /// Reads that the eviction policy has yet to reward.
    pub fn credit(self) -> u32 {
        self.0 >> Self::CREDIT_SHIFT & Self::MAX_CREDIT
    }

    pub fn with_credit(self, credit: u32) -> Self {
        let rest = self.0 & !(Self::MAX_CREDIT << Self::CREDIT_SHIFT);
        Self(rest | credit.min(Self::MAX_CREDIT) << Self::CREDIT_SHIFT)
    }

    pub fn can_hold_cas(self, cas: u64) -> bool {
        self.has(Self::WIDE_CAS) || cas <= u32::MAX.into()
    }

    /// Bytes that come before the value.
    pub fn header_bytes(self) -> usize {
        self.split_at() + SPLIT_BYTES * usize::from(self.is_split())
    }

    fn is_split(self) -> bool {
        self.0 >> Self::LEN_SHIFT == Self::SPLIT
    }

    fn key_len(self) -> usize {
        (self.0 & 0xff) as usize
    }

    fn cas_high_at(self) -> usize {
        KEY + self.key_len()
    }

    fn flags_at(self) -> usize {
        self.cas_high_at() + 4 * usize::from(self.has(Self::WIDE_CAS))
    }

    fn split_at(self) -> usize {
        self.flags_at() + 4 * usize::from(self.has(Self::HAS_FLAGS))
    }
}

/// Where an item keeps its link to the next one in its index bucket.
pub fn chain_at(chunk: Chunk) -> usize {
    chunk.offset() + CHAIN
}

impl Arena {
    pub fn tag(&self, chunk: Chunk) -> Tag {
        Tag(self.word(chunk.offset()))
    }

    pub fn set_tag(&mut self, chunk: Chunk, tag: Tag) {
        self.set_word(chunk.offset(), tag.0);
    }

    pub fn key(&self, chunk: Chunk) -> &[u8] {
        self.bytes(chunk.offset() + KEY, self.tag(chunk).key_len())
    }

    pub fn expires(&self, chunk: Chunk) -> u32 {
        self.word(chunk.offset() + EXPIRES)
    }

    pub fn is_expired(&self, chunk: Chunk, now: u32) -> bool {
        (1..=now).contains(&self.expires(chunk))
    }

    pub fn idle_seconds(&self, chunk: Chunk, now: u32) -> u32 {
        now.saturating_sub(self.word(chunk.offset() + LAST_ACCESS) & !TRANSIENT)
    }

    pub fn set_last_access(&mut self, chunk: Chunk, now: u32) {
        let at = chunk.offset() + LAST_ACCESS;
        self.set_word(at, self.word(at) & TRANSIENT | now);
    }

    /// Bytes of header, key and value together.
    pub fn item_bytes(&self, chunk: Chunk) -> usize {
        self.tag(chunk).header_bytes() + self.value_len(chunk)
    }

    fn value_len(&self, chunk: Chunk) -> usize {
        let tag = self.tag(chunk);
        if tag.is_split() {
            self.word(chunk.offset() + tag.split_at() + 4) as usize
        } else {
            (tag.0 >> Tag::LEN_SHIFT) as usize
        }
    }

    /// The end of the value; all of it unless it is split.
    pub fn inline_value(&self, chunk: Chunk) -> &[u8] {
        let tag = self.tag(chunk);
        let len = if tag.is_split() {
            self.word(chunk.offset() + tag.split_at() + 8)
        } else {
            tag.0 >> Tag::LEN_SHIFT
        };
        self.bytes(chunk.offset() + tag.header_bytes(), len as usize)
    }

    pub fn first_piece(&self, chunk: Chunk) -> Option<Chunk> {
        let tag = self.tag(chunk);
        tag.is_split().then(|| self.link(chunk.offset() + tag.split_at()))?
    }

    /// Links a split item and its first piece to each other.
    pub fn set_first_piece(&mut self, chunk: Chunk, piece: Chunk) {
        self.set_link(chunk.offset() + self.tag(chunk).split_at(), Some(piece));
        self.set_prev(piece, Some(chunk));
    }

    pub fn item(&self, chunk: Chunk) -> Item {
        let (tag, start) = (self.tag(chunk), chunk.offset());
        let optional = |flag, at| match tag.has(flag) {
            true => self.word(start + at),
            false => 0,
        };
        let cas_high = optional(Tag::WIDE_CAS, tag.cas_high_at());
        Item {
            flags: optional(Tag::HAS_FLAGS, tag.flags_at()),
            expires: self.expires(chunk),
            cas: u64::from(cas_high) << 32 | u64::from(self.word(start + CAS)),
            len: self.value_len(chunk),
            last_access: self.word(start + LAST_ACCESS) & !TRANSIENT,
            transient: self.word(start + LAST_ACCESS) & TRANSIENT != 0,
            fetched: tag.has(Tag::FETCHED),
            stale: tag.has(Tag::STALE),
            token_sent: tag.has(Tag::TOKEN_SENT),
            base64_key: tag.has(Tag::BASE64_KEY),
        }
    }

    /// Writes all but the links, and returns the `inline_len` bytes left for the value.
    pub fn write_header(
        &mut self,
        chunk: Chunk,
        tag: Tag,
        key: &[u8],
        item: &Item,
        inline_len: usize,
    ) -> &mut [u8] {
        let start = chunk.offset();
        self.set_tag(chunk, tag);
        self.update(chunk, item);
        self.set_word(
            start + LAST_ACCESS,
            item.last_access | (TRANSIENT * u32::from(item.transient)),
        );
        self.bytes_mut(start + KEY, key.len()).copy_from_slice(key);
        if tag.has(Tag::HAS_FLAGS) {
            self.set_word(start + tag.flags_at(), item.flags);
        }
        if tag.is_split() {
            self.set_word(start + tag.split_at() + 4, item.len as u32);
            self.set_word(start + tag.split_at() + 8, inline_len as u32);
        }
        self.bytes_mut(start + tag.header_bytes(), inline_len)
    }

    /// Writes the fields that may change in place. The tag must be able to hold the CAS value.
    pub fn update(&mut self, chunk: Chunk, item: &Item) {
        let (tag, start) = (self.tag(chunk), chunk.offset());
        let tag = tag.with(Tag::STALE, item.stale).with(Tag::TOKEN_SENT, item.token_sent);
        self.set_tag(chunk, tag);
        self.set_word(start + EXPIRES, item.expires);
        self.set_word(start + CAS, item.cas as u32);
        if tag.has(Tag::WIDE_CAS) {
            self.set_word(start + tag.cas_high_at(), (item.cas >> 32) as u32);
        }
    }
}
