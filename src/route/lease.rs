//! `route.lease`: one client, across all proxies, recomputes a missing key.
//!
//! - A read that misses tries to add a lock. The winner gets the miss. The others sleep until
//!   `wait` is over, or their worker's one watcher of the key sees the lock or the value change.
//! - With `refresh`, the winner of the lock gets a miss shortly before the item expires.
//! - A stored value releases the lock. Other commands, and what a route asks for itself, pass.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::SetOnce;

use super::digest::shorten;
use super::flight::{Flights, Role};
use super::{Answer, Context, Node, Plan, Route, Traits, Walk, unlabelled};
use crate::buffer::Bytes;
use crate::clock::{Clock, ceil_seconds};
use crate::meter::Event;
use crate::protocol::{Command, Key, Reply, Request, Status, exptime, unsigned};

/// A stored format, with the lock's value: `<deadline in Unix milliseconds> <owner>`.
const LOCK_PREFIX: &[u8] = b"shuntly:l1:";
/// The owner of a lock that only puts off the next refresh.
const NOBODY: &[u8] = b"-";
/// A watcher looks this often, or less so that all of a worker's together keep to the rate.
const LOOK_EVERY: Duration = Duration::from_millis(10);
const MOST_LOOKS_PER_SECOND: u32 = 5000;
/// Per worker. A read past it gets its miss at once.
const MOST_WAITERS: usize = 10_000;

/// Set when its task has seen a change.
type Watcher = Rc<SetOnce<()>>;

/// One worker's reads that wait for another client's value.
#[derive(Default)]
pub(super) struct Waiting {
    reads: Cell<usize>,
    looks: Flights<Look>,
    watchers: RefCell<BTreeMap<Vec<u8>, Watcher>>,
}

#[derive(Clone, PartialEq)]
enum Look {
    /// A fresh value is there.
    Ready,
    /// Empty if the owner is not known.
    OwnedBy(Vec<u8>),
    /// This very look took the lock.
    Won,
    /// The lock cannot be had, and waiting would not help.
    Failed,
}

/// A place among the worker's waiting reads.
struct Waiter<'a>(&'a Cell<usize>);

impl Waiting {
    fn admit(&self) -> Option<Waiter<'_>> {
        (self.reads.get() < MOST_WAITERS).then(|| {
            self.reads.update(|reads| reads + 1);
            Waiter(&self.reads)
        })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.update(|reads| reads - 1);
    }
}

#[derive(Clone)]
pub struct Lease {
    pub child: Rc<Node>,
    pub wait: Duration,
    pub hold: Duration,
    pub refresh: Option<Duration>,
}

fn lock_key(key: &Key) -> Key {
    shorten(Key::concat(&[LOCK_PREFIX, key]))
}

/// What this client is called in the locks that it owns.
fn own_name(context: &Context) -> Vec<u8> {
    format!("{:016x}{:016x}", context.proxy().id, context.journey.origin.client).into()
}

fn store_lock(command: Command, lock: Key, owner: &[u8], span: Duration, clock: &Clock) -> Request {
    let deadline = format!("{} ", (clock.unix_time() + span).as_millis());
    let value = Bytes::concat(&[deadline.as_bytes(), owner]);
    // The expiry, in a server's whole seconds, only tidies up; the deadline decides.
    let expiry = ceil_seconds(span).saturating_add(1).min(exptime::MOST_RELATIVE);
    Request::store(command, lock, value, 0, expiry)
}

/// The owner of a lock whose deadline is still to come.
fn owner_of<'a>(lock: &'a Reply, context: &Context) -> Option<&'a [u8]> {
    let mut fields = lock.data().splitn(2, |&byte| byte == b' ');
    let deadline = unsigned::<u128>(fields.next()?)?;
    fields
        .next()
        .filter(|_| lock.is_ok() && deadline > context.host().clock.unix_time().as_millis())
}

/// Whether a miss would make its sender recompute. One that wants no value only checks.
fn contends(request: &Request) -> bool {
    request.is_lookup() && (request.meta.verb.is_none() || request.meta.has(b'v'))
}

impl Lease {
    fn is_due(&self, ttl: Option<u32>) -> bool {
        self.refresh.zip(ttl).is_some_and(|(refresh, ttl)| ttl <= ceil_seconds(refresh) as u32)
    }

    fn needs_refresh(&self, reply: &Reply) -> bool {
        reply.is_ok() && !reply.is_leased() && self.is_due(reply.ttl)
    }

    async fn read(&self, request: &Request, context: &Context) -> Reply {
        let with_ttl = self.refresh.map(|_| request.clone().asking(b"t"));
        let request = with_ttl.as_ref().unwrap_or(request);
        let reply = self.child.call(request, context).await;
        if reply.is_miss() {
            context.journey.contends.set(true);
            let Some(_waiter) = context.journey.worker.leases.admit() else {
                context.count(Event::LeaseExpired);
                return reply;
            };
            return self.wait(request, context).await;
        }
        if self.needs_refresh(&reply) && self.look(&request.key, context, true).await == Look::Won {
            context.journey.contends.set(true);
            return Reply::miss();
        }
        reply
    }

    async fn wait(&self, request: &Request, context: &Context) -> Reply {
        let (deadline, mut waited) = (context.journey.started + self.wait, false);
        loop {
            // A minute of looks is more than one journey may call.
            let own = context.detached().feeding(context);
            let owner = match self.look(&request.key, &own, false).await {
                Look::Ready => match self.child.call(request, &own).await {
                    reply if reply.is_miss() => Vec::new(),
                    reply => return reply,
                },
                Look::OwnedBy(owner) if owner != own_name(context) => owner,
                _ => return Reply::miss(),
            };
            if !std::mem::replace(&mut waited, true) {
                context.count(Event::LeaseWaited);
            }
            if context.now() >= deadline {
                context.count(Event::LeaseExpired);
                return Reply::miss();
            }
            let watcher = self.watcher(&request.key, owner, &own);
            // Or each sleeper would hold two journeys' worth of `buffer_memory`.
            drop(own);
            let deadline = context.host().clock.instant(deadline);
            let _ = tokio::time::timeout_at(deadline, watcher.wait()).await;
        }
    }

    /// Another route, or another listener, may find the same key on other servers.
    fn name(&self, key: &Key, context: &Context) -> Vec<u8> {
        let route = std::ptr::from_ref(self).addr().to_le_bytes();
        [&route[..], context.journey.origin.listener.as_bytes(), b"\0", key].concat()
    }

    /// Is set once `seen` no longer holds the key's lock, or the value is there.
    fn watcher(&self, key: &Key, seen: Vec<u8>, context: &Context) -> Watcher {
        let name = self.name(key, context);
        let mut watchers = context.journey.worker.leases.watchers.borrow_mut();
        if let Some(watcher) = watchers.get(&name) {
            return watcher.clone();
        }
        let watcher = watchers.entry(name.clone()).or_default().clone();
        let (lease, key, context) = (self.clone(), key.clone(), context.clone());
        tokio::task::spawn_local(async move {
            let watchers = &context.journey.worker.leases.watchers;
            let has_waiters =
                || watchers.borrow().get(&name).is_some_and(|it| Rc::strong_count(it) > 1);
            loop {
                let each = Duration::from_secs(1) / MOST_LOOKS_PER_SECOND;
                let fair = each * watchers.borrow().len() as u32;
                tokio::time::sleep(fair.max(LOOK_EVERY)).await;
                if !has_waiters() || lease.has_changed(&key, &seen, &context).await {
                    break;
                }
            }
            watchers.borrow_mut().remove(&name).map(|watcher| watcher.set(()))
        });
        watcher
    }

    async fn has_changed(&self, key: &Key, seen: &[u8], context: &Context) -> bool {
        let context = &context.detached().aside();
        let lock = self.child.call(&Request::new(Command::Gets, lock_key(key)), context).await;
        owner_of(&lock, context) != Some(seen)
            || self.child.call(&self.presence(key), context).await.is_ok()
    }

    async fn look(&self, key: &Key, context: &Context, refreshing: bool) -> Look {
        let name = self.name(key, context);
        let mut lead = match context.journey.worker.leases.looks.join(&name).await {
            Role::Leader(lead) => lead,
            Role::Follower(look) => return look.unwrap_or(Look::OwnedBy(Vec::new())),
        };
        let context = &context.aside();
        let lock = lock_key(key);
        let mut look = self.lock(&lock, context, refreshing).await;
        // Checked after the lock, since a winner stores its value before it lets go.
        if look == Look::Won || !refreshing {
            let found = self.child.call(&self.presence(key), context).await;
            if found.is_ok() && !(refreshing && self.is_due(found.ttl)) {
                if look == Look::Won {
                    self.child.call(&Request::new(Command::Delete, lock), context).await;
                }
                look = Look::Ready;
            }
        }
        if look == Look::Won {
            context.count(Event::LeaseGranted);
        }
        let won = look == Look::Won;
        lead.share(|| Some(if won { Look::OwnedBy(own_name(context)) } else { look.clone() }));
        look
    }

    fn presence(&self, key: &Key) -> Request {
        match self.refresh {
            Some(_) => Request::meta_get(key.clone(), b"t"),
            None => Request::new(Command::Get, key.clone()),
        }
    }

    /// Takes the lock if it is free or its owner's time is up.
    async fn lock(&self, key: &Key, context: &Context, refreshing: bool) -> Look {
        let lock = self.child.call(&Request::new(Command::Gets, key.clone()), context).await;
        let command = match (lock.status, owner_of(&lock, context)) {
            (_, Some(owner)) if refreshing || owner != NOBODY => {
                return Look::OwnedBy(owner.into());
            }
            (Status::Miss, _) => Command::Add,
            (Status::Ok, _) => Command::Cas,
            _ => return Look::Failed,
        };
        let take =
            store_lock(command, key.clone(), &own_name(context), self.hold, &context.host().clock);
        match self.child.call(&Request { cas: lock.cas, ..take }, context).await.status {
            Status::Ok => Look::Won,
            Status::Failed | Status::Error => Look::Failed,
            _ => Look::OwnedBy(Vec::new()),
        }
    }

    async fn store(&self, request: &Request, context: &Context) -> Reply {
        let reply = self.child.call(request, context).await;
        if reply.is_ok() {
            let (lock, clock) = (lock_key(&request.key), &context.host().clock);
            let release = match exptime::remaining(request.ttl, || clock.unix_seconds()) {
                // Due from the start, it would be a miss for every reader in turn.
                Some(life @ 1..) if self.is_due(Some(life)) => store_lock(
                    Command::Set,
                    lock,
                    NOBODY,
                    Duration::from_secs(life.into()) / 2,
                    clock,
                ),
                _ => Request::new(Command::Delete, lock),
            };
            self.child.call(&release, &context.aside()).await;
        }
        reply
    }
}

impl Route for Lease {
    fn describe(&self) -> String {
        let [wait, hold] = [self.wait, self.hold].map(humantime::format_duration);
        let refresh = self.refresh.map(|it| format!(" refresh={}", humantime::format_duration(it)));
        format!("lease wait={wait} hold={hold}{}", refresh.unwrap_or_default())
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        match (contends(request), self.refresh) {
            (true, None) => self.child.plan(request, walk).checked_by(this, walk),
            (true, Some(_)) => {
                let with_ttl = request.clone().asking(b"t");
                self.child.plan_changed(this, with_ttl, walk).checked_by(this, walk)
            }
            (false, _) if request.command.stores() => Plan::call(this),
            (false, _) => self.child.plan(request, walk),
        }
    }

    fn accepts(&self, reply: &Reply) -> bool {
        !reply.is_miss() && !self.needs_refresh(reply)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        match context.is_aside {
            false if contends(request) => Box::pin(self.read(request, context)),
            false if request.command.stores() => Box::pin(self.store(request, context)),
            _ => Box::pin(self.child.call(request, context)),
        }
    }

    fn traits(&self, traits: &mut Traits) {
        traits.leases = true;
    }
}
