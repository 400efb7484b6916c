//! What the page says of a slow server, a refill and a drain.

use std::time::Duration;

use super::assert_accessible;
use crate::browser::Browser;
use crate::support::relay::{Fault, Relay};
use crate::support::{Memcached, Proxy, addresses, wait_until};

/// Two items a second, so that a refill lasts until the test raises the rate.
const CRAWL: &str = "1KiB";
const RUSH: &str = "20MiB";

fn config(servers: &str, rate: &str) -> String {
    format!(
        "threads = 1\n[pools.main]\nservers = {servers}\nreplicas = 2\nrefill_rate = '{rate}'\n\
         timeout = '20s'\nprobe_interval = '20ms'\n"
    )
}

fn reconfigure(proxy: &Proxy, servers: &str, rate: &str) {
    let before = proxy.metric("shuntly_reloads_total");
    proxy.write("shuntly.toml", &config(servers, rate));
    wait_until("it has reloaded", || proxy.metric("shuntly_reloads_total") > before);
}

#[test]
fn it_follows_servers_through_patch_day() {
    let browser = Browser::start();
    a_slow_server(&browser);

    let mut servers = [(); 3].map(|()| Memcached::apart());
    let proxy = Proxy::start(&config(&addresses(&servers), CRAWL), "");
    let mut client = proxy.client();
    (0..600).for_each(|key| assert_eq!(client.set(&format!("k{key}"), "v"), "STORED"));
    wait_until("all are whole", || proxy.http("/safe-to-restart").0 == 200);
    browser.open(&proxy);
    a_refill(&browser, &proxy, &mut servers);
    a_drain(&browser, &proxy, &mut servers);
}

fn a_slow_server(browser: &Browser) {
    let (mut late, others) = (Relay::start(), [Memcached::start(), Memcached::start()]);
    let servers = format!("{:?}", [others[0].address(), others[1].address(), late.address()]);
    let proxy = Proxy::start(&format!("[pools.main]\nservers = {servers}\ntimeout = '20s'"), "");
    let (mut client, keys) =
        (proxy.client(), String::from_iter((0..50).map(|it| format!(" {it}"))));
    let mut read = || assert_eq!(client.ask(&format!("get{keys}")), "END");
    browser.open(&proxy);
    late.inject(Fault::Delayed(Duration::from_millis(200)));
    browser.wait_while("#problems", &format!("{} of pool main is slow", late.address()), &mut read);
    browser.wait_while("#problems pre", " ms and a p99 of ", &mut read);
    assert_eq!(browser.texts("#pools tbody code")[0], late.address());
    assert_eq!(browser.texts("td.state")[0], "slow");
    let p50 = &browser.texts("td[data-label=p50]")[0];
    assert!(p50.strip_suffix(" ms").unwrap().parse::<f64>().unwrap() >= 100.0, "{p50}");
    // Without traffic its figures lapse, and the state stays.
    browser.wait_for("#problems pre", "It has answered no request lately");
    late.inject(Fault::None);
    browser.wait_while("#state", "Serving", &mut read);
}

fn a_refill(browser: &Browser, proxy: &Proxy, servers: &mut [Memcached; 3]) {
    servers[2].restart();
    let (mut client, address) = (proxy.client(), servers[2].address());
    browser.wait_while("#problems pre", " left.", || _ = client.ask("mg other"));
    browser.wait_for("#problems h2", &format!("{address} of pool main is being refilled"));
    let row = &browser.texts("#pools tbody th")[0];
    assert!(row.starts_with(&address) && row.contains("% refilled, "), "{row}");
    browser.click("#restart");
    browser.wait_for("#restart-answer", "not safe to restart");
    browser.wait_for("#restart-answer pre", &format!("{address} is being refilled"));

    reconfigure(proxy, &addresses(&*servers), RUSH);
    wait_until("the refill is gone", || !browser.texts("main")[0].contains("% refilled"));
    browser.click("#restart");
    browser.wait_for("#restart-answer .good", "safe to restart");
}

fn a_drain(browser: &Browser, proxy: &Proxy, servers: &mut [Memcached; 3]) {
    let address = servers[0].address();
    let entry = format!("{{ address = {address:?}, drain = true }}");
    let draining = addresses(&*servers).replace(&format!("{address:?}"), &entry);
    reconfigure(proxy, &draining, CRAWL);
    browser.wait_for("#problems h2", &format!("{address} of pool main is draining"));
    browser.wait_for("#problems pre", " left.");
    assert!(browser.texts("#problems .good").is_empty());
    browser.wait_for("#routes", "pool main");
    assert_accessible(browser, "draining");

    reconfigure(proxy, &draining, RUSH);
    browser.wait_for("#problems .good", &format!("{address} of pool main can be switched off"));
    browser.wait_for("#problems .good", "Take it out of the config first");
    servers[0].process.kill();
    let (mut client, mut keys) = (proxy.client(), 0..);
    browser.wait_while("td.state", "down", || {
        _ = client.set(&format!("new{}", keys.next().unwrap()), "v")
    });
    assert!(!browser.texts("#problems")[0].contains("is down"));
}
