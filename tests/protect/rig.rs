//! Servers and proxies for these tests, and ways to look behind a proxy.

use std::io::{BufRead, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crate::support::{Client, Memcached, Proxy, addresses, wait_until};

/// A `[pools.NAME]` table whose timeout a loaded machine does not reach.
pub fn pool<'a>(name: &str, servers: impl IntoIterator<Item = &'a Memcached>) -> String {
    let servers = addresses(servers);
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

/// A relay to a server. It can hold back replies that contain `HELD`, or play dead.
#[derive(Clone, Default)]
pub struct Gate {
    pub port: u16,
    pub holding: Arc<AtomicBool>,
    pub has_held: Arc<AtomicBool>,
    pub cut: Arc<AtomicBool>,
}

impl Gate {
    pub fn to(server: &Memcached) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.address());
        let gate = Self { port: listener.local_addr().unwrap().port(), ..Self::default() };
        let shared = gate.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten().filter(|_| !shared.cut.load(SeqCst)) {
                let Ok(far) = TcpStream::connect(&target) else { return };
                shared.relay(near.try_clone().unwrap(), far.try_clone().unwrap(), false);
                shared.relay(far, near, true);
            }
        });
        gate
    }

    pub fn pool(&self, name: &str) -> String {
        let server = format!("servers = [\"127.0.0.1:{}\"]", self.port);
        format!("[pools.{name}]\n{server}\ntimeout = \"20s\"\nprobe_interval = \"20ms\"\n")
    }

    fn relay(&self, mut from: TcpStream, mut to: TcpStream, replies: bool) {
        let gate = self.clone();
        to.set_nodelay(true).unwrap();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(len @ 1..) = from.read(&mut buffer) {
                let marked = replies && buffer[..len].windows(4).any(|four| four == b"HELD");
                while marked && gate.holding.load(SeqCst) {
                    gate.has_held.store(true, SeqCst);
                    std::thread::sleep(Duration::from_millis(2));
                }
                if gate.cut.load(SeqCst) || to.write_all(&buffer[..len]).is_err() {
                    break;
                }
            }
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
        });
    }
}
