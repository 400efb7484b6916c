//! What grows with the keys that are missed and with the routes of a script.

use std::ops::Range;

use crate::support::{Memcached, Proxy, free_port, wait_until};
use crate::{pool, start};

/// Sets keys of 20 bytes that start with `front`.
pub fn miss_writes(proxy: &Proxy, front: &str, numbers: Range<usize>) {
    let digits = 20 - front.len();
    let sets = numbers.map(|it| format!("set {front}{it:0digits$} 0 0 1 noreply\r\nx\r\n"));
    let mut client = proxy.client();
    // In batches, since a busy machine takes longer for all than a client waits for a reply.
    Vec::from_iter(sets).chunks(1000).for_each(|batch| client.expect(&batch.concat(), ""));
}

#[test]
fn a_missed_write_takes_under_150_bytes() {
    const KEYS: usize = 30_000;
    let gutter = Memcached::start();
    let dead = pool(&format!("127.0.0.1:{}", free_port()), "");
    let toml =
        format!("{dead}\n{}", pool(&gutter.address(), "timeout = '20s'").replace("main", "gutter"));
    for route in ["pools.main", "route.failover { pools.main, pools.gutter }"] {
        let proxy = start(&toml, &format!("return {route}"));
        assert!(!proxy.client().ask("delete k").is_empty());
        let (owed, before) =
            (|| proxy.metric("shuntly_server_owed_keys"), proxy.process.kib("RssAnon"));
        miss_writes(&proxy, "", 0..KEYS);
        assert!(owed() >= KEYS as f64);
        wait_until("only the log is left", || {
            proxy.process.kib("RssAnon").saturating_sub(before) << 10 <= 150 * KEYS
        });
    }
}

#[test]
fn the_metrics_of_many_routes_are_folded_and_still_add_up() {
    const ROUTES: usize = 2000;
    let lua = format!(
        "local routes = {{}}
        for number = 1, {ROUTES} do routes['p' .. number .. ':'] = pools.main end
        return route.prefix(routes)"
    );
    let proxy = start(crate::EMBEDDED, &lua);
    let keys = String::from_iter((1..=ROUTES).map(|number| format!(" p{number}:")));
    proxy.client().expect(&format!("get{keys} p{ROUTES}:\r\n"), "END\r\n");
    let page = proxy.http("/metrics").1;
    assert!(page.len() < 1 << 20, "{}", page.len());
    let of =
        |route: &str| proxy.metric(&format!("shuntly_route_requests_total{{route=\"{route}\""));
    assert_eq!([of(&format!("p{ROUTES}:")), of("(other routes)")], [2.0, 1500.0]);
    assert_eq!(proxy.metric("shuntly_routes_folded"), 1500.0);
    assert_eq!(proxy.metric("shuntly_route_requests_total"), ROUTES as f64 + 1.0);
}
