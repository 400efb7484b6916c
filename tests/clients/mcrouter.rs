//! Configs imported from mcrouter, against real memcached.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::authority::{Authority, LOOPBACK};
use crate::program::{Outcome, finish};
use crate::support::relay::{Fault, Relay};
use crate::support::{Client, Memcached, Proxy, SHUNTLY, free_port, wait_until};

fn import(config: &Value, out: &Path, flags: &[&str]) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    finish(
        Command::new(SHUNTLY)
            .args(["import", "mcrouter"])
            .arg(file.path())
            .arg("--out")
            .arg(out)
            .args(flags),
    )
}

/// Serves the import, after `edit` has had its TOML.
fn serve(config: &Value, flags: &[&str], edit: impl Fn(String) -> String) -> Proxy {
    let folder = tempfile::tempdir().unwrap();
    let outcome = import(config, folder.path(), flags);
    assert!(outcome.passed, "{}", outcome.err);
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let toml = edit(read("shuntly.toml").replace("127.0.0.1:11211", "127.0.0.1:${PORT}"));
    Proxy::with_files(&[
        ("shuntly.toml", &format!("threads = 2\n{toml}")),
        ("routes.lua", &read("routes.lua")),
    ])
}

fn holders(servers: &mut [Client], key: &str) -> Vec<usize> {
    (0..servers.len()).filter(|&index| servers[index].get(key).is_some()).collect()
}

/// The vectors say where mcrouter's own hash functions put each key.
#[test]
fn keys_lie_where_mcrouter_has_them() {
    let servers = Vec::from_iter((0..7).map(|_| Memcached::start()));
    let mut direct = Vec::from_iter(servers.iter().map(Memcached::client));
    for (function, file) in [("Ch3", "ch3"), ("WeightedCh3", "weighted-ch3"), ("Crc32", "crc32")] {
        let path = format!("{}/tests/vectors/mcrouter-{file}.json", env!("CARGO_MANIFEST_DIR"));
        let vectors: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let size = |case: &Value| case["servers"].as_array().unwrap().len();
        let cases = vectors["cases"].as_array().unwrap().iter();
        let cases = Vec::from_iter(cases.filter(|case| (2..=servers.len()).contains(&size(case))));
        assert!(!cases.is_empty());
        for (case, keeps) in cases.into_iter().zip([false, true].into_iter().cycle()) {
            let mut hash = case["options"].clone();
            hash["hash_func"] = function.into();
            let addresses = Vec::from_iter(servers[..size(case)].iter().map(Memcached::address));
            let config = json!({
                "pools": { "main": { "servers": addresses, "keep_routing_prefix": keeps } },
                "route": { "type": "PoolRoute", "pool": "main", "hash": hash },
            });
            let proxy = serve(&config, &["--route-prefix", "/east/main/"], |toml| toml);
            let mut client = proxy.client();
            direct.iter_mut().for_each(|server| assert_eq!(server.ask("flush_all"), "OK"));
            let forms = [("", ""), ("/east/main/", ""), ("/*/*/", "|#|tail")].into_iter().cycle();
            let keys = case["keys"].as_object().unwrap().iter().filter(|(key, _)| key.len() < 200);
            for ((key, home), (prefix, tail)) in keys.zip(forms) {
                let (sent, home) =
                    (format!("{prefix}{key}{tail}"), home.as_u64().unwrap() as usize);
                let stored = if keeps { sent.clone() } else { format!("{key}{tail}") };
                direct[home].set(&stored, "planted");
                client.send(format!("get {sent}\r\n"));
                assert_eq!(client.values(), Ok(vec![(sent.clone(), b"planted".into())]), "{hash}");
                assert_eq!(client.set(&sent, "written"), "STORED");
                assert_eq!(direct[home].get(&stored).unwrap(), "written");
                assert_eq!(holders(&mut direct, &stored), [home]);
            }
        }
    }
}

#[test]
fn a_key_that_looks_prefixed_twice_is_hashed_by_all_that_follows_the_first() {
    let servers = [(); 3].map(|()| Memcached::start());
    let pools = json!({ "main": { "servers": servers.each_ref().map(Memcached::address) } });
    let config = json!({ "pools": pools, "route": { "type": "PoolRoute", "pool": "main", "hash": "Crc32" } });
    let proxy = serve(&config, &["--route-prefix", "/a/b/"], |toml| toml);
    let (mut client, mut direct) = (proxy.client(), servers.each_ref().map(Memcached::client));
    for key in (0..30).map(|number| format!("/img/{number}/x")) {
        assert_eq!(client.set(&format!("/a/b/{key}"), "v"), "STORED");
        let home = (crc32fast::hash(key.as_bytes()) & 0x7FFF_FFFF) % 3;
        assert_eq!(holders(&mut direct, &key), [home as usize]);
    }
}

#[test]
fn a_pool_that_was_written_whole_is_replicated_over_plain_and_tls_servers() {
    let authority = Authority::new("ca");
    let identity = authority.issue("server", LOOPBACK);
    let port = free_port();
    let options = format!("ssl_chain_cert={},ssl_key={}", identity.cert, identity.key);
    // Its second port lets the test look inside.
    let both = format!("notls:127.0.0.1:{port}");
    let secure = Memcached::on(free_port(), &["-Z", "-o", &options, "-l", &both]);
    let plain = [(); 2].map(|()| Memcached::start());
    let servers =
        [secure.address() + ":ascii:ssl", plain[0].address() + ":ascii:plain", plain[1].address()];
    let all = "AllSyncRoute|Pool|main";
    let policies =
        json!({ "add": all, "set": all, "delete": all, "get": "MissFailoverRoute|Pool|main" });
    let config = json!({
        "pools": { "main": { "servers": servers, "server_timeout": 20_000 } },
        "route": { "type": "OperationSelectorRoute", "operation_policies": policies },
    });
    let trust = format!("tls = {{ ca = {:?} }}", authority.ca());
    let proxy = serve(&config, &[], |toml| toml.replace("tls = {}", &trust));
    let mut client = proxy.client();
    let mut direct = [Client::connect(port), plain[0].client(), plain[1].client()];
    for number in 0..12 {
        let key = format!("k{number}");
        direct[number % 3].set(&key, "planted");
        assert_eq!(client.get(&key).unwrap(), "planted");
        assert_eq!(client.set(&key, "1"), "STORED");
        assert_eq!(client.ask(&format!("incr {key} 1")), "2");
        direct.iter_mut().for_each(|server| assert_eq!(server.get(&key).unwrap(), "2"));
    }
}

#[test]
fn a_broadcast_reaches_both_regions_and_waits_for_neither_a_slow_nor_a_lost_one() {
    let [mut east, gutter, mut west] = [(); 3].map(|()| Relay::start());
    let pool = |relay: &Relay| json!({ "servers": [relay.address() + ":ascii:plain"], "server_timeout": 600_000 });
    let local = json!({
        "type": "FailoverWithExptimeRoute", "normal": "PoolRoute|east", "failover": "PoolRoute|gutter",
        "failover_exptime": 90, "failover_errors": ["tko"],
    });
    let far = |writes: Value| json!({ "type": "OperationSelectorRoute", "default_policy": local, "operation_policies": { "set": writes, "delete": writes } });
    for kind in ["AllSyncRoute", "AllAsyncRoute"] {
        let config = json!({
            "pools": { "east": pool(&east), "gutter": pool(&gutter), "west": pool(&west) },
            "routes": [
                { "aliases": ["/east/app/", "/east/wan/"], "route": local },
                { "aliases": ["/west/app/"], "route": "PoolRoute|west" },
                { "aliases": ["/west/wan/"], "route": far(json!({ "type": kind, "children": ["PoolRoute|west"] })) },
            ],
        });
        let flags = ["--route-prefix", "/east/app/", "--send-invalid-route-to-default"];
        let proxy = serve(&config, &flags, |toml| {
            toml.replace("\ntimeout", "\nprobe_interval = '5ms'\ntimeout")
        });
        let mut client = proxy.client();
        let plant = |client: &mut Client, west: &Relay| {
            assert_eq!(client.set("/*/wan/k", "old"), "STORED");
            wait_until("the far region has it", || west.direct().get("k").is_some());
            assert_eq!(client.get("/west/app/k").unwrap(), "old");
            assert_eq!(client.get("/nowhere/x/k").unwrap(), "old");
        };
        for fault in [Fault::None, Fault::Stalled, Fault::Cut] {
            plant(&mut client, &west);
            west.inject(fault);
            assert_eq!(client.ask("delete /*/wan/k"), "DELETED");
            assert_eq!((east.direct().get("k"), client.get("k")), (None, None));
            if fault != Fault::None {
                assert_eq!(client.set("/*/wan/other", "new"), "STORED");
                if fault == Fault::Cut {
                    let owed = format!("shuntly_server_owed_keys{{server=\"{}\"", west.address());
                    wait_until("both writes are owed", || proxy.metric(&owed) == 2.0);
                }
                assert_eq!(client.get("other").unwrap(), "new");
                assert_eq!(west.direct().get("k").unwrap(), "old");
            }
            west.inject(Fault::None);
            wait_until("the delete is delivered", || west.direct().get("k").is_none());
            wait_until("the far region serves", || client.ask("mg /west/app/k") == "EN");
        }
        east.inject(Fault::Cut);
        wait_until("the gutter stands in", || client.set("g", "v") == "STORED");
        let ttl: u32 = gutter.direct().ask("mg g t").strip_prefix("HD t").unwrap().parse().unwrap();
        assert!((1..=90).contains(&ttl));
        east.inject(Fault::None);
    }
}

#[test]
fn no_file_is_overwritten() {
    let config =
        json!({ "pools": { "a": { "servers": ["127.0.0.1:1"] } }, "route": "PoolRoute|a" });
    for name in ["shuntly.toml", "routes.lua"] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), "mine").unwrap();
        let outcome = import(&config, folder.path(), &[]);
        assert!(!outcome.passed && outcome.err.contains("exists already"), "{}", outcome.err);
        assert_eq!(std::fs::read_to_string(folder.path().join(name)).unwrap(), "mine");
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    }
}
