//! Which servers witness for which. Proxies agree on that without talking.

use std::collections::BTreeMap;

use crate::pool::{Endpoint, Member, Pool, ServerId};

pub(super) const WITNESSES: usize = 3;

/// Some witnesses, and the servers whose notices go to them.
#[derive(Clone)]
pub struct Panel {
    pub witnesses: Vec<Member>,
    pub servers: Vec<Member>,
    /// Another pool may take its servers' writes.
    pub has_stand_ins: bool,
}

/// The first few by identity, which is a hash. Lists that differ by one member still share two.
pub(super) fn first<'a>(
    members: impl Iterator<Item = &'a Member>,
    count: usize,
) -> Vec<&'a Member> {
    let remote = members.filter(|it| matches!(*it.endpoint, Endpoint::Remote(_)));
    let ranked = BTreeMap::from_iter(remote.map(|it| (it.health.id, it)));
    ranked.into_values().take(count).collect()
}

impl Panel {
    /// `are_joined` says whether a route can serve one key from either of two pools.
    pub fn all(pools: &[Pool], are_joined: impl Fn(&str, &str) -> bool) -> Vec<Self> {
        let sharing =
            || pools.iter().filter(|pool| pool.share_missed_writes && pool.store.is_none());
        let mut servers: BTreeMap<ServerId, (&Member, BTreeMap<_, _>, bool)> = BTreeMap::new();
        for pool in sharing() {
            let layouts =
                [&pool.layout].into_iter().chain(pool.formers.iter().map(|it| &it.layout));
            let own = Vec::from_iter(layouts.flat_map(|it| first(it.members.iter(), WITNESSES)));
            // Even a large pool borrows one, for the day that all of it is cut off.
            let wanted = WITNESSES.saturating_sub(pool.layout.members.len()).max(1);
            let joined =
                sharing().filter(|it| it.name != pool.name && are_joined(&pool.name, &it.name));
            let others = joined.flat_map(|it| &it.layout.members);
            let borrowed = first(
                others.filter(|it| own.iter().all(|own| own.health.id != it.health.id)),
                wanted,
            );
            let is_joined =
                pools.iter().any(|it| it.name != pool.name && are_joined(&pool.name, &it.name));
            for member in first(pool.all_members(), usize::MAX) {
                let entry =
                    servers.entry(member.health.id).or_insert((member, BTreeMap::new(), false));
                entry.1.extend(own.iter().chain(&borrowed).map(|it| (it.health.id, *it)));
                entry.2 |= is_joined;
            }
        }
        let mut panels: BTreeMap<Vec<ServerId>, Self> = BTreeMap::new();
        // A server is no witness of its own outage, so one alone has none.
        for (member, witnesses, is_joined) in servers.into_values().filter(|it| it.1.len() > 1) {
            let panel = panels.entry(witnesses.keys().copied().collect()).or_insert_with(|| Self {
                witnesses: witnesses.into_values().cloned().collect(),
                servers: Vec::new(),
                has_stand_ins: false,
            });
            panel.servers.push(member.clone());
            panel.has_stand_ins |= is_joined;
        }
        panels.into_values().collect()
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        let ways = |it: &Self| {
            let members = it.witnesses.iter().chain(&it.servers);
            Vec::from_iter(members.map(|member| std::sync::Arc::as_ptr(&member.endpoint)))
        };
        (self.witnesses.len(), self.has_stand_ins, ways(self))
            == (other.witnesses.len(), other.has_stand_ins, ways(other))
    }
}
