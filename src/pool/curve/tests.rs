//! Cache-aside traffic against a pool that holds everything, on a paused clock.

use std::collections::HashMap;
use std::time::Duration;

use super::*;
use crate::buffer::Bytes;
use crate::protocol::Command;

const MIB: u64 = 1 << 20;
/// With its key and header, it takes a chunk of 1,184 bytes in memcached.
const VALUE: usize = 1000;

struct Rig {
    curve: Curve,
    clock: Clock,
    reading: Reading,
    /// When each key of the real pool expires.
    items: HashMap<Vec<u8>, u32>,
    value: Bytes,
    ttl: i32,
    copies: u64,
    tells_sizes: bool,
    /// Sampled keys: the others would only make the tests slow.
    keys: Vec<Key>,
}

impl Rig {
    fn new() -> Self {
        let curve = Curve::new(None);
        let keys = (0u32..).map(|number| Key::new(&number.to_le_bytes()));
        Self {
            keys: keys.filter(|key| curve.samples(key)).take(6000).collect(),
            curve,
            clock: Clock::starting_at(Duration::ZERO),
            reading: Reading::default(),
            items: HashMap::new(),
            value: Bytes::copy(&[0; VALUE]),
            ttl: 0,
            copies: 1,
            tells_sizes: true,
        }
    }

    fn send(&mut self, request: &Request, reply: &Reply, server: u64) {
        self.reading.outcomes[Outcome::of(request, reply) as usize] += 16;
        if self.curve.samples(&request.key) {
            self.curve.record(request, reply, server, &self.clock);
        }
    }

    /// Reads each of the keys, stores those that missed, and lets a second pass.
    async fn read(&mut self, keys: std::ops::Range<usize>) {
        let now = self.clock.now().seconds();
        for index in keys {
            let key = self.keys[index].clone();
            let get = Request::new(Command::Get, key.clone());
            if self.items.get(&*key).is_some_and(|&expires| expires > now) {
                let value = Some(self.value.clone()).filter(|_| self.tells_sizes);
                self.send(&get, &Reply { value, ..Reply::default() }, 0);
                continue;
            }
            self.send(&get, &Reply::miss(), 0);
            let expires = if self.ttl == 0 { u32::MAX } else { now + self.ttl as u32 };
            self.items.insert(key.to_vec(), expires);
            let set = Request::store(Command::Set, key, self.value.clone(), 0, self.ttl);
            (0..self.copies).for_each(|server| self.send(&set, &Reply::default(), server));
        }
        tokio::time::advance(Duration::from_secs(1)).await;
    }

    /// The curve after going round the keys so many times, as mebibytes and per cent of hits.
    async fn after(&mut self, rounds: usize, keys: std::ops::Range<usize>) -> Vec<(u64, u64)> {
        for _ in 0..rounds {
            self.read(keys.clone()).await;
            self.points();
        }
        self.points()
    }

    fn points(&self) -> Vec<(u64, u64)> {
        let points = self.curve.read(&self.reading, self.clock.now()).into_iter();
        let percent = |ratio: f64| (10.0 * ratio).round() as u64 * 10;
        points.filter_map(|it| Some((it.memory_bytes / MIB, percent(it.hit_ratio?)))).collect()
    }
}

/// 600 sampled keys stand for 9,600, which take 10.8 MiB. A loop over them hits once it fits.
#[tokio::test(start_paused = true)]
async fn the_curve_ends_where_everything_fits_and_counts_sizes_and_copies() {
    assert_eq!(Rig::new().points(), []);
    assert_eq!(Rig::new().after(40, 0..600).await, [(4, 0), (8, 0), (16, 100)]);
    let mut rig = Rig { value: Bytes::copy(&[0; VALUE / 2]), ..Rig::new() };
    assert_eq!(rig.after(40, 0..600).await, [(4, 0), (8, 100)]);
    let mut rig = Rig { copies: 2, ..Rig::new() };
    assert_eq!(rig.after(40, 0..600).await.last(), Some(&(32, 100)));
}

#[tokio::test(start_paused = true)]
async fn it_follows_traffic_that_shifts() {
    let mut rig = Rig::new();
    assert_eq!(rig.after(60, 0..100).await, [(4, 100)]);
    assert_eq!(rig.after(120, 100..400).await, [(4, 10), (8, 100)]);
    assert_eq!(rig.after(400, 400..500).await[0], (4, 100));
}

#[tokio::test(start_paused = true)]
async fn expired_items_miss_at_every_size_and_take_no_room() {
    let mut rig = Rig { ttl: 2, ..Rig::new() };
    assert_eq!(rig.after(20, 0..100).await, [(4, 50)]);
    for start in (100..2000).step_by(100) {
        rig.after(2, start..start + 100).await;
    }
    assert_eq!(rig.points(), [(4, 50)]);
}

/// The pool loses each item at once, as if it were small, and the client stores it again.
#[tokio::test(start_paused = true)]
async fn writes_that_a_larger_cache_would_not_get_do_not_put_off_its_expiry() {
    let mut rig = Rig { ttl: 5, ..Rig::new() };
    for _ in 0..40 {
        rig.read(0..100).await;
        rig.items.clear();
    }
    assert_eq!(rig.points(), [(4, 80)]);
}

#[tokio::test(start_paused = true)]
async fn deleted_and_flushed_items_miss_at_every_size() {
    let mut rig = Rig::new();
    for round in 0..20 {
        rig.after(2, 0..100).await;
        if round % 2 == 0 {
            rig.curve.flush(0, &rig.clock);
        } else {
            for index in 0..100 {
                let key = rig.keys[index].clone();
                rig.send(&Request::new(Command::Delete, key), &Reply::default(), 0);
            }
        }
        rig.items.clear();
    }
    assert_eq!(rig.points(), [(4, 50)]);
}

#[tokio::test(start_paused = true)]
async fn a_hot_key_that_is_not_sampled_still_counts() {
    let mut rig = Rig::new();
    rig.reading.outcomes[Outcome::Miss as usize] += 16 * 100 * 40;
    for _ in 0..40 {
        rig.read(0..100).await;
    }
    assert_eq!(rig.points(), [(4, 50)]);
}

#[tokio::test(start_paused = true)]
async fn memory_is_fixed_however_many_keys_come() {
    let mut rig = Rig::new();
    // Over three seconds, which keeps to the budget of samples.
    rig.read(0..2000).await;
    rig.read(2000..4000).await;
    assert_eq!(rig.after(1, 4000..6000).await.last(), Some(&(128, 0)));
    let ladder = rig.curve.ladder.lock();
    let items = Vec::from_iter(ladder.rungs.iter().map(|rung| rung.miniature.items()));
    assert!(items.iter().all(|items| (200..=2048).contains(items)), "{items:?}");
}

#[tokio::test(start_paused = true)]
async fn fewer_keys_are_sampled_while_there_are_too_many_samples() {
    let mut rig = Rig::new();
    let (mut samples, get) = (0, Request::new(Command::Get, rig.keys[0].clone()));
    while rig.curve.samples(&get.key) {
        rig.send(&get, &Reply::miss(), 0);
        samples += 1;
    }
    assert!((MOST_SAMPLES..20 * MOST_SAMPLES).contains(&samples), "{samples}");
    while !rig.curve.samples(&get.key) {
        rig.read(1..100).await;
        assert!(rig.clock.uptime() < Duration::from_secs(3600));
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_asks_for_no_value_does_not_make_its_item_small() {
    let (mut with_values, mut without) = (Rig::new(), Rig::new());
    without.tells_sizes = false;
    assert_eq!(without.after(12, 0..1000).await, with_values.after(12, 0..1000).await);
}
