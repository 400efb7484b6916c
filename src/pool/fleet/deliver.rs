//! Delivering a server's notices: deleting their keys there and on the stand-ins, and closing them.
//!
//! Delivering twice only deletes twice, so the lock merely saves work. It lies on the server
//! itself, where a proxy that cannot reach the server cannot take it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::format::{self, Count, Record, Segment};
use super::witness::{LIFE, Open, Witness};
use super::{Lapse, Receipt};
use crate::buffer::Bytes;
use crate::pool::server::is_unanswered;
use crate::pool::survey::LEAST_LAG;
use crate::pool::{Health, Rejoin, Server};
use crate::protocol::{Cause, Command, Key, Reply, Request, Status};

/// A segment has its number a round trip before it is stored. One still missing after this is lost.
pub const GAP: Duration = Duration::from_millis(400);
const GAP_RETRY: Duration = Duration::from_millis(1);
/// How many segments are fetched together, and how many deletes are sent together.
const SEGMENTS: u32 = 64;
const DELETES: usize = 1024;
/// In seconds.
const LOCK_LIFE: i32 = 2;
/// How long a stand-in gets to answer, before it comes to owe the keys instead.
const STAND_IN_PATIENCE: Duration = Duration::from_millis(100);
/// The longest that a delivery holds off for late writes.
const MOST_HOLD_OFF: Duration = Duration::from_millis(200);

pub struct Delivery<'a> {
    pub server: &'a Server,
    /// The way to any other server of this proxy's config.
    pub reach: &'a dyn Fn(&Arc<Health>) -> Rc<Server>,
}

impl Delivery<'_> {
    /// Returns whether it moved any of them on. Proxies that have watched the
    /// notices stand still for equally long have the same `turn`, and one of them gets its lock.
    pub async fn run(&self, notices: &[(Rc<Witness>, Open)], turn: u64) -> bool {
        let id = notices.iter().map(|(_, open)| open.notice.id).min().unwrap_or_default();
        let lock = format::key(format_args!("{id:016x}:lock{}", turn % 16));
        let take = Request::store(Command::Add, lock.clone(), Bytes::default(), 0, LOCK_LIFE);
        let (health, clock) = (&self.server.health, self.server.health.host.clock);
        let asked = clock.uptime();
        let mut taken = self.server.ask(&take).await;
        // The lock only saves work, so this `add` may be repeated.
        if taken.failed_by(Cause::Closed) {
            taken = self.server.ask(&take).await;
        }
        if taken.status == Status::NotStored || is_unanswered(&taken) {
            return false;
        }
        // What a slow server owes is mostly late writes, which were sent before the lock was asked
        // for. They are about to be withdrawn, and need not be deleted.
        let took = clock.uptime() - asked;
        let holds_off = health.is_up() && (health.is_slow() || took > LEAST_LAG);
        if holds_off {
            sleep(took.clamp(LEAST_LAG, MOST_HOLD_OFF)).await;
        }
        let moved = join_all(notices.iter().map(async |(witness, open)| {
            let before = witness.progress(open);
            self.deliver(witness, open, holds_off).await.is_some()
                || witness.progress(open) != before
        }));
        let has_moved = moved.await.contains(&true);
        self.server.ask(&Request::new(Command::Delete, lock)).await;
        has_moved
    }

    /// With `only_seen`, segments that have been added since the reading are left for the next.
    async fn deliver(&self, witness: &Witness, seen: &Open, only_seen: bool) -> Option<()> {
        // Another proxy may have moved it on since it was read.
        let open = witness.fetch_notice(seen.notice).await?;
        let (notice, health) = (open.notice, &self.server.health);
        let Some(head) = open.head else {
            self.follow_rejoin().await?;
            witness.delivered.borrow_mut().insert(notice, Count::new(u32::MAX, 0));
            return witness.unlist(&open).await;
        };
        let is_earlier = |seen: &Count| !head.is_closed() && seen.segments() < head.segments();
        let head =
            seen.head.filter(|it| only_seen && !it.is_closed()).filter(is_earlier).unwrap_or(head);
        let (mut done, given_up) = (witness.progress(&open), health.host.clock.now() + GAP);
        // No honest head is further ahead, since posting stops at `missed_writes` keys.
        let most =
            done.segments().saturating_add(health.policy().missed_writes as u32 + 16 * SEGMENTS);
        let (mut has_followed, mut pause) = (false, GAP_RETRY);
        while !head.is_closed() && done.segments() < head.segments() {
            let last = head.segments().min(done.segments().saturating_add(SEGMENTS));
            let numbers = done.segments() + 1..=last;
            let found = join_all(numbers.map(|it| witness.fetch_segment(notice.key(it)))).await;
            let found = found.into_iter().collect::<Option<Vec<_>>>()?;
            let is_late = health.host.clock.now() >= given_up;
            let whole = found.iter().take_while(|it| is_late || it.is_ok()).count();
            let segments =
                Vec::from_iter(found[..whole].iter().map(|it| Segment::parse(it.data())));
            let is_beyond = last > most;
            if whole < found.len() || segments.iter().any(Option::is_none) {
                let again = witness.fetch_notice(notice).await?;
                if again.head.is_none_or(Count::is_closed)
                    || again.done.segments() > done.segments()
                {
                    // Another proxy has delivered them, and removed them.
                    return None;
                }
            }
            if (is_beyond || segments.iter().any(Option::is_none))
                && !std::mem::replace(&mut has_followed, true)
            {
                self.follow_rejoin().await?;
            }
            if whole == 0 {
                sleep(pause).await;
                pause = (2 * pause).min(GAP / 4);
                continue;
            }
            let records = Vec::from_iter(segments.into_iter().flatten().flatten());
            self.carry_out(&records).await?;
            let keys = records.iter().filter(|it| !matches!(it, Record::StandIn(..))).count();
            let (first, reached) = (done.segments() + 1, done.segments() + whole as u32);
            done = match is_beyond || reached == head.segments() {
                true => head,
                false => Count::new(reached, done.keys().wrapping_add(keys as u32)),
            };
            witness.delivered.borrow_mut().insert(notice, done);
            if witness.advance(&open, done).await.is_some() {
                let remove = |number| Request::new(Command::Delete, notice.key(number));
                join_all((first..=reached).map(async |it| witness.ask(&remove(it)).await)).await;
            }
        }
        witness.close(&open, done).await
    }

    async fn carry_out(&self, records: &[Record<'_>]) -> Option<()> {
        let health = &self.server.health;
        if records.contains(&Record::Flush) {
            self.flush().await?;
        }
        let mut receipt = Receipt::default();
        for records in records.chunks(DELETES) {
            let deletes = records.iter().map(async |record| {
                let Record::Delete(key) = record else { return Some(()) };
                let reply = delete(self.server, key).await;
                if reply.failed_by(Cause::Server) {
                    health.missed(key, &[]);
                    health.lapse(Lapse::Lost);
                }
                (!is_unanswered(&reply)).then_some(())
            });
            join_all(deletes).await.into_iter().collect::<Option<()>>()?;
            let releases = records.iter().map(async |record| {
                let Record::StandIn(server, key) = record else { return None };
                self.release(&health.host.directory.find(*server)?, key).await
            });
            receipt = join_all(releases).await.into_iter().flatten().fold(receipt, Ord::max);
        }
        health.host.fleet.posted(receipt).await;
        Some(())
    }

    /// Removes a stand-in's copy, which would be stale after the server's next write.
    async fn release(&self, stand_in: &Arc<Health>, key: &[u8]) -> Option<Receipt> {
        if stand_in.is_up() && !stand_in.is_suspect() {
            let server = (self.reach)(stand_in);
            let reply = tokio::time::timeout(STAND_IN_PATIENCE, delete(&server, key)).await;
            if reply.is_ok_and(|it| !it.is_failed() || it.cause == Cause::Unsupported) {
                return None;
            }
        }
        Some(stand_in.share_missed(key, &[]))
    }

    /// Some keys cannot be known any more.
    async fn follow_rejoin(&self) -> Option<()> {
        let health = &self.server.health;
        if health.policy().rejoin == Rejoin::Flush && !health.is_emptied() {
            self.flush().await?;
        }
        // Even after a flush, the stand-ins may keep their copies.
        health.lapse(Lapse::Lost);
        Some(())
    }

    async fn flush(&self) -> Option<()> {
        let server = self.server;
        let reply = server.exchange_flush(0).await;
        if !reply.is_ok() && !is_unanswered(&reply) {
            tracing::warn!(
                server = server.health.address,
                "flush_all was refused; stale values may be served"
            );
        }
        (!is_unanswered(&reply)).then_some(())
    }
}

async fn delete(server: &Server, key: &[u8]) -> Reply {
    server.ask(&Request::new(Command::Delete, Key::new(key))).await
}

impl Witness {
    /// A segment that the witness will not give counts as missing.
    async fn fetch_segment(&self, key: Key) -> Option<Reply> {
        let reply =
            self.server.ask(&Request { ttl: LIFE, ..Request::new(Command::Gat, key) }).await;
        (!is_unanswered(&reply)).then(|| if reply.is_ok() { reply } else { Reply::miss() })
    }

    /// Moves `done` on, and never back.
    async fn advance(&self, open: &Open, done: Count) -> Option<()> {
        for _ in 0..8 {
            let found = self.fetch(open.notice.key("done"), LIFE).await?;
            if Count::of(&found).is_some_and(|it| it.segments() >= done.segments())
                || self.swap(open.notice.key("done"), &found, done.encode(), LIFE).await?
            {
                return Some(());
            }
        }
        None
    }

    /// Closes the notice, unless a segment has been given a number since `done`.
    async fn close(&self, open: &Open, done: Count) -> Option<()> {
        let key = open.notice.key("head");
        let found = self.fetch(key.clone(), LIFE).await?;
        let head = Count::of(&found)?;
        if !head.is_closed() {
            (head.segments() <= done.segments()).then_some(())?;
            self.swap(key, &found, Count::CLOSED.encode(), LIFE).await?.then_some(())?;
        }
        self.unlist(open).await
    }

    async fn unlist(&self, Open { notice, .. }: &Open) -> Option<()> {
        self.change_board(|board| board.remove("notice", [notice.server.0, notice.id])).await?;
        self.let_expire(*notice).await;
        Some(())
    }
}
