//! Warnings about a route script, and its limits in a process that is stopped or short of memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::rig::*;
use crate::support::*;

const POOLS: &str = "[pools.main]\nembedded = {}\n[pools.gutter]\nembedded = {}\n";

fn check(proxy: &Proxy) -> String {
    succeed(shuntly(&proxy.folder, &["check", "shuntly.toml"]).env("PORT", "1"))
}

#[test]
fn a_misspelt_global_is_warned_of_once_and_the_script_serves() {
    let lua = "local near = zone and pools.main\nreturn route.failover { pools.main, pools.gutter, guter }";
    let proxy = Proxy::start(&format!("threads = 3\n{POOLS}"), lua);
    let warning = "routes.lua:2: `guter` is never set, so it is nil; did you mean `pools.gutter`?";
    assert_eq!(check(&proxy), format!("warning: {warning}\nshuntly.toml: ok\n"));
    assert_eq!(proxy.log().matches(warning).count(), 1);
    assert_eq!(proxy.client().set("k", "v"), "STORED");

    change(
        &proxy,
        "routes.lua",
        "return route.select(function(req)\nreturn rqe and pools.main end)",
    );
    wait_until("the reload warns", || proxy.log().contains("routes.lua:2: `rqe` is never set"));
}

#[test]
fn the_example_scripts_get_no_warning() {
    let is_route_script = |path: &std::path::PathBuf| {
        path.parent() == Some(&repository("scripts")) && !path.ends_with("shuntly.d.lua")
    };
    let scripts = Vec::from_iter(files("scripts", "lua").into_iter().filter(is_route_script));
    assert!(scripts.len() >= 7);
    for script in scripts {
        let mut check = shuntly(repository("scripts/cases"), &["check", "pools.toml"]);
        assert_eq!(succeed(check.env("ROUTES", script.file_name().unwrap())), "pools.toml: ok\n");
    }
}

#[test]
fn a_listener_whose_pool_bypasses_the_script_is_warned_of() {
    let toml = format!("[[listen]]\naddress = \"127.0.0.1:${{PORT}}\"\npool = \"main\"\n{POOLS}");
    let proxy = Proxy::start(&toml, "return route.reject()");
    for text in [check(&proxy), proxy.log()] {
        assert_says(&text, &["shuntly.toml:4: listen.0.pool: ", "never reach", "routes.lua"]);
    }
    assert_eq!(proxy.client().set("k", "v"), "STORED");
    assert_eq!(check(&Proxy::start(&toml, "")), "shuntly.toml: ok\n");
}

fn gets(client: &mut Client, count: usize) {
    client.expect(&"get k\r\n".repeat(count), &"END\r\n".repeat(count));
}

#[test]
fn stopping_the_process_fails_no_function() {
    for kind in ["select", "custom"] {
        let lua =
            format!("return route.{kind}(function() for _ = 1, 2e4 do end return pools.main end)");
        let (proxy, is_done) = (Proxy::start(POOLS, &lua), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..8 {
                    proxy.process.freeze();
                    // Longer than `lua_time`.
                    std::thread::sleep(Duration::from_millis(50));
                    proxy.process.signal(Signal::CONT);
                    std::thread::sleep(Duration::from_millis(10));
                }
                is_done.store(true, Relaxed);
            });
            let mut client = proxy.client();
            while !is_done.load(Relaxed) {
                gets(&mut client, 100);
            }
        });
    }
}

#[test]
fn garbage_fails_no_request_with_40_of_64_mib_live() {
    for kind in ["select", "custom"] {
        let lua = format!(
            "local live = {{}}
            for i = 1, 450000 do live[i] = {{ i }} end
            return route.{kind}(function(req)
              local page = table.concat {{ req.key:rep(2e4), #live }}
              return ('%s!'):format(page) and pools.main
            end)"
        );
        let proxy = Proxy::start(&format!("threads = 1\n{POOLS}"), &lua);
        let mut client = proxy.client();
        (0..15).for_each(|_| gets(&mut client, 100));
    }
}
