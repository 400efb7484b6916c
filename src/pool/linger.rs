//! Lets a busy worker gather small requests into fewer writes to its servers.
//!
//! A write costs as much as many requests. While the worker is busy, a request that lingers loses
//! little, since its reply would wait for the processor anyway. So lingering ends as soon as the
//! worker runs out of work, and a worker with few requests in flight never begins it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use crate::gate::{Gate, Place};
use crate::turns::Nap;

/// With fewer requests in flight on the worker, there is little to gather.
const CROWD: usize = 8;
/// The longest that a request lingers, give or take a turn of the event loop.
const LONGEST: Duration = Duration::from_micros(500);

/// Shared by one worker's server connections.
#[derive(Default)]
pub struct Linger {
    in_flight: Cell<usize>,
    has_worked: Cell<bool>,
    gate: Gate,
    is_watched: Cell<bool>,
    /// The other way in which a worker gathers work.
    pub nap: Arc<Nap>,
}

impl Linger {
    pub fn new(nap: Arc<Nap>) -> Self {
        Self { nap, ..Self::default() }
    }

    #[inline]
    pub fn note_queued(&self) {
        self.in_flight.update(|count| count + 1);
        self.has_worked.set(true);
    }

    #[inline]
    pub fn note_ended(&self, requests: usize) {
        self.in_flight.update(|count| count - requests);
        self.has_worked.set(true);
    }

    /// Whether a connection's output should wait; if so, its task is woken in time.
    #[inline]
    pub fn holds(self: &Rc<Self>, place: &mut Place, waker: &Waker) -> bool {
        if !self.is_watched.replace(true) {
            let linger = self.clone();
            tokio::task::spawn_local(async move { linger.gate.open_after(|| linger.lull()).await });
        }
        (place.is_waiting() || self.in_flight.get() >= CROWD) && self.gate.holds(place, waker)
    }

    async fn lull(&self) {
        let end = Instant::now() + LONGEST;
        // A yield polls the sockets without sleeping, and returns after the tasks that it woke.
        while self.has_worked.take() && Instant::now() < end {
            tokio::task::yield_now().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::task::Poll;

    use super::*;

    /// Runs `meanwhile` beside a connection that lingers, until that may write.
    fn linger_beside<F: Future<Output = ()> + 'static>(meanwhile: impl FnOnce(Rc<Linger>) -> F) {
        let (linger, mut place) = (Rc::<Linger>::default(), Place::default());
        let runtime = tokio::runtime::LocalRuntime::new().unwrap();
        runtime.spawn_local(meanwhile(linger.clone()));
        runtime.block_on(async {
            (1..CROWD).for_each(|_| linger.note_queued());
            assert!(!linger.holds(&mut place, Waker::noop()));
            linger.note_queued();
            let mut polls = 0;
            let released = poll_fn(|cx| {
                polls += 1;
                if linger.holds(&mut place, cx.waker()) { Poll::Pending } else { Poll::Ready(()) }
            });
            tokio::time::timeout(Duration::from_secs(30), released).await.unwrap();
            assert_eq!(polls, 2);
        });
    }

    #[test]
    fn lingering_ends_when_the_worker_is_idle() {
        linger_beside(|_| async {});
    }

    #[test]
    fn lingering_ends_although_the_worker_stays_busy() {
        linger_beside(|linger| async move {
            loop {
                linger.note_ended(0);
                tokio::task::yield_now().await;
            }
        });
    }
}
