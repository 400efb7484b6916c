//! In front of servers other than a plain, current memcached.

use std::io::{BufRead, BufReader, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::recording::{Recording, assert_blameless, listen, strict};
use crate::setup::{EMBEDDED, check};
use crate::support::twemproxy::Twemproxy;
use crate::support::{Client, Memcached, Proxy, free_port, wait_until};

const LACKS: &str = "SERVER_ERROR the server does not support this command or key|";

fn wait_until_settled(proxy: &Proxy) {
    wait_until("it is up and owes nothing", || {
        proxy.metric("shuntly_server_up") == 1.0 && proxy.metric("shuntly_server_owed_keys") == 0.0
    });
}

#[test]
fn replies_that_memcached_discards_reach_nobody() {
    let server = Memcached::on(free_port(), &["-o", "read_buf_mem_limit=1"]);
    assert_eq!(server.client().set("a", "x"), "STORED");
    for (first, truth) in [("add a 0 0 1\r\ny", "NOT_STORED"), ("delete b", "NOT_FOUND")] {
        let proxy = strict(&server.address(), "max_requests = 10000");
        let mut client = proxy.client();
        let gets = format!("get{}\r\n", " a".repeat(120));
        // Many clients, since one alone has too few keys in flight to exhaust the server.
        let mut crowd = Vec::from_iter((0..24).map(|_| proxy.client()));
        wait_until("the server runs out of memory", || {
            proxy.process.freeze();
            client.send(format!("{first}\r\n"));
            crowd.iter_mut().for_each(|it| it.send(&gets));
            let mut last = proxy.client();
            last.send("set z 0 0 1\r\nz\r\ndelete z\r\n");
            proxy.process.signal(crate::support::Signal::CONT);
            let is_fair = |line: &str, truth| line == truth || line.starts_with("SERVER_ERROR out");
            for (line, truth) in [(client.line(), truth), (last.line(), "STORED")] {
                assert!(is_fair(&line, truth), "{line} for {truth}");
            }
            let failures = crowd.iter_mut().filter_map(|it| it.values().err());
            failures.inspect(|line| assert!(is_fair(line, ""), "{line}")).count() > 0
        });
        assert_eq!(client.get("a").unwrap(), "x");
        assert_blameless(&proxy);
    }
}

/// memcached 1.6.45 as a proxy, which sends the keys `bad*` to a server that is gone.
const MEMCACHED_PROXY: &[(&str, &str)] = &[
    ("version", "VERSION 1.6.45|"),
    ("mn", "MN|"),
    (
        "get a bad1 no b bad2|",
        "VALUE a 0 1|x|SERVER_ERROR backend failure|VALUE b 0 1|y|SERVER_ERROR backend failure|END|",
    ),
    ("get bad", "SERVER_ERROR backend failure|"),
    ("get no|", "END|"),
    ("get noreply|", ""),
    ("mg noreply ", "VA 1 f0 knoreply|x|"),
    ("get a|", "VALUE a 0 1|x|END|"),
    ("add a ", "NOT_STORED|"),
    ("set a ", "STORED|"),
    ("flush_all", "."),
];

#[test]
fn an_error_for_each_failed_key_costs_only_those_keys() {
    let server = Recording::play(MEMCACHED_PROXY);
    let proxy = strict(&server.address, "");
    check(
        &mut proxy.client(),
        &[
            (
                "get a bad1 no b bad2|add a 0 0 1|x|set a 0 0 1|x|",
                "VALUE a 0 1|x|VALUE b 0 1|y|END|NOT_STORED|STORED|",
            ),
            ("get bad|get no|get a|", "SERVER_ERROR backend failure|END|VALUE a 0 1|x|END|"),
        ],
    );
    assert_eq!(server.times_heard("mn"), 1);
    assert_blameless(&proxy);
}

#[test]
fn a_get_of_the_key_noreply_earns_its_reply() {
    let server = Recording::play(MEMCACHED_PROXY);
    let proxy = strict(&server.address, "");
    let replies = "VALUE noreply 0 1|x|END|NOT_STORED|";
    check(&mut proxy.client(), &[("get noreply|add a 0 0 1|x|", replies)]);
    assert_blameless(&proxy);
}

#[test]
fn a_hang_up_on_flush_all_is_a_refusal_and_spares_the_shared_connection() {
    let server = Recording::play(MEMCACHED_PROXY);
    let proxy = strict(&server.address, "");
    check(&mut proxy.client(), &[("get no|flush_all|", &format!("END|{LACKS}"))]);
    let connections = server.times_heard("mn");
    check(&mut proxy.client(), &[("add a 0 0 1|x|", "NOT_STORED|")]);
    assert_eq!(server.times_heard("mn"), connections);
    assert_blameless(&proxy);
}

impl Twemproxy {
    fn proxy(&self) -> Proxy {
        strict(&format!("127.0.0.1:{}", self.port), "")
    }
}

fn keys() -> impl Iterator<Item = String> {
    (0..60).map(|number| format!("k{number}"))
}

#[test]
fn twemproxy_gives_every_hit_of_a_get() {
    let twemproxy_servers = [Memcached::start(), Memcached::start()];
    let twemproxy = Twemproxy::over(&twemproxy_servers.each_ref());
    let proxy = twemproxy.proxy();
    let mut client = proxy.client();
    keys().step_by(3).for_each(|key| assert_eq!(client.set(&key, &key), "STORED"));
    let all = Vec::from_iter(keys()).join(" ");
    client.send(format!("get {all} {all}\r\n"));
    let hits = keys().chain(keys()).step_by(3).map(|key| (key.clone(), key.into_bytes()));
    assert_eq!(client.values().unwrap(), Vec::from_iter(hits));
    assert_blameless(&proxy);
}

#[test]
fn hits_out_of_order_are_kept_whoever_sends_them() {
    let server = Recording::play(&[
        ("version", "VERSION 1.6.45|"),
        ("mn", "MN|"),
        ("get a no b a|", "VALUE b 0 1|y|VALUE a 0 1|x|VALUE a 0 1|x|END|"),
    ]);
    let proxy = strict(&server.address, "");
    check(
        &mut proxy.client(),
        &[("get a no b a|", "VALUE a 0 1|x|VALUE b 0 1|y|VALUE a 0 1|x|END|")],
    );
    assert_blameless(&proxy);
}

#[test]
fn what_twemproxy_lacks_costs_only_that_command_even_on_the_first_connection() {
    let server = Memcached::start();
    let twemproxy = Twemproxy::over(&[&server]);
    let lacked = ["gat 5 k|", "gats 5 k|", "mg k v|", "ms k 1|x|", "md k|", "ma k|", "flush_all|"];
    for command in lacked.into_iter().chain(["delete noreply 0|"]) {
        let proxy = twemproxy.proxy();
        assert_eq!(server.client().set("n", "0"), "STORED");
        let sent = format!("incr n 1|{command}incr n 1|");
        let replies = [format!("1|{LACKS}2|"), format!("3|{LACKS}4|")];
        check(&mut proxy.client(), &[(&sent, &replies[0]), (&sent, &replies[1])]);
        wait_until_settled(&proxy);
        assert_blameless(&proxy);
    }
}

#[test]
fn a_negative_expiry_works_through_twemproxy() {
    let server = Memcached::start();
    let twemproxy = Twemproxy::over(&[&server]);
    let proxy = twemproxy.proxy();
    check(
        &mut proxy.client(),
        &[
            ("set k 0 0 1|x|set k 0 -1 1|y|get k|", "STORED|STORED|END|"),
            ("add k 0 -9 1|y|get k|", "STORED|END|"),
            ("set k 0 0 1|x|touch k -1|get k|", "STORED|TOUCHED|END|"),
        ],
    );
    assert_blameless(&proxy);
}

#[test]
fn twemproxy_returns_from_an_outage_in_which_it_missed_a_flush() {
    let server = Memcached::start();
    let mut twemproxy = Twemproxy::over(&[&server]);
    let proxy = twemproxy.proxy();
    let mut client = proxy.client();
    assert_eq!(client.set("k", "old"), "STORED");
    twemproxy.process.kill();
    for command in ["delete k", "md YSBi b", "flush_all"] {
        assert!(client.ask(command).starts_with("SERVER_ERROR "));
    }
    assert_eq!(proxy.metric("shuntly_server_up"), 0.0);
    let _twemproxy = Twemproxy::on(twemproxy.port, twemproxy.servers);
    wait_until_settled(&proxy);
    assert_eq!([client.get("k"), server.client().get("k")], [None, None]);
    wait_until("it is logged", || proxy.log().contains("flush_all was refused"));
}

#[test]
fn a_server_lost_behind_twemproxy_costs_only_its_keys() {
    // Each in turn, since one of them has the probe's key.
    for lost in 0..2 {
        let mut servers = [Memcached::apart(), Memcached::apart()];
        let mut twemproxy = Twemproxy::over(&servers.each_ref());
        let proxy = twemproxy.proxy();
        let mut client = proxy.client();
        keys().for_each(|key| assert_eq!(client.set(&key, "v"), "STORED"));
        let on =
            |server: &Memcached| keys().find(|key| server.client().get(key).is_some()).unwrap();
        let (gone, kept) = (on(&servers[lost]), on(&servers[1 - lost]));
        servers[lost].process.kill();
        twemproxy.process.kill();
        assert!(client.set(&gone, "w").starts_with("SERVER_ERROR "));
        let _twemproxy = Twemproxy::on(twemproxy.port, twemproxy.servers);
        wait_until("it is up", || proxy.metric("shuntly_server_up") == 1.0);
        let others = Vec::from_iter(keys()).join(" ");
        client.send(format!("get {others}\r\n"));
        assert!(client.values().unwrap().contains(&(kept, b"v".into())));
        assert_eq!(proxy.metric("shuntly_server_owed_keys"), 1.0);
        // With the test's long timeout, this ends only if a refused delete ends the wait for it.
        (0..3).for_each(|_| assert!(client.set(&gone, "w").starts_with("SERVER_ERROR ")));
        servers[lost].restart();
        wait_until_settled(&proxy);
    }
}

#[test]
fn hang_ups_during_the_handshake_do_not_cost_a_server_its_meta_for_good() {
    let greetings = AtomicUsize::new(0);
    let address = listen(move |mut stream| {
        for line in BufReader::new(stream.try_clone()?).lines() {
            let answer = match line?.split(' ').next() {
                Some("version") if greetings.fetch_add(1, SeqCst) < 2 => return Ok(()),
                Some("version") => "VERSION 1.6.18\r\n",
                Some("mn") => "MN\r\n",
                Some("mg") => "EN\r\n",
                Some("delete") => "NOT_FOUND\r\n",
                _ => "END\r\n",
            };
            stream.write_all(answer.as_bytes())?;
        }
        Ok(())
    });
    let proxy = strict(&address, "");
    let mut client = proxy.client();
    check(&mut client, &[("mg k v|", LACKS)]);
    wait_until("meta works", || client.ask("mg k v") == "EN");
    assert_blameless(&proxy);
}

#[test]
fn what_a_server_takes_is_learnt_again_on_each_connection() {
    let server = Memcached::start();
    let mut twemproxy = Twemproxy::over(&[&server]);
    let proxy = twemproxy.proxy();
    let mut client = proxy.client();
    check(&mut client, &[("mg k v|", LACKS)]);
    twemproxy.process.kill();
    let mut upgraded = Memcached::on(twemproxy.port, &[]);
    wait_until("meta works", || client.ask("mg k v") == "EN");
    upgraded.process.kill();
    let _twemproxy = Twemproxy::on(twemproxy.port, twemproxy.servers);
    check(&mut client, &[("mg k v|get k|", &format!("{LACKS}END|"))]);
    assert_blameless(&proxy);
}

/// From twemproxy 0.4.1's source: it hangs up on `version` too.
#[test]
fn a_server_without_version_is_served() {
    let server = Recording::play(&[("get ", "END|"), ("delete ", "NOT_FOUND|"), ("", ".")]);
    let proxy = strict(&server.address, "");
    check(&mut proxy.client(), &[("get k|gat 1 k|", &format!("END|{LACKS}"))]);
    assert_blameless(&proxy);
}

/// From mcrouter's source.
const MCROUTER: &[(&str, &str)] = &[
    ("version", "VERSION 41.0.0 mcrouter|"),
    ("get bad|", "SERVER_ERROR unavailable|"),
    ("get k|", "END|"),
    ("get shuntly:probe|", "END|"),
    ("gat ", "END|"),
    ("set ", "STORED|"),
    ("delete ", "NOT_FOUND|"),
    ("flush_all", "SERVER_ERROR Command disabled|"),
    ("", "CLIENT_ERROR malformed request|."),
];

#[test]
fn what_mcrouter_lacks_or_refuses_costs_only_that_command() {
    let server = Recording::play(MCROUTER);
    let proxy = strict(&server.address, "");
    check(
        &mut proxy.client(),
        &[
            ("get k|mg k v|get a\tb|gat 5 k|", &format!("END|{LACKS}{LACKS}END|")),
            ("get k|get bad|get k|", "END|SERVER_ERROR unavailable|END|"),
            ("flush_all|get k|", "SERVER_ERROR Command disabled|END|"),
        ],
    );
    assert_blameless(&proxy);
}

#[test]
fn a_flush_that_is_owed_and_refused_does_not_keep_a_server_out() {
    let (mcrouter, locked) = (Recording::play(MCROUTER), Memcached::on(free_port(), &["-F"]));
    let proxy = strict(&mcrouter.address, "missed_writes = 0\nrejoin = 'flush'");
    check(&mut proxy.client(), &[("md k|", LACKS)]);
    wait_until("it has left and returned", || {
        proxy.metric("shuntly_server_state_changes_total") == 2.0
    });
    wait_until("it is logged", || proxy.log().contains("flush_all was refused"));

    let proxy = strict(&locked.address(), "");
    check(&mut proxy.client(), &[("flush_all|get k|", "CLIENT_ERROR flush_all not allowed|END|")]);
    assert_blameless(&proxy);
}

#[test]
fn an_old_memcached_is_sent_no_meta_and_owes_no_key_that_needs_it() {
    let releases: [&[_]; 2] = [
        &[("version", "VERSION 1.5.16|"), ("gat ", "END|"), ("", "ERROR|")],
        &[("version", "VERSION 1.6.6|"), ("gat ", "END|"), ("mn", "MN|")],
    ];
    for server in releases.map(Recording::play) {
        let direct = strict(&server.address, "");
        let outer = strict(&format!("127.0.0.1:{}", direct.port), "");
        for proxy in [&direct, &outer] {
            let sent = "gat 5 k|ms YSBi 1 b|x|gat 5 k|";
            check(&mut proxy.client(), &[(sent, &format!("END|{LACKS}END|"))]);
            wait_until_settled(proxy);
            assert_blameless(proxy);
        }
        assert_eq!(server.times_heard("m"), server.times_heard("mn"));
    }
}

#[test]
fn a_delete_with_a_token_is_kept_from_a_release_that_misjudges_it() {
    let server = Recording::play(&[
        ("version", "VERSION 1.6.10|"),
        ("mn", "MN|"),
        ("md k C1|", "EX |"),
        ("md k|", "HD |"),
        ("mg k v k|", "EN|"),
    ]);
    let proxy = strict(&server.address, "");
    check(&mut proxy.client(), &[("md k C1|md k|mg k v k|", &format!("{LACKS}HD|EN kk|"))]);
}

#[test]
fn shuntly_behind_shuntly_keeps_meta() {
    let inner = Proxy::start(EMBEDDED, "");
    let proxy = strict(&format!("127.0.0.1:{}", inner.port), "");
    check(&mut proxy.client(), &[("ms k 1|1|ma k v|md k C999|", "HD|VA 1|2|EX|")]);
}

#[test]
fn a_full_server_is_not_said_to_refuse_the_password() {
    let server = Memcached::on(free_port(), &["-c", "40"]);
    let mut crowd = Vec::<Client>::new();
    while crowd.last_mut().is_none_or(|it| it.ask("version").starts_with("VERSION")) {
        crowd.push(server.client());
    }
    // The connection that showed it to be listening may have left a place free since.
    crowd.extend((0..4).map(|_| server.client()));
    for settings in ["", "username = 'ann'\npassword = 'secret'"] {
        let proxy = strict(&server.address(), settings);
        assert_eq!(proxy.client().ask("get k"), "SERVER_ERROR server is down");
        wait_until("the cause is logged", || proxy.log().contains("too many open connections"));
        assert!(!proxy.log().contains("password"));
    }
}
