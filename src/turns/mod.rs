//! Shares a worker's time between its clients.
//!
//! A worker runs every task that is ready before it looks at its sockets again, so a request that
//! arrives meanwhile waits for them all. Work that can pile up therefore runs in a [`Lane`], which
//! has one *slice* of time between two looks. Work that finds the slice spent waits in a [`Line`].

mod line;
mod nap;
mod scripts;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

pub use line::Line;
pub use nap::{Nap, Queueing};
pub use scripts::Scripts;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::Instant;

pub const SLICE: Duration = Duration::from_millis(4);

/// One worker's.
#[derive(Default)]
pub struct Turns {
    /// The calls that a client's next reply waits for, and those of clients with few requests.
    pub light: Rc<Lane>,
    /// All other calls, and the starting of many requests at once.
    pub heavy: Rc<Lane>,
    pub scripts: Rc<Scripts>,
}

/// It goes by tokio's clock, so where that is paused nothing ever waits.
#[derive(Default)]
pub struct Lane {
    used: Cell<Duration>,
    is_spent: Cell<bool>,
    line: Line,
    wants_look: Notify,
}

impl Lane {
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.is_spent.get()
    }

    /// Has the task woken for a turn. Only while the slice is spent.
    pub fn join(&self, client: u64, task: &Waker) {
        self.line.join(client, task);
    }

    #[inline]
    pub fn charge(&self, took: Duration) {
        let before = self.used.replace(self.used.get() + took);
        self.is_spent.set(self.used.get() >= SLICE);
        // If the worker looks often anyway, the next slice then begins before this one is spent.
        if before < SLICE / 2 && self.used.get() >= SLICE / 2 {
            self.wants_look.notify_one();
        }
    }

    /// Polls a client's task in its turn.
    #[inline]
    pub fn poll<T>(
        &self,
        client: u64,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if self.is_spent() {
            self.join(client, cx.waker());
            return Poll::Pending;
        }
        let (began, result) = (Instant::now(), poll(cx));
        self.charge(began.elapsed());
        result
    }

    /// Deals turns for ever.
    pub async fn deal(self: Rc<Self>) {
        loop {
            self.wants_look.notified().await;
            // A yield polls the sockets, and returns after the tasks that it woke.
            yield_now().await;
            self.used.take();
            self.is_spent.set(false);
            self.line.call_while(|| !self.is_spent()).await;
        }
    }
}

/// Has the task polled again after a look at the sockets, which a plain wake-up would put off.
pub fn wake_after_look(cx: &mut Context<'_>) {
    let _ = pin!(yield_now()).poll(cx);
}
