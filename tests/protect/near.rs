//! `route.near`: what is served from a copy, and what ends one.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::scope;

use crate::rig::{clients, pool, proxy, proxy_with, relayed};
use crate::support::relay::{Fault, Relay};
use crate::support::{Client, Memcached, Proxy, free_port, wait_until};
use crate::wire::WIRES;

const LASTING: &str = r#"route.near { pools.main, cache = pools.near, ttl = "1h" }"#;

fn reads(server: &Memcached) -> u64 {
    let mut client = server.client();
    client.stat("get_hits") + client.stat("get_misses")
}

#[track_caller]
fn all_read(clients: &mut [Client], key: &str, value: Option<&str>) {
    clients.iter_mut().for_each(|client| assert_eq!(client.get(key).as_deref(), value));
}

#[test]
fn a_key_with_nine_reads_in_ten_costs_its_server_a_hundredth() {
    for options in ["", ", only_hot = true"] {
        let (hot, cold) = (Memcached::start(), Memcached::start());
        let child = "route.prefix({ hot = pools.hot }, pools.cold)";
        let route = format!("route.near {{ {child}, cache = pools.near, ttl = '1s'{options} }}");
        let proxy = proxy_with(&(pool("hot", [&hot]) + &pool("cold", [&cold])), &route);
        hot.client().set("hot", "v");
        let mut clients = clients(&proxy);
        for round in 0..500 {
            let others = String::from_iter((0..10).map(|key| format!("get c{round}.{key}\r\n")));
            let replies = "VALUE hot 0 1\r\nv\r\nEND\r\n".repeat(90) + &"END\r\n".repeat(10);
            clients[round % 4].expect(&("get hot\r\n".repeat(90) + &others), &replies);
        }
        println!("45000 reads{options} made {} requests", reads(&hot));
        assert!(reads(&hot) * 100 <= 45_000);
    }
}

#[test]
fn only_hot_keeps_no_cold_key() {
    let server = Memcached::start();
    let proxy = proxy(&server, &LASTING.replace(" }", ", only_hot = true }"));
    let mut client = proxy.client();
    client.set("cold", "v");
    (0..5).for_each(|_| assert!(client.get("cold").is_some()));
    assert_eq!(reads(&server), 5);
}

#[test]
fn every_protocol_is_served_and_a_read_for_a_token_is_not() {
    let server = Memcached::start();
    let proxy = proxy(&server, LASTING);
    server.client().expect("set k 9 0 3\r\nold\r\n", "STORED\r\n");
    let mut talkers = WIRES.map(|wire| wire.to(&proxy));
    talkers.iter_mut().for_each(|talker| assert_eq!(talker.get("k").unwrap(), b"old"));
    server.client().set("k", "new");
    talkers.iter_mut().for_each(|talker| assert_eq!(talker.get("k").unwrap(), b"old"));
    proxy.client().expect("mg k s f t k Oab v\r\n", "VA 3 s3 f9 t-1 kk Oab\r\nold\r\n");
    talkers[..2].iter_mut().for_each(|talker| assert_eq!(talker.gets("k").unwrap().value, b"new"));
}

#[test]
fn every_write_ends_the_copy_on_every_worker() {
    let server = Memcached::start();
    let around = format!("route.command({{ read = {LASTING} }}, pools.main)");
    for route in [LASTING, &around] {
        let proxy = proxy(&server, route);
        let mut clients = clients(&proxy);
        let writes = [
            ("set k 0 0 1\r\n2", Some("2")),
            ("replace k 0 0 1\r\n3", Some("3")),
            ("append k 0 0 1\r\n4", Some("14")),
            ("ms k 1 MP\r\n5", Some("51")),
            ("incr k 5", Some("6")),
            ("ma k MD", Some("0")),
            ("delete k", None),
            ("md k", None),
            ("touch k -1", None),
            ("mg k T-1", None),
            ("flush_all", None),
        ];
        for (index, (write, value)) in writes.into_iter().enumerate() {
            clients[0].set("k", "1");
            all_read(&mut clients, "k", Some("1"));
            clients[index % 4].ask(write);
            all_read(&mut clients, "k", value);
        }
        assert!(proxy.metric("shuntly_near_hits_total") >= 33.0);
    }
}

#[test]
fn a_copy_ends_with_its_ttl_or_with_the_item() {
    let server = Memcached::start();
    let (brief, lasting) =
        (proxy(&server, &LASTING.replace("1h", "50ms")), proxy(&server, LASTING));
    server.client().expect("set k 0 0 3\r\nold\r\nset e 0 4 1\r\nv\r\n", "STORED\r\nSTORED\r\n");
    let (mut client, mut direct) = (brief.client(), server.client());
    client.get("k");
    direct.set("k", "new");
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert_eq!(client.get("k").unwrap(), "new");
    let mut client = lasting.client();
    wait_until("the item expires", || {
        let (on_server, through_proxy) = (direct.get("e"), client.get("e"));
        assert!(on_server.is_some() || through_proxy.is_none());
        on_server.is_none()
    });
    assert!(lasting.metric("shuntly_near_hits_total") > 0.0);
}

#[test]
fn concurrent_misses_make_one_request() {
    let mut relay = Relay::start();
    let proxy = proxy_with(&relayed("main", &relay), LASTING);
    relay.direct().set("k", "HELD");
    relay.inject(Fault::Holding("HELD"));
    let mut talkers = Vec::from_iter((0..50).map(|index| WIRES[index / 25].to(&proxy)));
    talkers.iter_mut().for_each(|talker| talker.send_get("k", false));
    wait_until("all have missed", || proxy.metric("shuntly_near_misses_total") == 50.0);
    relay.inject(Fault::None);
    talkers.iter_mut().for_each(|talker| assert_eq!(talker.item("k").unwrap().value, b"HELD"));
    assert_eq!(reads(&relay.server), 1);
}

#[test]
fn a_write_spoils_a_fill_in_flight_and_those_who_join_it() {
    for (write, value) in
        [("set k 0 0 3\r\nnew", Some("new")), ("delete k", None), ("flush_all", None)]
    {
        let mut relay = Relay::start();
        let proxy = proxy_with(&relayed("main", &relay), LASTING);
        relay.direct().set("k", "HELD");
        // Connections are dealt to workers in turn, so the writer's replies are not held.
        let [mut reader, mut writer, mut late, other] = clients(&proxy);
        relay.inject(Fault::Holding("HELD"));
        reader.send("get k\r\n");
        wait_until("the fill is in flight", || relay.has_held());
        writer.ask(write);
        late.send("get k\r\n");
        wait_until("the late read has missed", || proxy.metric("shuntly_near_misses_total") == 2.0);
        relay.inject(Fault::None);
        assert_eq!(reader.values().unwrap()[0].1, b"HELD");
        assert_eq!(late.values().unwrap().pop().map(|found| found.1), value.map(Vec::from));
        all_read(&mut [reader, writer, late, other], "k", value);
    }
}

#[test]
fn no_racing_read_is_older_than_an_acknowledged_write() {
    const WRITES: u64 = 1000;
    let server = Memcached::start();
    let proxy = proxy(&server, LASTING);
    let (mut writer, acknowledged) = (proxy.client(), &AtomicU64::new(0));
    writer.set("k", "0");
    scope(|scope| {
        for mut talker in WIRES.map(|wire| wire.to(&proxy)) {
            scope.spawn(move || {
                while let least @ ..WRITES = acknowledged.load(SeqCst) {
                    let found = String::from_utf8(talker.get("k").unwrap()).unwrap();
                    assert!(found.parse::<u64>().unwrap() >= least);
                }
            });
        }
        for version in 1..=WRITES {
            writer.set("k", version.to_string());
            acknowledged.store(version, SeqCst);
        }
    });
}

#[test]
fn listeners_that_lead_to_different_pools_share_no_copy() {
    let (a, b, port) = (Memcached::start(), Memcached::start(), free_port());
    let listen =
        |name, port| format!("[[listen]]\nname = '{name}'\naddress = \"127.0.0.1:{port}\"\n");
    let toml = listen("a", "${PORT}".into()) + &listen("b", port.to_string());
    let route = LASTING.replace("pools.main", "route.listener({ a = pools.a }, pools.b)");
    let proxy: Proxy = proxy_with(&(toml + &pool("a", [&a]) + &pool("b", [&b])), &route);
    assert_eq!([a.client().set("k", "a"), b.client().set("k", "b")], ["STORED"; 2]);
    all_read(&mut clients(&proxy), "k", Some("a"));
    assert_eq!(Client::connect(port).get("k").unwrap(), "b");
}
