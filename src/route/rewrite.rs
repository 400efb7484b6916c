//! `route.rewrite`: changes the key of every command. Replies carry the client's own key.

use std::rc::Rc;

use super::{Answer, Context, Explanation, Node, Route, unlabelled};
use crate::logging::printable;
use crate::protocol::{Key, Request};

pub struct Rewrite {
    pub child: Rc<Node>,
    pub strip: Vec<u8>,
    pub prepend: Vec<u8>,
}

impl Rewrite {
    fn rewritten(&self, request: &Request) -> Request {
        let rest = request.key.strip_prefix(&self.strip[..]).unwrap_or(&request.key);
        request.with_key(Key::concat(&[&self.prepend, rest]))
    }
}

impl Route for Rewrite {
    fn describe(&self) -> String {
        format!(
            "rewrite strip=\"{}\" prepend=\"{}\"",
            printable(&self.strip),
            printable(&self.prepend)
        )
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async { self.child.call(&self.rewritten(request), context).await })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let rewritten = self.rewritten(request);
        explanation.remark(&format!("as {}", printable(&rewritten.key)));
        self.child.explain(&rewritten, explanation);
    }
}
