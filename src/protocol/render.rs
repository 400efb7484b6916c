//! Writes replies to a client in the form that it asked in.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{Command, Form, Reply, Request, Status, Style, Verb, binary};
use crate::buffer::Output;

/// Carries what the earlier keys of a get came to.
#[derive(Default)]
pub struct Renderer {
    answered: bool,
}

impl Renderer {
    /// `read_errors_miss` turns a failed read into a miss.
    #[inline]
    pub fn render(
        &mut self,
        out: &mut Output,
        request: &Request,
        form: Form,
        reply: &Reply,
        read_errors_miss: bool,
    ) {
        let substitute;
        let quiet_get = form.quiet && request.command.retrieves();
        let reply = if let Some((_, refusal)) = form.refusal {
            substitute = Reply::error(refusal.line());
            &substitute
        } else if reply.is_failed()
            && !request.key.is_empty()
            && (quiet_get || (read_errors_miss && request.command.retrieves()))
        {
            substitute = Reply::miss();
            &substitute
        } else {
            reply
        };
        match (form.style, reply.status) {
            (Style::Key { last }, _) => self.key(out, request, reply, last),
            (Style::Binary { opcode, opaque }, _) => {
                binary::render(out, request, reply, opcode, opaque, form.quiet)
            }
            (Style::Classic, _) if form.quiet => {}
            (_, Status::Error | Status::Failed) => error(out, reply),
            (_, Status::Text) => out.put(reply.data()),
            (Style::Classic, _) => classic(out, request.command, reply),
            (Style::Meta, _) => meta(out, request, reply, form.quiet),
        }
    }

    /// Whether earlier keys of a get have been answered and its `END` is still to come.
    pub fn is_mid_get(&self) -> bool {
        self.answered
    }

    #[inline(always)]
    pub fn value_line(out: &mut Output, request: &Request, flags: u32, len: usize, cas: u64) {
        out.put(b"VALUE ");
        request.key.put(out);
        if flags == 0 {
            out.put(b" 0 ");
        } else {
            out.put_field(b" ", flags);
            out.put(b" ");
        }
        out.put_number(len);
        if request.wants_token {
            out.put_field(b" ", cas);
        }
        out.put(b"\r\n");
    }

    #[inline]
    fn key(&mut self, out: &mut Output, request: &Request, reply: &Reply, last: bool) {
        if reply.is_ok() {
            Self::value_line(out, request, reply.flags, reply.len(), reply.cas);
            data_block(out, reply);
        }
        self.answered |= reply.is_ok() || reply.is_miss();
        if last {
            // Clients throw away the hits that precede an error line, so it must stand alone.
            match std::mem::take(&mut self.answered) {
                true => out.put(b"END\r\n"),
                false => error(out, reply),
            }
        }
    }
}

#[inline(always)]
fn data_block(out: &mut Output, reply: &Reply) {
    reply.value.iter().for_each(|value| out.put_value(value));
    out.put(b"\r\n");
}

#[cold]
fn error(out: &mut Output, reply: &Reply) {
    if reply.status != Status::Error {
        out.put(b"SERVER_ERROR ");
    }
    out.put(reply.message());
    out.put(b"\r\n");
}

#[inline]
fn classic(out: &mut Output, command: Command, reply: &Reply) {
    out.put(match (reply.status, command) {
        (Status::Ok, Command::Incr | Command::Decr) => reply.data(),
        (Status::Ok, Command::Delete) => b"DELETED",
        (Status::Ok, Command::Touch) => b"TOUCHED",
        (Status::Ok, _) => b"STORED",
        (Status::Exists, _) => b"EXISTS",
        (Status::NotStored, _) => b"NOT_STORED",
        _ => b"NOT_FOUND",
    });
    out.put(b"\r\n");
}

#[inline(never)]
fn meta(out: &mut Output, request: &Request, reply: &Reply, quiet: bool) {
    let Some(verb) = request.meta.verb else { return };
    let lookup = matches!(verb, Verb::Get | Verb::Debug);
    if quiet && (if lookup { reply.is_miss() } else { reply.is_ok() }) {
        return;
    }
    if verb == Verb::Debug && reply.is_ok() {
        out.put(b"ME ");
        key(out, request, reply.base64_key);
        out.put(b" ");
        out.put(reply.data());
        return out.put(b"\r\n");
    }
    let returns_value = matches!(verb, Verb::Get | Verb::Arithmetic) && request.meta.has(b'v');
    let with_value = returns_value && reply.is_ok() && reply.value.is_some();
    match reply.status {
        Status::Ok if with_value => out.put_field(b"VA ", reply.len()),
        Status::Ok => out.put(b"HD"),
        Status::Exists => out.put(b"EX"),
        Status::NotStored => out.put(b"NS"),
        _ => out.put(if lookup { b"EN" } else { b"NF" }),
    }
    request.meta.flags().iter().for_each(|&flag| meta_flag(out, verb, flag, request, reply));
    for (set, flag) in [(reply.already_won, b" Z"), (reply.stale, b" X"), (reply.won, b" W")] {
        if set {
            out.put(flag);
        }
    }
    out.put(b"\r\n");
    if with_value {
        data_block(out, reply);
    }
}

#[inline]
fn meta_flag(out: &mut Output, verb: Verb, flag: u8, request: &Request, reply: &Reply) {
    let hit = verb == Verb::Get && reply.is_ok();
    let counted = verb == Verb::Arithmetic && reply.is_ok();
    match flag {
        b'O' => {
            out.put(b" O");
            out.put(&request.meta.opaque);
        }
        b'k' => {
            out.put(b" k");
            if key(out, request, if hit { reply.base64_key } else { request.meta.has(b'b') }) {
                out.put(b" b");
            }
        }
        b'c' if hit || counted || verb == Verb::Set => out.put_field(b" c", reply.cas),
        b't' if hit || counted => out.put_field(b" t", reply.ttl.map_or(-1, i64::from)),
        b's' if hit => out.put_field(b" s", reply.size.unwrap_or(reply.len() as u32)),
        b's' if verb == Verb::Set => {
            // Older servers do not report the size, which is known here unless values were joined.
            let joined = matches!(request.command, Command::Append | Command::Prepend);
            let sent = (!joined || !reply.is_ok()).then_some(request.value.len() as u32);
            sent.or(reply.size).into_iter().for_each(|size| out.put_field(b" s", size));
        }
        b'f' if hit => out.put_field(b" f", reply.flags),
        b'l' if hit => out.put_field(b" l", reply.idle_seconds),
        b'h' if hit => out.put_field(b" h", u8::from(reply.fetched)),
        _ => {}
    }
}

/// Writes the key, in base64 if asked or if it must be, and returns whether it did so.
pub(super) fn key(out: &mut Output, request: &Request, base64: bool) -> bool {
    let encode = base64 || !request.key.is_text();
    if encode {
        let mut text = [0; 64];
        for group in request.key.chunks(text.len() / 4 * 3) {
            let len = BASE64_STANDARD.encode_slice(group, &mut text).unwrap_or_default();
            out.put(&text[..len]);
        }
    } else {
        out.put(&request.key);
    }
    encode
}
