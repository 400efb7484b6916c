//! A server that is slow, or stalled for less than its timeout: hedges, late writes and the slow state.

use std::time::Duration;

use crate::rig::{BOARD, KEYS, key, read_all};
use crate::support::relay::{Fault, Relay};
use crate::support::{Client, Proxy, wait_until};

const LATE: Fault = Fault::Delayed(Duration::from_millis(100));

/// Three servers, of which the first is the one that gets slow.
struct Rig {
    relays: [Relay; 3],
}

impl Rig {
    fn new() -> Self {
        Self { relays: std::array::from_fn(|_| Relay::start()) }
    }

    fn pool(&self, name: &str, servers: std::ops::Range<usize>) -> String {
        let servers = Vec::from_iter(self.relays[servers].iter().map(Relay::address));
        format!("[pools.{name}]\nservers = {servers:?}\ntimeout = '20s'\n")
    }

    fn replicas(&self, settings: &str) -> Proxy {
        Proxy::start(
            &format!("threads = 2\n{}replicas = 2\n{settings}", self.pool("main", 0..3)),
            "",
        )
    }

    /// Every key is on the first server and then on the second.
    fn pair(&self, options: &str) -> Proxy {
        let routes = format!("return route.replicate {{ pools.a, pools.b, {options} }}");
        Proxy::start(
            &format!("threads = 2\n{}{}", self.pool("a", 0..1), self.pool("b", 1..2)),
            &routes,
        )
    }

    fn victim(&mut self) -> &mut Relay {
        &mut self.relays[0]
    }

    fn is_slow(&self, proxy: &Proxy) -> bool {
        proxy.metric(&format!("shuntly_server_slow{{server=\"{}\"", self.relays[0].address()))
            == 1.0
    }

    /// Keeps all the proxies reading until the first server is slow for each, or for none.
    fn read_until(&self, is_slow: bool, proxies: &[&Proxy]) {
        wait_until("the state has changed", || {
            let busy = proxies.iter().inspect(|proxy| drop(read_all(proxy.client())));
            busy.filter(|proxy| self.is_slow(proxy) != is_slow).count() == 0
        });
    }
}

fn write_all(proxy: &Proxy, value: &str) {
    let mut client = proxy.client();
    client.send(String::from_iter(
        (0..KEYS).map(|it| format!("set {} 0 0 3\r\n{value}\r\n", key(it))),
    ));
    (0..KEYS).for_each(|_| assert_eq!(client.line(), "STORED"));
}

/// A client whose key `k` is on both servers of a pair, and whose next request is on the plain path.
fn ready(rig: &Rig, proxy: &Proxy) -> Client {
    let mut client = proxy.client();
    client.set("k", "old");
    wait_until("both have it", || rig.relays[..2].iter().all(|it| it.direct().get("k").is_some()));
    assert_eq!(client.get("k").as_deref(), Some("old"));
    client
}

#[test]
fn a_read_of_a_stalled_copy_is_answered_by_the_next() {
    for hedge in ["", "hedge = '5ms'"] {
        let mut rig = Rig::new();
        let proxy = rig.pair(hedge);
        let mut client = ready(&rig, &proxy);
        rig.victim().inject(Fault::Stalled);
        assert_eq!(client.get("k").as_deref(), Some("old"));
        // After a pause it is called, and has a timer of its own.
        std::thread::sleep(Duration::from_millis(400));
        client.expect("mg k v\r\n", "VA 3\r\nold\r\n");
        assert!(proxy.metric("shuntly_hedge_wins_total") >= 2.0);
        assert_eq!(proxy.metric("shuntly_server_errors_total"), 0.0);
    }
}

#[test]
fn a_miss_of_the_hedge_does_not_beat_a_slower_hit() {
    let mut rig = Rig::new();
    let proxy = rig.pair("");
    let mut client = ready(&rig, &proxy);
    rig.relays[1].direct().ask("delete k");
    rig.victim().inject(Fault::Stalled);
    client.send("get k\r\n");
    wait_until("the hedge has missed", || proxy.metric("shuntly_server_misses_total") >= 1.0);
    rig.victim().inject(Fault::None);
    assert_eq!(client.values().unwrap(), [("k".into(), b"old".into())]);
}

#[test]
fn tokens_and_conditional_commands_wait_for_the_authority_and_so_does_all_without_hedge() {
    for (options, command, reply) in [
        ("", "gets k", "VALUE k 0 3 "),
        ("", "append k 0 0 1\r\n!", "STORED"),
        ("", "ms k 1 c\r\n!", "HD c"),
        ("min_writes = 2", "delete k", "DELETED"),
        ("hedge = 'off'", "get k", "VALUE k 0 3"),
        ("hedge = 'off'", "delete k", "DELETED"),
    ] {
        let mut rig = Rig::new();
        let proxy = rig.pair(options);
        let mut client = ready(&rig, &proxy);
        rig.victim().inject(Fault::Stalled);
        client.send(format!("{command}\r\n"));
        client.0.get_ref().set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        assert!(client.0.get_ref().peek(&mut [0]).is_err(), "{command} did not wait");
        client.0.get_ref().set_read_timeout(None).unwrap();
        rig.victim().inject(Fault::None);
        assert!(client.line().starts_with(reply), "{command}");
    }
}

#[test]
fn hedges_keep_to_their_budget() {
    let mut rig = Rig::new();
    let proxy = rig.pair("");
    rig.victim().inject(LATE);
    read_all(proxy.client());
    let hedges = proxy.metric("shuntly_hedges_total") as usize;
    assert!((32..=64 + KEYS / 32).contains(&hedges), "{hedges}");
}

#[test]
fn a_late_write_is_posted_before_its_reply_and_outlives_its_proxy() {
    for (command, reply, value) in
        [("set k 0 0 3\r\nnew", "STORED", Some("new")), ("delete k", "DELETED", None)]
    {
        let mut rig = Rig::new();
        let mut proxy = rig.pair("");
        let mut client = ready(&rig, &proxy);
        rig.victim().inject(Fault::Stalled);
        assert_eq!(client.ask(command), reply);
        assert!(rig.relays[1].direct().get(BOARD).unwrap().contains("notice"));
        assert_eq!(proxy.client().get("k").as_deref(), value);
        // The write is lost with its connection.
        proxy.process.kill();
        rig.victim().inject(Fault::Cut);
        rig.victim().inject(Fault::None);
        assert_eq!(rig.victim().direct().get("k").as_deref(), Some("old"));
        assert_ne!(rig.pair("").client().get("k").as_deref(), Some("old"));
    }
}

#[test]
fn a_late_write_that_lands_on_a_newer_one_is_deleted() {
    let mut rig = Rig::new();
    // Without witnesses, nothing but the check can delete it.
    let pool = rig.pool("main", 0..2);
    let proxy = Proxy::start(&format!("{pool}replicas = 2\nshare_missed_writes = false"), "");
    let mut client = ready(&rig, &proxy);
    rig.victim().inject(Fault::Stalled);
    for (key, value) in [("k", "late"), ("kept", "1"), ("kept", "2")] {
        assert_eq!(client.set(key, value), "STORED");
    }
    // As another proxy would.
    rig.relays[..2].iter().for_each(|it| assert_eq!(it.direct().set("k", "newer"), "STORED"));
    rig.victim().inject(Fault::None);
    let mut direct = rig.victim().direct();
    wait_until("it has been deleted", || direct.get("k").is_none());
    assert!(client.ask("gets kept").starts_with("VALUE kept 0 1 "));
    assert_eq!(direct.get("kept").as_deref(), Some("2"));
}

#[test]
fn a_flush_does_not_overtake_a_late_write() {
    let mut rig = Rig::new();
    let proxy = rig.pair("");
    let mut client = ready(&rig, &proxy);
    rig.victim().inject(Fault::Stalled);
    assert_eq!(client.set("k", "new"), "STORED");
    client.send("flush_all\r\n");
    wait_until("the other has been flushed", || rig.relays[1].direct().get("k").is_none());
    assert_eq!(rig.victim().times_sent("flush_all"), 0);
    rig.victim().inject(Fault::None);
    assert_eq!(client.line(), "OK");
    assert_eq!(rig.victim().direct().get("k"), None);
}

/// A late write is kept if it is withdrawn before a proxy comes to delete it. A busy machine can
/// lose that race, which costs misses; all else must hold in every try.
#[test]
fn a_slow_server_is_read_last_and_recovers_with_all_that_was_written_meanwhile() {
    let mut tries = (0..5).map(|_| hits_after_a_slow_spell()).inspect(|hits| println!("{hits}"));
    assert!(tries.any(|hits| hits >= KEYS * 99 / 100));
}

fn hits_after_a_slow_spell() -> usize {
    let mut rig = Rig::new();
    let proxies = [&rig.replicas(""), &rig.replicas("")];
    write_all(proxies[0], "old");
    rig.victim().inject(LATE);
    rig.read_until(true, &proxies);
    assert!(proxies[0].http("/status").1.contains("\"state\":\"slow\""));

    let reads = |rig: &mut Rig| rig.victim().direct().stat("get_hits");
    // The survey tells the plain path a moment after it has told the metrics.
    wait_until("it gets no read", || {
        let before = reads(&mut rig);
        read_all(proxies[1].client()).iter().all(Option::is_some) && reads(&mut rig) == before
    });
    write_all(proxies[0], "new");
    assert!(proxies[0].metric("shuntly_late_writes_total") > (KEYS / 2) as f64);
    let count = |proxy: &Proxy, value: &str| {
        read_all(proxy.client()).iter().filter(|it| it.as_deref() == Some(value)).count()
    };
    assert_eq!(proxies.map(|it| count(it, "new")), [KEYS; 2]);

    rig.victim().inject(Fault::None);
    rig.read_until(false, &proxies);
    for proxy in proxies {
        assert_eq!(count(proxy, "old"), 0);
        assert_eq!(proxy.metric("shuntly_fleet_lapses_total"), 0.0);
        assert_eq!(proxy.metric("shuntly_server_state_changes_total"), 0.0);
    }
    count(proxies[0], "new").min(count(proxies[1], "new"))
}

#[test]
fn no_server_is_slow_when_all_are() {
    let mut rig = Rig::new();
    let proxy = rig.replicas("");
    rig.victim().inject(LATE);
    rig.read_until(true, &[&proxy]);
    rig.relays.iter_mut().for_each(|it| it.inject(LATE));
    rig.read_until(false, &[&proxy]);
    assert_eq!(proxy.metric("shuntly_server_slow"), 0.0);
}

#[test]
fn a_failover_passes_over_a_slow_server_only_with_down_if_slow() {
    for is_down in [false, true] {
        let mut rig = Rig::new();
        let pools = format!(
            "{}down_if_slow = {is_down}\n{}",
            rig.pool("main", 0..2),
            rig.pool("gutter", 2..3)
        );
        let proxy = Proxy::start(&pools, "return route.failover { pools.main, pools.gutter }");
        let held = |relay: &Relay| read_all(relay.direct()).iter().flatten().count();
        write_all(&proxy, "old");
        let own = held(rig.victim());
        rig.victim().inject(LATE);
        rig.read_until(true, &[&proxy]);
        write_all(&proxy, "new");
        assert_eq!(held(&rig.relays[2]), if is_down { own } else { 0 });
        assert!(read_all(proxy.client()).iter().all(|it| it.as_deref() == Some("new")));

        rig.victim().inject(Fault::None);
        rig.read_until(false, &[&proxy]);
        wait_until("all are up", || proxy.metric("shuntly_server_up") == 3.0);
        assert!(read_all(proxy.client()).iter().flatten().all(|it| it == "new"));
    }
}

#[test]
fn spread_reads_has_each_proxy_pick_its_own_copy_of_a_key() {
    let rig = Rig::new();
    let readers = |options: &str| {
        let proxy = rig.pair(&format!("hedge = 'off', {options}"));
        let copy_of = |it| {
            rig.relays[1].take_sent();
            proxy.client().get(&key(it));
            rig.relays[1].take_sent().contains(&key(it))
        };
        Vec::from_iter((0..200).chain(0..200).map(copy_of))
    };
    assert!(!readers("").contains(&true));
    let [one, other] = [(); 2].map(|()| readers("spread_reads = true"));
    assert_eq!(one[..200], one[200..]);
    let differ = one.iter().zip(&other).filter(|(one, other)| one != other).count();
    assert!((120..280).contains(&differ), "{differ}");
}
