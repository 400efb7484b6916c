//! Reads every server's record, begins and ends refills, and says whether a restart is safe.
//!
//! Every proxy does this for itself. They agree because each change of a record is made with `cas`.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Term;
use super::job::Job;
use super::subject::Subject;
use crate::clock::Time;
use crate::pool::refill::{Fetched, PoolId, Progress, Record, Remark, Stage, Stock};
use crate::pool::{Health, Layout, Pool, ServerId};

/// Some misses wait for a patrol, so it does not wait long for a server.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long a refill waits for sources that are down, or fills on reads from those that are unlisted.
pub const LONGEST_WAIT: Duration = Duration::from_secs(600);
const UNBEGUN: Progress =
    Progress { stage: Stage::Waiting, percent: 0, items: 0, seconds_left: None };

#[derive(Default)]
pub struct Found {
    pub jobs: Vec<Job>,
    /// Keys are to move once other proxies have taken up the layout.
    pub waits: bool,
}

/// A pool, and what its servers answered.
struct Sighting {
    subject: Rc<Subject>,
    fetched: BTreeMap<ServerId, Fetched>,
}

/// Whether the record is for another layout than the one that keys are moving to.
fn is_outdated(subject: &Subject, record: &Record) -> bool {
    subject.is_moving() && record.layout != subject.home.id.0
}

impl Term {
    /// `changed` are the pools whose layouts a reload has just changed.
    pub(super) async fn patrol(&self, changed: &[PoolId]) -> Found {
        let (refills, began) = (&self.host().refills, self.host().clock.now());
        let pools = &self.generation.pools;
        let sightings = join_all((0..pools.len()).map(|it| self.sight(it, changed, began))).await;
        let sightings = Vec::from_iter(sightings.into_iter().flatten());
        let (mut found, mut remarks, mut moved) = (Found::default(), Vec::new(), BTreeMap::new());
        let mut open = BTreeSet::new();
        for Sighting { subject, fetched } in &sightings {
            let pool = &pools[subject.index];
            let is_ready = subject.source_servers().values().all(|it| !it.health.is_behind());
            let flushed = refills.take_flushed(|it| {
                is_ready && matches!(fetched.get(&it), Some(Fetched::Item { .. }))
            });
            let tended = fetched.iter().map(async |(server, fetched)| {
                let tend =
                    self.tend(subject, *server, fetched, flushed.contains(server), &sightings);
                (*server, timeout(PATIENCE, tend).await.unwrap_or(Fetched::Silent))
            });
            let (mut targets, mut is_whole, mut lock) = (BTreeMap::new(), true, None);
            for (server, fetched) in join_all(tended).await {
                let stock = stock(subject, &fetched);
                self.announce(subject, server, stock, &fetched);
                refills.show(subject.refill.pool, server, stock, began);
                let address = &subject.records[&server].server.health.address;
                let trouble = trouble(stock, &fetched);
                remarks.extend(trouble.map(|it| objection(pool, format!("{address} {it}"))));
                is_whole &= stock == Stock::Whole && fetched.record().is_some();
                found.waits |= stock == Stock::Filling(UNBEGUN) && !subject.is_settled;
                let Some(record) = fetched.record() else { continue };
                subject.note_id(server, record.id);
                open.insert(record.id);
                lock.get_or_insert_with(|| subject.records[&server].clone());
                if matches!(stock, Stock::Filling(it) if it.stage == Stage::Copying) {
                    targets.insert(server, record.clone());
                }
            }
            if let Some(lock) = lock.filter(|_| !targets.is_empty()) {
                found.jobs.push(Job { subject: subject.clone(), lock, targets });
            }
            if subject.is_moving() && !subject.is_settled {
                found.waits = true;
                remarks.push(objection(pool, "proxies are taking up a new layout".into()));
            } else if subject.is_moving() && is_whole {
                moved.insert(subject.refill.pool, subject.home.id);
            } else if subject.is_moving() {
                let _ = timeout(PATIENCE, self.strike_leavers(subject)).await;
            }
        }
        self.refiller.stuck.borrow_mut().retain(|id, _| open.contains(id));
        self.refiller.failing.borrow_mut().retain(|(id, _), _| open.contains(id));
        self.subjects.replace(sightings.into_iter().map(|it| it.subject).collect());
        remarks.extend((0..pools.len()).flat_map(|it| self.judge(it)));
        let undrained = Vec::from_iter(pools.iter().filter(|it| !refills.is_drained(it)));
        refills.conclude(began, moved, remarks);
        for pool in undrained.into_iter().filter(|it| refills.is_drained(it)) {
            for server in pool.draining.iter().map(|it| &it.health.address) {
                tracing::info!(pool = pool.name, server, "drained; it can be switched off");
            }
        }
        found
    }

    async fn sight(&self, index: usize, changed: &[PoolId], began: Time) -> Option<Sighting> {
        let (pool, host) = (&self.generation.pools[index], self.host());
        let layouts = pool.layouts.as_ref().filter(|_| pool.refill.is_some());
        if let Some(layouts) =
            layouts.filter(|it| !pool.warm_for.is_zero() && !it.is_cleared(began))
        {
            let _ = timeout(PATIENCE, layouts.await_clearance(began)).await;
        }
        let subject = Subject::of(&self.generation, index, host.clock.now())?;
        if subject.sources.is_empty() && !changed.contains(&subject.refill.pool) {
            if subject
                .home
                .members
                .iter()
                .any(|it| host.refills.progress(pool, it.health.id).is_some())
            {
                tracing::warn!(pool = pool.name, "`warm_for` has ended before all keys had moved");
            }
            return None;
        }
        let subject = subject.connect(&self.refiller.worker);
        let fetches = subject.records.iter().map(async |(server, records)| {
            let fetched = timeout(PATIENCE, records.fetch()).await.unwrap_or(Fetched::Silent);
            // At once, so that a miss on this server does not wait for a slower one.
            let was_filling = host.refills.progress(pool, *server).is_some();
            if !was_filling
                && fetched.record().is_some()
                && stock(&subject, &fetched) == Stock::Whole
            {
                host.refills.show(subject.refill.pool, *server, Stock::Whole, began);
            }
            (*server, fetched)
        });
        let fetched = join_all(fetches).await.into_iter().collect();
        Some(Sighting { subject, fetched })
    }

    /// Writes the record that the server should have, and returns the one that it then has.
    async fn tend(
        &self,
        subject: &Subject,
        server: ServerId,
        fetched: &Fetched,
        was_flushed: bool,
        all: &[Sighting],
    ) -> Fetched {
        let Fetched::Item { record, token } = fetched else { return fetched.clone() };
        let (records, home) = (&subject.records[&server], subject.home.id.0);
        let moves = subject.is_moving() && subject.is_settled;
        // Until it has settled, the move is still to come.
        let layout = if subject.is_moving() && !moves { 0 } else { home };
        let whole = || Record { id: self.host().random().u64(..), layout, ..Record::default() };
        let begun = |had| {
            let sources = subject.source_servers().into_keys().filter(|it| *it != server);
            let left = Vec::from_iter(sources.map(|it| it.0));
            Record { had, sources: left.len(), left, ..whole() }
        };
        let next = match record {
            _ if was_flushed && subject.has_copies() => begun(0),
            Some(record) if moves && is_outdated(subject, record) => {
                begun(if record.is_whole() { record.layout } else { 0 })
            }
            // Keys have moved without it, so it no longer vouches for that layout.
            Some(record) if !subject.is_moving() && ![0, home].contains(&record.layout) => {
                Record { layout: 0, had: 0, ..record.clone() }
            }
            Some(record) => self.advanced(subject, server, record),
            None if moves => begun(0),
            None if !subject.has_copies() => return fetched.clone(),
            None => match has_restarted(subject, server, all).await {
                Some(true) => begun(0),
                Some(false) => whole(),
                None => return Fetched::Silent,
            },
        };
        if Some(&next) != record.as_ref() {
            records.swap(*token, &next).await;
            return records.fetch().await;
        }
        fetched.clone()
    }

    /// A server that has left gets no more keys, so its record would not hold if it came back.
    async fn strike_leavers(&self, subject: &Subject) {
        let formers = subject.sources[..subject.formers].iter().flat_map(|it| &it.layout.members);
        let leavers = formers.filter(|it| !subject.records.contains_key(&it.health.id));
        let leavers = BTreeMap::from_iter(leavers.map(|it| (it.health.id, it)));
        let strikes = leavers
            .into_values()
            .filter(|it| it.health.is_up())
            .map(async |member| subject.records_on(member, &self.refiller.worker).remove().await);
        join_all(strikes).await;
    }

    /// The record, less the sources that are no longer waited for.
    fn advanced(&self, subject: &Subject, server: ServerId, record: &Record) -> Record {
        if record.is_whole() || stage(subject, record) == Stage::Copying {
            self.refiller.stuck.borrow_mut().remove(&record.id);
            return record.clone();
        }
        let (now, sources) = (self.host().clock.now(), subject.source_servers());
        let since = *self.refiller.stuck.borrow_mut().entry(record.id).or_insert(now);
        let was_empty =
            |it: &Layout| record.had == 0 && it.members.iter().any(|it| it.health.id == server);
        let has_enough = record.left.len() <= subject.spare_sources(was_empty);
        // This proxy may only be late to hear of a source, so it gives the others time.
        let has_any = record.left.iter().any(|it| sources.contains_key(&ServerId(*it)));
        if !has_enough && now < since + if has_any { LONGEST_WAIT } else { 4 * PATIENCE } {
            return record.clone();
        } else if !has_enough {
            tracing::warn!(
                pool = self.generation.pools[subject.index].name,
                server = subject.records[&server].server.health.address,
                sources = record.left.len(),
                "the refill ends without some sources: they are down, cannot be listed, or have left"
            );
        }
        Record { left: Vec::new(), unlisted: Vec::new(), ..record.clone() }
    }

    /// Logs what has changed since the patrol before.
    fn announce(&self, subject: &Subject, id: ServerId, stock: Stock, fetched: &Fetched) {
        let own = &self.generation.pools[subject.index];
        let (pool, server) = (&own.name, &subject.records[&id].server.health.address);
        match (self.host().refills.progress(own, id), stock, fetched) {
            (None, Stock::Filling(_), _) => {
                tracing::info!(pool, server, "server is being refilled")
            }
            (Some(_), Stock::Whole, Fetched::Item { record: Some(record), .. }) => {
                tracing::info!(pool, server, items = record.items, "server is refilled")
            }
            (.., Fetched::Unfit) if self.refiller.told.borrow_mut().insert(id) => tracing::warn!(
                pool,
                server,
                "this server lacks `gats` or CAS, or refuses the fleet's keys, so it is not refilled"
            ),
            _ => {}
        }
    }

    /// What the records do not show.
    fn judge(&self, index: usize) -> Vec<Remark> {
        let (pool, subjects) = (&self.generation.pools[index], self.subjects.borrow());
        let settings = &self.generation.config.pools[index].settings;
        let warning = |text: &str| vec![Remark { objects: false, ..objection(pool, text.into()) }];
        if pool.store.is_some() {
            return Vec::new();
        } else if pool.replicas > 1 && pool.refill.is_none() {
            return match settings.refill && settings.share_missed_writes {
                true => warning("it is a stand-in, which is not refilled"),
                false => vec![objection(pool, "it is not refilled, so nothing can tell".into())],
            };
        } else if !subjects.iter().any(|it| it.index == index && it.has_copies()) {
            return warning("it has one copy of each key, so a restart loses that server's keys");
        }
        let hinted = self.host().refills.hinted_servers();
        let lacks_writes = |it: &&Arc<Health>| {
            it.is_behind()
                || hinted.contains(&Some(it.id))
                || self.mending.borrow().contains(&it.id)
        };
        let behind = pool.layout.members.iter().map(|it| &it.health).filter(lacks_writes);
        behind
            .map(|it| objection(pool, format!("{} lacks writes that it missed", it.address)))
            .collect()
    }
}

fn objection(pool: &Pool, text: String) -> Remark {
    Remark { pool: pool.name.clone(), text, objects: true }
}

/// For a server without a record. `None` if that cannot be told yet.
async fn has_restarted(subject: &Subject, server: ServerId, all: &[Sighting]) -> Option<bool> {
    let is_source = |it: &&Sighting| subject.sources.iter().any(|own| own.pool == it.subject.index);
    let peers =
        all.iter().filter(is_source).flat_map(|it| &it.fetched).filter(|it| *it.0 != server);
    let peers = Vec::from_iter(peers.map(|it| it.1));
    if peers.iter().any(|it| it.record().is_some()) {
        return Some(!subject.records[&server].has_dropped_items().await?);
    }
    // No proxy has been here before, or all have been flushed.
    (peers.is_empty() || peers.iter().any(|it| !matches!(it, Fetched::Silent))).then_some(false)
}

fn stage(subject: &Subject, record: &Record) -> Stage {
    let sources = subject.source_servers();
    match record.listable().any(|it| sources.get(&it).is_some_and(|it| it.health.is_up())) {
        true => Stage::Copying,
        false if record.unlisted.is_empty() => Stage::Waiting,
        false => Stage::OnReads,
    }
}

fn stock(subject: &Subject, fetched: &Fetched) -> Stock {
    match (fetched, fetched.record()) {
        (Fetched::Silent, _) => Stock::Unknown,
        (_, Some(record)) if !record.is_whole() => {
            let Record { percent, items, seconds_left, .. } = *record;
            let stage = stage(subject, record);
            let seconds_left = seconds_left.filter(|_| stage == Stage::Copying);
            Stock::Filling(Progress { stage, percent, items, seconds_left })
        }
        (_, Some(record)) if is_outdated(subject, record) => Stock::Filling(UNBEGUN),
        (Fetched::Item { .. }, None) if subject.is_moving() => Stock::Filling(UNBEGUN),
        // It has not taken the record.
        (Fetched::Item { .. }, None) if subject.has_copies() => Stock::Unknown,
        _ => Stock::Whole,
    }
}

/// Why the server makes a restart unsafe, if it does.
fn trouble(stock: Stock, fetched: &Fetched) -> Option<String> {
    Some(match stock {
        Stock::Whole if matches!(fetched, Fetched::Unfit) => "cannot be refilled".into(),
        Stock::Whole => return None,
        Stock::Unknown => "is down, or does not answer".into(),
        Stock::Filling(Progress { stage: Stage::Copying, percent, seconds_left, .. }) => {
            let left = seconds_left.map(|it| format!(", {it} s left")).unwrap_or_default();
            format!("is being refilled: {percent}%{left}")
        }
        Stock::Filling(it) if it.stage == Stage::OnReads => "is refilled only on reads".into(),
        Stock::Filling(_) => "waits to be refilled".into(),
    })
}
