//! Cuts a client's byte stream into frames.
//!
//! The frames do not depend on where the stream was cut into reads. A get of many keys yields
//! one frame per key, on demand, so that a long line is served through a short window.

use memchr::{memchr, memrchr};

use super::classic::{self, Line};
use super::{Command, Key, MAX_KEY, NO_MEMORY, Reply, Request, TOO_LARGE, Words, binary};
use crate::buffer::{Bytes, Input};

/// The longest line that is not a get. memcached closes the connection past this, too.
const MAX_OTHER_LINE: usize = 16 << 10;
const LINE_TOO_LONG: &str = "CLIENT_ERROR line too long";

/// What the parser may accept.
pub trait Limits {
    fn max_line(&self) -> usize;
    /// Asked only about keys that memcached would refuse.
    fn allows_long_key(&self, key: &[u8]) -> bool;
    fn allows_value(&self, request: &Request, len: usize) -> bool;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Style {
    #[default]
    Classic,
    /// One key of a classic get.
    Key {
        last: bool,
    },
    Meta,
    Binary {
        opcode: u8,
        opaque: u32,
    },
}

/// How the client wants a command answered.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Form {
    pub style: Style,
    /// `noreply`, the meta flag `q`, or a quiet binary opcode.
    pub quiet: bool,
    /// The command whose value was refused, and why.
    pub(super) refusal: Option<(Command, Refusal)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Refusal {
    TooLarge,
    NoMemory,
}

impl Refusal {
    pub fn line(self) -> &'static str {
        match self {
            Self::TooLarge => TOO_LARGE,
            Self::NoMemory => NO_MEMORY,
        }
    }
}

impl Form {
    pub fn new(style: Style, quiet: bool) -> Self {
        Self { style, quiet, refusal: None }
    }

    /// The client's command, if its value was refused. The request is then a delete, or nothing.
    #[inline]
    pub fn refused(self) -> Option<Command> {
        self.refusal.map(|(command, _)| command)
    }

    #[inline]
    pub fn is_too_large(self) -> bool {
        matches!(self.refusal, Some((_, Refusal::TooLarge)))
    }
}

/// A command without a key that the parser cannot answer by itself.
#[derive(Debug, PartialEq)]
pub enum Control {
    Version,
    Flush(i32),
    Stats(Bytes),
    Metadump,
    Mechanisms,
    /// SASL PLAIN's message, or nothing for another mechanism.
    Authenticate(Bytes),
    /// Close, after this last reply if there is one.
    Quit(Option<Reply>),
}

#[derive(Debug, PartialEq)]
pub enum Frame {
    Request(Request, Form),
    Control(Control, Form),
    Answer(Reply, Form),
}

#[derive(Clone, Copy, Default)]
enum State {
    /// The first byte will tell the protocol.
    #[default]
    New,
    Command,
    /// Inside a get line, with `left` bytes up to the end of the last key and `tail` after it.
    Keys {
        command: Command,
        ttl: i32,
        left: usize,
        tail: usize,
    },
    Skip(usize),
    SkipLine,
}

#[derive(Default)]
pub struct Parser {
    state: State,
    binary: bool,
    /// How far the input is known to hold no line end.
    scanned: usize,
    wanted: usize,
    starved: bool,
}

/// All that a parser knows between two commands: whether the client speaks binary, once it has spoken.
pub struct Resting(Option<bool>);

impl From<Resting> for Parser {
    fn from(Resting(binary): Resting) -> Self {
        let state = if binary.is_some() { State::Command } else { State::New };
        Self { state, binary: binary == Some(true), ..Self::default() }
    }
}

impl Parser {
    /// `None` inside a command. The input must be empty.
    pub fn resting(&self) -> Option<Resting> {
        match self.state {
            State::New => Some(Resting(None)),
            State::Command => Some(Resting(Some(self.binary))),
            _ => None,
        }
    }

    /// The size of the incomplete frame at the front of the input, or 0 if it is not known.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// Whether the next frame continues the command of the last one.
    #[inline]
    pub fn is_mid_command(&self) -> bool {
        matches!(self.state, State::Keys { .. })
    }

    /// Roughly how many requests the input holds, from a quick look at its start.
    pub fn guess_requests(&self, input: &[u8]) -> usize {
        let start = &input[..input.len().min(1024)];
        let count = |byte, text| memchr::memchr_iter(byte, text).count();
        let line = &start[..memchr::memchr(b'\n', start).unwrap_or(start.len())];
        let guess = match start.first() {
            None => return 0,
            Some(&binary::REQUEST) => start.len() / 64,
            // A value takes a line of its own.
            Some(&first) if first != b'g' && !self.is_mid_command() => count(b'\n', start) / 2,
            Some(_) => count(b' ', line) + count(b'\n', start).saturating_sub(1),
        };
        guess.max(1)
    }

    /// Refuses the incomplete frame, for which there is no memory.
    pub fn starve(&mut self) {
        (self.starved, self.wanted) = (true, 0);
    }

    /// The next frame, or `None` until more bytes arrive.
    #[inline(always)]
    pub fn next(&mut self, input: &mut Input, limits: &impl Limits) -> Option<Frame> {
        loop {
            let first = *input.first()?;
            match self.state {
                State::Keys { command, ttl, left, tail } => {
                    return Some(self.next_key(input, command, ttl, left, tail));
                }
                State::Command if input.len() < self.wanted => return None,
                State::Command => {
                    self.wanted = 0;
                    let frame = match self.binary {
                        true => self.packet(input, limits),
                        false => self.line(input, limits),
                    };
                    self.starved = false;
                    if frame.is_some() || !self.is_mid_command() {
                        return frame;
                    }
                }
                State::New => {
                    (self.binary, self.state) = (first == binary::REQUEST, State::Command)
                }
                State::Skip(len) => {
                    let skipped = len.min(input.len());
                    input.consume(skipped);
                    self.skip(len - skipped);
                }
                State::SkipLine => match memchr(b'\n', input) {
                    Some(end) => {
                        input.consume(end + 1);
                        self.state = State::Command;
                    }
                    None => input.consume(input.len()),
                },
            }
        }
    }

    /// The next key of a get, unless it is the last or unusual. It is what [`Self::next`] would
    /// give, at less cost.
    #[inline(always)]
    pub fn next_inner_key(&mut self, input: &mut Input) -> Option<(Request, Form)> {
        let State::Keys { command, ttl, left, .. } = &mut self.state else { return None };
        let key = Key::first_of(input.get(..*left)?.strip_prefix(b" ")?, b" ")?;
        input.consume(1 + key.len());
        *left -= 1 + key.len();
        let request = Request { ttl: *ttl, ..Request::new(*command, key) };
        Some((request, Form::new(Style::Key { last: false }, false)))
    }

    /// The same for a whole get of one key, with more input behind it.
    #[inline(always)]
    pub fn next_lone_key(&mut self, input: &mut Input) -> Option<(Request, Form)> {
        let is_at_line = matches!(self.state, State::Command) && !self.binary;
        (is_at_line && self.scanned == 0 && !self.starved).then_some(())?;
        let key = Key::first_of(input.strip_prefix(b"get ")?, b"\r\n")?;
        input.consume(key.len() + 6);
        Some((Request::new(Command::Get, key), Form::new(Style::Key { last: true }, false)))
    }

    fn skip(&mut self, len: usize) {
        self.state = if len == 0 { State::Command } else { State::Skip(len) };
    }

    #[inline]
    fn next_key(
        &mut self,
        input: &mut Input,
        command: Command,
        ttl: i32,
        left: usize,
        tail: usize,
    ) -> Frame {
        let keys = &input[..left];
        let start = keys.iter().position(|&byte| byte != b' ').unwrap_or(0);
        let end = memchr(b' ', &keys[start..]).map_or(left, |len| start + len);
        let mut request = Request::new(command, Key::new(&keys[start..end]));
        request.ttl = ttl;
        let last = end == left;
        input.consume(if last { end + tail } else { end });
        self.state = match last {
            true => State::Command,
            false => State::Keys { command, ttl, left: left - end, tail },
        };
        Frame::Request(request, Form::new(Style::Key { last }, false))
    }

    #[inline]
    fn line(&mut self, input: &mut Input, limits: &impl Limits) -> Option<Frame> {
        let end = memchr(b'\n', &input[self.scanned..]).map(|at| self.scanned + at);
        let len = end.unwrap_or(input.len());
        self.scanned = 0;
        if (len > MAX_OTHER_LINE.min(limits.max_line()) || (self.starved && end.is_none()))
            && let Some(refusal) = self.refuse_line(&input[..len], limits)
        {
            return Some(refusal);
        }
        if end.is_none() {
            self.scanned = len;
            return None;
        }
        let line = input[..len].strip_suffix(b"\r").unwrap_or(&input[..len]);
        match classic::parse(line, limits) {
            Line::Keys { command, ttl, start, end } => {
                self.state = State::Keys { command, ttl, left: end - start, tail: len + 1 - end };
                input.consume(start);
                None
            }
            Line::Whole(frame) => {
                input.consume(len + 1);
                Some(frame)
            }
            Line::BadStore(frame, value_len) => {
                self.skip(len + 1 + value_len + 2);
                Some(frame)
            }
            Line::Store(request, form, value_len) => {
                self.value(input, limits, request, form, [len + 1, value_len, 2])
            }
        }
    }

    #[cold]
    fn refuse_line(&mut self, line: &[u8], limits: &impl Limits) -> Option<Frame> {
        let name = line[..line.len().min(5)].split(|&byte| byte == b' ').next()?;
        if !Command::named(name).is_some_and(Command::retrieves) {
            let farewell = Some(Reply::error(LINE_TOO_LONG));
            self.state = State::SkipLine;
            return Some(Frame::Control(Control::Quit(farewell), Form::default()));
        }
        let error = match self.starved {
            true => "SERVER_ERROR out of memory reading request",
            false if line.len() > limits.max_line() => LINE_TOO_LONG,
            false => return None,
        };
        self.state = State::SkipLine;
        Some(Frame::Answer(Reply::error(error), Form::default()))
    }

    fn packet(&mut self, input: &mut Input, limits: &impl Limits) -> Option<Frame> {
        match binary::parse(input, limits) {
            binary::Packet::Incomplete(wanted) => {
                self.wanted = wanted;
                None
            }
            binary::Packet::Whole(frame, len) => {
                self.skip(len);
                // Consumed now if possible, so that an idle connection holds no bytes.
                if let Some(rest) = input.len().checked_sub(len) {
                    input.consume(input.len() - rest);
                    self.state = State::Command;
                }
                Some(frame)
            }
            binary::Packet::Store(request, form, head, value_len) => {
                self.value(input, limits, request, form, [head, value_len, 0])
            }
        }
    }

    /// Completes a storage command, given the sizes of its head, its value and its line end.
    #[inline]
    fn value(
        &mut self,
        input: &mut Input,
        limits: &impl Limits,
        mut request: Request,
        form: Form,
        [head, len, tail]: [usize; 3],
    ) -> Option<Frame> {
        let total = head + len + tail;
        let allowed = limits.allows_value(&request, len);
        if !allowed || self.starved {
            self.skip(total);
            let refusal = if allowed { Refusal::NoMemory } else { Refusal::TooLarge };
            return Some(refuse_value(request, form, refusal));
        }
        if input.len() < total {
            self.wanted = total;
            return None;
        }
        if input[head + len..total] != b"\r\n"[..tail] {
            input.consume(total);
            return Some(Frame::Answer(Reply::error("CLIENT_ERROR bad data chunk"), form));
        }
        input.consume(head);
        request.value = input.take(len);
        input.consume(tail);
        Some(Frame::Request(request, form))
    }
}

#[cold]
fn refuse_value(request: Request, form: Form, refusal: Refusal) -> Frame {
    let removes = match form.style {
        Style::Meta => true,
        Style::Binary { opcode, .. } => binary::is_set(opcode),
        _ => request.command == Command::Set,
    };
    let form = Form { refusal: Some((request.command, refusal)), ..form };
    if removes {
        // The old value must not outlive the refused one.
        Frame::Request(Request::new(Command::Delete, request.key), form)
    } else {
        Frame::Answer(Reply::error(refusal.line()), form)
    }
}

/// Whether every key of a get line is allowed. It looks at one byte in 250 of a sound line.
#[inline]
pub(super) fn keys_allowed(mut keys: &[u8], limits: &impl Limits) -> bool {
    while keys.len() > MAX_KEY {
        let skip = match memrchr(b' ', &keys[..=MAX_KEY]) {
            Some(space) => space + 1,
            None => match Words(keys).next() {
                Some(key) if limits.allows_long_key(key) => key.len(),
                _ => return false,
            },
        };
        keys = &keys[skip..];
    }
    true
}
