//! However shuntly comes to close a connection, every command that took effect has its reply.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto::ring};

use crate::authority::{Authority, LOOPBACK};
use crate::program::listener;
use crate::support::{Memcached, PATIENCE, Proxy, Signal, wait_until};

/// Its replies fill the client's socket, so that the last of them wait in the proxy's.
const VALUE: usize = 100_000;
const GETS: usize = 8;

fn start(listen: &str, deadline: &str) -> (Memcached, Proxy) {
    let server = Memcached::start();
    server.client().set("n", "0");
    server.client().set("big", [b'x'; VALUE]);
    let pool = format!("[pools.main]\nservers = ['{}']\ntimeout = '20s'", server.address());
    let toml = format!("{listen}\n{pool}\n[shutdown]\ndeadline = '{deadline}'");
    (server, Proxy::with_files(&[("shuntly.toml", &toml)]))
}

fn count(server: &Memcached) -> usize {
    server.client().get("n").unwrap().trim().parse().unwrap()
}

/// Sends without a pause through a stop, and reads more slowly than it sends.
async fn never_pause(stream: impl AsyncRead + AsyncWrite, server: &Memcached, proxy: &mut Proxy) {
    let (mut input, mut output) = tokio::io::split(stream);
    let commands = "incr n 1\r\nget a b c\r\n".repeat(1000);
    let send = async {
        while output.write_all(commands.as_bytes()).await.is_ok() {
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    };
    let mut replies = Vec::new();
    let receive = async {
        input.read_buf(&mut replies).await.unwrap();
        proxy.process.signal(Signal::TERM);
        while input.read_buf(&mut replies).await.expect("the end must be clean") > 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let both = async { tokio::select!(() = send => {}, () = receive => {}) };
    tokio::time::timeout(PATIENCE, both).await.unwrap();
    drop((input, output));
    wait_until("it exits", || proxy.process.0.try_wait().unwrap().is_some());
    let expected = String::from_iter((1..=count(server)).map(|n| format!("{n}\r\nEND\r\n")));
    let replies = String::from_utf8(replies).unwrap();
    assert_eq!(replies.trim_end_matches("END\r\n").len() + 5, expected.len());
    assert!(expected.starts_with(&replies));
}

#[tokio::test]
async fn a_stop_answers_a_tcp_client_that_never_pauses() {
    let (server, mut proxy) = start(&listener(""), "6s");
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap();
    never_pause(stream, &server, &mut proxy).await;
}

#[tokio::test]
async fn a_stop_answers_a_unix_client_that_never_pauses() {
    let (server, mut proxy) = start("[[listen]]\naddress = 'unix:socket'", "6s");
    let stream = tokio::net::UnixStream::connect(proxy.path("socket")).await.unwrap();
    never_pause(stream, &server, &mut proxy).await;
}

#[tokio::test]
async fn a_stop_answers_a_tls_client_that_never_pauses() {
    let (authority, mut roots) = (Authority::new("ca"), RootCertStore::empty());
    let tls = format!("tls = {{ {} }}", authority.issue("proxy", LOOPBACK).toml());
    let (server, mut proxy) = start(&listener(&tls), "6s");
    roots.add(CertificateDer::from_pem_file(authority.ca()).unwrap()).unwrap();
    #[allow(deprecated, reason = "it is the provider that shuntly is built with")]
    let config = ClientConfig::builder_with_provider(ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let connector =
        TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap();
    let stream = connector.connect("127.0.0.1".try_into().unwrap(), stream).await.unwrap();
    never_pause(stream, &server, &mut proxy).await;
}

/// Reads nothing until it has written everything, which is more than the sockets hold.
fn write_past(ending: &str, mut stream: impl Read + Write) -> String {
    let commands = format!("{}incr n 1\r\n{ending}", "get big\r\n".repeat(GETS));
    stream.write_all((commands + &"incr n 1\r\n".repeat(1 << 20)).as_bytes()).unwrap();
    let replies = std::io::read_to_string(stream).unwrap();
    assert_eq!(replies.matches("END\r\n").count(), GETS);
    replies.rsplit("END\r\n").next().unwrap().into()
}

#[test]
fn input_after_quit_or_a_fatal_error_destroys_no_reply() {
    let (server, proxy) = start(&listener("[[listen]]\naddress = 'unix:socket'"), "1h");
    let too_long = "x".repeat(20_000) + "\r\n";
    for (ending, farewell) in [("quit\r\n", ""), (&too_long, "CLIENT_ERROR line too long\r\n")] {
        let (before, tcp) = (count(&server), proxy.client().0.into_inner());
        assert_eq!(write_past(ending, tcp), format!("{}\r\n{farewell}", before + 1));
        let unix = UnixStream::connect(proxy.path("socket")).unwrap();
        unix.set_write_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(write_past(ending, unix), format!("{}\r\n{farewell}", before + 2));
    }
    assert_eq!(count(&server), 4);
}

#[test]
fn a_stop_waits_for_replies_that_the_kernel_has_not_sent() {
    let (server, mut proxy) = start(&listener(""), "1h");
    let mut slow = TcpStream::connect(("127.0.0.1", proxy.port)).unwrap();
    slow.write_all(format!("{}incr n 1\r\n", "get big\r\n".repeat(GETS)).as_bytes()).unwrap();
    wait_until("it is applied", || count(&server) == 1);
    // A younger connection, which a stop would close no sooner.
    let mut idle = proxy.client();
    idle.expect("", "");
    proxy.process.signal(Signal::TERM);
    assert_eq!(idle.rest(), b"");
    wait_until("only the slow one is left", || proxy.metric("shuntly_connections") == 1.0);
    slow.write_all(b"incr n 1\r\n").unwrap();
    assert!(std::io::read_to_string(slow).unwrap().ends_with("END\r\n1\r\n"));
    wait_until("it exits", || proxy.process.0.try_wait().unwrap().is_some());
    assert_eq!(count(&server), 1);
}

#[test]
fn a_client_that_sends_for_ever_after_quit_is_cut_off() {
    let (_server, proxy) = start(&listener(""), "1h");
    let mut stream = proxy.client().0.into_inner();
    wait_until("it is reset", || stream.write_all(b"quit\r\n").is_err());
}
