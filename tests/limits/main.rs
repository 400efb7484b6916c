//! Clients and servers that misbehave. Each case ends in a clear refusal or a recovery, within
//! the stated limits, and costs other clients nothing.

mod clients;
mod memory;
mod servers;
#[path = "../support/mod.rs"]
mod support;

use support::{Memcached, Proxy, Signal, wait_until};

/// A proxy with one worker in front of one server, so that all clients share one connection.
fn in_front_of(server: &Memcached, settings: &str) -> Proxy {
    let pool = format!("[pools.main]\nservers = ['{}']\ntimeout = '20s'", server.address());
    Proxy::start(&format!("threads = 1\n{settings}\n{pool}"), "")
}

/// Stops the server, and waits until every one of its threads has stopped.
fn freeze(server: &Memcached) {
    server.process.signal(Signal::STOP);
    wait_until("memcached has stopped", || {
        let mut threads =
            std::fs::read_dir(format!("/proc/{}/task", server.process.0.id())).unwrap();
        threads.all(|it| {
            std::fs::read_to_string(it.unwrap().path().join("stat")).unwrap().contains(") T ")
        })
    });
}
