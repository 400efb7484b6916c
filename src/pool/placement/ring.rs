//! The one hash ring, and how each program lays its points on it.
//!
//! A ring is never empty: the heaviest member always earns points. A key belongs to the first
//! point at or after its position, and its copies to the next distinct owners.

use sha1::{Digest, Sha1};

use super::hash::md5_words;
use super::members::Roster;
use super::ranked::{Ranked, circle};
use super::{Hash, Variant};

const POINTS_PER_MEMBER: u64 = 160;
/// 16 MiB. Only PHP memcache, whose ring grows with the weights, can ask for more.
const MAX_POINTS: u64 = 1 << 21;
/// Bounds the search for copies when a member has few points, or none.
const MAX_WALK_POINTS: usize = 1024;
const PHP_BUCKETS: u32 = 1024;

#[derive(Debug)]
pub struct Ring {
    points: Vec<Point>,
    /// Who wins a shared point, and who holds the copies that a walk does not find.
    precedence: Vec<u16>,
    lookup: Lookup,
}

#[derive(Debug)]
struct Point {
    position: u32,
    owner: u16,
}

/// How a key's hash becomes a position.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Lookup {
    Direct,
    /// Dalli searches downwards, which is an upward search with every position inverted.
    Mirrored,
    /// PHP memcache sends keys to evenly spaced positions.
    Bucketed,
}

impl Ring {
    pub fn libketama(roster: &Roster) -> Ring {
        Ring::ketama(roster, roster.listed(), true)
    }

    pub fn twemproxy(roster: &Roster) -> Ring {
        Ring::ketama(roster, roster.by_label(), true)
    }

    pub fn spymemcached(roster: &Roster) -> Ring {
        let last_first = roster.listed().into_iter().rev().collect();
        Ring::ketama(roster, last_first, roster.is_weighted())
    }

    /// libmemcached's ring without weights, whose points come from the key hash.
    pub fn libmemcached(roster: &Roster, hash: Hash) -> Ring {
        Ring::build(roster, roster.listed(), Lookup::Direct, |label, _| {
            numbered(label, '-', 100, |text| hash.of(text) as u32)
        })
    }

    /// The ring of memcached's own proxy. Each of its modes but the default has MD5 points.
    pub fn memcached(roster: &Roster, mode: Option<Variant>) -> Ring {
        if mode.is_some() {
            return Ring::ketama(roster, roster.listed(), false);
        }
        Ring::build(roster, roster.listed(), Lookup::Direct, |label, _| {
            numbered(label, '-', POINTS_PER_MEMBER, |text| Hash::Xxh3.of(text) as u32)
        })
    }

    pub fn dalli(roster: &Roster) -> Ring {
        let points = POINTS_PER_MEMBER * roster.labels.len() as u64;
        let total = roster.total_weight() as u64;
        let lay = |label: &str, weight: f64| {
            numbered(label, ':', points * weight as u64 / total, |text| {
                let digest = Sha1::digest(text);
                !u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]])
            })
        };
        Ring::build(roster, roster.listed(), Lookup::Mirrored, lay)
    }

    pub fn php_memcache(roster: &Roster, hash: Hash) -> Result<Ring, String> {
        let total = roster.total_weight() as u64;
        let most = MAX_POINTS / POINTS_PER_MEMBER;
        if total > most {
            return Err(format!(
                "the servers' weights add up to {total}, and placement \"php-memcache\" keeps \
                 {POINTS_PER_MEMBER} ring points for each unit; keep the sum at or below {most}"
            ));
        }
        let lay = |label: &str, weight: f64| {
            let count = POINTS_PER_MEMBER * weight as u64;
            numbered(label, '-', count, |text| hash.of(text) as u32)
        };
        Ok(Ring::build(roster, roster.listed(), Lookup::Bucketed, lay))
    }

    fn ketama(roster: &Roster, precedence: Vec<u16>, weighted: bool) -> Ring {
        let total = roster.total_weight() as f32;
        let members = roster.labels.len() as f32;
        Ring::build(roster, precedence, Lookup::Direct, |label, weight| {
            // Single precision, in this order: its rounding costs some pools a digest.
            let by_weight = weight as f32 / total * 160.0 / 4.0 * members;
            let digests = if weighted { by_weight as u64 } else { 40 };
            numbered(label, '-', digests, md5_words).into_flattened()
        })
    }

    fn build(
        roster: &Roster,
        precedence: Vec<u16>,
        lookup: Lookup,
        lay: impl Fn(&str, f64) -> Vec<u32>,
    ) -> Ring {
        let mut points = Vec::new();
        for &owner in &precedence {
            let member = usize::from(owner);
            let positions = lay(&roster.labels[member], roster.weights[member]).into_iter();
            points.extend(positions.map(|position| Point { position, owner }));
        }
        // Stable, so that precedence settles shared points.
        points.sort_by_key(|point| point.position);
        points.shrink_to_fit();
        Ring { points, precedence, lookup }
    }

    pub fn first(&self, hash: u64) -> u16 {
        self.points[self.find(hash as u32)].owner
    }

    pub fn ranked(&self, hash: u64, copies: usize) -> Ranked {
        let walk = circle(&self.points, self.find(hash as u32)).take(MAX_WALK_POINTS);
        let owners = walk.map(|point| point.owner);
        Ranked::take(copies, owners.chain(self.precedence.iter().copied()))
    }

    /// How many of the hashes below `range` each member is first for.
    pub fn shares(&self, range: u64) -> Vec<u64> {
        let mut shares = vec![0; self.precedence.len()];
        if self.lookup == Lookup::Bucketed {
            for bucket in 0..PHP_BUCKETS {
                shares[usize::from(self.first(bucket.into()))] += 1;
            }
            return shares;
        }
        let mut counted = 0;
        for point in &self.points {
            let end = range.min(u64::from(point.position) + 1);
            shares[usize::from(point.owner)] += end - counted;
            counted = end;
        }
        shares[usize::from(self.points[0].owner)] += range - counted;
        shares
    }

    fn find(&self, hash: u32) -> usize {
        let position = match self.lookup {
            Lookup::Direct => hash,
            Lookup::Mirrored => !hash,
            Lookup::Bucketed => hash % PHP_BUCKETS * (u32::MAX / PHP_BUCKETS),
        };
        let at = self.points.partition_point(|it| it.position < position);
        if at == self.points.len() { 0 } else { at }
    }
}

/// The hashes of `<label><separator><n>` for each `n` below `count`.
fn numbered<T>(label: &str, separator: char, count: u64, hash: impl Fn(&[u8]) -> T) -> Vec<T> {
    let mut text = format!("{label}{separator}");
    let stem = text.len();
    let hash_number = |number| {
        text.truncate(stem);
        text.push_str(itoa::Buffer::new().format(number));
        hash(text.as_bytes())
    };
    (0..count).map(hash_number).collect()
}
