//! What the top of the page says when something is wrong.

use super::assert_accessible;
use crate::browser::{Browser, PHONE};
use crate::support::{Memcached, Proxy, addresses, free_port};

fn pool(servers: &str, more: &str) -> Proxy {
    Proxy::start(&format!("[pools.main]\nservers = {servers}\ntimeout = '20s'\n{more}"), "")
}

#[test]
fn one_server_of_a_hundred_is_named_at_the_top() {
    let (browser, port) = (Browser::start(), free_port());
    let hosts = Vec::from_iter((2..101).map(|it| format!("127.0.0.{it}")));
    let (_many, mut one) = (Memcached::on(port, &["-l", &hosts.join(",")]), Memcached::start());
    let mut servers = Vec::from_iter(hosts.iter().map(|host| format!("{host}:{port}")));
    servers.insert(80, one.address());
    let proxy = pool(&format!("{servers:?}"), "");
    let keys = String::from_iter((0..2000).map(|key| format!(" k{key}")));
    let mut client = proxy.client();
    let mut read = || assert_eq!(client.ask(&format!("get{keys}")), "END");
    browser.open(&proxy);
    browser.wait_while(".tally", "100 up", &mut read);
    assert_eq!(browser.texts("#state"), ["Serving"]);

    one.process.kill();
    browser.wait_while(
        "#problems h2",
        &format!("{} of pool main is down", one.address()),
        &mut read,
    );
    browser.wait_for("#problems", "Check that memcached runs there");
    assert_eq!(browser.texts("#pools tbody code")[0], one.address());
    assert_eq!(browser.texts("#pools tbody tr").len(), 8);
    assert_accessible(&browser, "hundred");
    browser.resize(PHONE);
    assert!(browser.is_in_view(".notice"));
    browser.click(".tally button");
    assert_eq!(browser.texts("#pools tbody tr").len(), 100);
    assert_eq!(browser.evaluate("document.activeElement.ariaExpanded"), "true");
}

#[test]
fn no_server_is_up_unless_it_is_known_to_be() {
    let browser = Browser::start();
    an_idle_server_that_dies(&browser);
    a_server_that_refuses_writes(&browser);
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let nameservers = format!("nameservers = ['{}']", silent.local_addr().unwrap());
    let proxy =
        Proxy::start(&format!("{nameservers}\n[pools.main]\ndiscover = 'dns+cache.test:1'"), "");
    browser.open(&proxy);
    assert_eq!(browser.texts("#state"), ["No servers"]);
    assert_eq!(browser.texts("#problems h2"), ["Pool main has no servers"]);
}

fn an_idle_server_that_dies(browser: &Browser) {
    let mut server = Memcached::apart();
    let proxy = pool(&addresses([&server]), "share_missed_writes = false\nmissed_writes = 2");
    let mut client = proxy.client();
    browser.open(&proxy);
    assert_eq!(browser.texts("#state, td.state"), ["Idle", "not reached"]);
    browser.wait_while("#state", "Serving", || _ = client.get("k"));
    let sent = proxy.metric("shuntly_server_bytes_total");
    browser.wait_for("td.state", "idle");
    assert_eq!(browser.texts("#state"), ["Idle"]);
    assert_eq!(proxy.metric("shuntly_server_bytes_total"), sent);

    server.process.kill();
    browser.wait_for("#problems h2", "of pool main has hung up");
    assert_eq!(browser.texts("#state, td.state"), ["1 problem", "hung up"]);
    (0..5).for_each(|key| _ = client.set(&format!("k{key}"), "v"));
    browser.wait_for("#problems", "has 3 forgotten writes");
    browser.wait_for("#problems", "owes 2 keys");
    browser.wait_for("title", "Every server is down");
    assert_accessible(browser, "down");
    server.restart();
    browser.wait_while("td.state", "up", || _ = client.ask("mg k"));
    browser.wait_for("#problems", "Stale values may be served");
}

fn a_server_that_refuses_writes(browser: &Browser) {
    let servers =
        [Memcached::on(free_port(), &["-m", "2", "-M"]), Memcached::start(), Memcached::start()];
    let proxy = pool(&addresses(&servers), "");
    let (mut client, mut keys) = (proxy.client(), 0..);
    browser.open(&proxy);
    let refuses = format!("{} of pool main refuses requests", servers[0].address());
    browser.wait_while("#problems h2", &refuses, || {
        keys.by_ref()
            .take(10)
            .for_each(|key| _ = client.set(&format!("k{}", key % 200), vec![0; 100_000]));
    });
    assert_eq!(browser.texts("td.state")[0], "failing");
    assert_ne!(browser.texts("td[data-label=Errors]")[0], "0");
    assert_accessible(browser, "refusing");
}
