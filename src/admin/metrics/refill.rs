//! The series of refills and drains.

use super::exposition::Exposition;
use crate::pool::Pool;
use crate::pool::refill::Refills;

pub fn report(out: &Exposition, pool: &Pool, refills: &Refills) {
    let staying = pool.layout.members.iter().map(|it| (it, false));
    for (member, drains) in staying.chain(pool.draining.iter().map(|it| (it, true))) {
        let labels = [("pool", pool.name.as_str()), ("server", member.health.address.as_str())];
        let progress = refills.progress(pool, member.health.id);
        for (name, value, help) in [
            (
                "shuntly_server_refilling",
                Some(progress.is_some().into()),
                "1 while the server lacks items that other servers have for it.",
            ),
            (
                "shuntly_server_refill_percent",
                Some(progress.map_or(100, |it| it.percent.into())),
                "How far its refill has come.",
            ),
            (
                "shuntly_server_refill_seconds_left",
                progress.map_or(Some(0), |it| it.seconds_left),
                "An estimate of the time that its refill still takes.",
            ),
            (
                "shuntly_server_drained",
                Some((drains && refills.is_drained(pool)).into()),
                "1 once a server with `drain` can be switched off.",
            ),
        ] {
            value.inspect(|value| out.gauge(name, &labels, *value, help));
        }
    }
}
