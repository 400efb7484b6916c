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
use super::recheck;
use super::warm::{copy_of, fill, read_for_copy};
use super::{
    Answer, Context, Explanation, Invalidation, Node, Plan, Route, Traits, Walk, fan_out,
    unlabelled,
};
use crate::meter::Event;
use crate::protocol::{Command, Effect, Key, Reply, Request, Status};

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
        let needs_authority = request.wants_token && request.command.touches();
        if self.repair && (request.effect() == Effect::Conditional || needs_authority) {
            // So that the authority decides on the item, even if it alone has lost it.
            self.read(copies, &Request::new(Command::Gets, request.key.clone()), &context.aside())
                .await;
        }
        let write = Scope::Replicas.write(&request.key, context).await;
        let (context, began) = (&write.context.tracing(), context.now());
        let (reply, written) = match request.effect() {
            Effect::Conditional => decide(copies, request, context).await,
            _ => overwrite(copies, request, context).await,
        };
        if self.repair {
            recheck::after_delete(copies, request, began, context).await;
        }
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
                if repaired.reply.is_ok() {
                    return repaired.reply;
                }
            }
        }
        reply
    }
}

pub(super) async fn invalidate(
    copies: &[&Rc<Node>],
    key: &Key,
    how: &Invalidation,
    context: &Context,
) -> Reply {
    let write = Scope::Replicas.write(key, context).await;
    fan_out(copies.iter().copied(), |copy| copy.invalidate(key, how, &write.context)).await
}

/// Whether a copy that gave this reply to a `set`, `touch` or `delete` now has its effect.
fn took(reply: &Reply) -> bool {
    matches!(reply.status, Status::Ok | Status::Miss)
}

fn count(reply: &Reply, context: &Context) -> bool {
    context.count(if took(reply) { Event::ReplicaWrite } else { Event::ReplicaWriteFailed });
    took(reply)
}

/// Sends to every copy. Returns a real reply, and how many copies took the write.
async fn overwrite(
    copies: &[&Rc<Node>],
    request: &Request,
    context: &Context,
) -> (Reply, Option<usize>) {
    let replies = join_all(copies.iter().map(|copy| copy.call(request, context))).await;
    let written = replies.iter().filter(|reply| count(reply, context)).count();
    let sent = replies.iter().any(|reply| reply.sent);
    if !replies.iter().all(Reply::is_failed) {
        for (copy, _) in copies.iter().zip(&replies).filter(|(_, reply)| !took(reply)) {
            context.pass_over(copy, &request.key, false).await;
        }
    }
    // A token is good only at the authority; otherwise any copy that had the item speaks for all.
    let wants_token = request.wants_token && request.command != Command::Delete;
    let rank = |it: &Reply| (it.is_failed(), !took(it), !wants_token && !it.is_ok());
    // Of copies that share a server, any may be the one that gets the right to recompute.
    let won = replies.iter().any(|reply| reply.won);
    let reply = replies.into_iter().min_by_key(rank).unwrap_or_default();
    (
        Reply { sent, won, already_won: reply.already_won && !won, ..reply },
        (written > 0).then_some(written),
    )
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
        context.count(Event::ReplicaWriteFailed);
        context.pass_over(copy, &request.key, false).await;
    }
    context.count(Event::ReplicaWrite);
    let others = &copies[authority + 1..];
    let copyable =
        reply.is_ok() && !others.is_empty() && (request.command.stores() || request.counts());
    let permit = Scope::Replicas.permit(&request.key, context).filter(|_| copyable);
    let mut item = None;
    if let Some(permit) = &permit {
        let found = copies[authority].call(&read_for_copy(&request.key), &context.aside()).await;
        let set = copy_of(Command::Set, &request.key, &found, context);
        item = (set.or_else(|| as_written(request, &found)))
            .and_then(|set| Some((set, permit.commit(context)?)));
    }
    let align = async |copy: &&Rc<Node>| {
        let Some((set, commit)) = &item else {
            // A copy outdates nothing, and another of the copies may be its very source.
            if context.begun.is_copy() {
                return true;
            }
            return count(&context.invalidate(copy, &request.key).await, context);
        };
        let reply = copy.call(set, &commit.context).await;
        if !reply.is_ok() {
            context.pass_over(copy, &request.key, false).await;
        }
        count(&reply, context)
    };
    let aligned = join_all(others.iter().map(align)).await.into_iter().filter(|&took| took).count();
    let written = reply.is_ok().then_some(1 + aligned);
    (reply, written)
}

/// The `set` for an item whose server tells no TTL, if the request has stored that very item.
fn as_written(request: &Request, found: &Reply) -> Option<Request> {
    let Request { key, value, flags, ttl, .. } = request.clone();
    let is_whole = matches!(request.command, Command::Add | Command::Replace | Command::Cas);
    (is_whole && found.lacks_ttl && found.value.as_ref() == Some(&value))
        .then(|| Request::store(Command::Set, key, value, flags, ttl))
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

    fn accepts(&self, reply: &Reply) -> bool {
        !reply.is_miss()
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async { self.rules.call(&Vec::from_iter(&self.copies), request, context).await })
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async { invalidate(&Vec::from_iter(&self.copies), key, how, context).await })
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
        traits.reads_by_zone |= self.rules.zone.is_some();
        traits.joins = true;
    }
}
