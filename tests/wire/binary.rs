//! The binary protocol's corners, and frames that break its rules.

use crate::packet::*;
use crate::setup::{Setup, check};

const NOT_FOUND: u16 = 0x01;
const EXISTS: u16 = 0x02;
const TOO_LARGE: u16 = 0x03;
const INVALID: u16 = 0x04;
const UNKNOWN: u16 = 0x81;

#[test]
fn a_multiget_echoes_keys_and_opaques_in_order() {
    for setup in Setup::each("") {
        let mut client = setup.proxy.client();
        for n in (0..40).step_by(2) {
            assert_eq!(
                Packet::store(SET, format!("key {n}"), 0, n.to_string()).ask(&mut client).status,
                0
            );
        }
        let get = |n| Packet {
            opaque: n,
            ..Packet::new(if n < 39 { GETKQ } else { GETK }, format!("key {n}"))
        };
        client.send((0..40).flat_map(|n| get(n).bytes()).collect::<Vec<_>>());
        for n in (0..40).step_by(2) {
            let hit = Packet::read(&mut client);
            assert_eq!(
                hit,
                Packet { cas: hit.cas, extras: vec![0; 4], value: n.to_string().into(), ..get(n) }
            );
        }
        assert_eq!(Packet::read(&mut client), Packet { status: NOT_FOUND, ..get(39) });
    }
}

#[test]
fn items_and_tokens_are_shared_with_the_text_protocols() {
    for setup in Setup::each("") {
        let (mut client, mut text) = (setup.proxy.client(), setup.proxy.client());
        let cas = Packet::store(SET, "k", u32::MAX, "a").ask(&mut client).cas;
        check(&mut text, &[("gets k|", &format!("VALUE k 0 1 {cas}|a|END|"))]);
        let swap = |opcode| Packet { cas, ..Packet::store(opcode, "k", 0, "b") };
        assert_eq!([REPLACE, SET].map(|opcode| swap(opcode).ask(&mut client).status), [0, EXISTS]);

        assert_eq!(Packet::count(INCR, "a b", 1, 9, u32::MAX).ask(&mut client).status, NOT_FOUND);
        for expected in [9u64, 10] {
            assert_eq!(
                Packet::count(INCR, "a b", 1, 9, 0).ask(&mut client).value,
                expected.to_be_bytes()
            );
            assert_eq!(
                Packet::new(GET, "a b").ask(&mut client).value,
                expected.to_string().as_bytes()
            );
        }
        check(&mut text, &[("get k|mg YSBi b v|", "VALUE k 0 1|b|END|VA 2|10|")]);
    }
}

#[test]
fn an_oversized_value_is_skipped_and_only_a_set_removes_the_old_one() {
    for setup in Setup::each("") {
        let mut client = setup.proxy.client();
        let value = vec![b'v'; 2 << 20];
        for (packet, left) in [
            (Packet::store(SET, "k", 0, &value), NOT_FOUND),
            (Packet { cas: 1, ..Packet::store(SET, "k", 0, &value) }, NOT_FOUND),
            (Packet::store(ADD, "k", 0, &value), 0),
            (Packet { value, ..Packet::new(APPEND, "k") }, 0),
        ] {
            assert_eq!(Packet::store(SET, "k", 0, "a").ask(&mut client).status, 0);
            assert_eq!(packet.ask(&mut client).status, TOO_LARGE);
            assert_eq!(Packet::new(GET, "k").ask(&mut client).status, left);
        }
    }
}

#[test]
fn commands_without_a_key_are_answered() {
    let setup = Setup::start(0, "");
    let mut client = setup.proxy.client();
    assert_eq!(Packet::new(VERSION, "").ask(&mut client).value, b"1.6.45");
    assert_eq!(Packet::new(STAT, "bogus").ask(&mut client).status, NOT_FOUND);
    client.send(Packet::new(STAT, "").bytes());
    let stats = std::iter::repeat_with(|| Packet::read(&mut client))
        .take_while(|stat| !stat.key.is_empty());
    let pids = Vec::from_iter(stats.filter(|stat| stat.key == b"pid").map(|stat| stat.value));
    assert_eq!(pids, [setup.proxy.process.0.id().to_string().into_bytes()]);
    assert_eq!(Packet::new(QUIT, "").ask(&mut client), Packet::new(QUIT, ""));
    assert_eq!(client.rest(), b"");

    let mut client = setup.proxy.client();
    client.send(Packet::new(QUITQ, "").bytes());
    assert_eq!(client.rest(), b"");
}

fn claiming(packet: Packet, body_len: u32) -> Vec<u8> {
    let mut bytes = packet.bytes();
    bytes[8..12].copy_from_slice(&body_len.to_be_bytes());
    bytes
}

#[test]
fn a_malformed_frame_gets_an_error_and_a_closed_connection() {
    let setup = Setup::start(0, "");
    for (frame, status) in [
        (Packet::new(GET, "").bytes(), Some(INVALID)),
        (Packet::new(GET, [b'k'; 251]).bytes(), Some(INVALID)),
        (Packet::new(SET, "no extras").bytes(), Some(INVALID)),
        (Packet::new(INCR, "no extras").bytes(), Some(INVALID)),
        (Packet::new(NOOP, "key").bytes(), Some(INVALID)),
        (Packet::store(DELETE, "k", 0, "extras").bytes(), Some(INVALID)),
        (claiming(Packet::new(GET, "longer than the body"), 3), Some(UNKNOWN)),
        (claiming(Packet::store(SET, "k", 0, ""), u32::MAX), Some(INVALID)),
        (b"version\r\n".repeat(3), None),
    ] {
        let mut client = setup.proxy.client();
        client.send([Packet::new(GET, "k").bytes(), frame, Packet::new(NOOP, "").bytes()].concat());
        assert_eq!(Packet::read(&mut client).status, NOT_FOUND);
        assert_eq!(status.map(|_| Packet::read(&mut client).status), status);
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn an_unknown_opcode_or_unsendable_key_keeps_the_connection() {
    let setup = Setup::start(1, "");
    let mut client = setup.proxy.client();
    assert_eq!(Packet::store(0x7f, "k", 0, "body").ask(&mut client).status, UNKNOWN);
    assert_eq!(Packet::store(SET, [b' '; 187], 0, "body").ask(&mut client).status, INVALID);
    assert_eq!(Packet::store(SET, [b' '; 186], 0, "body").ask(&mut client).status, 0);
}

#[test]
fn a_claimed_size_is_never_allocated() {
    let setup = Setup::start(0, "");
    let data = || setup.proxy.process.kib("VmData");
    let start = |len| {
        let mut client = setup.proxy.client();
        client.send(
            [Packet::new(NOOP, "").bytes(), claiming(Packet::store(SET, "k", 0, "x"), len)]
                .concat(),
        );
        assert_eq!(Packet::read(&mut client).opcode, NOOP);
        client
    };
    let before = data();
    let _held = Vec::from_iter([1_000_000, 1 << 29].repeat(200).into_iter().map(start));
    assert!(data().saturating_sub(before) < 32 << 10, "grew from {before} to {} KiB", data());
}
