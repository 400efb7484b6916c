//! Reads a server's replies and pairs each with the request that is waiting for it.
//!
//! Whatever does not fit the request at the front, its key included, is [`Garbled`]: the stream
//! can no longer be trusted, and the caller must drop the connection.

use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memchr;

use super::{Cause, Key, MAX_KEY, Reply, Status, TOO_LARGE, Verb, Words, signed, unsigned};
use crate::buffer::{Bytes, Input};

const MAX_LINE: usize = 1024;
/// No memcached stores more, so a longer value is a lie.
const MAX_VALUE: usize = 1 << 30;
/// Small values that come together share a buffer of this size, which is all that one can pin.
const SHARED_COPY: usize = 2 << 10;
const SMALL_VALUE: u64 = 512;

#[derive(Debug, PartialEq)]
pub struct Garbled;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shape {
    Values,
    Stored,
    Deleted,
    Touched,
    Number,
    Flushed,
    Meta(Verb),
}

/// What the encoder knows about the reply to come.
pub struct Expected {
    pub(super) shape: Shape,
    /// The key joined the get before it, and shares its `END`.
    pub(super) merged: bool,
    pub(super) key: Key,
}

impl Expected {
    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn is_meta(&self) -> bool {
        matches!(self.shape, Shape::Meta(_))
    }
}

#[derive(Default)]
pub struct Decoder {
    /// Some keys of a get are answered and its `END` is still to come.
    mid_get: bool,
    wanted: usize,
    skip: usize,
    starved: bool,
}

impl Decoder {
    /// The size of the incomplete reply at the front of the input, or 0 if it is not known.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// Whether the server owes bytes even if no request is waiting.
    pub fn is_mid_reply(&self) -> bool {
        self.mid_get || self.skip > 0
    }

    /// Fails the incomplete reply, for which there is no memory, and skips its value.
    pub fn starve(&mut self) {
        (self.starved, self.wanted) = (true, 0);
    }

    /// Delivers every complete reply in the input to the owner of its request.
    #[inline]
    pub fn decode<T>(
        &mut self,
        input: &mut Input,
        waiting: &mut VecDeque<(Expected, T)>,
        mut deliver: impl FnMut(T, Reply),
    ) -> Result<(), Garbled> {
        loop {
            let skipped = self.skip.min(input.len());
            input.consume(skipped);
            self.skip -= skipped;
            if input.len() < self.wanted.max(1) {
                return Ok(());
            }
            self.take_hits(input, waiting, &mut deliver);
            let Some(end) = memchr(b'\n', &input[..input.len().min(MAX_LINE)]) else {
                return if input.len() < MAX_LINE { Ok(()) } else { Err(Garbled) };
            };
            let line = input[..end].strip_suffix(b"\r").ok_or(Garbled)?;
            let front = waiting.front().map(|(expected, _)| expected);
            let (missed, mut reply, value_len) = match front.map(|expected| expected.shape) {
                shape if self.mid_get || shape == Some(Shape::Values) => {
                    let Some(header) = line.strip_prefix(b"VALUE ") else {
                        let reply = if line == b"END" { Some(Reply::miss()) } else { error(line) };
                        self.end_get(reply.ok_or(Garbled)?, waiting, &mut deliver);
                        input.consume(end + 1);
                        continue;
                    };
                    self.value_header(header, waiting).ok_or(Garbled)?
                }
                _ => {
                    let (reply, value_len) = answer(front.ok_or(Garbled)?, line).ok_or(Garbled)?;
                    (0, reply, value_len)
                }
            };
            match value_len {
                None => input.consume(end + 1),
                Some(len) if !self.value(input, end + 1, len, &mut reply)? => return Ok(()),
                Some(_) => {}
            }
            for (_, owner) in (0..missed).filter_map(|_| waiting.pop_front()) {
                deliver(owner, Reply::miss());
            }
            let (expected, owner) = waiting.pop_front().ok_or(Garbled)?;
            self.mid_get = expected.shape == Shape::Values;
            deliver(owner, reply);
        }
    }

    /// The usual case, in one pass: whole small values, each for the very next key. Anything else
    /// is left to the caller.
    #[inline]
    fn take_hits<T>(
        &mut self,
        input: &mut Input,
        waiting: &mut VecDeque<(Expected, T)>,
        deliver: &mut impl FnMut(T, Reply),
    ) {
        let mut rest = &input[..];
        // Neighbours share one copy. `run` is how far from the input's end that copy starts.
        let (mut copy, mut run) = (Bytes::default(), 0usize);
        while let Some((next, _)) = waiting.front()
            && next.shape == Shape::Values
            && (next.merged || !self.mid_get)
            && !self.starved
            && let Some((mut reply, len, data)) = small_hit(rest, &next.key)
            && let Some((_, owner)) = waiting.pop_front()
        {
            if run.checked_sub(data.len()).is_none_or(|start| start + len > copy.len()) {
                (copy, run) = (Bytes::copy(&data[..data.len().min(SHARED_COPY)]), data.len());
            }
            let start = run - data.len();
            reply.value = Some(copy.slice(start..start + len));
            (rest, self.mid_get, self.wanted) = (&data[len + 2..], true, 0);
            deliver(owner, reply);
        }
        input.consume(input.len() - rest.len());
    }

    /// Gives every key of the get that is still waiting the same reply.
    #[inline]
    fn end_get<T>(
        &mut self,
        reply: Reply,
        waiting: &mut VecDeque<(Expected, T)>,
        deliver: &mut impl FnMut(T, Reply),
    ) {
        let mut first = !std::mem::take(&mut self.mid_get);
        while let Some((_, owner)) = waiting.pop_front_if(|(next, _)| first || next.merged) {
            first = false;
            deliver(owner, reply.clone());
        }
    }

    /// How many keys the server passed over to reach this one, the reply and its length.
    #[inline]
    fn value_header<T>(
        &self,
        header: &[u8],
        waiting: &VecDeque<(Expected, T)>,
    ) -> Option<(usize, Reply, Option<usize>)> {
        let (key, rest) = header.split_at(memchr(b' ', header)?);
        let (missed, _) = (waiting.iter().enumerate())
            .take_while(|(index, (next, _))| next.merged || (*index == 0 && !self.mid_get))
            .find(|(_, (next, _))| *next.key == *key)?;
        let mut words = Words(rest);
        let mut reply = Reply { flags: unsigned(words.next()?)?, ..Reply::default() };
        let len = unsigned(words.next()?)?;
        reply.cas = words.next().map_or(Some(0), unsigned)?;
        Some((missed, reply, Some(len)))
    }

    /// Moves the value that follows a line into the reply. `false` until all of it is here.
    #[inline]
    fn value(
        &mut self,
        input: &mut Input,
        head: usize,
        len: usize,
        reply: &mut Reply,
    ) -> Result<bool, Garbled> {
        if len > MAX_VALUE {
            return Err(Garbled);
        }
        let total = head + len + 2;
        self.wanted = 0;
        if std::mem::take(&mut self.starved) {
            self.skip = total;
            *reply = Reply { size: Some(len as u32), ..Reply::failed(Cause::Memory, true) };
        } else if input.len() < total {
            self.wanted = total;
            return Ok(false);
        } else if input[head + len..total] != *b"\r\n" {
            return Err(Garbled);
        } else {
            input.consume(head);
            (reply.value, reply.size) = (Some(input.take(len)), Some(len as u32));
            input.consume(2);
        }
        Ok(true)
    }
}

/// The hit on this key at the front of the input, its value's length, and the input from there on.
#[inline(always)]
fn small_hit<'a>(input: &'a [u8], key: &[u8]) -> Option<(Reply, usize, &'a [u8])> {
    let rest = input.strip_prefix(b"VALUE ")?.strip_prefix(key)?;
    let (flags, rest) = field(rest)?;
    let (len, rest) = field(rest).filter(|&(len, _)| len <= SMALL_VALUE)?;
    let (cas, rest) = field(rest).unwrap_or((0, rest));
    let data = rest.strip_prefix(b"\r\n")?;
    let (flags, size) = (flags.try_into().ok()?, Some(len as u32));
    let is_whole = data.get(len as usize..)?.starts_with(b"\r\n");
    is_whole.then(|| (Reply { flags, cas, size, ..Reply::default() }, len as usize, data))
}

/// A space and a number of up to 19 digits, which cannot overflow, and what follows them.
#[inline(always)]
fn field(input: &[u8]) -> Option<(u64, &[u8])> {
    let digits = input.strip_prefix(b" ")?;
    let (mut number, mut len) = (0, 0);
    while let Some(digit @ b'0'..=b'9') = digits.get(len).filter(|_| len < 19) {
        (number, len) = (number * 10 + u64::from(digit - b'0'), len + 1);
    }
    (len > 0).then(|| (number, &digits[len..]))
}

/// The reply in one line, and the length of the value that follows it, if any.
#[inline]
fn answer(expected: &Expected, line: &[u8]) -> Option<(Reply, Option<usize>)> {
    let status = match (expected.shape, line) {
        (Shape::Meta(verb), _) => {
            return meta(verb, &expected.key, line).or_else(|| Some((error(line)?, None)));
        }
        (Shape::Stored, b"STORED")
        | (Shape::Deleted, b"DELETED")
        | (Shape::Touched, b"TOUCHED")
        | (Shape::Flushed, b"OK") => Status::Ok,
        (Shape::Stored, b"NOT_STORED") => Status::NotStored,
        (Shape::Stored, b"EXISTS") => Status::Exists,
        (Shape::Stored | Shape::Deleted | Shape::Touched | Shape::Number, b"NOT_FOUND") => {
            Status::Miss
        }
        (Shape::Number, _) if unsigned::<u64>(line.trim_ascii_end()).is_some() => {
            return Some((Reply::saying(Status::Ok, line.trim_ascii_end()), None));
        }
        _ => return Some((error(line)?, None)),
    };
    Some((Reply::new(status), None))
}

/// A bare `ERROR` is not among these: the server may have run a data block as commands.
#[cold]
fn error(line: &[u8]) -> Option<Reply> {
    if line.contains(&b'\r') {
        None
    } else if line.starts_with(b"CLIENT_ERROR ") || line == TOO_LARGE.as_bytes() {
        Some(Reply::saying(Status::Error, line))
    } else {
        let message = Bytes::copy(line.strip_prefix(b"SERVER_ERROR ")?);
        Some(Reply { value: Some(message), ..Reply::failed(Cause::Server, true) })
    }
}

fn meta(verb: Verb, key: &Key, line: &[u8]) -> Option<(Reply, Option<usize>)> {
    let mut words = Words(line);
    let (mut reply, mut value_len, mut echoed, mut hash) = (Reply::default(), None, None, None);
    match (words.next()?, verb) {
        (b"ME", Verb::Debug) => {
            let raw =
                words.0.get(1..)?.strip_prefix(&key[..]).and_then(|rest| rest.strip_prefix(b" "));
            let encoded = raw.is_none() && is_key(words.next()?, true, key);
            reply = Reply::saying(Status::Ok, raw.unwrap_or(words.0).trim_ascii());
            reply.base64_key = encoded;
            return (raw.is_some() || encoded).then_some((reply, None));
        }
        (b"EN", Verb::Get | Verb::Debug) => reply.status = Status::Miss,
        (b"VA", Verb::Get | Verb::Arithmetic) => value_len = Some(unsigned(words.next()?)?),
        (_, Verb::Debug) => return None,
        (b"HD", _) => {}
        (_, Verb::Get) => return None,
        (b"NF", _) => reply.status = Status::Miss,
        (b"NS", _) => reply.status = Status::NotStored,
        (b"EX", _) => reply.status = Status::Exists,
        _ => return None,
    }
    for word in words {
        let argument = &word[1..];
        match word[0] {
            b'c' => reply.cas = unsigned(argument)?,
            b'f' => reply.flags = unsigned(argument)?,
            b's' => reply.size = Some(unsigned(argument)?),
            b'l' => reply.idle_seconds = unsigned(argument)?,
            b'h' => reply.fetched = argument == b"1",
            b't' if argument == b"-1" => reply.ttl = None,
            // An item that the same command expired reports a negative time, wrapped.
            b't' => reply.ttl = Some((signed::<i64>(argument)? as i32).max(0) as u32),
            b'k' => echoed = Some(argument),
            b'O' => hash = Some(unsigned::<u64>(argument)?),
            b'b' => reply.base64_key = true,
            b'W' => reply.won = true,
            b'X' => reply.stale = true,
            b'Z' => reply.already_won = true,
            _ => {}
        }
    }
    // Older servers echo no key on a miss.
    let for_this_key = match (echoed, hash) {
        (Some(echoed), _) => is_key(echoed, reply.base64_key, key),
        (_, Some(hash)) => hash == key.hash(),
        _ => verb != Verb::Get || reply.is_miss(),
    };
    for_this_key.then_some((reply, value_len))
}

fn is_key(echoed: &[u8], base64: bool, key: &[u8]) -> bool {
    if !base64 {
        return echoed == key;
    }
    let mut decoded = [0; MAX_KEY + 3];
    BASE64_STANDARD.decode_slice(echoed, &mut decoded).is_ok_and(|len| decoded[..len] == *key)
}
