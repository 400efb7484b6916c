//! Invalidating a key: making sure that no read through a route finds an older value.
//!
//! The route that took a write elsewhere begins it. Each route below passes it on to wherever it
//! could read the key, under the name that it would read it by.

use super::{Context, Node, calls};
use crate::pool::Location;
use crate::protocol::{Key, Reply};

#[derive(Clone)]
pub struct Invalidation {
    /// Where the newer value lies. Those places are spared.
    pub written: Vec<Location>,
    /// The route was passed over: log the key rather than send, with `written` as its stand-ins.
    pub passed_over: bool,
}

impl Node {
    /// The reply is that of a `delete`. A server that cannot be reached owes the key, so the key is
    /// invalidated even if the reply is a failure.
    pub async fn invalidate(&self, key: &Key, how: &Invalidation, context: &Context) -> Reply {
        let Some(context) = context.descend() else { return super::too_deep() };
        self.requests.add(1);
        if how.passed_over {
            self.outdate_errands(key, &context);
        } else if self.has_errands(key, context.proxy()) {
            Box::pin(self.wait_for_errands(key, &context)).await;
        }
        let answer = self.route.invalidate(key, how, &context);
        let _charge = calls::charge_for(&answer);
        let reply = answer.await;
        context.proxy().changes.note(key);
        reply
    }
}

impl Context {
    /// Removes the key from the route, except where this traced context's write put it.
    pub(super) async fn invalidate(&self, route: &Node, key: &Key) -> Reply {
        let how = Invalidation { written: self.written(), passed_over: false };
        route.invalidate(key, &how, &self.aside()).await
    }

    /// Makes the route's servers owe the key, without waiting on any of them. With `stand_ins`,
    /// those that took the write give up their copies when the route's servers are back.
    pub(super) async fn pass_over(&self, route: &Node, key: &Key, stand_ins: bool) {
        let written = if stand_ins { self.written() } else { Vec::new() };
        route.invalidate(key, &Invalidation { written, passed_over: true }, &self.aside()).await;
    }
}
