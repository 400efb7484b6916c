//! Takes replies in, keeps those that there is room for, and renders them in order.
//!
//! A value that there is no room for is dropped and read again once the client has caught up.
//! The server connection, which others share, is never made to wait.

use super::{MEMORY_PATIENCE, Pipeline, Slot, State, Target, Turn};
use crate::buffer::{self, Input, LARGE, Output};
use crate::clock::Time;
use crate::logging::{limited, printable};
use crate::meter::{Event, Outcome};
use crate::protocol::{Cause, Renderer, Reply};
use crate::sys;

/// A smaller value is always kept; the window bounds what those add up to.
const DROPPABLE: usize = 1024;

impl Pipeline {
    /// Takes the replies that have come.
    #[inline]
    pub fn collect(&mut self, turn: &mut Turn<'_>) {
        let Some(mut mail) = self.mailbox.take() else { return };
        if mail.len() > 1 {
            // The slots have gone cold while the server worked; their cache misses can overlap.
            let slots = mail.iter().map(|(ticket, _)| ticket.wrapping_sub(self.base) as usize);
            for slot in slots.map(|index| &self.slots[index]) {
                sys::prefetch(&slot.state);
                sys::prefetch(&slot.started);
                sys::prefetch(&slot.request.command);
            }
        }
        for (ticket, reply) in mail.drain(..) {
            let index = ticket.wrapping_sub(self.base) as usize;
            self.running -= 1;
            match std::mem::replace(&mut self.slots[index].state, State::Vacant) {
                State::Sent(target) => self.receive(index, reply, target, turn),
                called => self.keep_called(index, called, reply, turn),
            }
        }
        self.mailbox.reuse(mail);
    }

    #[inline(never)]
    fn keep_called(&mut self, index: usize, called: State, reply: Reply, turn: &mut Turn<'_>) {
        let may_repeat = matches!(called, State::Called(Some(journey)) if !journey.is_final.get());
        self.keep(index, reply, may_repeat, turn);
    }

    /// Takes a server's reply on the plain path.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        index: usize,
        mut reply: Reply,
        target: Target,
        turn: &mut Turn<'_>,
    ) {
        let (Target { leaf, fallback, on_miss }, slot) = (target, &self.slots[index]);
        leaf.received(&slot.request, &mut reply, turn.now.micros_since(slot.started));
        if (reply.is_failed() && reply.cause != Cause::Memory) || (on_miss && reply.is_miss()) {
            self.hold(index, fallback, Some(Box::new((leaf, reply))));
        } else {
            self.finish(index, reply, turn);
        }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, index: usize, reply: Reply, turn: &mut Turn<'_>) {
        let slot = &self.slots[index];
        let meter = slot.meter.as_deref().unwrap_or(&turn.tree.meter);
        meter.record(Outcome::of(&slot.request, &reply), turn.now.micros_since(slot.started));
        self.keep(index, reply, true, turn);
    }

    #[inline(always)]
    fn keep(&mut self, index: usize, reply: Reply, may_repeat: bool, turn: &mut Turn<'_>) {
        let limits = &turn.tree.generation.config.limits;
        let (len, most_bytes) = (reply.len(), limits.client_bytes.bytes());
        let is_heavy = len * *turn.window > most_bytes;
        *turn.window = if is_heavy {
            (most_bytes / len).max(1)
        } else {
            limits.client_requests.min(*turn.window + 1)
        };
        if len > DROPPABLE || reply.is_failed() {
            return self.keep_if_room(index, reply, may_repeat, turn);
        }
        self.bytes += len;
        self.slots[index].state.fill(State::Done(reply));
    }

    #[inline(never)]
    fn keep_if_room(&mut self, index: usize, mut reply: Reply, may_repeat: bool, turn: &Turn<'_>) {
        let most_bytes = turn.tree.generation.config.limits.client_bytes.bytes();
        let (is_droppable, is_next) = (reply.len() > DROPPABLE, index + turn.unwritten == 0);
        let is_surplus = self.bytes + turn.unwritten > 2 * most_bytes || !has_memory(index, 0);
        let starved = is_droppable && !buffer::has_room(0) && !always_passes(reply.len(), is_next);
        let needs_bytes = if reply.is_failed() && reply.cause == Cause::Memory {
            self.worth_waiting_for(reply.size.unwrap_or(0) as usize, turn.now)
        } else if starved && is_next {
            self.worth_waiting_for(reply.len(), turn.now)
        } else {
            (is_droppable && is_surplus && !is_next).then_some(reply.len())
        };
        if let Some(bytes) =
            needs_bytes.filter(|_| may_repeat && self.can_read_again(index, &reply))
        {
            Event::Refetch.count();
            self.slots[index].is_repeat = true;
            return self.drop_for_now(index, bytes);
        } else if starved {
            reply = Reply::failed(Cause::Memory, true);
        }
        self.bytes += reply.len();
        self.slots[index].state.fill(State::Done(reply));
    }

    /// The size of a value that there was no memory for, unless it will never fit or second reads
    /// have been in vain for too long.
    fn worth_waiting_for(&mut self, bytes: usize, now: Time) -> Option<usize> {
        let since = *self.skipping_since.get_or_insert(now);
        (footprint(bytes) <= buffer::most_room() && now < since + MEMORY_PATIENCE).then_some(bytes)
    }

    /// Whether a second read could not differ through the client's own doing.
    fn can_read_again(&self, index: usize, reply: &Reply) -> bool {
        let request = &self.slots[index].request;
        request.command.retrieves()
            && request.is_repeatable()
            && !reply.won
            && !self.is_overtaken(index)
    }

    /// Renders the finished requests at the front. Returns whether there were any.
    #[inline]
    pub fn render(
        &mut self,
        out: &mut Output,
        renderer: &mut Renderer,
        read_errors_miss: bool,
        turn: &Turn<'_>,
    ) -> bool {
        let (before, slow) = (self.base, turn.tree.generation.config.log.slow);
        for slot in &self.slots {
            let Slot { state: State::Done(reply), request, .. } = slot else { break };
            renderer.render(out, request, slot.form, reply, read_errors_miss);
            if !request.key.is_empty() {
                turn.worker.totals.requests[request.command as usize]
                    [Outcome::of(request, reply) as usize]
                    .add(1);
                if slow.is_some_and(|slow| slot.started + slow.duration() < turn.now) {
                    log_slow(slot, turn);
                }
            }
            self.bytes -= request.value.len() + reply.len();
            self.writes -= usize::from(slot.writes);
            self.guarded -= usize::from(slot.guarded);
            (self.last_started, self.base) = (slot.started, self.base.wrapping_add(1));
        }
        match self.base.wrapping_sub(before) as usize {
            0 => return false,
            // The next request then takes the first slot again, which is still in the cache.
            all if all == self.slots.len() => self.slots.clear(),
            some => drop(self.slots.drain(..some)),
        }
        self.skipping_since = None;
        true
    }
}

/// The most that a value takes of the budget while it is read. Were a second read to wait for
/// less, the value could crowd itself out again and again.
fn footprint(len: usize) -> usize {
    if len < LARGE { len } else { len + len / 4 + Input::READ_SIZE }
}

/// What a client is about to take is soon freed, so a small value passes whatever the budget.
pub(super) fn always_passes(len: usize, is_next: bool) -> bool {
    is_next && len < LARGE
}

/// Values behind the first give way sooner, or they could take the memory that it needs and
/// then wait for it for ever.
pub(super) fn has_memory(index: usize, len: usize) -> bool {
    let bound = if index == 0 { buffer::most_room() } else { buffer::limit() / 2 };
    buffer::used() + footprint(len) <= bound
}

#[cold]
fn log_slow(slot: &Slot, turn: &Turn<'_>) {
    let (command, key) = (slot.request.command.name(), &slot.request.key);
    let millis = turn.now.micros_since(slot.started) / 1000;
    limited!(
        warn,
        command,
        key = printable(key),
        listener = &*turn.origin.listener,
        millis,
        "slow request"
    );
}
