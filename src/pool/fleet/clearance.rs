//! A server's *clearance*: the time for which a reading of the board lets it be used.
//!
//! A request needs a reading that began less than [`LASTS`] before it did, and whose notices for
//! the server have all been delivered. Under steady traffic the next reading is asked for early,
//! so the plain path pays one comparison. After a pause or a broken connection, none counts.

use std::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{Acquire, Release},
};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::Time;

/// The first request this long after a reading asks for the next.
pub const RENEW: Duration = Duration::from_millis(200);
/// No request by this time is a pause, in which a whole outage may have passed.
pub const PAUSE: Duration = Duration::from_millis(300);
pub const LASTS: Duration = Duration::from_millis(700);

#[derive(Clone, Copy, Default)]
pub struct State {
    /// Whether it has witnesses. A server without any needs no clearance.
    pub is_covered: bool,
    /// Requests that began before this are cleared.
    pub until: Time,
    /// When the latest reading began, whatever it found.
    pub read: Time,
    /// With no request by then, there has been a pause.
    pause: Time,
    /// Readings that began before this do not count.
    pub revoked: Time,
    /// Rises whenever a reading finds the board changed, or a notice for this server on it.
    pub news: u64,
    /// Since when readings have found undelivered notices for it, without a break.
    pub behind_since: Option<Time>,
    /// Also before the first reading.
    pub has_notice: bool,
}

pub struct Clearance {
    plain_until: AtomicU64,
    state: Mutex<State>,
    pub(super) changed: Notify,
    /// It is on the agent's list of those that want a reading.
    pub(super) is_wanted: AtomicBool,
    pub(super) has_flush_pending: AtomicBool,
}

impl Default for Clearance {
    fn default() -> Self {
        Self {
            plain_until: AtomicU64::new(u64::MAX),
            state: Mutex::default(),
            is_wanted: AtomicBool::new(false),
            has_flush_pending: AtomicBool::new(false),
            changed: Notify::new(),
        }
    }
}

/// What a request may do.
#[derive(Debug, PartialEq)]
enum Verdict {
    Go,
    /// Go, and ask for the next reading.
    Renew,
    Wait,
}

impl Clearance {
    #[inline]
    fn is_fresh(&self, now: Time) -> bool {
        now.0 < self.plain_until.load(Acquire)
    }

    /// Whether a request that begins now may go. `want` asks for the next reading.
    #[inline]
    pub(super) fn admits(&self, now: Time, want: impl FnOnce()) -> bool {
        self.is_fresh(now) || self.admits_after_all(now, want)
    }

    #[cold]
    fn admits_after_all(&self, now: Time, want: impl FnOnce()) -> bool {
        let verdict = self.judge(now);
        if verdict != Verdict::Go {
            want();
        }
        verdict != Verdict::Wait
    }

    /// Waits until a request that began at `began` may go, or `want`, which asks for each reading,
    /// says that none can help. Returns whether it may go.
    pub(super) async fn wait(&self, began: Time, want: impl Fn(&State) -> bool) -> bool {
        loop {
            let (changed, state) = (self.changed.notified(), self.state());
            if !state.is_covered || began < state.until {
                return true;
            } else if !want(&state) {
                return false;
            }
            changed.await;
        }
    }

    pub fn state(&self) -> State {
        *self.state.lock()
    }

    /// For a request that did not find it fresh.
    fn judge(&self, now: Time) -> Verdict {
        let mut state = self.state.lock();
        if !state.is_covered || self.is_fresh(now) {
            return Verdict::Go;
        }
        // With a reading on its way, `plain_until` has been put off, so only a pause gets here late.
        if now < state.until && now < state.pause {
            self.plain_until.store(state.until.0, Release);
            return Verdict::Renew;
        }
        state.until = Time::default();
        Verdict::Wait
    }

    pub(super) fn cover(&self, is_covered: bool) {
        self.update(|state| {
            if is_covered != state.is_covered {
                let news = state.news + 1;
                *state = State { is_covered, news, has_notice: true, ..State::default() };
            }
        });
    }

    /// The server may have been away, for a while that no reading can vouch for.
    pub fn revoke(&self, now: Time) {
        self.update(|state| (state.until, state.revoked) = (Time::default(), now));
    }

    /// A reading that began at `read` has ended `now`. `cleared` is when the latest one began whose
    /// notices have all been delivered.
    pub(super) fn note(
        &self,
        [read, now]: [Time; 2],
        cleared: Option<Time>,
        has_notice: bool,
        is_news: bool,
    ) {
        self.update(|state| {
            (state.read, state.has_notice) = (read, has_notice);
            state.pause = Time((read + PAUSE).0.max((now + (PAUSE - RENEW)).0));
            state.news += u64::from(is_news || has_notice);
            if let Some(cleared) =
                cleared.filter(|it| *it >= state.revoked && *it + LASTS > state.until)
            {
                (state.until, state.behind_since) = (cleared + LASTS, None);
            }
            if cleared != Some(read) {
                state.behind_since.get_or_insert(read);
            }
        });
    }

    /// The same for a reading that is to clear nothing.
    pub(super) fn note_news(&self, has_notice: bool) {
        let mut state = self.state.lock();
        (state.news, state.has_notice) = (state.news + 1, has_notice);
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let plain_until = (state.read + RENEW).0.min(state.until.0);
        self.plain_until.store(if state.is_covered { plain_until } else { u64::MAX }, Release);
        drop(state);
        self.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Time {
        Time(5_000_000 + 1000 * millis)
    }

    fn cleared_at_zero() -> Clearance {
        let clearance = Clearance::default();
        assert!(clearance.is_fresh(at(0)));
        clearance.cover(true);
        assert_eq!(clearance.judge(at(0)), Verdict::Wait);
        clearance.note([at(0); 2], Some(at(0)), false, false);
        clearance
    }

    #[test]
    fn steady_traffic_asks_once_and_goes_on_until_the_clearance_ends() {
        let clearance = cleared_at_zero();
        let verdicts = [199, 200, 201, 699, 700].map(|it| clearance.judge(at(it)));
        assert_eq!(
            verdicts,
            [Verdict::Go, Verdict::Renew, Verdict::Go, Verdict::Go, Verdict::Wait]
        );
    }

    #[test]
    fn a_reading_with_an_undelivered_notice_extends_nothing() {
        let clearance = cleared_at_zero();
        clearance.note([at(600); 2], None, true, true);
        assert_eq!([699, 700].map(|it| clearance.judge(at(it))), [Verdict::Go, Verdict::Wait]);
        clearance.note([at(720); 2], Some(at(600)), true, false);
        assert_eq!(clearance.state().until, at(1300));
    }

    #[test]
    fn a_pause_or_a_broken_connection_ends_it_early() {
        let paused = cleared_at_zero();
        assert_eq!(paused.judge(at(300)), Verdict::Wait);
        paused.note([at(300); 2], None, true, true);
        assert_eq!(paused.judge(at(301)), Verdict::Wait);
        let broken = cleared_at_zero();
        broken.revoke(at(10));
        broken.note([at(5); 2], Some(at(5)), false, false);
        assert_eq!(broken.judge(at(20)), Verdict::Wait);
    }
}
