//! SIGTERM, and the two protocols of systemd: notification and socket activation.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;

use crate::rig::*;
use crate::support::*;

const EMBEDDED: &str = "[pools.main]\nembedded = { memory = 8 }\n";

#[test]
fn readiness_fails_at_once_and_service_goes_on_through_the_delay() {
    let mut proxy = Proxy::start(&format!("{EMBEDDED}[shutdown]\ndelay = \"1h\"\n"), "");
    assert_eq!(proxy.http("/readyz").0, 200);
    proxy.process.signal(Signal::TERM);
    wait_until("it is not ready", || proxy.http("/readyz").0 == 503);
    assert_eq!(proxy.http("/healthz").0, 200);
    assert_eq!(proxy.client().set("k", "v"), "STORED");
    // A second signal ends the delay.
    proxy.process.signal(Signal::INT);
    assert_eq!(exit_code(&mut proxy.process), 0);
}

#[test]
fn it_stops_accepting_and_finishes_what_is_in_flight() {
    let server = Memcached::start();
    let toml =
        format!("{}[shutdown]\ndelay = \"50ms\"\ndeadline = \"1h\"\n", pool("main", [&server]));
    let mut proxy = Proxy::start(&toml, "");
    let (mut busy, mut idle) = (proxy.client(), proxy.client());
    assert_eq!((busy.set("k", "1"), idle.set("j", "1")), ("STORED".into(), "STORED".into()));
    stall(&server);
    send_in_flight(&proxy, &mut busy, "incr k 1\r\n");
    proxy.process.signal(Signal::TERM);
    wait_until("it stops accepting", || !listens(proxy.port));
    assert_eq!(idle.rest(), b"");
    assert_eq!(proxy.http("/healthz").0, 200);
    server.process.signal(Signal::CONT);
    assert_eq!(busy.rest(), b"2\r\n");
    assert_eq!(exit_code(&mut proxy.process), 0);
}

#[test]
fn a_noreply_write_in_flight_is_delivered() {
    let server = Memcached::start();
    let mut proxy =
        Proxy::start(&format!("{}[shutdown]\ndeadline = \"1h\"\n", pool("main", [&server])), "");
    stall(&server);
    let mut client = proxy.client();
    send_in_flight(&proxy, &mut client, "set k 0 0 1 noreply\r\nv\r\n");
    drop(client);
    proxy.process.signal(Signal::TERM);
    wait_until("it stops accepting", || !listens(proxy.port));
    server.process.signal(Signal::CONT);
    assert_eq!(exit_code(&mut proxy.process), 0);
    assert_eq!(server.client().get("k").as_deref(), Some("v"));
}

#[test]
fn a_write_to_a_slow_replica_is_delivered() {
    let (quick, slow) = (Memcached::start(), Memcached::start());
    let toml =
        format!("{}replicas = 2\n[shutdown]\ndeadline = \"1h\"\n", pool("main", [&quick, &slow]));
    let mut proxy = Proxy::start(&toml, "");
    slow.client().set("k", "old");
    stall(&slow);
    let mut client = proxy.client();
    send_in_flight(&proxy, &mut client, "set k 0 0 3\r\nnew\r\n");
    proxy.process.signal(Signal::TERM);
    wait_until("it stops accepting", || !listens(proxy.port));
    slow.process.signal(Signal::CONT);
    assert_eq!((client.line().as_str(), exit_code(&mut proxy.process)), ("STORED", 0));
    assert_eq!(slow.client().get("k").as_deref(), Some("new"));
}

#[test]
fn a_stalled_server_cannot_hold_it_past_the_deadline() {
    let server = Memcached::start();
    let mut proxy =
        Proxy::start(&format!("{}[shutdown]\ndeadline = \"200ms\"\n", pool("main", [&server])), "");
    let mut client = proxy.client();
    client.set("k", "v");
    stall(&server);
    send_in_flight(&proxy, &mut client, "get k\r\n");
    proxy.process.signal(Signal::TERM);
    assert_eq!(exit_code(&mut proxy.process), 0);
    assert_says(&proxy.log(), &["deadline"]);
}

#[test]
fn missed_writes_are_delivered_before_it_exits_even_if_another_server_is_dead() {
    let (returning, dead, gutter) = (free_port(), free_port(), Memcached::start());
    let away = |name, port| {
        format!(
            "[pools.{name}]\nservers = [\"127.0.0.1:{port}\"]\nprobe_interval = \"1h\"\ntimeout = \"20s\"\n"
        )
    };
    let toml = [away("main", returning), away("dead", dead), pool("gutter", [&gutter])].concat();
    let lua =
        "return route.prefix({ d = pools.dead }, route.failover { pools.main, pools.gutter })";
    let mut proxy = Proxy::start(&format!("{toml}[shutdown]\ndeadline = \"1h\"\n"), lua);
    assert_eq!(proxy.client().set("k", "new"), "STORED");
    assert!(proxy.client().set("d", "new").starts_with("SERVER_ERROR"));
    let server = Memcached::on(returning, &[]);
    server.client().set("k", "old");
    proxy.process.signal(Signal::TERM);
    assert_eq!(exit_code(&mut proxy.process), 0);
    assert_eq!((server.client().get("k"), gutter.client().get("k")), (None, None));
    let log = proxy.log();
    assert_says(log.split_once("stopping").unwrap().1, &[&format!("127.0.0.1:{dead}")]);
}

/// Plays the part of systemd.
struct Manager {
    notifications: UnixDatagram,
    sockets: [OwnedFd; 2],
}

impl Manager {
    fn new(folder: &Path, sockets: [OwnedFd; 2]) -> Self {
        let notifications = UnixDatagram::bind(folder.join("notify")).unwrap();
        notifications.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { notifications, sockets }
    }

    /// The shell moves the sockets to descriptors 3 and 4, and knows the process id beforehand.
    fn start(&self, folder: &Path) -> Process {
        let script =
            "LISTEN_PID=$$ LISTEN_FDS=2 exec \"$0\" -c shuntly.toml 3<&0 4>&1 </dev/null &>log";
        let [first, second] = self.sockets.each_ref().map(|socket| socket.try_clone().unwrap());
        let mut command = Command::new("bash");
        command
            .args(["-c", script, SHUNTLY])
            .current_dir(folder)
            .env("NOTIFY_SOCKET", folder.join("notify"));
        Process(command.stdin(first).stdout(second).spawn().unwrap())
    }

    #[track_caller]
    fn expect(&self, parts: &[&str]) {
        let mut message = [0; 4096];
        let len = self.notifications.recv(&mut message).expect("no notification came");
        assert_says(&String::from_utf8_lossy(&message[..len]), parts);
    }
}

#[test]
fn systemd_is_notified_and_an_upgrade_refuses_no_connection() {
    let server = Memcached::start();
    let sockets = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [admin, port] = sockets.each_ref().map(|socket| socket.local_addr().unwrap().port());
    let listen =
        format!("admin = \"127.0.0.1:{admin}\"\n[[listen]]\naddress = \"127.0.0.1:{port}\"\n");
    let toml = listen + &pool("main", [&server]);
    let folder = folder(&[("shuntly.toml", &toml)]);
    let manager = Manager::new(folder.path(), sockets.map(Into::into));
    let mut proxy = Proxy { process: manager.start(folder.path()), port, admin, folder };
    manager.expect(&["READY=1"]);
    assert_eq!((proxy.client().set("k", "v").as_str(), proxy.http("/readyz").0), ("STORED", 200));

    proxy.process.signal(Signal::HUP);
    manager.expect(&["RELOADING=1", "MONOTONIC_USEC="]);
    manager.expect(&["READY=1"]);
    // A refused reload must end too, or the unit would stay in that state.
    for text in ["[pools", &toml] {
        proxy.write("shuntly.toml", text);
        manager.expect(&["RELOADING=1"]);
        manager.expect(&["READY=1"]);
    }

    proxy.process.signal(Signal::TERM);
    manager.expect(&["STOPPING=1"]);
    assert_eq!(exit_code(&mut proxy.process), 0);
    let mut waiting = proxy.client();
    waiting.send("get k\r\n");
    proxy.process = manager.start(proxy.folder.path());
    assert_eq!(waiting.values().unwrap(), [("k".into(), b"v".into())]);
}

#[test]
fn short_connections_all_get_their_reply_across_restarts() {
    let sockets = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [admin, port] = sockets.each_ref().map(|socket| socket.local_addr().unwrap().port());
    let toml = format!(
        "admin = \"127.0.0.1:{admin}\"\n{EMBEDDED}[[listen]]\naddress = \"127.0.0.1:{port}\"\n"
    );
    let folder = folder(&[("shuntly.toml", &toml)]);
    let manager = Manager::new(folder.path(), sockets.map(Into::into));
    let mut queued = Vec::new();
    for _ in 0..10 {
        let mut process = manager.start(folder.path());
        manager.expect(&["READY=1"]);
        // These race with the signal: each is served by this process or left for the next.
        process.signal(Signal::STOP);
        queued.extend((0..10).map(|_| Client::connect(port)).map(|mut client| {
            client.send("set k 0 0 1\r\nv\r\n");
            client
        }));
        process.signal(Signal::TERM);
        process.signal(Signal::CONT);
        manager.expect(&["STOPPING=1"]);
        assert_eq!(exit_code(&mut process), 0);
    }
    let _last = manager.start(folder.path());
    queued.iter_mut().for_each(|client| assert_eq!(client.line(), "STORED"));
}

#[test]
fn an_inherited_unix_socket_outlives_the_process() {
    let folder = folder(&[]);
    let (path, unused) = (folder.path().join("socket"), TcpListener::bind("127.0.0.1:0").unwrap());
    let toml =
        format!("admin = \"off\"\n{EMBEDDED}[[listen]]\naddress = \"unix:{}\"\n", path.display());
    put(&folder.path().join("shuntly.toml"), &toml);
    let unused_address = unused.local_addr().unwrap().to_string();
    let manager =
        Manager::new(folder.path(), [UnixListener::bind(&path).unwrap().into(), unused.into()]);
    for _ in 0..2 {
        let mut stream = UnixStream::connect(&path).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        std::io::Write::write_all(&mut stream, b"get k\r\nquit\r\n").unwrap();
        let mut process = manager.start(folder.path());
        assert_eq!(std::io::read_to_string(stream).unwrap(), "END\r\n");
        process.signal(Signal::TERM);
        assert_eq!(exit_code(&mut process), 0);
    }
    assert_says(&read(folder.path().join("log")), &[&unused_address]);
}
