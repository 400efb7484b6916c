//! Requests that wait for their turn or for room, and the calls that are made when it comes.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;

use super::slots::{Slot, State};
use super::{FEW, Pipeline, Turn};
use crate::buffer::{TINY, footprint};
use crate::protocol::{Cause, Reply};
use crate::route::{Context, Journey, Node, Replay};

impl Pipeline {
    pub(super) fn queue(&mut self, index: usize, route: Rc<Node>, replay: Option<Box<Replay>>) {
        self.slots.guard(index);
        self.slots.enter(index, State::Queued { route, replay });
    }

    pub(super) fn drop_for_now(&mut self, index: usize, len: usize) {
        self.slots.guard(index);
        self.slots.change(index, State::Dropped(len));
    }

    /// Starts, in order, the waiting requests whose turn has come.
    #[inline(never)]
    pub fn resume(&mut self, turn: &mut Turn<'_>) {
        self.run_local(turn);
        let mut index = 0;
        while self.is_waiting() && index < self.slots.len() {
            let is_next = index + turn.unwritten == 0;
            if let State::Dropped(len) = *self.slots[index].state()
                && (!self.slots[index].request.command.retrieves()
                    || (is_next && turn.claim(index).fits_value(len))
                    || turn.claim(index).fits(footprint(len)))
                && (is_next || self.has_share(len, turn))
                && self.may_send(turn, index)
                && !self.must_wait(index)
            {
                self.slots.leave(index);
                self.dispatch(index, turn);
                self.run_local(turn);
            }
            // Also if it has just been refused, for nothing else would come back to it.
            if matches!(self.slots[index].state(), State::Queued { .. }) {
                self.resume_at(index, turn);
            }
            index += 1;
        }
    }

    /// Lets go of an old tree that only waiting requests are on. A client that does not read
    /// would otherwise keep that generation in use for ever.
    #[cold]
    pub fn abandon_plans(&mut self) {
        let has_begun = |slot: &Slot| matches!(slot.state(), State::Queued { replay: Some(_), .. });
        if self.is_running() || self.slots.iter().any(has_begun) {
            return;
        }
        for index in 0..self.slots.len() {
            if matches!(self.slots[index].state(), State::Local(_) | State::Queued { .. }) {
                self.drop_for_now(index, 0);
            }
        }
    }

    /// Fails the reads that wait for memory.
    pub fn fail_dropped(&mut self) {
        for index in 0..self.slots.len() {
            let slot = &self.slots[index];
            if slot.request.command.retrieves() && matches!(slot.state(), State::Dropped(_)) {
                self.slots.change(index, State::Done(Reply::failed(Cause::Memory, true)));
            }
        }
    }

    /// Calls the route of a queued request, unless an earlier one is in its way or there is no room.
    pub(super) fn resume_at(&mut self, index: usize, turn: &mut Turn<'_>) {
        let holds_value = matches!(self.slots[index].state(), State::Queued { replay: Some(it), .. }
            if it.awaited.is_some() || it.reply.len() > TINY);
        let is_urgent = index == 0 || holds_value;
        let has_room = turn.tree.worker.calls.admit(is_urgent)
            && (is_urgent || !turn.tree.routes.is_crowded());
        if !has_room || self.must_wait(index) {
            return;
        }
        let State::Queued { route, mut replay } = self.slots.leave(index) else { return };
        let overtaken = replay.take_if(|_| self.is_overtaken(index));
        // The delete that a missed write earns would remove a later value.
        let is_missed =
            overtaken.as_ref().is_some_and(|it| it.reply.is_failed() && !self.is_superseded(index));
        let (slot, tree) = (&self.slots[index], turn.tree.clone());
        let request = slot.request.clone();
        let context = Context::new(tree.worker.clone(), turn.origin.clone(), slot.started);
        let journey = context.journey.clone();
        if let Some(Replay { leaf, reply, .. }) = replay.as_deref().or(overtaken.as_deref()) {
            journey.note_wait(&leaf.server, reply, turn.now.micros_since(slot.started));
        }
        journey.is_overdue.set(replay.as_ref().is_some_and(|it| it.awaited.is_some()));
        if replay.is_some() {
            journey.written_ahead.replace(self.written_ahead(index));
        }
        journey.replay.replace(replay);
        journey.script.replace(tree.routes.script());
        journey.meter.set(slot.meter.clone());
        journey.is_repeat.set(slot.is_repeat);
        let can_read_again = request.command.retrieves() && request.is_repeatable();
        journey.claim.set(can_read_again.then(|| turn.claim(index)));
        tree.worker.calls.spawned();
        self.spawn(index, Some(journey), turn, async move {
            tree.worker.calls.started();
            let reply = match overtaken {
                None => route.call(&request, &context).await,
                Some(replay) => {
                    if is_missed {
                        replay.leaf.failed(&replay.request, &context);
                    }
                    if replay.reply.won && !replay.request.can_win() {
                        Box::pin(replay.leaf.free_right(&replay.request, &context)).await;
                    }
                    Box::pin(replay.into_reply(&context)).await
                }
            };
            context.posted().await;
            // Held until now, since a reload waits for the last request on a tree.
            drop(tree);
            reply
        });
    }

    pub(super) fn spawn(
        &mut self,
        index: usize,
        journey: Option<Rc<Journey>>,
        turn: &Turn<'_>,
        reply: impl Future<Output = Reply> + 'static,
    ) {
        let (mailbox, number) = (self.mailbox.clone(), self.slots.number(index));
        self.slots.enter(index, State::Called(journey));
        let (turns, client) = (&turn.tree.worker.turns, turn.origin.client);
        let is_light = index == 0 || turn.allowed <= FEW;
        let lane = if is_light { &turns.light } else { &turns.heavy }.clone();
        tokio::task::spawn_local(async move {
            let mut reply = pin!(reply);
            let in_turns = poll_fn(|cx| lane.poll(client, cx, |cx| reply.as_mut().poll(cx)));
            mailbox.post(number, in_turns.await)
        });
    }
}
