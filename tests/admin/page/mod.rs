//! The status page in a real browser. Each test does much, because starting Chromium is costly.

mod explain;
mod patching;
mod problems;

use serde_json::json;

use crate::browser::{Browser, DESKTOP, PHONE};
use crate::support::{Memcached, Proxy, Signal, wait_until};
use crate::{EMBEDDED, hammer, two_pools, two_pools_config};

const HOSTILE: &[u8] =
    b"near:<img src=x onerror=alert(1)></script>&amp; +%41\"'\\n\r\n\0\xff\xe2\x80\xae\xc3\xa9";
const SHOWN: &str =
    r#"near:<img src=x onerror=alert(1)></script>&amp; +%41"'\\n\r\n\x00\xff\u{202e}é"#;
const ENTER: char = '\u{e007}';

#[test]
fn the_page_follows_the_proxy() {
    let (browser, mut server) = (Browser::start(), Memcached::start());
    let mut proxy = two_pools(&[&server]);
    browser.open(&proxy);
    browser.wait_for("#state", "Serving");
    browser.wait_for("#facts", &format!("listens on127.0.0.1:{}", proxy.port));
    shows_a_first_read(&browser, &proxy);
    shows_keys_as_text(&browser, &proxy);
    plots_traffic(&browser, &proxy);
    browser.fill("#key", &format!("user:1{ENTER}"));
    browser.wait_for("#explanation", &format!("pool main -> {}", server.address()));
    assert_accessible(&browser, "serving");
    tells_its_age(&browser, &proxy);
    shows_reloads(&browser, &proxy, &server);

    server.process.kill();
    browser.wait_while("#pools td", "down", || _ = proxy.client().ask("get k"));
    assert!(browser.texts("#state")[0].ends_with(" problems"));
    assert!(
        browser
            .texts("#problems h2")
            .contains(&format!("{} of pool main is down", server.address()))
    );

    let foreign =
        "performance.getEntriesByType('resource').filter((it) => !it.name.startsWith(origin))";
    assert_eq!(browser.evaluate(foreign), json!([]));
    assert_eq!(browser.post("/se/log", json!({ "type": "browser" })), json!([]));
    proxy.process.kill();
    browser.wait_for("#state", "No answer");
}

fn shows_a_first_read(browser: &Browser, proxy: &Proxy) {
    let mut client = proxy.client();
    client.set("near:there", "v");
    client.expect("mg near:there\r\nmg near:not\r\n", "HD\r\nEN\r\n");
    browser.wait_for("#pools", "1 item ·");
    browser.wait_for("#hits h2", "as of");
    assert_eq!(browser.texts("#hits b"), ["50%"]);
    browser.wait_for("#pools h2", "50% hits since the start");
}

fn tells_its_age(browser: &Browser, proxy: &Proxy) {
    proxy.process.freeze();
    browser.wait_for("#state", "No answer");
    browser.wait_for("title", "No answer for ");
    browser.wait_for("#silence", "shuntly has not answered for ");
    browser.fill("#key", &format!("user:2{ENTER}"));
    browser.wait_for("#explanation", "no answer within 5 seconds");
    assert_accessible(browser, "frozen");
    proxy.process.signal(Signal::CONT);
    browser.wait_for("#explanation", "user:2");
    browser.wait_for("title", "Serving");

    browser.click("#pause");
    browser.wait_for("title", "Paused for 3s");
    browser.click("#pause");
    browser.wait_for("#state", "Serving");
}

fn shows_keys_as_text(browser: &Browser, proxy: &Proxy) {
    let mut client = proxy.client();
    wait_until("the hot key is clicked", || {
        hammer(&mut client, HOSTILE);
        let click = "((key) => (key?.click(), key?.textContent))(document.querySelector('.key'))";
        browser.evaluate(click) == SHOWN
    });
    // The proxy echoes the key that it was asked about, so every byte made the round trip.
    browser.wait_for("#explanation", "pool near");
    assert_eq!(browser.texts("#explanation pre")[0].lines().next(), Some(SHOWN));
    assert!(browser.texts("main img, main script").is_empty());
}

fn plots_traffic(browser: &Browser, proxy: &Proxy) {
    let mut client = proxy.client();
    browser.wait_while("#hits b", "100%", || assert!(client.get("near:there").is_some()));
    wait_until("the routes have rates", || {
        client.get("near:there");
        let rates = browser.texts("#routes .row > :last-child");
        let busy = Vec::from_iter(rates.iter().map(|rate| rate != "0" && rate != "–"));
        busy == [true, true, false]
    });
    assert_eq!(browser.texts("#routes .branch")[0].trim_matches('"'), "near:");
    for plot in ["requests", "hits", "latency"] {
        let length =
            browser.evaluate(&format!("document.querySelector('#{plot} .curve').getTotalLength()"));
        assert!(length.as_f64().unwrap() > 0.0, "{plot} has no curve");
    }
}

/// Holds the page to WCAG 2.2 AA, light and dark, on a desktop and on a phone.
#[track_caller]
fn assert_accessible(browser: &Browser, name: &str) {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/admin/node_modules/axe-core/axe.min.js");
    let axe = std::fs::read_to_string(path).expect("scripts/test installs axe-core");
    browser.post("/execute/sync", json!({ "script": axe, "args": [] }));
    let rules = "['wcag2a', 'wcag2aa', 'wcag21a', 'wcag21aa', 'wcag22aa', 'best-practice']";
    let violations = format!(
        "axe.run({{ runOnly: {rules} }}).then(({{ violations }}) => \
         violations.flatMap((it) => it.nodes.map((node) => [it.id, node.html, node.failureSummary])))"
    );
    let cut_off = "Array.from(document.querySelectorAll('html, section, .notice')) \
        .filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.textContent.slice(0, 60))";
    let mut backgrounds = Vec::new();
    for scheme in ["dark", "light"] {
        browser.prefer(scheme);
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor"));
        for (device, size) in [("phone", PHONE), ("desktop", DESKTOP)] {
            browser.resize(size);
            browser.photograph(&format!("{name}-{scheme}-{device}"));
            assert_eq!(browser.evaluate(&violations), json!([]), "{scheme} {device}");
            assert_eq!(browser.evaluate(cut_off), json!([]), "{scheme} {device}");
        }
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
}

fn shows_reloads(browser: &Browser, proxy: &Proxy, server: &Memcached) {
    proxy.write("routes.lua", "error('<b>bold</b>')");
    browser.wait_for(".notice.bad pre", "<b>bold</b>");
    proxy.write("routes.lua", "return pools.main");
    let config =
        two_pools_config(&[server]).replace("threads = 2", "threads = 3\nhot_keys = false");
    proxy.write("shuntly.toml", &format!("routes = \"routes.lua\"\n{config}"));
    browser.wait_for("#hot-keys", "Switched off");
    browser.wait_for(".notice.warn pre", "threads");
    assert!(browser.texts(".notice.bad").is_empty());
    let disks = "[pools.deep]\nembedded = { dir = 'deep', disk = 8 }\n\
                 [pools.lost]\nembedded = { dir = 'routes.lua' }\n";
    proxy.write("shuntly.toml", &format!("routes = \"routes.lua\"\n{config}\n{disks}"));
    browser.wait_for("#pools", "0 of them on disk");
    browser.wait_for("#pools .pill.bad", "disk given up");
    browser.wait_for("#problems", "Pool lost has given up its disk");
}

#[test]
fn it_counts_each_prefix_and_plots_the_curve() {
    let routes = "return route.prefix({ a = pools.main, b = pools.main }, pools.main)";
    let (browser, proxy) = (Browser::start(), Proxy::start(EMBEDDED, routes));
    browser.open(&proxy);
    let (mut client, value) = (proxy.client(), "v".repeat(1000));
    let all = |command: &dyn Fn(u32) -> String| String::from_iter((0..3000).map(command));
    client.expect(&all(&|key| format!("ms b{key} 1000 q\r\n{value}\r\n")), "");
    let gets = all(&|key| format!("mg b{key}\r\n"));
    browser.wait_while("#pools .memory", "Twice the memory, 16 MiB, would give 100% hits", || {
        client.expect(&gets, &"HD\r\n".repeat(3000));
        std::thread::sleep(std::time::Duration::from_millis(100));
    });
    browser.wait_for("#pools .memory", "4 MiB would give 100% hits, and more would add less");
    assert!(browser.texts("#pools .memory svg text").contains(&"8 MiB".into()));
    wait_until("only one prefix has a rate", || {
        client.get("b");
        let rates = browser.texts("#routes .row > :last-child");
        rates.iter().map(|rate| rate != "0" && rate != "–").eq([true, false, true, false])
    });
    assert_accessible(&browser, "curve");
}
