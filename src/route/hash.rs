//! `route.hash`: a placement picks the child, for every command.

use std::rc::Rc;

use super::{Answer, Context, Explanation, Node, Plan, Route, Walk, broadcast, unlabelled};
use crate::pool::placement::{Placement, Scheme};
use crate::protocol::Request;

pub struct Hash {
    pub children: Vec<Rc<Node>>,
    pub scheme: Scheme,
    pub placement: Placement,
}

impl Hash {
    #[inline]
    fn pick(&self, request: &Request) -> &Rc<Node> {
        &self.children[self.placement.first(&request.key, request.key.hash())]
    }

    /// A namespace's keys are spread over the children, so each must hear of its drop.
    #[inline]
    fn is_for_all(&self, request: &Request) -> bool {
        request.is_drop() && self.children.iter().any(|child| child.traits.drops_namespaces)
    }
}

impl Route for Hash {
    fn describe(&self) -> String {
        format!("hash {}", self.scheme)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled(&self.children)
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        match self.is_for_all(request) {
            true => Plan::call(this),
            false => self.pick(request).plan(request, walk),
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        match self.is_for_all(request) {
            true => Box::pin(broadcast(self.branches(), request, context)),
            false => Box::pin(self.pick(request).call(request, context)),
        }
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        self.pick(request).explain(request, explanation);
    }
}
