//! `shuntly check`, `explain` and `test` on route scripts, and the examples in `scripts/`.

use std::path::Path;
use std::process::Command;

use crate::support::SHUNTLY;

const CONFIG: &str = r#"
routes = "routes.lua"
zone = "west"
pools.main = { servers = ["m1:11211", "m2:11211", "m3:11211"], replicas = 2 }
pools.east = { servers = ["e1:11211"], zone = "east" }
pools.west = { servers = ["w1:11211"], zone = "west" }
"#;

/// Whether it succeeded, and all that it printed.
fn shuntly(files: &[(&str, &str)], arguments: &[&str]) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("lib")).unwrap();
    for (name, text) in [("shuntly.toml", CONFIG)].iter().chain(files) {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(SHUNTLY);
    command.args([arguments[0], "shuntly.toml"]).args(&arguments[1..]).current_dir(&folder);
    let output = command.output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_load_error_gives_the_file_the_line_and_a_suggestion() {
    let cases = [
        ("return pools.mian", "did you mean `main`?"),
        ("return route.failovr { pools.main }", "did you mean `failover`?"),
        ("return route.failover { pools.main, on_mis = true }", "did you mean `on_miss`?"),
        ("return route.hash { pools.main, placement = 'ketma' }", "did you mean `ketama`?"),
        ("return route.hash { pools.main, hash = 'md`5' }", "value `md`5`; did you mean `md5`?"),
        ("return route.command({ raed = pools.main })", "did you mean `read`?"),
        ("return route.listener({ batch = pools.main })", "there is no listener"),
        ("return route.failover { pools.main, nil, pools.east }", "item 2 must be a route"),
        ("return route.failover(pools.main, pools.east)", "takes one table"),
        ("return route.replicate { pools.main, min_writes = 2 }", "`min_writes` must be"),
        ("return route.ttl { pools.main, max = 'soon' }", "`max`"),
        ("return route.warm { pools.main }", "`from` must be a route"),
        ("return route.select(pools.main)", "takes a function"),
        (
            "local r = pools.main for _ = 1, 40 do r = route.failover { r } end return r",
            "nested more than 32",
        ),
        ("local t = {} t[1] = t return route.failover(t)", "item 1 must be a route"),
        ("local r = pools.main", "the script returned nil"),
        ("return return", "near 'return'"),
        ("return io.open('routes.lua')", "io"),
        ("return require '../routes'", "not a module name"),
        ("return require 'routes'", "cycle"),
    ];
    for (line, cause) in cases {
        let (ok, said) = shuntly(&[("routes.lua", &format!("-- routes\n\n{line}\n"))], &["check"]);
        assert!(!ok && said.contains("routes.lua:3: ") && said.contains(cause), "{line}: {said}");
    }
    let (ok, said) = shuntly(&[("routes.lua", "\x1bLuaT")], &["check"]);
    assert!(!ok && said.contains("routes.lua:1: attempt to load a binary chunk"), "{said}");
}

#[test]
fn require_loads_from_the_scripts_folder() {
    let script = ("routes.lua", "return require 'lib.zones'");
    assert!(shuntly(&[script, ("lib/zones.lua", "return pools.east")], &["check"]).0);
    let (ok, said) = shuntly(&[script, ("lib/zones.lua", "\nreturn pools.est")], &["check"]);
    assert!(!ok && said.contains("lib/zones.lua:2: "), "{said}");
}

#[test]
fn explain_shows_the_whole_path_for_each_command() {
    let lua = r#"
        local zones = route.replicate { pools.east, pools.west }
        return route.prefix({ ["s:"] = route.rewrite { route.select(function() return zones end), strip = "s:" } },
          route.failover { pools.main, route.ttl { pools.east, max = "60s" } })"#;
    let explain =
        |arguments: &[&str]| shuntly(&[("routes.lua", lua)], &[&["explain"], arguments].concat()).1;
    let json = |arguments: &[&str]| -> serde_json::Value {
        serde_json::from_str(&explain(&[&["--json"], arguments].concat())).unwrap()
    };
    let expected = r#"s:1
  prefix "s:"
    rewrite strip="s:" prepend="" as 1
      select routes.lua:3
        replicate min_writes=1 (first copy up)
          pool west -> w1:11211
          pool east -> e1:11211
"#;
    assert_eq!(explain(&["s:1"]), expected);
    assert_eq!(
        json(&["--command", "incr", "s:1"])["servers"],
        serde_json::json!(["e1:11211", "w1:11211"])
    );
    let other = json(&["k"]);
    assert_eq!((other["key"].as_str(), other["pool"].as_str()), (Some("k"), Some("main")));
    assert_eq!(
        other["path"],
        serde_json::json!([
            "prefix otherwise",
            "failover",
            "pool main",
            "ttl max=60s",
            "pool east"
        ])
    );
    assert_eq!(other["servers"].as_array().unwrap()[2..], ["e1:11211"]);
}

#[test]
fn test_reports_each_case_and_fails_if_one_does() {
    let cases = r#"
        test("one server down", function(t)
          t:set("k", "1")
          t:down("m1:11211")
          t:expect(t:get("k"), "1")
          t:expect(t:send { command = "incr", key = "k", delta = 2 }.value, "3")
        end)
        test("pools start empty", function(t) t:expect(t:get("k"), nil) end)
        test("wrong", function(t) t:expect(t:get("k"), "1") end)
        test("misspelt", function(t) t:down("mian") end)"#;
    let (ok, said) = shuntly(
        &[("routes.lua", "return pools.main"), ("cases.lua", cases)],
        &["test", "cases.lua"],
    );
    let wanted = [
        "ok     one server down",
        "cases.lua:9: expected \"1\", got nil",
        "cases.lua:10: there is no pool",
        "2 passed, 2 failed",
    ];
    assert!(!ok && wanted.iter().all(|line| said.contains(line)), "{said}");
}

#[test]
fn every_example_passes_its_cases() {
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts");
    let names = std::fs::read_dir(&scripts)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let examples =
        Vec::from_iter(names.filter(|name| name.ends_with(".lua") && !name.ends_with(".d.lua")));
    assert!(examples.len() >= 7);
    for example in examples {
        let mut command = Command::new(SHUNTLY);
        command.args(["test", "cases/pools.toml", &format!("cases/{example}")]);
        let output = command.current_dir(&scripts).env("ROUTES", &example).output().unwrap();
        assert!(output.status.success(), "{example}: {output:?}");
    }
}
