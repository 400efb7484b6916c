//! A link's requests: those that are deferred, and those that are encoded and await their replies.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use crate::buffer::{Charge, Output};
use crate::clock::Time;
use crate::gate::Place;
use crate::pool::fleet::Doubt;
use crate::pool::{Health, Mailbox};
use crate::protocol::{Encoder, Expected, Reply, Request};

#[derive(Clone, Copy)]
pub(super) enum Order<R> {
    Request(R),
    Flush(i32),
}

impl Order<Request> {
    pub fn as_ref(&self) -> Order<&Request> {
        match self {
            Self::Request(request) => Order::Request(request),
            Self::Flush(delay) => Order::Flush(*delay),
        }
    }
}

/// What a request does to its item. As wide as a number, so that an [`Owner`] has no padding:
/// with that it is moved in overlapping pieces, each of which stalls the processor.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(super) enum Deed {
    Reads,
    ReadsAndWrites,
    Writes,
    /// A server that misses it must not keep the item.
    Supersedes,
    Flushes,
}

impl Deed {
    #[inline(always)]
    fn of(request: &Request) -> Self {
        match request.command.retrieves() {
            true if request.is_read() => Self::Reads,
            true => Self::ReadsAndWrites,
            false if request.supersedes() => Self::Supersedes,
            false => Self::Writes,
        }
    }

    #[inline(always)]
    pub fn retrieves(self) -> bool {
        matches!(self, Self::Reads | Self::ReadsAndWrites)
    }

    pub fn writes_key(self) -> bool {
        !matches!(self, Self::Reads | Self::Flushes)
    }
}

pub(super) struct Owner {
    mailbox: Rc<Mailbox>,
    number: u32,
    /// Set once it is encoded.
    pub deed: Deed,
    /// Where the request starts in the connection's byte stream.
    pub offset: u64,
    pub queued: Time,
    /// When a read that may be hedged is overdue; zero for any other request.
    pub due: Time,
}

impl Owner {
    #[inline]
    pub fn new(mailbox: &Rc<Mailbox>, number: u32, queued: Time) -> Self {
        Self {
            mailbox: mailbox.clone(),
            number,
            deed: Deed::Flushes,
            offset: 0,
            queued,
            due: Time::default(),
        }
    }

    pub fn report_overdue(&mut self) {
        let client = std::mem::take(&mut self.mailbox);
        client.post_overdue(self.number, self.mailbox.clone());
    }

    #[inline]
    pub fn post(self, reply: Reply) {
        self.mailbox.post(self.number, reply);
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub out: Output,
    pub encoder: Encoder,
    pub waiting: VecDeque<(Expected, Owner)>,
    /// How many of those were queued since the output was last written in full.
    pub unsent: usize,
    /// Requests are encoded as they come, and none is deferred.
    pub is_open: bool,
    /// The deferred requests wait for a new connection.
    pub is_ending: bool,
    pub deferred: Vec<(Order<Request>, Owner)>,
    pub deferred_bytes: usize,
    /// Where the latest audit's `version` starts in the byte stream.
    pub audit_offset: u64,
    /// The lookout is done with the requests that start before this.
    pub looked: u64,
    /// How many requests at the front have been posted for the fleet while the server was silent.
    doubted: usize,
    doubts: Vec<Doubt>,
    pub charge: Charge,
    pub task: Option<Waker>,
    /// Clients that send nothing more until the queue has shrunk.
    pub paused: Vec<Rc<Mailbox>>,
    pub lingering: Place,
    pub started: bool,
    pub closed: bool,
}

impl Queue {
    /// Where the next request will start in the byte stream.
    #[inline]
    pub fn end(&self) -> u64 {
        self.out.written() + self.out.len() as u64
    }

    /// Gives the owner back if the server does not take the order.
    #[inline(always)]
    pub fn encode(&mut self, order: Order<&Request>, mut owner: Owner) -> Result<(), Owner> {
        owner.offset = self.end();
        let expected = match order {
            Order::Request(request) if self.encoder.dialect().takes(request) => {
                owner.deed = Deed::of(request);
                self.encoder.encode(&mut self.out, request)
            }
            Order::Flush(delay) if !self.encoder.dialect().is_twemproxy => {
                self.encoder.flush_all(&mut self.out, delay)
            }
            _ => return Err(owner),
        };
        self.waiting.push_back((expected, owner));
        self.unsent += 1;
        Ok(())
    }

    #[cold]
    pub fn defer(&mut self, order: Order<&Request>, owner: Owner) {
        let order = match order {
            Order::Request(request) => {
                self.deferred_bytes += request.key.len() + request.value.len();
                Order::Request(request.clone())
            }
            Order::Flush(delay) => Order::Flush(delay),
        };
        self.deferred.push((order, owner));
        self.settle_charge();
    }

    /// For a server that has stalled. Has the fleet told of the writes in flight, which the server
    /// may never get if the proxy dies.
    #[cold]
    pub fn share_doubts(&mut self, health: &Health) {
        health.counts.stalls.fetch_add(1, Relaxed);
        let waiting = self
            .waiting
            .iter()
            .map(|(it, owner)| (owner.deed == Deed::Supersedes).then(|| it.key()));
        let deferred = self.deferred.iter().map(|(order, _)| match order {
            Order::Request(request) => request.supersedes().then_some(&request.key),
            Order::Flush(_) => None,
        });
        self.doubts
            .extend(health.share_doubt(waiting.chain(deferred).skip(self.doubted).flatten()));
        self.doubted = self.waiting.len() + self.deferred.len();
    }

    /// So many requests have ended.
    #[inline]
    pub fn settle_doubts(&mut self, ended: usize) {
        if self.doubted > 0 {
            self.doubted =
                self.doubted.saturating_sub(ended).min(self.waiting.len() + self.deferred.len());
            self.doubts.truncate(if self.doubted == 0 { 0 } else { usize::MAX });
        }
    }

    #[cold]
    pub fn begin_audit(&mut self) {
        (self.is_open, self.audit_offset) = (false, self.end());
        self.encoder.end_audit(&mut self.out);
    }

    #[inline]
    pub fn settle_charge(&mut self) {
        let deferred = self.deferred.capacity() * size_of::<(Order<Request>, Owner)>();
        self.charge.set(deferred + self.waiting.capacity() * size_of::<(Expected, Owner)>());
    }
}
