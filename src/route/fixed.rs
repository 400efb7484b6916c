//! `route.miss` and `route.reject`: answers that need no server.

use std::rc::Rc;

use super::{Answer, Context, Invalidation, Node, Route};
use crate::protocol::{Command, Key, Reply, Request, Status};

/// Acts like a cache that keeps nothing.
pub struct Miss;

/// Fails every command with a message of one line.
pub struct Reject(pub String);

impl Reject {
    /// For a request that no branch takes.
    pub fn no_route() -> Self {
        Self("no route".into())
    }
}

impl Route for Miss {
    fn describe(&self) -> String {
        "miss".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        Vec::new()
    }

    fn call<'a>(&'a self, request: &'a Request, _: &'a Context) -> Answer<'a> {
        let stores = request.command.stores() && request.command != Command::Cas;
        Box::pin(async move { Reply::new(if stores { Status::NotStored } else { Status::Miss }) })
    }
}

impl Route for Reject {
    fn describe(&self) -> String {
        format!("reject {:?}", self.0)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        Vec::new()
    }

    fn call<'a>(&'a self, _: &'a Request, _: &'a Context) -> Answer<'a> {
        Box::pin(async { Reply::refused(&self.0, false) })
    }

    fn invalidate<'a>(&'a self, _: &'a Key, _: &'a Invalidation, _: &'a Context) -> Answer<'a> {
        Box::pin(async { Reply::refused(&self.0, false) })
    }
}
