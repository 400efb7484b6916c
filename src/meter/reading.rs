//! A meter summed over the workers, and the figures that follow from it.

use std::array::from_fn;

use super::{BUCKET_MICROS, Outcome};

#[derive(Clone, Default)]
pub struct Reading {
    pub outcomes: [u64; Outcome::ALL.len()],
    pub buckets: [u64; BUCKET_MICROS.len() + 1],
    pub micros: u64,
}

impl Reading {
    /// What has been added since.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            outcomes: from_fn(|it| self.outcomes[it].saturating_sub(earlier.outcomes[it])),
            buckets: from_fn(|it| self.buckets[it].saturating_sub(earlier.buckets[it])),
            micros: self.micros.saturating_sub(earlier.micros),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            outcomes: from_fn(|it| self.outcomes[it] + other.outcomes[it]),
            buckets: from_fn(|it| self.buckets[it] + other.buckets[it]),
            micros: self.micros + other.micros,
        }
    }

    pub fn count(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize]
    }

    pub fn total(&self) -> u64 {
        self.outcomes.iter().sum()
    }

    pub fn hit_ratio(&self) -> Option<f64> {
        let reads = self.count(Outcome::Hit) + self.count(Outcome::Miss);
        (reads > 0).then(|| self.count(Outcome::Hit) as f64 / reads as f64)
    }

    /// In seconds, interpolated within its bucket as Prometheus does.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let total: u64 = self.buckets.iter().sum();
        if total == 0 {
            return None;
        }
        let (mut rank, mut lower) = (share * total as f64, 0.0);
        for (&count, upper) in self.buckets.iter().zip(BUCKET_MICROS) {
            let (count, upper) = (count as f64, upper as f64 / 1e6);
            if rank <= count {
                return Some(lower + (upper - lower) * rank / count);
            }
            (rank, lower) = (rank - count, upper);
        }
        Some(lower)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate_and_stop_at_the_last_bound() {
        let mut reading = Reading::default();
        assert_eq!(reading.quantile(0.5), None);
        (reading.buckets[1], reading.buckets[BUCKET_MICROS.len()]) = (10, 10);
        assert!((reading.quantile(0.25).unwrap() - 75e-6).abs() < 1e-12);
        assert_eq!(reading.quantile(0.99), Some(2.5));
    }
}
