//! The binary from end to end, with no other program: its servers are more copies of itself.
//! This is the suite of a plain `cargo test`.

#[path = "../support/mod.rs"]
mod support;

use support::*;

const KEYS: usize = 100;

/// Three servers, and a proxy over them with these settings for its pool.
fn fleet(settings: &str, lua: &str) -> ([Proxy; 3], Proxy) {
    let servers = [(); 3].map(|()| Proxy::with_flags(&["--threads", "1"]));
    let addresses = servers.each_ref().map(|it| format!("127.0.0.1:{}", it.port));
    let toml = format!("threads = 2\n[pools.main]\nservers = {addresses:?}\ntimeout = '30s'\n");
    (servers, Proxy::start(&(toml + settings), lua))
}

fn fill(proxy: &Proxy) {
    let mut client = proxy.client();
    (0..KEYS).for_each(|it| assert_eq!(client.set(&format!("k{it}"), it.to_string()), "STORED"));
}

fn hits(proxy: &Proxy) -> usize {
    let mut client = proxy.client();
    (0..KEYS).filter(|it| client.get(&format!("k{it}")) == Some(it.to_string())).count()
}

#[test]
fn a_pool_shards_its_keys() {
    let (servers, proxy) = fleet("", "");
    fill(&proxy);
    assert_eq!(hits(&proxy), KEYS);
    let shares = servers.each_ref().map(hits);
    assert!(shares.iter().sum::<usize>() == KEYS && !shares.contains(&0), "{shares:?}");
    assert_eq!(proxy.metric("shuntly_requests_total{command=\"get\",result=\"hit\""), KEYS as f64);
}

#[test]
fn replicas_outlive_a_server() {
    let (mut servers, proxy) = fleet("replicas = 2", "");
    fill(&proxy);
    wait_until("every copy is stored", || servers.iter().map(hits).sum::<usize>() == 2 * KEYS);
    servers[0].process.kill();
    assert_eq!(hits(&proxy), KEYS);
}

#[test]
fn a_changed_script_takes_effect_on_an_open_connection() {
    let (_servers, proxy) = fleet("", "return pools.main");
    let mut client = proxy.client();
    client.expect("set a 0 0 1\r\n1\r\nms b 1\r\n2\r\n", "STORED\r\nHD\r\n");
    proxy.write("routes.lua", "return route.prefix({ a = route.miss() }, pools.main)");
    wait_until("the script is loaded", || client.get("a").is_none());
    assert_eq!(client.get("b").unwrap(), "2");
}

#[test]
fn the_man_pages_and_completions_know_the_flags_and_subcommands() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| {
        let mut command = std::process::Command::new(binary());
        let output = command.args(arguments).current_dir(&folder).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    for shell in ["bash", "zsh", "fish"] {
        let (code, script) = run(&["completions", shell]);
        assert!(code == 0 && script.contains("listen") && script.contains("explain"), "{script}");
    }
    assert_eq!(run(&["man", "man1"]).0, 0);
    let page = |name| std::fs::read_to_string(folder.path().join("man1").join(name)).unwrap();
    assert!(page("shuntly.1").contains(r"\-\-listen"));
    assert!(page("shuntly-import-mcrouter.1").contains(".SH SYNOPSIS"));
    assert_eq!(run(&["man", "man1/shuntly.1"]).0, 1);
}
