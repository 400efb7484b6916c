//! `stats` and `lru_crawler metadump`, beside memcached's own answers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, Read};
use std::process::Command;

use crate::EMBEDDED;
use crate::support::{Client, Memcached, Process, Proxy, free_port, wait_until};

type Fields = BTreeMap<String, String>;

fn lines(client: &mut Client, command: &str) -> Vec<String> {
    client.send(format!("{command}\r\n"));
    std::iter::repeat_with(|| client.line()).take_while(|line| line != "END").collect()
}

/// The lines of a listing, which may end in a bare line feed.
fn metadump(client: &mut Client) -> Vec<String> {
    client.send("lru_crawler metadump all\r\n");
    let lines = client.0.by_ref().lines().map(Result::unwrap);
    lines.take_while(|line| line.starts_with("key=")).collect()
}

fn fields(client: &mut Client, command: &str) -> Fields {
    let mut fields = Fields::new();
    for line in lines(client, command) {
        let (name, value) =
            line.strip_prefix("STAT ").and_then(|it| it.split_once(' ')).expect(&line);
        assert_eq!(fields.insert(name.into(), value.into()), None, "{name} is repeated");
    }
    fields
}

/// The sum of a field over the size classes.
fn total(fields: &Fields, name: &str) -> u64 {
    let named = fields.iter().filter(|(field, _)| field.rsplit(':').next() == Some(name));
    named.map(|(_, value)| value.parse::<u64>().unwrap()).sum()
}

fn exercise(client: &mut Client) {
    client.send("flush_all noreply\r\nset a 0 0 1 noreply\r\n1\r\nadd a 0 0 1 noreply\r\n2\r\n");
    let token = client.ask("mg a c").rsplit_once('c').unwrap().1.to_owned();
    for key in ["a", "a", "b"] {
        client.ask(&format!("cas {key} 0 0 1 {token}\r\n5"));
    }
    for command in ["incr KEY 1", "decr KEY 1", "touch KEY 0", "mg KEY"] {
        for key in ["a", "b", "b"] {
            client.ask(&command.replace("KEY", key));
        }
    }
    lines(client, "get a b c");
    lines(client, "gat 0 a b c");
    client.expect(
        "delete a\r\ndelete a\r\nset z 0 0 1\r\nv\r\n",
        "DELETED\r\nNOT_FOUND\r\nSTORED\r\n",
    );
}

#[test]
fn commands_are_counted_as_memcached_counts_them() {
    let (server, proxy) = (Memcached::start(), Proxy::start(EMBEDDED, ""));
    let [theirs, ours] = [server.client(), proxy.client()].map(|mut client| {
        exercise(&mut client);
        fields(&mut client, "stats")
    });
    let counts_commands = |name: &str| {
        name.starts_with("cmd_")
            || ["_hits", "_misses", "_badval"].iter().any(|end| name.ends_with(end))
    };
    let compared =
        Vec::from_iter(ours.keys().filter(|name| counts_commands(name) || *name == "curr_items"));
    let differing =
        compared.iter().map(|&name| (name, &ours[name], &theirs[name])).filter(|it| it.1 != it.2);
    assert_eq!((compared.len(), differing.collect::<Vec<_>>()), (18, vec![]));
}

#[test]
fn every_field_has_a_name_that_memcached_uses() {
    let (server, proxy) = (Memcached::start(), Proxy::start(EMBEDDED, ""));
    for command in
        ["stats", "stats slabs", "stats items", "stats settings", "stats conns", "stats sizes"]
    {
        let [theirs, ours] = [server.client(), proxy.client()].map(|mut client| {
            client.set("k", "v");
            BTreeSet::from_iter(
                fields(&mut client, command).keys().map(|name| name.replace(char::is_numeric, "")),
            )
        });
        // memcached has this one only when it is built with TLS.
        let unknown =
            Vec::from_iter(ours.difference(&theirs).filter(|name| *name != "ssl_enabled"));
        assert!(!ours.is_empty() && unknown.is_empty(), "{command}: {unknown:?}");
    }
    proxy.client().expect("stats cachedump 1 0\r\nstats nonsense\r\n", "END\r\nERROR\r\n");
}

#[test]
fn stats_has_shuntlys_own_version() {
    let proxy = Proxy::start(EMBEDDED, "");
    let version = &fields(&mut proxy.client(), "stats")["version"];
    assert_eq!(version, concat!("1.6.45-shuntly-", env!("CARGO_PKG_VERSION")));
}

/// The rules under which memcached_exporter reports `memcached_up 1`.
#[test]
fn the_fields_that_memcached_exporter_requires_are_there() {
    let server = Memcached::start();
    for proxy in [Proxy::start(EMBEDDED, ""), Proxy::with_flags(&["--server", &server.address()])] {
        let mut client = proxy.client();
        exercise(&mut client);
        let [general, slabs, items, settings] =
            ["stats", "stats slabs", "stats items", "stats settings"]
                .map(|it| fields(&mut client, it));
        for (name, value) in
            general.iter().chain(&slabs).chain(&items).filter(|it| it.0 != "version")
        {
            assert!(value.parse::<f64>().is_ok(), "{name} is {value}");
        }
        for name in ["version", "cmd_set", "cas_hits", "cas_misses", "cas_badval"] {
            assert!(general.contains_key(name), "{name}");
        }
        for name in ["rusage_user", "rusage_system"] {
            assert_eq!(general[name].split_once('.').unwrap().1.len(), 6);
        }
        for (class, _) in slabs.keys().filter_map(|name| name.split_once(':')) {
            assert!(
                ["cmd_set", "cas_hits", "cas_badval"]
                    .iter()
                    .all(|it| slabs.contains_key(&format!("{class}:{it}")))
            );
        }
        assert_eq!(settings["maxconns"], general["max_connections"]);
    }
}

#[test]
#[ignore = "needs memcached_exporter on the path"]
fn memcached_exporter_scrapes_them() {
    let server = Memcached::start();
    for proxy in [Proxy::start(EMBEDDED, ""), Proxy::with_flags(&["--server", &server.address()])] {
        proxy.client().set("k", "v");
        assert_eq!([proxy.client().get("k"), proxy.client().get("j")], [Some("v".into()), None]);
        let (mut exporter, port) = (Command::new("memcached_exporter"), free_port());
        exporter.arg(format!("--memcached.address=127.0.0.1:{}", proxy.port));
        exporter
            .args([&format!("--web.listen-address=127.0.0.1:{port}"), "--memcached.timeout=30s"]);
        let _exporter = Process::spawn(&mut exporter);
        wait_until("it listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        let mut scrape = Client::connect(port);
        scrape.send("GET /metrics HTTP/1.0\r\n\r\n");
        let page = String::from_utf8(scrape.rest()).unwrap();
        for line in [
            "memcached_up 1",
            "memcached_commands_total{command=\"get\",status=\"hit\"} 1",
            "memcached_commands_total{command=\"get\",status=\"miss\"} 1",
            "memcached_commands_total{command=\"set\",status=\"hit\"} 1",
        ] {
            assert!(page.lines().any(|it| it == line), "{line} is not in:\n{page}");
        }
    }
}

#[test]
fn memcstat_reads_them_in_text_and_in_binary() {
    let proxy = Proxy::start(EMBEDDED, "");
    proxy.client().set("k", "v");
    for protocol in [&[][..], &["--binary"]] {
        for (group, expected) in [
            ("", "curr_items: 1"),
            ("slabs", "active_slabs: 1"),
            ("items", ":number: 1"),
            ("settings", "maxbytes: 8388608"),
        ] {
            let mut memcstat = Command::new("memcstat");
            memcstat.arg(format!("--servers=127.0.0.1:{}", proxy.port)).args(protocol);
            memcstat.args((!group.is_empty()).then(|| format!("--args={group}")));
            let output = memcstat.output().expect("memcstat is installed");
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(
                output.status.success() && printed.contains(expected),
                "{memcstat:?}: {output:?}"
            );
        }
    }
}

/// Two stores with different size classes, of which `a` is too small for what it is sent.
fn two_stores() -> Proxy {
    let config = "[pools.a]\nembedded = { memory = \"2MiB\" }\n\
                  [pools.b]\nembedded = { memory = \"8MiB\", min_chunk = 100 }\n";
    Proxy::start(config, "return route.prefix({ a = pools.a }, pools.b)")
}

#[test]
fn store_figures_are_sums_of_those_in_the_metrics() {
    let proxy = two_stores();
    let mut client = proxy.client();
    (0..400).for_each(|n| _ = client.set(&format!("a{n}"), "v".repeat(10_000)));
    client.expect("set a 0 0 1\r\nv\r\nset b 0 0 1\r\nv\r\n", "STORED\r\nSTORED\r\n");
    let (general, slabs, items) = ("stats", "stats slabs", "stats items");
    for (command, name, series) in [
        (general, "curr_items", "items"),
        (general, "total_items", "writes_total"),
        (general, "bytes", "bytes"),
        (general, "evictions", "evictions_total"),
        (general, "limit_maxbytes", "limit_bytes"),
        (slabs, "total_malloced", "allocated_bytes"),
        (slabs, "total_pages", "class_pages"),
        (slabs, "used_chunks", "class_used_chunks"),
        (items, "number", "items"),
        (items, "evicted", "class_evictions_total"),
    ] {
        // The store goes on moving pages in the background for a moment.
        wait_until(&format!("{name} equals shuntly_store_{series}"), || {
            let sum = total(&fields(&mut client, command), name);
            sum > 0 && sum as f64 == proxy.metric(&format!("shuntly_store_{series}"))
        });
    }
    let [general, slabs] = [general, slabs].map(|command| fields(&mut client, command));
    assert_eq!(total(&general, "curr_items") + total(&general, "evictions"), 402);
    assert_ne!(slabs["1:chunk_size"], slabs["1001:chunk_size"]);
}

#[test]
fn a_reset_restarts_the_counters_of_stats_alone() {
    let proxy = Proxy::start(EMBEDDED, "");
    let mut client = proxy.client();
    client.set("k", "v");
    client.get("k");
    assert_eq!(client.ask("stats reset"), "RESET");
    client.get("k");
    let after =
        ["get_hits", "cmd_set", "total_items", "curr_items"].map(|name| proxy.client().stat(name));
    assert_eq!((after, proxy.metric("shuntly_requests_total")), ([1, 0, 0, 1], 3.0));
}

#[test]
fn metadump_lists_each_key_once_and_an_unread_dump_stalls_nobody() {
    let proxy = two_stores();
    let mut client = proxy.client();
    let mut keys = BTreeSet::from_iter((0..30_000).map(|n| format!("b{n:0100}")));
    client.expect(
        &String::from_iter(keys.iter().map(|key| format!("set {key} 0 0 1 noreply\r\nv\r\n"))),
        "",
    );
    keys.insert("a%25%C3%A9".into());
    client.set("a%é", "v");
    let mut unread = proxy.client();
    unread.send("lru_crawler metadump all\r\n".repeat(8));
    assert_eq!(unread.bytes(4), b"key=");
    let dump = metadump(&mut client);
    assert_eq!(dump.len(), keys.len());
    assert!(keys == dump.iter().map(|line| line[4..line.find(' ').unwrap()].to_owned()).collect());
}

#[test]
fn metadump_lines_read_like_those_of_memcached() {
    let (server, proxy) = (Memcached::start(), Proxy::start(EMBEDDED, ""));
    let [theirs, ours] = [server.client(), proxy.client()].map(|mut client| {
        client.set("a:b/c~d*e-f_g.h+i", "v");
        let mut dump = Vec::new();
        // memcached's crawler skips an item that another of its threads is moving.
        wait_until("the key is listed", || {
            dump = metadump(&mut client);
            !dump.is_empty()
        });
        dump.remove(0)
    });
    assert_eq!(ours.split(" la=").next(), theirs.split(" la=").next());
}
