//! Runs long work that cannot leave its thread in slices, between which the thread's tasks run.
//!
//! The work has a stack of its own, so it can pause anywhere, even below Lua's C code.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use tokio::time::Instant;

const SLICE: Duration = Duration::from_millis(2);
/// As much as a worker's thread has.
const STACK: usize = 8 << 20;

#[derive(Clone, Copy)]
struct Slice {
    yielder: NonNull<Yielder<(), ()>>,
    end: Instant,
    away: Duration,
}

thread_local! {
    /// Set while the thread is on the stack of sliced work.
    static RUNNING: Cell<Option<Slice>> = const { Cell::new(None) };
}

/// Clears `RUNNING` when the work returns or panics.
struct Finish;

impl Drop for Finish {
    fn drop(&mut self) {
        RUNNING.set(None);
    }
}

/// The work must call [`breathe`] now and then. It fails only if there is no memory for its stack.
pub async fn in_slices<T: 'static>(work: impl FnOnce() -> T + 'static) -> io::Result<T> {
    let coroutine = Coroutine::with_stack(DefaultStack::new(STACK)?, move |yielder, ()| {
        let (end, _finish) = (Instant::now() + SLICE, Finish);
        RUNNING.set(Some(Slice { yielder: yielder.into(), end, away: Duration::ZERO }));
        work()
    });
    // Work that is given up halfway, as the process ends, is leaked: C frames cannot be unwound.
    let mut coroutine = ManuallyDrop::new(coroutine);
    loop {
        if let CoroutineResult::Return(result) = coroutine.resume(()) {
            drop(ManuallyDrop::into_inner(coroutine));
            return Ok(result);
        }
        tokio::task::yield_now().await;
    }
}

/// In sliced work whose slice is over, lets the thread's tasks run; elsewhere it does nothing.
/// The caller must hold no lock or borrow that they need.
pub fn breathe() {
    let Some(slice) = RUNNING.get() else { return };
    let left = Instant::now();
    if left >= slice.end {
        RUNNING.set(None);
        // SAFETY: it is listed only while its work is running, so we are on that work's stack.
        unsafe { slice.yielder.as_ref() }.suspend(());
        let back = Instant::now();
        RUNNING.set(Some(Slice { end: back + SLICE, away: slice.away + (back - left), ..slice }));
    }
}

/// A stable sort that breathes.
pub fn sort<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> &K) {
    let mut comparisons = 0_u32;
    items.sort_by(|one, other| {
        comparisons = comparisons.wrapping_add(1);
        if comparisons.is_multiple_of(1024) {
            breathe();
        }
        key(one).cmp(key(other))
    });
}

pub fn is_sliced() -> bool {
    RUNNING.get().is_some()
}

/// How long the sliced work that calls this has paused since it last asked.
pub fn take_time_away() -> Duration {
    let Some(slice) = RUNNING.get() else { return Duration::ZERO };
    RUNNING.set(Some(Slice { away: Duration::ZERO, ..slice }));
    slice.away
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn tasks_run_between_slices_and_are_not_taken_for_the_work() {
        tokio::runtime::LocalRuntime::new().unwrap().block_on(async {
            let turns = Rc::new(Cell::new(0));
            let (counted, seen) = (turns.clone(), turns.clone());
            tokio::task::spawn_local(async move {
                while !is_sliced() {
                    counted.update(|turns| turns + 1);
                    tokio::task::yield_now().await;
                }
            });
            let work = in_slices(move || {
                while seen.get() < 5 {
                    breathe();
                }
                take_time_away()
            });
            let away = tokio::time::timeout(Duration::from_secs(60), work).await;
            assert!(!away.unwrap().unwrap().is_zero() && !is_sliced());
        });
    }
}
