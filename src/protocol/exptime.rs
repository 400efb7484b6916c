//! memcached's expiry field: 0 is never, a negative number is now, up to 30 days is relative,
//! and more is a Unix time. The wall clock is asked for only in that last case.

pub const MOST_RELATIVE: i32 = 30 * 24 * 60 * 60;
/// A time in 1970, which means now to a server that refuses negative numbers.
pub const LONG_AGO: i32 = MOST_RELATIVE + 1;

/// The seconds left, at least 0, or `None` for an item that never expires.
pub fn remaining(exptime: i32, unix_now: impl FnOnce() -> i64) -> Option<u32> {
    match exptime {
        0 => None,
        ..0 => Some(0),
        1..=MOST_RELATIVE => Some(exptime as u32),
        _ => Some((i64::from(exptime) - unix_now()).clamp(0, i32::MAX.into()) as u32),
    }
}

/// The inverse of [`remaining`]. It stops at the last time that 32 bits can name.
pub fn from_remaining(seconds: Option<u32>, unix_now: impl FnOnce() -> i64) -> i32 {
    match seconds {
        None => 0,
        Some(0) => -1,
        Some(seconds) if seconds <= MOST_RELATIVE as u32 => seconds as i32,
        Some(seconds) => (unix_now() + i64::from(seconds)).min(i32::MAX.into()) as i32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_meaning_converts_both_ways() {
        let now = || 1_800_000_000;
        let cases = [(0, None), (-1, Some(0)), (60, Some(60)), (1_803_000_000, Some(3_000_000))];
        for (exptime, seconds) in cases {
            assert_eq!(remaining(exptime, now), seconds);
            assert_eq!(from_remaining(seconds, now), exptime);
        }
        assert_eq!(remaining(MOST_RELATIVE + 1, now), Some(0));
        assert_eq!(from_remaining(Some(u32::MAX), now), i32::MAX);
    }
}
