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

use super::fleet::events::Span;
use super::log::Log;
use super::pipe::{End, SharedPath};
use super::scenario::{Files, MOST_SERVERS, address};
use super::server::Server;
use crate::clock::Clock;
use crate::config::{Config, Flags, Sources};
use crate::generation::{Backing, Discovered, Generation};
use crate::meter::Event;
use crate::net::Stream;
use crate::pool::{Dialling, Health, Host, Network, Remote};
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
        let number = number_of(&remote.address.to_string());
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
    /// Closing it tells the proxy to stop.
    reloads: Option<mpsc::UnboundedSender<(Files, usize)>>,
    stopped: oneshot::Receiver<()>,
    task: JoinHandle<()>,
    log: Log,
}

fn build(state: Arc<ProxyState>, files: Files, previous: Option<&Generation>) -> Arc<Generation> {
    let flags = Flags { config: Some("shuntly.toml".into()), ..Flags::default() };
    let sources = Sources::of([("shuntly.toml", &*files.toml), ("routes.lua", &*files.script)]);
    let config = Arc::new(Config::load(&flags, &sources).unwrap());
    Generation::build(state, config, previous, &Discovered::new(), Backing::Real).unwrap()
}

fn number_of(server: &str) -> Option<usize> {
    (0..MOST_SERVERS).find(|&it| address(it) == server)
}

fn note_unwitnessed(generation: &Generation, log: &Log) {
    for (health, _) in &generation.servers {
        let mut witnessed = generation.panels.iter().flat_map(|it| &it.servers);
        if !witnessed.any(|it| it.health.id == health.id) {
            log.events().unwitnessed |= number_of(&health.address).map_or(0, |it| 1 << it);
        }
    }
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
        log: &Log,
    ) -> Self {
        let host = Host::new(Clock::starting_at(unix_time), seed, Box::new(uplink));
        let (tasks, editions) = (LocalSet::new(), Rc::new(Cell::new((edition, edition))));
        let ((started, service), (reloads, mut orders)) =
            (oneshot::channel(), mpsc::unbounded_channel());
        let (served, (has_stopped, stopped), own_log) =
            (editions.clone(), oneshot::channel(), log.clone());
        tasks.spawn_local(async move {
            let generation = build(ProxyState::new(host), files, None);
            note_unwitnessed(&generation, &own_log);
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
                note_unwitnessed(&generation, &own_log);
                service.replace(&generation).await.unwrap();
                served.set((edition, served.get().1));
            }
            service.stop().await;
            _ = has_stopped.send(());
        });
        let frozen_until = Rc::new(Cell::new(Instant::now()));
        let task = spawn_local(drive(tasks, frozen_until.clone()));
        let service = service.await.expect("the proxy starts");
        let (reloads, log) = (Some(reloads), log.clone());
        Self { number, frozen_until, editions, service, reloads, stopped, task, log }
    }

    pub fn host(&self) -> Arc<Host> {
        self.service.proxy.host.clone()
    }

    /// Ends it as a signal would.
    pub async fn stop(mut self) {
        self.reloads = None;
        _ = (&mut self.stopped).await;
    }

    pub fn reload(&self, files: Files, edition: usize) {
        self.editions.set((self.editions.get().0, edition));
        self.reloads.iter().for_each(|it| _ = it.send((files.clone(), edition)));
    }

    pub fn accept(&self, stream: End, listener: usize) {
        let listener = self.service.proxy.current.load().config.listeners[listener].clone();
        let accepted = Accepted { stream: Box::new(|| Ok(Box::new(stream))), peer: None, listener };
        self.service.workers.deal(|seat| Order::Serve(accepted, seat));
    }

    /// The servers that are down, are owed or kept from some key, or have an open notice. Like a
    /// request, it has the boards read.
    pub fn troubles(&self) -> Vec<String> {
        let generation = self.service.proxy.current.load();
        let all = generation.servers.iter().map(|(health, _)| health);
        let host = &self.service.proxy.host;
        let trouble = |it: &Arc<Health>| {
            let has_notice = host.fleet.report.lock().notices.contains_key(&it.id);
            let (is_cleared, up, owed) = (it.is_cleared(host.clock.now()), it.is_up(), it.owed());
            (!it.is_clear() || it.is_behind() || has_notice || !is_cleared)
                .then(|| format!("{}, up: {up}, owed: {owed}, notice: {has_notice}", it.address))
        };
        all.filter_map(trouble).collect()
    }

    pub fn total(&self, event: Event) -> u64 {
        self.service.proxy.host.meters.total(event)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
        let (host, mut events) = (&self.service.proxy.host, self.log.events());
        events.deaths.push((self.number, self.log.now()));
        for spell in &host.fleet.report.lock().recent {
            let [first, last] =
                [spell.first, spell.last].map(|it| self.log.millis(host.clock.instant(it)));
            let (proxy, lapse, server) = (self.number, spell.lapse, &spell.server);
            self.log.note(|| format!("proxy {proxy} had {lapse:?} on {server}, {first} to {last}"));
            events.lapses.extend(number_of(server).map(|it| (it, Span::new(first, last))));
        }
    }
}
