//! The log: its formats, its rate limit, slow requests, and what it must never hold.

use serde_json::Value;

use crate::EMBEDDED;
use crate::support::{Memcached, Proxy, Signal, addresses, wait_until};

const JSON: &str = "[log]\nformat = \"json\"\n";
/// Logs from the script, to show that every earlier line has been written.
const MARK: &str = r#"return route.select(function(req)
  if req.key == "mark" then log.info("mark") elseif req.key:find("^bad") then error(req.key) end
  return pools.main
end)"#;

fn log_so_far(proxy: &Proxy) -> String {
    proxy.client().ask("get mark");
    wait_until("the mark is logged", || proxy.log().contains("mark"));
    proxy.log()
}

/// The finished lines with this message. Every line must be JSON.
fn entries(proxy: &Proxy, message: &str) -> Vec<Value> {
    let log = proxy.log();
    let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let entries = lines.map(|line| serde_json::from_str::<Value>(line).expect(line));
    entries.filter(|entry| entry["message"] == message).collect()
}

#[test]
fn only_a_slow_request_is_logged_as_slow() {
    let server = Memcached::start();
    let pool = format!("[pools.main]\nservers = {}\ntimeout = \"1200ms\"\n", addresses([&server]));
    let proxy = Proxy::start(&format!("{pool}{JSON}slow = \"1s\"\n"), "");
    let mut client = proxy.client();
    let started = std::time::Instant::now();
    client.get("quick");
    let was_quick = started.elapsed().as_secs() == 0;
    server.process.signal(Signal::STOP);
    wait_until("memcached has stopped", || client.ask("mg /wo= b").starts_with("SERVER_ERROR"));
    let slow = || entries(&proxy, "slow request");
    wait_until("the request is logged", || slow().iter().any(|it| it["key"] == r"\xff\n"));
    let entry = slow().pop().unwrap();
    assert_eq!([&entry["level"], &entry["command"]], ["WARN", "get"]);
    assert!(entry["millis"].as_u64().unwrap() >= 1000 && entry["timestamp"].is_string(), "{entry}");
    assert!(!was_quick || !proxy.log().contains("quick"));
}

#[test]
fn a_flood_of_errors_is_limited_and_accounted_for() {
    let proxy = Proxy::start(&format!("{EMBEDDED}{JSON}"), MARK);
    let (mut client, mut sent) = (proxy.client(), 0);
    let failures = || entries(&proxy, "a Lua function failed");
    wait_until("every error is logged or counted as suppressed", || {
        let suppressed = failures().into_iter().map(|it| it["suppressed"].as_u64().unwrap_or(0));
        if sent >= 1000 && suppressed.map(|count| count + 1).sum::<u64>() == sent {
            return true;
        }
        for _ in 0..if sent == 0 { 1000 } else { 1 } {
            assert!(client.ask("get bad").starts_with("SERVER_ERROR"));
            sent += 1;
        }
        // Slower than the limit, so that a line soon carries the count of those before it.
        std::thread::sleep(std::time::Duration::from_millis(300));
        false
    });
    assert!(failures().len() < 300);
    assert_eq!(proxy.metric("shuntly_lua_errors_total"), sent as f64);
}

#[test]
fn a_key_cannot_forge_a_line_of_the_text_log() {
    let proxy = Proxy::start(&format!("{EMBEDDED}[log]\nslow = \"0s\"\n"), MARK);
    // The key is "bad\nFORGED\x1b[2J".
    assert!(proxy.client().ask("mg YmFkCkZPUkdFRBtbMko= b").starts_with("SERVER_ERROR"));
    let log = log_so_far(&proxy);
    assert!(log.contains("FORGED") && !log.contains("\nFORGED") && !log.contains('\x1b'), "{log}");
}

#[test]
fn no_value_or_password_reaches_the_log_or_the_admin_port() {
    let server = Memcached::start();
    let config = format!(
        "routes = \"routes.lua\"\n[log]\nlevel = \"debug\"\nslow = \"0s\"\n\
         [[listen]]\naddress = \"127.0.0.1:${{PORT}}\"\nusers = \"users\"\n\
         [pools.main]\nservers = {}\nusername = \"proxy\"\npassword = \"SECRET-of-pool\"\n",
        addresses([&server])
    );
    let users = "app:SECRET-of-user\n";
    let proxy =
        Proxy::with_files(&[("shuntly.toml", &config), ("routes.lua", MARK), ("users", users)]);
    let mut client = proxy.client();
    assert!(client.set("auth", "app SECRET-guess").starts_with("CLIENT_ERROR"));
    assert!(client.set("auth", "SECRET-alone").starts_with("CLIENT_ERROR"));
    assert_eq!(client.set("auth", "app SECRET-of-user"), "STORED");
    client.set("k", "SECRET-value");
    assert!(client.set("bad", "SECRET-value").starts_with("SERVER_ERROR"));
    assert!(client.ask("set k 0 0 2\r\nSECRET-overlong").starts_with("CLIENT_ERROR"));

    let password = "\"SECRET-of-pool\"";
    let mistakes = ["SECRET-bare", "\"SECRET-open", "[\"SECRET\"]", "\"a\\nSECRET\""];
    let mistakes =
        mistakes.map(|it| ("shuntly.toml", config.replace(password, it), config.as_str()));
    let mut shown = String::new();
    for (file, bad, good) in
        mistakes.into_iter().chain([("users", "SECRET-no-name\n".into(), users)])
    {
        for (text, ok) in [(bad.as_str(), 0.0), (good, 1.0)] {
            proxy.write(file, text);
            proxy.process.signal(Signal::HUP);
            wait_until("the file is read", || proxy.metric("shuntly_config_ok") == ok);
            shown += &proxy.http("/status").1;
        }
    }
    client.ask("get mark");
    wait_until("the mark is logged", || proxy.log().contains("\"mark\""));
    shown += &[proxy.log(), proxy.http("/metrics").1, proxy.http("/explain?key=k").1].concat();
    assert!(
        shown.contains("slow request")
            && shown.contains("wrong user name")
            && shown.contains("refused")
    );
    assert_eq!(shown.lines().find(|line| line.contains("SECRET")), None);
}
