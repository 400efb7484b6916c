//! `/status`: the process, its routes and its pools as JSON. The status page is drawn from this.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::history::Past;
use super::refill;
use super::sightings::Sightings;
use crate::buffer;
use crate::clock::Time;
use crate::generation::Proxy;
use crate::meter::{Counter, Meter, Outcome, Reading, Traffic};
use crate::pool::fleet::Phase;
use crate::pool::{Host, Member, Pool};
use crate::route::Outline;

const MOST_HOT_KEYS: usize = 10;

pub fn of(proxy: &Proxy, past: &Past) -> Value {
    let (generation, reloads) = (proxy.current.load_full(), proxy.reloads.lock().clone());
    let meters = &proxy.host.meters;
    let (traffic, readings) = (Traffic::read(meters), meters.pools.sum(Meter::add_to));
    let nodes = meters.nodes.sum(Counter::add_to);
    let listeners = generation.config.listeners.iter();
    let listeners =
        listeners.map(|it| json!({ "name": &*it.name, "address": it.address.to_string(), "pool": it.pool.as_deref() }));
    let (replies, now) = (meters.servers.sum(Meter::add_to), proxy.host.clock.now());
    let servers = Servers { replies, sightings: &past.servers, now };
    let pools = generation.pools.iter().map(|it| pool(it, &readings, &servers));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "ready": proxy.ready.load(Relaxed),
        "uptime_seconds": proxy.host.clock.uptime().as_secs_f64(),
        "threads": proxy.threads,
        "zone": generation.config.zone,
        "config": {
            "generation": generation.number,
            "loaded_at": reloads.loaded_at,
            "error": reloads.error,
            "needs_restart": reloads.needs_restart,
            "warnings": generation.warnings,
        },
        "listeners": Vec::from_iter(listeners),
        "connections": traffic.open,
        "buffer_bytes": buffer::used(),
        "buffer_limit_bytes": buffer::limit(),
        "routes": generation.outline.as_ref().map(|root| route(root, None, &nodes)),
        "pools": Vec::from_iter(pools),
        "fleet": fleet(&proxy.host),
        "hot_keys": generation.config.hot_keys.then(|| hot_keys(&proxy.host)),
        "keys_masked": meters.mask.is_on(),
        "history": past.points,
    })
}

/// `branch_requests` are those down the branch that leads here, if its route counts them.
fn route(outline: &Outline, branch_requests: Option<u64>, nodes: &BTreeMap<String, u64>) -> Value {
    let children = outline.children.iter().enumerate().map(|(index, child)| {
        route(child, nodes.get(&format!("{}.{index}", outline.id)).copied(), nodes)
    });
    json!({
        "id": outline.id,
        "branch": outline.branch,
        "route": outline.route,
        "requests": nodes.get(&outline.id).copied().unwrap_or_default(),
        "branch_requests": branch_requests,
        "children": Vec::from_iter(children),
    })
}

/// What has been counted and seen of the servers.
struct Servers<'a> {
    replies: BTreeMap<String, Reading>,
    sightings: &'a Sightings,
    now: Time,
}

fn pool(pool: &Pool, readings: &BTreeMap<String, Reading>, servers: &Servers<'_>) -> Value {
    let curve = pool.predict(readings, servers.now).into_iter().filter_map(|it| {
        Some(json!({
            "memory_bytes": it.memory_bytes,
            "hit_ratio": it.hit_ratio?,
            "actual_hit_ratio": it.actual_hit_ratio,
        }))
    });
    let counts = readings.get(&pool.name).map(|it| it.outcomes).unwrap_or_default();
    let requests =
        BTreeMap::from_iter(Outcome::ALL.into_iter().map(|(_, result)| result).zip(counts));
    let store = pool.store.as_ref().map(|store| {
        let stats = store.stats();
        json!({
            "items": stats.curr_items,
            "bytes": stats.bytes,
            "limit_bytes": store.settings().memory,
            "evictions": stats.evictions,
            "disk": stats.disk.map(|disk| json!({
                "up": disk.is_up,
                "items": disk.items,
                "bytes": disk.bytes,
                "limit_bytes": store.settings().dir.as_ref().and_then(|dir| dir.disk),
            })),
        })
    });
    let view = pool.layouts.as_ref().and_then(|it| it.view());
    let home = match view.as_ref().map(|it| it.phase) {
        None | Some(Phase::Own) => "own",
        Some(Phase::Waiting) => "waiting",
        Some(Phase::Borrowed) => "borrowed",
    };
    let members = pool.layout.members.iter().chain(&pool.draining);
    json!({
        "name": pool.name,
        "home": home,
        "other_layouts": view.map_or(pool.formers.len(), |it| it.others.len()),
        "replicas": pool.replicas,
        "warming": !pool.formers.is_empty(),
        "requests": requests,
        "servers": Vec::from_iter(members.map(|it| server(pool, it, servers))),
        "store": store,
        "curve": Vec::from_iter(curve),
    })
}

fn server(
    pool: &Pool,
    member: &Member,
    Servers { replies, sightings, now }: &Servers<'_>,
) -> Value {
    let health = &member.health;
    let seen = sightings.of(health, *now);
    let ago = |then: Option<Time>| then.map(|then| now.micros_since(then) as f64 / 1e6);
    let count = |outcome| replies.get(&health.address).map_or(0, |it| it.count(outcome));
    json!({
        "address": health.address,
        "name": member.name,
        "zone": member.zone,
        "up": health.is_up(),
        "slow": health.is_slow(),
        "state": seen.state(member, *now),
        "answered_seconds_ago": ago(seen.answered.at),
        "requests": health.counts.requests.load(Relaxed),
        "errors": health.counts.errors.load(Relaxed) + count(Outcome::Error),
        "error_replies": count(Outcome::Error),
        "hits": count(Outcome::Hit),
        "misses": count(Outcome::Miss),
        "recent": health.recent(),
        "refill": refill::progress(pool, member),
        "drain": refill::drain(pool, member),
        "owed_keys": health.owed(),
        "forgotten_writes": health.counts.forgotten.load(Relaxed),
        "forgotten_seconds_ago": ago(seen.forgotten.at),
    })
}

fn fleet(host: &Host) -> Value {
    let (mut notices, spells) = {
        let report = host.fleet.report.lock();
        (Vec::from_iter(report.notices.clone()), report.recent.clone())
    };
    let now = host.clock.now();
    let ago = |then: Time| now.micros_since(then) as f64 / 1e6;
    notices.sort_by_key(|(_, seen)| seen.0);
    let notices = notices.into_iter().filter_map(|(server, seen)| {
        Some(json!({ "server": host.directory.find(server)?.address, "age_seconds": ago(seen) }))
    });
    let lapses = spells.iter().rev().map(|spell| {
        json!({
            "server": spell.server,
            "reason": spell.lapse.name(),
            "meaning": spell.lapse.meaning(),
            "count": spell.count,
            "first_seconds_ago": ago(spell.first),
            "last_seconds_ago": ago(spell.last),
        })
    });
    json!({ "notices": Vec::from_iter(notices), "lapses": Vec::from_iter(lapses) })
}

fn hot_keys(host: &Host) -> Vec<Value> {
    let hottest = host.meters.hot_keys.hottest(MOST_HOT_KEYS, host.clock.now()).into_iter();
    hottest
        .map(|hot| {
            json!({
                "key": host.meters.mask.show(&hot.key),
                "masked": host.meters.mask.hides(&hot.key),
                "listener": hot.listener.as_deref(),
                "requests_per_second": hot.requests_per_second,
            })
        })
        .collect()
}
