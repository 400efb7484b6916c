//! What one worker's clients share. Each worker has its own clients, server connections, Lua
//! state and counters.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::task::spawn_local;

use super::allowance::Allowance;
use super::dormant::Dormitory;
use super::pipeline::Pipeline;
use crate::clock::{Clock, Time};
use crate::gate::Gate;
use crate::generation::{Generation, Proxy, Tree};
use crate::meter::tap::Tap;
use crate::meter::{Event, Stride, Totals};
use crate::pool::Servers;
use crate::route::WorkerState;
use crate::turns::{Lane, Nap};
use crate::{buffer, sys};

/// The longest that finished replies wait for the rest of their batch, give or take a tick.
const BATCH_WAIT: Duration = Duration::from_millis(5);
/// How often a tree that has been replaced is looked at, until its last request has ended.
const RETIREMENT: Duration = Duration::from_millis(10);
/// Spare pipelines that outlast a second of traffic.
const MOST_SPARES: usize = 128;
/// With fewer clients that have a task, none becomes dormant. A sweep wakes so many at a time.
const CROWD: usize = 128;

pub(super) struct Worker {
    pub proxy: Arc<Proxy>,
    pub clock: Clock,
    pub totals: Arc<Totals>,
    /// Picks the requests that hot keys are found from.
    pub stride: Stride,
    pub tap: Tap,
    pub stopping: Cell<bool>,
    /// When a client that had waited for buffer memory last had its reply.
    pub last_fed: Cell<Time>,
    /// When the last of those that wait for it will look again.
    pub last_look: Cell<Time>,
    /// Every client's task, by its number.
    pub clients: RefCell<BTreeMap<u64, Waker>>,
    pub dormitory: Dormitory,
    /// Counts the times that they have all been woken, to see whether they are idle.
    pub sweep: Cell<u8>,
    /// Borrowed by clients with requests in flight, so that an idle client holds none.
    #[allow(clippy::vec_box)]
    spare_pipelines: RefCell<Vec<Box<Pipeline>>>,
    /// Where finished replies wait for the rest of their batch.
    pub batches: Gate,
    pub allowance: Allowance,
    pub heavy: Rc<Lane>,
    pub nap: Arc<Nap>,
    tree: RefCell<Rc<Tree>>,
    prepared: RefCell<Option<Rc<Tree>>>,
}

/// Frees a tree between requests, since a large one takes long.
fn retire(tree: Rc<Tree>) {
    spawn_local(async move {
        while Rc::strong_count(&tree) > 1 {
            tokio::time::sleep(RETIREMENT).await;
        }
        // Without a stack for that, it is freed at once.
        let _ = sys::in_slices(|| drop(tree)).await;
    });
}

impl Worker {
    /// Builds the first tree, and starts the worker's own tasks on this thread.
    pub fn start(proxy: Arc<Proxy>, nap: Arc<Nap>) -> Result<Rc<Self>, String> {
        let generation = proxy.current.load_full();
        let state = WorkerState::new(generation.state.clone());
        state.servers.replace(Servers::for_a_worker(nap.clone()));
        let (light, heavy) = (state.turns.light.clone(), state.turns.heavy.clone());
        let tree = RefCell::new(Tree::new(generation, state)?);
        let seed = proxy.host.random().u64(..);
        let worker = Rc::new(Self {
            clock: proxy.host.clock,
            totals: proxy.host.meters.workers.get(""),
            stride: Stride::new(seed),
            tap: Tap::new(&proxy.host.meters, !seed),
            proxy,
            stopping: Cell::default(),
            last_fed: Cell::default(),
            last_look: Cell::default(),
            clients: RefCell::default(),
            dormitory: Dormitory::default(),
            sweep: Cell::default(),
            spare_pipelines: RefCell::default(),
            batches: Gate::default(),
            allowance: Allowance::default(),
            heavy,
            nap,
            tree,
            prepared: RefCell::default(),
        });
        spawn_local(worker.clone().release_batches());
        spawn_local(worker.clone().tidy());
        spawn_local(worker.clone().lend_bytes());
        spawn_local(light.deal());
        spawn_local(worker.heavy.clone().deal());
        Ok(worker)
    }

    pub fn count(&self, event: Event) {
        self.proxy.host.meters.count(event);
    }

    /// Builds a generation's tree between requests, to switch to once that is published.
    pub async fn prepare(&self, generation: Arc<Generation>) -> Result<(), String> {
        let state = self.tree.borrow().worker.clone();
        state.servers.borrow_mut().prune();
        let built = sys::in_slices(|| Tree::new(generation, state)).await;
        let tree = built.map_err(|error| format!("cannot build the routes: {error}"))??;
        self.prepared.replace(Some(tree));
        Ok(())
    }

    /// The prepared generation has been published, or never will be.
    pub fn settle(&self) {
        self.tree();
        self.prepared.take().into_iter().for_each(retire);
        // So that a stalled one moves to the new tree too.
        self.wake_clients();
    }

    pub fn stop(&self) {
        self.stopping.set(true);
        self.wake_clients();
    }

    fn wake_clients(&self) {
        self.clients.borrow().values().for_each(Waker::wake_by_ref);
    }

    /// The tree of the published generation. Every worker has it before it is published, so a
    /// request that follows another never meets an older tree.
    #[inline]
    pub fn tree(&self) -> Rc<Tree> {
        if self.prepared.borrow().is_some() {
            self.switch_if_published();
        }
        self.tree.borrow().clone()
    }

    #[cold]
    fn switch_if_published(&self) {
        let is_published =
            |tree: &mut Rc<Tree>| Arc::ptr_eq(&tree.generation, &self.proxy.current.load());
        if let Some(tree) = self.prepared.borrow_mut().take_if(is_published) {
            retire(self.tree.replace(tree));
        }
    }

    #[inline]
    pub fn lend_pipeline(&self) -> Box<Pipeline> {
        self.nap.add_waiting_clients(1);
        self.spare_pipelines.borrow_mut().pop().unwrap_or_default()
    }

    /// A spare counts against the budget, so none is kept at a request's expense.
    #[inline]
    pub fn return_pipeline(&self, pipeline: Box<Pipeline>) {
        self.nap.add_waiting_clients(-1);
        if !buffer::is_short() {
            self.spare_pipelines.borrow_mut().push(pipeline);
        }
    }

    async fn release_batches(self: Rc<Self>) {
        self.batches.open_after(|| tokio::time::sleep(BATCH_WAIT)).await;
    }

    async fn lend_bytes(self: Rc<Self>) {
        self.allowance.deal().await;
    }

    /// Lets idle clients become dormant. Returns whether many have.
    async fn sweep(&self) -> bool {
        let (before, mut next) = (self.clients.borrow().len(), 0);
        if before <= CROWD {
            return false;
        }
        self.sweep.update(|sweep| sweep.wrapping_add(1));
        for _ in 0..before.div_ceil(CROWD) {
            for (client, waker) in self.clients.borrow().range(next..).take(CROWD) {
                next = client + 1;
                waker.wake_by_ref();
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.clients.borrow().len() + CROWD < before
    }

    /// Gives memory back after a burst.
    async fn tidy(self: Rc<Self>) {
        let mut seen = 0;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let has_thinned = self.sweep().await;
            let is_quiet = std::mem::replace(&mut seen, self.totals.bytes_read.get()) == seen;
            let mut spare = self.spare_pipelines.borrow_mut();
            let (before, kept) = (spare.len(), if is_quiet { 1 } else { MOST_SPARES });
            spare.retain(|pipeline| !pipeline.is_large());
            spare.truncate(kept);
            if buffer::trim() || before > kept || has_thinned {
                sys::give_back();
            }
        }
    }
}
