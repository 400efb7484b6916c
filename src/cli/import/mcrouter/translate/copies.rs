//! Handles that keep a key in several places, which become replication or a broadcast.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::super::handles::{Id, Kind, Wait};
use super::super::pools::Hashing;
use super::super::script::{Form, Item, Value};
use super::super::settings::Pool;
use super::{Translator, flag};
use crate::config::MOST_REPLICAS;

const REPLICATED: &str = "is now replication: every write goes to each copy, waits for those that \
    are up, and succeeds if min_writes took it; a read asks the first copy that is up; one copy \
    decides commands such as add, incr and cas, and the others follow it";
const REPAIRED: &str = "a miss is looked up on the other copies, and the item is copied back";
const ANY: &str = "mcrouter chose one child by host or by chance; here each gets every write, so \
    that any can answer";
const BROADCAST: &str = "only the first route is read, and it alone decides commands such as add \
    and incr; the others then get the item, or lose theirs";
const ASYNC: &str = "only set, delete and touch are passed on; incr and the like remove the key, and add does nothing";
const UNCONFIRMED: &str = "a child that always answers NOT_STORED, as AllAsyncRoute does, is written in \
    the background and has no say in the reply";
const DECIDER: &str = "mcrouter sent some of add, incr, cas and the like past the copy that is read \
    first, but here that copy decides them; if other proxies do not share it, list a shared one first";

/// How a set of copies is kept.
#[derive(Default)]
struct Rules {
    is_majority: bool,
    repair: bool,
    /// Some copies are read before others.
    is_ordered: bool,
    hashing: Hashing,
}

/// The handles that a policy passes on its way to some copies, and those copies in the order tried.
#[derive(Default)]
struct Way {
    passed: Vec<Id>,
    copies: Vec<Id>,
    seen: HashSet<Id>,
}

/// The copies of a set, by the handles that read them and by those handles' children.
#[derive(Default)]
struct Twins {
    by_id: HashMap<Id, Id>,
    by_children: HashMap<BTreeSet<Id>, Id>,
}

fn distinct(ids: impl IntoIterator<Item = Id>) -> Vec<Id> {
    let mut seen = HashSet::new();
    ids.into_iter().filter(|&id| seen.insert(id)).collect()
}

impl<'a> Translator<'a> {
    /// A handle that sends to all its children, or to any of them.
    pub(super) fn copied(&mut self, id: Id, prefixed: bool) -> usize {
        let handle = &self.source.handles[id];
        let copies = distinct(handle.children.iter().copied());
        match handle.kind {
            Kind::All(Wait::Initial) => self.broadcast(id, &copies, prefixed),
            Kind::All(Wait::None) => {
                let miss = self.add(Form::Call("miss", vec![]));
                let targets = [vec![miss], self.all(&copies, prefixed)].concat();
                let route = self.call("broadcast", &targets, []);
                self.note(route, id, ASYNC);
                route
            }
            ref kind => {
                let (is_majority, repair) =
                    (*kind == Kind::All(Wait::Majority), *kind == Kind::Any);
                let route = self.replicate(
                    id,
                    &copies,
                    Rules { is_majority, repair, ..Rules::default() },
                    prefixed,
                );
                if repair {
                    self.note(route, id, ANY);
                }
                route
            }
        }
    }

    /// A choice of any child where writes go elsewhere. It must not repair, since no write would
    /// replace those copies.
    pub(super) fn any_reader(&mut self, id: Id, prefixed: bool) -> usize {
        let copies = distinct(self.source.handles[id].children.iter().copied());
        let route = self.replicate(id, &copies, Rules::default(), prefixed);
        self.adopt(route, id);
        route
    }

    /// "Write to all, read from one": if `set` goes to several copies and `get` to some of those,
    /// returns the route that keeps those copies, and the policies that it replaces.
    pub(super) fn as_copies(
        &mut self,
        id: Id,
        policies: &BTreeMap<&'a str, Id>,
        default: Option<Id>,
        prefixed: bool,
    ) -> Option<(usize, HashSet<Id>)> {
        let handles = &self.source.handles;
        let [set, get] = ["set", "get"].map(|name| policies.get(name).copied().or(default));
        let (writer, reader) = (&handles[set?], get?);
        let Kind::All(wait) = writer.kind else { return None };
        let all = HashSet::<Id>::from_iter(writer.children.iter().copied());
        let twins = self.twins(&writer.children);
        let reads = self.way(reader, &twins).filter(|_| all.len() > 1)?;
        let ways = policies
            .values()
            .copied()
            .chain(default)
            .filter_map(|it| Some((it, self.way(it, &twins)?)));
        let (covered, passed): (HashSet<_>, Vec<_>) =
            ways.map(|(policy, way)| (policy, way.passed)).unzip();
        let passed = distinct(passed.concat());

        let copies = distinct(reads.copies.iter().chain(&writer.children).copied());
        let route = if reads.copies.len() == 1 && !matches!(wait, Wait::All | Wait::Majority) {
            self.broadcast(id, &copies, prefixed)
        } else {
            // A command that was hashed finds its item on the copy that now decides it.
            let hashed = passed.iter().find_map(|&it| match &handles[it].kind {
                Kind::Hash(hashing)
                    if handles[it].children.len() == all.len()
                        && handles[it].children.iter().all(|it| all.contains(it)) =>
                {
                    Some((hashing, &handles[it].children))
                }
                _ => None,
            });
            let rules = Rules {
                is_majority: wait == Wait::Majority,
                repair: reads.passed.iter().any(|&it| handles[it].kind == Kind::MissFailover),
                is_ordered: reads.copies.len() < all.len(),
                hashing: hashed.map(|it| it.0.clone()).unwrap_or_default(),
            };
            let copies = hashed.filter(|_| !rules.is_ordered).map_or(copies, |it| it.1.clone());
            self.replicate(id, &copies, rules, prefixed)
        };
        passed.into_iter().for_each(|it| self.adopt(route, it));
        let mut deciders = ["add", "incr", "decr", "cas"]
            .into_iter()
            .filter_map(|name| self.way(policies.get(name).copied().or(default)?, &twins));
        if deciders.any(|way| !way.copies.contains(&reads.copies[0])) {
            self.note(route, id, DECIDER);
        }
        Some((route, covered))
    }

    /// Finds a copy by any handle that reads it: its own, the one whose expiry it caps, or one that
    /// picks among the children that it writes to.
    fn twins(&self, copies: &[Id]) -> Twins {
        let mut twins = Twins::default();
        for &copy in copies {
            twins.by_id.insert(copy, copy);
            let handle = &self.source.handles[copy];
            match handle.kind {
                Kind::Ttl(_) => _ = twins.by_id.entry(handle.children[0]).or_insert(copy),
                Kind::All(Wait::All | Wait::Fastest | Wait::Majority) => {
                    twins.by_children.insert(handle.children.iter().copied().collect(), copy);
                }
                _ => {}
            }
        }
        twins
    }

    /// `None` if the policy can lead anywhere but to these copies, or changes the request.
    fn way(&self, policy: Id, twins: &Twins) -> Option<Way> {
        let (mut way, mut waiting) = (Way::default(), vec![policy]);
        while let Some(id) = waiting.pop() {
            let handle = &self.source.handles[id];
            match handle.kind {
                _ if !way.seen.insert(id) => {}
                _ if twins.by_id.contains_key(&id) => way.copies.push(twins.by_id[&id]),
                Kind::All(_)
                | Kind::Any
                | Kind::Failover { .. }
                | Kind::MissFailover
                | Kind::Hash(_) => {
                    way.passed.push(id);
                    match twins.by_children.get(&handle.children.iter().copied().collect()) {
                        Some(&copy) => way.copies.push(copy),
                        None => waiting.extend(handle.children.iter().rev()),
                    }
                }
                _ => return None,
            }
        }
        Some(Way { copies: distinct(way.copies), ..way })
    }

    fn broadcast(&mut self, id: Id, copies: &[Id], prefixed: bool) -> usize {
        let targets = self.all(copies, prefixed);
        let route = self.call("broadcast", &targets, []);
        self.note(route, id, BROADCAST);
        route
    }

    fn replicate(&mut self, id: Id, copies: &[Id], rules: Rules, prefixed: bool) -> usize {
        // Replication would take `NOT_STORED` for a refusal, and remove the item from that copy.
        let handles = &self.source.handles;
        let (mut later, mut waited): (Vec<Id>, Vec<Id>) =
            copies.iter().partition(|&&it| handles[it].never_confirms);
        if !later.is_empty() && copies.len() > 1 {
            if waited.is_empty() || (rules.is_ordered && later[0] == copies[0]) {
                (waited, later) = (copies[..1].into(), copies[1..].into());
            }
            let mut targets = vec![match waited[..] {
                [only] => self.route(only, prefixed),
                _ => self.replicate(id, &waited, rules, prefixed),
            }];
            for copy in later {
                targets.extend(match handles[copy].kind {
                    Kind::All(Wait::None) => self.all(&handles[copy].children, prefixed),
                    _ => vec![self.route(copy, prefixed)],
                });
            }
            let route = self.call("broadcast", &targets, []);
            [BROADCAST, UNCONFIRMED].into_iter().for_each(|it| self.note(route, id, it));
            return route;
        }
        let Rules { is_majority, repair, is_ordered, hashing } = rules;
        let min_writes = is_majority.then_some(copies.len() / 2 + 1);
        let route =
            match self.as_pool(copies).filter(|_| copies.len() <= MOST_REPLICAS && !is_ordered) {
                Some(pool) => {
                    self.pool(Pool { is_replicated: true, min_writes, repair, hashing, ..pool })
                }
                None => {
                    let min_writes =
                        min_writes.map(|it| Item::named("min_writes", Value::Lua(it.to_string())));
                    let copies = self.all(copies, prefixed);
                    self.call("replicate", &copies, [min_writes, flag("repair", repair)])
                }
            };
        self.note(route, id, REPLICATED);
        if repair {
            self.note(route, id, REPAIRED);
        }
        match self.routes[route].form {
            Form::Pool(_) if prefixed && !self.source.handles[copies[0]].keeps_prefix => {
                self.call("rewrite", &[route], [flag("strip_routing_prefix", true)])
            }
            _ => route,
        }
    }
}
