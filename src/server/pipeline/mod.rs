//! One client's requests in flight, in the order that their replies must leave.

mod local;
mod order;
mod replies;
mod waiting;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::worker::Worker;
use crate::buffer::{self, Charge};
use crate::clock::Time;
use crate::generation::Tree;
use crate::meter::{HOT_KEYS, Meter, Sampler};
use crate::pool::Mailbox;
use crate::protocol::{Form, Reply, Request};
use crate::route::{Journey, Leaf, Node, Origin, Plan, Walk};

/// Before anything is known of a client's values; enough for a usual multi-key get.
pub const FIRST_WINDOW: usize = 64;
/// How long a request may wait for buffer memory.
pub const MEMORY_PATIENCE: Duration = Duration::from_secs(3);

/// The end of a plan on the plain path.
struct Target {
    leaf: Rc<Leaf>,
    fallback: Rc<Node>,
    on_miss: bool,
}

enum State {
    /// Between two of the others.
    Vacant,
    /// Waits for its turn at `route`, perhaps with what the plain path got.
    Held {
        route: Rc<Node>,
        replay: Option<Box<(Rc<Leaf>, Reply)>>,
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

impl State {
    /// Replaces `Vacant`, which has nothing to drop.
    #[inline(always)]
    fn fill(&mut self, next: Self) {
        debug_assert!(matches!(self, Self::Vacant));
        std::mem::forget(std::mem::replace(self, next));
    }
}

/// What a reply needs comes first, so that taking one in touches few cache lines.
#[repr(C)]
struct Slot {
    state: State,
    started: Time,
    meter: Option<Rc<Arc<Meter>>>,
    form: Form,
    guarded: bool,
    writes: bool,
    /// Its first reply was dropped.
    is_repeat: bool,
    /// Known to share its key with no earlier request.
    is_first: bool,
    request: Request,
}

/// What a client lends its pipeline for one turn.
pub struct Turn<'a> {
    pub worker: &'a Worker,
    pub tree: &'a Rc<Tree>,
    pub origin: &'a Rc<Origin>,
    pub now: Time,
    /// How many requests may be in flight, learnt from the sizes of this client's values.
    pub window: &'a mut usize,
    /// Bytes of replies that the client has not taken yet.
    pub unwritten: usize,
}

#[derive(Default)]
pub struct Pipeline {
    pub mailbox: Rc<Mailbox>,
    /// The tree that unfinished requests are on, which a reload does not change under them.
    pub tree: Option<Rc<Tree>>,
    slots: VecDeque<Slot>,
    /// The ticket of the first slot.
    base: u32,
    charge: Charge,
    /// The size of the values in the slots.
    bytes: usize,
    running: usize,
    held: usize,
    local: usize,
    dropped: usize,
    guarded: usize,
    writes: usize,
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
    pub fn is_settled(&self) -> bool {
        self.running + self.held + self.local == 0
    }

    /// Whether it waits for a server, rather than for its client.
    pub fn is_running(&self) -> bool {
        self.running > 0
    }

    /// Whether some request could start once replies have left.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.local + self.held + self.dropped > 0
    }

    /// Whether the first reply waits only for buffer memory.
    pub fn is_starved(&self) -> bool {
        self.running == 0
            && self.slots.front().is_some_and(|it| matches!(it.state, State::Dropped(_)))
    }

    /// Whether a server is about to answer a request that came in with the last one to leave.
    #[inline]
    pub fn is_mid_batch(&self) -> bool {
        self.slots.front().is_some_and(|slot| {
            matches!(slot.state, State::Sent(_)) && slot.started == self.last_started
        })
    }

    /// Whether another request may start.
    #[inline]
    pub fn has_room(&self, turn: &Turn<'_>) -> bool {
        self.held + self.dropped == 0 && self.may_send(turn, self.slots.len())
    }

    #[inline]
    fn may_send(&self, turn: &Turn<'_>, ahead: usize) -> bool {
        ahead + turn.unwritten == 0 || (ahead < *turn.window && self.has_bytes(turn))
    }

    #[inline]
    fn has_bytes(&self, turn: &Turn<'_>) -> bool {
        let most_bytes = turn.tree.generation.config.limits.client_bytes.bytes();
        self.bytes + turn.unwritten < most_bytes && buffer::has_room(0)
    }

    #[inline(always)]
    fn push(&mut self, request: Request, form: Form, state: State, started: Time) -> usize {
        let writes = !request.is_read();
        self.writes += usize::from(writes);
        self.bytes += request.value.len();
        self.slots.push_back(Slot {
            request,
            form,
            state,
            started,
            meter: None,
            guarded: false,
            writes,
            is_repeat: false,
            is_first: false,
        });
        self.slots.len() - 1
    }

    /// Whether it has grown past what a usual client needs.
    pub fn is_large(&self) -> bool {
        self.slots.capacity() > FIRST_WINDOW
    }

    #[inline]
    pub fn charge_for_slots(&mut self) {
        self.charge.set(self.slots.capacity() * size_of::<Slot>());
    }

    /// Queues the proxy's own answer behind the earlier replies.
    pub fn answer(&mut self, reply: Reply, form: Form, now: Time) {
        self.bytes += reply.len();
        self.push(Request::default(), form, State::Done(reply), now);
    }

    /// Queues an answer that is still to be worked out.
    pub fn answer_later(
        &mut self,
        reply: impl Future<Output = Reply> + 'static,
        form: Form,
        now: Time,
    ) {
        let index = self.push(Request::default(), form, State::Vacant, now);
        self.spawn(index, None, reply);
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
        let index = self.push(request, form, State::Vacant, started);
        self.launch(index, turn)
    }

    #[inline(never)]
    fn launch(&mut self, index: usize, turn: &mut Turn<'_>) -> bool {
        if turn.tree.generation.config.hot_keys && turn.worker.takes_sample() {
            HOT_KEYS.record(&self.slots[index].request.key, Sampler::STRIDE, turn.now);
        }
        if self.guarded > 0 && self.must_wait(index) {
            self.hold(index, turn.tree.routes.root.clone(), None);
            return true;
        }
        self.dispatch(index, turn)
    }

    #[inline(always)]
    fn dispatch(&mut self, index: usize, turn: &mut Turn<'_>) -> bool {
        let (root, slot) = (&turn.tree.routes.root, &mut self.slots[index]);
        let mut walk = Walk::new(turn.origin, turn.now);
        let plan = root.plan(&slot.request, &mut walk);
        slot.meter = walk.meter;
        let target = match plan {
            Plan::Send { leaf, fallback, on_miss } => Target { leaf, fallback, on_miss },
            Plan::Call(called) => {
                self.hold(index, called.commit(), None);
                self.resume_at(index, turn);
                return true;
            }
            Plan::Answered => {
                self.finish(index, walk.reply.unwrap_or_default(), turn);
                return true;
            }
        };
        // Here two commands on one key could reach one server by different ways.
        if turn.tree.generation.aliased || (root.traits.forks && target.fallback.traits.retries) {
            if self.must_wait(index) {
                self.hold(index, target.fallback, None);
                return true;
            }
            self.guard(index);
        }
        if target.leaf.server.store().is_some() {
            self.slots[index].state.fill(State::Local(target));
            self.local += 1;
            return true;
        }
        self.send(index, target, turn)
    }

    #[inline(always)]
    fn send(&mut self, index: usize, target: Target, turn: &mut Turn<'_>) -> bool {
        let (slot, ticket) = (&mut self.slots[index], self.base.wrapping_add(index as u32));
        if let Some(reply) = target.leaf.send(&slot.request, &self.mailbox, ticket, turn.now) {
            self.receive_at_once(index, reply, target, turn);
            return true;
        }
        let full = target.leaf.server.pauses(&slot.request.key, &self.mailbox);
        slot.state.fill(State::Sent(target));
        self.running += 1;
        !full
    }

    #[inline(never)]
    fn receive_at_once(&mut self, index: usize, reply: Reply, target: Target, turn: &mut Turn<'_>) {
        self.receive(index, reply, target, turn);
    }
}
