//! Finds a key's chunk, and remembers keys that left lately.
//!
//! This is linear hashing: the table grows and shrinks a bucket at a time, so it never pauses,
//! and it lives in the shard's own pages, so `memory` bounds it. A bucket is the head of a chain
//! through item headers plus one ghost, a byte of the hash of a departed key. Twelve buckets
//! share a cache line with their ghosts. The table has no buckets until its first page arrives.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::arena::{Arena, Chunk};
use super::layout::chain_at;
use super::slabs::Page;

const LINE_BYTES: usize = 64;
const PER_LINE: usize = 12;

/// The low 32 bits choose the bucket, the next 8 are the ghost, and the top 24 choose the shard.
#[derive(Clone, Copy)]
pub struct Hash(u64);

impl Hash {
    pub fn new(key: &[u8], seed: u64) -> Self {
        Self(xxh3_64_with_seed(key, seed))
    }

    pub fn shard(self, shards: usize) -> usize {
        ((self.0 >> 40) as usize * shards) >> 24
    }

    /// What the files keep of it.
    pub fn fingerprint(self) -> u64 {
        self.0 >> 24
    }

    pub fn shard_of(fingerprint: u64, shards: usize) -> usize {
        Self(fingerprint << 24).shard(shards)
    }

    /// The key's place in a listing. Each bucket is one run of places, whatever the table's size.
    pub fn place(self) -> u32 {
        (self.0 as u32).reverse_bits()
    }

    fn ghost(self) -> u8 {
        ((self.0 >> 32) as u8).max(1)
    }
}

pub struct Index {
    pub seed: u64,
    page_shift: u32,
    pages: Vec<Page>,
    buckets: usize,
    items: usize,
}

impl Index {
    pub fn new(seed: u64, page_bytes: usize) -> Self {
        Self { seed, page_shift: page_bytes.ilog2(), pages: Vec::new(), buckets: 0, items: 0 }
    }

    pub fn clear(&mut self) {
        self.pages.clear();
        (self.buckets, self.items) = (0, 0);
    }

    pub fn bytes(&self) -> usize {
        self.pages.len() << self.page_shift
    }

    pub fn hash_of(&self, arena: &Arena, chunk: Chunk) -> Hash {
        Hash::new(arena.key(chunk), self.seed)
    }

    pub fn find(&self, arena: &Arena, hash: Hash, key: &[u8]) -> Option<Chunk> {
        if self.items == 0 {
            return None;
        }
        chain(arena, self.head_at(self.bucket(hash))).find(|&chunk| arena.key(chunk) == key)
    }

    /// Prefetches the bucket at step 0, and after that each next item on the way to the key.
    /// Returns whether another step could help.
    pub fn prefetch(&self, arena: &Arena, hash: Hash, key: &[u8], step: usize) -> bool {
        if self.items == 0 {
            return false;
        }
        let head = self.head_at(self.bucket(hash));
        let Some(passed) = step.checked_sub(1) else {
            arena.prefetch(head, 1);
            return true;
        };
        let mut chunks = chain(arena, head);
        let found = chunks.by_ref().take(passed).any(|chunk| arena.key(chunk) == key);
        let next = if found { None } else { chunks.next() };
        next.inspect(|chunk| arena.prefetch(chunk.offset(), 3 * LINE_BYTES + 1)).is_some()
    }

    /// Whether `add_page` must come before the next `insert`.
    pub fn needs_page(&self) -> bool {
        self.items >= self.capacity(self.pages.len())
    }

    pub fn add_page(&mut self, page: Page) {
        self.pages.push(page);
    }

    /// Appends to the chain, so that long-lived items, which are the popular ones, are met first.
    pub fn insert(&mut self, arena: &mut Arena, hash: Hash, chunk: Chunk) {
        self.items += 1;
        if self.items > self.buckets {
            self.split(arena);
        }
        let end = link_to(arena, self.head_at(self.bucket(hash)), None);
        arena.set_link(end, Some(chunk));
        arena.set_link(chain_at(chunk), None);
    }

    /// Returns a page if the table no longer needs it.
    pub fn remove(&mut self, arena: &mut Arena, hash: Hash, chunk: Chunk) -> Option<Page> {
        self.redirect(arena, hash, chunk, arena.link(chain_at(chunk)));
        self.items -= 1;
        while self.buckets > 2 * self.items + PER_LINE {
            self.merge(arena);
        }
        // An insert may be under way, so its bucket stays backed.
        let spare = self.buckets < self.capacity(self.pages.len() - 1);
        spare.then(|| self.pages.pop())?
    }

    /// Makes the link that leads to `chunk` lead to `to`.
    pub fn redirect(&self, arena: &mut Arena, hash: Hash, chunk: Chunk, to: Option<Chunk>) {
        let link = link_to(arena, self.head_at(self.bucket(hash)), Some(chunk));
        arena.set_link(link, to);
    }

    /// Remembers a key until another in its bucket takes its place.
    pub fn leave_ghost(&self, arena: &mut Arena, hash: Hash) {
        *self.ghost(arena, self.bucket(hash)) = hash.ghost();
    }

    /// Whether the key left a ghost, which is then forgotten. Wrong for about one new key in 255.
    pub fn take_ghost(&self, arena: &mut Arena, hash: Hash) -> bool {
        if self.buckets == 0 {
            return false;
        }
        let ghost = self.ghost(arena, self.bucket(hash));
        let found = *ghost == hash.ghost();
        if found {
            *ghost = 0;
        }
        found
    }

    /// Visits the rest of the bucket that holds `place`, and returns the place after it.
    pub fn list(&self, arena: &Arena, place: u32, mut visit: impl FnMut(Chunk)) -> Option<u32> {
        if self.items == 0 {
            return None;
        }
        let bucket = self.bucket(Hash(place.reverse_bits().into()));
        // After a merge, the bucket may start with items that were listed already.
        chain(arena, self.head_at(bucket))
            .filter(|&chunk| self.hash_of(arena, chunk).place() >= place)
            .for_each(&mut visit);
        let span = self.buckets.next_power_of_two();
        let unsplit = bucket + span / 2 >= self.buckets && bucket < span / 2;
        let depth = span.ilog2() - u32::from(unsplit);
        (place | u32::MAX >> depth).checked_add(1)
    }

    fn split(&mut self, arena: &mut Arena) {
        let new = self.buckets;
        self.buckets += 1;
        if new == 0 {
            *self.ghost(arena, 0) = 0;
            return arena.set_link(self.head_at(0), None);
        }
        let old = parent(new);
        // A ghost is too short to tell which half it belongs to.
        *self.ghost(arena, new) = *self.ghost(arena, old);
        let mut ends = [self.head_at(old), self.head_at(new)];
        let mut next = arena.link(ends[0]);
        while let Some(chunk) = next {
            next = arena.link(chain_at(chunk));
            let end = &mut ends[usize::from(self.bucket(self.hash_of(arena, chunk)) == new)];
            arena.set_link(*end, Some(chunk));
            *end = chain_at(chunk);
        }
        for end in ends {
            arena.set_link(end, None);
        }
    }

    fn merge(&mut self, arena: &mut Arena) {
        self.buckets -= 1;
        let end = link_to(arena, self.head_at(parent(self.buckets)), None);
        arena.set_link(end, arena.link(self.head_at(self.buckets)));
    }

    fn capacity(&self, pages: usize) -> usize {
        (pages << self.page_shift) / LINE_BYTES * PER_LINE
    }

    fn bucket(&self, hash: Hash) -> usize {
        let mask = self.buckets.next_power_of_two() - 1;
        let wide = hash.0 as usize & mask;
        wide & (mask >> u32::from(wide >= self.buckets))
    }

    fn line_at(&self, bucket: usize) -> usize {
        let offset = bucket / PER_LINE * LINE_BYTES;
        let page = self.pages[offset >> self.page_shift] as usize;
        page << self.page_shift | offset & ((1 << self.page_shift) - 1)
    }

    fn head_at(&self, bucket: usize) -> usize {
        self.line_at(bucket) + 4 * (bucket % PER_LINE)
    }

    fn ghost<'a>(&self, arena: &'a mut Arena, bucket: usize) -> &'a mut u8 {
        &mut arena.bytes_mut(self.line_at(bucket) + 4 * PER_LINE, PER_LINE)[bucket % PER_LINE]
    }
}

/// The bucket from which this one was split.
fn parent(bucket: usize) -> usize {
    bucket - (1 << bucket.ilog2())
}

fn chain(arena: &Arena, mut link: usize) -> impl Iterator<Item = Chunk> {
    std::iter::from_fn(move || arena.link(link).inspect(|&chunk| link = chain_at(chunk)))
}

/// The offset of the link that holds `target`, in the chain that starts at `head`.
fn link_to(arena: &Arena, head: usize, target: Option<Chunk>) -> usize {
    chain(arena, head).take_while(|&chunk| Some(chunk) != target).last().map_or(head, chain_at)
}
