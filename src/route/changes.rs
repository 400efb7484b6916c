//! Which keys have been written since a given moment, in fixed memory and without a lock.
//!
//! A near copy notes its [`Sources`]: every key that was read to make it, in each spelling that
//! routes gave it. It is served only while none of them has changed. So a write ends the copy
//! whichever branch, spelling or tree it took, and no route needs to know who keeps copies.
//!
//! Each write stamps two slots of a table with its number. A key is taken to have changed when both
//! of its slots are newer than the copy, so writes to other keys can end a copy early, never late.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::protocol::Key;

const SLOTS: usize = 1 << 18;
/// The table is made in pages, as writes come to need them.
const PAGE: usize = 512;
/// A reply that was made from more keys than this is not copied.
const MOST_SOURCES: usize = 32;

type Page = OnceLock<Box<[AtomicU64; PAGE]>>;

#[derive(Default)]
pub struct Changes {
    /// The number of the latest write.
    latest: AtomicU64,
    /// The number of the latest `flush_all`.
    flushed: AtomicU64,
    /// Unset until some route keeps copies, so that other proxies pay nothing.
    pages: OnceLock<Box<[Page]>>,
}

fn slots(hash: u64) -> [usize; 2] {
    [hash as usize % SLOTS, (hash >> 32) as usize % SLOTS]
}

impl Changes {
    /// Call before the first copy is made.
    pub(super) fn start(&self) {
        self.pages.get_or_init(|| (0..SLOTS / PAGE).map(|_| Page::new()).collect());
    }

    /// The moment to compare with. Take it before the read is sent.
    pub(super) fn now(&self) -> u64 {
        self.latest.load(SeqCst)
    }

    /// Call once a write has ended, well or not, and before its reply leaves.
    #[inline]
    pub fn note(&self, key: &Key) {
        if let Some(pages) = self.pages.get() {
            self.stamp(pages, key.hash());
        }
    }

    fn stamp(&self, pages: &[Page], hash: u64) {
        let number = self.latest.fetch_add(1, SeqCst) + 1;
        for slot in slots(hash) {
            let empty = || Box::new([const { AtomicU64::new(0) }; PAGE]);
            pages[slot / PAGE].get_or_init(empty)[slot % PAGE].fetch_max(number, SeqCst);
        }
    }

    /// The same as [`Self::note`] for every key.
    pub fn note_flush(&self) {
        self.flushed.fetch_max(self.latest.fetch_add(1, SeqCst) + 1, SeqCst);
    }

    /// Whether any of the keys with these hashes may have been written since the moment.
    #[inline]
    pub(super) fn any_since(&self, moment: u64, hashes: impl IntoIterator<Item = u64>) -> bool {
        let Some(pages) = self.pages.get() else { return true };
        let is_newer = |slot: usize| {
            pages[slot / PAGE].get().is_some_and(|page| page[slot % PAGE].load(SeqCst) > moment)
        };
        self.flushed.load(SeqCst) > moment
            || hashes.into_iter().any(|hash| slots(hash).into_iter().all(is_newer))
    }
}

/// Gathers the hashes of the keys that a reply is made from.
#[derive(Default)]
pub struct Sources(RefCell<Vec<u64>>);

impl Sources {
    pub(super) fn add(&self, hash: u64) {
        let mut hashes = self.0.borrow_mut();
        if hashes.len() <= MOST_SOURCES && !hashes.contains(&hash) {
            hashes.push(hash);
        }
    }

    pub(super) fn hashes(&self) -> Vec<u64> {
        self.0.borrow().clone()
    }

    /// Whether some were left out.
    pub(super) fn has_overflowed(&self) -> bool {
        self.0.borrow().len() > MOST_SOURCES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_never_missed_and_seldom_imagined() {
        let (changes, key) = (Changes::default(), |name: String| Key::new(name.as_bytes()));
        changes.start();
        let before = changes.now();
        (0..10_000).for_each(|n| changes.note(&key(format!("written{n}"))));
        let changed = |moment, name: &str| {
            let has_changed =
                |n: &u32| changes.any_since(moment, [key(format!("{name}{n}")).hash()]);
            (0..10_000).filter(has_changed).count()
        };
        assert_eq!(changed(before, "written"), 10_000);
        assert!(changed(before, "other") < 100);
        let after = changes.now();
        assert_eq!(changed(after, "written"), 0);
        changes.note_flush();
        assert_eq!((changed(after, "other"), changed(changes.now(), "other")), (10_000, 0));
    }
}
