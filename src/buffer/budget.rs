//! How much of `buffer_memory` is in use, and what may still be taken.
//!
//! Each kind of work stops at a higher level than the work that waits for it to end, so whatever
//! holds memory can finish and free it. The highest leaves the allocator's waste within twice the budget.
//!
//! | Up to | Admits |
//! |---|---|
//! | 1/4 | Full-sized reads from clients |
//! | 1/2 | Values behind a client's next one, and copies that nobody waits for |
//! | 3/4 | Any request |
//! | 1 | A large value that has waited: the longer, the higher |
//! | 9/8 | A large value from a server |
//! | 11/8 | A client's one small request |
//! | 3/2 | A small value from a server |
//! | 13/8 | What a Lua function makes or sends |

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::{Input, LARGE};

/// A value up to this size is never dropped or refused, so each request in flight counts as much.
pub const TINY: usize = 1024;
/// After this wait, a value may take half of the budget's last quarter.
const HALF_AGE: Duration = Duration::from_secs(1);

// These belong to the process, as the allocator does: a buffer is freed wherever its last owner
// drops it, and a pointer to its budget in each one would slow the plain path.
pub(super) static LIMIT: AtomicUsize = AtomicUsize::new(128 << 20);
pub(super) static USED: AtomicIsize = AtomicIsize::new(0);

#[inline]
pub fn limit() -> usize {
    LIMIT.load(Relaxed)
}

#[inline]
pub fn used() -> usize {
    USED.load(Relaxed).max(0) as usize
}

#[inline]
fn is_within(eighths: usize, bytes: usize) -> bool {
    used() + bytes <= limit() / 8 * eighths
}

/// Whether so little would be in use with `bytes` more that even the largest value still fits.
#[inline]
pub(super) fn is_ample(bytes: usize) -> bool {
    is_within(2, bytes)
}

/// Whether so much is in use that large values may be waiting for room.
#[inline]
pub fn is_short() -> bool {
    !is_within(4, 0)
}

/// The room in an unused budget.
#[inline]
pub fn most_room() -> usize {
    limit() / 8 * 6
}

/// Whether the budget has room for `bytes` more.
#[inline]
pub fn has_room(bytes: usize) -> bool {
    is_within(6, bytes)
}

/// Whether a client with nothing in flight may have a small request of `bytes`, although others wait.
#[inline]
pub fn has_reserve(bytes: usize) -> bool {
    is_within(11, bytes)
}

/// Whether `bytes` may be taken for a value from a server or a store.
#[inline]
pub fn may_receive(bytes: usize) -> bool {
    bytes <= TINY || (bytes <= most_room() && is_within(if bytes < LARGE { 12 } else { 9 }, bytes))
}

/// Whether a value of this length may be copied now, by work that can do without.
#[inline]
pub fn may_copy(len: usize) -> bool {
    if len < LARGE { may_receive(len) } else { has_room(len) }
}

/// Whether `bytes` may be taken by work that has begun, and can neither wait nor do without.
#[inline]
pub fn may_overdraw(bytes: usize) -> bool {
    is_within(13, bytes)
}

/// The most that a value takes of the budget while it is read. Were a second read to wait for
/// less, the value could crowd itself out again and again.
pub fn footprint(len: usize) -> usize {
    if len < LARGE { len } else { len + len / 4 + Input::READ_SIZE }
}

/// How good a value's claim to memory is.
#[derive(Clone, Copy)]
pub enum Claim {
    /// Its client's next, after a wait of so long. Whoever has waited longest sees room first, on
    /// whichever worker.
    Next(Duration),
    /// It gives way sooner, or it could take what the next one needs and then wait for that for ever.
    Behind,
}

impl Claim {
    pub fn fits(self, bytes: usize) -> bool {
        let Self::Next(waited) = self else { return is_within(4, bytes) };
        let earned = (limit() / 4) as f64 * waited.div_duration_f64(waited + HALF_AGE);
        bytes <= most_room() && used() + bytes <= most_room() + earned as usize
    }

    /// Whether a value of this length may be read. A small one that its client is about to take is
    /// soon freed, so it passes while large ones wait.
    pub fn fits_value(self, len: usize) -> bool {
        (matches!(self, Self::Next(_)) && len < LARGE && has_reserve(len))
            || self.fits(footprint(len))
    }
}
