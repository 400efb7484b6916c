//! Schemes that turn a key into a position in the list of members.
//!
//! Copies go to the members that follow that position, wrapping round, with any of weight 0 last.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::key::Key;
use super::members::Roster;
use super::ranked::{Ranked, circle};
use super::{Hash, hash, mcrouter};

#[derive(Debug)]
pub struct List {
    entries: Vec<Entry>,
    pick: Pick,
}

#[derive(Debug)]
struct Entry {
    member: u16,
    weightless: bool,
}

#[derive(Debug)]
enum Pick {
    Modulo,
    /// Running totals of the weights stand in for a list with each member repeated.
    WeightedModulo(Vec<u32>),
    JavaModulo,
    Jump,
    SeededJump(u64),
    Mcrouter(mcrouter::Picker),
}

impl List {
    pub fn modulo(roster: &Roster, order: Vec<u16>) -> List {
        if !roster.is_weighted() {
            return List::new(roster, order, Pick::Modulo);
        }
        let totals = order.iter().scan(0, |total, &member| {
            *total += roster.weights[usize::from(member)] as u32;
            Some(*total)
        });
        let pick = Pick::WeightedModulo(totals.collect());
        List::new(roster, order, pick)
    }

    pub fn java(roster: &Roster) -> List {
        List::new(roster, roster.listed(), Pick::JavaModulo)
    }

    pub fn jump(roster: &Roster, salt: Option<&str>) -> List {
        let seed = salt.map(|salt| xxh3_64(salt.as_bytes()));
        let pick = seed.map_or(Pick::Jump, Pick::SeededJump);
        List::new(roster, roster.listed(), pick)
    }

    pub fn ch3(roster: &Roster, salt: Option<&str>) -> List {
        let pick = Pick::Mcrouter(mcrouter::Picker::ch3(roster, salt));
        List::new(roster, roster.listed(), pick)
    }

    pub fn mcrouter_crc32(roster: &Roster, salt: Option<&str>) -> List {
        let pick = Pick::Mcrouter(mcrouter::Picker::crc32(salt));
        List::new(roster, roster.listed(), pick)
    }

    fn new(roster: &Roster, order: Vec<u16>, pick: Pick) -> List {
        let entry =
            |member| Entry { member, weightless: roster.weights[usize::from(member)] == 0.0 };
        let entries = order.into_iter().map(entry).collect();
        List { entries, pick }
    }

    pub fn first(&self, key: Key, hash: Hash) -> u16 {
        self.entries[self.position(key, hash)].member
    }

    pub fn ranked(&self, key: Key, hash: Hash, copies: usize) -> Ranked {
        let start = self.position(key, hash);
        let all = circle(&self.entries, start);
        let weighted = all.clone().filter(|entry| !entry.weightless);
        let entries = [&self.entries[start]].into_iter().chain(weighted);
        Ranked::take(copies, entries.chain(all).map(|entry| entry.member))
    }

    /// How many of the hashes below `range` each member is first for, where that can be uneven.
    pub fn shares(&self, range: u64) -> Option<Vec<u64>> {
        let Pick::WeightedModulo(totals) = &self.pick else {
            return None;
        };
        let sum = u64::from(*totals.last()?);
        let below = |total: u64| range / sum * total + total.min(range % sum);
        let mut shares = vec![0; totals.len()];
        let mut counted = 0;
        for (entry, &total) in self.entries.iter().zip(totals) {
            let end = below(total.into());
            shares[usize::from(entry.member)] = end - counted;
            counted = end;
        }
        Some(shares)
    }

    fn position(&self, key: Key, hash: Hash) -> usize {
        let count = self.entries.len();
        match &self.pick {
            Pick::Modulo => key.hash(hash) as u32 as usize % count,
            Pick::WeightedModulo(totals) => {
                let unit = key.hash(hash) as u32 % totals[count - 1];
                totals.partition_point(|&total| total <= unit)
            }
            Pick::JavaModulo => hash::java_string(key.bytes) as usize % count,
            Pick::Jump => jump(key.hash(hash), count),
            Pick::SeededJump(seed) => jump(xxh3_64_with_seed(key.bytes, *seed), count),
            Pick::Mcrouter(picker) => picker.position(key.bytes, count),
        }
    }
}

/// Lamping and Veach's jump hash. The division must come before the multiplication.
fn jump(mut hash: u64, count: usize) -> usize {
    let mut position = 0;
    loop {
        hash = hash.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let stretch = f64::from(1u32 << 31) / ((hash >> 33) + 1) as f64;
        let next = ((position + 1) as f64 * stretch) as usize;
        if next >= count {
            return position;
        }
        position = next;
    }
}
