//! Tells which keys could be spellings of one stored key.
//!
//! Routes change only the front of a key: they remove or add a word, or a routing prefix. What is
//! left once all of those are taken off is the key's *stem*, which no route can change. So the
//! spellings of one stored key have one stem. Keys that share a stem by chance only wait in turn.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use xxhash_rust::xxh3::xxh3_64;

use crate::pool::placement::after_routing_prefix;
use crate::protocol::Key;

/// What the routes of one tree remove from keys and add to them.
#[derive(Default)]
pub struct Spellings {
    /// None begins with another, so a key can be taken apart in only one way.
    words: RefCell<BTreeSet<Vec<u8>>>,
    /// A bit for each byte that a word has started with, which spares most keys the search.
    starts: [Cell<u64>; 4],
    has_routing_prefixes: Cell<bool>,
}

impl Spellings {
    pub fn add_routing_prefixes(&self) {
        self.has_routing_prefixes.set(true);
    }

    /// With `ab` and `a`, the words become `a` and `b`, of which both can be made.
    pub fn add(&self, word: &[u8]) {
        let mut waiting = vec![word.to_vec()];
        while let Some(word) = waiting.pop() {
            if after_routing_prefix(&word).is_some() {
                self.add_routing_prefixes();
            }
            let word = self.trim(&word);
            if word.is_empty() {
                continue;
            }
            let mut words = self.words.borrow_mut();
            let later = words.range::<[u8], _>((Included(word), Unbounded));
            for longer in Vec::from_iter(later.take_while(|it| it.starts_with(word)).cloned()) {
                words.remove(&longer);
                waiting.push(longer);
            }
            words.insert(word.to_vec());
            self.starts[usize::from(word[0] / 64)].update(|bits| bits | 1 << (word[0] % 64));
        }
    }

    fn may_start(&self, byte: u8) -> bool {
        self.starts[usize::from(byte / 64)].get() >> (byte % 64) & 1 == 1
    }

    fn trim<'a>(&self, mut key: &'a [u8]) -> &'a [u8] {
        let words = self.words.borrow();
        loop {
            let search = |_| words.range::<[u8], _>((Unbounded, Included(key))).next_back();
            let word = key.first().filter(|&&byte| self.may_start(byte)).and_then(search);
            let rest = word.and_then(|word| key.strip_prefix(&word[..]));
            match rest.or(after_routing_prefix(key).filter(|_| self.has_routing_prefixes.get())) {
                Some(rest) => key = rest,
                None => return key,
            }
        }
    }

    /// The hash of the key's stem.
    pub fn stem(&self, key: &Key) -> u64 {
        // Such a word can be the start of a routing prefix, so no part of a key is sure to stay.
        if self.has_routing_prefixes.get() && self.may_start(b'/') {
            return 0;
        }
        let stem = self.trim(key);
        if stem.len() == key.len() { key.hash() } else { xxh3_64(stem) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_route_adds_changes_a_stem() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text =
            |most| Vec::from_iter((0..rng.usize(..=most)).map(|_| b"abc/"[rng.usize(..4)]));
        for round in 0..3000 {
            let (spellings, mut fronts) = (Spellings::default(), vec![text(6), text(4), text(2)]);
            fronts.iter().for_each(|word| spellings.add(word));
            if round % 2 == 0 {
                spellings.add_routing_prefixes();
                fronts.push(b"/*/x/".into());
            }
            let key = text(7);
            for front in &fronts {
                let stems =
                    [Key::new(&key), Key::concat(&[front, &key])].map(|it| spellings.stem(&it));
                assert_eq!(stems[0], stems[1], "{fronts:?} {key:?}");
            }
        }
    }

    #[test]
    fn other_keys_have_other_stems() {
        let spellings = Spellings::default();
        spellings.add_routing_prefixes();
        ["v1:", "v2:", "/a/b/"].iter().for_each(|word| spellings.add(word.as_bytes()));
        let stems =
            ["1", "v1", "v3:1", "/a/1", "v1:2"].map(|it| spellings.stem(&Key::new(it.as_bytes())));
        assert_eq!(BTreeSet::from(stems).len(), 5);
    }
}
