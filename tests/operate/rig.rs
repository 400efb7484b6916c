//! What these tests need beyond the shared support.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::*;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// The files with this extension in a folder of the repository and below it.
pub fn files(folder: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let paths =
        std::fs::read_dir(repository("").join(folder)).unwrap().map(|it| it.unwrap().path());
    let found = paths.flat_map(|path| match path.is_dir() {
        true => files(path, extension),
        false => Vec::from_iter(path.extension().is_some_and(|it| it == extension).then_some(path)),
    });
    let mut found = Vec::from_iter(found);
    found.sort();
    found
}

pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| put(&folder.path().join(name), text));
    folder
}

pub fn put(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

pub fn shuntly(folder: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = Command::new(SHUNTLY);
    command.current_dir(folder).args(arguments);
    command
}

/// Runs a program to its end, and returns its exit code and everything that it printed.
#[track_caller]
pub fn finish(command: &mut Command) -> (i32, String) {
    let output = tempfile::NamedTempFile::new().unwrap();
    let file = || Stdio::from(output.as_file().try_clone().unwrap());
    let code = exit_code(&mut Process::spawn(command.stdout(file()).stderr(file())));
    (code, read(output.path()))
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let (code, output) = finish(command);
    assert_eq!(code, 0, "{command:?}: {output}");
    output
}

#[track_caller]
pub fn exit_code(process: &mut Process) -> i32 {
    wait_until("the program exits", || process.0.try_wait().unwrap().is_some());
    process.0.wait().unwrap().code().expect("a signal ended it")
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

/// Replaces a file and waits, without a signal, until it is in effect.
#[track_caller]
pub fn change(proxy: &Proxy, name: &str, text: &str) {
    let before = proxy.metric("shuntly_reloads_total");
    proxy.write(name, text);
    wait_until("the change is loaded", || proxy.metric("shuntly_reloads_total") > before);
}

/// Stalls a server, so that what is sent to it stays in flight until `Signal::CONT`.
pub fn stall(server: &Memcached) {
    server.process.signal(Signal::STOP);
    let threads = || std::fs::read_dir(format!("/proc/{}/task", server.process.0.id())).unwrap();
    let stopped = |thread: PathBuf| read(thread.join("status")).contains("(stopped)");
    wait_until("memcached stalls", || threads().all(|thread| stopped(thread.unwrap().path())));
}

/// Sends one request to a stalled server, and waits until the proxy has taken it.
pub fn send_in_flight(proxy: &Proxy, client: &mut Client, request: &str) {
    let received = || proxy.metric("shuntly_client_bytes_total{direction=\"received\"");
    let before = received();
    client.send(request);
    wait_until("it is in flight", || received() > before);
}

/// A `[pools.NAME]` table that outwaits any stall in these tests.
pub fn pool<'a>(name: &str, servers: impl IntoIterator<Item = &'a Memcached>) -> String {
    format!("[pools.{name}]\nservers = {}\ntimeout = \"60s\"\n", addresses(servers))
}

pub fn listens(port: u16) -> bool {
    std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
}
