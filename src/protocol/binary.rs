//! The binary protocol, towards clients only. Servers get the same requests as text or meta.

use super::{
    Command, Control, Form, Frame, Key, Limits, NO_FLUSH, NO_MEMORY, NOT_A_NUMBER, Reply, Request,
    Status, Style, TOO_LARGE, UNAUTHENTICATED, WRONG_PASSWORD, unsigned,
};
use crate::buffer::{Bytes, Output};

pub const REQUEST: u8 = 0x80;
const RESPONSE: u8 = 0x81;
const HEADER: usize = 24;
/// memcached closes the connection on a longer body.
const MAX_BODY: usize = 1 << 30;
const MAX_CREDENTIALS: usize = 4096;

const STAT: u8 = 0x10;
const UNKNOWN: &str = "ERROR";
const INVALID: &str = "CLIENT_ERROR Invalid arguments";

pub(super) enum Packet {
    /// At least this many bytes are needed.
    Incomplete(usize),
    /// A frame and the length of its packet, which may not have arrived in full.
    Whole(Frame, usize),
    /// A storage command, the length of what precedes its value, and that of the value.
    Store(Request, Form, usize, usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Keyed(Command),
    Quit,
    Flush,
    Noop,
    Version,
    Stat,
    Mechanisms,
    Authenticate,
}

/// The operation, and whether this is its quiet form.
fn operation(opcode: u8) -> Option<(Operation, bool)> {
    use {Command::*, Operation::*};
    let operation = match opcode {
        0x00 | 0x09 | 0x0c | 0x0d => Keyed(Get),
        0x01 | 0x11 => Keyed(Set),
        0x02 | 0x12 => Keyed(Add),
        0x03 | 0x13 => Keyed(Replace),
        0x04 | 0x14 => Keyed(Delete),
        0x05 | 0x15 => Keyed(Incr),
        0x06 | 0x16 => Keyed(Decr),
        0x07 | 0x17 => Quit,
        0x08 | 0x18 => Flush,
        0x0a => Noop,
        0x0b => Version,
        0x0e | 0x19 => Keyed(Append),
        0x0f | 0x1a => Keyed(Prepend),
        STAT => Stat,
        0x1c => Keyed(Touch),
        0x1d | 0x1e | 0x23 | 0x24 => Keyed(Gat),
        0x20 => Mechanisms,
        0x21 | 0x22 => Authenticate,
        _ => return None,
    };
    Some((operation, matches!(opcode, 0x09 | 0x0d | 0x11..=0x1a | 0x1e | 0x24)))
}

/// Whether it is a `set`, with or without a token.
pub(super) fn is_set(opcode: u8) -> bool {
    matches!(operation(opcode), Some((Operation::Keyed(Command::Set), _)))
}

fn returns_key(opcode: u8) -> bool {
    matches!(opcode, 0x0c | 0x0d | 0x23 | 0x24)
}

/// Whether the parts of a packet have the sizes that its operation calls for.
fn well_formed(operation: Operation, extras: usize, key: usize, value: usize) -> bool {
    use {Command::*, Operation::*};
    match operation {
        Keyed(_) if key == 0 => false,
        Keyed(Set | Add | Replace) => extras == 8,
        Keyed(Append | Prepend) => extras == 0,
        Keyed(Incr | Decr) => (extras, value) == (20, 0),
        Keyed(Touch | Gat) => (extras, value) == (4, 0),
        Keyed(_) | Stat => (extras, value) == (0, 0),
        Flush => matches!((extras, key, value), (0 | 4, 0, 0)),
        Authenticate => extras == 0 && key > 0 && value <= MAX_CREDENTIALS,
        Quit | Noop | Version | Mechanisms => (extras, key, value) == (0, 0, 0),
    }
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub(super) fn parse(input: &[u8], limits: &impl Limits) -> Packet {
    if input.first() != Some(&REQUEST) {
        return Packet::Whole(Frame::Control(Control::Quit(None), Form::default()), input.len());
    }
    let Some(header) = input.first_chunk::<HEADER>() else {
        return Packet::Incomplete(HEADER);
    };
    let (opcode, extras_len) = (header[1], usize::from(header[4]));
    let key_len = big_endian(&header[2..4]) as usize;
    let total = HEADER + big_endian(&header[8..12]) as usize;
    let head = HEADER + extras_len + key_len;
    let style = Style::Binary { opcode, opaque: big_endian(&header[12..16]) as u32 };
    let fatal = |error| {
        let quit = Control::Quit(Some(Reply::error(error)));
        Packet::Whole(Frame::Control(quit, Form::new(style, false)), total)
    };
    if head > total || total > MAX_BODY {
        return fatal(if head > total { UNKNOWN } else { INVALID });
    }
    let Some((operation, quiet)) = operation(opcode) else {
        return Packet::Whole(Frame::Answer(Reply::error(UNKNOWN), Form::new(style, false)), total);
    };
    if !well_formed(operation, extras_len, key_len, total - head) {
        return fatal(INVALID);
    }
    let needed = if operation == Operation::Authenticate { total } else { head };
    if input.len() < needed {
        return Packet::Incomplete(needed);
    }
    let form = Form::new(style, quiet);
    let (extras, key) = input[HEADER..head].split_at(extras_len);
    let control = match operation {
        Operation::Keyed(command) => {
            let key = Key::new(key);
            if !key.fits() && !limits.allows_long_key(&key) {
                return match key_len > super::MAX_KEY {
                    true => fatal(INVALID),
                    false => Packet::Whole(Frame::Answer(Reply::error(INVALID), form), total),
                };
            }
            let request = request(command, key, extras, big_endian(&header[16..]));
            return match command.stores() {
                true => Packet::Store(request, form, head, total - head),
                false => Packet::Whole(Frame::Request(request, form), total),
            };
        }
        Operation::Noop => return Packet::Whole(Frame::Answer(Reply::text(""), form), total),
        Operation::Quit => Control::Quit(Some(Reply::text(""))),
        Operation::Flush => Control::Flush(exptime(extras)),
        Operation::Version => Control::Version,
        Operation::Stat => Control::Stats(Bytes::copy(key)),
        Operation::Mechanisms => Control::Mechanisms,
        Operation::Authenticate if key != b"PLAIN" => Control::Authenticate(Bytes::default()),
        Operation::Authenticate => Control::Authenticate(Bytes::copy(&input[head..total])),
    };
    Packet::Whole(Frame::Control(control, form), total)
}

/// The field is unsigned here, so what text would read as "now" is a far future, as in memcached.
fn exptime(field: &[u8]) -> i32 {
    big_endian(field).min(i32::MAX as u64) as i32
}

fn request(command: Command, key: Key, extras: &[u8], cas: u64) -> Request {
    let mut request = Request { wants_token: true, cas, ..Request::new(command, key) };
    let mut flags: &[u8] = if cas == 0 { b"" } else { b"C" };
    match command {
        Command::Get => return request,
        Command::Gat => return Request { ttl: exptime(extras), ..request },
        Command::Delete if cas == 0 => return request,
        Command::Touch => (request.ttl, flags) = (exptime(extras), b"f"),
        Command::Set | Command::Add | Command::Replace => {
            request.flags = big_endian(&extras[..4]) as u32;
            request.ttl = exptime(&extras[4..]);
            request.command = if cas == 0 { command } else { Command::Cas };
        }
        Command::Incr | Command::Decr => {
            request.delta = big_endian(&extras[..8]);
            if extras[16..] != [0xff; 4] {
                request = request.asking(b"NJ");
                request.meta.initial = big_endian(&extras[8..16]);
                request.meta.vivify_ttl = exptime(&extras[16..]);
            }
        }
        _ => {}
    }
    request.asking(flags)
}

#[derive(Default)]
struct Response<'a> {
    status: u16,
    cas: u64,
    extras: &'a [u8],
    key: &'a [u8],
    body: &'a [u8],
    value: Option<&'a Bytes>,
}

pub(super) fn render(
    out: &mut Output,
    request: &Request,
    reply: &Reply,
    opcode: u8,
    opaque: u32,
    quiet: bool,
) {
    let mut send = |response: Response<'_>| write(out, opcode, opaque, &response);
    let command = request.command;
    let key = if returns_key(opcode) { &request.key[..] } else { &[] };
    match reply.status {
        Status::Text if opcode == STAT => {
            let lines = reply.data().split(|&byte| byte == b'\n');
            for stat in lines.filter_map(|line| line.trim_ascii_end().strip_prefix(b"STAT ")) {
                let (key, body) = stat.split_at(memchr::memchr(b' ', stat).unwrap_or(stat.len()));
                send(Response { key, body: body.trim_ascii_start(), ..Response::default() });
            }
            send(Response::default());
        }
        Status::Ok if command.retrieves() || command == Command::Touch => {
            let value = reply.value.as_ref().filter(|_| command != Command::Touch);
            let extras = &reply.flags.to_be_bytes();
            send(Response { cas: reply.cas, extras, key, value, ..Response::default() });
        }
        Status::Ok | Status::Text if quiet => {}
        Status::Miss if quiet && command.retrieves() => {}
        Status::Miss if returns_key(opcode) => {
            send(Response { status: 1, key, ..Response::default() })
        }
        Status::Text => send(Response { body: reply.data(), ..Response::default() }),
        Status::Ok => {
            let number = unsigned::<u64>(reply.data()).unwrap_or_default().to_be_bytes();
            let counted = matches!(command, Command::Incr | Command::Decr);
            let body = if counted { &number[..] } else { &[] };
            send(Response { cas: reply.cas, body, ..Response::default() });
        }
        _ => {
            let (status, body) = failure(command, reply, opcode);
            send(Response { status, body, ..Response::default() });
        }
    }
}

fn failure(command: Command, reply: &Reply, opcode: u8) -> (u16, &[u8]) {
    let line = str::from_utf8(reply.data()).unwrap_or_default();
    let (status, message) = match (reply.status, command, line) {
        (Status::Miss, ..) | (Status::NotStored, Command::Replace, _) => (0x01, "Not found"),
        (Status::Exists, ..) | (Status::NotStored, Command::Add, _) => {
            (0x02, "Data exists for key.")
        }
        (Status::NotStored, ..) => (0x05, "Not stored."),
        // "Temporary failure": no client takes it for a verdict on the item.
        (Status::Failed, ..) => return (0x86, reply.message()),
        (.., UNKNOWN) if opcode == STAT => (0x01, "Not found"),
        (.., UNKNOWN) => (0x81, "Unknown command"),
        (.., TOO_LARGE) => (0x03, "Too large."),
        (.., NO_MEMORY) => (0x82, "Out of memory"),
        (.., NOT_A_NUMBER) => (0x06, "Non-numeric server-side value for incr or decr"),
        (.., UNAUTHENTICATED | WRONG_PASSWORD | NO_FLUSH) => (0x20, "Auth failure."),
        _ => (0x04, line.strip_prefix("CLIENT_ERROR ").unwrap_or(line)),
    };
    (status, message.as_bytes())
}

fn write(out: &mut Output, opcode: u8, opaque: u32, response: &Response<'_>) {
    let Response { status, cas, extras, key, body, value } = *response;
    let len = extras.len() + key.len() + body.len() + value.map_or(0, Bytes::len);
    let mut header = [0; HEADER];
    (header[0], header[1], header[4]) = (RESPONSE, opcode, extras.len() as u8);
    header[2..4].copy_from_slice(&(key.len() as u16).to_be_bytes());
    header[6..8].copy_from_slice(&status.to_be_bytes());
    header[8..12].copy_from_slice(&(len as u32).to_be_bytes());
    header[12..16].copy_from_slice(&opaque.to_be_bytes());
    header[16..].copy_from_slice(&cas.to_be_bytes());
    [&header, extras, key, body].into_iter().for_each(|part| out.put(part));
    value.into_iter().for_each(|value| out.put_value(value));
}
