//! What an operator watches: metrics, `stats`, the admin port, the status page and the log.

mod browser;
mod curve;
mod http;
mod logs;
mod metrics;
mod page;
mod servers;
mod stats;
#[path = "../support/mod.rs"]
mod support;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use support::{Client, Memcached, Proxy};

const EMBEDDED: &str = "threads = 2\n[pools.main]\nembedded = { memory = \"8MiB\" }\n";

/// A remote pool `main` and an embedded pool `near`, which takes the keys that start with `near:`.
fn two_pools(servers: &[&Memcached]) -> Proxy {
    let routes = r#"return route.prefix({ ["near:"] = pools.near }, pools.main)"#;
    Proxy::start(&two_pools_config(servers), routes)
}

fn two_pools_config(servers: &[&Memcached]) -> String {
    let servers = support::addresses(servers.iter().copied());
    format!(
        "threads = 2\n[pools.near]\nembedded = {{ memory = \"8MiB\" }}\n\
         [pools.main]\nservers = {servers}\nzone = \"east\"\ntimeout = \"20s\"\n"
    )
}

#[track_caller]
fn json(proxy: &Proxy, path: &str) -> Value {
    let (code, body) = proxy.http(path);
    assert_eq!(code, 200, "{body}");
    serde_json::from_str(&body).unwrap()
}

/// Reads a key of any bytes often enough to be sampled many times.
fn hammer(client: &mut Client, key: &[u8]) {
    client.expect(&format!("mg {} b q v\r\n", BASE64_STANDARD.encode(key)).repeat(2000), "");
}
