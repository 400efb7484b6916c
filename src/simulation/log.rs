//! The true time of a run, and the account of it that a replay prints.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::fleet::events::Events;

const START: Duration = Duration::from_secs(1_800_000_000);

#[derive(Clone)]
pub struct Log {
    start: Instant,
    events: Arc<Mutex<Events>>,
    /// `None` unless someone will read it, since writing it is slow.
    text: Option<Arc<Mutex<String>>>,
}

impl Log {
    pub fn new(text: Option<Arc<Mutex<String>>>) -> Self {
        Self { start: Instant::now(), events: Arc::default(), text }
    }

    pub fn unix_time(&self) -> Duration {
        START + self.start.elapsed()
    }

    pub fn millis(&self, at: Instant) -> u64 {
        (at - self.start).as_millis() as u64
    }

    pub fn now(&self) -> u64 {
        self.millis(Instant::now())
    }

    pub fn events(&self) -> MutexGuard<'_, Events> {
        self.events.lock()
    }

    pub fn note(&self, line: impl FnOnce() -> String) {
        if let Some(text) = &self.text {
            _ = writeln!(text.lock(), "{:5} {}", self.start.elapsed().as_millis(), line());
        }
    }
}
