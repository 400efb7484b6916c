//! A server is replaced, added or drained.

use crate::rig::*;
use crate::support::{Memcached, Proxy, SHUNTLY, addresses, wait_until};

const WARM: &str = "warm_for = \"10m\"\n";

fn change(proxies: &[Proxy], servers: &str, settings: &str) {
    proxies.iter().for_each(|it| reload(it, "shuntly.toml", &config(servers, settings)));
}

/// The first is drained.
fn draining(servers: &[Memcached]) -> String {
    let first = format!("[{{ address = \"{}\", drain = true }}, ", servers[0].address());
    addresses(&servers[1..]).replacen('[', &first, 1)
}

#[test]
fn a_replaced_server_leaves_its_keys_behind() {
    let mut servers = servers::<4>();
    let proxies = start::<2>(&servers[..3], WARM);
    store(&proxies[0], 6000);
    let _traffic = Traffic::through(&proxies);
    change(&proxies[..1], &addresses(&servers[1..]), WARM);
    await_objection(&proxies[0], "taking up a new layout");
    change(&proxies[1..], &addresses(&servers[1..]), WARM);
    await_safety(&proxies[1]);
    servers[0].process.kill();
    proxies.iter().for_each(|it| assert_eq!(kept(it.client(), 6000), 6000));
}

#[test]
fn replicas_follow_as_a_pool_grows_shrinks_and_goes_back() {
    let (servers, settings) = (servers::<4>(), format!("{WARM}replicas = 2"));
    let proxies = start::<1>(&servers[..2], &settings);
    store(&proxies[0], 900);
    for members in [&servers[..], &servers[2..], &servers[..2]] {
        change(&proxies, &addresses(members), &settings);
        await_safety(&proxies[0]);
        // A server keeps what has moved away from it, so only a pool of two can be counted.
        assert!(members.len() > 2 || copies(members, 900) == 1800);
        assert!(members.iter().all(|it| kept(it.client(), 900) > 300));
        // These writes take the keys off every former home.
        store(&proxies[0], 900);
    }
}

#[test]
fn a_dead_server_with_replicas_is_replaced_without_waiting_for_it() {
    let (mut servers, settings) = (servers::<3>(), format!("{WARM}replicas = 2"));
    let proxies = start::<1>(&servers[..2], &settings);
    store(&proxies[0], 500);
    servers[0].process.kill();
    change(&proxies, &addresses(&servers[1..]), &settings);
    await_safety(&proxies[0]);
    assert_eq!(copies(&servers[1..], 500), 1000);
}

#[test]
fn a_drained_server_takes_no_keys_and_says_when_it_can_go() {
    let mut servers = servers::<3>();
    let proxies = start::<2>(&servers, SLOWLY);
    store(&proxies[0], 1500);
    change(&proxies, &draining(&servers), SLOWLY);
    let series =
        format!("shuntly_server_drained{{pool=\"main\",server=\"{}\"", servers[0].address());
    assert!(proxies[0].http("/metrics").1.contains(&format!("{series}}} 0")));
    assert_eq!(shown(&proxies[0], &servers[0])["drain"], "moving");
    assert!(shown(&proxies[0], &servers[1])["drain"].is_null());
    let mut client = proxies[0].client();
    for key in (0..50).map(|it| format!("new:{it}")) {
        assert_eq!((client.set(&key, "x"), servers[0].client().get(&key)), ("STORED".into(), None));
    }
    // One that never knew the pool without the drain.
    let late = Proxy::start(&config(&draining(&servers), SLOWLY), "");
    assert_eq!(kept(late.client(), 100), 100);
    for proxy in proxies.iter().chain([&late]) {
        wait_until("it is drained", || proxy.log().contains("drained; it can be switched off"));
        assert_eq!(shown(proxy, &servers[0])["drain"], "done");
        assert_eq!(proxy.metric(&series), 1.0);
    }
    change(&proxies, &addresses(&servers[1..]), SLOWLY);
    servers[0].process.kill();
    assert_eq!(kept(proxies[1].client(), 1500), 1500);
}

#[test]
fn a_server_can_be_drained_a_second_time() {
    let servers = servers::<2>();
    let proxies = start::<1>(&servers, "");
    for _ in 0..2 {
        change(&proxies, &addresses(&servers), "");
        (0..300).for_each(|it| _ = servers[1].client().ask(&format!("delete {}", key(it))));
        store(&proxies[0], 300);
        change(&proxies, &draining(&servers), "");
        wait_until("it is drained", || shown(&proxies[0], &servers[0])["drain"] == "done");
        assert_eq!(kept(servers[1].client(), 300), 300);
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let one = r#"[{ address = "a:1", drain = true }, "b:1"]"#;
    for (servers, settings, cause) in [
        (one, "replicas = 2", "leaves fewer servers than `replicas`"),
        (r#"[{ address = "a:1", drain = true }]"#, "", "leaves fewer servers than `replicas`"),
        (one, "refill = false", "needs `refill` and `share_missed_writes`"),
        (one, "share_missed_writes = false", "needs `refill` and `share_missed_writes`"),
        (one, "refill_rate = 0", "refill_rate"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config(servers, settings)).unwrap();
        let mut check = std::process::Command::new(SHUNTLY);
        let output = check.args(["check"]).arg(file.path()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{said}");
    }
}
