//! After `md k I`, the right to recompute goes to the first `mg` of a client, and to nobody else.

use crate::rig::{pool, proxy_with};
use crate::support::{Memcached, Proxy};
use crate::wire::WIRES;

const ROUTES: [&str; 8] = [
    "pools.main",
    "route.near { pools.main, cache = pools.near, ttl = '1h' }",
    "route.lease { pools.main, refresh = '1s' }",
    "route.near { route.lease { pools.main, refresh = '1s' }, cache = pools.near }",
    "route.chunk { route.lease { pools.main, refresh = '1s' } }",
    "route.replicate { pools.main, pools.other }",
    "route.replicate { pools.other, pools.main, repair = true }",
    "route.warm { pools.other, from = pools.main }",
];
const FIRST_WINS: &str = "VA 1 X W\r\n5\r\nVA 1 Z X\r\n5\r\nVA 1 Z X\r\n5\r\n";

/// Runs `check` on each route, with `k` marked stale on the main server.
fn with_a_stale_item(routes: &[&str], check: impl Fn(&Proxy)) {
    let (main, other) = (Memcached::start(), Memcached::start());
    for route in routes {
        println!("{route}");
        let proxy = proxy_with(&(pool("main", [&main]) + &pool("other", [&other])), route);
        other.client().ask("delete k");
        main.client().expect("set k 0 0 1\r\n5\r\nmd k I\r\n", "STORED\r\nHD\r\n");
        check(&proxy);
    }
}

#[test]
fn no_other_read_takes_the_right() {
    with_a_stale_item(&ROUTES, |proxy| {
        let mut client = proxy.client();
        assert_eq!([client.get("k").unwrap(), client.get("k").unwrap()], ["5"; 2]);
        assert_eq!(WIRES[2].to(proxy).get("k").unwrap(), b"5");
        client.expect(&"mg k v\r\n".repeat(3), FIRST_WINS);
    });
}

#[test]
fn pipelined_reads_get_it_in_order() {
    with_a_stale_item(&ROUTES, |proxy| {
        let sent = format!("get k\r\n{}", "mg k v\r\n".repeat(3));
        proxy.client().expect(&sent, &format!("VALUE k 0 1\r\n5\r\nEND\r\n{FIRST_WINS}"));
    });
}

#[test]
fn no_write_that_keeps_the_mark_takes_the_right() {
    with_a_stale_item(&ROUTES[..6], |proxy| {
        assert_eq!(proxy.client().ask("incr k 0"), "5");
        WIRES[2].to(proxy).touch("k", 0);
        proxy.client().expect(&"mg k v\r\n".repeat(3), FIRST_WINS);
    });
}

#[test]
fn the_token_of_a_stale_item_is_good_for_a_cas() {
    with_a_stale_item(&[&ROUTES[..6], &ROUTES[7..]].concat(), |proxy| {
        let mut client = proxy.client();
        let token = client.ask("gets k").rsplit(' ').next().unwrap().to_owned();
        assert_eq!([client.line(), client.line()], ["5", "END"]);
        assert_eq!(client.ask(&format!("cas k 0 0 1 {token}\r\n6")), "STORED");
        client.expect("mg k v\r\n", "VA 1\r\n6\r\n");
    });
}
