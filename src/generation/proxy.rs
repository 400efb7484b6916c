//! One running proxy, as its threads share it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::Generation;
use crate::pool::Host;

pub struct Proxy {
    pub host: Arc<Host>,
    pub current: ArcSwap<Generation>,
    pub reloads: Mutex<Reloads>,
    /// True from when the listeners accept until a shutdown begins.
    pub ready: AtomicBool,
    /// The number of workers, which a reload cannot change.
    pub threads: usize,
    /// The counters at the last `stats reset`. Metrics never reset.
    pub stats_baseline: Mutex<BTreeMap<&'static str, u64>>,
    /// Each datagram that is being answered has a clone, so that a stop can wait for it.
    pub datagrams: Arc<()>,
    clients: AtomicU64,
}

#[derive(Clone, Default)]
pub struct Reloads {
    /// Why the files on disk are not the ones serving, if they are not.
    pub error: Option<String>,
    /// When the serving config was loaded, in Unix seconds.
    pub loaded_at: i64,
    /// Changed settings that are not in effect.
    pub needs_restart: Vec<String>,
}

impl Proxy {
    pub fn new(generation: Arc<Generation>, threads: usize) -> Arc<Self> {
        let host = generation.state.host.clone();
        let reloads = Reloads { loaded_at: host.clock.unix_seconds(), ..Reloads::default() };
        Arc::new(Self {
            host,
            threads,
            current: ArcSwap::new(generation),
            reloads: reloads.into(),
            ready: AtomicBool::new(false),
            stats_baseline: Mutex::default(),
            datagrams: Arc::default(),
            clients: AtomicU64::new(0),
        })
    }

    /// A number for a new client, which no other has had.
    pub fn next_client(&self) -> u64 {
        self.clients.fetch_add(1, Relaxed) + 1
    }
}
