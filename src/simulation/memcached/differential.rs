//! The model against real memcached: `MEMCACHED`, or the one on the path.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use fastrand::Rng;

use super::{Command, Memcached};

const ITEM_LIMIT: usize = 1 << 20;

struct Real(Child, #[expect(dead_code, reason = "holds the socket")] tempfile::TempDir);

impl Drop for Real {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

fn start(options: &str) -> (Real, BufReader<UnixStream>) {
    let folder = tempfile::tempdir().unwrap();
    // As root it becomes `nobody`, who must be able to make the socket.
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let socket = folder.path().join("socket");
    let mut command =
        std::process::Command::new(std::env::var("MEMCACHED").unwrap_or("memcached".into()));
    command.args(["-o", options]);
    let child = command.args(["-u", "nobody", "-t", "1", "-s"]).arg(&socket).spawn();
    let real = Real(child.expect("cannot run memcached; scripts/test installs it"), folder);
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match UnixStream::connect(&socket) {
            Ok(stream) => {
                stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
                return (real, BufReader::new(stream));
            }
            Err(error) => assert!(Instant::now() < deadline, "memcached is not there: {error}"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// `token` is about the latest that the servers gave out.
fn random_command(rng: &mut Rng, token: u64, now: i64) -> String {
    let key = ["a", "b", "c"][rng.usize(..3)];
    let token = token.saturating_sub(rng.u64(..6)).max(1);
    let ttl = [0, 0, 0, 1000, 5000, now + 9000, -1, 2_592_001][rng.usize(..8)];
    let life = [0, 1000, 5000][rng.usize(..3)];
    let (flags, delta) = (rng.u32(..2) * 77, rng.u64(..30));
    let value = match rng.usize(..150) {
        0 => "x".repeat(ITEM_LIMIT - rng.usize(56..68)),
        1..30 => "text".into(),
        _ => rng.u64(..120).to_string(),
    };
    let len = value.len();
    let mut some = |flags: &[&str]| {
        let mut chosen = Vec::from_iter(flags.iter().filter(|_| rng.bool()));
        rng.shuffle(&mut chosen);
        String::from_iter(chosen.iter().map(|flag| format!(" {flag}")))
    };
    let (compare, touch) = (format!("C{token}"), format!("T{life}"));
    let meta = [
        format!("mg {key}{} k", some(&["v", "f", "s", "c", "t", "u", "O7"])),
        format!("mg {key}{} k", some(&["v", "t", &touch])),
        format!("mg {key}{} k", some(&["v", "c", "N1000"])),
        format!("mg YSBi b{} O1", some(&["v", "f"])),
        format!("md {key}{}", some(&["I", &compare])),
        format!("md {key} I{}", some(&[&touch])),
        format!("ma {key} D{delta}{}", some(&["v", "c", "t", "MD", "N1000", "J5"])),
        format!("ma {key}{}", some(&["v", &compare])),
    ];
    let stores = some(&["c", &compare, &format!("F{flags}"), &format!("T{ttl}")]);
    match rng.usize(..200) {
        0 => "flush_all".into(),
        1..5 => format!("ms YSBi {len} b{stores}\r\n{value}"),
        5..45 => {
            let mode = ["", "", " MR", " MA", " MP"][rng.usize(..5)];
            format!("ms {key} {len}{stores}{mode}\r\n{value}")
        }
        45..50 => format!("ms {key} {len} T{ttl} ME\r\n{value}"),
        50..80 => {
            let name = ["set", "set", "add", "replace", "append", "prepend"][rng.usize(..6)];
            format!("{name} {key} {flags} {ttl} {len}\r\n{value}")
        }
        80..90 => format!("cas {key} {flags} {ttl} {len} {token}\r\n{value}"),
        90..105 => format!("{} {key} b c", ["get", "gets"][rng.usize(..2)]),
        105..110 => format!("{} {ttl} {key}", ["gat", "gats"][rng.usize(..2)]),
        110..115 => format!("touch {key} {ttl}"),
        115..120 => format!("delete {key}"),
        120..130 => format!("{} {key} {delta}", ["incr", "decr"][rng.usize(..2)]),
        _ => meta[rng.usize(..meta.len())].clone(),
    }
}

/// Rounds each remaining life to the nearest thousand seconds, since real time passes.
fn rounded(reply: &[u8]) -> String {
    let round = |word: &str| match word.strip_prefix('t').map(|it| it.trim_end().parse::<u64>()) {
        Some(Ok(left)) => format!("t{}k ", (left + 500) / 1000),
        _ => word.into(),
    };
    let (line, rest) = str::from_utf8(reply).unwrap().split_once('\n').unwrap();
    String::from_iter(line.split_inclusive(' ').map(round)) + rest
}

#[test]
#[ignore = "needs memcached; scripts/test runs it"]
fn the_model_answers_as_memcached_does() {
    // While those threads hold an item, `incr` replaces it and so loses its marks.
    let (_real, mut stream) = start("no_lru_maintainer,no_lru_crawler");
    let mut model = Memcached::new(ITEM_LIMIT, 0);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
    let (mut rng, mut lines) = (Rng::with_seed(1), Vec::new());
    let mut ask = |text: &str| {
        stream.get_mut().write_all(format!("{text}mn\r\n").as_bytes()).unwrap();
        let mut reply = Vec::new();
        while !reply.ends_with(b"MN\r\n") {
            assert_ne!(stream.read_until(b'\n', &mut reply).unwrap(), 0, "memcached hung up");
        }
        reply
    };
    for _ in 0..10_000 {
        // Releases differ in which commands use up a token.
        let reply = ask("ms sync 0 c\r\n\r\n");
        model.last_cas =
            str::from_utf8(&reply[4..]).unwrap().lines().next().unwrap().parse().unwrap();
        let text = random_command(&mut rng, model.last_cas, now) + "\r\n";
        let (command, mut ours) = (Command::parse(text.as_bytes()).unwrap(), Vec::new());
        model.run(&command, now, &mut ours);
        ours.extend(b"MN\r\n");
        lines.push(command.line.to_owned());
        let (ours, theirs) = (rounded(&ours), rounded(&ask(&text)));
        let latest = &lines[lines.len().saturating_sub(20)..];
        assert!(ours == theirs, "{ours:.200?}, but memcached {theirs:.200?}, after {latest:#?}");
    }
}

#[test]
#[ignore = "needs memcached; scripts/test runs it"]
fn the_model_lists_keys_and_counts_flushes_as_memcached_does() {
    let ((_real, mut stream), mut model) = (start("no_lru_maintainer"), Memcached::new(1024, 0));
    let is_modelled = |it: &&str| ["key=", "size="].iter().any(|name| it.starts_with(name));
    let gist = |reply: &[u8]| {
        let lines = str::from_utf8(reply).unwrap().lines();
        let mut gist = Vec::from_iter(lines.map(|line| match line.split_once(' ') {
            Some(("STAT", stat)) if stat.starts_with("cmd_flush ") => stat.into(),
            Some(("STAT", stat)) if stat.starts_with("evictions ") => stat.into(),
            _ => String::from_iter(line.split(' ').filter(is_modelled)),
        }));
        gist.retain(|it| !it.is_empty());
        gist.sort();
        gist
    };
    for (text, end, facts) in [
        ("flush_all\r\n", "OK\r\n", 0),
        ("set a:b%~ 7 0 3\r\nxyz\r\n", "STORED\r\n", 0),
        ("ms YSBi 1 b\r\nx\r\n", "HD\r\n", 0),
        ("lru_crawler metadump hash\r\n", "END\r\n", 2),
        ("stats\r\n", "END\r\n", 2),
    ] {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        model.run(&Command::parse(text.as_bytes()).unwrap(), 0, &mut ours);
        stream.get_mut().write_all(text.as_bytes()).unwrap();
        while !theirs.ends_with(end.as_bytes()) {
            assert_ne!(stream.read_until(b'\n', &mut theirs).unwrap(), 0, "memcached hung up");
        }
        assert_eq!((gist(&ours), gist(&ours).len()), (gist(&theirs), facts), "{text}");
    }
}

#[test]
#[ignore = "needs memcached; scripts/test runs it"]
fn items_expire_and_a_delayed_flush_takes_effect_on_time() {
    let mut model = Memcached::new(ITEM_LIMIT, 0);
    let mut ask = |text: &str, now| {
        let mut reply = Vec::new();
        model.run(&Command::parse(text.as_bytes()).unwrap(), now, &mut reply);
        String::from_utf8(reply).unwrap()
    };
    ask("ms a 0 T2\r\n\r\n", 100);
    ask("ms b 0\r\n\r\n", 100);
    ask("flush_all 5\r\n", 100);
    assert_eq!([ask("mg a t\r\n", 101), ask("mg a t\r\n", 102)], ["HD t1\r\n", "EN\r\n"]);
    assert_eq!([ask("mg b\r\n", 104), ask("mg b\r\n", 105)], ["HD\r\n", "EN\r\n"]);
}
