//! What is stored on servers, byte for byte. Fleets hold data in these formats, so an expected
//! value here never changes. The digests and checksums come from Python's hashlib and xxhash.

use std::time::{SystemTime, UNIX_EPOCH};

use xxhash_rust::xxh3::xxh3_64;

use crate::rig::{keys, pool, proxy, proxy_with};
use crate::support::Memcached;
use crate::wire::{Item, Mode, Talker, WIRES, Wire};

const MAGIC: &[u8] = b"\0\xffshuntly:c1\xff\0\r\n";
/// A length of 2049, pieces of 1024, and the checksum of [`pieces`].
const MANIFEST_END: &[u8] = b"\0\0\x08\x01\0\0\x04\0\x01\x3c\x4b\x5a\x72\x33\x8d\x90";

fn pieces() -> [Vec<u8>; 3] {
    [vec![b'a'; 1024], vec![b'b'; 1024], vec![b'c']]
}

fn direct(server: &Memcached) -> Talker {
    Talker { wire: Wire::Classic, client: server.client() }
}

fn millis() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis()
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[test]
fn lease_1() {
    let server = Memcached::start();
    let proxy = proxy(&server, "route.lease { pools.main, hold = '100s', refresh = '1h' }");
    let (before, mut client) = (millis(), proxy.client());
    assert_eq!([client.get("k"), client.get(&"k".repeat(250))], [None, None]);
    let long = format!("{:k<128}#d1#oJrRykdI07NZx8ncnPO1zK64ibQza14FLVubmxnhgWg", "shuntly:l1:");
    assert_eq!(keys(&server), ["shuntly:l1:k", &long]);
    let owner = |seconds: u128| {
        let Item { value, flags, .. } = direct(&server).gets("shuntly:l1:k").unwrap();
        let (deadline, owner) = str::from_utf8(&value).unwrap().split_once(' ').unwrap();
        assert!(
            (before..=millis()).contains(&(deadline.parse::<u128>().unwrap() - seconds * 1000))
        );
        let left: u128 = server.client().ask("mg shuntly:l1:k t")[4..].parse().unwrap();
        assert!(flags == 0 && (seconds - 30..=seconds + 1).contains(&left));
        owner.to_owned()
    };
    assert!(owner(100).len() == 32 && is_hex(&owner(100)));
    client.expect("set k 0 600 1\r\nv\r\n", "STORED\r\n");
    assert_eq!(owner(300), "-");
    server.client().expect("get k\r\n", "VALUE k 0 1\r\nv\r\nEND\r\n");
}

#[test]
fn namespace_1() {
    let server = Memcached::start();
    let proxy = proxy(&server, "route.namespace { pools.main }");
    proxy.client().set("user:42:name", "v");
    let stamp = server.client().get("shuntly:n1:user:42:").unwrap();
    assert!(stamp.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)));
    server.client().expect("mg shuntly:n1:user:42: s f t\r\n", "HD s12 f0 t-1\r\n");
    assert_eq!(keys(&server), ["shuntly:n1:user:42:", &format!("user:42:{stamp}:name")]);

    let long =
        format!("{:k<128}#d1#G3rlqbVPAuelXlmvQVyWXayDGDq_Kka1qveykUT0ftI", "n:AAAAAAAAAAAA:");
    for (key, value) in [("shuntly:n1:n:", "AAAAAAAAAAAA"), ("n:AAAAAAAAAAAA:k", "1"), (&long, "2")]
    {
        server.client().set(key, value);
    }
    assert_eq!(proxy.client().get("n:k").unwrap(), "1");
    assert_eq!(proxy.client().get(&format!("{:k<250}", "n:")).unwrap(), "2");
}

#[test]
fn chunk_1() {
    let server = Memcached::start();
    let proxy = proxy(&server, "route.chunk { pools.main, size = '1KiB' }");
    let (mut talker, mut direct) = (WIRES[0].to(&proxy), direct(&server));
    assert!(talker.store(Mode::Set, "k", &pieces().concat(), u32::MAX, 0));
    let manifest = direct.gets("k").unwrap();
    let id = &manifest.value[16..32];
    assert_eq!((manifest.flags, &manifest.value), (u32::MAX, &[MAGIC, id, MANIFEST_END].concat()));
    let id = String::from_iter(id.iter().map(|byte| format!("{byte:02x}")));
    assert_eq!(keys(&server).len(), 4);
    for (index, piece) in pieces().iter().enumerate() {
        let stored = direct.gets(&format!("shuntly:c1:{id}:{index}")).unwrap();
        assert_eq!((stored.flags, &stored.value), (0, piece));
        direct.set(&format!("shuntly:c1:000102030405060708090a0b0c0d0e0f:{index}"), piece);
    }
    direct.set("made", &[MAGIC, &Vec::from_iter(0..16), MANIFEST_END].concat());
    let other_size = crate::rig::proxy(&server, "route.chunk { pools.main }");
    assert_eq!(WIRES[0].to(&other_size).get("made").unwrap(), pieces().concat());
}

#[test]
fn digest_1() {
    let server = Memcached::start();
    let proxy = proxy(&server, "route.digest { pools.main }");
    for key in ["k".repeat(250), "k".repeat(251), "a b".repeat(100)] {
        WIRES[2].to(&proxy).set(&key, b"v");
    }
    let stored = [
        format!("{}a_#d1#hzhyXHn-qj8IfKrtgUilt_fPnCgnA2w07jCEqdXGDeU", "a_b".repeat(42)),
        format!("{}#d1#O4BZxjeTmkg73Hvu8J8RtWZYG-bRTiUIOzBBt3cX3gI", "k".repeat(128)),
        "k".repeat(250),
    ];
    assert_eq!(keys(&server), stored);
}

#[test]
fn marked_tokens_1() {
    let mark = |address: &str| xxh3_64(address.as_bytes()) >> 12;
    assert_eq!(mark("cache-a:11211"), 3_909_572_248_001_994);
    let (main, other) = (Memcached::start(), Memcached::start());
    let failover = "route.failover { pools.main, pools.other }";
    let marking = proxy_with(&(pool("main", [&main]) + &pool("other", [&other])), failover);
    direct(&main).set("k", b"v");
    let token = direct(&main).gets("k").unwrap().token;
    for wire in WIRES {
        assert_eq!(wire.to(&marking).gets("k").unwrap().token, token + mark(&main.address()));
    }
    assert_eq!(WIRES[0].to(&proxy(&main, "pools.main")).gets("k").unwrap().token, token);
}
