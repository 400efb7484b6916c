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
    lacks_ttl: bool,
    has_token: bool,
    pub(super) sources: Vec<u64>,
    _charge: Charge,
}

impl Shared {
    pub fn of(found: &Reply, has_token: bool, sources: Vec<u64>) -> Option<Arc<Self>> {
        let (Reply { flags, cas, ttl, lacks_ttl, .. }, len) = (found.clone(), found.data().len());
        ((found.is_ok() || found.is_miss()) && !found.is_leased() && may_copy(len)).then(|| {
            let value = found.is_ok().then(|| found.data().into());
            Arc::new(Self {
                value,
                flags,
                cas,
                ttl,
                lacks_ttl,
                has_token,
                sources,
                _charge: Charge::new(len),
            })
        })
    }

    pub fn reply_to(&self, request: &Request) -> Option<Reply> {
        let Some(value) = &self.value else { return Some(Reply::miss()) };
        let lacks =
            (request.wants_token && !self.has_token) || (request.needs_ttl() && self.lacks_ttl);
        (!lacks && may_copy(value.len())).then(|| Reply {
            lacks_ttl: self.lacks_ttl,
            cas: self.cas,
            ttl: self.ttl,
            fetched: true,
            ..Reply::hit(Bytes::copy(value), self.flags)
        })
    }
}
