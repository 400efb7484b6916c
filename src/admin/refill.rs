//! Refills and drains in `/status`, and the answer of `/safe-to-restart`.

use hyper::StatusCode;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::generation::Proxy;
use crate::pool::{Member, Pool};
use crate::units::no_such;

pub fn progress(pool: &Pool, member: &Member) -> Option<Value> {
    let progress = member.health.host.refills.progress(pool, member.health.id)?;
    Some(json!({
        "state": progress.stage.name(),
        "percent": progress.percent,
        "items": progress.items,
        "seconds_left": progress.seconds_left,
    }))
}

pub fn drain(pool: &Pool, member: &Member) -> Option<&'static str> {
    let is_draining = pool.draining.iter().any(|it| it.health.id == member.health.id);
    is_draining.then(|| if member.health.host.refills.is_drained(pool) { "done" } else { "moving" })
}

/// It asks the servers, since what an idle proxy knows of them is old. The query may name one pool.
pub async fn safety(proxy: &Proxy, query: Option<&str>) -> (StatusCode, String) {
    let only = query.unwrap_or_default().split('&').find_map(|it| it.strip_prefix("pool="));
    let only = only.map(|it| percent_decode_str(it).decode_utf8_lossy());
    if let Some(name) = &only {
        let generation = proxy.current.load();
        if generation.pool(name).is_none() {
            let known = generation.pools.iter().map(|it| it.name.as_str());
            return (StatusCode::BAD_REQUEST, no_such("pool", name, known));
        }
    }
    let Some(mut remarks) = proxy.host.refills.remarks(proxy.host.clock.now()).await else {
        return (
            StatusCode::SERVICE_UNAVAILABLE,
            "not safe\nthe servers were not asked in time".into(),
        );
    };
    remarks.retain(|it| only.as_ref().is_none_or(|name| it.pool == *name));
    let lines =
        String::from_iter(remarks.iter().map(|it| format!("\npool {}: {}", it.pool, it.text)));
    match remarks.iter().any(|it| it.objects) {
        true => (StatusCode::SERVICE_UNAVAILABLE, format!("not safe{lines}")),
        false => (StatusCode::OK, format!("safe{lines}")),
    }
}
