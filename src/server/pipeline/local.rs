//! Requests for embedded stores, which run in batches on the client's own turn.

use super::slots::State;
use super::{Pipeline, Turn};
use crate::pool::Server;
use crate::protocol::{Command, Form, Reply, Request, Style};

impl Pipeline {
    /// If all that is in flight is a plain get for an embedded store, lets `answer` try to write
    /// its whole reply, and return the size of the value.
    #[inline]
    pub fn offer_lone_get(
        &mut self,
        turn: &mut Turn<'_>,
        answer: impl FnOnce(&Server, &Request) -> Option<u32>,
    ) {
        if let (1, Some(slot)) = (self.slots.len(), self.slots.front())
            && let State::Local(target) = slot.state()
            && target.terms.is_none()
            && slot.form.style == (Style::Key { last: true })
            && slot.request.command == Command::Get
            && let size @ Some(_) = answer(&target.leaf.server, &slot.request)
        {
            // Nothing is left to render, but it is counted like any other.
            self.slots[0].form = Form::new(Style::Classic, true);
            let mut hit = Reply { size, ..Reply::default() };
            if let State::Local(target) = self.slots.leave(0) {
                target.leaf.received(&self.slots[0].request, &mut hit, 0);
                self.finish(0, hit, Some(&target.leaf.server), turn);
            }
        }
    }

    /// Runs the requests for embedded stores, in order, for as long as there is room for replies.
    #[inline]
    pub(super) fn run_local(&mut self, turn: &mut Turn<'_>) {
        let (mut index, mut prefetched) = (0, 0);
        while self.slots.counts().local > 0 {
            if let State::Local(target) = self.slots[index].state() {
                let is_full = || self.slots.counts().dropped > 0 || !self.has_bytes(turn);
                if index + turn.unwritten > 0 && is_full() {
                    return;
                }
                if self.slots.counts().local > 1 && index >= prefetched {
                    let keys = self.slots.range(index..).map(|slot| &slot.request.key[..]);
                    prefetched = index + target.leaf.server.prefetch(keys);
                }
                if let State::Local(target) = self.slots.leave(index) {
                    self.send(index, target, None, turn);
                }
            }
            index += 1;
        }
    }
}
