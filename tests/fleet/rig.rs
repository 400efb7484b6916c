//! Three servers and a gutter, 900 keys, and as many proxies as a test starts.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::gate::{Fault, Gate};
use crate::support::{Client, Proxy, binary, wait_until};

pub const KEYS: usize = 900;
pub const BOARD: &str = "shuntly:b1:board";
/// How long a proxy that saw no outage may still serve what another has overwritten.
pub const PROMISED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Replicas,
    Gutter,
    Both,
    /// `route.replicate` over pools of one server.
    Replicate,
    /// Nothing takes a failed write.
    Plain,
}

pub struct Rig {
    /// The first is the one that fails, and the last is the gutter.
    pub gates: [Gate; 4],
    shape: Shape,
    settings: String,
    /// Whether each key has a copy on the server that fails.
    pub is_exposed: Vec<bool>,
    /// The value that every key was last given.
    version: Cell<u32>,
}

/// What reading every key found.
#[derive(Debug, Default, PartialEq)]
pub struct Found {
    pub stale: usize,
    /// Keys that gave no value, although none of their servers has failed.
    pub lost: usize,
}

pub fn key(number: usize) -> String {
    format!("key:{number}")
}

/// The value of every key. An error counts as none.
pub fn read_all(mut client: Client) -> Vec<Option<String>> {
    client.send(String::from_iter((0..KEYS).map(|it| format!("get {}\r\n", key(it)))));
    let value = |_| Some(String::from_utf8(client.values().ok()?.pop()?.1).unwrap());
    (0..KEYS).map(value).collect()
}

pub fn lapses(proxy: &Proxy, reason: &str) -> f64 {
    proxy.metric(&format!("shuntly_fleet_lapses_total{{reason=\"{reason}\""))
}

impl Rig {
    /// Every key is stored through the proxy that it returns. `settings` are those of each pool.
    pub fn filled(shape: Shape, settings: &str) -> (Self, Proxy) {
        let (gates, version) = (std::array::from_fn(|_| Gate::start()), Cell::new(0));
        let settings = format!("timeout = \"20s\"\nprobe_interval = \"20ms\"\n{settings}");
        let mut rig = Self { gates, shape, settings, is_exposed: Vec::new(), version };
        let proxy = rig.proxy();
        rig.write(&proxy);
        rig.is_exposed = read_all(rig.victim().direct()).iter().map(Option::is_some).collect();
        assert!((150..750).contains(&rig.exposed().count()));
        (rig, proxy)
    }

    pub fn proxy(&self) -> Proxy {
        self.proxy_as(&binary())
    }

    pub fn proxy_as(&self, binary: &Path) -> Proxy {
        let pool = |name: &str, gates: &[Gate], replicas: u8| {
            let servers = Vec::from_iter(gates.iter().map(|it| &it.address));
            let settings = &self.settings;
            format!("[pools.{name}]\nservers = {servers:?}\nreplicas = {replicas}\n{settings}\n")
        };
        let (main, gutter) = self.gates.split_at(3);
        let failover = "route.failover { pools.main, pools.gutter }";
        let (pools, routes) = match self.shape {
            Shape::Plain => (pool("main", main, 1), "pools.main"),
            Shape::Replicas => (pool("main", main, 2), "pools.main"),
            Shape::Gutter => (pool("main", main, 1) + &pool("gutter", gutter, 1), failover),
            Shape::Both => (pool("main", main, 2) + &pool("gutter", gutter, 1), failover),
            Shape::Replicate => (
                ["a", "b", "c"]
                    .iter()
                    .zip(main.chunks(1))
                    .map(|(it, to)| pool(it, to, 1))
                    .collect(),
                "route.hash { route.replicate { pools.a, pools.b }, \
                 route.replicate { pools.b, pools.c }, route.replicate { pools.c, pools.a } }",
            ),
        };
        let top = "threads = 2\n[shutdown]\ndeadline = \"2s\"\n";
        Proxy::start_as(binary, &format!("{top}{pools}"), &format!("return {routes}"))
    }

    /// One that has read every key, so that it is connected and has seen every server up.
    pub fn reader(&self) -> Proxy {
        let proxy = self.proxy();
        self.assert_all_hit(&proxy);
        proxy
    }

    pub fn victim(&self) -> &Gate {
        &self.gates[0]
    }

    pub fn exposed(&self) -> impl Iterator<Item = usize> {
        (0..KEYS).filter(|it| self.is_exposed[*it])
    }

    /// Sends a new value for every key, or a delete for those that `deletes` picks.
    pub fn begin_writes(&self, proxy: &Proxy, deletes: impl Fn(usize) -> bool) -> Client {
        self.version.update(|it| it + 1);
        let (mut client, version) = (proxy.client(), self.version.get());
        client.send(String::from_iter((0..KEYS).map(|it| match deletes(it) {
            true => format!("delete {}\r\n", key(it)),
            false => format!("set {} 0 0 4\r\n{version:04}\r\n", key(it)),
        })));
        client
    }

    #[track_caller]
    pub fn write(&self, proxy: &Proxy) {
        let mut client = self.begin_writes(proxy, |_| false);
        (0..KEYS).for_each(|_| assert_eq!(client.line(), "STORED"));
    }

    /// Through a proxy that cannot reach the victim. A plain pool gets deletes there, which fail.
    #[track_caller]
    pub fn write_in_outage(&self, proxy: &Proxy) {
        let fails = |number: usize| self.shape == Shape::Plain && self.is_exposed[number];
        let mut client = self.begin_writes(proxy, fails);
        for number in 0..KEYS {
            let reply = client.line();
            assert!(
                reply.starts_with(["STORED", "SERVER_ERROR"][usize::from(fails(number))]),
                "{reply}"
            );
        }
    }

    /// Leaves writes that only the witnesses know of, with the victim still cut off.
    pub fn orphan_writes(&self, mut writer: Proxy) {
        self.victim().fail(Fault::Cut);
        self.write_in_outage(&writer);
        writer.process.kill();
    }

    pub fn read(&self, proxy: &Proxy) -> Found {
        let (mut found, latest) = (Found::default(), format!("{:04}", self.version.get()));
        for (value, is_exposed) in read_all(proxy.client()).iter().zip(&self.is_exposed) {
            found.stale += usize::from(value.as_ref().is_some_and(|it| *it != latest));
            found.lost += usize::from(value.is_none() && !is_exposed);
        }
        found
    }

    #[track_caller]
    pub fn assert_fresh(&self, proxy: &Proxy) {
        assert_eq!(self.read(proxy), Found::default());
    }

    #[track_caller]
    pub fn assert_all_hit(&self, proxy: &Proxy) {
        let latest = Some(format!("{:04}", self.version.get()));
        assert_eq!(read_all(proxy.client()).iter().filter(|it| **it == latest).count(), KEYS);
    }

    /// Lets the promised second pass under steady traffic, so that the proxy makes no pause.
    pub fn keep_busy(&self, proxy: &Proxy) {
        let (mut client, began) = (proxy.client(), Instant::now());
        let mut keys = (0..KEYS).cycle();
        wait_until("a second has passed", || {
            client.send(format!("get {}\r\n", key(keys.next().unwrap())));
            let _ = client.values();
            began.elapsed() > PROMISED
        });
    }

    /// Until the proxy uses every server again, and no notice is open.
    pub fn settle(&self, proxy: &Proxy) {
        let probe = key(self.exposed().next().unwrap());
        wait_until("all is delivered", || {
            let mut client = proxy.client();
            client.send(format!("get {probe}\r\n"));
            client.values().is_ok()
                && !proxy.http("/status").1.contains("\"up\":false")
                && proxy.metric("shuntly_server_owed_keys") == 0.0
                && self.gates.iter().all(|it| notices(it).is_empty())
        });
    }
}

/// The id of each notice on the server's board.
pub fn notices(gate: &Gate) -> Vec<String> {
    let board = gate.direct().get(BOARD).unwrap_or_default();
    let notices = board.lines().filter(|line| line.starts_with("notice "));
    notices.map(|line| line.rsplit(' ').next().unwrap().into()).collect()
}

/// The key and the text of each segment of those notices.
pub fn segments(gate: &Gate) -> Vec<(String, String)> {
    let (mut direct, mut found) = (gate.direct(), Vec::new());
    for id in notices(gate) {
        let head = direct.get(&format!("shuntly:b1:{id}:head")).unwrap();
        for number in 1..=((1 << 63) - head.trim().parse::<u64>().unwrap()) as u32 {
            direct.send(format!("get shuntly:b1:{id}:{number}\r\n"));
            found.extend(direct.values().unwrap());
        }
    }
    found.into_iter().map(|(key, value)| (key, String::from_utf8_lossy(&value).into())).collect()
}
