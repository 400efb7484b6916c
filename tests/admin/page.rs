//! The status page in a real browser. One test, because starting Chromium is most of its cost.

use serde_json::json;

use crate::browser::Browser;
use crate::support::{Memcached, Proxy, wait_until};
use crate::{hammer, two_pools, two_pools_config};

const HOSTILE: &[u8] =
    b"near:<img src=x onerror=alert(1)></script>&amp; +%41\"'\\n\r\n\0\xff\xe2\x80\xae\xc3\xa9";
const SHOWN: &str =
    r#"near:<img src=x onerror=alert(1)></script>&amp; +%41"'\\n\r\n\x00\xff\u{202e}é"#;
const ENTER: char = '\u{e007}';

#[test]
fn the_page_follows_the_proxy() {
    let mut server = Memcached::start();
    let (mut proxy, browser) = (two_pools(&[&server]), Browser::start());
    browser.post("/url", json!({ "url": format!("http://127.0.0.1:{}/", proxy.admin) }));
    browser.wait_for("#state", "Serving");
    shows_keys_as_text(&browser, &proxy);
    plots_traffic(&browser, &proxy);
    browser.fill("#key", &format!("user:1{ENTER}"));
    browser.wait_for("#explanation", &format!("pool main -> {}", server.address()));
    has_two_schemes_and_fits_a_phone(&browser);
    shows_reloads(&browser, &proxy, &server);

    server.process.kill();
    browser.wait_while("#pools td", "down", || _ = proxy.client().ask("get k"));
    assert_eq!(browser.texts("#state"), ["Serving, 1 server down"]);

    let foreign =
        "performance.getEntriesByType('resource').filter((it) => !it.name.startsWith(origin))";
    assert_eq!(browser.evaluate(foreign), json!([]));
    assert_eq!(browser.post("/se/log", json!({ "type": "browser" })), json!([]));
    proxy.process.kill();
    browser.wait_for("#state", "No answer");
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
    assert_eq!(browser.texts("#explanation")[0].lines().next(), Some(SHOWN));
    assert!(browser.texts("main img, main script").is_empty());
}

fn plots_traffic(browser: &Browser, proxy: &Proxy) {
    let mut client = proxy.client();
    client.set("near:there", "v");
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

fn has_two_schemes_and_fits_a_phone(browser: &Browser) {
    let emulate =
        |cmd, params| browser.post("/goog/cdp/execute", json!({ "cmd": cmd, "params": params }));
    let [light, dark] = ["light", "dark"].map(|value| {
        emulate(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": value }] }),
        );
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(light, dark);
    let phone = json!({ "width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": false });
    emulate("Emulation.setDeviceMetricsOverride", phone);
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true);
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
}
