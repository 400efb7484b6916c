//! Servers that stall, drip, flood, lie, or answer for the wrong key.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::{Memcached, Proxy, Signal, addresses, wait_until};
use crate::{fake, pool, start};

/// A server that runs `lie` for the key `bad` and is otherwise an honest, empty cache.
fn liar(lie: impl Fn(&mut TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Proxy {
    let address = fake(move |line, stream| match Vec::from_iter(line.split(' '))[..] {
        [_, "bad", ..] => lie(stream),
        ["get", ..] => stream.write_all(b"END\r\n"),
        ["set", ..] => stream.write_all(b"STORED\r\n"),
        _ => Ok(()),
    });
    start(&format!("buffer_memory = '16MiB'\n{}", pool(&address, "timeout = '2s'")), "")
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
        let proxy = liar(move |stream| stream.write_all(lie));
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
    let proxy = start(&format!("[pools.main]\n{pool}"), "");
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

/// The client gets this one line in place of the value, and then honest replies again.
#[track_caller]
fn assert_refused(proxy: &Proxy, cause: &str) {
    let (mut client, before) = (proxy.client(), proxy.process.kib("VmHWM"));
    assert_eq!(client.ask("get bad"), format!("SERVER_ERROR {cause}"));
    assert_eq!(client.get("good"), None);
    assert!(proxy.process.kib("VmHWM") < before + 20 * 1024);
    wait_until("its buffers are free", || proxy.metric("shuntly_buffer_bytes") < 1e5);
}

#[test]
fn a_server_that_stalls_or_closes_mid_value_passes_none_of_it_on() {
    let half = |stream: &mut TcpStream| {
        stream.write_all(&[b"VALUE bad 0 900000\r\n", &[b'x'; 450_000][..]].concat())
    };
    assert_refused(&liar(half), "server timed out");
    let closes = move |stream: &mut TcpStream| half(stream).and(stream.shutdown(Shutdown::Both));
    assert_refused(&liar(closes), "server closed the connection");
}

fn drip(stream: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
    bytes.chunks(1).try_for_each(|byte| {
        sleep(Duration::from_millis(1));
        stream.write_all(byte)
    })
}

#[test]
fn a_dripped_reply_is_served_unless_it_outlasts_four_timeouts() {
    let proxy = liar(|stream| drip(stream, b"VALUE bad 0 4\r\nslow\r\nEND\r\n"));
    assert_eq!(proxy.client().get("bad").unwrap(), "slow");
    let endless = [b"VALUE bad 0 60000\r\n", &[b'x'; 60_000][..]].concat();
    assert_refused(&liar(move |stream| drip(stream, &endless)), "server timed out");
}

/// Sends `start`, and then `unit` over and over, until the proxy hangs up or 256 MiB have gone.
fn flood(start: &'static str, unit: &str) -> Proxy {
    let block = unit.repeat((1 << 16) / unit.len());
    liar(move |stream| {
        stream.write_all(start.as_bytes())?;
        (0..4096).try_for_each(|_| stream.write_all(block.as_bytes()))
    })
}

#[test]
fn a_flood_in_place_of_a_reply_is_cut_off() {
    for (start, unit) in [("", "x"), ("", "\r\n"), ("VALUE bad 0 1000000\r\n", "x")] {
        assert_refused(&flood(start, unit), "server sent a malformed reply");
    }
}

#[test]
fn a_flood_that_claims_to_be_a_huge_value_is_skipped_and_then_cut_off() {
    let proxy = flood("VALUE bad 0 100000000\r\n", "x");
    let (mut client, before) = (proxy.client(), proxy.process.kib("VmHWM"));
    assert_eq!(client.ask("get bad"), "SERVER_ERROR out of buffer memory");
    wait_until("the server is blamed", || proxy.metric("shuntly_server_errors_total") == 1.0);
    assert_eq!(client.get("good"), None);
    assert!(proxy.process.kib("VmHWM") < before + 20 * 1024);
}

#[test]
fn a_flood_after_a_reply_reaches_no_client() {
    for unit in ["x", "END\r\n", "VALUE good 0 1\r\nx\r\nEND\r\n"] {
        let proxy = flood("END\r\n", unit);
        let (mut client, before) = (proxy.client(), proxy.process.kib("VmHWM"));
        assert_eq!(client.get("bad"), None);
        wait_until("the server is blamed", || proxy.metric("shuntly_server_errors_total") == 1.0);
        client.expect("get good\r\n", "END\r\n");
        assert!(proxy.process.kib("VmHWM") < before + 8 * 1024);
    }
}

#[test]
fn probes_back_off_to_eight_intervals_and_traffic_adds_none() {
    const INTERVAL: Duration = Duration::from_millis(20);
    // Without the ceiling, the last of these would come after five minutes.
    const WAITS: [u32; 15] = [1, 2, 4, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = format!("timeout = '20s'\nmax_failures = 1\nprobe_interval = '{INTERVAL:?}'");
    let proxy = start(&pool(&listener.local_addr().unwrap().to_string(), &settings), "");
    // Each wait begins with the refusal, which follows the time taken here.
    let server = std::thread::spawn(move || {
        let refuse = |mut stream: TcpStream| {
            let came = Instant::now();
            stream.write_all(b"ERROR Too many open connections\r\n").unwrap();
            (came, stream)
        };
        let refused =
            Vec::from_iter(listener.incoming().flatten().take(WAITS.len() + 1).map(refuse));
        Vec::from_iter(refused.into_iter().map(|(came, _)| came))
    });
    let mut client = proxy.client();
    wait_until("the probes have come", || {
        assert_eq!(client.ask("get k"), "SERVER_ERROR server is down");
        server.is_finished()
    });
    for (pair, intervals) in server.join().unwrap().windows(2).zip(WAITS) {
        let wait = pair[1] - pair[0];
        assert!(wait >= (INTERVAL * intervals).mul_f64(0.8), "{wait:?} for {intervals} intervals");
    }
}

#[test]
fn time_in_the_queue_of_a_server_that_answers_is_bounded_and_not_its_fault() {
    const TIMEOUT: Duration = Duration::from_millis(1500);
    let address = fake(|_, stream| {
        sleep(TIMEOUT / 10);
        stream.write_all(b"DELETED\r\n")
    });
    let proxy = start(&pool(&address, "timeout = '1500ms'\nmax_failures = 1"), "");
    let (mut client, sent) = (proxy.client(), Instant::now());
    client.send("delete k\r\n".repeat(64));
    let refusal = std::iter::repeat_with(|| client.line()).take(64).find(|it| it != "DELETED");
    assert_eq!(refusal.unwrap(), "SERVER_ERROR too many requests in flight to the server");
    assert!(sent.elapsed() >= 4 * TIMEOUT);
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
    assert_eq!(proxy.metric("shuntly_server_state_changes_total"), 0.0);
}

#[test]
fn a_server_is_not_blamed_for_a_request_that_lingered_on_a_stalled_worker() {
    let (main, slow) = (Memcached::start(), Memcached::start());
    let pools = [
        crate::pool(&slow.address(), "timeout = '60s'").replace("main", "slow"),
        crate::pool(&main.address(), "timeout = '2s'"),
    ];
    let routes = "local spin = route.custom(function() while true do end end)
        return route.prefix({ slow = pools.slow, spin = spin }, pools.main)";
    let proxy =
        crate::start(&format!("limits = {{ lua_time = '2500ms' }}\n{}", pools.join("\n")), routes);
    let (mut client, mut crowd) = (proxy.client(), proxy.client());
    assert_eq!([client.get("k"), crowd.get("slow")], [None, None]);
    slow.process.freeze();
    crowd.send("get slow\r\n".repeat(8));
    assert_eq!(client.get("k"), None);
    client.send("set k 0 0 1\r\n1\r\nget spin\r\n");
    assert_eq!(client.line(), "STORED");
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
}
