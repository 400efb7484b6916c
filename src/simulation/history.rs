//! What clients sent and saw.
//!
//! Every write has a number of its own, which its value and flags carry, so a read names the
//! writes that it saw. Text is a write's number and then `,N` for each append. A counter is a
//! write's number times [`UNIT`], and each `incr` adds its own number.

use std::fmt;

pub const UNIT: u64 = 1_000_000_000_000;
/// In the key of all that a `shadow` mirrors.
pub const MIRRORED: char = '~';

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Get,
    Gets,
    Gat,
    Touch,
    Set,
    Add,
    Replace,
    Cas,
    Append,
    Incr,
    Delete,
    /// `md` with `I`, after which the first `mg` wins the right to recompute the item.
    MarkStale,
    /// A delete of `namespace:*`.
    Drop,
    /// `flush_all`, whose key is `*`.
    Flush,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Protocol {
    #[default]
    Classic,
    Meta,
    Binary,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Outcome {
    /// No reply came, or none was asked for.
    #[default]
    Unknown,
    /// A hit, or a write that took effect.
    Done,
    /// A miss, or a write whose condition did not hold.
    Declined,
    /// An error, after which a write may or may not have taken effect.
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Operation {
    /// Rises in the order that one connection sends.
    pub id: u64,
    pub connection: u64,
    /// A proxy that restarts gets a new number.
    pub proxy: usize,
    pub is_after_restart: bool,
    pub kind: Kind,
    pub protocol: Protocol,
    pub quiet: bool,
    pub key: String,
    pub ttl: u64,
    /// How many bytes follow the number, in the value that was written or read.
    pub padding: usize,
    /// On a count that all clients share.
    pub sent: u64,
    pub answered: u64,
    /// The first and the last edition of the script that may have routed it.
    pub editions: (usize, usize),
    /// No fault was under way, and none had left anything to catch up on.
    pub is_calm: bool,
    pub outcome: Outcome,
    /// What a read or an `incr` returned, less its padding. For a `cas`, what its token came with.
    pub value: Option<String>,
    pub token: Option<u64>,
    /// The meta flag `W` or `Z`.
    pub mark: Option<char>,
}

/// What the routes that a key passes promise and bend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// A command may fail, and an item go missing, with no fault: `limit`, `reject`, `miss`.
    pub refuses: bool,
    /// An item may go missing with no fault, since one copy's server is where another invalidates.
    pub forgets: bool,
    /// Items are copied or named by records on the servers, which another proxy could race with.
    pub copies: bool,
    /// A `warm` copies to a server that its source also reads, so a copy can pass for the original.
    pub copies_into_source: bool,
    /// Items lie in an embedded pool, which no other proxy sees.
    pub is_local: bool,
    /// The milliseconds that `near` and `namespace` add to the second between proxies.
    pub lag: u64,
    pub is_chunked: bool,
    pub has_namespace: bool,
    /// Each edition of the script keeps the key in a new place.
    pub moves: bool,
    /// Every path has a `namespace` that a drop reaches.
    pub drops: bool,
    pub takes_long_keys: bool,
    /// How many times servers have stored a `set` when it is acknowledged.
    pub min_writes: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Key {
    pub name: String,
    /// Several proxies serve it.
    pub is_shared: bool,
    pub takes_large_values: bool,
    pub traits: Traits,
}

pub fn is_counter(key: &str) -> bool {
    key.contains(":n")
}

/// The writes that a value is made of.
pub fn parts(key: &str, value: &str) -> Option<Vec<u64>> {
    match is_counter(key) {
        true => Some(vec![value.parse::<u64>().ok()? / UNIT]),
        false => value.split(',').map(|part| part.parse().ok()).collect(),
    }
}

/// The number of a client's command that is not safe to repeat, from what a server was sent.
pub fn unrepeatable(line: &str, data: &[u8]) -> Option<u64> {
    let words = Vec::from_iter(line.split(' '));
    let flag = |name: &str| words.iter().skip(2).find_map(|word| word.strip_prefix(name));
    // A client's add has an absolute expiry, which tells it from a route's copy of its value.
    let absolute = |ttl: Option<&str>| ttl.is_some_and(|ttl| ttl.len() == 10);
    let appended = || str::from_utf8(data).ok()?.strip_prefix(',');
    let number = match words[0] {
        "incr" | "cas" => words.get(2).copied(),
        "ma" => flag("D"),
        "append" => appended(),
        "add" if absolute(words.get(3).copied()) => Some(words[2]),
        "ms" if flag("MA").is_some() => appended(),
        "ms" if flag("C").is_some() || (flag("ME").is_some() && absolute(flag("T"))) => flag("F"),
        _ => None,
    };
    number?.parse().ok().filter(|_| !line.contains(MIRRORED) && !line.contains(" shuntly:b1:"))
}

impl Kind {
    pub fn retrieves(self) -> bool {
        matches!(self, Self::Get | Self::Gets | Self::Gat)
    }

    /// Whether it brings a whole new value.
    pub fn stores(self) -> bool {
        matches!(self, Self::Set | Self::Add | Self::Replace | Self::Cas)
    }

    pub fn removes(self) -> bool {
        matches!(self, Self::Delete | Self::Drop | Self::Flush)
    }
}

impl Operation {
    /// Whether it must take effect first, if at all. A write that failed is no exception.
    pub fn precedes(&self, other: &Self) -> bool {
        self.answered < other.sent || (self.connection == other.connection && self.id < other.id)
    }

    pub fn is_done(&self) -> bool {
        self.outcome == Outcome::Done
    }

    pub fn covers(&self, key: &str) -> bool {
        self.key.strip_suffix('*').map_or(self.key == key, |start| key.starts_with(start))
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, proxy, connection, protocol, kind, key, sent, outcome, .. } = self;
        let quiet = if self.quiet { "quiet " } else { "" };
        write!(f, "#{id} proxy {proxy} client {connection} {quiet}{protocol:?} {kind:?} ")?;
        write!(f, "{key:.24} sent {sent} answered {}: {outcome:?}", self.answered)?;
        self.value.iter().try_for_each(|value| write!(f, " {value}"))?;
        self.token.iter().try_for_each(|token| write!(f, " token {token}"))?;
        self.mark.iter().try_for_each(|mark| write!(f, " {mark}"))?;
        let mut sizes = [("padding", self.padding as u64), ("ttl", self.ttl)].into_iter();
        sizes.try_for_each(|(name, it)| if it > 0 { write!(f, " {name} {it}") } else { Ok(()) })
    }
}
