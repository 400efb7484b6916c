//! One pipelined connection to a server, shared by all the clients of a worker.
//!
//! Requests are encoded as they come and written once per turn of the event loop. They are
//! *deferred* instead while the handshake has yet to tell what the server takes, and while an error
//! is audited. When the connection fails, every request on it fails at once, each knowing whether
//! it may have reached the server.

mod conversation;
mod deadline;
mod lookout;
mod queue;
mod records;
mod strays;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use self::conversation::Conversation;
pub(super) use self::deadline::STALL;
pub use self::lookout::Lookout;
use self::queue::{Order, Owner, Queue};
use super::connect::Connection;
use super::health::Wire;
use super::linger::Linger;
use super::{Health, Mailbox, Remote};
use crate::clock::Time;
use crate::logging::limited;
use crate::protocol::{Cause, Encoder, Reply, Request};

/// The wait before a server without meta is greeted afresh doubles within this range.
const GREET_AGAIN: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(300);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Purpose {
    #[default]
    Items,
    /// Its requests are left out of the server's count, which is to follow the application's.
    Fleet,
}

struct Shared {
    purpose: Purpose,
    /// When a server that seems to lack commands may be asked again, and the wait before that.
    greet_again: Cell<(Time, Duration)>,
    queue: RefCell<Queue>,
    remote: Remote,
    health: Arc<Health>,
    /// `None` off the workers.
    linger: Option<Rc<Linger>>,
    /// Requests that are queued while this stays the same reach the server in order.
    wire: Cell<Wire>,
    /// It is on the lookout's list.
    is_minded: Cell<bool>,
}

fn new_wire(health: &Health) -> Wire {
    Wire(health.counts.wires.fetch_add(1, Relaxed))
}

/// The connection opens on first use and closes once this is dropped and its queue is empty.
pub struct Link(Rc<Shared>);

impl Link {
    pub fn new(
        remote: Remote,
        health: Arc<Health>,
        linger: Option<Rc<Linger>>,
        purpose: Purpose,
    ) -> Self {
        let ((queue, greet_again, is_minded), wire) =
            (Default::default(), new_wire(&health).into());
        Self(Rc::new(Shared {
            purpose,
            greet_again,
            queue,
            remote,
            health,
            linger,
            wire,
            is_minded,
        }))
    }

    pub fn wire(&self) -> Wire {
        self.0.wire.get()
    }

    /// Queues the request, or returns its refusal.
    #[inline]
    pub fn send(
        &self,
        request: &Request,
        mailbox: &Rc<Mailbox>,
        number: u32,
        now: Time,
    ) -> Option<Reply> {
        self.push(Order::Request(request), Owner::new(mailbox, number, now))
    }

    pub fn flush_all(&self, delay: i32, mailbox: &Rc<Mailbox>) -> Option<Reply> {
        self.push(Order::Flush(delay), Owner::new(mailbox, 0, self.0.health.host.clock.now()))
    }

    /// Whether it is full, but not so full that it refuses requests.
    pub fn is_pausing(&self) -> bool {
        let queue = self.0.queue.borrow();
        self.0.is_over(&queue, 1) && !self.0.is_over(&queue, 2)
    }

    /// If the queue is full, returns true and wakes the mailbox when there is room.
    #[inline(always)]
    pub fn pauses(&self, mailbox: &Rc<Mailbox>) -> bool {
        let is_full = self.0.is_over(&self.0.queue.borrow(), 1);
        if is_full {
            self.pause(mailbox);
        }
        is_full
    }

    #[cold]
    fn pause(&self, mailbox: &Rc<Mailbox>) {
        let paused = &mut self.0.queue.borrow_mut().paused;
        if !paused.last().is_some_and(|last| Rc::ptr_eq(last, mailbox)) {
            paused.push(mailbox.clone());
        }
    }

    #[inline(always)]
    fn push(&self, order: Order<&Request>, owner: Owner) -> Option<Reply> {
        let queue = &mut *self.0.queue.borrow_mut();
        if self.0.is_over(queue, 2) {
            return Some(Reply::failed(Cause::Busy, false));
        } else if !queue.is_open {
            queue.defer(order, owner);
        } else if let Err(owner) = self.0.admit(queue, order, owner) {
            if queue.encoder.dialect().meta || owner.queued < self.0.greet_again.get().0 {
                return Some(Reply::failed(Cause::Unsupported, false));
            }
            // A lack of meta is inferred from hang-ups, which an outage can cause too.
            (queue.is_open, queue.is_ending) = (false, true);
            queue.defer(order, owner);
        }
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
    while !link.queue.borrow().deferred.is_empty() {
        match link.connect().await {
            Ok(connection) => link.serve(connection).await,
            Err(error) => {
                if link.excuses(&error) {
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
    queue.closed = std::mem::take(&mut *queue).closed;
}

impl Shared {
    /// Whether a failure to connect says nothing about the server's health.
    fn excuses(&self, error: &std::io::Error) -> bool {
        use rustix::io::Errno;
        // A server that starts just after the proxy must be up for the first request.
        let is_early = self.purpose == Purpose::Fleet && !self.health.host.fleet.has_had_traffic();
        matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
            || is_early
                && matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound)
    }

    #[inline]
    fn is_over(&self, queue: &Queue, times: usize) -> bool {
        queue.waiting.len() + queue.deferred.len() >= self.remote.max_requests * times
            || queue.out.len() + queue.deferred_bytes >= self.remote.max_bytes * times
    }

    /// Encodes the order, or gives its owner back if the server does not take it.
    #[inline(always)]
    fn admit(&self, queue: &mut Queue, order: Order<&Request>, owner: Owner) -> Result<(), Owner> {
        queue.encode(order, owner)?;
        self.linger.iter().for_each(|linger| linger.note_queued());
        Ok(())
    }

    /// Lets the deferred requests go, and later ones after them.
    fn open(&self, queue: &mut Queue) {
        (queue.is_open, queue.deferred_bytes) = (true, 0);
        for (order, owner) in std::mem::take(&mut queue.deferred) {
            if let Err(owner) = self.admit(queue, order.as_ref(), owner) {
                owner.post(Reply::failed(Cause::Unsupported, false));
            }
        }
    }

    async fn connect(&self) -> std::io::Result<Connection> {
        let mut connecting = std::pin::pin!(self.remote.connect(&*self.health.host.network));
        let mut patience = STALL;
        loop {
            match tokio::time::timeout(patience, &mut connecting).await {
                Ok(connected) => return connected,
                Err(_) => self.queue.borrow_mut().share_doubts(&self.health),
            }
            patience = deadline::LOOK;
        }
    }

    async fn serve(&self, Connection { stream, dialect }: Connection) {
        self.queue.borrow_mut().encoder = Encoder::new(dialect);
        // After a connection that broke, the hang-ups may be one outage's, and confirm nothing.
        let is_confirmed = std::mem::take(&mut self.queue.borrow_mut().is_ending);
        let doubled = if is_confirmed { 2 * self.greet_again.get().1 } else { Duration::ZERO };
        let wait = match dialect.meta {
            true => Duration::ZERO,
            false => doubled.clamp(*GREET_AGAIN.start(), *GREET_AGAIN.end()),
        };
        self.greet_again.set((self.health.host.clock.now() + wait, wait));
        self.open(&mut self.queue.borrow_mut());
        let mut conversation = Conversation::new(self, stream, dialect);
        let Err(fault) = poll_fn(|cx| conversation.poll(cx)).await else { return };
        if conversation.is_to_blame(fault.cause) {
            self.health.failed(&fault.error);
        }
        let strays = self.fail_all(fault.cause);
        if fault.cause != Cause::Closed && !strays.is_empty() {
            strays::fence(conversation.stream, &self.health, strays, self.remote.timeout);
        }
    }

    /// Fails every request, and returns the key hashes of the writes that may yet arrive.
    fn fail_all(&self, cause: Cause) -> Vec<u64> {
        let queue = &mut *self.queue.borrow_mut();
        let written = std::mem::take(&mut queue.out).written();
        (queue.is_open, queue.unsent, queue.deferred_bytes, queue.audit_offset) = (false, 0, 0, 0);
        queue.looked = 0;
        self.wire.set(new_wire(&self.health));
        queue.lingering.leave();
        self.linger.iter().for_each(|linger| linger.note_ended(queue.waiting.len()));
        let mut strays = Vec::new();
        for (expected, owner) in queue.waiting.drain(..) {
            let sent = owner.offset < written;
            strays.extend((sent && owner.deed.writes_key()).then(|| expected.key().hash()));
            owner.post(Reply::failed(cause, sent));
        }
        queue.deferred.drain(..).for_each(|(_, owner)| owner.post(Reply::failed(cause, false)));
        queue.paused.drain(..).for_each(|client| client.wake());
        queue.settle_doubts(usize::MAX);
        let now = self.health.host.clock.now();
        self.health.clearance.revoke(now);
        self.health.host.refills.doubt(now);
        strays
    }
}
