//! `route.failover`: the first child that can answer.
//!
//! - Reads, `set`, `touch` and `delete` go on to the next child after any failure.
//! - A conditional command goes on only if it cannot have reached a server.
//! - A write that a stand-in took is owed by the children passed over. When their servers are
//!   back, the stand-in gives its copy up.
//! - With `only_if_down`, nothing goes on but from a server that was already down.
//! - With `on_miss`, reads go on after a miss too, so writes invalidate the later children.

use std::rc::Rc;

use futures_util::future::join_all;

use super::inspection::Role;
use super::{Answer, Context, Explanation, Invalidation, Node, Plan, Route, Walk, unlabelled};
use crate::meter::Event;
use crate::protocol::{Cause, Command, Key, Reply, Request};

pub struct Failover {
    children: Vec<Rc<Node>>,
    on_miss: bool,
    only_if_down: bool,
    /// Also where a key can move between servers, or a stand-in makes copies of its own, so that
    /// no log could name all that hold it.
    invalidates_later: bool,
}

impl Failover {
    pub fn new(children: Vec<Rc<Node>>, on_miss: bool, only_if_down: bool) -> Self {
        let moves = |child: &Rc<Node>| child.traits.drops_namespaces || child.traits.scripted;
        let untracked =
            children.iter().any(moves) || children.iter().skip(1).any(|child| child.traits.fills);
        Self { invalidates_later: on_miss || untracked, children, on_miss, only_if_down }
    }

    async fn ask(&self, request: &Request, context: &Context) -> (usize, Reply) {
        let goes_on = |it: &Reply| !self.only_if_down || (it.failed_by(Cause::Down) && !it.sent);
        in_turn(&self.children, goes_on, request, context).await
    }

    async fn write(&self, request: &Request, context: &Context) -> Reply {
        // A write that is late, and then fails, could not be given to a stand-in any more.
        let context = &context.tracing().seated(None);
        let (index, mut reply) = self.ask(request, context).await;
        // A write that failed may still have left its value at a stand-in.
        let left_behind = index > 0 && reply.is_failed() && !context.written().is_empty();
        if !request.outdates(&reply) && !left_behind {
            return reply;
        }
        for child in &self.children[..index] {
            context.pass_over(child, &request.key, true).await;
        }
        if self.invalidates_later {
            let later = self.children[index + 1..].iter();
            let removals =
                join_all(later.map(|child| context.invalidate(child, &request.key))).await;
            if self.on_miss && request.command == Command::Delete && reply.is_miss() {
                reply = removals.into_iter().find(Reply::is_ok).unwrap_or(reply);
            }
        }
        reply
    }
}

/// Tries the routes in turn for as long as that is safe. Returns the last one's index and reply.
pub(super) async fn first_answer(
    routes: impl IntoIterator<Item = &Rc<Node>>,
    request: &Request,
    context: &Context,
) -> (usize, Reply) {
    in_turn(routes, |_| true, request, context).await
}

/// The same, but stops at a failure that `goes_on` turns down.
async fn in_turn(
    routes: impl IntoIterator<Item = &Rc<Node>>,
    goes_on: impl Fn(&Reply) -> bool,
    request: &Request,
    context: &Context,
) -> (usize, Reply) {
    let mut last = (0, Reply::miss());
    for (index, route) in routes.into_iter().enumerate() {
        if index > 0 {
            context.count(Event::Failover);
        }
        let sent = last.1.sent;
        last = (index, route.call(request, context).await);
        // The server has answered if only the proxy's memory is lacking.
        let is_answered = !last.1.is_failed() || last.1.cause == Cause::Memory;
        if is_answered || (last.1.sent && !request.is_repeatable()) || !goes_on(&last.1) {
            last.1.sent |= sent && last.1.is_failed();
            break;
        }
        last.1.sent |= sent;
    }
    last
}

impl Route for Failover {
    fn describe(&self) -> String {
        let on_miss = if self.on_miss { " on_miss" } else { "" };
        format!("failover{on_miss}{}", if self.only_if_down { " only_if_down" } else { "" })
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled(&self.children)
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if self.invalidates_later && !request.is_read() {
            return Plan::call(this);
        }
        self.children[0].plan(request, walk).first_of(this, self.on_miss, walk)
    }

    fn accepts(&self, reply: &Reply) -> bool {
        !reply.is_miss()
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        if !request.is_read() {
            return Box::pin(self.write(request, context));
        }
        Box::pin(async move {
            let (mut index, mut reply) = self.ask(request, context).await;
            while self.on_miss && reply.is_miss() && index + 1 < self.children.len() {
                index += 1;
                let further = self.children[index].call(request, context).await;
                reply = if further.is_failed() { reply } else { further };
            }
            reply
        })
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async {
            let replies = join_all(self.children.iter().map(|it| it.invalidate(key, how, context)));
            // As for a write, one child that answers is enough.
            let best = replies.await.into_iter().max_by_key(|it| (it.is_ok(), !it.is_failed()));
            best.unwrap_or_else(Reply::miss)
        })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        self.children[0].explain(request, explanation);
        self.children[1..].iter().for_each(|child| explanation.down(Role::StandIn, child, request));
    }

    fn traits(&self, traits: &mut super::Traits) {
        (traits.joins, traits.tracks_stand_ins) = (true, !self.invalidates_later);
    }
}
