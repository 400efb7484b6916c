//! One loaded config with its pools, shared by all threads and replaced whole on reload.
//!
//! Building a generation changes nothing that is serving; [`Generation::commit`] does.

mod pools;
mod proxy;
mod refill;
mod tree;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

pub use pools::Backing;
pub use proxy::Proxy;
pub use refill::Refiller;
pub use tree::Tree;

use self::pools::PoolBuilder;
use crate::buffer;
use crate::clock::Time;
use crate::config::Config;
use crate::pool::discovery::Found;
use crate::pool::fleet::Panel;
use crate::pool::{Health, Host, Peers, Policy, Pool};
use crate::route::{Outline, ProxyState, WorkerState};
use crate::store::Store;
use crate::units::MIB;

const DEFAULT_BUFFER_MEMORY: usize = 128 * MIB;
const LEAST_BUFFER_MEMORY: usize = 8 * MIB;

/// The members that discovery has found, by pool.
pub type Discovered = HashMap<String, Vec<Found>>;

pub struct Generation {
    pub number: u64,
    /// The same in every generation of a proxy.
    pub state: Arc<ProxyState>,
    pub config: Arc<Config>,
    pub pools: Vec<Pool>,
    /// Every server once, with the policy that it is to have.
    pub servers: Vec<(Arc<Health>, Policy)>,
    /// Some server is reached over two sets of connections, which keep no order between them.
    pub aliased: bool,
    /// Which servers witness for which.
    pub panels: Vec<Panel>,
    /// Which servers are compared with which.
    pub peers: Vec<Peers>,
    /// The pools, by their places, that are refilled from one another.
    partners: BTreeSet<(usize, usize)>,
    pub outline: Option<Outline>,
    pub warnings: Vec<String>,
    /// The `embedded` keys whose pools kept a store with other settings.
    unresized: Vec<String>,
    buffer_memory: usize,
    links: usize,
}

impl Generation {
    /// Builds the pools and proves the script by running it once on this thread.
    pub fn build(
        state: Arc<ProxyState>,
        config: Arc<Config>,
        previous: Option<&Self>,
        discovered: &Discovered,
        backing: Backing,
    ) -> Result<Arc<Self>, String> {
        let mut builder =
            PoolBuilder::new(state.host.clone(), previous, backing, config.resolver.clone());
        let (mut pools, mut warnings) = (Vec::new(), config.warnings.clone());
        for pool in &config.pools {
            let place = |cause: &str| config.document.error(&format!("pools.{}", pool.name), cause);
            let found = discovered.get(&pool.name).map_or(&[][..], Vec::as_slice);
            let pool = builder.pool(pool, found).map_err(|cause| place(&cause))?;
            let of_placement = pool.layout.placement.iter().flat_map(|it| it.warnings());
            warnings.extend(of_placement.map(|warning| place(warning.as_ref())));
            pools.push(pool);
        }
        let mut generation = Self {
            number: previous.map_or(1, |previous| previous.number + 1),
            state,
            config,
            pools,
            links: builder.links(),
            aliased: builder.is_aliased(),
            servers: builder.servers.into_values().collect(),
            panels: Vec::new(),
            peers: Vec::new(),
            partners: BTreeSet::new(),
            outline: None,
            warnings,
            unresized: builder.unresized,
            buffer_memory: 0,
        };
        let routes = generation.compile(&WorkerState::new(generation.state.clone()))?.0;
        generation.outline = routes.outline();
        if backing == Backing::Real {
            let joined = routes.joined_pools();
            let are_joined = |one: &str, other: &str| joined.contains(&(one, other));
            generation.panels = Panel::all(&generation.pools, are_joined);
            generation.peers = Peers::all(&generation.pools, are_joined);
        }
        for stand_in in refill::stand_ins(&routes, &generation.pools) {
            generation.pools[stand_in].refill = None;
        }
        generation.partners = refill::partners(&routes, &generation.pools);
        generation.warnings.extend(routes.warnings());
        generation.buffer_memory = buffer_memory(&generation.config, routes.all.max_value)?;
        Ok(Arc::new(generation))
    }

    /// One to look at, which no proxy serves.
    pub fn offline(config: Arc<Config>) -> Result<Arc<Self>, String> {
        Self::build(ProxyState::new(Host::real()), config, None, &Discovered::new(), Backing::Real)
    }

    /// Applies what is shared with the generation before it.
    pub fn commit(&self, previous: Option<&Self>) {
        buffer::set_limit(self.buffer_memory);
        self.state.host.mask_keys(&self.config.mask_keys);
        self.servers.iter().for_each(|(health, policy)| health.set_policy(policy.clone()));
        for old in previous.iter().flat_map(|previous| &previous.pools) {
            if self
                .pool(&old.name)
                .is_none_or(|new| new.layout.fingerprint != old.layout.fingerprint)
            {
                old.layout.members.iter().for_each(|member| member.health.release_stand_ins());
            }
        }
    }

    /// Its settings that are not in effect in a process that started with `first`.
    pub fn needs_restart(&self, first: &Config) -> Vec<String> {
        [first.needs_restart(&self.config), self.unresized.clone()].concat()
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    pub fn stores(&self) -> impl Iterator<Item = (&str, &Arc<Store>)> {
        self.pools.iter().filter_map(|pool| Some((pool.name.as_str(), pool.store.as_ref()?)))
    }

    /// Whether some pool's `warm_for` has run out, so that it should be built again without it.
    pub fn has_warmed(&self, now: Time) -> bool {
        let has_warmed =
            |pool: &Pool| pool.formers.iter().any(|it| it.is_over(pool.layouts.as_deref(), now));
        self.pools.iter().any(has_warmed)
    }
}

/// The budget must hold the largest value twice over, or that value could never pass.
fn buffer_memory(config: &Config, chunked: usize) -> Result<usize, String> {
    let needed = LEAST_BUFFER_MEMORY.max(2 * config.max_value.max(chunked));
    match config.buffer_memory {
        None => Ok(needed.max(DEFAULT_BUFFER_MEMORY)),
        Some(given) if given >= needed => Ok(given),
        Some(_) => Err(config.document.error(
            "buffer_memory",
            format!(
                "must be at least {}MiB: 8MiB, and twice the largest value",
                needed.div_ceil(MIB)
            ),
        )),
    }
}
