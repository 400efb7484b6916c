//! A proxy over one-server pools named `a`, `b`, `c` and so on, each behind a relay.

use crate::support::relay::{Fault, Relay};
use crate::support::{Client, Proxy, wait_until};

pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;

pub struct Rig {
    pub client: Client,
    pub proxy: Proxy,
    pub relays: Vec<Relay>,
}

impl Rig {
    pub fn new(pools: usize, lua: &str) -> Self {
        Self::with(pools, "", "timeout = \"20s\"", lua)
    }

    /// `top` opens the config, and `settings` go into every pool.
    pub fn with(pools: usize, top: &str, settings: &str, lua: &str) -> Self {
        let relays = Vec::from_iter((0..pools).map(|_| Relay::start()));
        let mut toml = format!("threads = 2\n{top}\n");
        if !top.contains("lua_time") {
            toml += "[limits]\nlua_time = \"10s\"\n";
        }
        for (name, relay) in ('a'..).zip(&relays) {
            toml += &format!(
                "[pools.{name}]\nservers = [{:?}]\nzone = \"{name}\"\nprobe_interval = \"5ms\"\n{settings}\n",
                relay.address()
            );
        }
        let proxy = Proxy::start(&toml, lua);
        Self { client: proxy.client(), proxy, relays }
    }

    pub fn direct(&self, pool: usize) -> Client {
        self.relays[pool].direct()
    }

    /// What each server holds under the key; `-` for nothing.
    pub fn copies(&self, key: &str) -> Vec<String> {
        self.relays.iter().map(|relay| relay.direct().get(key).unwrap_or("-".into())).collect()
    }

    /// Seconds left on one server, or -1 for an item that never expires.
    pub fn ttl(&self, pool: usize, key: &str) -> i64 {
        let line = self.direct(pool).ask(&format!("mg {key} t"));
        line.strip_prefix("HD t").unwrap().trim_end_matches(" Z").parse().unwrap()
    }

    pub fn server_metric(&self, name: &str, pool: usize) -> f64 {
        self.proxy
            .metric(&format!("shuntly_server_{name}{{server=\"{}\"", self.relays[pool].address()))
    }

    pub fn cut(&mut self, pool: usize) {
        self.relays[pool].inject(Fault::Cut);
        // Takes the worker round its loop, so that it has seen the close before the next command.
        (0..2).for_each(|_| self.client.expect("", ""));
    }

    /// Ends the fault, and waits until the server is in service and no server in service owes a key.
    pub fn heal(&mut self, pool: usize) {
        self.relays[pool].inject(Fault::None);
        let is_clear = |pool| {
            self.server_metric("up", pool) == 1.0 && self.server_metric("owed_keys", pool) == 0.0
        };
        let sound = Vec::from_iter(
            (0..self.relays.len()).filter(|&it| self.relays[it].fault() == Fault::None),
        );
        wait_until("the server is back", || is_clear(pool) && sound.iter().all(|&it| is_clear(it)));
    }

    /// The key's CAS token, through the proxy.
    pub fn token(&mut self, key: &str) -> u64 {
        self.client.ask(&format!("mg {key} c")).strip_prefix("HD c").unwrap().parse().unwrap()
    }
}

#[track_caller]
pub fn assert_fails(line: String) {
    assert!(line.starts_with("SERVER_ERROR "), "{line}");
}
