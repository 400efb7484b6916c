//! What the files keep, and what they cost.

use std::ops::Range;

use fastrand::Rng;

use super::fake::{Fake, Image, fetch, moment, settings};
use super::*;
use crate::store::{Cursor, Moment};

/// Stores the keys, with the disk keeping up.
fn fill(store: &Store, keys: Range<usize>, len: usize) {
    for n in keys {
        set(store, n, &vec![n as u8; len], NOW);
        if n % 16 == 0 {
            store.commit(moment(0, NOW));
            store.log().unwrap().write(false);
        }
    }
}

/// How many of the keys have a record or are in memory. Nothing moves.
fn held(store: &Store, keys: Range<usize>) -> usize {
    let has = |key: [u8; 20]| {
        let entry = store.entry(&key, NOW);
        entry.item().is_some() || entry.place().is_some()
    };
    keys.filter(|n| has(key(*n))).count()
}

fn saved(settings: Settings, keys: usize, len: usize) -> Image {
    let fake = Fake::default();
    let store = fake.store(settings, moment(0, NOW));
    fill(&store, 0..keys, len);
    assert!(store.save(|| moment(0, NOW)));
    fake.image()
}

#[test]
fn an_item_on_disk_costs_under_16_bytes_of_memory_and_little_more_than_its_size_to_write() {
    let store = Fake::default().store(settings(2 * MIB, Some(32 * MIB)), moment(0, NOW));
    fill(&store, 0..80_000, 200);
    let (stats, disk) = (store.stats(), store.stats().disk.unwrap());
    assert_eq!((held(&store, 0..80_000), stats.curr_items, stats.evictions), (80_000, 80_000, 0));
    assert!(disk.index_bytes <= 16 * disk.items && stats.total_malloced <= 2 * MIB as u64);
    assert!(disk.bytes_written * 10 <= disk.items_written * 220 * 12, "{disk:?}");
}

#[test]
fn reading_an_item_back_and_evicting_it_again_writes_nothing() {
    let store = Fake::default().store(settings(MIB, Some(16 * MIB)), moment(0, NOW));
    fill(&store, 0..3000, 1000);
    for n in (0..3000).cycle().take(9000) {
        assert!(
            fetch(&store, &key(n), NOW).value().collect::<Vec<_>>().concat() == [n as u8; 1000]
        );
    }
    assert!(store.stats().disk.unwrap().items_written <= 3000);
    assert_eq!(store.stats().curr_items, 3000);
    let mut listed = Vec::new();
    let scan = |at: &Cursor| store.scan(*at, NOW, |key, _, _| listed.push(key.to_vec()));
    std::iter::successors(Some(Cursor::default()), scan).for_each(drop);
    let scan = |from: &u64| store.scan_log(*from, NOW, |key, _| listed.push(key.to_vec()));
    std::iter::successors(Some(0), scan).for_each(drop);
    listed.sort();
    assert!(listed == Vec::from_iter((0..3000).map(key)));
}

#[test]
fn an_index_that_fills_its_share_of_memory_drops_the_oldest_for_good() {
    let fake = Fake::default();
    let store = fake.store(settings(MIB, Some(64 * MIB)), moment(0, NOW));
    fill(&store, 0..80_000, 1);
    let stats = store.stats();
    // A few stayed in memory for a second lap, and so came late to the log.
    let late = held(&store, 0..10_000);
    assert!(late < 1000 && held(&store, 40_000..80_000) == 40_000);
    assert_eq!(stats.curr_items + stats.evictions, 80_000);
    assert!(store.save(|| moment(0, NOW)));
    let larger = fake.store(settings(8 * MIB, Some(64 * MIB)), moment(0, NOW));
    assert_eq!((held(&larger, 0..10_000), held(&larger, 40_000..80_000)), (late, 40_000));
}

#[test]
fn a_change_of_size_keeps_what_fits() {
    let image = saved(settings(2 * MIB, Some(16 * MIB)), 8000, 1000);
    for (memory, disk, least) in [
        (40, Some(64), 8000),
        (1, Some(16), 8000),
        (2, Some(4), 3000),
        (40, None, 8000),
        (2, None, 1700),
    ] {
        let fake = Fake::with(image.clone());
        let store = fake.store(settings(memory * MIB, disk.map(|it| it * MIB)), moment(1, NOW));
        while store.load(NOW) {}
        store.commit(moment(1, NOW));
        store.log().unwrap().write(true);
        assert_eq!(held(&store, 8000 - least..8000), least, "{memory} and {disk:?}");
        let bytes: usize = fake.image().values().map(|file| file.len()).sum();
        assert!(bytes <= disk.map_or(200, |it| it * MIB));
    }
}

#[test]
fn a_full_store_comes_back_whole() {
    let fake = Fake::default();
    let store = fake.store(settings(4 * MIB, None), moment(0, NOW));
    fill(&store, 0..60_000, 32);
    assert!(store.save(|| moment(0, NOW)));
    let next = fake.store(settings(4 * MIB, None), moment(0, NOW));
    while next.load(NOW) {}
    assert!(next.stats().curr_items * 100 >= store.stats().curr_items * 99);
    assert_eq!(next.stats().disk.unwrap().index_bytes, 0);
}

#[test]
fn the_budget_goes_first_to_items_that_were_read() {
    let mut settings = settings(MIB, Some(64 * MIB));
    settings.dir.as_mut().unwrap().write_rate = Some(100_000);
    let store = Fake::default().store(settings, moment(0, NOW));
    fill(&store, 0..3000, 1000);
    let unread = store.stats().disk.unwrap();
    assert!((450..=500).contains(&unread.items_written) && unread.over_budget > 1000);
    for n in 3000..6000 {
        fill(&store, n..n + 1, 1000);
        get(&store, n, NOW);
    }
    assert!((900..=1000).contains(&store.stats().disk.unwrap().items_written));
}

#[test]
fn a_disk_that_falls_behind_costs_evictions_and_bounded_memory() {
    let store = Fake::default().store(settings(MIB, Some(1024 * MIB)), moment(0, NOW));
    (0..1000).for_each(|n| set(&store, n, &[0; 30_000], NOW));
    let disk = store.stats().disk.unwrap();
    assert!(disk.is_up && disk.behind > 300 && disk.bytes < 17 * MIB as u64);
}

#[test]
fn files_are_believed_only_soon_enough_and_after_a_kill_only_on_the_same_boot() {
    let (fake, tier) = (Fake::default(), settings(MIB, Some(16 * MIB)));
    let store = fake.store(tier.clone(), moment(100, NOW));
    (0..2000).for_each(|n| set(&store, n, &[0; 1000], NOW));
    store.commit(moment(100, NOW));
    store.log().unwrap().write(true);
    let (killed, last_cas) = (fake.image(), store.entry(b"k", NOW).next_cas());
    assert!(store.save(|| moment(100, NOW)));
    let mut damaged = fake.image();
    damaged.remove("shuntly.state");
    for (image, boot, started, is_warm) in [
        (&killed, 1, 700, true),
        (&killed, 2, 101, false),
        (&fake.image(), 2, 700, true),
        (&fake.image(), 1, 701, false),
        (&fake.image(), 1, 90, false),
        (&damaged, 1, 101, false),
    ] {
        let next = Store::with_seed(tier.clone(), 5).unwrap();
        next.open(Box::new(Fake::with(image.clone())), boot, moment(started, NOW));
        assert_eq!(held(&next, 0..1000), 1000 * usize::from(is_warm), "{boot} {started}");
        assert!(next.entry(b"k", NOW).next_cas() > last_cas);
    }
}

#[test]
fn a_transient_item_is_neither_demoted_nor_saved() {
    let fake = Fake::default();
    let store = fake.store(settings(MIB, Some(16 * MIB)), moment(0, NOW));
    for n in 0..2000 {
        store.entry(&key(n), NOW).put(&Item { transient: true, ..Item::default() }, &[&[0; 1000]]);
        get(&store, n, NOW + 1);
    }
    assert!(store.save(|| moment(0, NOW)));
    assert!(fake.image().keys().all(|name| !name.ends_with("items")));
}

fn vector(name: &str) -> Image {
    let folder = format!("{}/tests/vectors/{name}", env!("CARGO_MANIFEST_DIR"));
    let files = std::fs::read_dir(folder).unwrap().map(Result::unwrap);
    let image = files.map(|it| {
        (it.file_name().into_string().unwrap(), std::fs::read(it.path()).unwrap().into())
    });
    image.collect()
}

/// The program saved these at a stop, when its items lay otherwise in memory and it had 4 shards.
#[test]
fn the_files_of_a_real_stop_open_with_and_without_a_tier() {
    const STOPPED: u64 = 1_798_609_714;
    for disk in [None, Some(MIB)] {
        let started = Moment { unix_millis: (STOPPED + 100) * 1000, ..moment(0, NOW) };
        let store = Fake::with(vector("dir-1-stop")).store(settings(MIB, disk), started);
        while store.load(NOW) {}
        for (n, len) in [0, 1, 32, 100, 1000, 2047, 2048, 5000].into_iter().enumerate() {
            let key = key(n);
            let entry = fetch(&store, &key, NOW);
            let item = entry.item().unwrap();
            assert_eq!(entry.value().collect::<Vec<_>>().concat(), vec![b'a' + n as u8; len]);
            assert_eq!((item.flags, item.cas), (n as u32 % 3, 1 << (8 * n)));
            assert_eq!((item.fetched, item.stale), (n < 4, false));
            let expires = if n % 2 == 0 { 0..1 } else { 895..905 };
            assert!(expires.contains(&item.expires), "{item:?}");
        }
        assert_eq!(store.stats().curr_items, 8);
    }
}

/// Release 1 of the format wrote these, and every later one must read them.
#[test]
fn the_files_of_version_1_open() {
    let store = Fake::with(vector("dir-1")).store(settings(MIB, Some(MIB)), moment(60, NOW));
    let read = |key: &[u8]| {
        let entry = fetch(&store, key, NOW);
        Some((entry.item()?, entry.value().collect::<Vec<_>>().concat()))
    };
    let plain = Item { cas: 1, len: 5, last_access: 1, ..Item::default() };
    assert_eq!(read(b"plain"), Some((plain, b"value".to_vec())));
    let marked = Item {
        flags: u32::MAX,
        expires: 940,
        cas: 1 << 40,
        len: 300,
        fetched: true,
        stale: true,
        token_sent: true,
        base64_key: true,
        ..plain
    };
    assert_eq!(read(b"\0marked"), Some((marked, vec![7; 300])));
    assert_eq!(read(b"replaced").unwrap().1, b"new");
    assert_eq!((read(b"deleted"), read(b"expired")), (None, None));
    assert_eq!(store.entry(b"k", NOW).next_cas(), 4097);
    assert!(
        store.entry(b"plain", 439).item().is_some() && store.entry(b"plain", 440).item().is_none()
    );
}

#[test]
fn random_files_do_no_harm() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..400 {
        let input = Vec::from_iter((0..rng.usize(..600)).map(|_| rng.u8(..) >> rng.u8(..8)));
        checks::files(&input);
    }
}
