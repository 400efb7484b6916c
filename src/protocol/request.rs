//! One command on one key, whichever protocol it came in.

use super::{Key, Meta, Reply, Status, Verb};
use crate::buffer::Bytes;

/// The classic commands. A meta or binary command goes by its classic twin.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Command {
    #[default]
    Get,
    Gets,
    Gat,
    Gats,
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Cas,
    Incr,
    Decr,
    Touch,
    Delete,
}

use Command::*;

impl Command {
    pub const ALL: [Self; 14] =
        [Get, Gets, Gat, Gats, Set, Add, Replace, Append, Prepend, Cas, Incr, Decr, Touch, Delete];

    pub fn name(self) -> &'static str {
        const NAMES: [&str; 14] = [
            "get", "gets", "gat", "gats", "set", "add", "replace", "append", "prepend", "cas",
            "incr", "decr", "touch", "delete",
        ];
        NAMES[self as usize]
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|command| command.name().as_bytes() == name)
    }

    /// The class by which `route.command` knows it.
    pub fn class(self) -> &'static str {
        match self {
            Delete => "delete",
            _ if self.retrieves() => "read",
            _ => "write",
        }
    }

    #[inline]
    pub fn retrieves(self) -> bool {
        matches!(self, Get | Gets | Gat | Gats)
    }

    #[inline]
    pub fn stores(self) -> bool {
        matches!(self, Set | Add | Replace | Append | Prepend | Cas)
    }

    #[inline]
    pub fn touches(self) -> bool {
        matches!(self, Gat | Gats | Touch)
    }
}

/// What a command does to an item, which decides how it may be copied and retried.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Read,
    /// Leaves the same item behind however often it runs: `set`, `delete`, `touch`, `gat`.
    Overwrite,
    /// Depends on what is there, so one server decides it, once.
    Conditional,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub command: Command,
    pub key: Key,
    pub value: Bytes,
    pub flags: u32,
    /// In memcached's own form; see [`super::exptime`].
    pub ttl: i32,
    /// The token to compare with, for `cas` and the meta flag `C`.
    pub cas: u64,
    pub delta: u64,
    /// The reply must carry a CAS token.
    pub wants_token: bool,
    /// A route has added its token, or made a `touch` a `gat`, and would rather do without than fail.
    pub is_optional: bool,
    pub meta: Meta,
}

impl Request {
    #[inline(always)]
    pub fn new(command: Command, key: Key) -> Self {
        Self { command, key, wants_token: matches!(command, Gets | Gats), ..Self::default() }
    }

    pub fn store(command: Command, key: Key, value: Bytes, flags: u32, ttl: i32) -> Self {
        Self { value, flags, ttl, ..Self::new(command, key) }
    }

    /// A meta get with the given flags, none of which takes an argument.
    pub fn meta_get(key: Key, flags: &[u8]) -> Self {
        let mut request = Self::new(Get, key);
        (request.meta.verb, request.meta.by_proxy) = (Some(Verb::Get), true);
        request.asking(flags)
    }

    pub fn with_key(&self, key: Key) -> Self {
        Self { key, ..self.clone() }
    }

    /// The same command in meta form, with `flags` added.
    pub fn asking(mut self, flags: &[u8]) -> Self {
        if self.meta.verb.is_none() {
            self.meta = Meta::twin_of(&self);
        }
        flags.iter().for_each(|&flag| self.meta.add(flag));
        self.wants_token |= flags.contains(&b'c');
        self
    }

    pub fn unless_lacking(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// The request without what the proxy has added to it, for a server that lacks that.
    pub fn simpler(&self) -> Option<Self> {
        let classic = || Self { meta: Meta::default(), cas: 0, ..self.clone() };
        match self.meta.verb.filter(|_| self.meta.by_proxy)? {
            Verb::Get => self.key.is_text().then(classic),
            _ if !self.is_optional || !self.meta.has(b'C') => None,
            _ if self.meta.has(b'I') => Some(classic().asking(b"I")),
            _ => Some(classic()),
        }
    }

    /// Whether its client would hear of the flag `W`, which grants the right to recompute an item.
    #[inline]
    pub fn can_win(&self) -> bool {
        self.meta.verb == Some(Verb::Get) && !self.meta.by_proxy
    }

    /// Whether its client asks for the item's TTL.
    pub fn needs_ttl(&self) -> bool {
        self.meta.has(b't') && !self.meta.by_proxy
    }

    #[inline]
    pub fn effect(&self) -> Effect {
        match self.command {
            Get | Gets | Gat | Gats | Touch if self.meta.has_any(b"NR") => Effect::Conditional,
            Get | Gets => Effect::Read,
            Delete if self.meta.has_any(b"CIx") => Effect::Conditional,
            Set | Delete | Gat | Gats | Touch => Effect::Overwrite,
            _ => Effect::Conditional,
        }
    }

    #[inline]
    pub fn is_read(&self) -> bool {
        self.effect() == Effect::Read
    }

    /// A read of the item itself, as opposed to the debugging line of `me`.
    pub fn is_lookup(&self) -> bool {
        self.is_read() && self.meta.verb != Some(Verb::Debug)
    }

    /// Whether sending it a second time is harmless.
    #[inline]
    pub fn is_repeatable(&self) -> bool {
        self.effect() != Effect::Conditional
    }

    pub fn counts(&self) -> bool {
        matches!(self.command, Incr | Decr)
    }

    /// Whether it is the `delete name:*` that drops a namespace.
    #[inline]
    pub fn is_drop(&self) -> bool {
        self.command == Delete && self.key.last() == Some(&b'*')
    }

    /// Whether a server that missed it must not keep the item.
    pub fn supersedes(&self) -> bool {
        matches!(self.command, Set | Replace | Delete) && !self.meta.has(b'C')
    }

    /// Whether, given the deciding server's reply, other copies of the item are now out of date.
    pub fn outdates(&self, reply: &Reply) -> bool {
        match (reply.status, self.command) {
            (Status::Failed | Status::Exists, _) | (Status::NotStored, Add) => false,
            (Status::Error, command) => command.stores(),
            (_, Get | Gets) => reply.won && !self.is_read(),
            _ => true,
        }
    }
}
