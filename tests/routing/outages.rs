//! Health, the missed-write log and `rejoin`, and pools that lose or gain a server under load.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::rig::{A, B, C, Rig, assert_fails};
use crate::support::relay::Fault;
use crate::support::{Client, Memcached, Proxy, Signal, addresses, wait_until};

const FAILOVER: &str = "return route.failover { pools.a, pools.b }";
const KEYS: usize = 2000;

#[derive(Debug, Default, PartialEq)]
struct Tally {
    misses: usize,
    errors: Vec<String>,
}

/// Pipelines batches of gets, with one set in `one_in`, while `event` happens and for a while after.
fn under_load(proxy: &Proxy, one_in: usize, event: impl FnOnce()) -> (Tally, usize) {
    let (reads, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    let load = |mut client: Client, seed| {
        let (mut rng, mut tally) = (fastrand::Rng::with_seed(seed), Tally::default());
        while !stop.load(SeqCst) {
            let batch =
                Vec::from_iter((0..50).map(|_| (rng.usize(..KEYS), rng.usize(..one_in) == 0)));
            client.send(String::from_iter(batch.iter().map(|&(key, sets)| match sets {
                true => format!("set k{key} 0 0 4\r\n{key:04}\r\n"),
                false => format!("get k{key}\r\n"),
            })));
            for (key, sets) in batch {
                if sets {
                    tally.errors.extend(Some(client.line()).filter(|it| it != "STORED"));
                    continue;
                }
                match client.values().map(|mut values| values.pop()) {
                    Ok(Some((_, value))) => assert_eq!(value, format!("{key:04}").as_bytes()),
                    Ok(None) => tally.misses += 1,
                    Err(error) => tally.errors.push(error),
                }
                reads.fetch_add(1, SeqCst);
            }
        }
        tally
    };
    let mut client = proxy.client();
    client
        .send(String::from_iter((0..KEYS).map(|key| format!("set k{key} 0 0 4\r\n{key:04}\r\n"))));
    (0..KEYS).for_each(|_| assert_eq!(client.line(), "STORED"));
    let tallies = std::thread::scope(|scope| {
        let clients = Vec::from_iter(
            (0..4)
                .map(|seed| (proxy.client(), seed))
                .map(|(client, seed)| scope.spawn(move || load(client, seed))),
        );
        let read_on = |count| {
            let goal = reads.load(SeqCst) + count;
            wait_until("the clients read on", || reads.load(SeqCst) >= goal);
        };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            read_on(KEYS);
            event();
            read_on(5 * KEYS);
        }));
        stop.store(true, SeqCst);
        outcome.unwrap();
        Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
    });
    let misses = tallies.iter().map(|it| it.misses).sum();
    let errors = tallies.into_iter().flat_map(|it| it.errors).collect();
    (Tally { misses, errors }, reads.into_inner())
}

fn pool(servers: &[Memcached], settings: &str) -> String {
    format!(
        "threads = 2\n[pools.main]\nservers = {}\ntimeout = \"20s\"\n{settings}\n",
        addresses(servers)
    )
}

#[test]
fn killing_one_of_three_replicated_servers_costs_no_error_and_no_miss() {
    for victim in 0..3 {
        let mut servers = Vec::from_iter((0..3).map(|_| Memcached::start()));
        let proxy = Proxy::start(&pool(&servers, "replicas = 2"), "");
        let (tally, reads) = under_load(&proxy, 4, || servers[victim].process.kill());
        println!("{tally:?} in {reads} reads");
        assert_eq!(tally, Tally::default());
        assert_eq!(proxy.metric("shuntly_server_up"), 2.0);
    }
}

#[test]
fn killing_a_server_that_has_a_stand_in_costs_no_error() {
    let mut servers = Vec::from_iter((0..3).map(|_| Memcached::start()));
    let gutter =
        format!("[pools.gutter]\nservers = {}\ntimeout = \"20s\"", addresses(&servers[2..]));
    let proxy = Proxy::start(
        &pool(&servers[..2], &gutter),
        "return route.failover { pools.main, pools.gutter }",
    );
    assert_eq!(under_load(&proxy, 2, || servers[0].process.kill()).0.errors, [""; 0]);
}

#[test]
fn a_read_fails_over_though_a_later_write_on_its_key_has_failed_too() {
    let mut servers = Vec::from_iter((0..3).map(|_| Memcached::start()));
    let other = |name, at| {
        format!("[pools.{name}]\nservers = {}\ntimeout = '20s'\n", addresses(&servers[at..=at]))
    };
    let routes = "local main = route.failover { pools.main, pools.gutter }
        return route.prefix({ last = pools.marker }, main)";
    let proxy =
        Proxy::start(&pool(&servers[..1], &(other("gutter", 1) + &other("marker", 2))), routes);
    let mut client = proxy.client();
    client.expect("get k\r\n", "END\r\n");
    servers[0].process.freeze();
    client.send("get k\r\nset k 0 0 1\r\n1\r\nget last\r\n");
    wait_until("all have been sent", || servers[2].client().stat("cmd_get") > 0);
    servers[0].process.kill();
    client.expect("", "END\r\nSTORED\r\nEND\r\n");
}

/// The share of reads that hit while a pool of four servers gains a fifth.
fn hit_ratio_while_growing(settings: &str) -> f64 {
    let servers = Vec::from_iter((0..5).map(|_| Memcached::start()));
    let proxy = Proxy::start(&pool(&servers[..4], settings), "");
    let (tally, reads) = under_load(&proxy, 50, || {
        proxy.write("shuntly.toml", &pool(&servers, settings));
        proxy.process.signal(Signal::HUP);
        wait_until("the pool has grown", || proxy.metric("shuntly_reloads_total") >= 1.0);
    });
    println!("{settings}: {tally:?} in {reads} reads");
    assert_eq!(tally.errors, [""; 0]);
    assert!(servers[4].client().stat("curr_items") > 0);
    1.0 - tally.misses as f64 / reads as f64
}

#[test]
fn growing_a_pool_under_warm_for_keeps_its_hits() {
    assert!(hit_ratio_while_growing("warm_for = \"10m\"") > 0.999);
    assert!(hit_ratio_while_growing("warm_for = \"10m\"\nreplicas = 2") > 0.999);
    assert!(hit_ratio_while_growing("warm_for = \"0s\"") < 0.99);
}

#[test]
fn a_server_that_answers_only_version_stays_out_and_each_change_is_logged_once() {
    let mut rig = Rig::with(2, "", "timeout = \"500ms\"", FAILOVER);
    let address = rig.relays[A].address();
    let logged = |rig: &Rig, change| {
        rig.proxy.log().lines().filter(|it| it.contains(change) && it.contains(&address)).count()
    };
    rig.relays[A].inject(Fault::OnlyVersion);
    rig.client.ask("get k");
    wait_until("it is marked down", || rig.server_metric("up", A) == 0.0);
    let probes = rig.relays[A].times_sent("set shuntly:probe");
    wait_until("it is probed twice more", || {
        rig.client.ask("get live");
        assert_eq!(rig.server_metric("up", A), 0.0);
        rig.relays[A].times_sent("set shuntly:probe") >= probes + 2
    });
    assert_eq!(rig.relays[A].times_sent("live"), 0);
    rig.heal(A);
    wait_until("its return is logged", || logged(&rig, "server is up") > 0);
    assert_eq!((logged(&rig, "server is down"), logged(&rig, "server is up")), (1, 1));
}

#[test]
fn a_client_error_is_not_the_servers_fault() {
    let mut rig = Rig::with(2, "", "timeout = \"20s\"\nmax_failures = 1", FAILOVER);
    rig.client.set("k", "text");
    for _ in 0..5 {
        assert!(rig.client.ask("incr k 1").starts_with("CLIENT_ERROR"));
    }
    assert_eq!(rig.proxy.metric("shuntly_failovers_total"), 0.0);
    assert!(!rig.proxy.log().contains("server is down"));
}

#[test]
fn a_command_that_timed_out_is_not_sent_again() {
    for command in [
        "incr k 1",
        "append k 0 0 1\r\n1",
        "add k 0 0 1\r\n1",
        "ma k",
        "ms k 1 MP\r\n1",
        "mg k N30",
    ] {
        let mut rig = Rig::with(2, "", "timeout = \"1s\"\nmax_failures = 1000", FAILOVER);
        wait_until("the key is stored", || {
            rig.client.set("k", "1") == "STORED" && rig.copies("k") == ["1", "-"]
        });
        rig.relays[A].inject(Fault::OnlyVersion);
        assert_fails(rig.client.ask(command));
        let start = Vec::from_iter(command.split(' ').take(2)).join(" ");
        assert_eq!((rig.relays[A].times_sent(&start), rig.relays[B].times_sent(&start)), (1, 0));
    }
}

#[test]
fn a_returning_server_and_its_stand_in_both_lose_what_is_stale() {
    let mut rig = Rig::new(2, FAILOVER);
    ["changed", "deleted", "kept"].iter().for_each(|key| _ = rig.client.set(key, "1"));
    rig.cut(A);
    rig.client.expect(
        "set changed 0 0 1\r\n2\r\ndelete deleted\r\nget changed\r\n",
        "STORED\r\nNOT_FOUND\r\nVALUE changed 0 1\r\n2\r\nEND\r\n",
    );
    assert_eq!(rig.server_metric("owed_keys", A), 2.0);
    rig.heal(A);
    assert_eq!(
        [rig.copies("changed"), rig.copies("deleted"), rig.copies("kept")],
        [["-", "-"], ["-", "-"], ["1", "-"]]
    );
}

#[test]
fn a_write_that_failed_at_a_stand_in_does_not_outlive_a_later_one() {
    let lua =
        "return route.failover { pools.a, route.replicate { pools.b, pools.c, min_writes = 2 } }";
    let mut rig = Rig::new(3, lua);
    rig.cut(A);
    rig.cut(C);
    assert_fails(rig.client.set("k", "old"));
    rig.heal(A);
    assert_eq!(rig.client.set("k", "new"), "STORED");
    rig.cut(A);
    assert_eq!(rig.client.get("k"), None);
}

#[test]
fn a_copy_made_inside_a_stand_in_does_not_outlive_a_later_write() {
    let lua =
        "return route.failover { pools.a, route.replicate { pools.b, pools.c, repair = true } }";
    let mut rig = Rig::new(3, lua);
    rig.cut(A);
    rig.cut(B);
    assert_eq!(rig.client.set("k", "old"), "STORED");
    rig.heal(B);
    assert_eq!(rig.client.get("k").as_deref(), Some("old"));
    assert_eq!(rig.copies("k"), ["-", "old", "old"]);
    rig.heal(A);
    assert_eq!(rig.client.set("k", "new"), "STORED");
    rig.cut(A);
    assert_eq!(rig.client.get("k"), None);
}

#[test]
fn a_stand_in_that_shares_a_server_with_its_primary_is_cleaned() {
    let lua = "return route.failover {
      route.command({ set = route.reject() }, pools.a), route.replicate { pools.a, pools.b } }";
    let mut rig = Rig::new(2, lua);
    assert_eq!(rig.client.set("k", "old"), "STORED");
    assert_eq!(rig.client.ask("delete k"), "DELETED");
    rig.cut(A);
    assert_eq!(rig.client.get("k"), None);
}

/// Overflows a log of one key, and returns what each server then holds of the last key.
fn overflow(rejoin: &str) -> (Rig, Vec<String>) {
    let mut rig = Rig::with(
        2,
        "",
        &format!("timeout = \"20s\"\nmissed_writes = 1\nrejoin = \"{rejoin}\""),
        FAILOVER,
    );
    rig.client.set("last", "old");
    rig.cut(A);
    for key in ["first", "second", "last"] {
        assert_eq!(rig.client.set(key, "new"), "STORED");
    }
    rig.heal(A);
    wait_until("it warns", || rig.proxy.log().contains("the missed-write log is full"));
    let copies = rig.copies("last");
    (rig, copies)
}

#[test]
fn rejoin_decides_what_a_full_log_means() {
    assert_eq!(overflow("serve").1, ["old", "new"]);
    assert_eq!(overflow("flush").1, ["-", "-"]);
}

#[test]
fn a_flushed_server_returns_although_its_log_keeps_overflowing() {
    let settings = "timeout = \"20s\"\nmissed_writes = 2\nrejoin = \"flush\"";
    let mut rig = Rig::with(2, "", settings, "return route.replicate { pools.a, pools.b }");
    rig.cut(A);
    (0..10).for_each(|key| _ = rig.client.set(&format!("k{key}"), "1"));
    // Slow replies leave time for many writes between its flush and its return.
    rig.relays[A].inject(Fault::Late(std::time::Duration::from_millis(200)));
    let mut keys = 0..;
    wait_until("it takes writes again", || {
        rig.client.send(String::from_iter(
            keys.by_ref().take(20).map(|key| format!("set live{key} 0 0 1\r\n1\r\n")),
        ));
        (0..20).for_each(|_| assert_eq!(rig.client.line(), "STORED"));
        rig.relays[A].times_sent("set live") > 0
    });
    // Writes in flight at its return can overflow the log anew, but no flush is in vain.
    let flushes = rig.relays[A].times_sent("flush_all");
    assert!(flushes <= rig.proxy.log().matches("server is up").count() + 1);
}

#[test]
fn a_proxy_may_start_before_its_servers() {
    let mut servers = [(); 3].map(|()| Memcached::apart());
    servers.iter_mut().for_each(|server| server.process.kill());
    let pool = format!("[pools.main]\nservers = {}\nprobe_interval = '1m'", addresses(&servers));
    let proxy = Proxy::start(&pool, "");
    wait_until("it has tried the servers", || proxy.log().contains("cannot connect"));
    servers.iter_mut().for_each(Memcached::restart);
    let mut client = proxy.client();
    (0..30).for_each(|key| assert_eq!(client.set(&format!("k{key}"), "1"), "STORED"));
}
