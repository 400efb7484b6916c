//! A thread's servers, so that pools and generations with the same endpoint share connections.

use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::linger::Linger;
use super::link::Purpose;
use super::{Endpoint, Health, Member, Server};
use crate::turns::Nap;

#[derive(Default)]
pub struct Servers {
    known: HashMap<*const Endpoint, Weak<Server>>,
    linger: Rc<Linger>,
    purpose: Purpose,
}

impl Servers {
    pub fn for_a_worker(nap: Arc<Nap>) -> Self {
        Self { linger: Rc::new(Linger::new(nap)), ..Self::default() }
    }

    pub fn for_the_fleet() -> Self {
        Self { purpose: Purpose::Fleet, ..Self::default() }
    }

    pub fn get(&mut self, member: &Member) -> Rc<Server> {
        self.reach(&member.endpoint, &member.health)
    }

    pub(super) fn reach(&mut self, endpoint: &Arc<Endpoint>, health: &Arc<Health>) -> Rc<Server> {
        let known = self.known.entry(Arc::as_ptr(endpoint)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let server = Rc::new(Server::new(
                endpoint.clone(),
                health.clone(),
                Some(&self.linger),
                self.purpose,
            ));
            *known = Rc::downgrade(&server);
            server
        })
    }

    pub fn prune(&mut self) {
        self.known.retain(|_, server| server.strong_count() > 0);
    }
}
