//! The embedded store: a cache of bounded size, with no sockets and no clock.
//!
//! A seeded hash deals keys to shards. Each shard has one lock and one region of memory, which
//! holds its items and its index; no call holds two locks. Callers pass the time as `now`, in
//! monotonic seconds, and expiry times are on the same scale.

mod arena;
mod disk;
mod entry;
mod eviction;
mod expiry;
pub mod ghosts;
mod index;
mod layout;
pub mod policy;
mod room;
mod settings;
mod shard;
mod slabs;
mod stats;
#[cfg(test)]
pub mod tests;
#[cfg(fuzzing)]
pub mod tests {
    pub mod checks;
    mod fake;
}

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

pub use disk::{FILES_PER_DIR, Fetched, Folder, Log, Moment, Place};
pub use entry::Entry;
use index::Hash;
use layout::MAX_KEY_BYTES;
pub use layout::{HEADER_BYTES, Item};
use settings::Geometry;
pub use settings::{Dir, Settings};
use shard::Shard;
pub use stats::{ClassStats, DiskStats, Stats};

/// What memcached adds to a key and value. Counting the same makes the same items too large.
const MEMCACHED_OVERHEAD: usize = 59;
/// The most keys that one `prefetch` takes.
pub const PREFETCH_KEYS: usize = 64;
const RUNS_PER_SCAN: usize = 32;
/// Shards take CAS values this many at a time, so that writes rarely touch the shared counter.
/// Unlike a share fixed in advance, this leaves no gaps: the values stay as small as they can be.
const CAS_BLOCK: u64 = 4096;

pub struct Store {
    settings: Settings,
    /// Replaced by the one in `dir`, before the first request.
    seed: AtomicU64,
    log: OnceLock<Arc<Log>>,
    shards: Box<[Mutex<Shard>]>,
    next_cas: AtomicU64,
    next_to_maintain: AtomicUsize,
    /// The `now` of the latest `maintain`, from which `stats` reckons ages.
    maintained_at: AtomicU32,
}

/// How far a listing has come. The default is its start.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    shard: usize,
    place: u32,
}

impl Store {
    /// The seed must be secret, or a client could choose keys that collide.
    pub fn with_seed(settings: Settings, seed: u64) -> Result<Self, String> {
        settings.check()?;
        let geometry = Geometry::new(&settings);
        let shards = (0..geometry.shards)
            .map(|_| Shard::new(&geometry, seed).map(Mutex::new))
            .collect::<Result<_, _>>()
            .map_err(|error| {
                let memory = settings.memory;
                format!("cannot reserve {memory} bytes: {error}; lower memory")
            })?;
        Ok(Self {
            settings,
            seed: seed.into(),
            log: OnceLock::new(),
            shards,
            next_cas: AtomicU64::new(1),
            next_to_maintain: AtomicUsize::new(0),
            maintained_at: AtomicU32::new(0),
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Locks the key's shard until the entry is dropped. An expired or flushed item is absent.
    pub fn entry<'a>(&'a self, key: &'a [u8], now: u32) -> Entry<'a> {
        Entry::new(self, key, now)
    }

    /// Brings the keys' items into the processor's cache. A lookup is a chain of cache misses,
    /// and taking each step for all the keys together lets their misses overlap.
    pub fn prefetch<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) {
        let (mut hashes, mut count) = ([Hash::default(); PREFETCH_KEYS], 0);
        let shard_of = |hash: Hash| self.shards[hash.shard(self.shards.len())].try_lock();
        for (hash, key) in hashes.iter_mut().zip(keys) {
            (*hash, count) = (Hash::new(key, self.seed.load(Relaxed)), count + 1);
            shard_of(*hash).inspect(|shard| shard.index.prefetch_buckets(&shard.arena, *hash));
        }
        for &hash in &hashes[..count] {
            shard_of(hash).inspect(|shard| shard.index.prefetch_item(&shard.arena, hash));
        }
    }

    /// Whether such an item may be stored. If so, storing it cannot fail.
    pub fn fits(&self, key_len: usize, value_len: usize) -> bool {
        (1..=MAX_KEY_BYTES).contains(&key_len)
            && value_len <= self.settings.max_item - MEMCACHED_OVERHEAD - key_len
    }

    /// Drops every item stored before `at`, once that time comes. Replaces a flush still waiting.
    pub fn flush(&self, at: u32, now: u32) {
        for n in 0..self.shards.len() {
            let mut shard = self.lock(n, now);
            shard.flush_at = Some(at);
            self.log().inspect(|log| log.schedule_flush(n, at));
            shard.flush_if_due(now);
        }
    }

    /// Sweeps or vacates at most one page, which spares a later write the work. Returns false once
    /// no shard has any left to do for now.
    pub fn maintain(&self, now: u32) -> bool {
        self.maintained_at.store(now, Relaxed);
        (0..self.shards.len()).any(|_| {
            let n = self.next_to_maintain.fetch_add(1, Relaxed) % self.shards.len();
            let mut shard = self.lock(n, now);
            // A save would miss the items that moved behind it.
            !self.log().is_some_and(|log| log.is_closed()) && shard.tidy(now).is_some()
        })
    }

    /// Lists a few hundred items with their class ids, and says where to go on, if anywhere.
    /// An item present throughout a listing appears exactly once. `visit` runs under a lock.
    pub fn scan(
        &self,
        cursor: Cursor,
        now: u32,
        mut visit: impl FnMut(&[u8], &Item, usize),
    ) -> Option<Cursor> {
        if cursor.shard >= self.shards.len() {
            return None;
        }
        let shard = self.lock(cursor.shard, now);
        let arena = &shard.arena;
        let place = (0..RUNS_PER_SCAN).try_fold(cursor.place, |place, _| {
            shard.index.list(arena, place, |chunk| {
                let has_record =
                    |shelf: &disk::Shelf| shelf.has(arena, shard.index.hash_of(arena, chunk));
                if !arena.is_expired(chunk, now) && !shard.shelf.as_deref().is_some_and(has_record)
                {
                    let id = shard.slabs.class_of(chunk) + 1;
                    visit(arena.key(chunk), &arena.item(chunk, now), id);
                }
            })
        });
        let next = Cursor {
            shard: cursor.shard + usize::from(place.is_none()),
            place: place.unwrap_or(0),
        };
        (next.shard < self.shards.len()).then_some(next)
    }

    pub fn stats(&self) -> Stats {
        let now = self.maintained_at.load(Relaxed);
        let mut stats = Stats { disk: self.log().map(|log| log.stats()), ..Stats::default() };
        for shard in &self.shards {
            stats.add(&mut shard.lock(), now);
        }
        stats.finish()
    }

    fn take_cas_block(&self) -> Range<u64> {
        let first = self.next_cas.fetch_add(CAS_BLOCK, Relaxed);
        first..first + CAS_BLOCK
    }

    fn lock(&self, shard: usize, now: u32) -> MutexGuard<'_, Shard> {
        let mut shard = self.shards[shard].lock();
        shard.flush_if_due(now);
        shard
    }
}
