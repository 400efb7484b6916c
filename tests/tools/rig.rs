//! Runs the tools as a user would.

use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{ChildStdout, Command, Stdio};

use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::support::*;

pub const EMBEDDED: &str = "threads = 2\n[pools.main]\nembedded = { memory = \"16MiB\" }\n";

/// A `[pools.NAME]` table that outwaits a loaded machine.
pub fn pool(name: &str, servers: &[String]) -> String {
    format!("[pools.{name}]\nservers = {servers:?}\ntimeout = \"20s\"\n")
}

pub fn tool(proxy: &Proxy, arguments: &[&str]) -> Command {
    let mut command = Command::new(SHUNTLY);
    command.args(arguments).args(["--admin", &format!("127.0.0.1:{}", proxy.admin)]);
    command
}

/// Whether it succeeded, and all that it printed.
pub fn finish(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let (has_succeeded, output) = finish(command);
    assert!(has_succeeded, "{output}");
    output
}

/// Runs shuntly in a folder of these files.
pub fn among(files: &[(&str, &str)], arguments: &[&str]) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    finish(Command::new(SHUNTLY).args(arguments).current_dir(&folder))
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

#[track_caller]
pub fn inspect(proxy: &Proxy, key: &str) -> Value {
    serde_json::from_str(&succeed(&mut tool(proxy, &["inspect", "--json", key]))).unwrap()
}

/// One field of each element of a list.
pub fn each(list: &Value, pointer: &str) -> Value {
    let field = |it: &Value| it.pointer(pointer).cloned().unwrap_or_default();
    list.as_array().unwrap().iter().map(field).collect()
}

/// A client whose address is 127.0.0.`host`.
pub fn client_at(host: u8, port: u16) -> Client {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, host], 0)).into()).unwrap();
    socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()).unwrap();
    Client::over(socket.into())
}

pub fn address_of(client: &Client) -> String {
    client.0.get_ref().local_addr().unwrap().to_string()
}

#[track_caller]
fn next_line(from: &mut BufReader<impl Read + std::os::fd::AsFd>) -> String {
    use rustix::event::{PollFd, PollFlags, poll};
    if from.buffer().is_empty() {
        let pipe = &mut [PollFd::new(from.get_ref(), PollFlags::IN)];
        assert_eq!(poll(pipe, Some(&PATIENCE.try_into().unwrap())), Ok(1), "it prints nothing");
    }
    let mut line = String::new();
    from.read_line(&mut line).unwrap();
    line
}

/// A tool that runs until it is dropped, or for as long as a test may wait.
pub struct Running {
    pub process: Process,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        Self { output: BufReader::new(process.0.stdout.take().unwrap()), process }
    }

    /// Returns once the proxy feeds it.
    #[track_caller]
    pub fn watch(proxy: &Proxy, flags: &[&str]) -> Self {
        let mut running = Self::start(tool(proxy, &["watch"]).args(flags));
        let note = running.note();
        assert!(note.starts_with("watching"), "{note}");
        running
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        next_line(&mut self.output)
    }

    /// A line of its standard error.
    #[track_caller]
    pub fn note(&mut self) -> String {
        next_line(&mut BufReader::new(self.process.0.stderr.as_mut().unwrap()))
    }

    #[track_caller]
    pub fn json(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// Waits for it to end. Returns whether it succeeded, and what it has printed since the last line.
    pub fn end(mut self) -> (bool, String) {
        wait_until("the tool ends", || self.process.0.try_wait().unwrap().is_some());
        let mut rest = String::new();
        self.output.chain(self.process.0.stderr.take().unwrap()).read_to_string(&mut rest).unwrap();
        (self.process.0.wait().unwrap().success(), rest)
    }
}

/// What `top --seconds 1` says while `round` is run again and again, once it has seen a few rounds.
pub fn top(proxy: &Proxy, requests_in_round: u64, mut round: impl FnMut()) -> Value {
    let mut summary = Value::Null;
    wait_until("top has seen enough", || {
        let mut top = Running::start(&mut tool(proxy, &["top", "--seconds", "1", "--json"]));
        wait_until("top ends", || {
            round();
            top.process.0.try_wait().unwrap().is_some()
        });
        summary = top.json();
        summary["total"]["requests"].as_u64().unwrap() >= 2 * requests_in_round
    });
    summary
}

/// Gets the keys in one command, and returns how many were found.
pub fn get_all(client: &mut Client, keys: impl IntoIterator<Item = String>) -> usize {
    client.send(format!("get {}\r\n", Vec::from_iter(keys).join(" ")));
    client.values().unwrap().len()
}

/// The finished lines of the slow log, which must be JSON.
pub fn slow_log(proxy: &Proxy) -> Vec<Value> {
    let log = proxy.log();
    let lines =
        log.split_inclusive('\n').filter(|it| it.ends_with('\n') && it.contains("slow request"));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}
