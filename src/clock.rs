//! A proxy's clock. Expiry runs on monotonic time, so a step of the wall clock neither shortens
//! nor lengthens the life of what is already stored.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

/// Time starts here so that the store can use 0 for "never" and 1 for "long ago".
const ORIGIN: u64 = 2_000_000;

/// It follows tokio's time, like every timer, so a paused runtime controls it.
#[derive(Clone, Copy)]
pub struct Clock {
    start: Instant,
    /// The Unix time at `start`.
    started: Duration,
    follows_wall: bool,
}

impl Clock {
    /// One that starts at this Unix time, and ignores the system's.
    pub fn starting_at(started: Duration) -> Self {
        Self { start: Instant::now(), started, follows_wall: false }
    }

    pub fn real() -> Self {
        Self { follows_wall: true, ..Self::starting_at(wall()) }
    }

    #[inline]
    pub fn now(&self) -> Time {
        Time(ORIGIN) + self.uptime()
    }

    pub fn instant(&self, time: Time) -> Instant {
        self.start + Duration::from_micros(time.0.saturating_sub(ORIGIN))
    }

    #[inline]
    pub fn uptime(&self) -> Duration {
        self.start.elapsed()
    }

    /// In Unix time. A later step of the wall clock does not change it.
    pub fn started(&self) -> Duration {
        self.started
    }

    pub fn unix_time(&self) -> Duration {
        if self.follows_wall { wall() } else { self.started + self.uptime() }
    }

    pub fn unix_seconds(&self) -> i64 {
        self.unix_time().as_secs() as i64
    }
}

fn wall() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Monotonic time, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Time(pub u64);

impl Time {
    #[inline]
    pub fn seconds(self) -> u32 {
        (self.0 / 1_000_000) as u32
    }

    #[inline]
    pub fn micros_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl std::ops::Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration.as_secs() * 1_000_000 + u64::from(duration.subsec_micros()))
    }
}

/// Whole seconds, rounded up.
pub fn ceil_seconds(duration: Duration) -> i32 {
    duration.as_millis().div_ceil(1000).min(i32::MAX as u128) as i32
}
