//! IPv6 and Unix sockets, towards clients and towards servers.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use crate::packet::{GETK, Packet, QUITQ};
use crate::setup::{EMBEDDED, check, pool};
use crate::support::{Memcached, PATIENCE, Process, Proxy, free_port, wait_until};

fn exchange(mut stream: impl Read + Write, sent: impl AsRef<[u8]>) -> Vec<u8> {
    let mut received = Vec::new();
    stream.write_all(sent.as_ref()).unwrap();
    stream.read_to_end(&mut received).unwrap();
    received
}

fn over_unix(path: &std::path::Path) -> UnixStream {
    let stream = UnixStream::connect(path).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn over_ipv6(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("::1", port)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn binary_get(key: &str) -> Vec<u8> {
    [Packet::new(GETK, key).bytes(), Packet::new(QUITQ, "").bytes()].concat()
}

#[test]
fn clients_connect_over_ipv6() {
    let proxy = Proxy::start(&format!("[[listen]]\naddress = \"[::1]:${{PORT}}\"\n{EMBEDDED}"), "");
    assert_eq!(exchange(over_ipv6(proxy.port), "set k 0 0 1\r\na\r\nquit\r\n"), b"STORED\r\n");
    assert!(exchange(over_ipv6(proxy.port), binary_get("k")).ends_with(b"ka"));
}

#[test]
fn clients_connect_over_a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("shuntly.sock");
    let proxy = Proxy::with_flags(&["--listen", &format!("unix:{}", path.display())]);
    assert_eq!(exchange(over_unix(&path), "set k 0 0 1\r\na\r\nquit\r\n"), b"STORED\r\n");
    assert!(exchange(over_unix(&path), binary_get("k")).ends_with(b"ka"));
    assert_eq!(proxy.client().get("k").unwrap(), "a");
}

#[test]
fn servers_are_reached_over_ipv6() {
    let server = Memcached::on(free_port(), &["-l", "::1"]);
    wait_until("memcached listens on IPv6", || TcpStream::connect(("::1", server.port)).is_ok());
    let proxy = Proxy::start(&pool(&format!("[\"[::1]:{}\"]", server.port)), "");
    check(&mut proxy.client(), &[("set k 0 0 1|a|mg k v|", "STORED|VA 1|a|")]);
    assert_eq!(server.client().get("k").unwrap(), "a");
}

#[test]
fn servers_are_reached_over_a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    // Started as root, memcached makes its socket as `nobody`.
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
    let path = folder.path().join("memcached.sock");
    let mut command = Command::new(std::env::var("MEMCACHED").unwrap_or("memcached".into()));
    let _server = Process::spawn(command.args(["-u", "nobody", "-t", "1", "-s"]).arg(&path));
    wait_until("memcached listens", || UnixStream::connect(&path).is_ok());
    let proxy = Proxy::start(&pool(&format!("[\"unix:{}\"]", path.display())), "");
    check(&mut proxy.client(), &[("set k 0 0 1|a|mg k v|", "STORED|VA 1|a|")]);
    assert_eq!(exchange(over_unix(&path), "mg k v\r\nquit\r\n"), b"VA 1\r\na\r\n");
}
