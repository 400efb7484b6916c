//! The walk down the tree that sends nothing, and finds the plain path if there is one.

use std::rc::Rc;
use std::sync::Arc;

use super::{Leaf, MAX_DEPTH, Node, Origin};
use crate::clock::Time;
use crate::meter::Meter;
use crate::protocol::{Reply, Request};

pub enum Plan {
    /// Send it to this server. If that does not settle it, call `fallback` with the reply.
    Send {
        leaf: Rc<Leaf>,
        fallback: Rc<Node>,
        on_miss: bool,
    },
    /// The reply is in the walk.
    Answered,
    Call(Called),
}

/// A route that is to be called, with the routes above it. Those are counted only once the call
/// is certain, since one of them may still take it over and would then count them all again.
pub struct Called {
    pub route: Rc<Node>,
    above: Option<Box<Called>>,
}

impl Called {
    fn pass(&mut self, node: &Rc<Node>) {
        if !Rc::ptr_eq(&self.route, node) {
            self.above = Some(Box::new(Self { route: node.clone(), above: self.above.take() }));
        }
    }

    /// Counts the request at the routes above, and returns the one to call.
    pub fn commit(self) -> Rc<Node> {
        let above = std::iter::successors(self.above.as_deref(), |it| it.above.as_deref());
        above.for_each(|it| it.route.requests.add(1));
        self.route
    }
}

/// What a plan is made for, and what it gathers on the way.
pub struct Walk<'a> {
    pub origin: &'a Rc<Origin>,
    pub now: Time,
    pub meter: Option<Rc<Arc<Meter>>>,
    /// A near copy, kept here so that `Plan` stays small and a hit allocates nothing.
    pub reply: Option<Reply>,
    depth: usize,
}

impl<'a> Walk<'a> {
    #[inline]
    pub fn new(origin: &'a Rc<Origin>, now: Time) -> Self {
        Self { origin, now, meter: None, reply: None, depth: 0 }
    }
}

impl Plan {
    pub fn call(route: &Rc<Node>) -> Self {
        Self::Call(Called { route: route.clone(), above: None })
    }

    /// Makes `guard` the route that is called if the plain path is closed or fails.
    #[inline]
    pub(super) fn under(self, guard: &Rc<Node>, also_on_miss: bool) -> Self {
        match self {
            Self::Send { leaf, on_miss, .. } => {
                Self::Send { leaf, fallback: guard.clone(), on_miss: on_miss || also_on_miss }
            }
            Self::Answered => Self::Answered,
            Self::Call(_) => Self::call(guard),
        }
    }

    /// The same for a guard with other children, which get their turn if a function has failed.
    #[inline]
    pub(super) fn first_of(
        self,
        guard: &Rc<Node>,
        also_on_miss: bool,
        walk: &mut Walk<'_>,
    ) -> Self {
        match self {
            Self::Answered if walk.reply.take_if(|reply| reply.is_failed()).is_some() => {
                Self::call(guard)
            }
            plan => plan.under(guard, also_on_miss),
        }
    }
}

impl Node {
    #[inline]
    pub fn plan(self: &Rc<Self>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        walk.depth += 1;
        if walk.depth > MAX_DEPTH {
            return Plan::call(self);
        }
        let mut plan = self.route.plan(self, request, walk);
        match &mut plan {
            Plan::Call(called) => called.pass(self),
            _ => self.requests.add(1),
        }
        plan
    }
}
