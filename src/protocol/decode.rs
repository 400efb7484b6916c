//! Reads a server's replies and pairs each with the request that is waiting for it.
//!
//! Whatever does not fit the request at the front, its key included, is [`Garbled`]: the stream
//! can no longer be trusted, and the caller must drop the connection.

use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memchr;

use super::audit::{Audit, Finding};
use super::gather::Gather;
use super::{
    Cause, Dialect, Key, MAX_KEY, NO_MEMORY, NOT_A_NUMBER, Reply, Status, TOO_LARGE, Verb, Words,
    signed, unsigned,
};
use crate::buffer::{self, Bytes, Input};

const MAX_LINE: usize = 1024;
/// No memcached stores more, so a longer value is a lie.
pub(super) const MAX_VALUE: usize = 1 << 30;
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

    /// Whether its key stands in the line of the request before it.
    pub fn is_merged(&self) -> bool {
        self.merged
    }

    pub fn is_flush(&self) -> bool {
        self.shape == Shape::Flushed
    }
}

#[derive(Default)]
pub struct Decoder {
    get: Gather,
    wanted: usize,
    skip: usize,
    starved: bool,
    /// Any value fails if the budget has no room for it, and not only those that `starve`.
    pub is_rationed: bool,
    can_audit: bool,
    audit: Option<Audit>,
    /// While the replies that an audit has counted are read; see [`Finding::goes_on`].
    audited: Option<VecDeque<bool>>,
}

impl Decoder {
    pub fn new(dialect: Dialect) -> Self {
        Self { can_audit: dialect.version, ..Self::default() }
    }

    /// Whether an error has left it open which reply is whose. The caller must then send
    /// [`super::Encoder::end_audit`], and no request until this is false again.
    #[inline]
    pub fn is_auditing(&self) -> bool {
        self.audit.is_some()
    }

    /// The size of the incomplete reply at the front of the input, or 0 if it is not known.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// Whether the server owes bytes even if no request is waiting.
    pub fn is_mid_reply(&self) -> bool {
        self.get.is_open || self.skip > 0 || self.is_auditing()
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
            if self.is_auditing() && !self.go_on_auditing(input, waiting, &mut deliver)? {
                return Ok(());
            }
            self.take_hits(input, waiting, &mut deliver);
            let Some(line) = first_line(input)? else { return Ok(()) };
            let head = line.len() + 2;
            let shape = match waiting.front() {
                _ if self.get.is_open => Shape::Values,
                Some((front, _)) => front.shape,
                // The answer to the audit's `version`.
                None if self.audited.take().is_some() => {
                    input.consume(head);
                    continue;
                }
                None => return Err(Garbled),
            };
            if is_error(line) {
                let len = self.take_error(line, shape, waiting, &mut deliver)?;
                input.consume(len);
                continue;
            } else if shape == Shape::Values && line == b"END" {
                self.get.end(Reply::miss(), waiting, &mut deliver);
                input.consume(head);
                continue;
            }
            let (index, (mut reply, value_len)) = match shape {
                Shape::Values => self.value_header(line, waiting).ok_or(Garbled)?,
                _ => (0, answer(&waiting[0].0, line).ok_or(Garbled)?),
            };
            match value_len {
                None => input.consume(head),
                Some(len) if !self.value(input, head, len, &mut reply)? => return Ok(()),
                Some(_) => {}
            }
            let owner = match shape {
                Shape::Values => self.get.take(index, waiting),
                _ => waiting.pop_front().map(|(_, owner)| owner),
            };
            deliver(owner.ok_or(Garbled)?, reply);
        }
    }

    /// Delivers an error or begins an audit. Returns how much of the input that used.
    #[cold]
    fn take_error<T>(
        &mut self,
        line: &[u8],
        shape: Shape,
        waiting: &mut VecDeque<(Expected, T)>,
        deliver: &mut impl FnMut(T, Reply),
    ) -> Result<usize, Garbled> {
        let reply = error(line).ok_or(Garbled)?;
        // These are common, and only ever the whole reply to a write.
        let is_plain = shape != Shape::Values
            && [TOO_LARGE, NO_MEMORY, NOT_A_NUMBER].iter().any(|it| it.as_bytes() == line);
        if self.can_audit && self.audited.is_none() && !is_plain {
            self.audit = Some(Audit::default());
            return Ok(0);
        } else if self.audited.as_mut().and_then(VecDeque::pop_front) == Some(true) {
            self.get.open(waiting);
            self.get.error = Some(reply);
        } else {
            self.get.end(reply, waiting, deliver);
        }
        Ok(line.len() + 2)
    }

    /// Returns whether the audit is over, and then fails the requests whose replies are lost.
    #[cold]
    fn go_on_auditing<T>(
        &mut self,
        input: &mut Input,
        waiting: &mut VecDeque<(Expected, T)>,
        deliver: &mut impl FnMut(T, Reply),
    ) -> Result<bool, Garbled> {
        let audit = self.audit.get_or_insert_default();
        let Some(Finding { lost, skip, goes_on }) = audit.scan(input, waiting, self.get.is_open)?
        else {
            return Ok(false);
        };
        // The error may be another request's, so it is no verdict on these.
        let value = first_line(input)?.and_then(|line| line.strip_prefix(b"SERVER_ERROR "));
        let failure = Reply { value: value.map(Bytes::copy), ..Reply::failed(Cause::Server, true) };
        (0..lost).for_each(|_| self.get.end(failure.clone(), waiting, deliver));
        input.consume(skip);
        (self.audit, self.audited) = (None, Some(goes_on));
        Ok(true)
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
        while let Some(next) = self.get.next(waiting)
            && next.shape == Shape::Values
            && !self.starved
            && let Some((mut reply, len, data)) = small_hit(rest, &next.key)
            && let Some(owner) = self.get.take_next(waiting)
        {
            if run.checked_sub(data.len()).is_none_or(|start| start + len > copy.len()) {
                (copy, run) = (Bytes::copy(&data[..data.len().min(SHARED_COPY)]), data.len());
            }
            let start = run - data.len();
            reply.value = Some(copy.slice(start..start + len));
            (rest, self.wanted) = (&data[len + 2..], 0);
            deliver(owner, reply);
        }
        input.consume(input.len() - rest.len());
    }

    /// The index of the request that a `VALUE` line answers, the reply and its length.
    #[inline]
    fn value_header<T>(
        &mut self,
        line: &[u8],
        waiting: &mut VecDeque<(Expected, T)>,
    ) -> Option<(usize, (Reply, Option<usize>))> {
        let header = line.strip_prefix(b"VALUE ")?;
        let (key, rest) = header.split_at(memchr(b' ', header)?);
        let index = self.get.find(key, waiting)?;
        let mut words = Words(rest);
        let mut reply = Reply { flags: unsigned(words.next()?)?, ..Reply::default() };
        let len = unsigned(words.next()?)?;
        reply.cas = words.next().map_or(Some(0), unsigned)?;
        Some((index, (reply, Some(len))))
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
        // Only at first sight, for after that it takes more only if its block has to grow.
        let is_checked = std::mem::take(&mut self.wanted) == 0 && self.is_rationed;
        // A length past the whole budget may be a lie. Its request waits, or the next would time out.
        let is_refused = is_checked && len <= buffer::limit() && !buffer::may_receive(len);
        if std::mem::take(&mut self.starved) || is_refused {
            self.skip = total;
            *reply = Reply::no_room_for(len);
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

/// The first line without its end, once all of it is here.
#[inline]
pub(super) fn first_line(input: &[u8]) -> Result<Option<&[u8]>, Garbled> {
    match memchr(b'\n', &input[..input.len().min(MAX_LINE)]) {
        Some(end) => input[..end].strip_suffix(b"\r").map(Some).ok_or(Garbled),
        None if input.len() < MAX_LINE => Ok(None),
        None => Err(Garbled),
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
    let [b' ', first @ b'0'..=b'9', rest @ ..] = input else { return None };
    let mut number = u64::from(first - b'0');
    for len in 0..19 {
        match rest.get(len)?.wrapping_sub(b'0') {
            digit @ ..10 => number = number.wrapping_mul(10).wrapping_add(digit.into()),
            _ => return Some((number, &rest[len..])),
        }
    }
    None
}

/// The reply in one line, and the length of the value that follows it, if any.
#[inline]
fn answer(expected: &Expected, line: &[u8]) -> Option<(Reply, Option<usize>)> {
    let status = match (expected.shape, line) {
        (Shape::Meta(verb), _) => return meta(verb, &expected.key, line),
        (Shape::Flushed, b"ERROR") => {
            return Some((Reply::failed(Cause::Unsupported, false), None));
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
        _ => return None,
    };
    Some((Reply::new(status), None))
}

/// A bare `ERROR` is not among these: the server may have run a data block as commands.
#[inline]
pub(super) fn is_error(line: &[u8]) -> bool {
    line.starts_with(b"SERVER_ERROR ") || line.starts_with(b"CLIENT_ERROR ")
}

fn error(line: &[u8]) -> Option<Reply> {
    if line.contains(&b'\r') {
        None
    } else if line.starts_with(b"CLIENT_ERROR ") || line == TOO_LARGE.as_bytes() {
        Some(Reply::saying(Status::Error, line))
    } else {
        let message = line.strip_prefix(b"SERVER_ERROR ")?;
        // Another shuntly, new or old, says this of its servers, of which some may have taken it.
        let lacks = message == Cause::Unsupported.message().as_bytes()
            || message == b"the server is too old for meta commands";
        let cause = if lacks { Cause::Unsupported } else { Cause::Server };
        Some(Reply { value: Some(Bytes::copy(message)), ..Reply::failed(cause, true) })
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
