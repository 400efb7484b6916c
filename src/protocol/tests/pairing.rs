//! Which request gets which reply, when hits are out of order or errors stand among them.

use fastrand::Rng;

use super::checks::{frames, replies, requests};
use crate::protocol::{Dialect, Reply, Status};

fn word(reply: &Reply) -> String {
    match reply.status {
        Status::Ok if reply.value.is_some() => String::from_utf8_lossy(reply.data()).into(),
        Status::Failed if !reply.sent => "Unsent".into(),
        status => format!("{status:?}"),
    }
}

/// A word for each reply, which must be the same however the bytes are cut. `|` is CR LF.
fn paired(asked: &str, answered: &str) -> String {
    let answered = answered.replace("ERR|", "SERVER_ERROR no|");
    let [asked, answered] = [asked, &answered].map(|it| it.replace('|', "\r\n").into_bytes());
    let (whole, sound) = replies(&asked, true, [&answered[..]]);
    for step in 1..answered.len().min(40) {
        assert_eq!(replies(&asked, true, answered.chunks(step)), (whole.clone(), sound));
    }
    let words = whole.values().map(word).chain((!sound).then(|| "Garbled".into()));
    Vec::from_iter(words).join(" ")
}

#[test]
fn an_error_is_paired_by_counting_the_replies_that_follow() {
    let asked = "add a 0 0 1|x|get a b c|set d 0 0 1|x|get d|gets e|mg f v|";
    let (a, c, f) = ("VALUE a 0 1|1|", "VALUE c 0 11|VERSION 1|", "VA 1 kf|6|VERSION 1|");
    let c = c.replace("VERSION 1|", "VERSION 1||");
    let hit = "VERSION 1\r\n";
    for (answered, expected) in [
        // One error for one command.
        (format!("ERR|{a}END|STORED|END|END|{f}"), "Failed 1 Miss Miss Ok Miss Miss 6".into()),
        (
            format!("STORED|ERR|STORED|ERR|END|{f}"),
            "Ok Failed Failed Failed Ok Failed Miss 6".into(),
        ),
        (format!("STORED|{a}ERR|STORED|END|END|{f}"), "Ok 1 Failed Failed Ok Miss Miss 6".into()),
        // One for each failed key, and then END.
        (
            format!("STORED|{a}ERR|{c}END|ERR|ERR|END|{f}"),
            format!("Ok 1 Failed {hit} Failed Failed Miss 6"),
        ),
        (
            format!("STORED|ERR|ERR|ERR|END|STORED|END|END|{f}"),
            "Ok Failed Failed Failed Ok Miss Miss 6".into(),
        ),
        (format!("STORED|END|STORED|ERR|END|END|{f}"), "Ok Miss Miss Miss Ok Failed Miss 6".into()),
        // One in place of every reply that had not been sent.
        (format!("ERR|STORED|END|END|{f}"), "Failed Failed Failed Failed Ok Miss Miss 6".into()),
        (format!("ERR|STORED|ERR|{f}"), format!("{}6", "Failed ".repeat(7))),
        (format!("CLIENT_ERROR no|END|{f}"), format!("{}Miss 6", "Failed ".repeat(6))),
        // No account fits.
        (format!("ERR|ERR|ERR|END|STORED|STORED|END|END|{f}"), ["Failed"; 8].join(" ")),
        ("STORED|ERR|ERROR|".into(), "Ok Garbled".into()),
        (format!("ERR|{}", "END|".repeat(20)), "Garbled".into()),
        // Nothing is delivered before the count is in.
        ("ERR|STORED|END|END|".into(), String::new()),
    ] {
        assert_eq!(paired(asked, &answered), expected, "{answered}");
    }
}

#[test]
fn the_usual_refusals_of_a_write_need_no_audit() {
    let answered =
        "SERVER_ERROR object too large for cache|SERVER_ERROR out of memory storing object|END|";
    assert_eq!(paired("set a 0 0 1|x|set a 0 0 1|x|get a|", answered), "Error Failed Miss");
}

#[test]
fn hits_come_in_any_order_and_as_often_as_they_were_asked_for() {
    let mut random = Rng::with_seed(3);
    let is_held = |key: &u8| !key.is_multiple_of(3);
    for _ in 0..200 {
        let keys = Vec::from_iter((0..random.usize(1..30)).map(|_| random.u8(..12)));
        let mut hits = Vec::from_iter(keys.iter().filter(|key| is_held(key)));
        random.shuffle(&mut hits);
        let asked = String::from_iter(keys.iter().map(|key| format!("get k{key}|")));
        let hits = String::from_iter(hits.iter().map(|key| format!("VALUE k{key} 0 2|{key:02}|")));
        let word = |key: &u8| if is_held(key) { format!("{key:02} ") } else { "Miss ".into() };
        let expected = String::from_iter(keys.iter().map(word)) + "Miss";
        assert_eq!(paired(&(asked + "gets k1|"), &(hits + "END|END|")), expected);
    }
    let (a, b) = ("VALUE a 0 1|1|", "VALUE b 0 1|2|");
    assert_eq!(paired("get a b|gets a|", &format!("{b}{a}{a}")), "1 2 Garbled");
    assert_eq!(paired("get a b c|", &format!("{b}{a}{b}")), "1 2 Garbled");
}

#[test]
fn each_server_is_sent_what_it_takes() {
    let asked = b"get a\r\ngat 1 a\r\nmg a\r\nmd a C1\r\nget a\x01\r\nget noreply\r\nget a\0\r\n";
    let of = |version, noop| Dialect::of_answers(&format!("VERSION {version}"), noop).unwrap();
    for (dialect, expected) in [
        (of("1.4.25 Ubuntu", "ERROR"), "y---yy-"),
        (of("1.5.3", "ERROR"), "yy--yy-"),
        (of("1.6.9", "MN"), "yy--yy-"),
        (of("1.6.10", "MN"), "yyy-yyy"),
        (of("1.6.13", "MN"), "yyyyyyy"),
        (of("1.6.45", "ERROR"), "yy--yy-"),
        (of("1.6.45-shuntly-0.1.0", "MN"), "yyyyyyy"),
        (of("0.2.0", "MN"), "yyyyyyy"),
        (Dialect::without_meta("VERSION 41.0.0 mcrouter", true), "yy---y-"),
        (Dialect::without_meta("VERSION 38.0.0 mcrouter", false), "y----y-"),
        (Dialect::without_meta("VERSION 1.6.18", false), "y---y--"),
    ] {
        let takes =
            requests(frames([&asked[..]])).map(|it| if dialect.takes(&it) { 'y' } else { '-' });
        assert_eq!(String::from_iter(takes), expected, "{dialect:?}");
    }
    assert_eq!(
        Dialect::of_answers("VERSION 1.0.0 mcrouter", "CLIENT_ERROR malformed request"),
        None
    );
}
