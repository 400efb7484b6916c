//! `route.shadow`: every command on a stable share of keys is also sent to a copy, whose reply
//! nobody waits for.

use std::cell::Cell;
use std::rc::Rc;

use super::inspection::Role;
use super::{Answer, Context, Explanation, Invalidation, Node, Plan, Route, Walk};
use crate::buffer;
use crate::meter::Event;
use crate::protocol::{Command, Key, Request};

/// Per worker. Past either, a slow copy loses requests rather than costing memory.
const MOST_REQUESTS: usize = 4096;
const MOST_BYTES: usize = 8 << 20;

pub struct Shadow {
    pub main: Rc<Node>,
    pub copy: Rc<Node>,
    pub percent: f64,
    /// Requests and bytes on their way to the copy.
    pub in_flight: Rc<Cell<(usize, usize)>>,
}

/// Whether the key is among so many percent of all keys. A larger share has all of a smaller one.
#[inline]
pub(super) fn is_in_share(key: &Key, percent: f64) -> bool {
    // Mixed again, or the share would fall on a few of a pool's servers.
    let point = key.hash().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    (point as f64) < percent / 100.0 * 2f64.powi(32)
}

impl Shadow {
    #[inline]
    fn mirrors(&self, request: &Request) -> bool {
        is_in_share(&request.key, self.percent)
    }

    /// With `how`, the request is a delete that stands for that invalidation.
    fn mirror(&self, request: &Request, how: Option<Invalidation>, context: &Context) {
        let ((requests, bytes), len) = (self.in_flight.get(), request.value.len());
        if requests >= MOST_REQUESTS || bytes >= MOST_BYTES || buffer::is_short() {
            return context.count(Event::ShadowDropped);
        }
        self.in_flight.set((requests + 1, bytes + len));
        let (copy, in_flight) = (self.copy.clone(), self.in_flight.clone());
        let (request, context) = (request.clone(), context.detached());
        tokio::task::spawn_local(async move {
            match how {
                Some(how) => copy.invalidate(&request.key, &how, &context).await,
                None => copy.call(&request, &context).await,
            };
            in_flight.update(|(requests, bytes)| (requests - 1, bytes - len));
        });
    }
}

impl Route for Shadow {
    fn describe(&self) -> String {
        format!("shadow percent={}", self.percent)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        vec![(String::new(), &self.main), ("copy".into(), &self.copy)]
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if self.mirrors(request) { Plan::call(this) } else { self.main.plan(request, walk) }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        if self.mirrors(request) {
            self.mirror(request, None, context);
        }
        Box::pin(self.main.call(request, context))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let delete = Request::new(Command::Delete, key.clone());
        if self.mirrors(&delete) {
            // The copy may be where the write went. It was not passed over, so it owes nothing.
            self.mirror(&delete, Some(Invalidation { passed_over: false, ..how.clone() }), context);
        }
        Box::pin(self.main.invalidate(key, how, context))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        explanation.remark(if self.mirrors(request) { "(mirrored)" } else { "(not mirrored)" });
        self.main.explain(request, explanation);
        if self.mirrors(request) {
            explanation.down(Role::Shadow, &self.copy, request);
        }
    }
}
