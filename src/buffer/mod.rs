//! Byte buffers for requests and replies, and the budget that they count against.
//!
//! Every buffer comes from a per-thread free list, so a warm worker does not allocate, and
//! every buffer in use is counted, so `buffer_memory` needs no bookkeeping from callers.
//! Whatever else a request holds is counted with a [`Charge`].

mod budget;
mod bytes;
mod input;
mod output;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

pub use self::budget::*;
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

/// What all free lists hold, which may be a quarter of the budget.
static KEPT: AtomicUsize = AtomicUsize::new(0);
/// The allocator keeps for each thread the most that it has held. This is the sum of those peaks
/// since it last gave memory back, and how often it has.
static PEAKS: Mutex<(usize, u64)> = Mutex::new((0, 0));

type Block = Rc<Vec<u8>>;

struct FreeList {
    classes: [Vec<Block>; CLASSES],
    kept: usize,
    /// The least that was kept since the last `trim`: this much was never needed.
    least_kept: usize,
    most_kept: usize,
    /// Its part of `KEPT`.
    reported_kept: usize,
    unreported: isize,
    /// Its part of the budget's use, and the most that this was in each of the last two periods
    /// between calls of `trim`.
    reported: isize,
    peaks: [isize; 2],
    /// Its part of `PEAKS`, and the count that this is from.
    peak: (isize, u64),
}

thread_local! {
    static FREE: RefCell<FreeList> = const {
        RefCell::new(FreeList {
            classes: [const { Vec::new() }; CLASSES],
            kept: 0,
            least_kept: 0,
            most_kept: LARGEST_KEPT,
            reported_kept: 0,
            unreported: 0,
            reported: 0,
            peaks: [0; 2],
            peak: (0, 0),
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
        let held_before = self.reported + self.reported_kept as isize;
        self.reported += self.unreported;
        self.peaks[1] = self.peaks[1].max(self.reported);
        USED.fetch_add(std::mem::take(&mut self.unreported), Relaxed);
        let others = KEPT.load(Relaxed).saturating_sub(self.reported_kept);
        let share = (limit() / 4).min((limit() / 4 * 5).saturating_sub(used()));
        self.most_kept = MOST_KEPT.min(share.saturating_sub(others));
        if self.kept > self.most_kept {
            self.shed(self.kept - self.most_kept);
        }
        let before = std::mem::replace(&mut self.reported_kept, self.kept);
        KEPT.fetch_add(self.kept.wrapping_sub(before), Relaxed);
        let held = self.reported + self.kept as isize;
        if held > held_before {
            self.note_growth(held_before, held);
        }
    }

    /// Without this, workers that take turns at the whole budget would each keep that much.
    fn note_growth(&mut self, from: isize, to: isize) {
        let (mut peaks, all) = (PEAKS.lock(), used() + KEPT.load(Relaxed));
        let peak = if self.peak.1 == peaks.1 { self.peak.0 } else { from };
        self.peak = (peak.max(to), peaks.1);
        peaks.0 += (self.peak.0 - peak) as usize;
        if peaks.0 > limit().max(all) + limit() / 4 {
            *peaks = (all, peaks.1 + 1);
            drop(peaks);
            crate::sys::give_back();
        }
    }

    /// Frees up to so many bytes of blocks, the largest first. Returns how many.
    fn shed(&mut self, bytes: usize) -> usize {
        let mut freed = 0;
        for class in self.classes.iter_mut().rev() {
            while let Some(block) = class.pop_if(|block| freed + block.capacity() <= bytes) {
                freed += block.capacity();
            }
        }
        self.kept -= freed;
        self.least_kept = self.least_kept.min(self.kept);
        freed
    }
}

impl Drop for FreeList {
    fn drop(&mut self) {
        USED.fetch_add(self.unreported, Relaxed);
        KEPT.fetch_sub(self.reported_kept, Relaxed);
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
        if class < CLASSES && free.kept + capacity <= free.most_kept {
            free.kept += capacity;
            free.classes[class].push(block);
        }
    });
}

/// Frees the blocks that this thread has not needed since the last call. Returns whether the
/// allocator has memory to give back: those, or what a burst that is over has left.
pub fn trim() -> bool {
    FREE.with_borrow_mut(|free| {
        let freed = free.shed(free.least_kept);
        free.classes.iter_mut().filter(|it| it.is_empty()).for_each(|it| it.shrink_to(64));
        free.least_kept = free.kept;
        free.report();
        let [before, since] = free.peaks;
        free.peaks = [since, free.reported];
        freed > 0 || before >= since + 2 * REPORT_STEP
    })
}

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
    crate::sys::keep_freed_blocks_up_to(LARGEST_KEPT);
}

/// Counts memory that is not a buffer against the budget, until it is dropped.
#[derive(Default)]
pub struct Charge(usize);

impl Charge {
    #[inline]
    pub fn new(bytes: usize) -> Self {
        let mut charge = Self(0);
        charge.set(bytes);
        charge
    }

    #[inline]
    pub fn raise_to(&mut self, bytes: usize) {
        self.set(self.0.max(bytes));
    }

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
    fn threads_that_have_ended_leave_nothing_counted() {
        // Freeing `first` is less than a step, so only the thread's end reports it.
        let work = || {
            let first = Charge::new(REPORT_STEP as usize / 2);
            drop(Charge::new(REPORT_STEP as usize));
            drop(first);
        };
        (0..400).for_each(|_| std::thread::spawn(work).join().unwrap());
        // Other tests use some of the budget too.
        assert!(!is_short(), "{}", used());
    }

    #[test]
    fn unused_blocks_are_freed_by_the_second_trim() {
        drop(Bytes::copy(&[0; 4096]));
        assert_eq!((trim(), trim(), trim()), (false, true, false));
    }
}
