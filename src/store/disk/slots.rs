//! A shard's index of the log: for each fingerprint, where its record is.
//!
//! A slot is 12 bytes, in the shard's own pages. The slots are spread over many tables, each with
//! linear probing, so that resizing one is a short pause.

use crate::store::arena::Arena;
use crate::store::slabs::Page;

const SLOT_BYTES: usize = 12;
const POSITION_BITS: u32 = 48;

/// From the low end: 40 bits of fingerprint, 48 of position, 7 of size and one for `in_memory`.
/// No size is 0, so an empty slot is all zeros.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Slot(u128);

impl Slot {
    const IN_MEMORY: u128 = 1 << 95;

    pub fn new(fingerprint: u64, position: u64, len: usize) -> Self {
        let units = len.max(20) - 1;
        let shift = units.ilog2() - 2;
        let size = 4 * (shift as usize - 2) + (units >> shift) - 3;
        let position = position % (1 << POSITION_BITS);
        Self(u128::from(fingerprint) | u128::from(position) << 40 | (size as u128) << 88)
    }

    pub fn fingerprint(self) -> u64 {
        self.0 as u64 % (1 << 40)
    }

    /// `None` if its record is below the floor. The slot has only the position's low bits.
    pub fn position(self, floor: u64) -> Option<u64> {
        let above = ((self.0 >> 40) as u64).wrapping_sub(floor) % (1 << POSITION_BITS);
        (above < 1 << (POSITION_BITS - 1)).then_some(floor + above)
    }

    /// The record's length, or up to a quarter more.
    pub fn most_bytes(self) -> usize {
        let size = (self.0 >> 88) as usize & 0x7f;
        (4 + size % 4) << (size / 4 + 2)
    }

    /// Whether the item has been read back, and is unchanged since.
    pub fn in_memory(self) -> bool {
        self.0 & Self::IN_MEMORY != 0
    }

    pub fn with_in_memory(self, on: bool) -> Self {
        Self(if on { self.0 | Self::IN_MEMORY } else { self.0 & !Self::IN_MEMORY })
    }
}

#[derive(Default)]
struct Table {
    pages: Vec<Page>,
    used: usize,
    is_unfit: bool,
}

pub struct Slots {
    tables: Vec<Table>,
    /// The tables that are too full or too empty.
    pub unfit: Vec<usize>,
    /// Not while they are being filled from the journals, for which they were sized.
    pub may_shrink: bool,
    page_bytes: usize,
    per_page: usize,
}

impl Slots {
    /// The tables start without pages, and so unfit.
    pub fn new(tables: usize, page_bytes: usize) -> Self {
        Self {
            tables: (0..tables).map(|_| Table { is_unfit: true, ..Table::default() }).collect(),
            unfit: (0..tables).collect(),
            may_shrink: false,
            page_bytes,
            per_page: page_bytes / SLOT_BYTES,
        }
    }

    pub fn tables(&self) -> usize {
        self.tables.len()
    }

    /// Forgets the pages, without giving them back.
    pub fn clear(&mut self) {
        *self = Self { may_shrink: true, ..Self::new(self.tables.len(), self.page_bytes) };
    }

    pub fn pages(&self, table: usize) -> &[Page] {
        &self.tables[table].pages
    }

    pub fn bytes(&self) -> usize {
        self.tables.iter().map(|table| table.pages.len() * self.page_bytes).sum()
    }

    /// A table is rebuilt four fifths full, which makes 15 bytes an item.
    pub fn pages_for(&self, slots: usize) -> usize {
        (slots * 5 / 4).div_ceil(self.per_page).max(1)
    }

    pub fn room_in(&self, pages: usize) -> usize {
        pages * self.per_page * 4 / 5
    }

    /// The fingerprint's table, and the slot at which its probes start.
    #[inline]
    fn home(&self, fingerprint: u64) -> (usize, usize) {
        let scaled = u64::from(fingerprint as u32) * self.tables.len() as u64;
        let table = (scaled >> 32) as usize;
        (table, ((u64::from(scaled as u32) * self.capacity(table) as u64) >> 32) as usize)
    }

    fn capacity(&self, table: usize) -> usize {
        self.tables[table].pages.len() * self.per_page
    }

    #[inline]
    fn offset(&self, table: usize, at: usize) -> usize {
        let (page, at) = (at as u32 / self.per_page as u32, at as u32 % self.per_page as u32);
        self.tables[table].pages[page as usize] as usize * self.page_bytes
            + at as usize * SLOT_BYTES
    }

    /// The fingerprint's slot or else the empty one where it would go, with its table and number.
    #[inline]
    fn probe(&self, arena: &Arena, fingerprint: u64) -> Option<(usize, usize, Option<Slot>)> {
        let (table, mut at) = self.home(fingerprint);
        let capacity = Some(self.capacity(table)).filter(|it| *it > 0)?;
        loop {
            let run = (self.per_page - at % self.per_page) * SLOT_BYTES;
            for bytes in arena.bytes(self.offset(table, at), run).as_chunks().0 {
                let slot = decode(bytes);
                if slot.is_none_or(|slot| slot.fingerprint() == fingerprint) {
                    return Some((table, at, slot));
                }
                at += 1;
            }
            at %= capacity;
        }
    }

    pub fn prefetch(&self, arena: &Arena, fingerprint: u64) {
        let (table, at) = self.home(fingerprint);
        if self.capacity(table) > 0 {
            arena.prefetch(self.offset(table, at), 65);
        }
    }

    pub fn get(&self, arena: &Arena, fingerprint: u64) -> Option<Slot> {
        self.probe(arena, fingerprint)?.2
    }

    /// Whether `insert` may be called.
    pub fn has_room(&self, fingerprint: u64) -> bool {
        let table = self.home(fingerprint).0;
        self.tables[table].used < self.capacity(table) * 31 / 32
    }

    /// Returns the slot that it replaces.
    pub fn insert(&mut self, arena: &mut Arena, slot: Slot) -> Option<Slot> {
        let (table, at, old) = self.probe(arena, slot.fingerprint())?;
        self.write(arena, table, at, Some(slot));
        self.tables[table].used += usize::from(old.is_none());
        if self.tables[table].used > self.capacity(table) * 9 / 10 {
            self.mark_unfit(table);
        }
        old
    }

    pub fn remove(&mut self, arena: &mut Arena, fingerprint: u64) -> Option<Slot> {
        let (table, mut hole, removed) = self.probe(arena, fingerprint)?;
        let (removed, capacity, mut at) = (removed?, self.capacity(table), hole);
        loop {
            at = (at + 1) % capacity;
            let bytes = arena.bytes(self.offset(table, at), SLOT_BYTES);
            let Some(slot) = decode(&bytes.as_chunks().0[0]) else { break };
            let behind = |other| (at + capacity - other) % capacity;
            if behind(self.home(slot.fingerprint()).1) >= behind(hole) {
                self.write(arena, table, hole, Some(slot));
                hole = at;
            }
        }
        self.write(arena, table, hole, None);
        self.tables[table].used -= 1;
        if self.may_shrink && self.tables[table].used < (capacity - self.per_page) / 2 {
            self.mark_unfit(table);
        }
        Some(removed)
    }

    pub fn all<'a>(&'a self, arena: &'a Arena, table: usize) -> impl Iterator<Item = Slot> + 'a {
        let bytes = |page: &Page| arena.bytes(*page as usize * self.page_bytes, self.page_bytes);
        self.pages(table).iter().flat_map(move |page| bytes(page).as_chunks().0).filter_map(decode)
    }

    /// Makes the table anew, in these pages and with these slots.
    pub fn rebuild(&mut self, arena: &mut Arena, table: usize, pages: Vec<Page>, slots: &[Slot]) {
        for page in &pages {
            arena.bytes_mut(*page as usize * self.page_bytes, self.page_bytes).fill(0);
        }
        self.tables[table] = Table { pages, used: 0, is_unfit: false };
        slots.iter().for_each(|slot| _ = self.insert(arena, *slot));
    }

    fn mark_unfit(&mut self, table: usize) {
        if !std::mem::replace(&mut self.tables[table].is_unfit, true) {
            self.unfit.push(table);
        }
    }

    fn write(&self, arena: &mut Arena, table: usize, at: usize, slot: Option<Slot>) {
        let bytes = slot.map_or(0, |slot| slot.0).to_le_bytes();
        arena.bytes_mut(self.offset(table, at), SLOT_BYTES).copy_from_slice(&bytes[..SLOT_BYTES]);
    }
}

#[inline]
fn decode(bytes: &[u8; SLOT_BYTES]) -> Option<Slot> {
    let mut wide = [0; 16];
    wide[..SLOT_BYTES].copy_from_slice(bytes);
    (bytes[SLOT_BYTES - 1] != 0).then_some(Slot(u128::from_le_bytes(wide)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_covers_its_record_and_outlasts_a_wrap_of_positions() {
        for len in (12..5000).chain([1 << 20, (129 << 20) - 1, 129 << 20]) {
            let most = Slot::new(1, 2, len).most_bytes();
            assert!(most >= len && most <= len.max(20) * 5 / 4, "{len}: {most}");
        }
        let position = (3 << 48) + 5;
        assert_eq!(Slot::new(1, position, 30).position(position - 100), Some(position));
        assert_eq!(Slot::new(1, position - 100, 30).position(position), None);
    }
}
