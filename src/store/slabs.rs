//! Which pages belong to which size class, and which of their chunks are free.
//!
//! A page is unused, in the index, or carved wholly into the chunks of one class. Every chunk of
//! a carved page has a valid tag, and is on its class's free list exactly if that tag is `FREE`.

use super::arena::{Arena, Chunk, LINK_BYTES, List};
use super::layout::Tag;
use super::settings::Geometry;

pub type Page = u32;

#[derive(Default)]
pub struct Class {
    pub chunk_bytes: usize,
    pub per_page: usize,
    pub pages: usize,
    pub free_chunks: usize,
    free: List,
    /// Whether the class is in `Slabs::donors`.
    listed: bool,
}

impl Class {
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

    pub fn take_page(&mut self) -> Option<Page> {
        self.returned.pop().or_else(|| {
            let page = self.fresh;
            (page < self.class_of_page.len()).then(|| {
                self.fresh += 1;
                self.touched = self.touched.max(self.fresh);
                page as Page
            })
        })
    }

    pub fn return_page(&mut self, page: Page) {
        self.returned.push(page);
    }

    pub fn carve(&mut self, arena: &mut Arena, page: Page, class: usize) {
        self.class_of_page[page as usize] = class as u16;
        self.classes[class].pages += 1;
        // Backwards, so that chunks are handed out in address order.
        for chunk in self.chunks(page).rev() {
            self.free(arena, chunk);
        }
    }

    /// Takes the chunk freed last, the likeliest to be in the CPU's cache. The caller tags it.
    pub fn take_chunk(&mut self, arena: &mut Arena, class: usize) -> Option<Chunk> {
        let class = &mut self.classes[class];
        let chunk = class.free.newest?;
        class.free.unlink(arena, chunk);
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
