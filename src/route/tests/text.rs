//! Requests and replies as the tables write them.

use crate::buffer::{Bytes, Input, Output};
use crate::protocol::{Cause, Encoder, Frame, Limits, Parser, Reply, Request, Status, TOO_LARGE};

struct Unlimited;

impl Limits for Unlimited {
    fn max_line(&self) -> usize {
        1 << 20
    }

    fn allows_long_key(&self, _: &[u8]) -> bool {
        true
    }

    fn allows_value(&self, _: &Request, _: usize) -> bool {
        true
    }
}

/// Writes out each `#9` as that many bytes.
pub fn expand(text: &str) -> String {
    let mut parts = text.split('#');
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |done, part| {
        let rest = part.trim_start_matches(|it: char| it.is_ascii_digit());
        match part[..part.len() - rest.len()].parse() {
            Ok(len) => done + &"x".repeat(len) + rest,
            Err(_) => done + "#" + rest,
        }
    })
}

pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('~') else { return pattern == text };
    // A wildcard stays within one entry, or it could hide a request.
    text.strip_prefix(start).is_some_and(|text| {
        let ends = text.char_indices().map(|(at, _)| at).chain([text.len()]);
        let most = text.find("; ").unwrap_or(text.len());
        ends.take_while(|&at| at <= most).any(|at| matches(rest, &text[at..]))
    })
}

pub fn request(text: &str) -> Request {
    let mut input = Input::default();
    input.feed((text.replace('/', "\r\n").replace('^', "/") + "\r\n").as_bytes());
    match Parser::default().next(&mut input, &Unlimited) {
        Some(Frame::Request(request, _)) => request,
        _ => panic!("{text:?} is not a request"),
    }
}

pub fn of_request(request: &Request) -> String {
    let mut out = Output::default();
    Encoder::default().encode(&mut out, request);
    let bytes = Vec::from_iter(out.parts().flatten().copied());
    let text = String::from_utf8_lossy(&bytes).replace('/', "^").replace("\r\n", "/");
    let text = text.strip_suffix('/').unwrap();
    // Every `mg` asks for its key back.
    text.strip_suffix(" k").filter(|_| text.starts_with("mg ")).unwrap_or(text).into()
}

pub fn reply(text: &str) -> Reply {
    match Vec::from_iter(text.split(' '))[..] {
        ["ok"] => Reply::default(),
        ["miss"] => Reply::miss(),
        ["notstored"] => Reply::new(Status::NotStored),
        ["exists"] => Reply::new(Status::Exists),
        ["error"] => Reply::error(TOO_LARGE),
        ["down"] => Reply::failed(Cause::Down, false),
        ["timeout"] => Reply::failed(Cause::Timeout, true),
        ["unsupported"] => Reply::failed(Cause::Unsupported, false),
        ["hit", value, ref flags @ ..] => {
            let hit = Reply { cas: 1, ..Reply::hit(Bytes::copy(value.as_bytes()), 0) };
            flags.iter().fold(hit, |hit, flag| match flag.split_at(1) {
                ("f", flags) => Reply { flags: flags.parse().unwrap(), ..hit },
                ("t", "?") => Reply { lacks_ttl: true, ..hit },
                ("t", ttl) => Reply { ttl: Some(ttl.parse().unwrap()), ..hit },
                ("X", "") => Reply { stale: true, ..hit },
                ("W", "") => Reply { won: true, ..hit },
                _ => panic!("{flag:?} is not a flag"),
            })
        }
        _ => panic!("{text:?} is not a reply"),
    }
}

pub fn of_reply(reply: &Reply) -> String {
    let said = String::from_utf8_lossy(reply.data());
    let text = match reply.status {
        Status::Ok if !said.is_empty() => format!("hit {said}"),
        Status::Failed if reply.cause == Cause::Route => format!("refused {said}"),
        Status::Failed => format!("{:?}", reply.cause).to_lowercase(),
        Status::Error => format!("error {said}"),
        status => format!("{status:?}").to_lowercase(),
    };
    let sent = if reply.is_failed() && reply.sent { " (sent)" } else { "" };
    text + sent + if reply.won { " W" } else { "" }
}
