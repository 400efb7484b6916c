//! The plain path allocates nothing per request.
//!
//! This program starts itself as the proxy, under an allocator that counts, and asks it for the
//! count over a pipe.

#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use support::{Client, Memcached, Process, addresses, free_port, wait_until};

const ROLE: &str = "COUNT_ALLOCATIONS";
const ROUNDS: u64 = 2000;
const REQUESTS_PER_ROUND: u64 = 9;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_worker() {
            ALLOCATIONS.fetch_add(1, Relaxed);
        }
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Asks the kernel, since the standard library may allocate to name a thread.
fn is_worker() -> bool {
    let mut name = [0u8; 16];
    // SAFETY: the call writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(b"worker")
}

fn be_the_proxy() -> ExitCode {
    std::thread::spawn(|| {
        std::io::stdin().lines().for_each(|_| println!("{}", ALLOCATIONS.load(Relaxed)));
    });
    shuntly::main()
}

fn exercise(client: &mut Client, rounds: u64) {
    let large = "x".repeat(100_000);
    for round in 0..rounds {
        let key = format!("user:{}", round % 100);
        let sent = format!(
            "set {key} 0 0 1\r\n7\r\nincr {key} 0\r\nget a b {key}\r\nmg {key} v Oab\r\ndelete {key}\r\n"
        );
        client.expect(
            &sent,
            &format!("STORED\r\n7\r\nVALUE {key} 0 1\r\n7\r\nEND\r\nVA 1 Oab\r\n7\r\nDELETED\r\n"),
        );
        assert_eq!(client.set("large", &large), "STORED");
        assert_eq!(client.get("large").unwrap().len(), large.len());
    }
}

fn check(name: &str, pools: &str, routes: &str) {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    std::fs::write(folder.path().join("routes.lua"), routes).unwrap();
    std::fs::write(folder.path().join("shuntly.toml"), format!("routes = 'routes.lua'\n{pools}"))
        .unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        "-c",
        "shuntly.toml",
        "-t",
        "1",
        "--admin",
        "off",
        "-l",
        &format!("127.0.0.1:{port}"),
    ]);
    command
        .env(ROLE, "")
        .current_dir(&folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut proxy = Process(command.spawn().unwrap());
    let mut counts = BufReader::new(proxy.0.stdout.take().unwrap()).lines();
    let mut count = || {
        writeln!(proxy.0.stdin.as_mut().unwrap()).unwrap();
        counts.next().unwrap().unwrap().parse::<u64>().unwrap()
    };
    wait_until("shuntly listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let mut client = Client::connect(port);
    exercise(&mut client, 200);
    let before = count();
    exercise(&mut client, ROUNDS);
    let allocations = count() - before;
    println!("{name}: {allocations} allocations in {} requests", ROUNDS * REQUESTS_PER_ROUND);
    // A pause lets the worker free spare blocks, which it then allocates again.
    assert!(before > 0 && allocations < ROUNDS / 50, "{name} allocates per request");
}

fn main() -> ExitCode {
    if std::env::var_os(ROLE).is_some() {
        return be_the_proxy();
    }
    let servers = [Memcached::start(), Memcached::start()];
    let remote =
        format!("[pools.main]\nservers = {}\n[pools.spare]\nembedded = {{}}", addresses(&servers));
    check("a pool", &remote, "return pools.main");
    check(
        "prefix and failover",
        &remote,
        "return route.prefix({ ['user:'] = route.failover { pools.main, pools.spare } }, pools.main)",
    );
    check("the embedded store", &remote, "return pools.spare");
    println!("allocations: 3 passed, 0 failed");
    ExitCode::SUCCESS
}
