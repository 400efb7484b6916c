//! `/top`: a line of JSON for each period, with what was busiest in it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{json_line, stream, watch};
use crate::admin::Response;
use crate::admin::query::Query;
use crate::generation::Proxy;
use crate::meter::tap::{Counts, Tallies, Tally, Watcher};
use crate::pool::Host;

pub const MOST_SECONDS: u64 = 3600;
const MOST_ROWS: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub seconds: f64,
    pub total: Figures,
    pub keys: Vec<Row>,
    pub prefixes: Vec<Row>,
    pub routes: Vec<Row>,
    pub clients: Vec<Row>,
    pub servers: Vec<Row>,
    pub largest: Vec<watch::Request>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub requests: u64,
    pub hits: u64,
    pub misses: u64,
    pub errors: u64,
    pub bytes: u64,
    pub hit_ratio: Option<f64>,
    pub mean_seconds: f64,
    pub max_seconds: f64,
}

fn mean_micros(counts: &Counts) -> u64 {
    counts.micros / counts.requests.max(1)
}

impl Figures {
    fn of(counts: &Counts) -> Self {
        let Counts { requests, hits, misses, errors, bytes, .. } = *counts;
        let hit_ratio = (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64);
        let [mean_seconds, max_seconds] =
            [mean_micros(counts), counts.most_micros].map(|micros| micros as f64 / 1e6);
        Self { requests, hits, misses, errors, bytes, hit_ratio, mean_seconds, max_seconds }
    }
}

fn rows(ranked: Vec<(Vec<u8>, Counts)>, show: impl Fn(&[u8]) -> String) -> Vec<Row> {
    let row =
        |(name, counts): &(Vec<u8>, _)| Row { name: show(name), figures: Figures::of(counts) };
    ranked.iter().take(MOST_ROWS).map(row).collect()
}

impl Summary {
    fn of(tally: Tally, seconds: f64, host: &Host) -> Self {
        let key = |key: &[u8]| host.meters.mask.show(key);
        let text = |name: &[u8]| String::from_utf8_lossy(name).into_owned();
        let requests = |counts: &Counts| counts.requests;
        Self {
            seconds,
            total: Figures::of(&tally.total),
            keys: rows(tally.keys.ranked(requests), key),
            prefixes: rows(tally.prefixes.ranked(requests), key),
            routes: rows(tally.routes.ranked(requests), text),
            clients: rows(tally.clients.ranked(requests), text),
            // By the time spent waiting for each, which puts a slow one first, or else a busy one.
            servers: rows(tally.servers.ranked(|counts| counts.micros + counts.requests), text),
            largest: tally.largest.into_iter().map(|it| watch::Request::of(it, host)).collect(),
        }
    }
}

pub fn answer(proxy: &Proxy, query: &Query) -> Result<Response, String> {
    let seconds = query.parsed("seconds")?.unwrap_or(1);
    if !(1..=MOST_SECONDS).contains(&seconds) {
        return Err(format!("`seconds` must be from 1 to {MOST_SECONDS}"));
    }
    let (tallies, host) = (Arc::<Tallies>::default(), proxy.host.clone());
    let mut since = host.clock.now();
    Ok(stream(proxy, Watcher::Tallies(tallies.clone()), Duration::from_secs(seconds), move || {
        let (now, tally) = (host.clock.now(), tallies.take());
        let micros = now.micros_since(std::mem::replace(&mut since, now));
        json_line(&Summary::of(tally, micros as f64 / 1e6, &host))
    }))
}
