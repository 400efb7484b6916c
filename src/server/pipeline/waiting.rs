//! Requests that wait for their turn or for room, and the calls that are made when it comes.

use std::rc::Rc;

use super::replies::{always_passes, has_memory};
use super::{Pipeline, Slot, State, Turn};
use crate::clock::Time;
use crate::meter::Outcome;
use crate::protocol::{Cause, Reply};
use crate::route::{Context, Journey, Leaf, Node};

impl Pipeline {
    pub(super) fn hold(
        &mut self,
        index: usize,
        route: Rc<Node>,
        replay: Option<Box<(Rc<Leaf>, Reply)>>,
    ) {
        self.guard(index);
        self.held += 1;
        self.slots[index].state = State::Held { route, replay };
    }

    pub(super) fn drop_for_now(&mut self, index: usize, len: usize) {
        self.guard(index);
        self.dropped += 1;
        self.slots[index].state = State::Dropped(len);
    }

    /// Starts, in order, the waiting requests whose turn has come.
    #[inline(never)]
    pub fn resume(&mut self, turn: &mut Turn<'_>) {
        self.run_local(turn);
        let mut index = 0;
        while self.held + self.dropped > 0 && index < self.slots.len() {
            if let Slot { state: State::Dropped(len), request, .. } = &self.slots[index]
                && (!request.command.retrieves()
                    || always_passes(*len, index + turn.unwritten == 0)
                    || has_memory(index, *len))
                && self.may_send(turn, index)
                && !self.must_wait(index)
            {
                self.dropped -= 1;
                self.slots[index].state = State::Vacant;
                self.dispatch(index, turn);
                self.run_local(turn);
            }
            // Also if it has just been refused, for nothing else would come back to it.
            if matches!(self.slots[index].state, State::Held { .. }) {
                self.resume_at(index, turn);
            }
            index += 1;
        }
    }

    /// Lets go of an old tree that only waiting requests are on. A client that does not read
    /// would otherwise keep that generation in use for ever.
    #[cold]
    pub fn abandon_plans(&mut self) {
        let has_begun = |slot: &Slot| matches!(slot.state, State::Held { replay: Some(_), .. });
        if self.running > 0 || self.slots.iter().any(has_begun) {
            return;
        }
        for index in 0..self.slots.len() {
            if matches!(self.slots[index].state, State::Local(_) | State::Held { .. }) {
                self.drop_for_now(index, 0);
            }
        }
        (self.local, self.held) = (0, 0);
    }

    /// Fails the reads that wait for memory.
    pub fn fail_dropped(&mut self) {
        for slot in self.slots.iter_mut().filter(|slot| slot.request.command.retrieves()) {
            if matches!(slot.state, State::Dropped(_)) {
                slot.state = State::Done(Reply::failed(Cause::Memory, true));
                self.dropped -= 1;
            }
        }
    }

    pub(super) fn resume_at(&mut self, index: usize, turn: &mut Turn<'_>) {
        if self.must_wait(index) {
            return;
        }
        let State::Held { route, replay } =
            std::mem::replace(&mut self.slots[index].state, State::Vacant)
        else {
            return;
        };
        self.held -= 1;
        let slot = &self.slots[index];
        let (request, context) =
            (slot.request.clone(), Context::new(turn.origin.clone(), slot.started));
        if let Some((leaf, reply)) = replay.map(|replay| *replay) {
            if self.is_overtaken(index) {
                // The delete that a missed write earns would remove the later value.
                if !self.is_superseded(index) {
                    leaf.failed(&request);
                }
                return self.finish(index, reply, turn);
            }
            context.replay(leaf, request.clone(), reply);
        }
        let (tree, journey) = (turn.tree.clone(), context.journey.clone());
        journey.meter.set(slot.meter.clone());
        journey.is_repeat.set(slot.is_repeat);
        self.spawn(index, Some(journey), async move {
            let reply = route.call(&request, &context).await;
            let (meter, micros) =
                (context.journey.meter.take(), Time::now().micros_since(context.journey.started));
            meter.as_deref().unwrap_or(&tree.meter).record(Outcome::of(&request, &reply), micros);
            reply
        });
    }

    pub(super) fn spawn(
        &mut self,
        index: usize,
        journey: Option<Rc<Journey>>,
        reply: impl Future<Output = Reply> + 'static,
    ) {
        let (mailbox, ticket) = (self.mailbox.clone(), self.base.wrapping_add(index as u32));
        self.slots[index].state.fill(State::Called(journey));
        self.running += 1;
        tokio::task::spawn_local(async move { mailbox.post(ticket, reply.await) });
    }
}
