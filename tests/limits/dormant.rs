//! Idle clients give up their tasks, and notice nothing of it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::EMBEDDED;
use crate::packet::{GET, Packet};
use crate::support::{Client, Proxy, Signal, wait_until};

const CROWD: usize = 300;

fn start() -> Proxy {
    let listeners = "[[listen]]\naddress = '127.0.0.1:${PORT}'\nusers = 'users'\n\
                     [[listen]]\naddress = 'unix:socket'";
    let toml = format!("threads = 1\n[limits]\nhandshake = '1h'\n{listeners}\n{EMBEDDED}");
    Proxy::with_files(&[("shuntly.toml", &toml), ("users", "ann:secret\n")])
}

fn logged_in(proxy: &Proxy) -> Client {
    let mut client = proxy.client();
    assert_eq!(client.set("login", "ann secret"), "STORED");
    client
}

/// The event loop watches its sockets by edges, which sets the top bit of their events.
fn dormant(proxy: &Proxy) -> usize {
    let files = std::fs::read_dir(format!("/proc/{}/fdinfo", proxy.process.0.id())).unwrap();
    let texts = files.flatten().filter_map(|it| std::fs::read_to_string(it.path()).ok());
    texts.map(|text| text.matches("events:       19 ").count()).sum()
}

#[test]
fn a_dormant_client_goes_on_where_it_left_off() {
    let proxy = start();
    let (mut text, mut binary) = (logged_in(&proxy), proxy.client());
    let login = Packet { value: b"\0ann\0secret".into(), ..Packet::new(0x21, "PLAIN") };
    assert_eq!(login.ask(&mut binary).status, 0);
    let mut unix = UnixStream::connect(proxy.path("socket")).unwrap();
    // These three are in the middle of something, and keep their tasks.
    let (mut stranger, mut halfway, mut skipping) =
        (proxy.client(), logged_in(&proxy), logged_in(&proxy));
    halfway.send("set k 0 0 2\r\nx");
    assert!(skipping.ask("set big 0 0 2000000").contains("too large"));
    let crowd = Vec::from_iter((0..CROWD).map(|_| logged_in(&proxy)));
    wait_until("most are dormant", || dormant(&proxy) > CROWD / 2);
    assert_eq!(proxy.metric("shuntly_connections"), (CROWD + 6) as f64);

    halfway.expect("y\r\n", "STORED\r\n");
    skipping.expect(&format!("{}\r\nmn\r\n", "x".repeat(2_000_000)), "MN\r\n");
    assert_eq!(stranger.ask("get k"), "CLIENT_ERROR unauthenticated");
    assert_eq!(text.get("k").unwrap(), "xy");
    assert_eq!(Packet::new(GET, "k").ask(&mut binary).value, b"xy");
    let mut reply = [0; 4];
    unix.write_all(b"mn\r\n").and_then(|()| unix.read_exact(&mut reply)).unwrap();
    assert_eq!(&reply, b"MN\r\n");

    drop(crowd);
    wait_until("those that left are closed", || proxy.metric("shuntly_connections") == 6.0);
    assert_eq!(dormant(&proxy), 0);
}

#[test]
fn dormant_clients_follow_a_reload_and_do_not_hold_up_a_stop() {
    let mut proxy = start();
    let mut crowd = Vec::from_iter((0..CROWD).map(|_| logged_in(&proxy)));
    wait_until("most are dormant", || dormant(&proxy) > CROWD / 2);
    let toml = std::fs::read_to_string(proxy.path("shuntly.toml")).unwrap();
    proxy.write("routes.lua", "return route.reject('moved')");
    proxy.write(
        "shuntly.toml",
        &format!("routes = 'routes.lua'\n{toml}\n[shutdown]\ndeadline = '1h'"),
    );
    wait_until("it has reloaded", || crowd[0].ask("get k") == "SERVER_ERROR moved");
    assert_eq!(crowd[1].ask("get k"), "SERVER_ERROR moved");

    proxy.process.signal(Signal::TERM);
    crowd.iter_mut().for_each(|client| assert_eq!(client.rest(), b""));
    wait_until("it has stopped", || proxy.process.0.try_wait().unwrap().is_some());
}
