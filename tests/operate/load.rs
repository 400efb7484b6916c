//! A thousand reloads while clients check every reply.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::rig::*;
use crate::support::*;

const RELOADS: usize = 1000;
const WARM_UP: usize = 200;
const MOST_GROWTH_KIB: usize = 2048;

/// Each reply depends on the commands before it, so a lost, repeated or overtaken one shows.
fn check_replies(proxy: &Proxy, name: &str, done: &AtomicBool, requests: &AtomicUsize) {
    let mut client = proxy.client();
    let keys = Vec::from_iter((0..6).map(|n| format!("{name}{n}")));
    keys.iter().for_each(|key| assert_eq!(client.set(key, "100000000"), "STORED"));
    for value in (100_000_000..).step_by(2).take_while(|_| !done.load(Relaxed)) {
        let (mut sent, mut expected) = (String::new(), String::new());
        let (next, last) = (value + 1, value + 2);
        for key in &keys {
            sent += &format!(
                "get {key}\r\nset {key} 0 0 9 noreply\r\n{next}\r\nincr {key} 1\r\nmg {key} v\r\n"
            );
            expected +=
                &format!("VALUE {key} 0 9\r\n{value}\r\nEND\r\n{last}\r\nVA 9\r\n{last}\r\n");
        }
        client.expect(&sent, &expected);
        requests.fetch_add(4 * keys.len(), Relaxed);
    }
}

/// Good configs differ in their routes and connections, but leave every key where it is.
fn files_for(round: usize, servers: &[Memcached]) -> (String, String) {
    let main = pool("main", servers).replace("60s", &format!("{}s", 60 + round / 10));
    let toml = format!(
        "threads = 2\nroutes = \"routes.lua\"\n{main}[pools.own]\nembedded = {{ memory = 8 }}\n"
    );
    let main = [
        "pools.main",
        "route.ttl { pools.main, max = \"1h\" }",
        "route.select(function() return pools.main end)",
        "route.failover { pools.main, route.reject() }",
        "route.prefix({ unused = route.miss() }, pools.main)",
    ];
    let lua = format!(
        "-- {round}\nreturn route.prefix({{ own = pools.own }}, {})",
        main[round % main.len()]
    );
    match round % 16 {
        3 => (toml[..toml.len() - 4].into(), lua),
        7 => (toml + "placment = \"jump\"\n", lua),
        11 => (toml, lua[..lua.len() - 1].into()),
        15 => (toml, lua.replace("pools.own", "pools.gone")),
        _ => (toml, lua),
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_thousand_reloads_under_load_cause_no_error_no_miss_and_no_growth() {
    let servers = [Memcached::start(), Memcached::start()];
    let (toml, lua) = files_for(0, &servers);
    let proxy = Proxy::with_files(&[("shuntly.toml", &toml), ("routes.lua", &lua)]);
    let (done, requests) = (AtomicBool::new(false), AtomicUsize::new(0));
    let mut warm = 0;
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&done);
        for name in ["a", "b", "own"] {
            scope.spawn(|| check_replies(&proxy, name, &done, &requests));
        }
        for round in 1..=RELOADS {
            let outcome = if round % 4 == 3 {
                "shuntly_reload_failures_total"
            } else {
                "shuntly_reloads_total"
            };
            let ((toml, lua), before) = (files_for(round, &servers), proxy.metric(outcome));
            proxy.write("shuntly.toml", &toml);
            proxy.write("routes.lua", &lua);
            proxy.process.signal(Signal::HUP);
            wait_until(outcome, || proxy.metric(outcome) > before);
            if round == WARM_UP {
                warm = proxy.process.kib("RssAnon");
            }
        }
    });
    let (end, requests) = (proxy.process.kib("RssAnon"), requests.into_inner());
    println!(
        "{requests} requests; heap {warm} KiB after {WARM_UP} reloads, {end} KiB after {RELOADS}"
    );
    assert!(requests > RELOADS);
    assert!(end < warm + MOST_GROWTH_KIB, "the heap grew from {warm} KiB to {end} KiB");
    assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
    for server in &servers {
        let mut direct = server.client();
        // One for each worker, one as a witness, and this one.
        wait_until("old connections close", || direct.stat("curr_connections") <= 4);
    }
}
