//! Which pages belong to which size class, and which of their chunks are free.
//!
//! A page is unused, in the index, or carved wholly into the chunks of one class. Every chunk of
//! a carved page has a valid tag. One whose tag is `FREE` is on its class's free list, or else
//! `untouched`.

use std::cmp::Ordering::{Equal, Greater, Less};
use std::ops::Range;

use super::arena::{Arena, Chunk, LINK_BYTES, List};
use super::layout::Tag;
use super::settings::Geometry;

pub type Page = u32;

/// In place of a class, for a page that is not carved.
const UNCARVED: u16 = u16::MAX;
/// How far ahead of itself a walk loads chunks into the processor's cache.
const PREFETCHED_CHUNKS: usize = 4;

/// How far a walk over the chunks has come. The default is its start.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Position {
    page: usize,
    chunk: usize,
}

#[derive(Default)]
pub struct Class {
    pub chunk_bytes: usize,
    pub per_page: usize,
    pub pages: usize,
    pub free_chunks: usize,
    free: List,
    /// The offsets of free chunks that have never been written to, and so are not resident.
    untouched: Range<usize>,
    /// Whether the class is in `Slabs::donors`.
    listed: bool,
}

impl Class {
    fn take_untouched(&mut self) -> Option<Chunk> {
        let offset = self.untouched.clone().next()?;
        self.untouched.start += self.chunk_bytes;
        Some(Chunk::at(offset))
    }

    /// The margin keeps a class that hovers around a page boundary from trading that page forever.
    fn can_give_page(&self) -> bool {
        self.free_chunks >= self.per_page + self.per_page / 4
            || (self.pages == 1 && self.free_chunks == self.per_page)
    }
}

pub struct Slabs {
    pub classes: Vec<Class>,
    page_shift: u32,
    class_of_page: Vec<u16>,
    returned: Vec<Page>,
    /// Pages from here on have not been handed out since the last `clear`.
    fresh: usize,
    /// The highest that `fresh` has been.
    touched: usize,
    /// Whether the page that was taken last is still all zeros, which are `FREE` tags.
    is_blank: bool,
    /// Every class that can give a page, and some that no longer can.
    donors: Vec<usize>,
}

impl Slabs {
    pub fn new(geometry: &Geometry) -> Self {
        let class = |&chunk_bytes| Class {
            chunk_bytes,
            per_page: geometry.page_bytes / chunk_bytes,
            ..Class::default()
        };
        Self {
            classes: geometry.chunk_sizes.iter().map(class).collect(),
            page_shift: geometry.page_bytes.ilog2(),
            class_of_page: vec![0; geometry.pages_per_shard],
            returned: Vec::new(),
            fresh: 0,
            touched: 0,
            is_blank: false,
            donors: Vec::new(),
        }
    }

    /// Makes every page unused without visiting any.
    pub fn clear(&mut self) {
        for class in &mut self.classes {
            *class = Class {
                chunk_bytes: class.chunk_bytes,
                per_page: class.per_page,
                ..Class::default()
            };
        }
        self.returned.clear();
        self.donors.clear();
        self.fresh = 0;
    }

    pub fn resident_bytes(&self) -> usize {
        self.touched << self.page_shift
    }

    pub fn capacity(&self) -> usize {
        self.class_of_page.len() << self.page_shift
    }

    /// Whether every page has been used since the last `clear`.
    pub fn has_filled(&self) -> bool {
        self.fresh == self.class_of_page.len()
    }

    /// The smallest class whose chunks hold `bytes`; one past the last if none does.
    pub fn class_for(&self, bytes: usize) -> usize {
        self.classes.partition_point(|c| c.chunk_bytes < bytes)
    }

    pub fn page_of(&self, chunk: Chunk) -> Page {
        (chunk.offset() >> self.page_shift) as Page
    }

    pub fn class_of(&self, chunk: Chunk) -> usize {
        self.class_of_page[self.page_of(chunk) as usize].into()
    }

    /// Bytes of a value that a piece of this class holds.
    pub fn piece_bytes(&self, class: usize) -> usize {
        self.classes[class].chunk_bytes - LINK_BYTES
    }

    pub fn chunks(&self, page: Page) -> impl DoubleEndedIterator<Item = Chunk> + use<> {
        let class = &self.classes[usize::from(self.class_of_page[page as usize])];
        let (start, size) = ((page as usize) << self.page_shift, class.chunk_bytes);
        (0..class.per_page).map(move |n| Chunk::at(start + n * size))
    }

    /// Moves on to the next item. Past the last it returns `None`, and starts again.
    #[inline]
    pub fn next_item(&self, arena: &Arena, position: &mut Position) -> Option<Chunk> {
        while let Some(&class) = self.class_of_page[..self.fresh].get(position.page) {
            let class = self.classes.get(usize::from(class));
            let Some(class) = class.filter(|class| position.chunk < class.per_page) else {
                *position = Position { page: position.page + 1, chunk: 0 };
                continue;
            };
            let offset = (position.page << self.page_shift) + position.chunk * class.chunk_bytes;
            position.chunk += 1;
            if position.chunk + PREFETCHED_CHUNKS <= class.per_page {
                arena.prefetch(offset + PREFETCHED_CHUNKS * class.chunk_bytes, 1);
            }
            if arena.tag(Chunk::at(offset)).is_item() {
                return Some(Chunk::at(offset));
            }
        }
        *position = Position::default();
        None
    }

    /// Up to so many items, from pages spread over the half of a lap that follows the position.
    pub fn items_ahead(
        &self,
        arena: &Arena,
        position: Position,
        count: usize,
    ) -> impl Iterator<Item = Chunk> {
        let pages =
            (1..=count).map(move |n| (position.page + n * self.fresh / 2 / count) % self.fresh);
        (pages.filter(|&page| self.class_of_page[page] != UNCARVED))
            .map(move |page| {
                let class = &self.classes[usize::from(self.class_of_page[page])];
                let nth = (position.page + position.chunk) % class.per_page;
                Chunk::at((page << self.page_shift) + nth * class.chunk_bytes)
            })
            .filter(|&chunk| arena.tag(chunk).is_item())
    }

    /// Whether the shard has filled, and the chunk lies in the three quarters of a lap that follow.
    pub fn is_close_ahead(&self, position: Position, chunk: Chunk) -> bool {
        let (page, pages) = (self.page_of(chunk) as usize, self.class_of_page.len());
        match page.cmp(&position.page) {
            _ if !self.has_filled() => false,
            Less => page + pages - position.page < pages * 3 / 4,
            Greater => page - position.page < pages * 3 / 4,
            Equal => {
                let passed = position.chunk * self.classes[self.class_of(chunk)].chunk_bytes;
                chunk.offset() >= (page << self.page_shift) + passed
            }
        }
    }

    pub fn take_page(&mut self, arena: &Arena) -> Option<Page> {
        self.is_blank = false;
        self.returned.pop().or_else(|| {
            *self.class_of_page.get_mut(self.fresh)? = UNCARVED;
            self.fresh += 1;
            if self.fresh > self.touched {
                (self.touched, self.is_blank) = (self.fresh, true);
                arena.reached(self.resident_bytes());
            }
            Some(self.fresh as Page - 1)
        })
    }

    pub fn return_page(&mut self, page: Page) {
        self.class_of_page[page as usize] = UNCARVED;
        self.returned.push(page);
    }

    /// The page is the one that was taken last, and the class has no free chunk.
    pub fn carve(&mut self, arena: &mut Arena, page: Page, class: usize) {
        self.class_of_page[page as usize] = class as u16;
        self.classes[class].pages += 1;
        if self.is_blank {
            let (class, start) = (&mut self.classes[class], (page as usize) << self.page_shift);
            class.untouched = start..start + class.per_page * class.chunk_bytes;
            class.free_chunks = class.per_page;
            return;
        }
        // Backwards, so that chunks are handed out in address order.
        for chunk in self.chunks(page).rev() {
            self.free(arena, chunk);
        }
    }

    /// Takes the chunk freed last, the likeliest to be in the CPU's cache. The caller tags it.
    pub fn take_chunk(&mut self, arena: &mut Arena, class: usize) -> Option<Chunk> {
        let class = &mut self.classes[class];
        let freed = class.free.newest.inspect(|&chunk| class.free.unlink(arena, chunk));
        let chunk = freed.or_else(|| class.take_untouched())?;
        class.free_chunks -= 1;
        Some(chunk)
    }

    pub fn free(&mut self, arena: &mut Arena, chunk: Chunk) {
        let id = self.class_of(chunk);
        let class = &mut self.classes[id];
        arena.set_tag(chunk, Tag::FREE);
        class.free.push(arena, chunk);
        class.free_chunks += 1;
        if !class.listed && class.can_give_page() {
            class.listed = true;
            self.donors.push(id);
        }
    }

    /// Takes a page from a class whose other pages have room for all that is still on it.
    pub fn detach_spare_page(&mut self, arena: &mut Arena) -> Option<Page> {
        let id = loop {
            let id = *self.donors.last()?;
            if self.classes[id].can_give_page() {
                break id;
            }
            self.classes[id].listed = false;
            self.donors.pop();
        };
        let class = &mut self.classes[id];
        while let Some(chunk) = class.take_untouched() {
            class.free.push(arena, chunk);
        }
        let page = self.page_of(self.classes[id].free.newest?);
        let chunks = self.chunks(page);
        let class = &mut self.classes[id];
        for chunk in chunks {
            if arena.tag(chunk) == Tag::FREE {
                class.free.unlink(arena, chunk);
                class.free_chunks -= 1;
            }
        }
        class.pages -= 1;
        Some(page)
    }
}
