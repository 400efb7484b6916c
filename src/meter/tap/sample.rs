//! Picks the requests that `top` counts, so that its cost hardly grows with the traffic.
//!
//! Requests fall into classes by the power of two of their size, with errors apart. In each second a
//! class starts with every request, and halves its rate after each [`STEP`] samples. So light traffic
//! is counted exactly, and a rare huge value is seen however many small ones surround it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::clock::Time;
use crate::meter::Outcome;

pub const STEP: u32 = 512;
const SIZES: usize = 33;

#[derive(Default)]
struct Class {
    /// How many requests are to be passed over before the next sample, and how many in all.
    left: Cell<u32>,
    gap: Cell<u32>,
    samples: Cell<u32>,
}

pub struct Sample {
    classes: [Class; 2 * SIZES],
    until: Cell<Time>,
    random: RefCell<fastrand::Rng>,
}

impl Sample {
    pub fn new(seed: u64) -> Self {
        Self {
            classes: std::array::from_fn(|_| Class::default()),
            until: Cell::default(),
            random: fastrand::Rng::with_seed(seed).into(),
        }
    }

    pub fn restart(&self) {
        self.until.take();
    }

    #[inline]
    pub fn keep_time(&self, now: Time) {
        if now >= self.until.get() {
            self.until.set(now + Duration::from_secs(1));
            for Class { left, gap, samples } in &self.classes {
                [left, gap, samples].into_iter().for_each(|count| count.set(0));
            }
        }
    }

    /// How many requests this one stands for, which is 0 unless it is a sample.
    #[inline(always)]
    pub fn weigh(&self, size: usize, outcome: Outcome) -> u32 {
        let by_size = (size as u32).leading_zeros() as usize;
        let class = &self.classes[2 * by_size + usize::from(outcome == Outcome::Error)];
        match class.left.get().checked_sub(1) {
            Some(left) => {
                class.left.set(left);
                0
            }
            None => self.take(class),
        }
    }

    #[inline(never)]
    fn take(&self, class: &Class) -> u32 {
        class.samples.update(|samples| samples + 1);
        let stride = 1 << (class.samples.get() / STEP).min(16);
        // A fixed stride could fall in step with a client's pattern.
        class.left.set(self.random.borrow_mut().u32(..2 * stride - 1));
        class.gap.replace(class.left.get()) + 1
    }
}
