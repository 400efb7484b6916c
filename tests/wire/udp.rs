//! Commands in datagrams.

use std::net::{TcpStream, UdpSocket};

use crate::packet::{GETK, Packet, SET};
use crate::setup::Setup;
use crate::support::{PATIENCE, Signal, wait_until};

const LISTENERS: &str = r#"
[[listen]]
address = "127.0.0.1:${PORT}"
[[listen]]
address = "udp:127.0.0.1:${PORT}"
"#;

fn connect(setup: &Setup) -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(("127.0.0.1", setup.proxy.port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn send(socket: &UdpSocket, id: u8, commands: impl AsRef<[u8]>) {
    socket.send(&[&[1, id, 0, 0, 0, 1, 0, 0], commands.as_ref()].concat()).unwrap();
}

/// The body of the next reply, which must carry this id and be numbered in order.
#[track_caller]
fn receive(socket: &UdpSocket, id: u8) -> Vec<u8> {
    let (mut body, mut datagram) = (Vec::new(), [0; 2000]);
    let mut count = None;
    for sequence in 0.. {
        let len = socket.recv(&mut datagram).unwrap();
        let count = *count.get_or_insert(datagram[5]);
        assert_eq!(datagram[..8], [1, id, 0, sequence, 0, count, 0, 0]);
        assert!(len <= 1400);
        body.extend(&datagram[8..len]);
        if sequence + 1 == count {
            break;
        }
    }
    body
}

#[track_caller]
fn ask(socket: &UdpSocket, id: u8, commands: &str) -> String {
    send(socket, id, commands);
    String::from_utf8(receive(socket, id)).unwrap()
}

#[test]
fn every_protocol_works_in_a_datagram() {
    for setup in Setup::each(LISTENERS) {
        let socket = connect(&setup);
        assert_eq!(ask(&socket, 1, "set k 0 0 1\r\na\r\n"), "STORED\r\n");
        assert_eq!(
            ask(&socket, 2, "get k z k\r\nmg k v\r\n"),
            "VALUE k 0 1\r\na\r\n".repeat(2) + "END\r\nVA 1\r\na\r\n"
        );
        send(&socket, 3, Packet::new(GETK, "k").bytes());
        assert!(receive(&socket, 3).ends_with(b"\0\0\0\0ka"));
        assert!(ask(&socket, 4, "version\r\n").starts_with("VERSION 1.6."));
    }
}

#[test]
fn a_long_reply_spans_numbered_datagrams() {
    for setup in Setup::each(LISTENERS) {
        let socket = connect(&setup);
        // The first two fill one datagram exactly and overflow it by a byte.
        for len in [1369, 1370, 30_000] {
            let value: String = ('a'..='w').cycle().take(len).collect();
            assert_eq!(setup.proxy.client().set("k", &value), "STORED");
            assert_eq!(
                ask(&socket, 9, "get k\r\n"),
                format!("VALUE k 0 {len}\r\n{value}\r\nEND\r\n")
            );
        }
    }
}

#[test]
fn a_malformed_datagram_leaves_nothing_behind() {
    for setup in Setup::each(LISTENERS) {
        let (socket, noisy) = (connect(&setup), connect(&setup));
        socket.send(b"\x01\x07\0\0\0\x02\0\0get k\r\n").unwrap();
        assert_eq!(receive(&socket, 7), b"SERVER_ERROR multi-packet request not supported\r\n");
        assert_eq!(ask(&socket, 8, "bogus\r\n"), "ERROR\r\n");

        let mut boast = Packet::store(SET, "k", 0, "x").bytes();
        boast[9] = 0x0f;
        let unfinished: [&[u8]; 6] =
            [b"", b"get k", b"set k 0 0 9\r\nhalf", b"quit\r\n", b"\x80\0\0", &boast];
        for commands in unfinished {
            send(&socket, 1, commands);
            socket.send(&[0; 7][..commands.len().min(7)]).unwrap();
            assert_eq!(ask(&socket, 2, "get k\r\n"), "END\r\n");
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let junk = (0..random.usize(..200))
                .map(|_| random.choice(*b"\x80\0\x01get ms k 1\r\n\xff").unwrap());
            send(&noisy, 1, junk.collect::<Vec<_>>());
            assert_eq!(ask(&socket, 3, "mn\r\n"), "MN\r\n");
        }
    }
}

#[test]
fn udp_is_off_unless_configured() {
    let setup = Setup::start(0, "");
    let socket = connect(&setup);
    send(&socket, 1, "version\r\n");
    assert_eq!(
        socket.recv(&mut [0; 64]).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionRefused
    );
}

#[test]
fn a_stop_waits_for_the_datagrams_in_flight() {
    let setup =
        Setup::start(1, &format!("{LISTENERS}\n[shutdown]\ndelay = '0s'\ndeadline = '60s'"));
    let (socket, server) = (connect(&setup), &setup.servers[0].process);
    assert_eq!(ask(&socket, 1, "set n 0 0 1\r\n1\r\n"), "STORED\r\n");
    server.freeze();
    send(&socket, 2, "incr n 1\r\n");
    assert!(ask(&socket, 3, "version\r\n").starts_with("VERSION"));
    setup.proxy.process.signal(Signal::TERM);
    let port = setup.proxy.port;
    wait_until("it stops listening", || TcpStream::connect(("127.0.0.1", port)).is_err());
    server.signal(Signal::CONT);
    assert_eq!(receive(&socket, 2), b"2\r\n");
}
