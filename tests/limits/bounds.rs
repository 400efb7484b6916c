//! Each bound of docs/limits.md, at the bound and one past it.

use std::io::Write;
use std::net::UdpSocket;
use std::sync::mpsc::{Receiver, channel};

use crate::packet::{GET, Packet, SET};
use crate::support::{Memcached, PATIENCE, Proxy, Signal, wait_until};
use crate::{EMBEDDED, fake, pool, start};

const BUSY: &str = "SERVER_ERROR too many requests in flight to the server";

/// A command, padded with spaces to `len` bytes before its line feed.
fn padded(command: &str, len: usize) -> String {
    format!("{command}{}\r\n", " ".repeat(len - command.len() - 1))
}

#[test]
fn a_key_may_have_250_bytes() {
    let proxy = start(EMBEDDED, "");
    let (mut text, mut binary) = (proxy.client(), proxy.client());
    let (longest, too_long) = ("k".repeat(250), "k".repeat(251));
    assert_eq!(text.set(&longest, "1"), "STORED");
    assert_eq!(Packet::new(GET, &longest).ask(&mut binary).value, b"1");
    for command in ["get", "mg", "delete"] {
        text.expect(
            &format!("{command} {too_long}\r\n"),
            "CLIENT_ERROR bad command line format\r\n",
        );
    }
    assert_eq!(Packet::new(GET, &too_long).ask(&mut binary).status, 4);
}

#[test]
fn a_value_may_have_max_value_bytes_in_meta_and_binary_too() {
    let server = Memcached::start();
    let proxy = crate::in_front_of(&server, "limits = { max_value = '1KiB' }");
    let (mut text, mut binary) = (proxy.client(), proxy.client());
    let cases = [(1024, "HD", 0), (1025, "SERVER_ERROR object too large for cache", 3)];
    for (len, line, status) in cases {
        assert_eq!(text.ask(&format!("ms k {len}\r\n{}", "x".repeat(len))), line);
        assert_eq!(Packet::store(SET, "k", 0, "x".repeat(len)).ask(&mut binary).status, status);
    }
}

#[test]
fn a_gets_line_may_have_max_line_bytes() {
    let proxy = start(&format!("limits = {{ max_line = '64KiB' }}\n{EMBEDDED}"), "");
    let mut client = proxy.client();
    client.expect(&padded("get k", 64 << 10), "END\r\n");
    client.expect(&padded("get k", (64 << 10) + 1), "CLIENT_ERROR line too long\r\n");
}

#[test]
fn any_other_line_may_have_16_kib() {
    let proxy = start(EMBEDDED, "");
    let mut client = proxy.client();
    client.expect(&padded("delete k", 16 << 10), "NOT_FOUND\r\n");
    client.send(padded("delete k", (16 << 10) + 1));
    assert_eq!(client.line(), "CLIENT_ERROR line too long");
    wait_until("it is closed", || proxy.metric("shuntly_connections") == 0.0);
}

#[test]
fn a_replys_line_may_have_1_kib_with_its_line_feed() {
    let address = fake(|line, stream| {
        let len = line["delete ".len()..].parse().unwrap();
        stream.write_all(padded("SERVER_ERROR its own", len).as_bytes())
    });
    let proxy = start(&pool(&address, "timeout = '20s'"), "");
    assert!(proxy.client().ask("delete 1023").starts_with("SERVER_ERROR its own"));
    assert_eq!(proxy.client().ask("delete 1024"), "SERVER_ERROR server sent a malformed reply");
}

#[test]
fn a_udp_reply_may_have_2_mib() {
    let listen = |scheme| format!("[[listen]]\naddress = '{scheme}127.0.0.1:${{PORT}}'\n");
    let proxy = start(&format!("{}{}{EMBEDDED}", listen(""), listen("udp:")), "");
    // The start of the reply to a get of three values, which comes to `len` bytes in all.
    let first_datagram = |len: usize| {
        let values = len - 3 * "VALUE a 0 600000\r\n\r\n".len() - "END\r\n".len();
        for (key, len) in [("a", 700_000), ("b", 700_000), ("c", values - 1_400_000)] {
            assert_eq!(proxy.client().set(key, "x".repeat(len)), "STORED");
        }
        let (socket, mut datagram) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 1400]);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(b"\0\0\0\0\0\x01\0\0get a b c\r\n", ("127.0.0.1", proxy.port)).unwrap();
        let len = socket.recv(&mut datagram).unwrap();
        datagram[8..len].to_vec()
    };
    assert!(first_datagram(2 << 20).starts_with(b"VALUE a 0 700000\r\n"));
    assert_eq!(first_datagram((2 << 20) + 1), b"SERVER_ERROR reply too large for UDP\r\n");
}

/// A proxy in front of a server that answers nothing, and the lines that the server is sent.
fn unanswered(limits: &str, settings: &str) -> (Proxy, Receiver<String>) {
    let (heard, lines) = channel();
    let address = fake(move |line, _| heard.send(line.into()).map_err(std::io::Error::other));
    let pool = pool(&address, &format!("timeout = '60s'\n{settings}"));
    (start(&format!("limits = {{ {limits} }}\n{pool}"), ""), lines)
}

/// Requires that exactly `most` of a client's sets reach the server.
#[track_caller]
fn assert_in_flight(limits: &str, len: usize, most: usize) {
    let (proxy, lines) = unanswered(limits, "");
    let mut commands = std::iter::repeat_with(|| lines.recv_timeout(PATIENCE).unwrap())
        .filter(|line| !line.starts_with('x'));
    let (mut client, mut other) = (proxy.client(), proxy.client());
    client.send(format!("set k 0 0 {len}\r\n{}\r\n", "x".repeat(len)).repeat(most + 5));
    commands.by_ref().take(most).for_each(|line| assert!(line.starts_with("set k ")));
    other.expect("", "");
    other.send("delete next\r\n");
    assert_eq!(commands.next().unwrap(), "delete next");
}

#[test]
fn a_client_is_not_read_past_its_requests_or_bytes_in_flight() {
    assert_in_flight("client_requests = 8", 1, 8);
    assert_in_flight("client_bytes = 4096", 1024, 4);
    assert_in_flight("client_bytes = 4097", 1024, 5);
}

#[test]
fn requests_fail_at_twice_max_requests() {
    let (proxy, lines) = unanswered("", "max_requests = 4");
    let _waiting = [(); 8].map(|()| {
        let mut client = proxy.client();
        client.send("get k\r\n");
        assert_eq!(lines.recv_timeout(PATIENCE).unwrap(), "get k");
        client
    });
    assert_eq!(proxy.client().ask("get k"), BUSY);
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
}

#[test]
fn requests_fail_at_twice_max_bytes_and_those_before_are_kept() {
    let server = Memcached::start();
    let proxy = start(&pool(&server.address(), "timeout = '60s'\nmax_bytes = '1MiB'"), "");
    assert_eq!(proxy.client().get("k"), None);
    server.process.freeze();
    // More than the kernel's buffers take.
    let mut clients = Vec::from_iter((0..60).map(|_| proxy.client()));
    for (key, client) in clients.iter_mut().enumerate() {
        client.send(format!("set {key} 0 0 400000\r\n{}\r\n", "x".repeat(400_000)));
    }
    let refused = "shuntly_requests_total{command=\"set\",result=\"error\"";
    wait_until("one is refused", || proxy.metric(refused) > 0.0);
    server.process.signal(Signal::CONT);
    for (key, client) in clients.iter_mut().enumerate() {
        let (reply, stored) = (client.line(), server.client().get(&key.to_string()).is_some());
        assert_eq!(reply, if stored { "STORED" } else { BUSY });
    }
}
