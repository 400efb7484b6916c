//! Builds a generation's pools, carrying over what has not changed: a server's health and
//! missed-write log go with its address, its connections with its endpoint, and a store with
//! its pool's name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Generation;
use crate::clock::Time;
use crate::config::{self, file::Server};
use crate::pool::curve::Curve;
use crate::pool::discovery::{Found, Label};
use crate::pool::fleet::{Description, Place};
use crate::pool::placement::{self, Placement};
use crate::pool::refill::{PoolId, Refill};
use crate::pool::{
    Descriptors, Endpoint, Former, Health, Host, Layout, Member, Policy, Pool, Remote, Resolver,
};
use crate::store::{self, Store};

/// How many changes of members within one `warm_for` are still filled from.
const MOST_FORMERS: usize = 4;
/// What a pool with a drain has in place of no `warm_for`, so that proxies agree on its layouts.
const DRAIN_WARM_FOR: Duration = Duration::from_secs(60);
/// Proxies without `warm_for` do not hear of a new layout, and would not invalidate what is moved
/// there. They get this long to reload.
const UNANNOUNCED: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Backing {
    Real,
    /// Every server is an in-memory store, for route tests.
    Simulated,
}

pub struct PoolBuilder<'a> {
    host: Arc<Host>,
    previous: Option<&'a Generation>,
    backing: Backing,
    resolver: Arc<Resolver>,
    /// The previous generation's members and this one's, by address.
    known: HashMap<String, Vec<Member>>,
    endpoints: HashMap<String, Vec<*const Endpoint>>,
    pub servers: BTreeMap<String, (Arc<Health>, Policy)>,
    pub unresized: Vec<String>,
}

impl<'a> PoolBuilder<'a> {
    pub fn new(
        host: Arc<Host>,
        previous: Option<&'a Generation>,
        backing: Backing,
        resolver: Arc<Resolver>,
    ) -> Self {
        let mut known: HashMap<_, Vec<_>> = HashMap::new();
        for member in previous.iter().flat_map(|it| &it.pools).flat_map(Pool::all_members) {
            known.entry(member.health.address.clone()).or_default().push(member.clone());
        }
        let (endpoints, servers) = Default::default();
        Self { host, previous, backing, resolver, known, endpoints, servers, unresized: Vec::new() }
    }

    pub fn is_aliased(&self) -> bool {
        self.endpoints.values().any(|all| all.iter().any(|endpoint| *endpoint != all[0]))
    }

    /// How many connections one worker may open. Pools that reach a server alike share theirs.
    pub fn links(&self) -> usize {
        let members = self.known.values().flatten();
        let links = members.filter_map(|member| {
            let endpoint = Arc::as_ptr(&member.endpoint);
            let Endpoint::Remote(remote) = &*member.endpoint else { return None };
            let is_used = self.endpoints.get(&member.health.address)?.contains(&endpoint);
            is_used.then_some((endpoint, remote.connections))
        });
        HashMap::<_, _>::from_iter(links).values().sum()
    }

    pub fn pool(&mut self, config: &config::Pool, found: &[Found]) -> Result<Pool, String> {
        let settings = &config.settings;
        let old = self.previous.and_then(|previous| previous.pool(&config.name));
        let store =
            config.store.as_ref().map(|it| self.store(&config.name, it, old)).transpose()?;
        let members = match &store {
            Some(store) => vec![self.embedded(config, store)],
            None => self.remotes(config, found)?,
        };
        let drains = Vec::from_iter(settings.servers.iter().flatten().map(|it| it.0.drain));
        let select = |drain: bool| {
            let picked = (0..members.len()).filter(|it| (drains.get(*it) == Some(&true)) == drain);
            Vec::from_iter(picked.map(|it| members[it].clone()))
        };
        let (layout, draining) = (Arc::new(lay_out(config, select(false), old)?), select(true));
        let (now, mut warm_for) = (self.host.clock.now(), settings.warm_for.duration());
        if warm_for.is_zero() && !draining.is_empty() {
            warm_for = DRAIN_WARM_FOR;
        }
        let discover_grace = settings.discover.as_ref().map(|_| settings.discover_grace.duration());
        let discover_grace = discover_grace.unwrap_or_default();
        let is_shared =
            settings.share_missed_writes && store.is_none() && self.backing == Backing::Real;
        let layouts = (is_shared && !(warm_for + discover_grace).is_zero())
            .then(|| old.and_then(|old| old.layouts.clone()).unwrap_or_default());
        let mut formers = old.map(|old| old.formers.clone()).unwrap_or_default();
        let unchanged = old.filter(|old| old.layout.fingerprint == layout.fingerprint);
        if let Some(old) = old.filter(|old| unchanged.is_none() && !old.layout.members.is_empty()) {
            let in_use = Arc::downgrade(&old.in_use);
            formers.insert(0, Former { layout: old.layout.clone(), until: now + warm_for, in_use });
        }
        let undrained =
            (!draining.is_empty()).then(|| lay_out(config, members, old)).transpose()?;
        hold_for_drain(&mut formers, undrained, now);
        formers.retain(|former| !warm_for.is_zero() && !former.is_over(layouts.as_deref(), now));
        formers.truncate(MOST_FORMERS);
        for member in formers.iter().flat_map(|former| &former.layout.members) {
            if !self.servers.contains_key(&member.health.address) {
                self.enlist(member, config);
            }
        }
        let curve = match old.filter(|old| old.store.is_some() == store.is_some()) {
            Some(old) => old.curve.clone(),
            None => Arc::new(Curve::new(store.as_ref().map(|it| it.settings()))),
        };
        let moves_from = match old {
            Some(old) if old.warm_for.is_zero() => now + UNANNOUNCED,
            _ => old.and_then(|old| old.refill).map_or(now, |it| it.moves_from),
        };
        let (pool, rate) = (PoolId::of(&config.name), settings.refill_rate.bytes());
        Ok(Pool {
            name: config.name.clone(),
            layout,
            formers,
            in_use: unchanged.map(|old| old.in_use.clone()).unwrap_or_default(),
            replicas: settings.replicas,
            min_writes: settings.min_writes,
            repair: settings.repair,
            hedge: settings.hedge.0,
            spread_reads: settings.spread_reads,
            warm_for,
            discover_grace,
            layouts,
            share_missed_writes: settings.share_missed_writes,
            refill: (is_shared && settings.refill).then_some(Refill { pool, rate, moves_from }),
            draining,
            store,
            curve,
        })
    }

    fn store(
        &mut self,
        name: &str,
        settings: &store::Settings,
        old: Option<&Pool>,
    ) -> Result<Arc<Store>, String> {
        let Some(store) = old.and_then(|old| old.store.clone()) else {
            return self.host.store(settings.clone());
        };
        if store.settings() != settings {
            self.unresized.push(format!("pools.{name}.embedded"));
        }
        Ok(store)
    }

    fn embedded(&mut self, config: &config::Pool, store: &Arc<Store>) -> Member {
        let address = format!("embedded:{}", config.name);
        let known = self.known.get(&address).and_then(|members| members.first());
        let endpoint =
            known.map_or_else(|| Endpoint::embedded(store.clone()), |it| it.endpoint.clone());
        self.member(address, endpoint, config, None)
    }

    fn remotes(&mut self, config: &config::Pool, found: &[Found]) -> Result<Vec<Member>, String> {
        let listed = config.settings.servers.iter().flatten().map(|entry| (entry.0.clone(), None));
        // One that is away may still have the address of one that is not.
        let (by_ip, mut seen) = (config.settings.discover_label == Label::Ip, HashSet::new());
        let discovered =
            found.iter().filter(|it| !by_ip || seen.insert(&it.address)).map(|found| {
                let host = found.name.as_deref().and_then(|name| Some(name.rsplit_once(':')?.0));
                (Server { name: found.name.clone(), ..found.address.clone().into() }, host)
            });
        let members = listed.chain(discovered).map(|(server, host)| {
            let endpoint = self.endpoint(config.remote(&server, host, &self.resolver)?)?;
            Ok(self.member(server.address.0.to_string(), endpoint, config, Some(server)))
        });
        members.collect()
    }

    fn endpoint(&self, remote: Remote) -> Result<Arc<Endpoint>, String> {
        let mut known = self.known.get(&remote.address.to_string()).into_iter().flatten();
        let same = known.find(|member| match &*member.endpoint {
            Endpoint::Remote(known) => *known == remote,
            Endpoint::Embedded(_) => true,
        });
        Ok(match (same, self.backing) {
            (Some(member), _) => member.endpoint.clone(),
            (None, Backing::Real) => Arc::new(Endpoint::Remote(remote)),
            (None, Backing::Simulated) => {
                Endpoint::embedded(self.host.store(store::Settings::default())?)
            }
        })
    }

    fn member(
        &mut self,
        address: String,
        endpoint: Arc<Endpoint>,
        config: &config::Pool,
        server: Option<Server>,
    ) -> Member {
        let known = self.known.entry(address.clone()).or_default();
        let health = match known.first() {
            Some(member) => member.health.clone(),
            None => Health::new(self.host.clone(), address, policy(config, &endpoint)),
        };
        let (name, weight, zone) =
            server.map(|it| (it.name, it.weight, it.zone)).unwrap_or_default();
        let member =
            Member { name, weight, zone: zone.or(config.settings.zone.clone()), endpoint, health };
        known.push(member.clone());
        self.enlist(&member, config);
        member
    }

    /// A server in several pools gets the most careful of their policies.
    fn enlist(&mut self, member: &Member, config: &config::Pool) {
        let (address, own) = (&member.health.address, policy(config, &member.endpoint));
        self.endpoints.entry(address.clone()).or_default().push(Arc::as_ptr(&member.endpoint));
        let (_, policy) =
            self.servers.entry(address.clone()).or_insert((member.health.clone(), own.clone()));
        policy.max_failures = policy.max_failures.min(own.max_failures);
        policy.probe_interval = policy.probe_interval.min(own.probe_interval);
        policy.missed_writes = policy.missed_writes.max(own.missed_writes);
        policy.rejoin = policy.rejoin.max(own.rejoin);
        policy.down_if_slow &= own.down_if_slow;
    }
}

impl Generation {
    pub fn descriptors(&self) -> Descriptors {
        let dirs = self.stores().filter(|(_, store)| store.settings().dir.is_some()).count();
        Descriptors::with(self.links, dirs * store::FILES_PER_DIR)
    }
}

/// While servers are drained, the pool is warmed from the layout that it would have with them, and
/// from those that it has had on the way.
fn hold_for_drain(formers: &mut Vec<Former>, undrained: Option<Layout>, now: Time) {
    let is_configured = |member: &Member| {
        undrained.iter().flat_map(|it| &it.members).any(|it| it.health.id == member.health.id)
    };
    for former in formers.iter_mut() {
        if former.layout.members.iter().all(is_configured) {
            former.until = Former::DRAINING;
        } else if former.until == Former::DRAINING {
            former.until = now;
        }
    }
    if let Some(layout) = undrained.filter(|it| formers.iter().all(|own| own.layout.id != it.id)) {
        formers.truncate(MOST_FORMERS - 1);
        formers.push(Former {
            layout: layout.into(),
            until: Former::DRAINING,
            in_use: Weak::new(),
        });
    }
}

fn policy(config: &config::Pool, endpoint: &Arc<Endpoint>) -> Policy {
    Policy {
        endpoint: endpoint.clone(),
        max_failures: config.settings.max_failures,
        probe_interval: config.settings.probe_interval.duration(),
        missed_writes: config.settings.missed_writes,
        rejoin: config.settings.rejoin,
        down_if_slow: config.settings.down_if_slow,
    }
}

fn lay_out(
    config: &config::Pool,
    members: Vec<Member>,
    old: Option<&Pool>,
) -> Result<Layout, String> {
    let label = config.settings.discover.as_ref().map(|_| config.settings.discover_label);
    let places = Vec::from_iter(members.iter().map(|member| {
        let (address, name) = (member.health.address.as_str(), member.name.as_deref());
        let (address, name) = match label.unwrap_or_default() {
            Label::Exact => (address, name),
            Label::Host => (name.unwrap_or(address), None),
            Label::Ip => (address, None),
        };
        placement::Member { address, name, weight: member.weight }
    }));
    let (options, replicas) = (&config.placement, config.settings.replicas);
    let spelt = Vec::from_iter(places.iter().map(|it| (it.address, it.name, it.weight)));
    let fingerprint = format!("{options:?} {replicas} {spelt:?}");
    // Its table is the costly part of a reload.
    let placement = match old.filter(|old| old.layout.fingerprint == fingerprint) {
        Some(old) => old.layout.placement.clone(),
        None if places.is_empty() => None,
        None => Some(Arc::new(Placement::new(options, &places, replicas)?)),
    };
    let described = places.iter().zip(&members).map(|(place, member)| Place {
        server: member.health.address.clone(),
        label: (place.address != member.health.address).then(|| place.address.into()),
        name: place.name.map(String::from),
        weight: place.weight.map(|it| it.to_string()),
    });
    let description =
        Description { options: options.clone(), replicas, members: described.collect() };
    Ok(Layout { members, placement, fingerprint, id: description.id(), description })
}
