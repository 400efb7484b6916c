//! `/watch`: a line of JSON for each request that passes a filter.

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::{json_line, stream};
use crate::admin::Response;
use crate::admin::query::Query;
use crate::generation::Proxy;
use crate::meter::tap::{Filter, Line, Lines, Watcher, client_name};
use crate::pool::Host;

/// With the length of the queue, this bounds the lines a second, and so what a watcher can cost.
const PERIOD: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Entry {
    Request(Box<Request>),
    Lost { lost: u64 },
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub time: String,
    pub client: String,
    pub command: String,
    pub key: String,
    pub size: u64,
    pub route: Option<String>,
    pub server: Option<String>,
    pub result: String,
    pub cause: Option<String>,
    pub seconds: f64,
}

impl Request {
    pub(super) fn of(line: Line, host: &Host) -> Self {
        let age = Duration::from_micros(host.clock.now().micros_since(line.at));
        let time = UNIX_EPOCH + host.clock.unix_time().saturating_sub(age);
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            client: client_name(line.client),
            command: line.command.name().into(),
            key: host.meters.mask.show(&line.key),
            size: line.size as u64,
            route: line.route,
            server: line.server,
            result: line.outcome.name().into(),
            cause: line.cause.map(String::from),
            seconds: line.micros as f64 / 1e6,
        }
    }
}

pub fn answer(proxy: &Proxy, query: &Query) -> Result<Response, String> {
    let lines = Lines::new(Filter {
        prefix: query.bytes("prefix").unwrap_or_default(),
        client: query.parsed("client")?.map(|ip: IpAddr| ip.to_canonical()),
        min_size: query.parsed("min_size")?.unwrap_or(0),
        min_micros: query.parsed("min_micros")?.unwrap_or(0),
    });
    let host = proxy.host.clone();
    Ok(stream(proxy, Watcher::Lines(lines.clone()), PERIOD, move || {
        let (kept, lost) = lines.take();
        let kept = kept.into_iter().map(|line| Entry::Request(Request::of(line, &host).into()));
        kept.chain((lost > 0).then_some(Entry::Lost { lost })).map(|it| json_line(&it)).collect()
    }))
}
