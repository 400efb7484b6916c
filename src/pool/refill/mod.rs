//! What a proxy knows of servers that are being refilled; see `docs/refill.md`.
//!
//! Workers see only [`Refills`]. `generation::refill`, on the control thread, keeps it up to date
//! from the [`Record`] on each server, and does the copying.

mod listing;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

pub use listing::{Refusal, Slice};
use parking_lot::Mutex;
pub use record::{Fetched, Record, Records};
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;

use super::fleet::LayoutId;
use super::patience::within;
use super::{Health, Pool, ServerId};
use crate::clock::Time;
use crate::protocol::Key;

/// A proxy with traffic patrols its servers this often.
const BEAT: Duration = Duration::from_secs(1);
const LONGEST_PATROL: Duration = Duration::from_secs(10);
/// Of keys that wait to be copied one by one. As many as a full missed-write log has by default.
const MOST_HINTS: usize = 100_000;
/// Reads leave no more than this, so that they do not crowd out missed writes.
const MOST_READ_HINTS: usize = MOST_HINTS / 2;

/// A pool's settings, if it is refilled.
#[derive(Clone, Copy)]
pub struct Refill {
    pub pool: PoolId,
    /// Bytes a second.
    pub rate: usize,
    /// No keys are moved before this.
    pub moves_from: Time,
}

/// The hash of a pool's name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolId(u64);

impl PoolId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Copying,
    /// For a source that is down, or for other proxies to take up a new layout.
    Waiting,
    /// The keys of a source cannot be listed.
    OnReads,
}

impl Stage {
    pub fn name(self) -> &'static str {
        ["copying", "waiting", "on_reads"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    pub stage: Stage,
    pub percent: u8,
    pub items: u64,
    pub seconds_left: Option<u64>,
}

/// Whether a server has what belongs on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stock {
    Whole,
    Filling(Progress),
    /// It did not answer.
    Unknown,
}

/// A part of the answer to "is it safe to restart the next server?".
#[derive(Clone)]
pub struct Remark {
    pub pool: String,
    pub text: String,
    /// It makes the answer no. Otherwise it is only a warning.
    pub objects: bool,
}

#[derive(Default)]
struct State {
    /// Each with the start of the patrol that found it.
    stocks: BTreeMap<(PoolId, ServerId), (Stock, Time)>,
    /// The pools whose keys have all moved to this layout.
    moved: BTreeMap<PoolId, LayoutId>,
    remarks: Vec<Remark>,
    /// When the last whole patrol began, and when a connection to a server last broke.
    patrolled: Option<Time>,
    doubted: Time,
    /// Keys that may be missing on a server, or under `None` on any that is filling.
    hints: BTreeMap<Option<ServerId>, BTreeSet<Box<[u8]>>>,
    /// Servers that this proxy had to flush, though nobody meant them to be empty.
    flushed: BTreeSet<ServerId>,
}

#[derive(Default)]
pub struct Refills {
    /// The first request from then on asks for a patrol.
    due: AtomicU64,
    /// Every server is known to be whole, so that a miss is a miss.
    is_calm: AtomicBool,
    wants_reads: AtomicBool,
    wants_misses: AtomicBool,
    state: Mutex<State>,
    changed: Notify,
    pub wanted: Notify,
    pub hinted: Notify,
}

impl Refills {
    /// Call for each request to a pool that is refilled. Returns whether all its servers are whole.
    #[inline]
    pub fn note_request(&self, key: &Key, now: Time) -> bool {
        (now.0 < self.due.load(SeqCst) && self.is_calm.load(SeqCst)) || self.look_closer(key, now)
    }

    #[cold]
    fn look_closer(&self, key: &Key, now: Time) -> bool {
        if now.0 >= self.due.load(SeqCst) {
            self.due.store((now + BEAT).0, SeqCst);
            self.wanted.notify_one();
        }
        if self.wants_reads.load(SeqCst) {
            self.hint(key, None, MOST_READ_HINTS);
        }
        self.is_calm.load(SeqCst)
    }

    fn hint(&self, key: &[u8], server: Option<ServerId>, most: usize) {
        let hints = &mut self.state.lock().hints;
        if hints.values().map(BTreeSet::len).sum::<usize>() < most {
            hints.entry(server).or_default().insert(key.into());
            self.hinted.notify_one();
        }
    }

    /// The server has deleted a key whose write it missed, and which other copies may have.
    pub(super) fn note_settled(&self, server: ServerId, key: &[u8]) {
        if self.wants_misses.load(SeqCst) {
            self.hint(key, Some(server), MOST_HINTS);
        }
    }

    pub(super) fn note_flushed(&self, server: ServerId) {
        self.state.lock().flushed.insert(server);
    }

    /// A connection has broken, so its server may have restarted.
    pub(super) fn doubt(&self, now: Time) {
        let mut state = self.state.lock();
        state.doubted = now;
        self.is_calm.store(false, SeqCst);
        self.due.store(0, SeqCst);
    }

    /// Whether a key that the server lacks may be on another copy. If the server may have restarted
    /// since the last patrol, this waits for the next.
    pub async fn is_filling(&self, pool: PoolId, health: &Health) -> bool {
        let broken = health.clearance.state().revoked;
        let known = |state: &State| match state.stocks.get(&(pool, health.id)) {
            _ if !health.is_up() || health.is_suspect() => Some(false),
            Some((stock, began)) if *began >= broken => Some(*stock != Stock::Whole),
            Some(_) => None,
            None => state.patrolled.filter(|began| *began >= broken).map(|_| false),
        };
        if let Some(is_filling) = known(&self.state.lock()) {
            return is_filling;
        }
        self.wanted.notify_one();
        within(health.endpoint().patience().min(BEAT), self.until(known)).await.unwrap_or(true)
    }

    /// What a patrol found that began no earlier than `since`.
    pub async fn remarks(&self, since: Time) -> Option<Vec<Remark>> {
        let found = |state: &State| {
            state.patrolled.filter(|it| *it >= since).map(|_| state.remarks.clone())
        };
        if found(&self.state.lock()).is_none() {
            self.wanted.notify_one();
        }
        within(LONGEST_PATROL, self.until(found)).await
    }

    /// Waits for a whole patrol that began since a connection to the server last broke.
    pub async fn patrolled_since_break(&self, health: &Health) {
        self.remarks(health.clearance.state().revoked).await;
    }

    async fn until<T>(&self, found: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = found(&self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// How far a server's refill has come, as of the last patrol.
    pub fn progress(&self, pool: &Pool, server: ServerId) -> Option<Progress> {
        match self.state.lock().stocks.get(&(pool.refill?.pool, server))?.0 {
            Stock::Filling(progress) => Some(progress),
            _ => None,
        }
    }

    /// Whether the pool's items have left the servers that it drains.
    pub fn is_drained(&self, pool: &Pool) -> bool {
        let moved = pool.refill.and_then(|it| self.state.lock().moved.get(&it.pool).copied());
        moved == Some(pool.layout.id)
    }

    /// Shows one finding of a patrol that began at `began`, before the patrol has ended.
    pub fn show(&self, pool: PoolId, server: ServerId, stock: Stock, began: Time) {
        self.state.lock().stocks.insert((pool, server), (stock, began));
        self.changed.notify_waiters();
    }

    /// Ends the patrol that began at `began`, and forgets what it has not shown.
    pub fn conclude(&self, began: Time, moved: BTreeMap<PoolId, LayoutId>, remarks: Vec<Remark>) {
        let mut state = self.state.lock();
        state.stocks.retain(|_, (_, patrolled)| *patrolled >= began);
        let stocks = || state.stocks.values().map(|it| it.0);
        let is_stuck = |it| matches!(it, Stock::Filling(it) if it.stage == Stage::OnReads);
        self.wants_reads.store(stocks().any(is_stuck), SeqCst);
        self.is_calm.store(state.doubted < began && stocks().all(|it| it == Stock::Whole), SeqCst);
        (state.moved, state.remarks, state.patrolled) = (moved, remarks, Some(began));
        drop(state);
        self.changed.notify_waiters();
    }

    /// For a new generation, in which some pool `has_copies` or none does.
    pub fn reset(&self, has_copies: bool, now: Time) {
        self.wants_misses.store(has_copies, SeqCst);
        self.state.lock().patrolled = None;
        self.doubt(now);
    }

    pub fn hinted_servers(&self) -> Vec<Option<ServerId>> {
        self.state.lock().hints.keys().copied().collect()
    }

    pub fn take_hints(&self, server: Option<ServerId>, most: usize) -> Vec<Key> {
        let hints = &mut self.state.lock().hints;
        let keys = std::iter::from_fn(|| hints.get_mut(&server)?.pop_first());
        let keys = keys.take(most).map(|it| Key::new(&it)).collect();
        hints.retain(|_, keys| !keys.is_empty());
        keys
    }

    /// Takes those of the servers that this proxy has flushed which are `ready` to be refilled.
    pub fn take_flushed(&self, ready: impl Fn(ServerId) -> bool) -> Vec<ServerId> {
        let flushed = self.state.lock().flushed.clone();
        let taken = Vec::from_iter(flushed.into_iter().filter(|it| ready(*it)));
        self.state.lock().flushed.retain(|it| !taken.contains(it));
        taken
    }
}
