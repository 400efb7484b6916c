//! `route.warm`, which a pool also uses for `warm_for`: a new home is filled from the old one.
//!
//! - A read that misses is answered from the old route and copied, with flags and remaining TTL.
//! - `set` and `delete` go to the new route and invalidate the old.
//! - Any other write first fills the key, so that it acts on the item, and then does the same.
//! - An item that cannot be copied stays on the old route, which then takes those writes.

use std::rc::Rc;
use std::sync::Weak;
use std::time::Duration;

use super::inspection::Role;
use super::overlap::{Scope, writing};
use super::recheck;
use super::{Answer, Context, Explanation, Invalidation, Node, Plan, Route, Traits, Walk, fan_out};
use crate::meter::Event;
use crate::protocol::{Command, Effect, Key, Reply, Request, Status, exptime};

pub struct Warm {
    pub new: Rc<Node>,
    pub old: Rc<Node>,
    /// Alive while requests from before a reload may still write to the old route alone.
    pub old_in_use: Weak<()>,
    /// Both are former homes, so one that fails must not hide what the other has.
    pub is_former: bool,
}

/// A read of all that a copy needs, which does not count as a use of the item.
pub(super) fn read_for_copy(key: &Key) -> Request {
    Request::meta_get(key.clone(), b"vftu")
}

/// The command that stores what [`read_for_copy`] found. A copy could not carry a meta lease, and
/// one without the TTL could outlive the item.
pub(super) fn copy_of(
    command: Command,
    key: &Key,
    found: &Reply,
    context: &Context,
) -> Option<Request> {
    let value =
        found.value.clone().filter(|_| found.is_ok() && !found.is_leased() && !found.lacks_ttl)?;
    let ttl = exptime::from_remaining(found.ttl, || context.host().clock.unix_seconds());
    Some(Request::store(command, key.clone(), value, found.flags, ttl))
}

pub(super) struct Filled {
    pub reply: Reply,
    /// The source has the item, and it cannot be copied.
    stays: bool,
}

impl From<Reply> for Filled {
    fn from(reply: Reply) -> Self {
        Self { reply, stays: false }
    }
}

/// Answers a read that missed at `target` from `source`, and copies the item over if it may.
/// The `replicas` can be filled from `target` in turn.
pub(super) async fn fill(
    scope: Scope,
    target: &Rc<Node>,
    source: &Rc<Node>,
    replicas: &[&Rc<Node>],
    request: &Request,
    context: &Context,
) -> Filled {
    let permit = scope.permit(&request.key, context);
    // A read for a token must not miss what the source's authority alone has.
    let read = Request { wants_token: request.wants_token, ..read_for_copy(&request.key) };
    // Aside, since no write to the source would release a lease that was taken there.
    let asked = context.now();
    let found = source.call(&read, &context.aside().feeding(context)).await;
    let Some(add) = copy_of(Command::Add, &request.key, &found, context) else {
        let stays = found.is_ok();
        let reply = match found.status {
            // The token, or the right to recompute, must be the source's own.
            Status::Ok if request.wants_token || request.can_win() => {
                hit_or_miss(source, request, context).await
            }
            Status::Ok => found,
            // A write got in between, and may have moved the item to the target.
            Status::Miss => hit_or_miss(target, request, context).await,
            _ => Reply::miss(),
        };
        return Filled { reply, stays };
    };
    if recheck::may_copy(source, asked, context)
        && let Some(commit) = permit.and_then(|permit| permit.commit(&context.aside()))
    {
        let added = target.call(&add, &commit.context).await;
        if added.is_ok() {
            context.count(Event::Fill);
        }
        if added.is_ok() || (added.is_failed() && added.sent) {
            recheck::after_copy(scope, target, source, replicas, &add, commit);
        } else if added.is_miss() && request.wants_token {
            // The target holds nothing, like a fading layout, so the token must be the source's.
            drop(commit);
            return Filled { reply: hit_or_miss(source, request, context).await, stays: true };
        }
    }
    if request.wants_token { hit_or_miss(target, request, context).await } else { found }.into()
}

async fn hit_or_miss(target: &Node, request: &Request, context: &Context) -> Reply {
    Some(target.call(request, context).await).filter(Reply::is_ok).unwrap_or_else(Reply::miss)
}

impl Warm {
    async fn read(&self, request: &Request, context: &Context) -> Filled {
        let reply = self.new.call(request, context).await;
        if self.is_former && reply.is_failed() {
            let older = Some(self.old.call(request, context).await).filter(Reply::is_ok);
            return older.unwrap_or(reply).into();
        } else if !reply.is_miss() || !request.is_lookup() {
            return reply.into();
        }
        for _ in 0..500 {
            if self.old_in_use.strong_count() == 0 {
                return fill(Scope::Warm, &self.new, &self.old, &[], request, context).await;
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        reply.into()
    }

    /// Fills the key for a write that acts on the item. Returns whether the item is still only on
    /// the old route.
    async fn stays_behind(&self, request: &Request, context: &Context) -> bool {
        // The authority must have the item, whatever a nearer copy holds.
        let Traits { reads_any_copy, scripted, .. } = self.new.traits;
        let command = if reads_any_copy || scripted { Command::Gets } else { Command::Get };
        let get = &Request::new(command, request.key.clone());
        match request.cas {
            0 => self.read(get, context).await.stays,
            // A token is good only for the item as it lies, and reading it for a copy can change that.
            _ => {
                self.new.call(get, context).await.is_miss()
                    && self.old.call(get, context).await.is_ok()
            }
        }
    }

    async fn write(&self, request: &Request, context: &Context) -> Reply {
        let blind = request.effect() == Effect::Overwrite && !request.command.touches();
        let stays = !blind && self.stays_behind(request, &context.aside()).await;
        let (home, other) = if stays { (&self.old, &self.new) } else { (&self.new, &self.old) };
        let write = Scope::Warm.write(&request.key, context).await;
        let (context, began) = (write.context.tracing(), context.now());
        let reply = home.call(request, &context).await;
        if !request.outdates(&reply) && !request.supersedes() {
            return reply;
        }
        if reply.is_ok() && !stays && recheck::pass_on_touch(other, request, &context).await {
            return reply;
        }
        let removal = context.invalidate(other, &request.key).await;
        recheck::after_delete(&[home], request, began, &context).await;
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
            true => self.new.plan(request, walk).checked_by(this, walk),
            false => Plan::call(this),
        }
    }

    fn accepts(&self, reply: &Reply) -> bool {
        !reply.is_miss()
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        match request.is_read() {
            true => Box::pin(async { self.read(request, context).await.reply }),
            false => {
                writing([&self.new, &self.old], request, context, self.write(request, context))
            }
        }
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(recheck::invalidating(self.old.traits.is_shared, how, context, async || {
            let write = Scope::Warm.write(key, context).await;
            fan_out([&self.new, &self.old], |it| it.invalidate(key, how, &write.context)).await
        }))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        self.new.explain(request, explanation);
        explanation.down(Role::OldHome, &self.old, request);
    }

    fn traits(&self, traits: &mut Traits) {
        (traits.fills, traits.joins) = (true, true);
    }
}
