//! `pools.NAME`: placement picks the key's server, or its `replicas` copies.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::follow::{Fading, Following};
use super::recheck;
use super::replicate::{self, Rules};
use super::warm::Warm;
use super::{
    Answer, Context, Explanation, Invalidation, Leaf, Node, Origin, Outlook, Plan, Route, Traits,
    Walk, WorkerState, unlabelled,
};
use crate::meter::Counter;
use crate::pool::fleet::Other;
use crate::pool::refill::PoolId;
use crate::pool::{Layout, Member, Pool, Server};
use crate::protocol::{Effect, Key, Reply, Request};

/// What the pools of one tree share while it is built.
pub struct Site {
    pub worker: Rc<WorkerState>,
    pub zone: Option<Rc<str>>,
    /// Set by any route that can serve one key from several servers.
    pub marks_tokens: Rc<Cell<bool>>,
    /// The servers of every pool, for `flush_all`.
    pub reached: Vec<Rc<Server>>,
}

struct Placed {
    name: Rc<str>,
    layout: Arc<Layout>,
    leaves: Vec<Rc<Leaf>>,
    nodes: Vec<Rc<Node>>,
    /// `None` for one copy of each key.
    replication: Option<Rules>,
    /// Some proxy may be copying between its replicas.
    is_refilled: bool,
    /// In the home of a pool that is refilled, the rules for a key with a copy that is filling.
    filling: Option<(PoolId, Rules)>,
}

/// A pool whose members have changed. Only the keys that moved pay for warming.
struct Resized {
    layouts: Vec<Arc<Layout>>,
    is_refilled: bool,
    warm: Rc<Node>,
    current: Rc<Node>,
}

pub fn build(pool: &Pool, site: &mut Site, requests: Arc<Counter>) -> Rc<Node> {
    let formers = Vec::from_iter(pool.formers.iter().map(|former| Other {
        layout: former.layout.clone(),
        fills: true,
        in_use: former.in_use.clone(),
    }));
    let Some(layouts) = pool.layouts.clone() else {
        return arrange(pool, &pool.layout, &formers, site, requests);
    };
    let configured = arrange(pool, &pool.layout, &formers, site, Arc::default());
    Node::new(Following::new(pool, layouts, site, configured), requests)
}

/// The routes that read and write `home`, and warm it from the others, newest first.
pub(super) fn arrange(
    pool: &Pool,
    home: &Arc<Layout>,
    others: &[Other],
    site: &mut Site,
    requests: Arc<Counter>,
) -> Rc<Node> {
    let mut placed = |layout, requests| {
        Node::new(Placed::new(pool, layout, Arc::ptr_eq(layout, home), site), requests)
    };
    let warm = |new, (old, old_in_use), is_former| {
        Node::new(Warm { new, old, old_in_use, is_former }, Arc::default())
    };
    let formers = others.iter().rev().map(|other| {
        let node = placed(&other.layout, Arc::default());
        let node = if other.fills { node } else { Node::new(Fading(node), Arc::default()) };
        (node, other.in_use.clone())
    });
    let Some(old) = formers.reduce(|old, (new, in_use)| (warm(new, old, true), in_use)) else {
        return placed(home, requests);
    };
    let current = placed(home, Arc::default());
    let layouts = others.iter().map(|other| &other.layout).chain([home]).cloned().collect();
    let (is_refilled, warm) = (pool.refill.is_some(), warm(current.clone(), old, false));
    Node::new(Resized { layouts, is_refilled, warm, current }, requests)
}

pub(super) fn leaf(pool: &Pool, member: &Member, site: &Site) -> Leaf {
    crate::sys::breathe();
    let meter = site.worker.host().meters.pools.get(&pool.name);
    Leaf {
        server: site.worker.servers.borrow_mut().get(member),
        pool: pool.name.as_str().into(),
        zone: member.zone.as_deref().map(Rc::from),
        // Invalidating a phantom is no failure of the pool's.
        meter: if member.health.is_phantom { Arc::default() } else { meter },
        curve: pool.curve.clone(),
        is_shared: pool.share_missed_writes && pool.store.is_none(),
        marks_tokens: site.marks_tokens.clone(),
        mark: Leaf::mark_for(&member.health.address),
    }
}

impl Placed {
    fn new(pool: &Pool, layout: &Arc<Layout>, is_home: bool, site: &mut Site) -> Self {
        let name: Rc<str> = pool.name.as_str().into();
        if pool.replicas > 1 || !pool.warm_for.is_zero() {
            site.marks_tokens.set(true);
        }
        let leaves = Vec::from_iter(layout.members.iter().map(|it| Rc::new(leaf(pool, it, site))));
        site.reached.extend(leaves.iter().map(|leaf| leaf.server.clone()));
        let has_replicas = layout.description.replicas > 1;
        let refill = pool.refill.filter(|_| has_replicas);
        let rules = |repair| Rules {
            min_writes: pool.min_writes,
            repair,
            zone: site.zone.clone(),
            hedge: pool.hedge,
            spread: pool.spread_reads.then_some(site.worker.proxy.id),
        };
        Self {
            name,
            layout: layout.clone(),
            nodes: leaves.iter().map(|leaf| Node::new(leaf.clone(), Arc::default())).collect(),
            leaves,
            replication: has_replicas.then(|| rules(pool.repair)),
            is_refilled: refill.is_some(),
            filling: refill.filter(|_| is_home).map(|it| (it.pool, rules(true))),
        }
    }

    fn copies(&self, key: &Key) -> Vec<&Rc<Node>> {
        ranked(&self.layout, key).into_iter().map(|index| &self.nodes[index]).collect()
    }

    async fn serve(&self, request: &Request, context: &Context) -> Reply {
        match (self.copies(&request.key).as_slice(), &self.replication) {
            ([], _) => no_servers(),
            (copies, Some(rules)) => self.replicate(rules, copies, request, context).await,
            ([only, ..], None) => only.call(request, context).await,
        }
    }

    /// While one of the key's copies is filling, the pool acts as if it had `repair`.
    async fn replicate(
        &self,
        rules: &Rules,
        copies: &[&Rc<Node>],
        request: &Request,
        context: &Context,
    ) -> Reply {
        let (refills, began) = (&context.host().refills, context.now());
        let wary = self.filling.as_ref().filter(|_| !refills.note_request(&request.key, began));
        let repairing = async || {
            let (pool, repairing) = wary.filter(|_| !rules.repair)?;
            let ranked = ranked(&self.layout, &request.key).into_iter();
            let copies =
                ranked.map(|it| refills.is_filling(*pool, &self.layout.members[it].health));
            join_all(copies).await.contains(&true).then_some(repairing)
        };
        let needs_item = request.effect() == Effect::Conditional
            || (request.wants_token && request.command.touches());
        if needs_item && let Some(repairing) = Box::pin(repairing()).await {
            return Box::pin(repairing.call(copies, request, context)).await;
        }
        let reply = rules.call(copies, request, context).await;
        if reply.is_miss()
            && request.is_lookup()
            && let Some(repairing) = Box::pin(repairing()).await
        {
            return Box::pin(repairing.call(copies, request, context)).await;
        }
        if self.is_refilled && !rules.repair {
            recheck::after_delete(copies, request, began, context).await;
        }
        reply
    }

    async fn remove(&self, key: &Key, how: &Invalidation, context: &Context) -> Reply {
        match (self.copies(key).as_slice(), &self.replication) {
            ([], _) => {
                // No log can say when a stand-in's copy becomes stale, so it goes now.
                context.release(how.written.iter().filter(|_| how.passed_over));
                no_servers()
            }
            (copies, Some(rules)) => {
                let once = async || replicate::invalidate(copies, key, how, context).await;
                recheck::invalidating(self.is_refilled || rules.repair, how, context, once).await
            }
            ([only, ..], None) => only.invalidate(key, how, context).await,
        }
    }
}

fn no_servers() -> Reply {
    Reply::refused("the pool has no servers yet", false)
}

fn ranked(layout: &Layout, key: &Key) -> Vec<usize> {
    let ranked = layout.placement.as_ref().map(|placement| placement.ranked(key, key.hash()));
    ranked.iter().flat_map(|ranked| ranked.iter().map(|&index| index.into())).collect()
}

impl Route for Placed {
    fn describe(&self) -> String {
        format!("pool {}", self.name)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled(&self.nodes)
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let key = &request.key;
        match (&self.layout.placement, &self.replication) {
            (None, _) => Plan::call(this),
            (Some(placement), None) => {
                let index =
                    if self.leaves.len() > 1 { placement.first(key, key.hash()) } else { 0 };
                self.leaves[index].plan(&self.nodes[index], request, walk)
            }
            (Some(placement), Some(rules)) => {
                let (ranked, refills) =
                    (placement.ranked(key, key.hash()), &walk.worker.host().refills);
                let wary = self.filling.as_ref().filter(|_| !refills.note_request(key, walk.now));
                wary.map_or(rules, |it| &it.1).plan(
                    this,
                    ranked.iter().map(|&index| &self.nodes[usize::from(index)]),
                    request,
                    walk,
                )
            }
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        let key = &request.key;
        match (&self.layout.placement, &self.replication) {
            // As in a plan, the server's own node has nothing to add.
            (Some(placement), None) => {
                self.leaves[placement.first(key, key.hash())].call(request, context)
            }
            _ => Box::pin(self.serve(request, context)),
        }
    }

    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        let copies = self.copies(&request.key);
        let order = self.replication.as_ref().map(|rules| rules.order(&copies, request, origin));
        order
            .unwrap_or(copies)
            .first()
            .map(|it| it.route.outlook(request, origin))
            .unwrap_or_default()
    }

    fn accepts(&self, reply: &Reply) -> bool {
        !reply.is_miss()
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(self.remove(key, how, context))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        explanation.reach(&self.name, None);
        if !request.key.fits() {
            explanation.remark("(refuses a key of this length)");
        }
        let copies = self.copies(&request.key);
        let order = self
            .replication
            .as_ref()
            .map(|rules| rules.order(&copies, request, &explanation.origin));
        order.unwrap_or(copies).iter().for_each(|copy| copy.route.explain(request, explanation));
    }

    fn traits(&self, traits: &mut Traits) {
        traits.fills = self.replication.as_ref().is_some_and(|rules| rules.repair);
        traits.reads_any_copy = self.replication.as_ref().is_some_and(Rules::reads_any_copy);
        if self.leaves.iter().any(|leaf| leaf.zone != traits.zone) {
            traits.zone = None;
        }
    }
}

impl Resized {
    fn pick(&self, key: &Key) -> &Rc<Node> {
        let mut homes = self.layouts.iter().map(|layout| {
            Vec::from_iter(ranked(layout, key).into_iter().map(|it| layout.members[it].health.id))
        });
        let first = homes.next().unwrap_or_default();
        if homes.all(|home| home == first) { &self.current } else { &self.warm }
    }
}

impl Route for Resized {
    fn describe(&self) -> String {
        format!("warm_for of {}", self.current.route.describe())
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.warm])
    }

    fn plan(&self, _: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if self.is_refilled {
            walk.worker.host().refills.note_request(&request.key, walk.now);
        }
        self.pick(&request.key).plan(request, walk)
    }

    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        self.pick(&request.key).route.outlook(request, origin)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        if self.is_refilled {
            context.host().refills.note_request(&request.key, context.now());
        }
        Box::pin(self.pick(&request.key).call(request, context))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(self.pick(key).invalidate(key, how, context))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        self.pick(&request.key).explain(request, explanation);
    }
}
