//! The routes in front of servers that have no meta commands, for which twemproxy stands.

use crate::rig::{noise, pool, proxy_with};
use crate::support::twemproxy::Twemproxy;
use crate::support::{Memcached, Proxy, wait_until};
use crate::wire::WIRES;

/// The pools `old` and `older` lack meta commands; `new` has them.
struct Servers {
    old: Memcached,
    older: Memcached,
    new: Memcached,
    fronts: [Twemproxy; 2],
}

impl Servers {
    fn start() -> Self {
        let [old, older, new] = [(); 3].map(|()| Memcached::start());
        Self { fronts: [&old, &older].map(|it| Twemproxy::over(&[it])), old, older, new }
    }

    fn proxy(&self, route: &str) -> Proxy {
        let fronts = ["old", "older"].iter().zip(&self.fronts).map(|(name, front)| {
            format!("[pools.{name}]\nservers = ['127.0.0.1:{}']\ntimeout = '20s'\n", front.port)
        });
        proxy_with(&(String::from_iter(fronts) + &pool("new", [&self.new])), route)
    }
}

#[test]
fn every_classic_command_works_on_every_route() {
    let servers = Servers::start();
    for route in [
        "route.near { pools.old, cache = pools.near }",
        "route.namespace { pools.old }",
        "route.lease { pools.old, refresh = '5s' }",
        "route.chunk { pools.old }",
        "route.chunk { route.failover { pools.old, pools.new } }",
        "route.chunk { route.replicate { pools.old, pools.new } }",
        "route.warm { pools.old, from = pools.older }",
        "route.replicate { pools.old, pools.older, min_writes = 2, repair = true }",
    ] {
        let proxy = servers.proxy(route);
        let mut client = proxy.client();
        for (command, reply, value) in [
            ("add n:k 0 0 1\r\n1", "STORED", Some("1")),
            ("append n:k 0 0 1\r\n2", "STORED", Some("12")),
            ("prepend n:k 0 0 1\r\n3", "STORED", Some("312")),
            ("incr n:k 1", "313", Some("313")),
            ("touch n:k 60", "TOUCHED", Some("313")),
            ("replace n:k 0 0 1\r\n4", "STORED", Some("4")),
            ("delete n:k", "DELETED", None),
        ] {
            assert_eq!(client.ask(command), reply, "{command} on {route}");
            assert_eq!(client.get("n:k").as_deref(), value, "{command} on {route}");
        }
        assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0, "{route}");
    }
}

#[test]
fn near_keeps_copies_and_a_lease_still_holds() {
    let servers = Servers::start();
    let route = "route.near { route.lease { pools.old, wait = '60s', hold = '120s', refresh = '5s' }, \
        cache = pools.near, ttl = '1h' }";
    let proxy = servers.proxy(route);
    let (mut client, mut waiter) = (proxy.client(), proxy.client());
    assert_eq!(client.get("k"), None);
    waiter.send("get k\r\n");
    wait_until("the read waits", || proxy.metric("shuntly_lease_waits_total") == 1.0);
    client.set("k", "v");
    assert_eq!(waiter.values().unwrap()[0].1, b"v");
    client.get("k");
    servers.old.client().set("k", "unseen");
    assert_eq!(client.get("k").unwrap(), "v");
    // The copy has no TTL to tell, and must not make one up.
    assert!(client.ask("mg k v t").starts_with("SERVER_ERROR"));
}

#[test]
fn chunks_are_touched_and_a_lost_one_frees_the_key() {
    let servers = Servers::start();
    let proxy = servers.proxy("route.chunk { pools.old, size = '1KiB' }");
    let (mut talker, value) = (WIRES[0].to(&proxy), noise(1, 3000));
    talker.set("k", &value);
    assert!(talker.touch("k", 100) && talker.get("k").unwrap() == value);
    talker.set("ended", b"v");
    assert_eq!(proxy.client().ask("touch ended -1"), "TOUCHED");
    assert_eq!(talker.get("ended"), None);
    let keys = crate::rig::keys(&servers.old);
    assert_eq!(keys.len(), 4);
    keys.iter()
        .for_each(|key| assert_ne!(servers.old.client().ask(&format!("mg {key} t")), "HD t-1"));
    servers.old.client().ask(&format!("delete {}", keys[2]));
    assert_eq!((talker.get("k"), proxy.client().ask("add k 0 0 1\r\nv")), (None, "STORED".into()));
}

#[test]
fn an_item_of_unknown_ttl_is_served_and_changed_where_it_lies() {
    let servers = Servers::start();
    let proxy = servers.proxy("route.warm { pools.new, from = pools.old }");
    servers.old.client().expect("set k 7 500 1\r\n1\r\n", "STORED\r\n");
    let mut client = proxy.client();
    client.expect(
        "get k\r\nincr k 1\r\nadd k 0 0 1\r\nx\r\nget k\r\n",
        "VALUE k 7 1\r\n1\r\nEND\r\n2\r\nNOT_STORED\r\nVALUE k 7 1\r\n2\r\nEND\r\n",
    );
    let token = WIRES[0].to(&proxy).gets("k").unwrap().token;
    assert_eq!(client.ask(&format!("cas k 0 500 1 {token}\r\n3")), "STORED");
    assert_eq!(
        [servers.old.client().get("k"), servers.new.client().get("k")],
        [Some("3".into()), None]
    );
    client.set("k", "4");
    assert_eq!(
        [servers.old.client().get("k"), servers.new.client().get("k")],
        [None, Some("4".into())]
    );
}

#[test]
fn a_replica_follows_a_whole_value_with_its_ttl_and_answers_for_a_lost_one() {
    let servers = Servers::start();
    let proxy = servers.proxy("route.replicate { pools.old, pools.older, repair = true }");
    assert_eq!(proxy.client().ask("add k 7 500 1\r\nv"), "STORED");
    let copy = servers.older.client().ask("mg k f t");
    assert!(
        (400..=500).contains(&copy.strip_prefix("HD f7 t").unwrap().parse().unwrap()),
        "{copy}"
    );
    servers.old.client().ask("delete k");
    assert_eq!(proxy.client().get("k").unwrap(), "v");
}
