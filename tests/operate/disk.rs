//! `dir` and `disk`: a store that outlives its process, and is larger than its memory.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::TempDir;

use crate::rig::*;
use crate::support::*;

const TIER: &str = ", disk = 64";
const KEYS: usize = 4000;

fn config(dir: &Path, more: &str) -> String {
    let dir = dir.join("store");
    format!("[pools.main]\nembedded = {{ memory = 2, dir = {dir:?}{more} }}\n")
}

fn start(dir: &TempDir, more: &str) -> Proxy {
    Proxy::start(&config(dir.path(), more), "")
}

fn stop(mut proxy: Proxy) -> String {
    proxy.process.signal(Signal::TERM);
    assert_eq!(exit_code(&mut proxy.process), 0);
    proxy.log()
}

fn disk(proxy: &Proxy, name: &str) -> f64 {
    proxy.metric(&format!("shuntly_store_disk_{name}{{pool=\"main\"}}"))
}

fn value(n: usize) -> String {
    format!("{n:01000}")
}

/// Twice what memory holds.
fn fill(client: &mut Client) {
    (0..KEYS).for_each(|n| assert_eq!(client.set(&format!("k{n}"), value(n)), "STORED"));
}

fn contents(dir: &TempDir) -> BTreeMap<String, Vec<u8>> {
    let files = std::fs::read_dir(dir.path().join("store")).unwrap().map(Result::unwrap);
    files
        .map(|it| (it.file_name().into_string().unwrap(), std::fs::read(it.path()).unwrap()))
        .collect()
}

fn number(line: &str, flag: char) -> u64 {
    line.split(' ').find_map(|word| word.strip_prefix(flag)).unwrap().parse().unwrap()
}

#[test]
fn a_stop_saves_items_with_their_flags_tokens_and_expiry() {
    let dir = folder(&[]);
    let path = dir.path().join("store");
    let start = || Proxy::with_flags(&["--dir", path.to_str().unwrap()]);
    let proxy = start();
    let token = number(&proxy.client().ask("ms k 1 F77 T1000 c\r\nv"), 'c');
    assert_says(&stop(proxy), &["saved the store"]);
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&path), 0o700);
    assert!(contents(&dir).keys().all(|name| mode(&path.join(name)) == 0o600));
    let mut proxy = start();
    let line = proxy.client().ask("mg k f t c");
    assert_eq!((number(&line, 'f'), number(&line, 'c')), (77, token));
    assert!((900..=1000).contains(&number(&line, 't')));
    let newer = number(&proxy.client().ask("ms k 1 c\r\nw"), 'c');
    assert!(newer > token);
    // What was saved has been consumed.
    proxy.process.kill();
    let proxy = start();
    assert_eq!(proxy.client().get("k"), None);
    assert!(number(&proxy.client().ask("ms k 1 c\r\nx"), 'c') > newer);
}

#[test]
fn every_command_works_on_an_item_that_is_on_disk_as_it_does_on_memcached() {
    let (dir, server) = (folder(&[]), Memcached::start());
    let proxy = start(&dir, TIER);
    let commands = [
        "add K 0 0 1\r\nx",
        "replace K 0 0 1\r\nx",
        "append K 0 0 1\r\n1",
        "prepend K 0 0 1\r\n1",
        "cas K 0 0 1 99999999\r\nx",
        "incr K 5",
        "decr K 5",
        "touch K -1",
        "touch K 100",
        "delete K",
        "mg K s f",
        "md K I",
        "ms K 1 MA\r\n7",
        "set K 0 0 1\r\nx",
    ];
    let (mut ours, mut theirs) = (proxy.client(), server.client());
    for n in 0..commands.len() {
        for client in [&mut ours, &mut theirs] {
            client.ask(&format!("set c{n} 9 0 2\r\n42"));
        }
    }
    fill(&mut ours);
    for (n, command) in commands.iter().enumerate() {
        let (key, command) = (format!("c{n}"), command.replace('K', &format!("c{n}")));
        assert_eq!(ours.ask(&command), theirs.ask(&command), "{command}");
        assert_eq!(ours.get(&key), theirs.get(&key), "{command}");
    }
    assert_eq!(disk(&proxy, "hits_total") as usize, commands.len() - 1);
    let items = KEYS + commands.len() - 2;
    assert_eq!(ours.stat("curr_items") as usize, items);
    ours.send("lru_crawler metadump all\r\n");
    let line = || {
        let mut line = String::new();
        std::io::BufRead::read_line(&mut ours.0, &mut line).unwrap();
        Some(line).filter(|line| line.starts_with("key="))
    };
    assert_eq!(std::iter::from_fn(line).count(), items);
    assert_eq!(ours.ask("flush_all"), "OK");
    assert_eq!((ours.get("k0"), ours.stat("curr_items")), (None, 0));
    wait_until("the files are gone", || disk(&proxy, "bytes") < 1000.0);
}

#[test]
fn a_kill_keeps_most_items_and_none_that_was_changed_or_flushed() {
    let dir = folder(&[]);
    let mut proxy = start(&dir, TIER);
    let mut client = proxy.client();
    fill(&mut client);
    wait_until("they are written", || disk(&proxy, "written_bytes_total") > 1_500_000.0);
    assert_eq!(
        (client.set("k1", "new"), client.ask("delete k2")),
        ("STORED".into(), "DELETED".into())
    );
    proxy.process.kill();
    let mut proxy = start(&dir, TIER);
    let mut client = proxy.client();
    assert_eq!((client.get("k1"), client.get("k2")), (None, None));
    (3..1000).for_each(|n| assert_eq!(client.get(&format!("k{n}")), Some(value(n))));
    assert_eq!(client.ask("flush_all"), "OK");
    proxy.process.kill();
    assert_eq!(start(&dir, TIER).client().stat("curr_items"), 0);
}

#[test]
fn only_a_proxy_that_serves_touches_a_dir_and_only_one_at_a_time() {
    let dir = folder(&[("cases.lua", "")]);
    let proxy = start(&dir, TIER);
    proxy.client().set("k", "v");
    put(&dir.path().join("a.toml"), &config(dir.path(), TIER));
    let (code, said) =
        finish(&mut shuntly(&dir, &["-c", "a.toml", "-l", "127.0.0.1:0", "--admin", "off"]));
    assert_eq!(code, 1);
    assert_says(&said, &["is in use by another process"]);
    succeed(&mut shuntly(&dir, &["check", "a.toml"]));
    stop(proxy);
    let before = contents(&dir);
    succeed(&mut shuntly(&dir, &["check", "a.toml"]));
    succeed(&mut shuntly(&dir, &["diff", "a.toml", "a.toml"]));
    let other = Proxy::start("[pools.other]\nembedded = {}\n", "");
    let taken = format!("[[listen]]\naddress = \"127.0.0.1:{}\"\n", other.admin);
    let (code, _) =
        finish(&mut shuntly(&dir, &["-c", "a.toml", "-l", &format!("127.0.0.1:{}", other.port)]));
    assert_eq!(code, 1);
    other.write(
        "shuntly.toml",
        &format!("routes = \"absent.lua\"\n{taken}{}", config(dir.path(), TIER)),
    );
    wait_until("it is refused", || other.log().contains("is refused"));
    assert!(contents(&dir) == before);
    // A reload that succeeds opens it, and one that removes the pool leaves nothing to go stale.
    change(&other, "shuntly.toml", &config(dir.path(), TIER));
    assert_eq!(other.client().get("k").as_deref(), Some("v"));
    change(&other, "shuntly.toml", "[pools.other]\nembedded = {}\n");
    stop(other);
    assert_eq!(start(&dir, TIER).client().get("k"), None);
}

#[test]
fn a_bad_file_is_named_and_skipped_and_a_stranger_s_is_left_alone() {
    type Harm = fn(&mut Vec<u8>);
    let harms: [(&str, Harm, &str); 4] = [
        (".state", |file| file[8] = 2, "is from a newer release"),
        (".state", |file| file[40] ^= 1, "is damaged"),
        (".journal", |file| _ = file.pop(), "is truncated"),
        (".items", |file| *file.last_mut().unwrap() ^= 1, "is damaged"),
    ];
    for (ending, harm, said) in harms {
        let dir = folder(&[]);
        let proxy = start(&dir, TIER);
        proxy.client().set("k", "v");
        stop(proxy);
        let (name, mut bytes) =
            contents(&dir).into_iter().find(|it| it.0.ends_with(ending)).unwrap();
        harm(&mut bytes);
        std::fs::write(dir.path().join("store").join(&name), bytes).unwrap();
        put(&dir.path().join("store/shuntly-notes.items"), "mine");
        let proxy = start(&dir, TIER);
        assert_eq!((proxy.client().get("k"), disk(&proxy, "up")), (None, 1.0));
        assert_says(&stop(proxy), &[&name, said]);
        assert_eq!(contents(&dir)["shuntly-notes.items"], b"mine");
    }
}

#[test]
fn a_disk_that_cannot_be_used_leaves_a_memory_cache() {
    for at_start in [true, false] {
        let dir = folder(if at_start { &[("store", "not a directory")] } else { &[] });
        let proxy = start(&dir, TIER);
        if !at_start {
            std::fs::remove_dir_all(dir.path().join("store")).unwrap();
        }
        fill(&mut proxy.client());
        wait_until("the disk is given up", || disk(&proxy, "up") == 0.0);
        assert_eq!(proxy.client().get("k3999"), Some(value(3999)));
        assert_says(&proxy.http("/status").1, &["\"up\":false"]);
        assert_eq!(stop(proxy).matches("the disk is given up").count(), 1);
    }
}

#[test]
fn a_dir_that_is_away_for_a_while_brings_back_nothing_stale() {
    for at_start in [true, false] {
        let dir = folder(&[]);
        let [here, away] = ["store", "away"].map(|name| dir.path().join(name));
        let proxy = start(&dir, TIER);
        proxy.client().set("k", "old");
        stop(proxy);
        let running = (!at_start).then(|| start(&dir, TIER));
        put(&away, "not a directory");
        let swap = || renameat_with(CWD, &here, CWD, &away, RenameFlags::EXCHANGE).unwrap();
        swap();
        let mut proxy = running.unwrap_or_else(|| start(&dir, TIER));
        fill(&mut proxy.client());
        if at_start {
            wait_until("it says so", || proxy.log().contains("empty it before the next start"));
        }
        swap();
        assert_eq!(proxy.client().set("k", "new"), "STORED");
        match at_start {
            true => drop(stop(proxy)),
            false => proxy.process.kill(),
        }
        assert_ne!(start(&dir, TIER).client().get("k").as_deref(), Some("old"));
    }
}

#[test]
fn a_crash_loop_pushes_no_item_out() {
    let dir = folder(&[]);
    let proxy = start(&dir, TIER);
    proxy.client().set("k", "v");
    stop(proxy);
    let files = [(); 3].map(|()| {
        start(&dir, TIER).process.kill();
        Vec::from_iter(contents(&dir).into_keys())
    });
    assert_eq!(files[0], files[2]);
    assert_eq!(start(&dir, TIER).client().get("k").as_deref(), Some("v"));
}

#[test]
fn a_limit_on_the_size_of_files_leaves_a_memory_cache() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let dir = folder(&[]);
    let proxy = start(&dir, TIER);
    let limit = Rlimit { current: Some(100_000), maximum: Some(100_000) };
    prlimit(Some(Pid::from_child(&proxy.process.0)), Resource::Fsize, limit).unwrap();
    fill(&mut proxy.client());
    wait_until("the disk is given up", || disk(&proxy, "up") == 0.0);
}

#[test]
fn a_disk_larger_than_its_file_system_is_warned_of() {
    let dir = folder(&[]);
    let system = rustix::fs::statvfs(dir.path()).unwrap();
    for mib in [1, 1 << 20] {
        let said = stop(start(&dir, &format!(", disk = {mib}")));
        let is_too_large = mib << 20 > system.f_bavail * system.f_frsize;
        assert_eq!(said.contains("`disk` is more than the file system"), is_too_large);
    }
}

#[test]
fn a_stand_in_does_not_save_what_it_held_for_a_server_that_is_still_away() {
    let dir = folder(&[]);
    let away = format!("[pools.away]\nservers = [\"127.0.0.1:{}\"]\n", free_port());
    let lua = "return route.prefix({ f = route.failover { pools.away, pools.main } }, pools.main)";
    let proxy = Proxy::start(&(config(dir.path(), "") + &away), lua);
    assert_eq!([proxy.client().set("f:k", "v"), proxy.client().set("k", "v")], ["STORED"; 2]);
    stop(proxy);
    let proxy = start(&dir, "");
    assert_eq!((proxy.client().get("f:k"), proxy.client().get("k")), (None, Some("v".into())));
}

#[test]
fn near_copies_are_not_saved() {
    let (dir, server) = (folder(&[]), Memcached::start());
    let toml = config(dir.path(), TIER) + &pool("far", [&server]);
    let proxy =
        Proxy::start(&toml, "return route.near { pools.far, cache = pools.main, ttl = '1h' }");
    server.client().set("k", "old");
    wait_until("there is a copy", || {
        proxy.client().get("k").is_some() && proxy.client().stat("curr_items") == 1
    });
    stop(proxy);
    assert_eq!(start(&dir, TIER).client().stat("curr_items"), 0);
}
