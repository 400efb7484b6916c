//! `shuntly top`.

use std::process::Command;

use crate::rig::*;
use crate::support::*;

#[test]
fn light_traffic_is_counted_exactly_over_all_workers() {
    let proxy = Proxy::start(EMBEDDED, "");
    let mut top = Running::start(&mut tool(&proxy, &["top", "--json"]));
    assert_eq!(top.json()["total"]["requests"], 0);
    for mut client in [(); 4].map(|()| proxy.client()) {
        client.set("a:1", "12345");
        assert_eq!(get_all(&mut client, ["a:1", "a:1", "b:1"].map(String::from)), 2);
        client.ask("incr a:1 1");
        client.set("b:2", "x");
        client.ask("incr b:2 1");
    }
    let mut sums = [0; 5];
    wait_until("all have been counted", || {
        let summary = top.json();
        for (sum, name) in sums.iter_mut().zip(["requests", "hits", "misses", "errors", "bytes"]) {
            *sum += summary["total"][name].as_u64().unwrap();
            for table in ["keys", "prefixes", "routes", "clients", "servers"] {
                let rows = summary[table].as_array().unwrap().iter();
                assert_eq!(
                    rows.map(|row| row[name].as_u64().unwrap()).sum::<u64>(),
                    summary["total"][name]
                );
            }
        }
        sums[0] >= 28
    });
    assert_eq!(sums, [28, 8, 4, 4, 64]);
}

#[test]
fn the_live_view_fits_its_terminal_and_no_key_can_steer_it() {
    let proxy = Proxy::start(EMBEDDED, "");
    let line =
        format!("stty rows 16 cols 70; exec {SHUNTLY} top --admin 127.0.0.1:{}", proxy.admin);
    let mut terminal = Command::new("script");
    terminal.args(["-qfc", &line, "/dev/null"]).env("TERM", "xterm");
    let (mut top, mut client) = (Running::start(&mut terminal), proxy.client());
    let mut view = Vec::<String>::new();
    wait_until("a view has the key", || {
        (0..30).for_each(|number| _ = client.set(&format!("{number}:{}", "日本".repeat(30)), "v"));
        get_all(&mut client, vec!["\x1b]0;x\x07\u{9b}".into(); 5]);
        view = Vec::from_iter(
            std::iter::repeat_with(|| top.line()).take_while(|it| !it.contains("\x1b[H")),
        );
        view.concat().contains(r"\u{1b}]0;x\u{7}\u{9b}")
    });
    assert!((10..15).contains(&view.len()), "{view:#?}");
    assert_says(
        &view.concat(),
        &["KEY", "PREFIX", "CLIENT", "embedded:main", "LARGEST VALUE", "日本"],
    );
    for line in view {
        let text = ["\x1b[2K", "\x1b[7m", "\x1b[0m", "\r\n"]
            .iter()
            .fold(line, |it, own| it.replace(own, ""));
        assert!(
            !text.contains(char::is_control) && console::measure_text_width(&text) <= 70,
            "{text:?}"
        );
    }
}

#[test]
fn a_summary_is_plain_text_and_mistakes_are_named() {
    let proxy = Proxy::start(EMBEDDED, "");
    let text = succeed(&mut tool(&proxy, &["top", "--seconds", "2"]));
    assert!(text.contains(" 0 req/s") && !text.contains('\x1b'), "{text}");
    let nobody = format!("127.0.0.1:{}", free_port());
    let not_http = format!("127.0.0.1:{}", proxy.port);
    for (arguments, part) in [
        (["top", "--seconds", "0"], "1..=3600"),
        (["watch", "--min-size", "big"], "not a size"),
        (["watch", "--min-latency", "5"], "not a duration"),
        (["top", "--admin", &nobody], "give the proxy's admin port with --admin"),
        (["top", "--admin", &not_http], "give the proxy's admin port with --admin"),
    ] {
        let (has_succeeded, output) = among(&[], &arguments);
        assert!(!has_succeeded && output.contains(part), "{output}");
    }
}

#[test]
fn a_frozen_proxy_does_not_pass_for_an_idle_one() {
    let proxy = Proxy::start(EMBEDDED, "");
    let mut early = Running::start(&mut tool(&proxy, &["top", "--json"]));
    early.json();
    proxy.process.freeze();
    let mut late = Running::start(&mut tool(&proxy, &["top", "--json"]));
    for top in [&mut early, &mut late] {
        assert_says(&top.note(), &["has not answered for 3 s"]);
    }
    proxy.process.signal(Signal::CONT);
    for top in [&mut early, &mut late] {
        assert_eq!(top.json()["total"]["requests"], 0);
    }
}
