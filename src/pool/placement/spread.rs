//! Finds the settings that work but spread keys badly, or not as the user is likely to expect.
//!
//! Shares are counted from the built layout, not sampled, so a warning never comes and goes.

use std::net::IpAddr;

use super::members::{Member, Roster, Weights, host_and_port};
use super::{Layout, Options, Scheme, mcrouter};

/// A member is overloaded at this multiple of the share that its weight asks for.
const OVERLOAD: f64 = 1.5;
const MAX_UNWEIGHTED_SHARE: f64 = 0.01;
const MAX_NAMED: usize = 3;

pub fn warnings(
    options: &Options,
    members: &[Member],
    roster: &Roster,
    layout: &Layout,
) -> Vec<String> {
    if members.len() == 1 {
        return Vec::new();
    }
    let range = options.key_hash().range();
    let shares = match layout {
        Layout::Slots(table) => Some(table.shares(members.len())),
        Layout::Ring(ring) => Some(ring.shares(range)),
        Layout::List(list) => list.shares(range),
        Layout::Scores(_) => None,
    };
    let shares = shares.as_deref();
    // One cause deserves one warning, so the first that explains a bad spread is enough.
    let spread = narrow_hash(options, roster)
        .or_else(|| low_ch3_weights(options.scheme, roster))
        .or_else(|| idle_members(options.scheme, members, roster, shares))
        .or_else(|| overloaded_member(options, members, roster, shares?));
    let weights = ignored_weights(options.scheme, members);
    let labels = unknown_java_labels(options, members);
    [spread, weights, labels].into_iter().flatten().collect()
}

fn narrow_hash(options: &Options, roster: &Roster) -> Option<String> {
    let (scheme, hash) = (options.scheme, options.key_hash());
    let md5_points = match scheme {
        Scheme::Ketama | Scheme::TwemproxyKetama | Scheme::MemcachedRing => true,
        Scheme::LibmemcachedConsistent => roster.is_weighted(),
        _ => false,
    };
    (md5_points && hash.range() < 1 << 32).then(|| {
        format!(
            "hash \"{hash}\" has 15 bits and the ring of placement \"{scheme}\" has 32, so nearly \
             all keys go to one server; use a wider hash, such as \"crc32a\" or \"md5\""
        )
    })
}

fn low_ch3_weights(scheme: Scheme, roster: &Roster) -> Option<String> {
    let share = (scheme == Scheme::McrouterCh3).then(|| mcrouter::unweighted_share(roster))?;
    (share > MAX_UNWEIGHTED_SHARE).then(|| {
        format!(
            "the weights are so low that placement \"{scheme}\" disregards them for {:.0}% of \
             keys; raise them towards 1",
            share * 100.0
        )
    })
}

fn idle_members(
    scheme: Scheme,
    members: &[Member],
    roster: &Roster,
    shares: Option<&[u64]>,
) -> Option<String> {
    let is_idle = |&at: &usize| shares.map_or(roster.weights[at] == 0.0, |all| all[at] == 0);
    let idle = (0..members.len()).filter(is_idle).map(|at| &members[at]);
    Some(format!(
        "placement \"{scheme}\" gives no keys to {}; check the weights, or use fewer servers",
        name_some(idle)?
    ))
}

fn overloaded_member(
    options: &Options,
    members: &[Member],
    roster: &Roster,
    shares: &[u64],
) -> Option<String> {
    let all = shares.iter().sum::<u64>() as f64;
    let total_weight = roster.total_weight();
    let (member, load) = (0..members.len())
        // A light member may be well over its small share and still be less busy than the rest.
        .filter(|&at| shares[at] as f64 * members.len() as f64 >= all)
        .map(|at| (at, shares[at] as f64 / all * total_weight / roster.weights[at]))
        .max_by(|a, b| a.1.total_cmp(&b.1))?;
    (load > OVERLOAD).then(|| {
        format!(
            "placement \"{}\" with hash \"{}\" gives {} {load:.1} times its share of keys; \
             use another hash or placement, or fewer servers",
            options.scheme,
            options.key_hash(),
            members[member].address
        )
    })
}

fn ignored_weights(scheme: Scheme, members: &[Member]) -> Option<String> {
    let weight = |member: &Member| member.weight.unwrap_or(1.0);
    let differ = members.iter().any(|it| weight(it) != weight(&members[0]));
    (differ && Weights::of(scheme) == Weights::Ignored).then(|| {
        format!(
            "placement \"{scheme}\" ignores `weight`, so every server gets an equal share; \
             remove the weights, or use a placement that has them"
        )
    })
}

/// Java puts the resolved address in the label, and placement never resolves.
fn unknown_java_labels(options: &Options, members: &[Member]) -> Option<String> {
    if options.scheme != Scheme::SpymemcachedKetama || options.variant.is_some() {
        return None;
    }
    let by_host_name = members.iter().filter(|member| {
        let host = host_and_port(member.address).map(|(host, _)| host);
        member.name.is_none() && host.is_some_and(|host| host.parse::<IpAddr>().is_err())
    });
    Some(format!(
        "spymemcached places a server given by host name as \"host/ip:port\"; to match it, set \
         `name` in that form on {}",
        name_some(by_host_name)?
    ))
}

/// The first few addresses and a count of the rest. `None` if there are no members.
fn name_some<'a>(members: impl Iterator<Item = &'a Member<'a>>) -> Option<String> {
    let all: Vec<&str> = members.map(|member| member.address).collect();
    match all.len() {
        0 => None,
        1..=MAX_NAMED => Some(all.join(", ")),
        count => Some(format!("{} and {} more", all[..MAX_NAMED].join(", "), count - MAX_NAMED)),
    }
}
