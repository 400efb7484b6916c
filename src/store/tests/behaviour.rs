//! Limits, expiry, flushes and listings, one rule at a time.

use std::collections::HashMap;

use super::{MIB, NOW, get, hits, key, set, set_until, store};
use crate::store::settings::Geometry;
use crate::store::{Cursor, Item, Settings, Store};

#[test]
fn bad_settings_are_refused_by_name() {
    let refusal = |change: fn(&mut Settings)| {
        let mut settings = Settings::default();
        change(&mut settings);
        Store::with_seed(settings, 1).err().unwrap()
    };
    assert!(refusal(|s| s.memory = 0).starts_with("memory"));
    assert!(refusal(|s| s.memory = usize::MAX).starts_with("memory"));
    assert!(refusal(|s| s.max_item = 129 * MIB).starts_with("max_item"));
    assert!(refusal(|s| s.max_item = 33 * MIB).contains("raise memory"));
    assert!(refusal(|s| s.growth_factor = f64::NAN).starts_with("growth_factor"));
    assert!(refusal(|s| s.min_chunk = 0).starts_with("min_chunk"));
}

#[test]
fn the_size_limit_is_memcacheds() {
    let store = store(4 * MIB);
    assert!(store.fits(1, 1_048_500));
    assert!(!store.fits(1, 1_048_520));
    assert!(!store.fits(1, usize::MAX));
    for (key, len) in [(&[][..], 1), (&[b'k'; 251], 1), (b"k", MIB)] {
        let mut entry = store.entry(key, NOW);
        entry.put(&Item::default(), &[&vec![0; len]]);
        assert_eq!(entry.item(), None);
    }
}

#[test]
fn every_length_around_a_page_comes_back() {
    let store = store(4 * MIB);
    let noise: Vec<u8> = (0..9000).map(|n| (n % 251) as u8).collect();
    for len in 0..noise.len() {
        set(&store, 0, &noise[..len], NOW);
        assert_eq!(get(&store, 0, NOW).unwrap(), noise[..len]);
    }
}

#[test]
fn an_item_is_absent_from_its_second_of_expiry() {
    let store = store(4 * MIB);
    set_until(&store, 0, b"v", 10, NOW);
    assert!(get(&store, 0, 9).is_some());
    assert!(get(&store, 0, 10).is_none());
}

#[test]
fn an_expiry_or_a_long_cas_value_can_be_added_to_an_item_of_any_length() {
    let store = store(4 * MIB);
    let noise: Vec<u8> = (0..2500).map(|n| (n % 251) as u8).collect();
    for len in 0..noise.len() {
        set(&store, 0, &noise[..len], NOW);
        let key = key(0);
        let mut entry = store.entry(&key, NOW + 1);
        let timed = Item { expires: 9, ..entry.item().unwrap() };
        for item in [timed, Item { cas: u64::MAX, ..timed }] {
            entry.update(&item);
            assert_eq!(entry.item(), Some(item));
            assert_eq!(entry.value().collect::<Vec<_>>().concat(), noise[..len]);
        }
    }
    assert_eq!(store.stats().total_items, noise.len() as u64);
}

#[test]
fn the_last_access_is_exact_however_long_the_store_has_run() {
    let store = store(4 * MIB);
    for then in [NOW, (1 << 27) - 1, 1 << 27, 1 << 31] {
        set(&store, 0, b"v", then);
        for now in [then - 1, then, then + 4 * 365 * 86_400] {
            assert_eq!(store.entry(&key(0), now).item().unwrap().last_access, then);
        }
    }
}

#[test]
fn no_shard_is_too_large_for_its_index() {
    for (memory, max_item) in [(1023, 128), (1024, 128), (3839, 1), (4096, 1), (1 << 20, 128)] {
        let settings =
            Settings { memory: memory * MIB, max_item: max_item * MIB, ..Settings::default() };
        let geometry = Geometry::new(&settings);
        assert!(geometry.pages_per_shard * geometry.page_bytes <= 1024 * MIB);
    }
}

#[test]
fn maintenance_reclaims_expired_items_and_then_rests() {
    let store = store(64 * MIB);
    for n in 0..50_000 {
        set_until(&store, n, b"v", [0, 10, 20, 0][n % 4], NOW);
    }
    let key = key(0);
    let mut entry = store.entry(&key, NOW);
    let item = entry.item().unwrap();
    entry.update(&Item { expires: 5, ..item });
    drop(entry);
    assert!(!store.maintain(4));
    for (now, left) in [(5, 49_999), (10, 37_499), (20, 24_999)] {
        while store.maintain(now) {}
        assert_eq!(store.stats().curr_items, left);
    }
    let stats = store.stats();
    assert_eq!((stats.expired_unfetched, stats.evictions), (25_001, 0));
    assert_eq!(stats.classes[0].age, 18);
}

#[test]
fn a_flush_spares_what_is_stored_after_it() {
    let store = store(64 * MIB);
    (0..100).for_each(|n| set(&store, n, b"v", NOW));
    store.flush(NOW, NOW);
    set(&store, 0, b"w", NOW);
    assert_eq!(hits(&store, 0..100, NOW), 1);
}

#[test]
fn a_delayed_flush_takes_what_was_stored_before_its_time() {
    let store = store(64 * MIB);
    (0..50).for_each(|n| set(&store, n, b"v", NOW));
    store.flush(5, NOW);
    store.flush(10, NOW);
    (50..100).for_each(|n| set(&store, n, b"v", 9));
    assert_eq!(hits(&store, 0..100, 9), 100);
    set(&store, 0, b"w", 10);
    // Replacing a flush whose time has passed must not bring its items back.
    store.flush(99, 11);
    assert_eq!(hits(&store, 0..100, 11), 1);
}

#[test]
fn cas_values_rise_across_removals_and_flushes() {
    let store = store(4 * MIB);
    let first = store.entry(b"k", NOW).next_cas();
    store.entry(b"k", NOW).remove();
    store.flush(NOW, NOW);
    assert!(first > 0 && store.entry(b"k", NOW).next_cas() > first);
}

#[test]
fn a_listing_shows_each_item_once_while_the_index_and_pages_change() {
    let store = store(32 * MIB);
    let (kept, passing) = (0..4000, 4000..24_000);
    passing.clone().for_each(|n| set(&store, n, b"v", NOW));
    kept.clone().for_each(|n| set(&store, n, b"v", NOW));
    let mut seen = HashMap::new();
    let (mut cursor, mut steps) = (Some(Cursor::default()), 0);
    while let Some(at) = cursor {
        cursor = store.scan(at, NOW, |key, _, _| {
            *seen.entry(key.to_vec()).or_insert(0) += 1;
        });
        for n in passing.clone() {
            match steps % 4 {
                0 => store.entry(&key(n), NOW).remove(),
                2 => set(&store, n, b"v", NOW),
                _ => break,
            }
        }
        while store.maintain(NOW) {}
        steps += 1;
    }
    assert!(steps > 10 && store.stats().slabs_moved > 0);
    assert!(kept.into_iter().all(|n| seen[&key(n)[..]] == 1));
}
