//! `route.lease`: who gets a miss, who waits, and for how long.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{Builder, scope, sleep};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{is_waiting, keys, pool, proxy, proxy_with};
use crate::support::{Memcached, Proxy, wait_until};
use crate::wire::{Mode, WIRES};

/// A read that waited this out would fail its test by the client's own timeout.
const PATIENT: &str = r#"route.lease { pools.main, wait = "60s", hold = "120s" }"#;

/// Sends every client after one missing key at once. Returns how many recomputed it.
pub fn stampede(proxies: &[Proxy], clients: usize, key: &str, value: &[u8]) -> usize {
    let (start, recomputations) = (Barrier::new(clients), AtomicUsize::new(0));
    let talkers = (0..clients).map(|index| WIRES[index % 3].to(&proxies[index % proxies.len()]));
    let talkers = Vec::from_iter(talkers);
    scope(|scope| {
        for mut talker in talkers {
            let (start, recomputations) = (&start, &recomputations);
            let client = move || {
                start.wait();
                match talker.get(key) {
                    Some(found) => assert!(found == value),
                    None => {
                        recomputations.fetch_add(1, SeqCst);
                        sleep(Duration::from_millis(100));
                        talker.set(key, value);
                    }
                }
            };
            Builder::new().stack_size(256 << 10).spawn_scoped(scope, client).unwrap();
        }
    });
    recomputations.into_inner()
}

fn await_waiters(proxy: &Proxy, count: u32) {
    wait_until("the reads wait", || proxy.metric("shuntly_lease_waits_total") >= count.into());
}

#[test]
fn a_thousand_clients_behind_four_proxies_recompute_once() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let servers = [(); 3].map(|()| Memcached::start());
    let proxies = [(); 4].map(|()| proxy_with(&pool("main", &servers), PATIENT));
    for key in ["page:1", "page:2", "page:3"] {
        assert_eq!(stampede(&proxies, 1000, key, b"rendered"), 1);
    }
    let total = |name| proxies.iter().map(|proxy| proxy.metric(name)).sum::<f64>();
    assert_eq!(total("shuntly_lease_grants_total"), 3.0);
    assert_eq!(total("shuntly_lease_wait_timeouts_total"), 0.0);
}

#[test]
fn with_refresh_only_the_refresher_misses_over_ten_expiries() {
    const TTL: u32 = 3600;
    let server = Memcached::start();
    let route = r#"route.lease { pools.main, wait = "60s", hold = "120s", refresh = "10m" }"#;
    let proxies = [(); 2].map(|()| proxy(&server, route));
    let mut talkers = Vec::from_iter((0..12).map(|n| WIRES[n % 3].to(&proxies[n % 2])));
    assert!(talkers[0].store(Mode::Set, "k", b"0", 0, TTL));
    for round in 1..=10 {
        // Ages the item behind the proxies, so that no clock has to be waited for.
        assert_eq!(server.client().ask("touch k 600"), "TOUCHED");
        let (hits, misses) = (&AtomicUsize::new(0), &AtomicUsize::new(0));
        let fresh = &round.to_string().into_bytes();
        scope(|scope| {
            for talker in &mut talkers {
                scope.spawn(move || {
                    wait_until("the item is refreshed", || {
                        let Some(value) = talker.get("k") else {
                            assert_eq!(misses.fetch_add(1, SeqCst), 0, "two clients missed");
                            let served = hits.load(SeqCst) + 30;
                            wait_until("others are served", || hits.load(SeqCst) >= served);
                            return talker.store(Mode::Set, "k", fresh, 0, TTL);
                        };
                        hits.fetch_add(1, SeqCst);
                        value == *fresh
                    });
                });
            }
        });
        assert_eq!(misses.load(SeqCst), 1);
    }
    let total = |name| proxies.iter().map(|proxy| proxy.metric(name)).sum::<f64>();
    assert_eq!(total("shuntly_lease_grants_total"), 10.0);
    assert_eq!(total("shuntly_lease_waits_total"), 0.0);
}

#[test]
fn an_item_that_lives_less_than_refresh_is_still_served() {
    let server = Memcached::start();
    let proxy = proxy(&server, r#"route.lease { pools.main, wait = "60s", refresh = "1h" }"#);
    let mut client = proxy.client();
    client.expect("set k 0 600 1\r\nv\r\nget k\r\n", "STORED\r\nVALUE k 0 1\r\nv\r\nEND\r\n");
    // What puts off the refresh holds up no recomputation.
    assert_eq!(client.ask("delete k"), "DELETED");
    assert_eq!(proxy.client().get("k"), None);
    assert_eq!(proxy.metric("shuntly_lease_grants_total"), 1.0);
}

#[test]
fn a_dead_winner_or_proxy_loses_the_lease_after_hold() {
    let server = Memcached::start();
    let route = r#"route.lease { pools.main, wait = "60s", hold = "2s" }"#;
    let (mut doomed, survivor) = (proxy(&server, route), proxy(&server, route));
    for key in ["client", "proxy"] {
        let mut winner = doomed.client();
        assert_eq!(winner.get(key), None);
        let lock = server.client().get(&format!("shuntly:l1:{key}")).unwrap();
        if key == "proxy" {
            doomed.process.kill()
        } else {
            drop(winner)
        }
        assert_eq!(survivor.client().get(key), None);
        let next = server.client().get(&format!("shuntly:l1:{key}")).unwrap();
        let deadline = |lock: &str| lock.split(' ').next().unwrap().parse::<u64>().unwrap();
        let lost = deadline(&next) - deadline(&lock);
        println!("the lease passed on after {lost} ms");
        assert!(lost >= 2000);
    }
    assert_eq!(survivor.metric("shuntly_lease_grants_total"), 2.0);
}

#[test]
fn the_locks_deadline_frees_it_rather_than_its_expiry() {
    let server = Memcached::start();
    let proxy = proxy(&server, PATIENT);
    for (key, lock) in [("past", "1000 someone"), ("garbled", "?")] {
        server.client().set(&format!("shuntly:l1:{key}"), lock);
        assert_eq!(proxy.client().get(key), None);
    }
    assert_eq!(proxy.metric("shuntly_lease_waits_total"), 0.0);
}

#[test]
fn waiters_get_the_value_and_delay_nobody() {
    let server = Memcached::start();
    let proxy = proxy(&server, PATIENT);
    let mut winner = proxy.client();
    winner.expect("get k\r\nget k k\r\ngets k\r\nmg k v\r\n", "END\r\nEND\r\nEND\r\nEN\r\n");
    assert_eq!(proxy.metric("shuntly_lease_waits_total"), 0.0, "it waited on itself");
    let mut waiters = WIRES.map(|wire| wire.to(&proxy));
    waiters.iter_mut().for_each(|waiter| waiter.send_get("k", false));
    await_waiters(&proxy, 3);
    assert_eq!((server.client().get("k"), keys(&server)), (None, vec!["shuntly:l1:k".into()]));
    for wire in WIRES {
        wire.to(&proxy).exercise(&format!("{wire:?}"), [b"one", b"two"]);
    }
    proxy.client().expect("mg k\r\nme k\r\ntouch k 1\r\n", "EN\r\nEN\r\nNOT_FOUND\r\n");
    assert!(waiters.iter().all(|waiter| is_waiting(&waiter.client)));
    winner.set("k", "v");
    waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.item("k").unwrap().value, b"v"));
    assert_eq!(server.client().get("shuntly:l1:k"), None);
}

#[test]
fn a_get_of_many_keys_waits_once_and_later_commands_keep_their_order() {
    let server = Memcached::start();
    let proxy = proxy(&server, r#"route.lease { pools.main, wait = "1s", hold = "120s" }"#);
    // Once per key, or once per window of the client's requests, would outlast the client.
    let get = format!("get{}\r\n", String::from_iter((0..10_000).map(|key| format!(" k{key}"))));
    let (mut winner, mut waiter) = (proxy.client(), proxy.client());
    winner.expect(&get, "END\r\n");
    let started = Instant::now();
    waiter.expect(&get, "END\r\n");
    assert!(started.elapsed() >= Duration::from_secs(1));
    assert_eq!(proxy.metric("shuntly_lease_wait_timeouts_total"), 10_000.0);
    let replies = "END\r\nSTORED\r\nVALUE k1 0 1\r\nv\r\nEND\r\n";
    waiter.expect("get k1\r\nset k1 0 0 1\r\nv\r\nget k1\r\n", replies);
}

#[test]
fn a_read_past_the_most_waiters_misses_at_once() {
    let server = Memcached::start();
    let toml = format!("threads = 1\nbuffer_memory = 256\n{}", pool("main", [&server]));
    let proxy = Proxy::start(&toml, &format!("return {PATIENT}"));
    let get = format!("get{}\r\n", String::from_iter((0..50).map(|key| format!(" k{key}"))));
    let mut winner = proxy.client();
    winner.expect(&get, "END\r\n");
    let mut waiters = Vec::from_iter((0..200).map(|_| proxy.client()));
    waiters.iter_mut().for_each(|waiter| waiter.send(&get));
    await_waiters(&proxy, 10_000);
    assert_eq!(proxy.client().get("k0"), None);
    (0..50).for_each(|key| assert_eq!(winner.set(&format!("k{key}"), "v"), "STORED"));
    waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.values().unwrap().len(), 50));
}

#[test]
fn the_longest_key_has_a_lock_too() {
    let server = Memcached::start();
    assert_eq!(stampede(&[proxy(&server, PATIENT)], 6, &"k".repeat(250), b"v"), 1);
}

#[test]
fn a_lock_that_cannot_be_stored_holds_up_nobody() {
    let server = Memcached::start();
    let route = r#"route.lease { route.prefix({ k = pools.main }), wait = "60s" }"#;
    let proxy = proxy(&server, route);
    assert_eq!([proxy.client().get("k"), proxy.client().get("k")], [None, None]);
}
