//! The two kinds of cache that a curve can be for, and the memory that an item takes in each.

use std::ops::RangeInclusive;

use crate::store::{HEADER_BYTES, Settings};

/// An item's share of the store's index, and the field for its expiry, which most items have.
const STORE_INDEX: usize = 5;
const STORE_EXPIRY: usize = 4;
/// memcached's header with a CAS value, and the ends of the key and the value.
const MEMCACHED_HEADER: usize = 59;
/// Its smallest chunk, and the largest that is not split.
const MEMCACHED_CHUNKS: RangeInclusive<usize> = 96..=512 << 10;

#[derive(Clone, Copy)]
pub enum Model {
    Store {
        memory: u64,
        min_chunk: usize,
        growth_factor: f64,
    },
    /// With its default settings.
    Memcached,
}

impl Model {
    pub fn of(store: Option<&Settings>) -> Self {
        store.map_or(Self::Memcached, |&Settings { memory, min_chunk, growth_factor, .. }| {
            Self::Store { memory: memory as u64, min_chunk, growth_factor }
        })
    }

    /// The least and the most memory that a curve has a point for.
    pub fn sizes(self) -> RangeInclusive<u64> {
        match self {
            Self::Store { memory, .. } => memory / 8..=memory / 8 * 64,
            Self::Memcached => 4 << 20..=1 << 40,
        }
    }

    /// The curve goes on to this size even where it is flat.
    pub fn shown(self) -> u64 {
        match self {
            Self::Store { .. } => *self.sizes().end(),
            Self::Memcached => 0,
        }
    }

    /// For this many bytes of key and value.
    pub fn footprint(self, len: usize) -> u32 {
        let bytes = match self {
            Self::Store { min_chunk, growth_factor, .. } => {
                let used = HEADER_BYTES + STORE_EXPIRY + len;
                // Half a step between chunk sizes is wasted, but a split value wastes little.
                let waste = (used as f64 * (growth_factor - 1.0) / 2.0) as usize;
                (used + waste.min((len / 64).max(32))).max(min_chunk) + STORE_INDEX
            }
            Self::Memcached => {
                let (needed, mut chunk) = (MEMCACHED_HEADER + len, *MEMCACHED_CHUNKS.start());
                while chunk < needed.min(*MEMCACHED_CHUNKS.end()) {
                    chunk = (chunk + chunk / 4).next_multiple_of(8);
                }
                chunk.max(needed)
            }
        };
        bytes.try_into().unwrap_or(u32::MAX)
    }
}
