//! `pools.NAME`: placement picks the key's server, or its `replicas` copies.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::follow::{Fading, Following};
use super::replicate::{self, Rules};
use super::warm::Warm;
use super::{
    Answer, Context, Explanation, Invalidation, Leaf, Node, Origin, Outlook, Plan, Route, Traits,
    Walk, WorkerState, unlabelled,
};
use crate::meter::Counter;
use crate::pool::fleet::Other;
use crate::pool::{Layout, Pool, Server};
use crate::protocol::{Key, Reply, Request};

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
}

/// A pool whose members have changed. Only the keys that moved pay for warming.
struct Resized {
    layouts: Vec<Arc<Layout>>,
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
    let mut placed = |layout, requests| Node::new(Placed::new(pool, layout, site), requests);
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
    Node::new(Resized { layouts, warm: warm(current.clone(), old, false), current }, requests)
}

impl Placed {
    fn new(pool: &Pool, layout: &Arc<Layout>, site: &mut Site) -> Self {
        let name: Rc<str> = pool.name.as_str().into();
        if pool.replicas > 1 || !pool.warm_for.is_zero() {
            site.marks_tokens.set(true);
        }
        let meter = site.worker.host().meters.pools.get(&name);
        let leaves = Vec::from_iter(layout.members.iter().map(|member| {
            Rc::new(Leaf {
                server: site.worker.servers.borrow_mut().get(member),
                pool: name.clone(),
                zone: member.zone.as_deref().map(Rc::from),
                // Invalidating a phantom is no failure of the pool's.
                meter: if member.health.is_phantom { Arc::default() } else { meter.clone() },
                curve: pool.curve.clone(),
                is_shared: pool.share_missed_writes && pool.store.is_none(),
                marks_tokens: site.marks_tokens.clone(),
                mark: Leaf::mark_for(&member.health.address),
            })
        }));
        site.reached.extend(leaves.iter().map(|leaf| leaf.server.clone()));
        let rules = Rules {
            min_writes: pool.min_writes,
            repair: pool.repair,
            zone: site.zone.clone(),
            hedge: pool.hedge,
            spread: pool.spread_reads.then_some(site.worker.proxy.id),
        };
        Self {
            name,
            layout: layout.clone(),
            nodes: leaves.iter().map(|leaf| Node::new(leaf.clone(), Arc::default())).collect(),
            leaves,
            replication: (layout.description.replicas > 1).then_some(rules),
        }
    }

    fn copies(&self, key: &Key) -> Vec<&Rc<Node>> {
        ranked(&self.layout, key).into_iter().map(|index| &self.nodes[index]).collect()
    }

    async fn serve(&self, request: &Request, context: &Context) -> Reply {
        match (self.copies(&request.key).as_slice(), &self.replication) {
            ([], _) => no_servers(),
            (copies, Some(rules)) => rules.call(copies, request, context).await,
            ([only, ..], None) => only.call(request, context).await,
        }
    }

    async fn remove(&self, key: &Key, how: &Invalidation, context: &Context) -> Reply {
        match (self.copies(key).as_slice(), &self.replication) {
            ([], _) => {
                // No log can say when a stand-in's copy becomes stale, so it goes now.
                context.release(how.written.iter().filter(|_| how.passed_over));
                no_servers()
            }
            (copies, Some(_)) => replicate::invalidate(copies, key, how, context).await,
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
                let ranked = placement.ranked(key, key.hash());
                rules.plan(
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
        "warm_for".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.warm])
    }

    fn plan(&self, _: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        self.pick(&request.key).plan(request, walk)
    }

    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        self.pick(&request.key).route.outlook(request, origin)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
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
