//! `route.select` and `route.custom`, when they work and when they do not.

use crate::rig::{A, B, Rig};
use crate::support::relay::Fault;
use crate::support::wait_until;

const FAILED: &str = "SERVER_ERROR the route script failed";

#[test]
fn select_sees_the_whole_request() {
    let lua = r#"
        local seen = counter("seen")
        return route.select(function(req)
          if req.command == "set" and req.class == "write" and req.key == "k" and req.value == "\xffv"
            and req.flags == 7 and req.ttl == 500 and type(req.listener) == "string" then
            seen:add(2)
            log.warn("matched", req.value)
            return pools.b
          end
          return pools.a
        end)"#;
    let mut rig = Rig::new(2, lua);
    rig.client.send(b"ms k 2 F7 T500\r\n\xffv\r\n");
    assert_eq!(rig.client.line(), "HD");
    rig.client.set("k", "other");
    assert_eq!([A, B].map(|pool| rig.direct(pool).ask("mg k s")), ["HD s5", "HD s2"]);
    assert_eq!(rig.proxy.metric("shuntly_script_events_total{name=\"seen\""), 2.0);
    wait_until("the line is logged", || rig.proxy.log().contains("matched"));
}

#[test]
fn a_function_that_fails_under_failover_is_passed_over() {
    for constructor in ["select", "custom"] {
        let lua = format!(
            "return route.failover {{ route.{constructor}(function() error('no') end), pools.a }}"
        );
        let mut rig = Rig::new(1, &lua);
        rig.client.expect("set k 0 0 1\r\n1\r\nget k\r\n", "STORED\r\nVALUE k 0 1\r\n1\r\nEND\r\n");
    }
}

#[test]
fn custom_derives_requests_and_builds_replies() {
    let lua = r#"
        return route.custom(function(req)
          if req.command == "set" then
            return pools.a:send(req:with { key = "x:" .. req.key, value = req.value:upper(), flags = 3, ttl = 500 })
          elseif req.class ~= "read" then
            return req:fail("read or set")
          end
          local reply = pools.a:send(req:with { key = "x:" .. req.key })
          return reply.ok and reply:with { value = reply.value .. "!" } or req:hit(reply.status, 9)
        end)"#;
    let mut rig = Rig::new(1, lua);
    rig.client.expect(
        "ms k 2\r\nhi\r\nget k none\r\nmg k s v k\r\ndelete k\r\n",
        "HD\r\nVALUE k 3 3\r\nHI!\r\nVALUE none 9 4\r\nmiss\r\nEND\r\nVA 3 s3 kk\r\nHI!\r\nSERVER_ERROR read or set\r\n",
    );
    assert!((400..=500).contains(&rig.ttl(A, "x:k")));
}

#[test]
fn a_derived_ttl_reaches_the_server_in_every_form() {
    let mut rig = Rig::new(
        1,
        "return route.custom(function(req) return pools.a:send(req:with { ttl = 500 }) end)",
    );
    for command in ["set k 0 0 1\r\n1", "ms k 1\r\n1", "touch k 0", "mg k T0"] {
        rig.direct(A).set("k", "1");
        rig.client.ask(command);
        assert!((400..=500).contains(&rig.ttl(A, "k")), "{command}");
    }
}

#[test]
fn custom_waits_for_all_or_for_the_first() {
    let lua = r#"
        return route.custom(function(req)
          if req.class == "read" then
            local reply, position = route.first({ pools.a, pools.b }, req)
            return reply:with { flags = position }
          end
          local replies = route.all({ pools.a, { pools.b, req:with { value = "b" } } }, req)
          return replies[1].ok and replies[2] or replies[1]
        end)"#;
    let mut rig = Rig::with(2, "", "timeout = \"10m\"", lua);
    assert_eq!(rig.client.set("k", "a"), "STORED");
    assert_eq!(rig.copies("k"), ["a", "b"]);
    rig.relays[A].inject(Fault::Stalled);
    rig.client.expect("get k\r\n", "VALUE k 2 1\r\nb\r\nEND\r\n");
}

#[test]
fn a_conditional_command_that_a_function_sent_is_not_failed_over() {
    let lua = r#"return route.failover {
        route.custom(function(req) pools.a:send(req) return req:fail("late") end), pools.b }"#;
    let mut rig = Rig::new(2, lua);
    assert_eq!(rig.client.ask("add k 0 0 1\r\n1"), "SERVER_ERROR late");
    assert_eq!(rig.copies("k")[B], "-");
}

#[test]
fn a_broken_function_fails_one_request_and_logs_its_line() {
    let breakages = [
        "error('boom')",
        "while true do end",
        "while true do pcall(function() while true do end end) end",
        "local t = {} for i = 1, 1e9 do t[i] = ('x'):rep(1e6) .. i end",
        "local function f() return 1 + f() end f()",
        "return 42",
        "return req.kee",
        "return pools.z",
        "return route.failover { pools.a }",
        "return os.exit()",
    ];
    for constructor in ["select", "custom"] {
        for breakage in breakages {
            let lua = format!(
                "\nreturn route.prefix({{ bad = route.{constructor}(function(req) {breakage} end),\n\
                 good = route.{constructor}(function() return pools.a end) }})"
            );
            let mut rig = Rig::with(
                1,
                "[limits]\nlua_time = \"100ms\"\nlua_memory = 8",
                "timeout = \"20s\"",
                &lua,
            );
            assert_eq!(rig.client.ask("get bad"), FAILED, "{lua}");
            assert_eq!(rig.client.set("good", "1"), "STORED", "{lua}");
            assert_eq!(rig.proxy.metric("shuntly_lua_errors_total"), 1.0, "{lua}");
            wait_until(&format!("the line is logged: {lua}"), || {
                rig.proxy.log().contains("routes.lua:2")
            });
        }
    }
}

#[test]
fn functions_that_lead_to_themselves_end() {
    let lua = r#"
        local calls, s, c, w = counter("calls")
        s = route.select(function() return s end)
        c = route.custom(function(req) return c:send(req) end)
        w = route.custom(function(req) calls:add() return route.all({ w, w }, req)[1] end)
        return route.prefix({ s = s, c = c, w = w }, pools.a)"#;
    let mut rig = Rig::new(1, lua);
    for key in ["s", "c", "w"] {
        assert!(rig.client.ask(&format!("get {key}")).starts_with("SERVER_ERROR"));
        assert_eq!(rig.client.set("k", "1"), "STORED");
    }
    assert!(rig.proxy.metric("shuntly_script_events_total{name=\"calls\"") <= 1025.0);
}

#[test]
fn a_reply_that_does_not_fit_the_command_is_refused() {
    let lua = r#"return route.custom(function(req)
        return req.key == "ok" and req:ok() or req.key == "hit" and req:hit("a\r\nb") or req:not_stored() end)"#;
    let mut rig = Rig::new(1, lua);
    for command in ["get ok", "mg ok v", "incr ok 1", "incr hit 1", "get other", "delete other"] {
        assert_eq!(rig.client.ask(command), FAILED, "{command}");
    }
}

#[test]
fn errors_are_logged_at_a_limited_rate() {
    let mut rig = Rig::new(1, "return route.select(function() error('boom') end)");
    rig.client.expect(&"get k\r\n".repeat(1000), &format!("{FAILED}\r\n").repeat(1000));
    wait_until("one is logged", || rig.proxy.log().contains("boom"));
    assert!(rig.proxy.log().matches("boom").count() < 200);
}
