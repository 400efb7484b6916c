//! Commands and their replies in each protocol. A reply that its command cannot have, or that
//! comes out of order, ends the test at once.

use std::io::BufRead;

use crate::ledger::{Command, Ledger, Outcome};
use crate::packet::{DELETE, GETK, GETKQ, NOOP, Packet, SET, big_endian};
use crate::support::Client;

const SETQ: u8 = 0x11;
const NOT_FOUND: u16 = 1;
/// Binary statuses from here on are the server's failures, not the request's.
const FAILURES: u16 = 0x82;

fn line(replies: &mut dyn BufRead) -> String {
    let mut line = String::new();
    replies.read_line(&mut line).unwrap();
    line.strip_suffix("\r\n").expect("the replies ended early").into()
}

fn hit(replies: &mut dyn BufRead, flags: &str, len: &str) -> Outcome {
    let mut value = vec![0; len.parse().unwrap()];
    replies.read_exact(&mut value).unwrap();
    assert_eq!(line(replies), "");
    Outcome::Hit { flags: flags.parse().unwrap(), value }
}

fn is_failure(line: &str) -> bool {
    line.starts_with("SERVER_ERROR ")
}

pub fn classic(command: &Command, ledger: &Ledger) -> Vec<u8> {
    match *command {
        Command::Get(ref keys) => {
            let names = Vec::from_iter(keys.iter().map(|&key| ledger.name(key)));
            format!("get {}\r\n", names.join(" ")).into()
        }
        Command::Set(key, version) => {
            let value = ledger.value(key, version);
            let line = format!("set {} {version} 0 {}\r\n", ledger.name(key), value.len());
            [line.as_bytes(), &value, b"\r\n"].concat()
        }
        Command::Delete(key) => format!("delete {}\r\n", ledger.name(key)).into(),
    }
}

pub fn read_classic(replies: &mut dyn BufRead, command: &Command, ledger: &Ledger) -> Vec<Outcome> {
    let mut next = line(replies);
    let keys = match (command, &*next) {
        (Command::Get(keys), _) => keys,
        (Command::Set(..), "STORED") | (Command::Delete(_), "DELETED" | "NOT_FOUND") => {
            return vec![Outcome::Acknowledged];
        }
        _ if is_failure(&next) => return vec![Outcome::Failed],
        _ => panic!("wrong reply to a write: {next}"),
    };
    if is_failure(&next) {
        return keys.iter().map(|_| Outcome::Failed).collect();
    }
    let outcomes =
        Vec::from_iter(keys.iter().map(|&key| match Vec::from_iter(next.split(' '))[..] {
            ["VALUE", name, flags, len] if name == ledger.name(key) => {
                let hit = hit(replies, flags, len);
                next = line(replies);
                hit
            }
            _ => Outcome::Miss,
        }));
    assert_eq!(next, "END");
    outcomes
}

/// An error line names no command, so a quiet one is followed by `mn`.
pub fn meta(command: &Command, ledger: &Ledger, quiet: bool) -> Vec<u8> {
    let (q, end) = if quiet { (" q", "mn\r\n") } else { ("", "") };
    let commands = match *command {
        Command::Get(ref keys) => {
            let get = |(at, &key)| format!("mg {} v f k O{at}{q}\r\n", ledger.name(key));
            String::from_iter(keys.iter().enumerate().map(get)).into()
        }
        Command::Set(key, version) => {
            let value = ledger.value(key, version);
            let line = format!("ms {} {} F{version} k{q}\r\n", ledger.name(key), value.len());
            [line.as_bytes(), &value, b"\r\n"].concat()
        }
        Command::Delete(key) => format!("md {} k{q}\r\n", ledger.name(key)).into(),
    };
    [commands, end.into()].concat()
}

pub fn read_meta(
    replies: &mut dyn BufRead,
    command: &Command,
    ledger: &Ledger,
    quiet: bool,
) -> Vec<Outcome> {
    let key = match *command {
        Command::Get(ref keys) => return read_meta_gets(replies, keys, ledger, quiet),
        Command::Set(key, _) | Command::Delete(key) => key,
    };
    let reply = line(replies);
    let outcome = match reply.strip_suffix(&format!(" k{}", ledger.name(key))) {
        None if quiet && reply == "MN" => return vec![Outcome::Acknowledged],
        None if is_failure(&reply) => Outcome::Failed,
        Some("HD") if !quiet => Outcome::Acknowledged,
        Some("NF") if matches!(command, Command::Delete(_)) => Outcome::Acknowledged,
        _ => panic!("wrong reply to a write of {}: {reply}", ledger.name(key)),
    };
    assert!(!quiet || line(replies) == "MN");
    vec![outcome]
}

fn read_meta_gets(
    replies: &mut dyn BufRead,
    keys: &[usize],
    ledger: &Ledger,
    quiet: bool,
) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    while quiet || outcomes.len() < keys.len() {
        let reply = line(replies);
        let (outcome, name, opaque) = match Vec::from_iter(reply.split(' '))[..] {
            ["VA", len, flags, name, opaque] => (hit(replies, &flags[1..], len), name, opaque),
            ["EN", name, opaque] if !quiet => (Outcome::Miss, name, opaque),
            ["MN"] if quiet => break,
            ["SERVER_ERROR", ..] => {
                outcomes.push(if quiet { Outcome::Miss } else { Outcome::Failed });
                continue;
            }
            _ => panic!("wrong reply to mg: {reply}"),
        };
        let at: usize = opaque[1..].parse().unwrap();
        assert!(at == outcomes.len() || (quiet && at > outcomes.len()), "out of order: {reply}");
        assert_eq!(&name[1..], ledger.name(keys[at]));
        outcomes.resize_with(at, || Outcome::Miss);
        outcomes.push(outcome);
    }
    assert!(outcomes.len() <= keys.len(), "more replies than gets");
    outcomes.resize_with(keys.len(), || Outcome::Miss);
    outcomes
}

/// Each packet's opaque is its place in the command. A quiet command ends with a NOOP.
fn packets(command: &Command, ledger: &Ledger, quiet: bool) -> Vec<Packet> {
    let mut packets = match *command {
        Command::Get(ref keys) => {
            let opcode = if quiet { GETKQ } else { GETK };
            keys.iter().map(|&key| Packet::new(opcode, ledger.name(key))).collect()
        }
        Command::Set(key, version) => vec![Packet {
            extras: [version.to_be_bytes(), [0; 4]].concat(),
            value: ledger.value(key, version),
            ..Packet::new(if quiet { SETQ } else { SET }, ledger.name(key))
        }],
        Command::Delete(key) => vec![Packet::new(DELETE, ledger.name(key))],
    };
    packets.extend(quiet.then(|| Packet::new(NOOP, "")));
    (0..).zip(packets).map(|(opaque, packet)| Packet { opaque, ..packet }).collect()
}

pub fn binary(command: &Command, ledger: &Ledger, quiet: bool) -> Vec<u8> {
    Vec::from_iter(packets(command, ledger, quiet).iter().map(Packet::bytes)).concat()
}

pub fn read_binary(
    client: &mut Client,
    command: &Command,
    ledger: &Ledger,
    quiet: bool,
) -> Vec<Outcome> {
    let (mut outcomes, mut next) = (Vec::new(), None);
    for request in packets(command, ledger, quiet) {
        let reply = next.take().unwrap_or_else(|| Packet::read(client));
        if reply.opaque != request.opaque {
            outcomes.push(match request.opcode {
                GETKQ => Outcome::Miss,
                SETQ => Outcome::Acknowledged,
                _ => panic!("out of order: {reply:?}"),
            });
            next = Some(reply);
            continue;
        }
        assert_eq!(reply.opcode, request.opcode);
        outcomes.push(match (reply.opcode, reply.status) {
            (NOOP, 0) => continue,
            (GETK | GETKQ, 0) => {
                assert_eq!(reply.key, request.key);
                Outcome::Hit { flags: big_endian(&reply.extras) as u32, value: reply.value }
            }
            (GETK, NOT_FOUND) => Outcome::Miss,
            (SET | DELETE, 0) | (DELETE, NOT_FOUND) => Outcome::Acknowledged,
            (_, FAILURES..) => Outcome::Failed,
            _ => panic!("wrong reply: {reply:?}"),
        });
    }
    outcomes
}
