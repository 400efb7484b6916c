//! `route.digest`: long keys work below it, and only there.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::rig::{keys, proxy};
use crate::support::Memcached;
use crate::wire::WIRES;

const DIGEST: &str = "route.digest { pools.main }";
const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format\r\n";

#[test]
fn long_keys_work_and_come_back_in_replies() {
    let server = Memcached::start();
    let proxy = proxy(&server, DIGEST);
    for wire in WIRES {
        for len in [250, 251, 1000, 8192] {
            wire.to(&proxy).exercise(&"k".repeat(len), [b"one", b"two"]);
        }
    }
    let [a, b] = ["a", "b"].map(|end| "k".repeat(300) + end);
    let mut client = proxy.client();
    assert_eq!([client.set(&a, "1"), client.set(&b, "2"), client.set("s", "3")], ["STORED"; 3]);
    let values = format!("VALUE {b} 0 1\r\n2\r\nVALUE s 0 1\r\n3\r\nVALUE {a} 0 1\r\n1\r\nEND\r\n");
    client.expect(&format!("get {b} s {a}x {a}\r\ngat 0 {b} s {a}\r\n"), &values.repeat(2));
    client.expect(&format!("incr {a} 4\r\nma {b} k v\r\n"), &format!("5\r\nVA 1 k{b}\r\n3\r\n"));
    assert!(keys(&server).contains(&"s".into()));
}

#[test]
fn a_long_key_of_any_bytes_is_one_item_in_meta_and_binary() {
    let server = Memcached::start();
    let proxy = proxy(&server, DIGEST);
    for key in ["a b\r\nflush_all\r\n\0".repeat(20), " ".repeat(200)] {
        WIRES[2].to(&proxy).set(&key, b"v");
        let encoded = BASE64_STANDARD.encode(&key);
        let reply = format!("VA 1 k{encoded} b\r\nv\r\n");
        proxy.client().expect(&format!("mg {encoded} b k v\r\n"), &reply);
    }
    assert_eq!(keys(&server).len(), 2);
}

#[test]
fn a_long_key_elsewhere_or_past_the_limit_gets_memcacheds_error() {
    let server = Memcached::start();
    let others = "n = route.namespace { pools.main }, l = route.lease { pools.main }";
    let proxy = proxy(&server, &format!("route.prefix({{ d = {DIGEST}, {others} }}, pools.main)"));
    let mut client = proxy.client();
    client.set("s", "v");
    let elsewhere = ["x", "n:", "l"].map(|start| format!("{start:k<251}"));
    for key in elsewhere.into_iter().chain(["d".repeat(8193)]) {
        for command in
            ["get #", "get s #", "set # 0 0 2\r\nmn", "delete #", "mg # v", "ms # 2\r\nmn"]
        {
            client.expect(&(command.replace('#', &key) + "\r\n"), BAD_FORMAT);
        }
        let mut talker = WIRES[2].to(&proxy);
        talker.send_get(&key, false);
        assert_eq!(talker.client.bytes(24)[6..8], [0, 4], "invalid arguments");
    }
    assert_eq!(keys(&server), ["s"]);
    assert_eq!(client.set(&"d".repeat(251), "v"), "STORED");
}
