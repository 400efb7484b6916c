//! The parsers at every split point, on sound streams and on seeded damage to them.

mod checks;
mod pairing;

use fastrand::Rng;

use super::{Frame, Reply, Status};
use checks::{frames, requests};

const CLASSIC: &[u8] = b"get a\r\ngets  a b  c \ngat -1 a b\r\nset a 1 2 4 noreply\r\n\r\n\r\n\r\n\
    cas a 0 0 0 9\r\n\r\nadd a x 0 2\r\nmn\r\nappend a 0 0 1\r\nabc\r\nincr a 1\r\ntouch a 5\r\n\
    set big 0 0 33\r\n123456789012345678901234567890123\r\ndelete a 0\r\nflush_all 3\r\n\r\n\
    stats items\r\nverbosity 1\r\nversion\r\nbogus\r\nquit\r\n";

const META: &[u8] = b"mg a v k t Oab q N30 R5 T9 C1 E2 f h l s u c\r\nmg YSBi b k\nmn\r\n\
    ms a 2 F1 T2 C3 I MA N4 s\r\nhi\r\nms a 2 Tx\r\nmn\r\nmd a I x T1 q\r\nme YQ== b\r\n\
    ma a MD D2 J3 N0 v\r\nmg a v v\r\nms a 33\r\n123456789012345678901234567890123\r\nmg a\r\n";

const ANSWERED: &[u8] =
    b"VALUE a 1 5\r\nEND\r\n\r\nVALUE a 1 0\r\n\r\nEND\r\nVALUE a 0 1 7\r\nx\r\nEND\r\n\
    END\r\nSTORED\r\nNOT_FOUND\r\nSERVER_ERROR busy\r\n12 \r\nVA 2 t-1 c9 ka W\r\nhi\r\nEN kb\r\n\
    EX c0\r\nHD\r\nCLIENT_ERROR no\r\nME a exp=-1 la=0\r\nEND\r\n";

/// The replies to [`checks::ASKED`], each error taken as one.
fn replies<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Reply>, bool) {
    let (replies, sound) = checks::replies(checks::ASKED, false, reads);
    (replies.into_values().collect(), sound)
}

fn binary() -> Vec<u8> {
    let packet = |(opcode, extras, key, value): (u8, u8, &str, usize)| {
        let mut bytes = vec![0; 24 + usize::from(extras)];
        (bytes[0], bytes[1], bytes[3], bytes[4]) = (0x80, opcode, key.len() as u8, extras);
        bytes[11] = extras + (key.len() + value) as u8;
        [bytes, key.into(), vec![0x80; value]].concat()
    };
    let packets = [
        (0x0d, 0, "a b", 0),
        (0x01, 8, "a", 3),
        (0x11, 8, "big", 33),
        (0x0e, 0, "a", 0),
        (0x05, 20, "\r\n", 0),
        (0x1d, 4, "a", 0),
        (0x7f, 0, "a", 9),
        (0x21, 0, "PLAIN", 6),
        (0x10, 0, "items", 0),
        (0x08, 4, "", 0),
        (0x04, 0, "noreply", 0),
        (0x0a, 0, "", 0),
    ];
    packets.into_iter().flat_map(packet).collect()
}

fn long_lines() -> Vec<u8> {
    let key = "k".repeat(250);
    let lines =
        format!("get {key} a\r\nget a {key}k\r\nget long:{key}\r\nget {key} {key}\r\nget a\r\n");
    (lines + &format!("touch {key} {key}\r\nget a\r\n")).into()
}

fn wide_get() -> Vec<u8> {
    let keys = [1, 7, 8, 45, 46, 47, 48, 0, 9, 9, 40, 2, 2].map(|len| "k".repeat(len)).join(" ");
    format!("gat 5 a\tb a\0b {keys} \r\n").into()
}

fn client_streams() -> [Vec<u8>; 5] {
    [CLASSIC.into(), META.into(), binary(), long_lines(), wide_get()]
}

fn damaged(stream: &[u8], random: &mut Rng) -> Vec<u8> {
    let words =
        [" ", "\r", "\n", "\0", "-", " noreply", " b", "2147483645", "99999999999999999999"];
    let mut bytes = stream.to_vec();
    for _ in 0..random.usize(1..8) {
        let (at, from) = (random.usize(..bytes.len()), random.usize(..stream.len()));
        let end = bytes.len().min(at + random.usize(..4));
        match random.u8(..4) {
            0 => bytes[at] = random.u8(..),
            1 => bytes[at] ^= 1 << random.u8(..8),
            2 => drop(bytes.splice(at..end, random.choice(words).unwrap().bytes())),
            _ => {
                drop(bytes.splice(at..end, stream[from..].iter().copied().take(random.usize(..40))))
            }
        }
    }
    bytes
}

#[test]
fn frames_are_the_same_at_every_split_point() {
    for (stream, counts) in
        client_streams().iter().zip([(22, 12), (11, 8), (12, 7), (7, 4), (14, 14)])
    {
        let whole = frames([&stream[..]]);
        let keyed = whole.iter().filter(|frame| matches!(frame, Frame::Request(..)));
        assert_eq!((whole.len(), keyed.count()), counts, "{whole:?}");
        for at in 1..=stream.len() {
            assert_eq!(frames([&stream[..at], &stream[at..]]), whole, "split at {at}");
            checks::client_stream(stream, at);
        }
    }
}

#[test]
fn replies_are_the_same_at_every_split_point() {
    use Status::*;
    let (whole, sound) = replies([ANSWERED]);
    let statuses =
        [Ok, Miss, Ok, Miss, Ok, Miss, Ok, Miss, Failed, Ok, Ok, Miss, Exists, Ok, Error, Ok, Miss];
    assert_eq!(
        (Vec::from_iter(whole.iter().map(|reply| reply.status)), sound),
        (statuses.into(), true)
    );
    assert_eq!(
        [0, 2, 9, 10].map(|index| whole[index].data()),
        [&b"END\r\n"[..], b"", b"12", b"hi"]
    );
    assert_eq!(whole.len(), requests(frames([checks::ASKED])).count());
    for at in 1..=ANSWERED.len() {
        assert_eq!(
            replies([&ANSWERED[..at], &ANSWERED[at..]]),
            (whole.clone(), true),
            "split at {at}"
        );
        checks::server_stream(ANSWERED, at);
    }
}

#[test]
fn values_that_share_a_copy_keep_their_own_bytes() {
    // Sizes on both sides of the largest that is shared, and runs that end inside a value.
    for len in (0..700).step_by(7).chain([511, 512, 513]) {
        let values = [b'1', b'2', b'3', b'4'].map(|byte| vec![byte; len]);
        let hits = ["a", "b", "a", "c"].iter().zip(&values).flat_map(|(key, value)| {
            [format!("VALUE {key} 0 {len}\r\n").as_bytes(), value, b"\r\n"].concat()
        });
        let (replies, sound) = replies([&Vec::from_iter(hits)[..]]);
        assert!(sound && replies.iter().map(|reply| reply.data()).eq(&values), "{len}");
    }
}

#[test]
fn a_reply_that_does_not_fit_its_request_is_garbled() {
    let answered = String::from_utf8(ANSWERED.into()).unwrap();
    for (right, wrong, delivered) in [
        ("VALUE a 1 5", "VALUE z 1 5", 0),
        ("VALUE a 1 5", "VALUE a 1 4", 0),
        ("VALUE a 1 5", "VALUE a 1 2000000000", 0),
        ("VALUE a 1 5", &"x".repeat(2000), 0),
        ("STORED", "DELETED", 6),
        ("STORED", "ERROR", 6),
        (" ka W", " kb W", 10),
        (" ka W", " W", 10),
        ("ME a", "ME b", 15),
        ("la=0\r\n", "la=0\r\nEND\r\n", 17),
    ] {
        let (replies, sound) = replies([answered.replacen(right, wrong, 1).as_bytes()]);
        assert_eq!((replies.len(), sound), (delivered, false), "{wrong}");
    }
}

#[test]
fn damaged_streams_parse_alike_however_they_are_cut() {
    let mut random = Rng::with_seed(1);
    for _ in 0..1000 {
        let step = random.choice([1, 2, 7, 24, 100]).unwrap();
        for stream in client_streams() {
            checks::client_stream(&damaged(&stream, &mut random), step);
        }
        let audited = [ANSWERED, b"VERSION 1.6.45\r\n"].concat();
        checks::server_stream(&damaged(&audited, &mut random), step);
    }
}

#[test]
fn garbage_never_panics() {
    let mut random = Rng::with_seed(2);
    for _ in 0..500 {
        let mut bytes = vec![0; 1 << random.u8(..13)];
        random.fill(&mut bytes);
        checks::server_stream(&bytes, 16);
        checks::datagram(&bytes);
        for start in [&b""[..], b"\x80", b"get ", b"mg ", b"ms a 1 "] {
            checks::datagram(&[b"id\0\0\0\x01\0\0", start, &bytes].concat());
        }
    }
}
