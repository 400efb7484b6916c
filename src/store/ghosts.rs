//! Remembers how often the keys that left lately had been read.
//!
//! A *ghost* is 13 bits of such a key's hash and 3 of its count. A key's hash picks a row of four,
//! newest first.

use super::index::Hash;

/// Ghosts have one part in this many of a shard's memory.
pub const MEMORY_PARTS: usize = 128;
pub const GHOST_BYTES: usize = size_of::<u16>();
const ROW: usize = 4;
const COUNT_MASK: u16 = 7;

pub struct Ghosts(Vec<u16>);

impl Ghosts {
    /// Zeroed memory becomes resident only once it is written to.
    pub fn new(bytes: usize) -> Self {
        Self(vec![0; bytes / GHOST_BYTES])
    }

    pub fn leave(&mut self, hash: Hash, count: u8) {
        let (row, mark) = self.row(hash);
        let replaced = row.iter().position(|&ghost| ghost == 0).unwrap_or(ROW - 1);
        (0..replaced).rev().for_each(|at| row[at + 1] = row[at]);
        row[0] = mark | u16::from(count);
    }

    /// The count of the key's ghost, which is then forgotten.
    pub fn take(&mut self, hash: Hash) -> Option<u8> {
        let (row, mark) = self.row(hash);
        let ghost = row.iter_mut().find(|ghost| **ghost & !COUNT_MASK == mark)?;
        Some((std::mem::take(ghost) & COUNT_MASK) as u8)
    }

    /// The key's row, and the bits that tell it apart there, which are never 0.
    fn row(&mut self, hash: Hash) -> (&mut [u16; ROW], u16) {
        let (rows, (low, high)) = (self.0.as_chunks_mut().0, hash.halves());
        let row = (u64::from(low) * rows.len() as u64) >> 32;
        (&mut rows[row as usize], (high as u16).max(COUNT_MASK + 1) & !COUNT_MASK)
    }
}
