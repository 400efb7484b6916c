//! The hot keys and the box that explains one.

use super::{ENTER, assert_accessible};
use crate::browser::{Browser, PHONE};
use crate::hammer;
use crate::support::{Client, Memcached, Proxy, free_port, wait_until};

#[test]
fn a_hot_key_is_explained_for_its_own_listener_and_the_answer_stays_true() {
    let (browser, port) = (Browser::start(), free_port());
    let (mut first, second) = (Memcached::start(), Memcached::start());
    let config = |server: &Memcached| {
        format!(
            "mask_keys = ['session:']\n\
             [[listen]]\nname = 'web'\naddress = '127.0.0.1:${{PORT}}'\npool = 'pages'\n\
             [[listen]]\nname = 'jobs'\naddress = '127.0.0.1:{port}'\npool = 'queue'\n\
             [pools.pages]\nembedded = {{}}\n[pools.queue]\nservers = ['{}']\ntimeout = '20s'\n",
            server.address()
        )
    };
    let proxy = Proxy::with_files(&[("shuntly.toml", &config(&first))]);
    let mut client = Client::connect(port);
    browser.open(&proxy);
    assert_eq!(browser.texts("#routes .branch"), ["web", "jobs", "otherwise"]);
    assert_eq!(
        browser.texts("#listeners li")[1],
        format!("jobs 127.0.0.1:{port} tied to pool queue")
    );

    holds_the_order_under_the_pointer(&browser, &mut client);
    browser.resize(PHONE);
    wait_until("the hot key is clicked", || {
        hammer(&mut client, b"second");
        browser.evaluate("(scrollTo(0, 0), document.querySelector('.key')?.click())");
        browser.texts("#explanation")[0].contains("second")
    });
    wait_until("the answer is in view", || browser.is_in_view("#explanation"));
    let answer = |server: &Memcached| format!("pool queue -> {}", server.address());
    browser.wait_for("#explanation", "get on listener jobs");
    browser.wait_for("#explanation", &answer(&first));

    first.process.kill();
    browser.wait_while("#explanation .pill", "down", || _ = client.ask("get k"));
    assert_accessible(&browser, "explain");
    proxy.write("shuntly.toml", &config(&second));
    browser.wait_for("#explanation", &answer(&second));

    for (key, refusal) in [("a b".into(), "cannot hold a space"), ("k".repeat(251), "too long")] {
        browser.fill("#key", &format!("{key}{ENTER}"));
        browser.wait_for("#explanation .bad", refusal);
    }
    browser.fill("#key", &format!("a\\x20b{ENTER}"));
    browser.wait_for("#explanation pre", "a b");

    browser.wait_while("#hot-keys code", "session:#", || hammer(&mut client, b"session:secret"));
    assert!(!browser.texts("body")[0].contains("secret"));
    assert!(browser.texts(".key").iter().all(|key| !key.starts_with("session:")));
}

fn holds_the_order_under_the_pointer(browser: &Browser, client: &mut Client) {
    wait_until("the pointer is on the one key", || {
        hammer(client, b"first");
        browser.point_at("#hot-keys");
        browser.texts("#hot-hint")[0].contains("held")
    });
    browser.wait_while("#hot-keys .row > :last-child", "–", || hammer(client, b"second"));
    assert_eq!(browser.texts(".key"), ["first"]);
    browser.point_at("h1");
    browser.wait_while(".key", "second", || hammer(client, b"second"));
}
