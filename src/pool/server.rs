//! One thread's way to reach one server, remote or embedded.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use super::health::Standing;
use super::linger::Linger;
use super::link::Link;
use super::patience::within;
use super::{Endpoint, Health, Mailbox, Member, Remote, embedded};
use crate::clock::{Clock, Time};
use crate::protocol::{Cause, Key, Reply, Request, exptime};
use crate::store::Store;

/// So many hang-ups in a row on `flush_all` are a refusal. The first may be an idle connection's.
const FLUSH_TRIES: usize = 3;

pub struct Server {
    pub health: Arc<Health>,
    endpoint: Arc<Endpoint>,
    /// Empty for an embedded store.
    links: Box<[Link]>,
    /// `flush_all` has a connection of its own, since memcached's proxy may hang up on it.
    flusher: Option<Link>,
}

impl Server {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        health: Arc<Health>,
        linger: Option<&Rc<Linger>>,
    ) -> Self {
        let link = |remote: &Remote| Link::new(remote.clone(), health.clone(), linger.cloned());
        let (links, flusher) = match &*endpoint {
            Endpoint::Embedded { .. } => Default::default(),
            Endpoint::Remote(remote) => {
                ((0..remote.connections).map(|_| link(remote)).collect(), Some(link(remote)))
            }
        };
        Self { health, endpoint, links, flusher }
    }

    #[inline]
    fn clock(&self) -> &Clock {
        &self.health.host.clock
    }

    /// The store, if this is an embedded pool's.
    #[inline]
    pub fn store(&self) -> Option<&Store> {
        match &*self.endpoint {
            Endpoint::Embedded { store, .. } => Some(store),
            Endpoint::Remote(_) => None,
        }
    }

    /// One key always takes one connection, which keeps commands on it in order.
    #[inline]
    fn link(&self, key: &Key) -> Option<&Link> {
        match &*self.links {
            [] => None,
            [only] => Some(only),
            links => links.get((key.hash() >> 24) as u16 as usize % links.len()),
        }
    }

    /// Sends without regard to health. The reply is returned if it is there at once, and is
    /// otherwise posted to the mailbox under the number.
    #[inline]
    pub fn send(
        &self,
        request: &Request,
        mailbox: &Rc<Mailbox>,
        number: u32,
        now: Time,
    ) -> Option<Reply> {
        match self.link(&request.key) {
            Some(link) => link.send(request, mailbox, number, now),
            None => {
                Some(self.on_store(|store| {
                    embedded::execute(store, request, now.seconds(), self.clock())
                }))
            }
        }
    }

    /// If the key's connection is full, returns true and wakes the mailbox when there is room.
    #[inline]
    pub fn pauses(&self, key: &Key, mailbox: &Rc<Mailbox>) -> bool {
        self.link(key).is_some_and(|link| link.pauses(mailbox))
    }

    #[inline]
    fn on_store(&self, run: impl FnOnce(&Store) -> Reply) -> Reply {
        match &*self.endpoint {
            Endpoint::Embedded { store, unplugged } if !unplugged.load(Relaxed) => run(store),
            _ => {
                self.health.failed(&io::ErrorKind::ConnectionRefused.into());
                Reply::failed(Cause::Down, false)
            }
        }
    }

    pub(super) async fn exchange(&self, request: &Request) -> Reply {
        let mailbox = Rc::default();
        match self.send(request, &mailbox, 0, self.clock().now()) {
            Some(reply) => reply,
            None => mailbox.next().await.1,
        }
    }

    pub(super) async fn exchange_flush(&self, delay: i32) -> Reply {
        let Some(link) = &self.flusher else {
            return self.on_store(|store| embedded::flush(store, delay, self.clock()));
        };
        let mailbox = Rc::default();
        for _ in 0..FLUSH_TRIES {
            let reply = match link.flush_all(delay, &mailbox) {
                Some(refusal) => refusal,
                None => mailbox.next().await.1,
            };
            if !(reply.is_failed() && reply.cause == Cause::Closed) {
                return reply;
            }
        }
        Reply::failed(Cause::Unsupported, false)
    }

    /// Sends the request if the server may be trusted with its key.
    pub async fn call(&self, request: &Request) -> Reply {
        if self.link(&request.key).is_some_and(Link::is_pausing) {
            Box::pin(self.wait_for_room(&request.key)).await;
        }
        match self.health.standing(&request.key) {
            Standing::Clear => {}
            // It may be on its way down, and another copy may have the item.
            Standing::Owed if request.is_read() && self.health.is_suspect() => {
                return Reply::failed(Cause::Down, false);
            }
            // The delete that is owed would leave nothing to read.
            Standing::Owed if request.is_read() => return Reply::miss(),
            Standing::Owed if self.settled(&request.key).await => {}
            _ => return Reply::failed(Cause::Down, false),
        }
        self.exchange(request).await
    }

    /// The pause that a client makes on the plain path. If it is in vain, the queue has the last word.
    async fn wait_for_room(&self, key: &Key) {
        let mailbox = Rc::<Mailbox>::default();
        let room = poll_fn(|cx| {
            mailbox.listen(cx.waker());
            if self.pauses(key, &mailbox) { Poll::Pending } else { Poll::Ready(()) }
        });
        within(self.patience(), room).await;
    }

    fn patience(&self) -> Duration {
        match &*self.endpoint {
            Endpoint::Remote(remote) => remote.timeout,
            Endpoint::Embedded { .. } => Duration::from_secs(1),
        }
    }

    /// Waits for the keeper to delete an owed key, which it alone does, so that it happens once.
    async fn settled(&self, key: &Key) -> bool {
        let wait = async {
            loop {
                let settled = self.health.settled.notified();
                match self.health.standing(key) {
                    Standing::Owed => self.health.update(|state| state.log.hurry(key)),
                    standing => return standing == Standing::Clear,
                }
                self.health.work.notify_one();
                settled.await;
            }
        };
        within(self.patience(), wait).await.unwrap_or(false)
    }

    /// `flush_all`. A server that misses it gets it before it serves again, unless it refused.
    pub async fn flush(&self, delay: i32) -> Reply {
        let seconds = exptime::remaining(delay, || self.clock().unix_seconds()).unwrap_or(0);
        let at = self.clock().now() + Duration::from_secs(seconds.into());
        let reply = match self.health.is_up() {
            true => self.exchange_flush(delay).await,
            false => Reply::failed(Cause::Down, false),
        };
        if is_unanswered(&reply) {
            self.health.owe_flush(at);
        }
        reply
    }
}

/// Whether it failed for want of a working server, and not because the server refused it.
pub(super) fn is_unanswered(reply: &Reply) -> bool {
    reply.is_failed() && !matches!(reply.cause, Cause::Server | Cause::Unsupported)
}

/// A thread's servers, so that pools and generations with the same endpoint share connections.
#[derive(Default)]
pub struct Servers {
    known: HashMap<*const Endpoint, Weak<Server>>,
    linger: Rc<Linger>,
}

impl Servers {
    pub fn get(&mut self, member: &Member) -> Rc<Server> {
        let known = self.known.entry(Arc::as_ptr(&member.endpoint)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let (endpoint, health) = (member.endpoint.clone(), member.health.clone());
            let server = Rc::new(Server::new(endpoint, health, Some(&self.linger)));
            *known = Rc::downgrade(&server);
            server
        })
    }

    pub fn prune(&mut self) {
        self.known.retain(|_, server| server.strong_count() > 0);
    }
}
