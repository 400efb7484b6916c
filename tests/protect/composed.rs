//! The routes over one another, and over failover and replication.

use crate::lease::stampede;
use crate::rig::{clients, keys, noise, pool, proxy, proxy_with, relayed};
use crate::support::relay::{Fault, Relay};
use crate::support::{Memcached, wait_until};
use crate::wire::WIRES;

const LEASE: &str = "route.lease { #, wait = '60s', hold = '120s' }";
const NEAR: &str = "route.near { #, cache = pools.near, ttl = '1h' }";
const NAMESPACE: &str = "route.namespace { #, cache_for = '1h' }";
const CHUNK: &str = "route.chunk { #, size = '1KiB' }";
const DIGEST: &str = "route.digest { # }";
const FAILOVER: &str = "route.failover { #, pools.other }";
const REPLICATE: &str = "route.replicate { #, pools.other }";
const REPAIR: &str = "route.replicate { #, pools.other, repair = true }";

/// The routes around `pools.main`, outermost first.
fn nest(routes: &[&str]) -> String {
    routes.iter().rev().fold("pools.main".into(), |inner, route| route.replace('#', &inner))
}

/// Checks every command in every protocol, and what each of the routes is for.
fn check(routes: &[&str], toml: &str) {
    println!("{}", nest(routes));
    let proxies = [(); 2].map(|()| proxy_with(toml, &nest(routes)));
    // Above a fork, a long key would also go to the branch that has no digest.
    let forks = [FAILOVER, REPLICATE, REPAIR];
    let long = routes.iter().take_while(|it| !forks.contains(it)).any(|it| *it == DIGEST);
    let key = |name: &str| format!("{name}:{}", "k".repeat(if long { 300 } else { 1 }));
    let (first, second) = (noise(1, 3000), noise(2, 2500));
    for wire in WIRES {
        wire.to(&proxies[0]).exercise(&key(&format!("{wire:?}")), [&first, &second]);
    }
    if routes.contains(&LEASE) {
        // A check takes no lease, or nobody would recompute.
        assert_eq!(proxies[0].client().ask(&format!("mg {}", key("stampede"))), "EN");
        assert_eq!(stampede(&proxies, 24, &key("stampede"), &first), 1);
    }
    // A copy with no namespace route of its own cannot drop one.
    if routes.contains(&NAMESPACE) && ![REPLICATE, REPAIR].contains(&routes[0]) {
        let mut talker = WIRES[0].to(&proxies[0]);
        talker.set(&key("dropped"), &first);
        assert!(talker.get(&key("dropped")).is_some() && talker.delete("dropped:*"));
        assert!(talker.get(&key("dropped")).is_none());
    }
}

fn check_all(stacks: impl IntoIterator<Item = Vec<&'static str>>) {
    let servers = [(); 3].map(|()| Memcached::start());
    let toml = pool("main", &servers[..2]) + &pool("other", &servers[2..]);
    for routes in stacks {
        servers.iter().for_each(|server| assert_eq!(server.client().ask("flush_all"), "OK"));
        check(&routes, &toml);
    }
}

const ALL: [&str; 5] = [DIGEST, NEAR, NAMESPACE, LEASE, CHUNK];

#[test]
fn each_route_works_over_each() {
    check_all(ALL.into_iter().flat_map(|outer| ALL.map(|inner| vec![outer, inner])));
}

#[test]
fn each_route_works_over_and_under_failover_and_replication() {
    let pairs =
        ALL.into_iter().flat_map(|route| [FAILOVER, REPLICATE, REPAIR].map(|fork| [route, fork]));
    check_all(pairs.flat_map(|[route, fork]| [vec![route, fork], vec![fork, route]]));
}

#[test]
fn all_five_work_in_any_order() {
    let mut random = fastrand::Rng::with_seed(7);
    check_all([FAILOVER, REPLICATE].repeat(4).into_iter().map(|fork| {
        let mut routes = ALL.to_vec();
        random.shuffle(&mut routes);
        [routes, vec![fork]].concat()
    }));
}

#[test]
fn all_five_work_while_the_first_pool_is_dead() {
    for fork in [FAILOVER, REPLICATE] {
        let (mut main, other) = (Memcached::start(), Memcached::start());
        main.process.kill();
        check(&[&ALL[..], &[fork]].concat(), &(pool("main", [&main]) + &pool("other", [&other])));
    }
}

#[test]
fn nothing_written_over_during_an_outage_comes_back() {
    for (route, fork) in ALL.into_iter().flat_map(|it| [(it, FAILOVER), (it, REPLICATE)]) {
        let (mut relay, other) = (Relay::start(), Memcached::start());
        let route = nest(&[route, fork]);
        let proxy = proxy_with(&(relayed("main", &relay) + &pool("other", [&other])), &route);
        let up = format!("shuntly_server_up{{server=\"{}\"", relay.address());
        let mut talker = WIRES[0].to(&proxy);
        for version in 0..5 {
            let (value, cut) = (noise(version, 3000), version % 2 == 0);
            talker.set("n:k", &value);
            assert!(talker.get("n:k").unwrap() == value, "{route}");
            relay.inject(if cut { Fault::Cut } else { Fault::None });
            wait_until("the proxy notices", || {
                talker.touch("probe", 0);
                proxy.metric(&up) == f64::from(!cut)
            });
            assert!(talker.get("n:k").is_none_or(|found| found == value), "{route}");
        }
    }
}

#[test]
fn a_winner_behind_near_does_not_queue_behind_its_own_waiters() {
    let server = Memcached::start();
    let proxy = proxy(&server, &nest(&[NEAR, LEASE]));
    let [mut winner, mut waiter, ..] = clients(&proxy);
    assert_eq!(winner.get("k"), None);
    waiter.send("get k\r\n");
    wait_until("the read waits", || proxy.metric("shuntly_lease_waits_total") == 1.0);
    assert_eq!((winner.get("k"), winner.set("k", "v")), (None, "STORED".into()));
    assert_eq!(waiter.values().unwrap()[0].1, b"v");
}

#[test]
fn a_value_that_lost_a_piece_is_recomputed_once() {
    for routes in [[LEASE, CHUNK], [CHUNK, LEASE]] {
        let server = Memcached::start();
        let proxies = [(); 2].map(|()| proxy(&server, &nest(&routes)));
        WIRES[0].to(&proxies[0]).set("k", &noise(1, 3000));
        assert_eq!(server.client().ask(&format!("delete {}", keys(&server)[2])), "DELETED");
        assert_eq!(stampede(&proxies, 24, "k", &noise(2, 3000)), 1, "{routes:?}");
    }
}

#[test]
fn a_near_copy_of_a_replaced_manifest_is_no_miss() {
    let server = Memcached::start();
    let [reader, writer] = [(); 2].map(|()| proxy(&server, &nest(&[CHUNK, NEAR])));
    for version in 0..2 {
        WIRES[0].to(&writer).set("k", &noise(version, 3000));
        assert!(WIRES[0].to(&reader).get("k").unwrap() == noise(version, 3000));
    }
}

#[test]
fn a_script_that_loops_through_near_ends() {
    let server = Memcached::start();
    let near = NEAR.replace('#', "route.select(function() return again end)");
    let proxy =
        proxy(&server, &format!("(function() local again; again = {near}; return again end)()"));
    assert!(proxy.client().ask("get k").starts_with("SERVER_ERROR"));
}

#[test]
fn a_refresh_reaches_one_client_through_near_copies() {
    let lease = LEASE.replace(" }", ", refresh = '1h' }");
    for routes in [[NEAR, &lease], [&lease, NEAR]] {
        let server = Memcached::start();
        let proxies = [(); 2].map(|()| proxy(&server, &nest(&routes)));
        server.client().expect("set k 0 600 1\r\nv\r\n", "STORED\r\n");
        assert_eq!(stampede(&proxies, 24, "k", b"v"), 1, "{routes:?}");
        assert_eq!(stampede(&proxies, 24, "k", b"v"), 0, "{routes:?}");
    }
}
