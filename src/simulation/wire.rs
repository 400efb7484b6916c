//! Operations as bytes, and replies as outcomes. A *command* is the operations that go on one
//! line: several for a get of several keys, and otherwise one.

use std::io::Write;

use super::history::{Kind, Kind::*, Operation, Outcome, Protocol, UNIT, is_counter, parts};

/// Why the input holds no reply.
pub enum Unread {
    Incomplete,
    /// It is no reply that the command can have.
    Wrong(&'static str),
}

use Unread::{Incomplete, Wrong};

const NOOP: u8 = 0x0a;

/// It differs by write and by position, so that a piece out of place shows.
fn padding(id: u64, len: usize) -> String {
    let unit = format!("|{id:06}");
    let mut text = unit.repeat(len / unit.len() + 1);
    text.truncate(len);
    text
}

fn value_of(it: &Operation) -> String {
    match it.kind {
        Append => format!(",{}", it.id),
        _ if !it.kind.stores() => String::new(),
        _ if is_counter(&it.key) => (it.id * UNIT).to_string(),
        _ => it.id.to_string() + &padding(it.id, it.padding),
    }
}

fn opcode(it: &Operation) -> u8 {
    let (loud, quiet) = match it.kind {
        Get => (0x0c, 0x0d),
        Gets => (0x00, 0x09),
        Gat => (0x1d, 0x1e),
        Touch => (0x1c, 0x1c),
        Set | Cas => (0x01, 0x11),
        Add => (0x02, 0x12),
        Replace => (0x03, 0x13),
        Append => (0x0e, 0x19),
        Incr => (0x05, 0x15),
        Delete | Drop | MarkStale => (0x04, 0x14),
        Flush => (0x08, 0x18),
    };
    if it.quiet { quiet } else { loud }
}

fn packet(out: &mut Vec<u8>, opcode: u8, id: u64, token: u64, [extras, key, value]: [&[u8]; 3]) {
    let (key_len, len) = (key.len() as u16, (extras.len() + key.len() + value.len()) as u32);
    let start = [&[0x80, opcode][..], &key_len.to_be_bytes(), &[extras.len() as u8, 0, 0, 0]];
    let rest = [&len.to_be_bytes()[..], &(id as u32).to_be_bytes(), &token.to_be_bytes()];
    start.iter().chain(&rest).chain(&[extras, key, value]).for_each(|it| out.extend_from_slice(it));
}

/// An error names no command, so a quiet meta write needs `mn` behind it.
fn needs_noop(it: &Operation) -> bool {
    it.quiet && it.protocol == Protocol::Meta && !it.kind.retrieves()
}

/// Ends a batch, so that the silence of quiet commands can be told from delay.
pub fn render_end(out: &mut Vec<u8>, is_binary: bool) {
    if is_binary { packet(out, NOOP, 0, 0, [b""; 3]) } else { out.extend(b"mn\r\n") }
}

pub fn render(out: &mut Vec<u8>, command: &[Operation]) {
    let it @ Operation { id, kind, key, ttl, .. } = &command[0];
    let (value, token) = (value_of(it), it.token.unwrap_or(0));
    let (len, name) = (value.len(), || format!("{kind:?}").to_lowercase());
    let line = match (it.protocol, kind) {
        (Protocol::Binary, _) => {
            let extras = match kind {
                Gat | Touch => (*ttl as u32).to_be_bytes().into(),
                Incr => [&id.to_be_bytes()[..], &[0; 8], &[0xff; 4]].concat(),
                _ if kind.stores() => (id << 32 | ttl).to_be_bytes().into(),
                _ => Vec::new(),
            };
            let key = if *kind == Flush { "" } else { key };
            return packet(
                out,
                opcode(it),
                *id,
                token,
                [&extras, key.as_bytes(), value.as_bytes()],
            );
        }
        (_, Flush) => "flush_all".into(),
        (Protocol::Classic, Get | Gets) => command.iter().fold(name(), |it, by| it + " " + &by.key),
        (Protocol::Classic, Gat) => format!("gat {ttl} {key}"),
        (Protocol::Classic, Touch) => format!("touch {key} {ttl}"),
        (Protocol::Classic, Incr) => format!("incr {key} {id}"),
        (Protocol::Classic, Delete | Drop) => format!("delete {key}"),
        (Protocol::Classic, Cas) => format!("cas {key} {id} {ttl} {len} {token}"),
        (Protocol::Classic, _) => format!("{} {key} {id} {ttl} {len}", name()),
        (_, Get) => format!("mg {key} v f"),
        (_, Gets) => format!("mg {key} v f c"),
        (_, Gat) => format!("mg {key} v f T{ttl}"),
        (_, Touch) => format!("mg {key} T{ttl}"),
        (_, Incr) => format!("ma {key} D{id} v"),
        (_, Delete | Drop) => format!("md {key}"),
        (_, MarkStale) => format!("md {key} I"),
        (_, Cas) => format!("ms {key} {len} F{id} T{ttl} C{token}"),
        (_, Add) => format!("ms {key} {len} F{id} T{ttl} ME"),
        (_, Set | Replace | Append) => {
            format!("ms {key} {len} F{id} T{ttl} M{:.1}", name().to_uppercase())
        }
    };
    _ = match (it.protocol, it.quiet) {
        (Protocol::Meta, true) => write!(out, "{line} q k O{id}\r\n"),
        (Protocol::Meta, false) => write!(out, "{line} k O{id}\r\n"),
        (_, true) => write!(out, "{line} noreply\r\n"),
        (_, false) => write!(out, "{line}\r\n"),
    };
    if len > 0 {
        _ = write!(out, "{value}\r\n");
    }
    if needs_noop(it) {
        render_end(out, false);
    }
}

/// Records the command's reply, and returns its length. Call it again with more if `Incomplete`.
pub fn read(input: &[u8], command: &mut [Operation]) -> Result<usize, Unread> {
    let rest = &mut &input[..];
    match command[0].protocol {
        Protocol::Binary => read_packet(rest, &mut command[0])?,
        Protocol::Meta => read_meta(rest, &mut command[0])?,
        Protocol::Classic if command[0].kind.retrieves() => read_values(rest, command)?,
        Protocol::Classic if command[0].quiet => _ = rest.first().ok_or(Incomplete)?,
        Protocol::Classic => read_line(rest, &mut command[0])?,
    }
    if needs_noop(&command[0]) {
        *rest = &rest[read_end(rest, false)?..];
    }
    Ok(input.len() - rest.len())
}

pub fn read_end(input: &[u8], is_binary: bool) -> Result<usize, Unread> {
    let (len, start) = if is_binary { (24, &[0x81, NOOP][..]) } else { (4, &b"MN\r\n"[..]) };
    let end = input.get(..len).ok_or(Incomplete)?;
    if end.starts_with(start) { Ok(len) } else { Err(Wrong("a reply too many")) }
}

fn take<'a>(rest: &mut &'a [u8], len: usize) -> Result<&'a [u8], Unread> {
    rest.split_off(..len).ok_or(Incomplete)
}

fn text(bytes: &[u8]) -> Result<&str, Unread> {
    str::from_utf8(bytes).or(Err(Wrong("not text")))
}

fn line<'a>(rest: &mut &'a [u8]) -> Result<&'a str, Unread> {
    let len = memchr::memchr(b'\n', rest).ok_or(Incomplete)? + 1;
    text(take(rest, len)?)?.strip_suffix("\r\n").ok_or(Wrong("no CR"))
}

fn number(word: Option<&str>) -> Result<Option<u64>, Unread> {
    word.map(str::parse).transpose().or(Err(Wrong("not a number")))
}

fn is_error(line: &str) -> bool {
    line.starts_with("SERVER_ERROR ") || line.starts_with("CLIENT_ERROR cannot append")
}

fn hit(
    it: &mut Operation,
    data: &str,
    flags: Option<u64>,
    token: Option<u64>,
) -> Result<(), Unread> {
    let (first, appended) = data.split_at(data.find(',').unwrap_or(data.len()));
    let (start, padded) = first.split_at(first.find('|').unwrap_or(first.len()));
    let value = format!("{start}{appended}");
    let id = parts(&it.key, &value).ok_or(Wrong("no value that clients write"))?[0];
    if padded != padding(id, padded.len()) {
        return Err(Wrong("a damaged value"));
    } else if it.kind != Incr && flags != Some(id) {
        return Err(Wrong("another value's flags"));
    } else if it.protocol != Protocol::Binary && token.is_some() != (it.kind == Gets) {
        return Err(Wrong("a token too many or too few"));
    }
    (it.outcome, it.value, it.padding, it.token) =
        (Outcome::Done, Some(value), padded.len(), token);
    Ok(())
}

fn block<'a>(rest: &mut &'a [u8], len: Option<&str>) -> Result<&'a str, Unread> {
    let len = number(len)?.ok_or(Wrong("no length"))? as usize;
    text(take(rest, len + 2)?)?.strip_suffix("\r\n").ok_or(Wrong("a wrong length"))
}

fn read_values(rest: &mut &[u8], command: &mut [Operation]) -> Result<(), Unread> {
    let mut next = line(rest)?;
    if is_error(next) {
        command.iter_mut().for_each(|it| it.outcome = Outcome::Failed(next.into()));
        return Ok(());
    }
    for it in command {
        let words = Vec::from_iter(next.split(' '));
        if words.starts_with(&["VALUE", &it.key]) {
            let word = |index| words.get(index).copied();
            hit(it, block(rest, word(3))?, number(word(2))?, number(word(4))?)?;
            next = line(rest)?;
        } else {
            it.outcome = Outcome::Declined;
        }
    }
    if next == "END" { Ok(()) } else { Err(Wrong("a hit out of order, or no END")) }
}

/// The outcome that a meta code means for a command, if the command can have it.
fn outcome(kind: Kind, code: &str) -> Result<Outcome, Unread> {
    Ok(match (kind, code) {
        (Delete | Drop, "NF") => Outcome::Done,
        (_, "HD") if !kind.retrieves() => Outcome::Done,
        // From `route.miss`, while another copy may have taken the value.
        (Set, "NS") => Outcome::Failed("NOT_STORED".into()),
        (Get | Gets | Gat | Touch, "EN") | (Add | Replace | Append, "NS") => Outcome::Declined,
        (Cas, "EX") | (Cas | Incr | MarkStale, "NF") => Outcome::Declined,
        _ => return Err(Wrong("the reply of another command")),
    })
}

fn read_line(rest: &mut &[u8], it: &mut Operation) -> Result<(), Unread> {
    let line = line(rest)?;
    let code = match (it.kind, line) {
        _ if is_error(line) => {
            it.outcome = Outcome::Failed(line.into());
            return Ok(());
        }
        (Set | Add | Replace | Cas | Append, "STORED") | (Delete | Drop, "DELETED") => "HD",
        (Touch, "TOUCHED") | (Flush, "OK") => "HD",
        (Touch, "NOT_FOUND") => "EN",
        (_, "NOT_FOUND") => "NF",
        (_, "NOT_STORED") => "NS",
        (_, "EXISTS") => "EX",
        (Incr, _) => return hit(it, line, None, None),
        _ => "",
    };
    it.outcome = outcome(it.kind, code)?;
    Ok(())
}

fn silence(it: &Operation) -> Outcome {
    if it.kind.retrieves() { Outcome::Declined } else { Outcome::Done }
}

fn read_meta(rest: &mut &[u8], it: &mut Operation) -> Result<(), Unread> {
    let before = *rest;
    let line = line(rest)?;
    if is_error(line) && !(it.quiet && it.kind.retrieves()) {
        it.outcome = Outcome::Failed(line.into());
        return Ok(());
    }
    let words = Vec::from_iter(line.split(' '));
    let flag = |name: char| words[1..].iter().find_map(|word| word.strip_prefix(name));
    if flag('O') != Some(&it.id.to_string()) && it.quiet {
        (*rest, it.outcome) = (before, silence(it));
        return Ok(());
    } else if (flag('O'), flag('k')) != (Some(&it.id.to_string()), Some(&it.key)) {
        return Err(Wrong("another command's key or opaque"));
    }
    it.mark = ['W', 'Z'].into_iter().find(|&mark| flag(mark).is_some());
    if words[0] == "VA" && (it.kind.retrieves() || it.kind == Incr) {
        return hit(it, block(rest, Some(words[1]))?, number(flag('f'))?, number(flag('c'))?);
    }
    it.outcome = outcome(it.kind, words[0])?;
    Ok(())
}

fn read_packet(rest: &mut &[u8], it: &mut Operation) -> Result<(), Unread> {
    let big_endian = |bytes: &[u8]| bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let header = rest.get(..24).ok_or(Incomplete)?;
    if (header[0], header[1], big_endian(&header[12..16])) != (0x81, opcode(it), it.id) {
        it.outcome = silence(it);
        return if it.quiet { Ok(()) } else { Err(Wrong("another command's opcode or opaque")) };
    }
    let body = &take(rest, 24 + big_endian(&header[8..12]) as usize)?[24..];
    let (extras, body) = body.split_at(header[4].into());
    let (key, value) = body.split_at(big_endian(&header[2..4]) as usize);
    let code = match (big_endian(&header[6..8]), it.kind) {
        (0, Get) if key != it.key.as_bytes() => return Err(Wrong("another command's key")),
        (0, Get | Gets | Gat) => {
            return hit(
                it,
                text(value)?,
                Some(big_endian(extras)),
                Some(big_endian(&header[16..])),
            );
        }
        (0, Incr) => return hit(it, &big_endian(value).to_string(), None, None),
        (0, _) => "HD",
        (1, Get | Gets | Gat | Touch) => "EN",
        (1, Replace) | (2, Add) | (5, _) => "NS",
        (1, _) => "NF",
        (2, _) => "EX",
        (0x03 | 0x82 | 0x86, _) | (0x04, Append) => {
            it.outcome = Outcome::Failed(text(value)?.into());
            return Ok(());
        }
        _ => "",
    };
    it.outcome = outcome(it.kind, code)?;
    Ok(())
}
