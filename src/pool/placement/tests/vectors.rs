//! Checks every recorded placement: other programs' first choices, and our own ranked orders.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::super::{Member, Options, Placement, Variant};
use super::{options, place};

macro_rules! vectors {
    ($name:literal) => {
        include_str!(concat!("../../../../tests/vectors/", $name, ".json"))
    };
}

const RECORDED: [(&str, &str); 19] = [
    ("dalli", vectors!("dalli-ring")),
    ("gomemcache", vectors!("gomemcache-modula")),
    ("jump", vectors!("memcached-proxy-jump")),
    ("ketama", vectors!("libmemcached-ketama-weighted")),
    ("libmemcached-consistent", vectors!("libmemcached-consistent")),
    ("mcrouter-ch3", vectors!("mcrouter-ch3")),
    ("mcrouter-ch3", vectors!("mcrouter-weighted-ch3")),
    ("mcrouter-crc32", vectors!("mcrouter-crc32")),
    ("memcached-ring", vectors!("memcached-proxy-ring")),
    ("modulo", vectors!("libmemcached-modula")),
    ("php-memcache", vectors!("php-memcache-consistent")),
    ("pymemcache", vectors!("pymemcache-rendezvous")),
    ("python-memcached", vectors!("python-memcached-modula")),
    ("spymemcached-ketama", vectors!("spymemcached-ketama")),
    ("spymemcached-modula", vectors!("spymemcached-modula")),
    ("twemproxy-ketama", vectors!("twemproxy-ketama")),
    ("twemproxy-ketama", vectors!("twemproxy-ketama-hashes")),
    ("twemproxy-modula", vectors!("twemproxy-more-hashes")),
    ("twemproxy-modula", vectors!("twemproxy-modula")),
];

#[derive(Deserialize)]
struct File<Answer> {
    cases: Vec<Case<Answer>>,
}

#[derive(Deserialize)]
struct Case<Answer> {
    options: Value,
    servers: Vec<Server>,
    keys: BTreeMap<String, Answer>,
}

#[derive(Deserialize)]
struct Server {
    address: String,
    name: Option<String>,
    weight: f64,
}

impl<Answer> Case<Answer> {
    fn setting<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_value(self.options[name].clone()).unwrap()
    }

    /// Reads our own settings, and each program's under the name that it has there.
    fn placement(&self, scheme: &str, copies: usize) -> Placement {
        let is = |name: &str, value: &str| self.options[name] == value;
        let filter = |kind| self.setting("filter_conf").filter(|_| is("filter", kind));
        let bytes = is("key_type", "bytes").then_some(Variant::BytesKeys);
        let labels = is("node_key_format", "LIBMEMCACHED").then_some(Variant::LibmemcachedLabels);
        let options = Options {
            hash: self.setting("hash").or(self.setting("hash_function")),
            hash_tag: self.setting("hash_tag").or(filter("tags")),
            hash_stop: self.setting("hash_stop").or(filter("stop")),
            hash_skip_prefix: self.setting("hash_skip_prefix"),
            salt: self.setting("salt").or(self.setting("seed")),
            variant: bytes.or(labels).or(self.setting("omode")),
            ..options(scheme)
        };
        let weights: Option<Vec<f64>> = self.setting("weights");
        let members = self.servers.iter().enumerate().map(|(at, server)| Member {
            address: &server.address,
            name: server.name.as_deref(),
            weight: Some(weights.as_ref().map_or(server.weight, |all| all[at])),
        });
        Placement::new(&options, &members.collect::<Vec<_>>(), copies).unwrap()
    }
}

fn cases<Answer: DeserializeOwned>(text: &str) -> Vec<Case<Answer>> {
    serde_json::from_str::<File<Answer>>(text).unwrap().cases
}

#[test]
fn first_choices_match_the_other_programs() {
    let mut checked = 0;
    for (scheme, text) in RECORDED {
        for case in cases::<usize>(text) {
            let is_ring = case.options["distribution"] == "ketama" && scheme.starts_with("twem");
            let placement = case.placement(if is_ring { "twemproxy-ketama" } else { scheme }, 3);
            for (key, &expected) in &case.keys {
                let found = place(&placement, key)[0];
                assert_eq!(found, expected, "{scheme} {} {key:?}", case.options);
                checked += 1;
            }
        }
    }
    assert_eq!(checked, 13_000);
}

#[test]
fn ranked_orders_never_change() {
    for text in [vectors!("shuntly-rendezvous"), vectors!("shuntly-ranked")] {
        for case in cases::<Vec<usize>>(text) {
            let scheme: String = case.setting("placement").unwrap();
            let placement = case.placement(&scheme, case.setting("replicas").unwrap());
            for (key, expected) in &case.keys {
                assert_eq!(&place(&placement, key), expected, "{} {key}", case.options);
            }
        }
    }
}
