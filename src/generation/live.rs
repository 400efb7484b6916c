//! What the supervisor publishes for the workers and the admin port.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::Generation;

pub struct Live {
    pub current: ArcSwap<Generation>,
    pub reloads: Mutex<Reloads>,
    /// True from when the listeners accept until a shutdown begins.
    pub ready: AtomicBool,
    /// The number of workers, which a reload cannot change.
    pub threads: usize,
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

impl Live {
    pub fn new(generation: Arc<Generation>) -> Self {
        let reloads = Reloads { loaded_at: crate::clock::unix_seconds(), ..Reloads::default() };
        Self {
            threads: generation.config.threads,
            current: ArcSwap::new(generation),
            reloads: reloads.into(),
            ready: AtomicBool::new(false),
        }
    }
}
