//! `route.near`: short-lived copies in an embedded store.
//!
//! - A plain read is served from its copy. Concurrent misses make one request, on any worker.
//! - `gets` and other reads that ask for a token or change the item bypass the copy.
//! - Any write removes the copy and spoils a fill in flight.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use super::flight::{Flights, Lead, Role};
use super::overlap::{self, Scope, Ticket};
use super::{Answer, Context, Node, Origin, Plan, Route, Walk, namespace, unlabelled};
use crate::buffer::{self, Buf, Bytes, Charge};
use crate::clock::Time;
use crate::meter::{Event, Sampler};
use crate::protocol::{Command, Key, MAX_KEY, Reply, Request};
use crate::store::{Item, Store};

/// With `only_hot`, a key is kept from this many reads in about two seconds.
const HOT: u32 = 16;
/// A copy starts with three words: its stamp, when it was asked for, and when the item expires.
const HEADER: usize = 24;
/// A fill ends within its servers' timeouts, but a script can lead a read into its own flight.
const PATIENCE: Duration = Duration::from_secs(5);

static READS: Sampler = Sampler::new();
static FILLS: Flights<Arc<Shared>> = Flights::new();

/// A reply in a form that can cross threads.
struct Shared {
    value: Option<Vec<u8>>,
    flags: u32,
    cas: u64,
    ttl: Option<u32>,
    has_token: bool,
    _charge: Charge,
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

fn may_copy(len: usize) -> bool {
    len < buffer::LARGE || buffer::has_room(len)
}

impl Copies {
    fn name(&self, key: &Key) -> Bytes {
        let identity = self.identity.to_le_bytes();
        match identity.len() + key.len() <= MAX_KEY {
            true => Bytes::concat(&[&identity, key]),
            false => Bytes::concat(&[&(!self.identity).to_le_bytes(), &Sha256::digest(&key[..])]),
        }
    }

    /// The copy, if it bears the stamp and is younger than `ttl`, whichever route kept it.
    fn get(&self, request: &Request, stamp: u64, ttl: Duration, now: Time) -> Option<Reply> {
        let name = self.name(&request.key);
        let mut entry = self.store.entry(&name, now.seconds());
        let item = entry.item().filter(|item| item.cas != 0 || !request.wants_token)?;
        let mut copy = may_copy(item.len).then(|| Buf::with_capacity(item.len))?;
        entry.value().for_each(|part| copy.put(part));
        let word = |at: usize| Some(u64::from_le_bytes(*copy.get(at * 8..)?.first_chunk()?));
        let (stamped, asked, expires) = (word(0)?, Time(word(1)?), Time(word(2)?));
        let left = (expires.0 != 0).then(|| expires.micros_since(now));
        // Servers count whole seconds, so the item may expire up to one sooner than they say.
        let may_have_expired = left.is_some_and(|micros| micros <= 1_000_000);
        if stamped != stamp || may_have_expired || now.micros_since(asked) >= micros(ttl) {
            return None;
        }
        entry.bump();
        Some(Reply {
            cas: item.cas,
            ttl: left.map(|micros| micros.div_ceil(1_000_000) as u32),
            fetched: true,
            ..Reply::hit(copy.freeze().slice(HEADER..item.len), item.flags)
        })
    }

    /// Keeps what a read that began at `asked` found.
    fn put(&self, key: &Key, found: &Reply, stamp: u64, ttl: Duration, asked: Time) {
        let (name, now) = (self.name(key), Time::now());
        if now < asked + ttl && self.store.fits(name.len(), HEADER + found.data().len()) {
            let item = Item {
                flags: found.flags,
                expires: (asked + ttl).seconds().saturating_add(1),
                cas: found.cas,
                len: 0,
                last_access: now.seconds(),
                fetched: false,
                stale: false,
                token_sent: false,
                base64_key: false,
            };
            let expires = found.ttl.map(|seconds| asked + Duration::from_secs(seconds.into()));
            let header = [stamp, asked.0, expires.unwrap_or_default().0].map(u64::to_le_bytes);
            let mut entry = self.store.entry(&name, now.seconds());
            entry.put(&item, &[header.as_flattened(), found.data()]);
        }
    }

    fn remove(&self, key: &Key) {
        self.store.entry(&self.name(key), Time::now().seconds()).remove();
    }
}

fn micros(duration: Duration) -> u64 {
    (Time(0) + duration).0
}

/// Sends a write, having made sure that none of the copies outlives it.
async fn write_through(
    copies: &[Copies],
    child: &Node,
    request: &Request,
    context: &Context,
) -> Reply {
    let write = Scope::Near.write(&request.key, context).await;
    copies.iter().for_each(|copies| copies.remove(&request.key));
    let reply = child.call(request, &write.context).await;
    if child.traits.scripted {
        // The function may have read the key through a near route before it wrote.
        copies.iter().for_each(|copies| copies.remove(&request.key));
    }
    reply
}

impl Near {
    /// A binary get is served although it carries a token: a stale one only fails a `cas`, which
    /// removes the copy.
    fn serves(request: &Request) -> bool {
        let wants_value = request.meta.verb.is_none() || request.meta.has(b'v');
        request.command == Command::Get
            && request.is_lookup()
            && wants_value
            && !request.meta.has(b'C')
    }

    /// Changes with all that can change a read's answer without a write to its key.
    #[inline]
    fn stamp(&self, origin: &Origin) -> u64 {
        let below = &self.child.traits;
        let drops = if below.drops_namespaces || below.scripted { namespace::drops() } else { 0 };
        let listener = if below.forks { xxh3_64(origin.listener.as_bytes()) } else { 0 };
        listener.wrapping_add(drops + overlap::flushes())
    }

    #[inline]
    fn copy(&self, request: &Request, origin: &Origin, now: Time) -> Option<Reply> {
        self.copies.get(request, self.stamp(origin), self.ttl, now)
    }

    fn hit(&self, request: &Request, origin: &Origin, now: Time) -> Option<Reply> {
        let copy = self.copy(request, origin, now)?;
        Event::NearHit.count();
        if self.only_hot && fastrand::u32(..Sampler::STRIDE) == 0 {
            READS.record(&request.key, Sampler::STRIDE, now);
        }
        Some(copy)
    }

    async fn read(&self, request: &Request, context: &Context) -> Reply {
        if let Some(copy) = self.hit(request, &context.journey.origin, Time::now()) {
            return copy;
        }
        Event::NearMiss.count();
        match !self.only_hot || READS.record(&request.key, 1, Time::now()) >= HOT {
            true => self.fetch(request, context).await,
            false => self.child.call(request, context).await,
        }
    }

    /// A read that counts no event, for a route that keeps its own records near.
    pub(super) async fn recall(&self, request: &Request, context: &Context) -> Reply {
        match self.copy(request, &context.journey.origin, Time::now()) {
            Some(copy) => copy,
            None => self.fetch(request, context).await,
        }
    }

    /// Removes the copy and spoils a fill in flight, as a write would.
    pub(super) async fn forget(&self, key: &Key, context: &Context) {
        let _write = Scope::Near.write(key, context).await;
        self.copies.remove(key);
    }

    async fn fetch(&self, request: &Request, context: &Context) -> Reply {
        let stamp = self.stamp(&context.journey.origin);
        let name = [&stamp.to_le_bytes()[..], &self.copies.name(&request.key)].concat();
        let Some(ticket) = Scope::Near.ticket(&request.key, context) else {
            return self.child.call(request, context).await;
        };
        let deadline = (context.journey.started + PATIENCE).instant();
        let shared = match tokio::time::timeout_at(deadline, FILLS.join(&name)).await {
            Ok(Role::Leader(lead)) => {
                return self.lead(lead, request, stamp, &ticket, context).await;
            }
            Ok(Role::Follower(shared)) => shared,
            Err(_) => None,
        };
        match shared.and_then(|shared| shared.reply_to(request)) {
            Some(reply) => reply,
            None => self.fill(request, stamp, &ticket, context).await,
        }
    }

    async fn lead(
        &self,
        lead: Lead<'_, Arc<Shared>>,
        request: &Request,
        stamp: u64,
        ticket: &Ticket,
        context: &Context,
    ) -> Reply {
        let (mut lead, mut fill) = (Some(lead), pin!(self.fill(request, stamp, ticket, context)));
        let found = poll_fn(|cx| {
            let poll = fill.as_mut().poll(cx);
            // A lease's miss, and its wait, are for one client; the followers must ask for theirs.
            lead.take_if(|_| context.journey.contends.get());
            poll
        })
        .await;
        if let Some(lead) = lead {
            // A write since the read began may have been acknowledged before a follower came.
            lead.share(|| ticket.is_sound().then(|| Shared::of(&found, request.wants_token))?);
        }
        found
    }

    async fn fill(
        &self,
        request: &Request,
        stamp: u64,
        ticket: &Ticket,
        context: &Context,
    ) -> Reply {
        let asked = Time::now();
        // Another leader may have finished between the miss and the flight.
        if let Some(copy) = self.copies.get(request, stamp, self.ttl, asked) {
            return copy;
        }
        let found = self.child.call(&request.clone().asking(b"vft"), context).await;
        if found.is_ok()
            && !found.is_leased()
            && let Some(_commit) = ticket.commit(context)
        {
            let cas = if request.wants_token { found.cas } else { 0 };
            self.copies.put(&request.key, &Reply { cas, ..found.clone() }, stamp, self.ttl, asked);
        }
        found
    }
}

impl Shared {
    fn of(found: &Reply, has_token: bool) -> Option<Arc<Self>> {
        let (Reply { flags, cas, ttl, .. }, len) = (found.clone(), found.data().len());
        ((found.is_ok() || found.is_miss()) && !found.is_leased() && may_copy(len)).then(|| {
            let (value, mut charge) =
                (found.is_ok().then(|| found.data().into()), Charge::default());
            charge.set(len);
            Arc::new(Self { value, flags, cas, ttl, has_token, _charge: charge })
        })
    }

    fn reply_to(&self, request: &Request) -> Option<Reply> {
        let Some(value) = &self.value else { return Some(Reply::miss()) };
        ((self.has_token || !request.wants_token) && may_copy(value.len())).then(|| Reply {
            cas: self.cas,
            ttl: self.ttl,
            fetched: true,
            ..Reply::hit(Bytes::copy(value), self.flags)
        })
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
        walk.reply =
            Self::serves(request).then(|| self.hit(request, walk.origin, walk.now)).flatten();
        if walk.reply.is_some() { Plan::Answered } else { Plan::Call(this.clone()) }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        // A route that reads for itself needs to know what the servers hold now.
        if Self::serves(request) && !context.is_aside {
            Box::pin(self.read(request, context))
        } else if request.is_read() {
            Box::pin(self.child.call(request, context))
        } else {
            let copies = std::slice::from_ref(&self.copies);
            Box::pin(write_through(copies, &self.child, request, context))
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
        match request.is_read() {
            true => Box::pin(self.child.call(request, context)),
            false => Box::pin(write_through(&self.copies, &self.child, request, context)),
        }
    }
}
