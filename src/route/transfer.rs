//! Copies items from server to server in the background, for a refill.
//!
//! It keeps the rules of a route's copies: `overlap` for this proxy's writes, and `recheck` for
//! those of others. But it works in batches, sends each value once, and counts as no use of an item.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::overlap::{Check, Scope};
use super::pool::{Site, leaf};
use super::warm::{copy_of, read_for_copy};
use super::{Context, Leaf, Node, WorkerState, recheck};
use crate::meter::Event;
use crate::pool::curve::Curve;
use crate::pool::{Member, Pool, ServerId};
use crate::protocol::{Cause, Command, Key, Reply, Request, Status};

/// Seconds by which two readings of a TTL can differ without a `touch` between them.
const TTL_SLACK: u32 = 3;

#[derive(Clone)]
pub struct Transfer {
    pub key: Key,
    pub source: Rc<Node>,
    pub target: Rc<Node>,
    /// The target's identity.
    pub to: ServerId,
    /// Its last try met a failure, and not just a write.
    pub has_failed: bool,
}

/// A copy that has yet to be compared with its source.
struct Landed {
    transfer: Transfer,
    /// What the source had, less the value.
    original: Reply,
    token: u64,
    check: Check,
}

enum Outcome {
    /// The target has the item, or the source has none that the target would take.
    Needless,
    /// A write got in the way.
    Overtaken,
    Failed,
    /// A server lacks the meta commands, or CAS.
    Impossible,
    Landed(Box<Landed>, usize),
}

/// Transfers that have been tried together.
pub struct Batch {
    context: Context,
    landed: Vec<Landed>,
    /// Those that a failure or a write got in the way of.
    again: Vec<Transfer>,
    /// The target and the size of each item that was copied.
    pub sizes: Vec<(ServerId, usize)>,
    pub is_impossible: bool,
}

/// The way to one server, whose requests are not counted as the pool's.
pub fn reach(pool: &Pool, member: &Member, worker: &Rc<WorkerState>) -> Rc<Node> {
    let site = Site {
        worker: worker.clone(),
        zone: None,
        marks_tokens: Rc::default(),
        reached: Vec::new(),
    };
    let leaf =
        Leaf { meter: Arc::default(), curve: Curve::blind().into(), ..leaf(pool, member, &site) };
    Node::new(Rc::new(leaf), Arc::default())
}

fn peek(key: &Key) -> Request {
    Request::meta_get(key.clone(), b"ctu")
}

impl Transfer {
    async fn copy(&self, context: &Context) -> Outcome {
        let Self { key, source, target, .. } = self;
        let failure = |reply: &Reply| match reply.failed_by(Cause::Unsupported) {
            true if key.is_text() => Outcome::Impossible,
            true => Outcome::Needless,
            false if reply.is_failed() => Outcome::Failed,
            false => Outcome::Needless,
        };
        let present = target.call(&peek(key), context).await;
        if !present.is_miss() {
            return failure(&present);
        }
        // The key may be both replicated and moving.
        let permits = [Scope::Warm, Scope::Replicas].map(|scope| scope.permit(key, context));
        let [Some(warm), Some(replicas)] = &permits else { return Outcome::Overtaken };
        let asked = context.now();
        let found = source.call(&read_for_copy(key).asking(b"c"), context).await;
        if found.is_ok() && (found.lacks_ttl || found.cas == 0) {
            return Outcome::Impossible;
        }
        let Some(add) = copy_of(Command::Add, key, &found, context) else { return failure(&found) };
        if !recheck::may_copy(source, asked, context) {
            return Outcome::Failed;
        }
        let Some(outer) = warm.commit(context) else { return Outcome::Overtaken };
        let Some(commit) = replicas.commit(&outer.context) else { return Outcome::Overtaken };
        let size = key.len() + add.value.len();
        let added = target.call(&add.asking(b"c"), &commit.context).await;
        if added.failed_by(Cause::Server) {
            // It is too large for the target, or there is no room.
            return Outcome::Needless;
        } else if added.is_failed() && added.sent {
            // It may have landed, and without its token it could not be taken back.
            context.pass_over(target, key, false).await;
        }
        if !added.is_ok() {
            return failure(&added);
        } else if added.cas == 0 {
            context.pass_over(target, key, false).await;
            return Outcome::Impossible;
        }
        let (original, check) = (Reply { value: None, ..found }, outer.check(context));
        let landed = Landed { transfer: self.clone(), original, token: added.cas, check };
        Outcome::Landed(Box::new(landed), size)
    }
}

impl Landed {
    fn is_current(&self, now: &Reply) -> bool {
        let is_untouched = match (self.original.ttl, now.ttl) {
            (Some(before), Some(now)) => before.abs_diff(now) <= TTL_SLACK,
            (before, now) => before == now,
        };
        now.is_ok() && now.cas == self.original.cas && is_untouched
    }

    /// The token spares whatever has been written over the copy.
    async fn take_back(self, has_failed: bool, context: &Context) -> Transfer {
        let Self { transfer, token, check, .. } = self;
        drop(check);
        let Transfer { key, target, .. } = &transfer;
        let delete = Request { cas: token, ..Request::new(Command::Delete, key.clone()) };
        let deleted = target.call(&delete.asking(b"C"), context).await;
        // Marking the copy stale gives it a new token too.
        let is_marked = |found: Reply| found.stale || found.is_failed();
        if deleted.is_failed()
            || (deleted.status == Status::Exists
                && is_marked(target.call(&peek(key), context).await))
        {
            context.pass_over(target, key, false).await;
        }
        Transfer { has_failed, ..transfer }
    }
}

/// Each copy, with what its source has now.
async fn with_originals(
    landed: Vec<Landed>,
    context: &Context,
) -> impl Iterator<Item = (Landed, Reply)> + use<> {
    let read = async |it: &Landed| it.transfer.source.call(&peek(&it.transfer.key), context).await;
    let originals = join_all(landed.iter().map(read)).await;
    landed.into_iter().zip(originals)
}

impl Batch {
    /// Adds each item to its target, unless that has one. [`Self::check`] must follow.
    pub async fn copy(transfers: Vec<Transfer>, worker: Rc<WorkerState>) -> Self {
        let now = worker.host().clock.now();
        let context = Context::new(worker, Rc::default(), now).aside();
        let outcomes = join_all(transfers.iter().map(|it| it.copy(&context))).await;
        let (landed, again, sizes) = Default::default();
        let mut batch = Self { context, landed, again, sizes, is_impossible: false };
        for (transfer, outcome) in transfers.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Needless => {}
                Outcome::Overtaken => batch.again.push(Transfer { has_failed: false, ..transfer }),
                Outcome::Failed => batch.again.push(Transfer { has_failed: true, ..transfer }),
                Outcome::Impossible => batch.is_impossible = true,
                Outcome::Landed(landed, size) => {
                    batch.landed.push(*landed);
                    batch.sizes.push((transfer.to, size));
                }
            }
        }
        batch
    }

    /// Waits until any delete that crossed a copy has reached its source, and takes back the
    /// copies whose sources have changed or do not answer. Unless `is_unflushed`, it takes back
    /// all. Returns the transfers that are to be tried again.
    pub async fn check(self, is_unflushed: impl Future<Output = bool>) -> Vec<Transfer> {
        let Self { context, landed, mut again, .. } = self;
        let due = recheck::due(context.now());
        // Most such deletes show at once. Acting now keeps a repair from spreading the copy.
        let (landed, changed): (Vec<_>, Vec<_>) = (with_originals(landed, &context).await)
            .partition(|(copy, original)| original.is_failed() || copy.is_current(original));
        let changed = changed.into_iter().map(|(copy, _)| copy.take_back(false, &context));
        again.extend(join_all(changed).await);
        if !landed.is_empty() {
            let landed = Vec::from_iter(landed.into_iter().map(|(copy, _)| copy));
            tokio::time::sleep_until(context.host().clock.instant(due)).await;
            context.journey.since.set(Some(due));
            let landed = with_originals(landed, &context).await;
            context.journey.since.set(None);
            let is_unflushed = is_unflushed.await;
            let mut doubtful = Vec::new();
            for (copy, original) in landed {
                match is_unflushed && copy.is_current(&original) {
                    true => context.count(Event::Refill),
                    false => doubtful
                        .push(copy.take_back(!is_unflushed || original.is_failed(), &context)),
                }
            }
            again.extend(join_all(doubtful).await);
        }
        context.posted().await;
        again
    }
}
