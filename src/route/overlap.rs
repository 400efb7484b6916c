//! Keeps a route's copy of a value from overtaking a client's write, across all workers.
//!
//! A copy takes a [`Permit`] before it reads its source. Any write that overlaps the read spoils
//! the permit. A write that begins after the copy has committed waits for the copy to land. So a
//! copy never overwrites a newer write and never undoes a delete, a drop or a flush.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Answer, Context, Node};
use crate::protocol::{Key, Reply, Request};

const SHARDS: usize = 64;
/// A copy ends within its servers' timeouts; this only guards against a script that stalls one.
const PATIENCE: Duration = Duration::from_secs(30);

/// Each kind of route minds its own writes, so that one's do not spoil the permits of another.
#[derive(Clone, Copy)]
pub enum Scope {
    Replicas,
    Warm,
}

/// What a request has already begun in each scope, so that nested routes do not wait on it.
#[derive(Clone, Copy, Default)]
pub struct Begun {
    writing: [Option<u64>; 2],
    copying: [Option<u64>; 2],
}

impl Begun {
    /// Whether the request is a route's copy of a value, and no client's write.
    pub fn is_copy(&self) -> bool {
        self.copying.iter().any(Option::is_some)
    }
}

#[derive(Default)]
struct Activity {
    writes: u32,
    permits: u32,
    copies: u32,
    checks: u32,
    version: u64,
}

#[derive(Default)]
struct Shard {
    keys: Mutex<HashMap<u64, Activity, foldhash::fast::RandomState>>,
    landed: Notify,
}

/// The writes and copies that are under way in one proxy.
pub struct Overlaps {
    shards: [Shard; SHARDS],
    flushes_begun: AtomicU64,
    flushes_ended: AtomicU64,
}

impl Default for Overlaps {
    fn default() -> Self {
        let (flushes_begun, flushes_ended) = Default::default();
        Self { shards: std::array::from_fn(|_| Shard::default()), flushes_begun, flushes_ended }
    }
}

impl Overlaps {
    fn shard(&self, id: u64) -> &Shard {
        &self.shards[(id >> 40) as usize % SHARDS]
    }

    /// An entry exists only while something is under way on its key.
    fn update<T>(&self, id: u64, change: impl FnOnce(&mut Activity) -> T) -> T {
        let mut keys = self.shard(id).keys.lock();
        let activity = keys.entry(id).or_default();
        let result = change(activity);
        if activity.writes + activity.permits + activity.copies + activity.checks == 0 {
            keys.remove(&id);
        }
        result
    }

    /// Runs a `flush_all` as a write to every key.
    pub async fn flushing<T>(&self, flush: impl Future<Output = T>) -> T {
        self.flushes_begun.fetch_add(1, SeqCst);
        for shard in &self.shards {
            shard.until_landed(|| shard.keys.lock().values().all(|it| it.copies == 0)).await;
        }
        let result = flush.await;
        self.flushes_ended.fetch_add(1, SeqCst);
        result
    }
}

/// Runs a write to routes that copies are made between. The drop of a namespace below them writes
/// keys that cannot be named, so it counts as a write to every key.
pub(super) fn writing<'a>(
    routes: impl IntoIterator<Item = &'a Rc<Node>>,
    request: &Request,
    context: &'a Context,
    write: impl Future<Output = Reply> + 'a,
) -> Answer<'a> {
    match request.is_drop() && routes.into_iter().any(|it| it.traits.drops_namespaces) {
        true => Box::pin(context.proxy().overlaps.flushing(write)),
        false => Box::pin(write),
    }
}

impl Shard {
    async fn until_landed(&self, done: impl Fn() -> bool) {
        let wait = async {
            loop {
                let landed = self.landed.notified();
                if done() {
                    return;
                }
                landed.await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, wait).await;
    }
}

/// A write under way. Send it with `context`.
pub struct Write {
    id: Option<u64>,
    pub context: Context,
}

/// A read whose value may be copied.
pub struct Permit<'a> {
    overlaps: &'a Overlaps,
    id: u64,
    scope: Scope,
    version: u64,
    flushes: u64,
}

/// A copy on its way. Send it with `context`.
pub struct Commit {
    id: u64,
    pub context: Context,
}

/// A copy that is yet to be compared with its source; see `recheck`.
pub struct Check {
    id: u64,
    context: Context,
}

impl Scope {
    fn id(self, key: &Key) -> u64 {
        key.hash().wrapping_add(self as u64)
    }

    pub async fn write(self, key: &Key, outer: &Context) -> Write {
        let (id, overlaps, mut context) = (self.id(key), &outer.proxy().overlaps, outer.clone());
        let Begun { writing, copying } = &mut context.begun;
        if [writing[self as usize], copying[self as usize]].contains(&Some(id)) {
            return Write { id: None, context };
        }
        writing[self as usize] = Some(id);
        // A fill only adds, so it need not wait; and the copy ahead may be waiting for it.
        let is_fill = copying[Self::Warm as usize].is_some();
        let copies = overlaps.update(id, |activity| {
            activity.writes += 1;
            activity.version += 1;
            activity.copies
        });
        let write = Write { id: Some(id), context };
        if copies > 0 && !is_fill {
            overlaps.shard(id).until_landed(|| overlaps.update(id, |it| it.copies == 0)).await;
        }
        write
    }

    pub fn has_check(self, key: &Key, context: &Context) -> bool {
        context.proxy().overlaps.update(self.id(key), |activity| activity.checks > 0)
    }

    /// `None` while another request is writing the key.
    pub fn permit<'a>(self, key: &Key, context: &'a Context) -> Option<Permit<'a>> {
        let (id, overlaps) = (self.id(key), &context.proxy().overlaps);
        let own_writes = u32::from(context.begun.writing[self as usize] == Some(id));
        let flushes = overlaps.flushes_ended.load(SeqCst);
        overlaps.update(id, |activity| {
            (activity.writes == own_writes).then(|| {
                activity.permits += 1;
                Permit { overlaps, id, scope: self, version: activity.version, flushes }
            })
        })
    }
}

impl Permit<'_> {
    /// `None` if a write has begun since the permit was taken.
    pub fn commit(&self, context: &Context) -> Option<Commit> {
        self.overlaps.update(self.id, |activity| {
            let is_sound = activity.version == self.version
                && self.overlaps.flushes_begun.load(SeqCst) == self.flushes;
            is_sound.then(|| activity.copies += 1)
        })?;
        let mut context = context.clone();
        context.begun.copying[self.scope as usize] = Some(self.id);
        Some(Commit { id: self.id, context })
    }
}

impl Commit {
    pub fn check(&self, context: &Context) -> Check {
        context.proxy().overlaps.update(self.id, |activity| activity.checks += 1);
        Check { id: self.id, context: context.clone() }
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        self.context.proxy().overlaps.update(self.id, |activity| activity.checks -= 1);
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.id.inspect(|&id| self.context.proxy().overlaps.update(id, |it| it.writes -= 1));
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.overlaps.update(self.id, |activity| activity.permits -= 1);
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        let overlaps = &self.context.proxy().overlaps;
        overlaps.update(self.id, |activity| activity.copies -= 1);
        overlaps.shard(self.id).landed.notify_waiters();
    }
}
