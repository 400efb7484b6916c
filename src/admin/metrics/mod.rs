//! `/metrics`: every series, with its help. Labels come from the config, never from keys.

mod curve;
mod exposition;
mod process;
mod refill;
mod store;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;

use self::exposition::Exposition;
use crate::buffer;
use crate::generation::{Generation, Proxy};
use crate::meter::{Counter, Event, Meter, Meters, Outcome, Reading, Traffic};
use crate::pool::fleet::Lapse;
use crate::pool::{Health, Host, Pool};
use crate::protocol::Command;

pub fn render(proxy: &Proxy) -> String {
    let (mut out, generation) = (Exposition::new(), proxy.current.load_full());
    let meters = &proxy.host.meters;
    clients(&out, meters);
    routes(&mut out, meters);
    pools(&mut out, meters, &generation);
    servers(&out, &generation);
    replies(&mut out, meters, &generation);
    fleet(&out, &proxy.host);
    generation.pools.iter().for_each(|it| refill::report(&out, it, &proxy.host.refills));
    generation.stores().for_each(|(pool, it)| store::report(&out, pool, it));
    events(&out, meters);
    config(&out, proxy, &generation);
    process::report(&mut out, &proxy.host.clock);
    out.finish()
}

fn clients(out: &Exposition, meters: &Meters) {
    let traffic = Traffic::read(meters);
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
        "Memory that all that is in flight holds.",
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

fn routes(out: &mut Exposition, meters: &Meters) {
    let mut fold = meters.fold.lock();
    let mut readings = meters.routes.sum(Meter::add_to);
    // A script may have thousands of prefixes, most of them idle.
    readings.retain(|_, reading| reading.outcomes.iter().any(|&count| count > 0));
    let (readings, folded) = fold.apply(readings);
    out.gauge(
        "shuntly_routes_folded",
        &[],
        folded as u64,
        "Routes that have no series of their own, and are summed as (other routes).",
    );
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

fn pools(out: &mut Exposition, meters: &Meters, generation: &Generation) {
    let mut readings = meters.pools.sum(Meter::add_to);
    readings.retain(|name, _| generation.pool(name).is_some());
    let now = generation.state.host.clock.now();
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
        curve::report(out, &pool.name, &pool.predict(&readings, now));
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
        "shuntly_server_slow",
        &[server],
        health.is_slow().into(),
        "1 while the server is much slower than its peers.",
    );
    out.gauge(
        "shuntly_server_owed_keys",
        &[server],
        health.owed() as u64,
        "Keys in the missed-write log.",
    );
    server_counters(out, health);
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

fn server_counters(out: &Exposition, health: &Health) {
    let (server, counts) = (("server", health.address.as_str()), &health.counts);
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
}

fn replies(out: &mut Exposition, meters: &Meters, generation: &Generation) {
    let mut all = meters.servers.sum(Meter::add_to);
    let current = generation.servers.iter().filter_map(|(it, _)| all.remove_entry(&it.address));
    let readings = BTreeMap::from_iter(current);
    for (name, outcome, help) in [
        ("shuntly_server_hits_total", Outcome::Hit, "Reads that found their item on the server."),
        ("shuntly_server_misses_total", Outcome::Miss, "Reads that did not find it there."),
        ("shuntly_server_error_replies_total", Outcome::Error, "Its SERVER_ERROR replies."),
    ] {
        for (server, reading) in &readings {
            out.counter(name, &[("server", server)], reading.count(outcome), help);
        }
    }
    out.histograms(
        "shuntly_server_latency_seconds",
        "server",
        &readings,
        "Time from queueing a request for the server to reading its reply.",
    );
}

fn fleet(out: &Exposition, host: &Host) {
    let (report, now) = (host.fleet.report.lock().clone(), host.clock.now());
    out.gauge(
        "shuntly_fleet_open_notices",
        &[],
        report.notices.len() as u64,
        "Servers that have an open notice on a witness.",
    );
    let ages = report.notices.values().map(|seen| now.micros_since(*seen) / 1_000_000);
    out.gauge(
        "shuntly_fleet_oldest_notice_seconds",
        &[],
        ages.max().unwrap_or(0),
        "Time since this proxy first saw the oldest of them.",
    );
    for (lapse, count) in Lapse::ALL.into_iter().zip(report.lapses) {
        out.counter(
            "shuntly_fleet_lapses_total",
            &[("reason", lapse.name())],
            count,
            "Moments after which some proxy may serve a stale value.",
        );
    }
}

fn events(out: &Exposition, meters: &Meters) {
    for &(event, name, help) in Event::ALL {
        out.counter(name, &[], meters.total(event), help);
    }
    for (name, total) in meters.scripted.sum(Counter::add_to) {
        out.counter(
            "shuntly_script_events_total",
            &[("name", name.as_str())],
            total,
            "The route script's own counters.",
        );
    }
}

fn config(out: &Exposition, proxy: &Proxy, generation: &Generation) {
    let reloads = proxy.reloads.lock().clone();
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
