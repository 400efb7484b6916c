//! Servers and proxies for these tests, and ways to look behind a proxy.

use std::io::{BufRead, Read};

use crate::support::relay::Relay;
use crate::support::{Client, Memcached, Proxy, addresses, wait_until};

/// A `[pools.NAME]` table whose timeout a loaded machine does not reach.
pub fn pool<'a>(name: &str, servers: impl IntoIterator<Item = &'a Memcached>) -> String {
    table(name, &addresses(servers))
}

/// The same for the server behind a relay.
pub fn relayed(name: &str, relay: &Relay) -> String {
    table(name, &format!("[{:?}]", relay.address()))
}

fn table(name: &str, servers: &str) -> String {
    format!("[pools.{name}]\nservers = {servers}\ntimeout = \"20s\"\nprobe_interval = \"20ms\"\n")
}

/// A proxy with two workers, these pools, and an embedded one named `near`.
pub fn proxy_with(toml: &str, route: &str) -> Proxy {
    let near = "[pools.near]\nembedded = { memory = \"16MiB\" }";
    Proxy::start(&format!("threads = 2\n{toml}\n{near}\n"), &format!("return {route}"))
}

pub fn proxy(main: &Memcached, route: &str) -> Proxy {
    proxy_with(&pool("main", [main]), route)
}

/// Enough connections to reach every worker.
pub fn clients(proxy: &Proxy) -> [Client; 4] {
    std::array::from_fn(|_| proxy.client())
}

/// The server's live keys, sorted.
pub fn keys(server: &Memcached) -> Vec<String> {
    let (mut client, mut line) = (server.client(), String::new());
    // Entries end in a bare line feed.
    let read = |client: &mut Client| client.0.by_ref().lines().next().unwrap().unwrap();
    wait_until("the crawler is free", || {
        client.send("lru_crawler metadump hash\r\n");
        line = read(&mut client);
        !line.starts_with("BUSY")
    });
    let mut keys = Vec::new();
    while line != "END" {
        // Newer servers start with `OK`.
        let field = line.split(' ').find(|field| field.starts_with("key=")).unwrap_or_default();
        keys.extend(form_urlencoded::parse(field.as_bytes()).map(|(_, key)| key.into_owned()));
        line = read(&mut client);
    }
    keys.sort();
    keys
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut value = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut value);
    value
}

/// Whether nothing has come for the client so far.
pub fn is_waiting(client: &Client) -> bool {
    let stream = client.0.get_ref();
    stream.set_nonblocking(true).unwrap();
    let silent = client.0.buffer().is_empty() && stream.peek(&mut [0]).is_err();
    stream.set_nonblocking(false).unwrap();
    silent
}
