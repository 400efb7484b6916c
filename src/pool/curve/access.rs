//! What one exchange with a server means to a cache of another size.

use crate::clock::Clock;
use crate::protocol::{Command, Reply, Request, Status, Verb, exptime};

/// The TTL of an item that never expires, or whose TTL is not known.
pub const FOR_EVER: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The real pool had the item, or not.
    Read {
        hit: bool,
    },
    Store,
    /// `append` or `prepend`.
    Grow,
    /// `touch`, `incr` or `decr`.
    Use,
    Delete,
    Nothing,
}

pub struct Access {
    pub kind: Kind,
    pub place: u32,
    /// Stands for one key on one server.
    pub id: u32,
    /// Bytes of key and value, or 0 if the exchange does not tell. For `Grow`, the bytes added.
    pub len: usize,
    /// Seconds to live from now, if it sets them.
    pub ttl: Option<u32>,
    pub now: u32,
}

impl Access {
    pub fn of(request: &Request, reply: &Reply, server: u64, clock: &Clock) -> Self {
        let (command, key) = (request.command, &request.key);
        let found = reply.size.map(|it| it as usize).or(reply.value.as_ref().map(|_| reply.len()));
        let (kind, len) = match (command, reply.status) {
            _ if request.meta.verb == Some(Verb::Debug) => (Kind::Nothing, 0),
            (_, Status::Ok | Status::Miss) if command.retrieves() => {
                (Kind::Read { hit: reply.is_ok() }, found.map_or(0, |len| key.len() + len))
            }
            // These leave the item there, marked as stale or empty.
            (Command::Delete, _) if request.meta.has_any(b"Ix") => (Kind::Nothing, 0),
            (Command::Delete, Status::Ok | Status::Miss) => (Kind::Delete, 0),
            (Command::Append | Command::Prepend, Status::Ok) => (Kind::Grow, request.value.len()),
            (_, Status::Ok) if command.stores() => (Kind::Store, key.len() + request.value.len()),
            (_, Status::Ok) => (Kind::Use, 0),
            _ if request.supersedes() => (Kind::Delete, 0),
            _ => (Kind::Nothing, 0),
        };
        let ttl = (kind == Kind::Store || command.touches())
            .then(|| exptime::remaining(request.ttl, || clock.unix_seconds()).unwrap_or(FOR_EVER));
        let (place, id) = (super::place(key), (key.hash() ^ server) as u32);
        Self { kind, place, id, len, ttl, now: clock.now().seconds() }
    }
}
