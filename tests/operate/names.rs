//! Names, through a real DNS server behind a relay that makes it slow, silent or wrong.
//!
//! Each test has a network of its own, and its proxy its own `/etc/resolv.conf` and `/etc/hosts`.

use std::net::{TcpStream, UdpSocket};
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use crate::discovery::{Dns, Node, SERVICE, fill, has_members, wait_for_failures};
use crate::rig::*;
use crate::support::network::isolated;
use crate::support::*;

const AAAA: u8 = 28;
const RESOLV: &str = "nameserver 127.0.0.1\n";
/// The system's resolver, and shuntly's own.
const BOTH_WAYS: [&str; 2] = ["", "nameservers = ['127.0.0.1:53']\n"];

enum Fate {
    Delay(u64),
    Drop,
    Fail,
}

type Rule = Box<dyn Fn(&str, u8) -> Fate + Send>;

struct Relay {
    dns: Dns,
    rule: Arc<Mutex<Rule>>,
}

impl Relay {
    fn start(records: &[(&str, &Node)]) -> Self {
        let mut dns = Dns::new();
        dns.publish(records);
        let rule = Arc::new(Mutex::<Rule>::new(Box::new(|_, _| Fate::Delay(0))));
        let (socket, shared, port) =
            (UdpSocket::bind("127.0.0.1:53").unwrap(), rule.clone(), dns.port);
        std::thread::spawn(move || {
            let mut packet = [0; 4096];
            while let Ok((len, peer)) = socket.recv_from(&mut packet) {
                let (name, end) = question(&packet);
                let fate = shared.lock().unwrap()(&name, packet[end - 3]);
                let socket = socket.try_clone().unwrap();
                std::thread::spawn(move || match fate {
                    Fate::Drop => Ok(0),
                    Fate::Fail => {
                        packet[2..12].copy_from_slice(&[0x81, 0x82, 0, 1, 0, 0, 0, 0, 0, 0]);
                        socket.send_to(&packet[..end], peer)
                    }
                    Fate::Delay(millis) => {
                        std::thread::sleep(Duration::from_millis(millis));
                        let upstream = UdpSocket::bind("127.0.0.1:0")?;
                        upstream.set_read_timeout(Some(PATIENCE))?;
                        upstream.send_to(&packet[..len], ("127.0.0.1", port))?;
                        let len = upstream.recv(&mut packet)?;
                        socket.send_to(&packet[..len], peer)
                    }
                });
            }
        });
        Self { dns, rule }
    }

    fn obey(&self, rule: impl Fn(&str, u8) -> Fate + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }
}

/// The name that a query asks for, and where its question ends.
fn question(packet: &[u8]) -> (String, usize) {
    let (mut labels, mut at) = (Vec::new(), 12);
    while let len @ 1.. = usize::from(packet[at]) {
        labels.push(String::from_utf8_lossy(&packet[at + 1..=at + len]).to_lowercase());
        at += 1 + len;
    }
    (labels.join("."), at + 5)
}

fn launch(toml: &str, resolv: &str) -> Proxy {
    let folder =
        folder(&[("shuntly.toml", toml), ("resolv.conf", resolv), ("hosts", ""), ("log", "")]);
    let (port, admin) = (free_port(), free_port());
    let script = format!(
        "mount --bind resolv.conf /etc/resolv.conf && mount --bind hosts /etc/hosts && \
         exec \"$0\" -c shuntly.toml -t 2 --listen 127.0.0.1:{port} --admin 127.0.0.1:{admin} &>log"
    );
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "bash", "-c", &script]).current_dir(&folder);
    let process = Process::spawn(command.arg(std::env::var("SHUNTLY").unwrap_or(SHUNTLY.into())));
    Proxy { process, port, admin, folder }
}

fn start(toml: &str, resolv: &str) -> Proxy {
    let proxy = launch(toml, resolv);
    wait_until("shuntly is ready", || proxy.log().contains("ready"));
    proxy
}

fn named(top: &str, host: &str, node: &Node, timeout: &str) -> String {
    let pool = format!("servers = ['{host}:{}']\ntimeout = '{timeout}'", node.port);
    format!("{top}[pools.main]\n{pool}\nprobe_interval = '20ms'\n")
}

fn discovered(source: &str) -> String {
    let timing = "discover_interval = '50ms'\ndiscover_grace = '0s'\nprobe_interval = '20ms'";
    format!("[pools.main]\ndiscover = '{source}'\ntimeout = '10s'\n{timing}\n")
}

#[track_caller]
fn wait_until_served(proxy: &Proxy) {
    wait_until("it is served", || proxy.client().set("k", "v") == "STORED");
}

#[track_caller]
fn wait_until_served_by(node: &Node, proxy: &Proxy) {
    Client::over(TcpStream::connect((&*node.ip, node.port)).unwrap()).set("where", &node.ip);
    wait_until("it has moved", || proxy.client().get("where").as_ref() == Some(&node.ip));
}

#[test]
fn a_lookup_may_take_longer_than_the_timeout() {
    isolated(|_| {
        let [a] = Node::several();
        let relay = Relay::start(&[("a", &a)]);
        relay.obey(|_, _| Fate::Delay(300));
        for top in BOTH_WAYS {
            wait_until_served(&start(&named(top, "a.test", &a, "200ms"), RESOLV));
        }
    });
}

#[test]
fn slow_answers_and_dropped_aaaa_queries_are_outlasted() {
    isolated(|_| {
        let [a] = Node::several();
        let relay = Relay::start(&[("a", &a)]);
        relay.obey(|_, kind| if kind == AAAA { Fate::Drop } else { Fate::Delay(1200) });
        let sources = [format!("dns+a.test:{}", a.port), format!("dnssrv+{SERVICE}")];
        let configs = [
            sources.map(|it| discovered(&it)),
            BOTH_WAYS.map(|top| named(top, "a.test", &a, "1s")),
        ];
        // Left to itself, the C library would wait for the AAAA reply for longer than the test does.
        let resolv = format!("{RESOLV}options timeout:30\n");
        for proxy in Vec::from_iter(configs.iter().flatten().map(|toml| launch(toml, &resolv))) {
            wait_until("shuntly is ready", || proxy.log().contains("ready"));
            wait_until_served(&proxy);
        }
    });
}

#[test]
fn a_resolver_that_hangs_holds_up_no_request_report_or_stop() {
    isolated(|_| {
        let (relay, (asks, asked)) = (Relay::start(&[]), mpsc::channel());
        relay.obey(move |name, _| {
            let _ = asks.send(name.to_owned());
            Fate::Drop
        });
        let resolv = format!("{RESOLV}options timeout:30 attempts:5\n");
        let servers = Vec::from_iter((0..50).map(|n| format!("n{n}.test:11211")));
        let toml = format!("[pools.main]\nservers = {servers:?}\nprobe_interval = '20ms'\n");
        let mut proxy = start(&toml, &resolv);
        assert_eq!(fill(&proxy).len(), 60);
        assert_eq!(proxy.http("/metrics").0, 200);
        wait_until("it says why", || proxy.log().contains("cannot resolve n"));

        let stop_while_it_asks = |proxy: &mut Proxy, name: &str| {
            wait_until("it asks", || asked.try_iter().any(|it| it == name));
            proxy.process.signal(Signal::TERM);
            assert_eq!(exit_code(&mut proxy.process), 0);
            assert!(!proxy.log().contains("discovery failed"), "it waited for the answer");
        };
        proxy.write("shuntly.toml", &discovered("dns+reload.test:11211"));
        stop_while_it_asks(&mut proxy, "reload.test");
        let mut starting = launch(&discovered("dns+start.test:11211"), &resolv);
        stop_while_it_asks(&mut starting, "start.test");
        assert!(!starting.log().contains("ready"));
    });
}

#[test]
fn the_last_address_outlives_an_outage_and_a_reload_but_not_its_record() {
    isolated(|_| {
        let [a] = Node::several();
        let mut relay = Relay::start(&[("a", &a)]);
        let proxies = BOTH_WAYS.map(|top| (top, start(&named(top, "a.test", &a, "10s"), RESOLV)));
        let mut seconds = 10;
        // Another timeout makes for new connections.
        let mut reconnect = |(top, proxy): &(&str, Proxy)| {
            seconds += 1;
            change(proxy, "shuntly.toml", &named(top, "a.test", &a, &format!("{seconds}s")));
            proxy.client().set("k", "v")
        };
        proxies.iter().for_each(|(_, proxy)| wait_until_served(proxy));
        relay.obey(|_, _| Fate::Fail);
        for it in &proxies {
            wait_until("it notices", || {
                assert_eq!(reconnect(it), "STORED");
                it.1.log().contains("the last known address stays")
            });
        }
        relay.obey(|_, _| Fate::Drop);
        proxies.iter().for_each(|it| assert_eq!(reconnect(it), "STORED"));
        relay.dns.publish(&[]);
        relay.obey(|_, _| Fate::Delay(0));
        for it in &proxies {
            wait_until("it is forgotten", || reconnect(it) != "STORED");
            wait_until("it says why", || it.1.log().contains("no such record"));
        }
    });
}

#[test]
fn a_name_is_followed_although_its_old_address_still_answers() {
    isolated(|_| {
        let [old, new] = Node::several();
        let mut relay = Relay::start(&[("a", &old)]);
        let proxies = BOTH_WAYS.map(|top| start(&named(top, "a.test", &old, "10s"), RESOLV));
        proxies.iter().for_each(|proxy| assert!(fill(proxy).is_empty()));
        relay.dns.publish(&[("a", &new)]);
        proxies.iter().for_each(|proxy| wait_until_served_by(&new, proxy));
    });
}

#[test]
fn a_name_that_gives_its_addresses_by_turns_is_not_followed_for_ever() {
    isolated(|_| {
        let nodes: [Node; 2] = Node::several();
        let _relay = Relay::start(&[]);
        let toml = |seconds| named(BOTH_WAYS[1], "a.test", &nodes[0], &format!("{seconds}s"));
        let (proxy, mut seconds) = (start(&toml(10), RESOLV), 10);
        for node in nodes.iter().cycle().take(8) {
            put(&proxy.path("hosts"), &format!("{} a.test\n", node.ip));
            Client::over(TcpStream::connect((&*node.ip, node.port)).unwrap()).set("at", &node.ip);
            wait_until("a new connection goes there", || {
                seconds += 1;
                change(&proxy, "shuntly.toml", &toml(seconds));
                proxy.client().get("at").as_ref() == Some(&node.ip)
            });
        }
        assert_eq!(proxy.log().matches("has a new address").count(), 2);
    });
}

#[test]
fn a_silent_address_does_not_hide_the_next() {
    isolated(|network| {
        let [silent, a] = Node::several();
        let _relay = Relay::start(&[]);
        network.discard(&format!("ip daddr {} tcp dport {}", silent.ip, a.port));
        let proxy = start(&named(BOTH_WAYS[1], "a.test", &a, "1s"), RESOLV);
        put(&proxy.path("hosts"), &format!("{} a.test\n{} a.test\n", silent.ip, a.ip));
        wait_until_served(&proxy);
        network.heal();
    });
}

#[test]
fn a_failure_under_a_search_list_is_not_an_absence() {
    isolated(|_| {
        let [a, other] = Node::several();
        let relay = Relay::start(&[("a.own", &a), ("a.last", &other)]);
        let fail = |domains: &'static [&str]| {
            relay.obey(move |name, _| match domains.iter().any(|it| name.contains(it)) {
                true => Fate::Fail,
                false => Fate::Delay(0),
            })
        };
        let toml = discovered(&format!("dns+a:{}", a.port));
        fail(&["broken"]);
        let proxy = start(&toml, &format!("{RESOLV}search broken.test own.test last.test\n"));
        assert!(has_members(&proxy, &[&a]));
        fail(&["broken", "own"]);
        wait_for_failures(&proxy);
        assert!(has_members(&proxy, &[&a]));

        let late =
            start(&discovered("dns+b.test:1"), &format!("{RESOLV}search own.test last.test\n"));
        for log in [proxy.log(), late.log()] {
            assert!(log.contains("lookup failed") && !log.contains("no such record"), "{log}");
        }
    });
}

#[test]
fn a_target_whose_lookup_fails_keeps_its_keys() {
    isolated(|_| {
        let [a, b] = Node::several();
        let relay = Relay::start(&[("a", &a), ("b", &b)]);
        relay.obey(|name, _| if name == "b.test" { Fate::Fail } else { Fate::Delay(0) });
        let proxy = start(&discovered(&format!("dnssrv+{SERVICE}")), RESOLV);
        let (of_b, of_a) = (fill(&proxy), a.keys());
        assert!(!of_b.is_empty() && !of_a.is_empty());
        relay.obey(|_, _| Fate::Delay(0));
        wait_until("b is found", || has_members(&proxy, &[&a, &b]) && fill(&proxy).is_empty());
        assert_eq!((a.keys(), b.keys()), (of_a, of_b));
    });
}

#[test]
fn changes_to_resolv_conf_and_hosts_need_no_reload() {
    isolated(|_| {
        let [a, b] = Node::several();
        let _relay = Relay::start(&[("a.right", &a)]);
        let configs = [discovered(&format!("dns+a:{}", a.port)), named("", "a", &a, "10s")];
        let proxies = configs.map(|toml| start(&toml, &format!("{RESOLV}search wrong.test\n")));
        for proxy in &proxies {
            assert!(proxy.client().set("k", "v").starts_with("SERVER_ERROR"));
            put(&proxy.path("resolv.conf"), &format!("{RESOLV}search right.test\n"));
            wait_until_served(proxy);
            put(&proxy.path("hosts"), &format!("{} a\n", b.ip));
        }
        proxies.iter().for_each(|proxy| wait_until_served_by(&b, proxy));
    });
}

#[test]
fn what_only_the_c_library_resolves_is_served() {
    isolated(|_| {
        let [a] = Node::several();
        wait_until_served(&start(&named("", "127.1", &a, "10s"), ""));
    });
}
