//! The plain path allocates nothing per request, and stays open while another key is owed.
//!
//! This program starts itself as the proxy, under an allocator that counts, and asks it for the
//! count over a pipe.

#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use support::{Client, Memcached, Process, addresses, free_port, wait_until};

const ROLE: &str = "COUNT_ALLOCATIONS";
const RUNS: usize = 10;
const ROUNDS: u64 = 200;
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

fn read(client: &mut Client, rounds: u64) {
    let keys = String::from_iter((1..REQUESTS_PER_ROUND).map(|it| format!(" k{it}")));
    (0..rounds).for_each(|_| client.expect(&format!("get{keys}\r\nmg k v\r\n"), "END\r\nEN\r\n"));
}

fn check(name: &str, pools: &str, routes: &str) {
    check_after(name, pools, routes, |_| {}, exercise);
}

fn check_after(
    name: &str,
    pools: &str,
    routes: &str,
    prepare: impl FnOnce(&mut Client),
    exercise: fn(&mut Client, u64),
) -> (Process, Client) {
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
    wait_until("shuntly listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let mut client = Client::connect(port);
    prepare(&mut client);
    exercise(&mut client, 200);
    // A pause lets the worker free spare blocks, which it then allocates again. So the calmest
    // of several runs counts.
    let runs = (0..RUNS).map(|_| {
        let before = count();
        exercise(&mut client, ROUNDS);
        assert!(before > 0, "nothing is counted");
        count() - before
    });
    let allocations = runs.min().unwrap();
    println!("{name}: {allocations} allocations in {} requests", ROUNDS * REQUESTS_PER_ROUND);
    assert!(allocations < ROUNDS / 50, "{name} allocates per request");
    (proxy, client)
}

/// A relay that hangs up on the value `lost`, and delays the delete of the key `owed`.
#[derive(Default)]
struct Relay {
    has_delete: OnceLock<()>,
    may_delete: OnceLock<()>,
}

impl Relay {
    /// Returns its port.
    fn start(self: Arc<Self>, upstream: u16) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for proxy in listener.incoming().flatten() {
                let server = TcpStream::connect(("127.0.0.1", upstream)).unwrap();
                [&proxy, &server].iter().for_each(|it| it.set_nodelay(true).unwrap());
                let (relay, ends) = (self.clone(), Arc::new((proxy, server)));
                let back = ends.clone();
                std::thread::spawn(move || std::io::copy(&mut &back.1, &mut &back.0));
                std::thread::spawn(move || relay.forward(&ends.0, &ends.1));
            }
        });
        port
    }

    fn forward(&self, mut proxy: &TcpStream, mut server: &TcpStream) {
        let mut block = vec![0; 1 << 16];
        while let Ok(len @ 1..) = proxy.read(&mut block) {
            let has = |text: &[u8]| memchr::memmem::find(&block[..len], text).is_some();
            if has(b"delete owed") || has(b"md owed") {
                self.has_delete.get_or_init(|| ());
                self.may_delete.wait();
            }
            if has(b"\nlost\r") || server.write_all(&block[..len]).is_err() {
                break;
            }
        }
        [proxy, server].iter().for_each(|it| _ = it.shutdown(Shutdown::Both));
    }
}

/// Other keys stay on the plain path, and nothing on the owed one overtakes its delete.
fn check_with_an_owed_key(server: &Memcached) {
    let (relay, mut direct) = (Arc::<Relay>::default(), server.client());
    let port = relay.clone().start(server.port);
    let pools =
        format!("[pools.main]\nservers = ['127.0.0.1:{port}']\ntimeout = '60s'\nmax_failures = 9");
    let owe = |client: &mut Client| {
        assert_eq!(client.set("owed", "old"), "STORED");
        assert!(client.set("owed", "lost").starts_with("SERVER_ERROR"));
        wait_until("the delete is on its way", || relay.has_delete.get().is_some());
    };
    let (_proxy, mut client) =
        check_after("an owed key", &pools, "return pools.main", owe, exercise);
    assert_eq!(client.get("owed"), None);
    client.send("set owed 0 0 1\r\n1\r\nset other 0 0 1\r\nx\r\nincr owed 1\r\n");
    wait_until("the other key has gone ahead", || direct.get("other").is_some());
    assert_eq!(direct.get("owed").as_deref(), Some("old"));
    relay.may_delete.get_or_init(|| ());
    // These come as the key returns to the plain path.
    (0..100).for_each(|_| client.send("incr owed 1\r\n"));
    assert_eq!([(); 3].map(|()| client.line()), ["STORED", "STORED", "2"]);
    (3..103).for_each(|count| assert_eq!(client.line(), count.to_string()));
    assert_eq!(direct.get("owed").as_deref(), Some("102"));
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
    check_with_an_owed_key(&servers[0]);
    // So long that a busy machine causes no hedge.
    let replicas = format!(
        "[pools.main]\nservers = {}\nreplicas = 2\nhedge = '900ms'\nspread_reads = true",
        addresses(&servers)
    );
    check_after("reads that may be hedged", &replicas, "return pools.main", |_| {}, read);
    println!("allocations: 5 passed, 0 failed");
    ExitCode::SUCCESS
}
