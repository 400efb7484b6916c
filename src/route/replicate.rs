//! Replication, behind both `route.replicate` and a pool's `replicas`.
//!
//! - Reads go to the first copy that is up, own zone first. With `repair`, a miss is looked up
//!   on the others and copied back.
//! - `set`, `touch` and `delete` go to every copy, and succeed if `min_writes` did.
//! - Conditional commands, and reads that hand out a token, go to the authority: the first copy
//!   that is up, in the configured order. The others then get its item, or lose theirs.
//! - A copy that missed a write owes the key.
//! - Unless `hedge` is off, a slow copy is read last, a late read is [hedged](super::hedge), and a
//!   write does not wait long for more than its [quorum](super::quorum).

use std::rc::Rc;

use futures_util::future::join_all;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::failover::first_answer;
use super::overlap::{Scope, writing};
use super::quorum::{self, took};
use super::warm::{copy_of, fill, read_for_copy};
use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Outlook, Plan, Route, Traits, Walk,
    fan_out, hedge, recheck, unlabelled,
};
use crate::meter::Event;
use crate::pool::Hedge;
use crate::protocol::{Command, Effect, Key, Reply, Request};

pub struct Rules {
    pub min_writes: usize,
    pub repair: bool,
    /// The proxy's own zone.
    pub zone: Option<Rc<str>>,
    pub hedge: Hedge,
    /// With `spread_reads`, a number that differs from proxy to proxy.
    pub spread: Option<u64>,
}

/// Whether any copy can answer it. Other requests go to the authority first.
#[inline]
fn is_plain(request: &Request) -> bool {
    request.is_read() && !request.wants_token
}

impl Rules {
    pub(super) fn reads_any_copy(&self) -> bool {
        self.zone.is_some() || self.spread.is_some() || self.hedge != Hedge::Off
    }

    /// A plain read tries the lowest first. Without an origin, no copy counts as slow.
    #[inline]
    fn rank(
        &self,
        (place, copy): (usize, &Node),
        request: &Request,
        origin: Option<&Origin>,
    ) -> (bool, bool, u64) {
        let origin = origin.filter(|_| self.hedge != Hedge::Off);
        let lot = |proxy| xxh3_64_with_seed(&place.to_le_bytes(), proxy ^ request.key.hash());
        (
            origin.is_some_and(|origin| copy.route.outlook(request, origin).is_slow),
            self.zone.is_some() && copy.traits.zone != self.zone,
            self.spread.map_or(0, lot),
        )
    }

    /// The copies in the order that the request tries them.
    pub(super) fn order<'a>(
        &self,
        copies: &[&'a Rc<Node>],
        request: &Request,
        origin: &Origin,
    ) -> Vec<&'a Rc<Node>> {
        if !is_plain(request) {
            return copies.to_vec();
        }
        // Ranked once, since another thread can change what is slow.
        let ranks = copies
            .iter()
            .enumerate()
            .map(|(it, copy)| (self.rank((it, copy), request, Some(origin)), *copy));
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_by_key(|(rank, _)| *rank);
        ranks.into_iter().map(|(_, copy)| copy).collect()
    }

    #[inline]
    pub(super) fn plan<'a>(
        &self,
        this: &Rc<Node>,
        mut copies: impl ExactSizeIterator<Item = &'a Rc<Node>>,
        request: &Request,
        walk: &mut Walk<'_>,
    ) -> Plan {
        let may_hedge = self.may_hedge(copies.len(), request);
        let origin = walk.worker.host().has_slow().then_some(&**walk.origin);
        let first = match is_plain(request) {
            true => (copies.enumerate())
                .min_by_key(|(place, copy)| self.rank((*place, copy), request, origin))
                .map(|(_, copy)| copy),
            false => copies.next().filter(|_| request.is_read()),
        };
        let Some(copy) = first else { return Plan::call(this) };
        let plan = copy.plan(request, walk);
        if may_hedge && let Plan::Send { leaf, .. } = &plan {
            walk.hedge = walk.hedge.or_else(|| hedge::delay(self.hedge, || leaf.overdue()));
        }
        plan.first_of(this, self.repair, walk)
    }

    #[inline]
    fn may_hedge(&self, copies: usize, request: &Request) -> bool {
        self.hedge != Hedge::Off && copies > 1 && request.is_lookup() && !request.wants_token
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
        let (context, began) = (&write.context.tracing().seated(None), context.now());
        let (reply, written) = match request.effect() {
            Effect::Conditional => decide(self, copies, request, context).await,
            _ => overwrite(self, copies, request, context).await,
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
        let order = self.order(copies, request, &context.journey.origin);
        let (index, reply) = match self.may_hedge(order.len(), request) {
            true => hedge::read(self.hedge, &order, request, context).await,
            false => first_answer(order.iter().copied(), request, context).await,
        };
        if self.repair && reply.is_miss() && request.is_lookup() {
            for source in &order[index + 1..] {
                let repaired =
                    fill(Scope::Replicas, order[index], source, copies, request, context).await;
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

fn count(reply: &Reply, context: &Context) -> bool {
    context.count(if took(reply) { Event::ReplicaWrite } else { Event::ReplicaWriteFailed });
    took(reply)
}

/// Sends to every copy. Returns a real reply, and how many copies took the write.
async fn overwrite(
    rules: &Rules,
    copies: &[&Rc<Node>],
    request: &Request,
    context: &Context,
) -> (Reply, Option<usize>) {
    let answers =
        quorum::write((rules.hedge, rules.min_writes), None, copies, request, context).await;
    let (copies, replies): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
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
    rules: &Rules,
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
    let mut aligned = 0;
    if let Some((set, commit)) = &item {
        let decided = Some(copies[authority]);
        for (copy, reply) in
            quorum::write((rules.hedge, rules.min_writes), decided, others, set, &commit.context)
                .await
        {
            if !reply.is_ok() {
                context.pass_over(copy, &request.key, false).await;
            }
            aligned += usize::from(count(&reply, context));
        }
    } else if context.begun.is_copy() {
        // A copy outdates nothing, and another of the copies may be its very source.
        aligned = others.len();
    } else {
        let removals = others.iter().map(|copy| context.invalidate(copy, &request.key));
        aligned = join_all(removals).await.iter().filter(|reply| count(reply, context)).count();
    }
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
    copies: Vec<Rc<Node>>,
    rules: Rules,
}

impl Replicate {
    /// Copies are hedged only if a command on one is that command on one item of one server.
    pub fn new(copies: Vec<Rc<Node>>, mut rules: Rules) -> Self {
        let is_intricate = |it: &Traits| {
            it.scripted || it.forks || it.leases || it.drops_namespaces || it.max_value > 0
        };
        if copies.iter().any(|copy| is_intricate(&copy.traits)) {
            rules.hedge = Hedge::Off;
        }
        Self { copies, rules }
    }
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
        if self.rules.repair {
            walk.worker.host().refills.note_request(&request.key, walk.now);
        }
        self.rules.plan(this, self.copies.iter(), request, walk)
    }

    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        let order = self.rules.order(&Vec::from_iter(&self.copies), request, origin);
        order[0].route.outlook(request, origin)
    }

    fn accepts(&self, reply: &Reply) -> bool {
        !reply.is_miss()
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        if self.rules.repair {
            context.host().refills.note_request(&request.key, context.now());
        }
        let call = async { self.rules.call(&Vec::from_iter(&self.copies), request, context).await };
        writing(&self.copies, request, context, call)
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let once = async move || invalidate(&Vec::from_iter(&self.copies), key, how, context).await;
        Box::pin(recheck::invalidating(self.rules.repair, how, context, once))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        explanation.remark(match request.effect() {
            Effect::Read if !request.wants_token => "(first copy up)",
            Effect::Overwrite => "(every copy)",
            _ => "(the authority decides)",
        });
        for copy in self.rules.order(&Vec::from_iter(&self.copies), request, &explanation.origin) {
            copy.explain(request, explanation);
        }
    }

    fn traits(&self, traits: &mut Traits) {
        traits.fills |= self.rules.repair;
        traits.reads_any_copy |= self.rules.reads_any_copy();
        (traits.joins, traits.repairs) = (true, self.rules.repair);
    }
}
