//! `/metrics`: every series, with its help. Labels come from the config, never from keys.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;

use super::exposition::Exposition;
use super::process;
use crate::buffer;
use crate::generation::{Generation, Live};
use crate::meter::{Event, Meter, Outcome, POOLS, ROUTES, Reading, SCRIPTED, Traffic};
use crate::pool::{Health, Pool};
use crate::protocol::Command;
use crate::store::{Stats, Store};

pub fn render(live: &Live) -> String {
    let (mut out, generation) = (Exposition::new(), live.current.load_full());
    clients(&out);
    routes(&mut out);
    pools(&mut out, &generation);
    servers(&out, &generation);
    generation.stores().for_each(|(pool, it)| store(&out, pool, it));
    events(&out);
    config(&out, live, &generation);
    process::report(&mut out);
    out.finish()
}

fn clients(out: &Exposition) {
    let traffic = Traffic::read();
    for (command, counts) in Command::ALL.into_iter().zip(traffic.requests) {
        for ((outcome, result), count) in Outcome::ALL.into_iter().zip(counts) {
            if count > 0 || is_usual(command, outcome) {
                let labels = [("command", command.name()), ("result", result)];
                out.counter(
                    "shuntly_requests_total",
                    &labels,
                    count,
                    "Requests from clients, one for each key.",
                );
            }
        }
    }
    for (direction, bytes) in [("received", traffic.bytes_read), ("sent", traffic.bytes_written)] {
        out.counter(
            "shuntly_client_bytes_total",
            &[("direction", direction)],
            bytes,
            "Bytes exchanged with clients.",
        );
    }
    out.gauge("shuntly_connections", &[], traffic.open, "Open client connections.");
    out.counter("shuntly_connections_total", &[], traffic.opened, "Client connections accepted.");
    out.gauge(
        "shuntly_buffer_bytes",
        &[],
        buffer::used() as u64,
        "Memory that requests and replies hold.",
    );
    out.gauge(
        "shuntly_buffer_limit_bytes",
        &[],
        buffer::limit() as u64,
        "The buffer_memory setting.",
    );
}

/// The series that start at 0, so that `rate` sees their first request.
fn is_usual(command: Command, outcome: Outcome) -> bool {
    match outcome {
        Outcome::Hit | Outcome::Miss => command.retrieves(),
        Outcome::Ok => !command.retrieves(),
        Outcome::Error => true,
        Outcome::NotFound | Outcome::NotStored | Outcome::Exists => false,
    }
}

fn routes(out: &mut Exposition) {
    let mut readings = ROUTES.sum(Meter::add_to);
    // A script may have thousands of prefixes, most of them idle.
    readings.retain(|_, reading| reading.outcomes.iter().any(|&count| count > 0));
    outcomes(
        out,
        "shuntly_route_requests_total",
        "route",
        &readings,
        "Requests by the prefix that matched.",
    );
    out.histograms(
        "shuntly_route_latency_seconds",
        "route",
        &readings,
        "Time from a request to its reply.",
    );
}

fn pools(out: &mut Exposition, generation: &Generation) {
    let mut readings = POOLS.sum(Meter::add_to);
    readings.retain(|name, _| generation.pool(name).is_some());
    outcomes(
        out,
        "shuntly_pool_requests_total",
        "pool",
        &readings,
        "Requests to a pool's servers.",
    );
    out.histograms(
        "shuntly_pool_latency_seconds",
        "pool",
        &readings,
        "Time that a pool's servers took to answer.",
    );
    for pool in &generation.pools {
        for member in &pool.layout.members {
            let labels = [("pool", pool.name.as_str()), ("server", member.health.address.as_str())];
            out.gauge("shuntly_pool_member", &labels, 1, "1 for each server of each pool.");
        }
    }
}

fn outcomes(
    out: &Exposition,
    name: &'static str,
    label: &'static str,
    readings: &BTreeMap<String, Reading>,
    help: &'static str,
) {
    for (value, reading) in readings {
        for ((_, result), count) in Outcome::ALL.into_iter().zip(reading.outcomes) {
            out.counter(name, &[(label, value.as_str()), ("result", result)], count, help);
        }
    }
}

fn servers(out: &Exposition, generation: &Generation) {
    let members = generation.pools.iter().flat_map(Pool::all_members);
    let zones = members.filter_map(|it| Some((it.health.address.as_str(), it.zone.as_deref()?)));
    let zones: HashMap<_, _> = zones.collect();
    for (health, _) in &generation.servers {
        server(out, health, zones.get(health.address.as_str()).copied().unwrap_or_default());
    }
}

fn server(out: &Exposition, health: &Health, zone: &str) {
    let (server, counts) = (("server", health.address.as_str()), &health.counts);
    out.gauge(
        "shuntly_server_up",
        &[server],
        health.is_up().into(),
        "1 while the server is in service.",
    );
    out.gauge(
        "shuntly_server_owed_keys",
        &[server],
        health.owed() as u64,
        "Keys in the missed-write log.",
    );
    for (name, count, help) in [
        ("shuntly_server_requests_total", &counts.requests, "Requests sent to the server."),
        (
            "shuntly_server_errors_total",
            &counts.errors,
            "Timeouts, failed connections and malformed replies.",
        ),
        (
            "shuntly_server_state_changes_total",
            &counts.changes,
            "Times that the server went down or up.",
        ),
        ("shuntly_server_missed_writes_total", &counts.missed, "Writes that the server missed."),
        (
            "shuntly_server_forgotten_writes_total",
            &counts.forgotten,
            "Missed writes that the full log left out.",
        ),
    ] {
        out.counter(name, &[server], count.load(Relaxed), help);
    }
    for (direction, bytes) in [("received", &counts.bytes_received), ("sent", &counts.bytes_sent)] {
        let labels = [server, ("zone", zone), ("direction", direction)];
        out.counter(
            "shuntly_server_bytes_total",
            &labels,
            bytes.load(Relaxed),
            "Bytes exchanged with the server.",
        );
    }
}

fn store(out: &Exposition, pool: &str, store: &Store) {
    let (stats, labels) = (store.stats(), [("pool", pool)]);
    for (name, value, help) in [
        ("shuntly_store_items", stats.curr_items, "Items held."),
        ("shuntly_store_bytes", stats.bytes, "Headers, keys and values of the items held."),
        (
            "shuntly_store_limit_bytes",
            store.settings().memory as u64,
            "The store's memory setting.",
        ),
        ("shuntly_store_index_bytes", stats.hash_bytes, "Memory of the index."),
        ("shuntly_store_allocated_bytes", stats.total_malloced, "Memory of all pages ever used."),
    ] {
        out.gauge(name, &labels, value, help);
    }
    for (name, total, help) in [
        ("shuntly_store_writes_total", stats.total_items, "Items stored."),
        ("shuntly_store_evictions_total", stats.evictions, "Live items removed to make room."),
        (
            "shuntly_store_unfetched_evictions_total",
            stats.evicted_unfetched,
            "Evicted items that were never read.",
        ),
        ("shuntly_store_expirations_total", stats.reclaimed, "Expired items removed."),
        (
            "shuntly_store_unfetched_expirations_total",
            stats.expired_unfetched,
            "Expired items that were never read.",
        ),
        ("shuntly_store_page_moves_total", stats.slabs_moved, "Pages that a size class gave up."),
    ] {
        out.counter(name, &labels, total, help);
    }
    classes(out, pool, &stats);
}

fn classes(out: &Exposition, pool: &str, stats: &Stats) {
    for class in &stats.classes {
        let id = class.id.to_string();
        let labels = [("pool", pool), ("class", id.as_str())];
        for (name, value, help) in [
            ("shuntly_store_class_chunk_bytes", class.chunk_size, "Size of the class's chunks."),
            ("shuntly_store_class_pages", class.total_pages, "Pages that the class holds."),
            ("shuntly_store_class_used_chunks", class.used_chunks, "Chunks in use."),
            ("shuntly_store_class_free_chunks", class.free_chunks, "Chunks not in use."),
            ("shuntly_store_class_items", class.number, "Items held."),
            (
                "shuntly_store_class_bytes",
                class.mem_requested,
                "Headers, keys and values of the items held.",
            ),
            (
                "shuntly_store_class_age_seconds",
                class.age,
                "Idle time of the items next in line for eviction.",
            ),
            (
                "shuntly_store_class_evicted_age_seconds",
                class.evicted_time,
                "Idle time of the last item evicted.",
            ),
        ] {
            out.gauge(name, &labels, value, help);
        }
        for (name, total, help) in [
            (
                "shuntly_store_class_evictions_total",
                class.evicted,
                "Live items removed to make room.",
            ),
            (
                "shuntly_store_class_ttl_evictions_total",
                class.evicted_nonzero,
                "Evicted items that had a TTL.",
            ),
            (
                "shuntly_store_class_unfetched_evictions_total",
                class.evicted_unfetched,
                "Evicted items that were never read.",
            ),
            ("shuntly_store_class_expirations_total", class.reclaimed, "Expired items removed."),
            (
                "shuntly_store_class_unfetched_expirations_total",
                class.expired_unfetched,
                "Expired items that were never read.",
            ),
        ] {
            out.counter(name, &labels, total, help);
        }
    }
}

fn events(out: &Exposition) {
    for &(event, name, help) in Event::ALL {
        out.counter(name, &[], event.total(), help);
    }
    for (name, total) in SCRIPTED.sum(|counter, sum: &mut u64| *sum += counter.get()) {
        out.counter(
            "shuntly_script_events_total",
            &[("name", name.as_str())],
            total,
            "The route script's own counters.",
        );
    }
}

fn config(out: &Exposition, live: &Live, generation: &Generation) {
    let reloads = live.reloads.lock().clone();
    for (name, value, help) in [
        (
            "shuntly_config_ok",
            u64::from(reloads.error.is_none()),
            "0 while the config on disk is refused.",
        ),
        (
            "shuntly_config_generation",
            generation.number,
            "Rises with each reload and change of members.",
        ),
        (
            "shuntly_config_loaded_timestamp_seconds",
            reloads.loaded_at as u64,
            "When the serving config was loaded.",
        ),
        (
            "shuntly_config_needs_restart",
            u64::from(!reloads.needs_restart.is_empty()),
            "1 while a changed setting is not in effect.",
        ),
    ] {
        out.gauge(name, &[], value, help);
    }
    out.gauge(
        "shuntly_build_info",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1,
        "1, with the version as a label.",
    );
}
