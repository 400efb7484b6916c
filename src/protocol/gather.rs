//! The get whose reply is being read: which of its keys each hit is for.
//!
//! Hits may come in any order, so a key that was passed over is a miss only at `END`. Until then
//! such keys stay at the front of the queue, in no particular order.

use std::collections::{HashMap, VecDeque};

use xxhash_rust::xxh3::xxh3_64;

use super::Reply;
use super::decode::Expected;

#[derive(Default)]
pub(super) struct Gather {
    /// Its reply has begun, and every key that it still has in the queue is marked as merged.
    pub is_open: bool,
    passed: usize,
    /// The places of each key hash, kept from the first hit that comes out of order.
    places: Option<HashMap<u64, Vec<usize>>>,
    /// How many keys have left the queue since then. A place is an index plus this.
    taken: usize,
    /// What the server said of some key, without naming it.
    pub error: Option<Reply>,
}

impl Gather {
    /// The first key that has been neither answered nor passed over.
    #[inline(always)]
    pub fn next<'a, T>(&self, waiting: &'a VecDeque<(Expected, T)>) -> Option<&'a Expected> {
        let (next, _) = waiting.get(self.passed)?;
        (next.merged || !self.is_open).then_some(next)
    }

    #[inline(always)]
    pub fn take_next<T>(&mut self, waiting: &mut VecDeque<(Expected, T)>) -> Option<T> {
        self.take(self.passed, waiting)
    }

    pub fn open<T>(&mut self, waiting: &mut VecDeque<(Expected, T)>) {
        if !std::mem::replace(&mut self.is_open, true) {
            waiting.front_mut().into_iter().for_each(|(first, _)| first.merged = true);
        }
    }

    /// The index of the request that a hit on this key answers.
    #[inline]
    pub fn find<T>(&mut self, key: &[u8], waiting: &mut VecDeque<(Expected, T)>) -> Option<usize> {
        self.open(waiting);
        while let Some(next) = self.next(waiting) {
            if *next.key == *key {
                return Some(self.passed);
            }
            self.passed += 1;
        }
        self.find_passed(key, waiting)
    }

    #[cold]
    fn find_passed<T>(&mut self, key: &[u8], waiting: &VecDeque<(Expected, T)>) -> Option<usize> {
        let places = self.places.get_or_insert_with(|| {
            let mut places = HashMap::<_, Vec<_>>::new();
            for (index, (next, _)) in waiting.range(..self.passed).enumerate().rev() {
                places.entry(next.key.hash()).or_default().push(index);
            }
            places
        });
        let places = places.get_mut(&xxh3_64(key))?;
        // A key that has left its place is forgotten only here, so that moving one costs no search.
        loop {
            let index = places.last()?.checked_sub(self.taken);
            if index.is_some_and(|index| *waiting[index].0.key == *key) {
                return index;
            }
            places.pop();
        }
    }

    /// Removes a request, and moves the first in the queue to its place.
    #[inline(always)]
    pub fn take<T>(&mut self, index: usize, waiting: &mut VecDeque<(Expected, T)>) -> Option<T> {
        if let Some(places) = &mut self.places {
            places.entry(waiting.front()?.0.key.hash()).or_default().push(self.taken + index);
            (self.passed, self.taken) = (self.passed - 1, self.taken + 1);
        }
        self.is_open = true;
        if index > 0 {
            waiting.swap(0, index);
        }
        waiting.pop_front().map(|(_, owner)| owner)
    }

    /// Gives the same reply to every key of the command at the front that is still waiting.
    #[inline]
    pub fn end<T>(
        &mut self,
        reply: Reply,
        waiting: &mut VecDeque<(Expected, T)>,
        deliver: &mut impl FnMut(T, Reply),
    ) {
        let reply = self.error.take().unwrap_or(reply);
        let mut first = !self.is_open;
        *self = Self::default();
        while let Some((_, owner)) = waiting.pop_front_if(|(next, _)| first || next.merged) {
            first = false;
            deliver(owner, reply.clone());
        }
    }
}
