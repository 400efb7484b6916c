//! Requests and replies as Lua sees them.

use mlua::{Error, Lua, LuaString, Result, Table, Value};

use crate::buffer::{self, Bytes};
use crate::logging::printable;
use crate::meter::Outcome;
use crate::protocol::{Command, Key, Reply, Request, Status, Verb};
use crate::route::Origin;
use crate::route::digest::MAX_LONG_KEY;
use crate::units::suggest;

const REQUEST_FIELDS: [&str; 8] =
    ["command", "class", "key", "value", "flags", "ttl", "delta", "listener"];
pub const REPLY_FIELDS: [&str; 7] =
    ["status", "ok", "failed", "value", "flags", "token", "message"];

fn unknown(name: &[u8], known: &[&str]) -> Error {
    let name = printable(&name[..name.len().min(100)]);
    Error::runtime(format!("there is no field `{name}`; {}", suggest(&name, known.iter().copied())))
}

pub fn request_field(lua: &Lua, request: &Request, origin: &Origin, name: &[u8]) -> Result<Value> {
    let command = request.command;
    match name {
        b"command" => lua.pack(command.name()),
        b"class" => lua.pack(command.class()),
        b"key" => lua.pack(lua.create_string(&request.key[..])?),
        b"value" => {
            lua.pack(command.stores().then(|| lua.create_string(&request.value[..])).transpose()?)
        }
        b"flags" => lua.pack(command.stores().then_some(request.flags)),
        b"ttl" => lua.pack((command.stores() || command.touches()).then_some(request.ttl)),
        b"delta" => lua.pack(request.counts().then_some(request.delta)),
        b"listener" => lua.pack(&*origin.listener),
        _ => Err(unknown(name, &REQUEST_FIELDS)),
    }
}

pub fn reply_field(lua: &Lua, outcome: Outcome, reply: &Reply, name: &[u8]) -> Result<Value> {
    let string =
        |bytes: Option<&[u8]>| lua.pack(bytes.map(|bytes| lua.create_string(bytes)).transpose()?);
    match name {
        b"status" => lua.pack(Outcome::ALL[outcome as usize].1),
        b"ok" => lua.pack(reply.is_ok()),
        b"failed" => lua.pack(reply.is_failed()),
        b"value" => string(reply.value.as_deref().filter(|_| reply.is_ok())),
        b"flags" => lua.pack((outcome == Outcome::Hit).then_some(reply.flags)),
        b"token" => lua.pack((reply.cas != 0).then_some(reply.cas as i64)),
        b"message" => string((outcome == Outcome::Error).then(|| reply.message())),
        _ => Err(unknown(name, &REPLY_FIELDS)),
    }
}

pub fn bytes(text: &LuaString) -> Result<Bytes> {
    let text = text.as_bytes();
    match buffer::may_overdraw(text.len()) {
        true => Ok(Bytes::copy(&text)),
        false => Err(Error::runtime("out of buffer memory")),
    }
}

/// A copy of the request with the fields that the table names.
pub fn derive(request: &Request, changes: &Table) -> Result<Request> {
    let mut derived = request.clone();
    if let Some(name) = changes.raw_get::<Option<LuaString>>("command")? {
        let known = Command::ALL.map(Command::name);
        let command =
            Command::named(&name.as_bytes()).ok_or_else(|| unknown(&name.as_bytes(), &known))?;
        if command != request.command {
            derived =
                Request::store(command, derived.key, derived.value, request.flags, request.ttl);
            derived.delta = 1;
        }
    }
    for pair in changes.pairs::<LuaString, Value>() {
        let name = pair?.0;
        let mut flag = None;
        match &*name.as_bytes() {
            b"command" => {}
            b"key" => match changes.raw_get::<LuaString>(&name)?.as_bytes() {
                key if (1..=MAX_LONG_KEY).contains(&key.len()) => derived.key = Key::new(&key),
                _ => return Err(Error::runtime(format!("a key has 1 to {MAX_LONG_KEY} bytes"))),
            },
            b"value" => derived.value = bytes(&changes.raw_get(&name)?)?,
            b"flags" => (derived.flags, flag) = (changes.raw_get(&name)?, Some(b'F')),
            b"ttl" => (derived.ttl, flag) = (changes.raw_get(&name)?, Some(b'T')),
            b"delta" => (derived.delta, flag) = (changes.raw_get(&name)?, Some(b'D')),
            b"token" => derived.cas = changes.raw_get::<i64>(&name)? as u64,
            name => {
                return Err(unknown(
                    name,
                    &["command", "key", "value", "flags", "ttl", "delta", "token"],
                ));
            }
        }
        // A meta command sends only the fields that it has flags for.
        if matches!(derived.meta.verb, Some(Verb::Set | Verb::Arithmetic)) {
            flag.into_iter().for_each(|flag| derived.meta.add(flag));
        }
    }
    Ok(derived)
}

/// Whether the protocol can give this reply to this request.
pub fn answers(request: &Request, reply: &Reply) -> bool {
    let classic = request.meta.verb.is_none();
    match reply.status {
        Status::Ok if request.command.retrieves() => {
            reply.value.is_some() || !(classic || request.meta.has(b'v')) || request.meta.has(b'C')
        }
        Status::Ok if request.counts() && (classic || request.meta.has(b'v')) => {
            crate::protocol::unsigned::<u64>(reply.data()).is_some()
        }
        Status::NotStored => request.command.stores(),
        Status::Exists => request.command == Command::Cas || request.meta.has(b'C'),
        _ => request.meta.verb != Some(Verb::Debug) || !reply.data().contains(&b'\n'),
    }
}
