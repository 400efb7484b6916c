//! `shuntly inspect`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::relay::{Fault, Relay};
use crate::support::twemproxy::Twemproxy;
use crate::support::*;

/// One proxy in front of memcached, and one with an embedded store.
fn on_both(test: impl Fn(&Proxy)) {
    let server = Memcached::start();
    test(&Proxy::start(&pool("main", &[server.address()]), ""));
    test(&Proxy::start(EMBEDDED, ""));
}

#[test]
fn it_describes_an_item_and_leaves_it_unread() {
    on_both(|proxy| {
        let mut client = proxy.client();
        assert_eq!(client.ask("set k 42 1000 6\r\nSECRET"), "STORED");
        let item = || inspect(proxy, "k")["copies"][0]["item"].take();
        // Were a look a read, the age would never grow.
        wait_until("it has aged", || item()["age_seconds"].as_u64() >= Some(3));
        let found = item();
        assert_eq!(json!([found["size"], found["flags"], found["fetched"]]), json!([6, 42, false]));
        assert!((900..=997).contains(&found["ttl_seconds"].as_i64().unwrap()), "{found}");
        assert!(!succeed(&mut tool(proxy, &["inspect", "k"])).contains("SECRET"));
        assert_eq!(proxy.metric("shuntly_pool_requests_total"), 1.0);
        assert_eq!(client.ask("mg k h"), "HD h0");
        assert_eq!(item()["fetched"], true);
    });
}

#[test]
fn unlike_a_read_it_saves_no_item_from_eviction() {
    let server = Memcached::on(free_port(), &["-m", "4"]);
    for config in [pool("main", &[server.address()]), EMBEDDED.replace("16MiB", "4MiB")] {
        let proxy = Proxy::start(&config, "");
        let (mut client, value, mut fillers) = (proxy.client(), [b'v'; 8000], 0..);
        ["read", "looked-at"].into_iter().for_each(|key| _ = client.set(key, value));
        wait_until("it is evicted", || {
            (0..3).for_each(|_| assert!(client.get("read").is_some()));
            fillers.by_ref().take(20).for_each(|it| _ = client.set(&format!("filler{it}"), value));
            inspect(&proxy, "looked-at")["verdict"] == "absent"
        });
        assert!(client.get("read").is_some() && fillers.start < 1500, "{fillers:?}");
    }
}

#[test]
fn the_right_to_recompute_a_stale_item_is_left_for_a_client() {
    on_both(|proxy| {
        let mut client = proxy.client();
        client.set("k", "v");
        assert_eq!(client.ask("md k I"), "HD");
        assert_eq!(inspect(proxy, "k")["copies"][0]["item"]["stale"], true);
        assert!(client.ask("mg k").contains('W'));
        inspect(proxy, "k");
        assert!(!client.ask("mg k").contains('W'));
    });
}

#[test]
fn an_item_on_disk_stays_there() {
    let proxy = Proxy::with_flags(&["--memory", "4", "--dir", "items", "--disk", "64"]);
    let (mut client, mut fillers) = (proxy.client(), 0..);
    client.set("k", [b'v'; 8000]);
    let item = || inspect(&proxy, "k")["copies"][0]["item"].take();
    wait_until("it is on disk", || {
        fillers.by_ref().take(50).for_each(|it| _ = client.set(&format!("f{it}"), [b'v'; 8000]));
        item()["on_disk"] == true
    });
    assert_eq!(json!([item()["on_disk"], item()["size"]]), json!([true, 8000]));
    assert_eq!(proxy.metric("shuntly_store_disk_hits_total"), 0.0);
}

#[test]
fn an_outage_shows_what_is_owed_and_the_stand_in() {
    let (mut main, gutter) = (Relay::start(), Memcached::start());
    let pools = [pool("gutter", &[gutter.address()]), pool("main", &[main.address()])].concat();
    let routes = "return route.failover { pools.main, pools.gutter }";
    let proxy =
        Proxy::start(&format!("{pools}probe_interval = \"1h\"\nmax_failures = 1\n"), routes);
    let mut client = proxy.client();
    client.set("k", "old");
    let states = |report: &Value| each(&report["copies"], "/state");
    assert_eq!(states(&inspect(&proxy, "k")), json!(["found", "absent"]));

    main.inject(Fault::Cut);
    assert_eq!(client.set("k", "newer"), "STORED");
    let report = inspect(&proxy, "k");
    assert_eq!(states(&report), json!(["unknown", "found"]));
    assert_eq!(each(&report["copies"], "/role"), json!(["copy", "stand-in"]));
    assert_eq!(each(&report["copies"], "/up"), json!([false, true]));
    assert_eq!(each(&report["copies"], "/owed"), json!([true, false]));
    assert_says(&succeed(&mut tool(&proxy, &["inspect", "k"])), &["down; owed"]);
}

#[test]
fn agreement_is_not_claimed_for_a_copy_that_could_not_be_asked() {
    let mut servers = [Memcached::start(), Memcached::apart()];
    let config = pool("main", &servers.each_ref().map(Memcached::address)) + "replicas = 2\n";
    let proxy = Proxy::start(&config, "");
    proxy.client().set("k", "v");
    let verdict = || succeed(&mut tool(&proxy, &["inspect", "k"]));
    wait_until("both have it", || verdict().ends_with("agree.\n"));
    servers[1].process.kill();
    assert_says(&verdict(), &["agree, but not every server could be asked."]);
}

#[test]
fn a_failed_look_does_not_count_against_the_server() {
    let mut server = Relay::start();
    let proxy = Proxy::start(&pool("main", &[server.address()]).replace("20s", "1s"), "");
    for fault in [Fault::Garbage, Fault::Stalled, Fault::OnlyVersion, Fault::Killed] {
        server.inject(fault);
        let report = inspect(&proxy, "k");
        assert!(
            report["verdict"] == "unknown" && report["copies"][0]["reason"].is_string(),
            "{report}"
        );
    }
    assert_eq!(
        [proxy.metric("shuntly_server_up"), proxy.metric("shuntly_server_errors_total")],
        [1.0, 0.0]
    );
}

#[test]
fn a_server_without_meta_commands_is_read_only_when_that_is_allowed() {
    let server = Memcached::start();
    let twemproxy = Twemproxy::over(&[&server]);
    let proxy = Proxy::start(&pool("main", &[format!("127.0.0.1:{}", twemproxy.port)]), "");
    proxy.client().set("k", "123");
    assert_says(
        &succeed(&mut tool(&proxy, &["inspect", "k"])),
        &["unknown", "lacks meta", "--get"],
    );
    assert_eq!(server.client().ask("mg k h u"), "HD h0");
    let report = succeed(&mut tool(&proxy, &["inspect", "k", "--get", "--json"]));
    let item = &serde_json::from_str::<Value>(&report).unwrap()["copies"][0]["item"];
    assert_eq!(
        json!([item["size"], item["ttl_seconds"], item["age_seconds"]]),
        json!([3, null, null])
    );
}

#[test]
fn it_follows_a_key_through_rewrite_digest_namespace_and_chunk() {
    let servers = [(); 2].map(|()| Memcached::start());
    let routes = r#"return route.rewrite { prepend = "app/",
        route.namespace { route.digest { route.chunk { pools.main, size = "1KiB" } } } }"#;
    let proxy = Proxy::start(&pool("main", &servers.each_ref().map(Memcached::address)), routes);
    let (mut client, long) = (proxy.client(), format!("user:{}", "k".repeat(300)));
    let empty = inspect(&proxy, "user:1");
    assert_eq!(
        json!([empty["verdict"], each(&empty["copies"], "/role")]),
        json!(["absent", ["stamp"]])
    );
    assert_eq!(each(&inspect(&proxy, "user:1")["copies"], "/state"), json!(["absent"]));
    for key in ["user:1", &long] {
        assert_eq!(client.set(key, [b'v'; 5000]), "STORED");
        let report = inspect(&proxy, key);
        let copy = &report["copies"][1];
        assert_eq!(json!([report["verdict"], copy["item"]["size"]]), json!(["agree", 5000]));
        assert_eq!(copy["item"]["pieces"], json!({ "count": 5, "found": 5, "missing": 0 }));
        let home = servers.iter().find(|it| copy["server"] == it.address()).unwrap();
        let stored = copy["key"].as_str().unwrap();
        assert!(
            stored.starts_with("app/user:") && report["text"].as_str().unwrap().contains(stored)
        );
        assert_eq!(home.client().ask(&format!("mg {stored} h u")), "HD h0");
    }

    let key = inspect(&proxy, "user:1")["copies"][1].take();
    let home = servers.iter().find(|it| key["server"] == it.address()).unwrap();
    let mut direct = home.client();
    direct.send(format!("get {}\r\n", key["key"].as_str().unwrap()));
    let id = u128::from_be_bytes(direct.values().unwrap()[0].1[16..32].try_into().unwrap());
    servers.iter().for_each(|it| _ = it.client().ask(&format!("delete shuntly:c1:{id:032x}:3")));
    // A get would remove the manifest.
    for _ in 0..2 {
        let report = inspect(&proxy, "user:1");
        assert_eq!(
            json!([report["verdict"], report["copies"][1]["item"]["pieces"]["missing"]]),
            json!(["partial", 1])
        );
    }
}

#[test]
fn it_finds_near_copies_old_homes_and_what_only_writes_or_functions_reach() {
    let server = Memcached::start();
    let pools =
        format!("{EMBEDDED}[pools.other]\nembedded = {{}}\n{}", pool("far", &[server.address()]));
    let routes = r#"return route.prefix {
        n = route.near { pools.far, cache = pools.main, ttl = "1h" },
        w = route.warm { pools.other, from = pools.far },
        b = route.broadcast { pools.far, pools.other },
        f = route.custom(function(req) return pools.other:send(req) end),
    }"#;
    let proxy = Proxy::start(&pools, routes);
    let mut client = proxy.client();
    ["n", "b", "f"].into_iter().for_each(|key| _ = client.set(key, "1"));
    client.get("n");
    ["n", "w"].into_iter().for_each(|key| _ = server.client().set(key, "2"));
    wait_until("the broadcast has landed", || inspect(&proxy, "b")["verdict"] == "agree");
    for (key, verdict, roles, versions) in [
        ("n", "differ", json!(["near", "copy"]), json!([1, 2])),
        ("w", "partial", json!(["copy", "old home"]), json!([null, 1])),
        ("b", "agree", json!(["copy", "copy"]), json!([1, 1])),
        ("f", "agree", json!(["guess", "guess", "guess"]), json!([null, null, 1])),
        ("x", "absent", json!([]), json!([])),
    ] {
        let report = inspect(&proxy, key);
        let (copies, expected) = (&report["copies"], json!([verdict, roles, versions]));
        assert_eq!(
            json!([report["verdict"], each(copies, "/role"), each(copies, "/item/version")]),
            expected
        );
    }
    assert_eq!(proxy.metric("shuntly_fills_total") + proxy.metric("shuntly_near_hits_total"), 0.0);
}

#[test]
fn a_key_of_any_bytes_stays_text_for_the_server_and_the_terminal() {
    on_both(|proxy| {
        let mut watch = Running::watch(proxy, &[]);
        // The key is "\x1b[2J\r\nflush_all\xff".
        assert_eq!(proxy.client().ask("ms G1sySg0KZmx1c2hfYWxs/w== 1 b\r\nv"), "HD");
        let text =
            succeed(tool(proxy, &["inspect"]).arg(OsStr::from_bytes(b"\x1b[2J\r\nflush_all\xff")));
        assert_says(&text, &["agree"]);
        for text in [text, watch.line()] {
            assert!(
                text.contains(r"\u{1b}[2J\r\nflush_all\xff") && !text.contains(['\x1b', '\r']),
                "{text}"
            );
        }
        assert_says(&succeed(&mut tool(proxy, &["inspect", &"k".repeat(300)])), &["refuses a key"]);
    });
}
