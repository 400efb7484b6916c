//! The admin port as an HTTP server, and its JSON.

use std::io::{Read, Write};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Client, Memcached, Proxy, SHUNTLY, Signal, wait_until};
use crate::{EMBEDDED, hammer, json, two_pools, two_pools_config};

/// What the admin port answers before it closes, which it may do before it has read everything.
fn exchange(proxy: &Proxy, request: &str) -> String {
    let (mut client, mut answer) = (Client::connect(proxy.admin), Vec::new());
    let _ = client.0.get_mut().write_all(request.as_bytes());
    let _ = client.0.read_to_end(&mut answer);
    String::from_utf8(answer).unwrap()
}

#[test]
fn only_reads_are_served() {
    let proxy = Proxy::start(EMBEDDED, "");
    for method in ["POST", "PUT", "DELETE", "PATCH", "OPTIONS"] {
        let answer = exchange(&proxy, &format!("{method} /status HTTP/1.0\r\n\r\n"));
        assert!(
            answer.starts_with("HTTP/1.0 405") && answer.contains("allow: GET, HEAD"),
            "{answer}"
        );
    }
    let head = exchange(&proxy, "HEAD / HTTP/1.0\r\n\r\n");
    assert!(head.starts_with("HTTP/1.0 200") && head.ends_with("\r\n\r\n"), "{head}");
    assert!(head.contains("content-security-policy: default-src 'none'"), "{head}");
    assert_eq!(proxy.http("/../shuntly.toml").0, 404);
}

#[test]
fn readiness_fails_during_a_shutdown_and_health_does_not() {
    let proxy = Proxy::start(&format!("{EMBEDDED}[shutdown]\ndelay = \"60s\"\n"), "");
    assert_eq!((proxy.http("/readyz").0, proxy.http("/healthz").0), (200, 200));
    proxy.process.signal(Signal::TERM);
    wait_until("it is not ready", || proxy.http("/readyz").0 == 503);
    assert_eq!(proxy.http("/healthz").0, 200);
    assert_eq!(json(&proxy, "/status")["ready"], false);
}

#[test]
fn stalled_and_garbled_clients_shut_out_no_health_check() {
    let proxy = Proxy::start(EMBEDDED, "");
    let mut stalled = Vec::from_iter((0..100).map(|_| Client::connect(proxy.admin)));
    stalled.last_mut().unwrap().send("GET /metrics HTTP/1.1\r\nHost:");
    assert_eq!(proxy.http("/healthz").0, 200);
    assert!(proxy.metric("process_open_fds") < 100.0);
    assert!(exchange(&proxy, "get key\r\n").starts_with("HTTP/1.1 400"));
    let endless = format!("GET / HTTP/1.0\r\nCookie: {}\r\n\r\n", "c".repeat(100_000));
    assert!(!exchange(&proxy, &endless).contains("200 OK"));
    // Returns only once the header deadline has closed the connection.
    assert!(!String::from_utf8(stalled.pop().unwrap().rest()).unwrap().contains("200 OK"));
}

#[test]
fn status_counts_the_requests_of_routes_pools_and_servers() {
    let server = Memcached::start();
    let proxy = two_pools(&[&server]);
    let mut client = proxy.client();
    client.set("near:a", "v");
    client.expect("get near:a near:b far\r\n", "VALUE near:a 0 1\r\nv\r\nEND\r\n");
    let status = json(&proxy, "/status");
    let (routes, pools) = (&status["routes"], &status["pools"]);
    let counts = [routes, &routes["children"][0], &routes["children"][1]].map(|it| &it["requests"]);
    assert_eq!(counts, [4, 3, 1]);
    assert_eq!([&pools[0]["name"], &pools[0]["servers"][0]["zone"]], ["main", "east"]);
    assert_eq!(pools[0]["servers"][0]["address"], server.address());
    let near = &pools[1];
    assert_eq!(
        [&near["store"]["items"], &near["requests"]["hit"], &near["requests"]["miss"]],
        [1, 1, 1]
    );
    assert_eq!((&status["connections"], &status["config"]["error"]), (&json!(1), &Value::Null));
}

#[test]
fn hot_keys_are_ranked_bounded_and_can_be_switched_off() {
    let proxy = Proxy::start(EMBEDDED, "");
    let mut client = proxy.client();
    wait_until("the list is full, with the hottest first", || {
        (0..20).for_each(|n| hammer(&mut client, format!("warm{n}").as_bytes()));
        (0..5).for_each(|_| hammer(&mut client, b"hot\xff"));
        let keys = json(&proxy, "/status")["hot_keys"].take();
        assert!(keys.as_array().unwrap().len() <= 10);
        keys[0]["key"] == r"hot\xff" && keys[9].is_object()
    });
    let private = Proxy::start(&format!("hot_keys = false\n{EMBEDDED}"), "");
    hammer(&mut private.client(), b"hot");
    assert_eq!(json(&private, "/status").get("hot_keys"), Some(&Value::Null));
}

#[test]
fn explain_agrees_with_the_command_line_and_with_where_keys_go() {
    let servers = [Memcached::start(), Memcached::start()];
    let proxy = two_pools(&[&servers[0], &servers[1]]);
    for key in ["a", "b", "c", "d", "e", "f"] {
        let mut served = json(&proxy, &format!("/explain?key={key}&command=set"));
        proxy.client().set(key, "v");
        let home = servers.iter().find(|server| server.client().get(key).is_some()).unwrap();
        assert_eq!(served["servers"], json!([home.address()]));
        let mut command = Command::new(SHUNTLY);
        command.arg("explain").arg(proxy.path("shuntly.toml")).args([
            "--command",
            "set",
            "--json",
            key,
        ]);
        served.as_object_mut().unwrap().remove("text").unwrap();
        assert_eq!(
            served,
            serde_json::from_slice::<Value>(&command.output().unwrap().stdout).unwrap()
        );
    }
    assert_eq!(proxy.metric("shuntly_server_requests_total"), 6.0);
    assert_eq!(json(&proxy, "/status")["routes"]["requests"], 6);
}

#[test]
fn explain_takes_any_bytes_and_names_mistakes() {
    let proxy = Proxy::start(EMBEDDED, "");
    assert_eq!(json(&proxy, "/explain?command=&key=%ff%00+%2B%26=%zz")["key"], r"\xff\x00 +&=%zz");
    for (query, cause) in [
        ("", "give a key"),
        ("key=", "give a key"),
        ("key=k&command=gte", "no command \"gte\""),
        ("key=k&listener=nope", "no listener \"nope\""),
    ] {
        let (code, body) = proxy.http(&format!("/explain?{query}"));
        assert!(code == 400 && body.contains(cause), "{query}: {code} {body}");
    }
}

#[test]
fn explain_runs_a_function_within_its_budget() {
    let routes = r#"return route.select(function(req)
      while req.key == "loop" do end
      return pools.main
    end)"#;
    let proxy = Proxy::start(EMBEDDED, routes);
    assert_eq!(json(&proxy, "/explain?key=loop")["pool"], Value::Null);
    assert_eq!(json(&proxy, "/explain?key=k")["pool"], "main");
    // No request failed, so no alert should fire.
    assert_eq!(proxy.metric("shuntly_lua_errors_total"), 0.0);
}

#[test]
fn each_route_counts_a_request_once_through_an_outage() {
    let mut server = Memcached::start();
    let routes = r#"local capped = route.ttl { pools.main, max = "1h" }
        return route.prefix({ k = route.failover { capped, pools.near } }, route.miss())"#;
    let proxy = Proxy::start(&two_pools_config(&[&server]), routes);
    let counts = || {
        let root = &json(&proxy, "/status")["routes"];
        let failover = &root["children"][0];
        let (capped, spare) = (&failover["children"][0], &failover["children"][1]);
        [root, failover, capped, &capped["children"][0], spare].map(|it| it["requests"].clone())
    };
    let mut client = proxy.client();
    client.get("k");
    assert_eq!(counts(), [1, 1, 1, 1, 0]);
    server.process.kill();
    // The first fails on the plain path, and the others find the server down.
    (0..5).for_each(|_| assert_eq!(client.get("k"), None));
    assert_eq!(counts(), [6, 6, 6, 6, 5]);
}
