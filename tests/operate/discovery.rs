//! Members found through a real DNS server on loopback, and through a mock of ElastiCache.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use crate::rig::*;
use crate::support::*;

pub const SERVICE: &str = "_memcache._tcp.cache.test";
const KEYS: usize = 60;

pub struct Dns {
    pub port: u16,
    process: Option<Process>,
}

impl Dns {
    pub fn new() -> Self {
        Self { port: free_port(), process: None }
    }

    /// Serves only these: an address for each name, and an SRV record that points at it.
    pub fn publish(&mut self, records: &[(&str, &Node)]) {
        self.process = None;
        let mut command = Command::new("dnsmasq");
        command.args([
            "--no-daemon",
            "--conf-file=/dev/null",
            "--no-resolv",
            "--no-hosts",
            "--local=/test/",
        ]);
        command.args([
            "--bind-interfaces",
            "--listen-address=127.0.0.1",
            &format!("--port={}", self.port),
        ]);
        for (name, node) in records {
            command.arg(format!("--host-record={name}.test,{}", node.ip));
            command.arg(format!("--srv-host={SERVICE},{name}.test,{}", node.port));
        }
        self.process = Some(Process::spawn(command.stderr(Stdio::null())));
        wait_until("dnsmasq listens", || listens(self.port));
    }

    fn config(&self, pool: &str) -> String {
        let timing = "timeout = \"10s\"\nprobe_interval = \"20ms\"\ndiscover_interval = \"50ms\"";
        format!("nameservers = [\"127.0.0.1:{}\"]\n[pools.main]\n{timing}\n{pool}\n", self.port)
    }

    fn services(&self, grace: &str) -> String {
        self.config(&format!("discover = \"dnssrv+{SERVICE}\"\ndiscover_grace = \"{grace}\""))
    }
}

/// A memcached with a loopback address of its own, as a Pod has.
pub struct Node {
    pub ip: String,
    pub port: u16,
    _process: Process,
}

impl Node {
    fn start(last_byte: u8, port: u16) -> Self {
        let ip = format!("127.0.0.{last_byte}");
        let mut command = Command::new(std::env::var("MEMCACHED").unwrap_or("memcached".into()));
        let process = Process::spawn(command.args([
            "-u",
            "nobody",
            "-t",
            "1",
            "-l",
            &ip,
            "-p",
            &port.to_string(),
        ]));
        wait_until("memcached listens", || TcpStream::connect((&*ip, port)).is_ok());
        Self { ip, port, _process: process }
    }

    pub fn several<const N: usize>() -> [Self; N] {
        let port = free_port();
        std::array::from_fn(|index| Self::start(1 + index as u8, port))
    }

    pub fn keys(&self) -> Vec<usize> {
        let mut client =
            Client(BufReader::new(TcpStream::connect((&*self.ip, self.port)).unwrap()));
        (0..KEYS).filter(|n| client.get(&format!("k{n}")).is_some()).collect()
    }
}

/// Returns the keys whose write failed.
pub fn fill(proxy: &Proxy) -> Vec<usize> {
    let mut client = proxy.client();
    (0..KEYS).filter(|n| client.set(&format!("k{n}"), "v") != "STORED").collect()
}

pub fn has_members(proxy: &Proxy, nodes: &[&Node]) -> bool {
    let page = proxy.http("/metrics").1;
    let members =
        Vec::from_iter(page.lines().filter(|line| line.starts_with("shuntly_pool_member{")));
    let is_member =
        |node: &&Node| members.iter().any(|it| it.contains(&format!("{}:{}", node.ip, node.port)));
    members.len() == nodes.len() && nodes.iter().all(is_member)
}

pub fn wait_for_failures(proxy: &Proxy) {
    let before = proxy.metric("shuntly_discovery_failures_total");
    wait_until("discovery fails", || {
        proxy.metric("shuntly_discovery_failures_total") > before + 1.0
    });
}

#[test]
fn address_records_add_and_remove_members() {
    let (mut dns, [a, b]) = (Dns::new(), Node::several());
    dns.publish(&[("all", &a)]);
    let pool = format!("discover = \"dns+all.test:{}\"\ndiscover_grace = \"100ms\"", a.port);
    let proxy = Proxy::start(&dns.config(&pool), "");
    assert_eq!(
        (fill(&proxy), a.keys().len()),
        (vec![], KEYS),
        "the first request must find members"
    );
    dns.publish(&[("all", &a), ("all", &b)]);
    wait_until("b joins", || fill(&proxy).is_empty() && !b.keys().is_empty());
    assert!(has_members(&proxy, &[&a, &b]));
    dns.publish(&[("all", &b)]);
    wait_until("a leaves", || {
        has_members(&proxy, &[&b]) && fill(&proxy).is_empty() && b.keys().len() == KEYS
    });
}

#[test]
fn a_pod_keeps_its_keys_while_it_is_away_and_at_its_new_address() {
    let (mut dns, [a, b, c, moved]) = (Dns::new(), Node::several());
    dns.publish(&[("a", &a), ("b", &b)]);
    let proxy = Proxy::start(&dns.services("1h"), "");
    assert!(fill(&proxy).is_empty());
    let (of_a, of_b) = (a.keys(), b.keys());
    assert!(!of_a.is_empty() && !of_b.is_empty());

    // When b's new address has been seen, so has an answer without a.
    drop(a);
    dns.publish(&[("b", &c)]);
    wait_until("b moves", || fill(&proxy) == of_a && c.keys() == of_b);
    change(&proxy, "shuntly.toml", &format!("zone = \"z\"\n{}", dns.services("2h")));
    assert_eq!(fill(&proxy), of_a, "a reload must not end the grace period");

    dns.publish(&[("a", &moved), ("b", &c)]);
    wait_until("a returns", || fill(&proxy).is_empty());
    assert_eq!((moved.keys(), c.keys()), (of_a, of_b));
}

#[test]
fn a_new_pod_may_take_the_address_of_one_that_is_away() {
    let (mut dns, [a, b, c]) = (Dns::new(), Node::several());
    dns.publish(&[("a", &a), ("b", &b)]);
    let proxy = Proxy::start(&dns.services("1h"), "");
    dns.publish(&[("b", &a), ("c", &c)]);
    wait_until("c joins", || fill(&proxy).is_empty() && !c.keys().is_empty());
}

#[test]
fn an_empty_or_failed_answer_keeps_the_last_list() {
    let (mut dns, [a, b]) = (Dns::new(), Node::several());
    dns.publish(&[("a", &a), ("b", &b)]);
    let proxy = Proxy::start(&dns.services("0s"), "");
    dns.publish(&[]);
    wait_for_failures(&proxy);
    assert!(has_members(&proxy, &[&a, &b]) && fill(&proxy).is_empty());
    dns.process = None;
    wait_for_failures(&proxy);
    assert!(has_members(&proxy, &[&a, &b]) && fill(&proxy).is_empty());
    assert_says(&proxy.log(), &[SERVICE, "no such record"]);
    dns.publish(&[("b", &b)]);
    wait_until("a leaves", || has_members(&proxy, &[&b]));
}

#[test]
fn it_starts_before_its_servers_exist_and_finds_them_beside_a_bad_config() {
    let (mut dns, [a]) = (Dns::new(), Node::several());
    dns.publish(&[]);
    let proxy = Proxy::start(&dns.services("1m"), "");
    assert!(proxy.client().set("k", "v").starts_with("SERVER_ERROR"));
    proxy.write("shuntly.toml", "[pools");
    wait_until("it is refused", || proxy.metric("shuntly_config_ok") == 0.0);
    dns.publish(&[("a", &a)]);
    wait_until("a is found", || fill(&proxy).is_empty());
    assert_eq!(proxy.metric("shuntly_config_ok"), 0.0);
}

#[test]
fn a_reload_that_turns_to_discovery_fails_no_request() {
    let (mut dns, [a, b]) = (Dns::new(), Node::several());
    dns.publish(&[("b", &b)]);
    let proxy = Proxy::start(&dns.config(&format!("servers = [\"{}:{}\"]", a.ip, a.port)), "");
    proxy.write("shuntly.toml", &dns.services("1m").replace("cache.test", "misspelt.test"));
    wait_until("a name without servers is refused", || proxy.metric("shuntly_config_ok") == 0.0);
    assert!(fill(&proxy).is_empty());
    proxy.write("shuntly.toml", &dns.services("1m"));
    wait_until("b serves", || {
        assert!(fill(&proxy).is_empty());
        b.keys().len() == KEYS
    });
}

#[test]
fn a_host_name_is_resolved_again_and_takes_down_only_its_server() {
    let (mut dns, [a, b, moved]) = (Dns::new(), Node::several());
    dns.publish(&[("a", &a)]);
    let proxy = Proxy::start(
        &dns.config(&format!("servers = [\"a.test:{0}\", \"b.test:{0}\"]", a.port)),
        "",
    );
    let (of_b, of_a) = (fill(&proxy), a.keys());
    assert!(!of_a.is_empty() && !of_b.is_empty() && of_a.len() + of_b.len() == KEYS);
    drop(a);
    dns.publish(&[("a", &moved), ("b", &b)]);
    wait_until("both resolve", || fill(&proxy).is_empty());
    assert_eq!((moved.keys(), b.keys()), (of_a, of_b));
}

#[test]
fn without_nameservers_the_system_resolves_host_names() {
    let server = Memcached::start();
    let proxy = Proxy::with_flags(&["--server", &format!("localhost:{}", server.port)]);
    assert_eq!(proxy.client().set("k", "v"), "STORED");
    assert_eq!(server.client().get("k").as_deref(), Some("v"));
}

/// Answers `config get cluster` with the latest reply, and returns its port.
fn configuration_endpoint(reply: Arc<Mutex<String>>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            if BufReader::new(&stream)
                .lines()
                .next()
                .is_some_and(|it| it.is_ok_and(|it| it == "config get cluster"))
            {
                let _ = stream.write_all(reply.lock().unwrap().as_bytes());
            }
        }
    });
    port
}

fn cluster(version: u8, nodes: &[&Node]) -> String {
    let nodes =
        Vec::from_iter(nodes.iter().map(|it| format!("n-{0}.test|{0}|{1}", it.ip, it.port)));
    let body = format!("{version}\n{}\n", nodes.join(" "));
    format!("CONFIG cluster 0 {}\r\n{body}\r\nEND\r\n", body.len())
}

#[test]
fn discovered_nodes_can_be_placed_as_listed_ones_are() {
    // Only the default port is left out of a ketama label.
    network::isolated(|_| {
        let (mut dns, nodes) = (Dns::new(), [1, 2, 3].map(|n| Node::start(n, 11211)));
        let names = nodes.each_ref().map(|it| format!("n-{}", it.ip));
        dns.publish(&Vec::from_iter(names.iter().map(String::as_str).zip(&nodes)));
        let port = configuration_endpoint(Arc::new(Mutex::new(cluster(1, &nodes.each_ref()))));
        let place = |pool: &str| {
            let proxy = Proxy::start(&dns.config(&format!("placement = 'ketama'\n{pool}")), "");
            assert_eq!(proxy.client().ask("flush_all"), "OK");
            assert!(fill(&proxy).is_empty());
            nodes.each_ref().map(Node::keys)
        };
        for (label, entry) in [
            ("", "{ address = 'IP:11211', name = 'n-IP.test:11211' }"),
            ("discover_label = 'host'", "'n-IP.test:11211'"),
            ("discover_label = 'ip'", "'IP:11211'"),
        ] {
            let entries = nodes.each_ref().map(|it| entry.replace("IP", &it.ip));
            let listed = place(&format!("servers = [{}]", entries.join(", ")));
            for source in [format!("elasticache+127.0.0.1:{port}"), format!("dnssrv+{SERVICE}")] {
                assert_eq!(place(&format!("discover = '{source}'\n{label}")), listed, "{label}");
            }
        }
    });
}

#[test]
fn elasticache_nodes_follow_the_configuration_endpoint() {
    let (mut dns, [a, b]) = (Dns::new(), Node::several());
    dns.publish(&[("endpoint", &a)]);
    let reply = Arc::new(Mutex::new(cluster(1, &[&a])));
    let port = configuration_endpoint(reply.clone());
    let pool = format!("discover = \"elasticache+endpoint.test:{port}\"\ndiscover_grace = \"0s\"");
    let proxy = Proxy::start(&dns.config(&pool), "");
    assert!(fill(&proxy).is_empty());
    *reply.lock().unwrap() = cluster(2, &[&a, &b]);
    wait_until("b joins", || fill(&proxy).is_empty() && !b.keys().is_empty());
    let (cut_short, older) = (cluster(9, &[&a]).replace("END\r\n", ""), cluster(1, &[&a]));
    for bad in ["ERROR\r\n".into(), cluster(9, &[]), cut_short, older] {
        *reply.lock().unwrap() = bad;
        wait_for_failures(&proxy);
        assert!(has_members(&proxy, &[&a, &b]));
    }
    *reply.lock().unwrap() = cluster(3, &[&b]);
    wait_until("a leaves", || has_members(&proxy, &[&b]));
}
