//! Lets a worker wake less often while replies queue at its servers.
//!
//! A wake-up costs as much as many requests, and a worker with many clients would wake for each
//! reply. So it *naps*: it leaves its sockets alone until some time after it last woke, and then
//! finds several replies at once. That time is a part of what replies lose in queues anyway. So
//! there is no nap over servers that keep up, however far away they are, nor in a busy worker.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::Clock;

/// With fewer clients waiting, a nap would gather too little.
const CROWD: u64 = 8;
const LONGEST_MICROS: u64 = 1000;
/// Linux lets a thread oversleep by this much.
const SLACK_MICROS: u64 = 50;

/// How much longer one connection's replies have lately taken than its quickest did.
#[derive(Default)]
pub struct Queueing {
    quickest: Option<u64>,
    micros: u64,
}

impl Queueing {
    #[inline]
    fn add(&mut self, took: u64) {
        let quickest = *self.quickest.insert(self.quickest.unwrap_or(took).min(took));
        // One long stall is to be forgotten as soon as a short one.
        self.micros = (7 * self.micros + (took - quickest).min(8 * LONGEST_MICROS)) / 8;
    }
}

/// One worker's, and used on its thread alone. Its fields are atomic only for tokio's hooks.
pub struct Nap {
    /// The time from one wake-up to the next.
    micros: AtomicU64,
    waiting_clients: AtomicU64,
    clock: Clock,
    woke: AtomicU64,
}

impl Default for Nap {
    fn default() -> Self {
        let (micros, waiting_clients, woke) = Default::default();
        Self { micros, waiting_clients, clock: Clock::real(), woke }
    }
}

impl Nap {
    /// It grows slowly and shrinks at once, so that one server's backlog does not delay another's replies.
    #[inline]
    pub fn note_reply(&self, connection: &mut Queueing, took_micros: u64) {
        connection.add(took_micros);
        let micros = self.micros.load(Relaxed);
        // A nap delays replies by up to its own length, so with half it cannot keep itself going.
        let most = (connection.micros / 2).min(LONGEST_MICROS);
        self.micros.store((micros + micros / 32 + 1).min(most), Relaxed);
    }

    /// A client has been answered with no wait for a server, and would lose the most by a nap.
    #[inline]
    pub fn cancel(&self) {
        self.micros.store(0, Relaxed);
    }

    #[inline]
    pub fn add_waiting_clients(&self, change: i64) {
        let clients = self.waiting_clients.load(Relaxed).wrapping_add_signed(change);
        self.waiting_clients.store(clients, Relaxed);
    }

    /// How long to sleep, for a worker that has been awake for so long.
    fn length(&self, awake_micros: impl FnOnce() -> u64) -> Option<Duration> {
        let micros = self.micros.load(Relaxed).checked_sub(SLACK_MICROS)?;
        (self.waiting_clients.load(Relaxed) >= CROWD).then_some(())?;
        micros.checked_sub(awake_micros()).map(Duration::from_micros)
    }

    /// Call when no task is ready. It blocks the thread, since tokio's timers count in milliseconds.
    pub fn take(&self) {
        self.length(|| self.clock.now().0 - self.woke.load(Relaxed))
            .into_iter()
            .for_each(std::thread::sleep);
    }

    pub fn note_wake(&self) {
        if self.micros.load(Relaxed) >= SLACK_MICROS {
            self.woke.store(self.clock.now().0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A crowded worker whose one server once took `quickest`, and has taken `usual` since.
    fn after(quickest: u64, usual: u64) -> (Nap, Queueing) {
        let (nap, mut connection) = (Nap::default(), Queueing::default());
        nap.add_waiting_clients(CROWD as i64);
        nap.note_reply(&mut connection, quickest);
        (0..200).for_each(|_| nap.note_reply(&mut connection, usual));
        (nap, connection)
    }

    fn micros(nap: &Nap, awake: u64) -> Option<u128> {
        nap.length(|| awake).map(|it| it.as_micros())
    }

    #[test]
    fn it_is_half_of_the_queueing_less_the_time_awake_and_has_a_bound() {
        let nap = after(100, 707).0;
        assert_eq!([0, 100, 300].map(|awake| micros(&nap, awake)), [Some(250), Some(150), None]);
        assert_eq!(micros(&after(100, 5_000_000).0, 0), Some(950));
    }

    #[test]
    fn there_is_none_over_a_distant_server_or_for_a_few_clients() {
        assert_eq!(micros(&after(30_000, 30_050).0, 0), None);
        let nap = after(100, 100_000).0;
        nap.add_waiting_clients(-1);
        assert_eq!(micros(&nap, 0), None);
    }

    #[test]
    fn one_quick_reply_in_twenty_keeps_a_slow_server_from_causing_any() {
        let mut healthy = Queueing::default();
        for is_embedded in [false, true] {
            let (nap, mut slow) = after(100, 100_000);
            for reply in 0..1000 {
                match reply % 20 {
                    0 if is_embedded => nap.cancel(),
                    0 => nap.note_reply(&mut healthy, 100),
                    _ => nap.note_reply(&mut slow, 100_000),
                }
                assert_eq!(micros(&nap, 0), None);
            }
        }
    }

    #[test]
    fn it_ends_with_the_backlog_although_it_delays_replies_itself() {
        let (nap, mut connection) = after(100, 100_000);
        for _ in 0..100 {
            nap.note_reply(&mut connection, 100 + nap.micros.load(Relaxed));
        }
        assert_eq!(micros(&nap, 0), None);
    }
}
