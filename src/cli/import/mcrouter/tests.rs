use serde_json::{Value, json};

use super::*;

fn pools() -> Value {
    json!({
        "a": { "servers": ["a:1", "a:2", "a:3"] },
        "b": { "servers": ["b:1"] },
        "c": { "servers": ["c:1"], "keep_routing_prefix": true },
    })
}

fn convert(config: &Value) -> Result<Imported, String> {
    import(config.to_string().as_bytes(), &Arguments::default())
}

fn routed(route: Value) -> Imported {
    convert(&json!({ "pools": pools(), "route": route })).unwrap()
}

/// On one line, without comments.
fn code(text: &str, mark: &str) -> String {
    let lines = text.lines().filter(|line| !line.starts_with(mark));
    Vec::from_iter(lines.flat_map(str::split_whitespace)).join(" ").replace(", }", " }")
}

fn table(imported: &Imported) -> toml::Value {
    imported.toml.parse::<toml::Table>().unwrap()["pools"].clone()
}

#[test]
fn each_handle_has_its_plain_form() {
    let two = json!(["PoolRoute|a", "PoolRoute|b"]);
    let over = |kind: &str| json!({ "type": kind, "children": two });
    for (route, expected) in [
        (json!("NullRoute"), "= route.miss() }"),
        (over("AllSyncRoute"), "route.replicate { pools.a, pools.b }"),
        (over("AllFastestRoute"), "route.replicate { pools.a, pools.b }"),
        (over("AllMajorityRoute"), "route.replicate { pools.a, pools.b, min_writes = 2 }"),
        (over("AllInitialRoute"), "route.broadcast { pools.a, pools.b }"),
        (over("AllAsyncRoute"), "route.broadcast { route.miss(), pools.a, pools.b }"),
        (over("RandomRoute"), "route.replicate { pools.a, pools.b, repair = true }"),
        (over("LatestRoute"), "route.replicate { pools.a, pools.b, repair = true }"),
        (over("MissFailoverRoute"), "route.failover { pools.a, pools.b, on_miss = true }"),
        (over("HashRoute"), r#"route.hash { pools.a, pools.b, placement = "mcrouter-ch3" }"#),
        (json!("FailoverRoute|Pool|a"), "route.failover { pools.a_1, pools.a_2, pools.a_3 }"),
        (
            json!({ "type": "FailoverWithExptimeRoute", "normal": two[0], "failover": two[1], "failover_errors": ["tko"] }),
            r#"route.failover { pools.a, route.ttl { pools.b, max = "60s" }, only_if_down = true }"#,
        ),
        (
            json!({ "type": "WarmUpRoute", "cold": two[0], "warm": two[1] }),
            "route.warm { pools.a, from = pools.b }",
        ),
        (
            json!({ "type": "PrefixSelectorRoute", "policies": { "x:": two[0], "end": "NullRoute" }, "wildcard": "ErrorRoute|no" }),
            r#"route.prefix({ ["end"] = route.miss(), ["x:"] = pools.a }, route.reject("no"))"#,
        ),
        (
            json!({ "type": "PrefixSelectorRoute", "policies": { "x": "PoolRoute|c" }, "wildcard": two[1] }),
            "route.prefix({ x = pools.c }, route.rewrite { pools.b, strip_routing_prefix = true }, { skip_routing_prefix = true })",
        ),
        (
            json!({ "type": "PrefixPolicyRoute", "operation_policies": { "get": two[0], "set": two[1] } }),
            "route.command({ get = pools.a, set = pools.b })",
        ),
        (
            json!({ "type": "ModifyKeyRoute", "target": "PoolRoute|c", "set_routing_prefix": "x/y", "ensure_key_prefix": "p:" }),
            r#"route.rewrite { pools.c, strip = "p:", prepend = "/x/y/p:" }"#,
        ),
        (
            json!({ "type": "PoolRoute", "pool": "a", "shadows": [{ "target": two[1], "index_range": [1, 9], "key_fraction_range": [0.1, 0.4] }] }),
            "route.shadow { pools.a, pools.b, percent = 20 }",
        ),
    ] {
        let lua = code(&routed(route).lua, "--");
        assert!(lua.contains(expected), "{expected}\n{lua}");
    }
}

#[test]
fn writing_to_all_and_reading_from_one_is_replication() {
    let selector = |all: &str, get: Value| {
        routed(
            json!({ "type": "OperationSelectorRoute", "operation_policies": { "set": all, "delete": all, "get": get } }),
        )
    };
    for reader in [
        "LatestRoute|Pool|a",
        "RandomRoute|Pool|a",
        "FailoverRoute|Pool|a",
        "MissFailoverRoute|Pool|a",
        "PoolRoute|a",
    ] {
        let imported = selector("AllFastestRoute|Pool|a", json!(reader));
        assert!(
            code(&imported.lua, "--")
                .starts_with(r#"return route.routing_prefix({ ["/././"] = pools.a }"#)
        );
        let pool = &table(&imported)["a"];
        assert_eq!(pool["replicas"].as_integer(), Some(3));
        assert_eq!(pool.get("repair").is_some(), reader.starts_with("Miss"));
    }
    let single = selector("AllSyncRoute|Pool|b", json!("LatestRoute|Pool|b"));
    assert!(!single.lua.contains("route.command"), "{}", single.lua);
    let split = selector("PoolRoute|a", json!("LatestRoute|Pool|a"));
    assert!(table(&split)["a_replicated"].get("repair").is_none(), "{}", split.toml);
    let mixed = routed(
        json!({ "type": "PrefixSelectorRoute", "wildcard": "PoolRoute|c", "policies": {
        "x": { "type": "OperationSelectorRoute", "default_policy": "PoolRoute|c", "operation_policies": { "get": "LatestRoute|Pool|a" } },
    } }),
    );
    assert!(mixed.lua.contains("pools.a, strip_routing_prefix = true"), "{}", mixed.lua);
    let many = Vec::from_iter((1..=9).map(|port| format!("a:{port}")));
    let imported =
        convert(&json!({ "pools": { "a": { "servers": many } }, "route": "AllSyncRoute|Pool|a" }))
            .unwrap();
    assert!(code(&imported.lua, "--").contains("route.replicate { pools.a_1, pools.a_2,"));

    let local = routed(json!({
        "type": "OperationSelectorRoute",
        "default_policy": { "type": "AllSyncRoute", "children": ["PoolRoute|a", "PoolRoute|b"] },
        "operation_policies": { "get": "PoolRoute|b", "incr": "NullRoute" },
    }));
    let lua = code(&local.lua, "--");
    assert!(
        lua.contains("route.replicate { pools.b, pools.a }")
            && lua.contains("{ incr = route.miss() }"),
        "{lua}"
    );
}

#[test]
fn a_child_that_never_confirms_a_write_is_no_replica() {
    let far = json!("AllAsyncRoute|PoolRoute|b");
    let behind = json!({ "type": "OperationSelectorRoute", "default_policy": "PoolRoute|b", "operation_policies": { "set": far } });
    for (children, expected) in [
        (json!(["PoolRoute|a", far]), "route.broadcast { pools.a, pools.b }"),
        (json!([far, "Pool|a"]), "route.broadcast { pools.a, pools.b }"),
        (json!(["NullRoute", "PoolRoute|a"]), "route.broadcast { pools.a, route.miss() }"),
        (json!([behind, "PoolRoute|a"]), "route.broadcast { pools.a, b_by_command }"),
    ] {
        let all = json!({ "type": "AllSyncRoute", "children": children });
        let lua = code(&routed(all).lua, "--");
        assert!(lua.contains(expected) && !lua.contains("replicate"), "{expected}\n{lua}");
    }
}

#[test]
fn copies_are_recognised_behind_a_cap_or_in_groups() {
    let over = |kind: &str, children: Value| json!({ "type": kind, "children": children });
    let selector = |set: Value, get: Value, rest: &str| {
        routed(
            json!({ "type": "OperationSelectorRoute", "default_policy": rest, "operation_policies": { "set": set, "get": get } }),
        )
    };
    let grouped = selector(
        over("AllSyncRoute", json!(["PoolRoute|b", "AllSyncRoute|Pool|a"])),
        over("FailoverRoute", json!(["LatestRoute|Pool|a", "PoolRoute|b"])),
        "PoolRoute|a",
    );
    let lua = code(&grouped.lua, "--");
    assert!(lua.starts_with("local main = route.replicate { pools.a, pools.b } return"), "{lua}");
    assert_eq!(table(&grouped)["a"]["replicas"].as_integer(), Some(3));

    let near = json!({ "type": "ModifyExptimeRoute", "target": "PoolRoute|b", "exptime": 9, "action": "min" });
    let capped = selector(
        over("AllSyncRoute", json!(["PoolRoute|a", near])),
        over("MissFailoverRoute", json!(["PoolRoute|b", "PoolRoute|a"])),
        "PoolRoute|a",
    );
    let expected = r#"local main = route.replicate { route.ttl { pools.b, max = "9s" }, pools.a, repair = true } return"#;
    assert!(code(&capped.lua, "--").starts_with(expected), "{}", capped.lua);
    let moves_decider = |it: &Imported| it.notes.concat().contains("list a shared one first");
    assert!(moves_decider(&capped) && !moves_decider(&grouped));
}

#[test]
fn a_second_meaning_of_a_name_is_noted() {
    let handle = |pool: &str| json!({ "name": "n", "type": "PoolRoute", "pool": pool });
    let imported = convert(&json!({
        "pools": pools(),
        "named_handles": [handle("a"), handle("b")],
        "route": { "type": "FailoverRoute", "children": [
            handle("a"),
            handle("c"),
            { "type": "Pool", "name": "b" },
            { "type": "PoolRoute", "pool": { "name": "b", "servers": ["other:1"] } },
        ] },
    }));
    let notes = imported.unwrap().notes;
    let repeats = notes.iter().filter(|it| it.contains("keeps its first meaning"));
    assert_eq!(
        Vec::from_iter(repeats.filter_map(|it| it.split(':').next())),
        ["$.named_handles[1]", "$.route.children[1]", "$.route.children[3].pool"]
    );
}

#[test]
fn pools_keep_their_servers_weights_and_security() {
    let text = r#"/* a comment */ {
        "pools": {
            "base": { "server_timeout": 250, "use_ssl": true, },  // and another
            "p": { "inherit": "base", "weights": [1, 0.25], "hash": "Crc32",
                   "servers": ["[::1]:1:ascii:ssl", "h:2:ascii:plain:notcompressed", "unix:/s:ascii:plain",] },
        },
        "named_handles": { "main": { "name": "main", "type": "PoolRoute", "pool": "p", "hash": { "salt": "s" } } },
        "routes": { "/r/c/": "main" },
    }"#;
    let imported = import(format!("\u{FEFF}{text}").as_bytes(), &Arguments::default()).unwrap();
    let expected = toml::toml! {
        [p]
        servers = [
            { address = "[::1]:1", weight = 1.0 },
            { address = "h:2", weight = 0.25, tls = false },
            { address = "unix:/s", weight = 0.5, tls = false },
        ]
        placement = "mcrouter-ch3"
        placement_variant = "stripped-keys"
        salt = "s"
        timeout = "250ms"
        tls = {}
    };
    assert_eq!(table(&imported), expected.into());
}

#[test]
fn a_repeated_handle_is_written_once_and_every_note_is_a_comment() {
    let gutter = json!({ "type": "FailoverRoute", "children": ["PoolRoute|a", "PoolRoute|b"], "failover_limit": {} });
    let imported = convert(&json!({
        "pools": pools(),
        "colour": 1,
        "named_handles": [{ "name": "idle", "type": "NullRoute" }],
        "routes": [{ "aliases": ["/x/y/", "/x/z/"], "route": gutter }, { "aliases": ["/w/y/"], "route": gutter }],
    }));
    let Imported { toml, lua, notes } = imported.unwrap();
    assert_eq!(lua.matches("= route.failover").count(), 1, "{lua}");
    assert!(lua.contains(r#"{ default = "/x/y/" }"#), "{lua}");
    for path in [
        "$.colour",
        "$.pools.c",
        "$.named_handles[0]",
        "$.routes",
        "$.routes[0].route.failover_limit",
    ] {
        assert!(
            notes.iter().any(|note| note.starts_with(&format!("{path}: "))),
            "{path}: {notes:#?}"
        );
    }
    for note in notes {
        assert!(
            toml.contains(&comment("#", &note)) || lua.contains(&comment("--", &note)),
            "{note}"
        );
    }
}

#[test]
fn what_cannot_be_carried_over_is_an_error_with_its_path() {
    let pool = |settings: Value| json!({ "pools": { "p": settings }, "route": "PoolRoute|p" });
    let route = |route: Value| json!({ "pools": pools(), "route": route });
    for (config, start, part) in [
        (json!({ "macros": { "m": 1 } }), "$.macros:", "get __mcrouter__.preprocessed_config"),
        (json!({ "pools": "@import(p.json)" }), "$.pools:", "preprocessed_config"),
        (pool(json!({ "servers": ["%host%:1"] })), "$.pools.p.servers[0]:", "preprocessed_config"),
        (pool(json!({ "servers": ["a:1", "a:2:caret"] })), "$.pools.p.servers[1]:", "caret"),
        (pool(json!({ "servers": ["a"] })), "$.pools.p.servers[0]:", "not an address"),
        (pool(json!({ "inherit": "p" })), "$.pools.p:", "inherits from itself"),
        (
            pool(json!({ "servers": [{ "type": "PoolRoute", "pool": "p" }] })),
            "$.pools.p",
            "contains itself",
        ),
        (route(json!("PoolRoute|z")), "$.route:", "no pool \"z\""),
        (route(json!("Pool|a")), "$.route:", "list of 3"),
        (
            route(json!({ "type": "AllSyncRoute", "children": [{ "type": "MigrateRoute" }] })),
            "$.route.children[0]:",
            "MigrateRoute",
        ),
        (
            route(json!({ "type": "PoolRoute", "pool": "a", "hash": "Rendezvous" })),
            "$.route.hash:",
            "Rendezvous",
        ),
        (
            route(json!({ "type": "PoolRoute", "pool": "a", "shard_splits": {} })),
            "$.route.shard_splits:",
            "cannot",
        ),
        (
            route(json!({ "type": "ModifyKeyRoute", "set_key_suffix": "x" })),
            "$.route.set_key_suffix:",
            "cannot",
        ),
        (
            json!({ "pools": pools(), "routes": { "/a/": "PoolRoute|a" } }),
            "$.routes[\"/a/\"]:",
            "/region/cluster/",
        ),
        (json!([]), "$:", "object"),
    ] {
        let error = convert(&config).unwrap_err();
        assert!(error.starts_with(start) && error.contains(part), "{config}: {error}");
    }
}

#[test]
fn depth_and_size_are_bounded() {
    let chain = |each: &dyn Fn(String) -> Value| {
        let mut handles = serde_json::Map::from_iter(
            (1..200).map(|it| (format!("h{it}"), each(format!("h{}", it - 1)))),
        );
        handles.insert("h0".into(), json!("PoolRoute|a"));
        let named = |top: &str| {
            convert(
                &json!({ "pools": pools(), "named_handles": handles, "route": ["AllSyncRoute|".to_owned() + top] }),
            )
        };
        [named("h199").unwrap_err(), named("h20").err().unwrap_or_default()]
    };
    assert!(chain(&|below| json!([below, below]))[1].contains("more than 4096"));
    assert!(chain(&|below| json!(format!("AllAsyncRoute|{below}")))[0].contains("nested"));
    let deep = json!({ "pools": pools(), "route": "AllSyncRoute|".repeat(10_000) + "Pool|a" });
    assert!(convert(&deep).unwrap_err().contains("nested"));
    assert!(import(&[b'['; 100_000], &Arguments::default()).unwrap_err().contains("recursion"));
    // More routes than Lua has locals.
    let warm = |it| json!({ "type": "WarmUpRoute", "cold": "PoolRoute|a", "warm": format!("ErrorRoute|{it}") });
    let policies = serde_json::Map::from_iter((0..300).map(|it| (format!("p{it}"), warm(it))));
    assert!(
        routed(json!({ "type": "PrefixSelectorRoute", "policies": policies }))
            .lua
            .contains("local routes")
    );
}

#[test]
fn the_user_s_text_stays_text() {
    for text in [
        "\"]\nx = 1 --",
        "]] error() --[[",
        "${HOME}\\",
        "\r\u{7f}\0\u{2028}",
        "end",
        "pools",
        "1é",
        "",
    ] {
        let imported = convert(&json!({
            "pools": { text: { "servers": ["a:1", "a:2"], text: 1 } },
            "route": { "type": "PrefixSelectorRoute", "name": text, text: 1, "wildcard": format!("ErrorRoute|{text}"),
                "policies": { text: { "type": "PoolRoute", "pool": text, "hash": { "salt": format!("s{text}") } } } },
        }));
        let Imported { toml, lua, notes } = imported.unwrap();
        let config = Config::load(
            &Flags { config: Some(TOML.into()), ..Flags::default() },
            &Sources::of([(TOML, &toml), (LUA, &lua)]),
        );
        assert_eq!(config.unwrap().pools[0].placement.salt, Some(format!("s{text}")));
        assert!(code(&lua, "--").starts_with("local "), "{lua}");
        assert!(!notes.concat().contains(char::is_control), "{notes:?}");
    }
}
