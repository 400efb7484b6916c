//! Finds a key's chunk.
//!
//! A bucket is one cache line of slots. A *slot* holds a chunk's handle, and in the bits that the
//! handle leaves over, some of the key's hash.
//!
//! A key may be in either of two buckets, and moves to the other to make room: cuckoo hashing,
//! which lets the table be nearly full. It grows and shrinks a bucket at a time, by linear hashing,
//! so it never pauses. It lives in the shard's own pages, so `memory` bounds it, and it has no
//! buckets until its first page arrives.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::arena::{ALIGN, Arena, Chunk};
use super::settings::Geometry;
use super::slabs::Page;

const BUCKET_BYTES: usize = 64;
const SLOTS: usize = BUCKET_BYTES / 4;
/// No chunk has the handle of all ones.
const EMPTY: u32 = u32::MAX;
/// Items in an average bucket, above which the table grows and below which it shrinks.
const MOST_ITEMS: usize = 14;
const FEWEST_ITEMS: usize = 10;
const FEWEST_BUCKETS: usize = 16;
/// The longest chain of moves that makes room for one key.
const MOST_MOVES: usize = 3;
/// A key's two buckets differ by one of these. Its slot tells which, so that a listing can tell
/// where to look for the keys of one bucket.
const DETOURS: [u32; 16] = {
    let (mut detours, mut at) = ([0; _], 0);
    while at < detours.len() {
        let mixed = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        detours[at] = ((mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32;
        at += 1;
    }
    detours
};

/// The low 32 bits choose the bucket, up to 14 more go in the slot, and the top ones choose the shard.
#[derive(Clone, Copy, Default)]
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

    /// The key's place in a listing. The keys whose first bucket is the same have one run of
    /// places, whatever the table's size.
    fn place(self) -> u32 {
        (self.0 as u32).reverse_bits()
    }

    fn detour(self) -> u32 {
        DETOURS[(self.0 >> 32) as usize % DETOURS.len()]
    }

    pub fn halves(self) -> (u32, u32) {
        (self.0 as u32, (self.0 >> 32) as u32)
    }
}

pub struct Index {
    pub seed: u64,
    page_shift: u32,
    handle_bits: u32,
    pages: Vec<Page>,
    buckets: usize,
    /// One less than the power of two that `buckets` rounds up to.
    mask: usize,
    items: usize,
}

impl Index {
    pub fn new(seed: u64, geometry: &Geometry) -> Self {
        let handles = geometry.pages_per_shard * geometry.page_bytes / ALIGN;
        let (page_shift, handle_bits) = (geometry.page_bytes.ilog2(), (handles - 1).ilog2() + 1);
        Self { seed, page_shift, handle_bits, pages: Vec::new(), buckets: 0, mask: 0, items: 0 }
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
        self.search(arena, hash, |chunk| arena.key(chunk) == key).map(|(_, chunk)| chunk)
    }

    /// Prefetches the key's buckets.
    pub fn prefetch_buckets(&self, arena: &Arena, hash: Hash) {
        if self.items > 0 {
            self.buckets_of(hash).into_iter().for_each(|bucket| arena.prefetch(bucket, 1));
        }
    }

    /// Prefetches the first item that may be the key's.
    pub fn prefetch_item(&self, arena: &Arena, hash: Hash) {
        if let Some((_, chunk)) = self.search(arena, hash, |_| true) {
            arena.prefetch(chunk.offset(), 3 * BUCKET_BYTES + 1);
        }
    }

    /// The first of the key's slots whose chunk is wanted, by its offset.
    #[inline]
    fn search(
        &self,
        arena: &Arena,
        hash: Hash,
        is_wanted: impl Fn(Chunk) -> bool,
    ) -> Option<(usize, Chunk)> {
        if self.items == 0 {
            return None;
        }
        let (buckets, mark) = (self.buckets_of(hash), self.mark(hash));
        // Both at once, so that their cache misses overlap.
        let [first, second] = buckets.map(|it| matches(arena, it, mark, self.handle_mask()));
        let mut found = first | second << SLOTS;
        while found != 0 {
            let bit = found.trailing_zeros() as usize;
            let slot = buckets[bit / SLOTS] + 4 * (bit % SLOTS);
            let chunk = Chunk(arena.word(slot) ^ mark);
            if is_wanted(chunk) {
                return Some((slot, chunk));
            }
            found &= found - 1;
        }
        None
    }

    /// Whether `add_page` must come before the next `insert`.
    pub fn needs_page(&self) -> bool {
        self.items >= self.bytes() / BUCKET_BYTES * MOST_ITEMS
    }

    pub fn add_page(&mut self, page: Page) {
        self.pages.push(page);
    }

    /// Returns an item that must be removed first, if no chain of moves makes room.
    pub fn insert(&mut self, arena: &mut Arena, hash: Hash, chunk: Chunk) -> Result<(), Chunk> {
        if self.buckets == 0 {
            self.resize(FEWEST_BUCKETS);
            arena.bytes_mut(self.offset(0), FEWEST_BUCKETS * BUCKET_BYTES).fill(EMPTY as u8);
        } else if self.items >= self.buckets * MOST_ITEMS {
            self.split(arena);
        }
        let [first, second] = self.buckets_of(hash);
        let room = |bucket| vacancies(arena, bucket).count_ones();
        let buckets = if room(first) >= room(second) { [first, second] } else { [second, first] };
        let slot = vacancy(arena, buckets[0]).or_else(|| self.make_room(arena, buckets));
        let slot = slot.ok_or_else(|| self.chunk_in(arena.word(first)))?;
        arena.set_word(slot, self.mark(hash) | chunk.0);
        self.items += 1;
        Ok(())
    }

    /// Returns a page if the table no longer needs it.
    pub fn remove(&mut self, arena: &mut Arena, hash: Hash, chunk: Chunk) -> Option<Page> {
        arena.set_word(self.slot_of(arena, hash, chunk), EMPTY);
        self.items -= 1;
        if self.buckets > FEWEST_BUCKETS && self.items < self.buckets * FEWEST_ITEMS {
            self.merge(arena);
        }
        // An insert may be under way, so its bucket stays backed.
        let spare = self.buckets * BUCKET_BYTES < (self.pages.len() - 1) << self.page_shift;
        spare.then(|| self.pages.pop())?
    }

    /// Makes the slot that leads to `chunk` lead to `to`.
    pub fn redirect(&self, arena: &mut Arena, hash: Hash, chunk: Chunk, to: Chunk) {
        arena.set_word(self.slot_of(arena, hash, chunk), self.mark(hash) | to.0);
    }

    fn slot_of(&self, arena: &Arena, hash: Hash, chunk: Chunk) -> usize {
        self.search(arena, hash, |it| it == chunk).expect("every item is in the index").0
    }

    /// Visits the items from `place` to the end of its run, and returns the place after that.
    pub fn list(&self, arena: &Arena, place: u32, mut visit: impl FnMut(Chunk)) -> Option<u32> {
        if self.items == 0 {
            return None;
        }
        // A run this short lies within one bucket, and so does each detour from it.
        let run = place..=place | !(self.mask as u32).reverse_bits();
        let mut look = |number, detour: Option<usize>| {
            let slots = slots(arena, self.offset(number)).into_iter().filter(|&it| it != EMPTY);
            let detour_of = |slot| (slot >> self.handle_bits) as usize % DETOURS.len();
            (slots.filter(|&slot| detour.is_none_or(|it| it == detour_of(slot))))
                .map(|slot| self.chunk_in(slot))
                .filter(|&chunk| run.contains(&self.hash_of(arena, chunk).place()))
                .for_each(&mut visit);
        };
        let first = self.number(place.reverse_bits());
        look(first, None);
        for (detour, bits) in DETOURS.into_iter().enumerate() {
            let second = self.number(place.reverse_bits() ^ bits);
            if second != first {
                look(second, Some(detour));
            }
        }
        run.end().checked_add(1)
    }

    /// Moves a key out of both buckets, by the fewest moves, and returns the slot that it left.
    fn make_room(&self, arena: &mut Arena, buckets: [usize; 2]) -> Option<usize> {
        let mut closed = [usize::MAX; MOST_MOVES + 1];
        closed[..2].copy_from_slice(&buckets);
        (1..=MOST_MOVES).find_map(|moves| {
            buckets.into_iter().find_map(|bucket| self.move_out(arena, bucket, closed, moves))
        })
    }

    /// Moves one of the bucket's keys to its other bucket, unless that is `closed`.
    fn move_out(
        &self,
        arena: &mut Arena,
        bucket: usize,
        mut closed: [usize; MOST_MOVES + 1],
        moves: usize,
    ) -> Option<usize> {
        (bucket..bucket + BUCKET_BYTES).step_by(4).find_map(|from| {
            let slot = Some(arena.word(from)).filter(|&slot| slot != EMPTY)?;
            let both = self.buckets_of(self.hash_of(arena, self.chunk_in(slot)));
            let other = both.into_iter().find(|it| *it != bucket && !closed.contains(it))?;
            let to = match vacancy(arena, other) {
                None if moves > 1 => {
                    closed[moves] = other;
                    self.move_out(arena, other, closed, moves - 1)
                }
                vacancy => vacancy,
            };
            arena.set_word(to?, slot);
            arena.set_word(from, EMPTY);
            Some(from)
        })
    }

    fn split(&mut self, arena: &mut Arena) {
        let [old, new] = [parent(self.buckets), self.buckets].map(|number| self.offset(number));
        self.resize(self.buckets + 1);
        arena.copy(Chunk::at(old), Chunk::at(new), BUCKET_BYTES);
        let slots = slots(arena, old).into_iter().enumerate().filter(|&(_, slot)| slot != EMPTY);
        slots.clone().for_each(|(_, slot)| arena.prefetch(self.chunk_in(slot).offset(), 1));
        for (at, slot) in slots {
            let stays = self.buckets_of(self.hash_of(arena, self.chunk_in(slot))).contains(&old);
            arena.set_word(if stays { new } else { old } + 4 * at, EMPTY);
        }
    }

    /// Does nothing if the keys of the two buckets cannot be made to fit one.
    fn merge(&mut self, arena: &mut Arena) -> Option<()> {
        let both = [parent(self.buckets - 1), self.buckets - 1].map(|number| self.offset(number));
        let room: u32 = both.iter().map(|&it| vacancies(arena, it).count_ones()).sum();
        for _ in room as usize..SLOTS {
            self.make_room(arena, both)?;
        }
        for slot in slots(arena, both[1]).into_iter().filter(|&slot| slot != EMPTY) {
            arena.set_word(vacancy(arena, both[0]).expect("room has been made"), slot);
        }
        self.resize(self.buckets - 1);
        Some(())
    }

    fn resize(&mut self, buckets: usize) {
        (self.buckets, self.mask) = (buckets, buckets.next_power_of_two() - 1);
    }

    fn handle_mask(&self) -> u32 {
        (1 << self.handle_bits) - 1
    }

    /// The bits of the hash that share a slot with the handle.
    fn mark(&self, hash: Hash) -> u32 {
        ((hash.0 >> 32) as u32) << self.handle_bits
    }

    fn chunk_in(&self, slot: u32) -> Chunk {
        Chunk(slot & self.handle_mask())
    }

    /// Their offsets, which may be the same.
    #[inline]
    fn buckets_of(&self, hash: Hash) -> [usize; 2] {
        [0, hash.detour()].map(|detour| self.offset(self.number(hash.0 as u32 ^ detour)))
    }

    fn number(&self, bits: u32) -> usize {
        let wide = bits as usize & self.mask;
        wide & (self.mask >> u32::from(wide >= self.buckets))
    }

    fn offset(&self, number: usize) -> usize {
        let offset = number * BUCKET_BYTES;
        let page = self.pages[offset >> self.page_shift] as usize;
        page << self.page_shift | offset & ((1 << self.page_shift) - 1)
    }
}

/// The bucket from which this one was split.
fn parent(number: usize) -> usize {
    number - (1 << number.ilog2())
}

#[inline]
fn slots(arena: &Arena, bucket: usize) -> [u32; SLOTS] {
    let words = arena.bytes(bucket, BUCKET_BYTES).as_chunks().0;
    std::array::from_fn(|at| u32::from_le_bytes(words[at]))
}

/// A bit for each slot that differs from `pattern` by less than `bound`. Without a branch,
/// this compiles to a few vector instructions.
#[inline]
fn matches(arena: &Arena, bucket: usize, pattern: u32, bound: u32) -> u32 {
    let slots = slots(arena, bucket);
    let bits = (0..SLOTS).map(|at| u32::from(slots[at] ^ pattern < bound) << at);
    bits.fold(0, |all, bit| all | bit)
}

fn vacancies(arena: &Arena, bucket: usize) -> u32 {
    matches(arena, bucket, EMPTY, 1)
}

fn vacancy(arena: &Arena, bucket: usize) -> Option<usize> {
    let found = vacancies(arena, bucket);
    (found != 0).then(|| bucket + 4 * found.trailing_zeros() as usize)
}
