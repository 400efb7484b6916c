//! A fleet that another program filled keeps its keys behind shuntly, and the other way round.

use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use crate::program::{finish, run};
use crate::support::{
    Client, Memcached, Process, Proxy, SHUNTLY, addresses, free_port, wait_until,
};

const KEYS: usize = 10_000;

fn backends() -> [Memcached; 5] {
    [(); 5].map(|()| Memcached::start())
}

/// In batches, with the values that `ketama.php` uses.
fn items(prefix: &str) -> Vec<Vec<(String, String)>> {
    let keys = (1..=KEYS).map(|number| format!("{prefix}:{number}"));
    let items = Vec::from_iter(keys.map(|key| (key.clone(), key.chars().rev().collect())));
    items.chunks(100).map(Vec::from).collect()
}

fn write(mut client: Client, prefix: &str) {
    for batch in items(prefix) {
        let set = |(key, value): &(String, String)| {
            format!("set {key} 0 0 {}\r\n{value}\r\n", value.len())
        };
        client.send(String::from_iter(batch.iter().map(set)));
        batch.iter().for_each(|_| assert_eq!(client.line(), "STORED"));
    }
}

fn hits(mut client: Client, prefix: &str) -> usize {
    let count = |batch: Vec<(String, String)>| {
        client.send(format!(
            "get{}\r\n",
            String::from_iter(batch.iter().map(|(key, _)| format!(" {key}")))
        ));
        let found = client.values().unwrap();
        batch
            .into_iter()
            .filter(|(key, value)| found.contains(&(key.clone(), value.clone().into())))
            .count()
    };
    items(prefix).into_iter().map(count).sum()
}

/// Hits would prove little if one server had every key.
fn assert_spread(servers: &[Memcached]) {
    let counts = Vec::from_iter(servers.iter().map(|server| server.client().stat("curr_items")));
    assert!(counts.iter().all(|&count| count > 500), "{counts:?}");
}

#[test]
fn php_in_libketama_mode() {
    for weights in [[1; 5], [1, 2, 3, 1, 5]] {
        let servers = backends();
        let weighted = || servers.iter().zip(weights);
        let list = String::from_iter(
            weighted().map(|(server, weight)| format!(" {}:{weight}", server.port)),
        );
        let php = |action| run(&format!("php ketama.php {action} {KEYS}{list}"), &[]).printed();
        let entry = |(server, weight): (&Memcached, _)| {
            format!("{{ address = {:?}, weight = {weight} }},", server.address())
        };
        let entries = String::from_iter(weighted().map(entry));
        let proxy = |placement: &str| {
            Proxy::start(
                &format!(
                    "[pools.main]\nservers = [{entries}]\nplacement = {placement:?}\ntimeout = \"30s\""
                ),
                "",
            )
        };

        let ketama = proxy("ketama");
        php("write old");
        assert_eq!(hits(ketama.client(), "old"), KEYS);
        write(ketama.client(), "new");
        assert_eq!(php("read new"), format!("{KEYS}\n"));
        assert_spread(&servers);
        assert!(hits(proxy("rendezvous").client(), "old") < KEYS / 2);
    }
}

#[test]
fn python_clients_that_share_a_placement_with_another() {
    for (client, placement) in [
        ("PyLibMCCache", "modulo"),
        ("PyMemcacheCache", "pymemcache"),
        ("ketama_weighted", "ketama"),
    ] {
        let servers = backends();
        let list = servers.each_ref().map(Memcached::address).join(" ");
        run(&format!("python3 fill.py {client} {KEYS} {list}"), &[]).done();
        let pool = format!("servers = {}\nplacement = {placement:?}", addresses(&servers));
        let proxy = Proxy::start(&format!("[pools.main]\n{pool}\ntimeout = \"30s\""), "");
        assert_eq!(hits(proxy.client(), ":1:old"), KEYS, "{client}");
        assert_spread(&servers);
    }
}

fn twemproxy(config: &Path, port: u16) -> Process {
    // Debian puts it outside an ordinary user's path.
    let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    let mut command = Command::new("nutcracker");
    command.env("PATH", path).args(["-a", "127.0.0.1", "-s", &free_port().to_string()]);
    command.arg("-c").arg(config).arg("-o").arg(config.with_extension("log"));
    let process = Process::spawn(command.arg("-p").arg(config.with_extension("pid")));
    wait_until("twemproxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    process
}

/// twemproxy on `port`, and shuntly with the imported config, in front of the same servers.
struct Pair {
    port: u16,
    proxy: Proxy,
    notes: String,
    _twemproxy: (Process, tempfile::TempDir),
}

impl Pair {
    fn start(settings: &str, servers: &[String]) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let config = folder.path().join("nutcracker.yml");
        let servers = String::from_iter(servers.iter().map(|server| format!("   - {server}\n")));
        let yaml = format!(
            "alpha:\n  listen: 127.0.0.1:{port}\n  timeout: 30000\n{settings}  servers:\n{servers}"
        );
        std::fs::write(&config, yaml).unwrap();
        let _twemproxy = (twemproxy(&config, port), folder);

        let imported = finish(Command::new(SHUNTLY).args(["import", "twemproxy"]).arg(&config));
        let notes = imported.err.clone();
        let toml = imported.printed().replace(&format!(":{port}\""), ":${PORT}\"");
        Self { port, proxy: Proxy::with_files(&[("shuntly.toml", &toml)]), notes, _twemproxy }
    }

    fn clients(&self) -> [Client; 2] {
        [self.port, self.proxy.port].map(Client::connect)
    }
}

/// Has each read what the other wrote. Returns the importer's notes.
fn swap_with_twemproxy(settings: &str, servers: &[String]) -> String {
    let pair = Pair::start(settings, servers);
    let (port, proxy) = (pair.port, &pair.proxy);
    for (writer, reader, prefix) in [(port, proxy.port, "old"), (proxy.port, port, "new")] {
        for prefix in [prefix.into(), format!("{{{prefix}}}é")] {
            write(Client::connect(writer), &prefix);
            assert_eq!(hits(Client::connect(reader), &prefix), KEYS, "{prefix} under {settings}");
        }
    }
    pair.notes
}

#[test]
fn twemproxy_with_its_defaults() {
    let servers = backends();
    let entries = Vec::from_iter(servers.iter().map(|server| format!("{}:1", server.address())));
    let notes = swap_with_twemproxy("", &entries);
    assert!(!notes.contains("alpha"), "{notes}");
    assert_spread(&servers);
}

#[test]
fn twemproxy_with_names_weights_and_tags() {
    for (distribution, hash) in [("ketama", "murmur"), ("modula", "md5")] {
        let servers = backends();
        let suffixes = ["1 zulu", "3", "2 b", "1 alpha", "4"];
        let entries = servers
            .iter()
            .zip(suffixes)
            .map(|(server, rest)| format!("{}:{rest}", server.address()));
        let settings = format!(
            "  distribution: {distribution}\n  hash: {hash}\n  hash_tag: \"{{}}\"\n  auto_eject_hosts: true\n  backlog: 64\n"
        );
        let notes = swap_with_twemproxy(&settings, &Vec::from_iter(entries));
        assert!(notes.contains("auto_eject_hosts") && notes.contains("backlog"), "{notes}");
        assert_spread(&servers);
    }
}

#[test]
fn twemproxy_with_unix_servers() {
    let folder = tempfile::tempdir().unwrap();
    // memcached may drop its privileges before it makes a socket.
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let paths = ["a", "b", "c"].map(|name| folder.path().join(name));
    let _servers = paths.each_ref().map(|path| {
        let mut command = Command::new(std::env::var("MEMCACHED").unwrap_or("memcached".into()));
        let process = Process::spawn(command.args(["-u", "nobody", "-t", "1", "-s"]).arg(path));
        wait_until("memcached listens", || UnixStream::connect(path).is_ok());
        process
    });
    swap_with_twemproxy("", &paths.map(|path| format!("{}:1", path.display())));
}

#[test]
fn twemproxy_and_its_import_take_the_same_clients_and_values_and_no_flush() {
    let server = Memcached::on(free_port(), &["-m", "256", "-I", "32m"]);
    let settings = "  client_connections: 2\n  server_connections: 100\n";
    let pair = Pair::start(settings, &[format!("{}:1", server.address())]);
    let mut crowd = Vec::from_iter((0..5).flat_map(|_| pair.clients()));
    crowd.iter_mut().for_each(|client| assert_eq!(client.set("k", "v"), "STORED"));

    let large = "x".repeat(20 << 20);
    for (mut client, key) in pair.clients().into_iter().zip(["theirs", "ours"]) {
        assert_eq!(client.set(key, &large), "STORED");
        assert!(client.get(key).unwrap() == large);
    }

    let [mut theirs, mut ours] = pair.clients();
    theirs.send("flush_all\r\n");
    assert_eq!(theirs.rest(), b"");
    assert_eq!(ours.ask("flush_all"), "CLIENT_ERROR flush_all not allowed");
    assert_eq!(server.client().get("k").unwrap(), "v");
}

#[test]
fn twemproxy_and_its_import_take_a_restarted_server_back() {
    let mut servers = [Memcached::apart(), Memcached::apart()];
    let entries = servers.each_ref().map(|server| format!("{}:1", server.address()));
    // An hour, so that no wait below could outlast it.
    let pair = Pair::start("  server_retry_timeout: 3600000\n", &entries);
    write(pair.proxy.client(), "old");
    servers[0].process.kill();

    let [mut theirs, mut ours] = pair.clients();
    let keys = Vec::from_iter((1..=100).map(|number| format!("old:{number}")));
    let get = format!("get {}\r\n", keys.join(" "));
    theirs.send(&get);
    ours.send(&get);
    assert!(theirs.values().is_err() && pair.notes.contains("twemproxy fails all of it"));
    assert!((1..100).contains(&ours.values().unwrap().len()));

    servers[0].restart();
    for mut client in pair.clients() {
        wait_until("every key is stored", || {
            keys.iter().all(|key| client.set(key, "v") == "STORED")
        });
    }
}
