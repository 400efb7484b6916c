//! A link's open connection: reads replies, writes the queue and keeps the one deadline.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use super::deadline::Deadline;
use super::records::Records;
use super::{Owner, Purpose, Queue, Shared};
use crate::buffer::{Input, LARGE};
use crate::clock::Time;
use crate::meter::{Meter, Outcome};
use crate::net::Stream;
use crate::protocol::{Cause, Decoder, Dialect, Reply, Status};
use crate::turns::{Queueing, SLICE, wake_after_look};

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
    deadline: Deadline,
    meter: Arc<Meter>,
    /// The socket did not take all of the last write.
    is_blocked: bool,
    /// Since when it has read one full block after another.
    flooded_since: Option<Time>,
    queueing: Queueing,
}

impl<'a> Conversation<'a> {
    pub fn new(link: &'a Shared, stream: Stream, dialect: Dialect) -> Self {
        let (mut decoder, deadline) =
            (Decoder::new(dialect), Deadline::new(link.health.host.clock, link.remote.timeout));
        decoder.is_rationed = link.purpose == Purpose::Items;
        let meter = match link.purpose {
            Purpose::Items => link.health.host.meters.servers.get(&link.health.address),
            Purpose::Fleet => Arc::default(),
        };
        let (input, is_blocked, flooded_since, queueing) = Default::default();
        Self { link, stream, input, decoder, deadline, meter, is_blocked, flooded_since, queueing }
    }

    /// Whether the end of the connection counts against the server.
    pub fn is_to_blame(&self, cause: Cause) -> bool {
        let waiting = &self.link.queue.borrow().waiting;
        match cause {
            Cause::Busy => false,
            // A server may close when it is idle, after an error, or to refuse `flush_all`.
            Cause::Closed => {
                !self.decoder.is_auditing() && !waiting.iter().all(|(next, _)| next.is_flush())
            }
            Cause::Timeout => !waiting.is_empty(),
            _ => true,
        }
    }

    /// Ready once the connection has failed, or is no longer needed.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let queue = &mut *self.link.queue.borrow_mut();
        let now = self.link.health.host.clock.now();
        self.read(cx, queue, now).inspect_err(|fault| self.note_hang_up(fault))?;
        self.write(cx, queue, now)?;
        if !queue.paused.is_empty() && !self.link.is_over(queue, 1) {
            queue.paused.drain(..).for_each(|client| client.wake());
        }
        self.check_deadline(cx, queue, now)?;
        queue.settle_charge();
        if (queue.closed || queue.is_ending)
            && queue.waiting.is_empty()
            && !self.decoder.is_mid_reply()
        {
            return Poll::Ready(Ok(()));
        }
        queue.task.get_or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }

    /// Nothing else tells of a server that stops while the proxy is idle.
    #[cold]
    fn note_hang_up(&self, fault: &Fault) {
        let counts = &self.link.health.counts;
        if fault.cause == Cause::Closed {
            counts.received_at_hang_up.store(counts.bytes_received.load(Relaxed), Relaxed);
        }
    }

    /// Reads one block at most, so that clients can take their replies before more pile up.
    fn read(&mut self, cx: &mut Context<'_>, queue: &mut Queue, now: Time) -> Result<(), Fault> {
        let health = &self.link.health;
        let (mut received, mut answered, flooded_since) = (0, 0, self.flooded_since.take());
        while let Poll::Ready(read) =
            self.input.poll_read(cx, &mut self.stream, self.decoder.wanted(), Input::READ_SIZE)
        {
            match read? {
                0 => return Err(Cause::Closed.into()),
                len => received += len,
            }
            answered += self.decode(queue, now)?;
            if !self.input.can_read(self.decoder.wanted()) {
                if self.decoder.is_auditing() {
                    // An audit keeps every reply until its end, and there is no room for them.
                    return Err(Cause::Busy.into());
                }
                self.decoder.starve();
                answered += self.decode(queue, now)?;
            }
            if received >= Input::READ_SIZE {
                self.flooded_since =
                    Some(flooded_since.unwrap_or(now)).filter(|it| now < *it + SLICE);
                match self.flooded_since {
                    Some(_) => cx.waker().wake_by_ref(),
                    None => wake_after_look(cx),
                }
                break;
            }
        }
        self.input.settle();
        if answered > 0 {
            self.deadline.note_reply(now);
            queue.settle_doubts(answered);
            health.succeeded();
            if self.link.purpose == Purpose::Items {
                health.counts.requests.fetch_add(answered as u64, Relaxed);
            }
        }
        if received > 0 {
            self.deadline.note_progress(now);
            health.counts.bytes_received.fetch_add(received as u64, Relaxed);
        }
        Ok(())
    }

    /// Returns how many requests were answered.
    #[inline]
    fn decode(&mut self, queue: &mut Queue, now: Time) -> Result<usize, Cause> {
        let (before, link, meter) = (queue.waiting.len(), self.link, &*self.meter);
        // Requests that were queued in one turn are timed together.
        let (mut queued, mut together) = (now, 0);
        let decoded = self.decoder.decode(
            &mut self.input,
            &mut queue.waiting,
            #[inline(always)]
            |owner, reply| {
                if owner.queued != queued && together > 0 {
                    meter.time(std::mem::take(&mut together), now.micros_since(queued));
                }
                (queued, together) = (owner.queued, together + 1);
                meter.count(link.outcome(&owner, &reply));
                owner.post(reply);
            },
        );
        meter.time(together, now.micros_since(queued));
        let answered = before - queue.waiting.len();
        if let Some(linger) = &link.linger {
            linger.note_ended(answered);
            if answered > 0 {
                linger.nap.note_reply(&mut self.queueing, now.micros_since(queued));
            }
        }
        decoded.map_err(|_| Cause::Garbled)?;
        match (self.decoder.is_auditing(), queue.is_open) {
            (true, true) => queue.begin_audit(),
            (false, false) if !queue.is_ending => self.link.open(queue),
            _ => {}
        }
        Ok(answered)
    }

    /// Whether the output should wait for more requests to join it.
    #[inline]
    fn can_wait(&self, cx: &mut Context<'_>, queue: &mut Queue) -> bool {
        let Queue { out, waiting, unsent, lingering, .. } = queue;
        let mut lingers =
            || self.link.linger.as_ref().is_some_and(|it| it.holds(lingering, cx.waker()));
        !self.is_blocked
            && !self.decoder.is_auditing()
            && (1..LARGE).contains(&out.len())
            && (waiting.len().saturating_sub(*unsent) >= BACKLOG || lingers())
    }

    fn write(&mut self, cx: &mut Context<'_>, queue: &mut Queue, now: Time) -> Result<(), Fault> {
        if self.can_wait(cx, queue) {
            return Ok(());
        }
        queue.lingering.leave();
        queue.encoder.seal();
        let before = queue.out.written();
        let written = match self.link.remote.tls {
            None => queue.out.poll_write(cx, &mut self.stream),
            Some(_) => Records::write(cx, queue, &mut self.stream),
        };
        let was_blocked = std::mem::replace(&mut self.is_blocked, written?.is_pending());
        if !self.is_blocked {
            queue.unsent = 0;
        }
        if queue.out.written() > before {
            self.link.health.counts.bytes_sent.fetch_add(queue.out.written() - before, Relaxed);
            // A full socket took more of the oldest request, so the server is reading it.
            if was_blocked && queue.waiting.get(1).is_none_or(|(_, next)| next.offset > before) {
                self.deadline.note_progress(now);
            }
        }
        Ok(())
    }

    fn check_deadline(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut Queue,
        now: Time,
    ) -> Result<(), Cause> {
        // The server owes nothing for requests that still linger here.
        let unasked = if queue.lingering.is_waiting() { queue.unsent } else { 0 };
        if queue.waiting.len() != unasked || self.decoder.is_mid_reply() {
            let oldest = queue.waiting.front().map(|(_, owner)| owner.queued);
            if self.deadline.check(cx, now, oldest)? {
                queue.share_doubts(&self.link.health);
            }
        } else if self.deadline.rest() {
            queue.waiting.shrink_to(64);
        }
        Ok(())
    }
}

impl Shared {
    /// What the reply says of the server. The miss of a probe, which no worker sends, says nothing.
    #[inline(always)]
    fn outcome(&self, owner: &Owner, reply: &Reply) -> Outcome {
        match reply.status {
            Status::Ok if owner.deed.retrieves() => Outcome::Hit,
            Status::Miss if owner.deed.retrieves() && self.linger.is_some() => Outcome::Miss,
            Status::Failed if reply.cause == Cause::Server && self.purpose == Purpose::Items => {
                Outcome::Error
            }
            _ => Outcome::Ok,
        }
    }
}
