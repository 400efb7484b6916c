//! `route.lease`: one client, across all proxies, recomputes a missing key.
//!
//! - A read that misses tries to add a lock. The winner gets the miss. The others sleep until
//!   `wait` is over, or their worker's one watcher of the key sees the lock or the value change.
//! - With `refresh`, the winner of the lock gets a miss shortly before the item expires.
//! - A stored value releases the lock. Other commands, and what a route asks for itself, pass.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::watch;

use super::digest::shorten;
use super::flight::{Flights, Role};
use super::{Answer, Context, Node, Plan, Route, Traits, Walk, unlabelled};
use crate::buffer::Bytes;
use crate::clock::{Time, ceil_seconds, unix_seconds, unix_time};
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

static PROCESS: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
static LOOKS: Flights<Look> = Flights::new();

thread_local! {
    static WAITERS: Cell<usize> = const { Cell::new(0) };
    /// Each closes when its watcher has seen a change.
    static WATCHERS: RefCell<BTreeMap<Vec<u8>, watch::Receiver<()>>> = RefCell::default();
}

#[derive(Clone, PartialEq)]
enum Look {
    /// A fresh value is there.
    Ready,
    /// Empty if the holder is not known.
    HeldBy(Vec<u8>),
    /// This very look took the lock.
    Won,
    /// The lock cannot be had, and waiting would not help.
    Failed,
}

/// A place among the worker's waiting reads.
struct Waiter;

impl Waiter {
    fn admit() -> Option<Self> {
        (WAITERS.get() < MOST_WAITERS).then(|| {
            WAITERS.set(WAITERS.get() + 1);
            Self
        })
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        WAITERS.set(WAITERS.get() - 1);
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

fn owner(context: &Context) -> Vec<u8> {
    format!("{:016x}{:016x}", *PROCESS, context.journey.origin.client).into()
}

fn store_lock(command: Command, lock: Key, owner: &[u8], span: Duration) -> Request {
    let deadline = format!("{} ", (unix_time() + span).as_millis());
    let value = Bytes::concat(&[deadline.as_bytes(), owner]);
    // The expiry, in a server's whole seconds, only tidies up; the deadline decides.
    let expiry = ceil_seconds(span).saturating_add(1).min(exptime::MOST_RELATIVE);
    Request::store(command, lock, value, 0, expiry)
}

/// The owner of a lock whose deadline is still to come.
fn holder(lock: &Reply) -> Option<&[u8]> {
    let mut fields = lock.data().splitn(2, |&byte| byte == b' ');
    let deadline = unsigned::<u128>(fields.next()?)?;
    fields.next().filter(|_| lock.is_ok() && deadline > unix_time().as_millis())
}

/// Whether a miss would make its sender recompute. One that wants no value only checks.
fn contends(request: &Request) -> bool {
    request.is_lookup() && (request.meta.verb.is_none() || request.meta.has(b'v'))
}

impl Lease {
    fn is_due(&self, ttl: Option<u32>) -> bool {
        self.refresh.zip(ttl).is_some_and(|(refresh, ttl)| ttl <= ceil_seconds(refresh) as u32)
    }

    async fn read(&self, request: &Request, context: &Context) -> Reply {
        let with_ttl = self.refresh.map(|_| request.clone().asking(b"t"));
        let request = with_ttl.as_ref().unwrap_or(request);
        let reply = self.child.call(request, context).await;
        if reply.is_miss() {
            context.journey.contends.set(true);
            let Some(_waiter) = Waiter::admit() else {
                Event::LeaseExpired.count();
                return reply;
            };
            return self.wait(request, context).await;
        }
        let due = reply.is_ok() && !reply.is_leased() && self.is_due(reply.ttl);
        if due && self.look(&request.key, context, true).await == Look::Won {
            context.journey.contends.set(true);
            return Reply::miss();
        }
        reply
    }

    async fn wait(&self, request: &Request, context: &Context) -> Reply {
        let (deadline, mut waited) = (context.journey.started + self.wait, false);
        loop {
            // A minute of looks is more than one journey may call.
            let context = &context.detached();
            let holder = match self.look(&request.key, context, false).await {
                Look::Ready => match self.child.call(request, context).await {
                    reply if reply.is_miss() => Vec::new(),
                    reply => return reply,
                },
                Look::HeldBy(holder) if holder != owner(context) => holder,
                _ => return Reply::miss(),
            };
            if !std::mem::replace(&mut waited, true) {
                Event::LeaseWaited.count();
            }
            if Time::now() >= deadline {
                Event::LeaseExpired.count();
                return Reply::miss();
            }
            let mut watcher = self.watcher(&request.key, holder, context);
            let _ = tokio::time::timeout_at(deadline.instant(), watcher.changed()).await;
        }
    }

    /// Another route, or another listener, may find the same key on other servers.
    fn name(&self, key: &Key, context: &Context) -> Vec<u8> {
        let route = std::ptr::from_ref(self).addr().to_le_bytes();
        [&route[..], context.journey.origin.listener.as_bytes(), b"\0", key].concat()
    }

    /// Closes once `seen` no longer holds the key's lock, or the value is there.
    fn watcher(&self, key: &Key, seen: Vec<u8>, context: &Context) -> watch::Receiver<()> {
        let name = self.name(key, context);
        if let Some(watcher) = WATCHERS.with_borrow(|watchers| watchers.get(&name).cloned()) {
            return watcher;
        }
        let (waiters, watcher) = watch::channel(());
        WATCHERS.with_borrow_mut(|watchers| watchers.insert(name.clone(), watcher.clone()));
        let (lease, key, context) = (self.clone(), key.clone(), context.clone());
        tokio::task::spawn_local(async move {
            loop {
                let watchers = WATCHERS.with_borrow(BTreeMap::len) as u32;
                let fair = Duration::from_secs(1) / MOST_LOOKS_PER_SECOND * watchers;
                tokio::time::sleep(fair.max(LOOK_EVERY)).await;
                // The map holds one receiver.
                if waiters.receiver_count() == 1 || lease.has_changed(&key, &seen, &context).await {
                    break;
                }
            }
            WATCHERS.with_borrow_mut(|watchers| watchers.remove(&name));
        });
        watcher
    }

    async fn has_changed(&self, key: &Key, seen: &[u8], context: &Context) -> bool {
        let context = &context.detached().aside();
        let lock = self.child.call(&Request::new(Command::Gets, lock_key(key)), context).await;
        holder(&lock) != Some(seen) || self.child.call(&self.presence(key), context).await.is_ok()
    }

    async fn look(&self, key: &Key, context: &Context, refreshing: bool) -> Look {
        let name = self.name(key, context);
        let lead = match LOOKS.join(&name).await {
            Role::Leader(lead) => lead,
            Role::Follower(look) => return look.unwrap_or(Look::HeldBy(Vec::new())),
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
            Event::LeaseGranted.count();
        }
        let won = look == Look::Won;
        lead.share(|| Some(if won { Look::HeldBy(owner(context)) } else { look.clone() }));
        look
    }

    fn presence(&self, key: &Key) -> Request {
        match self.refresh {
            Some(_) => Request::meta_get(key.clone(), b"t"),
            None => Request::new(Command::Get, key.clone()),
        }
    }

    /// Takes the lock if it is free or its holder's time is up.
    async fn lock(&self, key: &Key, context: &Context, refreshing: bool) -> Look {
        let held = self.child.call(&Request::new(Command::Gets, key.clone()), context).await;
        let command = match (held.status, holder(&held)) {
            (_, Some(holder)) if refreshing || holder != NOBODY => {
                return Look::HeldBy(holder.into());
            }
            (Status::Miss, _) => Command::Add,
            (Status::Ok, _) => Command::Cas,
            _ => return Look::Failed,
        };
        let take = store_lock(command, key.clone(), &owner(context), self.hold);
        match self.child.call(&Request { cas: held.cas, ..take }, context).await.status {
            Status::Ok => Look::Won,
            Status::Failed | Status::Error => Look::Failed,
            _ => Look::HeldBy(Vec::new()),
        }
    }

    async fn store(&self, request: &Request, context: &Context) -> Reply {
        let reply = self.child.call(request, context).await;
        if reply.is_ok() {
            let lock = lock_key(&request.key);
            let release = match exptime::remaining(request.ttl, unix_seconds) {
                // Due from the start, it would be a miss for every reader in turn.
                Some(life @ 1..) if self.is_due(Some(life)) => {
                    store_lock(Command::Set, lock, NOBODY, Duration::from_secs(life.into()) / 2)
                }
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
            (true, None) => self.child.plan(request, walk).under(this, true),
            (false, _) if !request.command.stores() => self.child.plan(request, walk),
            _ => Plan::call(this),
        }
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
