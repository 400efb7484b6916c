//! The properties that `rendezvous` promises, whatever the members.

use super::super::Options;
use super::{Server, build, keys, place, servers};

const MIXED: [f64; 9] = [1.0, 2.0, 1.0, 0.5, 4.0, 1.0, 2.0, 3.25, 1.0];

/// The ranked addresses of some keys.
fn addresses(servers: &[Server], copies: usize) -> Vec<Vec<&str>> {
    let placement = build(&Options::default(), servers, copies).unwrap();
    let address = |member: usize| servers[member].0.as_str();
    keys(20_000).map(|key| place(&placement, key).into_iter().map(address).collect()).collect()
}

/// Each member's load at one rank, as a multiple of what its weight asks for.
fn loads(weights: &[f64], rank: usize) -> Vec<f64> {
    const HASHES: u32 = 1 << 20;
    let placement = build(&Options::default(), &servers(weights), rank + 1).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut loads = vec![0.0; weights.len()];
    let unit = weights.iter().sum::<f64>() / f64::from(HASHES);
    for _ in 0..HASHES {
        let member = usize::from(placement.ranked(b"", random.u64(..))[rank]);
        loads[member] += unit / weights[member];
    }
    loads
}

fn assert_within(loads: &[f64], tolerance: f64) {
    let worst = loads.iter().map(|it| (it - 1.0).abs()).fold(0.0, f64::max);
    assert!(worst < tolerance, "{} members: {worst}", loads.len());
}

#[test]
fn member_order_does_not_matter() {
    let listed = servers(&MIXED);
    let mut shuffled = listed.clone();
    fastrand::Rng::with_seed(2).shuffle(&mut shuffled);
    assert!(addresses(&listed, 3) == addresses(&shuffled, 3));
}

#[test]
fn more_copies_only_extend_the_ranking() {
    let servers = servers(&MIXED);
    let longest = addresses(&servers, 8);
    for copies in [1, 2, 5] {
        let mut pairs = longest.iter().zip(addresses(&servers, copies));
        assert!(pairs.all(|(long, short)| long[..copies] == short));
    }
}

#[test]
fn a_new_member_moves_only_the_copies_that_it_takes() {
    for weights in [&MIXED[..], &[1.0; 257]] {
        let all = servers(weights);
        let before = addresses(&all[1..], 3);
        for (old, mut new) in before.iter().zip(addresses(&all, 3)) {
            new.retain(|&address| address != all[0].0);
            assert!(old.starts_with(&new));
        }
    }
}

#[test]
fn more_weight_moves_keys_only_to_that_member() {
    let before = servers(&MIXED);
    let mut after = before.clone();
    after[2].1 = 2.0;
    for (old, new) in addresses(&before, 1).iter().zip(addresses(&after, 1)) {
        assert!(new == *old || new[0] == after[2].0);
    }
}

#[test]
fn shares_follow_weights() {
    assert_within(&loads(&MIXED, 0), 0.05);
    assert_within(&loads(&[1.0, 10.0], 0), 0.02);
}

#[test]
fn equal_members_get_even_shares_of_first_and_second_copies() {
    for (members, tolerance) in [(3, 0.02), (10, 0.04), (100, 0.12), (300, 0.25)] {
        assert_within(&loads(&vec![1.0; members], 0), tolerance);
        assert_within(&loads(&vec![1.0; members], 1), tolerance);
    }
}

#[test]
fn a_member_of_weight_zero_ranks_last() {
    let placement = build(&Options::default(), &servers(&[1e-300, -0.0, 1e9]), 3).unwrap();
    assert!(keys(1000).all(|key| place(&placement, key) == [2, 0, 1]));
}
