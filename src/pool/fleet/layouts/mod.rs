//! Changes of members, which reach the proxies of a fleet at different times.
//!
//! Each proxy lists the layout that it wants on the pool's witnesses. It reads and writes one
//! layout, its *home*, and treats every other listed one as a former: it fills from there, and
//! invalidates there. So no value goes stale, whichever proxy switches first.
//!
//! Workers see only [`Layouts`]. A [`Tracker`], on the control thread, keeps it up to date.

mod course;
mod description;
mod register;
mod tracker;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use description::{Description, LayoutId, Place};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
pub(super) use tracker::Tracker;

use super::clearance::{Clearance, LASTS};
use crate::clock::Time;
use crate::pool::Layout;
use crate::pool::patience::within;

/// How long a layout is still invalidated once nobody is to fill from it. Well over [`LASTS`].
const FADE: Duration = Duration::from_secs(2);

/// Why the home is what it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It is the layout of this proxy's config.
    Own,
    /// It is the one before, until the other proxies have the new one.
    Waiting,
    /// It is the fleet's, which has a member that discovery has not found.
    Borrowed,
}

/// A layout other than the home.
#[derive(Clone)]
pub struct Other {
    pub layout: Arc<Layout>,
    /// If not, it is only invalidated.
    pub fills: bool,
    /// Alive while some request may still write to it alone.
    pub in_use: Weak<()>,
}

/// The layouts that requests are to go by.
#[derive(Clone)]
pub struct View {
    pub home: Arc<Layout>,
    /// Newest first.
    pub others: Vec<Other>,
    pub phase: Phase,
}

impl View {
    pub fn layouts(&self) -> impl Iterator<Item = &Arc<Layout>> {
        [&self.home].into_iter().chain(self.others.iter().map(|it| &it.layout))
    }

    fn is_same(&self, other: &Self) -> bool {
        let parts = |view: &Self| {
            let layouts = Vec::from_iter(view.layouts().map(Arc::as_ptr));
            (view.phase, layouts, Vec::from_iter(view.others.iter().map(|it| it.fills)))
        };
        parts(self) == parts(other)
    }
}

/// One pool's view, in every generation that has the pool.
#[derive(Default)]
pub struct Layouts {
    /// Rises with each new view, before the clearance that goes with it is given.
    version: AtomicU64,
    view: Mutex<Option<View>>,
    /// Since when no proxy with traffic has had another home.
    settled: Mutex<Option<Time>>,
    clearance: Clearance,
    wanted: Notify,
}

impl Layouts {
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// `None` in a generation that no proxy serves.
    pub fn view(&self) -> Option<View> {
        self.view.lock().clone()
    }

    pub fn settled(&self) -> Option<Time> {
        *self.settled.lock()
    }

    /// Whether the view is recent enough for a request that begins now.
    #[inline]
    pub fn is_cleared(&self, now: Time) -> bool {
        self.clearance.admits(now, || self.wanted.notify_one())
    }

    /// Waits for a view that is recent enough for a request that began at `began`.
    pub async fn await_clearance(&self, began: Time) {
        let wait = self.clearance.wait(began, |_| {
            self.wanted.notify_one();
            true
        });
        let member = self.view().and_then(|view| view.home.members.first().cloned());
        within(member.map(|it| it.endpoint.patience()).unwrap_or_default() + LASTS, wait).await;
    }

    /// Whether requests have lately gone by this layout, so that its servers are still needed.
    pub fn holds(&self, id: LayoutId, now: Time) -> bool {
        now < self.clearance.state().read + FADE
            && self.view().is_some_and(|view| view.layouts().any(|it| it.id == id))
    }

    /// Has the proxies that can reach the phantoms flush them.
    pub async fn flush_phantoms(&self, now: Time) {
        let view = self.view();
        let members = view.iter().flat_map(View::layouts).flat_map(|it| &it.members);
        let phantoms = members.map(|it| &it.health).filter(|it| it.is_phantom);
        join_all(phantoms.map(|it| it.share_flush(now))).await;
    }

    /// Returns whether it differs from the last.
    fn show(&self, view: View) -> bool {
        let mut shown = self.view.lock();
        let is_new = shown.as_ref().is_none_or(|it| !it.is_same(&view));
        if is_new {
            if shown.as_ref().is_none_or(|it| it.home.id != view.home.id) {
                *self.settled.lock() = None;
            }
            *shown = Some(view);
            self.version.fetch_add(1, SeqCst);
        }
        is_new
    }
}
