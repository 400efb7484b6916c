//! What holds for every scheme, how keys are trimmed, and each error and warning.

use super::super::{Hash, Member, Options, Placement, Variant};
use super::{build, keys, options, place, servers};

const SCHEMES: [&str; 17] = [
    "memcached-ring",
    "rendezvous",
    "ketama",
    "modulo",
    "jump",
    "twemproxy-ketama",
    "twemproxy-modula",
    "libmemcached-consistent",
    "spymemcached-ketama",
    "spymemcached-modula",
    "mcrouter-ch3",
    "mcrouter-crc32",
    "pymemcache",
    "python-memcached",
    "gomemcache",
    "dalli",
    "php-memcache",
];

/// A scheme with settings written as `name=value`, separated by spaces.
fn with(scheme: &str, settings: &str) -> Options {
    let mut options = options(scheme);
    for (name, value) in settings.split(' ').filter_map(|it| it.split_once('=')) {
        let text = Some(value.to_owned());
        match name {
            "hash" => options.hash = Some(serde_json::from_value::<Hash>(value.into()).unwrap()),
            "variant" => options.variant = serde_json::from_value(value.into()).unwrap(),
            "tag" => options.hash_tag = text,
            "stop" => options.hash_stop = text,
            "skip" => options.hash_skip_prefix = text,
            "salt" => options.salt = text,
            _ => panic!("no setting {name}"),
        }
    }
    options
}

fn assert_distinct_copies(options: &Options, weights: &[f64]) {
    let placement = build(options, &servers(weights), 8).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for len in (0..40).chain([250, 4096, 5000]) {
        let key: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
        let mut members = place(&placement, key);
        members.sort();
        members.dedup();
        assert_eq!(members.len(), weights.len().min(8), "{options:?}");
        assert!(members.iter().all(|&member| member < weights.len()));
    }
}

#[test]
fn every_scheme_ranks_distinct_members_for_any_bytes() {
    for scheme in SCHEMES {
        assert_eq!(options(scheme).scheme.to_string(), scheme);
        for members in [1, 2, 9, 4096] {
            assert_distinct_copies(&options(scheme), &vec![1.0; members]);
        }
    }
    let mut bytes = options("pymemcache");
    bytes.variant = Some(Variant::BytesKeys);
    assert_distinct_copies(&bytes, &[1.0; 3]);
}

#[test]
fn members_without_keys_still_hold_copies() {
    for scheme in ["rendezvous", "ketama", "dalli", "python-memcached"] {
        assert_distinct_copies(&options(scheme), &[1.0, 4e9, 1.0]);
    }
    assert_distinct_copies(&with("mcrouter-ch3", "salt=s"), &[0.0, 0.01, 0.0]);
}

#[test]
fn only_the_chosen_part_of_a_key_is_hashed() {
    for (scheme, settings, key, hashed) in [
        ("rendezvous", "tag={}", "a{b}c{d}", "b"),
        ("rendezvous", "tag={}", "a{}b", "a{}b"),
        ("rendezvous", "tag={}", "a}b{", "a}b{"),
        ("jump", "tag={}", "a{}b", ""),
        ("rendezvous", "stop=::", "a:b::c", "a:b"),
        ("ketama", "skip=app:", "app:app:k", "app:k"),
        ("ketama", "skip=app:", "other:k", "other:k"),
        ("rendezvous", "skip={a} stop=| tag={}", "{a}b|{c}", "b"),
        ("mcrouter-ch3", "", "/east/a/k|#|rest", "k"),
    ] {
        let servers = servers(&[1.0; 200]);
        let trimming = build(&with(scheme, settings), &servers, 2).unwrap();
        let plain = build(&options(scheme), &servers, 2).unwrap();
        assert_eq!(place(&trimming, key), place(&plain, hashed), "{key}");
    }
}

#[test]
fn a_name_stands_in_for_the_label_of_an_address() {
    for (scheme, address, label) in [
        ("rendezvous", "[::1]:11211", "[::1]:11211"),
        ("ketama", "[::1]:11211", "::1"),
        ("dalli", "[::1]:11211", "::1:11211"),
        ("pymemcache", "unix:/run/a:1", "/run/a:1"),
        ("ketama", "unix:/run/a", "/run/a"),
        ("twemproxy-ketama", "unix:/run/a", "/run/a:"),
        ("twemproxy-modula", "unix:/ab", "/ab:"),
    ] {
        let pool = |address, name| {
            let members = [(address, name), ("b:1", None)].map(|(address, name)| Member {
                address,
                name,
                weight: None,
            });
            Placement::new(&options(scheme), &members, 1).unwrap()
        };
        let (plain, named) = (pool(address, None), pool("moved:2", Some(label)));
        assert!(keys(100).all(|key| place(&plain, &key) == place(&named, &key)));
    }
}

#[test]
fn errors_name_the_setting() {
    for (scheme, settings, weights, expected) in [
        ("dalli", "hash=md5", &[1.0][..], "remove `hash`"),
        ("php-memcache", "hash=md5", &[1.0], "\"crc32\" or \"fnv\""),
        ("ketama", "salt=s", &[1.0], "has no salt"),
        ("jump", "salt=", &[1.0], "salt is 0 bytes"),
        ("jump", "salt=s hash=md5", &[1.0], "seeds xxh3"),
        ("jump", "variant=bytes-keys", &[1.0], "\"pymemcache\""),
        ("jump", "tag={", &[1.0], "hash_tag"),
        ("jump", "tag=é", &[1.0], "hash_tag"),
        ("jump", "stop=", &[1.0], "hash_stop"),
        ("jump", "skip=", &[1.0], "hash_skip_prefix"),
        ("jump", "", &[], "0 entries"),
        ("jump", "", &[1.0; 4097], "4097 entries"),
        ("ketama", "", &[1.5], "whole number"),
        ("ketama", "", &[0.0], "whole number"),
        ("ketama", "", &[f64::INFINITY], "whole number"),
        ("mcrouter-ch3", "", &[2.0], "from 0 to 1"),
        ("rendezvous", "", &[f64::NAN], "finite"),
        ("rendezvous", "", &[-1.0], "0 or more"),
        ("rendezvous", "", &[0.0, 0.0], "every server"),
        ("twemproxy-modula", "", &[4e9, 4e9], "scale them down"),
        ("php-memcache", "", &[1e6], "ring points"),
    ] {
        let error = build(&with(scheme, settings), &servers(weights), 1).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    for copies in [0, 9] {
        let error = build(&options("jump"), &servers(&[1.0]), copies).unwrap_err();
        assert!(error.contains("replicas"), "{error}");
    }
}

#[test]
fn labels_must_be_distinct_and_short_only_where_they_are_hashed() {
    let twice = [("a:1".to_owned(), 1.0), ("a:1".to_owned(), 1.0)];
    let long = [("a".repeat(600), 1.0)];
    for (servers, expected) in [(&twice[..], "both placed as"), (&long, "600 bytes")] {
        let error = build(&options("rendezvous"), servers, 1).unwrap_err();
        assert!(error.contains(expected), "{error}");
        assert!(build(&options("gomemcache"), servers, 1).is_ok());
    }
}

#[test]
fn warnings_name_the_cause() {
    for (scheme, settings, weights, expected) in [
        ("twemproxy-ketama", "hash=crc32", &[1.0; 3][..], "15 bits"),
        ("libmemcached-consistent", "hash=crc", &[1.0, 2.0], "15 bits"),
        ("modulo", "", &[1.0, 2.0], "ignores `weight`"),
        ("ketama", "", &[1.0, 1000.0], "no keys to 10.0.0.0:11211;"),
        ("rendezvous", "", &[1.0, 0.0], "no keys to 10.0.0.1:11211;"),
        ("mcrouter-ch3", "", &[1.0, 0.0], "no keys to 10.0.0.1"),
        ("python-memcached", "", &[40_000.0, 5.0], "no keys to"),
        ("php-memcache", "", &[1.0; 1100], " more;"),
        ("php-memcache", "", &[1.0; 60], "times its share"),
        ("mcrouter-ch3", "", &[0.01, 0.02], "so low"),
    ] {
        let placement = build(&with(scheme, settings), &servers(weights), 1).unwrap();
        let warnings = placement.warnings();
        let found = matches!(warnings, [only] if only.contains(expected));
        assert!(found, "{scheme}: {warnings:?}");
    }
    let by_name = [("a:1".to_owned(), 1.0), ("10.0.0.1:1".to_owned(), 1.0)];
    let placement = build(&options("spymemcached-ketama"), &by_name, 1).unwrap();
    assert!(placement.warnings()[0].ends_with("on a:1"));
}

#[test]
fn ordinary_pools_draw_no_warning() {
    for scheme in SCHEMES {
        let placement = build(&options(scheme), &servers(&[1.0; 5]), 2).unwrap();
        assert_eq!(placement.warnings(), [""; 0], "{scheme}");
    }
}
