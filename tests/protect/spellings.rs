//! Near copies in trees where one item has several names, or one name several items.

use crate::rig::{clients, pool, proxy, proxy_with};
use crate::support::{Memcached, Signal, wait_until};

fn near(child: &str) -> String {
    format!("route.near {{ {child}, cache = pools.near, ttl = '1h' }}")
}

/// Sends `a:k` to the first route and `b:k` to the second, both as `k`.
fn side_by_side(a: &str, b: &str) -> String {
    let [a, b] = [(a, "a:"), (b, "b:")].map(|(child, strip)| {
        format!("['{strip}'] = route.rewrite {{ {child}, strip = '{strip}' }}")
    });
    format!("route.prefix({{ {a}, {b} }})")
}

fn two_pools() -> ([Memcached; 2], String) {
    let servers = [(); 2].map(|()| Memcached::start());
    let toml = pool("a", [&servers[0]]) + &pool("b", [&servers[1]]);
    (servers, toml)
}

#[test]
fn routes_that_look_alike_share_no_copy() {
    let (servers, toml) = two_pools();
    let keys = Vec::from_iter((0..32).map(|key| format!("k{key}")));
    for (server, value) in servers.iter().zip(["a", "b"]) {
        keys.iter().for_each(|key| assert_eq!(server.client().set(key, value), "STORED"));
    }
    for child in [
        "route.select(function() return pools.# end)",
        "route.custom(function(req) return pools.#:send(req) end)",
        "route.hash { pools.a, pools.b, salt = '#' }",
        "route.hash { pools.a, pools.b, weights = { ('#' == 'a') and 1 or 9, 3 } }",
    ] {
        let [a, b] = ["a", "b"].map(|name| child.replace('#', name));
        let [bare, copied] = [side_by_side(&a, &b), side_by_side(&near(&a), &near(&b))]
            .map(|it| proxy_with(&toml, &it));
        let read = |proxy: &crate::support::Proxy| {
            let mut client = proxy.client();
            Vec::from_iter(
                keys.iter().map(|key| ["a:", "b:"].map(|it| client.get(&format!("{it}{key}")))),
            )
        };
        let expected = read(&bare);
        assert!(expected.iter().any(|[a, b]| a != b), "{child}");
        assert_eq!([read(&copied), read(&copied)], [expected.clone(), expected], "{child}");
        assert_eq!(copied.metric("shuntly_near_hits_total"), 64.0);
    }
}

#[test]
fn an_edited_function_is_not_served_the_old_one_s_copies() {
    let (servers, toml) = two_pools();
    assert_eq!(
        [servers[0].client().set("k", "a"), servers[1].client().set("k", "b")],
        ["STORED"; 2]
    );
    let route = |name| near(&format!("route.select(function() return pools.{name} end)"));
    let proxy = proxy_with(&toml, &route("a"));
    assert_eq!(proxy.client().get("k").unwrap(), "a");
    proxy.write("routes.lua", &format!("return {}", route("b")));
    proxy.process.signal(Signal::HUP);
    wait_until("it has reloaded", || proxy.metric("shuntly_reloads_total") > 0.0);
    assert_eq!(proxy.client().get("k").unwrap(), "b");
}

#[test]
fn a_write_ends_the_copy_whatever_lies_above_between_or_below() {
    let changers = [
        "route.rewrite { #, prepend = 'p:' }",
        "route.namespace { #, cache_for = '1h' }",
        "(function(it) return route.custom(function(req) \
            return it:send(req:with { key = 'c:' .. req.key }) end) end)(#)",
    ];
    let fork = |read: &str, write: &str| format!("route.command({{ read = {read} }}, {write})");
    let server = Memcached::start();
    for changer in changers {
        let over = |child: &str| changer.replace('#', child);
        let main = over("pools.main");
        for route in [
            over(&fork(&near("pools.main"), "pools.main")),
            fork(&over(&near("pools.main")), &main),
            fork(&near(&main), &main),
            fork(&near(&over(&near("pools.main"))), &main),
        ] {
            let proxy = proxy(&server, &route);
            let mut clients = clients(&proxy);
            for (write, value) in [("set n:k 0 0 1\r\n2", Some("2")), ("delete n:k", None)] {
                clients[0].set("n:k", "1");
                clients
                    .iter_mut()
                    .for_each(|it| assert_eq!(it.get("n:k").unwrap(), "1", "{route}"));
                clients[1].ask(write);
                clients
                    .iter_mut()
                    .for_each(|it| assert_eq!(it.get("n:k").as_deref(), value, "{route}"));
            }
            clients[0].set("n:k", "1");
            clients[0].get("n:k");
            clients[0].expect(
                "set n:k 0 0 1\r\n3\r\nget n:k\r\n",
                "STORED\r\nVALUE n:k 0 1\r\n3\r\nEND\r\n",
            );
            assert!(proxy.metric("shuntly_near_hits_total") >= 6.0, "{route}");
        }
    }
}

#[test]
fn a_write_under_another_name_ends_the_copy() {
    let server = Memcached::start();
    let proxy = proxy(&server, &side_by_side(&near("pools.main"), "pools.main"));
    let mut client = proxy.client();
    for value in ["1", "2"] {
        client.set("b:k", value);
        assert_eq!([client.get("a:k").unwrap(), client.get("a:k").unwrap()], [value; 2]);
    }
    assert_eq!(proxy.metric("shuntly_near_hits_total"), 2.0);
}
