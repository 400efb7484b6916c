//! Removes near copies when their key is written, whichever branch of the tree takes the write.

use std::rc::Rc;

use super::Copies;
use crate::protocol::{Reply, Request};
use crate::route::overlap::Scope;
use crate::route::{Answer, Context, Node, Plan, Route, Walk, unlabelled};

/// Sends a write, having made sure that none of the copies outlives it.
pub async fn write_through(
    copies: &[Copies],
    child: &Node,
    request: &Request,
    context: &Context,
) -> Reply {
    let write = Scope::Near.write(&request.key, context).await;
    copies.iter().for_each(|copies| copies.remove(&request.key));
    let reply = child.call(request, &write.context).await;
    if child.traits.scripted {
        // The function may have read the key through a near route before it wrote.
        copies.iter().for_each(|copies| copies.remove(&request.key));
    }
    reply
}

/// The root of a tree in which a write can go around the `near` route that reads go through.
pub struct Watch {
    pub child: Rc<Node>,
    pub copies: Vec<Copies>,
}

impl Route for Watch {
    fn describe(&self) -> String {
        "near invalidation".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if request.is_read() { self.child.plan(request, walk) } else { Plan::call(this) }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        match request.is_read() {
            true => Box::pin(self.child.call(request, context)),
            false => Box::pin(write_through(&self.copies, &self.child, request, context)),
        }
    }
}
