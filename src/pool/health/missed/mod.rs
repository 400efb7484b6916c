//! A server's missed-write log: the keys that must be deleted there before it serves them.
//!
//! An entry also names the stand-ins that took the write instead. They are cleaned when the entry
//! is settled, which comes before any later write to the key reaches this server.
//!
//! Workers wait while the log is in use, so no call looks at more than [`BATCH`] entries, and they
//! lie in a tree, which never has to move them all. Keys are delivered in the order of their bytes.

mod key;
mod stand_ins;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use self::key::LoggedKey;
use self::stand_ins::{Set, StandIns};
use crate::pool::Location;

pub const BATCH: usize = 256;

type Entries = BTreeMap<LoggedKey, Entry>;

struct Entry {
    /// Tells a delete that was sent before the latest miss from one sent after it.
    version: u32,
    /// The last pass that tried it, or in which it was added. That pass skips it, and so ends.
    pass: u16,
    refusals: u8,
    stand_ins: Set,
}

/// How far a walk over the log has got.
#[derive(Default)]
pub enum Cursor {
    #[default]
    Start,
    After(Box<[u8]>),
    End,
}

impl Cursor {
    fn advance(
        &mut self,
        entries: &mut Entries,
        most: usize,
        mut visit: impl FnMut(&[u8], &mut Entry),
    ) {
        let from = match self {
            Self::Start => Unbounded,
            Self::After(key) => Excluded(&**key),
            Self::End => return,
        };
        let mut rest = entries.range_mut::<[u8], _>((from, Unbounded));
        let mut last = None;
        for (key, entry) in rest.by_ref().take(most) {
            visit(key, entry);
            last = Some(key);
        }
        match (rest.next(), last) {
            (None, _) => *self = Self::End,
            (Some(_), Some(key)) => *self = Self::After(key[..].into()),
            (Some(_), None) => {}
        }
    }
}

/// A key to delete, as of one miss.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Delete {
    pub key: Box<[u8]>,
    version: u32,
}

#[derive(Debug, PartialEq)]
pub enum Added {
    New,
    Again,
    NoRoom,
}

#[derive(Default)]
pub struct Log {
    entries: Entries,
    stand_ins: StandIns,
    version: u32,
    /// Keys that a request is waiting on, to be settled first.
    urgent: BTreeSet<Box<[u8]>>,
    pass: u16,
    cursor: Cursor,
    /// The pass began in the middle, and has yet to go round to the start.
    wraps: bool,
}

impl Log {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.entries.contains_key(key)
    }

    pub fn add(&mut self, key: &[u8], stand_ins: &[Location], limit: usize) -> Added {
        let before = self.len();
        if before >= limit && !self.contains(key) {
            return Added::NoRoom;
        }
        self.version = self.version.wrapping_add(1);
        let fresh = Entry { version: 0, pass: self.pass, refusals: 0, stand_ins: Set::default() };
        let entry = self.entries.entry(key.into()).or_insert(fresh);
        entry.version = self.version;
        stand_ins.iter().for_each(|it| self.stand_ins.add(&mut entry.stand_ins, key, it));
        if self.len() > before { Added::New } else { Added::Again }
    }

    pub fn hurry(&mut self, key: &[u8]) {
        if self.contains(key) {
            self.urgent.insert(key.into());
        }
    }

    /// It begins where the last was given up, or keys that are refused could hide the rest.
    pub fn start_pass(&mut self) {
        self.pass = self.pass.wrapping_add(1);
        self.wraps = !matches!(self.cursor, Cursor::Start);
    }

    /// The next keys to delete, which may be none. `None` when the pass is over.
    pub fn next_batch(&mut self, skip: impl Fn(&[u8]) -> bool) -> Option<Vec<Delete>> {
        if matches!(self.cursor, Cursor::End) && std::mem::take(&mut self.wraps) {
            self.cursor = Cursor::Start;
        }
        if self.urgent.is_empty() && matches!(self.cursor, Cursor::End) {
            return None;
        }
        let urgent = std::iter::from_fn(|| self.urgent.pop_first()).take(BATCH);
        let mut batch =
            Vec::from_iter(urgent.filter_map(|key| {
                Some(Delete { version: self.entries.get(&key[..])?.version, key })
            }));
        self.cursor.advance(&mut self.entries, BATCH - batch.len(), |key, entry| {
            if std::mem::replace(&mut entry.pass, self.pass) != self.pass {
                batch.push(Delete { key: key.into(), version: entry.version });
            }
        });
        batch.retain(|delete| !skip(&delete.key));
        // A second delete of one key could land after the write that the first let through.
        batch.sort_unstable();
        batch.dedup();
        Some(batch)
    }

    pub fn refuse(&mut self, key: &[u8]) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.refusals = entry.refusals.wrapping_add(1);
        }
    }

    pub fn refusals(&self, key: &[u8]) -> Option<u8> {
        self.entries.get(key).map(|entry| entry.refusals)
    }

    pub fn take_stand_ins(&mut self, key: &[u8]) -> Vec<Location> {
        let entry = self.entries.get_mut(key);
        entry.map(|it| self.stand_ins.take(&mut it.stand_ins, key)).unwrap_or_default()
    }

    /// The same for the next entries of a walk.
    pub fn take_next_stand_ins(&mut self, cursor: &mut Cursor) -> Vec<Location> {
        let mut taken = Vec::new();
        cursor.advance(&mut self.entries, BATCH, |key, it| {
            taken.extend(self.stand_ins.take(&mut it.stand_ins, key))
        });
        taken
    }

    /// Forgets a key that has been deleted, unless it was missed again. Returns whether it did.
    pub fn settle(&mut self, Delete { key, version }: &Delete) -> bool {
        let is_latest = self.entries.get(&key[..]).is_some_and(|entry| entry.version == *version);
        if is_latest {
            self.take_stand_ins(key);
            self.entries.remove(&key[..]);
            self.urgent.remove(key);
            if self.entries.is_empty() {
                self.stand_ins = StandIns::default();
            }
        }
        is_latest
    }
}

#[cfg(test)]
mod tests {
    use super::stand_ins::MOST_STAND_INS;
    use super::*;
    use crate::pool::ServerId;

    fn key(number: usize) -> Vec<u8> {
        format!("{number:05}").into_bytes()
    }

    fn log_of(numbers: impl IntoIterator<Item = usize>) -> Log {
        let mut log = Log::default();
        numbers.into_iter().for_each(|it| _ = log.add(&key(it), &[], usize::MAX));
        log.start_pass();
        log
    }

    fn keys(batch: &[Delete]) -> Vec<Vec<u8>> {
        batch.iter().map(|delete| delete.key.to_vec()).collect()
    }

    #[test]
    fn a_pass_is_in_order_and_ends_although_keys_keep_coming() {
        let (mut log, mut sent) = (log_of((0..1000).rev()), Vec::new());
        let mut later = 1000..2000;
        while let Some(batch) = log.next_batch(|_| false) {
            assert!(batch.len() <= BATCH && batch.iter().all(|delete| log.settle(delete)));
            sent.extend(keys(&batch));
            // One that is missed again keeps its place.
            let missed = later.by_ref().take(batch.len()).chain([999]);
            missed.for_each(|it| _ = log.add(&key(it), &[], usize::MAX));
        }
        assert_eq!(sent, Vec::from_iter((0..1000).map(key)));
    }

    #[test]
    fn a_pass_goes_round_from_where_the_last_was_given_up() {
        let mut log = log_of(0..1000);
        log.next_batch(|_| false);
        log.start_pass();
        let sent = Vec::from_iter(std::iter::from_fn(|| log.next_batch(|_| false)).flatten());
        assert_eq!(keys(&sent), Vec::from_iter((BATCH..1000).chain(0..BATCH).map(key)));
    }

    #[test]
    fn a_step_is_bounded_even_if_every_key_is_skipped() {
        let mut log = log_of(0..4 * BATCH);
        let sizes = std::iter::from_fn(|| log.next_batch(|_| true)).map(|batch| batch.len());
        assert_eq!(Vec::from_iter(sizes), [0; 4]);
    }

    #[test]
    fn an_urgent_key_goes_in_the_next_batch_and_only_once() {
        let mut log = log_of(0..1000);
        [3, 900, 900, 5000].into_iter().for_each(|it| log.hurry(&key(it)));
        let expected = Vec::from_iter((0..BATCH - 2).chain([900]).map(key));
        assert_eq!(keys(&log.next_batch(|_| false).unwrap()), expected);
    }

    #[test]
    fn a_delete_does_not_settle_a_later_miss() {
        let mut log = log_of([1]);
        let batch = log.next_batch(|_| false).unwrap();
        assert_eq!([1, 2].map(|it| log.add(&key(it), &[], 1)), [Added::Again, Added::NoRoom]);
        assert!(!log.settle(&batch[0]) && log.contains(&key(1)));
    }

    #[test]
    fn stand_ins_are_kept_once_each_and_bounded() {
        let at = |server, key: &[u8]| Location { server: ServerId(server), key: key.into() };
        let kept = |given: &[Location]| {
            let mut log = Log::default();
            (0..2).for_each(|_| _ = log.add(b"k", given, 1));
            log.take_stand_ins(b"k")
        };
        let many = Vec::from_iter((0..100).map(|server| at(server, b"k")));
        for given in [
            &many[..0],
            &many[..1],
            &[at(1, b"x")],
            &[at(1, b"app:k")],
            &[at(1, b"k"), at(1, b"x")],
        ] {
            assert_eq!(kept(given), given);
        }
        assert_eq!(kept(&many), many[..MOST_STAND_INS]);
    }

    #[test]
    fn no_stand_in_is_lost_however_many_sets_of_them_there_are() {
        let at = |it: usize| [Location { server: ServerId(it as u64), key: key(it).into() }];
        let (mut log, count) = (Log::default(), 10_000);
        (0..count).for_each(|it| _ = log.add(&key(it), &at(it), usize::MAX));
        (0..count).for_each(|it| assert_eq!(log.take_stand_ins(&key(it)), at(it)));
    }

    #[test]
    fn short_and_long_keys_are_in_one_order() {
        let (mut log, all) = (Log::default(), Vec::from_iter((1..=40).map(|len| vec![b'k'; len])));
        all.iter().rev().for_each(|key| _ = log.add(key, &[], usize::MAX));
        log.start_pass();
        assert!(all.iter().all(|key| log.contains(key)));
        assert_eq!(keys(&log.next_batch(|_| false).unwrap()), all);
    }

    #[test]
    fn an_entry_is_small() {
        assert!(size_of::<(LoggedKey, Entry)>() <= 40);
    }
}
