//! What the leader of a fill hands to the reads that waited for it.

use std::sync::Arc;

use crate::buffer::{Bytes, Charge, may_copy};
use crate::protocol::{Reply, Request};

/// A reply in a form that can cross threads.
pub struct Shared {
    value: Option<Vec<u8>>,
    flags: u32,
    cas: u64,
    ttl: Option<u32>,
    has_token: bool,
    _charge: Charge,
}

impl Shared {
    pub fn of(found: &Reply, has_token: bool) -> Option<Arc<Self>> {
        let (Reply { flags, cas, ttl, .. }, len) = (found.clone(), found.data().len());
        ((found.is_ok() || found.is_miss()) && !found.is_leased() && may_copy(len)).then(|| {
            let (value, mut charge) =
                (found.is_ok().then(|| found.data().into()), Charge::default());
            charge.set(len);
            Arc::new(Self { value, flags, cas, ttl, has_token, _charge: charge })
        })
    }

    pub fn reply_to(&self, request: &Request) -> Option<Reply> {
        let Some(value) = &self.value else { return Some(Reply::miss()) };
        ((self.has_token || !request.wants_token) && may_copy(value.len())).then(|| Reply {
            cas: self.cas,
            ttl: self.ttl,
            fetched: true,
            ..Reply::hit(Bytes::copy(value), self.flags)
        })
    }
}
