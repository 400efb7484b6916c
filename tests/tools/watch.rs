//! `shuntly watch`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

fn gist(line: &Value) -> Value {
    json!(["command", "key", "size", "route", "server", "result"].map(|name| &line[name]))
}

#[test]
fn a_line_tells_all_of_a_request_but_its_value_on_any_path() {
    let (mut server, other) = (Memcached::start(), Memcached::start());
    let pools = [pool("far", &[server.address()]), pool("gutter", &[other.address()])].concat();
    let routes = r#"return route.prefix({
        ["far:"] = route.failover { pools.far, pools.gutter },
        ["fn:"] = route.custom(function(req) return pools.gutter:send(req) end),
        ["no:"] = route.reject("SECRET"),
    }, pools.main)"#;
    let proxy = Proxy::start(&format!("{EMBEDDED}{pools}"), routes);
    let (mut watch, mut client) = (Running::watch(&proxy, &["--json"]), proxy.client());
    let text = Running::watch(&proxy, &["--count", "9"]);
    client.set("far:1", "SECRET");
    client.ask("mg far:1 s");
    client.set("big", "SECRET".repeat(10_000));
    client.get("big");
    client.ask("incr none 1");
    client.set("fn:1", "SECRET");
    client.ask("get no:1");
    let far = server.address();
    server.process.kill();
    wait_until("it is down", || {
        proxy.client().ask("touch far:2 0");
        proxy.metric(&format!("shuntly_server_up{{server=\"{far}\"")) == 0.0
    });
    client.get("far:1");
    client.get("last");

    let from = address_of(&client);
    let mut lines = std::iter::repeat_with(|| watch.json()).filter(|line| line["client"] == from);
    for expected in [
        json!(["set", "far:1", 6, "far:", far, "ok"]),
        json!(["get", "far:1", 6, "far:", far, "hit"]),
        json!(["set", "big", 60_000, "default", "embedded:main", "ok"]),
        json!(["get", "big", 60_000, "default", "embedded:main", "hit"]),
        json!(["incr", "none", 0, "default", "embedded:main", "not_found"]),
        json!(["set", "fn:1", 6, "fn:", other.address(), "ok"]),
        json!(["get", "no:1", 0, "no:", null, "error"]),
        json!(["get", "far:1", 0, "far:", other.address(), "miss"]),
    ] {
        let line = lines.next().unwrap();
        assert_eq!(gist(&line), expected);
        assert!(!line.to_string().contains("SECRET") && line["seconds"].is_f64(), "{line}");
        let time = humantime::parse_rfc3339(line["time"].as_str().unwrap()).unwrap();
        assert!(time.elapsed().unwrap_or_default() < 4 * PATIENCE, "{line}");
    }
    let (has_succeeded, text) = text.end();
    assert!(has_succeeded && text.lines().count() == 9 && !text.contains("SECRET"), "{text}");
    assert_says(&text, &[&from, &far, "59KiB", "no:1 (refused)"]);
}

#[test]
fn a_request_must_pass_every_filter() {
    let server = Memcached::start();
    let proxy = Proxy::start(&pool("main", &[server.address()]), "");
    let filters = ["--prefix", "a+&:", "--client", "127.0.0.3", "--min-size", "1KiB", "--json"];
    let mut watch = Running::watch(&proxy, &filters);
    let mut slow = Running::watch(&proxy, &["--min-latency", "1s", "--prefix", "a", "--json"]);
    let (mut wanted, mut other) = (client_at(3, proxy.port), client_at(2, proxy.port));
    let started = std::time::Instant::now();
    other.set("a+&:client", [b'v'; 1024]);
    wanted.set("b:prefix", [b'v'; 1024]);
    wanted.set("a+&:size", [b'v'; 1023]);
    wanted.set("a+&:all", [b'v'; 1024]);
    let were_quick = started.elapsed().as_secs() == 0;
    assert_eq!(watch.json()["key"], "a+&:all");

    server.process.freeze();
    wanted.send("delete a:slow\r\n");
    std::thread::sleep(std::time::Duration::from_secs(2));
    server.process.signal(Signal::CONT);
    let line = slow.json();
    assert!(
        line["seconds"].as_f64() >= Some(1.0) && (line["key"] == "a:slow" || !were_quick),
        "{line}"
    );
}

#[test]
fn a_stalled_watcher_is_told_how_many_lines_it_lost_and_holds_nobody_up() {
    const SENT: u64 = 200_000;
    let proxy = Proxy::start(EMBEDDED, "");
    let (mut watch, mut client) = (Running::watch(&proxy, &["--json"]), proxy.client());
    watch.process.freeze();
    let before = proxy.process.kib("VmRSS");
    (0..SENT / 1000).for_each(|_| _ = get_all(&mut client, vec!["k".repeat(200); 1000]));
    assert!(proxy.process.kib("VmRSS") < before + 24 * 1024);
    watch.process.signal(Signal::CONT);
    let (mut shown, mut lost) = (0, 0);
    while shown + lost < SENT {
        match watch.json()["lost"].as_u64() {
            Some(count) => lost += count,
            None => shown += 1,
        }
    }
    assert!(shown + lost == SENT && shown > 0 && lost > 0, "{shown} shown and {lost} lost");
    client.get("after");
    assert_eq!(watch.json()["key"], "after");
}

#[test]
fn clients_of_every_transport_are_named_and_a_reload_loses_nothing() {
    let listen = |address: &str| format!("[[listen]]\naddress = \"{address}\"\n");
    let config = [EMBEDDED, &listen("udp:127.0.0.1:${PORT}"), &listen("unix:s")].concat();
    let mut proxy = Proxy::start(&config, "");
    let mut watch = Running::watch(&proxy, &["--json"]);
    let udp = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    udp.send_to(b"\0\x01\0\0\0\x01\0\0get k\r\n", ("127.0.0.1", proxy.port)).unwrap();
    assert_eq!(watch.json()["client"], udp.local_addr().unwrap().to_string());
    proxy.write("shuntly.toml", &format!("zone = \"a\"\n{config}"));
    wait_until("it has reloaded", || proxy.metric("shuntly_reloads_total") > 0.0);
    let mut unix = UnixStream::connect(proxy.path("s")).unwrap();
    unix.write_all(b"get k\r\n").unwrap();
    unix.read_exact(&mut [0; 5]).unwrap();
    assert_eq!(watch.json()["client"], "unix");

    // A watcher does not keep the proxy from stopping.
    proxy.process.signal(Signal::TERM);
    wait_until("it has stopped", || proxy.process.0.try_wait().unwrap().is_some());
    let (has_succeeded, rest) = watch.end();
    assert!(!has_succeeded && rest.contains("closed the connection"), "{rest}");
}
