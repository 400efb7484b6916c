//! `route.lease`: one client, across all proxies, recomputes a missing key.
//!
//! - A read that misses tries to add a lock. The winner gets the miss. The others look again
//!   every few milliseconds, one look per worker, until the value is there or `wait` is over.
//! - With `refresh`, the winner of the lock gets a miss shortly before the item expires.
//! - A stored value releases the lock. Other commands, and what a route asks for itself, pass.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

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
const LOOK_MICROS: u64 = 10_000;
/// Per worker. A read past it gets its miss at once.
const MOST_WAITERS: usize = 10_000;

static PROCESS: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
static LOOKS: Flights<Look> = Flights::new();

thread_local! {
    static WAITERS: Cell<usize> = const { Cell::new(0) };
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
            match self.look(&request.key, context, false).await {
                Look::Ready => match self.child.call(request, context).await {
                    reply if reply.is_miss() => {}
                    reply => return reply,
                },
                Look::HeldBy(holder) if holder != owner(context) => {}
                _ => return Reply::miss(),
            }
            if !std::mem::replace(&mut waited, true) {
                Event::LeaseWaited.count();
            }
            let now = Time::now();
            if now >= deadline {
                Event::LeaseExpired.count();
                return Reply::miss();
            }
            // Waiters wake on the same tick, and so share one look.
            let tick = Time(deadline.0.min((now.0 + 1).next_multiple_of(LOOK_MICROS)));
            tokio::time::sleep_until(tick.instant()).await;
        }
    }

    async fn look(&self, key: &Key, context: &Context, refreshing: bool) -> Look {
        // Another route, or another listener, may find the same key on other servers.
        let route = std::ptr::from_ref(self).addr().to_le_bytes();
        let name = [&route[..], context.journey.origin.listener.as_bytes(), b"\0", key].concat();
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
        let mut fields = held.data().splitn(2, |&byte| byte == b' ');
        let deadline = fields.next().and_then(unsigned::<u128>);
        let holder = fields.next().unwrap_or_default();
        let lapsed = deadline.is_none_or(|deadline| deadline <= unix_time().as_millis());
        let command = match held.status {
            Status::Miss => Command::Add,
            Status::Ok if lapsed || (holder == NOBODY && !refreshing) => Command::Cas,
            Status::Ok => return Look::HeldBy(holder.into()),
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
            _ => Plan::Call(this.clone()),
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
