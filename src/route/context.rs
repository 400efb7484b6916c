//! What travels down the tree with a request that has left the plain path.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::overlap::Held;
use super::{Leaf, MAX_DEPTH, Node};
use crate::clock::Time;
use crate::meter::Meter;
use crate::pool::{Health, Holder};
use crate::protocol::{Command, Key, Reply, Request};

/// Stops a script that sends without end, or a tree that fans out at every level.
const MOST_CALLS: u32 = 100_000;

/// The client connection that a request came from.
#[derive(Default)]
pub struct Origin {
    /// Unique in the process.
    pub client: u64,
    pub listener: Arc<str>,
    /// The pool that the listener is tied to, if any.
    pub pool: Option<Arc<str>>,
}

/// The part that all branches of one request share.
pub struct Journey {
    pub origin: Rc<Origin>,
    /// When the client's command, with all its keys, came in.
    pub started: Time,
    pub meter: Cell<Option<Rc<Arc<Meter>>>>,
    /// The client's request was admitted before, and its reply dropped for lack of room.
    pub is_repeat: Cell<bool>,
    /// A function has sent a write, so it must not run again.
    pub is_final: Cell<bool>,
    /// A lease is deciding whether this client recomputes, so no other may share its answer.
    pub(super) contends: Cell<bool>,
    /// What the plain path already got from a server, which is not to be asked twice.
    replay: RefCell<Option<(Rc<Leaf>, Request, Reply)>>,
    calls: Cell<u32>,
}

/// The servers, and their names for the key, that took a write.
#[derive(Default)]
pub struct Trail {
    taken: RefCell<Vec<Holder>>,
    outer: Option<Rc<Trail>>,
}

/// Marks a delete whose purpose is that no read through a route finds an older value.
pub struct Invalidation {
    /// Those that hold the newer value, and so are spared.
    pub written: Vec<Holder>,
    /// The route was passed over: log the key rather than send, with `written` as its stand-ins.
    pub passed_over: bool,
}

#[derive(Clone)]
pub struct Context {
    pub journey: Rc<Journey>,
    pub invalidation: Option<Rc<Invalidation>>,
    /// Counts the sends of a function and of all functions below it, which share one limit.
    pub sends: Option<Rc<Cell<usize>>>,
    pub(super) held: Held,
    /// A route is asking for itself, and no lease or near copy is to answer it.
    pub(super) is_aside: bool,
    trail: Option<Rc<Trail>>,
    depth: usize,
}

impl Context {
    pub fn new(origin: Rc<Origin>, started: Time) -> Self {
        let journey = Journey {
            origin,
            started,
            meter: Cell::default(),
            is_repeat: Cell::default(),
            is_final: Cell::default(),
            contends: Cell::default(),
            replay: RefCell::default(),
            calls: Cell::default(),
        };
        let journey = Rc::new(journey);
        Self {
            journey,
            invalidation: None,
            sends: None,
            held: Held::default(),
            is_aside: false,
            trail: None,
            depth: 0,
        }
    }

    /// For work that is no part of the client's answer.
    pub fn detached(&self) -> Self {
        Self {
            depth: self.depth,
            sends: self.sends.clone(),
            ..Self::new(self.journey.origin.clone(), self.journey.started)
        }
    }

    pub fn replay(&self, leaf: Rc<Leaf>, request: Request, reply: Reply) {
        self.journey.replay.replace(Some((leaf, request, reply)));
    }

    pub(super) fn is_replaying(&self) -> bool {
        self.journey.replay.borrow().is_some()
    }

    pub(super) fn replayed(&self, leaf: &Leaf, request: &Request) -> Option<Reply> {
        let mut replay = self.journey.replay.borrow_mut();
        let same = replay.take_if(|(asked, sent, _)| {
            std::ptr::eq(&**asked, leaf)
                && sent.command == request.command
                && sent.key == request.key
        });
        same.map(|(.., reply)| reply)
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

    /// For a route's own records, which are not the client's write.
    pub(super) fn aside(&self) -> Self {
        Self { trail: None, invalidation: None, is_aside: true, ..self.clone() }
    }

    pub(super) fn note_taken(&self, server: &Arc<Health>, key: &Key) {
        let mut trail = &self.trail;
        while let Some(level) = trail {
            let holder = Holder { server: Arc::downgrade(server), key: Arc::from(&key[..]) };
            level.taken.borrow_mut().push(holder);
            trail = &level.outer;
        }
    }

    /// Whether any server took this traced context's write, or may have.
    pub(super) fn was_taken(&self) -> bool {
        self.trail.as_ref().is_some_and(|trail| !trail.taken.borrow().is_empty())
    }

    /// Removes the key from the route, except where this traced context's write put it.
    /// A server that cannot be reached owes the delete, so this cannot fail.
    pub(super) async fn invalidate(&self, route: &Node, key: &Key) -> Reply {
        self.send_invalidation(route, key, false).await
    }

    /// Makes the route's servers owe the key, without waiting on any of them. With `stand_ins`,
    /// those that took the write give up their copies when the route's servers are back.
    pub(super) async fn pass_over(&self, route: &Node, key: &Key, stand_ins: bool) {
        let context = if stand_ins { self } else { &self.tracing() };
        context.send_invalidation(route, key, true).await;
    }

    async fn send_invalidation(&self, route: &Node, key: &Key, passed_over: bool) -> Reply {
        let written = self.trail.as_ref().map(|trail| trail.taken.borrow().clone());
        let invalidation = Invalidation { written: written.unwrap_or_default(), passed_over };
        let context = Self { invalidation: Some(Rc::new(invalidation)), ..self.aside() };
        route.call(&Request::new(Command::Delete, key.clone()), &context).await
    }
}
