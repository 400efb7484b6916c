//! The process's clocks. Expiry runs on the monotonic one, so a step of the wall clock
//! neither shortens nor lengthens the life of what is already stored.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// Time starts here so that the store can use 0 for "never" and 1 for "long ago".
const ORIGIN: u64 = 2_000_000;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Monotonic time, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Time(pub u64);

impl Time {
    #[inline]
    pub fn now() -> Self {
        let elapsed = START.elapsed();
        Self(ORIGIN + elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros()))
    }

    #[inline]
    pub fn seconds(self) -> u32 {
        (self.0 / 1_000_000) as u32
    }

    #[inline]
    pub fn micros_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub fn instant(self) -> tokio::time::Instant {
        (*START + Duration::from_micros(self.0.saturating_sub(ORIGIN))).into()
    }
}

impl std::ops::Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration.as_secs() * 1_000_000 + u64::from(duration.subsec_micros()))
    }
}

pub fn uptime() -> Duration {
    START.elapsed()
}

pub fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub fn unix_seconds() -> i64 {
    unix_time().as_secs() as i64
}

/// Whole seconds, rounded up.
pub fn ceil_seconds(duration: Duration) -> i32 {
    duration.as_millis().div_ceil(1000).min(i32::MAX as u128) as i32
}
