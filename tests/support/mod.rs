//! Real programs on loopback, for the integration tests. Each ends when its handle is dropped.
//!
//! `MEMCACHED` names the memcached to test against; the default is the one on the path.
//! `SHUNTLY` names the binary that a [`Proxy`] runs; the default is the one just built.

// Each test binary uses its own part of this.
#![allow(dead_code)]

pub mod network;
pub mod relay;
pub mod twemproxy;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use tempfile::TempDir;

pub const SHUNTLY: &str = env!("CARGO_BIN_EXE_shuntly");
/// Long enough for a loaded machine; only a broken test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A port below the ephemeral range, so that no outgoing connection takes it meanwhile.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let start = std::process::id() * 977;
    let ports = std::iter::repeat_with(|| {
        12_000 + (start + u32::from(NEXT.fetch_add(1, Ordering::Relaxed))) % 20_000
    });
    // It does not listen, since a child that another thread has just forked would keep it open.
    let is_free = |&port: &u16| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
    };
    ports.map(|port| port as u16).find(is_free).unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub struct Process(pub Child);

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        match command.stdin(Stdio::null()).spawn() {
            Ok(child) => Self(child),
            Err(error) => panic!("cannot run {command:?}: {error}; scripts/test installs it"),
        }
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), signal).unwrap();
    }

    /// Stops it until `Signal::CONT`, and waits for every one of its threads to stop.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let has_stopped = |stat: &String| stat.contains(") T ");
        wait_until("it has stopped", || self.of_threads("stat").iter().all(has_stopped));
    }

    /// One file of `/proc/PID/task/*`, for each thread.
    pub fn of_threads(&self, file: &str) -> Vec<String> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
        threads.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join(file)).ok()).collect()
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.0.id())).unwrap().count()
    }

    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    /// A figure of `/proc/PID/status`, such as `VmRSS` or `VmHWM`, in KiB.
    pub fn kib(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Memcached {
    pub process: Process,
    pub host: Ipv4Addr,
    pub port: u16,
}

impl Memcached {
    pub fn start() -> Self {
        Self::on(free_port(), &[])
    }

    pub fn on(port: u16, flags: &[&str]) -> Self {
        Self::at(Ipv4Addr::LOCALHOST, port, flags)
    }

    /// On a loopback address of this process's own, so that no other test takes the port while
    /// the server is away.
    pub fn apart() -> Self {
        Self::at(Ipv4Addr::from_bits(0x7f80_0000 | std::process::id()), free_port(), &[])
    }

    /// Kills it if it runs, and starts an empty one in its place.
    pub fn restart(&mut self) {
        self.process.kill();
        *self = Self::at(self.host, self.port, &[]);
    }

    fn at(host: Ipv4Addr, port: u16, flags: &[&str]) -> Self {
        let mut command = Command::new(std::env::var("MEMCACHED").unwrap_or("memcached".into()));
        command.args(["-u", "nobody", "-l", &host.to_string(), "-t", "1", "-p", &port.to_string()]);
        if host != Ipv4Addr::LOCALHOST {
            // After a stall it prints a line for each connection that gave up on it.
            command.stderr(Stdio::null());
        }
        let process = Process::spawn(command.args(flags));
        wait_until("memcached listens", || TcpStream::connect((host, port)).is_ok());
        Self { process, host, port }
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn client(&self) -> Client {
        Client::over(TcpStream::connect((self.host, self.port)).unwrap())
    }
}

/// A TOML array of the servers' addresses.
pub fn addresses<'a>(servers: impl IntoIterator<Item = &'a Memcached>) -> String {
    format!("{:?}", Vec::from_iter(servers.into_iter().map(Memcached::address)))
}

/// The binary under test.
pub fn binary() -> PathBuf {
    std::env::var_os("SHUNTLY").unwrap_or(SHUNTLY.into()).into()
}

pub struct Proxy {
    pub process: Process,
    pub port: u16,
    pub admin: u16,
    pub folder: TempDir,
}

impl Proxy {
    /// Starts with these flags and no file.
    pub fn with_flags(flags: &[&str]) -> Self {
        let port = free_port();
        Self::run(
            &binary(),
            tempfile::tempdir().unwrap(),
            port,
            &[flags, &["--listen", &format!("127.0.0.1:{port}")]].concat(),
        )
    }

    /// Starts from `shuntly.toml`, with `lua` as its routes unless that is empty.
    pub fn start(toml: &str, lua: &str) -> Self {
        Self::start_as(&binary(), toml, lua)
    }

    /// The same with another binary.
    pub fn start_as(binary: &Path, toml: &str, lua: &str) -> Self {
        let routes = if lua.is_empty() { "" } else { "routes = \"routes.lua\"\n" };
        Self::among(binary, &[("shuntly.toml", &format!("{routes}{toml}")), ("routes.lua", lua)])
    }

    /// Starts from `shuntly.toml` among these files. A config with its own `[[listen]]` tables
    /// writes `${PORT}` for [`Self::port`].
    pub fn with_files(files: &[(&str, &str)]) -> Self {
        Self::among(&binary(), files)
    }

    fn among(binary: &Path, files: &[(&str, &str)]) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        files.iter().for_each(|(name, text)| write(&folder.path().join(name), text));
        let listen = format!("127.0.0.1:{port}");
        let own_listeners = files.iter().any(|(_, text)| text.contains("[[listen]]"));
        let flags = ["--config", "shuntly.toml", "--listen", &listen];
        Self::run(binary, folder, port, &flags[..if own_listeners { 2 } else { 4 }])
    }

    fn run(binary: &Path, folder: TempDir, port: u16, flags: &[&str]) -> Self {
        let admin = free_port();
        let mut command = Command::new(binary);
        command.args(flags).args(["--admin", &format!("127.0.0.1:{admin}")]);
        command.current_dir(&folder).env("PORT", port.to_string());
        let log = std::fs::File::create(folder.path().join("log")).unwrap();
        let mut proxy = Self { process: Process::spawn(command.stderr(log)), port, admin, folder };
        wait_until("shuntly is ready", || {
            assert!(
                proxy.process.0.try_wait().unwrap().is_none(),
                "shuntly exited: {}",
                proxy.log()
            );
            proxy.log().contains("ready")
        });
        proxy
    }

    pub fn client(&self) -> Client {
        Client::connect(self.port)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, text: &str) {
        write(&self.path(name), text);
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    /// The status and body of a GET on the admin port.
    pub fn http(&self, path: &str) -> (u16, String) {
        let mut client = Client::connect(self.admin);
        client.send(format!("GET {path} HTTP/1.0\r\n\r\n"));
        let response = String::from_utf8(client.rest()).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// The sum of the series that start with `series`, such as `name` or `name{label="x"`.
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.http("/metrics").1;
        let rests = page.lines().filter_map(|line| line.strip_prefix(series));
        let rests = rests.filter(|rest| rest.starts_with([' ', '{', ',', '}']));
        rests.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("shuntly's log:\n{}", self.log());
        }
    }
}

fn write(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path.with_extension("new"), text).unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

/// A blocking connection that speaks raw bytes.
pub struct Client(pub BufReader<TcpStream>);

impl Client {
    pub fn connect(port: u16) -> Self {
        Self::over(TcpStream::connect(("127.0.0.1", port)).unwrap())
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// The next line, without its end.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).unwrap();
        String::from_utf8_lossy(line.strip_suffix(b"\r\n").expect("the connection closed")).into()
    }

    #[track_caller]
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Everything until the peer closes.
    pub fn rest(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        self.0.read_to_end(&mut rest).unwrap();
        rest
    }

    /// Sends a command, given without its last line end, and returns the first line of its reply.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.send(format!("{command}\r\n"));
        self.line()
    }

    /// Sends bytes and requires exactly these in return.
    #[track_caller]
    pub fn expect(&mut self, sent: &str, expected: &str) {
        self.send(format!("{sent}mn\r\n"));
        let mut received = Vec::new();
        let marks = |bytes: &[u8]| bytes.windows(4).filter(|four| four == b"MN\r\n").count();
        while !received.ends_with(b"MN\r\n") || marks(&received) <= marks(expected.as_bytes()) {
            assert_ne!(
                self.0.read_until(b'\n', &mut received).unwrap(),
                0,
                "closed after {sent:?}"
            );
        }
        assert_eq!(
            String::from_utf8_lossy(&received[..received.len() - 4]),
            expected,
            "after {sent:?}"
        );
    }

    #[track_caller]
    pub fn set(&mut self, key: &str, value: impl AsRef<[u8]>) -> String {
        let value = value.as_ref();
        self.send(
            [format!("set {key} 0 0 {}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat(),
        );
        self.line()
    }

    /// The values of one get's reply, or its error line.
    #[track_caller]
    pub fn values(&mut self) -> Result<Vec<(String, Vec<u8>)>, String> {
        let mut values = Vec::new();
        loop {
            let line = self.line();
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["END"] => return Ok(values),
                ["VALUE", key, _, len, ..] => {
                    values.push((key.into(), self.bytes(len.parse().unwrap())))
                }
                _ => return Err(line),
            }
            assert_eq!(self.line(), "");
        }
    }

    /// Panics on an error line.
    #[track_caller]
    pub fn get(&mut self, key: &str) -> Option<String> {
        self.send(format!("get {key}\r\n"));
        self.values().unwrap().pop().map(|(_, value)| String::from_utf8(value).unwrap())
    }

    /// One numeric field of `stats`.
    pub fn stat(&mut self, name: &str) -> u64 {
        self.send("stats\r\n");
        let lines =
            Vec::from_iter(std::iter::repeat_with(|| self.line()).take_while(|line| line != "END"));
        lines
            .iter()
            .find_map(|line| line.strip_prefix(&format!("STAT {name} "))?.parse().ok())
            .unwrap()
    }
}
