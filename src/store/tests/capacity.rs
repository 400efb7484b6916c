//! How much the store holds, and what it keeps when it is full.

use super::{MIB, NOW, get, hits, set, set_until, store};
use crate::store::{Settings, Store};

/// Stores new keys from `first` on until the store has evicted; returns the next unused key.
fn fill(store: &Store, first: usize, value: &[u8]) -> usize {
    let mut next = first;
    while store.stats().evictions == 0 {
        (next..next + 100).for_each(|n| set(store, n, value, NOW));
        next += 100;
    }
    next
}

#[test]
fn large_items_displace_small_ones_at_once() {
    for memory in [4 * MIB, 16 * MIB] {
        let store = store(memory);
        let first = fill(&store, 0, &[1; 50]);
        let index_bytes = store.stats().hash_bytes;
        for n in first..first + 40 {
            let value = vec![n as u8; 500_000];
            set(&store, n, &value, NOW);
            assert!(get(&store, n, NOW) == Some(value));
        }
        let stats = store.stats();
        assert!(stats.bytes as usize > memory - 2 * 500_000);
        assert!(stats.slabs_moved > 0 && stats.hash_bytes < index_bytes / 10);
    }
}

#[test]
fn the_largest_item_fits_a_store_that_uses_every_class() {
    for (memory, max_item) in [(MIB, MIB / 2), (4 * MIB, MIB), (256 * MIB, 128 * MIB)] {
        let settings = Settings { memory, max_item, ..Settings::default() };
        let store = Store::with_seed(settings, 1).unwrap();
        let value = vec![7; max_item - 59 - 20];
        (0..5000).for_each(|n| set(&store, n, &value[..n], NOW));
        assert!(hits(&store, 0..5000, NOW) > 0);
        (5000..5002).for_each(|n| set(&store, n, &value, NOW));
    }
}

#[test]
fn nothing_is_resident_until_used_and_never_more_than_memory() {
    let store = store(4 * MIB);
    assert_eq!(store.stats().total_malloced, 0);
    for (round, len) in [0, 3000, 40, 70_000].into_iter().enumerate() {
        let value = vec![0; len];
        (0..8 * MIB / (len + 50)).for_each(|n| set(&store, round * MIB + n, &value, NOW));
        let stats = store.stats();
        let chunks = stats.classes.iter().map(|c| c.total_chunks * c.chunk_size);
        assert!(chunks.sum::<u64>() + stats.hash_bytes <= stats.total_malloced);
        assert!(stats.total_malloced <= 4 * MIB as u64);
    }
}

#[test]
fn items_are_denser_than_in_memcached() {
    // One shard of the default store, with its share of a process that needs 7 MiB itself.
    let resident = (64 + 7) as f64 / 4.0 * MIB as f64;
    for (len, memcached_bytes, gain) in [(32, 131.0, 1.35), (100, 209.0, 1.2), (1000, 1258.0, 1.0)]
    {
        let store = store(16 * MIB);
        fill(&store, 0, &vec![0; len]);
        let bytes = resident / store.stats().curr_items as f64;
        assert!(bytes * gain <= memcached_bytes, "{len}: {bytes}");
    }
}

#[test]
fn a_scan_leaves_the_items_in_use() {
    let store = store(4 * MIB);
    let first = fill(&store, 0, &[0; 100]);
    let hot = first..first + 10_000;
    hot.clone().for_each(|n| set(&store, n, &[0; 100], NOW));
    assert_eq!(hits(&store, hot.clone(), NOW), hot.len());
    (hot.end..hot.end + 5 * first).for_each(|n| set(&store, n, &[0; 100], NOW));
    assert!(hits(&store, hot.clone(), NOW) > hot.len() * 99 / 100);
}

#[test]
fn items_popular_long_ago_give_way_to_unread_ones() {
    let store = store(4 * MIB);
    let first = fill(&store, 0, &[0; 1000]);
    hits(&store, 0..first, NOW);
    let later = first..first + first / 2;
    later.clone().for_each(|n| set(&store, n, &[0; 1000], 3600));
    assert!(hits(&store, later.clone(), 3600) > later.len() * 99 / 100);
}

#[test]
fn expired_items_go_before_live_ones_of_any_class() {
    let store = store(4 * MIB);
    for n in 0..24_000 {
        set_until(&store, n, &[0; 100], [0, 10][n % 2], NOW);
    }
    (24_000..25_500).for_each(|n| set(&store, n, &[0; 1000], 10));
    let stats = store.stats();
    assert!(stats.evictions == 0 && stats.reclaimed > 5000);
    assert_eq!(hits(&store, 0..25_500, 10), 13_500);
}
