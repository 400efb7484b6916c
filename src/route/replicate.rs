//! Replication, behind both `route.replicate` and a pool's `replicas`.
//!
//! - Reads go to the first copy that is up, own zone first. With `repair`, a miss is looked up
//!   on the others and copied back.
//! - `set`, `touch` and `delete` go to every copy, and succeed if `min_writes` did.
//! - Conditional commands, and reads that hand out a token, go to the authority: the first copy
//!   that is up, in the configured order. The others then get its item, or lose theirs.
//! - A copy that missed a write owes the key.

use std::rc::Rc;

use futures_util::future::join_all;

use super::failover::first_answer;
use super::overlap::Scope;
use super::warm::{copy_of, fill, read_for_copy};
use super::{Answer, Context, Explanation, Node, Plan, Route, Traits, Walk, broadcast, unlabelled};
use crate::meter::Event;
use crate::protocol::{Command, Effect, Reply, Request, Status};

pub struct Rules {
    pub min_writes: usize,
    pub repair: bool,
    /// The proxy's own zone.
    pub zone: Option<Rc<str>>,
}

impl Rules {
    #[inline]
    fn prefers(&self, copy: &Node, request: &Request) -> bool {
        self.zone.is_some()
            && !request.wants_token
            && request.is_read()
            && copy.traits.zone == self.zone
    }

    /// The copies in the order that the request tries them.
    pub(super) fn order<'a>(
        &self,
        copies: &[&'a Rc<Node>],
        request: &Request,
    ) -> Vec<&'a Rc<Node>> {
        let mut order = copies.to_vec();
        order.sort_by_key(|copy| !self.prefers(copy, request));
        order
    }

    #[inline]
    pub(super) fn plan<'a>(
        &self,
        this: &Rc<Node>,
        copies: impl Iterator<Item = &'a Rc<Node>>,
        request: &Request,
        walk: &mut Walk<'_>,
    ) -> Plan {
        match copies.min_by_key(|copy| !self.prefers(copy, request)).filter(|_| request.is_read()) {
            Some(copy) => copy.plan(request, walk).first_of(this, self.repair, walk),
            None => Plan::call(this),
        }
    }

    pub(super) async fn call(
        &self,
        copies: &[&Rc<Node>],
        request: &Request,
        context: &Context,
    ) -> Reply {
        if request.is_read() {
            return self.read(copies, request, context).await;
        }
        if self.repair && request.effect() == Effect::Conditional {
            // So that the authority decides on the item, even if it alone has lost it.
            self.read(copies, &Request::new(Command::Gets, request.key.clone()), &context.aside())
                .await;
        }
        let write = Scope::Replicas.write(&request.key, context).await;
        let context = &write.context.tracing();
        let (reply, written) = match request.effect() {
            _ if context.invalidation.is_some() => {
                return broadcast(unlabelled(copies.iter().copied()), request, context).await;
            }
            Effect::Conditional => decide(copies, request, context).await,
            _ => overwrite(copies, request, context).await,
        };
        match written {
            Some(written) if written < self.min_writes.min(copies.len()) && !reply.is_failed() => {
                Reply::refused("fewer copies than min_writes took the write", true)
            }
            _ => reply,
        }
    }

    async fn read(&self, copies: &[&Rc<Node>], request: &Request, context: &Context) -> Reply {
        let order = self.order(copies, request);
        let (index, reply) = first_answer(order.iter().copied(), request, context).await;
        if self.repair && reply.is_miss() && request.is_lookup() {
            for source in &order[index + 1..] {
                let repaired = fill(Scope::Replicas, order[index], source, request, context).await;
                if repaired.is_ok() {
                    return repaired;
                }
            }
        }
        reply
    }
}

fn count(reply: &Reply) -> bool {
    if reply.is_failed() { Event::ReplicaWriteFailed } else { Event::ReplicaWrite }.count();
    !reply.is_failed()
}

/// Sends to every copy. Returns a real reply, and how many copies took the write.
async fn overwrite(
    copies: &[&Rc<Node>],
    request: &Request,
    context: &Context,
) -> (Reply, Option<usize>) {
    let mut replies = join_all(copies.iter().map(|copy| copy.call(request, context))).await;
    let written = replies.iter().filter(|reply| count(reply)).count();
    if written == 0 {
        let sent = replies.iter().any(|reply| reply.sent);
        return (Reply { sent, ..replies.swap_remove(0) }, None);
    }
    for (copy, reply) in copies.iter().zip(&replies) {
        if reply.is_failed() || reply.status == Status::Error {
            context.pass_over(copy, &request.key, false).await;
        }
    }
    // A token is good only at the authority; otherwise any copy that had the item speaks for all.
    let rank = |reply: &Reply| (reply.is_failed(), !request.wants_token && !reply.is_ok());
    (replies.into_iter().min_by_key(rank).unwrap_or_default(), Some(written))
}

/// Lets the authority decide, then brings the others in line.
async fn decide(
    copies: &[&Rc<Node>],
    request: &Request,
    context: &Context,
) -> (Reply, Option<usize>) {
    let (authority, reply) = first_answer(copies.iter().copied(), request, context).await;
    if !request.outdates(&reply) {
        return (reply, None);
    }
    for copy in &copies[..authority] {
        Event::ReplicaWriteFailed.count();
        context.pass_over(copy, &request.key, false).await;
    }
    Event::ReplicaWrite.count();
    let others = &copies[authority + 1..];
    let copyable =
        reply.is_ok() && !others.is_empty() && (request.command.stores() || request.counts());
    let ticket = Scope::Replicas.ticket(&request.key, context).filter(|_| copyable);
    let mut item = None;
    if let Some(ticket) = &ticket {
        let found = copies[authority].call(&read_for_copy(&request.key), context).await;
        item = copy_of(Command::Set, &request.key, &found)
            .and_then(|set| Some((set, ticket.commit(context)?)));
    }
    let align = async |copy: &&Rc<Node>| {
        let Some((set, commit)) = &item else {
            return count(&context.invalidate(copy, &request.key).await);
        };
        let reply = copy.call(set, &commit.context).await;
        if !reply.is_ok() {
            context.pass_over(copy, &request.key, false).await;
        }
        count(&reply)
    };
    let aligned = join_all(others.iter().map(align)).await.into_iter().filter(|&took| took).count();
    let written = reply.is_ok().then_some(1 + aligned);
    (reply, written)
}

pub struct Replicate {
    pub copies: Vec<Rc<Node>>,
    pub rules: Rules,
}

impl Route for Replicate {
    fn describe(&self) -> String {
        let Rules { min_writes, repair, .. } = self.rules;
        format!("replicate min_writes={min_writes}{}", if repair { " repair" } else { "" })
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled(&self.copies)
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        self.rules.plan(this, self.copies.iter(), request, walk)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async { self.rules.call(&Vec::from_iter(&self.copies), request, context).await })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        explanation.remark(match request.effect() {
            Effect::Read if !request.wants_token => "(first copy up)",
            Effect::Overwrite => "(every copy)",
            _ => "(the authority decides)",
        });
        for copy in self.rules.order(&Vec::from_iter(&self.copies), request) {
            copy.explain(request, explanation);
        }
    }

    fn traits(&self, traits: &mut Traits) {
        traits.fills |= self.rules.repair;
    }
}
