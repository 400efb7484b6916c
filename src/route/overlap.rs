//! Keeps a route's copy of a value from overtaking a client's write, across all workers.
//!
//! A copy takes a [`Ticket`] before it reads its source. Any write that overlaps the read spoils
//! the ticket. A write that begins after the copy has committed waits for the copy to land. So a
//! copy never overwrites a newer write and never undoes a delete or a flush.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Context;
use crate::protocol::Key;

const SHARDS: usize = 64;
/// A copy ends within its servers' timeouts; this only guards against a script that stalls one.
const PATIENCE: Duration = Duration::from_secs(30);

/// Each kind of route watches its own writes, so that one's do not spoil the tickets of another.
#[derive(Clone, Copy)]
pub enum Scope {
    Replicas,
    Warm,
    Near,
}

/// What a request already holds in each scope, so that nested routes do not wait on it.
#[derive(Clone, Copy, Default)]
pub struct Held {
    writing: [Option<u64>; 3],
    copying: [Option<u64>; 3],
}

#[derive(Default)]
struct Activity {
    writes: u32,
    tickets: u32,
    copies: u32,
    version: u64,
}

struct Shard {
    keys: Mutex<HashMap<u64, Activity, foldhash::fast::RandomState>>,
    landed: Notify,
}

static ACTIVE: LazyLock<[Shard; SHARDS]> = LazyLock::new(|| {
    std::array::from_fn(|_| Shard { keys: Mutex::default(), landed: Notify::new() })
});
static FLUSHES_BEGUN: AtomicU64 = AtomicU64::new(0);
static FLUSHES_ENDED: AtomicU64 = AtomicU64::new(0);
static DROPS: AtomicU64 = AtomicU64::new(0);

fn shard(id: u64) -> &'static Shard {
    &ACTIVE[(id >> 40) as usize % SHARDS]
}

/// An entry exists only while something is under way on its key.
fn update<T>(id: u64, change: impl FnOnce(&mut Activity) -> T) -> T {
    let mut keys = shard(id).keys.lock();
    let activity = keys.entry(id).or_default();
    let result = change(activity);
    if activity.writes + activity.tickets + activity.copies == 0 {
        keys.remove(&id);
    }
    result
}

async fn until_landed(shard: &Shard, done: impl Fn() -> bool) {
    let wait = async {
        loop {
            let landed = shard.landed.notified();
            if done() {
                return;
            }
            landed.await;
        }
    };
    let _ = tokio::time::timeout(PATIENCE, wait).await;
}

/// A write under way. Send it with `context`.
pub struct Write {
    id: Option<u64>,
    pub context: Context,
}

/// A read whose value may be copied.
pub struct Ticket {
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

impl Scope {
    fn id(self, key: &Key) -> u64 {
        key.hash().wrapping_add(self as u64)
    }

    pub async fn write(self, key: &Key, context: &Context) -> Write {
        let (id, mut context) = (self.id(key), context.clone());
        let Held { writing, copying } = &mut context.held;
        if [writing[self as usize], copying[self as usize]].contains(&Some(id)) {
            return Write { id: None, context };
        }
        writing[self as usize] = Some(id);
        // A fill only adds, so it need not wait; and the copy ahead may be waiting for it.
        let is_fill = copying[Self::Warm as usize].is_some();
        let copies = update(id, |activity| {
            activity.writes += 1;
            activity.version += 1;
            activity.copies
        });
        let write = Write { id: Some(id), context };
        if copies > 0 && !is_fill {
            until_landed(shard(id), || update(id, |activity| activity.copies == 0)).await;
        }
        write
    }

    /// `None` while another request is writing the key.
    pub fn ticket(self, key: &Key, context: &Context) -> Option<Ticket> {
        let id = self.id(key);
        let own_writes = u32::from(context.held.writing[self as usize] == Some(id));
        let flushes = FLUSHES_ENDED.load(SeqCst);
        update(id, |activity| {
            (activity.writes == own_writes).then(|| {
                activity.tickets += 1;
                Ticket { id, scope: self, version: activity.version, flushes }
            })
        })
    }
}

impl Ticket {
    /// Whether no write has begun since it was taken.
    pub fn is_sound(&self) -> bool {
        update(self.id, |activity| self.holds(activity))
    }

    fn holds(&self, activity: &Activity) -> bool {
        activity.version == self.version && FLUSHES_BEGUN.load(SeqCst) == self.flushes
    }

    pub fn commit(&self, context: &Context) -> Option<Commit> {
        update(self.id, |activity| self.holds(activity).then(|| activity.copies += 1))?;
        let mut context = context.clone();
        context.held.copying[self.scope as usize] = Some(self.id);
        Some(Commit { id: self.id, context })
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.id.inspect(|&id| update(id, |activity| activity.writes -= 1));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        update(self.id, |activity| activity.tickets -= 1);
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        update(self.id, |activity| activity.copies -= 1);
        shard(self.id).landed.notify_waiters();
    }
}

/// Counts the drop of a namespace, which changes keys that no write names.
pub fn note_drop() {
    DROPS.fetch_add(1, SeqCst);
}

/// How many namespaces this process has dropped.
pub fn drops() -> u64 {
    DROPS.load(SeqCst)
}

/// How many flushes have ended.
pub fn flushes() -> u64 {
    FLUSHES_ENDED.load(SeqCst)
}

/// Runs a `flush_all` as a write to every key.
pub async fn flushing<T>(flush: impl Future<Output = T>) -> T {
    FLUSHES_BEGUN.fetch_add(1, SeqCst);
    for shard in ACTIVE.iter() {
        until_landed(shard, || shard.keys.lock().values().all(|activity| activity.copies == 0))
            .await;
    }
    let result = flush.await;
    FLUSHES_ENDED.fetch_add(1, SeqCst);
    result
}
