//! `route.broadcast`: the first target answers, and the others get each write in the background.
//!
//! - Reads go to the first target alone.
//! - `set`, `touch` and `delete` go to all.
//! - The first target decides a conditional command. The others then get the item if the command
//!   carried all of it, and otherwise lose theirs.
//! - A target that fails a write, or has too many on their way, owes the key.

use std::rc::Rc;

use super::spelling::Spellings;
use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Plan, Route, Traits, Walk, fan_out,
    unlabelled,
};
use crate::protocol::{Command, Effect, Key, Reply, Request, Status};

pub struct Broadcast {
    targets: Vec<Rc<Node>>,
}

impl Broadcast {
    pub fn new(targets: Vec<Rc<Node>>, spellings: &Rc<Spellings>) -> Self {
        targets[1..].iter().for_each(|target| _ = target.expect_errands(spellings));
        Self { targets }
    }
}

/// The route that takes the request, past those that only choose a branch for it.
fn destination<'a>(mut node: &'a Rc<Node>, request: &Request, origin: &Origin) -> &'a Rc<Node> {
    while let Some(child) = node.route.choice(request, origin) {
        node = child;
    }
    node
}

/// Where the later targets take the request: each place once, and not the first target's.
fn others<'a>(targets: &[&'a Rc<Node>], request: &Request, origin: &Origin) -> Vec<&'a Rc<Node>> {
    let mut places = Vec::<&Rc<Node>>::new();
    for place in targets.iter().map(|target| destination(target, request, origin)) {
        if !places.iter().any(|known| Rc::ptr_eq(known, place)) {
            places.push(place);
        }
    }
    places.split_off(1)
}

/// `targets` is not empty, and all but the first expect errands.
pub(super) async fn call(targets: &[&Rc<Node>], request: &Request, context: &Context) -> Reply {
    if request.is_read() {
        return targets[0].call(request, context).await;
    }
    if request.is_drop() && targets.iter().any(|target| target.traits.drops_namespaces) {
        finish_errands(context).await;
        return fan_out(targets.iter().copied(), |target| target.call(request, context)).await;
    }
    let others = others(targets, request, &context.journey.origin);
    if request.effect() == Effect::Overwrite {
        // The first goes ahead of the errands, since it would wait for one that may reach it.
        let mut first = std::pin::pin!(targets[0].call(request, context));
        let early = futures_util::future::poll_immediate(&mut first).await;
        let copy = match request.command.touches() {
            true => {
                Request { ttl: request.ttl, ..Request::new(Command::Touch, request.key.clone()) }
            }
            false => request.clone(),
        };
        for other in others {
            write(other, copy.clone(), context).await;
        }
        return if let Some(reply) = early { reply } else { first.await };
    }
    let context = &context.tracing();
    let reply = targets[0].call(request, context).await;
    if request.outdates(&reply) {
        let is_whole = matches!(request.command, Command::Add | Command::Replace | Command::Cas);
        let how = Invalidation { written: context.written(), passed_over: false };
        for other in others {
            if is_whole && reply.is_ok() && !request.meta.has(b'I') {
                let Request { key, value, flags, ttl, .. } = request.clone();
                write(other, Request::store(Command::Set, key, value, flags, ttl), context).await;
            } else {
                remove(other, &request.key, &how, context).await;
            }
        }
    }
    reply
}

pub(super) async fn invalidate(
    targets: &[&Rc<Node>],
    key: &Key,
    how: &Invalidation,
    context: &Context,
) -> Reply {
    let drops = Request::new(Command::Delete, key.clone()).is_drop()
        && targets.iter().any(|target| target.traits.drops_namespaces);
    if drops {
        finish_errands(context).await;
    }
    if drops || how.passed_over {
        return fan_out(targets.iter().copied(), |it| it.invalidate(key, how, context)).await;
    }
    let reply = targets[0].invalidate(key, how, context).await;
    for other in &targets[1..] {
        remove(other, key, how, context).await;
    }
    reply
}

/// An errand may be on any key of a namespace, and must not land after its drop.
async fn finish_errands(context: &Context) {
    if !context.is_errand() {
        context.proxy().errands.finish().await;
    }
}

async fn write(target: &Rc<Node>, request: Request, context: &Context) {
    let (key, len) = (request.key.clone(), request.value.len());
    let work = async move |target: &Node, context: &Context| {
        let status = target.call(&request, context).await.status;
        request.command.touches() || !matches!(status, Status::Failed | Status::Error)
    };
    target.send_errand(&key, len, context, work).await;
}

async fn remove(target: &Rc<Node>, key: &Key, how: &Invalidation, context: &Context) {
    let (own_key, how) = (key.clone(), how.clone());
    let work = async move |target: &Node, context: &Context| {
        // A server that this does not reach has logged the key.
        target.invalidate(&own_key, &how, &context.aside()).await;
        true
    };
    target.send_errand(key, 0, context, work).await;
}

pub(super) fn explain(targets: &[&Rc<Node>], request: &Request, explanation: &mut Explanation) {
    let origin = explanation.origin.clone();
    let others = if request.is_read() { Vec::new() } else { others(targets, request, &origin) };
    if !others.is_empty() {
        explanation.remark("(the first answers)");
    }
    [targets[0]].iter().chain(&others).for_each(|target| target.explain(request, explanation));
}

impl Route for Broadcast {
    fn describe(&self) -> String {
        "broadcast".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled(&self.targets)
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if request.is_read() { self.targets[0].plan(request, walk) } else { Plan::call(this) }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async { call(&Vec::from_iter(&self.targets), request, context).await })
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async { invalidate(&Vec::from_iter(&self.targets), key, how, context).await })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        explain(&Vec::from_iter(&self.targets), request, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        // No route above learns which servers took a write in the background.
        traits.fills = true;
    }
}
