//! Drips, half-closes and resets at every byte of a write, in each protocol, plain and over TLS.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::packet::{Packet, SET};
use crate::support::{Client, Memcached, Proxy, free_port, wait_until};
use crate::{in_front_of, wait_until_it_rests};

const CERTIFICATE: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
    -subj /CN=proxy -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
    -keyout key.pem -out cert.pem";

/// A socket that can drip: after each byte, another client takes the worker round its loop.
struct Socket {
    stream: TcpStream,
    pacer: Option<Client>,
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(pacer) = &mut self.pacer else { return self.stream.write(bytes) };
        assert_eq!(pacer.get("absent"), None);
        self.stream.write(&bytes[..bytes.len().min(1)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

trait Peer: Read + Write {}
impl<T: Read + Write> Peer for T {}

struct Rig {
    proxy: Proxy,
    server: Memcached,
    tls_port: u16,
    tls: Arc<ClientConfig>,
    _folder: tempfile::TempDir,
}

impl Rig {
    #[allow(deprecated, reason = "ring is the provider that shuntly is built with")]
    fn new() -> Self {
        let (folder, server, tls_port) =
            (tempfile::tempdir().unwrap(), Memcached::start(), free_port());
        let made =
            Command::new("openssl").args(CERTIFICATE.split(' ')).current_dir(&folder).output();
        assert!(made.expect("scripts/test installs openssl").status.success());
        let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name));
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&cert).unwrap()).unwrap();
        let tls = ClientConfig::builder_with_provider(ring::default_provider().into());
        let tls = tls
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let listeners = format!(
            "[[listen]]\naddress = '127.0.0.1:${{PORT}}'\n\
             [[listen]]\naddress = '127.0.0.1:{tls_port}'\ntls = {{ cert = {cert:?}, key = {key:?} }}"
        );
        let proxy = in_front_of(&server, &format!("limits = {{ handshake = '60s' }}\n{listeners}"));
        Self { proxy, server, tls_port, tls: tls.into(), _folder: folder }
    }

    /// Returns the connection, and the socket below it.
    fn connect(&self, tls: bool, pacer: Option<Client>) -> (Box<dyn Peer>, TcpStream) {
        let below =
            Client::connect(if tls { self.tls_port } else { self.proxy.port }).0.into_inner();
        let socket = Socket { stream: below.try_clone().unwrap(), pacer };
        if !tls {
            return (Box::new(socket), below);
        }
        let session = ClientConnection::new(self.tls.clone(), "127.0.0.1".try_into().unwrap());
        (Box::new(StreamOwned::new(session.unwrap(), socket)), below)
    }

    fn assert_nothing_is_left(&self) {
        wait_until("they are all gone", || self.proxy.metric("shuntly_connections") == 0.0);
        self.proxy.client().expect("get cut\r\n", "END\r\n");
        assert_eq!(self.proxy.metric("shuntly_server_errors_total"), 0.0);
    }
}

/// A write of `value` in each protocol, with the start of its reply and that reply's length.
fn writes(key: &str, value: &str) -> [(Vec<u8>, &'static [u8], usize); 3] {
    let len = value.len();
    [
        (format!("set {key} 0 0 {len}\r\n{value}\r\n").into(), b"STORED\r\n", 8),
        (format!("ms {key} {len}\r\n{value}\r\n").into(), b"HD\r\n", 4),
        (Packet::store(SET, key, 0, value).bytes(), b"\x81\x01\0\0\0\0\0\0", 24),
    ]
}

fn send(peer: &mut dyn Peer, bytes: &[u8]) {
    peer.write_all(bytes).and_then(|()| peer.flush()).unwrap();
}

#[track_caller]
fn expect(peer: &mut dyn Peer, start: &[u8], len: usize) {
    let mut reply = vec![0; len];
    peer.read_exact(&mut reply).unwrap();
    assert!(reply.starts_with(start), "{}", reply.escape_ascii());
}

#[test]
fn a_dripped_handshake_and_write_are_served() {
    let rig = Rig::new();
    for tls in [false, true] {
        for (write, reply, len) in writes("whole", "value") {
            let (mut peer, _) = rig.connect(tls, Some(rig.proxy.client()));
            send(&mut *peer, &write);
            expect(&mut *peer, reply, len);
            rig.server.client().expect(
                "get whole\r\ndelete whole\r\n",
                "VALUE whole 0 5\r\nvalue\r\nEND\r\nDELETED\r\n",
            );
        }
    }
}

/// Sends a whole write and then part of another, for each part, and lets `end` end it.
fn cut_short(rig: &Rig, end: impl Fn(&mut dyn Peer, &TcpStream, &[u8], usize)) {
    let (small, large) = (writes("cut", "value"), writes("cut", &"x".repeat(100_000)));
    for tls in [false, true] {
        for (index, (whole, reply, len)) in writes("whole", "value").into_iter().enumerate() {
            let (small, large) = (&small[index].0, &large[index].0);
            let parts = (0..small.len()).map(|len| &small[..len]);
            for part in parts.chain([&large[..50_000], &large[..large.len() - 1]]) {
                let (mut peer, below) = rig.connect(tls, None);
                send(&mut *peer, &[&whole, part].concat());
                end(&mut *peer, &below, reply, len);
            }
        }
    }
    rig.assert_nothing_is_left();
}

#[test]
fn a_half_close_at_any_byte_gets_the_replies_that_it_is_owed() {
    cut_short(&Rig::new(), |peer, below, reply, len| {
        below.shutdown(Shutdown::Write).unwrap();
        expect(peer, reply, len);
        assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn a_reset_at_any_byte_stores_nothing() {
    cut_short(&Rig::new(), |peer, below, reply, len| {
        expect(peer, reply, len);
        socket2::SockRef::from(below).set_linger(Some(Duration::ZERO)).unwrap();
    });
}

#[test]
fn binary_and_tls_clients_that_never_read_stay_within_their_bytes() {
    let rig = Rig::new();
    assert_eq!(rig.proxy.client().set("big", vec![b'x'; 500_000]), "STORED");
    let at_rest = rig.proxy.process.kib("VmRSS");
    let gets =
        [b"get big\r\n".repeat(500), Packet::new(crate::packet::GET, "big").bytes().repeat(500)];
    let stuck = [(false, &gets[1]), (true, &gets[0]), (true, &gets[1])].map(|(tls, gets)| {
        let (mut peer, _) = rig.connect(tls, None);
        send(&mut *peer, gets);
        peer
    });
    wait_until("replies pile up", || rig.proxy.metric("shuntly_buffer_bytes") > 8e6);
    wait_until_it_rests(&rig.proxy);
    assert_eq!(rig.proxy.client().get("big").unwrap().len(), 500_000);
    assert!(rig.proxy.process.kib("VmHWM") < at_rest + 64 * 1024);
    drop(stuck);
    rig.assert_nothing_is_left();
}
