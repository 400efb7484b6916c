//! Memory stays within `buffer_memory`, and is given back.

use std::io::Write;

use crate::support::{Client, Memcached, Proxy, Signal, addresses, wait_until};
use crate::{EMBEDDED, in_front_of, pool, start, wait_until_it_rests};

const VALUE: usize = 500_000;
const KIB_PER_MIB: usize = 1024;

fn read_values(client: &mut Client, count: usize) {
    let mut seen = 0;
    while seen < count {
        match client.line() {
            line if line == "END" => {}
            line => {
                assert_eq!(line, format!("VALUE big 0 {VALUE}"));
                assert_eq!(&client.bytes(VALUE + 2)[VALUE - 1..], b"x\r\n");
                seen += 1;
            }
        }
    }
}

fn survives_clients_that_never_read(proxy: &Proxy, commands: &str) {
    let mut other = proxy.client();
    assert_eq!(other.set("big", vec![b'x'; VALUE]), "STORED");
    let at_rest = proxy.process.kib("VmRSS");
    let mut stuck = Vec::from_iter((0..4).map(|_| proxy.client()));
    stuck.iter_mut().for_each(|client| client.send(commands));
    wait_until("replies pile up", || proxy.metric("shuntly_buffer_bytes") > 8e6);
    for round in 0..100 {
        assert_eq!(other.set("small", round.to_string()), "STORED");
        assert_eq!(other.get("small"), Some(round.to_string()));
    }
    assert_eq!(other.get("big").unwrap().len(), VALUE);
    wait_until_it_rests(proxy);
    // Nothing was lost by waiting.
    read_values(&mut stuck[0], 1000);
    assert!(proxy.process.kib("VmHWM") < at_rest + 128 * KIB_PER_MIB);
    drop(stuck);
    wait_until("memory is given back", || proxy.process.kib("VmRSS") < at_rest + 4 * KIB_PER_MIB);
}

#[test]
fn pipelined_gets_that_are_never_read_stay_within_the_budget() {
    let (server, commands) = (Memcached::start(), "get big\r\n".repeat(1000));
    survives_clients_that_never_read(&in_front_of(&server, ""), &commands);
}

#[test]
fn one_wide_get_that_is_never_read_stays_within_the_budget() {
    let (server, command) = (Memcached::start(), format!("get{}\r\n", " big".repeat(1000)));
    survives_clients_that_never_read(&in_front_of(&server, ""), &command);
    survives_clients_that_never_read(&start(EMBEDDED, ""), &command);
}

#[test]
fn a_value_read_again_never_shows_a_later_write() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "limits = { client_bytes = '64KiB' }");
    let mut client = proxy.client();
    assert_eq!(client.set("big", vec![b'x'; VALUE]), "STORED");
    let mut client = proxy.client();
    client.send("get big\r\n".repeat(40) + "set big 0 0 1\r\ny\r\n");
    read_values(&mut client, 40);
    assert_eq!([client.line(), client.line()], ["END", "STORED"]);
}

#[test]
fn a_second_read_that_a_full_queue_refuses_is_answered() {
    let (main, slow) = (Memcached::start(), Memcached::start());
    let settings = "timeout = '60s'\nmax_requests = 4";
    let pools =
        [pool(&slow.address(), settings).replace("main", "slow"), pool(&main.address(), settings)];
    let toml = format!("limits = {{ client_bytes = '6KiB' }}\n{}", pools.join("\n"));
    let proxy = start(&toml, "return route.prefix({ slow = pools.slow }, pools.main)");
    assert_eq!(proxy.client().set("k", [b'x'; 4000]), "STORED");
    let mut client = proxy.client();
    slow.process.freeze();
    client.send("get slow\r\nget k\r\nget k\r\n");
    wait_until("a value is dropped", || proxy.metric("shuntly_refetches_total") == 1.0);
    main.process.freeze();
    let mut others = [(); 9].map(|()| proxy.client());
    others.iter_mut().for_each(|client| client.send("get k\r\n"));
    let refused = "shuntly_requests_total{command=\"get\",result=\"error\"";
    wait_until("the queue is full", || proxy.metric(refused) == 1.0);
    slow.process.signal(Signal::CONT);
    assert_eq!([(); 2].map(|()| client.values().unwrap().len()), [0, 1]);
    assert_eq!(client.line(), "SERVER_ERROR too many requests in flight to the server");
}

#[test]
fn stalled_clients_are_closed_when_others_need_their_memory() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "buffer_memory = '16MiB'");
    let mut other = proxy.client();
    assert_eq!(other.set("big", vec![b'x'; VALUE]), "STORED");
    let at_rest = proxy.process.kib("VmRSS");
    let mut stalled = Vec::from_iter((0..40).map(|_| proxy.client()));
    for (index, client) in stalled.iter_mut().enumerate() {
        let half_a_set = [b"set k 0 0 1000000\r\n", &[b'x'; 600_000][..]].concat();
        let bytes = if index % 2 == 0 { half_a_set } else { b"get big\r\n".repeat(100) };
        client.0.get_mut().set_nonblocking(true).unwrap();
        let _ = client.0.get_mut().write(&bytes);
    }
    wait_until("one is closed", || proxy.metric("shuntly_evicted_connections_total") > 0.0);
    wait_until("large values pass again", || {
        other.send("get big\r\n");
        other.values().is_ok_and(|values| values[0].1.len() == VALUE)
    });
    assert!(proxy.process.kib("VmHWM") < at_rest + 24 * KIB_PER_MIB);
}

#[test]
fn an_idle_client_costs_under_two_kib() {
    const CLIENTS: usize = 900;
    let server = Memcached::start();
    let proxy = in_front_of(&server, "");
    let connect = |_| {
        let mut client = proxy.client();
        assert_eq!(client.get("key"), None);
        client
    };
    let _warm = Vec::from_iter((0..10).map(connect));
    let before = proxy.process.kib("RssAnon");
    let _idle = Vec::from_iter((0..CLIENTS).map(connect));
    let grown = proxy.process.kib("RssAnon").saturating_sub(before);
    assert!(grown < 2 * CLIENTS, "{grown} KiB for {CLIENTS} clients");
}

/// The rest of resident memory is the binary's own pages, which are far more in a debug build.
#[test]
fn two_workers_at_rest_take_little() {
    let servers = [(); 3].map(|()| Memcached::start());
    let pool = format!("[pools.main]\nservers = {}\ntimeout = '20s'", addresses(&servers));
    let proxy = Proxy::start(&format!("threads = 2\n{pool}"), "");
    for mut client in [proxy.client(), proxy.client()] {
        (0..100).for_each(|key| assert_eq!(client.set(&key.to_string(), "1"), "STORED"));
    }
    let (figure, most) = if cfg!(debug_assertions) { ("RssAnon", 4) } else { ("VmRSS", 12) };
    wait_until("it is at rest", || proxy.process.kib(figure) <= most * KIB_PER_MIB);
}

#[test]
fn memory_is_given_back_after_a_burst_although_its_clients_stay() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "");
    let mut clients = Vec::from_iter((0..200).map(|_| proxy.client()));
    clients.iter_mut().for_each(|client| assert_eq!(client.get("k"), None));
    let at_rest = proxy.process.kib("RssAnon");
    let burst = format!("set k 0 0 60000\r\n{}\r\nget{}\r\n", "x".repeat(60_000), " a".repeat(60));
    server.process.freeze();
    clients.iter_mut().for_each(|client| client.send(&burst));
    wait_until("it piles up", || proxy.process.kib("RssAnon") > at_rest + 10 * KIB_PER_MIB);
    server.process.signal(Signal::CONT);
    clients.iter_mut().for_each(|client| client.expect("", "STORED\r\nEND\r\n"));
    wait_until("it is given back", || proxy.process.kib("RssAnon") < at_rest + 2 * KIB_PER_MIB);
}

#[test]
fn a_client_that_stops_reading_holds_off_no_fill_after_a_reload() {
    let (old, new) = (Memcached::start(), Memcached::start());
    let config = |server: &Memcached| {
        let main = pool(&server.address(), "timeout = '20s'\nwarm_for = '1h'");
        format!("{main}\n{}", EMBEDDED.replace("main", "local"))
    };
    let proxy = start(&config(&old), "return route.prefix({ big = pools['local'] }, pools.main)");
    let (mut stuck, mut other) = (proxy.client(), proxy.client());
    assert_eq!([other.set("k", "1"), other.set("big", vec![b'x'; VALUE])], ["STORED"; 2]);
    stuck.send("get big\r\n".repeat(1000));
    wait_until("replies pile up", || proxy.metric("shuntly_buffer_bytes") > 3e6);
    proxy.write("shuntly.toml", &format!("routes = 'routes.lua'\nthreads = 1\n{}", config(&new)));
    proxy.process.signal(Signal::HUP);
    wait_until("it has reloaded", || proxy.metric("shuntly_reloads_total") >= 1.0);
    wait_until("the key is filled", || other.get("k").is_some());
    read_values(&mut stuck, 1000);
}
