//! Memory stays within `buffer_memory`, and is given back.

use std::io::Write;

use crate::in_front_of;
use crate::support::{Client, Memcached, Proxy, wait_until};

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
    survives_clients_that_never_read(&Proxy::with_flags(&["-t", "1"]), &command);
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
