//! `route.warm` with a `percent`: that share of the keys has moved to the new route.
//!
//! The other keys are warmed the other way round. So each write invalidates the route that did not
//! take it, and `percent` can go up or down, on one proxy after another, without a stale value.

use std::rc::Rc;
use std::sync::Weak;

use super::shadow::is_in_share;
use super::warm::Warm;
use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Outlook, Plan, Route, Traits, Walk,
};
use crate::protocol::{Key, Reply, Request};

pub struct Steps {
    percent: f64,
    forward: Warm,
    back: Warm,
}

impl Steps {
    pub fn new(forward: Warm, percent: f64) -> Self {
        let (new, old) = (forward.old.clone(), forward.new.clone());
        Self {
            percent,
            forward,
            back: Warm { new, old, old_in_use: Weak::new(), is_former: false },
        }
    }

    fn pick(&self, key: &Key) -> &Warm {
        if is_in_share(key, self.percent) { &self.forward } else { &self.back }
    }
}

impl Route for Steps {
    fn describe(&self) -> String {
        format!("warm percent={}", self.percent)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        self.forward.branches()
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        self.pick(&request.key).plan(this, request, walk)
    }

    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        self.pick(&request.key).outlook(request, origin)
    }

    fn accepts(&self, reply: &Reply) -> bool {
        self.forward.accepts(reply)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        self.pick(&request.key).call(request, context)
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        self.pick(key).invalidate(key, how, context)
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        self.pick(&request.key).explain(request, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        self.forward.traits(traits);
    }
}
