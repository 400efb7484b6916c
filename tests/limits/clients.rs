//! Clients that drip, vanish, flood or go past a limit.

use std::net::Shutdown;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::support::{Client, Memcached, Signal, addresses, wait_until};
use crate::{in_front_of, wait_until_it_rests};

#[test]
fn dripped_bytes_are_served_and_delay_nobody() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "");
    let (mut slow, mut other) = (proxy.client(), proxy.client());
    for byte in b"set k 0 0 2\r\nhi\r\nget k\r\n" {
        slow.send([*byte]);
        assert_eq!(other.get("absent"), None);
    }
    assert_eq!(slow.line(), "STORED");
    assert_eq!(slow.values().unwrap(), [("k".into(), b"hi".into())]);
}

#[test]
fn a_half_close_gets_its_replies_and_half_a_value_is_never_stored() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "");
    let mut client = proxy.client();
    client.send("set a 0 0 1\r\n1\r\nget a\r\nset b 0 0 5\r\nab");
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.rest(), b"STORED\r\nVALUE a 0 1\r\n1\r\nEND\r\n");
    proxy.client().expect("get b\r\n", "END\r\n");
}

#[test]
fn a_storm_of_resets_leaves_nothing_behind() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "");
    let mut other = proxy.client();
    assert_eq!(other.set("mine", "1"), "STORED");
    for round in 0..2000 {
        let mut client = proxy.client();
        socket2::SockRef::from(client.0.get_ref()).set_linger(Some(Duration::ZERO)).unwrap();
        client.send("set theirs 0 0 1\r\n2\r\nget theirs theirs\r\n".repeat(round % 20));
        if round % 50 == 0 {
            assert_eq!(other.get("mine").unwrap(), "1");
        }
    }
    wait_until("they are all gone", || proxy.metric("shuntly_connections") == 1.0);
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
}

#[test]
fn connections_past_the_limit_are_refused_until_one_leaves() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "limits = { max_connections = 2 }");
    let mut admitted = vec![proxy.client(), proxy.client()];
    admitted.iter_mut().for_each(|client| assert_eq!(client.get("k"), None));
    assert_eq!(proxy.client().line(), "ERROR Too many open connections");
    admitted.pop();
    wait_until("it has left", || proxy.metric("shuntly_connections") == 1.0);
    assert_eq!(proxy.client().get("k"), None);
}

#[test]
fn clients_cannot_take_the_descriptors_that_servers_need() {
    let servers = [Memcached::start(), Memcached::start()];
    let pool = format!("servers = {}\nconnections = 64\ntimeout = '20s'", addresses(&servers));
    let proxy = crate::start(&format!("[pools.main]\n{pool}"), "");
    let limit = Rlimit { current: Some(360), maximum: Some(360) };
    prlimit(Some(Pid::from_child(&proxy.process.0)), Resource::Nofile, limit).unwrap();
    let mut flood = Vec::from_iter((0..300).map(|_| proxy.client()));
    assert_eq!(flood[299].line(), "ERROR Too many open connections");
    (0..1000).for_each(|key| assert_eq!(flood[0].set(&key.to_string(), "1"), "STORED"));
    assert_eq!(proxy.metric("shuntly_server_up"), 2.0);
}

#[test]
fn a_line_or_value_past_its_limit_is_refused_and_the_connection_kept() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "limits = { max_line = '64KiB', max_value = '1KiB' }");
    let mut client = proxy.client();
    client.expect(&format!("get{}\r\n", " key".repeat(16_000)), "END\r\n");
    client
        .expect(&format!("get{}\r\n", " key".repeat(1_000_000)), "CLIENT_ERROR line too long\r\n");
    assert_eq!(client.set("k", [b'x'; 1024]), "STORED");
    assert_eq!(client.set("k", [b'x'; 1025]), "SERVER_ERROR object too large for cache");
    assert_eq!(client.get("k"), None);
}

#[test]
fn a_full_server_queue_slows_clients_and_loses_nothing() {
    let server = Memcached::start();
    let pool = format!(
        "[pools.main]\nservers = ['{}']\ntimeout = '20s'\nmax_requests = 8",
        server.address()
    );
    let proxy = crate::start(&pool, "");
    let mut clients = Vec::from_iter((0..4).map(|_| proxy.client()));
    assert_eq!(clients[0].set("n", "0"), "STORED");
    server.process.freeze();
    clients.iter_mut().for_each(|client| client.send("incr n 1 noreply\r\n".repeat(500)));
    assert!(proxy.client().ask("version").starts_with("VERSION 1.6."));
    server.process.signal(Signal::CONT);
    clients.iter_mut().for_each(|client| client.expect("", ""));
    assert_eq!(clients[0].get("n").unwrap(), "2000");
}

#[test]
fn with_no_descriptor_left_it_waits_without_spinning_and_recovers() {
    let server = Memcached::start();
    let proxy = in_front_of(&server, "");
    let limit = |current| {
        let limit = Rlimit { current: Some(current), ..getrlimit(Resource::Nofile) };
        prlimit(Some(Pid::from_child(&proxy.process.0)), Resource::Nofile, limit).unwrap();
    };
    let mut early = proxy.client();
    early.expect("", "");
    limit(3);
    let (mut late, mut scraper) = (proxy.client(), Client::connect(proxy.admin));
    late.send("set k 0 0 1\r\n1\r\n");
    scraper.send("GET /metrics HTTP/1.0\r\n\r\n");
    wait_until("accept fails", || proxy.log().contains("cannot accept"));
    assert_eq!(early.ask("get k"), "SERVER_ERROR server is down");
    wait_until_it_rests(&proxy);
    limit(1000);
    assert_eq!(late.line(), "STORED");
    assert_eq!(early.get("k").unwrap(), "1");
    assert_eq!(scraper.line(), "HTTP/1.0 200 OK");
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
    wait_until("its files can be read again", || proxy.metric("shuntly_config_ok") == 1.0);
}

#[test]
fn clients_that_wait_in_any_state_cost_no_processor_time() {
    let server = Memcached::start();
    let proxy =
        crate::start(&crate::pool(&server.address(), "timeout = '60s'\nmax_requests = 64"), "");
    assert_eq!(proxy.client().set("k", "1"), "STORED");
    server.process.freeze();
    let half_a_value = format!("set k 0 0 90000\r\n{}", "x".repeat(45_000));
    let (until_paused, then_half_closed) = ("get k\r\n".repeat(1000), "get k\r\n");
    let mut clients =
        ["", "get", &half_a_value, "get k\r\nversion\r\n", &until_paused, then_half_closed].map(
            |bytes| {
                let mut client = proxy.client();
                client.send(bytes);
                client
            },
        );
    clients[5].0.get_ref().shutdown(Shutdown::Write).unwrap();
    let mut reset = proxy.client();
    reset.send(&until_paused);
    socket2::SockRef::from(reset.0.get_ref()).set_linger(Some(Duration::ZERO)).unwrap();
    proxy.client().expect("", "");
    drop(reset);
    wait_until_it_rests(&proxy);
    server.process.signal(Signal::CONT);
    clients[3..].iter_mut().for_each(|client| assert_eq!(client.values().unwrap().len(), 1));
}
