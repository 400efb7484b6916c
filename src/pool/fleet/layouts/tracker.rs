//! The task that reads one pool's lists of layouts while it has traffic, and shows workers the result.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::super::clearance::{LASTS, RENEW};
use super::super::gather::gather;
use super::super::panel::{Panel, WITNESSES, first};
use super::super::witness::Witness;
use super::Layouts;
use super::course::Course;
use super::register::{Errand, Register, Sight};
use crate::pool::{Endpoint, Health, Host, Member, Pool, ServerId, Servers};

/// A starting proxy asks so many members, since a pool that has grown may have all new witnesses.
const SURVEYED: usize = 32;

/// A register, and the endpoint that it was made for.
type Reached = (Arc<Endpoint>, Rc<Register>);

pub struct Tracker {
    pub layouts: Arc<Layouts>,
    host: Arc<Host>,
    servers: Rc<RefCell<Servers>>,
    course: RefCell<Course>,
    registers: RefCell<BTreeMap<ServerId, Reached>>,
    /// Rises whenever another layout is wanted, which voids a reading that is under way.
    changes: Cell<u64>,
    is_retired: Cell<bool>,
}

impl Tracker {
    /// Its task runs until it is retired.
    pub fn start(
        pool: &Pool,
        layouts: Arc<Layouts>,
        host: Arc<Host>,
        servers: Rc<RefCell<Servers>>,
    ) -> Rc<Self> {
        let now = host.clock.now();
        let course = Course::new(pool.clone(), now);
        layouts.clearance.cover(true);
        layouts.show(course.view(now));
        let (course, (registers, changes, is_retired)) = (course.into(), Default::default());
        let tracker =
            Rc::new(Self { layouts, host, servers, course, registers, changes, is_retired });
        spawn_local(tracker.clone().run());
        tracker
    }

    pub fn adopt(&self, pool: &Pool) {
        let (now, mut course) = (self.host.clock.now(), self.course.borrow_mut());
        if course.adopt(pool.clone(), now) {
            self.changes.update(|it| it + 1);
            self.layouts.clearance.revoke(now);
            self.layouts.wanted.notify_one();
        }
        self.layouts.show(course.view(now));
        let is_kept =
            |it: &Arc<_>| pool.all_members().any(|member| Arc::ptr_eq(&member.endpoint, it));
        self.registers.borrow_mut().retain(|_, (endpoint, _)| is_kept(endpoint));
    }

    pub fn retire(&self) {
        self.is_retired.set(true);
        self.layouts.clearance.cover(false);
        self.layouts.wanted.notify_one();
    }

    /// Gives the pool's panel the witnesses of the other layouts, on which their proxies post.
    pub fn widen(&self, panel: &mut Panel) {
        let Some(view) = self.layouts.view() else { return };
        let is_own =
            |it: &Member| view.home.members.iter().any(|own| own.health.id == it.health.id);
        if panel.servers.iter().any(is_own) {
            let theirs = view.layouts().flat_map(|it| first(it.members.iter(), WITNESSES));
            let all = theirs.filter(|it| !it.health.is_phantom).chain(&panel.witnesses);
            panel.witnesses = first(all, usize::MAX).into_iter().cloned().collect();
        }
    }

    /// A phantom, and where to post its missed writes.
    pub fn phantom(&self, server: ServerId) -> Option<(Vec<Rc<Witness>>, Arc<Health>)> {
        let course = self.course.borrow();
        let phantom = course.phantoms.values().find(|it| it.health.id == server)?;
        let witnesses = self.witnesses(0).into_iter().map(|it| it.witness.clone());
        Some((witnesses.collect(), phantom.health.clone()))
    }

    /// The witnesses of every known layout that the config has, and so many members of its own.
    fn witnesses(&self, own: usize) -> Vec<Rc<Register>> {
        let course = self.course.borrow();
        let theirs = course.layouts().flat_map(|it| first(it.members.iter(), WITNESSES));
        let members = first(course.pool.layout.members.iter(), own).into_iter().chain(theirs);
        let real = first(members.filter(|it| !it.health.is_phantom), usize::MAX);
        let register = |member: &Member| {
            let mut registers = self.registers.borrow_mut();
            let (_, register) = registers.entry(member.health.id).or_insert_with(|| {
                let (server, pool) = (self.servers.borrow_mut().get(member), &course.pool.name);
                (member.endpoint.clone(), Register::new(server, xxh3_64(pool.as_bytes())))
            });
            register.clone()
        };
        real.into_iter().map(register).collect()
    }

    async fn run(self: Rc<Self>) {
        let mut is_starting = true;
        while !self.is_retired.get() {
            let has_members = !self.course.borrow().pool.layout.members.is_empty();
            if is_starting && has_members {
                self.arrive().await;
            }
            if !self.read(is_starting).await {
                continue;
            }
            is_starting &= !has_members;
            let rest = if self.course.borrow().is_waiting() { RENEW } else { Duration::MAX };
            let _ = timeout(rest, self.layouts.wanted.notified()).await;
        }
    }

    async fn arrive(&self) {
        let errand = Rc::new(self.course.borrow().survey());
        let sights = visit(self.witnesses(SURVEYED), &errand).await;
        let now = self.host.clock.now();
        self.course.borrow_mut().note(&errand, sights, now);
        self.course.borrow_mut().arrive(now);
        let witnesses = self.witnesses(0);
        self.registers
            .borrow_mut()
            .retain(|_, it| witnesses.iter().any(|own| Rc::ptr_eq(own, &it.1)));
    }

    /// Returns false if another reading must follow at once.
    async fn read(&self, mut is_new: bool) -> bool {
        let changes = self.changes.get();
        let mut may_hold = true;
        loop {
            let began = self.host.clock.now();
            let errand = Rc::new(self.course.borrow_mut().errand(began));
            let sights = visit(self.witnesses(0), &errand).await;
            let (now, is_answered) = (self.host.clock.now(), !sights.is_empty());
            let holds = {
                let mut course = self.course.borrow_mut();
                is_new |= is_answered && sights.iter().all(|it| it.added.contains(&course.home()));
                course.note(&errand, sights, now);
                if changes != self.changes.get() {
                    return false;
                }
                course.steer(is_answered, now);
                if self.layouts.show(course.view(now)) {
                    self.host.fleet.to_widen.notify_one();
                    if !course.view(now).others.is_empty() {
                        self.host.refills.wanted.notify_one();
                    }
                }
                let is_settled = !course.is_waiting() && !course.has_strangers(now);
                let settled = &mut *self.layouts.settled.lock();
                *settled = is_settled.then(|| settled.unwrap_or(now));
                std::mem::take(&mut may_hold) && is_new && course.has_strangers(now)
            };
            if !holds {
                // A reading that took long must still let the requests go that waited for it.
                let began = if is_answered { began } else { now };
                self.layouts.clearance.note([began, now], Some(began), false, false);
                return true;
            }
            // Until they have all had a reading, they would not invalidate what is put in this home.
            self.layouts.clearance.revoke(now);
            sleep(LASTS).await;
        }
    }
}

/// Waits for every witness that is sound, but for a slow one only briefly.
async fn visit(registers: Vec<Rc<Register>>, errand: &Rc<Errand>) -> Vec<Sight> {
    let usable = registers.into_iter().filter(|it| it.witness.server.health.is_up());
    let visits = usable.filter(|it| !it.is_busy.replace(true)).map(|register| {
        let errand = errand.clone();
        (register.witness.is_sound(), async move {
            let sight = register.visit(&errand).await;
            register.is_busy.set(false);
            sight
        })
    });
    gather(visits, |awaited| awaited).await
}
