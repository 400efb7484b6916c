//! Which addresses reach a listener: `allow` lists, socket modes, UDP and the warning for none.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use socket2::{Domain, Socket, Type};

use crate::authority::{Authority, LOOPBACK};
use crate::program::{check, listener, with_store};
use crate::support::{PATIENCE, Proxy, wait_until};

/// Whether a client at `127.0.0.host` is answered. Otherwise it must be closed without a word.
fn is_served(proxy: &Proxy, host: u8) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, host], 0)).into()).unwrap();
    socket.connect(&SocketAddr::from(([127, 0, 0, 1], proxy.port)).into()).unwrap();
    let mut stream = TcpStream::from(socket);
    let _ = stream.write_all(b"mn\r\nquit\r\n");
    let reply = until_closed(&stream);
    assert!(reply.is_empty() || reply == b"MN\r\n", "{reply:?}");
    !reply.is_empty()
}

/// A reset counts as closing; running out of patience does not.
#[track_caller]
pub fn until_closed(mut stream: &TcpStream) -> Vec<u8> {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut received = Vec::new();
    if let Err(error) = stream.read_to_end(&mut received) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    received
}

#[test]
fn only_allowed_networks_are_served_and_the_list_reloads() {
    let config = |networks| with_store(&listener(&format!("allow = {networks}")));
    let proxy =
        Proxy::with_files(&[("shuntly.toml", &config(r#"["127.0.0.2", "127.0.0.8/30", "::1"]"#))]);
    let served = || Vec::from_iter((1..=12).filter(|&host| is_served(&proxy, host)));
    assert_eq!(served(), [2, 8, 9, 10, 11]);

    proxy.write("shuntly.toml", &config(r#"["127.0.0.1"]"#));
    wait_until("the new list applies", || served() == [1]);
    proxy.write("shuntly.toml", &config("[]"));
    wait_until("an empty list admits nobody", || served().is_empty());
}

#[test]
fn a_unix_socket_has_its_mode_and_the_mode_reloads() {
    let config =
        |mode| with_store(&format!("[[listen]]\naddress = \"unix:cache.sock\"\nmode = {mode:?}"));
    let proxy = Proxy::with_files(&[("shuntly.toml", &config("0666"))]);
    let mode = || proxy.path("cache.sock").metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(), 0o666);

    let mut stream = UnixStream::connect(proxy.path("cache.sock")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(b"set k 0 0 1\r\nv\r\nquit\r\n").unwrap();
    assert_eq!(std::io::read_to_string(stream).unwrap(), "STORED\r\n");

    proxy.write("shuntly.toml", &config("0600"));
    wait_until("the new mode applies", || mode() == 0o600);
}

#[test]
fn udp_answers_only_allowed_networks() {
    let udp = "[[listen]]\naddress = \"udp:127.0.0.1:${PORT}\"\nallow = [\"127.0.0.2\"]\n";
    let proxy = Proxy::with_files(&[("shuntly.toml", &with_store(&(listener("") + udp)))]);
    let send = |from: &str, key: &str| {
        let socket = UdpSocket::bind((from, 0)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let datagram = format!("\0\x07\0\0\0\x01\0\0set {key} 0 0 1\r\nv\r\n");
        socket.send_to(datagram.as_bytes(), ("127.0.0.1", proxy.port)).unwrap();
        socket
    };
    let (stranger, friend) = (send("127.0.0.1", "stranger"), send("127.0.0.2", "friend"));
    let mut reply = [0; 64];
    let len = friend.recv(&mut reply).unwrap();
    assert_eq!(&reply[..len], b"\0\x07\0\0\0\x01\0\0STORED\r\n");

    proxy.client().expect("get stranger friend\r\n", "VALUE friend 0 1\r\nv\r\nEND\r\n");
    stranger.set_nonblocking(true).unwrap();
    assert_eq!(stranger.recv(&mut reply).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_guard_that_cannot_work_is_a_config_error() {
    for (address, settings, cause) in [
        ("udp:0.0.0.0:11211", "", "needs an `allow` list"),
        ("udp:[::]:11211", "", "needs an `allow` list"),
        ("udp:127.0.0.1:11211", "users = \"users\"", "UDP cannot authenticate"),
        ("udp:127.0.0.1:11211", "tls = { cert = \"a\", key = \"b\" }", "UDP cannot carry TLS"),
        ("unix:cache.sock", "allow = [\"10.0.0.0/8\"]", "use `mode`"),
        ("unix:cache.sock", "mode = \"0999\"", "octal"),
        ("127.0.0.1:11211", "mode = \"0660\"", "only a Unix socket"),
        ("127.0.0.1:11211", "allow = [\"10.0.0.0/33\"]", "not a network"),
        ("127.0.0.1:11211", "users = \"absent\"", "cannot read absent"),
        ("127.0.0.1:11211", "tls = { cert = \"users\", key = \"users\" }", "no certificate"),
    ] {
        check(&format!("[[listen]]\naddress = {address:?}\n{settings}")).failed_with(cause);
    }
}

#[test]
fn a_listener_open_to_the_network_draws_a_warning() {
    let authority = Authority::new("ca");
    let tls = format!("tls = {{ {} }}", authority.issue("proxy", LOOPBACK).toml());
    for (address, settings, warns) in [
        ("0.0.0.0:11211", "", true),
        ("[::]:11211", "", true),
        ("0.0.0.0:11211", "allow = [\"10.0.0.0/8\"]", false),
        ("udp:0.0.0.0:11211", "allow = [\"10.0.0.0/8\"]", false),
        ("0.0.0.0:11211", "users = \"users\"", false),
        ("0.0.0.0:11211", &tls, false),
        ("127.0.0.1:11211", "", false),
        ("[::1]:11211", "", false),
        ("udp:localhost:11211", "", false),
        ("unix:cache.sock", "", false),
    ] {
        let outcome = check(&format!("[[listen]]\naddress = {address:?}\n{settings}"));
        let output = outcome.err.clone() + &outcome.printed();
        assert_eq!(
            output.contains("is open to the network"),
            warns,
            "{address} {settings}: {output}"
        );
    }
}
