//! Random commands against a plain map. An item is never wrong, and is absent only if the store
//! counted an eviction for it.

use std::collections::HashMap;

use fastrand::Rng;

use super::MIB;
use crate::store::{Cursor, Entry, Item, Settings, Store};

struct Model<'a> {
    store: Store,
    rng: Rng,
    noise: &'a [u8],
    items: HashMap<Vec<u8>, (Item, &'a [u8])>,
    now: u32,
    flush_at: Option<u32>,
    hits: u64,
    lost: u64,
    flushed: usize,
}

impl<'a> Model<'a> {
    fn command(&mut self, phase: usize) {
        let n = self.rng.usize(..30_000) >> self.rng.u32(..8);
        let width = if n.is_multiple_of(50) { 250 } else { n % 20 };
        let key = format!("{n:width$}").into_bytes();
        let (fresh, value) = (self.random_item(), self.random_value(phase, key.len()));
        let mut entry = self.store.entry(&key, self.now);
        let live = |(item, _): &(Item, _)| item.expires == 0 || item.expires > self.now;
        let mut expected = self.items.remove(&key).filter(live);
        if entry.item().is_none() {
            self.lost += u64::from(expected.take().is_some());
        }
        self.hits += u64::from(expected.is_some());
        assert_holds(&entry, expected);
        match (self.rng.u8(..10), &mut expected) {
            (0, _) => {
                entry.remove();
                expected = None;
            }
            (1, Some((item, _))) => {
                entry.update(&fresh);
                (item.expires, item.cas) = (fresh.expires, fresh.cas);
                (item.stale, item.token_sent) = (fresh.stale, fresh.token_sent);
            }
            (2..=6, Some((item, _))) => {
                entry.bump();
                (item.fetched, item.last_access) = (true, self.now);
            }
            _ => {
                let len = value.len();
                let (front, back) = value.split_at(self.rng.usize(..=len));
                entry.put(&fresh, &[front, &[], back]);
                expected = Some((Item { len, ..fresh }, value));
            }
        }
        assert_holds(&entry, expected);
        drop(entry);
        self.items.extend(expected.map(|held| (key, held)));
    }

    fn random_item(&mut self) -> Item {
        let rng = &mut self.rng;
        Item {
            flags: rng.u32(..) * rng.u32(..2),
            expires: [0, 0, u32::MAX, self.now + rng.u32(..20)][rng.usize(..4)],
            cas: rng.u64(..) >> rng.u32(..64),
            len: rng.usize(..),
            last_access: self.now,
            fetched: rng.bool(),
            stale: rng.bool(),
            token_sent: rng.bool(),
            base64_key: rng.bool(),
            transient: rng.bool(),
        }
    }

    fn random_value(&mut self, phase: usize, key_len: usize) -> &'a [u8] {
        let largest = self.store.settings().max_item - 59 - key_len;
        let len = match self.rng.usize(..4000) {
            0 => largest,
            1..=20 => self.rng.usize(..100_000),
            _ => self.rng.usize(..[60, 9000, 400, 2500][phase % 4]),
        };
        &self.noise[self.rng.usize(..1000)..][..len.min(largest)]
    }

    fn tick(&mut self, maintained: bool) {
        self.now += 1;
        self.flush_if_due();
        if self.now.is_multiple_of(60) {
            let at = self.now + self.now / 60 % 2 * 5;
            self.store.flush(at, self.now);
            self.flush_at = Some(at);
            self.flush_if_due();
        }
        while maintained && self.store.maintain(self.now) {}
    }

    fn flush_if_due(&mut self) {
        if self.flush_at.take_if(|at| *at <= self.now).is_some() {
            self.flushed += self.items.drain().count();
        }
    }

    fn check_listing_and_figures(&self) {
        let (mut cursor, mut listed) = (Some(Cursor::default()), 0);
        while let Some(at) = cursor {
            cursor = self.store.scan(at, self.now, |key, item, _| {
                assert_eq!(*item, self.items[key].0);
                listed += 1;
            });
        }
        let stats = self.store.stats();
        assert!(listed <= stats.curr_items);
        assert!(stats.total_malloced <= self.store.settings().memory as u64);
        for class in stats.classes {
            assert!(class.counters.number <= class.used_chunks);
            assert!(class.counters.mem_requested <= class.used_chunks * class.chunk_size);
        }
    }

    /// Removing every key must leave nothing behind.
    fn drain(&mut self) {
        for key in self.items.keys() {
            self.store.entry(key, self.now).remove();
        }
        while self.store.maintain(self.now) {}
        let stats = self.store.stats();
        assert_eq!((stats.curr_items, stats.bytes), (0, 0));
        assert!(stats.classes.iter().all(|class| class.total_pages == 0));
    }
}

fn assert_holds(entry: &Entry, expected: Option<(Item, &[u8])>) {
    assert_eq!(entry.item(), expected.map(|(item, _)| item));
    let mut rest = expected.map_or(&[][..], |(_, value)| value);
    for piece in entry.value() {
        rest = rest.strip_prefix(piece).expect("the value differs");
    }
    assert!(rest.is_empty());
}

fn run(seed: u64, settings: Settings, maintained: bool) {
    let mut rng = Rng::with_seed(seed);
    let mut noise = vec![0; settings.max_item + 1000];
    rng.fill(&mut noise);
    let mut model = Model {
        store: Store::with_seed(settings, seed).unwrap(),
        rng,
        noise: &noise,
        items: HashMap::new(),
        now: 2,
        flush_at: None,
        hits: 0,
        lost: 0,
        flushed: 0,
    };
    for second in 0..160 {
        (0..1000).for_each(|_| model.command(second / 20));
        model.tick(maintained);
        if second % 10 == 0 {
            model.check_listing_and_figures();
        }
    }
    let stats = model.store.stats();
    assert!(model.hits > 10_000 && model.flushed > 0);
    assert!(stats.reclaimed > 0 && stats.slabs_moved > 0);
    assert!(model.lost > 0 && model.lost <= stats.evictions);
    model.drain();
}

fn settings(memory: usize, max_item: usize, growth_factor: f64, min_chunk: usize) -> Settings {
    Settings { memory, max_item, growth_factor, min_chunk, dir: None }
}

#[test]
fn a_small_store_agrees_with_a_map() {
    run(1, settings(4 * MIB, MIB, 1.05, 48), true);
}

#[test]
fn a_sharded_store_agrees_without_maintenance() {
    run(2, settings(32 * MIB, 4 * MIB, 1.05, 48), false);
}

#[test]
fn the_extremes_of_the_settings_agree() {
    run(3, settings(MIB, MIB / 2, 1.01, 32), false);
    run(4, settings(MIB, MIB / 2, 4.0, 1024), true);
}
