//! What `shuntly diff` says of routes.

use crate::rig::*;

const POOLS: &str = "pools.a.servers = [\"a:1\", \"a:2\"]\npools.b.servers = [\"b:1\"]\npools.twin.servers = [\"b:1\"]\n";

/// The lines about routes. Each side is a script and more settings.
fn diff(old: (&str, &str), new: (&str, &str), flags: &[&str]) -> String {
    let config = |file, more| format!("routes = \"{file}\"\n{POOLS}{more}");
    let (old_lua, new_lua) = (format!("return {}", old.0), format!("return {}", new.0));
    let files = [
        ("old.toml", &*config("old.lua", old.1)),
        ("new.toml", &config("new.lua", new.1)),
        ("old.lua", &old_lua),
        ("new.lua", &new_lua),
        ("keys", "u:eu:1\r\nu:us:1\n\nu:us:2\nu:us:3"),
    ];
    let (has_succeeded, output) =
        among(&files, &[&["diff", "old.toml", "new.toml"], flags].concat());
    assert!(has_succeeded, "{output}");
    output.split_inclusive('\n').skip_while(|line| !line.starts_with("routes: ")).collect()
}

fn of_scripts(old: &str, new: &str) -> String {
    diff((old, ""), (new, ""), &[])
}

#[test]
fn keys_that_change_pool_or_name_move() {
    assert_eq!(
        of_scripts("pools.a", "pools.b"),
        "routes: all keys: 100.0% move\n  - pool a\n  + pool b\n"
    );
    assert_says(
        &of_scripts("pools.a", "route.rewrite { pools.a, prepend = 'v2:' }"),
        &["all keys: 100.0% move"],
    );
    let halved = of_scripts("pools.a", "route.hash { pools.a, pools.b }");
    let share: f64 = halved.split([' ', '%']).nth(3).unwrap().parse().unwrap();
    assert!((45.0..55.0).contains(&share), "{halved}");
}

#[test]
fn so_do_those_put_in_a_namespace_or_taken_from_a_pool_with_no_members_yet() {
    assert_says(&of_scripts("pools.a", "route.namespace { pools.a }"), &["all keys: 100.0% move"]);
    let found = "pools.x.discover = 'dns+x:1'\npools.y.discover = 'dns+y:1'";
    for new in ["pools.y", "route.rewrite { pools.x, prepend = 'v2:' }"] {
        let [old, new] = ["pools.x", new].map(|it| format!("route.failover {{ {it}, pools.b }}"));
        assert_says(&diff((&old, found), (&new, found), &[]), &["all keys: 100.0% move"]);
    }
}

#[test]
fn a_new_path_to_the_same_place_is_shown_and_moves_nothing() {
    let guarded = of_scripts("pools.a", "route.failover { pools.a, pools.b }");
    assert_says(&guarded, &["all keys: 0.0% move", "+ failover > pool a > pool b"]);
    assert_says(&of_scripts("pools.b", "pools.twin"), &["all keys: 0.0% move"]);
    assert_eq!(
        of_scripts("pools.a", "pools.a -- a note"),
        "routes: every sample key keeps its path\n"
    );
}

#[test]
fn only_the_prefix_that_changed_is_named_however_deep_it_lies() {
    let by_prefix =
        |pool| format!("route.prefix({{ ['s:'] = pools.{pool}, ['u:'] = pools.b }}, pools.a)");
    let output = of_scripts(&by_prefix("a"), &by_prefix("b"));
    assert!(
        output.starts_with("routes: keys that start with \"s:\": 100.0% move\n")
            && output.lines().count() == 3,
        "{output}"
    );
    let nested = |pool| {
        format!(
            "route.prefix({{ ['x/'] = route.rewrite {{ {}, strip = 'x/' }} }}, pools.a)",
            by_prefix(pool)
        )
    };
    assert_says(&of_scripts(&nested("a"), &nested("b")), &["start with \"x/s:\": 100.0% move"]);
}

#[test]
fn commands_and_listeners_are_told_apart() {
    let writes = of_scripts("pools.a", "route.command({ set = pools.b }, pools.a)");
    assert_says(&writes, &["all keys, for set: 100.0% move", "all keys, for get: 0.0% move"]);
    let listen =
        |more| format!("listen = [{{ address = 'unix:1' }}, {{ address = 'unix:2'{more} }}]");
    let tied = diff(("pools.a", &listen("")), ("pools.a", &listen(", pool = 'b'")), &[]);
    assert_says(&tied, &["for get on unix:2: 100.0% move"]);
    assert!(!tied.contains("on unix:1: 100"), "{tied}");
}

#[test]
fn a_function_is_judged_by_real_keys() {
    let select =
        "route.select(function(req) return req.key:find(':eu:') and pools.b or pools.a end)";
    let output = diff(("pools.a", ""), (select, ""), &["--keys", "keys"]);
    assert_says(
        &output,
        &["give real ones with --keys", "the given keys (4): 25.0% move", "+ select > pool b"],
    );
    let custom = of_scripts("pools.a", "route.custom(function() return pools.b end)");
    assert_says(&custom, &["a function decides 100.0%"]);
}
