//! Writes that go on after their client has had its reply, and the requests that wait for them.
//!
//! Such a write is an *errand*. It starts after the earlier errands on its key that may reach the
//! same routes. A request for the key that comes to one of those routes, by any branch and on any
//! worker, waits there for the errand. So nothing overtakes it, and no read finds the older value.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use xxhash_rust::xxh3::Xxh3;

use super::spelling::Spellings;
use super::{Context, Node, Origin, ProxyState};
use crate::buffer;
use crate::meter::Event;
use crate::protocol::Key;

const SHARDS: usize = 64;
/// Per worker. Past either, the target owes the key and gets no write.
const MOST_ERRANDS: usize = 4096;
const MOST_BYTES: usize = 8 << 20;
/// An errand ends within its servers' timeouts; this only guards against a script that stalls one.
const PATIENCE: Duration = Duration::from_secs(30);
/// The client that errands come from.
const NOBODY: u64 = u64::MAX;

/// Marks a node that an errand can reach. Other nodes never look for one.
pub(super) struct Watch {
    /// Made from the route's shape, so that it is the same on every worker and after a reload.
    id: u64,
    spellings: Rc<Spellings>,
    /// Its own id and all those below it, sorted.
    reach: OnceCell<Arc<[u64]>>,
    /// A pool waits for errands on any of its servers, which other pools may share.
    is_pool: Cell<bool>,
}

struct Errand {
    target: u64,
    reach: Arc<[u64]>,
    /// The key has become owed meanwhile, and this write could land after the delete.
    is_outdated: AtomicBool,
    /// Closed when it has ended.
    running: Semaphore,
}

type Line = Vec<Arc<Errand>>;

/// A proxy's errands, by stem. A line has only the latest for each target, which ends last.
pub struct Errands {
    shards: [Mutex<HashMap<u64, Line, foldhash::fast::RandomState>>; SHARDS],
    /// Spares requests the lock while there is none.
    count: AtomicUsize,
}

/// How many errands a worker is on, and their bytes.
pub(super) type Load = Cell<(usize, usize)>;

impl Default for Errands {
    fn default() -> Self {
        Self { shards: std::array::from_fn(|_| Mutex::default()), count: AtomicUsize::new(0) }
    }
}

impl Errand {
    fn reaches(&self, ids: &[u64]) -> bool {
        ids.iter().any(|id| self.reach.binary_search(id).is_ok())
    }
}

impl Errands {
    fn reaching(&self, ids: &[u64], stem: u64) -> Line {
        let lines = self.shards[stem as usize % SHARDS].lock();
        lines.get(&stem).into_iter().flatten().filter(|it| it.reaches(ids)).cloned().collect()
    }

    /// Returns the errands that it must wait for.
    fn enter(&self, stem: u64, errand: &Arc<Errand>) -> Line {
        let mut lines = self.shards[stem as usize % SHARDS].lock();
        let line = lines.entry(stem).or_default();
        let earlier = line.iter().filter(|it| it.reaches(&errand.reach)).cloned().collect();
        self.count.fetch_add(1, SeqCst);
        line.retain(|it| it.target != errand.target);
        line.push(errand.clone());
        earlier
    }

    fn leave(&self, stem: u64, errand: &Arc<Errand>) {
        let mut lines = self.shards[stem as usize % SHARDS].lock();
        lines.entry(stem).or_default().retain(|it| !Arc::ptr_eq(it, errand));
        if lines[&stem].is_empty() {
            lines.remove(&stem);
        }
        self.count.fetch_sub(1, SeqCst);
        errand.running.close();
    }

    pub fn pending(&self) -> usize {
        self.count.load(SeqCst)
    }

    /// Waits for all that have begun. A command on many keys does this first.
    pub async fn finish(&self) {
        let lines = self
            .shards
            .iter()
            .flat_map(|it| Line::from_iter(it.lock().values().flatten().cloned()));
        wait_for(lines.collect()).await;
    }
}

async fn wait_for(errands: Line) {
    for errand in errands {
        let _ = tokio::time::timeout(PATIENCE, errand.running.acquire()).await;
    }
}

impl Context {
    pub(super) fn is_errand(&self) -> bool {
        self.journey.origin.client == NOBODY
    }
}

impl Node {
    /// Lets errands go to this route and to all below it. Returns its id.
    pub(super) fn expect_errands(&self, spellings: &Rc<Spellings>) -> u64 {
        let watch = || {
            let mut shape = Xxh3::new();
            shape.update(self.route.describe().as_bytes());
            for (_, child) in self.route.branches() {
                shape.update(&child.expect_errands(spellings).to_le_bytes());
            }
            Box::new(Watch {
                id: shape.digest(),
                spellings: spellings.clone(),
                reach: OnceCell::new(),
                is_pool: Cell::new(false),
            })
        };
        self.watch.get_or_init(watch).id
    }

    /// Once all routes are made: if errands can reach one of these pools, each looks out for them.
    pub fn share_errands<'a>(pools: impl Iterator<Item = &'a Self> + Clone) {
        let Some(marked) = pools.clone().find_map(|pool| pool.watch.get()) else { return };
        for pool in pools {
            pool.expect_errands(&marked.spellings);
            pool.watch.get().inspect(|watch| watch.is_pool.set(true));
        }
    }

    fn reach<'a>(&self, watch: &'a Watch) -> &'a Arc<[u64]> {
        watch.reach.get_or_init(|| {
            let mut ids = BTreeSet::new();
            self.gather(&mut ids);
            ids.into_iter().collect()
        })
    }

    fn gather(&self, ids: &mut BTreeSet<u64>) {
        if self.watch.get().is_some_and(|watch| ids.insert(watch.id)) {
            self.route.branches().iter().for_each(|(_, child)| child.gather(ids));
        }
    }

    /// Whether a request on this key would have to wait here.
    #[inline(always)]
    pub(super) fn has_errands(&self, key: &Key, proxy: &ProxyState) -> bool {
        self.watch.get().is_some() && self.has_line(key, proxy)
    }

    #[inline(never)]
    fn has_line(&self, key: &Key, proxy: &ProxyState) -> bool {
        !self.line(key, proxy).is_empty()
    }

    /// The errands on this key that may still reach this route.
    #[inline(never)]
    fn line(&self, key: &Key, proxy: &ProxyState) -> Line {
        let watch = self.watch.get().filter(|_| proxy.errands.count.load(SeqCst) > 0);
        let Some(watch) = watch else { return Line::new() };
        let ids =
            if watch.is_pool.get() { self.reach(watch) } else { std::slice::from_ref(&watch.id) };
        proxy.errands.reaching(ids, watch.spellings.stem(key))
    }

    pub(super) async fn wait_for_errands(&self, key: &Key, context: &Context) {
        // An errand waited before it set out, and may itself be waiting for a copy to land.
        if !context.is_errand() && !context.begun.is_copy() {
            wait_for(self.line(key, context.proxy())).await;
        }
    }

    /// For a key that this route is about to owe.
    pub(super) fn outdate_errands(&self, key: &Key, context: &Context) {
        if !context.is_errand() {
            self.line(key, context.proxy())
                .iter()
                .for_each(|it| it.is_outdated.store(true, SeqCst));
        }
    }

    /// Has `work` done on this route in the background. The route owes the key if `work` returns
    /// false, or if there is no room for it.
    pub(super) async fn send_errand(
        self: &Rc<Self>,
        key: &Key,
        len: usize,
        context: &Context,
        work: impl AsyncFnOnce(&Node, &Context) -> bool + 'static,
    ) {
        // What an errand broadcasts is part of it, and so keeps its place in the line.
        if context.is_errand() {
            if !work(self, &context.aside()).await {
                context.pass_over(self, key, false).await;
            }
            return;
        }
        let worker = context.journey.worker.clone();
        let (count, bytes) = worker.errands.get();
        let has_room = count < MOST_ERRANDS && bytes < MOST_BYTES && buffer::has_room(len);
        let Some(watch) = self.watch.get().filter(|_| has_room) else {
            context.count(Event::BroadcastDropped);
            return context.pass_over(self, key, false).await;
        };
        let errand = Arc::new(Errand {
            target: watch.id,
            reach: self.reach(watch).clone(),
            is_outdated: AtomicBool::new(false),
            running: Semaphore::new(0),
        });
        let stem = watch.spellings.stem(key);
        let earlier = worker.proxy.errands.enter(stem, &errand);
        worker.errands.set((count + 1, bytes + len));
        let Origin { listener, pool, .. } = &*context.journey.origin;
        let origin =
            Origin { client: NOBODY, peer: None, listener: listener.clone(), pool: pool.clone() };
        let context = context.afresh(Rc::new(origin));
        let (target, key) = (self.clone(), key.clone());
        tokio::task::spawn_local(async move {
            wait_for(earlier).await;
            if !work(&target, &context).await || errand.is_outdated.load(SeqCst) {
                context.pass_over(&target, &key, false).await;
            }
            context.posted().await;
            worker.proxy.errands.leave(stem, &errand);
            worker.errands.update(|(count, bytes)| (count - 1, bytes - len));
        });
    }
}
