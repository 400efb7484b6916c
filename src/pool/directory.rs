//! Finds a proxy's servers by their identity.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Health, Location, ServerId};

/// An address has several entries, oldest first, if it left the config and came back while
/// requests still ran on the old one.
#[derive(Default)]
pub struct Directory(Mutex<BTreeMap<ServerId, Vec<Weak<Health>>>>);

impl Directory {
    /// `None` once the server has left every pool and its last request has ended.
    pub fn find(&self, id: ServerId) -> Option<Arc<Health>> {
        self.0.lock().get(&id)?.iter().rev().find_map(Weak::upgrade)
    }

    /// Makes the stand-ins owe their copies, so that they give them up.
    pub fn release(&self, stand_ins: impl IntoIterator<Item = Location>) {
        for stand_in in stand_ins {
            self.find(stand_in.server).inspect(|server| server.missed(&stand_in.key, &[]));
        }
    }

    pub(super) fn add(&self, health: &Arc<Health>) {
        self.0.lock().entry(health.id).or_default().push(Arc::downgrade(health));
    }

    /// Forgets the entries for this identity that are gone.
    pub(super) fn prune(&self, id: ServerId) {
        let mut servers = self.0.lock();
        let entries = servers.entry(id).or_default();
        entries.retain(|health| health.strong_count() > 0);
        if entries.is_empty() {
            servers.remove(&id);
        }
    }
}
