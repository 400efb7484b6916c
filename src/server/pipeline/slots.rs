//! A client's requests in the order that they came, each in one state.
//!
//! | From | To | When |
//! |---|---|---|
//! | new | `Sent`, `Local`, `Done` | Its plan ends at a server, at an embedded store, or in a reply. |
//! | new, `Sent`, `Local` | `Queued` | A route must be called, or an earlier request is in the way. |
//! | `Queued` | `Called` | No earlier request on its key is unfinished. |
//! | `Local` | `Sent` | The store will answer later. |
//! | `Sent`, `Local`, `Called` | `Done` | Its reply has come. |
//! | `Sent`, `Local`, `Called` | `Dropped` | There is no room for its reply. |
//! | `Local`, `Queued` | `Dropped` | A reload has replaced the tree that it was planned on. |
//! | `Dropped` | as new | There is room. |
//!
//! Every change goes through [`Slots::change`], which keeps the count of each state.

use std::collections::VecDeque;
use std::ops::{Deref, Index, IndexMut};
use std::rc::Rc;
use std::sync::Arc;

use crate::clock::Time;
use crate::meter::Meter;
use crate::protocol::{Form, Reply, Request};
use crate::route::{Journey, Leaf, Node, Replay, Terms};

/// The end of a plan on the plain path.
pub(super) struct Target {
    pub leaf: Rc<Leaf>,
    pub fallback: Rc<Node>,
    pub terms: Option<Box<Terms>>,
}

impl Target {
    /// What the server gets for the client's request.
    #[inline(always)]
    pub fn request<'a>(&'a self, client: &'a Request) -> &'a Request {
        self.terms.as_ref().and_then(|terms| terms.request.as_ref()).unwrap_or(client)
    }
}

pub(super) enum State {
    /// Between two of the others.
    Vacant,
    /// Waits for its turn at `route`, perhaps with what the plain path got.
    Queued {
        route: Rc<Node>,
        replay: Option<Box<Replay>>,
    },
    /// Waits to be run on an embedded store, with the rest of its batch.
    Local(Target),
    Sent(Target),
    /// In a task of its own.
    Called(Option<Rc<Journey>>),
    /// Waits for room for a value of this size, and is then planned afresh.
    Dropped(usize),
    Done(Reply),
}

/// What a reply needs comes first, so that taking one in touches few cache lines.
#[repr(C)]
pub(super) struct Slot {
    state: State,
    pub started: Time,
    pub meter: Option<Rc<Arc<Meter>>>,
    pub form: Form,
    guarded: bool,
    pub writes: bool,
    /// Another request on its key could get a different reply by going first.
    pub needs_order: bool,
    /// Its limits have let it through before: its plan had to wait, or its reply was dropped.
    pub is_repeat: bool,
    /// Known to share its key with no earlier request.
    pub is_first: bool,
    /// Equal for any two keys that may be stored as one.
    pub stem: u32,
    pub request: Request,
}

impl Slot {
    #[inline(always)]
    pub fn state(&self) -> &State {
        &self.state
    }
}

/// How many slots are in each state, or have each mark.
#[derive(Default)]
pub(super) struct Counts {
    /// `Sent` or `Called`.
    pub running: usize,
    pub queued: usize,
    pub local: usize,
    pub dropped: usize,
    pub guarded: usize,
    pub in_order: usize,
    /// The size of their values.
    pub bytes: usize,
}

impl Counts {
    #[inline(always)]
    fn of(&mut self, state: &State) -> Option<(&mut usize, usize)> {
        match state {
            State::Vacant => None,
            State::Queued { .. } => Some((&mut self.queued, 1)),
            State::Local(_) => Some((&mut self.local, 1)),
            State::Sent(_) | State::Called(_) => Some((&mut self.running, 1)),
            State::Dropped(_) => Some((&mut self.dropped, 1)),
            State::Done(reply) => Some((&mut self.bytes, reply.len())),
        }
    }
}

#[derive(Default)]
pub(super) struct Slots {
    queue: VecDeque<Slot>,
    counts: Counts,
    /// Each request has the next number, by which its reply finds it. This is the first slot's.
    first_number: u32,
}

impl Slots {
    /// The one place where a slot changes state. Returns the state that it had.
    #[inline(always)]
    pub fn change(&mut self, index: usize, next: State) -> State {
        if let Some((count, share)) = self.counts.of(&next) {
            *count += share;
        }
        let last = std::mem::replace(&mut self.queue[index].state, next);
        if let Some((count, share)) = self.counts.of(&last) {
            *count -= share;
        }
        last
    }

    /// Changes a vacant slot, which has nothing to drop.
    #[inline(always)]
    pub fn enter(&mut self, index: usize, next: State) {
        let last = self.change(index, next);
        debug_assert!(matches!(last, State::Vacant));
        std::mem::forget(last);
    }

    #[inline(always)]
    pub fn leave(&mut self, index: usize) -> State {
        self.change(index, State::Vacant)
    }

    /// Adds a vacant slot and returns its index.
    #[inline(always)]
    pub fn push(&mut self, request: Request, form: Form, started: Time) -> usize {
        let writes = !request.is_read();
        let needs_order = writes | request.can_win();
        self.counts.in_order += usize::from(needs_order);
        self.counts.bytes += request.value.len();
        self.queue.push_back(Slot {
            stem: request.key.hash() as u32,
            request,
            form,
            state: State::Vacant,
            started,
            meter: None,
            guarded: false,
            writes,
            needs_order,
            is_repeat: false,
            is_first: false,
        });
        self.queue.len() - 1
    }

    /// Shows the finished slots at the front to `visit` and removes them. Returns whether there
    /// were any.
    #[inline(always)]
    pub fn remove_done(&mut self, mut visit: impl FnMut(&Slot, &Reply)) -> bool {
        let mut done = 0;
        for slot in &self.queue {
            let State::Done(reply) = &slot.state else { break };
            visit(slot, reply);
            self.counts.bytes -= slot.request.value.len() + reply.len();
            self.counts.in_order -= usize::from(slot.needs_order);
            self.counts.guarded -= usize::from(slot.guarded);
            done += 1;
        }
        match done {
            0 => return false,
            // The next request then takes the first slot again, which is still in the cache.
            all if all == self.queue.len() => self.queue.clear(),
            some => drop(self.queue.drain(..some)),
        }
        self.first_number = self.number(done);
        true
    }

    pub fn guard(&mut self, index: usize) {
        self.counts.guarded += usize::from(!std::mem::replace(&mut self[index].guarded, true));
    }

    #[inline(always)]
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    #[inline(always)]
    pub fn number(&self, index: usize) -> u32 {
        self.first_number.wrapping_add(index as u32)
    }

    /// The inverse of [`Self::number`]. It is past the end for a request that has left.
    #[inline(always)]
    pub fn index_of(&self, number: u32) -> usize {
        number.wrapping_sub(self.first_number) as usize
    }
}

impl Deref for Slots {
    type Target = VecDeque<Slot>;

    #[inline(always)]
    fn deref(&self) -> &VecDeque<Slot> {
        &self.queue
    }
}

impl Index<usize> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, index: usize) -> &Slot {
        &self.queue[index]
    }
}

impl IndexMut<usize> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Slot {
        &mut self.queue[index]
    }
}
