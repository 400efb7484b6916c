//! What all threads know about one server: whether it is up, and which keys it may not serve.
//!
//! A key is kept from a server that is up in two cases. It is *owed* while it is in the
//! missed-write log. It is *fenced* while a write to it that timed out could still arrive.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;

use super::missed::Log;
use super::{Endpoint, Host, Location};
use crate::clock::Time;
use crate::protocol::Key;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Rejoin {
    #[default]
    Serve,
    Flush,
}

#[derive(Clone)]
pub struct Policy {
    pub endpoint: Arc<Endpoint>,
    pub max_failures: u32,
    pub probe_interval: Duration,
    pub missed_writes: usize,
    pub rejoin: Rejoin,
}

#[derive(PartialEq)]
pub(super) enum Standing {
    Clear,
    Owed,
    Unavailable,
}

#[derive(Default)]
pub struct Counts {
    pub requests: AtomicU64,
    pub bytes_sent: AtomicU64,
    pub bytes_received: AtomicU64,
    pub errors: AtomicU64,
    pub changes: AtomicU64,
    pub missed: AtomicU64,
    pub forgotten: AtomicU64,
}

pub(super) struct State {
    pub policy: Policy,
    pub down: bool,
    pub log: Log,
    /// How many unanswered writes there are to each key hash.
    fences: HashMap<u64, u32>,
    /// A `flush_all` that the server must get before it serves again, and when it takes effect.
    pub flush_owed: Option<Time>,
    /// Stand-ins that took writes which the full log could not record.
    pub unrecorded: Vec<Weak<Health>>,
    pub overflowed: bool,
}

pub struct Health {
    pub address: String,
    pub host: Arc<Host>,
    pub counts: Counts,
    /// Up, with nothing owed or fenced: the one thing that the plain path reads.
    clear: AtomicBool,
    /// Failures since the last reply.
    failures: AtomicU32,
    state: Mutex<State>,
    /// Wakes the keeper.
    pub(super) work: Arc<Notify>,
    /// Wakes the writes that wait for an owed key.
    pub(super) settled: Notify,
}

impl Health {
    pub fn new(host: Arc<Host>, address: String, policy: Policy) -> Self {
        let state = State {
            policy,
            down: false,
            log: Log::default(),
            fences: HashMap::new(),
            flush_owed: None,
            unrecorded: Vec::new(),
            overflowed: false,
        };
        Self {
            address,
            host,
            counts: Counts::default(),
            clear: AtomicBool::new(true),
            failures: AtomicU32::new(0),
            state: Mutex::new(state),
            work: Arc::default(),
            settled: Notify::new(),
        }
    }

    /// The only way to the state, so that `clear` always follows it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.clear.store(!state.down && state.log.len() == 0 && state.fences.is_empty(), Release);
        result
    }

    pub fn set_policy(&self, policy: Policy) {
        self.update(|state| state.policy = policy);
    }

    #[inline]
    pub fn is_clear(&self) -> bool {
        self.clear.load(Acquire)
    }

    pub fn is_up(&self) -> bool {
        self.is_clear() || !self.state.lock().down
    }

    /// Whether its last exchange failed.
    pub(super) fn is_suspect(&self) -> bool {
        self.failures.load(Relaxed) > 0
    }

    /// Whether it has missed anything that it has not been given yet.
    pub fn is_behind(&self) -> bool {
        let state = self.state.lock();
        state.log.len() > 0 || state.flush_owed.is_some()
    }

    pub fn owed(&self) -> usize {
        self.state.lock().log.len()
    }

    pub(super) fn standing(&self, key: &Key) -> Standing {
        if self.is_clear() {
            return Standing::Clear;
        }
        let state = self.state.lock();
        if state.down || state.fences.contains_key(&key.hash()) {
            Standing::Unavailable
        } else if state.log.contains(key) {
            Standing::Owed
        } else {
            Standing::Clear
        }
    }

    #[inline]
    pub(super) fn succeeded(&self) {
        if self.is_suspect() {
            self.failures.store(0, Relaxed);
        }
    }

    /// Counts a failure that is the server's fault.
    pub(super) fn failed(&self, error: &io::Error) {
        use io::ErrorKind::*;
        self.counts.errors.fetch_add(1, Relaxed);
        let failures = self.failures.fetch_add(1, Relaxed).saturating_add(1);
        let refused = matches!(error.kind(), ConnectionRefused | NotFound | PermissionDenied);
        self.update(|state| {
            if refused || failures >= state.policy.max_failures {
                self.mark_down(state, &error.to_string());
            }
        });
        self.work.notify_one();
    }

    fn mark_down(&self, state: &mut State, cause: &str) {
        if !std::mem::replace(&mut state.down, true) {
            self.counts.changes.fetch_add(1, Relaxed);
            tracing::warn!(server = self.address, cause, "server is down");
            // Requests that wait for an owed key can go elsewhere now.
            self.settled.notify_waiters();
        }
    }

    /// Puts the server back in service, unless it has come to owe a flush meanwhile. One that was
    /// `emptied` while down has had no write since, so a second flush would remove nothing; under
    /// load it would always owe one.
    pub(super) fn mark_up(&self, emptied: bool) {
        let stand_ins = self.update(|state| std::mem::take(&mut state.unrecorded));
        stand_ins
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|it| it.owe_flush(self.host.clock.now()));
        self.update(|state| {
            state.flush_owed.take_if(|at| {
                emptied && state.unrecorded.is_empty() && *at <= self.host.clock.now()
            });
            if state.down && state.flush_owed.is_none() {
                (state.down, state.overflowed) = (false, false);
                self.counts.changes.fetch_add(1, Relaxed);
                tracing::info!(server = self.address, "server is up");
            }
        });
        // For the keys that it came to owe during the keeper's last pass.
        self.work.notify_one();
    }

    /// Records that the server missed a write to the key, which `holders` took in its place.
    pub fn missed(&self, key: &[u8], holders: &[Location]) {
        self.counts.missed.fetch_add(1, Relaxed);
        let down = self.update(|state| {
            // A flush cannot stand in for this entry, since the stray write could land after it.
            let outlives_flush =
                state.policy.rejoin == Rejoin::Flush && state.fences.contains_key(&xxh3_64(key));
            let limit = if outlives_flush { usize::MAX } else { state.policy.missed_writes };
            if !state.log.add(key, holders, limit) {
                self.overflow(state, holders);
            }
            state.down
        });
        if !down {
            self.work.notify_one();
        }
    }

    fn overflow(&self, state: &mut State, holders: &[Location]) {
        self.counts.forgotten.fetch_add(1, Relaxed);
        let rejoin = state.policy.rejoin;
        if !std::mem::replace(&mut state.overflowed, true) {
            let outcome = match rejoin {
                Rejoin::Serve => "it may serve stale values",
                Rejoin::Flush => "it will be flushed before it serves again",
            };
            tracing::warn!(server = self.address, "the missed-write log is full; {outcome}");
        }
        if rejoin == Rejoin::Flush {
            self.withhold_until_flushed(state, self.host.clock.now());
            for holder in holders {
                if !state.unrecorded.iter().any(|known| known.ptr_eq(&holder.server)) {
                    state.unrecorded.push(holder.server.clone());
                }
            }
        }
    }

    /// Keeps the server out until it has had a `flush_all` that takes effect at `at`.
    pub fn owe_flush(&self, at: Time) {
        self.update(|state| self.withhold_until_flushed(state, at));
    }

    fn withhold_until_flushed(&self, state: &mut State, at: Time) {
        state.flush_owed = Some(state.flush_owed.filter(|owed| *owed < at).unwrap_or(at));
        self.mark_down(state, "it must be flushed");
        self.work.notify_one();
    }

    /// Has every stand-in delete its copies now, because keys have moved off this server.
    pub fn release_stand_ins(&self) {
        Location::release(self.update(|state| state.log.take_all_holders()));
    }

    pub(super) fn fence(&self, hashes: &[u64]) {
        self.update(|state| {
            hashes.iter().for_each(|&hash| *state.fences.entry(hash).or_default() += 1)
        });
    }

    pub(super) fn unfence(&self, hashes: &[u64]) {
        self.update(|state| {
            hashes
                .iter()
                .for_each(|&hash| _ = state.fences.entry(hash).and_modify(|count| *count -= 1));
            state.fences.retain(|_, count| *count > 0);
        });
        self.work.notify_one();
    }
}

impl State {
    /// The next owed keys to delete. A fenced one must wait, or the stray write could outlive it.
    pub fn next_batch(&mut self, most: usize) -> Vec<(Arc<[u8]>, u64)> {
        self.log.next_batch(most, |key| self.fences.contains_key(&xxh3_64(key)))
    }
}

impl Location {
    pub fn release(holders: impl IntoIterator<Item = Self>) {
        for holder in holders {
            holder.server.upgrade().inspect(|server| server.missed(&holder.key, &[]));
        }
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.release_stand_ins();
        self.work.notify_one();
    }
}
