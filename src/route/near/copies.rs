//! How a near copy lies in an embedded store, and for how long it may be served.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::buffer::{Bytes, may_copy};
use crate::clock::Time;
use crate::protocol::{Key, MAX_KEY, Reply, Request};
use crate::store::{Item, Store};

/// A copy starts with three words: its stamp, when it was asked for, and when the item expires.
const HEADER: usize = 24;

/// The copies that one `near` route keeps.
#[derive(Clone)]
pub struct Copies {
    pub store: Arc<Store>,
    /// Keeps apart routes that share a store but not their servers.
    pub identity: u64,
}

impl Copies {
    pub(super) fn name(&self, key: &Key) -> Bytes {
        let identity = self.identity.to_le_bytes();
        match identity.len() + key.len() <= MAX_KEY {
            true => Bytes::concat(&[&identity, key]),
            false => Bytes::concat(&[&(!self.identity).to_le_bytes(), &Sha256::digest(&key[..])]),
        }
    }

    /// The copy, if it bears the stamp and is younger than `ttl`, whichever route kept it.
    pub(super) fn get(
        &self,
        request: &Request,
        stamp: u64,
        ttl: Duration,
        now: Time,
    ) -> Option<Reply> {
        let name = self.name(&request.key);
        let mut entry = self.store.entry(&name, now.seconds());
        let item = entry.item().filter(|item| item.cas != 0 || !request.wants_token)?;
        let copy = may_copy(item.len).then(|| entry.copy_value(&item))?;
        let word = |at: usize| Some(u64::from_le_bytes(*copy.get(at * 8..)?.first_chunk()?));
        let (stamped, asked, expires) = (word(0)?, Time(word(1)?), Time(word(2)?));
        let left = (expires.0 != 0).then(|| expires.micros_since(now));
        // Servers count whole seconds, so the item may expire up to one sooner than they say.
        let may_have_expired = left.is_some_and(|micros| micros <= 1_000_000);
        if stamped != stamp || may_have_expired || ttl.is_zero() || now >= asked + ttl {
            return None;
        }
        entry.bump();
        Some(Reply {
            cas: item.cas,
            ttl: left.map(|micros| micros.div_ceil(1_000_000) as u32),
            fetched: true,
            ..Reply::hit(copy.slice(HEADER..item.len), item.flags)
        })
    }

    /// Keeps what a read that began at `asked` found.
    pub(super) fn put(&self, key: &Key, found: &Reply, stamp: u64, ttl: Duration, asked: Time) {
        let (name, now) = (self.name(key), Time::now());
        if now < asked + ttl && self.store.fits(name.len(), HEADER + found.data().len()) {
            let item = Item {
                flags: found.flags,
                expires: (asked + ttl).seconds().saturating_add(1),
                cas: found.cas,
                last_access: now.seconds(),
                ..Item::default()
            };
            let expires = found.ttl.map(|seconds| asked + Duration::from_secs(seconds.into()));
            let header = [stamp, asked.0, expires.unwrap_or_default().0].map(u64::to_le_bytes);
            let mut entry = self.store.entry(&name, now.seconds());
            entry.put(&item, &[header.as_flattened(), found.data()]);
        }
    }

    pub(super) fn remove(&self, key: &Key) {
        self.store.entry(&self.name(key), Time::now().seconds()).remove();
    }
}
