//! Each route and option, on its own.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::rig::{A, B, C, Rig, assert_fails};
use crate::support::relay::Fault;
use crate::support::{Client, Memcached, Proxy, addresses, free_port, wait_until};

#[test]
fn repair_comes_before_a_touch_that_wants_a_token() {
    let mut rig = Rig::new(2, "return route.replicate { pools.a, pools.b, repair = true }");
    rig.direct(B).set("k", "v");
    rig.client.send("gats 100 k\r\n");
    assert_eq!(rig.client.values().unwrap()[0].1, b"v");
}

#[test]
fn a_copy_that_refuses_a_write_does_not_count_towards_min_writes() {
    let (big, small) = (Memcached::start(), Memcached::on(free_port(), &["-I", "512k"]));
    let toml = format!(
        "[pools.big]\nservers = {}\n[pools.small]\nservers = {}\n",
        addresses([&big]),
        addresses([&small])
    );
    let (value, fewer) =
        (vec![b'v'; 600_000], "SERVER_ERROR fewer copies than min_writes took the write");
    for (copies, expected) in [
        ("pools.big, pools.small, min_writes = 2", fewer),
        ("pools.small, pools.big, min_writes = 2", fewer),
        ("pools.big, route.miss(), min_writes = 2", fewer),
        ("pools.small, pools.big", "STORED"),
        ("pools.small, pools.small", "SERVER_ERROR object too large for cache"),
    ] {
        let proxy = Proxy::start(&toml, &format!("return route.replicate {{ {copies} }}"));
        let mut client = proxy.client();
        assert_eq!(client.set("k", &value), expected, "{copies}");
        if expected == fewer && copies.starts_with("pools.big") {
            big.client().ask("delete k");
            client.send([b"add k 0 0 600000\r\n", &value[..], b"\r\n"].concat());
            assert_eq!(client.line(), fewer, "{copies}");
        }
    }
}

#[test]
fn prefix_takes_the_longest_match() {
    let mut rig =
        Rig::new(3, r#"return route.prefix({ ["u:"] = pools.a, ["u:eu:"] = pools.b }, pools.c)"#);
    for (key, copies) in
        [("u:1", ["1", "-", "-"]), ("u:eu:1", ["-", "1", "-"]), ("u", ["-", "-", "1"])]
    {
        rig.client.set(key, "1");
        assert_eq!(rig.copies(key), copies);
    }
}

#[test]
fn command_takes_a_name_before_a_class_and_meta_follows_classic() {
    let mut rig = Rig::new(3, "return route.command({ write = pools.a, add = pools.b }, pools.c)");
    rig.direct(C).set("k", "c");
    rig.client.expect("ms k 1\r\na\r\nms k 1 ME\r\nb\r\nmg k v\r\n", "HD\r\nHD\r\nVA 1\r\nc\r\n");
    assert_eq!(rig.copies("k"), ["a", "b", "c"]);
    rig.client.expect("md k\r\n", "HD\r\n");
    assert_eq!(rig.copies("k"), ["a", "b", "-"]);
}

#[test]
fn listener_goes_by_name() {
    let port = free_port();
    let top = format!(
        "[[listen]]\naddress = \"127.0.0.1:${{PORT}}\"\n[[listen]]\naddress = \"127.0.0.1:{port}\"\nname = \"batch\""
    );
    let mut rig = Rig::with(
        2,
        &top,
        "timeout = \"20s\"",
        "return route.listener({ batch = pools.b }, pools.a)",
    );
    rig.client.set("k", "app");
    Client::connect(port).set("k", "batch");
    assert_eq!(rig.copies("k"), ["app", "batch"]);
}

#[test]
fn hash_shares_keys_by_weight_and_keeps_a_tag_together() {
    let mut rig = Rig::new(
        2,
        r#"return route.hash { pools.a, pools.b, weights = { 3, 1 }, hash_tag = "{}" }"#,
    );
    (0..400).for_each(|key| _ = rig.client.set(&format!("k{key}"), "1"));
    let items = |rig: &Rig| [A, B].map(|pool| rig.direct(pool).stat("curr_items"));
    let before = items(&rig);
    assert!((260..340).contains(&before[A]) && before[A] + before[B] == 400, "{before:?}");
    (0..50).for_each(|key| _ = rig.client.set(&format!("{{tag}}{key}"), "1"));
    assert!([[before[A] + 50, before[B]], [before[A], before[B] + 50]].contains(&items(&rig)));
}

#[test]
fn failover_sends_a_conditional_command_on_only_if_it_never_left() {
    let mut rig = Rig::new(2, "return route.failover { pools.a, pools.b }");
    rig.cut(A);
    rig.client.expect("add k 0 0 1\r\n1\r\nincr k 2\r\nma k v\r\n", "STORED\r\n3\r\nVA 1\r\n4\r\n");
    assert_eq!(rig.copies("k"), ["-", "4"]);
    rig.cut(B);
    for command in ["get k", "delete k", "add k 0 0 1\r\n1", "touch k 1", "mg k v"] {
        assert_fails(rig.client.ask(command));
    }
}

#[test]
fn failover_on_miss_reads_on_and_invalidates_what_it_could_read() {
    let mut rig = Rig::new(2, "return route.failover { pools.a, pools.b, on_miss = true }");
    ["set", "deleted"].iter().for_each(|key| _ = rig.direct(B).set(key, "old"));
    assert_eq!(rig.client.get("set").as_deref(), Some("old"));
    rig.client.expect("set set 0 0 3\r\nnew\r\ndelete deleted\r\n", "STORED\r\nDELETED\r\n");
    assert_eq!([rig.copies("set"), rig.copies("deleted")], [["new", "-"], ["-", "-"]]);
}

#[test]
fn replicate_writes_every_copy_and_lets_one_decide() {
    let mut rig = Rig::new(3, "return route.replicate { pools.a, pools.b, pools.c }");
    rig.client.expect(
        "set k 7 500 1\r\n1\r\nincr k 1\r\nappend k 0 0 1\r\n0\r\n",
        "STORED\r\n2\r\nSTORED\r\n",
    );
    assert_eq!(rig.copies("k"), ["20", "20", "20"]);
    assert_eq!(rig.direct(C).ask("mg k f"), "HD f7");
    assert!((400..=500).contains(&rig.ttl(C, "k")));
    assert_eq!([A, B, C].map(|pool| rig.relays[pool].times_sent("incr")), [1, 0, 0]);
    rig.client.expect("touch k 900\r\n", "TOUCHED\r\n");
    assert!(rig.ttl(B, "k") > 800);
    rig.cut(A);
    rig.client.expect("add n 0 0 1\r\n1\r\ndelete k\r\n", "STORED\r\nDELETED\r\n");
    rig.heal(A);
    assert_eq!([rig.copies("n"), rig.copies("k")], [["-", "1", "1"], ["-", "-", "-"]]);
}

#[test]
fn min_writes_fails_a_write_that_too_few_took() {
    let mut rig =
        Rig::new(3, "return route.replicate { pools.a, pools.b, pools.c, min_writes = 2 }");
    rig.cut(A);
    assert_eq!(rig.client.set("k", "1"), "STORED");
    rig.cut(C);
    assert_eq!(rig.client.get("k").as_deref(), Some("1"));
    assert_fails(rig.client.set("k", "2"));
    assert_fails(rig.client.ask("incr k 1"));
    assert!(rig.proxy.metric("shuntly_replica_write_failures_total") >= 3.0);
}

#[test]
fn repair_copies_a_lost_item_back() {
    for repair in [false, true] {
        let mut rig = Rig::new(
            2,
            &format!("return route.replicate {{ pools.a, pools.b, repair = {repair} }}"),
        );
        rig.client.expect("set k 7 500 1\r\n1\r\n", "STORED\r\n");
        rig.direct(A).ask("delete k");
        rig.client
            .expect("get k\r\n", if repair { "VALUE k 7 1\r\n1\r\nEND\r\n" } else { "END\r\n" });
        assert_eq!(rig.copies("k"), [if repair { "1" } else { "-" }, "1"]);
        rig.direct(A).ask("delete k");
        assert_eq!(rig.client.ask("incr k 1"), if repair { "2" } else { "NOT_FOUND" });
    }
}

#[test]
fn reads_stay_in_the_zone_but_tokens_come_from_the_authority() {
    let mut rig = Rig::with(
        2,
        "zone = \"b\"",
        "timeout = \"20s\"",
        "return route.replicate { pools.a, pools.b }",
    );
    rig.direct(A).set("k", "far");
    rig.direct(B).set("k", "near");
    assert_eq!(rig.client.get("k").as_deref(), Some("near"));
    rig.client.send("gets k\r\n");
    assert_eq!(rig.client.values().unwrap()[0].1, b"far");
    rig.cut(B);
    assert_eq!(rig.client.get("k").as_deref(), Some("far"));
}

#[test]
fn a_pools_replicas_are_read_in_the_zone() {
    let servers = [Memcached::start(), Memcached::start()];
    let [far, near] = servers.each_ref().map(Memcached::address);
    let toml = format!(
        "zone = \"z\"\n[pools.main]\nreplicas = 2\ntimeout = \"20s\"\nservers = [{far:?}, {{ address = {near:?}, zone = \"z\" }}]"
    );
    let proxy = Proxy::start(&toml, "");
    let mut client = proxy.client();
    for key in (0..40).map(|key| format!("k{key}")) {
        client.set(&key, "1");
        assert!(client.get(&key).is_some());
    }
    assert_eq!(servers.each_ref().map(|server| server.client().stat("get_hits")), [0, 40]);
    // Each has the pool's record too.
    let items = || servers.each_ref().map(|server| server.client().stat("curr_items"));
    wait_until("both have every key", || items() == [41, 41]);
}

#[test]
fn a_token_is_good_only_at_the_server_that_gave_it() {
    for route in [
        "failover { pools.a, pools.b }",
        "replicate { pools.a, pools.b }",
        "command({ cas = pools.b }, pools.a)",
    ] {
        let mut rig = Rig::new(2, &format!("return route.{route}"));
        let own_tokens = [A, B].map(|pool| rig.direct(pool).ask("ms k 1 c\r\n1"));
        assert_eq!(own_tokens[A], own_tokens[B]);
        let token = rig.token("k");
        rig.relays[A].inject(Fault::Killed);
        rig.client.ask("get other");
        assert_eq!(rig.client.ask(&format!("ms k 1 C{token}\r\n2")), "EX", "{route}");
        assert_eq!(rig.client.ask(&format!("cas k 0 0 1 {token}\r\n2")), "EXISTS");
        if !route.starts_with("command") {
            let token = rig.token("k");
            assert_eq!(rig.client.ask(&format!("cas k 0 0 1 {token}\r\n2")), "STORED");
        }
    }
}

#[test]
fn warm_fills_with_flags_and_ttl_and_writes_invalidate_the_old_route() {
    let mut rig = Rig::new(2, "return route.warm { pools.a, from = pools.b }");
    for key in ["read", "set", "deleted", "counted", "added", "token"] {
        rig.direct(B).ask(&format!("set {key} 7 500 1\r\n1"));
    }
    rig.client.expect("get read none\r\n", "VALUE read 7 1\r\n1\r\nEND\r\n");
    assert_eq!(rig.direct(A).ask("mg read f"), "HD f7");
    assert!((400..=500).contains(&rig.ttl(A, "read")));
    assert_eq!(rig.proxy.metric("shuntly_fills_total"), 1.0);
    let token = rig.token("token");
    rig.client.expect(
        &format!("set set 0 0 1\r\n2\r\ndelete deleted\r\nincr counted 1\r\nadd added 0 0 1\r\n2\r\ncas token 0 0 1 {token}\r\n2\r\n"),
        "STORED\r\nDELETED\r\n2\r\nNOT_STORED\r\nSTORED\r\n",
    );
    let copies = ["set", "deleted", "counted", "token"].map(|key| rig.copies(key));
    assert_eq!(copies, [["2", "-"], ["-", "-"], ["2", "-"], ["2", "-"]]);
}

#[test]
fn a_slow_fill_does_not_undo_a_delete() {
    let mut rig = Rig::new(2, "return route.warm { pools.a, from = pools.b }");
    let mut other = rig.proxy.client();
    assert_eq!((rig.client.get("none"), other.get("none")), (None, None));
    rig.direct(B).set("k", "old");
    rig.relays[B].inject(Fault::Mute);
    rig.client.send("get k\r\n");
    wait_until("the old value is read", || rig.direct(B).stat("get_hits") == 1);
    other.send("delete k\r\n");
    wait_until("the delete reaches the old route", || rig.relays[B].times_sent("delete k") == 1);
    rig.relays[B].inject(Fault::None);
    assert!(rig.client.values().is_ok());
    assert_eq!(other.line(), "DELETED");
    assert_eq!(rig.copies("k"), ["-", "-"]);
}

#[test]
fn shadow_mirrors_a_stable_share_and_never_waits_for_it() {
    let mut rig = Rig::with(
        2,
        "",
        "timeout = \"10m\"",
        "return route.shadow { pools.a, pools.b, percent = 25 }",
    );
    rig.relays[B].inject(Fault::Stalled);
    for value in ["1", "2"] {
        (0..400).for_each(|key| assert_eq!(rig.client.set(&format!("k{key}"), value), "STORED"));
    }
    rig.relays[B].inject(Fault::None);
    wait_until("each mirrored key has both writes", || {
        let (items, sets) = (rig.direct(B).stat("curr_items"), rig.direct(B).stat("cmd_set"));
        (70..130).contains(&items) && sets == 2 * items
    });
}

#[test]
fn ttl_caps_every_kind_of_expiry() {
    let mut rig = Rig::new(1, r#"return route.ttl { pools.a, max = "1000s" }"#);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let (soon, late) =
        (format!("set k 0 {} 1\r\n1", now + 500), format!("set k 0 {} 1\r\n1", now + 9000));
    let cases = [
        ("set k 0 0 1\r\n1", 1000),
        ("set k 0 500 1\r\n1", 500),
        ("set k 0 9000 1\r\n1", 1000),
        (&soon, 500),
        (&late, 1000),
        ("touch k 500", 500),
        ("touch k 0", 1000),
        ("mg k T500", 500),
        ("ms k 1\r\n1", 1000),
        ("ma k T0", 1000),
        ("md k\r\nma k N0", 1000),
        ("md k\r\nmg k N9000", 1000),
    ];
    for (command, seconds) in cases {
        rig.client.send(format!("{command}\r\nmn\r\n"));
        while rig.client.line() != "MN" {}
        assert!((seconds - 100..=seconds + 2).contains(&rig.ttl(A, "k")), "{command}");
    }
    rig.client.expect("set k 0 -1 1\r\n1\r\nget k\r\n", "STORED\r\nEND\r\n");
}

#[test]
fn rewrite_changes_the_key_only_on_the_way_out() {
    let mut rig =
        Rig::new(1, r#"return route.rewrite { pools.a, strip = "v1:", prepend = "app2:" }"#);
    rig.client.expect(
        "set v1:k 0 0 1\r\n1\r\nget v1:k k\r\nmg v1:k k\r\n",
        "STORED\r\nVALUE v1:k 0 1\r\n1\r\nVALUE k 0 1\r\n1\r\nEND\r\nHD kv1:k\r\n",
    );
    assert_eq!([rig.copies("app2:k"), rig.copies("v1:k")], [["1"], ["-"]]);
    assert!(rig.client.set(&"k".repeat(250), "1").starts_with("CLIENT_ERROR"));
}

#[test]
fn limit_has_one_bucket_for_all_workers() {
    let rig = Rig::new(1, "return route.limit { pools.a, per_second = 0.001, burst = 5 }");
    let mut clients = Vec::from_iter((0..8).map(|_| rig.proxy.client()));
    let replies = Vec::from_iter(clients.iter_mut().map(|client| client.set("k", "1")));
    assert_eq!(replies, [vec!["STORED"; 5], vec!["SERVER_ERROR rate limit exceeded"; 3]].concat());
    assert_eq!(rig.proxy.metric("shuntly_limited_requests_total"), 3.0);
}

#[test]
fn miss_and_reject_answer_without_a_server() {
    let mut rig =
        Rig::new(1, r#"return route.prefix { m = route.miss(), r = route.reject("go\r\naway") }"#);
    rig.client.expect(
        "get m\r\nset m 0 0 1\r\n1\r\ndelete m\r\nincr m 1\r\nmg m v O1\r\nget r\r\ndelete x\r\n",
        "END\r\nNOT_STORED\r\nNOT_FOUND\r\nNOT_FOUND\r\nEN O1\r\nSERVER_ERROR go\\r\\naway\r\nSERVER_ERROR no route\r\n",
    );
    assert!(rig.relays[A].transcripts().is_empty());
}
