//! A server's missed-write log: the keys that must be deleted there before it serves them.
//!
//! An entry also names the stand-ins that took the write instead. They are cleaned when the entry
//! is settled, which comes before any later write to the key reaches this server.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::Health;

/// Where an item lies: a server, and the key that it has there.
#[derive(Clone)]
pub struct Location {
    pub server: Weak<Health>,
    pub key: Arc<[u8]>,
}

struct Entry {
    /// Tells a delete that was sent before the latest miss from one sent after it.
    version: u64,
    holders: Vec<Location>,
}

/// Bounds an entry when a script scatters one key over many servers or names.
const MOST_HOLDERS: usize = 64;

#[derive(Default)]
pub struct Log {
    entries: HashMap<Arc<[u8]>, Entry>,
    versions: u64,
    /// Keys that a request is waiting on, to be settled first.
    urgent: Vec<Arc<[u8]>>,
    /// Keys still to be tried in this pass over the entries.
    pass: Vec<Arc<[u8]>>,
}

impl Log {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.entries.contains_key(key)
    }

    /// Records a miss, unless the log is full.
    pub fn add(&mut self, key: &[u8], holders: &[Location], limit: usize) -> bool {
        if self.len() >= limit && !self.contains(key) {
            return false;
        }
        self.versions += 1;
        let entry = self.entries.entry(key.into()).or_insert(Entry { version: 0, holders: vec![] });
        entry.version = self.versions;
        for holder in holders {
            let same =
                |known: &Location| known.server.ptr_eq(&holder.server) && known.key == holder.key;
            if !entry.holders.iter().any(same) && entry.holders.len() < MOST_HOLDERS {
                entry.holders.push(holder.clone());
            }
        }
        true
    }

    pub fn hurry(&mut self, key: &[u8]) {
        if let Some((key, _)) = self.entries.get_key_value(key) {
            self.urgent.push(key.clone());
        }
    }

    pub fn start_pass(&mut self) {
        self.pass = self.entries.keys().cloned().collect();
    }

    /// The next keys to delete, with their versions. Empty when the pass is over.
    pub fn next_batch(
        &mut self,
        most: usize,
        skip: impl Fn(&[u8]) -> bool,
    ) -> Vec<(Arc<[u8]>, u64)> {
        let mut batch: Vec<(Arc<[u8]>, u64)> = Vec::new();
        while batch.len() < most
            && let Some(key) = self.urgent.pop().or_else(|| self.pass.pop())
        {
            let version = self.entries.get(&key).filter(|_| !skip(&key)).map(|entry| entry.version);
            batch.extend(version.map(|version| (key, version)));
        }
        // A second delete of one key could land after the write that the first let through.
        batch.sort_unstable_by_key(|(_, version)| *version);
        batch.dedup_by_key(|(_, version)| *version);
        batch
    }

    pub fn take_holders(&mut self, key: &[u8]) -> Vec<Location> {
        self.entries
            .get_mut(key)
            .map(|entry| std::mem::take(&mut entry.holders))
            .unwrap_or_default()
    }

    pub fn take_all_holders(&mut self) -> Vec<Location> {
        self.entries.values_mut().flat_map(|entry| std::mem::take(&mut entry.holders)).collect()
    }

    /// Forgets a key that has been deleted, unless it was missed again meanwhile.
    pub fn settle(&mut self, key: &[u8], version: u64) {
        if self.entries.get(key).is_some_and(|entry| entry.version == version) {
            self.entries.remove(key);
        }
        if self.entries.is_empty() {
            *self = Self { versions: self.versions, ..Self::default() };
        }
    }
}
