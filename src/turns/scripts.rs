//! Keeps slow Lua functions from following one another.
//!
//! A function cannot be paused, so other clients wait for one call, which `lua_time` bounds. They
//! are not to wait for a second on their way back from the server. So after a slow call the worker
//! *rests*: it runs no function for any client that has made one lately.
//!
//! Time is counted in rings of the [alarm](crate::sys::Alarm), so a quick call reads no clock.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use foldhash::HashSet;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

use super::{Line, SLICE};

const LONGEST_REST: Duration = Duration::from_millis(24);
/// Slow clients are forgotten after this long without a slow call, or when there are so many.
const MEMORY: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 1 << 16;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Open,
    Resting,
    Closed,
}

#[derive(Default)]
pub struct Scripts {
    state: Cell<State>,
    /// The time between rings. Unset where nobody deals turns, and then no call waits.
    tick: Cell<Option<Duration>>,
    /// Since the last look at the sockets.
    used: Cell<Duration>,
    rest: Cell<Duration>,
    /// The client of the slow call, if it was its first. The next client's may then be slow too.
    newcomer: Cell<Option<u64>>,
    slow_clients: RefCell<HashSet<u64>>,
    last_slow_call: Cell<Option<Instant>>,
    line: Line,
    slow_line: Line,
    wants_look: Notify,
}

impl Scripts {
    /// Whether a function may run for the client now.
    #[inline]
    pub fn is_open(&self, client: u64) -> bool {
        let state = self.state.get();
        state == State::Open || (state == State::Resting && !self.is_slow(client))
    }

    #[inline]
    pub fn wait(&self, client: u64) -> impl Future<Output = ()> {
        poll_fn(move |cx| {
            if self.is_open(client) {
                return Poll::Ready(());
            }
            let line = if self.is_slow(client) { &self.slow_line } else { &self.line };
            line.join(client, cx.waker());
            Poll::Pending
        })
    }

    /// Follows each call, with the number of times that the alarm rang in it.
    #[inline]
    pub fn note(&self, client: u64, rings: u32) {
        if rings > 0
            && let Some(tick) = self.tick.get()
        {
            self.charge(client, tick * rings, tick * (rings - 1) >= SLICE);
        }
    }

    #[cold]
    fn charge(&self, client: u64, took: Duration, is_slow: bool) {
        self.used.update(|used| used + took);
        if is_slow || self.used.get() >= 2 * SLICE {
            self.state.set(State::Closed);
        }
        if is_slow {
            let (mut clients, now) = (self.slow_clients.borrow_mut(), Instant::now());
            let last = self.last_slow_call.replace(Some(now));
            if last.is_some_and(|last| now > last + took + MEMORY)
                || clients.len() == MOST_REMEMBERED
            {
                clients.clear();
            }
            self.newcomer.set(clients.insert(client).then_some(client));
            self.rest.set(LONGEST_REST.min(took / 2));
        }
        self.wants_look.notify_one();
    }

    #[inline(never)]
    fn is_slow(&self, client: u64) -> bool {
        self.slow_clients.borrow().contains(&client)
    }

    /// Deals turns for ever, with an alarm that rings after each `tick` of CPU time.
    pub async fn deal(self: Rc<Self>, tick: Duration) {
        self.tick.set(Some(tick));
        let is_open = || self.state.get() != State::Closed;
        loop {
            self.wants_look.notified().await;
            yield_now().await;
            let rest = self.rest.take();
            self.used.take();
            if let Some(newcomer) = self.newcomer.take() {
                sleep(rest / 2).await;
                // Clients are tried oldest first, so those older than the last are likely to be
                // quick. They have time for a round trip before the next is tried.
                self.line.put_oldest_first();
                self.state.set(State::Resting);
                self.line.call_while(|| is_open() && self.line.first() < Some(newcomer)).await;
                sleep(rest / 4).await;
                if !is_open() {
                    continue;
                }
            }
            if !rest.is_zero() {
                self.state.set(State::Resting);
                self.line.call_while(is_open).await;
                if is_open() {
                    sleep(rest).await;
                }
                if !is_open() {
                    continue;
                }
            }
            self.state.set(State::Open);
            self.slow_line.call_next().await;
            self.line.call_while(is_open).await;
            self.slow_line.call_while(is_open).await;
        }
    }
}
