//! What travels down the tree with a request that has left the plain path.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::changes::Sources;
use super::overlap::Begun;
use super::quorum::Seat;
use super::{Leaf, MAX_DEPTH, ProxyState, WorkerState};
use crate::buffer::{Charge, Claim};
use crate::clock::Time;
use crate::meter::{Event, Meter};
use crate::pool::fleet::Receipt;
use crate::pool::{Host, Location, Mailbox, Server, ServerId};
use crate::protocol::{Cause, Key, Reply, Request};
use crate::turns::Scripts;

/// Stops a script that sends without end, or a tree that fans out at every level.
const MOST_CALLS: u32 = 100_000;

/// The client connection that a request came from.
#[derive(Default)]
pub struct Origin {
    /// Unique in the proxy.
    pub client: u64,
    /// `None` on a Unix socket.
    pub peer: Option<SocketAddr>,
    pub listener: Arc<str>,
    /// The pool that the listener is tied to, if any.
    pub pool: Option<Arc<str>>,
}

/// What the plain path already got from a server, which is not to be asked twice.
pub struct Replay {
    pub leaf: Rc<Leaf>,
    /// As the server got it.
    pub request: Request,
    pub reply: Reply,
    /// Set for a read that is overdue. `reply` means nothing, and the real one will arrive here.
    pub awaited: Option<Rc<Mailbox>>,
}

impl Replay {
    pub async fn into_reply(self, context: &Context) -> Reply {
        let Some(mailbox) = self.awaited else { return self.reply };
        let (_, mut reply) = mailbox.next().await;
        let micros = context.now().micros_since(context.journey.started);
        self.leaf.received(&self.request, &mut reply, micros);
        context.journey.note_wait(&self.leaf.server, &reply, micros);
        reply
    }
}

/// The part that all branches of one request share.
pub struct Journey {
    pub(super) worker: Rc<WorkerState>,
    pub origin: Rc<Origin>,
    /// When the client's command, with all its keys, came in.
    pub started: Time,
    pub meter: Cell<Option<Rc<Arc<Meter>>>>,
    /// Its limits have let the client's request through before.
    pub is_repeat: Cell<bool>,
    /// The plain path has found the read overdue, and has paid for its hedge.
    pub is_overdue: Cell<bool>,
    /// A hedged read has been decided, so what its other copy answers reaches no client.
    pub(super) is_decided: Cell<bool>,
    /// A function has sent a write, so it must not run again.
    pub is_final: Cell<bool>,
    /// Set for a read that its client will make again, once there is memory for its value.
    pub claim: Cell<Option<Claim>>,
    /// The length of a value that there was no memory for.
    lacked: Cell<Option<usize>>,
    /// A lease is deciding whether this client recomputes, so no other may share its answer.
    pub(super) contends: Cell<bool>,
    /// The batch that this request's missed writes are in, which is posted before its reply leaves.
    pub(super) receipt: Cell<Receipt>,
    /// Set where only a reading of the fleet's boards that began after this will do.
    pub(super) since: Cell<Option<Time>>,
    pub replay: RefCell<Option<Box<Replay>>>,
    /// Servers that a read must not ask again, since they may have its client's later write.
    pub written_ahead: RefCell<Vec<ServerId>>,
    /// Keeps the routes' functions alive for work that outlasts both its request and a reload.
    pub script: RefCell<Option<Rc<dyn Any>>>,
    /// The server that it has waited for longest, with its rank as such.
    slowest: RefCell<Option<(u64, Rc<Server>)>>,
    calls: Cell<u32>,
    _charge: Charge,
}

impl Journey {
    /// A server that was passed over at once counts only until another is asked.
    pub fn note_wait(&self, server: &Rc<Server>, reply: &Reply, micros: u64) {
        if reply.failed_by(Cause::Memory) {
            self.note_lack(reply.size.unwrap_or(0) as usize);
        }
        let rank = if reply.is_failed() && !reply.sent && micros < 1000 { 0 } else { micros + 1 };
        let mut slowest = self.slowest.borrow_mut();
        if slowest.as_ref().is_none_or(|(most, _)| rank > *most) {
            *slowest = Some((rank, server.clone()));
        }
    }

    pub fn note_lack(&self, len: usize) {
        self.lacked.update(|known| known.max(Some(len)));
    }

    /// For the reply to a read. Routes make a miss or another failure of a lack of memory, as of
    /// any failure, but the item is there and worth waiting for.
    pub fn unmask(&self, reply: Reply) -> Reply {
        let lacked = self.lacked.get().filter(|_| reply.is_miss() || reply.is_failed());
        lacked.map_or(reply, Reply::no_room_for)
    }

    pub fn slowest(&self) -> Option<Rc<Server>> {
        self.slowest.borrow().as_ref().map(|(_, server)| server.clone())
    }
}

impl Drop for Journey {
    /// For work that nobody waits for.
    fn drop(&mut self) {
        self.worker.host().fleet.post(self.receipt.get());
        self.worker.calls.end_journey();
    }
}

/// Where a write was taken.
#[derive(Default)]
struct Trail {
    taken: RefCell<Vec<Location>>,
    outer: Option<Rc<Trail>>,
}

#[derive(Clone)]
pub struct Context {
    pub journey: Rc<Journey>,
    /// Counts the sends of a function and of all functions below it, which share one limit.
    pub sends: Option<Rc<Cell<usize>>>,
    pub(super) begun: Begun,
    /// A route is asking for itself, and no lease or near copy is to answer it.
    pub(super) is_aside: bool,
    /// Set while the reply is on its way into a near copy.
    pub(super) sources: Option<Rc<Sources>>,
    /// Set for one copy of a write that need not wait for all.
    pub(super) seat: Option<Seat>,
    trail: Option<Rc<Trail>>,
    depth: usize,
}

impl Context {
    pub fn new(worker: Rc<WorkerState>, origin: Rc<Origin>, started: Time) -> Self {
        let journey = Journey {
            _charge: worker.calls.begin_journey(),
            worker,
            origin,
            started,
            meter: Cell::default(),
            is_repeat: Cell::default(),
            is_overdue: Cell::default(),
            is_decided: Cell::default(),
            is_final: Cell::default(),
            claim: Cell::default(),
            lacked: Cell::default(),
            contends: Cell::default(),
            receipt: Cell::default(),
            since: Cell::default(),
            replay: RefCell::default(),
            written_ahead: RefCell::default(),
            script: RefCell::default(),
            slowest: RefCell::default(),
            calls: Cell::default(),
        };
        Self {
            journey: Rc::new(journey),
            sends: None,
            begun: Begun::default(),
            is_aside: false,
            sources: None,
            seat: None,
            trail: None,
            depth: 0,
        }
    }

    pub(super) fn proxy(&self) -> &ProxyState {
        &self.journey.worker.proxy
    }

    pub fn host(&self) -> &Host {
        self.journey.worker.host()
    }

    /// The worker's turns at Lua.
    #[inline]
    pub fn scripts(&self) -> &Scripts {
        &self.journey.worker.turns.scripts
    }

    pub fn now(&self) -> Time {
        self.host().clock.now()
    }

    pub(super) fn count(&self, event: Event) {
        self.host().meters.count(event);
    }

    /// A journey of its own, for work that outlasts or outnumbers what one request may do.
    pub fn detached(&self) -> Self {
        let fresh = self.afresh(self.journey.origin.clone());
        Self { depth: self.depth, sends: self.sends.clone(), ..fresh }
    }

    /// A new request on the same routes.
    pub(super) fn afresh(&self, origin: Rc<Origin>) -> Self {
        let Journey { worker, started, script, .. } = &*self.journey;
        let fresh = Self::new(worker.clone(), origin, *started);
        fresh.journey.script.replace(script.borrow().clone());
        fresh
    }

    pub(super) fn note_receipt(&self, receipt: Receipt) {
        self.journey.receipt.update(|last| last.max(receipt));
    }

    /// Has each of these places give up its copy, whichever proxy reaches it first.
    pub(super) fn release<'a>(&self, places: impl IntoIterator<Item = &'a Location>) {
        for place in places {
            let server = self.host().directory.find(place.server);
            server.inspect(|it| self.note_receipt(it.share_missed(&place.key, &[])));
        }
    }

    /// Waits until the fleet can know of the writes that this request has missed so far.
    pub async fn posted(&self) {
        self.host().fleet.posted(self.journey.receipt.get()).await;
    }

    pub(super) fn is_replaying(&self) -> bool {
        self.journey.replay.borrow().is_some()
    }

    pub(super) fn replayed(&self, leaf: &Leaf, request: &Request) -> Option<Box<Replay>> {
        self.journey.replay.borrow_mut().take_if(|replay| {
            std::ptr::eq(&*replay.leaf, leaf)
                && replay.request.command == request.command
                && replay.request.key == request.key
        })
    }

    pub(super) fn descend(&self) -> Option<Self> {
        let calls = self.journey.calls.get().saturating_add(1);
        self.journey.calls.set(calls);
        (self.depth < MAX_DEPTH && calls <= MOST_CALLS)
            .then(|| Self { depth: self.depth + 1, ..self.clone() })
    }

    /// A context that notes which servers take a write.
    pub(super) fn tracing(&self) -> Self {
        let trail = Trail { outer: self.trail.clone(), ..Trail::default() };
        Self { trail: Some(Rc::new(trail)), ..self.clone() }
    }

    pub(super) fn seated(&self, seat: Option<Seat>) -> Self {
        Self { seat, ..self.clone() }
    }

    /// For a route's own requests, which are neither the client's write nor a part of its reply.
    pub(super) fn aside(&self) -> Self {
        Self { trail: None, sources: None, seat: None, is_aside: true, ..self.clone() }
    }

    /// For a request that is a part of `other`'s reply after all.
    pub(super) fn feeding(self, other: &Self) -> Self {
        Self { sources: other.sources.clone(), ..self }
    }

    /// Notes that the reply is made from the keys with these hashes.
    pub(super) fn note_sources(&self, hashes: impl IntoIterator<Item = u64>) {
        if let Some(sources) = &self.sources {
            hashes.into_iter().for_each(|hash| sources.add(hash));
        }
    }

    pub(super) fn note_taken(&self, server: ServerId, key: &Key) {
        let mut trail = &self.trail;
        while let Some(level) = trail {
            let location = Location { server, key: Arc::from(&key[..]) };
            level.taken.borrow_mut().push(location);
            trail = &level.outer;
        }
    }

    /// Where this traced context's write was taken, or may have been.
    pub(super) fn written(&self) -> Vec<Location> {
        self.trail.as_ref().map(|trail| trail.taken.borrow().clone()).unwrap_or_default()
    }
}
