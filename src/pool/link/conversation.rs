//! A link's open connection: reads replies, writes the queue and keeps the one deadline.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use tokio::time::Sleep;

use super::{Owner, Queue, Shared};
use crate::buffer::{Input, LARGE};
use crate::clock::Time;
use crate::net::Stream;
use crate::protocol::{Cause, Decoder, Expected};

/// A server that keeps answering is given up on once a request has waited this many timeouts.
const MOST_TIMEOUTS: u32 = 4;
/// With this many requests unanswered, the server has work in hand. Further small ones wait for
/// its answers and then leave together, which saves both sides system calls.
const BACKLOG: usize = 16;

pub(super) struct Fault {
    pub cause: Cause,
    pub error: io::Error,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self { cause: Cause::Closed, error }
    }
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self { cause, error: io::Error::other(cause.message()) }
    }
}

pub(super) struct Conversation<'a> {
    link: &'a Shared,
    pub stream: Stream,
    input: Input,
    decoder: Decoder,
    /// When the server last answered or was first asked; `None` while it owes nothing.
    progressed: Option<Time>,
    /// The socket did not take all of the last write.
    is_blocked: bool,
}

impl<'a> Conversation<'a> {
    pub fn new(link: &'a Shared, stream: Stream) -> Self {
        let (input, decoder) = Default::default();
        Self { link, stream, input, decoder, progressed: None, is_blocked: false }
    }

    /// Ready once the connection has failed, or is no longer needed.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        timer: Pin<&mut Sleep>,
    ) -> Poll<Result<(), Fault>> {
        let queue = &mut *self.link.queue.borrow_mut();
        let now = Time::now();
        self.read(cx, queue, now)?;
        self.write(cx, queue)?;
        if !queue.paused.is_empty() && !self.link.is_over(queue, 1) {
            queue.paused.drain(..).for_each(|client| client.wake());
        }
        self.watch(cx, timer, queue, now)?;
        queue.charge.set(queue.waiting.capacity() * size_of::<(Expected, Owner)>());
        if queue.closed && queue.waiting.is_empty() && self.progressed.is_none() {
            return Poll::Ready(Ok(()));
        }
        queue.task.get_or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }

    /// Reads one block at most, so that clients can take their replies before more pile up.
    fn read(&mut self, cx: &mut Context<'_>, queue: &mut Queue, now: Time) -> Result<(), Fault> {
        let (health, before) = (&self.link.health, queue.waiting.len());
        let mut received = 0;
        while let Poll::Ready(read) =
            self.input.poll_read(cx, &mut self.stream, self.decoder.wanted(), Input::READ_SIZE)
        {
            match read? {
                0 => return Err(Cause::Closed.into()),
                len => received += len,
            }
            self.decode(queue)?;
            if !self.input.can_read(self.decoder.wanted()) {
                self.decoder.starve();
                self.decode(queue)?;
            }
            if received >= Input::READ_SIZE {
                cx.waker().wake_by_ref();
                break;
            }
        }
        self.input.settle();
        if queue.waiting.len() < before {
            self.progressed = Some(now);
            health.succeeded();
            health.counts.requests.fetch_add((before - queue.waiting.len()) as u64, Relaxed);
        }
        if received > 0 {
            health.counts.bytes_received.fetch_add(received as u64, Relaxed);
        }
        Ok(())
    }

    #[inline]
    fn decode(&mut self, queue: &mut Queue) -> Result<(), Cause> {
        let deliver = |owner: Owner, reply| owner.mailbox.post(owner.ticket, reply);
        let before = queue.waiting.len();
        let decoded = self.decoder.decode(&mut self.input, &mut queue.waiting, deliver);
        self.link.linger.iter().for_each(|linger| linger.note_ended(before - queue.waiting.len()));
        decoded.map_err(|_| Cause::Garbled)
    }

    /// Whether the output should wait for more requests to join it.
    #[inline]
    fn can_wait(&self, cx: &mut Context<'_>, queue: &mut Queue) -> bool {
        let Queue { out, waiting, unsent, lingering, .. } = queue;
        let mut lingers =
            || self.link.linger.as_ref().is_some_and(|it| it.holds(lingering, cx.waker()));
        !self.is_blocked
            && (1..LARGE).contains(&out.len())
            && (waiting.len().saturating_sub(*unsent) >= BACKLOG || lingers())
    }

    fn write(&mut self, cx: &mut Context<'_>, queue: &mut Queue) -> Result<(), Fault> {
        if self.can_wait(cx, queue) {
            return Ok(());
        }
        queue.lingering.leave();
        queue.encoder.seal();
        let before = queue.out.written();
        self.is_blocked = queue.out.poll_write(cx, &mut self.stream)?.is_pending();
        if !self.is_blocked {
            queue.unsent = 0;
        }
        if queue.out.written() > before {
            self.link.health.counts.bytes_sent.fetch_add(queue.out.written() - before, Relaxed);
        }
        Ok(())
    }

    /// Keeps the one deadline. The timer is moved only when it fires, not per request.
    fn watch(
        &mut self,
        cx: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
        queue: &mut Queue,
        now: Time,
    ) -> Result<(), Fault> {
        // The server owes nothing for requests that still linger here.
        let unasked = if queue.lingering.is_waiting() { queue.unsent } else { 0 };
        if queue.waiting.len() == unasked && !self.decoder.is_mid_reply() {
            self.progressed = None;
            if timer.is_elapsed() {
                queue.waiting.shrink_to(64);
            }
            return Ok(());
        }
        let timeout = self.link.remote.timeout;
        let stalled = *self.progressed.get_or_insert(now) + timeout;
        while timer.as_mut().poll(cx).is_ready() {
            let oldest = queue.waiting.front().map_or(now, |(_, owner)| owner.queued);
            let overdue = oldest + timeout * MOST_TIMEOUTS;
            let next = if overdue < stalled { overdue } else { stalled };
            if now >= stalled {
                return Err(Cause::Timeout.into());
            } else if now >= overdue {
                return Err(Cause::Busy.into());
            } else if Time::now() >= next {
                // Time has passed since the last read; look again before giving up.
                cx.waker().wake_by_ref();
                break;
            }
            timer.as_mut().reset(next.instant());
        }
        Ok(())
    }
}
