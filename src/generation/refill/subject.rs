//! A pool as one patrol saw it: where its keys belong, and where else they may be.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Time;
use crate::generation::Generation;
use crate::pool::refill::{Records, Refill};
use crate::pool::{Layout, Member, Pool, ServerId};
use crate::protocol::Key;
use crate::route::WorkerState;

/// Seconds that a record outlives its last reading, in a pool whose records are read only while
/// keys move. An old one must not vouch for a later move to the same layout.
const SHORT_LIFE: i32 = 60;
/// Proxies that wait for each other switch within this time of one another.
const SETTLE: Duration = Duration::from_secs(1);

/// A layout whose servers may have items that belong in the subject.
pub struct Source {
    pub layout: Arc<Layout>,
    /// Its pool's place in the generation.
    pub pool: usize,
}

pub struct Subject {
    /// The pool's place in the generation.
    pub index: usize,
    pub refill: Refill,
    pub home: Arc<Layout>,
    /// The layouts that it is warmed from, then its own if it has replicas, then its partners'.
    pub sources: Vec<Source>,
    /// How many of those it is warmed from.
    pub formers: usize,
    /// No proxy with traffic has another home, so what is moved now stays moved.
    pub is_settled: bool,
    /// One for each server of the home.
    pub records: BTreeMap<ServerId, Records>,
    /// The id in each of those records, once the patrol has found it.
    ids: RefCell<BTreeMap<ServerId, u64>>,
}

/// The layout that the pool's requests go by.
fn home(pool: &Pool) -> Arc<Layout> {
    pool.layouts.as_ref().and_then(|it| it.view()).map_or_else(|| pool.layout.clone(), |it| it.home)
}

/// The servers that hold the key's copies.
pub fn homes<'a>(layout: &'a Layout, key: &Key) -> impl Iterator<Item = &'a Member> + use<'a> {
    let ranked = layout.placement.as_ref().map(|it| it.ranked(key, key.hash()));
    let count = ranked.as_ref().map_or(0, |it| it.len());
    (0..count).filter_map(move |rank| layout.members.get(usize::from(ranked.as_ref()?[rank])))
}

pub fn is_home(layout: &Layout, key: &Key, server: ServerId) -> bool {
    homes(layout, key).any(|it| it.health.id == server)
}

impl Subject {
    pub fn of(generation: &Generation, index: usize, now: Time) -> Option<Self> {
        let pool = &generation.pools[index];
        let (refill, home) = (pool.refill?, home(pool));
        let view = pool.layouts.as_ref().and_then(|it| it.view());
        let others = view.iter().flat_map(|it| &it.others).filter(|it| it.fills);
        let mut sources =
            Vec::from_iter(others.map(|it| Source { layout: it.layout.clone(), pool: index }));
        let formers = sources.len();
        if pool.replicas > 1 {
            sources.push(Source { layout: home.clone(), pool: index });
        }
        let partners = generation.partners.iter().filter(|it| it.0 == index);
        sources.extend(
            partners.map(|&(_, pool)| Source { layout: self::home(&generation.pools[pool]), pool }),
        );
        let is_settled = pool.layouts.as_ref().is_none_or(|it| {
            it.is_cleared(now) && it.settled().is_some_and(|since| now >= since + SETTLE)
        });
        let is_settled = is_settled && now >= refill.moves_from;
        let (records, ids) = Default::default();
        Some(Self { index, refill, home, sources, formers, is_settled, records, ids })
    }

    pub fn connect(mut self, worker: &WorkerState) -> Rc<Self> {
        let records =
            self.home.members.iter().map(|it| (it.health.id, self.records_on(it, worker)));
        self.records = records.collect();
        Rc::new(self)
    }

    pub fn records_on(&self, member: &Member, worker: &WorkerState) -> Records {
        let life = if self.has_copies() { 0 } else { SHORT_LIFE };
        Records { server: worker.servers.borrow_mut().get(member), pool: self.refill.pool, life }
    }

    pub fn is_moving(&self) -> bool {
        self.formers > 0
    }

    pub fn has_copies(&self) -> bool {
        self.sources.len() > self.formers
    }

    /// Every server of every source, once.
    pub fn source_servers(&self) -> BTreeMap<ServerId, &Member> {
        let members = self.sources.iter().flat_map(|it| &it.layout.members);
        members.map(|it| (it.health.id, it)).collect()
    }

    /// How many sources a refill can do without, since every key on them is on another too.
    pub fn spare_sources(&self, was_empty: impl Fn(&Layout) -> bool) -> usize {
        // The home has nothing to give that the layouts before it lack.
        let layouts = if self.is_moving() { &self.sources[..self.formers] } else { &self.sources };
        let spare = |it: &Source| {
            it.layout.description.replicas.saturating_sub(1 + usize::from(was_empty(&it.layout)))
        };
        layouts.iter().map(spare).min().unwrap_or(0)
    }

    /// Whether requests still go by these layouts. If not, a source may no longer be invalidated.
    pub fn is_current(&self, generation: &Generation, now: Time) -> bool {
        let layouts = |it: &Self| {
            Vec::from_iter(it.sources.iter().map(|it| it.layout.id).chain([it.home.id]))
        };
        Self::of(generation, self.index, now).is_some_and(|it| layouts(&it) == layouts(self))
    }

    pub fn note_id(&self, server: ServerId, id: u64) {
        self.ids.borrow_mut().insert(server, id);
    }

    pub fn ids(&self) -> BTreeMap<ServerId, u64> {
        self.ids.borrow().clone()
    }
}
