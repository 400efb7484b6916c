//! `route.namespace`: drops, evictions and the stamps that a proxy remembers.

use std::time::Duration;

use crate::rig::{clients, keys, pool, proxy, proxy_with, relayed};
use crate::support::relay::{Fault, Relay};
use crate::support::{Memcached, wait_until};
use crate::wire::WIRES;

const LASTING: &str = r#"route.namespace { pools.main, cache_for = "1h" }"#;
const BRIEF: &str = r#"route.namespace { pools.main, cache_for = "100ms" }"#;

fn outlast_cache_for() {
    std::thread::sleep(Duration::from_millis(100));
}

#[test]
fn a_drop_is_one_delete_and_takes_just_its_namespace() {
    let server = Memcached::start();
    let proxy = proxy(&server, LASTING);
    let mut readers = clients(&proxy);
    let kept = ["user:43:k", "user:k", "user:42:deeper:k", "plain"];
    for wire in WIRES {
        let mut talker = wire.to(&proxy);
        let dropped = Vec::from_iter((0..20).map(|index| format!("user:42:{index}")));
        dropped.iter().map(|key| &**key).chain(kept).for_each(|key| talker.set(key, b"v"));
        readers.iter_mut().for_each(|reader| assert!(reader.get("user:42:0").is_some()));
        let before = server.client().stat("delete_hits");
        assert!(talker.delete("user:42:*") && !talker.delete("user:42:*"));
        assert_eq!(server.client().stat("delete_hits"), before + 1);
        for reader in &mut readers {
            dropped.iter().for_each(|key| assert_eq!(reader.get(key), None));
            kept.iter().for_each(|key| assert!(reader.get(key).is_some()));
        }
    }
    assert_eq!(proxy.metric("shuntly_near_hits_total"), 0.0, "stamps are not near copies");
}

#[test]
fn a_drop_keeps_its_place_in_a_pipeline() {
    let server = Memcached::start();
    let proxy = proxy(&server, LASTING);
    let sent = "set n:a 0 0 1\r\n1\r\nget n:a\r\ndelete n:*\r\nget n:a\r\nset n:b 0 0 1\r\n2\r\nget n:b\r\n";
    let replies = "STORED\r\nVALUE n:a 0 1\r\n1\r\nEND\r\nDELETED\r\nEND\r\nSTORED\r\nVALUE n:b 0 1\r\n2\r\nEND\r\n";
    proxy.client().expect(&sent.repeat(50), &replies.repeat(50));
}

#[test]
fn other_proxies_follow_a_drop_within_cache_for() {
    let server = Memcached::start();
    let proxies = [(); 3].map(|()| proxy(&server, BRIEF));
    proxies[0].client().set("n:k", "old");
    proxies.iter().for_each(|proxy| assert_eq!(proxy.client().get("n:k").unwrap(), "old"));
    assert_eq!(proxies[1].client().ask("delete n:*"), "DELETED");
    outlast_cache_for();
    proxies.iter().for_each(|proxy| assert_eq!(proxy.client().get("n:k"), None));
    proxies[2].client().set("n:k", "new");
    proxies.iter().for_each(|proxy| assert_eq!(proxy.client().get("n:k").unwrap(), "new"));
}

#[test]
fn an_evicted_stamp_brings_nothing_back() {
    let server = Memcached::start();
    let proxy = proxy(&server, BRIEF);
    let mut client = proxy.client();
    for round in 0..5 {
        client.set(&format!("n:{round}"), "v");
        (0..round).for_each(|earlier| assert_eq!(client.get(&format!("n:{earlier}")), None));
        assert_eq!(server.client().ask("delete shuntly:n1:n:"), "DELETED");
        outlast_cache_for();
        assert_eq!(client.get(&format!("n:{round}")), None);
    }
}

#[test]
fn a_write_is_not_lost_to_a_stamp_that_the_proxy_remembers() {
    let server = Memcached::start();
    let (behind, ahead) = (proxy(&server, LASTING), proxy(&server, LASTING));
    for (write, value) in [("set n:k 0 0 5\r\nthird", Some("third")), ("delete n:k", None)] {
        behind.client().set("n:k", "first");
        assert_eq!(behind.client().get("n:k").unwrap(), "first");
        ahead.client().expect("delete n:*\r\nset n:k 0 0 6\r\nsecond\r\n", "DELETED\r\nSTORED\r\n");
        behind.client().ask(write);
        for proxy in [&behind, &ahead] {
            assert_eq!(proxy.client().get("n:k").as_deref(), value);
        }
    }
}

#[test]
fn flush_all_leaves_no_proxy_writing_under_the_old_stamp() {
    let server = Memcached::start();
    let [flusher, other] = [(); 2].map(|()| proxy(&server, LASTING));
    for (writer, reader) in [(&flusher, &other), (&other, &flusher)] {
        writer.client().set("n:k", "old");
        [writer, reader].iter().for_each(|proxy| drop(proxy.client().get("n:k")));
        assert_eq!(flusher.client().ask("flush_all"), "OK");
        assert_eq!([writer.client().get("n:k"), reader.client().get("n:k")], [None, None]);
        writer.client().set("n:k", "new");
        let fresh = proxy(&server, LASTING);
        for proxy in [writer, &flusher, &fresh] {
            assert_eq!(proxy.client().get("n:k").unwrap(), "new");
        }
    }
}

#[test]
fn writers_that_race_for_a_new_namespace_agree() {
    let server = Memcached::start();
    let proxies = [(); 2].map(|()| proxy(&server, LASTING));
    let mut writers = Vec::from_iter(proxies.iter().flat_map(clients));
    for name in 0..50 {
        for (index, writer) in writers.iter_mut().enumerate() {
            writer.send(format!("set n{name}:{index} 0 0 1\r\nv\r\n"));
        }
        writers.iter_mut().for_each(|writer| assert_eq!(writer.line(), "STORED"));
        (0..8).for_each(|index| {
            assert!(writers[7 - index].get(&format!("n{name}:{index}")).is_some())
        });
    }
}

#[test]
fn reads_store_nothing_and_every_key_that_memcached_takes_fits() {
    let server = Memcached::start();
    let proxy = proxy(&server, r#"route.namespace { pools.main, separator = "//" }"#);
    proxy.client().expect("get a//k\r\nmg b//k v\r\n", "END\r\nEN\r\n");
    assert_eq!(keys(&server), [""; 0]);
    let long = "n".repeat(247);
    for wire in WIRES {
        for key in [&format!("{long}//k"), &format!("k//{long}"), "//", "a:b"] {
            wire.to(&proxy).exercise(key, [b"one", b"two"]);
        }
    }
    proxy.client().expect("ma c//k N0 J5 v\r\nincr c//k 2\r\n", "VA 1\r\n5\r\n7\r\n");
}

#[test]
fn a_delete_or_drop_during_an_outage_still_holds_after_it() {
    let routes = [
        "route.namespace { route.failover { pools.main, pools.other }, cache_for = '0s' }",
        "route.namespace { route.replicate { pools.main, pools.other }, cache_for = '0s' }",
        "route.failover { route.namespace { pools.main }, route.namespace { pools.other } }",
        "route.replicate { route.namespace { pools.main }, route.namespace { pools.other } }",
    ];
    for (route, delete) in
        routes.into_iter().flat_map(|it| [(it, "delete n:k"), (it, "delete n:*")])
    {
        let (mut relay, other) = (Relay::start(), Memcached::start());
        let proxy = proxy_with(&(relayed("main", &relay) + &pool("other", [&other])), route);
        let (mut client, up) =
            (proxy.client(), format!("shuntly_server_up{{server=\"{}\"", relay.address()));
        client.set("n:k", "old");
        assert_eq!(client.get("n:k").unwrap(), "old");
        relay.inject(Fault::Cut);
        wait_until("the server is down", || {
            client.get("plain").is_none() && proxy.metric(&up) == 0.0
        });
        assert!(!client.ask(delete).contains("ERROR"), "{route}");
        relay.inject(Fault::None);
        wait_until("the server is back", || {
            let back = proxy.metric(&up) == 1.0;
            assert_eq!(client.get("n:k"), None, "{route}");
            back
        });
    }
}
