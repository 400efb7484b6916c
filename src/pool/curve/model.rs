//! The two kinds of cache that a curve can be for, and the memory that an item takes in each.

use std::ops::RangeInclusive;

use crate::store::Settings;

/// The store's header, and an item's share of its index.
const STORE_HEADER: usize = 28;
const STORE_INDEX: usize = 6;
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
                // Half a step between chunk sizes is wasted, but a split value wastes little.
                let waste = (STORE_HEADER + len) as f64 * (growth_factor - 1.0) / 2.0;
                let waste = (waste as usize).min((len / 32).max(64));
                (STORE_HEADER + len + waste).max(min_chunk) + STORE_INDEX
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
