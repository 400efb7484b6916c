//! A connection's one timer, which decides when a server that owes replies is given up on.
//!
//! It is moved only when it fires, not per request. It fires several times in each timeout, so
//! that a pause of the proxy itself shows as a tick that comes late.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::Sleep;

use crate::clock::{Clock, Time};
use crate::pool::patience::TICKS;
use crate::protocol::Cause;

/// A server that is never silent is given up on once a request has waited this many timeouts.
const MOST_TIMEOUTS: u32 = 4;
/// So many pauses between two replies start the wait afresh. A worker that is always late must
/// still notice a dead server.
const MOST_PAUSES: u32 = 4;
/// After this much silence the fleet is told of the writes in flight, and of later ones each `LOOK`.
pub const STALL: Duration = Duration::from_millis(300);
pub const LOOK: Duration = Duration::from_millis(125);

pub(super) struct Deadline {
    clock: Clock,
    timeout: Duration,
    timer: Pin<Box<Sleep>>,
    due: Time,
    /// When the server came to owe a reply, or the last pause ended; `None` while it owes none.
    began: Option<Time>,
    progressed: Time,
    replied: Time,
    pauses: u32,
}

impl Deadline {
    pub fn new(clock: Clock, timeout: Duration) -> Self {
        let never = Time::default();
        let timer = Box::pin(tokio::time::sleep_until(clock.instant(never)));
        Self {
            clock,
            timeout,
            timer,
            due: never,
            began: None,
            progressed: never,
            replied: never,
            pauses: 0,
        }
    }

    /// The server sent bytes, or took some that it must have before it can answer.
    #[inline]
    pub fn note_progress(&mut self, now: Time) {
        self.progressed = now;
    }

    #[inline]
    pub fn note_reply(&mut self, now: Time) {
        (self.replied, self.pauses) = (now, 0);
    }

    /// The server owes nothing. Returns whether the timer has run out, as on a quiet connection.
    #[inline]
    pub fn rest(&mut self) -> bool {
        self.began = None;
        self.timer.is_elapsed()
    }

    /// Call after reading, while the server owes a reply. `oldest` is when its request was queued.
    /// Now and then returns true while the server has stalled.
    #[inline]
    pub fn check(
        &mut self,
        cx: &mut Context<'_>,
        now: Time,
        oldest: Option<Time>,
    ) -> Result<bool, Cause> {
        let (tick, mut began) = (self.timeout / TICKS, *self.began.get_or_insert(now));
        if self.timer.as_mut().poll(cx).is_ready() {
            if now > later(self.due, began) + tick && self.pauses < MOST_PAUSES {
                // Replies may be waiting that the event loop has had no chance to report.
                (began, self.began, self.pauses) = (now, Some(now), self.pauses + 1);
            }
            let asked = later(oldest.unwrap_or(self.replied), began);
            let silent = later(self.progressed, began) + self.timeout;
            let overdue = asked + self.timeout * MOST_TIMEOUTS;
            if now >= silent || (now >= overdue && self.replied <= asked) {
                return Err(Cause::Timeout);
            } else if now >= overdue {
                return Err(Cause::Busy);
            }
            self.due = earlier(now + tick.min(LOOK), earlier(silent, overdue));
            self.timer.as_mut().reset(self.clock.instant(self.due));
            if self.timer.as_mut().poll(cx).is_ready() {
                // Time has passed since the last read; look again before judging.
                cx.waker().wake_by_ref();
            }
            return Ok(now >= later(self.progressed, began) + STALL);
        }
        Ok(false)
    }
}

fn earlier(one: Time, other: Time) -> Time {
    Time(one.0.min(other.0))
}

fn later(one: Time, other: Time) -> Time {
    Time(one.0.max(other.0))
}
