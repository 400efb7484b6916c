//! What reaches the servers, and what a client sees when one of them is gone.

use crate::packet::{FLUSH, GET, GETKQ, NOOP, Packet, SET};
use crate::setup::{Setup, check, pool};
use crate::support::relay::Relay;
use crate::support::{Client, Memcached, Proxy, addresses, wait_until};

/// A proxy with one worker, whose traffic to a real server is written down on the way.
struct Tapped {
    proxy: Proxy,
    relay: Relay,
}

impl Tapped {
    fn start() -> Self {
        let relay = Relay::start();
        let toml = format!("threads = 1\n{}", pool(&format!("[{:?}]", relay.address())));
        let tapped = Self { proxy: Proxy::start(&toml, ""), relay };
        assert_eq!(tapped.proxy.client().get("connect"), None);
        tapped.take();
        tapped
    }

    fn take(&self) -> String {
        self.relay.take_sent().replace("\r\n", "|")
    }

    /// What the server hears of these commands.
    fn forwards(&self, commands: &str) -> String {
        let mut client = self.proxy.client();
        client.send(commands.replace('|', "\r\n") + "quit\r\n");
        client.rest();
        // This follows whatever was sent with `noreply`.
        assert_eq!(self.proxy.client().ask("touch end 0"), "NOT_FOUND");
        self.take().strip_suffix("touch end 0|").unwrap().into()
    }
}

#[test]
fn servers_hear_only_canonical_commands() {
    let tapped = Tapped::start();
    for (sent, heard) in [
        ("get   a  \n", "get a|"),
        ("set  a +007 00 1 noreply |x|", "set a 7 0 1|x|"),
        ("delete a 5 noreply|", "delete a|"),
        ("incr a 01 extra|", "incr a 1|"),
        ("gat 5 a b|", "gat 5 a|gat 5 b|"),
        ("mg a q Oab t T9 P L v\n", "mg a t T9 v k|"),
        ("ms a 1 q k ME v T0 Oab|x|", "ms a 1 T0 ME|x|"),
        ("ma a M- q D02|", "ma a D2 MD|"),
        // It opens a connection of its own, and keeps it.
        ("flush_all|", "version|mn|flush_all|"),
        ("flush_all 0 noreply|", "flush_all|"),
        ("version|mn|verbosity 1|stats|bogus|mg a z|set a x 0 2|hi|set a 0 0 1|abc|", ""),
        (&format!("get a {}|", "x".repeat(251)), ""),
    ] {
        assert_eq!(tapped.forwards(sent), heard, "after {sent}");
    }
    let mut client = tapped.proxy.client();
    Packet::store(SET, "a b", 9, "x").ask(&mut client);
    Packet::new(GET, "a").ask(&mut client);
    assert_eq!(tapped.take(), "ms YSBi 1 b F0 T9 c|x|gets a|");
}

#[test]
fn adjacent_gets_merge_but_never_across_a_write() {
    let tapped = Tapped::start();
    let sent = "get a|get b a|get c|set a 0 0 1|x|get a|get b|gets a|gets b|delete a|get a|";
    assert_eq!(tapped.forwards(sent), "get a b a c|set a 0 0 1|x|get a b|gets a b|delete a|get a|");

    let hit = "VALUE a 0 1|x|";
    let replies = format!("STORED|END|{hit}END|{hit}{hit}END|END|");
    check(&mut tapped.proxy.client(), &[("set a 0 0 1|x|get b|get a|get a b a|get b|", &replies)]);
}

#[test]
fn half_a_value_is_never_forwarded() {
    let tapped = Tapped::start();
    let mut client = tapped.proxy.client();
    client.send(format!("get a\r\nset a 0 0 500000\r\n{}", "v".repeat(400_000)));
    client.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(client.rest(), b"END\r\n");
    assert_eq!(tapped.forwards("delete b|"), "get a|delete b|");
}

/// Stores many keys and returns one that each server holds.
fn key_on_each(proxy: &Proxy, servers: &[Memcached]) -> Vec<String> {
    let (mut client, keys) = (proxy.client(), Vec::from_iter((0..100).map(|n| format!("k{n}"))));
    keys.iter().for_each(|key| assert_eq!(client.set(key, "v"), "STORED"));
    let held =
        |mut server: Client| keys.iter().find(|key| server.get(key).is_some()).unwrap().clone();
    servers.iter().map(Memcached::client).map(held).collect()
}

#[test]
fn flush_all_reaches_every_server_of_every_pool() {
    let servers = [(); 4].map(|()| Memcached::start());
    let (first, second) = (addresses(&servers[..3]), addresses(&servers[3..]));
    let toml =
        format!("{}[pools.other]\nservers = {second}\n[pools.near]\nembedded = {{}}", pool(&first));
    let proxy = Proxy::start(
        &toml,
        "return route.prefix({ k1 = pools.other, near = pools.near }, pools.main)",
    );
    let flushes: [&dyn Fn(&mut Client); 3] = [
        &|client| assert_eq!(client.ask("flush_all"), "OK"),
        &|client| assert_eq!(Packet::new(FLUSH, "").ask(client).status, 0),
        &|client| {
            assert_eq!(client.ask("flush_all 2"), "OK");
            wait_until("the delay ends", || client.get("near").is_none());
            wait_until("the servers' delay ends", || {
                (0..100).all(|n| client.get(&format!("k{n}")).is_none())
            });
        },
    ];
    for flush in flushes {
        let keys = key_on_each(&proxy, &servers);
        assert_eq!(proxy.client().set("near", "v"), "STORED");
        flush(&mut proxy.client());
        servers
            .iter()
            .zip(&keys)
            .for_each(|(server, key)| assert_eq!(server.client().get(key), None));
        assert_eq!(proxy.client().get("near"), None);
    }
}

#[test]
fn a_listener_can_forbid_flush_all() {
    for setup in Setup::each("[[listen]]\naddress = \"127.0.0.1:${PORT}\"\nflush_all = false") {
        let mut client = setup.proxy.client();
        check(
            &mut client,
            &[(
                "set k 0 0 1|a|flush_all|flush_all noreply|",
                "STORED|CLIENT_ERROR flush_all not allowed|",
            )],
        );
        assert_eq!(Packet::new(FLUSH, "").ask(&mut setup.proxy.client()).status, 0x20);
        assert_eq!(client.get("k").unwrap(), "a");
    }
}

/// A sharded pool that has lost a server, a key that is still there and one that is not.
fn with_a_shard_down(toml: &str) -> (Setup, String, String) {
    let mut setup = Setup::start(2, toml);
    let keys = key_on_each(&setup.proxy, &setup.servers);
    setup.servers[1].process.kill();
    (setup, keys[0].clone(), keys[1].clone())
}

#[test]
fn with_a_shard_down_hits_are_kept_and_failures_are_errors() {
    let (setup, up, down) = with_a_shard_down("");
    let mut client = setup.proxy.client();
    let hit = format!("VALUE {up} 0 1|v|END|");
    check(
        &mut client,
        &[
            (&format!("get {up} {down}|"), &hit),
            (&format!("get {down} {up}|"), &hit),
            (&format!("mg {down} v q|mg {up} v q|"), "VA 1|v|"),
            (&format!("set {down} 0 0 1 noreply|x|"), ""),
        ],
    );
    let commands = [
        "get @",
        "get @ @",
        "mg @ v",
        "add @ 0 0 1|x",
        "ms @ 1 q|x",
        "incr @ 1",
        "touch @ 1",
        "delete @",
    ];
    for command in commands.into_iter().chain(["flush_all"]) {
        let reply = client.ask(&command.replace('@', &down).replace('|', "\r\n"));
        assert!(reply.starts_with("SERVER_ERROR "), "{command} got {reply}");
    }
    assert!(client.ask("version").starts_with("VERSION "));

    let mut binary = setup.proxy.client();
    assert_eq!(Packet::new(GET, &down).ask(&mut binary).status, 0x86);
    binary.send(Packet::new(GETKQ, &down).bytes());
    assert_eq!(Packet::new(NOOP, "").ask(&mut binary).opcode, NOOP);
}

#[test]
fn read_errors_can_be_misses() {
    let (setup, _, down) = with_a_shard_down("read_errors = \"miss\"");
    let mut client = setup.proxy.client();
    check(
        &mut client,
        &[(&format!("get {down}|mg {down} v k Oab|"), &format!("END|EN k{down} Oab|"))],
    );
    assert!(client.set(&down, "x").starts_with("SERVER_ERROR "));
    assert_eq!(Packet::new(GET, &down).ask(&mut setup.proxy.client()).status, 0x01);
}
