//! The store's figures, under memcached's names.
//!
//! Shards count as they go, so a report costs the same however many items there are. Shards are
//! read one after another: under load a report is not of a single instant.

use super::shard::Shard;

#[derive(Clone, Default, Debug)]
pub struct Stats {
    pub curr_items: u64,
    pub total_items: u64,
    /// Headers, keys and values of the items held.
    pub bytes: u64,
    pub evictions: u64,
    /// Expired items removed, whether a read, a write or background work found them.
    pub reclaimed: u64,
    pub expired_unfetched: u64,
    pub evicted_unfetched: u64,
    /// Pages that a class gave up.
    pub slabs_moved: u64,
    pub hash_bytes: u64,
    /// Bytes of all pages ever used, the index's included.
    pub total_malloced: u64,
    /// The classes that hold a page or have lost an item, by rising id.
    pub classes: Vec<ClassStats>,
    /// Present once a `dir` has been opened.
    pub disk: Option<DiskStats>,
}

#[derive(Clone, Copy, Default, Debug)]
pub struct DiskStats {
    pub is_up: bool,
    /// Those that are not in memory too. They count in `curr_items`.
    pub items: u64,
    pub bytes: u64,
    pub index_bytes: u64,
    /// Items lost to make room. They count in `evictions`.
    pub evictions: u64,
    pub hits: u64,
    pub waited_reads: u64,
    pub damaged: u64,
    pub items_written: u64,
    pub bytes_written: u64,
    /// Evicted items that were not written, for each of two reasons.
    pub over_budget: u64,
    pub behind: u64,
}

/// A split item counts in the class of its header; its pieces count as chunks of their own classes.
#[derive(Clone, Default, Debug)]
pub struct ClassStats {
    pub id: usize,
    pub chunk_size: u64,
    pub chunks_per_page: u64,
    pub total_pages: u64,
    pub total_chunks: u64,
    pub used_chunks: u64,
    pub free_chunks: u64,
    pub counters: ClassCounters,
    /// Seconds that the items next in line for eviction have been idle. Classes share that line.
    pub age: u64,
}

#[derive(Clone, Default, Debug)]
pub struct ClassCounters {
    pub number: u64,
    pub mem_requested: u64,
    pub evicted: u64,
    pub evicted_nonzero: u64,
    pub evicted_unfetched: u64,
    /// Seconds that the last item evicted had been idle; in a sum, the highest among the shards.
    pub evicted_time: u64,
    pub reclaimed: u64,
    pub expired_unfetched: u64,
}

impl ClassCounters {
    pub fn add(&mut self, other: &Self) {
        self.number += other.number;
        self.mem_requested += other.mem_requested;
        self.evicted += other.evicted;
        self.evicted_nonzero += other.evicted_nonzero;
        self.evicted_unfetched += other.evicted_unfetched;
        self.evicted_time = self.evicted_time.max(other.evicted_time);
        self.reclaimed += other.reclaimed;
        self.expired_unfetched += other.expired_unfetched;
    }
}

/// What one shard counts.
pub struct Counters {
    pub total_items: u64,
    pub slabs_moved: u64,
    pub classes: Vec<ClassCounters>,
}

impl Counters {
    pub fn new(classes: usize) -> Self {
        Self { total_items: 0, slabs_moved: 0, classes: vec![ClassCounters::default(); classes] }
    }

    pub fn clear_contents(&mut self) {
        for class in &mut self.classes {
            (class.number, class.mem_requested) = (0, 0);
        }
    }
}

impl Stats {
    pub(super) fn add(&mut self, shard: &mut Shard, now: u32) {
        if let Some((disk, shelf)) = self.disk.as_mut().zip(shard.shelf.as_mut()) {
            let (items, evictions, index_bytes) = shelf.figures();
            disk.items += items;
            disk.evictions += evictions;
            disk.index_bytes += index_bytes;
            self.curr_items += items;
            self.evictions += evictions;
            self.hash_bytes += index_bytes;
        }
        self.total_items += shard.counters.total_items;
        self.slabs_moved += shard.counters.slabs_moved;
        self.hash_bytes += shard.index.bytes() as u64;
        self.total_malloced += shard.slabs.resident_bytes() as u64;
        self.classes.resize_with(shard.slabs.classes.len(), ClassStats::default);
        let age = shard.age(now).into();
        for (n, sum) in self.classes.iter_mut().enumerate() {
            let (class, counters) = (&shard.slabs.classes[n], &shard.counters.classes[n]);
            sum.id = n + 1;
            sum.chunk_size = class.chunk_bytes as u64;
            sum.chunks_per_page = class.per_page as u64;
            sum.total_pages += class.pages as u64;
            sum.free_chunks += class.free_chunks as u64;
            sum.counters.add(counters);
            if counters.number > 0 {
                sum.age = sum.age.max(age);
            }
        }
    }

    /// Derives the totals once every shard has been added.
    pub(super) fn finish(mut self) -> Self {
        self.classes.retain(|class| {
            class.total_pages + class.counters.evicted + class.counters.reclaimed > 0
        });
        for class in &mut self.classes {
            class.total_chunks = class.total_pages * class.chunks_per_page;
            class.used_chunks = class.total_chunks - class.free_chunks;
            self.curr_items += class.counters.number;
            self.bytes += class.counters.mem_requested;
            self.evictions += class.counters.evicted;
            self.reclaimed += class.counters.reclaimed;
            self.expired_unfetched += class.counters.expired_unfetched;
            self.evicted_unfetched += class.counters.evicted_unfetched;
        }
        self
    }
}
