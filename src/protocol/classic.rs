//! Parses one text command line. Its error lines are those of memcached 1.6.45.

use super::frame::keys_allowed;
use super::{
    BAD_FORMAT, Command, Control, Form, Frame, Key, Limits, MAX_KEY, Reply, Request, Style, Verb,
    Words, meta, signed, unsigned,
};
use crate::buffer::Bytes;

const BAD_EXPTIME: &str = "CLIENT_ERROR invalid exptime argument";

pub(super) enum Line {
    Whole(Frame),
    /// A get whose keys fill `start..end` of the line.
    Keys {
        command: Command,
        ttl: i32,
        start: usize,
        end: usize,
    },
    /// A storage command, to be followed by a value of this length.
    Store(Request, Form, usize),
    /// The answer to a malformed storage command, whose value must not run as commands.
    BadStore(Frame, usize),
}

fn error(line: &str, form: Form) -> Frame {
    Frame::Answer(Reply::error(line), form)
}

/// For a line so broken that memcached does not look for `noreply` on it.
fn malformed() -> Line {
    Line::Whole(error(BAD_FORMAT, Form::default()))
}

#[inline]
pub(super) fn parse(line: &[u8], limits: &impl Limits) -> Line {
    if line.starts_with(b"get ") {
        return retrieval(Command::Get, line, Words(&line[4..]), limits);
    }
    let name = &line[..line.iter().position(|&byte| byte == b' ').unwrap_or(line.len())];
    let words = Words(&line[name.len()..]);
    let verb = match name {
        b"mg" => Verb::Get,
        b"ms" => Verb::Set,
        b"md" => Verb::Delete,
        b"ma" => Verb::Arithmetic,
        b"me" => Verb::Debug,
        b"mn" => return Line::Whole(Frame::Answer(Reply::text("MN\r\n"), Form::default())),
        _ if line.len() < 2 => return malformed(),
        _ => {
            let last = line.rsplit(|&byte| byte == b' ').find(|word| !word.is_empty());
            let form = Form::new(Style::Classic, last == Some(b"noreply"));
            return match Command::named(name) {
                Some(command) if command.retrieves() => retrieval(command, line, words, limits),
                Some(command) if command.stores() => storage(command, words, form, limits),
                Some(command) => change(command, words, form, limits).unwrap_or_else(malformed),
                None => Line::Whole(control(name, words, form)),
            };
        }
    };
    meta_command(verb, words, limits).unwrap_or_else(malformed)
}

#[inline]
fn retrieval(command: Command, line: &[u8], mut words: Words<'_>, limits: &impl Limits) -> Line {
    let ttl = if command.touches() { words.next().and_then(signed) } else { Some(0) };
    let Some(last) = words.0.iter().rposition(|&byte| byte != b' ') else {
        return malformed();
    };
    let Some(ttl) = ttl else {
        return Line::Whole(error(BAD_EXPTIME, Form::default()));
    };
    if !keys_allowed(words.0, limits) {
        return malformed();
    }
    let start = line.len() - words.0.len();
    Line::Keys { command, ttl, start, end: start + last + 1 }
}

fn key(word: &[u8], limits: &impl Limits) -> Option<Key> {
    (word.len() <= MAX_KEY || limits.allows_long_key(word)).then(|| Key::new(word))
}

fn value_len(word: &[u8]) -> Option<usize> {
    signed::<i32>(word).filter(|len| *len <= i32::MAX - 2)?.try_into().ok()
}

fn storage(command: Command, mut words: Words<'_>, form: Form, limits: &impl Limits) -> Line {
    let mut next = || words.next();
    let (Some(name), Some(flags), Some(ttl), Some(len)) =
        (next(), next(), next(), next().and_then(value_len))
    else {
        return malformed();
    };
    let mut request = || {
        // These two fields alone may carry a plus sign, and the expiry wraps at 32 bits.
        let flags = unsigned(flags.strip_prefix(b"+").unwrap_or(flags))?;
        let ttl = signed::<i64>(ttl.strip_prefix(b"+").unwrap_or(ttl))? as i32;
        let mut request = Request::store(command, key(name, limits)?, Bytes::default(), flags, ttl);
        if command == Command::Cas {
            request.cas = unsigned(next()?)?;
        }
        Some(request)
    };
    match request() {
        Some(request) => Line::Store(request, form, len),
        None => Line::BadStore(error(BAD_FORMAT, form), len),
    }
}

/// `incr`, `decr`, `touch` and `delete`. `None` if a word is missing.
fn change(
    command: Command,
    mut words: Words<'_>,
    form: Form,
    limits: &impl Limits,
) -> Option<Line> {
    let name = words.next()?;
    let argument = if command == Command::Delete { &[] } else { words.next()? };
    let request = || {
        let mut request = Request::new(command, key(name, limits).ok_or(BAD_FORMAT)?);
        match command {
            Command::Delete => {}
            Command::Touch => request.ttl = signed(argument).ok_or(BAD_EXPTIME)?,
            _ => {
                request.delta =
                    unsigned(argument).ok_or("CLIENT_ERROR invalid numeric delta argument")?
            }
        }
        Ok(Frame::Request(request, form))
    };
    Some(Line::Whole(request().unwrap_or_else(|line| error(line, form))))
}

fn meta_command(verb: Verb, mut words: Words<'_>, limits: &impl Limits) -> Option<Line> {
    let key = words.next()?;
    let len = if verb == Verb::Set { Some(value_len(words.next()?)?) } else { None };
    let words_before = 2 + usize::from(len.is_some());
    let parsed = meta::parse(verb, key, words, words_before, |key| limits.allows_long_key(key));
    let form = Form::new(Style::Meta, parsed.as_ref().is_ok_and(|request| request.meta.has(b'q')));
    Some(match (parsed, len) {
        (Ok(request), None) => Line::Whole(Frame::Request(request, form)),
        (Ok(request), Some(len)) => Line::Store(request, form, len),
        (Err(line), None) => Line::Whole(error(line, form)),
        (Err(line), Some(len)) => Line::BadStore(error(line, form), len),
    })
}

#[cold]
fn control(name: &[u8], words: Words<'_>, form: Form) -> Frame {
    let mut arguments: Vec<_> = words.clone().collect();
    arguments.pop_if(|_| form.quiet);
    let loud = Form::default();
    match (name, arguments.as_slice()) {
        (b"version", _) => Frame::Control(Control::Version, loud),
        (b"quit", _) => Frame::Control(Control::Quit(None), loud),
        (b"stats", _) => Frame::Control(Control::Stats(Bytes::copy(words.0.trim_ascii())), loud),
        (b"flush_all", []) => Frame::Control(Control::Flush(0), form),
        (b"flush_all", [delay, ..]) => match signed::<i32>(delay) {
            Some(delay) => Frame::Control(Control::Flush(delay.max(0)), form),
            None => error(BAD_EXPTIME, form),
        },
        (b"verbosity", [level, ..]) if unsigned::<u32>(level).is_some() => {
            Frame::Answer(Reply::text("OK\r\n"), form)
        }
        (b"verbosity", _) => error(BAD_FORMAT, form),
        (b"lru_crawler", [b"metadump", b"all" | b"hash"]) => {
            Frame::Control(Control::Metadump, loud)
        }
        // A web page can make a browser post here, and the body must not run as commands.
        (_, [.., last]) if last.starts_with(b"HTTP/") => Frame::Control(Control::Quit(None), loud),
        _ => error("ERROR", form),
    }
}
