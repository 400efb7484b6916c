//! The proxy, its servers and its routes, and the faults that befall them.

use std::time::Duration;

use fastrand::Rng;

use crate::support::{Memcached, Proxy, Signal, addresses, wait_until};

const ROUTES: &str = r#"
local sides = { pools.plain, route.replicate { pools.spare, pools.plain, repair = true } }
return route.prefix {
  ["steady:"] = pools.steady,
  ["embedded:"] = pools.embedded,
  ["plain:"] = pools.plain,
  ["replicas:"] = pools.replicas,
  ["failover:"] = route.failover { pools.plain, route.ttl { pools.spare, max = "60s" } },
  ["near:"] = route.near { pools.replicas, cache = pools.near, ttl = "1s" },
  ["select:"] = route.select(function(req) return sides[req.key:byte(-1) % 2 + 1] end),
}
"#;
/// The servers before this one take the faults.
const STEADY: usize = 4;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// `kill -9`. The server returns empty once the proxy has marked it down.
    Kill,
    /// The same, but it returns at once.
    Restart,
    /// The server stops until it is marked down, and returns with its data and its backlog.
    Stall,
    /// Two servers stall together, so that some keys have no copy left.
    StallTwo,
    Reload,
    BadConfig,
    BadScript,
}

pub const FAULTS: [Fault; 7] = {
    use Fault::*;
    [Kill, Restart, Stall, StallTwo, Reload, BadConfig, BadScript]
};

pub struct Rig {
    pub proxy: Proxy,
    pub servers: Vec<Memcached>,
    rng: Rng,
}

/// A new `timeout` makes the proxy replace its connections, and a small `client_bytes` makes it
/// drop large values and read them again. No key moves.
fn config(servers: &[Memcached], client_bytes: &str, rng: &mut Rng) -> String {
    let hasty = format!("timeout = '{}ms'\nprobe_interval = '20ms'", rng.u32(2..4) * 50);
    let [plain, replicas, spare, steady] =
        [0..2, 0..3, 3..STEADY, STEADY..STEADY + 1].map(|range| addresses(&servers[range]));
    format!(
        "threads = 2\nroutes = 'routes.lua'\nlimits = {{ lua_time = '20s', client_bytes = '{client_bytes}' }}\n\
         [[listen]]\naddress = '127.0.0.1:${{PORT}}'\n\
         [[listen]]\naddress = 'udp:127.0.0.1:${{PORT}}'\n\
         [pools.plain]\nservers = {plain}\n{hasty}\n\
         [pools.replicas]\nservers = {replicas}\nreplicas = 2\n{hasty}\n\
         [pools.spare]\nservers = {spare}\n{hasty}\n\
         [pools.steady]\nservers = {steady}\ntimeout = '{}s'\n\
         [pools.embedded]\nembedded = {{ memory = '64MiB' }}\n\
         [pools.near]\nembedded = {{ memory = '4MiB' }}\n",
        rng.u32(20..22)
    )
}

impl Rig {
    pub fn start(mut rng: Rng) -> Self {
        let servers = Vec::from_iter((0..=STEADY).map(|_| Memcached::apart()));
        let toml = config(&servers, "4MiB", &mut rng);
        let proxy = Proxy::with_files(&[("shuntly.toml", &toml), ("routes.lua", ROUTES)]);
        Self { proxy, servers, rng }
    }

    /// Returns once the proxy has felt the fault and the fault is over. Recovery is not waited
    /// for, so that the next fault may meet it.
    pub fn inflict(&mut self, fault: Fault) {
        let victim = self.rng.usize(..STEADY);
        match fault {
            Fault::Kill => {
                self.servers[victim].process.kill();
                self.sit_out(&[victim]);
                self.servers[victim].restart();
            }
            Fault::Restart => self.servers[victim].restart(),
            Fault::Stall => self.stall(&[victim]),
            Fault::StallTwo => self.stall(&[victim, (victim + 1) % STEADY]),
            Fault::Reload => self.reload(),
            Fault::BadConfig => self.refuse("shuntly.toml", "[pools.plain]\nservers = ["),
            Fault::BadScript => self.refuse("routes.lua", "return route.failover { pools.gone }"),
        }
    }

    fn stall(&mut self, victims: &[usize]) {
        victims.iter().for_each(|&it| self.servers[it].process.freeze());
        self.sit_out(victims);
        victims.iter().for_each(|&it| self.servers[it].process.signal(Signal::CONT));
    }

    /// Lets an outage last until the servers are down and a little longer, perhaps over a reload.
    fn sit_out(&mut self, victims: &[usize]) {
        for &victim in victims {
            let up = format!("shuntly_server_up{{server=\"{}\"", self.servers[victim].address());
            self.await_metric(&up, |up| up == 0.0);
        }
        if self.rng.usize(..4) == 0 {
            self.reload();
        }
        std::thread::sleep(Duration::from_millis(self.rng.u64(..300)));
    }

    fn reload(&mut self) {
        let before = self.proxy.metric("shuntly_reloads_total");
        let client_bytes = if self.rng.bool() { "4MiB" } else { "16KiB" };
        self.proxy.write("routes.lua", ROUTES);
        self.proxy.write("shuntly.toml", &config(&self.servers, client_bytes, &mut self.rng));
        self.proxy.process.signal(Signal::HUP);
        self.await_metric("shuntly_reloads_total", |reloads| reloads > before);
        self.await_metric("shuntly_config_ok", |ok| ok == 1.0);
    }

    fn refuse(&mut self, file: &str, text: &str) {
        self.proxy.write(file, text);
        self.proxy.process.signal(Signal::HUP);
        self.await_metric("shuntly_config_ok", |ok| ok == 0.0);
        self.reload();
    }

    /// Scrapes at a pace that leaves the processor to the traffic.
    pub fn await_metric(&self, series: &str, holds: impl Fn(f64) -> bool) {
        wait_until(&format!("{series} is as it should be"), || {
            std::thread::sleep(Duration::from_millis(40));
            holds(self.proxy.metric(series))
        });
    }

    pub fn await_recovery(&self) {
        for server in &self.servers {
            let up = format!("shuntly_server_up{{server=\"{}\"", server.address());
            self.await_metric(&up, |up| up == 1.0);
        }
        self.await_metric("shuntly_server_owed_keys", |owed| owed == 0.0);
    }
}
