//! Takes replies in, keeps those that there is room for, and renders them in order.
//!
//! A value that there is no room for is dropped and read again once the client has caught up.
//! The server connection, which others share, is never made to wait.

use std::rc::Rc;

use super::slots::{State, Target};
use super::{LONGEST_MEMORY_WAIT, MEMORY_PATIENCE, Pipeline, Turn, tapped};
use crate::buffer::{self, Output, TINY, footprint};
use crate::meter::{Event, Outcome};
use crate::pool::{Mailbox, Server};
use crate::protocol::{Cause, Form, Renderer, Reply, Request};
use crate::route::Replay;
use crate::sys;

impl Pipeline {
    /// Takes the replies that have come.
    #[inline]
    pub fn collect(&mut self, turn: &mut Turn<'_>) {
        while let Some((number, awaited)) = self.mailbox.take_overdue() {
            self.hedge(self.slots.index_of(number), awaited, turn);
        }
        let Some(mut mail) = self.mailbox.take() else { return };
        if mail.len() > 1 {
            // The slots have gone cold while the server worked; their cache misses can overlap.
            let slots = mail.iter().map(|(number, _)| self.slots.index_of(*number));
            for slot in slots.map(|index| &self.slots[index]) {
                sys::prefetch(slot.state());
                sys::prefetch(&slot.started);
                sys::prefetch(&slot.request.command);
                slot.request.key.prefetch_hash();
            }
        }
        for (number, reply) in mail.drain(..) {
            let index = self.slots.index_of(number);
            match self.slots.leave(index) {
                State::Sent(target) => self.receive(index, reply, target, turn),
                called => self.keep_called(index, called, reply, turn),
            }
        }
        self.mailbox.reuse(mail);
    }

    /// Hands a read that is overdue to its route, which can ask another copy meanwhile.
    #[cold]
    fn hedge(&mut self, index: usize, awaited: Rc<Mailbox>, turn: &Turn<'_>) {
        let State::Sent(target) = self.slots.leave(index) else { return };
        let request = target.request(&self.slots[index].request).clone();
        target.terms.into_iter().for_each(|terms| turn.tree.worker.spares.keep(terms));
        let replay =
            Replay { leaf: target.leaf, request, reply: Reply::miss(), awaited: Some(awaited) };
        self.queue(index, target.fallback, Some(Box::new(replay)));
    }

    #[inline(never)]
    fn keep_called(&mut self, index: usize, called: State, reply: Reply, turn: &mut Turn<'_>) {
        let State::Called(Some(journey)) = called else {
            return self.keep(index, reply, false, turn);
        };
        self.slots[index].meter = journey.meter.take();
        let retrieves = self.slots[index].request.command.retrieves();
        let reply = if retrieves { journey.unmask(reply) } else { reply };
        self.record(index, &reply, journey.slowest().as_ref(), turn);
        self.keep(index, reply, !journey.is_final.get(), turn);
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
        let slot = &self.slots[index];
        target.leaf.received(
            target.request(&slot.request),
            &mut reply,
            turn.now.micros_since(slot.started),
        );
        if slot.writes || target.terms.is_some() || reply.is_failed() || reply.won {
            return self.look_closer(index, reply, target, turn);
        }
        self.finish(index, reply, Some(&target.leaf.server), turn);
    }

    /// Goes on with any reply but that to a plain read, which may need a route after all.
    #[inline(never)]
    fn look_closer(&mut self, index: usize, reply: Reply, target: Target, turn: &mut Turn<'_>) {
        let (slot, worker) = (&self.slots[index], &turn.tree.worker);
        let sent = target.request(&slot.request);
        if slot.writes {
            worker.proxy.changes.note(&slot.request.key);
            worker.proxy.changes.note(&sent.key);
        }
        let is_settled = match reply.is_failed() {
            true => reply.cause == Cause::Memory,
            false => {
                (!reply.won || sent.can_win())
                    && target.terms.as_ref().is_none_or(|terms| terms.accept(&reply))
            }
        };
        let unsettled = (!is_settled).then(|| sent.clone());
        target.terms.into_iter().for_each(|terms| worker.spares.keep(terms));
        match unsettled {
            None => self.finish(index, reply, Some(&target.leaf.server), turn),
            Some(request) => {
                let replay = Replay { leaf: target.leaf, request, reply, awaited: None };
                self.queue(index, target.fallback, Some(Box::new(replay)));
            }
        }
    }

    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        index: usize,
        reply: Reply,
        server: Option<&Rc<Server>>,
        turn: &mut Turn<'_>,
    ) {
        self.record(index, &reply, server, turn);
        self.keep(index, reply, true, turn);
    }

    #[inline(always)]
    fn record(&self, index: usize, reply: &Reply, server: Option<&Rc<Server>>, turn: &Turn<'_>) {
        let slot = &self.slots[index];
        let (meter, outcome) = (slot.meter.as_deref(), outcome(&slot.request, slot.form, reply));
        meter.unwrap_or(&turn.tree.meter).record(outcome, turn.now.micros_since(slot.started));
        if let Some(tap) = turn.tap {
            tapped::pass(tap, slot, reply, outcome, server, turn);
        }
    }

    #[inline(always)]
    fn keep(&mut self, index: usize, reply: Reply, may_repeat: bool, turn: &mut Turn<'_>) {
        let limits = &turn.tree.generation.config.limits;
        let (len, most_bytes) = (reply.len(), turn.most_bytes());
        let is_heavy = len * (*turn.window + 1) > most_bytes;
        *turn.window = if is_heavy {
            (most_bytes / len).max(1)
        } else {
            limits.client_requests.min(*turn.window + 1)
        };
        if len > TINY || reply.is_failed() {
            // A value that was skipped tells of the next ones all the same.
            if let Some(size) = reply.size.filter(|_| reply.failed_by(Cause::Memory)) {
                *turn.window = (most_bytes / (size as usize).max(1)).clamp(1, *turn.window);
            }
            return self.keep_if_room(index, reply, may_repeat, turn);
        }
        self.slots.enter(index, State::Done(reply));
    }

    #[inline(never)]
    fn keep_if_room(&mut self, index: usize, reply: Reply, may_repeat: bool, turn: &Turn<'_>) {
        let needs_bytes = if reply.failed_by(Cause::Memory) {
            let len = reply.size.unwrap_or(0) as usize;
            self.is_worth_waiting_for(index, len, turn).then_some(len)
        } else {
            let is_surplus = !self.has_share(reply.len(), turn) || !turn.claim(index).fits(0);
            (reply.len() > TINY && is_surplus && index + turn.unwritten > 0).then_some(reply.len())
        };
        if let Some(bytes) =
            needs_bytes.filter(|_| may_repeat && self.can_read_again(index, &reply))
        {
            turn.tree.worker.host().meters.count(Event::Refetch);
            self.slots[index].is_repeat = true;
            return self.drop_for_now(index, bytes);
        }
        self.slots.enter(index, State::Done(reply));
    }

    /// Not if the value will never fit, or if second reads have been in vain for too long. Those of
    /// a client that has had to wait were lost to others, and not crowded out by themselves.
    fn is_worth_waiting_for(&mut self, index: usize, len: usize, turn: &Turn<'_>) -> bool {
        let patience = if turn.waited.is_zero() { MEMORY_PATIENCE } else { LONGEST_MEMORY_WAIT };
        footprint(len) <= buffer::most_room()
            && (index > 0 || turn.now < *self.skipping_since.get_or_insert(turn.now) + patience)
    }

    /// Whether a second read could not differ through the client's own doing.
    fn can_read_again(&self, index: usize, reply: &Reply) -> bool {
        let request = &self.slots[index].request;
        request.command.retrieves()
            && request.is_repeatable()
            && !reply.won
            && !self.is_overtaken(index)
            && self.written_ahead(index).is_empty()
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
        let any = self.slots.remove_done(|slot, reply| {
            let (request, refused) = (&slot.request, slot.form.refused());
            renderer.render(out, request, slot.form, reply, read_errors_miss);
            if !request.key.is_empty() || refused.is_some() {
                let counts = &turn.totals.requests[refused.unwrap_or(request.command) as usize];
                counts[outcome(request, slot.form, reply) as usize].add(1);
            }
            self.last_started = slot.started;
        });
        if any {
            self.skipping_since = None;
        }
        any
    }
}

/// What the client hears, which for a refused value is not the reply to the delete that it earned.
#[inline(always)]
fn outcome(request: &Request, form: Form, reply: &Reply) -> Outcome {
    if form.refused().is_some() { Outcome::Error } else { Outcome::of(request, reply) }
}
