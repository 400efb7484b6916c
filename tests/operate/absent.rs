//! Proxies whose discovery does not find the same members at the same time.

use serde_json::Value;

use crate::discovery::{Dns, Node, SERVICE, fill, has_members};
use crate::support::*;

fn start(dns: &Dns, settings: &str) -> Proxy {
    let top = format!("nameservers = [\"127.0.0.1:{}\"]", dns.port);
    let timing = "timeout = \"10s\"\nprobe_interval = \"20ms\"\ndiscover_interval = \"50ms\"";
    let pool = format!("discover = \"dnssrv+{SERVICE}\"\n{timing}\n{settings}");
    Proxy::start(&format!("{top}\n[pools.main]\n{pool}\n"), "")
}

fn home(proxy: &Proxy) -> Value {
    serde_json::from_str::<Value>(&proxy.http("/status").1).unwrap()["pools"][0]["home"].take()
}

#[test]
fn a_proxy_that_starts_while_a_member_is_away_places_keys_as_the_others_do() {
    for settings in ["", "warm_for = \"10m\""] {
        let (mut dns, [a, b, c]) = (Dns::new(), Node::several());
        let all = [("a", &a), ("b", &b), ("c", &c)];
        dns.publish(&all);
        let older = start(&dns, settings);
        assert!(fill(&older).is_empty());
        let placed = [&a, &b, &c].map(Node::keys);
        dns.publish(&all[..2]);
        let newer = start(&dns, settings);
        assert_eq!((home(&newer), fill(&newer)), ("borrowed".into(), placed[2].clone()));
        assert_eq!([a.keys(), b.keys()], placed[..2]);
        dns.publish(&all);
        wait_until("it has found the member", || home(&newer) == "own");
        // The writes that failed are not undone by what the member held.
        let key = format!("k{}", placed[2][0]);
        assert_eq!(newer.client().get(&key), None);
        assert_eq!((fill(&newer), [&a, &b, &c].map(Node::keys)), (vec![], placed));
    }
}

#[test]
fn it_gives_the_member_up_with_the_fleet_or_after_its_own_grace() {
    for graces in [["3s", "1h"], ["1h", "3s"]] {
        let [older, newer] =
            graces.map(|it| format!("discover_grace = \"{it}\"\nwarm_for = \"10m\""));
        let (mut dns, [a, b, c]) = (Dns::new(), Node::several());
        dns.publish(&[("a", &a), ("b", &b), ("c", &c)]);
        let older = start(&dns, &older);
        fill(&older);
        dns.publish(&[("a", &a), ("b", &b)]);
        let newer = start(&dns, &newer);
        assert_eq!(home(&newer), "borrowed");
        wait_until("it places every key", || fill(&newer).is_empty());
        assert_eq!(home(&newer), "own");
    }
}

#[test]
fn a_discovered_change_waits_for_the_proxy_that_has_not_found_it() {
    let ([mut early, mut late], [a, b, c]) = ([Dns::new(), Dns::new()], Node::several());
    let all = [("a", &a), ("b", &b), ("c", &c)];
    early.publish(&all[..2]);
    late.publish(&all[..2]);
    let [first, second] = [&early, &late].map(|dns| start(dns, "warm_for = \"10m\""));
    let is_served = || fill(&first).is_empty() && fill(&second).is_empty();
    early.publish(&all);
    wait_until("the first has found it", || is_served() && has_members(&first, &[&a, &b, &c]));
    assert!(is_served());
    assert_eq!((home(&first), c.keys()), ("waiting".into(), vec![]));
    late.publish(&all);
    wait_until("both use it", || {
        is_served() && [&first, &second].map(home) == ["own"; 2] && !c.keys().is_empty()
    });
}
