//! The series of a pool's miss-ratio curve.

use super::exposition::Exposition;
use crate::pool::curve::Point;

pub fn report(out: &Exposition, pool: &str, points: &[Point]) {
    for point in points {
        let memory = point.memory_bytes.to_string();
        let labels = [("pool", pool), ("memory_bytes", memory.as_str())];
        out.counter(
            "shuntly_curve_gained_hits_total",
            &labels,
            point.gained,
            "Reads that missed, and would have hit with this much memory.",
        );
        out.counter(
            "shuntly_curve_lost_hits_total",
            &labels,
            point.lost,
            "Reads that hit, and would have missed with this much memory.",
        );
        if let Some(ratio) = point.hit_ratio {
            out.fraction(
                "shuntly_curve_hit_ratio",
                &labels,
                ratio,
                "The share of recent reads that would have hit with this much memory.",
            );
        }
    }
}
