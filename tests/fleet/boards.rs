//! Boards that are damaged, forged, evicted or full, and servers that cannot hold one.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::gate::{Fault, Gate};
use crate::rig::{BOARD, KEYS, Rig, Shape, key, lapses, notices, read_all, segments};
use crate::support::twemproxy::Twemproxy;
use crate::support::{Memcached, Proxy, free_port, wait_until};

fn fleet_status(proxy: &Proxy) -> Value {
    serde_json::from_str::<Value>(&proxy.http("/status").1).unwrap()["fleet"].take()
}

fn count(segments: u32) -> String {
    ((1 << 63) - u64::from(segments)).to_string()
}

/// Puts a notice for the server with this address on the witness.
fn forge(witness: &Gate, address: &str, head: &str, records: &[u8]) {
    let mut direct = witness.direct();
    let segment = [&xxh3_64(records).to_be_bytes(), records].concat();
    direct.set("shuntly:b1:0000000000000007:1", segment);
    direct.set("shuntly:b1:0000000000000007:head", head);
    let server = xxh3_64(address.as_bytes());
    direct.set(BOARD, format!("shuntly board 1\nnotice {server:016x} 0000000000000007\n"));
}

#[test]
fn an_open_notice_shows_until_it_is_delivered() {
    let (rig, a) = Rig::filled(Shape::Replicas, "");
    rig.orphan_writes(a);
    let b = rig.proxy();
    rig.assert_fresh(&b);
    wait_until("it has aged", || b.metric("shuntly_fleet_oldest_notice_seconds") >= 1.0);
    assert_eq!(b.metric("shuntly_fleet_open_notices"), 1.0);
    let notice = &fleet_status(&b)["notices"][0];
    assert_eq!(notice["server"], *rig.victim().address);
    assert!(notice["age_seconds"].as_f64().unwrap() >= 1.0);
    rig.victim().heal();
    wait_until("it is closed", || b.metric("shuntly_fleet_open_notices") == 0.0);
    assert_eq!(b.metric("shuntly_fleet_oldest_notice_seconds"), 0.0);
    assert_eq!(fleet_status(&b), serde_json::json!({ "notices": [], "lapses": [] }));
}

#[test]
fn with_no_witness_in_reach_a_proxy_serves_and_says_so() {
    let (rig, a) = Rig::filled(Shape::Plain, "");
    rig.gates[1..].iter().for_each(|it| it.fail(Fault::Cut));
    let (mut client, kept) = (a.client(), key(rig.exposed().next().unwrap()));
    wait_until("it has gone unchecked", || {
        assert!(client.get(&kept).is_some());
        lapses(&a, "unread") > 0.0
    });
    rig.victim().fail(Fault::Cut);
    assert!(client.ask(&format!("delete {kept}")).starts_with("SERVER_ERROR"));
    assert!(lapses(&a, "unposted") > 0.0);
    let spell = &fleet_status(&a)["lapses"][0];
    assert_eq!(spell["meaning"], "no witness took the server's missed writes");
    wait_until("it is logged", || a.log().contains("stale values may be served"));
    rig.gates[1..].iter().for_each(Gate::heal);
    wait_until("it is posted after all", || rig.gates.iter().any(|it| !notices(it).is_empty()));
}

#[test]
fn a_garbled_board_is_counted_and_replaced() {
    let (rig, a) = Rig::filled(Shape::Replicas, "");
    let garbage = [&b"\xff\0\r\nEND\r\n"[..], b"", &[b'\n'; 500_000]];
    rig.gates.iter().zip(garbage).for_each(|(gate, it)| _ = gate.direct().set(BOARD, it));
    let b = rig.reader();
    assert!(lapses(&b, "lost") > 0.0);
    rig.orphan_writes(a);
    rig.victim().heal();
    rig.assert_fresh(&b);
}

#[test]
fn a_forged_notice_can_only_delete_on_servers_of_the_config() {
    let (rig, a) = Rig::filled(Shape::Plain, "missed_writes = 10");
    let (witness, stranger) = (&rig.gates[1], &rig.gates[3]);
    let doomed = key(rig.exposed().next().unwrap());
    let record = |kind: &[u8], key: &str| [kind, &[key.len() as u8], key.as_bytes()].concat();
    stranger.direct().set(&doomed, "theirs");
    forge(witness, &stranger.address, &count(1), &record(b"D", &doomed));
    rig.assert_all_hit(&rig.proxy());

    let elsewhere = [b"S", &xxh3_64(stranger.address.as_bytes()).to_be_bytes()[..]].concat();
    let records =
        [record(b"D", &doomed), record(&elsewhere, &doomed), record(b"D", "x\r\nflush_all")];
    // An honest head, one that claims four billion segments, and one that is no number.
    for head in [count(1), count(u32::MAX), "many".into()] {
        forge(witness, &rig.victim().address, &head, &records.concat());
        rig.settle(&a);
        assert_eq!(read_all(a.client()).iter().flatten().count(), KEYS - 1, "{head}");
    }
    assert_eq!(stranger.sent(), "");
}

/// Damages what each witness has of one key, and returns how many stale values are left.
fn stale_after_damage(rejoin: &str, damage: &str) -> usize {
    let (rig, a) = Rig::filled(Shape::Replicas, &format!("rejoin = \"{rejoin}\""));
    rig.orphan_writes(a);
    let last = key(rig.exposed().last().unwrap());
    for witness in &rig.gates[1..3] {
        for (name, _) in segments(witness).iter().filter(|(_, text)| text.contains(&last)) {
            witness.direct().ask(&damage.replace("KEY", name));
        }
    }
    rig.victim().heal();
    let b = rig.proxy();
    let found = rig.read(&b);
    rig.settle(&b);
    assert!(lapses(&b, "lost") > 0.0);
    assert_eq!(found.lost, 0);
    assert_eq!(rig.victim().sent().contains("flush_all"), rejoin == "flush");
    found.stale + read_all(rig.victim().direct()).iter().flatten().count()
}

#[test]
fn an_evicted_segment_follows_rejoin() {
    assert_eq!(stale_after_damage("flush", "delete KEY"), 0);
    assert!(stale_after_damage("serve", "delete KEY") > 0);
}

#[test]
fn a_garbled_segment_follows_rejoin() {
    assert_eq!(stale_after_damage("flush", "append KEY 0 0 1\r\nF"), 0);
    assert!(stale_after_damage("serve", "append KEY 0 0 1\r\nF") > 0);
}

#[test]
fn a_full_notice_takes_no_more_and_follows_rejoin() {
    let (rig, mut a) = Rig::filled(Shape::Replicas, "missed_writes = 50\nrejoin = \"flush\"");
    rig.victim().fail(Fault::Cut);
    rig.write_in_outage(&a);
    assert!(lapses(&a, "full") > 0.0);
    let items = || rig.gates[1].direct().stat("curr_items");
    let before = items();
    rig.write_in_outage(&a);
    assert_eq!(items(), before);
    a.process.kill();
    rig.victim().heal();
    rig.assert_fresh(&rig.proxy());
}

#[test]
fn clients_are_kept_off_the_boards_keys() {
    let (rig, a) = Rig::filled(Shape::Both, "");
    let board = "shuntly board 1\n";
    rig.gates.iter().for_each(|it| _ = it.direct().set(BOARD, board));
    let mut client = a.client();
    for command in [
        "get KEY",
        "gat 1 KEY",
        "set KEY 0 0 1\r\nx",
        "append KEY 0 0 1\r\nx",
        "delete KEY",
        "touch KEY -1",
        "incr KEY 1",
        "mg KEY v",
        "ms KEY 1\r\nx",
        "md KEY",
        "md c2h1bnRseTpiMTpib2FyZA== b",
    ] {
        let reply = client.ask(&command.replace("KEY", BOARD));
        assert_eq!(
            reply, "CLIENT_ERROR keys that start with shuntly:b1: are reserved",
            "{command}"
        );
    }
    assert!(rig.gates.iter().all(|it| it.direct().get(BOARD).as_deref() == Some(board)));
    assert_eq!(client.set("shuntly:b2", "v"), "STORED");
}

/// Stops the third server, so that there is something to post.
fn serves_with_one_warning_each(unfit: [String; 2], lack: &str) {
    let third = Gate::start();
    let servers = [&unfit[0], &unfit[1], &third.address];
    let pool = format!("[pools.main]\nservers = {servers:?}\nreplicas = 2\ntimeout = \"20s\"");
    let proxy = Proxy::start(&pool, "");
    let (mut client, mut keys) = (proxy.client(), (0..).map(key));
    let mut serve = || {
        let key = keys.next().unwrap();
        assert_eq!(client.set(&key, "v"), "STORED");
        assert_eq!(client.get(&key).as_deref(), Some("v"));
    };
    (0..20).for_each(|_| serve());
    third.fail(Fault::Cut);
    let began = std::time::Instant::now();
    wait_until("several readings have passed", || {
        serve();
        began.elapsed() > crate::rig::PROMISED && proxy.log().matches(lack).count() >= 2
    });
    let log = proxy.log();
    for server in unfit {
        let warnings = log.lines().filter(|it| it.contains("cannot be a witness"));
        assert_eq!(warnings.filter(|it| it.contains(&server)).count(), 1);
        assert_eq!(proxy.metric(&format!("shuntly_server_errors_total{{server=\"{server}\"")), 0.0);
    }
}

#[test]
fn twemproxy_is_no_witness_and_serves() {
    let servers = [(); 2].map(|()| Memcached::start());
    let fronts = servers.each_ref().map(|it| Twemproxy::over(&[it]));
    let addresses = fronts.each_ref().map(|it| format!("127.0.0.1:{}", it.port));
    serves_with_one_warning_each(addresses, "it has no `gats`");
}

#[test]
fn a_server_without_cas_is_no_witness_and_serves() {
    let servers = [(); 2].map(|()| Memcached::on(free_port(), &["-C"]));
    serves_with_one_warning_each(servers.each_ref().map(Memcached::address), "CAS turned off");
}
