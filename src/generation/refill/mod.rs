//! Refills servers in the background: one that came back empty, and the new homes of keys that move.
//!
//! A *patrol* reads each server's record, and begins a refill where one is due. One proxy then takes
//! the pool's lock and does the *job*: it lists the keys of each *source*, and copies those that a
//! *target* should have. `docs/refill.md` has the whole story.

mod copier;
mod hints;
mod job;
mod patrol;
mod reach;
mod subject;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub(super) use reach::{partners, stand_ins};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::reach::Reach;
use self::subject::Subject;
use super::Generation;
use crate::clock::Time;
use crate::pool::refill::PoolId;
use crate::pool::{Host, Pool, ServerId, Servers};
use crate::route::{Node, ProxyState, WorkerState};

/// Between patrols while a refill is under way, and the least between any two.
const BUSY_BEAT: Duration = Duration::from_millis(500);
const REST: Duration = Duration::from_millis(20);
/// How long a proxy without traffic goes on waiting for the others to take up its layout.
const WATCH: Duration = Duration::from_secs(15);
/// Batches that have been copied and are not yet checked.
const MOST_BATCHES: u32 = 128;

pub struct Refiller {
    /// It has connections of its own, so that no client's request queues behind a copy.
    worker: Rc<WorkerState>,
    /// Tells its locks from those of other proxies.
    owner: u64,
    batches: Arc<Semaphore>,
    /// Those of the present generation.
    tasks: RefCell<JoinSet<()>>,
    /// The layout of each pool, as of the generation before.
    layouts: RefCell<BTreeMap<PoolId, u64>>,
    /// A refill is under way, so patrols go on without traffic.
    is_busy: Cell<bool>,
    /// Since when each refill has had only sources left that cannot be listed.
    stuck: RefCell<BTreeMap<u64, Time>>,
    /// Since when each refill has failed to copy from a source that is up.
    failing: RefCell<BTreeMap<(u64, ServerId), Time>>,
    /// The servers of which it has said that they cannot take part.
    told: RefCell<BTreeSet<ServerId>>,
}

/// The refills of one generation.
struct Term {
    refiller: Rc<Refiller>,
    generation: Arc<Generation>,
    /// Made on first use, since it runs the route script.
    reach: OnceCell<Option<Reach>>,
    /// The way to each server of each pool, by the pool's place.
    nodes: RefCell<BTreeMap<(usize, ServerId), Rc<Node>>>,
    /// As of the last patrol.
    subjects: RefCell<Vec<Rc<Subject>>>,
    /// The pools that this proxy is refilling.
    working: RefCell<BTreeSet<PoolId>>,
    /// The server of each batch of missed writes that is under way.
    mending: RefCell<Vec<ServerId>>,
}

impl Refiller {
    pub fn new(state: Arc<ProxyState>) -> Rc<Self> {
        let owner = state.host.random().u64(..);
        let worker = WorkerState::new(state);
        worker.servers.replace(Servers::for_the_fleet());
        let (tasks, layouts, is_busy, stuck, failing, told) = Default::default();
        let batches = Arc::new(Semaphore::new(MOST_BATCHES as usize));
        Rc::new(Self { worker, owner, batches, tasks, layouts, is_busy, stuck, failing, told })
    }

    fn host(&self) -> &Host {
        self.worker.host()
    }

    /// Drops the work of the generation before, which a patrol finds again.
    pub fn adopt(self: &Rc<Self>, generation: &Arc<Generation>) {
        let refilled = generation.pools.iter().filter_map(|it| Some((it.refill?.pool, it)));
        let layouts = BTreeMap::from_iter(refilled.map(|(id, it)| (id, it.layout.id.0)));
        let before = self.layouts.replace(layouts.clone());
        let has_changed = |id: &PoolId| before.get(id).is_some_and(|it| *it != layouts[id]);
        let changed = Vec::from_iter(layouts.keys().copied().filter(has_changed));
        let refills = &self.host().refills;
        let has_copies = |it: &Pool| it.refill.is_some() && it.replicas > 1;
        let has_copies = generation.pools.iter().any(has_copies) || !generation.partners.is_empty();
        refills.reset(has_copies, self.host().clock.now());
        let drains = generation.pools.iter().any(|it| !it.draining.is_empty());
        if self.is_busy.get() || drains || !changed.is_empty() {
            refills.wanted.notify_one();
        }
        let (reach, nodes, subjects, working, mending) = Default::default();
        let (refiller, generation) = (self.clone(), generation.clone());
        let term = Rc::new(Term { refiller, generation, reach, nodes, subjects, working, mending });
        let mut tasks = JoinSet::new();
        tasks.spawn_local(term.clone().watch(changed));
        tasks.spawn_local(term.follow_hints());
        self.tasks.replace(tasks);
        self.worker.servers.borrow_mut().prune();
    }

    /// Copies no more, and waits for the checks of what it has copied.
    pub async fn stop(&self) {
        self.tasks.take();
        let _ = self.batches.acquire_many(MOST_BATCHES).await;
    }
}

impl Term {
    fn host(&self) -> &Host {
        self.refiller.host()
    }

    /// Patrols when a request asks for it, and by itself only while a refill is under way.
    async fn watch(self: Rc<Self>, mut changed: Vec<PoolId>) {
        let (host, mut jobs) = (self.host(), JoinSet::new());
        let (mut rest, mut watches_until) = (Duration::MAX, Time::default());
        loop {
            if timeout(rest, host.refills.wanted.notified()).await.is_ok() {
                watches_until = host.clock.now() + WATCH;
            }
            // So that the next generation patrols, if it comes before this patrol has ended.
            self.refiller.is_busy.set(true);
            let found = self.patrol(&std::mem::take(&mut changed)).await;
            let is_busy =
                !found.jobs.is_empty() || (found.waits && host.clock.now() < watches_until);
            self.refiller.is_busy.set(is_busy);
            rest = if is_busy { BUSY_BEAT } else { Duration::MAX };
            while jobs.try_join_next().is_some() {}
            for job in found.jobs {
                let (term, pool) = (self.clone(), job.subject.refill.pool);
                if self.working.borrow_mut().insert(pool) {
                    jobs.spawn_local(async move {
                        job.run(&term).await;
                        term.working.borrow_mut().remove(&pool);
                    });
                }
            }
            sleep(REST).await;
        }
    }
}
