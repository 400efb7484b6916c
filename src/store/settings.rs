//! What an operator chooses, and the shards, pages and size classes that follow from it.
//!
//! Settings that pass `check` give every shard room for its index and one item of `max_item`.

use std::path::PathBuf;
use std::time::Duration;

use super::arena::ALIGN;
use super::ghosts;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Smaller shards lose too much to the partly filled page that each class keeps.
const MIN_SHARD_BYTES: usize = 16 * MIB;
/// The larger a shard, the fewer bits of a slot in its index are left to tell keys apart. The
/// index needs four, which the 1 GiB that `max_item` may force on a shard still leaves.
const LARGE_SHARD_BYTES: usize = 240 * MIB;
const MAX_MEMORY: u64 = 1 << 40;
/// Keeps the log well within the span of positions that a slot can tell apart.
const MAX_DISK: u64 = 1 << 40;
/// Bounds the work of sweeping or vacating a page.
const MAX_PAGE_BYTES: usize = 32 * KIB;
/// What the tables outside the arena spend on a page: its class, expiry and list entries.
const TABLE_BYTES_PER_PAGE: usize = 18;

#[derive(Clone, PartialEq, Debug)]
pub struct Settings {
    /// Bytes for pages, index and eviction state together.
    pub memory: usize,
    /// Bytes in the largest item, counted as memcached counts them.
    pub max_item: usize,
    /// Ratio of one chunk size to the one before.
    pub growth_factor: f64,
    /// Bytes in the smallest chunk, header included.
    pub min_chunk: usize,
    pub dir: Option<Dir>,
}

/// Where the store keeps files, and how.
#[derive(Clone, PartialEq, Debug)]
pub struct Dir {
    pub path: PathBuf,
    /// Bytes in all the files. Without it, they only carry the items over a restart.
    pub disk: Option<usize>,
    /// Bytes of evicted items to write in a second.
    pub write_rate: Option<usize>,
    pub max_downtime: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { memory: 64 * MIB, max_item: MIB, growth_factor: 1.05, min_chunk: 48, dir: None }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        let Self { memory, max_item, growth_factor, min_chunk, .. } = *self;
        let (disk, write_rate) =
            self.dir.as_ref().map_or((None, None), |it| (it.disk, it.write_rate));
        let problem = if memory < MIB || memory as u64 > MAX_MEMORY {
            format!("memory is {memory} bytes; set it between 1MiB and 1024GiB")
        } else if !(KIB..=128 * MIB).contains(&max_item) {
            format!("max_item is {max_item} bytes; set it between 1KiB and 128MiB")
        } else if max_item > memory / 2 {
            format!(
                "max_item ({max_item} bytes) is more than half of memory ({memory} bytes); \
                 raise memory or lower max_item"
            )
        } else if !(1.01..=4.0).contains(&growth_factor) {
            format!("growth_factor is {growth_factor}; set it between 1.01 and 4")
        } else if !(32..=KIB).contains(&min_chunk) {
            format!("min_chunk is {min_chunk} bytes; set it between 32 and 1024")
        } else if let Some(disk) = disk.filter(|it| *it < MIB || *it as u64 > MAX_DISK) {
            format!("disk is {disk} bytes; set it between 1MiB and 1024GiB")
        } else if let Some(rate) = write_rate.filter(|it| *it < KIB || *it as u64 > MAX_MEMORY) {
            format!("disk_write_rate is {rate} bytes; set it between 1KiB and 1024GiB")
        } else {
            return Ok(());
        };
        Err(problem)
    }
}

pub struct Geometry {
    pub shards: usize,
    /// A power of two.
    pub page_bytes: usize,
    pub pages_per_shard: usize,
    pub ghost_bytes: usize,
    /// Rising; the last is a whole page.
    pub chunk_sizes: Vec<usize>,
}

impl Geometry {
    pub fn new(settings: &Settings) -> Self {
        let least = MIN_SHARD_BYTES.max(4 * settings.max_item);
        let least = least.max((settings.memory / 16).min(LARGE_SHARD_BYTES));
        let shards = (settings.memory / least).max(1);
        let shard_bytes = settings.memory / shards;
        let page_bytes = (1 << (shard_bytes / 1024).ilog2()).clamp(4 * KIB, MAX_PAGE_BYTES);
        let ghost_bytes = shard_bytes / ghosts::MEMORY_PARTS;
        Self {
            shards,
            page_bytes,
            pages_per_shard: (shard_bytes - ghost_bytes) / (page_bytes + TABLE_BYTES_PER_PAGE),
            ghost_bytes,
            chunk_sizes: chunk_sizes(settings, page_bytes),
        }
    }
}

fn chunk_sizes(settings: &Settings, page_bytes: usize) -> Vec<usize> {
    let mut sizes = Vec::new();
    let mut wanted = settings.min_chunk.next_multiple_of(ALIGN);
    loop {
        // Share the unusable end of the page among its chunks.
        let size = page_bytes / (page_bytes / wanted) / ALIGN * ALIGN;
        sizes.push(size);
        if size == page_bytes {
            return sizes;
        }
        let grown = (size as f64 * settings.growth_factor) as usize / ALIGN * ALIGN;
        wanted = grown.clamp(size + ALIGN, page_bytes);
    }
}
