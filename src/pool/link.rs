//! One pipelined connection to a server, shared by all the clients of a worker.
//!
//! Requests are encoded as they come and written once per turn of the event loop. Replies come
//! back in order. When the connection fails, every request on it fails at once and in order,
//! each knowing whether it may have reached the server.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use tokio::io::AsyncWriteExt;
use tokio::time::{Sleep, timeout};

use super::{Health, Mailbox, Remote};
use crate::buffer::{Charge, Input, LARGE, Output};
use crate::clock::Time;
use crate::logging::limited;
use crate::net::Stream;
use crate::protocol::{Cause, Decoder, Encoder, Expected, Reply, Request};

/// A server that keeps answering is given up on once a request has waited this many timeouts.
const MOST_TIMEOUTS: u32 = 4;
/// With this many requests unanswered, the server has work in hand. Further small ones wait for
/// its answers and then leave together, which saves both sides system calls.
const BACKLOG: usize = 16;
const NO_META: &str = "the server is too old for meta commands";

struct Owner {
    mailbox: Rc<Mailbox>,
    ticket: u32,
    writes: bool,
    /// Where the request starts in the connection's byte stream.
    offset: u64,
    queued: Time,
}

#[derive(Default)]
struct Queue {
    out: Output,
    encoder: Encoder,
    waiting: VecDeque<(Expected, Owner)>,
    /// How many of those were queued since the output was last written in full.
    unsent: usize,
    charge: Charge,
    task: Option<Waker>,
    /// Clients that send nothing more until the queue has shrunk.
    paused: Vec<Rc<Mailbox>>,
    started: bool,
    closed: bool,
    lacks_meta: bool,
}

impl Queue {
    /// Whether the output should wait for the replies that are due.
    #[inline]
    fn can_wait(&self) -> bool {
        self.waiting.len().saturating_sub(self.unsent) >= BACKLOG && self.out.len() < LARGE
    }
}

struct Shared {
    queue: RefCell<Queue>,
    remote: Remote,
    health: Arc<Health>,
}

/// The connection opens on first use and closes once this is dropped and its queue is empty.
pub struct Link(Rc<Shared>);

impl Link {
    pub fn new(remote: Remote, health: Arc<Health>) -> Self {
        Self(Rc::new(Shared { queue: RefCell::default(), remote, health }))
    }

    /// Queues the request, or returns its refusal.
    #[inline]
    pub fn send(
        &self,
        request: &Request,
        mailbox: &Rc<Mailbox>,
        ticket: u32,
        now: Time,
    ) -> Option<Reply> {
        if self.0.queue.borrow().lacks_meta && Encoder::needs_meta(request) {
            return Some(Reply::refused(NO_META, false));
        }
        self.push(mailbox, ticket, !request.is_read(), now, |encoder, out| {
            encoder.encode(out, request)
        })
    }

    pub fn flush_all(&self, delay: i32, mailbox: &Rc<Mailbox>) -> Option<Reply> {
        self.push(mailbox, 0, false, Time::now(), |encoder, out| encoder.flush_all(out, delay))
    }

    /// Whether it is full, but not so full that it refuses requests.
    pub fn is_pausing(&self) -> bool {
        let queue = self.0.queue.borrow();
        self.0.is_over(&queue, 1) && !self.0.is_over(&queue, 2)
    }

    /// If the queue is full, returns true and wakes the mailbox when there is room.
    #[inline]
    pub fn pauses(&self, mailbox: &Rc<Mailbox>) -> bool {
        let mut queue = self.0.queue.borrow_mut();
        let full = self.0.is_over(&queue, 1);
        if full && !queue.paused.last().is_some_and(|last| Rc::ptr_eq(last, mailbox)) {
            queue.paused.push(mailbox.clone());
        }
        full
    }

    #[inline]
    fn push(
        &self,
        mailbox: &Rc<Mailbox>,
        ticket: u32,
        writes: bool,
        queued: Time,
        encode: impl FnOnce(&mut Encoder, &mut Output) -> Expected,
    ) -> Option<Reply> {
        let queue = &mut *self.0.queue.borrow_mut();
        if self.0.is_over(queue, 2) {
            return Some(Reply::failed(Cause::Busy, false));
        }
        let offset = queue.out.written() + queue.out.len() as u64;
        let expected = encode(&mut queue.encoder, &mut queue.out);
        let owner = Owner { mailbox: mailbox.clone(), ticket, writes, offset, queued };
        queue.waiting.push_back((expected, owner));
        queue.unsent += 1;
        if let Some(task) = queue.task.take() {
            task.wake();
        } else if !std::mem::replace(&mut queue.started, true) {
            tokio::task::spawn_local(run(self.0.clone()));
        }
        None
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut queue = self.0.queue.borrow_mut();
        queue.closed = true;
        queue.task.take().into_iter().for_each(Waker::wake);
    }
}

/// Runs while there is a connection, or a request that needs one.
async fn run(link: Rc<Shared>) {
    while !link.queue.borrow().waiting.is_empty() {
        match link.remote.connect().await {
            Ok(connection) => {
                link.learn_of_meta(connection.speaks_meta);
                link.serve(connection.stream).await;
            }
            Err(error) => {
                // Running out of descriptors is not the server's fault.
                let ours = [rustix::io::Errno::MFILE, rustix::io::Errno::NFILE];
                if rustix::io::Errno::from_io_error(&error)
                    .is_some_and(|errno| ours.contains(&errno))
                {
                    limited!(warn, server = link.health.address, %error, "cannot connect");
                } else {
                    link.health.failed(&error);
                }
                link.fail_all(if error.kind() == ErrorKind::TimedOut {
                    Cause::Timeout
                } else {
                    Cause::Down
                });
            }
        }
    }
    let mut queue = link.queue.borrow_mut();
    *queue = Queue { closed: queue.closed, ..Queue::default() };
}

impl Shared {
    #[inline]
    fn is_over(&self, queue: &Queue, times: usize) -> bool {
        queue.waiting.len() >= self.remote.max_requests * times
            || queue.out.len() >= self.remote.max_bytes * times
    }

    fn learn_of_meta(&self, speaks_meta: bool) {
        self.queue.borrow_mut().lacks_meta = !speaks_meta;
        if !speaks_meta && self.queue.borrow().waiting.iter().any(|(next, _)| next.is_meta()) {
            limited!(warn, server = self.health.address, "{NO_META}");
            self.fail_all(Cause::Closed);
        }
    }

    async fn serve(&self, stream: Stream) {
        let mut session = Session {
            link: self,
            stream,
            input: Input::default(),
            decoder: Decoder::default(),
            progressed: None,
        };
        let mut timer = pin!(tokio::time::sleep(self.remote.timeout));
        let Err(fault) = poll_fn(|cx| session.poll(cx, timer.as_mut())).await else { return };
        // A server may close an idle connection; that is no failure.
        let idle = self.queue.borrow().waiting.is_empty();
        if fault.cause == Cause::Garbled || !(idle || fault.cause == Cause::Busy) {
            self.health.failed(&fault.error);
        }
        let strays = self.fail_all(fault.cause);
        if fault.cause != Cause::Closed && !strays.is_empty() {
            self.health.fence(&strays);
            let health = Arc::downgrade(&self.health);
            tokio::task::spawn_local(outwait(session.stream, health, strays, self.remote.timeout));
        }
    }

    /// Fails every request, and returns the key hashes of the writes that may yet arrive.
    fn fail_all(&self, cause: Cause) -> Vec<u64> {
        let queue = &mut *self.queue.borrow_mut();
        let written = std::mem::take(&mut queue.out).written();
        queue.encoder.seal();
        queue.unsent = 0;
        let mut strays = Vec::new();
        for (expected, owner) in queue.waiting.drain(..) {
            let sent = owner.offset < written;
            strays.extend((sent && owner.writes).then(|| expected.key().hash()));
            owner.mailbox.post(owner.ticket, Reply::failed(cause, sent));
        }
        queue.paused.drain(..).for_each(|client| client.wake());
        strays
    }
}

/// Lifts the fences of an abandoned connection once its writes can no longer arrive: the server
/// has closed it, or has been answering on another for two timeouts.
async fn outwait(
    mut stream: Stream,
    health: Weak<Health>,
    strays: Vec<u64>,
    period: std::time::Duration,
) {
    let _ = timeout(period, stream.shutdown()).await;
    let mut sound_periods = 0;
    while sound_periods < 2
        && timeout(period, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await.is_err()
    {
        let Some(health) = health.upgrade() else { return };
        sound_periods = if health.is_up() && !health.is_suspect() { sound_periods + 1 } else { 0 };
    }
    drop(stream);
    health.upgrade().inspect(|health| health.unfence(&strays));
}

struct Fault {
    cause: Cause,
    error: io::Error,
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

/// One open connection.
struct Session<'a> {
    link: &'a Shared,
    stream: Stream,
    input: Input,
    decoder: Decoder,
    /// When the server last answered or was first asked; `None` while it owes nothing.
    progressed: Option<Time>,
}

impl Session<'_> {
    fn poll(&mut self, cx: &mut Context<'_>, timer: Pin<&mut Sleep>) -> Poll<Result<(), Fault>> {
        let queue = &mut *self.link.queue.borrow_mut();
        let now = Time::now();
        self.read(cx, queue, now)?;
        self.write(cx, queue)?;
        if !queue.paused.is_empty() && !self.link.is_over(queue, 1) {
            queue.paused.drain(..).for_each(|client| client.wake());
        }
        self.watch(cx, timer, queue, now)?;
        queue.charge.set(queue.waiting.capacity() * size_of::<(Expected, Owner)>());
        if queue.closed && self.progressed.is_none() {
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
        self.decoder
            .decode(&mut self.input, &mut queue.waiting, deliver)
            .map_err(|_| Cause::Garbled)
    }

    fn write(&mut self, cx: &mut Context<'_>, queue: &mut Queue) -> Result<(), Fault> {
        if queue.can_wait() {
            return Ok(());
        }
        queue.encoder.seal();
        let before = queue.out.written();
        if queue.out.poll_write(cx, &mut self.stream)?.is_ready() {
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
        if queue.waiting.is_empty() && !self.decoder.is_mid_reply() {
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
