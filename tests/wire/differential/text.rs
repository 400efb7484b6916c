//! Random classic and meta commands, sound and malformed, and the patterns of their replies.

use std::io::BufRead;
use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::OldDiffers::{self, *};
use super::pattern::{CHOSEN_TOKENS, Piece};
use super::{Dialect, Dice, Key, Step};
use crate::support::Client;

/// Reachable only in base64.
const SPACED_KEY: &[u8] = b"two words\r\nEN\r\n";

/// `|` is CR LF, `@` a key and `#` a key that is too long.
const MALFORMED: &[(Option<OldDiffers>, &[&str])] = &[
    (None, &["bogus", "GET @", "mx @", "gat x @", "touch @ x", "touch @ x noreply", "touch # 1"]),
    (None, &["incr @ x", "decr @ -1", "incr @ 18446744073709551616", "incr # 1", "delete #"]),
    (None, &["set @ 0 0 x", "set @ 0 0 -1", "flush_all x", "verbosity x", "verbosity 0"]),
    (None, &["mg @ v v", "mg @ z", "mg @ Tx", "mg @ T", "mg @ Nx", "mg @ Rx q", "mg @ Cx", "mg #"]),
    (None, &["mg @ Fx", "mg @ Jx", "mg @ Dx", "mg !! b", "mg YQ b", "mg @ Tx z", "md #", "me #"]),
    (
        None,
        &["mg none q O12345678901234567890123456789012", "ms @", "ms @ x", "ms @ 2 Tx|hi", "me"],
    ),
    (None, &["ms @ 2 z|hi", "ms @ 2 q q|hi", "ms @ 2 Mx|hi", "ma @ Mx", "ma @ Dx", "ma @ z q"]),
    (None, &["set @ 0 0 1|abcbogus", "ms @ 1 q|abcbogus", "add @ 0 0 1 noreply|abcbogus"]),
    (
        Some(WordCountIsError),
        &["", "x", "get", "gets ", "gat 1", "touch @", "incr @", "delete", "mg"],
    ),
    (
        Some(WordCountIsError),
        &["set @ 0 0", "set @ 0 0 1|abc", "set @ 0 0 1 x y|1", "ms", "verbosity"],
    ),
    (Some(RunsRefusedData), &["set @ x 0 2|mn", "add @ -1 0 2|hi", "set @ 0 x 2 noreply|hi"]),
    (Some(RunsRefusedData), &["set # 0 0 2|mn", "cas @ 0 0 2|hi", "cas @ 0 0 2 x|hi", "ms # 2|mn"]),
    (Some(UnknownCommandIsLoud), &["bogus noreply"]),
    (Some(AcceptsLeadingSpace), &[" get @"]),
    (Some(AcceptsPlusSign), &["touch @ +1", "incr @ +1", "gat +1 @", "mg @ T+1"]),
    (Some(RefusesDeleteWithTime), &["delete @ 5"]),
    (Some(MetaErrorWording), &["mg @ !", "md @ z", "md @ q q", "md @ Tx", "ma #", "ms @ 1 M|x"]),
];

pub struct Text;

fn key(dice: &mut Dice) -> Key {
    let (longest, longest_in_base64) = ([b'k'; 250], [b'j'; 186]);
    dice.pick::<&[u8]>(&[b"a", b"b", b"c", b"user:1", b"\x01\xff\t", &longest, &longest_in_base64])
        .into()
}

fn ttl(dice: &mut Dice) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    dice.pick(&[0, 0, 0, 0, 1000, 1000, 5000, 5000, 2_592_000, now + 20_000, 2_592_001, -1])
        .to_string()
}

impl Step {
    fn put(&mut self, bytes: impl AsRef<[u8]>) {
        if self.token.is_some() { &mut self.tail } else { &mut self.head }.extend(bytes.as_ref());
    }

    fn word(&mut self, dice: &mut Dice, word: impl AsRef<[u8]>) {
        self.put(if dice.one_in(30) { "   " } else { " " });
        self.put(word);
    }

    fn key(&mut self, dice: &mut Dice) {
        let key = key(dice);
        self.word(dice, &key);
        self.keys.push(key);
    }

    fn end(mut self, dice: &mut Dice, value: Option<Vec<u8>>) -> Self {
        self.put(dice.pick(&["\r\n", "\r\n", "\r\n", "\r\n", "\r\n", " \r\n", "\n"]));
        value.into_iter().for_each(|value| self.put([&value[..], b"\r\n"].concat()));
        self
    }
}

fn retrieval(dice: &mut Dice) -> Step {
    let name = dice.pick(&["get", "get", "gets", "gets", "gat", "gats"]);
    let mut step = Step { head: name.into(), reads: true, ..Step::default() };
    if name.starts_with("gat") {
        step.put(format!(" {}", ttl(dice)));
    }
    // memcached takes longer lines only from `get` and `gets`.
    let most = if name.starts_with("get") && dice.one_in(20) { 60 } else { 3 };
    (0..dice.random.usize(1..=most)).for_each(|_| step.key(dice));
    step.end(dice, None)
}

fn change(dice: &mut Dice) -> Step {
    let stores = ["set", "set", "set", "add", "replace", "append", "prepend", "cas", "cas"];
    let name =
        dice.pick(&[&stores[..], &["incr", "incr", "decr", "decr", "touch", "delete"]].concat());
    let mut step = Step { head: name.into(), counts: name.ends_with("cr"), ..Step::default() };
    step.key(dice);
    let value = stores.contains(&name).then(|| dice.value());
    let words = match (name, &value) {
        (_, Some(value)) => vec![dice.flags().to_string(), ttl(dice), value.len().to_string()],
        ("touch", _) => vec![ttl(dice)],
        ("delete", _) => Vec::from_iter(dice.one_in(4).then(|| "0".into())),
        _ => vec![dice.delta().to_string()],
    };
    words.iter().for_each(|word| step.word(dice, word));
    if name == "cas" {
        step.put(" ");
        step.token = Some(dice.token(&step.keys[0]));
    }
    if dice.one_in(4) {
        step.word(dice, "noreply");
    }
    step.end(dice, value)
}

fn meta(dice: &mut Dice) -> Step {
    let (name, usual) = dice.pick(&[
        ("mg", "vvvcccfhklOqsttuNRTCE"),
        ("mg", "vvvcccfhklOqsttuNRTCE"),
        ("ms", "ccCEFFIkOqsTTMMMN"),
        ("md", "CEIIkOqTxF"),
        ("ma", "CENNJDDTMMOqtcvvk"),
    ]);
    let mut flags =
        Vec::from_iter((0..dice.random.usize(..7)).map(|_| dice.pick(usual.as_bytes())));
    // Any verb accepts the flags of the others.
    flags.extend(dice.one_in(8).then(|| dice.pick(b"PLvfkqsctlhuDFIJNRT")));
    let key = if dice.one_in(8) { SPACED_KEY.into() } else { key(dice) };
    let base64 = key == SPACED_KEY || (key.len() <= 186 && dice.one_in(5));
    flags.extend(base64.then_some(b'b'));
    // memcached may echo such a key raw, line end and all; shuntly never does.
    flags.retain(|flag| !(*flag == b'k' && key == SPACED_KEY));
    flags.sort();
    flags.dedup();
    dice.random.shuffle(&mut flags);

    let mut step =
        Step { head: name.into(), reads: name == "mg", counts: name == "ma", ..Step::default() };
    step.word(dice, if base64 { BASE64_STANDARD.encode(&key).into() } else { key.clone() });
    step.keys.push(key);
    let value = (name == "ms").then(|| dice.value());
    value.iter().for_each(|value| step.word(dice, value.len().to_string()));
    // memcached loses `T` and `E` when a number gains a digit, so these go with a decrement.
    if name == "ma" && flags.iter().any(|flag| b"TE".contains(flag)) {
        step.put(" MD");
        flags.retain(|flag| *flag != b'M');
    }
    flags.iter().for_each(|&flag| meta_flag(dice, &mut step, name, flag));
    let has = |wanted: &[u8]| wanted.iter().all(|flag| flags.contains(flag));
    dice.old_differs = match name {
        _ if has(b"E") || has(b"x") => Some(RefusesNewFlags),
        "ms" if has(b"s") || has(b"MN") => Some(IgnoresNewFlags),
        "mg" if has(b"Cv") => Some(IgnoresNewFlags),
        "ma" if has(b"Nq") => Some(QuietCreateAnswers),
        _ => dice.old_differs,
    };
    step.end(dice, value)
}

fn meta_flag(dice: &mut Dice, step: &mut Step, name: &str, flag: u8) {
    step.word(dice, [flag]);
    step.put(match flag {
        b'C' => return step.token = Some(dice.token(&step.keys[0])),
        b'T' | b'N' => ttl(dice),
        b'R' => dice.pick(&["0", "100", "3000", "9000"]).into(),
        b'E' => dice.random.u64(CHOSEN_TOKENS..).to_string(),
        b'F' => dice.flags().to_string(),
        b'D' | b'J' => dice.delta().to_string(),
        b'O' => dice.pick(&["", "1", "opaque", "1234567890123456789012345678901"]).into(),
        b'P' | b'L' => "/hint".into(),
        b'M' if name == "ms" => dice.pick(&["S", "E", "R", "A", "P"]).into(),
        b'M' => dice.pick(&["I", "+", "D", "-"]).into(),
        _ => String::new(),
    });
}

fn from_template(dice: &mut Dice, template: &str, old_differs: Option<OldDiffers>) -> Step {
    dice.old_differs = old_differs;
    let mut step = Step { keys: vec![key(dice)], ..Step::default() };
    for byte in template.bytes().chain([b'|']) {
        match byte {
            b'|' => step.put("\r\n"),
            b'@' => step.put(step.keys[0].clone()),
            b'#' => step.put([b'x'; 251]),
            _ => step.put([byte]),
        }
    }
    step
}

/// The pattern of one word of a reply line.
fn word_pattern(word: &[u8], key: &Key) -> Vec<Piece> {
    let (name, digits) = word.split_at(word.iter().position(u8::is_ascii_digit).unwrap_or(0));
    let Some(number) = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<u64>().ok())
    else {
        return vec![Piece::Exact(word.into())];
    };
    let piece = match name {
        b"c" | b"cas=" => Piece::DecimalToken(key.clone(), number),
        // The time left of an item that has just been expired is negative, and memcached wraps it.
        b"t" if number > i32::MAX as u64 => Piece::Seconds(0),
        b"t" | b"l" | b"exp=" | b"la=" => Piece::Seconds(number),
        b"cls=" | b"size=" => Piece::AnyNumber,
        _ => Piece::Exact(digits.into()),
    };
    vec![Piece::Exact(name.into()), piece]
}

fn line_pattern(words: &[&[u8]], step: &Step) -> Vec<Piece> {
    let patterns = words.iter().enumerate().map(|(index, &word)| match words[0] {
        b"VALUE" if index == 4 => {
            vec![Piece::DecimalToken(
                words[1].into(),
                str::from_utf8(word).unwrap().parse().unwrap(),
            )]
        }
        b"VA" | b"HD" | b"ME" => word_pattern(word, &step.keys[0]),
        _ => vec![Piece::Exact(word.into())],
    });
    let mut pieces = Vec::new();
    let spaced =
        patterns.flat_map(|pattern| [Piece::Exact(b" ".into())].into_iter().chain(pattern));
    for piece in spaced.skip(1).chain([Piece::Exact(b"\r\n".into())]) {
        match (pieces.last_mut(), piece) {
            (Some(Piece::Exact(bytes)), Piece::Exact(more)) => bytes.extend(more),
            (_, piece) => pieces.push(piece),
        }
    }
    pieces
}

impl Dialect for Text {
    fn mark() -> (Vec<u8>, Vec<u8>) {
        (b"mn\r\n".into(), b"MN\r\n".into())
    }

    fn flush() -> Step {
        Step { head: b"flush_all\r\n".into(), ..Step::default() }
    }

    fn step(dice: &mut Dice) -> Step {
        match dice.random.u32(..400) {
            0..70 => retrieval(dice),
            70..170 => change(dice),
            170..360 => meta(dice),
            360..368 => from_template(dice, "me @", Some(NegatesExpiry)),
            368 => {
                let flush =
                    dice.pick(&["flush_all", "flush_all 0", "flush_all noreply", "flush_all -1"]);
                from_template(dice, flush, None)
            }
            _ => {
                let (old_differs, templates) = dice.pick(MALFORMED);
                let template = dice.pick(templates);
                from_template(dice, template, old_differs)
            }
        }
    }

    fn token(token: u64) -> Vec<u8> {
        token.to_string().into()
    }

    fn replies(step: &Step, client: &mut Client) -> Vec<Piece> {
        let mut pieces = Vec::new();
        loop {
            let mut line = Vec::new();
            client.0.read_until(b'\n', &mut line).unwrap();
            let words =
                Vec::from_iter(line.strip_suffix(b"\r\n").unwrap().split(|&byte| byte == b' '));
            let len = match words[..] {
                [b"MN"] => return pieces,
                [b"VALUE", _, _, len, ..] | [b"VA", len, ..] => {
                    str::from_utf8(len).unwrap().parse().ok()
                }
                _ => None,
            };
            pieces.extend(line_pattern(&words, step));
            pieces.extend(len.map(|len: usize| Piece::Exact(client.bytes(len + 2))));
        }
    }
}
