//! How much the store holds, and what it keeps when it is full.

use super::{MIB, NOW, get, hits, key, set, set_until, store};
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
    for memory in [4 * MIB, 8 * MIB] {
        let store = store(memory);
        let first = fill(&store, 0, &[1; 50]);
        let index_bytes = store.stats().hash_bytes;
        for n in first..first + 60 {
            let value = vec![n as u8; 500_000];
            set(&store, n, &value, NOW);
            assert!(get(&store, n, NOW) == Some(value));
            hits(&store, first.max(n - 6)..n, NOW);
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
fn an_item_costs_little_more_than_its_key_and_value() {
    // Bytes beyond the key and value: header, rounding, index, ghosts and tables.
    for (len, most) in [(77, 23), (100, 20), (333, 31), (1000, 55), (5000, 200)] {
        let store = store(16 * MIB);
        fill(&store, 0, &vec![0; len]);
        let bytes = 16 * MIB / store.stats().curr_items as usize;
        assert!(bytes <= 20 + len + most, "{len}: {bytes}");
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
fn unread_items_go_roughly_in_the_order_in_which_they_came() {
    for is_read in [false, true] {
        let store = store(2 * MIB);
        set(&store, 0, b"v", NOW);
        hits(&store, 0..is_read.into(), NOW);
        let room = fill(&store, 1, &[0; 100]);
        let kept = if is_read { room / 6 } else { room * 9 / 10 };
        for n in room..6 * room {
            set(&store, n, &[0; 100], NOW);
            assert!(store.entry(&key(n - kept), NOW).item().is_some(), "{is_read}: {n}");
        }
    }
}

#[test]
fn what_is_just_written_stays_in_a_store_where_everything_has_been_read() {
    let store = store(4 * MIB);
    let first = fill(&store, 0, &[0; 100]);
    (0..3).for_each(|_| _ = hits(&store, 0..first, NOW));
    let mut rng = fastrand::Rng::with_seed(1);
    for n in first..2 * first {
        // The holes lie anywhere, and so also just ahead of the hand.
        if n % 2 == 0 {
            store.entry(&key(rng.usize(..first)), NOW).remove();
        }
        set(&store, n, &[0; 300][..rng.usize(90..300)], NOW);
        assert!(n < first + 5 || store.entry(&key(n - 5), NOW).item().is_some(), "{n}");
    }
}

/// Reads keys at random and stores those that miss. Returns the share of hits in the last half.
fn hit_ratio(store: &Store, reads: usize, mut next: impl FnMut(usize) -> (usize, usize)) -> f64 {
    let mut hits = 0;
    for read in 0..reads {
        let (n, len) = next(read);
        match get(store, n, NOW) {
            Some(_) => hits += usize::from(read >= reads / 2),
            None => set(store, n, &[0; 20_000][..len], NOW),
        }
    }
    hits as f64 / (reads / 2) as f64
}

#[test]
fn of_items_read_equally_often_the_small_ones_stay() {
    let (store, mut rng) = (store(2 * MIB), fastrand::Rng::with_seed(1));
    // The small half takes 1.3 MiB, and without regard to size a fifth of the reads would hit.
    let ratio = hit_ratio(&store, 100_000, |_| {
        let n = rng.usize(..10_000);
        (n, [230, 1800][n % 2])
    });
    assert!(ratio > 0.45, "{ratio}");
}

#[test]
fn a_large_item_that_is_read_often_stays_among_small_ones() {
    let (store, mut rng) = (store(2 * MIB), fastrand::Rng::with_seed(1));
    hit_ratio(&store, 150_000, |read| match read % 200 {
        0 => (read / 200 % 10, 20_000),
        _ => (rng.usize(10..60_000), 50),
    });
    assert_eq!(hits(&store, 0..10, NOW), 10);
}

#[test]
fn items_that_are_no_longer_read_give_way_to_those_that_are() {
    let (store, mut rng) = (store(2 * MIB), fastrand::Rng::with_seed(1));
    for first in [0, 10_000, 20_000] {
        let ratio = hit_ratio(&store, 50_000, |_| (first + rng.usize(..3000), 500));
        assert!(ratio > 0.95, "{first}: {ratio}");
    }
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
