//! The last minutes of traffic, so that the status page has plots as soon as it opens.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use crate::meter::{BUCKET_MICROS, Meter, Outcome, Reading};
use crate::pool::Host;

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

#[derive(Default)]
pub struct History(RefCell<VecDeque<Point>>);

impl History {
    /// Adds a point every step, for ever.
    pub async fn keep(&self, host: &Host) {
        let read = || (host.meters.routes.sum(Meter::add_to), host.clock.uptime());
        let (mut before, mut then) = read();
        loop {
            tokio::time::sleep(STEP).await;
            let (after, now) = read();
            let mut points = self.0.borrow_mut();
            if points.len() == MOST_POINTS {
                points.pop_front();
            }
            points.push_back(Point::of(&growth(&before, &after), then, now));
            (before, then) = (after, now);
        }
    }

    /// Oldest first.
    pub fn points(&self) -> Vec<Point> {
        self.0.borrow().iter().copied().collect()
    }
}

/// Compared route by route, because a reload may take a route and its counts away.
fn growth(before: &BTreeMap<String, Reading>, after: &BTreeMap<String, Reading>) -> Reading {
    fn add(sums: &mut [u64], before: &[u64], after: &[u64]) {
        for (sum, (before, after)) in sums.iter_mut().zip(before.iter().zip(after)) {
            *sum += after.saturating_sub(*before);
        }
    }
    let (mut sum, nothing) = (Reading::default(), Reading::default());
    for (route, after) in after {
        let before = before.get(route).unwrap_or(&nothing);
        add(&mut sum.outcomes, &before.outcomes, &after.outcomes);
        add(&mut sum.buckets, &before.buckets, &after.buckets);
    }
    sum
}

impl Point {
    /// `from` and `to` are uptimes.
    fn of(step: &Reading, from: Duration, to: Duration) -> Self {
        let seconds = (to - from).as_secs_f64();
        let count = |outcome: Outcome| step.outcomes[outcome as usize] as f64;
        let reads = count(Outcome::Hit) + count(Outcome::Miss);
        Self {
            uptime_seconds: to.as_secs_f64(),
            requests_per_second: step.outcomes.iter().sum::<u64>() as f64 / seconds,
            errors_per_second: count(Outcome::Error) / seconds,
            hit_ratio: (reads > 0.0).then(|| count(Outcome::Hit) / reads),
            p50_seconds: quantile(&step.buckets, 0.5),
            p99_seconds: quantile(&step.buckets, 0.99),
        }
    }
}

/// In seconds, interpolated within its bucket as Prometheus does.
fn quantile(buckets: &[u64], share: f64) -> Option<f64> {
    let total: u64 = buckets.iter().sum();
    if total == 0 {
        return None;
    }
    let (mut rank, mut lower) = (share * total as f64, 0.0);
    for (&count, upper) in buckets.iter().zip(BUCKET_MICROS) {
        let (count, upper) = (count as f64, upper as f64 / 1e6);
        if rank <= count {
            return Some(lower + (upper - lower) * rank / count);
        }
        (rank, lower) = (rank - count, upper);
    }
    Some(lower)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate_and_stop_at_the_last_bound() {
        let mut buckets = Reading::default().buckets;
        assert_eq!(quantile(&buckets, 0.5), None);
        (buckets[1], buckets[BUCKET_MICROS.len()]) = (10, 10);
        assert!((quantile(&buckets, 0.25).unwrap() - 75e-6).abs() < 1e-12);
        assert_eq!(quantile(&buckets, 0.99), Some(2.5));
    }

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
