//! The machines of one run, and what has happened on them.

use std::cell::{Cell, Ref, RefCell};
use std::time::Duration;

use fastrand::Rng;

use super::history::Operation;
use super::log::Log;
use super::pipe::{Path, SharedPath};
use super::proxy::{Proxy, Uplink};
use super::scenario::{Files, Scenario};
use super::server::Server;
use crate::meter::Event;

/// How far a proxy's wall clock can be from the servers', in seconds.
const MOST_SKEW: u64 = 300;

/// Where a proxy runs. It outlasts the proxy.
pub struct Machine {
    pub uplink: Uplink,
    pub proxy: RefCell<Option<Proxy>>,
    /// Its wall clock is this far ahead, less `MOST_SKEW`.
    skew: Duration,
}

pub struct World {
    pub scenario: Scenario,
    pub log: Log,
    pub servers: Vec<Server>,
    pub machines: Vec<Machine>,
    pub is_calm: Cell<bool>,
    /// The edition that is on every machine's disk.
    pub edition: Cell<usize>,
    pub history: RefCell<Vec<Operation>>,
    pub breaches: RefCell<Vec<String>>,
    /// The time of each tick.
    pub times: RefCell<Vec<u64>>,
    /// The machine of each proxy so far.
    pub starts: RefCell<Vec<usize>>,
    /// How many proxies have been told to stop, and have not ended.
    pub stopping: Cell<usize>,
}

impl World {
    pub fn new(scenario: Scenario, rng: &mut Rng, log: Log) -> Self {
        let limits = scenario.servers.iter().enumerate();
        let servers = Vec::from_iter(limits.map(|(it, &limit)| Server::new(it, limit, rng, &log)));
        scenario.old_server.inspect(|&old| servers[old].0.lock().memcached.is_old = true);
        let machines = Vec::from_iter((0..scenario.proxies.len()).map(|machine| {
            let skew = if rng.bool() { MOST_SKEW * 1000 } else { rng.u64(..2 * MOST_SKEW * 1000) };
            let window = if rng.bool() { 4096 } else { 1 << 20 };
            let paths = |it: &Server| (it.clone(), [(); 2].map(|()| Path::new(rng, window)));
            let uplink = Uplink { machine, servers: servers.iter().map(paths).collect() };
            Machine { uplink, proxy: RefCell::default(), skew: Duration::from_millis(skew) }
        }));
        let is_calm = Cell::new(!scenario.has_faults);
        let (edition, history, breaches, times, starts, stopping) = Default::default();
        Self {
            scenario,
            log,
            servers,
            machines,
            is_calm,
            edition,
            history,
            breaches,
            times,
            starts,
            stopping,
        }
    }

    /// Numbers operations and connections, and orders all that clients do.
    pub fn tick(&self) -> u64 {
        let mut times = self.times.borrow_mut();
        // No write has the number 0, which is also the flags of the proxies' own items.
        let tick = times.len().max(1);
        times.resize(tick + 1, self.log.now());
        tick as u64
    }

    pub fn proxy(&self, machine: usize) -> Ref<'_, Option<Proxy>> {
        self.machines[machine].proxy.borrow()
    }

    pub fn paths(&self) -> impl Iterator<Item = &SharedPath> {
        self.machines.iter().flat_map(|it| &it.uplink.servers).flat_map(|(_, paths)| paths)
    }

    /// Of the proxies that are running.
    pub fn total(&self, event: Event) -> u64 {
        let of = |machine| self.proxy(machine).as_ref().map_or(0, |it| it.total(event));
        (0..self.machines.len()).map(of).sum()
    }

    pub fn files(&self) -> Files {
        self.scenario.editions[self.edition.get()].clone()
    }

    pub async fn start(&self, machine: usize, files: Files, seed: u64) {
        let Machine { uplink, proxy, skew } = &self.machines[machine];
        let number = self.starts.borrow().len();
        self.starts.borrow_mut().push(machine);
        self.log.note(|| format!("machine {machine} starts proxy {number}"));
        let unix_time = self.log.unix_time() + *skew - Duration::from_secs(MOST_SKEW);
        let edition = self.edition.get();
        let files = (files, edition);
        let started = Proxy::start(number, files, (unix_time, seed), uplink.clone(), &self.log);
        proxy.replace(Some(started.await));
        if edition != self.edition.get() {
            self.reload(machine);
        }
    }

    pub fn reload(&self, machine: usize) {
        self.log.note(|| format!("machine {machine} reloads edition {}", self.edition.get()));
        self.proxy(machine).as_ref().inspect(|it| it.reload(self.files(), self.edition.get()));
    }
}
