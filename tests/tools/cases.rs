//! The clock and the output of `shuntly test`.

use crate::rig::*;

fn run(routes: &str, cases: &str) -> (bool, String) {
    let config = "routes = \"r.lua\"\nmask_keys = true\npools.main.servers = [\"a:1\"]\npools.near.embedded = {}";
    among(&[("s.toml", config), ("r.lua", routes), ("c.lua", cases)], &["test", "s.toml", "c.lua"])
}

#[test]
fn a_case_checks_ttls_and_moves_the_clock() {
    let routes = r#"return route.prefix({
        capped = route.ttl { pools.main, max = "1m" },
        near = route.near { pools.main, cache = pools.near, ttl = "5s" },
    }, pools.main)"#;
    let cases = r#"
        test("ttl", function(t)
          t:set("capped", "v")
          t:set("kept", "v")
          t:send { command = "set", key = "week", value = "v", ttl = 7 * 86400 }
          t:expect(t:ttl("capped"), 60)
          t:expect(t:ttl("kept", "main"), math.huge)
          t:advance("59s")
          t:expect(t:ttl("capped"), 1)
          t:advance(1)
          t:expect(t:ttl("capped"), nil)
          t:down("main")
          t:get("kept")
          t:advance("300d")
          t:up("main")
          t:expect(t:get("week"), nil)
          t:expect(t:get("kept"), "v")
        end)
        test("near", function(t)
          t:set("near", "v")
          t:get("near")
          t:down("main")
          t:advance("4999ms")
          t:expect(t:get("near"), "v")
          t:advance("1ms")
          t:expect(t:get("near"), nil)
        end)
        test("back", function(t) t:advance(-1) end)
        test("far", function(t) t:advance("366d") end)"#;
    let (has_succeeded, output) = run(routes, cases);
    assert!(!has_succeeded);
    assert_says(
        &output,
        &["ok     ttl", "ok     near", "c.lua:28: ", "not a duration", "365 days"],
    );
}

#[test]
fn a_case_and_its_routes_print() {
    let routes =
        r#"return route.select(function(req) print("saw", req.key) error("no " .. req.key) end)"#;
    let cases = r#"test("a", function(t) print("got", t:get("k"), 1, "\27[2J") end)"#;
    let (has_succeeded, output) = run(routes, cases);
    assert!(has_succeeded);
    assert_says(&output, &["got\tnil\t1\t\\u{1b}[2J\nok     a\n", "saw k", "no k"]);
}
