//! `shuntly check`, `shuntly diff`, flags, variables, and errors at start.

use std::net::TcpListener;

use crate::rig::*;
use crate::support::*;

const POOL: &str = "[pools.main]\nservers = [\"127.0.0.1:1\"]\n";

/// Starting and checking must both fail with these words.
#[track_caller]
fn assert_refused(toml: &str, lua: &str, parts: &[&str]) {
    let folder = folder(&[("s.toml", toml), ("r.lua", lua)]);
    let start = ["--config", "s.toml", "--admin", "off", "--listen", "unix:s"];
    for arguments in [&["check", "s.toml"][..], &start] {
        let (code, output) = finish(&mut shuntly(&folder, arguments));
        assert_says(&output, parts);
        assert_eq!(code, 1, "{output}");
    }
}

#[test]
fn a_wrong_setting_exits_1_with_file_line_cause_and_fix() {
    for (line, parts) in [
        ("placment = \"jump\"", &["unknown key `placment`", "did you mean `placement`?"][..]),
        ("placement = \"ketema\"", &["did you mean `ketama`?"]),
        ("timeout = 500", &["not a duration", "\"250ms\""]),
        ("timeout = \"0s\"", &["timeout", "at least 1ms"]),
        ("max_bytes = \"1,5M\"", &["not a size", "64MiB"]),
        ("replicas = 2", &["replicas", "from 1 to 1"]),
        ("replicas = \"two\"", &["\"two\"", "a whole number"]),
        ("zone = \"${NOT_SET_ANYWHERE}\"", &["NOT_SET_ANYWHERE", "is not set"]),
        ("zone = \"open", &["string"]),
        ("zone\u{a0}= \"a\"", &["U+00A0", "retype"]),
        ("zone = \u{201c}a\u{201d}", &["U+201C", "retype"]),
        ("servers = []", &["duplicate key"]),
        ("threads = 2", &["unknown key `threads`", "above the first table"]),
        ("\"a`b\" = 2", &["unknown key `a`b`", "expected one of: servers"]),
        ("replicas = -1", &["`-1`", "a whole number, 0 or more"]),
        ("replicas = 99999999999999999999", &["99999999999999999999 is too large"]),
        ("repair = \"a, expected b\"", &["\"a, expected b\", expected true or false"]),
        ("zone = 1", &["`1`", "text in quotes"]),
        ("zone = 2026-01-01", &["2026-01-01", "put it in quotes"]),
        ("rejoin = true", &["`true`", "one of these in quotes: serve, flush"]),
        ("tls = true", &["`true`", "expected a table"]),
        ("tls = [\"ca.pem\"]", &["found a list, expected a table"]),
        ("embedded.growth_factor = \"2\"", &["a number without quotes"]),
    ] {
        assert_refused(&format!("{POOL}{line}\n"), "", &[&["s.toml:3: "], parts].concat());
    }
    assert_refused(
        "[pools.main]\nservers = [\n\"a:1\",\n\"cache\"]",
        "",
        &["s.toml:4: ", "host:port"],
    );
    assert_refused("\n[pools.main]\ndiscover = \"srv+a\"", "", &["s.toml:3: ", "dnssrv+name"]);
    for (toml, cause) in [
        ("\n[listen]\naddress = \"a:1\"", "for tables `[[name]]`"),
        ("[[listen]]\ntls = { cert = \"c\" }", "needs the key `key`"),
        ("[pools.main]\nservers = [11211]", "expected \"host:port\" or"),
        ("[pools.main]\nservers = [{ adress = \"a:1\" }]", "did you mean `address`?"),
    ] {
        assert_refused(toml, "", &["s.toml:2: ", cause]);
    }
    assert_refused("\n[pools.main]\n", "", &["s.toml:2: ", "exactly one of"]);
    assert_refused(
        &format!("{POOL}{}", POOL.replace("main", "b")),
        "",
        &["s.toml:1: routes", "Lua"],
    );
    assert_refused(
        &format!("\nroutes = \"no.lua\"\n{POOL}"),
        "",
        &["s.toml:2: ", "no.lua", "check the path"],
    );
    assert_refused(&format!("\nbuffer_memory = 1\n{POOL}"), "", &["s.toml:2: ", "at least 8MiB"]);
}

#[test]
fn a_wrong_script_exits_1_with_file_line_and_cause() {
    for (lua, cause) in [
        ("\nreturn pools.mian", "`main`"),
        ("\nreturn )", "near ')'"),
        ("\nreturn\u{a0}pools.main", "U+00A0"),
        ("\nreturn route.reject(\u{201c}no\u{201d})", "U+201C"),
        ("\nlocal a = 1", "`return`"),
    ] {
        assert_refused(&format!("routes = \"r.lua\"\n{POOL}"), lua, &["r.lua:2: ", cause]);
    }
}

#[test]
fn a_port_in_use_a_missing_file_or_a_wrong_flag_exits_1_with_the_fix() {
    let held = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = &held.local_addr().unwrap().to_string();
    let folder = folder(&[
        ("s.toml", &format!("{POOL}[[listen]]\naddress = \"{taken}\"")),
        ("file", "kept"),
    ]);
    for (arguments, parts) in [
        (&["--listen", taken, "--admin", "off"][..], &[taken, "in use", "--listen"][..]),
        (&["--listen", "unix:s", "--admin", taken], &[taken, "in use", "--admin off"]),
        (&["--config", "s.toml", "--admin", "off"], &["s.toml:4: ", "in use"]),
        (&["--listen", "unix:no/s", "--admin", "off"], &["unix:no/s", "create the folder"]),
        (&["--listen", "unix:file", "--admin", "off"], &["unix:file", "choose another"]),
        (&["--config", "no.toml"], &["cannot read no.toml", "check the path"]),
        (&["--server", "cache"], &["--server", "host:port"]),
        (&["--server", "127.0.0.1:1", "--memory", "8"], &["--memory", "leave it out"]),
        (&["--server", "127.0.0.1:1", "--config", "s.toml"], &["cannot be used with"]),
        (&["--memory", "lots"], &["--memory", "64MiB"]),
        (&["--threads", "0"], &["threads", "from 1 to"]),
    ] {
        let (code, output) = finish(&mut shuntly(&folder, arguments));
        assert_says(&output, parts);
        assert_eq!(code, 1, "{output}");
    }
    assert_eq!(read(folder.path().join("file")), "kept");
    assert!(!folder.path().join("s").exists());
}

#[test]
fn check_binds_and_contacts_nothing_and_finds_the_script_beside_the_file() {
    let held = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = held.local_addr().unwrap();
    let pools = format!(
        "[pools.a]\nservers = [\"{address}\"]\n[pools.b]\ndiscover = \"elasticache+{address}\""
    );
    let toml = format!("routes = \"r.lua\"\n[[listen]]\naddress = \"{address}\"\n{pools}");
    let folder = folder(&[("etc/s.toml", &toml), ("etc/r.lua", "return pools.a")]);
    // A container that is configured by variables must still be able to run it.
    let output = succeed(shuntly(&folder, &["check", "etc/s.toml"]).env("SHUNTLY_THREADS", "2"));
    assert_eq!(output, "etc/s.toml: ok\n");
    held.set_nonblocking(true).unwrap();
    assert!(held.accept().is_err());
}

#[test]
fn a_flag_beats_its_variable_which_beats_the_file() {
    let (port, admin) = (free_port(), free_port());
    let toml =
        "threads = 1\nadmin = \"off\"\n[pools.main]\nembedded = { memory = \"${SIZE:-8MiB}\" }";
    let folder = folder(&[("s.toml", toml)]);
    let mut command = shuntly(&folder, &["--threads", "3"]);
    command.envs([
        ("SHUNTLY_CONFIG", "s.toml"),
        ("SHUNTLY_THREADS", "2"),
        ("SHUNTLY_MEMORY", "16"),
    ]);
    command
        .env("SHUNTLY_LISTEN", format!("unix:s,127.0.0.1:{port}"))
        .env("SHUNTLY_LOG_FORMAT", "json");
    command.env("SHUNTLY_ADMIN", format!("127.0.0.1:{admin}"));
    let process =
        Process::spawn(command.stderr(std::fs::File::create(folder.path().join("log")).unwrap()));
    let proxy = Proxy { process, port, admin, folder };
    wait_until("it is ready", || proxy.log().contains("\"message\":\"ready\""));
    assert_eq!(proxy.client().stat("threads"), 3);
    assert_eq!(proxy.metric("shuntly_store_limit_bytes"), f64::from(16 << 20));
    assert!(proxy.path("s").exists());
}

#[test]
fn an_empty_variable_is_unset_and_a_list_may_have_spaces() {
    let ports = [free_port(), free_port()];
    let mut command = shuntly("/", &["--admin", "off"]);
    command.envs(["CONFIG", "SERVER", "THREADS", "MEMORY"].map(|it| (format!("SHUNTLY_{it}"), "")));
    command.env("SHUNTLY_LISTEN", ports.map(|port| format!("127.0.0.1:{port}")).join(", "));
    let _proxy = Process::spawn(command.env("SHUNTLY_LOG_LEVEL", "error"));
    wait_until("it listens on both", || ports.into_iter().all(listens));
    assert_eq!(Client::connect(ports[1]).set("k", "v"), "STORED");
}

#[test]
fn a_listener_with_an_empty_name_goes_by_its_address() {
    let toml = format!("listen = [{{ address = \"unix:a\", name = \"\" }}]\n{POOL}");
    let folder = folder(&[("s.toml", &toml)]);
    succeed(&mut shuntly(&folder, &["explain", "s.toml", "--listener", "unix:a", "k"]));
}

#[test]
fn explain_warns_of_an_overlong_key_and_ends_quietly_with_its_reader() {
    let folder = folder(&[("s.toml", POOL)]);
    let explain = |len| succeed(&mut shuntly(&folder, &["explain", "s.toml", &"k".repeat(len)]));
    assert!(explain(251).contains("refuses") && !explain(250).contains("refuses"));
    let mut piped = std::process::Command::new("sh");
    piped.args(["-c", "seq 100000 | $0 explain s.toml | head -1", SHUNTLY]);
    assert_eq!(succeed(piped.current_dir(&folder)), "1\n");
}

fn diff(old: &[(&str, &str)], new: &[(&str, &str)]) -> String {
    let [old, new] = [old, new].map(folder);
    succeed(shuntly(&old, &["diff", "s.toml"]).arg(new.path().join("s.toml")))
}

#[test]
fn diff_lists_changes_and_hides_passwords() {
    let old = format!(
        "threads = 1\nroutes = \"r.lua\"\n{POOL}username = \"u\"\npassword = \"secret1\"\nzone = \"a\"\n"
    );
    let new = old
        .replace("= 1", "= 2")
        .replace("secret1", "secret2")
        .replace("zone = \"a\"", "timeout = \"2s\"");
    let new = new + "[pools.near]\nembedded = {}\n";
    let files = |toml, lua| [("s.toml", toml), ("r.lua", lua)];
    let output = diff(&files(&*old, "return pools.main"), &files(&*new, "return pools.near"));
    assert_says(&output, &["~ threads: 1 -> 2", "threads needs a restart", "Lua routes differ"]);
    assert_says(
        &output,
        &["+ pools.main.timeout: \"2s\"", "- pools.main.zone: \"a\"", "~ pools.main.password"],
    );
    assert_says(&output, &["pool main: 0.0% of keys move", "pool near: added"]);
    assert!(!output.contains("secret"));
    let same = files(&*old, "return pools.main");
    assert_eq!(diff(&same, &same), "no changes\npool main: 0.0% of keys move\n");
}

#[test]
fn diff_sees_a_resized_store_and_a_script_of_any_name() {
    let toml = |size| format!("routes = \"routes\"\npools.a.embedded.memory = {size}");
    let old = [("s.toml", &*toml(8)), ("routes", "return pools.a")];
    let output = diff(&old, &[("s.toml", &toml(16)), ("routes", "return route.miss()")]);
    assert_says(&output, &["pools.a.embedded needs a restart", "Lua routes differ"]);
}

#[test]
fn diff_predicts_the_share_of_keys_that_a_reload_loses() {
    const KEYS: usize = 2000;
    let servers = [(); 4].map(|()| Memcached::start());
    for (placement, expected) in [("rendezvous", 25.0), ("modulo", 75.0)] {
        let toml =
            |count| format!("{}placement = \"{placement}\"\n", pool("main", &servers[..count]));
        let output = diff(&[("s.toml", &toml(3))], &[("s.toml", &toml(4))]);
        let share = output.split_once("pool main: ").unwrap().1.split_once('%').unwrap().0;
        let predicted: f64 = share.parse().unwrap();
        assert!((predicted - expected).abs() < 2.0, "{output}");

        let proxy = Proxy::start(&toml(3), "");
        let (mut client, keys) =
            (proxy.client(), Vec::from_iter((0..KEYS).map(|n| format!("{placement}{n}"))));
        client.expect(
            &String::from_iter(keys.iter().map(|key| format!("set {key} 0 0 0 noreply\r\n\r\n"))),
            "",
        );
        change(&proxy, "shuntly.toml", &toml(4));
        client.send(format!("get {}\r\n", keys.join(" ")));
        let lost = 100.0 * (KEYS - client.values().unwrap().len()) as f64 / KEYS as f64;
        assert!((lost - predicted).abs() < 5.0, "{lost}% were lost; {output}");
    }
}
