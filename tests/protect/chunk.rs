//! `route.chunk`: whole values or none, within the proxy's memory.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::scope;

use crate::rig::{keys, noise, pool, proxy, proxy_with};
use crate::support::{Memcached, free_port};
use crate::wire::{Mode, WIRES};

const MIB: usize = 1 << 20;
const SMALL: &str = r#"route.chunk { pools.main, size = "1KiB", max = "8KiB" }"#;
const TOO_LARGE: &str = "SERVER_ERROR object too large for cache";

fn pieces(server: &Memcached) -> Vec<String> {
    keys(server).into_iter().filter(|key| key.starts_with("shuntly:c1:")).collect()
}

#[test]
fn every_command_works_at_every_boundary_and_leaves_no_piece() {
    let server = Memcached::start();
    let proxy = proxy(&server, SMALL);
    for wire in WIRES {
        for len in [1025, 2047, 2048, 2049, 8192] {
            wire.to(&proxy).exercise("k", [&noise(1, len), &noise(2, len)]);
            assert_eq!(keys(&server), [""; 0], "{wire:?} {len}");
        }
    }
    for wire in WIRES {
        wire.to(&proxy).exercise("k", [b"", &noise(2, 5000)]);
        wire.to(&proxy).exercise("k", [&noise(2, 5000), &noise(3, 1024)]);
    }
}

#[test]
fn small_values_are_stored_unchanged() {
    let server = Memcached::start();
    let proxy = proxy(&server, SMALL);
    let value = "x".repeat(1024);
    proxy.client().expect(&format!("set k 5 0 1024\r\n{value}\r\n"), "STORED\r\n");
    server.client().expect("get k\r\n", &format!("VALUE k 5 1024\r\n{value}\r\nEND\r\n"));
    assert_eq!(keys(&server), ["k"]);
    let sent = "append n 0 0 1\r\n0\r\nset n 0 0 1\r\n1\r\nappend n 0 0 1\r\n2\r\nms n 1 MP\r\n3\r\nincr n 1\r\n";
    proxy.client().expect(sent, "NOT_STORED\r\nSTORED\r\nSTORED\r\nHD\r\n313\r\n");
}

#[test]
fn racing_appends_all_land_once() {
    let server = Memcached::start();
    let proxy = proxy(&server, SMALL);
    proxy.client().set("k", "");
    let append =
        || proxy.client().expect(&"append k 0 0 1\r\nx\r\n".repeat(50), &"STORED\r\n".repeat(50));
    scope(|scope| (0..4).for_each(|_| drop(scope.spawn(append))));
    assert_eq!(proxy.client().get("k").unwrap().len(), 200);
}

#[test]
fn a_value_that_looks_like_a_manifest_is_a_value() {
    let server = Memcached::start();
    let proxy = proxy(&server, SMALL);
    let (mut talker, mut direct) = (WIRES[0].to(&proxy), server.client());
    talker.set("secret", &noise(1, 3000));
    direct.send("get secret\r\n");
    let manifest = direct.values().unwrap().remove(0).1;
    talker.exercise("k", [&manifest, &manifest[..20]]);
    assert!(talker.get("secret").unwrap() == noise(1, 3000));
}

#[test]
fn what_cannot_work_gets_a_clear_error() {
    let server = Memcached::start();
    let proxy = proxy(&server, SMALL);
    let (mut client, value) = (proxy.client(), "1".repeat(3000));
    client.set("k", &value);
    for join in ["append k 0 0 1\r\nx", "prepend k 0 0 1\r\nx", "ms k 1 MA\r\nx"] {
        assert_eq!(client.ask(join), "CLIENT_ERROR cannot append or prepend to a chunked value");
    }
    assert_eq!(
        client.ask("incr k 1"),
        "CLIENT_ERROR cannot increment or decrement non-numeric value"
    );
    assert_eq!(client.ask(&format!("replace k 0 0 8193\r\n{}", "x".repeat(8193))), TOO_LARGE);
    assert_eq!(client.get("k").unwrap(), value);
    // As in memcached, a refused set takes the old value with it.
    for len in [8193, 2 * MIB] {
        client.set("k", &value);
        assert_eq!(client.set("k", vec![b'x'; len]), TOO_LARGE);
        assert_eq!(client.get("k"), None);
    }
}

#[test]
fn expiry_reaches_every_piece_and_meta_reports_the_whole() {
    let server = Memcached::start();
    let proxy = proxy(&server, SMALL);
    let (mut client, value) = (proxy.client(), "x".repeat(3000));
    let lives = |about: u32| {
        assert_eq!(keys(&server).len(), 4);
        for key in keys(&server) {
            let left: u32 = server.client().ask(&format!("mg {key} t"))[4..].parse().unwrap();
            assert!((about - 100..=about).contains(&left), "{key} has {left} s left, not {about}");
        }
    };
    assert!(WIRES[0].to(&proxy).store(Mode::Set, "k", value.as_bytes(), 3, 1000));
    lives(1000);
    for (wire, ttl) in WIRES.into_iter().zip([2000, 3000, 4000]) {
        assert!(wire.to(&proxy).touch("k", ttl));
        lives(ttl);
    }
    client.expect("gat 5000 k\r\n", &format!("VALUE k 3 3000\r\n{value}\r\nEND\r\n"));
    lives(5000);
    client.expect("mg k s f\r\ntouch k -1\r\nget k\r\n", "HD s3000 f3\r\nTOUCHED\r\nEND\r\n");
}

#[test]
fn a_lost_or_altered_piece_is_a_miss_that_add_can_fill() {
    let server = Memcached::start();
    let proxy = proxy(&server, SMALL);
    for (index, wire) in WIRES.into_iter().enumerate() {
        let mut talker = wire.to(&proxy);
        for damage in ["delete #", "set # 0 0 1\r\nx", "prepend # 0 0 1\r\nx"] {
            assert!(talker.store(Mode::Add, "k", &noise(1, 3000), 0, 0));
            server.client().ask(&damage.replace('#', &pieces(&server)[index]));
            assert!(talker.get("k").is_none(), "{wire:?} {damage}");
            assert_eq!(keys(&server), [""; 0]);
        }
    }
}

#[test]
fn the_largest_default_value_passes_under_the_default_budget() {
    let server = Memcached::on(free_port(), &["-m", "256"]);
    let proxy = proxy(&server, "route.chunk { pools.main }");
    let value = noise(1, 64 * MIB);
    for wire in WIRES {
        let mut talker = wire.to(&proxy);
        talker.set("k", &value);
        assert!(talker.get("k").unwrap() == value);
    }
    println!("peak resident memory: {} MiB", proxy.process.kib("VmHWM") >> 10);
    assert_eq!(proxy.client().set("k", vec![0; 64 * MIB + 1]), TOO_LARGE);
}

#[test]
fn racing_20_mib_values_under_eviction_are_never_torn_and_stay_in_budget() {
    const BUDGET: usize = 128 * MIB;
    // Room for three of the four keys.
    let servers = [(); 2].map(|()| Memcached::on(free_port(), &["-m", "36"]));
    let toml = format!("buffer_memory = {}\n{}", BUDGET / MIB, pool("main", &servers));
    let proxy = proxy_with(&toml, r#"route.chunk { pools.main, max = "20MiB" }"#);
    let idle = proxy.process.kib("VmRSS") << 10;
    let versions = &Vec::from_iter((0..3).map(|seed| noise(seed, 20 * MIB)));
    let [stored, hits, misses, refusals] = &[(); 4].map(|()| AtomicUsize::new(0));
    let refuse = |line: String| {
        assert!(line.starts_with("SERVER_ERROR out of"), "{line}");
        refusals.fetch_add(1, SeqCst)
    };
    scope(|scope| {
        for seed in 0..8 {
            let (mut client, mut random) = (proxy.client(), fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..16 {
                    let key = format!("k{}", random.u8(..4));
                    if random.u8(..3) == 0 {
                        let line = client.set(&key, &versions[random.usize(..3)]);
                        let _ = if line == "STORED" {
                            stored.fetch_add(1, SeqCst)
                        } else {
                            refuse(line)
                        };
                        continue;
                    }
                    client.send(format!("get {key}\r\n"));
                    match client.values().map(|mut values| values.pop()) {
                        Ok(Some((_, value))) if versions.contains(&value) => {
                            hits.fetch_add(1, SeqCst)
                        }
                        Ok(Some(_)) => panic!("a torn value"),
                        Ok(None) => misses.fetch_add(1, SeqCst),
                        Err(line) => refuse(line),
                    };
                }
            });
        }
    });
    let evictions: u64 = servers.iter().map(|server| server.client().stat("evictions")).sum();
    let growth = (proxy.process.kib("VmHWM") << 10) - idle;
    println!("{stored:?} stored, {hits:?} hits, {misses:?} misses, {refusals:?} refused");
    println!("{evictions} evictions; resident memory grew by {} MiB at most", growth / MIB);
    assert!(hits.load(SeqCst) > 0 && evictions > 0);
    assert!(growth <= BUDGET);
}

#[test]
fn the_least_budget_that_a_config_may_have_passes_its_largest_value() {
    let server = Memcached::start();
    for mib in [4, 5, 17] {
        let toml = format!("buffer_memory = {}\n{}", 2 * mib, pool("main", [&server]));
        let proxy = proxy_with(&toml, &format!("route.chunk {{ pools.main, max = '{mib}MiB' }}"));
        let (mut talker, value) = (WIRES[0].to(&proxy), noise(1, mib * MIB));
        talker.set("k", &value);
        assert!(talker.get("k").unwrap() == value && talker.delete("k"));
    }
}

#[test]
fn pieces_wait_for_a_full_server_connection() {
    let server = Memcached::start();
    let proxy = proxy_with(&(pool("main", [&server]) + "max_requests = 2"), SMALL);
    WIRES[0].to(&proxy).exercise("k", [&noise(1, 8192), &noise(2, 8192)]);
}

#[test]
fn racing_writers_leave_readers_whole_versions() {
    let server = Memcached::start();
    let proxies = [(); 2].map(|()| proxy(&server, SMALL));
    let versions = &Vec::from_iter((0..6).map(|seed| noise(seed, 8000)));
    let hits = &AtomicUsize::new(0);
    scope(|scope| {
        for (index, version) in versions.iter().enumerate() {
            let mut talker = WIRES[index % 3].to(&proxies[index % 2]);
            scope.spawn(move || {
                for _ in 0..100 {
                    assert!(talker.store(Mode::Set, "k", version, index as u32, 0));
                    if let Some(item) = talker.gets("k") {
                        assert!(item.value == versions[item.flags as usize]);
                        hits.fetch_add(1, SeqCst);
                    }
                }
            });
        }
    });
    assert!(hits.load(SeqCst) > 0);
    assert!(WIRES[0].to(&proxies[0]).get("k").is_some(), "the last write was lost");
}
