//! Clients and servers that misbehave. Each case ends in a clear refusal or a recovery, within
//! the stated limits, and costs other clients nothing.

mod clients;
mod memory;
mod servers;
#[path = "../support/mod.rs"]
mod support;

use support::{Memcached, Proxy};

/// A proxy with one worker in front of one server, so that all clients share one connection.
fn in_front_of(server: &Memcached, settings: &str) -> Proxy {
    let pool = format!("[pools.main]\nservers = ['{}']\ntimeout = '20s'", server.address());
    Proxy::start(&format!("threads = 1\n{settings}\n{pool}"), "")
}
