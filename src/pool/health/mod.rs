//! What all threads know about one server: whether it is up, and which keys it may not serve.
//!
//! A key is kept from a server that is up in three cases. It is *owed* while it is in the
//! missed-write log. It is *fenced* while a write to it that timed out could still arrive. And it
//! waits while a write to it is [late].
//!
//! The [`Machine`] decides and the [`Log`] remembers. [`Health`] puts them behind one lock, carries
//! out the machine's actions, and shows workers what they need without that lock.

mod late;
mod machine;
mod missed;
mod sieve;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;

use self::late::LateWrites;
pub(super) use self::late::{LateId, Waits, Wire};
pub use self::machine::Rejoin;
use self::machine::{Action, Machine, Rules};
pub(super) use self::machine::{Event, Finding, Task};
use self::missed::{Added, Cursor, Log};
pub(super) use self::missed::{BATCH, Delete};
use self::sieve::Sieve;
use super::fleet::Clearance;
use super::survey::Recent;
use super::{Endpoint, Host, Location, ServerId};
use crate::clock::Time;
use crate::meter::Meter;
use crate::protocol::Key;

/// Which keys the server may be sent.
const ALL_KEYS: u8 = 0;
const SOME_KEYS: u8 = 1;
const NO_KEYS: u8 = 2;

/// The causes of going down, other than a failure.
const IS_SLOW: &str = "it is slow";
const MUST_FLUSH: &str = "it must be flushed";

#[derive(Clone)]
pub struct Policy {
    pub endpoint: Arc<Endpoint>,
    pub max_failures: u32,
    pub probe_interval: Duration,
    pub missed_writes: usize,
    pub rejoin: Rejoin,
    pub down_if_slow: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Standing {
    Clear,
    Late,
    Owed,
    Unavailable,
}

#[derive(Default)]
pub struct Counts {
    pub requests: AtomicU64,
    pub bytes_sent: AtomicU64,
    pub bytes_received: AtomicU64,
    /// What `bytes_received` was when the server last closed a connection.
    pub received_at_hang_up: AtomicU64,
    pub errors: AtomicU64,
    pub changes: AtomicU64,
    /// Rises while a connection is silent that is owed replies.
    pub(super) stalls: AtomicU64,
    pub(super) wires: AtomicU64,
    pub missed: AtomicU64,
    pub forgotten: AtomicU64,
}

struct Locked {
    policy: Policy,
    machine: Machine,
    log: Log,
    /// How many unanswered writes there are to each key hash.
    fences: BTreeMap<u64, u32>,
    late: LateWrites,
}

impl Locked {
    fn handle(&mut self, event: Event, now: Time) -> Vec<Action> {
        let Policy { max_failures, probe_interval, rejoin, down_if_slow, .. } = self.policy;
        self.machine.handle(
            event,
            now,
            &Rules { max_failures, probe_interval, rejoin, down_if_slow },
        )
    }
}

pub struct Health {
    pub id: ServerId,
    pub address: String,
    pub host: Arc<Host>,
    pub counts: Counts,
    pub(super) recent: Mutex<Recent>,
    /// Keeps its series among the host's meters while it has no connection.
    _meter: Arc<Meter>,
    /// A member of another proxy's layout that the config lacks. It is always down, and what it
    /// misses is only posted, for a proxy that has it.
    pub is_phantom: bool,
    pub(super) clearance: Clearance,
    /// While this is `ALL_KEYS`, it is the one thing that the plain path reads.
    open_to: AtomicU8,
    /// Has every key that is owed, fenced or late. It changes only under the lock.
    withheld: Sieve,
    failing: AtomicBool,
    slow: AtomicBool,
    /// [`Waits`], in microseconds.
    waits: [AtomicU64; 2],
    locked: Mutex<Locked>,
    /// Wakes the keeper.
    pub(super) work: Arc<Notify>,
    /// Wakes the requests that wait for an owed key or a late write.
    pub(super) settled: Notify,
}

impl Health {
    pub fn new(host: Arc<Host>, address: String, policy: Policy) -> Arc<Self> {
        let health = Arc::new(Self::unlisted(host, address, policy, false));
        health.host.directory.add(&health);
        health
    }

    pub(super) fn phantom(host: Arc<Host>, address: String, policy: Policy) -> Arc<Self> {
        Arc::new(Self::unlisted(host, address, policy, true))
    }

    fn unlisted(host: Arc<Host>, address: String, policy: Policy, is_phantom: bool) -> Self {
        let (machine, log, fences, late) = Default::default();
        let Waits { read, write } = Waits::default();
        Self {
            is_phantom,
            id: ServerId::of(&address),
            recent: Mutex::default(),
            _meter: host.meters.servers.get(&address),
            address,
            host,
            counts: Counts::default(),
            clearance: Clearance::default(),
            open_to: AtomicU8::new(if is_phantom { NO_KEYS } else { ALL_KEYS }),
            withheld: Sieve::default(),
            failing: AtomicBool::new(false),
            slow: AtomicBool::new(false),
            waits: [read, write].map(|it| AtomicU64::new(it.as_micros() as u64)),
            locked: Mutex::new(Locked { policy, machine, log, fences, late }),
            work: Arc::default(),
            settled: Notify::new(),
        }
    }

    /// Makes a change, and keeps what is read without the lock in step with it.
    fn update<T>(&self, change: impl FnOnce(&mut Locked) -> T) -> T {
        let mut locked = self.locked.lock();
        let result = change(&mut locked);
        let open_to = match locked.machine.is_up() && !self.is_phantom {
            true if locked.log.len() == 0 && locked.fences.is_empty() && locked.late.is_empty() => {
                ALL_KEYS
            }
            true => SOME_KEYS,
            false => NO_KEYS,
        };
        self.failing.store(locked.machine.is_failing(), Relaxed);
        self.slow.store(locked.machine.is_slow(), Relaxed);
        self.open_to.store(open_to, Release);
        result
    }

    /// Returns the keeper's next task, if the event is one of its own.
    pub(super) fn handle(&self, event: Event) -> Option<Task> {
        if self.is_phantom {
            return None;
        }
        let now = self.host.clock.now();
        let cause = if matches!(event, Event::Surveyed(_)) { IS_SLOW } else { MUST_FLUSH };
        self.apply(self.update(|locked| locked.handle(event, now)), &cause)
    }

    fn apply(&self, actions: Vec<Action>, cause: &dyn std::fmt::Display) -> Option<Task> {
        let (server, mut next) = (&self.address, None);
        for action in actions {
            match action {
                Action::Start(task) => next = Some(task),
                Action::WakeKeeper => self.work.notify_one(),
                Action::ReportDown => {
                    self.counts.changes.fetch_add(1, Relaxed);
                    tracing::warn!(server, cause = cause.to_string(), "server is down");
                    // Requests that wait for an owed key can go elsewhere now.
                    self.settled.notify_waiters();
                }
                Action::ReportUp => {
                    self.counts.changes.fetch_add(1, Relaxed);
                    tracing::info!(server, "server is up");
                }
                Action::ReportSlow(true) => tracing::warn!(server, "server is slow"),
                Action::ReportSlow(false) => tracing::info!(server, "server is no longer slow"),
                Action::ReportFullLog(rejoin) => {
                    let outcome = match rejoin {
                        Rejoin::Serve => "it may serve stale values",
                        Rejoin::Flush => "it will be flushed before it serves again",
                    };
                    tracing::warn!(server, "the missed-write log is full; {outcome}");
                }
            }
        }
        next
    }

    pub fn set_policy(&self, policy: Policy) {
        self.locked.lock().policy = policy;
    }

    pub(super) fn policy(&self) -> Policy {
        self.locked.lock().policy.clone()
    }

    pub(super) fn endpoint(&self) -> Arc<Endpoint> {
        self.locked.lock().policy.endpoint.clone()
    }

    /// Up, with nothing owed, fenced or late.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.open_to.load(Acquire) == ALL_KEYS
    }

    pub fn is_up(&self) -> bool {
        self.open_to.load(Acquire) != NO_KEYS
    }

    #[inline]
    pub fn is_slow(&self) -> bool {
        self.slow.load(Relaxed)
    }

    /// Whether a read of the key would have to wait for a late write.
    pub fn is_late_with(&self, key: &Key) -> bool {
        self.standing(key) == Standing::Late
    }

    /// Whether its last exchange failed.
    #[inline]
    pub(super) fn is_suspect(&self) -> bool {
        self.failing.load(Relaxed)
    }

    /// Whether it has missed anything that it has not been given yet.
    pub fn is_behind(&self) -> bool {
        let locked = self.locked.lock();
        locked.log.len() > 0 || locked.machine.owes_flush()
    }

    /// Whether it has been flushed on its way back, and has served nothing since.
    pub(super) fn is_emptied(&self) -> bool {
        self.locked.lock().machine.is_emptied()
    }

    pub fn recent(&self) -> Recent {
        *self.recent.lock()
    }

    pub fn owed(&self) -> usize {
        self.locked.lock().log.len()
    }

    /// Whether a request on the key may be sent now. It cannot overtake the keeper's delete, since
    /// a key is owed until that has been answered.
    #[inline]
    pub fn serves(&self, key: &Key) -> bool {
        self.is_clear() || self.standing(key) == Standing::Clear
    }

    #[inline(never)]
    pub(super) fn standing(&self, key: &Key) -> Standing {
        match self.open_to.load(Acquire) {
            NO_KEYS => return Standing::Unavailable,
            SOME_KEYS if self.withheld.may_have(key.hash()) => {}
            _ => return Standing::Clear,
        }
        let locked = self.locked.lock();
        if !locked.machine.is_up() || locked.fences.contains_key(&key.hash()) {
            Standing::Unavailable
        } else if locked.log.contains(key) {
            Standing::Owed
        } else if locked.late.has(key.hash()) {
            Standing::Late
        } else {
            Standing::Clear
        }
    }

    #[inline]
    pub(super) fn succeeded(&self) {
        if self.is_suspect() {
            self.handle(Event::Replied);
        }
    }

    /// Counts a failure that is the server's fault.
    pub(super) fn failed(&self, error: &io::Error) {
        use io::ErrorKind::*;
        self.counts.errors.fetch_add(1, Relaxed);
        let refused = matches!(error.kind(), ConnectionRefused | NotFound | PermissionDenied);
        let now = self.host.clock.now();
        self.apply(self.update(|locked| locked.handle(Event::Failed { refused }, now)), error);
    }

    /// Records that the server missed a write to the key, which `stand_ins` took in its place.
    pub fn missed(&self, key: &[u8], stand_ins: &[Location]) {
        if self.is_phantom {
            return;
        }
        self.counts.missed.fetch_add(1, Relaxed);
        let (hash, now) = (xxh3_64(key), self.host.clock.now());
        let actions = self.update(|locked| {
            // A flush cannot replace this entry, since the stray write could land after it.
            let outlives_flush =
                locked.policy.rejoin == Rejoin::Flush && locked.fences.contains_key(&hash);
            let limit = if outlives_flush { usize::MAX } else { locked.policy.missed_writes };
            match locked.log.add(key, stand_ins, limit) {
                Added::New => self.withheld.add(hash),
                Added::Again => {}
                Added::NoRoom => {
                    self.counts.forgotten.fetch_add(1, Relaxed);
                    let stand_ins = stand_ins.iter().map(|it| it.server).collect();
                    return locked.handle(Event::Overflowed { stand_ins }, now);
                }
            }
            locked.handle(Event::Owed, now)
        });
        self.apply(actions, &MUST_FLUSH);
    }

    /// Keeps the server out until it has had a `flush_all` that takes effect at `at`.
    pub fn owe_flush(&self, at: Time) {
        self.handle(Event::FlushMissed(at));
    }

    /// Has the keeper delete an owed key before the others.
    pub(super) fn hurry(&self, key: &Key) {
        self.locked.lock().log.hurry(key);
        self.handle(Event::Owed);
    }

    pub(super) fn start_pass(&self) {
        self.locked.lock().log.start_pass();
    }

    /// The next owed keys to delete. One with a stray or late write must wait, or that could outlive it.
    pub(super) fn next_batch(&self) -> Option<Vec<Delete>> {
        let Locked { log, fences, late, .. } = &mut *self.locked.lock();
        let must_wait = |hash| fences.contains_key(&hash) || late.could_follow(hash, None);
        log.next_batch(|key| must_wait(xxh3_64(key)))
    }

    /// Notes that the server has answered the delete.
    pub(super) fn settle(&self, delete: &Delete) {
        // The stand-ins come to owe the key before this server may take a newer write.
        let stand_ins = self.locked.lock().log.take_stand_ins(&delete.key);
        self.host.directory.release(stand_ins);
        self.update(|locked| {
            if locked.log.settle(delete) {
                self.withheld.remove(xxh3_64(&delete.key));
            }
        });
    }

    /// Notes that the server has answered the delete with an error.
    pub(super) fn refuse(&self, delete: &Delete) {
        self.locked.lock().log.refuse(&delete.key);
    }

    /// Changes whenever the delete of this owed key is refused.
    pub(super) fn refusals(&self, key: &Key) -> Option<u8> {
        self.locked.lock().log.refusals(key)
    }

    /// Has every stand-in delete its copies now, because keys have moved off this server.
    pub fn release_stand_ins(&self) {
        let mut cursor = Cursor::Start;
        while !matches!(cursor, Cursor::End) {
            let stand_ins = self.locked.lock().log.take_next_stand_ins(&mut cursor);
            self.host.directory.release(stand_ins);
        }
    }

    pub(super) fn fence(&self, hashes: &[u64]) {
        for batch in hashes.chunks(BATCH) {
            self.update(|locked| {
                for &hash in batch {
                    *locked.fences.entry(hash).or_default() += 1;
                    self.withheld.add(hash);
                }
            });
        }
    }

    pub(super) fn unfence(&self, hashes: &[u64]) {
        for batch in hashes.chunks(BATCH) {
            self.update(|locked| {
                for &hash in batch {
                    let Entry::Occupied(mut count) = locked.fences.entry(hash) else { continue };
                    *count.get_mut() -= 1;
                    if *count.get() == 0 {
                        count.remove();
                    }
                    self.withheld.remove(hash);
                }
            });
        }
        self.handle(Event::Owed);
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.host.directory.prune(self.id);
        self.release_stand_ins();
        self.work.notify_one();
    }
}

#[cfg(test)]
pub(super) mod tests;
