//! `route.warm`, which a pool also uses for `warm_for`: a new home is filled from the old one.
//!
//! - A read that misses is answered from the old route and copied, with flags and remaining TTL.
//! - `set` and `delete` go to the new route and invalidate the old.
//! - Any other write first fills the key, so that it acts on the item, and then does the same.

use std::rc::Rc;
use std::sync::Weak;
use std::time::Duration;

use super::overlap::Scope;
use super::{Answer, Context, Node, Plan, Route, Traits, Walk, broadcast};
use crate::clock::unix_seconds;
use crate::meter::Event;
use crate::protocol::{Command, Effect, Key, Reply, Request, exptime};

pub struct Warm {
    pub new: Rc<Node>,
    pub old: Rc<Node>,
    /// Alive while requests from before a reload may still write to the old route alone.
    pub old_in_use: Weak<()>,
}

/// A read of all that a copy needs, which does not count as a use of the item.
pub(super) fn read_for_copy(key: &Key) -> Request {
    Request::meta_get(key.clone(), b"vftu")
}

/// The command that stores what [`read_for_copy`] found, if it can be copied.
pub(super) fn copy_of(command: Command, key: &Key, found: &Reply) -> Option<Request> {
    let value = found.value.clone().filter(|_| found.is_ok() && !found.is_leased())?;
    let ttl = exptime::from_remaining(found.ttl, unix_seconds);
    Some(Request::store(command, key.clone(), value, found.flags, ttl))
}

/// Answers a read that missed at `target` from `source`, and copies the item over if it may.
pub(super) async fn fill(
    scope: Scope,
    target: &Node,
    source: &Node,
    request: &Request,
    context: &Context,
) -> Reply {
    let ticket = scope.ticket(&request.key, context);
    let found = source.call(&read_for_copy(&request.key), context).await;
    let add = copy_of(Command::Add, &request.key, &found);
    match (&add, ticket.and_then(|ticket| add.as_ref().and(ticket.commit(&context.aside())))) {
        (Some(add), Some(commit)) => {
            let added = target.call(add, &commit.context).await;
            if added.is_ok() {
                Event::Fill.count();
            }
        }
        // A write got in between, and may have moved the item to the target.
        (None, _) if found.is_miss() => return recheck(target, request, context).await,
        _ => {}
    }
    match found.is_ok() {
        true if request.wants_token => recheck(target, request, context).await,
        true => found,
        false => Reply::miss(),
    }
}

async fn recheck(target: &Node, request: &Request, context: &Context) -> Reply {
    Some(target.call(request, context).await).filter(Reply::is_ok).unwrap_or_else(Reply::miss)
}

impl Warm {
    async fn read(&self, request: &Request, context: &Context) -> Reply {
        let reply = self.new.call(request, context).await;
        if !reply.is_miss() || !request.is_lookup() {
            return reply;
        }
        for _ in 0..500 {
            if self.old_in_use.strong_count() == 0 {
                return fill(Scope::Warm, &self.new, &self.old, request, context).await;
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        reply
    }

    async fn write(&self, request: &Request, context: &Context) -> Reply {
        let blind = request.effect() == Effect::Overwrite && !request.command.touches();
        if !blind {
            self.read(&Request::new(Command::Get, request.key.clone()), &context.aside()).await;
        }
        let write = Scope::Warm.write(&request.key, context).await;
        if context.invalidation.is_some() {
            return broadcast(self.branches(), request, &write.context).await;
        }
        let context = write.context.tracing();
        let reply = self.new.call(request, &context).await;
        if !request.outdates(&reply) && !request.supersedes() {
            return reply;
        }
        let removal = context.invalidate(&self.old, &request.key).await;
        if blind && reply.is_miss() && removal.is_ok() { removal } else { reply }
    }
}

impl Route for Warm {
    fn describe(&self) -> String {
        "warm".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        vec![(String::new(), &self.new), ("from".into(), &self.old)]
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        match request.is_read() {
            true => self.new.plan(request, walk).under(this, true),
            false => Plan::call(this),
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        match request.is_read() {
            true => Box::pin(self.read(request, context)),
            false => Box::pin(self.write(request, context)),
        }
    }

    fn traits(&self, traits: &mut Traits) {
        traits.fills = true;
    }
}
