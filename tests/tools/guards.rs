//! Who may use the tools, and `mask_keys`.

use serde_json::Value;

use crate::rig::*;
use crate::support::*;

const PATHS: [&str; 3] = ["/top", "/watch", "/inspect?key=k"];
const AS_TOOL: &str = "Sec-Shuntly-Tool: 1\r\n";

fn status(mut client: Client, path: &str, headers: &str) -> String {
    client.ask(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}"))[9..12].into()
}

#[test]
fn a_request_that_a_browser_could_send_is_refused() {
    let proxy = Proxy::start(EMBEDDED, "");
    let of_a_page = "Sec-Fetch-Site: same-origin\r\nShuntly-Tool: 1\r\nX-Requested-With: x\r\n";
    for path in PATHS {
        let answers =
            ["", of_a_page, AS_TOOL].map(|it| status(Client::connect(proxy.admin), path, it));
        assert_eq!(answers, ["403", "403", "200"], "{path}");
    }
    for path in ["/top?seconds=0", "/top?seconds=x", "/watch?client=me", "/inspect"] {
        assert_eq!(status(Client::connect(proxy.admin), path, AS_TOOL), "400", "{path}");
    }
}

#[test]
fn tools_allow_replaces_loopback_and_leaves_scrapes_alone() {
    let proxy = Proxy::start(&format!("tools_allow = [\"127.0.0.2\"]\n{EMBEDDED}"), "");
    for path in PATHS {
        let answers = [2, 3].map(|host| status(client_at(host, proxy.admin), path, AS_TOOL));
        assert_eq!(answers, ["200", "403"], "{path}");
    }
    assert_eq!(status(client_at(3, proxy.admin), "/metrics", ""), "200");
    let (has_succeeded, output) = finish(&mut tool(&proxy, &["inspect", "k"]));
    assert!(!has_succeeded && output.contains("127.0.0.1 is not in `tools_allow`"), "{output}");
}

#[test]
fn the_ninth_watcher_is_refused_until_one_leaves() {
    let proxy = Proxy::start(EMBEDDED, "");
    let mut watchers = Vec::from_iter((0..8).map(|_| Running::watch(&proxy, &[])));
    let top = || finish(&mut tool(&proxy, &["top", "--seconds", "1"]));
    assert_says(&top().1, &["running already"]);
    watchers.pop();
    wait_until("its place is free", || top().0);
}

#[test]
fn a_masked_key_is_shown_nowhere_and_has_one_name_everywhere() {
    let server = Memcached::start();
    let routes = r#"return route.rewrite { strip = "s:", prepend = "x:", route.select(function(req)
        if req.key:find("bad") then error(req.key) end
        return pools.main
    end) }"#;
    for (setting, start) in [("true", "#"), ("[\"s:\"]", "s:#")] {
        let (log, pool) =
            ("[log]\nformat = \"json\"\nslow = \"0s\"\n", pool("main", &[server.address()]));
        let proxy = Proxy::start(&format!("mask_keys = {setting}\n{pool}{log}"), routes);
        let (mut watch, mut client) = (Running::watch(&proxy, &["--json"]), proxy.client());
        let mut guess = Running::watch(&proxy, &["--json", "--prefix", "s:S"]);
        client.set("s:SECRET", "v");
        client.ask("get s:SECRET-bad");
        let (lines, report) = ([watch.json(), watch.json()], inspect(&proxy, "s:SECRET"));
        let name = report["key"].as_str().unwrap();
        assert!(name.starts_with(start) && name.len() == start.len() + 12, "{name}");
        assert_eq!(report["verdict"], "agree");

        let mut followed = Running::watch(&proxy, &["--json", "--prefix", name]);
        let mut status = Value::Null;
        let mut round = || _ = get_all(&mut client, vec!["s:SECRET".into(); 1000]);
        let summary = top(&proxy, 1000, &mut round);
        wait_until("it is hot", || {
            round();
            status = serde_json::from_str(&proxy.http("/status").1).unwrap();
            status["hot_keys"][0].is_object()
        });
        let (hot, logged) = (&status["hot_keys"][0], slow_log(&proxy));
        let names = [&lines[0], &followed.json(), hot, &logged[0], &summary["largest"][0]];
        assert_eq!(
            (names.map(|it| it["key"].clone()), &summary["keys"][0]["name"]),
            ([name; 5].map(Value::from), &report["key"])
        );
        assert_eq!([&status["keys_masked"], &hot["masked"]], [true, true]);
        assert_eq!(hot["listener"], status["listeners"][0]["name"]);

        let explained = ["s:SECRET", "s:SECRET-bad"]
            .map(|key| proxy.http(&format!("/explain?key={key}")).1)
            .concat();
        assert!(!explained.contains(name), "a stranger could test guesses: {explained}");
        let failed = inspect(&proxy, "s:SECRET-bad");
        let all = format!("{lines:?}{report}{failed}{summary}{status}{explained}{}", proxy.log());
        assert!(!all.contains("SECRET"), "{all}");
        assert_says(&proxy.log(), &["routes.lua:2: `mask_keys` hides the cause"]);

        // The filter that spells the key out has had nothing, and works once the mask is off.
        proxy.write("shuntly.toml", &format!("routes = \"routes.lua\"\n{pool}{log}"));
        wait_until("it has reloaded", || proxy.metric("shuntly_reloads_total") > 0.0);
        client.get("s:Seen");
        assert_eq!(guess.json()["key"], "s:Seen");
    }
}

#[test]
fn a_wrong_mask_is_refused_with_the_right_forms() {
    for setting in ["\"session:\"", "[1]"] {
        let config = format!("mask_keys = {setting}\n{EMBEDDED}");
        assert_says(
            &among(&[("s.toml", &config)], &["check", "s.toml"]).1,
            &["s.toml:1: ", "a list of prefixes"],
        );
    }
}
