//! The meta commands: their flags, and the parsing of their lines.
//!
//! Flags keep the client's order, because replies follow it and `t T30` differs from `T30 t`.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};

use super::{BAD_FORMAT, Command, Key, MAX_KEY, Request, Words, signed, unsigned};
use crate::buffer::Bytes;

/// memcached's limit on the words of a meta line.
const MOST_WORDS: usize = 20;
const MOST_OPAQUE: usize = 31;
/// Every flag that exists. None can be held twice, so this also bounds their number.
const KNOWN: &[u8; 25] = b"vfkqsctlhubxCDEFIJLMNOPRT";
/// memcached ignores the spare bits of the last digit.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);
const BAD_TOKEN: &str = "CLIENT_ERROR bad token in command line format";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    Set,
    Delete,
    Arithmetic,
    Debug,
}

/// The meta side of a request. The arguments of `T`, `F`, `C` and `D` are in the request itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    /// `None` for a classic command.
    pub verb: Option<Verb>,
    /// The proxy chose the meta form, and its client knows nothing of meta flags.
    pub by_proxy: bool,
    order: [u8; KNOWN.len()],
    count: u8,
    present: u64,
    /// The arguments of `N`, `R`, `E`, `J` and `O`.
    pub vivify_ttl: i32,
    pub recache_ttl: i32,
    pub new_cas: u64,
    pub initial: u64,
    pub opaque: Bytes,
}

#[inline]
pub(super) const fn bit(flag: u8) -> u64 {
    1 << (flag & 63)
}

#[inline]
pub(super) const fn bits(flags: &[u8]) -> u64 {
    match flags {
        [] => 0,
        [flag, rest @ ..] => bit(*flag) | bits(rest),
    }
}

impl Meta {
    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.present & bit(flag) != 0
    }

    #[inline]
    pub fn has_any(&self, flags: &[u8]) -> bool {
        self.present & flags.iter().fold(0, |mask, &flag| mask | bit(flag)) != 0
    }

    #[inline]
    pub fn flags(&self) -> &[u8] {
        &self.order[..self.count.into()]
    }

    /// Adds a flag that exists, unless it is there already.
    #[inline]
    pub fn add(&mut self, flag: u8) {
        if !self.has(flag) {
            self.order[usize::from(self.count)] = flag;
            self.count += 1;
            self.present |= bit(flag);
        }
    }

    /// The flags that make a meta command do what a classic one does.
    pub(super) fn twin_of(request: &Request) -> Self {
        let (verb, flags): (_, &[u8]) = match request.command {
            Command::Get | Command::Gets => (Verb::Get, b"vf"),
            Command::Gat | Command::Gats => (Verb::Get, b"Tvf"),
            Command::Touch => (Verb::Get, b"T"),
            Command::Delete => (Verb::Delete, b""),
            Command::Incr | Command::Decr => (Verb::Arithmetic, b"Dv"),
            Command::Cas => (Verb::Set, b"FTC"),
            _ => (Verb::Set, b"FT"),
        };
        let mut meta = Self { verb: Some(verb), by_proxy: true, ..Self::default() };
        flags.iter().for_each(|&flag| meta.add(flag));
        if request.wants_token && verb != Verb::Delete {
            meta.add(b'c');
        }
        meta
    }
}

/// Parses the key and flags of a meta line. `words_before` counts those that precede the flags.
pub(super) fn parse(
    verb: Verb,
    key: &[u8],
    flags: Words<'_>,
    words_before: usize,
    allows_long_key: impl Fn(&[u8]) -> bool,
) -> Result<Request, &'static str> {
    let mut request = Request::default();
    request.meta.verb = Some(verb);
    let mode = if verb == Verb::Debug {
        flags.take(1).filter(|word| *word == b"b").for_each(|_| request.meta.add(b'b'));
        Ok(None)
    } else {
        parse_flags(&mut request, flags, words_before)
    };
    let named = parse_key(key, request.meta.has(b'b'), allows_long_key);
    let (key, mode) = match (named, mode) {
        (Ok(key), Ok(mode)) => (key, mode),
        _ if verb == Verb::Arithmetic => return Err("CLIENT_ERROR invalid or duplicate flag"),
        (Err(_), _) if verb == Verb::Debug => return Err(BAD_FORMAT),
        (Err(BAD_FORMAT), _) => return Err(BAD_FORMAT),
        (_, Err(error)) | (Err(error), _) => return Err(error),
    };
    // The reply to `me` may hold the key raw, and nothing would tell where its line ends.
    if verb == Verb::Debug && key.contains(&b'\n') {
        return Err(BAD_FORMAT);
    }
    request.key = key;
    request.command = twin(verb, &request.meta, mode)?;
    request.wants_token = request.meta.has(b'c') || (verb == Verb::Get && request.meta.has(b'C'));
    if verb == Verb::Arithmetic && !request.meta.has(b'D') {
        request.delta = 1;
    }
    if request.meta.opaque.len() > MOST_OPAQUE {
        return Err("CLIENT_ERROR opaque token too long");
    }
    Ok(request)
}

fn parse_key(
    word: &[u8],
    base64: bool,
    allows_long_key: impl Fn(&[u8]) -> bool,
) -> Result<Key, &'static str> {
    let too_long = word.len() > MAX_KEY;
    let mut decoded = [0; MAX_KEY];
    let key = match base64 {
        false => Key::new(word),
        true if too_long => Key::new(&BASE64.decode(word).map_err(|_| BAD_FORMAT)?),
        true => match BASE64.decode_slice(word, &mut decoded) {
            Ok(len) => Key::new(&decoded[..len]),
            Err(_) => return Err("CLIENT_ERROR error decoding key"),
        },
    };
    if too_long && !allows_long_key(&key) { Err(BAD_FORMAT) } else { Ok(key) }
}

/// Fills in the request's flags and returns the argument of `M`.
fn parse_flags(
    request: &mut Request,
    words: Words<'_>,
    words_before: usize,
) -> Result<Option<u8>, &'static str> {
    if words.0.len() > MOST_WORDS && words_before + words.clone().count() > MOST_WORDS {
        return Err("CLIENT_ERROR options flags are too long");
    }
    let (mut mode, mut error) = (None, None);
    for word in words {
        let (flag, argument) = (word[0], &word[1..]);
        if !(flag.is_ascii_digit() || (b'A'..=b'z').contains(&flag)) {
            return Err(BAD_FORMAT);
        }
        if flag.is_ascii_digit() || const { bits(KNOWN) } & bit(flag) == 0 {
            return Err("CLIENT_ERROR invalid flag");
        }
        if request.meta.has(flag) {
            return Err("CLIENT_ERROR duplicate flag");
        }
        request.meta.add(flag);
        if flag == b'M' {
            mode = Some(argument.first().copied().unwrap_or(b' '));
        }
        // As in memcached, an unknown flag further on is reported before a bad argument.
        error = parse_argument(request, flag, argument).err().or(error);
    }
    error.map_or(Ok(mode), Err)
}

#[inline]
fn parse_argument(request: &mut Request, flag: u8, argument: &[u8]) -> Result<(), &'static str> {
    let meta = &mut request.meta;
    match flag {
        b'T' => request.ttl = signed(argument).ok_or(BAD_TOKEN)?,
        b'N' => meta.vivify_ttl = signed(argument).ok_or(BAD_TOKEN)?,
        b'R' => meta.recache_ttl = signed(argument).ok_or(BAD_TOKEN)?,
        b'C' => request.cas = unsigned(argument).ok_or(BAD_TOKEN)?,
        b'E' => meta.new_cas = unsigned(argument).ok_or(BAD_TOKEN)?,
        b'F' => request.flags = unsigned(argument).ok_or(BAD_FORMAT)?,
        b'J' => {
            meta.initial = unsigned(argument).ok_or("CLIENT_ERROR invalid numeric initial value")?
        }
        b'D' => {
            request.delta = unsigned(argument).ok_or("CLIENT_ERROR invalid numeric delta value")?
        }
        b'O' => meta.opaque = Bytes::copy(argument),
        _ => {}
    }
    Ok(())
}

fn twin(verb: Verb, meta: &Meta, mode: Option<u8>) -> Result<Command, &'static str> {
    Ok(match (verb, mode) {
        (Verb::Get, _) => match (meta.has(b'T'), meta.has(b'v'), meta.has(b'c')) {
            (false, _, false) => Command::Get,
            (false, _, true) => Command::Gets,
            (true, false, _) => Command::Touch,
            (true, true, false) => Command::Gat,
            (true, true, true) => Command::Gats,
        },
        (Verb::Debug, _) => Command::Get,
        (Verb::Delete, _) => Command::Delete,
        (Verb::Set, None | Some(b'S' | b'R')) if meta.has(b'C') => Command::Cas,
        (Verb::Set, None | Some(b'S')) => Command::Set,
        (Verb::Set, Some(b'R')) => Command::Replace,
        (Verb::Set, Some(b'E')) => Command::Add,
        (Verb::Set, Some(b'A')) => Command::Append,
        (Verb::Set, Some(b'P')) => Command::Prepend,
        (Verb::Set, _) => return Err("CLIENT_ERROR invalid mode for ms M token"),
        (Verb::Arithmetic, None | Some(b'I' | b'+')) => Command::Incr,
        (Verb::Arithmetic, Some(b'D' | b'-')) => Command::Decr,
        (Verb::Arithmetic, _) => return Err("CLIENT_ERROR invalid mode for ma M token"),
    })
}
