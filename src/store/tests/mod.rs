//! The store's tests, and what they share. All are seeded and none reads a clock.

mod behaviour;
mod capacity;
mod checks;
mod crashes;
mod disk;
pub mod fake;
mod model;
mod threads;

use super::{Item, Settings, Store};

const MIB: usize = 1 << 20;
const NOW: u32 = 2;

fn store(memory: usize) -> Store {
    let settings = Settings { memory, ..Settings::default() };
    Store::with_seed(settings, 1).unwrap()
}

/// A key of 20 bytes.
fn key(n: usize) -> [u8; 20] {
    let mut key = *b"key:0000000000000000";
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(n).as_bytes();
    key[20 - digits.len()..].copy_from_slice(digits);
    key
}

fn set_until(store: &Store, n: usize, value: &[u8], expires: u32, now: u32) {
    let key = key(n);
    let mut entry = store.entry(&key, now);
    let item = Item { cas: entry.next_cas(), expires, last_access: now, ..Item::default() };
    entry.put(&item, &[value]);
    assert_eq!(entry.item().map(|item| item.len), Some(value.len()));
}

fn set(store: &Store, n: usize, value: &[u8], now: u32) {
    set_until(store, n, value, 0, now);
}

fn get(store: &Store, n: usize, now: u32) -> Option<Vec<u8>> {
    let key = key(n);
    let mut entry = store.entry(&key, now);
    entry.bump();
    entry.item()?;
    Some(entry.value().collect::<Vec<_>>().concat())
}

/// How many of the keys are present; each of those counts as read.
fn hits(store: &Store, keys: std::ops::Range<usize>, now: u32) -> usize {
    keys.filter(|&n| get(store, n, now).is_some()).count()
}
