//! Worker threads. Each has its own runtime, clients, server connections, Lua state and counters.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use super::admission::{self, Accepted};
use super::pipeline::Pipeline;
use super::udp;
use crate::gate::Gate;
use crate::generation::{Generation, Live, Tree};
use crate::meter::{Sampler, Totals, WORKERS};
use crate::net::Address;
use crate::pool::Servers;
use crate::{buffer, sys};

/// The longest that finished replies wait for the rest of their batch, give or take a tick.
const HOLD: Duration = Duration::from_millis(5);
/// Spare pipelines that outlast a second of traffic.
const MOST_SPARES: usize = 128;

pub enum Order {
    Serve(Accepted, Seat),
    /// Until the sender of the last field is dropped.
    ServeUdp(std::net::UdpSocket, Address, oneshot::Receiver<()>),
    /// Build this generation's tree, and switch to it once it is published.
    Prepare(Arc<Generation>, oneshot::Sender<Result<(), String>>),
    /// The prepared generation has been published, or never will be.
    Settle,
    /// Finish what is in flight and close every client.
    Stop,
}

/// One connection's place in its worker's count.
pub struct Seat(Arc<AtomicUsize>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

struct Handle {
    orders: mpsc::UnboundedSender<Order>,
    clients: Arc<AtomicUsize>,
}

/// The supervisor's side of the workers.
pub struct Workers(Vec<Handle>);

impl Workers {
    pub async fn start(live: &Arc<Live>) -> Result<Self, String> {
        let (mut handles, mut starts) = (Vec::new(), Vec::new());
        for index in 0..live.threads {
            let ((orders, inbox), (started, start)) =
                (mpsc::unbounded_channel(), oneshot::channel());
            let live = live.clone();
            let thread =
                std::thread::Builder::new().name(format!("worker-{index}")).stack_size(8 << 20);
            thread
                .spawn(move || run(live, inbox, started))
                .map_err(|error| format!("cannot start a worker: {error}"))?;
            handles.push(Handle { orders, clients: Arc::default() });
            starts.push(start);
        }
        all_succeed(starts).await.map(|()| Self(handles))
    }

    pub fn clients(&self) -> usize {
        self.0.iter().map(|worker| worker.clients.load(Relaxed)).sum()
    }

    /// Gives a connection or a UDP socket to the worker that has the fewest.
    pub fn deal(&self, order: impl FnOnce(Seat) -> Order) {
        if let Some(worker) = self.0.iter().min_by_key(|worker| worker.clients.load(Relaxed)) {
            worker.clients.fetch_add(1, Relaxed);
            let _ = worker.orders.send(order(Seat(worker.clients.clone())));
        }
    }

    pub fn tell(&self, mut order: impl FnMut() -> Order) {
        self.0.iter().for_each(|worker| _ = worker.orders.send(order()));
    }

    pub async fn prepare(&self, generation: &Arc<Generation>) -> Result<(), String> {
        let mut answers = Vec::new();
        self.tell(|| {
            let (done, answer) = oneshot::channel();
            answers.push(answer);
            Order::Prepare(generation.clone(), done)
        });
        all_succeed(answers).await
    }
}

async fn all_succeed(answers: Vec<oneshot::Receiver<Result<(), String>>>) -> Result<(), String> {
    join_all(answers)
        .await
        .into_iter()
        .try_for_each(|answer| answer.unwrap_or(Err("a worker has ended".into())))
}

pub(super) struct Worker {
    pub live: Arc<Live>,
    pub totals: Arc<Totals>,
    pub stopping: Cell<bool>,
    /// Every client's task, by its id.
    pub clients: RefCell<HashMap<u64, Waker>>,
    /// Borrowed by clients with requests in flight, so that an idle client holds none.
    #[allow(clippy::vec_box)]
    spare_pipelines: RefCell<Vec<Box<Pipeline>>>,
    /// Where finished replies wait for the rest of their batch.
    pub hold: Gate,
    tree: RefCell<Rc<Tree>>,
    prepared: RefCell<Option<Rc<Tree>>>,
    until_sample: Cell<u32>,
}

fn run(
    live: Arc<Live>,
    mut orders: mpsc::UnboundedReceiver<Order>,
    started: oneshot::Sender<Result<(), String>>,
) {
    // Everything that is ready runs before the next poll, so that each socket is written once.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .event_interval(4096)
        .build_local(Default::default());
    let mut servers = Servers::default();
    let ready = runtime
        .map_err(|error| format!("cannot start a worker: {error}"))
        .and_then(|runtime| Ok((runtime, Tree::new(live.current.load_full(), &mut servers)?)));
    let _ = started.send(ready.as_ref().map(|_| ()).map_err(String::clone));
    let Ok((runtime, tree)) = ready else { return };
    let worker = Rc::new(Worker {
        live,
        totals: WORKERS.get(""),
        stopping: Cell::default(),
        clients: RefCell::default(),
        spare_pipelines: RefCell::default(),
        hold: Gate::default(),
        tree: RefCell::new(tree),
        prepared: RefCell::default(),
        until_sample: Cell::default(),
    });
    runtime.spawn_local(worker.clone().release_holds());
    runtime.spawn_local(worker.clone().tidy());
    runtime.block_on(async {
        while let Some(order) = orders.recv().await {
            worker.obey(order, &mut servers);
        }
    });
}

impl Worker {
    fn obey(self: &Rc<Self>, order: Order, servers: &mut Servers) {
        match order {
            Order::Serve(accepted, seat) => {
                _ = spawn_local(admission::serve(self.clone(), accepted, seat))
            }
            Order::ServeUdp(socket, address, end) => {
                _ = spawn_local(udp::serve(self.clone(), socket, address, end))
            }
            Order::Prepare(generation, done) => {
                servers.prune();
                let _ = done.send(
                    Tree::new(generation, servers)
                        .map(|tree| _ = self.prepared.replace(Some(tree))),
                );
            }
            Order::Settle => {
                self.tree();
                self.prepared.take();
                // So that a stalled one moves to the new tree too.
                self.wake_clients();
            }
            Order::Stop => {
                self.stopping.set(true);
                self.wake_clients();
            }
        }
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
            |tree: &mut Rc<Tree>| Arc::ptr_eq(&tree.generation, &self.live.current.load());
        if let Some(tree) = self.prepared.borrow_mut().take_if(is_published) {
            self.tree.replace(tree);
        }
    }

    #[inline]
    pub fn lend_pipeline(&self) -> Box<Pipeline> {
        self.spare_pipelines.borrow_mut().pop().unwrap_or_default()
    }

    /// A spare counts against the budget, so none is kept at a request's expense.
    #[inline]
    pub fn return_pipeline(&self, pipeline: Box<Pipeline>) {
        if !buffer::is_short() {
            self.spare_pipelines.borrow_mut().push(pipeline);
        }
    }

    async fn release_holds(self: Rc<Self>) {
        self.hold.open_after(|| tokio::time::sleep(HOLD)).await;
    }

    /// Whether the next request is one of those that hot keys are found from.
    #[inline]
    pub fn takes_sample(&self) -> bool {
        let left = self.until_sample.get().checked_sub(1);
        // A fixed stride could fall in step with a client's pattern.
        self.until_sample.set(left.unwrap_or_else(|| fastrand::u32(..2 * Sampler::STRIDE - 1)));
        left.is_none()
    }

    /// Gives memory back after a burst.
    async fn tidy(self: Rc<Self>) {
        let mut seen = 0;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let is_quiet = std::mem::replace(&mut seen, self.totals.bytes_read.get()) == seen;
            let mut spare = self.spare_pipelines.borrow_mut();
            let (before, kept) = (spare.len(), if is_quiet { 1 } else { MOST_SPARES });
            spare.retain(|pipeline| !pipeline.is_large());
            spare.truncate(kept);
            if buffer::trim() > 0 || before > kept {
                sys::give_back();
            }
        }
    }
}
