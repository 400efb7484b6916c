//! `route.rewrite`: changes the key of every command. Replies carry the client's own key.

use std::rc::Rc;

use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Outlook, Plan, Route, Traits, Walk,
    unlabelled,
};
use crate::logging::printable;
use crate::pool::placement::after_routing_prefix;
use crate::protocol::{Key, Request};

pub struct Rewrite {
    pub child: Rc<Node>,
    pub strip_routing_prefix: bool,
    pub strip: Vec<u8>,
    pub prepend: Vec<u8>,
}

impl Rewrite {
    fn key(&self, key: &Key) -> Key {
        let key = after_routing_prefix(key).filter(|_| self.strip_routing_prefix).unwrap_or(key);
        Key::concat(&[&self.prepend, key.strip_prefix(&self.strip[..]).unwrap_or(key)])
    }

    fn rewritten(&self, request: &Request) -> Request {
        request.with_key(self.key(&request.key))
    }
}

impl Route for Rewrite {
    fn describe(&self) -> String {
        format!(
            "rewrite{} strip=\"{}\" prepend=\"{}\"",
            if self.strip_routing_prefix { " strip_routing_prefix" } else { "" },
            printable(&self.strip),
            printable(&self.prepend)
        )
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        self.child.plan_changed(this, self.rewritten(request), walk)
    }

    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        self.child.route.outlook(&self.rewritten(request), origin)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async { self.child.call(&self.rewritten(request), context).await })
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async { self.child.invalidate(&self.key(key), how, context).await })
    }

    fn prefixes(&self) -> (Vec<&[u8]>, Vec<&[u8]>) {
        (Vec::new(), vec![&self.strip])
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let rewritten = self.rewritten(request);
        explanation.rename(&rewritten.key);
        self.child.explain(&rewritten, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.renames = true;
    }
}
