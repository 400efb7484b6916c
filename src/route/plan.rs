//! The walk down the tree that sends nothing, and finds the plain path if there is one.
//!
//! A route can do two things to a request that stays on the plain path: change it, with
//! [`Node::plan_changed`], and look at its reply, with [`Plan::checked_by`].

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Answer, Context, Leaf, MAX_DEPTH, Node, Origin, WorkerState};
use crate::buffer::Charge;
use crate::clock::Time;
use crate::meter::{Counter, Meter};
use crate::protocol::{Reply, Request};

/// How many unused [`Terms`] a worker keeps.
const MOST_SPARES: usize = 1024;

pub enum Plan {
    /// Send it to this server, on the walk's terms. If that does not settle it, call `fallback`
    /// with the client's own request and the reply.
    Send {
        leaf: Rc<Leaf>,
        fallback: Rc<Node>,
    },
    /// The reply is in the walk.
    Answered,
    Call(Called),
}

/// What routes ask of a request on the plain path. Most plans have none.
pub struct Terms {
    /// What the server gets in place of the client's request.
    pub request: Option<Request>,
    /// The routes that must accept the reply.
    checks: Vec<Rc<Node>>,
    _charge: Charge,
}

impl Default for Terms {
    fn default() -> Self {
        let _charge = Charge::new(size_of::<Self>() + size_of::<[Rc<Node>; 8]>());
        Self { request: None, checks: Vec::new(), _charge }
    }
}

impl Terms {
    /// Whether a reply that is no failure can still lead to a call.
    pub fn has_checks(&self) -> bool {
        !self.checks.is_empty()
    }

    pub fn accept(&self, reply: &Reply) -> bool {
        self.checks.iter().all(|node| node.route.accepts(reply))
    }
}

/// Terms that have served, so that a warm worker allocates none.
#[derive(Default)]
#[allow(clippy::vec_box)]
pub struct Spares(RefCell<Vec<Box<Terms>>>);

impl Spares {
    pub fn keep(&self, mut terms: Box<Terms>) {
        terms.request = None;
        terms.checks.clear();
        let mut spares = self.0.borrow_mut();
        if spares.len() < MOST_SPARES {
            spares.push(terms);
        }
    }
}

/// A route that is to be called, with the routes above it. Those are counted only once the call
/// is certain, since one of them may still take it over and would then count them all again.
pub struct Called {
    pub route: Rc<Node>,
    above: Option<Box<Passed>>,
}

struct Passed {
    requests: Arc<Counter>,
    above: Option<Box<Passed>>,
}

impl Called {
    #[inline(never)]
    fn pass(&mut self, requests: &Arc<Counter>) {
        self.above =
            Some(Box::new(Passed { requests: requests.clone(), above: self.above.take() }));
    }

    /// Counts the request at the routes above, and returns the one to call.
    pub fn commit(self) -> Rc<Node> {
        let above = std::iter::successors(self.above.as_deref(), |it| it.above.as_deref());
        above.for_each(|it| it.requests.add(1));
        self.route
    }
}

/// What a plan is made for, and what it gathers on the way.
pub struct Walk<'a> {
    pub worker: &'a WorkerState,
    pub origin: &'a Rc<Origin>,
    pub now: Time,
    pub meter: Option<Rc<Arc<Meter>>>,
    pub terms: Option<Box<Terms>>,
    /// A near copy, kept here so that `Plan` stays small and a hit allocates nothing.
    pub reply: Option<Reply>,
    /// How long the server may take before the fallback is called to hedge.
    pub hedge: Option<Duration>,
    /// The request has been let through its limits before.
    pub is_repeat: bool,
    depth: usize,
}

impl<'a> Walk<'a> {
    #[inline]
    pub fn new(worker: &'a WorkerState, origin: &'a Rc<Origin>, now: Time) -> Self {
        Self {
            worker,
            origin,
            now,
            meter: None,
            terms: None,
            reply: None,
            hedge: None,
            is_repeat: false,
            depth: 0,
        }
    }

    fn terms(&mut self) -> &mut Terms {
        let spares = &self.worker.spares;
        self.terms.get_or_insert_with(|| spares.0.borrow_mut().pop().unwrap_or_default())
    }
}

impl Plan {
    pub fn call(route: &Rc<Node>) -> Self {
        Self::Call(Called { route: route.clone(), above: None })
    }

    /// Makes `guard` the route that is called if the plain path is closed or fails.
    #[inline]
    pub(super) fn under(self, guard: &Rc<Node>) -> Self {
        match self {
            Self::Send { leaf, .. } => Self::Send { leaf, fallback: guard.clone() },
            Self::Answered => Self::Answered,
            Self::Call(_) => Self::call(guard),
        }
    }

    /// The same for a guard that is also called if it does not accept the reply.
    pub(super) fn checked_by(self, guard: &Rc<Node>, walk: &mut Walk<'_>) -> Self {
        match self {
            Self::Send { .. } => walk.terms().checks.push(guard.clone()),
            _ if walk.reply.take_if(|reply| !guard.route.accepts(reply)).is_some() => {
                return Self::call(guard);
            }
            _ => {}
        }
        self.under(guard)
    }

    /// The same for a guard with other children, which get their turn if a function has failed.
    #[inline]
    pub(super) fn first_of(self, guard: &Rc<Node>, checks: bool, walk: &mut Walk<'_>) -> Self {
        match self {
            Self::Answered if walk.reply.take_if(|reply| reply.is_failed()).is_some() => {
                Self::call(guard)
            }
            plan if checks => plan.checked_by(guard, walk),
            plan => plan.under(guard),
        }
    }
}

/// The way to a child, with a count of its own, since other branches may lead there too.
pub struct Branch {
    pub child: Rc<Node>,
    pub requests: Arc<Counter>,
}

impl Branch {
    pub fn to(child: Rc<Node>) -> Self {
        Self { child, requests: Arc::default() }
    }

    #[inline]
    pub fn plan(&self, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let mut plan = self.child.plan(request, walk);
        match &mut plan {
            Plan::Call(called) => called.pass(&self.requests),
            _ => self.requests.add(1),
        }
        plan
    }

    pub fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        self.requests.add(u64::from(!context.is_replaying()));
        Box::pin(self.child.call(request, context))
    }
}

impl Node {
    #[inline(always)]
    pub fn plan(self: &Rc<Self>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        walk.depth += 1;
        if walk.depth > MAX_DEPTH || self.has_errands(&request.key, &walk.worker.proxy) {
            return Plan::call(self);
        }
        let mut plan = self.route.plan(self, request, walk);
        match &mut plan {
            Plan::Call(called) if Rc::ptr_eq(&called.route, self) => {}
            Plan::Call(called) => called.pass(&self.requests),
            _ => self.requests.add(1),
        }
        plan
    }

    /// Plans a request that `parent` has changed. Only the parent can make that change again, so
    /// it is the one to call.
    pub(super) fn plan_changed(
        self: &Rc<Self>,
        parent: &Rc<Node>,
        request: Request,
        walk: &mut Walk<'_>,
    ) -> Plan {
        let plan = self.plan(&request, walk);
        if matches!(plan, Plan::Send { .. }) {
            // A route further down has had the last word, if it changed the request again.
            walk.terms().request.get_or_insert(request);
        }
        plan.under(parent)
    }
}
