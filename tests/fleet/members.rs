//! Changes of members that reach real proxies at different times: no stale value, and keys still hit.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::*;

const KEYS: usize = 900;
const WARM: &str = "warm_for = \"10m\"";
/// How long a proxy may serve what another has overwritten on a server that only it has.
const PROMISED: Duration = Duration::from_secs(1);

fn config(servers: &[Memcached], settings: &str) -> String {
    let servers = addresses(servers);
    format!("threads = 2\n[pools.main]\nservers = {servers}\ntimeout = \"20s\"\n{settings}\n")
}

fn start(servers: &[Memcached], settings: &str) -> Proxy {
    Proxy::start(&config(servers, settings), "")
}

fn reload(proxy: &Proxy, servers: &[Memcached], settings: &str) {
    let before = proxy.metric("shuntly_reloads_total");
    proxy.write("shuntly.toml", &config(servers, settings));
    wait_until("the change is loaded", || proxy.metric("shuntly_reloads_total") > before);
}

fn status(proxy: &Proxy, field: &str) -> Value {
    serde_json::from_str::<Value>(&proxy.http("/status").1).unwrap()["pools"][0][field].take()
}

/// Sends one command for each key, and returns how many got this reply.
fn each(proxy: &Proxy, command: impl Fn(usize) -> String, reply: &str) -> usize {
    let mut client = proxy.client();
    client.send(String::from_iter((0..KEYS).map(command)));
    (0..KEYS).filter(|_| client.line() == reply).count()
}

#[track_caller]
fn write(proxy: &Proxy, value: char) {
    assert_eq!(each(proxy, |it| format!("set key:{it} 0 0 1\r\n{value}\r\n"), "STORED"), KEYS);
}

/// The values that the keys have, one after the other.
fn read(mut client: Client) -> String {
    client.send(String::from_iter((0..KEYS).map(|it| format!("get key:{it}\r\n"))));
    let values = (0..KEYS).flat_map(|_| client.values().unwrap());
    String::from_utf8(values.flat_map(|it| it.1).collect()).unwrap()
}

/// Requires that no key has another value, and returns how many have this one.
#[track_caller]
fn hits(proxy: &Proxy, value: char) -> usize {
    let values = read(proxy.client());
    assert_eq!(values.chars().filter(|it| *it != value).count(), 0, "stale reads");
    values.len()
}

/// Keeps the proxies busy, on another key, while `work` runs.
fn with_traffic<T>(proxies: &[&Proxy], work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let has_ended = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(has_ended);
        for mut client in proxies.iter().map(|it| it.client()) {
            client.ask("get other");
            scope.spawn(move || {
                while !has_ended.load(Relaxed) {
                    client.ask("get other");
                    std::thread::sleep(Duration::from_millis(10));
                }
            });
        }
        work()
    })
}

/// For where the time itself is the case.
fn let_pass(time: Duration) {
    std::thread::sleep(time);
}

fn list_key() -> String {
    format!("shuntly:b1:layouts:{:016x}", xxh3_64(b"main"))
}

/// Four servers, of which a pool has the first `before` and then the first `after`.
fn grown_and_shrunk(case: impl Fn(&[Memcached], &[Memcached])) {
    for (before, after) in [(3, 4), (4, 3)] {
        let servers: [_; 4] = std::array::from_fn(|_| Memcached::start());
        case(&servers[..before], &servers[..after]);
    }
}

fn one_reloads_three_seconds_before_the_other(settings: &str) {
    grown_and_shrunk(|old, new| {
        let [a, b] = [(); 2].map(|()| start(old, settings));
        write(&a, '1');
        with_traffic(&[&a, &b], || {
            reload(&a, new, settings);
            assert_eq!(hits(&a, '1'), KEYS);
            write(&b, '2');
            let_pass(Duration::from_secs(3));
            assert_eq!(status(&a, "home"), "waiting");
            assert_eq!([hits(&a, '2'), hits(&b, '2')], [KEYS; 2]);
            write(&a, '3');
            assert_eq!(hits(&b, '3'), KEYS);
            reload(&b, new, settings);
            wait_until("both have switched", || {
                [&a, &b].map(|it| status(it, "home")) == ["own"; 2]
            });
            assert_eq!([hits(&a, '3'), hits(&b, '3')], [KEYS; 2]);
            write(&b, '4');
            assert_eq!([hits(&a, '4'), hits(&b, '4')], [KEYS; 2]);
        });
        assert!(old.iter().chain(new).all(|it| !read(it.client()).contains(['1', '2', '3'])));
        assert_eq!([&a, &b].map(|it| it.metric("shuntly_fleet_lapses_total")), [0.0; 2]);
    });
}

#[test]
fn a_proxy_keeps_to_the_old_homes_until_the_other_has_the_new_members() {
    one_reloads_three_seconds_before_the_other(WARM);
}

#[test]
fn so_it_does_with_replicas() {
    one_reloads_three_seconds_before_the_other(&format!("{WARM}\nreplicas = 2"));
}

#[test]
fn a_proxy_that_slept_through_the_change_leaves_nothing_stale() {
    grown_and_shrunk(|old, new| {
        let [a, b] = [(); 2].map(|()| start(old, WARM));
        write(&a, '1');
        reload(&a, new, WARM);
        wait_until("it has switched", || status(&a, "home") == "own");
        assert_eq!(hits(&a, '1'), KEYS);
        write(&b, '2');
        let_pass(PROMISED);
        assert_eq!([hits(&a, '2'), hits(&b, '2')], [KEYS; 2]);
        write(&a, '3');
        // It misses only what lies on a server that it does not have.
        assert!(hits(&b, '3') >= if new.len() > old.len() { KEYS / 2 } else { KEYS });
    });
}

#[test]
fn a_proxy_that_never_reloads_holds_the_other_only_until_the_deadline() {
    let servers: [_; 4] = std::array::from_fn(|_| Memcached::start());
    let [a, b] = [(); 2].map(|()| start(&servers[..3], WARM));
    write(&a, '1');
    with_traffic(&[&a, &b], || {
        let began = Instant::now();
        reload(&a, &servers, WARM);
        assert_eq!(hits(&a, '1'), KEYS);
        wait_until("it has switched", || status(&a, "home") == "own");
        assert!(began.elapsed() > Duration::from_secs(10));
        assert_eq!(hits(&a, '1'), KEYS);
        assert!(!read(servers[3].client()).is_empty());
        write(&b, '2');
        let_pass(PROMISED);
        assert_eq!([hits(&a, '2'), hits(&b, '2')], [KEYS; 2]);
    });
}

#[test]
fn the_deletes_of_a_proxy_that_starts_after_the_change_do_not_come_back() {
    for command in ["delete", "flush_all"] {
        grown_and_shrunk(|old, new| {
            let a = start(old, WARM);
            write(&a, '1');
            reload(&a, new, WARM);
            let b = start(new, WARM);
            with_traffic(&[&a], || {
                match command {
                    "delete" => _ = each(&b, |it| format!("delete key:{it}\r\n"), "DELETED"),
                    _ => assert_eq!(b.client().ask(command), "OK"),
                }
                let_pass(PROMISED);
                assert_eq!([read(a.client()), read(b.client())], ["", ""]);
            });
        });
    }
}

#[test]
fn a_proxy_that_starts_on_a_grown_pool_warms_although_all_its_witnesses_are_new() {
    let mut servers: [_; 6] = std::array::from_fn(|_| Memcached::start());
    servers.sort_by_key(|it| std::cmp::Reverse(xxh3_64(it.address().as_bytes())));
    let a = start(&servers[..3], WARM);
    write(&a, '1');
    with_traffic(&[&a], || {
        let b = start(&servers, WARM);
        assert_eq!(hits(&b, '1'), KEYS);
        write(&a, '2');
        let_pass(PROMISED);
        assert_eq!(hits(&b, '2'), KEYS);
        write(&b, '3');
        hits(&a, '3');
    });
}

#[test]
fn a_server_that_only_a_witness_names_is_never_dialled() {
    let servers: [_; 4] = std::array::from_fn(|_| Memcached::start());
    let mut a = start(&servers, WARM);
    write(&a, '1');
    a.process.kill();
    let mut absent = servers[3].client();
    let before = absent.stat("total_connections");
    let b = start(&servers[..3], &format!("{WARM}\nmissed_writes = 10"));
    assert!((KEYS / 2..KEYS).contains(&hits(&b, '1')));
    write(&b, '2');
    assert_eq!((hits(&b, '2'), status(&b, "other_layouts")), (KEYS, 1.into()));
    assert_eq!(absent.stat("total_connections"), before);
    assert_eq!(b.metric("shuntly_fleet_lapses_total"), 0.0);
    assert!(!b.log().contains("WARN"), "{}", b.log());
}

#[test]
fn a_lone_proxy_switches_at_once_and_ends_its_warming() {
    let (servers, settings) = ([(); 2].map(|()| Memcached::start()), "warm_for = \"1s\"");
    let proxy = start(&servers[..1], settings);
    write(&proxy, '1');
    with_traffic(&[&proxy], || {
        reload(&proxy, &servers, settings);
        write(&proxy, '2');
        assert!(read(servers[1].client()).len() > KEYS / 3);
        wait_until("warming ends", || {
            status(&proxy, "other_layouts") == 0 && status(&proxy, "warming") == false
        });
    });
    assert_eq!(servers[0].client().get(&list_key()).unwrap().lines().count(), 2);
    assert_eq!(hits(&proxy, '2'), KEYS);
}

#[test]
fn what_is_stored_keeps_its_bytes_and_is_mended_and_an_idle_proxy_sends_nothing() {
    let servers = [Memcached::start()];
    let (proxy, mut direct) = (start(&servers, WARM), servers[0].client());
    let description = format!(
        r#"{{"options":{{"scheme":"rendezvous"}},"replicas":1,"members":[{{"server":"{}"}}]}}"#,
        servers[0].address()
    );
    let (pool, id) = (xxh3_64(b"main"), xxh3_64(description.as_bytes()));
    let list = format!("shuntly board 1\nlayout {pool:016x} {id:016x}\n");
    let keys = [
        list_key(),
        format!("shuntly:b1:layout:{id:016x}"),
        format!("shuntly:b1:use:{pool:016x}:{id:016x}"),
    ];
    let is_whole = |direct: &mut Client| {
        let [found, described, count] =
            keys.each_ref().map(|it| direct.get(it).unwrap_or_default());
        found == list && described == description && count.trim().parse::<u64>().is_ok()
    };
    wait_until("it has announced its layout", || is_whole(&mut direct));
    assert_eq!(direct.ask("flush_all"), "OK");
    direct.set(&list_key(), "garbage");
    with_traffic(&[&proxy], || wait_until("all is mended", || is_whole(&mut direct)));
    let_pass(PROMISED);
    let before = direct.stat("bytes_read");
    let_pass(2 * PROMISED);
    assert_eq!(direct.stat("bytes_read") - before, "stats\r\n".len() as u64);
}

#[test]
fn without_sharing_each_proxy_switches_by_itself_and_stores_nothing() {
    let settings = &format!("{WARM}\nshare_missed_writes = false");
    let servers: [_; 4] = std::array::from_fn(|_| Memcached::start());
    let [a, b] = [(); 2].map(|()| start(&servers[..3], settings));
    let sum = |name| servers.iter().map(|it| it.client().stat(name)).sum::<u64>();
    write(&a, '1');
    with_traffic(&[&a, &b], || {
        reload(&a, &servers, settings);
        write(&a, '2');
    });
    assert!(!read(servers[3].client()).is_empty());
    assert_eq!(["cmd_set", "cmd_touch", "incr_misses"].map(sum), [2 * KEYS as u64, 0, 0]);
}
