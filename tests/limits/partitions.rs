//! Networks that drop packets without a word. Packet loss is in tests/soak, which checks traffic.

use crate::support::network::{Network, isolated};
use crate::support::{Client, Memcached, Proxy, Signal, addresses, wait_until};
use crate::{in_front_of, pool, start};

const HASTY: &str = "timeout = '2s'\nmax_failures = 1\nprobe_interval = '20ms'";
const TIMED_OUT: &str = "SERVER_ERROR server timed out";

#[derive(Clone, Copy, PartialEq)]
enum Lost {
    Requests,
    Replies,
    Both,
}

fn partition(network: &Network, server: &Memcached, lost: Lost) {
    match lost {
        Lost::Requests => network.discard(&format!("tcp dport {}", server.port)),
        Lost::Replies => network.discard(&format!("tcp sport {}", server.port)),
        Lost::Both => network.cut(server.port),
    }
}

fn heal(network: &Network, proxy: &Proxy, servers: u8) {
    network.heal();
    wait_until("every server is up and owes nothing", || {
        proxy.metric("shuntly_server_up") == f64::from(servers)
            && proxy.metric("shuntly_server_owed_keys") == 0.0
    });
}

fn keys() -> Vec<String> {
    (0..40).map(|number| format!("k{number}")).collect()
}

/// The values that a get of every key finds.
fn read_all(client: &mut Client) -> Vec<String> {
    client.send(format!("get {}\r\n", keys().join(" ")));
    client.values().unwrap().into_iter().map(|it| String::from_utf8(it.1).unwrap()).collect()
}

#[test]
fn a_silent_partition_times_out_spares_the_other_server_and_heals() {
    isolated(|network| {
        let servers = [Memcached::start(), Memcached::start()];
        let proxy = start(&format!("[pools.main]\nservers = {}\n{HASTY}", addresses(&servers)), "");
        let (mut client, mut other) = (proxy.client(), proxy.client());
        keys().iter().for_each(|key| assert_eq!(client.set(key, key), "STORED"));
        let [beyond, sound] = servers.each_ref().map(|server| read_all(&mut server.client()));
        partition(network, &servers[0], Lost::Both);
        client.send(format!("get {}\r\n", beyond[0]));
        assert_eq!(other.get(&sound[0]).unwrap(), sound[0]);
        assert_eq!(client.line(), TIMED_OUT);
        assert_eq!(client.ask(&format!("get {}", beyond[0])), "SERVER_ERROR server is down");
        assert_eq!(read_all(&mut client), sound);
        heal(network, &proxy, 2);
        assert_eq!(read_all(&mut client), keys());
    });
}

fn a_replica_returns_with_nothing_stale(network: &Network, lost: Lost) {
    let mut servers = [Memcached::start(), Memcached::start()];
    let pool = format!("[pools.main]\nservers = {}\nreplicas = 2\n{HASTY}", addresses(&servers));
    let proxy = start(&pool, "");
    let mut client = proxy.client();
    keys().iter().for_each(|key| assert_eq!(client.set(key, "old"), "STORED"));
    partition(network, &servers[0], lost);
    // The first of these is left in the network, to arrive when it heals.
    for value in ["stray", "new"] {
        keys()[..20].iter().for_each(|key| assert_eq!(client.set(key, value), "STORED"));
    }
    keys()[20..39]
        .iter()
        .for_each(|key| assert_eq!(client.ask(&format!("delete {key}")), "DELETED"));
    assert_eq!(read_all(&mut client), [&["new"; 20][..], &["old"]].concat());
    heal(network, &proxy, 2);
    // With the other copy gone, the one that was away answers. It may lack a write that it missed.
    servers[1].process.kill();
    let mut values = read_all(&mut client);
    values.retain(|value| value != "new");
    assert_eq!(values, ["old"]);
}

#[test]
fn a_replica_that_was_cut_off_returns_with_nothing_stale() {
    isolated(|network| a_replica_returns_with_nothing_stale(network, Lost::Both));
}

#[test]
fn a_replica_that_could_hear_but_not_answer_returns_with_nothing_stale() {
    isolated(|network| a_replica_returns_with_nothing_stale(network, Lost::Replies));
}

fn with_a_stand_in() -> (Proxy, [Memcached; 2]) {
    let servers = [Memcached::start(), Memcached::start()];
    let spare = pool(&servers[1].address(), "timeout = '20s'").replace("main", "spare");
    let toml = format!("{}\n{spare}", pool(&servers[0].address(), HASTY));
    (start(&toml, "return route.failover { pools.main, pools.spare }"), servers)
}

fn increments(server: &Memcached) -> u64 {
    server.client().stat("incr_hits") + server.client().stat("incr_misses")
}

fn an_incr_runs_at_most_once(network: &Network, lost: Lost) {
    let (proxy, [main, spare]) = with_a_stand_in();
    let mut client = proxy.client();
    assert_eq!(client.set("n", "0"), "STORED");
    partition(network, &main, lost);
    assert_eq!(client.ask("incr n 1"), TIMED_OUT);
    heal(network, &proxy, 2);
    wait_until("the key is served", || {
        client.set("n", "7") == "STORED" && main.client().get("n").is_some_and(|n| n == "7")
    });
    assert!((u64::from(lost == Lost::Replies)..=1).contains(&increments(&main)));
    assert_eq!(increments(&spare), 0);
    assert_eq!(client.ask("incr n 1"), "8");
}

#[test]
fn an_incr_that_was_lost_on_its_way_runs_at_most_once() {
    isolated(|network| an_incr_runs_at_most_once(network, Lost::Requests));
}

#[test]
fn an_incr_whose_reply_was_lost_runs_once() {
    isolated(|network| an_incr_runs_at_most_once(network, Lost::Replies));
}

#[test]
fn a_command_that_met_a_partition_while_connecting_goes_to_the_stand_in_alone() {
    isolated(|network| {
        let (proxy, [main, spare]) = with_a_stand_in();
        partition(network, &main, Lost::Both);
        assert_eq!(proxy.client().ask("incr n 1"), "NOT_FOUND");
        heal(network, &proxy, 2);
        assert_eq!(proxy.client().set("n", "1"), "STORED");
        assert_eq!(main.client().get("n").unwrap(), "1");
        assert_eq!([increments(&main), increments(&spare)], [0, 1]);
    });
}

#[test]
fn clients_that_vanish_without_a_fin_are_let_go() {
    isolated(|network| {
        // In this network, TCP gives up after three seconds and not fifteen minutes.
        std::fs::write("/proc/sys/net/ipv4/tcp_retries2", "3").unwrap();
        let server = Memcached::start();
        let proxy = in_front_of(&server, "");
        let (mut reader, mut idle, mut other) = (proxy.client(), proxy.client(), proxy.client());
        assert_eq!(other.set("big", vec![b'x'; 500_000]), "STORED");
        idle.expect("", "");
        server.process.freeze();
        reader.send(format!("mn\r\n{}", "get big\r\n".repeat(100)));
        assert_eq!(reader.line(), "MN");
        [&reader, &idle].into_iter().for_each(|client| network.cut_connection(client.0.get_ref()));
        server.process.signal(Signal::CONT);
        assert_eq!(other.get("big").unwrap().len(), 500_000);
        wait_until("the reader is closed", || proxy.metric("shuntly_connections") == 2.0);
        wait_until("its replies are freed", || proxy.metric("shuntly_buffer_bytes") < 1e5);
        // The idle one is owed nothing, so only a keepalive can find it out, in five minutes.
        let port = idle.0.get_ref().local_addr().unwrap().port();
        let socket = network.run(&format!("ss -Htno sport = :{} dport = :{port}", proxy.port));
        assert!(socket.contains("timer:(keepalive,4min"), "{socket}");
    });
}
