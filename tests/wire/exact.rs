//! The corners of the text protocols, on the embedded store and on real servers alike.

use std::net::Shutdown;

use crate::setup::{Setup, check, check_everywhere};
use crate::support::wait_until;

const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format|";
const TOO_LARGE: &str = "SERVER_ERROR object too large for cache|";
const NOT_A_NUMBER: &str = "CLIENT_ERROR cannot increment or decrement non-numeric value|";
const K_IS_A: &str = "VALUE k 0 1|a|END|";

#[test]
fn the_data_of_a_refused_command_never_runs() {
    let long = "x".repeat(251);
    check_everywhere(&[
        ("set k 0 0 1|a|", "STORED|"),
        ("set k x 0 8|delete k|", BAD_FORMAT),
        ("set k x 0 8 noreply|delete k|", ""),
        ("set k 4294967296 0 8|delete k|", BAD_FORMAT),
        ("set k -1 0 8|delete k|", BAD_FORMAT),
        ("cas k 0 0 8|delete k|", BAD_FORMAT),
        (&format!("set {long} 0 0 8|delete k|"), BAD_FORMAT),
        (&format!("ms {long} 8|delete k|"), BAD_FORMAT),
        ("ms k 8 Tx|delete k|", "CLIENT_ERROR bad token in command line format|"),
        // A zero byte forces base64 towards the server, in which this key is too long.
        (&format!("set \0{} 0 0 8|delete k|", &long[..200]), BAD_FORMAT),
        ("set k 0 0 1|abc|", &format!("CLIENT_ERROR bad data chunk|{BAD_FORMAT}")),
        ("set k 0 0 1 noreply|abcdef|", "ERROR|"),
        ("get k|", K_IS_A),
    ]);
}

#[test]
fn a_bad_line_gets_one_error_and_keeps_the_connection() {
    let lines = [
        "",
        "x",
        "get",
        "gat 1",
        "mg",
        "ms",
        "touch k",
        "incr k",
        "delete",
        "set k 0 0",
        "verbosity",
    ];
    let lines = lines.map(|line| format!("{line}|"));
    check_everywhere(&lines.each_ref().map(|line| (line.as_str(), BAD_FORMAT)));
    check_everywhere(&[
        ("bogus|GET k| get k|get\tk|", "ERROR|ERROR|ERROR|ERROR|"),
        (&format!("set k 0 0 1|a|get k {}|", "x".repeat(251)), &format!("STORED|{BAD_FORMAT}")),
        ("touch k +1|", "CLIENT_ERROR invalid exptime argument|"),
        ("incr k x|incr k +1|", &"CLIENT_ERROR invalid numeric delta argument|".repeat(2)),
        ("mg k v v|md k q q|", &"CLIENT_ERROR duplicate flag|".repeat(2)),
        ("mg k z Oab|md k z|", &"CLIENT_ERROR invalid flag|".repeat(2)),
        ("mg k !|", BAD_FORMAT),
        ("ms k 1 M|x|", "CLIENT_ERROR invalid mode for ms M token|"),
    ]);
}

#[test]
fn noreply_silences_everything_and_keeps_order() {
    check_everywhere(&[
        ("set k 0 0 1 noreply|a|get k|", K_IS_A),
        ("incr k 1 noreply|touch k x noreply|add k 0 0 1 noreply|b|bogus noreply|", ""),
        ("delete k noreply|get k|", "END|"),
        ("set k 0 0 1|a|delete k 0 noreply|get k|", "STORED|END|"),
        ("set k 0 0 1|a|delete k 0|set k 0 0 1|a|delete k 5|", "STORED|DELETED|STORED|DELETED|"),
        ("set noreply 0 0 1|a|get noreply|", "STORED|VALUE noreply 0 1|a|END|"),
        ("delete noreply|get noreply|", "END|"),
    ]);
}

#[test]
fn an_oversized_set_removes_the_old_value_and_others_keep_it() {
    for setup in Setup::each("") {
        // The store refuses the first two sizes, and the proxy itself the last.
        for len in [1_048_520, 1 << 20, 3 << 20] {
            let value = "v".repeat(len);
            for (command, reply, left) in [
                (format!("set k 0 0 {len}"), TOO_LARGE, "END|"),
                (format!("set k 0 0 {len} noreply"), "", "END|"),
                (format!("replace k 0 0 {len}"), TOO_LARGE, K_IS_A),
                (format!("append k 0 0 {len}"), TOO_LARGE, K_IS_A),
                (format!("cas k 0 0 {len} 1"), TOO_LARGE, K_IS_A),
                (format!("ms k {len} ME"), TOO_LARGE, "END|"),
                (format!("ms k {len} MA q"), TOO_LARGE, "END|"),
            ] {
                let sent = format!("set k 0 0 1|a|{command}|{value}|get k|");
                check(&mut setup.proxy.client(), &[(&sent, &format!("STORED|{reply}{left}"))]);
            }
        }
        let (mut client, largest) = (setup.proxy.client(), "v".repeat(1_048_500));
        assert_eq!(client.set("k", &largest), "STORED");
        check(&mut client, &[(&format!("append k 0 0 100|{}|", &largest[..100]), "NOT_STORED|")]);
        assert!(client.get("k") == Some(largest));
    }
}

#[test]
fn spaces_and_line_ends_are_read_as_memcached_reads_them() {
    check_everywhere(&[
        ("set k 0 0 1 |a|", "STORED|"),
        ("get k\n", K_IS_A),
        ("get   k  |", K_IS_A),
        ("mg k v\nmn\n", "VA 1|a|MN|"),
        ("get k k z k|", &format!("{}END|", "VALUE k 0 1|a|".repeat(3))),
        ("delete k |flush_all |", "DELETED|OK|"),
        ("set k 0 0 0||get k|mg k v|", "STORED|VALUE k 0 0||END|VA 0||"),
    ]);
}

#[test]
fn keys_are_bytes() {
    for setup in Setup::each("") {
        let mut client = setup.proxy.client();
        for key in [&b"\x01\xff\t"[..], b"a\0b", b"a\rb", &[b'k'; 250]] {
            client.send(
                [b"set ", key, b" 5 0 1\r\n7\r\nincr ", key, b" 5\r\nget ", key, b"\r\n"].concat(),
            );
            let expected = [b"STORED\r\n12\r\nVALUE ", key, b" 5 2\r\n12\r\nEND\r\n"].concat();
            assert_eq!(client.bytes(expected.len()), expected);
        }
    }
}

#[test]
fn long_gets_are_served_and_other_long_lines_close() {
    let keys: String = (0..20_000).map(|n| format!(" key:{n:05}")).collect();
    let hits = "VALUE key:00000 0 1|a|VALUE key:19999 0 1|z|END|";
    for setup in Setup::each("[limits]\nmax_line = \"256KiB\"") {
        let mut client = setup.proxy.client();
        check(
            &mut client,
            &[
                ("set key:00000 0 0 1|a|set key:19999 0 0 1|z|", "STORED|STORED|"),
                (&format!("get{keys}|"), hits),
                (&format!("gat 100{keys}|"), hits),
                (&format!("get{keys}{keys}|get k|"), "CLIENT_ERROR line too long|END|"),
            ],
        );
        assert_eq!(
            client.ask(&format!("touch k 1{}", " ".repeat(17_000))),
            "CLIENT_ERROR line too long"
        );
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn pending_replies_are_delivered_before_a_close() {
    for setup in Setup::each("") {
        let (mut quits, mut shuts, mut browser) =
            (setup.proxy.client(), setup.proxy.client(), setup.proxy.client());
        quits.send("set k 0 0 1\r\na\r\nquit\r\ndelete k\r\n");
        assert_eq!(quits.rest(), b"STORED\r\n");
        browser.send("POST / HTTP/1.1\r\n\r\ndelete k\r\n");
        assert_eq!(browser.rest(), b"");
        shuts.send("get k\r\nset k 0 0 5\r\nhal");
        shuts.0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(shuts.rest(), b"VALUE k 0 1\r\na\r\nEND\r\n");
        check(&mut setup.proxy.client(), &[("get k|", K_IS_A)]);
    }
}

#[test]
fn flags_and_expiry_keep_memcacheds_meanings() {
    check_everywhere(&[
        ("set k 4294967295 0 1|a|get k|", "STORED|VALUE k 4294967295 1|a|END|"),
        ("set k 0 -1 1|b|get k|", "STORED|END|"),
        ("set k 0 0 1|a|touch k -1|get k|", "STORED|TOUCHED|END|"),
        ("set k 0 0 1|a|gat -1 k|get k|", &format!("STORED|{K_IS_A}END|")),
        ("set k 0 2592000 1|a|get k|", &format!("STORED|{K_IS_A}")),
        ("set k 0 2592001 1|a|get k|", "STORED|END|"),
        ("add k 0 2678400 0||get k|", "STORED|END|"),
        ("set k 0 2147483648 1|a|get k|", "STORED|END|"),
        ("set k 0 4294967296 1|a|mg k t|", "STORED|HD t-1|"),
        ("append k 9 -1 1|b|mg k f t v|", "STORED|VA 2 f0 t-1|ab|"),
        ("cas k 0 0 1 0|c|cas none 0 0 1 0|c|", "EXISTS|NOT_FOUND|"),
    ]);
}

#[test]
fn lifetimes_are_reported_in_flag_order_and_run_out() {
    for setup in Setup::each("") {
        let mut client = setup.proxy.client();
        check(&mut client, &[("ms k 1 T3600|1|incr k 10|ms brief 0 T2||", "HD|11|HD|")]);
        for (command, most) in
            [("mg k t", 3600), ("mg k t T500", 3600), ("mg k t", 500), ("mg k T900 t", 900)]
        {
            let left: u32 = client.ask(command).strip_prefix("HD t").unwrap().parse().unwrap();
            assert!((most - 100..=most).contains(&left), "{command} gave {left}");
        }
        wait_until("the item expires", || client.get("brief").is_none());
    }
}

#[test]
fn counters_wrap_stop_and_pad() {
    check_everywhere(&[
        ("set k 3 0 20|18446744073709551615|incr k 2|decr k 9|", "STORED|1|0|"),
        ("set k 3 0 3|100|decr k 95|get k|", "STORED|5|VALUE k 3 3|5  |END|"),
        ("set k 0 0 0||incr k 1|", &format!("STORED|{NOT_A_NUMBER}")),
        ("set k 0 0 2|-5|incr k 1|", &format!("STORED|{NOT_A_NUMBER}")),
        ("set k 0 0 2|hi|ma k q Oab|", &format!("STORED|{NOT_A_NUMBER}")),
        ("incr s.lock 1|add s.lock 768 15 1|1|get s|", "NOT_FOUND|STORED|END|"),
    ]);
}

#[test]
fn commands_without_a_key_are_answered() {
    check_everywhere(&[
        ("verbosity 0|verbosity 0 noreply|stats reset|", "OK|RESET|"),
        (
            "set k 0 0 1|a|flush_all|get k|set k 0 0 1|a|get k|",
            &format!("STORED|OK|END|STORED|{K_IS_A}"),
        ),
        ("flush_all 0 noreply|get k|", "END|"),
        ("flush_all x|", "CLIENT_ERROR invalid exptime argument|"),
        ("stats cachedump 1 0|", "END|"),
        ("version|", "VERSION 1.6.45|"),
    ]);
}

#[test]
fn q_hides_only_the_usual_outcome() {
    let opaque = "o".repeat(31);
    check_everywhere(&[
        ("mg k v q|ms k 1 q|1|ma k q v|mg k v q|", "VA 1|2|"),
        (
            "ms k 1 ME q Oa|x|ms k 1 C0 q Ob|x|md none q Oc|ma none q Od|",
            "NS Oa|EX Ob|NF Oc|NF Od|",
        ),
        ("md k q|ma k N0 q|mg k v|", "VA 1|0|"),
        ("mg none v k Oab|mg none|mg k|mg k P L/hint|", "EN knone Oab|EN|HD|HD|"),
        (&format!("mg k O{opaque}|"), &format!("HD O{opaque}|")),
        (&format!("mg k O{opaque}o|"), "CLIENT_ERROR opaque token too long|"),
        ("ms k 2 s F7|hi|mg k v f k q s|", "HD s2|VA 2 f7 kk s2|hi|"),
    ]);
}

#[test]
fn mn_waits_for_every_earlier_reply() {
    let each = |line: fn(usize) -> String| (0..1000).map(line).collect::<String>();
    check_everywhere(&[
        (&each(|n| format!("ms k{} 1 q|x|", n * 2)), ""),
        (
            &each(|n| format!("mg k{} k q|mg k{} k q|mn|", n * 2, n * 2 + 1)),
            &each(|n| format!("HD kk{}|MN|", n * 2)),
        ),
    ]);
}

#[test]
fn a_base64_key_is_the_item_of_its_decoded_bytes() {
    check_everywhere(&[
        ("ms Zm9v 1 b|a|get foo|mg foo k|", "HD|VALUE foo 0 1|a|END|HD kZm9v b|"),
        ("set foo 0 0 1|b|mg Zm9v b k|", "STORED|HD kfoo|"),
        ("set a 0 0 1|b|mg YR== b k|md YQ== b k|", "STORED|HD ka|HD kYQ== b|"),
        (&format!("mg {} b|", "YWFh".repeat(63)), BAD_FORMAT),
        (&format!("mg {} b|", "YWFh".repeat(62)), "EN|"),
    ]);
}

/// memcached echoes such a key raw unless `ms` made the item, which must not confuse the proxy.
#[test]
fn a_key_with_a_space_or_line_end_is_always_echoed_in_base64() {
    for setup in Setup::each("") {
        let mut client = setup.proxy.client();
        check(
            &mut client,
            &[
                ("ma YSBi b N0|mg YSBi b k v|", "HD|VA 1 kYSBi b|0|"),
                ("mg DQpFTg0K b N0 k|mg none|", "HD kDQpFTg0K b W|EN|"),
                ("me DQpFTg0K b|", BAD_FORMAT),
            ],
        );
        assert!(client.ask("me YSBi b").starts_with("ME YSBi exp=-1 la="));
    }
}

#[test]
fn leases_and_stale_items_pass_through() {
    check_everywhere(&[
        ("mg k N300 v|mg k N300 v|get k|", "VA 0 W||VA 0 Z||VALUE k 0 0||END|"),
        ("ms k 1|a|md k I|get k|", &format!("HD|HD|{K_IS_A}")),
        ("mg k v|mg k v|", "VA 1 X W|a|VA 1 Z X|a|"),
        ("ms k 1 T100|b|mg k R30|mg k R300|mg k R300|", "HD|HD|HD W|HD Z|"),
    ]);
}

#[test]
fn the_embedded_store_has_the_flags_that_old_servers_lack() {
    check(
        &mut Setup::start(0, "").proxy.client(),
        &[
            ("ms k 1 E77 c F3|a|mg k C77 v c|mg k C76 v|", "HD c77|HD c77|VA 1|a|"),
            ("ms k 2 MA s|bc|md k x E5|mg k v f c|", "HD s3|HD|VA 0 f0 c5||"),
            ("ms new 1 MA|a|ms new 1 MA N0|a|mg new v|", "NS|HD|VA 1|a|"),
            ("ma n N0 J4 E9 c v|md n I E10|mg n c|", "VA 1 c9|4|HD|HD c10 X W|"),
            ("ms n 1 T100|9|ma n T0 E11|mg n t c v|", "HD|HD|VA 2 t-1 c11|10|"),
        ],
    );
}
