//! One client's requests in flight, in the order that their replies must leave.

mod local;
mod order;
mod replies;
mod slots;
mod tapped;
mod waiting;

use std::rc::Rc;
use std::time::Duration;

use self::slots::{Slot, Slots, State, Target};
use super::allowance::Loan;
use crate::buffer::{self, Charge, Claim, LARGE, TINY};
use crate::clock::Time;
use crate::generation::{Proxy, Tree};
use crate::meter::tap::Tap;
use crate::meter::{Stride, Totals};
use crate::pool::Mailbox;
use crate::protocol::{Form, Reply, Request};
use crate::route::{Origin, Plan, Replay, Walk};

/// Before anything is known of a client's values; enough for a usual multi-key get.
pub const FIRST_WINDOW: usize = 64;
/// A client with no more requests than this is light, and needs no turn.
pub const FEW: usize = 8;
/// How long a request may wait for buffer memory that nobody is getting.
pub const MEMORY_PATIENCE: Duration = Duration::from_secs(3);
/// And how long while others that have waited are getting theirs.
pub const LONGEST_MEMORY_WAIT: Duration = Duration::from_secs(30);

/// What a client lends its pipeline for one turn.
pub struct Turn<'a> {
    pub proxy: &'a Proxy,
    pub totals: &'a Totals,
    /// Picks the requests that hot keys are found from.
    pub stride: &'a Stride,
    /// `None` while nobody wants to hear of finished requests.
    pub tap: Option<&'a Tap>,
    pub tree: &'a Rc<Tree>,
    pub origin: &'a Rc<Origin>,
    pub now: Time,
    /// How many requests may be in flight, learnt from the sizes of this client's values.
    pub window: &'a mut usize,
    /// A bound on that for the sake of other clients, which `server::pace` sets.
    pub allowed: usize,
    /// Bytes of replies that the client has not taken yet.
    pub unwritten: usize,
    /// How long the client has been waiting for buffer memory.
    pub waited: Duration,
}

impl Turn<'_> {
    /// The part of `client_bytes` that replies may fill. The rest is for the slack in their blocks.
    #[inline]
    pub fn most_bytes(&self) -> usize {
        self.tree.generation.config.limits.client_bytes.bytes() / 4 * 3
    }

    #[inline]
    fn claim(&self, index: usize) -> Claim {
        if index == 0 { Claim::Next(self.waited) } else { Claim::Behind }
    }

    /// The window, less the part that unwritten replies take up.
    #[inline]
    fn open_window(&self) -> usize {
        match self.unwritten {
            ..LARGE => *self.window,
            bytes => *self.window * self.most_bytes().saturating_sub(bytes) / self.most_bytes(),
        }
    }
}

#[derive(Default)]
pub struct Pipeline {
    pub mailbox: Rc<Mailbox>,
    /// The tree that unfinished requests are on, which a reload does not change under them.
    pub tree: Option<Rc<Tree>>,
    pub loan: Loan,
    /// Its client has more to start, and waits for its turn.
    pub is_in_line: bool,
    slots: Slots,
    charge: Charge,
    /// When the last request to leave came in.
    last_started: Time,
    /// Since when values have been skipped for lack of memory, with no reply leaving meanwhile.
    skipping_since: Option<Time>,
    keys: Option<Box<order::Keys>>,
}

impl Pipeline {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// How many requests are with a server or a route.
    #[inline]
    pub fn running(&self) -> usize {
        self.slots.counts().running
    }

    pub fn has_dropped(&self) -> bool {
        self.slots.counts().dropped > 0
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        let counts = self.slots.counts();
        counts.running + counts.queued + counts.local == 0
    }

    /// Whether it waits for a server, rather than for its client.
    pub fn is_running(&self) -> bool {
        self.slots.counts().running > 0
    }

    /// Whether some request could start once replies have left.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.slots.counts().local > 0 || self.is_waiting()
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.slots.counts().queued + self.slots.counts().dropped > 0
    }

    /// Whether the first reply waits only for buffer memory.
    pub fn is_starved(&self) -> bool {
        !self.is_running()
            && self.slots.front().is_some_and(|it| matches!(it.state(), State::Dropped(_)))
    }

    /// Whether the first request waits for room for its call. Nothing else can be in its way.
    #[inline]
    pub fn awaits_call(&self) -> bool {
        self.slots.counts().queued > 0 && matches!(self.slots[0].state(), State::Queued { .. })
    }

    /// Whether a server is about to answer a request that came in with the last one to leave.
    #[inline]
    pub fn is_mid_batch(&self) -> bool {
        self.slots.front().is_some_and(|slot| {
            matches!(slot.state(), State::Sent(_)) && slot.started == self.last_started
        })
    }

    /// That of a request which is yet to be read.
    #[inline]
    pub fn next_claim(&self, turn: &Turn<'_>) -> Claim {
        turn.claim(self.slots.len())
    }

    /// Whether another request may start.
    #[inline]
    pub fn has_room(&self, turn: &Turn<'_>) -> bool {
        !self.is_waiting()
            && self.slots.len() < turn.allowed
            && self.may_send(turn, self.slots.len())
    }

    #[inline]
    fn may_send(&self, turn: &Turn<'_>, ahead: usize) -> bool {
        ahead + turn.unwritten == 0 || (ahead < turn.open_window() && self.has_bytes(turn))
    }

    #[inline]
    fn has_bytes(&self, turn: &Turn<'_>) -> bool {
        // Requests may fill all of `client_bytes`, where replies count with their slack.
        let held = self.slots.counts().bytes + turn.unwritten + turn.unwritten / 3;
        held < turn.tree.generation.config.limits.client_bytes.bytes() && buffer::has_room(0)
    }

    /// Whether a reply of so many bytes would leave the client within its share.
    #[inline]
    fn has_share(&self, bytes: usize, turn: &Turn<'_>) -> bool {
        self.slots.counts().bytes + turn.unwritten + bytes <= turn.most_bytes()
    }

    /// Whether it has grown past what a usual client needs.
    pub fn is_large(&self) -> bool {
        self.slots.capacity() > FIRST_WINDOW
    }

    #[inline]
    pub fn charge_for_slots(&mut self) {
        let counts = self.slots.counts();
        let slots = self.slots.capacity() * (size_of::<Slot>() + size_of::<(u32, Reply)>());
        // The first reply leaves as it comes, and the others may have to wait.
        let replies = counts.running.saturating_sub(1) * TINY;
        self.charge.set(slots + replies + counts.queued * size_of::<Replay>());
    }

    /// Queues the proxy's own answer behind the earlier replies.
    pub fn answer(&mut self, reply: Reply, form: Form, now: Time) {
        let index = self.slots.push(Request::default(), form, now);
        self.slots.enter(index, State::Done(reply));
    }

    /// Queues an answer that is still to be worked out.
    pub fn answer_later(
        &mut self,
        reply: impl Future<Output = Reply> + 'static,
        form: Form,
        turn: &Turn<'_>,
    ) {
        let index = self.slots.push(Request::default(), form, turn.now);
        self.spawn(index, None, turn, reply);
    }

    /// Starts a request. Returns false if its server is full, and the mailbox will say when not.
    #[inline(always)]
    pub fn start(
        &mut self,
        request: Request,
        form: Form,
        started: Time,
        turn: &mut Turn<'_>,
    ) -> bool {
        let index = self.slots.push(request, form, started);
        self.launch(index, turn)
    }

    #[inline(never)]
    fn launch(&mut self, index: usize, turn: &mut Turn<'_>) -> bool {
        if turn.tree.generation.config.hot_keys && turn.stride.takes_sample() {
            let hot_keys = &turn.tree.worker.host().meters.hot_keys;
            hot_keys.sample(&self.slots[index].request.key, &turn.origin.listener, turn.now);
        }
        if turn.tree.routes.all.renames {
            self.find_stem(index, turn.tree);
        }
        if self.slots.counts().guarded > 0 && self.must_wait(index) {
            self.queue(index, turn.tree.routes.root.clone(), None);
            return true;
        }
        self.dispatch(index, turn)
    }

    #[inline(always)]
    fn dispatch(&mut self, index: usize, turn: &mut Turn<'_>) -> bool {
        let (routes, slot) = (&turn.tree.routes, &mut self.slots[index]);
        let mut walk = Walk::new(&turn.tree.worker, turn.origin, turn.now);
        walk.is_repeat = slot.is_repeat;
        let plan = routes.root.plan(&slot.request, &mut walk);
        slot.meter = walk.meter;
        let target = match plan {
            Plan::Send { leaf, fallback } => Target { leaf, fallback, terms: walk.terms },
            Plan::Call(called) => {
                self.queue(index, called.commit(), None);
                self.resume_at(index, turn);
                return true;
            }
            Plan::Answered => {
                self.finish(index, walk.reply.unwrap_or_default(), None, turn);
                return true;
            }
        };
        // Sharing a connection keeps no order with a command that reaches the server by another
        // way, with a call that its reply may lead to, or with a read from a near copy.
        if turn.tree.generation.aliased
            || (routes.root.traits.forks && target.fallback.traits.retries)
            || target.terms.as_ref().is_some_and(|terms| terms.has_checks())
            || (routes.all.keeps_copies && slot.needs_order)
        {
            if self.must_wait(index) {
                self.slots[index].is_repeat = true;
                self.queue(index, target.fallback, None);
                return true;
            }
            self.slots.guard(index);
        }
        if target.leaf.server.is_local() {
            self.slots.enter(index, State::Local(target));
            return true;
        }
        self.send(index, target, walk.hedge, turn)
    }

    #[inline(always)]
    fn send(
        &mut self,
        index: usize,
        target: Target,
        hedge: Option<Duration>,
        turn: &mut Turn<'_>,
    ) -> bool {
        let (request, number) =
            (target.request(&self.slots[index].request), self.slots.number(index));
        if let Some(reply) = target.leaf.send(request, &self.mailbox, number, turn.now) {
            self.receive_at_once(index, reply, target, turn);
            return true;
        }
        if let Some(delay) = hedge {
            target.leaf.server.report_after(delay, &request.key, &turn.tree.worker.lookout);
        }
        let full = target.leaf.server.pauses(&request.key, &self.mailbox);
        self.slots.enter(index, State::Sent(target));
        !full
    }

    #[inline(never)]
    fn receive_at_once(&mut self, index: usize, reply: Reply, target: Target, turn: &mut Turn<'_>) {
        self.receive(index, reply, target, turn);
    }
}
