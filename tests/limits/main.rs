//! Clients, servers and networks that misbehave. Each case ends in a clear refusal or a recovery,
//! within the stated limits, and costs other clients nothing.

mod account;
mod bounds;
mod clients;
mod dormant;
mod fairness;
mod growth;
mod memory;
#[allow(dead_code)]
#[path = "../wire/packet.rs"]
mod packet;
mod partitions;
mod pressure;
mod servers;
#[path = "../support/mod.rs"]
mod support;
mod transports;

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use support::{Memcached, Proxy, wait_until};

const EMBEDDED: &str = "[pools.main]\nembedded = { memory = '64MiB' }";
/// A proxy that runs away dies here, and takes nothing else with it.
const MEMORY_CAP: Option<u64> = Some(512 << 20);

/// A proxy with one worker, so that all clients share one connection to each server.
fn start(toml: &str, lua: &str) -> Proxy {
    let proxy = Proxy::start(&format!("threads = 1\n{toml}"), lua);
    let cap = Rlimit { current: MEMORY_CAP, maximum: MEMORY_CAP };
    prlimit(Some(Pid::from_child(&proxy.process.0)), Resource::Data, cap).unwrap();
    proxy
}

fn pool(address: &str, settings: &str) -> String {
    format!("[pools.main]\nservers = ['{address}']\n{settings}")
}

fn in_front_of(server: &Memcached, settings: &str) -> Proxy {
    start(&format!("{settings}\n{}", pool(&server.address(), "timeout = '20s'")), "")
}

/// Starts a server that answers the handshake and gives every other line to `serve`. Returns its address.
fn fake(serve: impl Fn(&str, &mut TcpStream) -> io::Result<()> + Send + Sync + 'static) -> String {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(16) {
            let serve = serve.clone();
            std::thread::spawn(move || {
                stream.set_nodelay(true)?;
                BufReader::new(stream.try_clone()?).lines().try_for_each(|line| match &*line? {
                    "version" => stream.write_all(b"VERSION 1.6.45\r\n"),
                    "mn" => stream.write_all(b"MN\r\n"),
                    line => serve(line, &mut stream),
                })
            });
        }
    });
    address
}

/// Waits for half a second in which every thread is asleep nearly all the time. Waiting for a
/// processor counts as awake, so a busy machine cannot hide a spin.
fn wait_until_it_rests(proxy: &Proxy) {
    wait_until("it rests", || {
        let is_awake = |_: &usize| {
            std::thread::sleep(Duration::from_millis(10));
            proxy.process.of_threads("stat").iter().any(|stat| stat.contains(") R "))
        };
        (0..50).filter(is_awake).count() <= 5
    });
}
