//! `route.near`: short-lived copies in an embedded store.
//!
//! - A plain read is served from its copy. Concurrent misses make one request, on any worker.
//! - `gets` and other reads that ask for a token or change the item bypass the copy.
//! - Any write removes the copy and spoils a fill in flight.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::flight::{Flights, Role};
use super::overlap::{Scope, Ticket};
use super::{Answer, Context, Node, Plan, Route, Walk, unlabelled};
use crate::buffer::{Buf, Bytes};
use crate::clock::Time;
use crate::meter::{Event, Sampler};
use crate::protocol::{Command, Key, MAX_KEY, Reply, Request};
use crate::store::{Item, Store};

/// With `only_hot`, a key is kept from this many reads in about two seconds.
const HOT: u32 = 16;
/// A copy starts with when it lapses and when the item itself expires, in microseconds.
const HEADER: usize = 16;

static READS: Sampler = Sampler::new();
/// A leader shares the reply without its value, which cannot cross threads, and then the value.
static FILLS: Flights<Arc<Shared>> = Flights::new();

struct Shared {
    value: Option<Vec<u8>>,
    flags: u32,
    cas: u64,
    ttl: Option<u32>,
    has_token: bool,
}

/// The copies that one `near` route keeps.
#[derive(Clone)]
pub struct Copies {
    pub store: Arc<Store>,
    /// Keeps apart routes that share a store but not their servers.
    pub identity: u64,
}

pub struct Near {
    pub child: Rc<Node>,
    pub copies: Copies,
    pub ttl: Duration,
    pub only_hot: bool,
}

impl Copies {
    fn name(&self, key: &Key) -> Bytes {
        let identity = self.identity.to_le_bytes();
        match identity.len() + key.len() <= MAX_KEY {
            true => Bytes::concat(&[&identity, key]),
            false => Bytes::concat(&[&(!self.identity).to_le_bytes(), &Sha256::digest(&key[..])]),
        }
    }

    fn get(&self, request: &Request, now: Time) -> Option<Reply> {
        let name = self.name(&request.key);
        let mut entry = self.store.entry(&name, now.seconds());
        let item = entry.item().filter(|item| item.cas != 0 || !request.wants_token)?;
        let mut copy = Buf::with_capacity(item.len);
        entry.value().for_each(|part| copy.put(part));
        let time = |at: usize| Some(Time(u64::from_le_bytes(*copy.get(at..)?.first_chunk()?)));
        let expires = time(8).filter(|_| time(0).is_some_and(|lapses| now < lapses))?;
        entry.bump();
        Some(Reply {
            cas: item.cas,
            ttl: (expires.0 != 0).then(|| expires.micros_since(now).div_ceil(1_000_000) as u32),
            fetched: true,
            ..Reply::hit(copy.freeze().slice(HEADER..item.len), item.flags)
        })
    }

    /// Keeps what a read that began at `asked` found.
    fn put(&self, key: &Key, found: &Reply, asked: Time, ttl: Duration) {
        let after = |seconds: u32| asked + Duration::from_secs(seconds.into());
        // Servers count whole seconds, so the item may expire up to one sooner than they say.
        let certain = found.ttl.map(|seconds| after(seconds.saturating_sub(1)));
        let lapses = certain.filter(|certain| *certain < asked + ttl).unwrap_or(asked + ttl);
        let (name, now) = (self.name(key), Time::now());
        if now < lapses && self.store.fits(name.len(), HEADER + found.data().len()) {
            let item = Item {
                flags: found.flags,
                expires: lapses.seconds() + 1,
                cas: found.cas,
                len: 0,
                last_access: now.seconds(),
                fetched: false,
                stale: false,
                token_sent: false,
                base64_key: false,
            };
            let times =
                [lapses, found.ttl.map(after).unwrap_or_default()].map(|it| it.0.to_le_bytes());
            self.store
                .entry(&name, now.seconds())
                .put(&item, &[times.as_flattened(), found.data()]);
        }
    }
}

/// Sends a write, having made sure that none of the copies outlives it.
async fn write_through(
    copies: &[Copies],
    child: &Node,
    request: &Request,
    context: &Context,
) -> Reply {
    let write = Scope::Near.write(&request.key, context).await;
    for copies in copies {
        copies.store.entry(&copies.name(&request.key), Time::now().seconds()).remove();
    }
    child.call(request, &write.context).await
}

impl Near {
    /// A binary get is served although it carries a token: a stale one only fails a `cas`, which
    /// removes the copy.
    fn serves(request: &Request) -> bool {
        request.command == Command::Get && request.is_lookup() && !request.meta.has(b'C')
    }

    fn copy(&self, request: &Request, now: Time) -> Option<Reply> {
        let copy = self.copies.get(request, now)?;
        Event::NearHit.count();
        if self.only_hot && fastrand::u32(..Sampler::STRIDE) == 0 {
            READS.record(&request.key, Sampler::STRIDE, now);
        }
        Some(copy)
    }

    async fn read(&self, request: &Request, context: &Context) -> Reply {
        if let Some(copy) = self.copy(request, Time::now()) {
            return copy;
        }
        Event::NearMiss.count();
        let name = self.copies.name(&request.key);
        let wanted = !self.only_hot || READS.record(&request.key, 1, Time::now()) >= HOT;
        let Some(ticket) = Scope::Near.ticket(&request.key, context).filter(|_| wanted) else {
            return self.child.call(request, context).await;
        };
        match FILLS.join(&name).await {
            Role::Leader(lead) => {
                let found = self.fill(request, &ticket, context).await;
                // A write since the read began may have been acknowledged before a follower came.
                let sound = || {
                    (found.is_ok() || found.is_miss()) && !found.is_leased() && ticket.is_sound()
                };
                lead.share(|| sound().then(|| Arc::new(Shared::of(&found, request.wants_token))));
                found
            }
            Role::Follower(Some(shared)) if shared.has_token || !request.wants_token => {
                shared.reply()
            }
            Role::Follower(_) => self.child.call(request, context).await,
        }
    }

    async fn fill(&self, request: &Request, ticket: &Ticket, context: &Context) -> Reply {
        let asked = Time::now();
        // Another leader may have finished between the miss and the flight.
        if let Some(copy) = self.copies.get(request, asked) {
            return copy;
        }
        let found = self.child.call(&request.clone().asking(b"vft"), context).await;
        if found.is_ok()
            && !found.is_leased()
            && let Some(_commit) = ticket.commit(context)
        {
            let cas = if request.wants_token { found.cas } else { 0 };
            self.copies.put(&request.key, &Reply { cas, ..found.clone() }, asked, self.ttl);
        }
        found
    }
}

impl Shared {
    fn of(found: &Reply, has_token: bool) -> Self {
        let Reply { flags, cas, ttl, .. } = *found;
        Self { value: found.is_ok().then(|| found.data().into()), flags, cas, ttl, has_token }
    }

    fn reply(&self) -> Reply {
        let Some(value) = &self.value else { return Reply::miss() };
        Reply {
            cas: self.cas,
            ttl: self.ttl,
            fetched: true,
            ..Reply::hit(Bytes::copy(value), self.flags)
        }
    }
}

impl Route for Near {
    fn describe(&self) -> String {
        let ttl = humantime::format_duration(self.ttl);
        format!("near ttl={ttl}{}", if self.only_hot { " only_hot" } else { "" })
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if request.is_read() && !Self::serves(request) {
            return self.child.plan(request, walk);
        }
        walk.reply = if Self::serves(request) { self.copy(request, walk.now) } else { None };
        if walk.reply.is_some() { Plan::Answered } else { Plan::Call(this.clone()) }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        if Self::serves(request) {
            Box::pin(self.read(request, context))
        } else if request.is_read() {
            Box::pin(self.child.call(request, context))
        } else {
            Box::pin(write_through(
                std::slice::from_ref(&self.copies),
                &self.child,
                request,
                context,
            ))
        }
    }
}

/// The root of a tree in which a write can go around the `near` route that reads go through.
pub struct Watch {
    pub child: Rc<Node>,
    pub copies: Vec<Copies>,
}

impl Route for Watch {
    fn describe(&self) -> String {
        "near invalidation".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if request.is_read() { self.child.plan(request, walk) } else { Plan::Call(this.clone()) }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(write_through(&self.copies, &self.child, request, context))
    }
}
