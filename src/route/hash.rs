//! `route.hash`: a placement picks the child, for every command.

use std::rc::Rc;

use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Plan, Route, Walk, fan_out,
    unlabelled,
};
use crate::pool::placement::{Placement, Scheme};
use crate::protocol::{Command, Key, Request};

pub struct Hash {
    pub children: Vec<Rc<Node>>,
    pub scheme: Scheme,
    pub placement: Placement,
}

impl Hash {
    #[inline]
    fn pick(&self, key: &Key) -> &Rc<Node> {
        &self.children[self.placement.first(key, key.hash())]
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
            false => self.pick(&request.key).plan(request, walk),
        }
    }

    fn choice(&self, request: &Request, _: &Origin) -> Option<&Rc<Node>> {
        (!self.is_for_all(request)).then(|| self.pick(&request.key))
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        match self.is_for_all(request) {
            true => Box::pin(fan_out(&self.children, |child| child.call(request, context))),
            false => Box::pin(self.pick(&request.key).call(request, context)),
        }
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        match self.is_for_all(&Request::new(Command::Delete, key.clone())) {
            true => Box::pin(fan_out(&self.children, |child| child.invalidate(key, how, context))),
            false => Box::pin(self.pick(key).invalidate(key, how, context)),
        }
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        self.pick(&request.key).explain(request, explanation);
    }
}
