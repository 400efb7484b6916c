//! Tests of placement through its public interface, and the helpers that they share.

mod rendezvous;
mod settings;
mod vectors;

use xxhash_rust::xxh3::xxh3_64;

use super::{Member, Options, Placement};

/// An address and a weight.
type Server = (String, f64);

fn options(scheme: &str) -> Options {
    Options { scheme: serde_json::from_value(scheme.into()).unwrap(), ..Options::default() }
}

fn servers(weights: &[f64]) -> Vec<Server> {
    let server = |(at, &weight)| (format!("10.0.{}.{}:11211", at / 256, at % 256), weight);
    weights.iter().enumerate().map(server).collect()
}

fn build(options: &Options, servers: &[Server], copies: usize) -> Result<Placement, String> {
    let members = servers.iter().map(|(address, weight)| Member {
        address,
        name: None,
        weight: Some(*weight),
    });
    Placement::new(options, &members.collect::<Vec<_>>(), copies)
}

/// The ranked members of `key`, having checked that `first` agrees.
fn place(placement: &Placement, key: impl AsRef<[u8]>) -> Vec<usize> {
    let (key, xxh3) = (key.as_ref(), xxh3_64(key.as_ref()));
    let ranked = placement.ranked(key, xxh3);
    assert_eq!(usize::from(ranked[0]), placement.first(key, xxh3));
    ranked.iter().copied().map(usize::from).collect()
}

fn keys(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("user:{number}"))
}
