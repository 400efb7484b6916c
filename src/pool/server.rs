//! One thread's way to reach one server, remote or embedded.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{join, join_all};

use super::embedded::{Lent, Local};
use super::fleet::LASTS;
use super::health::{Standing, Wire};
use super::linger::Linger;
use super::link::{Link, Lookout, Purpose};
use super::patience::within;
use super::{Endpoint, Health, Mailbox, Remote};
use crate::clock::{Clock, Time};
use crate::protocol::{Cause, Command, Key, Reply, Request, exptime};

/// So many hang-ups in a row on `flush_all` are a refusal. The first may be an idle connection's.
const FLUSH_TRIES: usize = 3;

pub struct Server {
    pub health: Arc<Health>,
    endpoint: Arc<Endpoint>,
    way: Way,
}

/// Where a call's reply arrives, and the connection that its request is on meanwhile.
#[derive(Default)]
pub(super) struct Outgoing {
    pub mailbox: Rc<Mailbox>,
    pub wire: Cell<Option<Wire>>,
}

enum Way {
    Remote {
        links: Box<[Link]>,
        /// `flush_all` has a connection of its own, since memcached's proxy may hang up on it.
        flusher: Link,
    },
    Local(Rc<Local>),
}

impl Server {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        health: Arc<Health>,
        linger: Option<&Rc<Linger>>,
        purpose: Purpose,
    ) -> Self {
        let link =
            |remote: &Remote| Link::new(remote.clone(), health.clone(), linger.cloned(), purpose);
        let way = match &*endpoint {
            Endpoint::Embedded(it) => Way::Local(Local::new(it.clone(), health.host.clock)),
            Endpoint::Remote(remote) => Way::Remote {
                links: (0..remote.connections).map(|_| link(remote)).collect(),
                flusher: link(remote),
            },
        };
        Self { health, endpoint, way }
    }

    #[inline]
    fn clock(&self) -> &Clock {
        &self.health.host.clock
    }

    /// Whether it does its work in [`Self::send`], on the caller's turn.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self.way, Way::Local(_))
    }

    /// Gets ready for requests on the first of these keys, and returns for how many.
    #[inline]
    pub fn prefetch<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> usize {
        match &self.way {
            Way::Local(local) => local.prefetch(keys),
            Way::Remote { .. } => 0,
        }
    }

    /// Shows `borrow` the key's value where it lies, if it is at hand and of one of these sizes.
    /// Returns what `borrow` does: whether it took that for a client's read.
    #[inline]
    pub fn lend(
        &self,
        key: &Key,
        sizes: RangeInclusive<usize>,
        now: Time,
        borrow: impl FnOnce(&Lent<'_>) -> bool,
    ) -> bool {
        matches!(&self.way, Way::Local(local) if local.lend(key, sizes, now, borrow))
    }

    #[inline]
    fn link(&self, key: &Key) -> Option<&Link> {
        match &self.way {
            Way::Remote { links, .. } => Some(pick(links, key)),
            Way::Local(_) => None,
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
        match &self.way {
            Way::Remote { links, .. } => {
                pick(links, &request.key).send(request, mailbox, number, now)
            }
            Way::Local(local) if local.is_plugged() => local.send(request, mailbox, number, now),
            Way::Local(_) => Some(self.unplugged()),
        }
    }

    /// Has the read that has just been sent reported to its mailbox, should it take this long.
    #[inline]
    pub fn report_after(&self, delay: Duration, key: &Key, lookout: &Rc<Lookout>) {
        self.link(key).inspect(|link| lookout.mind(link, delay));
    }

    pub(super) fn is_pausing(&self, key: &Key) -> bool {
        self.link(key).is_some_and(Link::is_pausing)
    }

    /// Whether a write that is sent now is sure to land after the key's late writes.
    pub(super) fn keeps_order(&self, key: &Key) -> bool {
        self.health.keeps_order(key.hash(), self.link(key).map(Link::wire))
    }

    /// If the key's connection is full, returns true and wakes the mailbox when there is room.
    #[inline(always)]
    pub fn pauses(&self, key: &Key, mailbox: &Rc<Mailbox>) -> bool {
        self.link(key).is_some_and(|link| link.pauses(mailbox))
    }

    #[cold]
    fn unplugged(&self) -> Reply {
        self.health.failed(&io::ErrorKind::ConnectionRefused.into());
        Reply::failed(Cause::Down, false)
    }

    pub(super) async fn exchange(&self, request: &Request) -> Reply {
        self.exchange_by(&Outgoing::default(), request).await
    }

    async fn exchange_by(&self, outgoing: &Outgoing, request: &Request) -> Reply {
        let reply = match self.send_by(outgoing, request) {
            Some(reply) => reply,
            None => outgoing.mailbox.next().await.1,
        };
        outgoing.wire.set(None);
        reply
    }

    pub(super) fn send_by(&self, outgoing: &Outgoing, request: &Request) -> Option<Reply> {
        outgoing.wire.set(self.link(&request.key).map(Link::wire));
        self.send(request, &outgoing.mailbox, 0, self.clock().now())
    }

    /// A connection that was closed while idle gets a second try, where that is safe.
    pub(super) async fn ask(&self, request: &Request) -> Reply {
        let reply = self.exchange(request).await;
        match reply.failed_by(Cause::Closed) && (request.is_repeatable() || !reply.sent) {
            true => self.exchange(request).await,
            false => reply,
        }
    }

    pub(super) async fn exchange_flush(&self, delay: i32) -> Reply {
        let link = match &self.way {
            Way::Remote { flusher, .. } => flusher,
            Way::Local(local) if local.is_plugged() => return local.flush(delay).await,
            Way::Local(_) => return self.unplugged(),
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

    /// Sends the request if the server may be trusted with its key. With `since`, that takes a
    /// reading of the fleet's boards that began no earlier.
    pub async fn call(&self, request: &Request, since: Option<Time>) -> Reply {
        self.call_by(&Outgoing::default(), request, since).await
    }

    pub(super) async fn call_by(
        &self,
        outgoing: &Outgoing,
        request: &Request,
        since: Option<Time>,
    ) -> Reply {
        let now = self.clock().now();
        if (since.is_none() && self.health.is_cleared(now)) || !self.health.is_up() {
            return self.call_cleared(outgoing, request).await;
        }
        Box::pin(self.call_uncleared(outgoing, request, now, since)).await
    }

    /// A request that may be repeated leaves beside the reading, and again if that brings news.
    async fn call_uncleared(
        &self,
        outgoing: &Outgoing,
        request: &Request,
        now: Time,
        since: Option<Time>,
    ) -> Reply {
        let before = self.health.clearance.state();
        let began = since.map_or(now, |since| since + LASTS);
        let is_cleared = self.health.await_clearance(began, self.endpoint.patience());
        if !request.is_repeatable() || before.has_notice || since.is_some() {
            return match is_cleared.await {
                true => self.call_cleared(outgoing, request).await,
                false => Reply::failed(Cause::Down, false),
            };
        }
        match join(is_cleared, self.call_cleared(outgoing, request)).await {
            (_, first) if first.is_failed() => first,
            (false, _) => Reply::failed(Cause::Down, true),
            (true, first) if self.health.clearance.state().news == before.news => first,
            (true, first) => match self.call_cleared(outgoing, request).await {
                again if again.is_failed() => Reply { sent: true, ..again },
                // The first has had these effects already.
                again if again.is_miss() && request.command == Command::Delete => first,
                again if again.already_won && first.won => {
                    Reply { won: true, already_won: false, ..again }
                }
                again => again,
            },
        }
    }

    async fn call_cleared(&self, outgoing: &Outgoing, request: &Request) -> Reply {
        if self.is_pausing(&request.key) {
            Box::pin(self.wait_for_room(&request.key)).await;
        }
        let mut standing = self.health.standing(&request.key);
        if standing == Standing::Late && Box::pin(self.outwait_late(request)).await {
            // Any that is late now overlaps this request.
            standing = match self.health.standing(&request.key) {
                Standing::Late => Standing::Clear,
                standing => standing,
            };
        }
        match standing {
            Standing::Clear => {}
            // It may be on its way down, and another copy may have the item.
            Standing::Owed if request.is_read() && self.health.is_suspect() => {
                return Reply::failed(Cause::Down, false);
            }
            // The delete that is owed would leave nothing to read.
            Standing::Owed if request.is_read() => return Reply::miss(),
            Standing::Owed if Box::pin(self.settled(&request.key)).await => {}
            _ => return Reply::failed(Cause::Down, false),
        }
        self.exchange_by(outgoing, request).await
    }

    /// A blind write need only land after the key's late writes. Anything else must know that the
    /// server has taken them.
    async fn outwait_late(&self, request: &Request) -> bool {
        let (key, patience) = (&request.key, self.endpoint.patience());
        match request.is_repeatable() && !request.command.retrieves() {
            true => self.health.until(patience, || self.keeps_order(key)).await,
            false => self.health.outwait_late(Some(key.hash()), 2 * patience).await,
        }
    }

    /// The pause that a client makes on the plain path. If it is in vain, the queue has the last word.
    async fn wait_for_room(&self, key: &Key) {
        let mailbox = Rc::<Mailbox>::default();
        let room = poll_fn(|cx| {
            mailbox.listen(cx.waker());
            if self.pauses(key, &mailbox) { Poll::Pending } else { Poll::Ready(()) }
        });
        within(self.endpoint.patience(), room).await;
    }

    /// Waits for the keeper to delete an owed key, which it alone does, so that it happens once.
    async fn settled(&self, key: &Key) -> bool {
        let wait = async {
            let refusals = self.health.refusals(key);
            loop {
                let settled = self.health.settled.notified();
                match self.health.standing(key) {
                    // As behind another proxy, one of whose own servers is gone.
                    Standing::Owed if self.health.refusals(key) != refusals => return false,
                    Standing::Owed => self.health.hurry(key),
                    standing => return standing != Standing::Unavailable,
                }
                settled.await;
            }
        };
        within(self.endpoint.patience(), wait).await.unwrap_or(false)
    }

    /// `flush_all` on each. Returns the first reply that is no success, if there is one.
    pub async fn flush_all(servers: &[&Rc<Self>], delay: i32) -> Reply {
        let replies = join_all(servers.iter().map(|server| server.flush(delay))).await;
        // Only now, or the flush would remove its own notice from the witnesses.
        let missed = servers.iter().zip(&replies).filter(|(_, reply)| is_unanswered(reply));
        join_all(missed.map(|(server, _)| server.health.share_flush(server.due(delay)))).await;
        replies.into_iter().find(|reply| !reply.is_ok()).unwrap_or_default()
    }

    fn due(&self, delay: i32) -> Time {
        let seconds = exptime::remaining(delay, || self.clock().unix_seconds()).unwrap_or(0);
        self.clock().now() + Duration::from_secs(seconds.into())
    }

    /// A server that misses the flush gets it before it serves again, unless it refused.
    async fn flush(&self, delay: i32) -> Reply {
        let at = self.due(delay);
        // The flush has another connection, so a late write could land after it.
        let is_in_order = self.health.outwait_late(None, 2 * self.endpoint.patience());
        let reply = match self.health.is_up() && is_in_order.await {
            true => self.exchange_flush(delay).await,
            false => Reply::failed(Cause::Down, false),
        };
        if is_unanswered(&reply) {
            self.health.owe_flush(at);
        }
        reply
    }
}

/// One key always takes one connection, which keeps commands on it in order.
#[inline]
fn pick<'a>(links: &'a [Link], key: &Key) -> &'a Link {
    match links {
        [only] => only,
        links => &links[(key.hash() >> 24) as u16 as usize % links.len()],
    }
}

/// Whether it failed for want of a working server, and not because the server refused it.
pub(super) fn is_unanswered(reply: &Reply) -> bool {
    reply.is_failed() && !matches!(reply.cause, Cause::Server | Cause::Unsupported)
}
