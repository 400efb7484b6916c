//! One pipelined connection to a server, shared by all the clients of a worker.
//!
//! Requests are encoded as they come and written once per turn of the event loop. Replies come
//! back in order. When the connection fails, every request on it fails at once and in order,
//! each knowing whether it may have reached the server.

mod conversation;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::Waker;

use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use self::conversation::Conversation;
use super::linger::Linger;
use super::{Health, Mailbox, Remote};
use crate::buffer::{Charge, Output};
use crate::clock::Time;
use crate::gate::Place;
use crate::logging::limited;
use crate::net::Stream;
use crate::protocol::{Cause, Encoder, Expected, Reply, Request};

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
    lingering: Place,
    started: bool,
    closed: bool,
    lacks_meta: bool,
}

struct Shared {
    queue: RefCell<Queue>,
    remote: Remote,
    health: Arc<Health>,
    /// `None` off the workers.
    linger: Option<Rc<Linger>>,
}

/// The connection opens on first use and closes once this is dropped and its queue is empty.
pub struct Link(Rc<Shared>);

impl Link {
    pub fn new(remote: Remote, health: Arc<Health>, linger: Option<Rc<Linger>>) -> Self {
        Self(Rc::new(Shared { queue: RefCell::default(), remote, health, linger }))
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
            return Some(Reply::failed(Cause::Unsupported, false));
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
        self.0.linger.iter().for_each(|linger| linger.note_queued());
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
        let mut conversation = Conversation::new(self, stream);
        let mut timer = pin!(tokio::time::sleep(self.remote.timeout));
        let Err(fault) = poll_fn(|cx| conversation.poll(cx, timer.as_mut())).await else { return };
        // A server may close an idle connection; that is no failure.
        let idle = self.queue.borrow().waiting.is_empty();
        if fault.cause == Cause::Garbled || !(idle || fault.cause == Cause::Busy) {
            self.health.failed(&fault.error);
        }
        let strays = self.fail_all(fault.cause);
        if fault.cause != Cause::Closed && !strays.is_empty() {
            self.health.fence(&strays);
            let health = Arc::downgrade(&self.health);
            tokio::task::spawn_local(outwait(
                conversation.stream,
                health,
                strays,
                self.remote.timeout,
            ));
        }
    }

    /// Fails every request, and returns the key hashes of the writes that may yet arrive.
    fn fail_all(&self, cause: Cause) -> Vec<u64> {
        let queue = &mut *self.queue.borrow_mut();
        let written = std::mem::take(&mut queue.out).written();
        queue.encoder.seal();
        queue.unsent = 0;
        queue.lingering.leave();
        self.linger.iter().for_each(|linger| linger.note_ended(queue.waiting.len()));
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
