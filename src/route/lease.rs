//! `route.lease`: one client, across all proxies, recomputes a missing key.
//!
//! - A read that misses tries to add a lock. The winner gets the miss. The others look again
//!   every few milliseconds, one look per proxy, until the value is there or `wait` is over.
//! - With `refresh`, the winner of the lock gets a miss shortly before the item expires.
//! - A stored value releases the lock. Other commands pass unchanged.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use super::digest::shorten;
use super::flight::{Flights, Role};
use super::{Answer, Context, Node, Plan, Route, Walk, unlabelled};
use crate::buffer::Bytes;
use crate::clock::{Time, ceil_seconds, unix_time};
use crate::meter::Event;
use crate::protocol::{Command, Key, Reply, Request, Status, unsigned};

/// A stored format, with the lock's value: `<deadline in Unix milliseconds> <owner>`.
const LOCK_PREFIX: &[u8] = b"shuntly:l1:";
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
    HeldBy(Vec<u8>),
    /// This very look took the lock.
    Won,
    /// The lock cannot be had, and waiting would not help.
    Failed,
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

impl Lease {
    fn is_due(&self, found: &Reply) -> bool {
        self.refresh
            .zip(found.ttl)
            .is_some_and(|(refresh, ttl)| ttl <= ceil_seconds(refresh) as u32)
    }

    async fn read(&self, request: &Request, context: &Context) -> Reply {
        let with_ttl = self.refresh.map(|_| request.clone().asking(b"t"));
        let request = with_ttl.as_ref().unwrap_or(request);
        let reply = self.child.call(request, context).await;
        if reply.is_ok() && self.is_due(&reply) {
            let won = self.look(&request.key, context, true).await == Look::Won;
            return if won { Reply::miss() } else { reply };
        } else if !reply.is_miss() || WAITERS.get() >= MOST_WAITERS {
            return reply;
        }
        WAITERS.set(WAITERS.get() + 1);
        let reply = self.wait(request, context).await;
        WAITERS.set(WAITERS.get() - 1);
        reply
    }

    async fn wait(&self, request: &Request, context: &Context) -> Reply {
        let (deadline, mut waited) = (context.journey.started + self.wait, false);
        loop {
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
        let lead = match LOOKS.join(key).await {
            Role::Leader(lead) => lead,
            Role::Follower(look) => return look.unwrap_or(Look::Failed),
        };
        let context = &context.aside();
        let lock = lock_key(key);
        let mut look = self.lock(&lock, context).await;
        // Checked after the lock, since a winner stores its value before it lets go.
        if look == Look::Won || !refreshing {
            let found = self.child.call(&self.presence(key), context).await;
            if found.is_ok() && !(refreshing && self.is_due(&found)) {
                if look == Look::Won {
                    self.child.call(&Request::new(Command::Delete, lock), context).await;
                }
                look = Look::Ready;
            }
        }
        if look == Look::Won {
            Event::LeaseGranted.count();
        }
        lead.share(|| {
            Some(if look == Look::Won { Look::HeldBy(owner(context)) } else { look.clone() })
        });
        look
    }

    fn presence(&self, key: &Key) -> Request {
        match self.refresh {
            Some(_) => Request::meta_get(key.clone(), b"t"),
            None => Request::new(Command::Get, key.clone()),
        }
    }

    /// Takes the lock if it is free or its holder's time is up.
    async fn lock(&self, key: &Key, context: &Context) -> Look {
        let held = self.child.call(&Request::new(Command::Gets, key.clone()), context).await;
        let mut fields = held.data().splitn(2, |&byte| byte == b' ');
        let (deadline, holder) = (fields.next().and_then(unsigned::<u128>), fields.next());
        let now = unix_time();
        let command = match held.status {
            Status::Miss => Command::Add,
            Status::Ok if deadline.is_none_or(|deadline| deadline <= now.as_millis()) => {
                Command::Cas
            }
            Status::Ok => return Look::HeldBy(holder.unwrap_or_default().into()),
            _ => return Look::Failed,
        };
        let deadline = format!("{} ", (now + self.hold).as_millis());
        let value = Bytes::concat(&[deadline.as_bytes(), &owner(context)]);
        // The expiry, in a server's whole seconds, only tidies up; the deadline decides.
        let mut take = Request::store(command, key.clone(), value, 0, ceil_seconds(self.hold) + 1);
        take.cas = held.cas;
        match self.child.call(&take, context).await.status {
            Status::Ok => Look::Won,
            Status::Failed | Status::Error => Look::Failed,
            _ => Look::HeldBy(Vec::new()),
        }
    }

    async fn store(&self, request: &Request, context: &Context) -> Reply {
        let reply = self.child.call(request, context).await;
        if reply.is_ok() {
            let release = Request::new(Command::Delete, lock_key(&request.key));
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
        match request.is_lookup() && self.refresh.is_none() {
            true => self.child.plan(request, walk).under(this, true),
            false => Plan::Call(this.clone()),
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        if request.is_lookup() {
            Box::pin(self.read(request, context))
        } else if request.command.stores() {
            Box::pin(self.store(request, context))
        } else {
            Box::pin(self.child.call(request, context))
        }
    }
}
