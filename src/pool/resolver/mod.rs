//! Turns names into addresses, for servers and for discovery.
//!
//! One [`Resolver`] serves a whole proxy and outlives reloads, so what it has learnt does too.

mod dns;
mod host;
mod trail;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use dns::{Dns, Unresolved};
pub use host::HostName;
pub use trail::Trail;

/// Each lookup by the system takes a thread, for as long as the name servers are silent.
const MOST_THREADS: usize = 32;

pub struct Resolver {
    pub dns: Dns,
    hosts: Mutex<HashMap<String, Weak<HostName>>>,
    threads: Arc<Semaphore>,
    has_moved: AtomicBool,
}

impl Resolver {
    /// Uses the system's name servers if none are given.
    pub fn new(nameservers: Vec<SocketAddr>) -> Arc<Self> {
        Arc::new(Self {
            dns: Dns::new(nameservers),
            hosts: Mutex::default(),
            threads: Semaphore::new(MOST_THREADS).into(),
            has_moved: AtomicBool::new(false),
        })
    }

    /// The name's addresses are remembered for as long as this is held. Nothing is asked yet.
    pub fn host(self: &Arc<Self>, name: &str) -> Arc<HostName> {
        let mut hosts = self.hosts.lock();
        let known = hosts.entry(name.into()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let host = Arc::new(HostName::new(name.into(), self.clone()));
            *known = Arc::downgrade(&host);
            host
        })
    }

    /// Starts the lookups that are due, so that a connection seldom waits for one.
    pub fn refresh(&self) {
        self.hosts.lock().retain(|_, host| host.upgrade().map(HostName::refresh).is_some());
    }

    /// Whether some host has moved since the last call.
    pub fn take_moved(&self) -> bool {
        self.has_moved.swap(false, Relaxed)
    }
}
