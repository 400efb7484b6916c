//! The CPU time that a script has used, so that a throttled or stopped process is not held against it.
//!
//! Reading the thread's CPU clock is a system call and reading the wall clock is not. The wall
//! clock therefore stands in for up to one `GRAIN`, and a shorter call makes no system call.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// The most that a reading can be too high.
pub(super) const GRAIN: Duration = Duration::from_micros(200);

/// Starts at its first reading.
#[derive(Default)]
pub(super) struct Stopwatch(Cell<Option<Lap>>);

#[derive(Clone, Copy)]
struct Lap {
    reading: Duration,
    wall: Instant,
    cpu: Option<Duration>,
}

impl Stopwatch {
    #[inline]
    pub fn reset(&self) {
        self.0.set(None);
    }

    #[inline]
    pub fn is_started(&self) -> bool {
        self.0.get().is_some()
    }

    /// A first lap that outlasts the grain counts as one grain, since nothing says how much of it
    /// the thread ran.
    pub fn read(&self) -> Duration {
        let wall = Instant::now();
        let lap = self.0.get().unwrap_or(Lap { reading: Duration::ZERO, wall, cpu: None });
        if wall - lap.wall < GRAIN {
            self.0.set(Some(lap));
            return lap.reading + (wall - lap.wall);
        }
        let cpu = cpu_time();
        let reading = lap.reading + lap.cpu.map_or(GRAIN, |since| cpu.saturating_sub(since));
        self.0.set(Some(Lap { reading, wall, cpu: Some(cpu) }));
        reading
    }

    /// Starts it at `reading` with a system call, so that the first lap counts in full.
    pub fn start_exactly(&self, reading: Duration) {
        self.0.set(Some(Lap { reading, wall: Instant::now(), cpu: Some(cpu_time()) }));
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
