//! Starting workers, and the orders that the control thread gives them.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use super::admission::{self, Accepted};
use super::seat::Seat;
use super::udp;
use super::worker::Worker;
use crate::generation::{Generation, Proxy};
use crate::net::Address;
use crate::sys;
use crate::turns::Nap;

type Done = oneshot::Sender<Result<(), String>>;

pub enum Order {
    Serve(Accepted, Seat),
    /// Until the sender of the last field is dropped.
    ServeUdp(std::net::UdpSocket, Address, oneshot::Receiver<()>),
    /// Build this generation's tree, and switch to it once it is published.
    Prepare(Arc<Generation>, Done),
    /// The prepared generation has been published, or never will be.
    Settle,
    /// Finish what is in flight and close every client.
    Stop,
}

/// A worker that has yet to run.
pub struct Job {
    index: usize,
    proxy: Arc<Proxy>,
    orders: mpsc::UnboundedReceiver<Order>,
    started: Done,
    nap: Arc<Nap>,
}

impl Job {
    /// Runs it on a thread and a runtime of its own.
    pub fn on_thread(self) -> std::io::Result<()> {
        let thread = std::thread::Builder::new().name(format!("worker-{}", self.index));
        let run = move || {
            let (before, after) = (self.nap.clone(), self.nap.clone());
            // Everything that is ready runs before the next poll, so that each socket is written once.
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .event_interval(4096)
                .on_thread_park(move || before.take())
                .on_thread_unpark(move || after.note_wake())
                .build_local(Default::default());
            match runtime {
                Ok(runtime) => runtime.block_on(self.work(true)),
                Err(error) => _ = self.started.send(Err(cannot_start(error))),
            }
        };
        thread.stack_size(8 << 20).spawn(run).map(drop)
    }

    /// Runs it beside the other tasks of the calling thread.
    #[cfg(test)]
    pub async fn run(self) {
        self.work(false).await;
    }

    /// Obeys orders until [`Workers`] is dropped.
    async fn work(mut self, has_own_thread: bool) {
        let worker = Worker::start(self.proxy, self.nap);
        let _ = self.started.send(worker.as_ref().map(drop).map_err(String::clone));
        let Ok(worker) = worker else { return };
        // Functions take turns by the thread's CPU time, which no simulation could repeat.
        if has_own_thread {
            spawn_local(worker.tree().worker.turns.scripts.clone().deal(sys::tick()));
        }
        spawn_local(admission::wake_on_input(worker.clone()));
        while let Some(order) = self.orders.recv().await {
            obey(&worker, order);
        }
    }
}

fn obey(worker: &Rc<Worker>, order: Order) {
    match order {
        Order::Serve(accepted, seat) => {
            _ = spawn_local(admission::serve(worker.clone(), accepted, seat))
        }
        Order::ServeUdp(socket, address, end) => {
            _ = spawn_local(udp::serve(worker.clone(), socket, address, end))
        }
        Order::Prepare(generation, done) => {
            let worker = worker.clone();
            spawn_local(async move { done.send(worker.prepare(generation).await) });
        }
        Order::Settle => worker.settle(),
        Order::Stop => {
            worker.stop();
            worker.dormitory.take_all().into_iter().for_each(|it| admission::wake(worker, it));
        }
    }
}

fn cannot_start(error: std::io::Error) -> String {
    format!("cannot start a worker: {error}")
}

struct Handle {
    orders: mpsc::UnboundedSender<Order>,
    clients: Arc<AtomicUsize>,
}

/// The control thread's side of the workers.
pub struct Workers(Vec<Handle>);

impl Workers {
    /// `launch` sets each worker running, as [`Job::on_thread`] does.
    pub async fn start(
        proxy: &Arc<Proxy>,
        launch: impl Fn(Job) -> std::io::Result<()>,
    ) -> Result<Self, String> {
        let (mut handles, mut starts) = (Vec::new(), Vec::new());
        for index in 0..proxy.threads {
            let ((orders, inbox), (started, start)) =
                (mpsc::unbounded_channel(), oneshot::channel());
            launch(Job {
                index,
                proxy: proxy.clone(),
                orders: inbox,
                started,
                nap: Arc::default(),
            })
            .map_err(cannot_start)?;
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
            let _ = worker.orders.send(order(Seat::among(&worker.clients)));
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
