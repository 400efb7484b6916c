//! What calls take of `buffer_memory`, and when a worker may begin another.
//!
//! A call outweighs most values. Its journey and the future of each route that it is in are
//! charged to the budget, whether a client waits for it or not.

use std::cell::Cell;

use super::Answer;
use crate::buffer::{self, Charge};

/// A journey with its task, and what a route allocates besides its future: lists, keys, a mailbox.
const JOURNEY_BYTES: usize = 3 << 10;
const STEP_BYTES: usize = 512;
/// What a call is taken to need until it has run and been charged.
const EXPECTED_BYTES: usize = 16 << 10;
/// So many journeys may always run, so that a wait for room ends whatever else holds the memory.
const FEW: usize = 16;

#[inline]
pub(super) fn charge_for(answer: &Answer<'_>) -> Charge {
    Charge::new(size_of_val(&**answer) + STEP_BYTES)
}

/// One worker's calls.
#[derive(Default)]
pub struct Calls {
    journeys: Cell<usize>,
    unstarted: Cell<usize>,
}

impl Calls {
    /// Whether another may begin. It `is_urgent` if memory that is in use waits for it.
    #[inline]
    pub fn admit(&self, is_urgent: bool) -> bool {
        let expected = self.unstarted.get() * EXPECTED_BYTES;
        match is_urgent {
            true => self.journeys.get() < FEW || buffer::has_reserve(expected),
            false => buffer::has_room(expected),
        }
    }

    pub fn spawned(&self) {
        self.unstarted.update(|count| count + 1);
    }

    pub fn started(&self) {
        self.unstarted.update(|count| count - 1);
    }

    pub(super) fn begin_journey(&self) -> Charge {
        self.journeys.update(|count| count + 1);
        Charge::new(JOURNEY_BYTES)
    }

    pub(super) fn end_journey(&self) {
        self.journeys.update(|count| count - 1);
    }
}
