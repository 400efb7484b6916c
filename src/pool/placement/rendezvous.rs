//! Our own scheme: weighted rendezvous, precomputed into a table. `docs/placement.md` is its
//! specification, and no constant or rounding here may ever change.
//!
//! Each member visits every slot once, in an order drawn from its label and at a pace set by its
//! weight; a slot ranks members by when they arrive. A member's arrivals depend on nothing but
//! that member, which gives order-freedom and minimal movement. Replaying arrivals in time order
//! lets the build stop once the table is full, so its cost hardly grows with the pool.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::members::Roster;
use super::ranked::Ranked;

const SLOTS: usize = 1 << 16;

/// Member indexes, one whole rank after another, so that first choices sit together in the cache.
#[derive(Debug)]
pub struct SlotTable {
    words: Vec<u16>,
    /// The bits of one index, a power of two. A small pool's table thus stays in the cache.
    width: usize,
}

struct Walker {
    member: u16,
    weight: f64,
    seed: u64,
}

/// Members of equal weight, which take every step at the same time.
struct Team<'a> {
    walkers: &'a [Walker],
    steps: usize,
    distance: u64,
}

impl SlotTable {
    pub fn new(roster: &Roster, salt: Option<&str>, copies: usize) -> SlotTable {
        let walkers = walkers(roster, salt);
        let cells = copies * SLOTS;
        let needed = walkers.len().next_power_of_two().ilog2();
        let width = needed.next_power_of_two() as usize;
        let mut table = SlotTable { words: vec![0; cells * width / 16], width };
        let mut arrived = vec![0u8; SLOTS];
        let mut vacant = cells;
        replay(&walkers, |member, slot| {
            let rank = usize::from(arrived[slot]);
            if rank < copies {
                table.set(rank * SLOTS + slot, member);
                arrived[slot] += 1;
                vacant -= 1;
            }
            vacant > 0
        });
        table
    }

    #[inline]
    pub fn first(&self, hash: u64) -> u16 {
        self.get(slot_of(hash))
    }

    pub fn ranked(&self, hash: u64) -> Ranked {
        let copies = self.words.len() * 16 / self.width / SLOTS;
        let slot = slot_of(hash);
        let members = (0..copies).map(|rank| self.get(rank * SLOTS + slot));
        Ranked::take(copies, members)
    }

    /// How many slots each member is first in.
    pub fn shares(&self, members: usize) -> Vec<u64> {
        let mut shares = vec![0; members];
        for slot in 0..SLOTS {
            shares[usize::from(self.get(slot))] += 1;
        }
        shares
    }

    #[inline]
    fn get(&self, cell: usize) -> u16 {
        let bit = cell * self.width;
        (self.words[bit / 16] >> (bit % 16)) & (u16::MAX >> (16 - self.width))
    }

    /// Each cell is set once.
    fn set(&mut self, cell: usize, member: u16) {
        let bit = cell * self.width;
        self.words[bit / 16] |= member << (bit % 16);
    }
}

/// The multiplication spreads narrow hashes, and unties the slot from other uses of the same hash.
#[inline]
fn slot_of(hash: u64) -> usize {
    (hash.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48) as usize
}

/// The members in the order that breaks ties: heavier first, then by label.
fn walkers(roster: &Roster, salt: Option<&str>) -> Vec<Walker> {
    let Roster { labels, weights } = roster;
    let salt = salt.map_or(0, |salt| xxh3_64(salt.as_bytes()));
    let mut order: Vec<usize> = (0..labels.len()).collect();
    order.sort_by_key(|&member| (Reverse(weights[member].to_bits()), &labels[member]));
    let walker = |member: usize| Walker {
        member: member as u16,
        weight: weights[member],
        seed: xxh3_64_with_seed(labels[member].as_bytes(), salt),
    };
    order.into_iter().map(walker).collect()
}

/// Reports each arrival of a member at a slot, earliest first, while `arrive` returns true.
fn replay(walkers: &[Walker], mut arrive: impl FnMut(u16, usize) -> bool) {
    let mut teams: Vec<Team> = walkers
        .chunk_by(|a, b| a.weight == b.weight)
        .map(|walkers| Team { walkers, steps: 0, distance: stride(0) })
        .collect();
    let mut due: BinaryHeap<_> =
        (0..teams.len()).map(|index| Reverse((teams[index].time(), index))).collect();
    while let Some(mut next) = due.peek_mut() {
        let Reverse((_, index)) = *next;
        let team = &mut teams[index];
        for walker in team.walkers {
            if !arrive(walker.member, walker.slot_at(team.steps)) {
                return;
            }
        }
        team.steps += 1;
        if team.steps == SLOTS {
            PeekMut::pop(next);
        } else {
            team.distance += stride(team.steps);
            *next = Reverse((team.time(), index));
        }
    }
}

/// The expected gaps between sorted exponential draws. They make each member's share follow its
/// weight, as the usual logarithm does, in integers.
fn stride(step: usize) -> u64 {
    (1 << 48) / (SLOTS - step) as u64
}

impl Team<'_> {
    /// The distance is below 2^53, so the only rounding is one IEEE division. The bits of a
    /// positive float sort as the float does.
    fn time(&self) -> u64 {
        (self.distance as f64 / self.walkers[0].weight).to_bits()
    }
}

impl Walker {
    /// Every operation is reversible, so no slot is visited twice.
    fn slot_at(&self, step: usize) -> usize {
        let mut slot = step as u16;
        for shift in [0, 16, 32, 48] {
            slot = (slot ^ (self.seed >> shift) as u16).wrapping_mul(0xDB2D);
            slot ^= slot >> 7;
        }
        usize::from(slot)
    }
}
