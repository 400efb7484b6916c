//! Writes requests to a server, in a canonical form that earns exactly one reply.
//!
//! `noreply`, `q` and opaques stay in the proxy. A key that cannot stand in a line goes as base64.

use super::decode::{Expected, Shape};
use super::meta::{bit, bits};
use super::{Command, Dialect, Key, Request, Verb, exptime, render};
use crate::buffer::Output;

/// Keeps a merged line well inside the server's 16 KiB read buffer.
const MOST_MERGED_BYTES: usize = 8 << 10;
/// How many gets go on lines of their own after an audit.
const GETS_APART: u32 = 1024;

#[derive(Default)]
pub struct Encoder {
    /// The output ends in an unsent get: whether it is a `gets`, and its length.
    open_get: Option<(bool, usize)>,
    gets_apart: u32,
    dialect: Dialect,
}

impl Encoder {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, ..Self::default() }
    }

    #[inline]
    pub fn dialect(&self) -> &Dialect {
        &self.dialect
    }

    /// Call before the output is written: a line on its way cannot take more keys.
    #[inline]
    pub fn seal(&mut self) {
        self.open_get = None;
    }

    /// Appends the request, merged into the preceding get where possible.
    #[inline(always)]
    pub fn encode(&mut self, out: &mut Output, request: &Request) -> Expected {
        let open_get = self.open_get.take();
        let mut merged = false;
        let shape = if let Some(verb) = request.meta.verb {
            meta(out, request, verb)
        } else if !request.key.is_text() || self.would_silence(request) {
            in_meta_form(out, request)
        } else if matches!(request.command, Command::Get | Command::Gets) {
            let len = open_get
                .filter(|&(gets, len)| gets == request.wants_token && len < MOST_MERGED_BYTES)
                .map(|(_, len)| len);
            merged = len.is_some();
            if merged {
                out.unput(2);
                out.put(b" ");
            } else {
                out.put(if request.wants_token { b"gets " } else { b"get " });
            }
            request.key.put(out);
            out.put(b"\r\n");
            if self.gets_apart > 0 {
                self.gets_apart -= 1;
            } else if self.dialect.merged_gets {
                self.open_get =
                    Some((request.wants_token, len.unwrap_or(0) + request.key.len() + 1));
            }
            Shape::Values
        } else {
            classic(out, request, &self.dialect)
        };
        Expected { shape, merged, key: request.key.clone() }
    }

    /// memcached's proxy takes this key of a get for the option, and cannot be told from memcached.
    #[inline(always)]
    fn would_silence(&self, request: &Request) -> bool {
        *request.key == *b"noreply"
            && matches!(request.command, Command::Get | Command::Gets)
            && self.dialect.meta
    }

    /// Asks for the answer that ends a [`super::Decoder`]'s audit.
    pub fn end_audit(&mut self, out: &mut Output) {
        self.seal();
        // More errors are likely, and in a merged get each would fail other clients' keys too.
        self.gets_apart = GETS_APART;
        out.put(b"version\r\n");
    }

    pub fn flush_all(&mut self, out: &mut Output, delay: i32) -> Expected {
        self.seal();
        out.put(b"flush_all");
        if delay != 0 {
            out.put_field(b" ", delay);
        }
        out.put(b"\r\n");
        Expected { shape: Shape::Flushed, merged: false, key: Key::default() }
    }
}

#[cold]
fn in_meta_form(out: &mut Output, request: &Request) -> Shape {
    Encoder::default().encode(out, &request.clone().asking(b"")).shape
}

#[inline(never)]
fn classic(out: &mut Output, request: &Request, dialect: &Dialect) -> Shape {
    let command = request.command;
    if command.retrieves() {
        out.put_field(if request.wants_token { b"gats " } else { b"gat " }, request.ttl);
    } else {
        out.put(command.name().as_bytes());
    }
    out.put(b" ");
    out.put(&request.key);
    let shape = match command {
        Command::Get | Command::Gets | Command::Gat | Command::Gats => Shape::Values,
        Command::Incr | Command::Decr => {
            out.put_field(b" ", request.delta);
            Shape::Number
        }
        Command::Touch => {
            out.put_field(b" ", request.ttl);
            Shape::Touched
        }
        Command::Delete => {
            // As the last word, this key would silence the server.
            if *request.key == *b"noreply" {
                out.put(b" 0");
            }
            Shape::Deleted
        }
        _ => {
            out.put_field(b" ", request.flags);
            let is_refused = request.ttl < 0 && dialect.is_twemproxy;
            out.put_field(b" ", if is_refused { exptime::LONG_AGO } else { request.ttl });
            out.put_field(b" ", request.value.len());
            if command == Command::Cas {
                out.put_field(b" ", request.cas);
            }
            out.put(b"\r\n");
            out.put_value(&request.value);
            Shape::Stored
        }
    };
    out.put(b"\r\n");
    shape
}

#[inline(never)]
fn meta(out: &mut Output, request: &Request, verb: Verb) -> Shape {
    // Only the flags that the verb acts on, since older servers refuse what they do not know.
    let (name, acted_on) = match verb {
        Verb::Get => (b"mg ", const { bits(b"vfsctlhuCENRT") }),
        Verb::Set => (b"ms ", const { bits(b"csCEFINT") }),
        Verb::Delete => (b"md ", const { bits(b"xCEFIT") }),
        Verb::Arithmetic => (b"ma ", const { bits(b"ctvCDEJNT") }),
        Verb::Debug => (b"me ", 0),
    };
    out.put(name);
    let base64 = render::key(out, request, request.meta.has(b'b') && request.key.fits_base64());
    if verb == Verb::Set {
        out.put_field(b" ", request.value.len());
    }
    if base64 {
        // memcached 1.6.45 heeds the `b` of `me` only if another word follows.
        out.put(if verb == Verb::Debug { b" b b" } else { b" b" });
    }
    for &flag in request.meta.flags().iter().filter(|&&flag| acted_on & bit(flag) != 0) {
        out.put(&[b' ', flag]);
        match flag {
            b'C' => out.put_number(request.cas),
            b'D' => out.put_number(request.delta),
            b'E' => out.put_number(request.meta.new_cas),
            b'F' => out.put_number(request.flags),
            b'J' => out.put_number(request.meta.initial),
            b'N' => out.put_number(request.meta.vivify_ttl),
            b'R' => out.put_number(request.meta.recache_ttl),
            b'T' => out.put_number(request.ttl),
            _ => {}
        }
    }
    // The echo proves that the reply is for this request. A server may echo a key raw, line ends
    // and all, so one that is not text is stood for by its hash.
    if verb == Verb::Get && (!base64 || request.key.is_text()) {
        out.put(b" k");
    } else if verb == Verb::Get {
        out.put_field(b" O", request.key.hash());
    }
    out.put(match request.command {
        Command::Add => b" ME\r\n",
        Command::Replace => b" MR\r\n",
        Command::Append => b" MA\r\n",
        Command::Prepend => b" MP\r\n",
        Command::Decr => b" MD\r\n",
        _ => b"\r\n",
    });
    if verb == Verb::Set {
        out.put_value(&request.value);
        out.put(b"\r\n");
    }
    Shape::Meta(verb)
}
