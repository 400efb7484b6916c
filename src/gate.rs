//! Holds one thread's tasks back and lets them go together, so that one timer serves them all.

use std::cell::{Cell, RefCell};
use std::task::Waker;

use tokio::sync::Notify;

#[derive(Default)]
pub struct Gate {
    openings: Cell<u32>,
    waiting: RefCell<Vec<Waker>>,
    wanted: Notify,
}

/// One task's standing at a gate.
#[derive(Default)]
pub struct Place {
    /// The opening that the task is to be woken by, even if it has left since.
    opening: Option<u32>,
    is_waiting: bool,
}

impl Place {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    #[inline]
    pub fn leave(&mut self) {
        self.is_waiting = false;
    }
}

impl Gate {
    /// Begins a wait or goes on with it. Returns false once the gate has opened since it began.
    #[inline]
    pub fn holds(&self, place: &mut Place, waker: &Waker) -> bool {
        let next = Some(self.openings.get());
        if !std::mem::replace(&mut place.is_waiting, true) && place.opening != next {
            place.opening = next;
            let mut waiting = self.waiting.borrow_mut();
            if waiting.is_empty() {
                self.wanted.notify_one();
            }
            waiting.push(waker.clone());
        }
        place.opening == next
    }

    /// For ever: once a task waits, lets `delay` pass and opens.
    pub async fn open_after(&self, delay: impl AsyncFn()) {
        loop {
            self.wanted.notified().await;
            delay().await;
            self.openings.update(|openings| openings.wrapping_add(1));
            self.waiting.borrow_mut().drain(..).for_each(Waker::wake);
        }
    }
}
