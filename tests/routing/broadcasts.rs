//! One stored key under several spellings, and writes that end in the background.

use crate::rig::{B, Rig};
use crate::support::relay::Fault;
use crate::support::{Memcached, Proxy, Signal, wait_until};

const REGIONS: &str = r#"return route.routing_prefix({ ["/a/x/"] = pools.a, ["/b/x/"] = pools.b }, { default = "/a/x/" })"#;

/// Pipelines rounds of a `set` under one spelling and a `get` under each of the others.
fn reads_follow_writes(lua: &str, written: &str, read: &[&str]) {
    let mut rig = Rig::new(2, lua);
    let gets = String::from_iter(read.iter().map(|key| format!("get {key}\r\n")));
    rig.client.send(String::from_iter(
        (100..300).map(|it| format!("set {written} 0 0 3\r\n{it}\r\n{gets}")),
    ));
    for round in 100..300 {
        assert_eq!(rig.client.line(), "STORED");
        for key in read {
            assert_eq!(rig.client.values(), Ok(vec![(key.to_string(), round.to_string().into())]));
        }
    }
}

#[test]
fn order_holds_across_routing_prefixes() {
    reads_follow_writes(REGIONS, "/*/x/k", &["k", "/b/x/k", "/a/x/k"]);
}

#[test]
fn order_holds_across_rewrites() {
    let lua = r#"local both = route.replicate { pools.a, pools.b }
        return route.prefix({
          ["v1:"] = route.rewrite { both, strip = "v1:", prepend = "ab" },
          ["v2:"] = route.rewrite { both, strip = "v2:", prepend = "a" },
        }, both)"#;
    reads_follow_writes(lua, "v1:k", &["v2:bk", "abk"]);
}

#[test]
fn no_client_reads_past_a_write_that_is_still_on_its_way() {
    let mut rig = Rig::new(2, REGIONS);
    rig.relays[B].inject(Fault::Stalled);
    for value in ["1", "2", "3"] {
        assert_eq!(rig.client.set("/*/*/k", value), "STORED");
    }
    let mut others = [(); 2].map(|()| rig.proxy.client());
    others.iter_mut().for_each(|other| other.send("get /b/x/k\r\n"));
    assert_eq!(rig.client.get("k").unwrap(), "3");
    rig.relays[B].inject(Fault::None);
    for other in &mut others {
        assert_eq!(other.values(), Ok(vec![("/b/x/k".into(), b"3".into())]));
    }
}

#[test]
fn order_holds_on_a_server_that_is_in_two_pools() {
    let [near, far] = [(); 2].map(|()| Memcached::start());
    let pool = |name, it: &Memcached| {
        format!("[pools.{name}]\nservers = [{:?}]\ntimeout = '20s'\n", it.address())
    };
    let lua = "return route.command({ get = pools.c }, route.broadcast { pools.a, pools.b })";
    let proxy = Proxy::start(&[pool("a", &near), pool("b", &far), pool("c", &far)].concat(), lua);
    let mut client = proxy.client();
    far.process.freeze();
    ["1", "2", "3"].iter().for_each(|value| assert_eq!(client.set("k", value), "STORED"));
    client.send("get k\r\n");
    far.process.signal(Signal::CONT);
    assert_eq!(client.values(), Ok(vec![("k".into(), b"3".into())]));
}

#[test]
fn a_stop_waits_for_the_writes_that_are_on_their_way() {
    let mut rig = Rig::new(2, REGIONS);
    rig.relays[B].inject(Fault::Stalled);
    ["1", "2", "3"].iter().for_each(|value| assert_eq!(rig.client.set("/*/*/k", value), "STORED"));
    rig.proxy.process.signal(Signal::TERM);
    assert_eq!(rig.client.rest(), b"");
    rig.relays[B].inject(Fault::None);
    wait_until("the last write lands", || rig.direct(B).get("k").as_deref() == Some("3"));
}

#[test]
fn a_stop_warns_of_the_writes_that_it_gives_up() {
    let mut rig = Rig::with(2, "[shutdown]\ndeadline = \"1s\"", "timeout = \"20s\"", REGIONS);
    rig.relays[B].inject(Fault::Stalled);
    assert_eq!(rig.client.set("/*/*/k", "v"), "STORED");
    rig.proxy.process.signal(Signal::TERM);
    wait_until("the warning", || rig.proxy.log().contains("broadcast writes were not delivered"));
}

#[test]
fn a_flush_comes_after_the_writes_that_are_on_their_way() {
    let mut rig = Rig::new(2, REGIONS);
    rig.relays[B].inject(Fault::Stalled);
    (0..20).for_each(|_| assert_eq!(rig.client.set("/*/*/k", "v"), "STORED"));
    rig.client.send("flush_all\r\n");
    wait_until("the flush has begun", || rig.proxy.metric("shuntly_flushes_total") == 1.0);
    rig.relays[B].inject(Fault::None);
    assert_eq!(rig.client.line(), "OK");
    assert_eq!(rig.client.get("/b/x/k"), None);
}
