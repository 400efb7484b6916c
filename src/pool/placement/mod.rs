//! Decides which members of a pool hold a key.
//!
//! Fleets hold data by these answers, so every scheme is a stored format: the vectors in
//! `tests/vectors` pin both the first choice and the ranked order. An answer depends only on the
//! options, the members and the key, never on health or on the platform. Lookups do not allocate.

mod hash;
mod key;
mod listed;
mod lookup3;
mod mcrouter;
mod members;
mod options;
mod pymemcache;
mod ranked;
mod rendezvous;
mod ring;
mod spooky;
mod spread;
#[cfg(test)]
mod tests;

pub use key::{after_routing_prefix, is_routing_prefix};
pub use members::Member;
pub use options::{Hash, Options, Scheme, Variant};
pub use ranked::Ranked;

use key::KeyFilter;
use listed::List;
use members::Roster;
use pymemcache::Scorer;
use ranked::MAX_COPIES;
use rendezvous::SlotTable;
use ring::Ring;

/// One pool's mapping from keys to indexes into the members it was built from.
#[derive(Debug)]
pub struct Placement {
    filter: KeyFilter,
    hash: Hash,
    layout: Layout,
    copies: usize,
    warnings: Vec<String>,
}

#[derive(Debug)]
enum Layout {
    Slots(SlotTable),
    Ring(Ring),
    List(List),
    Scores(Scorer),
}

impl Placement {
    /// `copies` is capped at the number of members. The error names the setting and its fix.
    pub fn new(options: &Options, members: &[Member], copies: usize) -> Result<Placement, String> {
        if !(1..=MAX_COPIES).contains(&copies) {
            return Err(format!("replicas = {copies} is out of range; use 1 to {MAX_COPIES}"));
        }
        options.check()?;
        let filter = KeyFilter::new(options)?;
        let roster = Roster::new(options, members)?;
        let copies = copies.min(members.len());
        let layout = Layout::new(options, &roster, copies)?;
        let warnings = spread::warnings(options, members, &roster, &layout);
        Ok(Placement { filter, hash: options.key_hash(), layout, copies, warnings })
    }

    /// The member that holds `key`. `xxh3` is the unseeded XXH3-64 of the whole key.
    #[inline(always)]
    pub fn first(&self, key: &[u8], xxh3: u64) -> usize {
        match &self.layout {
            Layout::Slots(table) if self.hash == Hash::Xxh3 && !self.filter.active => {
                table.first(xxh3).into()
            }
            _ => self.first_by_hashing(key, xxh3),
        }
    }

    fn first_by_hashing(&self, key: &[u8], xxh3: u64) -> usize {
        let key = self.filter.apply(key, xxh3);
        usize::from(match &self.layout {
            Layout::Slots(table) => table.first(key.hash(self.hash)),
            Layout::Ring(ring) => ring.first(key.hash(self.hash)),
            Layout::List(list) => list.first(key, self.hash),
            Layout::Scores(scorer) => scorer.ranked(key.bytes, 1)[0],
        })
    }

    /// The distinct members that hold the copies of `key`, starting with [`Placement::first`].
    pub fn ranked(&self, key: &[u8], xxh3: u64) -> Ranked {
        let key = self.filter.apply(key, xxh3);
        match &self.layout {
            Layout::Slots(table) => table.ranked(key.hash(self.hash)),
            Layout::Ring(ring) => ring.ranked(key.hash(self.hash), self.copies),
            Layout::List(list) => list.ranked(key, self.hash, self.copies),
            Layout::Scores(scorer) => scorer.ranked(key.bytes, self.copies),
        }
    }

    /// Settings that work but spread keys badly, or not as the user is likely to expect.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Layout {
    fn new(options: &Options, roster: &Roster, copies: usize) -> Result<Layout, String> {
        let hash = options.key_hash();
        let salt = options.salt.as_deref();
        let weighted = roster.is_weighted();
        Ok(match options.scheme {
            Scheme::Rendezvous => Layout::Slots(SlotTable::new(roster, salt, copies)),
            Scheme::Ketama => Layout::Ring(Ring::libketama(roster)),
            Scheme::LibmemcachedConsistent if weighted => Layout::Ring(Ring::libketama(roster)),
            Scheme::LibmemcachedConsistent => Layout::Ring(Ring::libmemcached(roster, hash)),
            Scheme::TwemproxyKetama => Layout::Ring(Ring::twemproxy(roster)),
            Scheme::SpymemcachedKetama => Layout::Ring(Ring::spymemcached(roster)),
            Scheme::MemcachedRing => Layout::Ring(Ring::memcached(roster, options.variant)),
            Scheme::Dalli => Layout::Ring(Ring::dalli(roster)),
            Scheme::PhpMemcache => Layout::Ring(Ring::php_memcache(roster, hash)?),
            Scheme::Modulo | Scheme::Gomemcache | Scheme::PythonMemcached => {
                Layout::List(List::modulo(roster, roster.listed()))
            }
            Scheme::TwemproxyModula => Layout::List(List::modulo(roster, roster.by_label())),
            Scheme::SpymemcachedModula => Layout::List(List::java(roster)),
            Scheme::Jump => Layout::List(List::jump(roster, salt)),
            Scheme::McrouterCh3 => Layout::List(List::ch3(roster, salt)),
            Scheme::McrouterCrc32 => Layout::List(List::mcrouter_crc32(roster, salt)),
            Scheme::Pymemcache => Layout::Scores(Scorer::new(roster, options.variant)),
        })
    }
}
