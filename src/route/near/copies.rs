//! How a near copy lies in an embedded store, and for how long it may be served.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::buffer::{Bytes, may_copy};
use crate::clock::Time;
use crate::protocol::{Key, MAX_KEY, Reply, Request};
use crate::route::changes::Changes;
use crate::store::{Item, Store};

/// A copy starts with four words: its moment, when it was asked for, when the item expires, and how
/// many sources it has. Those follow, a word each, and then the value.
const HEADER: usize = 4;
const WORD: usize = 8;
const NEVER: u64 = 0;
const UNKNOWN: u64 = u64::MAX;

/// The copies that one route keeps.
pub struct Copies {
    pub store: Arc<Store>,
    pub ttl: Duration,
}

/// How a reply came about.
pub struct Read {
    pub asked: Time,
    /// The same instant in [`Changes`].
    pub moment: u64,
    pub sources: Vec<u64>,
}

/// A copy that may be served.
pub struct Found {
    pub reply: Reply,
    sources: Bytes,
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks::<WORD>().0.iter().map(|word| u64::from_le_bytes(*word))
}

impl Found {
    pub fn sources(&self) -> impl Iterator<Item = u64> {
        words(&self.sources)
    }
}

/// A copy's key in the store. Equal keys under different `owner`s are different items.
pub fn name(owner: u64, key: &Key) -> Bytes {
    match WORD + key.len() <= MAX_KEY {
        true => Bytes::concat(&[&owner.to_le_bytes(), key]),
        false => Bytes::concat(&[&(!owner).to_le_bytes(), &Sha256::digest(&key[..])]),
    }
}

impl Copies {
    /// The copy, if it is younger than `ttl`, none of its sources has changed, and it holds all
    /// that the request asks for.
    pub fn get(
        &self,
        name: &[u8],
        request: &Request,
        changes: &Changes,
        now: Time,
    ) -> Option<Found> {
        self.find::<true>(name, request, changes, now)
    }

    /// The same, which counts as a use of the copy only if it `IS_READ`.
    pub fn find<const IS_READ: bool>(
        &self,
        name: &[u8],
        request: &Request,
        changes: &Changes,
        now: Time,
    ) -> Option<Found> {
        let mut entry = self.store.entry(name, now.seconds());
        let item = entry
            .item()
            .filter(|item| item.transient && (item.cas != 0 || !request.wants_token))?;
        let copy = may_copy(item.len).then(|| entry.copy_value(&item))?;
        let mut header = words(&copy);
        let (moment, asked, expires) = (header.next()?, Time(header.next()?), header.next()?);
        let start = (header.next()? as usize).checked_add(HEADER)?.checked_mul(WORD)?;
        let sources = (start <= item.len).then(|| copy.slice(HEADER * WORD..start))?;
        let left = (![NEVER, UNKNOWN].contains(&expires)).then(|| Time(expires).micros_since(now));
        // Servers count whole seconds, so the item may expire up to one sooner than they say.
        let may_have_expired = left.is_some_and(|micros| micros <= 1_000_000);
        if may_have_expired
            || self.ttl.is_zero()
            || now >= asked + self.ttl
            || (expires == UNKNOWN && request.needs_ttl())
            || changes.any_since(moment, words(&sources))
        {
            return None;
        }
        if IS_READ {
            entry.bump();
        }
        let reply = Reply {
            cas: item.cas,
            ttl: left.map(|micros| micros.div_ceil(1_000_000) as u32),
            lacks_ttl: expires == UNKNOWN,
            fetched: true,
            ..Reply::hit(copy.slice(start..item.len), item.flags)
        };
        Some(Found { reply, sources })
    }

    pub fn put(&self, name: &[u8], found: &Reply, read: &Read, now: Time) {
        let expires = match found.ttl {
            _ if found.lacks_ttl => UNKNOWN,
            Some(seconds) => (read.asked + Duration::from_secs(seconds.into())).0,
            None => NEVER,
        };
        let header = [read.moment, read.asked.0, expires, read.sources.len() as u64];
        let head =
            Vec::from_iter(header.iter().chain(&read.sources).flat_map(|it| it.to_le_bytes()));
        let end = read.asked + self.ttl;
        if now < end && self.store.fits(name.len(), head.len() + found.data().len()) {
            let item = Item {
                flags: found.flags,
                expires: end.seconds().saturating_add(1),
                cas: found.cas,
                last_access: now.seconds(),
                // Its times and its moment mean nothing to another process.
                transient: true,
                ..Item::default()
            };
            self.store.entry(name, now.seconds()).put(&item, &[&head, found.data()]);
        }
    }
}
