//! The late writes to one server, and how long a request waits before it counts as late.
//!
//! A write is *late* when its client has had the reply from other copies while this server had yet
//! to answer. Its key is withheld from then until the write has been answered and checked.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Event, Health};
use crate::pool::patience::within;

/// How long the server gets for a read before it is hedged, and for a write that others have taken.
#[derive(Clone, Copy)]
pub struct Waits {
    pub read: Duration,
    pub write: Duration,
}

impl Default for Waits {
    fn default() -> Self {
        Self { read: Duration::from_millis(50), write: Duration::from_millis(50) }
    }
}

/// Tells one connection from all others, of any worker and at any time.
#[derive(Clone, Copy, PartialEq)]
pub struct Wire(pub u64);

/// A late write's key hash, and its number among those to the server.
pub type LateId = (u64, u64);

#[derive(Default)]
pub(super) struct LateWrites {
    /// Each with its connection, until it is answered.
    writes: BTreeMap<LateId, Option<Wire>>,
    begun: u64,
}

impl LateWrites {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    fn on(&self, hash: u64) -> impl Iterator<Item = (&LateId, &Option<Wire>)> {
        self.writes.range((hash, 0)..=(hash, u64::MAX))
    }

    pub fn has(&self, hash: u64) -> bool {
        self.on(hash).next().is_some()
    }

    /// Whether one could land after a write that is sent now, on this connection or a new one.
    pub fn could_follow(&self, hash: u64, wire: Option<Wire>) -> bool {
        self.on(hash).any(|(_, other)| other.is_some() && *other != wire)
    }
}

impl Health {
    #[inline]
    pub fn waits(&self) -> Waits {
        let [read, write] = self.waits.each_ref().map(|it| Duration::from_micros(it.load(Relaxed)));
        Waits { read, write }
    }

    pub(in crate::pool) fn set_waits(&self, waits: Waits) {
        for (micros, wait) in self.waits.iter().zip([waits.read, waits.write]) {
            micros.store(wait.as_micros() as u64, Relaxed);
        }
    }

    pub fn has_late_writes(&self) -> bool {
        !self.is_clear() && !self.locked.lock().late.is_empty()
    }

    pub(in crate::pool) fn begin_late(&self, hash: u64, wire: Wire) -> LateId {
        self.update(|locked| {
            locked.late.begun += 1;
            locked.late.writes.insert((hash, locked.late.begun), Some(wire));
            self.withheld.add(hash);
            (hash, locked.late.begun)
        })
    }

    pub(in crate::pool) fn note_late_answer(&self, id: LateId) {
        self.locked.lock().late.writes.insert(id, None);
        self.settled.notify_waiters();
    }

    pub(in crate::pool) fn end_late(&self, id: LateId) {
        let owes = self.update(|locked| {
            locked.late.writes.remove(&id);
            self.withheld.remove(id.0);
            locked.log.len() > 0
        });
        self.settled.notify_waiters();
        if owes {
            // The keeper may have had to leave this key out.
            self.handle(Event::Owed);
        }
    }

    /// Whether a write on this connection is sure to land after the key's late writes.
    pub(in crate::pool) fn keeps_order(&self, hash: u64, wire: Option<Wire>) -> bool {
        !self.locked.lock().late.could_follow(hash, wire)
    }

    /// Waits for the end of the late writes so far: those on one key, or all.
    pub(in crate::pool) async fn outwait_late(
        &self,
        hash: Option<u64>,
        patience: Duration,
    ) -> bool {
        let last = self.locked.lock().late.begun;
        let range = (hash.unwrap_or(0), 0)..=(hash.unwrap_or(u64::MAX), u64::MAX);
        let have_ended =
            || self.locked.lock().late.writes.range(range.clone()).all(|(id, _)| id.1 > last);
        self.until(patience, have_ended).await
    }

    /// Waits for something that the end of a late write, or its answer, can bring about.
    pub(in crate::pool) async fn until(
        &self,
        patience: Duration,
        holds: impl Fn() -> bool,
    ) -> bool {
        let wait = async {
            loop {
                let changed = self.settled.notified();
                if holds() {
                    return;
                }
                changed.await;
            }
        };
        within(patience, wait).await.is_some()
    }
}
