//! `route.near`: short-lived copies in an embedded store.
//!
//! - A plain read is served from its copy. Concurrent misses make one request, on any worker.
//! - `gets` and other reads that ask for a token or change the item bypass the copy.
//! - Writes pass. Any write ends the copy and spoils a fill in flight, through `route::changes`.

mod copies;
mod shared;

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub(super) use shared::Shared;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::copies::{Copies, Found, Read};
use super::changes::Sources;
use super::flight::{Lead, Role};
use super::{
    Answer, Context, Explanation, Node, Origin, Plan, ProxyState, Route, Traits, Walk, unlabelled,
};
use crate::buffer::Bytes;
use crate::clock::Time;
use crate::meter::{Event, Sampler, Stride};
use crate::pool::peek::{self, Sight};
use crate::protocol::{Command, Key, Reply, Request};
use crate::store::Store;

/// With `only_hot`, a key is kept from this many reads in about two seconds.
const HOT: u32 = 16;
/// A fill ends within its servers' timeouts, but a script can lead a read into its own flight.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Near {
    child: Rc<Node>,
    identity: u64,
    copies: Copies,
    only_hot: bool,
    stride: Stride,
}

impl Near {
    /// `identity` stands for the child: the same on every worker, and different for any other route.
    pub fn new(
        proxy: &ProxyState,
        child: Rc<Node>,
        identity: u64,
        store: Arc<Store>,
        ttl: Duration,
        only_hot: bool,
    ) -> Self {
        proxy.changes.start();
        let stride = Stride::new(proxy.host.random().u64(..));
        Self { child, identity, copies: Copies { store, ttl }, only_hot, stride }
    }

    pub(super) fn ttl(&self) -> Duration {
        self.copies.ttl
    }

    /// A binary get is served although it carries a token: a stale one only fails a `cas`, which
    /// ends the copy.
    fn serves(request: &Request) -> bool {
        let wants_value = request.meta.verb.is_none() || request.meta.has(b'v');
        request.command == Command::Get
            && request.is_lookup()
            && wants_value
            && !request.meta.has(b'C')
    }

    #[inline]
    fn name(&self, key: &Key, origin: &Origin) -> Bytes {
        let owner = match self.child.traits.forks {
            true => xxh3_64_with_seed(origin.listener.as_bytes(), self.identity),
            false => self.identity,
        };
        copies::name(owner, key)
    }

    fn hit(
        &self,
        request: &Request,
        proxy: &ProxyState,
        origin: &Origin,
        now: Time,
    ) -> Option<Found> {
        let copy =
            self.copies.get(&self.name(&request.key, origin), request, &proxy.changes, now)?;
        proxy.host.meters.count(Event::NearHit);
        if self.only_hot && self.stride.takes_sample() {
            proxy.near_reads.record(&request.key, Sampler::STRIDE, now);
        }
        Some(copy)
    }

    async fn read(&self, request: &Request, context: &Context) -> Reply {
        let (proxy, now) = (context.proxy(), context.now());
        if let Some(copy) = self.hit(request, proxy, &context.journey.origin, now) {
            context.note_sources(copy.sources());
            return copy.reply;
        }
        // The plan has counted a read that is being replayed, and found its key cold.
        match !context.is_replaying() && self.note_miss(&request.key, proxy, now) {
            true => self.recall(request, context).await,
            false => self.child.call(request, context).await,
        }
    }

    /// Returns whether the key is worth a copy.
    fn note_miss(&self, key: &Key, proxy: &ProxyState, now: Time) -> bool {
        proxy.host.meters.count(Event::NearMiss);
        !self.only_hot || proxy.near_reads.record(key, 1, now) >= HOT
    }

    /// The copy that [`Self::recall`] would find, for a plan.
    #[inline]
    pub(super) fn at_hand(&self, request: &Request, walk: &Walk<'_>) -> Option<Reply> {
        let name = self.name(&request.key, walk.origin);
        Some(self.copies.get(&name, request, &walk.worker.proxy.changes, walk.now)?.reply)
    }

    /// A read that counts no event, so a route that keeps its own records near can use it too.
    pub(super) async fn recall(&self, request: &Request, context: &Context) -> Reply {
        let name = &self.name(&request.key, &context.journey.origin);
        if let Some(copy) = self.copy(name, request, context) {
            return copy;
        }
        let deadline = context.host().clock.instant(context.journey.started + PATIENCE);
        let flight = context.proxy().near_fills.join(name);
        let shared = match tokio::time::timeout_at(deadline, flight).await {
            Ok(Role::Leader(lead)) => return self.lead(lead, name, request, context).await,
            Ok(Role::Follower(shared)) => shared,
            Err(_) => None,
        };
        if let Some(shared) = shared
            && let Some(reply) = shared.reply_to(request)
        {
            context.note_sources(shared.sources.iter().copied());
            return reply;
        }
        match self.copy(name, request, context) {
            Some(copy) => copy,
            None => self.fill(name, request, context).await.0,
        }
    }

    fn copy(&self, name: &[u8], request: &Request, context: &Context) -> Option<Reply> {
        let copy = self.copies.get(name, request, &context.proxy().changes, context.now())?;
        context.note_sources(copy.sources());
        Some(copy.reply)
    }

    async fn lead(
        &self,
        mut lead: Lead<'_, Arc<Shared>>,
        name: &[u8],
        request: &Request,
        context: &Context,
    ) -> Reply {
        // Another leader may have finished between the miss and the flight.
        if let Some(copy) = self.copy(name, request, context) {
            return copy;
        }
        let mut fill = pin!(self.fill(name, request, context));
        let (found, read) = poll_fn(|cx| {
            let poll = fill.as_mut().poll(cx);
            // A lease's miss, and its wait, are for one client; the followers must ask for theirs.
            if context.journey.contends.get() {
                lead.share(|| None);
            }
            poll
        })
        .await;
        lead.share(|| {
            // A write since the read began may have been acknowledged before a follower came.
            let read = read.filter(|read| is_current(read, context))?;
            Shared::of(&found, request.wants_token, read.sources)
        });
        found
    }

    /// Asks the child and keeps what it finds. Says how the reply came about, if that is known.
    async fn fill(
        &self,
        name: &[u8],
        request: &Request,
        context: &Context,
    ) -> (Reply, Option<Read>) {
        let (asked, moment) = (context.now(), context.proxy().changes.now());
        let (sources, mut gathering) = (Rc::<Sources>::default(), context.clone());
        gathering.sources = Some(sources.clone());
        let found = self.child.call(&request.clone().asking(b"vft"), &gathering).await;
        context.note_sources(sources.hashes());
        let read =
            (!sources.has_overflowed()).then(|| Read { asked, moment, sources: sources.hashes() });
        if found.is_ok()
            && !found.is_leased()
            && let Some(read) = read.as_ref().filter(|read| is_current(read, context))
        {
            let cas = if request.wants_token { found.cas } else { 0 };
            self.copies.put(name, &Reply { cas, ..found.clone() }, read, context.now());
        }
        (found, read)
    }
}

fn is_current(read: &Read, context: &Context) -> bool {
    !context.proxy().changes.any_since(read.moment, read.sources.iter().copied())
}

impl Route for Near {
    fn describe(&self) -> String {
        let ttl = humantime::format_duration(self.ttl());
        format!("near ttl={ttl}{}", if self.only_hot { " only_hot" } else { "" })
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if !Self::serves(request) {
            return self.child.plan(request, walk);
        }
        let (proxy, key) = (&walk.worker.proxy, &request.key);
        if let Some(copy) = self.hit(request, proxy, walk.origin, walk.now) {
            walk.reply = Some(copy.reply);
            return Plan::Answered;
        } else if !self.only_hot || proxy.near_reads.count(key, walk.now) + 1 >= HOT {
            return Plan::call(this);
        }
        match self.child.plan(request, walk) {
            Plan::Call(_) => Plan::call(this),
            plan => {
                self.note_miss(key, proxy, walk.now);
                plan
            }
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        // A route that reads for itself needs to know what the servers hold now.
        match Self::serves(request) && !context.is_aside {
            true => Box::pin(self.read(request, context)),
            false => Box::pin(self.child.call(request, context)),
        }
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        if let Some(inspection) = explanation.inspection.as_mut().filter(|_| Self::serves(request))
        {
            let (name, proxy) = (self.name(&request.key, &explanation.origin), &inspection.proxy);
            let copy =
                self.copies.find::<false>(&name, request, &proxy.changes, proxy.host.clock.now());
            let found = copy.map(|copy| Sight::Found(peek::Found::of_hit(&copy.reply)));
            inspection.add_near(&request.key, found.unwrap_or(Sight::Absent));
        }
        self.child.explain(request, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.keeps_copies = true;
    }
}
