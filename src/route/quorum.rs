//! Lets a replicated write return before its slowest copies have answered.
//!
//! Each copy is called with a [`Seat`], which routes hand down to the server. Once `min_writes`
//! copies have taken the write, the other servers get a short while, or none if they are slow, and
//! are then excused; see `pool::LateWrite`. So every route in between has done its own part.
//!
//! A late `set` can land after a newer write from another proxy, which then neither knows of. So it
//! is checked against a copy that was in time, and deleted if the two differ.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Context, Node};
use crate::buffer;
use crate::meter::Event;
use crate::pool::{Health, Hedge, LateWrite};
use crate::protocol::{Command, Key, Reply, Request, Status};

/// By then, a write that reached the late server first has reached the other copies too.
const CHECK_AFTER: Duration = Duration::from_millis(150);
/// The key is withheld meanwhile, and a copy on the late server itself would wait for that to end.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);
/// How many writes of a worker may wait for their check. Further ones are deleted instead.
const MOST_CHECKS: usize = 20_000;

pub(super) struct Quorum {
    needed: usize,
    /// The reply has a token, so it must be that of the first copy that is up.
    needs_authority: bool,
    least_wait: Duration,
    key: Key,
    /// The copies that have taken the write, with their places in the order.
    taken: RefCell<Vec<(usize, Rc<Node>)>>,
    late: RefCell<Vec<usize>>,
    has_grown: Notify,
}

/// One copy's place in a quorum.
#[derive(Clone)]
pub(super) struct Seat {
    quorum: Rc<Quorum>,
    place: usize,
}

/// Whether a copy that gave this reply to a `set`, `touch` or `delete` now has its effect.
pub(super) fn took(reply: &Reply) -> bool {
    matches!(reply.status, Status::Ok | Status::Miss)
}

/// Sends the write to each copy, and returns those that were not late with their replies.
/// `decided` is the authority, if that has taken the write already.
pub(super) async fn write<'a>(
    (hedge, min_writes): (Hedge, usize),
    decided: Option<&Rc<Node>>,
    copies: &[&'a Rc<Node>],
    request: &Request,
    context: &Context,
) -> Vec<(&'a Rc<Node>, Reply)> {
    let quorum = Rc::new(Quorum {
        needed: min_writes,
        needs_authority: request.wants_token && request.command != Command::Delete,
        least_wait: if let Hedge::After(delay) = hedge { delay } else { Duration::ZERO },
        key: request.key.clone(),
        taken: RefCell::new(Vec::from_iter(decided.map(|it| (0, it.clone())))),
        late: RefCell::default(),
        has_grown: Notify::new(),
    });
    let has_spares = usize::from(decided.is_some()) + copies.len() > min_writes;
    let writes = (1..).zip(copies).map(async |(place, &copy)| {
        // A copy that is sure to be needed gets no seat, so that nothing is posted for it.
        let may_be_late = has_spares && !(quorum.needs_authority && place == 1);
        let seat =
            (hedge != Hedge::Off && may_be_late).then(|| Seat { quorum: quorum.clone(), place });
        let reply = copy.call(request, &context.seated(seat)).await;
        if quorum.late.borrow().contains(&place) {
            return None;
        } else if took(&reply) {
            quorum.taken.borrow_mut().push((place, copy.clone()));
            quorum.has_grown.notify_waiters();
        }
        Some((copy, reply))
    });
    join_all(writes).await.into_iter().flatten().collect()
}

impl Seat {
    fn is_needed(&self) -> bool {
        let Quorum { needed, needs_authority, taken, .. } = &*self.quorum;
        let taken = taken.borrow();
        taken.len() < *needed || (*needs_authority && taken.iter().all(|it| it.0 > self.place))
    }

    /// Ends when the server need not be waited for any longer.
    pub async fn excuse(&self, server: &Health) {
        while self.is_needed() {
            self.quorum.has_grown.notified().await;
        }
        if !server.is_slow() {
            sleep(server.waits().write.max(self.quorum.least_wait)).await;
        }
        // Its client would otherwise go on to leave more of them behind.
        if !buffer::has_room(0) {
            std::future::pending().await
        }
    }

    /// Sees a late write through in the background. `request` is what its server was sent.
    pub fn leave_late(&self, mut write: LateWrite, request: &Request, context: &Context) {
        context.count(Event::LateWrite);
        context.note_receipt(write.receipt());
        self.quorum.late.borrow_mut().push(self.place);
        let written = request.command.stores().then(|| digest(&request.value, request.flags));
        let (quorum, context) = (self.quorum.clone(), context.detached().aside());
        spawn_local(async move {
            let has_taken = took(&write.reply().await);
            context.count(if has_taken { Event::ReplicaWrite } else { Event::ReplicaWriteFailed });
            let is_sound = match written.filter(|_| has_taken) {
                Some(written) => quorum.agrees_with(&write, written, &context).await,
                None => has_taken,
            };
            if is_sound {
                write.keep();
            }
        });
    }
}

impl Quorum {
    /// Whether the late server's item is that of a copy which was in time.
    async fn agrees_with(&self, write: &LateWrite, written: u64, context: &Context) -> bool {
        let (checks, source) = (&context.journey.worker.rechecks, self.taken.borrow()[0].1.clone());
        if checks.get() >= MOST_CHECKS {
            return false;
        }
        checks.update(|count| count + 1);
        sleep(CHECK_AFTER).await;
        let item = |reply: Reply| {
            took(&reply).then(|| reply.is_ok().then(|| digest(reply.data(), reply.flags)))
        };
        let (read, own) = (Request::new(Command::Get, self.key.clone()), context.clone());
        let read = spawn_local(async move { source.call(&read, &own).await });
        let agrees = match timeout(CHECK_PATIENCE, read).await.ok().and_then(|it| item(it.ok()?)) {
            Some(found) if found == Some(written) => true,
            // A newer write has come, which is as it should be if it came last there too.
            Some(found) => item(write.read_back().await) == Some(found),
            None => false,
        };
        checks.update(|count| count - 1);
        agrees
    }
}

fn digest(value: &[u8], flags: u32) -> u64 {
    xxh3_64_with_seed(value, flags.into())
}
