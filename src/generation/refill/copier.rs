//! Turns keys into batches of transfers, and sends those at the pool's `refill_rate`.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, sleep_until};

use super::reach::{Reach, may_be_copied};
use super::subject::{Subject, homes};
use super::{MOST_BATCHES, Term};
use crate::buffer::{self, Charge};
use crate::pool::{Member, ServerId};
use crate::protocol::Key;
use crate::route::transfer::{self, Batch, Transfer};
use crate::route::{Node, SETTLING};

/// An item counts for at least this many bytes, since its requests cost more than its size.
pub const LEAST_SIZE: usize = 512;
/// How many items are read at once if their sizes are not known.
pub const UNSIZED_AT_ONCE: usize = 16;
/// What a key counts for if nothing is copied.
const LOOK_SIZE: usize = 64;
/// A pause that was too long is made up for, up to this much.
const CATCH_UP: Duration = Duration::from_millis(20);
/// What is remembered of a copy until its check.
const LANDED_BYTES: usize = 1 << 10;
/// How long a batch gives way to clients while buffer memory is short.
const ROOM_PATIENCE: Duration = Duration::from_secs(1);
/// Past so many transfers that are to be tried again, something is broken.
const MOST_AGAIN: usize = 20_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Setback {
    /// The layouts have changed, or too much fails.
    Interrupted,
    /// A server lacks the meta commands, or CAS.
    Impossible,
}

pub struct Copier<'a> {
    term: &'a Term,
    subject: Rc<Subject>,
    /// The id in the record of each server that may be copied to.
    targets: BTreeMap<ServerId, u64>,
    /// When the next batch may leave.
    due: Instant,
    /// When the copies that the last batch found on its targets can no longer be taken back.
    settled: Instant,
    checks: VecDeque<JoinHandle<Vec<Transfer>>>,
    again: Vec<Transfer>,
    /// How many items have been copied to each target.
    pub copied: Rc<RefCell<BTreeMap<ServerId, u64>>>,
}

impl<'a> Copier<'a> {
    pub fn new(term: &'a Term, subject: Rc<Subject>, targets: BTreeMap<ServerId, u64>) -> Self {
        let (checks, again, copied) = Default::default();
        let now = Instant::now();
        Self { term, subject, targets, due: now, settled: now, checks, again, copied }
    }

    fn node(&self, member: &Member) -> Rc<Node> {
        let pool = &self.term.generation.pools[self.subject.index];
        let reach = || transfer::reach(pool, member, &self.term.refiller.worker);
        let place = (self.subject.index, member.health.id);
        self.term.nodes.borrow_mut().entry(place).or_insert_with(reach).clone()
    }

    /// The transfers that take the key to those of its homes that it `wants`: from one source, or
    /// from all that are up.
    pub fn transfers(
        &self,
        key: &Key,
        from: Option<ServerId>,
        wants: impl Fn(ServerId) -> bool,
    ) -> Vec<Transfer> {
        let (subject, mut pairs) = (&self.subject, BTreeMap::new());
        let is_target = |it: &&Member| {
            self.targets.contains_key(&it.health.id) && wants(it.health.id) && may_be_copied(key)
        };
        for target in homes(&subject.home, key).filter(is_target) {
            let reach = self.term.reach.get_or_init(|| Reach::new(&self.term.generation));
            for source in &subject.sources {
                for member in homes(&source.layout, key) {
                    let (servers, pools) =
                        ([member.health.id, target.health.id], [subject.index, source.pool]);
                    if servers[0] != servers[1]
                        && from.map_or(member.health.is_up(), |it| it == servers[0])
                        && reach.as_ref().is_some_and(|it| it.allows(key, pools, servers))
                    {
                        pairs.insert(servers, [member, target]);
                    }
                }
            }
        }
        let transfer = |[source, target]: [&Member; 2]| Transfer {
            key: key.clone(),
            source: self.node(source),
            target: self.node(target),
            to: target.health.id,
            has_failed: false,
        };
        pairs.into_values().map(transfer).collect()
    }

    /// Copies one batch, and then rests. Its check goes on in the background, even if this is dropped.
    pub async fn send(&mut self, transfers: Vec<Transfer>) -> Result<(), Setback> {
        if transfers.is_empty() {
            tokio::task::yield_now().await;
            return Ok(());
        }
        let Term { refiller, generation, .. } = self.term;
        let patience = Instant::now() + ROOM_PATIENCE;
        while buffer::is_short() && Instant::now() < patience {
            sleep(CATCH_UP).await;
        }
        // The batches that await their check may take an eighth of the budget.
        let (bytes, most) = (transfers.len() * LANDED_BYTES, MOST_BATCHES as usize);
        let places = bytes.div_ceil(buffer::limit() / 8 / most).min(most) as u32;
        let turn = (refiller.batches.clone().acquire_many_owned(places).await, Charge::new(bytes));
        if let Some(layouts) = &generation.pools[self.subject.index].layouts {
            let now = self.term.host().clock.now();
            if !layouts.is_cleared(now) {
                layouts.await_clearance(now).await;
            }
        }
        if !self.subject.is_current(generation, self.term.host().clock.now()) {
            return Err(Setback::Interrupted);
        }
        let (began, count) = (Instant::now(), transfers.len());
        let records = BTreeSet::from_iter(transfers.iter().map(|it| it.to));
        let records = records.iter().map(|it| (self.subject.records[it].clone(), self.targets[it]));
        let (records, worker) = (Vec::from_iter(records), refiller.worker.clone());
        let (has_copied, copied) = oneshot::channel();
        self.checks.push_back(spawn_local(async move {
            let _turn = turn;
            let mut batch = Batch::copy(transfers, worker).await;
            let _ = has_copied.send((std::mem::take(&mut batch.sizes), batch.is_impossible));
            // A flush that has reached a target may be slow to reach the source.
            let has_record = records.iter().map(async |(records, id)| {
                records.fetch().await.record().is_some_and(|it| it.id == *id)
            });
            batch.check(async { join_all(has_record).await.iter().all(|it| *it) }).await
        }));
        let (sizes, is_impossible) = copied.await.map_err(|_| Setback::Interrupted)?;
        self.settled = Instant::now() + SETTLING;
        sizes.iter().for_each(|it| *self.copied.borrow_mut().entry(it.0).or_default() += 1);
        let bytes: usize = sizes.iter().map(|it| it.1.max(LEAST_SIZE)).sum();
        self.rest(began, bytes + (count - sizes.len()) * LOOK_SIZE).await;
        while let Some(check) = self.checks.pop_front_if(|it| it.is_finished()) {
            self.again.extend(check.await.unwrap_or_default());
        }
        match self.again.len() > MOST_AGAIN {
            _ if is_impossible => Err(Setback::Impossible),
            true => Err(Setback::Interrupted),
            false => Ok(()),
        }
    }

    /// Keeps to the rate. It also rests for as long as the batch took, so it gives way when live
    /// traffic makes the servers or this proxy slow.
    async fn rest(&mut self, began: Instant, bytes: usize) {
        let allowed = Duration::from_secs_f64(bytes as f64 / self.subject.refill.rate as f64);
        self.due = self.due.max(began.checked_sub(CATCH_UP).unwrap_or(began)) + allowed;
        sleep_until(self.due.max(began + 2 * began.elapsed())).await;
    }

    /// Waits for the checks, and returns the transfers that are to be tried again.
    pub async fn finish(&mut self) -> Vec<Transfer> {
        while let Some(check) = self.checks.pop_front() {
            self.again.extend(check.await.unwrap_or_default());
        }
        // A source that is restarted before another proxy's check would cost both copies.
        if self.again.is_empty() {
            sleep_until(self.settled).await;
        }
        std::mem::take(&mut self.again)
    }

    pub fn into_checks(self) -> VecDeque<JoinHandle<Vec<Transfer>>> {
        self.checks
    }
}
