//! Racing threads: what is done through one entry is atomic.

use std::sync::Barrier;
use std::thread;

use super::{MIB, NOW, get, key, set, store};
use crate::store::{Entry, Item};

const THREADS: usize = 64;

/// Starts the threads together and adds up what they return.
fn race(work: impl Fn(usize) -> usize + Sync) -> usize {
    let (start, work) = (&Barrier::new(THREADS), &work);
    thread::scope(|scope| {
        let spawn = |id| {
            scope.spawn(move || {
                start.wait();
                work(id)
            })
        };
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        threads.into_iter().map(|t| t.join().unwrap()).sum()
    })
}

fn number(entry: &Entry) -> u64 {
    u64::from_le_bytes(entry.value().next().unwrap().try_into().unwrap())
}

fn write(entry: &mut Entry, number: u64) {
    let item = Item { cas: entry.next_cas(), ..Item::default() };
    entry.put(&item, &[&number.to_le_bytes()]);
}

#[test]
fn a_thousand_units_of_stock_have_a_thousand_winners() {
    let store = store(64 * MIB);
    write(&mut store.entry(b"sold", NOW), 0);
    let buy = |_: &u32| {
        let mut entry = store.entry(b"sold", NOW);
        let sold = number(&entry) + 1;
        write(&mut entry, sold);
        sold <= 1000
    };
    assert_eq!(race(|_| (0..100).filter(buy).count()), 1000);
}

#[test]
fn each_lock_has_one_owner() {
    let store = store(64 * MIB);
    let add = |&n: &usize| {
        let key = key(n);
        let mut entry = store.entry(&key, NOW);
        let absent = entry.item().is_none();
        if absent {
            write(&mut entry, 1);
        }
        absent
    };
    assert_eq!(race(|_| (0..500).filter(add).count()), 500);
}

#[test]
fn cas_loops_lose_no_update() {
    let store = store(64 * MIB);
    write(&mut store.entry(b"n", NOW), 0);
    let try_increment = || {
        let entry = store.entry(b"n", NOW);
        let (seen, cas) = (number(&entry), entry.item().unwrap().cas);
        drop(entry);
        thread::yield_now();
        let mut entry = store.entry(b"n", NOW);
        (entry.item().unwrap().cas == cas).then(|| write(&mut entry, seen + 1))
    };
    let done = race(|_| (0..).filter_map(|_| try_increment()).take(20).count());
    assert_eq!(number(&store.entry(b"n", NOW)), done as u64);
}

#[test]
fn values_stay_whole_through_eviction_and_maintenance() {
    let store = store(32 * MIB);
    let hits = race(|id| {
        let mut rng = fastrand::Rng::with_seed(id as u64);
        let step = |_: &u32| {
            let fill = rng.u8(..);
            let value = vec![fill; 1 + usize::from(fill) * 200];
            set(&store, rng.usize(..3000), &value, NOW);
            store.maintain(NOW);
            get(&store, rng.usize(..3000), NOW)
                .inspect(|got| assert!(*got == vec![got[0]; 1 + usize::from(got[0]) * 200]))
                .is_some()
        };
        (0..100).filter(step).count()
    });
    assert!(hits > 0 && store.stats().evictions > 0);
}

#[test]
fn cas_values_are_unique_rise_for_each_key_and_stay_small() {
    const WRITES: usize = 30_000;
    let store = super::store(64 * super::MIB);
    let write = || {
        let given =
            Vec::from_iter((0..WRITES).map(|n| store.entry(&super::key(n % 50), 2).next_cas()));
        assert!(given.iter().zip(&given[50..]).all(|(earlier, later)| earlier < later));
        given
    };
    let given = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(write)).map(|thread| thread.join().unwrap()).concat()
    });
    let distinct = std::collections::BTreeSet::from_iter(given);
    assert_eq!(distinct.len(), 3 * WRITES);
    assert!(distinct.iter().all(|&cas| (1..4 * WRITES as u64).contains(&cas)));
}
