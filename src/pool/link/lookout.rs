//! Finds the plain reads that are *overdue*, and so should be hedged, with one timer per worker.
//!
//! Such a read stays on its connection. Its client is told, and is given a new mailbox in which
//! the reply will arrive.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::{Link, Owner, Shared};
use crate::clock::{Clock, Time};

/// One read in so many may be hedged, so that an overloaded pool does not get twice the load.
const READS_PER_HEDGE: u32 = 32;
/// How many hedges can be saved up.
const BURST: u32 = 64;

#[derive(Default)]
pub struct Lookout {
    /// How many reads must pass before the budget is whole again.
    spent: Cell<u32>,
    /// Those that have a read which is not due yet.
    links: RefCell<Vec<Rc<Shared>>>,
    next: Cell<Option<Time>>,
    is_sooner: Notify,
    is_running: Cell<bool>,
}

impl Lookout {
    /// Call for each read that could be hedged.
    #[inline]
    pub fn earn(&self) {
        self.spent.update(|spent| spent.saturating_sub(1));
    }

    /// Takes one hedge from the budget, if it has one.
    pub fn spend(&self) -> bool {
        let spent = self.spent.get() + READS_PER_HEDGE;
        (spent <= BURST * READS_PER_HEDGE).then(|| self.spent.set(spent)).is_some()
    }

    /// Minds the read that the link has just taken.
    #[inline]
    pub(in crate::pool) fn mind(self: &Rc<Self>, link: &Link, delay: Duration) {
        let queue = &mut *link.0.queue.borrow_mut();
        let deferred = queue.deferred.last_mut().map(|(_, owner)| owner);
        let Some(owner) = deferred.or(queue.waiting.back_mut().map(|(_, owner)| owner)) else {
            return;
        };
        let due = owner.queued + delay;
        owner.due = due;
        self.earn();
        if !link.0.is_minded.replace(true) {
            self.links.borrow_mut().push(link.0.clone());
        }
        if self.next.get().is_none_or(|next| due < next) {
            self.look_at(due, link.0.health.host.clock);
        }
    }

    #[cold]
    fn look_at(self: &Rc<Self>, due: Time, clock: Clock) {
        self.next.set(Some(due));
        self.is_sooner.notify_one();
        if !self.is_running.replace(true) {
            tokio::task::spawn_local(self.clone().run(clock));
        }
    }

    async fn run(self: Rc<Self>, clock: Clock) {
        loop {
            let is_sooner = self.is_sooner.notified();
            let Some(next) = self.next.get() else {
                is_sooner.await;
                continue;
            };
            if timeout_at(clock.instant(next), is_sooner).await.is_err() {
                self.look(clock.now());
            }
        }
    }

    fn look(&self, now: Time) {
        self.next.set(None);
        self.links.borrow_mut().retain(|link| {
            let due = self.look_along(link, now);
            if due.is_some_and(|due| self.next.get().is_none_or(|next| due < next)) {
                self.next.set(due);
            }
            link.is_minded.set(due.is_some());
            due.is_some()
        });
    }

    /// Reports the link's overdue reads, and returns when its next is due.
    fn look_along(&self, link: &Shared, now: Time) -> Option<Time> {
        let queue = &mut *link.queue.borrow_mut();
        let seen = queue.waiting.partition_point(|(_, owner)| owner.offset < queue.looked);
        for (_, owner) in queue.waiting.range_mut(seen..) {
            queue.looked = owner.offset;
            if let Some(due) = self.report_if_due(owner, now) {
                return Some(due);
            }
        }
        queue.deferred.iter_mut().find_map(|(_, owner)| self.report_if_due(owner, now))
    }

    /// Returns when it is due, if that is later.
    fn report_if_due(&self, owner: &mut Owner, now: Time) -> Option<Time> {
        if owner.due > now {
            return Some(owner.due);
        } else if std::mem::take(&mut owner.due) != Time::default() && self.spend() {
            owner.report_overdue();
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_its_burst_the_budget_allows_one_read_in_32() {
        let lookout = Lookout::default();
        let hedges =
            |reads| (0..reads).inspect(|_| lookout.earn()).filter(|_| lookout.spend()).count();
        assert_eq!([hedges(64), hedges(3200) / 10, hedges(3200)], [64, 10, 100]);
    }
}
