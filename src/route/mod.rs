//! The route tree: one behaviour per file, each a node over child nodes.
//!
//! A request goes one of two ways. [`Node::plan`] walks down without sending or allocating, and
//! on the plain path ends at one healthy server. Anything more, and any failure of a plain
//! request, takes [`Node::call`], where each route is an ordinary async function.

mod background;
pub mod broadcast;
mod calls;
mod changes;
pub mod chunk;
mod context;
pub mod digest;
mod explain;
pub mod failover;
pub mod fixed;
mod flight;
mod follow;
pub mod hash;
mod hedge;
pub mod inspection;
mod invalidation;
mod leaf;
pub mod lease;
pub mod limit;
pub mod namespace;
pub mod near;
mod overlap;
mod plan;
pub mod pool;
pub mod prefix;
mod quorum;
mod recheck;
pub mod replicate;
pub mod rewrite;
pub mod routing_prefix;
pub mod shadow;
pub mod spelling;
mod state;
pub mod steps;
pub mod switch;
#[cfg(test)]
mod tests;
pub mod transfer;
pub mod ttl;
pub mod warm;

use std::cell::OnceCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

pub use context::{Context, Journey, Origin, Replay};
pub use explain::{Explanation, Outline};
use futures_util::future::{LocalBoxFuture, join_all};
pub use hedge::Outlook;
pub use invalidation::Invalidation;
pub use leaf::Leaf;
pub use plan::{Branch, Called, Plan, Terms, Walk};
pub use recheck::SETTLING;
pub use state::{ProxyState, WorkerState};

use crate::meter::Counter;
use crate::protocol::{Key, Reply, Request};

/// The most routes that one request may pass through, which ends a loop of functions.
pub const MAX_DEPTH: usize = 64;

pub type Answer<'a> = LocalBoxFuture<'a, Reply>;

pub trait Route {
    /// The constructor's name and the options that tell it from another.
    fn describe(&self) -> String;

    /// Each child, with the label of the branch that leads to it.
    fn branches(&self) -> Vec<(String, &Rc<Node>)>;

    /// Its branches in the same order, if it counts the requests down each.
    fn counted_branches(&mut self) -> Vec<&mut Branch> {
        Vec::new()
    }

    /// The plain path through this route, if it has one for the request. `this` is its node.
    fn plan(&self, this: &Rc<Node>, _request: &Request, _walk: &mut Walk<'_>) -> Plan {
        Plan::call(this)
    }

    /// The child that takes the request unchanged, if all that this route does is to choose it.
    fn choice(&self, _request: &Request, _origin: &Origin) -> Option<&Rc<Node>> {
        None
    }

    /// What can be expected of a read of the request's key: by default, down the first branch.
    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        let first = || self.branches().first().map(|(_, child)| *child);
        let child = self.choice(request, origin).or_else(first);
        child.map(|it| it.route.outlook(request, origin)).unwrap_or_default()
    }

    /// Whether a reply on the plain path needs nothing more from this route. Asked only of a
    /// route that checks its plan.
    fn accepts(&self, _reply: &Reply) -> bool {
        true
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a>;

    /// Invalidates the key wherever a read through this route could find it: by default, down
    /// every branch.
    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let children = self.branches().into_iter().map(|(_, child)| child);
        Box::pin(fan_out(children, |child| child.invalidate(key, how, context)))
    }

    /// Records where the request would go, in the order that it would be tried.
    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        self.branches().iter().for_each(|(_, child)| child.explain(request, explanation));
    }

    /// The starts of keys that it tells apart, and those that it may take off, for `shuntly diff`.
    fn prefixes(&self) -> (Vec<&[u8]>, Vec<&[u8]>) {
        Default::default()
    }

    /// What this route adds to the traits of its children.
    fn traits(&self, _inherited: &mut Traits) {}
}

/// What holds for a node and everything below it.
#[derive(Clone, Default)]
pub struct Traits {
    /// Where its first choice of server is.
    pub zone: Option<Rc<str>>,
    pub takes_long_keys: bool,
    pub max_value: usize,
    pub drops_namespaces: bool,
    pub leases: bool,
    /// A function decides, so anything may be below.
    pub scripted: bool,
    /// Commands on one key may take different branches.
    pub forks: bool,
    /// It changes the front of keys, so one stored key can have several spellings.
    pub renames: bool,
    /// It copies items between servers by itself, on a read or in the background.
    pub fills: bool,
    /// It can answer a read while it is planned, from a copy in the proxy.
    pub keeps_copies: bool,
    /// It has servers that other proxies may write to; see `share_missed_writes`.
    pub is_shared: bool,
    /// A plain read may go to another copy than the authority.
    pub reads_any_copy: bool,
    /// Its children can stand in for one another. This one is not inherited.
    pub joins: bool,
    /// Its children are copies, which `repair` fills from one another. This one is not inherited.
    pub repairs: bool,
    /// It notes where its later children take writes, to delete them there. This one is not inherited.
    pub tracks_stand_ins: bool,
    /// It has more than one server to try. This one is not inherited.
    pub retries: bool,
}

impl Traits {
    pub fn absorb(&mut self, other: &Self) {
        self.max_value = self.max_value.max(other.max_value);
        self.takes_long_keys |= other.takes_long_keys;
        self.drops_namespaces |= other.drops_namespaces;
        self.leases |= other.leases;
        self.scripted |= other.scripted;
        self.forks |= other.forks;
        self.renames |= other.renames;
        self.fills |= other.fills;
        self.reads_any_copy |= other.reads_any_copy;
        self.is_shared |= other.is_shared;
        self.keeps_copies |= other.keeps_copies;
    }
}

pub struct Node {
    pub route: Box<dyn Route>,
    pub traits: Traits,
    pub requests: Arc<Counter>,
    watch: OnceCell<Box<background::Watch>>,
}

impl Node {
    pub fn new(route: impl Route + 'static, requests: Arc<Counter>) -> Rc<Self> {
        let branches = route.branches();
        let zone = branches.first().and_then(|(_, child)| child.traits.zone.clone());
        let mut traits = Traits { zone, retries: !branches.is_empty(), ..Traits::default() };
        branches.iter().for_each(|(_, child)| traits.absorb(&child.traits));
        route.traits(&mut traits);
        Rc::new(Self { route: Box::new(route), traits, requests, watch: OnceCell::new() })
    }

    pub async fn call(&self, request: &Request, context: &Context) -> Reply {
        let Some(context) = context.descend() else { return too_deep() };
        // The plan has counted the way down to a reply that is being replayed.
        self.requests.add(u64::from(!context.is_replaying()));
        if self.has_errands(&request.key, context.proxy()) {
            Box::pin(self.wait_for_errands(&request.key, &context)).await;
        }
        context.note_sources([request.key.hash()]);
        let answer = self.route.call(request, &context);
        let _charge = calls::charge_for(&answer);
        let reply = answer.await;
        if !request.is_read() {
            context.proxy().changes.note(&request.key);
        }
        reply
    }
}

fn too_deep() -> Reply {
    Reply::refused("the request went through too many routes", true)
}

/// The branches of a route whose children have no labels.
fn unlabelled<'a>(children: impl IntoIterator<Item = &'a Rc<Node>>) -> Vec<(String, &'a Rc<Node>)> {
    children.into_iter().map(|child| (String::new(), child)).collect()
}

/// Asks each distinct child at once, and returns the reply that says most.
pub async fn fan_out<'a, F: Future<Output = Reply>>(
    children: impl IntoIterator<Item = &'a Rc<Node>>,
    ask: impl Fn(&'a Node) -> F,
) -> Reply {
    let mut seen = HashSet::new();
    let distinct = children.into_iter().filter(|child| seen.insert(Rc::as_ptr(child)));
    let replies = join_all(distinct.map(|child| ask(child))).await;
    let most = replies.into_iter().max_by_key(|reply| (reply.is_failed(), reply.is_ok()));
    most.unwrap_or_else(Reply::miss)
}
