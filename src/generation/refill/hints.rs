//! Copies single keys: those whose writes a server missed, and those that are read where keys cannot
//! be listed. Each proxy has its own, so this takes no lock.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Term;
use super::copier::{Copier, UNSIZED_AT_ONCE};
use super::subject::Subject;
use crate::pool::ServerId;
use crate::protocol::Key;

/// How soon it looks again at a server that has hints and is not yet back.
const RETRY: Duration = Duration::from_millis(100);

impl Term {
    pub(super) async fn follow_hints(self: Rc<Self>) {
        let host = self.host();
        loop {
            let mut is_idle = true;
            let servers = host.refills.hinted_servers();
            for &server in &servers {
                if let Some(health) = server.and_then(|it| host.directory.find(it)) {
                    if !health.is_up() {
                        continue;
                    }
                    host.refills.patrolled_since_break(&health).await;
                    let was_silent = |it: &Rc<Subject>| {
                        it.records.contains_key(&health.id) && !it.ids().contains_key(&health.id)
                    };
                    if self.subjects.borrow().iter().any(was_silent) {
                        host.refills.remarks(host.clock.now()).await;
                    }
                }
                is_idle = false;
                self.mend(server, host.refills.take_hints(server, UNSIZED_AT_ONCE)).await;
            }
            if is_idle {
                let rest = if servers.is_empty() { Duration::MAX } else { RETRY };
                let _ = timeout(rest, host.refills.hinted.notified()).await;
            }
        }
    }

    /// Copies the keys to the server, or with `None` to every server that is filling.
    async fn mend(self: &Rc<Self>, server: Option<ServerId>, keys: Vec<Key>) {
        let (subjects, mut checks) = (self.subjects.borrow().clone(), Vec::new());
        self.mending.borrow_mut().extend(server);
        for subject in subjects.into_iter().filter(|it| it.has_copies() || server.is_none()) {
            let pool = &self.generation.pools[subject.index];
            let wants = |id| match server {
                Some(server) => server == id,
                None => self.host().refills.progress(pool, id).is_some(),
            };
            let mut copier = Copier::new(self, subject.clone(), subject.ids());
            let transfers = keys.iter().flat_map(|key| copier.transfers(key, None, wants));
            // A hint gets one try.
            let _ = copier.send(transfers.collect()).await;
            checks.extend(copier.into_checks());
        }
        let term = Rc::downgrade(self);
        spawn_local(async move {
            join_all(checks).await;
            let term = term.upgrade()?;
            let mending = &mut *term.mending.borrow_mut();
            Some(mending.swap_remove(mending.iter().position(|it| Some(*it) == server)?))
        });
        tokio::task::yield_now().await;
    }
}
