//! Miss ratios of five eviction policies on six cache-aside workloads.
//!
//! Run with `cargo bench --bench eviction`. Every policy sees the same seeded requests, has the
//! same bytes to spend and drops expired items at once, so only the choice of victim differs.
//! Four are the textbook policies, with exact bookkeeping. The fifth is the store's own, with a
//! queue in place of its pages.

use std::collections::VecDeque;

use fastrand::Rng;

#[expect(dead_code, reason = "no request here replaces an item")]
#[path = "../src/store/policy.rs"]
mod policy;

const KEYS: usize = 250_000;
const REQUESTS: usize = 1_500_000;
/// Requests that only warm the cache.
const WARM_UP: usize = 500_000;
const REQUESTS_PER_SECOND: usize = 12_500;
const CAPACITY_BYTES: usize = 4 << 20;
/// A 20-byte key, the header and a share of the index.
const OVERHEAD_BYTES: usize = 41;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Workload {
    Zipf,
    Scans,
    Ttls,
    Shift,
    Churn,
    Latest,
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Policy {
    Lru,
    SegmentedLru,
    Sieve,
    S3Fifo,
    Store,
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
            Workload::Scans if n % KEYS >= KEYS / 10 * 9 => (key, unseen) = (unseen, unseen + 1),
            Workload::Ttls => ttl = [2, 10, 60, 0][traits.usize(..4)],
            Workload::Shift if n >= REQUESTS / 2 => (key, len) = (key + KEYS, len * 5),
            Workload::Churn => key += KEYS * ((n + traits.usize(..KEYS)) / KEYS % 3),
            Workload::Latest => {
                key = KEYS + n / 8 - key;
                len = Rng::with_seed(key as u64).usize(50..350);
            }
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
    history: policy::History,
    /// How many ghosts there had been when this key became one.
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
    store: policy::Policy,
}

impl Cache {
    fn push(&mut self, key: usize, queue: usize, bytes: usize) {
        let slot = &mut self.slots[key];
        (slot.bytes, slot.queue, slot.ticket) = (bytes, queue, slot.ticket + 1);
        self.queues[queue].push_back((key, slot.ticket));
        self.store.enter(slot.history, bytes);
        self.bytes[queue] += bytes;
        self.items += 1;
    }

    fn remove(&mut self, key: usize) -> usize {
        let slot = &mut self.slots[key];
        self.bytes[slot.queue] -= slot.bytes;
        self.store.leave(slot.history, slot.bytes);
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
            Policy::Store => self.slots[key].history = self.store.read(self.slots[key].history),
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
        let slot = &mut self.slots[key];
        // No item is idle for long enough to count as abandoned, so time may as well stand still.
        self.store.take_in(bytes, CAPACITY_BYTES, 0);
        slot.history = self.store.arriving(remembered.then_some(slot.history.count()));
        slot.credit = 0;
        self.push(key, (remembered && self.policy == Policy::S3Fifo).into(), bytes);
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
        let slot = &mut self.slots[key];
        if self.policy == Policy::Store {
            slot.history = self.store.meet(slot.history);
            if !self.store.condemns(self.store.worth(slot.history, slot.bytes, 0)) {
                return self.requeue(key, 0);
            }
        } else if slot.credit > 0 {
            slot.credit -= 1;
            return self.requeue(key, 1);
        }
        self.retire(key, self.policy == Policy::S3Fifo && !from_main);
    }

    /// In the store, every key that goes leaves a ghost.
    fn retire(&mut self, key: usize, leaves_ghost: bool) {
        self.remove(key);
        if leaves_ghost || self.policy == Policy::Store {
            self.ghosts += 1;
            self.slots[key].ghost = Some(self.ghosts);
        }
    }
}

/// In per cent: of requests, and of bytes.
fn miss_ratios(policy: Policy, requests: &[Request]) -> String {
    let mut cache = Cache {
        policy,
        slots: vec![Slot::default(); 3 * KEYS],
        queues: Default::default(),
        bytes: [0; 2],
        items: 0,
        ghosts: 0,
        store: Default::default(),
    };
    let mut expiring = vec![Vec::<usize>::new(); REQUESTS / REQUESTS_PER_SECOND + 61];
    let (mut misses, mut missed_bytes) = (0, 0);
    for (n, &Request { key, bytes, ttl }) in requests.iter().enumerate() {
        let now = 1 + n / REQUESTS_PER_SECOND;
        while let Some(due) = expiring[now].pop() {
            if cache.slots[due].bytes > 0 && cache.slots[due].expires == now {
                cache.retire(due, false);
            }
        }
        if cache.slots[key].bytes > 0 {
            cache.hit(key);
            continue;
        }
        misses += usize::from(n >= WARM_UP);
        missed_bytes += bytes * usize::from(n >= WARM_UP);
        cache.insert(key, bytes);
        if ttl > 0 {
            cache.slots[key].expires = now + ttl;
            expiring[now + ttl].push(key);
        }
    }
    let bytes: usize = requests[WARM_UP..].iter().map(|request| request.bytes).sum();
    let percent = |part: usize, all: usize| 100.0 * part as f64 / all as f64;
    format!("{:.1}% ({:.1}%)", percent(misses, REQUESTS - WARM_UP), percent(missed_bytes, bytes))
}

fn main() {
    use {Policy::*, Workload::*};
    println!("| Workload | Skew | LRU | Segmented LRU | SIEVE | S3-FIFO | The store's |");
    println!("|---|---|---|---|---|---|---|");
    for skew in [0.8, 1.0] {
        for workload in [Zipf, Scans, Ttls, Shift, Churn, Latest] {
            let requests = requests(workload, skew);
            let ratios = [Lru, SegmentedLru, Sieve, S3Fifo, Store]
                .map(|policy| miss_ratios(policy, &requests));
            println!("| {workload:?} | {skew:.1} | {} |", ratios.join(" | "));
        }
    }
}
