//! A server comes back empty.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::rig::*;
use crate::support::{Memcached, Proxy, Signal, addresses, free_port, wait_until};

const TWO: &str = "replicas = 2\n";

#[test]
fn restarting_each_server_in_turn_keeps_the_keys_that_nobody_reads() {
    let mut servers = servers::<3>();
    let proxies = start::<2>(&servers, TWO);
    store(&proxies[0], 6000);
    let _traffic = Traffic::through(&proxies);
    for turn in 0..3 {
        servers[turn].restart();
        await_safety(&proxies[turn % 2]);
    }
    assert_eq!(copies(&servers, 6000), 12_000);
    assert_eq!(kept(proxies[1].client(), 6000), 6000);
}

#[test]
fn traffic_on_other_servers_is_enough_to_notice_a_restart() {
    let mut servers = servers::<6>();
    let [proxy] = start(&servers, TWO);
    store(&proxy, 600);
    proxy.client().set("other", "x");
    // Of those that the traffic does not go to, the last to be a witness.
    let bystanders = servers.iter_mut().filter(|it| it.client().get("other").is_none());
    let victim = bystanders.max_by_key(|it| xxh3_64(it.address().as_bytes())).unwrap();
    let had = kept(victim.client(), 600);
    let _traffic = Traffic::through([&proxy]);
    victim.restart();
    wait_until("it is refilled", || proxy.log().contains("server is refilled"));
    assert_eq!(kept(victim.client(), 600), had);
}

#[test]
fn an_idle_proxy_sends_nothing_until_it_is_asked_and_then_answers_rightly() {
    let mut servers = servers::<2>();
    let [proxy] = start(&servers, TWO);
    store(&proxy, 500);
    let is_silent = |server: &Memcached| {
        let mut client = server.client();
        let before = client.stat("bytes_read");
        std::thread::sleep(Duration::from_millis(1500));
        client.stat("bytes_read") - before == "stats\r\n".len() as u64
    };
    wait_until("the proxy is silent", || is_silent(&servers[1]));
    servers[0].restart();
    assert!(servers.iter().all(is_silent));
    assert_eq!(proxy.http(SAFE).0, 503);
    await_safety(&proxy);
    assert_eq!(copies(&servers, 500), 1000);
    wait_until("it is silent again", || is_silent(&servers[0]));
}

#[test]
fn the_first_reads_after_a_restart_hit_on_every_proxy() {
    let mut servers = servers::<2>();
    let settings = format!("{TWO}refill_rate = \"1KiB\"");
    let [a, b] = start(&servers, &settings);
    store(&a, 300);
    a.client().set("counter", "5");
    servers[0].restart();
    assert_eq!(kept(a.client(), 100), 100);
    assert_eq!(kept(b.client(), 200), 200);
    let [late] = start(&servers, &settings);
    assert_eq!(kept(late.client(), 300), 300);
    assert_eq!(late.client().ask("incr counter 1"), "6");
}

#[test]
fn one_proxy_refills_and_another_takes_over_when_it_dies() {
    let mut servers = servers::<2>();
    let [mut a, b] = start(&servers, &format!("{TWO}{SLOWLY}"));
    store(&a, 1500);
    servers[0].restart();
    await_objection(&a, "is being refilled");
    wait_until("it has begun", || refilled(&a) > 0.0);
    await_objection(&b, " s left");
    let refill = &shown(&b, &servers[0])["refill"];
    assert_eq!(refill["state"], "copying");
    assert!(refill["percent"].as_u64() < Some(100) && refill["items"].as_u64() > Some(0));
    assert!(
        refill["seconds_left"].as_u64() > Some(0) && shown(&b, &servers[1])["refill"].is_null()
    );
    assert_eq!(b.metric("shuntly_server_refilling"), 1.0);
    assert!(b.metric("shuntly_server_refill_seconds_left") > 0.0);
    assert_eq!(refilled(&b), 0.0);
    a.process.kill();
    // Nobody asks it any more, and it has no traffic.
    wait_until("the other has finished", || b.log().contains("server is refilled"));
    assert!((1.0..1500.0).contains(&refilled(&b)));
    assert_eq!(copies(&servers, 1500), 3000);
    assert_eq!(b.metric("shuntly_server_refilling"), 0.0);
}

#[test]
fn a_second_restart_during_a_refill_begins_it_again() {
    let mut servers = servers::<2>();
    let [proxy] = start(&servers, &format!("{TWO}{SLOWLY}"));
    store(&proxy, 600);
    servers[0].restart();
    await_objection(&proxy, "is being refilled");
    wait_until("it has begun", || refilled(&proxy) > 0.0);
    servers[0].restart();
    await_safety(&proxy);
    assert_eq!(copies(&servers, 600), 1200);
}

#[test]
fn a_refill_waits_for_a_source_that_is_away_or_whose_crawler_is_busy() {
    let mut servers = servers::<3>();
    let [proxy] = start(&servers, TWO);
    store(&proxy, 900);
    // At a second for each item, this crawl lasts until it is told to hurry.
    let mut other = servers[2].client();
    assert_eq!(other.ask("lru_crawler sleep 1000000"), "OK");
    let mut filler = servers[2].client();
    filler
        .send(String::from_iter((0..20_000).map(|it| format!("set x{it} 0 9 0 noreply\r\n\r\n"))));
    assert_eq!(filler.ask("mn"), "MN");
    wait_until("its crawler is busy", || other.ask("lru_crawler crawl all") == "OK");
    servers[0].restart();
    wait_until("it has been turned away", || {
        assert_eq!(proxy.http(SAFE).0, 503);
        proxy.log().contains("is tried again")
    });
    assert_eq!(other.ask("lru_crawler sleep 0"), "OK");
    await_safety(&proxy);
    assert_eq!(copies(&servers, 900), 1800);

    servers[1].process.kill();
    servers[0].restart();
    await_objection(&proxy, "waits to be refilled");
    await_objection(&proxy, &format!("{} is down", servers[1].address()));
    servers[1].restart();
    await_safety(&proxy);
}

#[test]
fn a_flush_is_not_undone() {
    let servers = servers::<3>();
    let [proxy] = start(&servers, TWO);
    store(&proxy, 300);
    for server in &servers {
        assert_eq!(server.client().ask("flush_all"), "OK");
        await_safety(&proxy);
        assert_eq!(kept(server.client(), 300), 0);
    }
    assert_eq!((kept(proxy.client(), 300), refilled(&proxy)), (0, 0.0));
}

#[test]
fn a_flush_through_another_proxy_ends_a_refill() {
    let mut servers = servers::<2>();
    let toml = config(&addresses(&servers), &format!("{TWO}{SLOWLY}"));
    let toml = format!("{toml}[[listen]]\naddress = \"127.0.0.1:${{PORT}}\"\nflush_all = true");
    let [a, b] = [(); 2].map(|()| Proxy::start(&toml, ""));
    store(&a, 2000);
    servers[0].restart();
    await_objection(&a, "is being refilled");
    wait_until("it has begun", || refilled(&a) > 0.0);
    assert_eq!(b.client().ask("flush_all"), "OK");
    await_safety(&a);
    wait_until("nothing is left", || copies(&servers, 2000) == 0);
}

#[test]
fn writes_and_deletes_through_another_proxy_are_not_undone() {
    let mut servers = servers::<3>();
    let [a, b] = start(&servers, &format!("{TWO}refill_rate = \"1MiB\""));
    store(&a, 6000);
    servers[0].restart();
    await_objection(&a, "is being refilled");
    wait_until("it has begun", || servers[0].client().stat("curr_items") > 10);
    let mut client = b.client();
    for chunk in Vec::from_iter(0..6000).chunks(50) {
        client.send(String::from_iter(chunk.iter().map(|it| match it % 2 {
            0 => format!("delete {}\r\n", key(*it)),
            _ => format!("set {} 0 0 3\r\nnew\r\n", key(*it)),
        })));
        chunk.iter().for_each(|_| assert!(["STORED", "DELETED"].contains(&&*client.line())));
    }
    await_safety(&a);
    for mut client in servers.iter().map(Memcached::client) {
        for chunk in Vec::from_iter((0..6000).map(key)).chunks(500) {
            client.send(format!("get {}\r\n", chunk.join(" ")));
            let stale = client.values().unwrap().into_iter().find(|it| it.1 != b"new");
            assert_eq!(stale, None);
        }
    }
}

#[test]
fn only_what_the_routes_keep_in_the_pool_is_copied() {
    let mut servers = servers::<2>();
    let toml = config(&addresses(&servers), TWO);
    let toml = format!("{toml}[pools.lone]\nservers = {}", addresses(&servers[1..]));
    let proxy = Proxy::start(
        &toml,
        r#"return route.prefix({ ["key:"] = pools.main, ["lone:"] = pools.lone }, route.miss())"#,
    );
    store(&proxy, 100);
    proxy.client().set("lone:1", "x");
    // "key: \xff", which only the meta and binary protocols can name.
    assert_eq!(proxy.client().ask("ms a2V5OiD/ 1 b\r\nx"), "HD");
    let foreign = ["other-application:1", "shuntly:b1:board", "shuntly:later:1"];
    foreign.iter().for_each(|key| _ = servers[1].client().set(key, "shuntly board 1\n"));
    servers[0].restart();
    await_safety(&proxy);
    assert_eq!((kept(servers[0].client(), 100), refilled(&proxy)), (100, 101.0));
    assert_eq!(servers[0].client().ask("mg a2V5OiD/ b"), "HD");
    for key in foreign.into_iter().chain(["lone:1"]) {
        assert_eq!(servers.each_ref().map(|it| it.client().get(key).is_some()), [false, true]);
    }
}

#[test]
fn pieces_and_stamps_are_copied_and_locks_are_not() {
    let mut servers = servers::<2>();
    let routes = r#"return route.namespace { separator = ":",
        route.lease { hold = "1h", route.chunk { pools.main, size = "1KiB" } } }"#;
    let start = || Proxy::start(&config(&addresses(&servers), TWO), routes);
    let [proxy, later] = [start(), start()];
    let (mut client, large) = (proxy.client(), "x".repeat(5000));
    assert_eq!(client.set("user:1:large", &large), "STORED");
    assert_eq!(client.get("user:1:locked"), None);
    await_safety(&proxy);
    for server in &mut servers[..2] {
        server.restart();
        await_safety(&proxy);
    }
    assert_eq!(later.client().get("user:1:large"), Some(large));
    // Twice the stamp, the manifest and five pieces, and never the lock.
    assert_eq!(refilled(&proxy), 14.0);
}

#[test]
fn where_keys_cannot_be_listed_it_says_so_once_and_reads_fill_both_copies() {
    let ports = [free_port(), free_port()];
    let mut servers = ports.map(|port| Memcached::on(port, &["-X"]));
    let [proxy] = start(&servers, TWO);
    store(&proxy, 400);
    for _ in 0..2 {
        servers[0].restart();
        await_objection(&proxy, "is refilled only on reads");
    }
    assert_eq!(shown(&proxy, &servers[0])["refill"]["state"], "on_reads");
    assert_eq!(kept(proxy.client(), 200), 200);
    wait_until("what was read is on both", || kept(servers[0].client(), 400) == 200);
    assert_eq!(proxy.log().matches("cannot be listed").count(), 1);
}

#[test]
fn replicate_with_repair_refills_either_copy() {
    let mut servers = servers::<3>();
    let [east, west, all] = [&servers[..1], &servers[1..], &servers[..]].map(addresses);
    let pools = [("east", east), ("west", west), ("main", all)].map(|(name, servers)| {
        format!(
            "[pools.{name}]\nservers = {servers}\nprobe_interval = \"20ms\"\ntimeout = \"9s\"\n"
        )
    });
    let routes = r#"return route.prefix({
        ["key:"] = route.replicate { pools.east, pools.west, repair = true } }, pools.main)"#;
    let proxy = Proxy::start(&pools.concat(), routes);
    store(&proxy, 3000);
    let others = Vec::from_iter((0..30).map(|it| format!("other:{it}")));
    others.iter().for_each(|key| _ = proxy.client().set(key, "x"));
    for turn in [1, 2, 0] {
        servers[turn].restart();
        await_safety(&proxy);
    }
    assert_eq!((copies(&servers, 3000), refilled(&proxy)), (6000, 6000.0));
    assert!(proxy.http(SAFE).1.contains("pool main: it has one copy of each key"));
}

#[test]
fn a_server_gets_the_writes_that_it_missed() {
    for rejoin in ["", "missed_writes = 5\nrejoin = \"flush\""] {
        let servers = servers::<3>();
        let toml = config(&addresses(&servers), &format!("{TWO}max_failures = 1\n{rejoin}"));
        let proxy = Proxy::start(&toml.replace("10s", "1s"), "");
        store(&proxy, 10);
        servers[0].process.freeze();
        await_objection(&proxy, "does not answer");
        wait_until("it is down", || proxy.log().contains("server is down"));
        let mut client = proxy.client();
        for it in 0..300 {
            let set = format!("set {0} {it} {1} {2}\r\n{0}", key(it), it % 2 * 3600, key(it).len());
            assert_eq!(client.ask(&set), "STORED");
        }
        servers[0].process.signal(Signal::CONT);
        await_safety(&proxy);
        assert_eq!(copies(&servers, 300), 600, "{rejoin}");
    }
}

#[test]
fn without_refill_nothing_is_stored_or_copied_and_nothing_is_called_safe() {
    for setting in ["refill = false", "share_missed_writes = false"] {
        let servers = servers::<2>();
        let [proxy] = start(&servers, &format!("{TWO}{setting}"));
        proxy.client().set("key", "x");
        await_objection(&proxy, "pool main: it is not refilled");
        assert_eq!(servers.each_ref().map(|it| it.client().stat("total_items")), [1, 1]);
    }
}

#[test]
fn records_keep_their_format_and_a_damaged_one_is_replaced() {
    let mut servers = servers::<2>();
    let [proxy] = start(&servers, TWO);
    store(&proxy, 20);
    let name = format!("shuntly:b1:refill1:{:016x}", xxh3_64(b"main"));
    assert!(proxy.client().set(&name, "x").starts_with("CLIENT_ERROR"));
    servers[0].restart();
    servers[0].client().set(&name, "{\"left\":");
    await_safety(&proxy);
    let record = servers[0].client().get(&name).unwrap();
    let (ids, rest) = record.split_once(",\"had\":").unwrap();
    assert_eq!(ids.replace(|it: char| it.is_ascii_digit(), ""), r#"{"id":,"layout":"#);
    let whole =
        r#"0,"sources":1,"left":[],"unlisted":[],"items":20,"percent":100,"seconds_left":0}"#;
    assert_eq!(rest, whole);
    assert_eq!(servers[0].client().ask(&format!("mg {name} t f")), "HD t-1 f0");
}
