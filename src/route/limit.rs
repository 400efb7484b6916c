//! `route.limit`: a token bucket for the whole proxy. Each key of each command takes a token.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Answer, Context, Node, Plan, ProxyState, Route, Walk, unlabelled};
use crate::clock::Time;
use crate::meter::Event;
use crate::protocol::{Reply, Request};

/// Tokens, and when they were counted.
type Bucket = Mutex<(f64, Time)>;

/// By the node's identity, which is the same on every worker and across reloads.
pub(super) type Buckets = Mutex<BTreeMap<String, Weak<Bucket>>>;

pub struct Limit {
    child: Rc<Node>,
    per_second: f64,
    burst: f64,
    bucket: Arc<Bucket>,
}

impl Limit {
    /// `ordinal` tells it from the script's other limits.
    pub fn new(
        proxy: &ProxyState,
        child: Rc<Node>,
        per_second: f64,
        burst: f64,
        ordinal: usize,
    ) -> Self {
        let mut buckets = proxy.buckets.lock();
        buckets.retain(|_, bucket| bucket.strong_count() > 0);
        let known = buckets.entry(format!("{ordinal} {per_second} {burst}")).or_default();
        let full = || Arc::new(Mutex::new((burst, proxy.host.clock.now())));
        let bucket = known.upgrade().unwrap_or_else(full);
        *known = Arc::downgrade(&bucket);
        Self { child, per_second, burst, bucket }
    }

    /// Takes a token, if there is one.
    #[inline]
    fn admits(&self, now: Time) -> bool {
        let (tokens, counted) = &mut *self.bucket.lock();
        // Another worker's turn may have begun later than this one's.
        if now > *counted {
            let micros = now.micros_since(std::mem::replace(counted, now));
            *tokens = self.burst.min(*tokens + micros as f64 / 1e6 * self.per_second);
        }
        let admitted = *tokens >= 1.0;
        *tokens -= f64::from(admitted);
        admitted
    }
}

impl Route for Limit {
    fn describe(&self) -> String {
        format!("limit per_second={} burst={}", self.per_second, self.burst)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if walk.is_repeat {
            return self.child.plan(request, walk);
        } else if !self.admits(walk.now) {
            return Plan::call(this);
        }
        let plan = self.child.plan(request, walk);
        if !matches!(plan, Plan::Call(_)) {
            return plan;
        }
        // A route above may take the call over, so it is the call that takes the token.
        self.bucket.lock().0 += 1.0;
        Plan::call(this)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async {
            // On the way to a reply that is being replayed, the plan has taken the token.
            let is_paid = context.journey.is_repeat.get() || context.is_replaying();
            if is_paid || self.admits(context.now()) {
                return self.child.call(request, context).await;
            }
            context.count(Event::Limited);
            Reply::refused("rate limit exceeded", false)
        })
    }
}
