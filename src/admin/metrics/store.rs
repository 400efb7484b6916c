//! The series of an embedded pool, whole and by size class.

use super::exposition::{Exposition, Labels};
use crate::store::{ClassStats, DiskStats, Store};

pub fn report(out: &Exposition, pool: &str, store: &Store) {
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
    if let Some((disk, dir)) = stats.disk.zip(store.settings().dir.as_ref()) {
        report_disk(out, pool, &disk, dir.disk.unwrap_or(0));
    }
    for class in &stats.classes {
        let id = class.id.to_string();
        let labels = [("pool", pool), ("class", id.as_str())];
        class_gauges(out, &labels, class);
        class_counters(out, &labels, class);
    }
}

fn report_disk(out: &Exposition, pool: &str, disk: &DiskStats, limit: usize) {
    let labels = [("pool", pool)];
    for (name, value, help) in [
        ("shuntly_store_disk_up", disk.is_up.into(), "0 once the disk has been given up."),
        ("shuntly_store_disk_items", disk.items, "Items that are on disk and not in memory."),
        ("shuntly_store_disk_bytes", disk.bytes, "Size of the files."),
        ("shuntly_store_disk_limit_bytes", limit as u64, "The store's disk setting."),
        ("shuntly_store_disk_index_bytes", disk.index_bytes, "Memory of the disk's index."),
    ] {
        out.gauge(name, &labels, value, help);
    }
    for (name, total, help) in [
        ("shuntly_store_disk_hits_total", disk.hits, "Items read back for a request."),
        ("shuntly_store_disk_waits_total", disk.waited_reads, "Reads left to another thread."),
        ("shuntly_store_disk_writes_total", disk.items_written, "Evicted items written."),
        ("shuntly_store_disk_written_bytes_total", disk.bytes_written, "Bytes written to files."),
        ("shuntly_store_disk_evictions_total", disk.evictions, "Items dropped to make room."),
        ("shuntly_store_disk_damaged_total", disk.damaged, "Items that failed their checksum."),
    ] {
        out.counter(name, &labels, total, help);
    }
    for (reason, total) in [("budget", disk.over_budget), ("behind", disk.behind)] {
        let (labels, help) = ([("pool", pool), ("reason", reason)], "Evicted items not written.");
        out.counter("shuntly_store_disk_skipped_total", &labels, total, help);
    }
}

fn class_gauges(out: &Exposition, labels: Labels<'_>, class: &ClassStats) {
    for (name, value, help) in [
        ("shuntly_store_class_chunk_bytes", class.chunk_size, "Size of the class's chunks."),
        ("shuntly_store_class_pages", class.total_pages, "Pages that the class holds."),
        ("shuntly_store_class_used_chunks", class.used_chunks, "Chunks in use."),
        ("shuntly_store_class_free_chunks", class.free_chunks, "Chunks not in use."),
        ("shuntly_store_class_items", class.counters.number, "Items held."),
        (
            "shuntly_store_class_bytes",
            class.counters.mem_requested,
            "Headers, keys and values of the items held.",
        ),
        (
            "shuntly_store_class_age_seconds",
            class.age,
            "Idle time of the items next in line for eviction.",
        ),
        (
            "shuntly_store_class_evicted_age_seconds",
            class.counters.evicted_time,
            "Idle time of the last item evicted.",
        ),
    ] {
        out.gauge(name, labels, value, help);
    }
}

fn class_counters(out: &Exposition, labels: Labels<'_>, class: &ClassStats) {
    for (name, total, help) in [
        (
            "shuntly_store_class_evictions_total",
            class.counters.evicted,
            "Proxy items removed to make room.",
        ),
        (
            "shuntly_store_class_ttl_evictions_total",
            class.counters.evicted_nonzero,
            "Evicted items that had a TTL.",
        ),
        (
            "shuntly_store_class_unfetched_evictions_total",
            class.counters.evicted_unfetched,
            "Evicted items that were never read.",
        ),
        (
            "shuntly_store_class_expirations_total",
            class.counters.reclaimed,
            "Expired items removed.",
        ),
        (
            "shuntly_store_class_unfetched_expirations_total",
            class.counters.expired_unfetched,
            "Expired items that were never read.",
        ),
    ] {
        out.counter(name, labels, total, help);
    }
}
