//! Servers that stall, lie, or answer for the wrong key.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::support::{Memcached, Proxy, Signal, addresses, wait_until};

/// A server that gives `lie` for the key `bad` and is otherwise an honest, empty cache.
fn liar(lie: &'static [u8]) -> Proxy {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(16) {
            std::thread::spawn(move || {
                for line in
                    BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok)
                {
                    let reply = match line.split(' ').collect::<Vec<_>>()[..] {
                        ["version"] => &b"VERSION 1.6.45\r\n"[..],
                        [_, "bad", ..] => lie,
                        ["get", ..] => b"END\r\n",
                        ["set", ..] => b"STORED\r\n",
                        _ => b"",
                    };
                    let _ = stream.write_all(reply);
                }
            });
        }
    });
    Proxy::start(&format!("threads = 1\n[pools.main]\nservers = ['{address}']\ntimeout = '2s'"), "")
}

#[test]
fn a_lie_is_an_error_and_never_a_wrong_reply() {
    let lies: [(&str, &[u8]); 9] = [
        ("get bad", b"VALUE other 0 1\r\nx\r\nEND\r\n"),
        ("get bad", b"VALUE bad 0 1\r\nlonger\r\nEND\r\n"),
        ("get bad", b"VALUE bad 0 100\r\nshort\r\nEND\r\n"),
        ("get bad", b"VALUE bad 0 999999999\r\n"),
        ("get bad", b"VALUE bad 0 99999999999999999999\r\n"),
        ("get bad", b"STORED\r\n"),
        ("get bad", &[b'x'; 5000]),
        ("mg bad v", b"VA 1 kother\r\nx\r\n"),
        ("incr bad 1", b"DELETED\r\n"),
    ];
    for (command, lie) in lies {
        let proxy = liar(lie);
        let (mut client, before) = (proxy.client(), proxy.process.kib("VmHWM"));
        let reply = client.ask(command);
        assert!(reply.starts_with("SERVER_ERROR "), "{reply} for {}", lie.escape_ascii());
        assert_eq!(client.get("good"), None);
        assert!(proxy.process.kib("VmHWM") < before + 8 * 1024);
    }
}

#[test]
fn a_stalled_server_times_out_spares_the_other_and_recovers() {
    let servers = [Memcached::start(), Memcached::start()];
    let pool =
        format!("servers = {}\ntimeout = '2s'\nprobe_interval = '50ms'", addresses(&servers));
    let proxy = Proxy::start(&format!("threads = 1\n[pools.main]\n{pool}"), "");
    let (mut client, mut other) = (proxy.client(), proxy.client());
    let keys = Vec::from_iter((0..40).map(|number| format!("k{number}")));
    keys.iter().for_each(|key| assert_eq!(client.set(key, key), "STORED"));
    let on =
        |server: &Memcached| keys.iter().find(|key| server.client().get(key).is_some()).unwrap();
    let (stalled, sound) = (on(&servers[0]), on(&servers[1]));
    servers[0].process.freeze();
    client.send(format!("get {sound}\r\nget {stalled}\r\nget {stalled} {sound}\r\n"));
    assert_eq!(other.get(sound).as_ref(), Some(sound));
    assert_eq!(client.values().unwrap().len(), 1);
    assert_eq!(client.values(), Err("SERVER_ERROR server timed out".into()));
    assert_eq!(client.values().unwrap(), [(sound.clone(), sound.clone().into())]);
    servers[0].process.signal(Signal::CONT);
    wait_until("it serves again", || {
        client.send(format!("get {stalled}\r\n"));
        client.values().is_ok_and(|values| values == [(stalled.clone(), stalled.clone().into())])
    });
}

#[test]
fn a_restarted_server_is_reconnected_without_an_error() {
    let mut server = Memcached::start();
    let proxy = crate::in_front_of(&server, "");
    let mut client = proxy.client();
    assert_eq!(client.set("k", "1"), "STORED");
    server.process.kill();
    let _server = Memcached::on(server.port, &[]);
    assert_eq!(client.get("k"), None);
}
