//! The stand-ins of a log's entries.
//!
//! Most entries have the same few servers, and a stand-in's key is the entry's own or that with
//! another front. So each set of stand-ins is kept once, and an entry has only its number.

use std::collections::BTreeMap;

use super::key::LoggedKey;
use crate::pool::{Location, ServerId};

/// Bounds an entry when a script scatters one key over many servers or names.
pub const MOST_STAND_INS: usize = 64;
/// Bounds the shared sets when no two entries have the same.
const MOST_SETS: usize = 4096;

/// The number of a shared set, from 1. The default is the empty set.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Set(u16);

/// Stands for a set that is the entry's own.
const UNSHARED: Set = Set(u16::MAX);

/// A set, as a smaller one and one stand-in more.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Addition {
    to: Set,
    server: ServerId,
    /// The stand-in's key has this in place of the first `cut` bytes of the entry's.
    front: Box<[u8]>,
    cut: usize,
}

#[derive(Default)]
pub struct StandIns {
    sets: Vec<Addition>,
    numbers: BTreeMap<Addition, Set>,
    unshared: BTreeMap<LoggedKey, Vec<Location>>,
}

impl StandIns {
    /// Adds to the set of the entry with this key.
    pub fn add(&mut self, set: &mut Set, key: &[u8], new: &Location) {
        let mut all = self.list(*set, key);
        if all.len() >= MOST_STAND_INS || all.contains(new) {
            return;
        }
        *set = self.share(*set, key, new).unwrap_or_else(|| {
            all.reserve_exact(1);
            all.push(new.clone());
            self.unshared.insert(key.into(), all);
            UNSHARED
        });
    }

    pub fn take(&mut self, set: &mut Set, key: &[u8]) -> Vec<Location> {
        match std::mem::take(set) {
            UNSHARED => self.unshared.remove(key).unwrap_or_default(),
            shared => self.list(shared, key),
        }
    }

    fn share(&mut self, to: Set, key: &[u8], new: &Location) -> Option<Set> {
        let same = key.iter().rev().zip(new.key.iter().rev()).take_while(|(a, b)| a == b).count();
        let (front, cut) = (new.key[..new.key.len() - same].into(), key.len() - same);
        let addition = Addition { to, server: new.server, front, cut };
        if let Some(&known) = self.numbers.get(&addition) {
            return Some(known);
        }
        (to != UNSHARED && self.sets.len() < MOST_SETS).then(|| {
            self.sets.push(addition.clone());
            *self.numbers.entry(addition).or_insert(Set(self.sets.len() as u16))
        })
    }

    fn list(&self, mut set: Set, key: &[u8]) -> Vec<Location> {
        if set == UNSHARED {
            return self.unshared.get(key).cloned().unwrap_or_default();
        }
        let mut all = Vec::new();
        while let Some(index) = set.0.checked_sub(1) {
            let Addition { to, server, front, cut } = &self.sets[usize::from(index)];
            all.push(Location { server: *server, key: [front, &key[*cut..]].concat().into() });
            set = *to;
        }
        all.reverse();
        all
    }
}
