//! Tells without a lock that a key is neither owed nor fenced.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

const BITS: u32 = 12;

/// Counts key hashes in a few thousand buckets. A server that never misses a write has none.
#[derive(Default)]
pub struct Sieve(OnceLock<Box<[AtomicU32]>>);

impl Sieve {
    pub fn add(&self, hash: u64) {
        let counts = self.0.get_or_init(|| (0..1 << BITS).map(|_| AtomicU32::new(0)).collect());
        counts[bucket(hash)].fetch_add(1, Release);
    }

    pub fn remove(&self, hash: u64) {
        if let Some(counts) = self.0.get() {
            counts[bucket(hash)].fetch_sub(1, Release);
        }
    }

    pub fn may_have(&self, hash: u64) -> bool {
        self.0.get().is_some_and(|counts| counts[bucket(hash)].load(Acquire) > 0)
    }
}

/// Mixes the hash again, since placement gives one server keys whose hashes are alike.
fn bucket(hash: u64) -> usize {
    (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BITS)) as usize
}
