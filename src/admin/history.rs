//! The last minutes of traffic, so that the status page has plots as soon as it opens, and what
//! else must be watched while nobody asks.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use super::sightings::Sightings;
use crate::generation::Proxy;
use crate::meter::{Meter, Outcome, Reading};

const STEP: Duration = Duration::from_secs(2);
const MOST_POINTS: usize = 150;

/// One step of traffic. A figure of nothing, such as a ratio of no reads, is `None`.
#[derive(Clone, Copy, Serialize)]
pub struct Point {
    uptime_seconds: f64,
    requests_per_second: f64,
    errors_per_second: f64,
    hit_ratio: Option<f64>,
    p50_seconds: Option<f64>,
    p99_seconds: Option<f64>,
}

#[derive(Clone, Default)]
pub struct Past {
    /// Oldest first.
    pub points: VecDeque<Point>,
    pub servers: Sightings,
}

#[derive(Default)]
pub struct History(RefCell<Past>);

impl History {
    /// Adds a point every step, for ever.
    pub async fn keep(&self, proxy: &Proxy) {
        let host = &proxy.host;
        let read = || (host.meters.routes.sum(Meter::add_to), host.clock.uptime());
        let (mut before, mut then) = read();
        loop {
            tokio::time::sleep(STEP).await;
            let (after, now) = read();
            let Past { points, servers } = &mut *self.0.borrow_mut();
            let generation = proxy.current.load();
            servers.update(&generation, host.clock.now());
            // A curve forgets old reads only as it is read.
            let readings = host.meters.pools.sum(Meter::add_to);
            generation.pools.iter().for_each(|pool| _ = pool.predict(&readings, host.clock.now()));
            if points.len() == MOST_POINTS {
                points.pop_front();
            }
            points.push_back(Point::of(&growth(&before, &after), then, now));
            (before, then) = (after, now);
        }
    }

    pub fn past(&self) -> Past {
        self.0.borrow().clone()
    }
}

/// Compared route by route, because a reload may take a route and its counts away.
fn growth(before: &BTreeMap<String, Reading>, after: &BTreeMap<String, Reading>) -> Reading {
    let nothing = Reading::default();
    let each = after.iter().map(|(route, it)| it.since(before.get(route).unwrap_or(&nothing)));
    each.fold(Reading::default(), Reading::plus)
}

impl Point {
    /// `from` and `to` are uptimes.
    fn of(step: &Reading, from: Duration, to: Duration) -> Self {
        let seconds = (to - from).as_secs_f64();
        Self {
            uptime_seconds: to.as_secs_f64(),
            requests_per_second: step.total() as f64 / seconds,
            errors_per_second: step.count(Outcome::Error) as f64 / seconds,
            hit_ratio: step.hit_ratio(),
            p50_seconds: step.quantile(0.5),
            p99_seconds: step.quantile(0.99),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_route_hides_no_traffic() {
        let hits = |route: &str, count| {
            let mut reading = Reading::default();
            reading.outcomes[Outcome::Hit as usize] = count;
            (route.to_owned(), reading)
        };
        let (before, after) =
            ([hits("gone", 900), hits("kept", 5)], [hits("kept", 7), hits("new", 4)]);
        let point = Point::of(&growth(&before.into(), &after.into()), Duration::ZERO, STEP);
        assert_eq!((point.requests_per_second, point.hit_ratio), (3.0, Some(1.0)));
    }
}
