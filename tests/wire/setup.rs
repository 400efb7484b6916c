//! The three ways to run shuntly that must all look like one memcached.

use crate::support::{Client, Memcached, Proxy, addresses, free_port};

pub const EMBEDDED: &str = "[pools.main]\nembedded = { memory = \"64MiB\" }\n";

pub struct Setup {
    pub name: &'static str,
    pub proxy: Proxy,
    pub servers: Vec<Memcached>,
}

impl Setup {
    /// In front of this many servers, or embedded with none. `toml` precedes the pool's table.
    pub fn start(servers: usize, toml: &str) -> Self {
        let name = ["embedded", "one server", "sharded"][servers.min(2)];
        let servers = Vec::from_iter((0..servers).map(|_| memcached()));
        let pool = match servers.len() {
            0 => EMBEDDED.into(),
            // With several connections to a server, one key's commands must still keep their order.
            count => format!("{}connections = {count}\n", pool(&addresses(&servers))),
        };
        Self { name, proxy: Proxy::start(&format!("threads = 2\n{toml}\n{pool}"), ""), servers }
    }

    pub fn each(toml: &str) -> impl Iterator<Item = Self> {
        let setups = [0, 1, 3].into_iter().map(move |servers| Self::start(servers, toml));
        // The harness shows this only for a test that fails.
        setups.inspect(|setup| println!("setup: {}", setup.name))
    }
}

/// A pool of these servers, given as a TOML array.
pub fn pool(servers: &str) -> String {
    format!("[pools.main]\nservers = {servers}\ntimeout = \"30s\"\n")
}

/// Without the background threads, whose hold on an item changes how `decr` stores it.
pub fn memcached() -> Memcached {
    Memcached::on(free_port(), &["-o", "no_lru_maintainer,no_lru_crawler"])
}

/// Whether this memcached predates the release that shuntly follows.
pub fn is_old(server: &Memcached) -> bool {
    let version = server.client().ask("version");
    let numbers = version.split([' ', '.', '-']).skip(1).map_while(|part| part.parse().ok());
    numbers.collect::<Vec<u32>>() < vec![1, 6, 45]
}

/// Checks each exchange on one connection, with `|` for CR LF.
#[track_caller]
pub fn check(client: &mut Client, exchanges: &[(&str, &str)]) {
    for (sent, expected) in exchanges {
        client.expect(&sent.replace('|', "\r\n"), &expected.replace('|', "\r\n"));
    }
}

#[track_caller]
pub fn check_everywhere(exchanges: &[(&str, &str)]) {
    for setup in Setup::each("") {
        check(&mut setup.proxy.client(), exchanges);
    }
}
