//! This release and the previous one serve the same pools, from the same config and script.
//!
//! `cargo test --test fleet upgrade -- --ignored` runs these. `PREVIOUS_SHUNTLY` names the older
//! binary; without it, that is built from git history, once.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::gate::Fault;
use crate::rig::{BOARD, KEYS, Rig, Shape, key, notices, read_all};
use crate::support::{Memcached, Proxy, addresses, binary, wait_until};

const RELEASE: &str = "c38242e";
const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

static PREVIOUS: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("PREVIOUS_SHUNTLY").map(PathBuf::from).unwrap_or_else(|| {
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(RELEASE);
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["install", "--debug", "--locked", "--git", &format!("file://{REPOSITORY}")]);
        cargo.args(["--rev", RELEASE, "shuntly", "--root"]).arg(&root);
        succeed(cargo.arg("--target-dir").arg(root.join("target")));
        root.join("bin/shuntly")
    })
});

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a check on empty servers with the previous release as its first proxy, and then with this one.
fn both_ways(settings: &str, route: &str, check: impl Fn(&Proxy, &Proxy)) {
    for binaries in [[&*PREVIOUS, &binary()], [&binary(), &*PREVIOUS]] {
        let servers = [(); 4].map(|()| Memcached::start());
        let (main, gutter) = (addresses(&servers[..3]), addresses(&servers[3..]));
        let toml = format!(
            "threads = 1\n[pools.gutter]\nservers = {gutter}\ntimeout = '30s'\n\
             [pools.main]\nservers = {main}\ntimeout = '30s'\n{settings}"
        );
        let [one, other] =
            binaries.map(|it| Proxy::start_as(it, &toml, &format!("return {route}")));
        check(&one, &other);
    }
}

#[test]
#[ignore = "needs the previous release"]
fn its_example_configs_and_scripts_load_and_pass_their_cases() {
    let folder = tempfile::tempdir().unwrap();
    let unpack = format!("git -C \"$0\" archive {RELEASE} config scripts | tar -x");
    succeed(Command::new("sh").args(["-c", &unpack, REPOSITORY]).current_dir(&folder));
    let names = |below: &str, extension: &str| {
        let files = folder.path().join(below).read_dir().unwrap();
        let names = files.map(|it| it.unwrap().file_name().into_string().unwrap());
        let names = Vec::from_iter(names.filter(|it| it.ends_with(extension)));
        assert!(names.len() >= 5);
        names
    };
    let run = |arguments: &[&str], routes: &str| {
        succeed(Command::new(binary()).args(arguments).env("ROUTES", routes).current_dir(&folder))
    };
    names("config", ".toml").iter().for_each(|it| _ = run(&["check", &format!("config/{it}")], ""));
    run(&["test", "config/routed.toml", "config/routed.test.lua"], "");
    for script in names("scripts/cases", ".lua") {
        run(&["test", "scripts/cases/pools.toml", &format!("scripts/cases/{script}")], &script);
    }
}

#[test]
#[ignore = "needs the previous release"]
fn its_metrics_and_admin_paths_are_still_served() {
    let server = Memcached::start();
    let toml = format!("[pools]\nown.embedded = {{}}\nmain.servers = {}", addresses([&server]));
    let [old, new] = [&*PREVIOUS, &binary()].map(|binary| {
        let proxy =
            Proxy::start_as(binary, &toml, "return route.prefix({ a = pools.own }, pools.main)");
        ["a", "b"].iter().for_each(|key| _ = proxy.client().set(key, "v"));
        for path in ["/", "/healthz", "/readyz", "/status", "/explain?key=a"] {
            assert_eq!(proxy.http(path).0, 200, "{path}");
        }
        let page = proxy.http("/metrics").1;
        BTreeSet::from_iter(page.lines().filter(|it| it.starts_with("# TYPE ")).map(String::from))
    });
    assert!(old.len() > 40 && old.is_subset(&new), "{:?}", Vec::from_iter(old.difference(&new)));
}

#[test]
#[ignore = "needs the previous release"]
fn both_place_keys_alike() {
    for (settings, route) in [
        ("", "pools.main"),
        ("replicas = 2", "pools.main"),
        ("placement = 'ketama'", "pools.main"),
        ("salt = 's'\nhash_tag = ':0'", "route.hash { pools.main, pools.gutter }"),
    ] {
        both_ways(settings, route, |writer, reader| {
            let mut client = writer.client();
            (0..KEYS).for_each(|it| assert_eq!(client.set(&key(it), key(it)), "STORED"));
            assert_eq!(
                read_all(reader.client()),
                Vec::from_iter((0..KEYS).map(|it| Some(key(it))))
            );
        });
    }
}

#[test]
#[ignore = "needs the previous release"]
fn chunks_and_digests_are_read_and_deleted_by_the_other() {
    both_ways("", "route.digest { route.chunk { pools.main } }", |writer, reader| {
        let value = String::from_iter((0..400_000).map(|it| format!("{it} ")));
        for key in ["short".into(), "long".repeat(100)] {
            assert_eq!(writer.client().set(&key, &value), "STORED");
            assert!(reader.client().get(&key).unwrap() == value);
            assert_eq!(reader.client().ask(&format!("delete {key}")), "DELETED");
            assert_eq!(writer.client().get(&key), None);
        }
    });
}

#[test]
#[ignore = "needs the previous release"]
fn a_namespace_is_read_and_dropped_by_the_other() {
    both_ways("", "route.namespace { pools.main }", |writer, reader| {
        let mut client = writer.client();
        assert_eq!([client.set("user:1:name", "a"), client.set("user:2:name", "b")], ["STORED"; 2]);
        assert_eq!(reader.client().get("user:1:name").unwrap(), "a");
        assert_eq!(reader.client().ask("delete user:1:*"), "DELETED");
        wait_until("the drop shows", || client.get("user:1:name").is_none());
        assert_eq!(client.get("user:2:name").unwrap(), "b");
    });
}

#[test]
#[ignore = "needs the previous release"]
fn a_lock_makes_the_others_readers_wait() {
    both_ways("", "route.lease { pools.main, wait = '30s', hold = '60s' }", |holder, other| {
        let (mut winner, mut waiter) = (holder.client(), other.client());
        assert_eq!(winner.get("page"), None);
        waiter.send("get page\r\n");
        wait_until("it waits", || other.metric("shuntly_lease_waits_total") == 1.0);
        assert_eq!(winner.set("page", "made"), "STORED");
        assert_eq!(waiter.values().unwrap(), [("page".into(), b"made".to_vec())]);
    });
}

#[test]
#[ignore = "needs the previous release"]
fn a_marked_token_is_good_once_at_the_other() {
    both_ways("", "route.failover { pools.main, pools.gutter }", |one, other| {
        one.client().set("k", "1");
        let token: u64 = one.client().ask("mg k c")[4..].parse().unwrap();
        assert!(token > u32::MAX.into(), "{token} has no mark");
        let cas = format!("cas k 0 0 1 {token}\r\n2\r\n");
        other.client().expect(&cas.repeat(2), "STORED\r\nEXISTS\r\n");
    });
}

#[test]
#[ignore = "needs the previous release"]
fn both_serve_through_an_outage_and_neither_is_stale_after_it() {
    for shape in [Shape::Replicas, Shape::Gutter, Shape::Replicate] {
        let (rig, new) = Rig::filled(shape, "");
        let old = rig.proxy_as(&PREVIOUS);
        rig.assert_all_hit(&old);
        for writer in [&new, &old] {
            rig.victim().fail(Fault::Cut);
            rig.write(writer);
            let is_posted = rig.gates[1..].iter().any(|it| !notices(it).is_empty());
            assert!(is_posted || std::ptr::eq(writer, &old));
            [&old, &new].into_iter().for_each(|it| rig.assert_all_hit(it));
            rig.victim().heal();
            // The previous release reads no board, so nothing is promised until the writer has delivered.
            [&new, &old].into_iter().for_each(|it| rig.settle(it));
            [&old, &new].into_iter().for_each(|it| rig.assert_fresh(it));
            rig.write(&old);
        }
    }
}

#[test]
#[ignore = "needs the previous release"]
fn it_reads_a_refilled_server_and_may_flush_the_fleets_items() {
    let (mut rig, new) = Rig::filled(Shape::Replicas, "");
    let old = rig.proxy_as(&PREVIOUS);
    let is_safe = || new.http("/safe-to-restart").0 == 200;
    wait_until("every server is whole", is_safe);
    rig.victim().fail(Fault::Cut);
    rig.gates[0].server.restart();
    rig.victim().heal();
    let held = |rig: &Rig| read_all(rig.victim().direct()).iter().flatten().count();
    wait_until("it is refilled", || is_safe() && held(&rig) == rig.exposed().count());
    assert!(new.metric("shuntly_refilled_items_total") > 0.0);
    rig.settle(&old);
    // Some keys now have no other copy than the refilled one.
    rig.gates[1].fail(Fault::Cut);
    rig.assert_all_hit(&old);
    rig.write(&new);
    rig.gates[1].heal();
    [&new, &old].into_iter().for_each(|it| rig.settle(it));

    let has_board = || rig.gates.iter().any(|it| it.direct().get(BOARD).is_some());
    assert!(has_board());
    assert_eq!(old.client().ask("flush_all"), "OK");
    assert_eq!(read_all(new.client()), vec![None; KEYS]);
    rig.write(&new);
    rig.assert_all_hit(&old);
    wait_until("every server is whole again", is_safe);
}
