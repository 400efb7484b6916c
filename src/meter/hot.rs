//! Finds the most requested keys in fixed memory.
//!
//! Each key votes in one bucket: for itself, or against the leader. Votes halve every second, so
//! a leader's count is about its requests in the last two seconds.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use crate::clock::Time;
use crate::protocol::{Key, MAX_KEY};

const BUCKETS: usize = 512;

#[derive(Clone)]
struct Bucket {
    hash: u64,
    votes: u32,
    second: u32,
    len: u8,
    key: [u8; MAX_KEY],
    listener: Option<Arc<str>>,
}

pub struct HotKey {
    pub key: Vec<u8>,
    /// The one that its latest sample came by.
    pub listener: Option<Arc<str>>,
    pub requests_per_second: u32,
}

fn place(key: &Key) -> usize {
    (key.hash() >> 32) as usize % BUCKETS
}

impl Bucket {
    fn votes_at(&self, second: u32) -> u32 {
        self.votes.checked_shr(second.saturating_sub(self.second)).unwrap_or(0)
    }
}

/// Picks one thread's samples: one request in [`Sampler::STRIDE`], on average.
pub struct Stride {
    left: Cell<u32>,
    random: RefCell<fastrand::Rng>,
}

impl Stride {
    pub fn new(seed: u64) -> Self {
        Self { left: Cell::default(), random: fastrand::Rng::with_seed(seed).into() }
    }

    #[inline]
    pub fn takes_sample(&self) -> bool {
        let left = self.left.get().checked_sub(1);
        // A fixed stride could fall in step with a client's pattern.
        self.left
            .set(left.unwrap_or_else(|| self.random.borrow_mut().u32(..2 * Sampler::STRIDE - 1)));
        left.is_none()
    }
}

/// Takes no memory until the first key is recorded.
#[derive(Default)]
pub struct Sampler(OnceLock<Box<[Mutex<Bucket>]>>);

impl Sampler {
    /// One request in this many is recorded, with this weight.
    pub const STRIDE: u32 = 64;

    /// Adds `weight` requests for the key and returns its count, which is 0 unless it is a leader.
    pub fn record(&self, key: &Key, weight: u32, now: Time) -> u32 {
        self.vote(key, weight, now).map_or(0, |bucket| bucket.votes)
    }

    /// The same, without adding any.
    pub fn count(&self, key: &Key, now: Time) -> u32 {
        let bucket = self.0.get().map(|buckets| buckets[place(key)].lock());
        bucket.filter(|it| it.hash == key.hash()).map_or(0, |it| it.votes_at(now.seconds()))
    }

    /// Adds a client's request that the [`Stride`] has picked.
    pub fn sample(&self, key: &Key, listener: &Arc<str>, now: Time) {
        if let Some(mut bucket) = self.vote(key, Self::STRIDE, now)
            && bucket.listener.as_ref() != Some(listener)
        {
            bucket.listener = Some(listener.clone());
        }
    }

    /// Returns the key's bucket if it leads there.
    fn vote(&self, key: &Key, weight: u32, now: Time) -> Option<MutexGuard<'_, Bucket>> {
        const EMPTY: Bucket =
            Bucket { hash: 0, votes: 0, second: 0, len: 0, key: [0; MAX_KEY], listener: None };
        let buckets = self.0.get_or_init(|| (0..BUCKETS).map(|_| Mutex::new(EMPTY)).collect());
        let mut bucket = buckets[place(key)].lock();
        (bucket.votes, bucket.second) = (bucket.votes_at(now.seconds()), now.seconds());
        if bucket.hash != key.hash() {
            if bucket.votes > weight {
                bucket.votes -= weight;
                return None;
            }
            let len = key.len().min(MAX_KEY);
            bucket.key[..len].copy_from_slice(&key[..len]);
            (bucket.hash, bucket.len, bucket.votes) = (key.hash(), len as u8, 0);
        }
        bucket.votes = bucket.votes.saturating_add(weight);
        Some(bucket)
    }

    /// The hottest keys that were sampled more than once.
    pub fn hottest(&self, most: usize, now: Time) -> Vec<HotKey> {
        // The votes span the halved past, worth one second, and the part of this one gone by.
        let span = 1.0 + (now.0 % 1_000_000) as f64 / 1e6;
        let mut keys: Vec<_> = (self.0.get().into_iter().flatten().map(|it| it.lock().clone()))
            .map(|bucket| (bucket.votes_at(now.seconds()), bucket))
            .filter(|(votes, _)| *votes > 2 * Self::STRIDE)
            .map(|(votes, bucket)| HotKey {
                key: bucket.key[..bucket.len.into()].to_vec(),
                listener: bucket.listener,
                requests_per_second: (f64::from(votes) / span) as u32,
            })
            .collect();
        keys.sort_by_key(|it| std::cmp::Reverse(it.requests_per_second));
        keys.truncate(most);
        keys
    }
}
