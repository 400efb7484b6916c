//! Keys that nobody reads, proxies over real servers, and light traffic on other keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Client, Memcached, Proxy, Signal, addresses, wait_until};

pub const SAFE: &str = "/safe-to-restart";
/// Some hundred items a second, so that a test can look at a refill while it lasts.
pub const SLOWLY: &str = "refill_rate = \"100KiB\"\n";

pub fn servers<const N: usize>() -> [Memcached; N] {
    std::array::from_fn(|_| Memcached::apart())
}

/// `servers` is a TOML array.
pub fn config(servers: &str, settings: &str) -> String {
    let patience = "timeout = \"10s\"\nprobe_interval = \"20ms\"";
    format!("threads = 1\n[pools.main]\nservers = {servers}\n{patience}\n{settings}\n")
}

pub fn start<const N: usize>(servers: &[Memcached], settings: &str) -> [Proxy; N] {
    std::array::from_fn(|_| Proxy::start(&config(&addresses(servers), settings), ""))
}

pub fn reload(proxy: &Proxy, file: &str, text: &str) {
    let before = proxy.metric("shuntly_reloads_total");
    proxy.write(file, text);
    proxy.process.signal(Signal::HUP);
    wait_until("it has reloaded", || proxy.metric("shuntly_reloads_total") > before);
}

pub fn key(number: usize) -> String {
    format!("key:{number}")
}

/// Each item has its key as its value, and its number as its flags. Odd ones expire in an hour.
pub fn store(proxy: &Proxy, count: usize) {
    let set = |it: usize| {
        format!("set {0} {it} {1} {2}\r\n{0}\r\n", key(it), it % 2 * 3600, key(it).len())
    };
    let mut client = proxy.client();
    for chunk in Vec::from_iter(0..count).chunks(500) {
        client.send(String::from_iter(chunk.iter().copied().map(set)));
        chunk.iter().for_each(|_| assert_eq!(client.line(), "STORED"));
    }
    await_safety(proxy);
}

/// How many of the items are there. Those must be as they were stored.
#[track_caller]
pub fn kept(mut client: Client, count: usize) -> usize {
    let mut kept = 0;
    for chunk in Vec::from_iter(0..count).chunks(500) {
        client.send(String::from_iter(chunk.iter().map(|it| format!("mg {} f t v\r\n", key(*it)))));
        for &number in chunk {
            let line = client.line();
            let ["VA", _, flags, ttl] = Vec::from_iter(line.split(' '))[..] else {
                assert_eq!(line, "EN");
                continue;
            };
            assert_eq!((client.line(), flags), (key(number), &*format!("f{number}")));
            let lives = if number % 2 == 0 { -1..=-1 } else { 3400..=3605 };
            assert!(lives.contains(&ttl[1..].parse().unwrap()), "{line}");
            kept += 1;
        }
    }
    kept
}

/// The same on the servers themselves, added up.
#[track_caller]
pub fn copies<'a>(servers: impl IntoIterator<Item = &'a Memcached>, count: usize) -> usize {
    servers.into_iter().map(|it| kept(it.client(), count)).sum()
}

#[track_caller]
pub fn await_safety(proxy: &Proxy) {
    wait_until("it is safe to restart a server", || proxy.http(SAFE).0 == 200);
}

#[track_caller]
pub fn await_objection(proxy: &Proxy, text: &str) {
    wait_until(text, || {
        let (status, body) = proxy.http(SAFE);
        assert_eq!(status, 503, "{body}");
        body.contains(text)
    });
}

/// The server's entry in `/status`.
pub fn shown(proxy: &Proxy, server: &Memcached) -> Value {
    let status: Value = serde_json::from_str(&proxy.http("/status").1).unwrap();
    let mut servers = status["pools"][0]["servers"].as_array().unwrap().iter();
    servers.find(|it| it["address"] == server.address()).unwrap().clone()
}

pub fn refilled(proxy: &Proxy) -> f64 {
    proxy.metric("shuntly_refilled_items_total")
}

/// Reads one other key through each proxy, fifty times a second, until it is dropped.
pub struct Traffic(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Traffic {
    pub fn through<'a>(proxies: impl IntoIterator<Item = &'a Proxy>) -> Self {
        let mut clients = Vec::from_iter(proxies.into_iter().map(Proxy::client));
        let has_ended = Arc::new(AtomicBool::new(false));
        let seen = has_ended.clone();
        let thread = std::thread::spawn(move || {
            while !seen.load(SeqCst) {
                for client in &mut clients {
                    client.send("get other\r\n");
                    let _ = client.values();
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        Self(has_ended, Some(thread))
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
        let _ = self.1.take().map(JoinHandle::join);
    }
}
