//! One life of one proxy: the real code, in a set of tasks that can be frozen or dropped.

use std::cell::Cell;
use std::future::poll_fn;

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::ready;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{Instant, sleep_until};

use super::pipe::{End, SharedPath};
use super::scenario::{Files, address};
use super::server::Server;
use crate::clock::Clock;
use crate::config::{Config, Flags, Sources};
use crate::generation::{Backing, Discovered, Generation};
use crate::net::Stream;
use crate::pool::{Dialling, Host, Network, Remote};
use crate::route::ProxyState;
use crate::server::admission::Accepted;
use crate::server::{Job, Order};
use crate::supervisor::Service;

/// Simulated time stands still while there is work, so work without end must be counted.
const MOST_POLLS_AT_ONCE: usize = 20_000;

/// One machine's paths to each server and back.
#[derive(Clone)]
pub struct Uplink {
    pub machine: usize,
    pub servers: Vec<(Server, [SharedPath; 2])>,
}

impl Network for Uplink {
    fn locate<'a>(&'a self, _: &'a Remote) -> Dialling<'a, Vec<SocketAddr>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    fn dial<'a>(&'a self, remote: &'a Remote, _: &'a [SocketAddr]) -> Dialling<'a, Stream> {
        let number = (0..self.servers.len()).find(|&it| address(it) == remote.address.to_string());
        let (server, paths) = &self.servers[number.unwrap()];
        Box::pin(async { Ok(Box::new(server.connect(self.machine, paths).await?) as Stream) })
    }
}

pub struct Proxy {
    pub number: usize,
    pub frozen_until: Rc<Cell<Instant>>,
    /// The edition that it serves, and the latest that it has been told to load.
    pub editions: Rc<Cell<(usize, usize)>>,
    service: Rc<Service>,
    reloads: mpsc::UnboundedSender<(Files, usize)>,
    task: JoinHandle<()>,
}

fn build(state: Arc<ProxyState>, files: Files, previous: Option<&Generation>) -> Arc<Generation> {
    let flags = Flags { config: Some("shuntly.toml".into()), ..Flags::default() };
    let sources = Sources::of([("shuntly.toml", &*files.toml), ("routes.lua", &*files.script)]);
    let config = Arc::new(Config::load(&flags, &sources).unwrap());
    Generation::build(state, config, previous, &Discovered::new(), Backing::Real).unwrap()
}

async fn drive(mut tasks: LocalSet, frozen_until: Rc<Cell<Instant>>) {
    let (mut thaw, mut polls) = (pin!(sleep_until(Instant::now())), (Instant::now(), 0));
    let poll = poll_fn(|cx| {
        let now = Instant::now();
        if now < frozen_until.get() {
            thaw.as_mut().reset(frozen_until.get());
            ready!(thaw.as_mut().poll(cx));
        }
        polls = (now, if polls.0 == now { polls.1 + 1 } else { 0 });
        assert!(polls.1 < MOST_POLLS_AT_ONCE, "the proxy spins");
        Pin::new(&mut tasks).poll(cx)
    });
    poll.await
}

impl Proxy {
    pub async fn start(
        number: usize,
        (files, edition): (Files, usize),
        (unix_time, seed): (Duration, u64),
        uplink: Uplink,
    ) -> Self {
        let host = Host::new(Clock::starting_at(unix_time), seed, Box::new(uplink));
        let (tasks, editions) = (LocalSet::new(), Rc::new(Cell::new((edition, edition))));
        let ((started, service), (reloads, mut orders)) =
            (oneshot::channel(), mpsc::unbounded_channel());
        let served = editions.clone();
        tasks.spawn_local(async move {
            let generation = build(ProxyState::new(host), files, None);
            let threads = generation.config.threads;
            let launch = |job: Job| {
                spawn_local(job.run());
                Ok(())
            };
            let service = Rc::new(Service::start(generation, threads, launch).await.unwrap());
            _ = started.send(service.clone());
            while let Some((files, edition)) = orders.recv().await {
                let previous = service.proxy.current.load_full();
                let generation = build(previous.state.clone(), files, Some(&previous));
                service.replace(&generation).await.unwrap();
                served.set((edition, served.get().1));
            }
        });
        let frozen_until = Rc::new(Cell::new(Instant::now()));
        let task = spawn_local(drive(tasks, frozen_until.clone()));
        let service = service.await.expect("the proxy starts");
        Self { number, frozen_until, editions, service, reloads, task }
    }

    pub fn reload(&self, files: Files, edition: usize) {
        self.editions.set((self.editions.get().0, edition));
        _ = self.reloads.send((files, edition));
    }

    pub fn accept(&self, stream: End, listener: usize) {
        let listener = self.service.proxy.current.load().config.listeners[listener].clone();
        let accepted = Accepted { stream: Box::new(|| Ok(Box::new(stream))), listener };
        self.service.workers.deal(|seat| Order::Serve(accepted, seat));
    }

    /// The servers that are down, or are owed or kept from some key.
    pub fn troubles(&self) -> Vec<String> {
        let generation = self.service.proxy.current.load();
        let all = generation.servers.iter().map(|(health, _)| health);
        let troubled = all.filter(|it| !it.is_clear() || it.is_behind());
        troubled
            .map(|it| format!("{}, up: {}, owed: {}", it.address, it.is_up(), it.owed()))
            .collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}
