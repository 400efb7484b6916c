//! How an item lies in its chunk.
//!
//! ```text
//! 0    4      8    12
//! tag  stamp  cas  [expires] [cas high] [flags] [split] key value
//! ```
//!
//! The bracketed fields exist only if the tag says so, and that never changes while the item
//! lives. A split value starts in a list of pieces, each a full chunk, and ends in the item's own
//! chunk; `split` holds the first piece and the whole length.

use super::arena::{Arena, Chunk};
use super::policy::History;

pub const MAX_KEY_BYTES: usize = 250;
/// The most of a value that an item's own chunk holds.
pub const MAX_INLINE_BYTES: usize = (1 << (32 - Tag::LEN_SHIFT)) - 1;
pub const HEADER_BYTES: usize = 12;
const STAMP: usize = 4;
const CAS: usize = 8;

/// The stamp's low bits are those of the last access, and its others are these flags.
const TIME_MASK: u32 = (1 << 27) - 1;
const STALE: u32 = 1 << 27;
const TOKEN_SENT: u32 = 1 << 28;
const BASE64_KEY: u32 = 1 << 29;
const TRANSIENT: u32 = 1 << 30;
const SHELTERED: u32 = 1 << 31;
/// Another thread may have read the clock later, so a stamp may be a little ahead of `now`.
const MOST_SECONDS_AHEAD: u32 = 1 << 16;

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

/// A chunk's first word: 8 bits of key length, 5 flags, 8 of history, and 11 of inline length.
#[derive(Clone, Copy, PartialEq)]
pub struct Tag(u32);

impl Tag {
    // No key has these lengths.
    pub const FREE: Self = Self(0);
    pub const PIECE: Self = Self(0xff);

    // The optional fields, in their order.
    const EXPIRES: u32 = 1 << 8;
    const CAS_HIGH: u32 = 1 << 9;
    const FLAGS: u32 = 1 << 10;
    const SPLIT: u32 = 1 << 11;
    pub const FETCHED: u32 = 1 << 12;
    const HISTORY_SHIFT: u32 = 13;
    const LEN_SHIFT: u32 = 21;

    pub fn new(key: &[u8], item: &Item, split: bool) -> Self {
        // Adding a field later means copying the value, which is only cheap if it is short.
        let is_long = item.len > MAX_INLINE_BYTES;
        Self(key.len() as u32)
            .with(Self::EXPIRES, is_long || item.expires != 0)
            .with(Self::CAS_HIGH, is_long || item.cas > u32::MAX.into())
            .with(Self::FLAGS, item.flags != 0)
            .with(Self::SPLIT, split)
            .with(Self::FETCHED, item.fetched)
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

    pub fn history(self) -> History {
        History((self.0 >> Self::HISTORY_SHIFT) as u8)
    }

    pub fn with_history(self, history: History) -> Self {
        Self(self.0 & !(0xff << Self::HISTORY_SHIFT) | u32::from(history.0) << Self::HISTORY_SHIFT)
    }

    /// Whether the item has the fields for this expiry and CAS value.
    pub fn can_hold(self, item: &Item) -> bool {
        (self.has(Self::EXPIRES) || item.expires == 0)
            && (self.has(Self::CAS_HIGH) || item.cas <= u32::MAX.into())
    }

    /// Bytes that come before the value.
    pub fn header_bytes(self) -> usize {
        self.key_at() + self.key_len()
    }

    fn key_len(self) -> usize {
        (self.0 & 0xff) as usize
    }

    fn inline_len(self) -> usize {
        (self.0 >> Self::LEN_SHIFT) as usize
    }

    fn key_at(self) -> usize {
        self.field_at(Self::SPLIT << 1)
    }

    /// Where a field lies: past those before it that the item has.
    fn field_at(self, field: u32) -> usize {
        // For each set of fields, a digit that tells how many words they take.
        const WORDS: u64 = 0x5443_4332_3221_2110;
        HEADER_BYTES + 4 * (WORDS >> (4 * ((self.0 & (field - 1)) >> 8)) & 0xf) as usize
    }
}

impl Arena {
    pub fn tag(&self, chunk: Chunk) -> Tag {
        Tag(self.word(chunk.offset()))
    }

    pub fn set_tag(&mut self, chunk: Chunk, tag: Tag) {
        self.set_word(chunk.offset(), tag.0);
    }

    pub fn key(&self, chunk: Chunk) -> &[u8] {
        let tag = self.tag(chunk);
        self.bytes(chunk.offset() + tag.key_at(), tag.key_len())
    }

    /// 0 if the item lacks the field.
    #[inline]
    fn field(&self, chunk: Chunk, field: u32) -> u32 {
        let tag = self.tag(chunk);
        if tag.has(field) { self.word(chunk.offset() + tag.field_at(field)) } else { 0 }
    }

    /// Does nothing if the item lacks the field.
    #[inline]
    fn set_field(&mut self, chunk: Chunk, field: u32, word: u32) {
        let tag = self.tag(chunk);
        if tag.has(field) {
            self.set_word(chunk.offset() + tag.field_at(field), word);
        }
    }

    fn stamp(&self, chunk: Chunk) -> u32 {
        self.word(chunk.offset() + STAMP)
    }

    fn set_stamp(&mut self, chunk: Chunk, mask: u32, bits: u32) {
        self.set_word(chunk.offset() + STAMP, self.stamp(chunk) & !mask | bits & mask);
    }

    pub fn expires(&self, chunk: Chunk) -> u32 {
        self.field(chunk, Tag::EXPIRES)
    }

    pub fn is_expired(&self, chunk: Chunk, now: u32) -> bool {
        (1..=now).contains(&self.expires(chunk))
    }

    /// Right for an item that was used in the last four years.
    fn last_access(&self, chunk: Chunk, now: u32) -> u32 {
        let latest = now.wrapping_add(MOST_SECONDS_AHEAD);
        latest.wrapping_sub(latest.wrapping_sub(self.stamp(chunk)) & TIME_MASK)
    }

    pub fn idle_seconds(&self, chunk: Chunk, now: u32) -> u32 {
        now.saturating_sub(self.last_access(chunk, now))
    }

    pub fn set_last_access(&mut self, chunk: Chunk, now: u32) {
        self.set_stamp(chunk, TIME_MASK, now);
    }

    pub fn is_sheltered(&self, chunk: Chunk) -> bool {
        self.stamp(chunk) & SHELTERED != 0
    }

    pub fn set_sheltered(&mut self, chunk: Chunk, on: bool) {
        self.set_stamp(chunk, SHELTERED, bit(SHELTERED, on));
    }

    /// Bytes of header, key and value together.
    pub fn item_bytes(&self, chunk: Chunk) -> usize {
        self.tag(chunk).header_bytes() + self.value_len(chunk)
    }

    fn value_len(&self, chunk: Chunk) -> usize {
        let tag = self.tag(chunk);
        match tag.has(Tag::SPLIT) {
            true => self.word(chunk.offset() + tag.field_at(Tag::SPLIT) + 4) as usize,
            false => tag.inline_len(),
        }
    }

    /// The end of the value; all of it unless it is split.
    pub fn inline_value(&self, chunk: Chunk) -> &[u8] {
        let tag = self.tag(chunk);
        self.bytes(chunk.offset() + tag.header_bytes(), tag.inline_len())
    }

    pub fn first_piece(&self, chunk: Chunk) -> Option<Chunk> {
        self.tag(chunk).has(Tag::SPLIT).then(|| Chunk(self.field(chunk, Tag::SPLIT)))
    }

    /// Links a split item and its first piece to each other.
    pub fn set_first_piece(&mut self, chunk: Chunk, piece: Chunk) {
        self.set_field(chunk, Tag::SPLIT, piece.0);
        self.set_prev(piece, Some(chunk));
    }

    #[inline]
    pub fn item(&self, chunk: Chunk, now: u32) -> Item {
        let (stamp, cas_high) = (self.stamp(chunk), self.field(chunk, Tag::CAS_HIGH));
        Item {
            flags: self.field(chunk, Tag::FLAGS),
            expires: self.expires(chunk),
            cas: u64::from(cas_high) << 32 | u64::from(self.word(chunk.offset() + CAS)),
            len: self.value_len(chunk),
            last_access: self.last_access(chunk, now),
            fetched: self.tag(chunk).has(Tag::FETCHED),
            stale: stamp & STALE != 0,
            token_sent: stamp & TOKEN_SENT != 0,
            base64_key: stamp & BASE64_KEY != 0,
            transient: stamp & TRANSIENT != 0,
        }
    }

    /// Writes all but the first piece, and returns the `inline_len` bytes left for the value.
    pub fn write_header(
        &mut self,
        chunk: Chunk,
        tag: Tag,
        key: &[u8],
        item: &Item,
        inline_len: usize,
    ) -> &mut [u8] {
        let start = chunk.offset();
        let flags = bit(BASE64_KEY, item.base64_key) | bit(TRANSIENT, item.transient);
        self.set_tag(chunk, Tag(tag.0 | (inline_len as u32) << Tag::LEN_SHIFT));
        self.set_word(start + STAMP, item.last_access & TIME_MASK | flags);
        self.update(chunk, item);
        self.set_field(chunk, Tag::FLAGS, item.flags);
        if tag.has(Tag::SPLIT) {
            self.set_word(start + tag.field_at(Tag::SPLIT) + 4, item.len as u32);
        }
        self.bytes_mut(start + tag.key_at(), key.len()).copy_from_slice(key);
        self.bytes_mut(start + tag.header_bytes(), inline_len)
    }

    /// Writes the fields that may change in place. The tag must be able to hold them.
    pub fn update(&mut self, chunk: Chunk, item: &Item) {
        let flags = bit(STALE, item.stale) | bit(TOKEN_SENT, item.token_sent);
        self.set_stamp(chunk, STALE | TOKEN_SENT, flags);
        self.set_word(chunk.offset() + CAS, item.cas as u32);
        self.set_field(chunk, Tag::EXPIRES, item.expires);
        self.set_field(chunk, Tag::CAS_HIGH, (item.cas >> 32) as u32);
    }
}

fn bit(flag: u32, on: bool) -> u32 {
    flag * u32::from(on)
}
