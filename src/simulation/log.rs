//! The true time of a run, and the account of it that a replay prints.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const START: Duration = Duration::from_secs(1_800_000_000);

#[derive(Clone)]
pub struct Log {
    start: Instant,
    /// `None` unless someone will read it, since writing it is slow.
    text: Option<Arc<Mutex<String>>>,
}

impl Log {
    pub fn new(text: Option<Arc<Mutex<String>>>) -> Self {
        Self { start: Instant::now(), text }
    }

    pub fn unix_time(&self) -> Duration {
        START + self.start.elapsed()
    }

    pub fn note(&self, line: impl FnOnce() -> String) {
        if let Some(text) = &self.text {
            _ = writeln!(text.lock(), "{:5} {}", self.start.elapsed().as_millis(), line());
        }
    }
}
