//! `route.ttl`: caps every expiry that a command sets. Other commands pass unchanged.

use std::rc::Rc;

use super::{Answer, Context, Node, Plan, Route, Walk, unlabelled};
use crate::clock::Clock;
use crate::protocol::{Request, Verb, exptime};

pub struct Ttl {
    pub child: Rc<Node>,
    pub max_seconds: u32,
}

impl Ttl {
    fn cap(&self, ttl: i32, clock: &Clock) -> i32 {
        let unix_seconds = || clock.unix_seconds();
        match exptime::remaining(ttl, unix_seconds) {
            Some(seconds) if seconds <= self.max_seconds => ttl,
            _ => exptime::from_remaining(Some(self.max_seconds), unix_seconds),
        }
    }

    /// The request as it must be sent, if that differs.
    fn capped(&self, request: &Request, clock: &Clock) -> Option<Request> {
        let meta = &request.meta;
        let sets_ttl = request.command.stores() || request.command.touches() || meta.has_any(b"Tx");
        let ttl = if sets_ttl { self.cap(request.ttl, clock) } else { request.ttl };
        let vivify_ttl =
            if meta.has(b'N') { self.cap(meta.vivify_ttl, clock) } else { meta.vivify_ttl };
        ((ttl, vivify_ttl) != (request.ttl, meta.vivify_ttl)).then(|| {
            let mut capped = Request { ttl, ..request.clone() };
            capped.meta.vivify_ttl = vivify_ttl;
            if matches!(meta.verb, Some(Verb::Set | Verb::Delete)) && sets_ttl {
                capped.meta.add(b'T');
            }
            capped
        })
    }
}

impl Route for Ttl {
    fn describe(&self) -> String {
        format!("ttl max={}s", self.max_seconds)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        match self.capped(request, &walk.worker.host().clock) {
            Some(capped) => self.child.plan_changed(this, capped, walk),
            None => self.child.plan(request, walk),
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async {
            let capped = self.capped(request, &context.host().clock);
            self.child.call(capped.as_ref().unwrap_or(request), context).await
        })
    }
}
