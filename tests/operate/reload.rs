//! What a reload notices, what it keeps, and what it refuses.

use std::os::unix::fs::symlink;

use crate::rig::*;
use crate::support::*;

const EMBEDDED: &str = "[pools.main]\nembedded = { memory = \"8MiB\" }\n";

fn rejects(message: &str) -> String {
    format!("return route.reject(\"{message}\")\n")
}

#[track_caller]
fn wait_for_answer(client: &mut Client, message: &str) {
    wait_until(message, || client.ask("get k") == format!("SERVER_ERROR {message}"));
}

#[test]
fn sighup_reloads_and_an_embedded_pool_keeps_its_items_and_counters() {
    let proxy = Proxy::start(EMBEDDED, "");
    let mut client = proxy.client();
    client.set("k", "kept");
    proxy.process.signal(Signal::HUP);
    wait_until("it reloads", || proxy.metric("shuntly_config_generation") == 2.0);
    change(&proxy, "shuntly.toml", &format!("zone = \"a\"\n{EMBEDDED}"));
    assert_eq!(client.get("k").as_deref(), Some("kept"));
    wait_until("both are counted", || proxy.metric("shuntly_requests_total") == 2.0);
}

#[test]
fn a_change_in_the_script_or_in_a_module_takes_effect() {
    let proxy = Proxy::start(EMBEDDED, &rejects("first"));
    let mut client = proxy.client();
    proxy.write("routes.lua", &rejects("second"));
    wait_for_answer(&mut client, "second");

    // The module is missing at first, so the watch must cover files that a refused load tried.
    proxy.write("routes.lua", "return require(\"lib.answer\")");
    wait_until("it is refused", || proxy.metric("shuntly_config_ok") == 0.0);
    for message in ["third", "fourth"] {
        proxy.write("lib/answer.lua", &rejects(message));
        wait_for_answer(&mut client, message);
    }
}

#[test]
fn a_configmap_symlink_swap_takes_effect() {
    let proxy = Proxy::start(EMBEDDED, &rejects("plain"));
    let toml = read(proxy.path("shuntly.toml"));
    let link = |target: &str, name: &str| {
        symlink(target, proxy.path("link")).unwrap();
        std::fs::rename(proxy.path("link"), proxy.path(name)).unwrap();
    };
    for version in 1..=3 {
        proxy.write(&format!("..{version}/shuntly.toml"), &toml);
        proxy.write(&format!("..{version}/routes.lua"), &rejects(&format!("v{version}")));
        link(&format!("..{version}"), "..data");
        match version {
            1 => ["shuntly.toml", "routes.lua"]
                .into_iter()
                .for_each(|it| link(&format!("..data/{it}"), it)),
            _ => std::fs::remove_dir_all(proxy.path(&format!("..{}", version - 1))).unwrap(),
        }
        wait_for_answer(&mut proxy.client(), &format!("v{version}"));
    }
}

#[test]
fn files_with_crlf_and_a_byte_order_mark_load() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let proxy = Proxy::with_files(&[
        ("shuntly.toml", &windows(&format!("routes = \"routes.lua\"\n{EMBEDDED}"))),
        ("routes.lua", &windows("-- A comment\nreturn require(\"answer\")\n")),
        ("answer.lua", &windows(&rejects("first"))),
    ]);
    wait_for_answer(&mut proxy.client(), "first");
    proxy.write("answer.lua", &windows(&rejects("second")));
    wait_for_answer(&mut proxy.client(), "second");
}

#[test]
fn a_request_in_flight_finishes_on_the_old_pool_before_the_clients_next() {
    let (old, new) = (Memcached::start(), Memcached::start());
    let proxy = Proxy::start(&pool("main", [&old]), "");
    let mut client = proxy.client();
    client.set("k", "old");
    new.client().set("k", "new");
    stall(&old);
    send_in_flight(&proxy, &mut client, "get k\r\n");
    change(&proxy, "shuntly.toml", &pool("main", [&new]));
    wait_until("others are served meanwhile", || proxy.client().get("k").as_deref() == Some("new"));
    client.send("get k\r\n");
    old.process.signal(Signal::CONT);
    client.expect("", "VALUE k 0 3\r\nold\r\nEND\r\nVALUE k 0 3\r\nnew\r\nEND\r\n");

    let mut direct = old.client();
    wait_until("the old server is let go", || direct.stat("curr_connections") == 1);
    assert!(!proxy.http("/metrics").1.contains(&old.address()));
}

#[test]
fn an_unchanged_server_keeps_its_connections() {
    let [kept, other, added] = [(); 3].map(|()| Memcached::start());
    // A change of members begins a patrol, which opens a connection of its own.
    let toml = |name, servers| format!("threads = 1\n{}refill = false", pool(name, servers));
    let proxy = Proxy::start(&toml("main", vec![&kept, &other]), "");
    let (mut client, mut direct) = (proxy.client(), kept.client());
    (0..50).for_each(|n| assert_eq!(client.set(&format!("k{n}"), "v"), "STORED"));
    // As a witness it has one more connection, which must stay too.
    wait_until("its board is read", || direct.stat("cmd_touch") > 0);
    let connections = direct.stat("total_connections");
    for (name, servers) in [("main", vec![&kept, &other, &added]), ("renamed", vec![&kept, &other])]
    {
        change(&proxy, "shuntly.toml", &toml(name, servers));
        let writes = direct.stat("cmd_set");
        (0..50).for_each(|n| assert_eq!(client.set(&format!("k{n}"), "v"), "STORED"));
        assert!(direct.stat("cmd_set") > writes);
        assert_eq!(direct.stat("total_connections"), connections);
    }
}

#[test]
fn an_unchanged_server_keeps_its_health_and_missed_writes() {
    let port = free_port();
    let toml =
        format!("[pools.main]\nservers = [\"127.0.0.1:{port}\"]\nprobe_interval = \"20ms\"\n");
    let proxy = Proxy::start(&toml, "");
    assert!(proxy.client().ask("delete k").starts_with("SERVER_ERROR"));

    change(&proxy, "shuntly.toml", &format!("{toml}timeout = \"20s\"\n"));
    assert_eq!(proxy.metric("shuntly_server_up"), 0.0);
    assert_eq!(proxy.metric("shuntly_server_owed_keys"), 1.0);
    let server = Memcached::on(port, &[]);
    wait_until("the server is back", || proxy.metric("shuntly_server_up") == 1.0);
    assert_eq!(server.client().stat("delete_misses"), 1);
}

#[test]
fn listeners_come_and_go_and_their_clients_stay() {
    let first = format!("{EMBEDDED}[[listen]]\naddress = \"127.0.0.1:${{PORT}}\"\n");
    let with = |port: u16| {
        format!(
            "{first}[[listen]]\naddress = \"127.0.0.1:{port}\"\n[[listen]]\naddress = \"unix:s\"\n"
        )
    };
    let (proxy, port) = (Proxy::start(&first, ""), free_port());
    change(&proxy, "shuntly.toml", &with(port));
    let mut client = Client::connect(port);
    assert_eq!(client.set("k", "v"), "STORED");
    std::os::unix::net::UnixStream::connect(proxy.path("s")).unwrap();

    change(&proxy, "shuntly.toml", &first);
    wait_until("they close", || !listens(port) && !proxy.path("s").exists());
    assert_eq!(client.get("k").as_deref(), Some("v"));

    let taken = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    proxy.write("shuntly.toml", &with(port));
    wait_until("it is refused", || proxy.log().contains("in use"));
    assert!(!proxy.path("s").exists());
    assert_eq!(proxy.client().get("k").as_deref(), Some("v"));
    drop(taken);
    proxy.process.signal(Signal::HUP);
    wait_until("a signal tries again", || proxy.metric("shuntly_config_ok") == 1.0);
    assert_eq!(Client::connect(port).get("k").as_deref(), Some("v"));
}

#[test]
fn a_changed_listener_applies_to_connected_clients() {
    let toml = |allowed: bool| {
        format!("{EMBEDDED}[[listen]]\naddress = \"127.0.0.1:${{PORT}}\"\nflush_all = {allowed}\n")
    };
    let proxy = Proxy::start(&toml(true), "");
    let mut client = proxy.client();
    assert_eq!(client.ask("flush_all"), "OK");
    change(&proxy, "shuntly.toml", &toml(false));
    wait_until("it is refused", || client.ask("flush_all").contains("ERROR"));
}

#[test]
fn a_setting_that_needs_a_restart_is_named_until_it_is_undone() {
    let toml = format!("threads = 1\n{EMBEDDED}");
    let proxy = Proxy::start(&toml, "");
    proxy.client().set("k", "v");
    let changed =
        toml.replace("= 1", "= 2").replace("8MiB", "16MiB") + "[log]\nformat = \"json\"\n";
    let names = ["threads", "pools.main.embedded", "log.format"];
    for extra in ["", "# Another reload must not forget them.\n"] {
        change(&proxy, "shuntly.toml", &format!("{changed}{extra}"));
        assert!(proxy.metric("shuntly_config_needs_restart") > 0.0);
        assert_says(&proxy.http("/status").1, &names);
    }
    wait_until("the log names them", || names.iter().all(|name| proxy.log().contains(name)));
    assert_eq!(proxy.client().get("k").as_deref(), Some("v"));
    change(&proxy, "shuntly.toml", &toml);
    assert_eq!(proxy.metric("shuntly_config_needs_restart"), 0.0);
}

#[test]
fn a_bad_or_half_written_config_leaves_the_old_one_serving_and_shows() {
    let proxy = Proxy::start(EMBEDDED, "return pools.main");
    let mut client = proxy.client();
    client.set("k", "v");
    let toml = read(proxy.path("shuntly.toml"));
    for (name, bad, place) in [
        ("shuntly.toml", &toml[..toml.len() - 5], "shuntly.toml:3: "),
        ("shuntly.toml", "", "shuntly.toml:1: pools"),
        ("routes.lua", "\nreturn route.failover { pools.main,", "routes.lua:2: "),
        ("routes.lua", "\n\nreturn pools.mian", "routes.lua:3: "),
        ("routes.lua", "while true do end", "routes.lua:1: "),
    ] {
        let good = read(proxy.path(name));
        proxy.write(name, bad);
        wait_until(place, || {
            proxy.log().contains(place) && proxy.http("/status").1.contains(place)
        });
        assert_eq!((proxy.metric("shuntly_config_ok"), proxy.http("/readyz").0), (0.0, 200));
        assert_eq!(client.get("k").as_deref(), Some("v"));
        proxy.write(name, &good);
        wait_until("it recovers", || proxy.metric("shuntly_config_ok") == 1.0);
        assert!(!proxy.http("/status").1.contains(place));
    }
    assert_eq!(proxy.metric("shuntly_reload_failures_total"), 5.0);

    std::fs::remove_file(proxy.path("shuntly.toml")).unwrap();
    wait_until("the loss shows", || proxy.http("/status").1.contains("cannot read shuntly.toml"));
    assert_eq!(client.get("k").as_deref(), Some("v"));
}
