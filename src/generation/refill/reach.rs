//! Which of a server's keys are a pool's. Servers may hold the items of other pools and of other
//! applications, and a copy of one of those would miss its later writes.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use super::subject::is_home;
use crate::generation::{Generation, Tree};
use crate::lua::Routes;
use crate::pool::{Pool, ServerId};
use crate::protocol::{Command, Key, Request};
use crate::route::{Node, Origin, Traits};

/// Of shuntly's own items, only pieces and stamps are part of what a client has stored.
const RESERVED: &[u8] = b"shuntly:";
const KEPT: [&[u8]; 2] = [b"shuntly:c1:", b"shuntly:n1:"];

pub fn may_be_copied(key: &Key) -> bool {
    !key.starts_with(RESERVED) || KEPT.iter().any(|it| key.starts_with(it))
}

fn children(node: &Node) -> impl Iterator<Item = &Rc<Node>> {
    node.route.branches().into_iter().map(|it| it.1)
}

/// The nodes from `start` down, each once, as far as `next` leads.
fn descend<'a>(
    start: impl IntoIterator<Item = &'a Rc<Node>>,
    next: impl Fn(&'a Rc<Node>, &mut Vec<&'a Rc<Node>>),
) -> Vec<&'a Rc<Node>> {
    let (mut open, mut seen, mut all) = (Vec::from_iter(start), HashSet::new(), Vec::new());
    while let Some(node) = open.pop() {
        if seen.insert(Rc::as_ptr(node)) {
            all.push(node);
            next(node, &mut open);
        }
    }
    all
}

/// The pools, by their places, that the node keeps as copies of one another.
fn partnered(node: &Node, routes: &Routes, pools: &[Pool]) -> Vec<usize> {
    let is_child = |pool: &Pool| {
        let own = routes.pool(&pool.name).filter(|_| pool.refill.is_some());
        own.is_some_and(|own| children(node).any(|child| Rc::ptr_eq(child, own)))
    };
    (0..pools.len()).filter(|it| node.traits.repairs && is_child(&pools[*it])).collect()
}

/// Each pair of pools, both ways round, that a `route.replicate` with `repair` has as children.
pub fn partners(routes: &Routes, pools: &[Pool]) -> BTreeSet<(usize, usize)> {
    let mut pairs = BTreeSet::new();
    for node in routes.nodes() {
        let group = partnered(&node, routes, pools);
        pairs.extend(group.iter().flat_map(|one| group.iter().map(move |other| (*one, *other))));
    }
    pairs.retain(|(one, other)| one != other);
    pairs
}

/// The pools that a `failover` notes each write to, so as to delete it later. It could not know of
/// the copies that a refill made.
pub fn stand_ins(routes: &Routes, pools: &[Pool]) -> Vec<usize> {
    let nodes = Vec::from_iter(routes.nodes().filter(|it| it.traits.tracks_stand_ins));
    let later = nodes.iter().flat_map(|it| children(it).skip(1));
    let below = descend(later, |node, open| open.extend(children(node)));
    let is_below = |own: &Rc<Node>| below.iter().any(|it| Rc::ptr_eq(it, own));
    (0..pools.len()).filter(|it| routes.pool(&pools[*it].name).is_some_and(is_below)).collect()
}

/// Whether keys below the node may be stored under other names than their clients use.
fn hides_keys(node: &Node) -> bool {
    let Traits { renames, takes_long_keys, drops_namespaces, max_value, scripted, .. } =
        node.traits;
    renames || takes_long_keys || drops_namespaces || max_value > 0 || scripted
}

/// What a key can come to: each pool, as `(pool, pool)`, and each pair of partners.
type Goals = BTreeSet<(usize, usize)>;

pub struct Reach {
    tree: Rc<Tree>,
    origins: Vec<Rc<Origin>>,
    /// Those below a route that hides keys, which any stored key may have come to.
    obscure: Goals,
}

impl Reach {
    pub fn new(generation: &Arc<Generation>) -> Option<Self> {
        let tree = Tree::apart(generation.clone())
            .inspect_err(|error| tracing::error!(error, "cannot build the routes for a refill"))
            .ok()?;
        let listeners = generation.config.listeners.iter();
        let origins = listeners.filter_map(|it| generation.origin(Some(&it.name)).ok()).collect();
        let mut reach = Self { tree, origins, obscure: Goals::new() };
        let (request, origin) = (Request::default(), Origin::default());
        let all = Vec::from_iter(reach.tree.routes.nodes());
        // Below a function, any route may be.
        let start = all.iter().filter(|it| {
            reach.tree.routes.root.traits.scripted
                || (hides_keys(it) && it.route.choice(&request, &origin).is_none())
        });
        reach.obscure = reach.goals(descend(start, |node, open| open.extend(children(node))));
        Some(reach)
    }

    fn pool_of(&self, node: &Rc<Node>) -> Option<usize> {
        let Tree { generation, routes, .. } = &*self.tree;
        let is_it = |pool: &Pool| routes.pool(&pool.name).is_some_and(|it| Rc::ptr_eq(it, node));
        generation.pools.iter().position(is_it)
    }

    fn goals(&self, nodes: Vec<&Rc<Node>>) -> Goals {
        let mut goals = Goals::new();
        for node in nodes {
            let group = match self.pool_of(node) {
                Some(pool) => vec![pool],
                None => partnered(node, &self.tree.routes, &self.tree.generation.pools),
            };
            goals
                .extend(group.iter().flat_map(|one| group.iter().map(move |other| (*one, *other))));
        }
        goals
    }

    /// Where a client's `set` of this very key can come to, from any listener.
    fn plain(&self, key: &Key) -> Goals {
        let request = Request::new(Command::Set, key.clone());
        let nodes = self.origins.iter().flat_map(|origin| {
            descend([&self.tree.routes.root], |node, open| {
                match node.route.choice(&request, origin) {
                    Some(child) => open.push(child),
                    None if hides_keys(node) || self.pool_of(node).is_some() => {}
                    None => open.extend(children(node)),
                }
            })
        });
        self.goals(nodes.collect())
    }

    /// Whether the item under `key` is one that pool `to` should have from pool `from`, which may
    /// be the same. It is to be copied between `servers`.
    pub fn allows(&self, key: &Key, [to, from]: [usize; 2], servers: [ServerId; 2]) -> bool {
        if self.pool_of(&self.tree.routes.root).is_some_and(|only| [to, from] == [only; 2]) {
            return true;
        }
        let plain = self.plain(key);
        let may_own = |&(pool, _): &(usize, usize)| {
            let layout = &self.tree.generation.pools[pool].layout;
            pool != to && pool != from && servers.iter().any(|it| is_home(layout, key, *it))
        };
        plain.contains(&(to, from))
            || (self.obscure.contains(&(to, from))
                && !plain.iter().chain(&self.obscure).any(may_own))
    }
}
