//! What a proxy is handed rather than takes: the time, random numbers, the way to its servers and
//! a place for its counts. Nothing of this is global, so several proxies can share a process.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use super::dial::{Network, Sockets};
use super::directory::Directory;
use super::fleet::Fleet;
use super::refill::Refills;
use crate::clock::Clock;
use crate::meter::Meters;
use crate::store::{Settings, Store};

pub struct Host {
    pub clock: Clock,
    pub meters: Meters,
    pub directory: Directory,
    pub fleet: Fleet,
    pub refills: Refills,
    pub(super) has_slow: AtomicBool,
    pub(super) network: Box<dyn Network>,
    random: Mutex<Rng>,
    /// Seeds the stores' hash and the mask. It is apart from the random numbers, which servers see.
    secret: u64,
}

impl Host {
    /// The same arguments give the same behaviour.
    pub fn new(clock: Clock, seed: u64, network: Box<dyn Network>) -> Self {
        let random = Mutex::new(Rng::with_seed(seed));
        let (meters, directory, fleet, refills, has_slow) = Default::default();
        Self { clock, meters, directory, fleet, refills, has_slow, network, random, secret: seed }
    }

    /// This machine.
    pub fn real() -> Self {
        let [seed, secret] = [0, 1].map(|it| RandomState::new().hash_one(it));
        Self { secret, ..Self::new(Clock::real(), seed, Box::new(Sockets)) }
    }

    /// Whether any of its servers is slow. While none is, the plain path does not ask which.
    #[inline]
    pub fn has_slow(&self) -> bool {
        self.has_slow.load(Relaxed)
    }

    pub fn random(&self) -> MutexGuard<'_, Rng> {
        self.random.lock()
    }

    pub fn mask_keys(&self, prefixes: &[String]) {
        self.meters.mask.set(prefixes, self.secret);
    }

    pub fn store(&self, settings: Settings) -> Result<Arc<Store>, String> {
        Store::with_seed(settings, self.secret).map(Arc::new)
    }
}
