//! `stats` and its sub-commands, under memcached's field names.
//!
//! Commands and connections are the proxy's own. Items and memory are those of the embedded
//! pools, summed; no remote server is asked.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use crate::generation::{Generation, Proxy};
use crate::meter::{Event, Meters, Outcome, Traffic};
use crate::net::Address;
use crate::protocol::Command::*;
use crate::protocol::{Command, Reply, VERSION};
use crate::store::{Settings, Stats};

/// Sets apart the classes of stores that give one id to different chunk sizes.
const CLASS_ID_STEP: usize = 1000;

#[derive(Default)]
struct Lines(String);

impl Lines {
    fn add(&mut self, name: impl Display, value: impl Display) {
        let _ = write!(self.0, "STAT {name} {value}\r\n");
    }
}

/// Answers `stats`, given what follows that word.
pub fn answer(argument: &[u8], proxy: &Proxy) -> Reply {
    let (generation, mut lines) = (proxy.current.load_full(), Lines::default());
    let stores = || Vec::from_iter(generation.stores().map(|(_, store)| store.stats()));
    match argument.split(|&byte| byte == b' ').find(|word| !word.is_empty()).unwrap_or_default() {
        b"" => general(&mut lines, proxy, &generation, &stores()),
        b"settings" => settings(&mut lines, proxy, &generation),
        b"slabs" => slabs(&mut lines, &stores()),
        b"items" => items(&mut lines, &stores()),
        b"conns" => listeners(&mut lines, &generation),
        b"sizes" => lines.add("sizes_status", "disabled"),
        // As memcached with dumping turned off; `lru_crawler metadump` lists keys.
        b"cachedump" => {}
        b"reset" => {
            *proxy.stats_baseline.lock() =
                counters(&proxy.host.meters, &stores()).into_iter().collect();
            return Reply::text("RESET\r\n");
        }
        _ => return Reply::error("ERROR"),
    }
    Reply::text(&(lines.0 + "END\r\n"))
}

fn general(lines: &mut Lines, proxy: &Proxy, generation: &Generation, stores: &[Stats]) {
    let (clock, meters) = (&proxy.host.clock, &proxy.host.meters);
    lines.add("pid", std::process::id());
    lines.add("uptime", clock.uptime().as_secs());
    lines.add("time", clock.unix_seconds());
    lines.add("version", format_args!("{VERSION}-shuntly-{}", env!("CARGO_PKG_VERSION")));
    lines.add("pointer_size", usize::BITS);
    if let Ok(stat) = procfs::process::Process::myself().and_then(|process| process.stat()) {
        for (name, ticks) in [("rusage_user", stat.utime), ("rusage_system", stat.stime)] {
            lines
                .add(name, format_args!("{:.6}", ticks as f64 / procfs::ticks_per_second() as f64));
        }
    }
    lines.add("max_connections", generation.config.limits.max_connections);
    lines.add("curr_connections", Traffic::read(meters).open);
    lines.add("accepting_conns", u8::from(proxy.ready.load(Relaxed)));
    lines.add("threads", proxy.threads);
    lines.add("limit_maxbytes", memory(generation));
    lines.add("bytes", sum(stores, |it| it.bytes));
    lines.add("curr_items", sum(stores, |it| it.curr_items));
    lines.add("hash_bytes", sum(stores, |it| it.hash_bytes));
    if stores.iter().any(|it| it.disk.is_some()) {
        lines.add("disk_items", sum(stores, |it| it.disk.map_or(0, |disk| disk.items)));
        lines.add("disk_bytes", sum(stores, |it| it.disk.map_or(0, |disk| disk.bytes)));
    }
    let baseline = proxy.stats_baseline.lock();
    for (name, total) in counters(meters, stores) {
        lines.add(name, total.saturating_sub(baseline.get(name).copied().unwrap_or(0)));
    }
}

/// The fields that `stats reset` puts back to 0.
fn counters(meters: &Meters, stores: &[Stats]) -> Vec<(&'static str, u64)> {
    let traffic = Traffic::read(meters);
    let (found, absent) = (&[Outcome::Hit, Outcome::Ok], &[Outcome::Miss, Outcome::NotFound]);
    let those =
        |test: fn(Command) -> bool| Vec::from_iter(Command::ALL.into_iter().filter(|&it| test(it)));
    let touches = those(Command::touches);
    vec![
        ("total_connections", traffic.opened),
        ("rejected_connections", meters.total(Event::ConnectionRefused)),
        ("cmd_get", traffic.count(&[Get, Gets], &[])),
        ("cmd_set", traffic.count(&those(Command::stores), &[])),
        ("cmd_flush", meters.total(Event::Flush)),
        ("cmd_touch", traffic.count(&touches, &[])),
        ("get_hits", traffic.count(&[Get, Gets], found)),
        ("get_misses", traffic.count(&[Get, Gets], absent)),
        ("delete_hits", traffic.count(&[Delete], found)),
        ("delete_misses", traffic.count(&[Delete], absent)),
        ("incr_hits", traffic.count(&[Incr], found)),
        ("incr_misses", traffic.count(&[Incr], absent)),
        ("decr_hits", traffic.count(&[Decr], found)),
        ("decr_misses", traffic.count(&[Decr], absent)),
        ("cas_hits", traffic.count(&[Cas], found)),
        ("cas_misses", traffic.count(&[Cas], absent)),
        ("cas_badval", traffic.count(&[Cas], &[Outcome::Exists])),
        ("touch_hits", traffic.count(&touches, found)),
        ("touch_misses", traffic.count(&touches, absent)),
        ("auth_errors", meters.total(Event::AuthenticationFailed)),
        ("bytes_read", traffic.bytes_read),
        ("bytes_written", traffic.bytes_written),
        ("total_items", sum(stores, |it| it.total_items)),
        ("evictions", sum(stores, |it| it.evictions)),
        ("reclaimed", sum(stores, |it| it.reclaimed)),
        ("expired_unfetched", sum(stores, |it| it.expired_unfetched)),
        ("evicted_unfetched", sum(stores, |it| it.evicted_unfetched)),
        ("slabs_moved", sum(stores, |it| it.slabs_moved)),
    ]
}

fn settings(lines: &mut Lines, proxy: &Proxy, generation: &Generation) {
    let config = &generation.config;
    let addresses = || config.listeners.iter().map(|listener| &listener.address);
    let tcp =
        addresses().find_map(|it| if let Address::Tcp(_, port) = it { Some(*port) } else { None });
    let udp =
        addresses().find_map(|it| if let Address::Udp(_, port) = it { Some(*port) } else { None });
    let yes = |holds: bool| if holds { "yes" } else { "no" };
    lines.add("maxbytes", memory(generation));
    lines.add("maxconns", config.limits.max_connections);
    lines.add("tcpport", tcp.unwrap_or(0));
    lines.add("udpport", udp.unwrap_or(0));
    lines.add("evictions", "on");
    if let Some((_, store)) = generation.stores().next() {
        let Settings { growth_factor, min_chunk, .. } = store.settings();
        lines.add("growth_factor", format_args!("{growth_factor:.2}"));
        lines.add("chunk_size", min_chunk);
    }
    lines.add("num_threads", proxy.threads);
    lines.add("cas_enabled", "yes");
    lines.add("binding_protocol", "auto-negotiate");
    lines.add("auth_enabled_ascii", yes(config.listeners.iter().any(|it| it.users.is_some())));
    lines.add("item_size_max", config.max_value);
    lines.add("flush_enabled", yes(config.listeners.iter().any(|it| it.flush_all)));
    lines.add("ssl_enabled", yes(config.listeners.iter().any(|it| it.tls.is_some())));
}

fn slabs(lines: &mut Lines, stores: &[Stats]) {
    let mut active = 0;
    for (id, places) in classes(stores) {
        let classes = Vec::from_iter(places.iter().map(|&(store, at)| &stores[store].classes[at]));
        let pages = sum(&classes, |it| it.total_pages);
        if pages == 0 {
            continue;
        }
        active += 1;
        for (name, value) in [
            ("chunk_size", classes[0].chunk_size),
            ("chunks_per_page", classes[0].chunks_per_page),
            ("total_pages", pages),
            ("total_chunks", sum(&classes, |it| it.total_chunks)),
            ("used_chunks", sum(&classes, |it| it.used_chunks)),
            ("free_chunks", sum(&classes, |it| it.free_chunks)),
        ] {
            lines.add(format_args!("{id}:{name}"), value);
        }
        // Commands are not counted by class, but memcached_exporter fails a scrape without these.
        for name in ["cmd_set", "cas_hits", "cas_badval"] {
            lines.add(format_args!("{id}:{name}"), 0);
        }
    }
    lines.add("active_slabs", active);
    lines.add("total_malloced", sum(stores, |it| it.total_malloced));
}

fn items(lines: &mut Lines, stores: &[Stats]) {
    for (id, places) in classes(stores) {
        let classes = Vec::from_iter(places.iter().map(|&(store, at)| &stores[store].classes[at]));
        for (name, value) in [
            ("number", sum(&classes, |it| it.counters.number)),
            ("age", classes.iter().map(|it| it.age).max().unwrap_or(0)),
            ("mem_requested", sum(&classes, |it| it.counters.mem_requested)),
            ("evicted", sum(&classes, |it| it.counters.evicted)),
            ("evicted_nonzero", sum(&classes, |it| it.counters.evicted_nonzero)),
            ("evicted_time", classes.iter().map(|it| it.counters.evicted_time).max().unwrap_or(0)),
            ("reclaimed", sum(&classes, |it| it.counters.reclaimed)),
            ("expired_unfetched", sum(&classes, |it| it.counters.expired_unfetched)),
            ("evicted_unfetched", sum(&classes, |it| it.counters.evicted_unfetched)),
        ] {
            lines.add(format_args!("items:{id}:{name}"), value);
        }
    }
}

/// For each id to report, the store and position of the classes that are summed under it.
fn classes(stores: &[Stats]) -> BTreeMap<usize, Vec<(usize, usize)>> {
    let mut merged: BTreeMap<usize, Vec<(usize, usize)>> = BTreeMap::new();
    let shape = |(store, at): (usize, usize)| {
        let class = &stores[store].classes[at];
        (class.chunk_size, class.chunks_per_page)
    };
    for (store, stats) in stores.iter().enumerate() {
        for (at, class) in stats.classes.iter().enumerate() {
            let mut id = class.id;
            while merged.get(&id).is_some_and(|places| shape(places[0]) != shape((store, at))) {
                id += CLASS_ID_STEP;
            }
            merged.entry(id).or_default().push((store, at));
        }
    }
    merged
}

fn listeners(lines: &mut Lines, generation: &Generation) {
    for (index, listener) in generation.config.listeners.iter().enumerate() {
        let scheme = if matches!(listener.address, Address::Tcp(..)) { "tcp:" } else { "" };
        let address = crate::logging::printable(listener.address.to_string().as_bytes());
        lines.add(format_args!("{index}:addr"), format_args!("{scheme}{address}"));
        lines.add(format_args!("{index}:state"), "conn_listening");
    }
}

fn memory(generation: &Generation) -> usize {
    generation.stores().map(|(_, store)| store.settings().memory).sum()
}

fn sum<T>(all: &[T], field: impl Fn(&T) -> u64) -> u64 {
    all.iter().map(field).sum()
}
