//! Keeps a copy from undoing a delete that went through another proxy, which `overlap` cannot see.
//!
//! The copy reads its source and then adds to its target. A delete that ran in between leaves the
//! item on the target alone. So the proxy that copied looks at the source again a little later, and
//! takes the copy back if the item has gone. A delete too slow for that to catch repeats itself.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use xxhash_rust::xxh3::xxh3_64;

use super::overlap::{Commit, Scope};
use super::{Context, Invalidation, Node, Traits};
use crate::buffer;
use crate::clock::Time;
use crate::protocol::{Command, Key, Reply, Request};

/// A delete that takes less than this has ended by the time that its rival is checked.
const QUICK: Duration = Duration::from_millis(150);
/// Checks are made on this beat, so that one reading of the fleet's boards serves many.
const BEAT_MICROS: u64 = 100_000;
/// By then a copy's check has fallen due, and has had as long as a quick delete to end.
pub const SETTLING: Duration = Duration::from_micros(2 * QUICK.as_micros() as u64 + BEAT_MICROS);
/// A value that took longer to read is not copied, as its check would come too late.
const FRESH: Duration = Duration::from_millis(500);
/// Per worker. Past it, reads are answered from the source and nothing is copied.
const MOST_WAITING: usize = 20_000;
const MOST_LOOKS: usize = 3;

/// Whether a value that was asked for at this time may still be copied.
pub(super) fn may_copy(source: &Node, asked: Time, context: &Context) -> bool {
    // A write that has to act on the item cannot do without the copy.
    let has_room = (context.is_aside || !buffer::is_short())
        && context.journey.worker.rechecks.get() < MOST_WAITING;
    !source.traits.is_shared || (context.now() < asked + FRESH && has_room)
}

/// When a copy that has landed by now is to be checked.
pub(super) fn due(now: Time) -> Time {
    Time((now + QUICK).0.next_multiple_of(BEAT_MICROS))
}

/// Call once `add` has been sent to the target, under `commit`. The `replicas` can be filled from it.
pub(super) fn after_copy(
    scope: Scope,
    target: &Rc<Node>,
    source: &Rc<Node>,
    replicas: &[&Rc<Node>],
    add: &Request,
    commit: Commit,
) {
    if !source.traits.is_shared {
        return;
    }
    let is_other = |it: &Rc<Node>| !Rc::ptr_eq(it, target) && !Rc::ptr_eq(it, source);
    let others = Vec::from_iter(replicas.iter().copied().filter(|it| is_other(it)).cloned());
    let (target, source, context) =
        (target.clone(), source.clone(), commit.context.detached().aside());
    let (due, check) = (due(context.now()), commit.check(&context));
    context.journey.worker.rechecks.update(|count| count + 1);
    let copied = Copied { scope, key: add.key.clone(), digest: xxh3_64(&add.value), context };
    tokio::task::spawn_local(async move {
        let Copied { context, .. } = &copied;
        // The token tells the copy from a later write of the same value, which waits for the commit.
        let token = async {
            let found = copied.read(&target, Command::Gets).await;
            drop(commit);
            copied.is_in(&found).then_some(found.cas)
        };
        // An item that is one server's alone keeps its token until it is written.
        let Traits { fills, reads_any_copy, .. } = source.traits;
        let has_token = matches!(scope, Scope::Replicas) && !fills && !reads_any_copy;
        let look = if has_token { Command::Gets } else { Command::Get };
        let (token, early) = join(token, copied.read(&source, look)).await;
        let (had_gone, first_token) = (!early.is_failed() && !copied.is_in(&early), early.cas);
        let has_token = has_token && early.is_ok();
        drop(early);
        // At once, so that whatever is copied from the copy finds it gone at its own check.
        if had_gone {
            copied.take_back(&target, token).await;
        }
        tokio::time::sleep_until(context.host().clock.instant(due)).await;
        context.journey.since.set(Some(due));
        let original = copied.read(&source, look).await;
        context.journey.since.set(None);
        drop(check);
        let is_another = had_gone || (has_token && original.is_ok() && original.cas != first_token);
        let is_doubtful = is_another || (!original.is_failed() && !copied.is_in(&original));
        let is_taken_back = is_doubtful && copied.take_back(&target, token).await;
        // It has been copied back from the target, and each would vouch for the other.
        if (had_gone || (is_another && is_taken_back)) && copied.is_in(&original) {
            copied.take_back(&source, None).await;
        }
        // A copy of the copy may have passed its own check already.
        if is_taken_back {
            join_all(others.iter().map(|other| copied.take_back(other, None))).await;
        }
        context.journey.worker.rechecks.update(|count| count - 1);
    });
}

/// A value that has been copied.
struct Copied {
    scope: Scope,
    key: Key,
    digest: u64,
    context: Context,
}

impl Copied {
    async fn read(&self, route: &Node, command: Command) -> Reply {
        route.call(&Request::new(command, self.key.clone()), &self.context).await
    }

    fn is_in(&self, reply: &Reply) -> bool {
        reply.is_ok() && xxh3_64(reply.data()) == self.digest
    }

    async fn may_be_on(&self, route: &Node, token: Option<u64>) -> bool {
        let found = self.read(route, Command::Gets).await;
        // Marking the copy stale gives it a new token too.
        let peek = Request::meta_get(self.key.clone(), b"u");
        let is_marked = async || route.call(&peek, &self.context).await.stale;
        found.is_failed()
            || (self.is_in(&found) && (token.is_none_or(|it| it == found.cas) || is_marked().await))
    }

    /// Looks again if one of this proxy's writes gets in between, which may have replaced it.
    /// Returns whether it was still there.
    async fn take_back(&self, route: &Rc<Node>, token: Option<u64>) -> bool {
        for _ in 0..MOST_LOOKS {
            let permit = self.scope.permit(&self.key, &self.context);
            if !self.may_be_on(route, token).await {
                return false;
            } else if permit.is_some_and(|it| it.commit(&self.context).is_some()) {
                break;
            }
        }
        self.context.invalidate(route, &self.key).await;
        true
    }
}

/// A touch leaves a copy's token as it was, so invalidating the source would look like a delete to
/// the check. Until then the source is touched instead. Returns whether it was.
pub(super) async fn pass_on_touch(source: &Node, request: &Request, context: &Context) -> bool {
    if !request.command.touches() || !Scope::Warm.has_check(&request.key, context) {
        return false;
    }
    let touch = Request { ttl: request.ttl, ..Request::new(Command::Touch, request.key.clone()) };
    source.call(&touch, &context.aside()).await.is_ok()
}

/// Call after any write, begun at `began`, to routes that copies are made to.
pub(super) async fn after_delete(
    targets: &[&Rc<Node>],
    request: &Request,
    began: Time,
    context: &Context,
) {
    if request.command != Command::Delete
        || !request.is_repeatable()
        || !targets.iter().any(|it| it.traits.is_shared)
    {
        return;
    }
    context.posted().await;
    if context.now() >= began + QUICK {
        let context = &context.tracing();
        join_all(targets.iter().map(|target| context.invalidate(target, &request.key))).await;
    }
}

/// Runs an invalidation of places that `copies` are made between, and again if it was slow.
pub(super) async fn invalidating(
    copies: bool,
    how: &Invalidation,
    context: &Context,
    once: impl AsyncFn() -> Reply,
) -> Reply {
    let began = context.now();
    let reply = once().await;
    if copies && !how.passed_over {
        context.posted().await;
        if context.now() >= began + QUICK {
            once().await;
        }
    }
    reply
}
