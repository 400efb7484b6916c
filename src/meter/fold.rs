//! Bounds the number of routes that have series of their own.
//!
//! A route keeps its place for as long as it exists, and the others are summed by their growth, so
//! that no series ever falls.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Reading;

const MOST_NAMED: usize = 500;
/// No prefix that a classic key can match has a space.
const OTHERS: &str = "(other routes)";

#[derive(Default)]
pub struct Fold {
    named: BTreeSet<String>,
    /// What the rest had counted at the last call.
    folded: BTreeMap<String, Reading>,
    others: Option<Reading>,
}

impl Fold {
    /// The series to show, and how many routes are folded into the one for the rest. Free places
    /// go to the busiest of the routes that are new since the last call.
    pub fn apply(&mut self, all: BTreeMap<String, Reading>) -> (BTreeMap<String, Reading>, usize) {
        self.named.retain(|name| all.contains_key(name));
        let is_new = |name: &str| !self.named.contains(name) && !self.folded.contains_key(name);
        let mut new =
            Vec::from_iter(all.iter().filter(|(name, _)| is_new(name) && *name != OTHERS));
        new.sort_by_key(|(_, reading)| Reverse(reading.total()));
        let free = MOST_NAMED - self.named.len();
        self.named.extend(new.into_iter().take(free).map(|(name, _)| name.clone()));
        let (mut shown, folded): (BTreeMap<_, _>, BTreeMap<_, _>) =
            all.into_iter().partition(|(name, _)| self.named.contains(name));
        for (name, reading) in &folded {
            let growth = reading.since(&self.folded.remove(name).unwrap_or_default());
            self.others = Some(self.others.take().unwrap_or_default().plus(growth));
        }
        self.folded = folded;
        shown.extend(self.others.clone().map(|others| (OTHERS.into(), others)));
        (shown, self.folded.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Route `n` has had `n` requests in each round.
    fn routes(numbers: impl Iterator<Item = u64>, rounds: u64) -> BTreeMap<String, Reading> {
        let reading = |requests| {
            let mut reading = Reading::default();
            reading.outcomes[0] = requests;
            reading
        };
        numbers.map(|number| (number.to_string(), reading(number * rounds))).collect()
    }

    #[test]
    fn the_busiest_keep_their_series_and_the_sum_of_the_rest_never_falls() {
        let mut fold = Fold::default();
        let mut apply = |all| {
            let (shown, folded) = fold.apply(all);
            (shown.len(), folded, shown[OTHERS].total(), shown.contains_key("900"))
        };
        assert_eq!(apply(routes(1..=503, 1)), (501, 3, 1 + 2 + 3, false));
        assert_eq!(apply(routes((1..=503).chain([900]), 2)), (501, 4, 12 + 1800, false));
        // A reload takes away two that were folded and one that was not.
        assert_eq!(apply(routes((3..=502).chain([900]), 2)), (500, 2, 1812, false));
    }
}
