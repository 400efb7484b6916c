//! Byte buffers for requests and replies, and the budget that they count against.
//!
//! Every buffer comes from a per-thread free list, so a warm worker does not allocate, and
//! every buffer in use is counted, so `buffer_memory` needs no bookkeeping from callers.

mod bytes;
mod input;
mod output;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

pub use self::bytes::{Buf, Bytes};
pub use input::Input;
pub use output::Output;

/// From this size on, a value is shared between buffers instead of copied.
pub const LARGE: usize = 16 << 10;
const SMALLEST: usize = 64;
/// Enough classes for blocks of up to 2 MiB; larger ones go back to the allocator.
const CLASSES: usize = 61;
const LARGEST_KEPT: usize = 2 << 20;
const MOST_KEPT: usize = 8 << 20;
/// Threads report their use in steps of this size, to keep off the shared counter.
const REPORT_STEP: isize = 512 << 10;

// These belong to the process, as the allocator does: a buffer is freed wherever its last owner
// drops it, and a pointer to its budget in each one would slow the plain path.
static LIMIT: AtomicUsize = AtomicUsize::new(128 << 20);
static USED: AtomicIsize = AtomicIsize::new(0);

type Block = Rc<Vec<u8>>;

struct FreeList {
    classes: [Vec<Block>; CLASSES],
    kept: usize,
    /// The least that was kept since the last `trim`: this much was never needed.
    least_kept: usize,
    unreported: isize,
}

thread_local! {
    static FREE: RefCell<FreeList> = const {
        RefCell::new(FreeList {
            classes: [const { Vec::new() }; CLASSES],
            kept: 0,
            least_kept: 0,
            unreported: 0,
        })
    };
}

impl FreeList {
    #[inline]
    fn count(&mut self, bytes: isize) {
        self.unreported += bytes;
        if self.unreported.abs() >= REPORT_STEP {
            self.report();
        }
    }

    #[cold]
    fn report(&mut self) {
        USED.fetch_add(std::mem::take(&mut self.unreported), Relaxed);
    }
}

/// The class that holds `len` bytes and its capacity. There are four classes per doubling.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    if len <= SMALLEST {
        return (0, SMALLEST);
    } else if len > LARGEST_KEPT {
        // Never reused, so rounding it up would only waste the budget.
        return (CLASSES, len);
    }
    let shift = (len - 1).ilog2() as usize - 2;
    let quarters = ((len - 1) >> shift) + 1;
    ((shift - 4) * 4 + quarters - 4, quarters << shift)
}

/// An empty, unshared block with room for `len` bytes.
#[inline(always)]
fn acquire(len: usize) -> Block {
    let (class, capacity) = class_of(len);
    let reused = FREE.with_borrow_mut(|free| {
        free.count(capacity as isize);
        let block = free.classes.get_mut(class)?.pop()?;
        free.kept -= capacity;
        free.least_kept = free.least_kept.min(free.kept);
        Some(block)
    });
    reused.unwrap_or_else(|| allocate(capacity))
}

#[cold]
fn allocate(capacity: usize) -> Block {
    Rc::new(Vec::with_capacity(capacity))
}

/// The vector inside a block that has one owner.
#[inline]
fn unshared(block: &mut Block) -> &mut Vec<u8> {
    Rc::get_mut(block).expect("only an unshared block is written")
}

#[inline]
fn release(block: Block) {
    if Rc::strong_count(&block) == 1 {
        recycle(block);
    }
}

fn recycle(mut block: Block) {
    let (class, capacity) = class_of(block.capacity());
    unshared(&mut block).clear();
    // This fails only while the thread exits, when there is nothing left to reuse it for.
    let _ = FREE.try_with(|free| {
        let mut free = free.borrow_mut();
        free.count(-(capacity as isize));
        if class < CLASSES && free.kept + capacity <= MOST_KEPT {
            free.kept += capacity;
            free.classes[class].push(block);
        }
    });
}

/// Frees the blocks that this thread has not needed since the last call. Returns their size.
pub fn trim() -> usize {
    FREE.with_borrow_mut(|free| {
        let mut freed = 0;
        for class in free.classes.iter_mut().rev() {
            while let Some(block) = class.pop_if(|b| freed + b.capacity() <= free.least_kept) {
                freed += block.capacity();
            }
            if class.is_empty() {
                class.shrink_to(64);
            }
        }
        free.kept -= freed;
        free.least_kept = free.kept;
        free.report();
        freed
    })
}

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
    crate::sys::keep_freed_blocks_up_to(LARGEST_KEPT);
}

pub fn limit() -> usize {
    LIMIT.load(Relaxed)
}

pub fn used() -> usize {
    USED.load(Relaxed).max(0) as usize
}

/// The room in an unused budget. A quarter is held back for what cannot be refused: free lists,
/// reads under way and the small replies that keep every client moving.
#[inline]
pub fn most_room() -> usize {
    limit() / 4 * 3
}

/// Whether the budget has room for `bytes` more.
#[inline]
pub fn has_room(bytes: usize) -> bool {
    used() + bytes <= most_room()
}

/// Whether a value of this length may be copied now. A small one always may.
pub fn may_copy(len: usize) -> bool {
    len < LARGE || has_room(len)
}

/// Whether so much is in use that large values may be waiting for room.
#[inline]
pub fn is_short() -> bool {
    used() > limit() / 2
}

/// Counts memory that is not a buffer against the budget, until it is dropped.
#[derive(Default)]
pub struct Charge(usize);

impl Charge {
    #[inline]
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.0 {
            let change = bytes as isize - self.0 as isize;
            let _ = FREE.try_with(|free| free.borrow_mut().count(change));
            self.0 = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_by_at_most_a_quarter_and_map_to_themselves() {
        let mut previous = class_of(1);
        for len in 1..=(2 << 20) {
            let (class, capacity) = class_of(len);
            assert!(capacity >= len && capacity <= SMALLEST.max(len + len / 4));
            assert_eq!(class_of(capacity), (class, capacity));
            assert_eq!(class, previous.0 + usize::from(capacity != previous.1));
            previous = (class, capacity);
        }
        assert_eq!(previous.0, CLASSES - 1);
    }

    #[test]
    fn unused_blocks_are_freed_by_the_second_trim() {
        drop(Bytes::copy(&[0; 4096]));
        assert_eq!((trim(), trim(), trim()), (0, 4096, 0));
    }
}
