//! Names for servers and for the items on them, which can be stored and sent to another proxy.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

/// A server's identity: the XXH3 hash of its address, and so the same in every proxy and release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServerId(pub u64);

impl ServerId {
    /// Takes the address as metrics show it.
    pub fn of(address: &str) -> Self {
        Self(xxh3_64(address.as_bytes()))
    }
}

/// Where an item lies: a server, and the key that it has there.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    pub server: ServerId,
    pub key: Arc<[u8]>,
}

impl Location {
    pub fn is(&self, server: ServerId, key: &[u8]) -> bool {
        self.server == server && *self.key == *key
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identities_never_change() {
        let ids = ["10.0.0.1:11211", "cache.example:11211", "embedded:local"].map(ServerId::of);
        assert_eq!(ids.map(|id| id.0), [0x7b970a299cc65f88, 0x9b08672ea00b8bfc, 0xa17c6413f74b6ce]);
    }
}
