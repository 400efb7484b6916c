//! `route.near`: short-lived copies in an embedded store.
//!
//! - A plain read is served from its copy. Concurrent misses make one request, on any worker.
//! - `gets` and other reads that ask for a token or change the item bypass the copy.
//! - Any write removes the copy and spoils a fill in flight.

mod copies;
mod shared;
mod watch;

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use copies::Copies;
pub use watch::Watch;
use xxhash_rust::xxh3::xxh3_64;

use self::shared::Shared;
use self::watch::write_through;
use super::flight::{Flights, Lead, Role};
use super::overlap::{self, Scope, Ticket};
use super::{Answer, Context, Node, Origin, Plan, Route, Walk, unlabelled};
use crate::clock::Time;
use crate::meter::{Event, Sampler};
use crate::protocol::{Command, Key, Reply, Request};

/// With `only_hot`, a key is kept from this many reads in about two seconds.
const HOT: u32 = 16;
/// A fill ends within its servers' timeouts, but a script can lead a read into its own flight.
const PATIENCE: Duration = Duration::from_secs(5);

static READS: Sampler = Sampler::new();
static FILLS: Flights<Arc<Shared>> = Flights::new();

pub struct Near {
    pub child: Rc<Node>,
    pub copies: Copies,
    pub ttl: Duration,
    pub only_hot: bool,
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
        let drops = if below.drops_namespaces || below.scripted { overlap::drops() } else { 0 };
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
        if walk.reply.is_some() { Plan::Answered } else { Plan::call(this) }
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
