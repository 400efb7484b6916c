//! What one client may send. The routes that a key takes can lift memcached's limits for it.

use std::rc::Rc;

use crate::generation::Tree;
use crate::meter::Outcome;
use crate::meter::tap::{Finished, Tap};
use crate::protocol::{Command, Key, Limits, Request};
use crate::route::digest::MAX_LONG_KEY;
use crate::route::{Called, Origin, Plan, Traits, Walk};

/// All that a client may send in one command before it has authenticated.
const STRANGER_BYTES: usize = 2048;

pub struct ClientLimits<'a> {
    pub tree: &'a Tree,
    pub origin: &'a Rc<Origin>,
    pub tap: Option<&'a Tap>,
    pub authenticated: bool,
}

impl ClientLimits<'_> {
    /// A refusal goes to the tap from here, the last place where its key and size are both known.
    #[cold]
    fn allows_large(&self, request: &Request, size: usize) -> bool {
        let is_allowed = self.lifted(request, |traits| size <= traits.max_value);
        if let Some(tap) = self.tap.filter(|_| !is_allowed) {
            tap.pass(size, Outcome::Error, 0, || Finished {
                at: self.tree.worker.host().clock.now(),
                client: self.origin.peer,
                listener: &self.origin.listener,
                command: request.command,
                key: &request.key,
                size,
                route: None,
                server: None,
                outcome: Outcome::Error,
                cause: Some("the value is too large"),
                micros: 0,
            });
        }
        is_allowed
    }

    #[cold]
    fn lifted(&self, request: &Request, lifts: impl Fn(&Traits) -> bool) -> bool {
        let (routes, worker) = (&self.tree.routes, &self.tree.worker);
        let mut walk = Walk::new(worker, self.origin, worker.host().clock.now());
        // Nothing is sent yet, so no limit is to count it.
        walk.is_repeat = true;
        lifts(&routes.all)
            && match routes.root.plan(request, &mut walk) {
                Plan::Answered => true,
                Plan::Send { fallback: route, .. } | Plan::Call(Called { route, .. }) => {
                    route.traits.scripted || lifts(&route.traits)
                }
            }
    }
}

impl Limits for ClientLimits<'_> {
    #[inline]
    fn max_line(&self) -> usize {
        if self.authenticated {
            self.tree.generation.config.limits.max_line.bytes()
        } else {
            STRANGER_BYTES
        }
    }

    fn allows_long_key(&self, key: &[u8]) -> bool {
        self.authenticated
            && key.len() <= MAX_LONG_KEY
            && self
                .lifted(&Request::new(Command::Get, Key::new(key)), |traits| traits.takes_long_keys)
    }

    #[inline]
    fn allows_value(&self, request: &Request, len: usize) -> bool {
        match self.authenticated {
            true => len <= self.tree.generation.config.max_value || self.allows_large(request, len),
            false => len <= STRANGER_BYTES,
        }
    }
}
