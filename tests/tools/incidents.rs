//! Each incident of `docs/troubleshooting.md`, staged and then traced as that page says.

use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::relay::{Fault, Relay};
use crate::support::*;

fn over(servers: &[Memcached], settings: &str) -> Proxy {
    let servers = Vec::from_iter(servers.iter().map(Memcached::address));
    Proxy::start(&format!("threads = 2\n{}{settings}", pool("main", &servers)), "")
}

fn row<'a>(summary: &'a Value, table: &str, name: &str) -> &'a Value {
    summary[table].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap()
}

fn users(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("user:{number}"))
}

#[test]
fn a_hot_key() {
    let servers = [(); 3].map(|()| Memcached::start());
    let proxy = over(&servers, "");
    let (mut usual, mut culprit) = (client_at(2, proxy.port), client_at(3, proxy.port));
    usual.set("flag:sale", "on");
    let mut round = || {
        get_all(&mut usual, users(900));
        get_all(&mut culprit, vec!["flag:sale".into(); 100]);
    };
    let summary = top(&proxy, 1000, &mut round);
    assert_eq!(summary["keys"][0]["name"], "flag:sale");
    let requests = |row: &Value| row["requests"].as_f64().unwrap();
    let share = requests(&summary["keys"][0]) / requests(&summary["total"]);
    assert!((0.04..0.2).contains(&share), "{summary}");

    let mut watch = Running::watch(&proxy, &["--prefix", "flag:sale", "--count", "1", "--json"]);
    round();
    let (line, home) =
        (watch.json(), servers.iter().find(|it| it.client().get("flag:sale").is_some()));
    assert_eq!(
        [&line["client"], &line["server"]],
        [&address_of(&culprit), &home.unwrap().address()]
    );
}

#[test]
fn one_slow_server() {
    let (servers, mut slow) = ([(); 2].map(|()| Memcached::start()), Relay::start());
    let pool = pool("main", &[servers[0].address(), slow.address(), servers[1].address()]);
    let proxy = Proxy::start(&format!("{pool}[log]\nformat = \"json\"\nslow = \"150ms\"\n"), "");
    let mut client = client_at(2, proxy.port);
    users(30).for_each(|key| _ = client.set(&key, "12345"));
    slow.inject(Fault::Late(Duration::from_millis(400)));
    // Each get has keys on every server, and the client waits for all of them alike.
    let mut round = || assert_eq!(get_all(&mut client, users(30)), 30);
    wait_until("top ranks it first, by far", || {
        let servers = &top(&proxy, 30, &mut round)["servers"];
        let mean = |rank: usize| servers[rank]["mean_seconds"].as_f64().unwrap();
        servers[0]["name"] == slow.address() && mean(0) > 3.0 * mean(1)
    });
    let is_its = |line: &Value| line["server"] == slow.address() && line["result"] == "hit";
    wait_until("the slow log names it", || {
        round();
        slow_log(&proxy).iter().any(is_its)
    });
    let line = slow_log(&proxy).into_iter().find(is_its).unwrap();
    assert_eq!([&line["client"], &line["size"]], [&json!(address_of(&client)), &json!(5)]);
    assert!(slow.direct().get(line["key"].as_str().unwrap()).is_some());
}

#[test]
fn a_fall_in_hit_ratio_from_a_new_prefix_or_an_empty_server() {
    let servers = [(); 3].map(|()| Memcached::start());
    let proxy = over(&servers, "");
    let (mut usual, mut deployed) = (client_at(2, proxy.port), client_at(3, proxy.port));
    users(60).for_each(|key| _ = usual.set(&key, "v"));
    let summary = top(&proxy, 90, || {
        get_all(&mut usual, users(60));
        get_all(&mut deployed, (0..30).map(|number| format!("user_v2:{number}")));
    });
    for (table, names) in
        [("prefixes", ["user:", "user_v2:"]), ("clients", ["127.0.0.2", "127.0.0.3"])]
    {
        assert_eq!(each(&summary[table], "/name"), json!(names));
        assert_eq!(each(&summary[table], "/hit_ratio"), json!([1.0, 0.0]));
    }

    assert_eq!(servers[1].client().ask("flush_all"), "OK");
    let summary = top(&proxy, 60, || _ = get_all(&mut usual, users(60)));
    let ratios = servers.each_ref().map(|it| &row(&summary, "servers", &it.address())["hit_ratio"]);
    assert_eq!(ratios, [1.0, 0.0, 1.0]);
}

#[test]
fn a_client_that_writes_huge_values() {
    let servers = [Memcached::start()];
    let proxy = over(&servers, "");
    let (mut usual, mut culprit) = (client_at(2, proxy.port), client_at(3, proxy.port));
    users(20).for_each(|key| _ = usual.set(&key, [b'v'; 100]));
    let mut watch = Running::watch(&proxy, &["--min-size", "100KiB", "--json"]);
    let mut top = Running::start(&mut tool(&proxy, &["top", "--json"]));
    top.json();
    // Enough for `top` to be sampling when the two come.
    (0..10).for_each(|_| _ = get_all(&mut usual, (0..50).flat_map(|_| users(20))));
    assert_eq!(culprit.set("report:1", vec![b'v'; 500_000]), "STORED");
    assert!(culprit.set("report:2", vec![b'v'; 2_000_000]).contains("too large"));

    let expected = json!([
        ["report:1", 500_000, "set", "ok", address_of(&culprit)],
        ["report:2", 2_000_000, "set", "error", address_of(&culprit)],
    ]);
    let gist =
        |it: &Value| json!(["key", "size", "command", "result", "client"].map(|name| &it[name]));
    assert_eq!(json!([gist(&watch.json()), gist(&watch.json())]), expected);
    let mut largest = Vec::new();
    wait_until("top has listed both", || {
        largest.extend(top.json()["largest"].as_array().unwrap().iter().map(gist));
        expected.as_array().unwrap().iter().all(|it| largest.contains(it))
    });
}

#[test]
fn a_value_that_looks_stale() {
    let servers = [(); 2].map(|()| Memcached::start());
    let proxy = over(&servers, "replicas = 2\n");
    let mut client = proxy.client();
    client.set("price:7", "10");
    let report = inspect(&proxy, "price:7");
    assert_eq!(report["verdict"], "agree");
    // A script that goes round the proxy, and knows of one server.
    let second = servers.iter().find(|it| report["copies"][1]["server"] == it.address()).unwrap();
    second.client().set("price:7", "125");
    assert_eq!(client.get("price:7").as_deref(), Some("10"));

    let report = inspect(&proxy, "price:7");
    assert_eq!(report["verdict"], "differ");
    assert_eq!(each(&report["copies"], "/item/version"), json!([1, 2]));
    assert_eq!(each(&report["copies"], "/item/size"), json!([2, 3]));
    assert_eq!(each(&report["copies"], "/item/fetched"), json!([true, false]));
    let text = succeed(&mut tool(&proxy, &["inspect", "price:7"]));
    assert_says(&text, &["pool main -> ", &second.address(), "never", "The copies differ."]);
    client.ask("delete price:7");
    assert_eq!(inspect(&proxy, "price:7")["verdict"], "absent");
}
