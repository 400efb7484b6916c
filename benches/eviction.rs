//! Miss ratios of four eviction policies on four cache-aside workloads.
//!
//! Run with `cargo bench --bench eviction`. Every policy sees the same seeded requests, has the
//! same bytes to spend and drops expired items at once, so only the choice of victim differs.
//! These are the textbook policies, with exact bookkeeping; the store itself is not involved.

use std::collections::VecDeque;

use fastrand::Rng;

const KEYS: usize = 1_000_000;
const REQUESTS: usize = 6_000_000;
/// Requests that only warm the cache.
const WARM_UP: usize = 2_000_000;
const REQUESTS_PER_SECOND: usize = 50_000;
const CAPACITY_BYTES: usize = 16 << 20;
/// A 20-byte key, the header and a share of the index.
const OVERHEAD_BYTES: usize = 54;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Workload {
    Zipf,
    Scans,
    Ttls,
    Shift,
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Policy {
    Lru,
    SegmentedLru,
    Sieve,
    S3Fifo,
}

struct Request {
    key: usize,
    bytes: usize,
    /// Seconds; 0 for none.
    ttl: usize,
}

fn requests(workload: Workload, skew: f64) -> Vec<Request> {
    let mut total = 0.0;
    let cumulative: Vec<f64> = (1..=KEYS)
        .map(|rank| {
            total += (rank as f64).powf(-skew);
            total
        })
        .collect();
    let mut rng = Rng::with_seed(1);
    let mut unseen = 2 * KEYS;
    let request = |n: usize| {
        let point = rng.f64() * total;
        let mut key = cumulative.partition_point(|&sum| sum < point);
        let mut traits = Rng::with_seed(key as u64);
        let (mut len, mut ttl) = (traits.usize(50..350), 0);
        match workload {
            Workload::Scans if n % 1_000_000 >= 900_000 => (key, unseen) = (unseen, unseen + 1),
            Workload::Ttls => ttl = [2, 10, 60, 0][traits.usize(..4)],
            Workload::Shift if n >= REQUESTS / 2 => (key, len) = (key + KEYS, len * 5),
            _ => {}
        }
        let bytes = OVERHEAD_BYTES + len;
        Request { key, bytes, ttl }
    };
    (0..REQUESTS).map(request).collect()
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// 0 while the key is absent.
    bytes: usize,
    queue: usize,
    /// Tells the key's current queue entry from those it has left behind.
    ticket: u32,
    expires: usize,
    credit: u8,
    /// S3-FIFO: how many ghosts there had been when this key became one.
    ghost: Option<usize>,
}

/// Queue 0 is probation and queue 1 is protected or main. SIEVE has one queue, held here in two
/// parts: 1 is what its hand has passed, and 0 what lies ahead.
struct Cache {
    policy: Policy,
    slots: Vec<Slot>,
    queues: [VecDeque<(usize, u32)>; 2],
    bytes: [usize; 2],
    items: usize,
    ghosts: usize,
}

impl Cache {
    fn push(&mut self, key: usize, queue: usize, bytes: usize) {
        let slot = &mut self.slots[key];
        (slot.bytes, slot.queue, slot.ticket) = (bytes, queue, slot.ticket + 1);
        self.queues[queue].push_back((key, slot.ticket));
        self.bytes[queue] += bytes;
        self.items += 1;
    }

    fn remove(&mut self, key: usize) -> usize {
        let slot = &mut self.slots[key];
        self.bytes[slot.queue] -= slot.bytes;
        self.items -= 1;
        slot.ticket += 1;
        std::mem::take(&mut slot.bytes)
    }

    fn requeue(&mut self, key: usize, queue: usize) {
        let bytes = self.remove(key);
        self.push(key, queue, bytes);
    }

    fn oldest(&mut self, queue: usize) -> Option<usize> {
        std::iter::from_fn(|| self.queues[queue].pop_front())
            .find(|&(key, ticket)| self.slots[key].ticket == ticket)
            .map(|(key, _)| key)
    }

    fn hit(&mut self, key: usize) {
        match self.policy {
            Policy::Lru => self.requeue(key, 0),
            Policy::SegmentedLru => {
                self.requeue(key, 1);
                while self.bytes[1] > CAPACITY_BYTES / 10 * 8 {
                    let demoted = self.oldest(1).expect("the queue holds bytes");
                    self.requeue(demoted, 0);
                }
            }
            Policy::Sieve => self.slots[key].credit = 1,
            Policy::S3Fifo => self.slots[key].credit = (self.slots[key].credit + 1).min(3),
        }
    }

    fn insert(&mut self, key: usize, bytes: usize) {
        self.wrap_hand();
        while self.bytes[0] + self.bytes[1] + bytes > CAPACITY_BYTES {
            self.advance();
            self.wrap_hand();
        }
        let ghost = self.slots[key].ghost.take();
        let remembered = ghost.is_some_and(|at| self.ghosts - at < self.items);
        self.slots[key].credit = 0;
        self.push(key, remembered.into(), bytes);
    }

    /// SIEVE's hand returns to the oldest item as soon as it has passed the newest.
    fn wrap_hand(&mut self) {
        if self.policy == Policy::Sieve && self.bytes[0] == 0 {
            while let Some(key) = self.oldest(1) {
                self.requeue(key, 0);
            }
        }
    }

    /// Evicts or spares the next candidate.
    fn advance(&mut self) {
        let from_main = self.policy == Policy::S3Fifo && self.bytes[0] < CAPACITY_BYTES / 10;
        let key = self.oldest(from_main.into()).expect("the cache is full");
        if self.slots[key].credit > 0 {
            self.slots[key].credit -= 1;
            return self.requeue(key, 1);
        }
        self.remove(key);
        if self.policy == Policy::S3Fifo && !from_main {
            self.ghosts += 1;
            self.slots[key].ghost = Some(self.ghosts);
        }
    }
}

fn miss_ratio(policy: Policy, requests: &[Request]) -> f64 {
    let mut cache = Cache {
        policy,
        slots: vec![Slot::default(); 3 * KEYS],
        queues: Default::default(),
        bytes: [0; 2],
        items: 0,
        ghosts: 0,
    };
    let mut expiring = vec![Vec::<usize>::new(); REQUESTS / REQUESTS_PER_SECOND + 61];
    let mut misses = 0;
    for (n, &Request { key, bytes, ttl }) in requests.iter().enumerate() {
        let now = 1 + n / REQUESTS_PER_SECOND;
        while let Some(due) = expiring[now].pop() {
            if cache.slots[due].bytes > 0 && cache.slots[due].expires == now {
                cache.remove(due);
            }
        }
        if cache.slots[key].bytes > 0 {
            cache.hit(key);
            continue;
        }
        misses += usize::from(n >= WARM_UP);
        cache.insert(key, bytes);
        if ttl > 0 {
            cache.slots[key].expires = now + ttl;
            expiring[now + ttl].push(key);
        }
    }
    misses as f64 / (REQUESTS - WARM_UP) as f64
}

fn main() {
    use {Policy::*, Workload::*};
    println!("| Workload | Skew | LRU | Segmented LRU | SIEVE | S3-FIFO |");
    println!("|---|---|---|---|---|---|");
    for skew in [0.8, 1.0] {
        for workload in [Zipf, Scans, Ttls, Shift] {
            let requests = requests(workload, skew);
            let ratios = [Lru, SegmentedLru, Sieve, S3Fifo]
                .map(|policy| format!("{:.1}%", 100.0 * miss_ratio(policy, &requests)));
            println!("| {workload:?} | {skew:.1} | {} |", ratios.join(" | "));
        }
    }
}
