//! A limit on open files that is too low for the workers and their servers.

use std::process::Command;

use crate::rig::*;
use crate::support::*;

const WORKERS: usize = 16;

/// One memcached, under this many loopback addresses.
fn backends(servers: u8) -> (Memcached, Vec<String>) {
    let port = free_port();
    let addresses = Vec::from_iter((1..=servers).map(|n| format!("127.0.0.{n}:{port}")));
    (Memcached::on(port, &["-c", "4096", "-l", &addresses[1..].join(",")]), addresses)
}

fn config(servers: &[String]) -> String {
    format!("threads = {WORKERS}\n[pools.main]\nservers = {servers:?}\ntimeout = '20s'")
}

fn start_with_1024_files(toml: &str) -> Proxy {
    let (folder, port, admin) = (folder(&[("shuntly.toml", toml)]), free_port(), free_port());
    let flags = format!("-c shuntly.toml --listen 127.0.0.1:{port} --admin 127.0.0.1:{admin}");
    let script = format!("ulimit -n 1024 && exec \"$0\" {flags} &>log");
    put(&folder.path().join("log"), "");
    let mut command = Command::new("bash");
    command.args(["-c", &script, &std::env::var("SHUNTLY").unwrap_or(SHUNTLY.into())]);
    let proxy =
        Proxy { process: Process::spawn(command.current_dir(&folder)), port, admin, folder };
    wait_until("shuntly is ready", || proxy.log().contains("ready"));
    proxy
}

/// Has every worker ask every server. Returns the clients, and how many gets failed.
fn ask_everywhere(proxy: &Proxy) -> (Vec<Client>, usize) {
    let mut clients = Vec::from_iter((0..WORKERS).map(|_| proxy.client()));
    let failed = clients.iter_mut().map(|client| {
        client.send(String::from_iter((0..1000).map(|n| format!("get k{n}\r\n"))));
        (0..1000).filter(|_| client.line() != "END").count()
    });
    let failed = failed.sum();
    (clients, failed)
}

#[test]
fn it_starts_the_workers_that_fit_and_says_what_to_raise() {
    let (_server, servers) = backends(100);
    let proxy = start_with_1024_files(&config(&servers));
    let numbers = ["1024 open files", "16 workers with 100", "need 1728", "the 4 now running"];
    assert_says(&proxy.log(), &numbers);
    assert_says(&proxy.log(), &["3456 or more", "LimitNOFILE", "at most 512 clients"]);
    let mut crowd = Vec::from_iter((0..400).map(|_| proxy.client()));
    assert_eq!(ask_everywhere(&proxy).1, 0);
    crowd.iter_mut().for_each(|client| assert_eq!(client.get("k"), None));
    assert_eq!(proxy.http("/healthz").0, 200);
}

#[test]
fn a_reload_past_the_limit_warns_and_locks_nobody_out() {
    let (_server, servers) = backends(100);
    let proxy = start_with_1024_files(&config(&servers[..2]));
    assert!(!proxy.log().contains("open files"));
    change(&proxy, "shuntly.toml", &config(&servers));
    wait_until("it warns", || proxy.log().contains("some requests will fail"));
    let (_clients, failed) = ask_everywhere(&proxy);
    assert!((1..WORKERS * 1000).contains(&failed), "{failed}");
    let mut crowd = Vec::from_iter((0..100).map(|_| proxy.client()));
    assert!(crowd[0].ask("version").starts_with("VERSION"));
    assert_eq!(crowd[99].line(), "ERROR Too many open connections");
    let stalled = Vec::from_iter((0..40).map(|_| Client::connect(proxy.admin)));
    assert_eq!(proxy.http("/healthz").0, 200);
    drop(stalled);
    assert_eq!(proxy.metric("shuntly_server_up"), 100.0);
    change(&proxy, "shuntly.toml", &config(&servers[..2]));
}
