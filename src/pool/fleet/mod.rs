//! What the proxies of a fleet tell each other, through the cache servers alone.
//!
//! A few servers of each pool are *witnesses*. Each has a *board*, which lists *notices*: one says
//! that a server has missed writes, whose keys are in numbered *segments*. A proxy posts a missed
//! write before it replies, reads the boards while it has traffic, and delivers what it finds
//! before it uses that server again. `docs/consistency.md` has the promise that this keeps.
//!
//! Workers see only [`Fleet`] and each server's [`Clearance`]. The [`Agent`], on the control
//! thread, does all the talking.

mod agent;
mod clearance;
mod deliver;
mod format;
mod gather;
mod late;
mod layouts;
mod panel;
mod post;
mod reader;
mod report;
mod witness;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

pub use agent::Agent;
pub(super) use clearance::{Clearance, LASTS};
use foldhash::HashSet;
pub(super) use late::Posting;
pub use layouts::{Description, LayoutId, Layouts, Other, Phase, Place};
pub use panel::Panel;
use parking_lot::Mutex;
pub use report::{Lapse, Report};
use tokio::sync::{Notify, oneshot};

use self::format::Segment;
use super::patience::within;
use super::{Health, Location, ServerId};
use crate::clock::Time;
use crate::protocol::Key;

/// Of segments that wait to be posted, in the inbox and again among those that failed.
const MOST_SEGMENTS: usize = 256;

type Batch = BTreeMap<ServerId, Vec<Segment>>;

/// What workers leave for the agent.
#[derive(Default)]
struct Inbox {
    /// The servers whose clearance is wanted.
    wanted: Vec<ServerId>,
    batch: Batch,
    /// The batch's missed writes. A route tells of one again when it knows the stand-ins.
    writes: HashSet<(ServerId, Box<[u8]>)>,
    late: late::Groups,
    segments: usize,
    /// The number of the last batch that the agent took.
    taken: u64,
    doubts: Vec<(ServerId, Vec<Segment>, oneshot::Receiver<()>)>,
}

#[derive(Default)]
pub struct Fleet {
    inbox: Mutex<Inbox>,
    /// Wake the agent: for missed writes, for readings and doubts, and to post again.
    to_post: Notify,
    to_read: Notify,
    has_failed: Notify,
    /// Wakes it when a pool's view has changed, which may bring other witnesses.
    to_widen: Notify,
    /// The number of the last batch that is on the witnesses, or could not be put there.
    posted: AtomicU64,
    has_posted: Notify,
    has_had_traffic: AtomicBool,
    pub report: Mutex<Report>,
}

/// Stands for the batch that a missed write is in. The default stands for none.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Receipt(u64);

/// Writes that a silent server has yet to answer stay posted until this is dropped.
pub struct Doubt(#[allow(dead_code)] oneshot::Sender<()>);

fn last_with_room(segments: &mut Vec<Segment>) -> &mut Segment {
    if segments.last().is_none_or(Segment::is_full) {
        segments.push(Segment::default());
    }
    segments.last_mut().expect("one has just been added")
}

impl Fleet {
    /// Until a request wants one, the only readings are those that a proxy makes as it starts.
    pub fn has_had_traffic(&self) -> bool {
        self.has_had_traffic.load(SeqCst)
    }

    /// Has the batch posted. Until then it gathers, so that all that one request tells takes one post.
    pub fn post(&self, receipt: Receipt) {
        if self.posted.load(SeqCst) < receipt.0 && self.inbox.lock().taken < receipt.0 {
            self.to_post.notify_one();
        }
    }

    /// The same, and waits until it is on the witnesses, or none can be reached.
    pub async fn posted(&self, receipt: Receipt) {
        self.post(receipt);
        loop {
            let has_posted = self.has_posted.notified();
            if self.posted.load(SeqCst) >= receipt.0 {
                return;
            }
            has_posted.await;
        }
    }

    /// Returns how many segments that has begun.
    fn add_to(&self, segments: &mut Vec<Segment>, add: impl FnOnce(&mut Segment)) -> usize {
        let before = segments.len();
        let segment = last_with_room(segments);
        add(segment);
        if segment.is_full() {
            self.to_post.notify_one();
        }
        segments.len() - before
    }

    /// Stands for every missed write so far.
    fn latest(&self) -> Receipt {
        let inbox = self.inbox.lock();
        Receipt(inbox.taken + u64::from(inbox.segments > 0))
    }
}

impl Health {
    /// Whether clients must keep off this key, because proxies may be using it on this server.
    #[inline(always)]
    pub fn reserves(&self, key: &Key) -> bool {
        key.starts_with(format::PREFIX) && self.is_covered()
    }

    #[inline(never)]
    fn is_covered(&self) -> bool {
        self.clearance.state().is_covered
    }

    fn want_reading(&self) {
        if !self.clearance.is_wanted.swap(true, SeqCst) {
            self.host.fleet.has_had_traffic.store(true, SeqCst);
            self.host.fleet.inbox.lock().wanted.push(self.id);
            self.host.fleet.to_read.notify_one();
        }
    }

    /// Whether the fleet lets a request that begins now use the server.
    #[inline]
    pub fn is_cleared(&self, now: Time) -> bool {
        self.clearance.admits(now, || {
            if self.is_up() {
                self.want_reading();
            }
        })
    }

    /// Waits for the clearance of a request that began at `began`. If no reading ends in time the
    /// request may go, unless the server is known to be behind.
    pub(super) async fn await_clearance(&self, began: Time, patience: Duration) -> bool {
        let wait = self.clearance.wait(began, |state| {
            self.want_reading();
            let is_hopeless = |since: Time| since + patience < began && state.read >= began;
            self.is_up() && !state.behind_since.is_some_and(is_hopeless)
        });
        within(patience, wait).await.unwrap_or_else(|| {
            let is_behind = self.clearance.state().behind_since.is_some();
            if !is_behind {
                self.lapse(Lapse::Unread);
            }
            !is_behind
        })
    }

    /// Waits, for `patience` at most, until all that is known to be posted for the server has been
    /// delivered. Otherwise a delivery could still remove what is written once the server is back.
    pub(super) async fn catch_up(&self, patience: Duration) {
        if !self.is_covered() {
            return;
        }
        let fleet = &self.host.fleet;
        let wait = async {
            fleet.posted(fleet.latest()).await;
            let began = self.host.clock.now();
            if !self.is_up() {
                self.clearance.revoke(began);
            }
            loop {
                let (changed, state) = (self.clearance.changed.notified(), self.clearance.state());
                if !state.is_covered || began + LASTS <= state.until || self.is_suspect() {
                    return;
                }
                self.want_reading();
                changed.await;
            }
        };
        within(patience, wait).await;
    }

    /// Records a missed write here and for the fleet. Hand the receipt to [`Fleet::post`].
    #[must_use]
    pub fn share_missed(&self, key: &[u8], stand_ins: &[Location]) -> Receipt {
        let receipt = self.share(Some(key), stand_ins);
        self.missed(key, stand_ins);
        receipt
    }

    /// Posts a missed `flush_all` that takes effect at `at`. Other proxies flush at once.
    pub(super) async fn share_flush(self: &Arc<Self>, at: Time) {
        let clock = self.host.clock;
        // A delayed flush will empty the witnesses too, so it is posted again after that.
        if at > clock.now() && !self.clearance.has_flush_pending.swap(true, SeqCst) {
            let health = Arc::downgrade(self);
            tokio::task::spawn_local(async move {
                tokio::time::sleep_until(clock.instant(at + Duration::from_secs(1))).await;
                let health = health.upgrade()?;
                health.clearance.has_flush_pending.store(false, SeqCst);
                health.is_behind().then(|| health.host.fleet.post(health.share(None, &[])))
            });
        }
        self.host.fleet.posted(self.share(None, &[])).await;
    }

    /// Without a key, it is a flush.
    fn share(&self, key: Option<&[u8]>, stand_ins: &[Location]) -> Receipt {
        self.share_by(|inbox| {
            let is_new = key.is_none_or(|key| inbox.writes.insert((self.id, key.into())));
            self.host.fleet.add_to(inbox.batch.entry(self.id).or_default(), |segment| {
                match key {
                    None => segment.add_flush(),
                    Some(key) if is_new => segment.add_write(key),
                    Some(_) => {}
                }
                segment.add_stand_ins(stand_ins);
            })
        })
    }

    /// `add` returns how many segments it has begun.
    fn share_by(&self, add: impl FnOnce(&mut Inbox) -> usize) -> Receipt {
        if !self.is_covered() {
            return Receipt::default();
        }
        let inbox = &mut *self.host.fleet.inbox.lock();
        if inbox.segments >= MOST_SEGMENTS + inbox.batch.len() + inbox.late.len() {
            self.lapse(Lapse::Unposted);
            return Receipt::default();
        }
        inbox.segments += add(inbox);
        Receipt(inbox.taken + 1)
    }

    /// Posts writes that are still in flight, in case this proxy dies before they end.
    pub(super) fn share_doubt<'a>(&self, keys: impl Iterator<Item = &'a Key>) -> Option<Doubt> {
        let mut segments = Vec::new();
        keys.for_each(|key| last_with_room(&mut segments).add_write(key));
        (!segments.is_empty() && self.is_covered()).then(|| {
            let (doubt, ended) = oneshot::channel();
            self.host.fleet.inbox.lock().doubts.push((self.id, segments, ended));
            self.host.fleet.to_read.notify_one();
            Doubt(doubt)
        })
    }
}
