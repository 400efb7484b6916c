//! A pool's members, as a series of answers leaves them.
//!
//! Only a good answer changes the list. A member that it lacks stays for a grace period, so that
//! a restarting pod does not move keys twice.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::net::Address;
use crate::pool::resolver::Trail;

const MAX_MEMBERS: usize = 4096;

#[derive(Clone, PartialEq, Debug)]
pub struct Found {
    pub name: Option<String>,
    pub address: Address,
}

/// One member as an answer gives it.
#[derive(PartialEq, Debug)]
pub struct Sighting {
    pub name: Option<String>,
    /// Best first; empty if the name did not resolve.
    pub addresses: Vec<Address>,
    /// Its host name, if the lookup failed. It is a member all the same, or keys would move.
    pub unresolved: Option<Address>,
}

struct Member {
    found: Found,
    trail: Trail<Address>,
    missing_since: Option<Instant>,
}

/// Members by name, or by address where they have none.
#[derive(Default)]
pub struct Roster(BTreeMap<String, Member>);

impl Roster {
    pub fn merge(
        &mut self,
        seen: Vec<Sighting>,
        now: Instant,
        grace: Duration,
    ) -> Result<(), String> {
        if seen.iter().all(|sighting| sighting.addresses.is_empty()) {
            return Err("the answer holds no server with an address".into());
        }
        let mut next: BTreeMap<_, _> =
            seen.into_iter().filter_map(|s| self.admit(s, now)).collect();
        if next.len() > MAX_MEMBERS {
            return Err(format!("the answer holds more than {MAX_MEMBERS} servers"));
        }
        for (key, mut member) in std::mem::take(&mut self.0) {
            let since = *member.missing_since.get_or_insert(now);
            if now.saturating_duration_since(since) < grace && next.len() < MAX_MEMBERS {
                next.entry(key).or_insert(member);
            }
        }
        self.0 = next;
        Ok(())
    }

    /// Keeps the address in use while it is still offered, if only by turns, or while none is.
    fn admit(&self, sighting: Sighting, now: Instant) -> Option<(String, Member)> {
        let Sighting { name, addresses, unresolved } = sighting;
        let key = name.clone().or_else(|| addresses.first().map(Address::to_string))?;
        let known = self.0.get(&key);
        let mut trail = known.map(|member| member.trail.clone()).unwrap_or_default();
        if !addresses.is_empty() {
            trail.follow(&addresses, now);
        }
        let last = known.map(|member| &member.found.address);
        let is_offered = |last: &&Address| addresses.contains(last) || trail.comes_back_to(last);
        let address = last.filter(is_offered).or(addresses.first()).or(last);
        let address = address.or(unresolved.as_ref())?;
        let found = Found { name, address: address.clone() };
        Some((key, Member { found, trail, missing_since: None }))
    }

    pub fn members(&self) -> Vec<Found> {
        self.0.values().map(|member| member.found.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(30);

    fn sight(name: &str, addresses: &[&str]) -> Sighting {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        Sighting { name: Some(name.into()), addresses, unresolved: None }
    }

    fn listed(roster: &Roster) -> String {
        let show = |found: Found| format!("{}={}", found.name.unwrap(), found.address);
        roster.members().into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_vanished_member_stays_for_the_grace_period() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        let seen = vec![sight("b", &["y:1"]), sight("a", &["x:1"]), sight("b", &["y:1"])];
        roster.merge(seen, start, GRACE).unwrap();
        for (seconds, expected) in [(100, "a=x:1 b=z:1"), (129, "a=x:1 b=z:1"), (130, "b=z:1")] {
            let now = start + Duration::from_secs(seconds);
            roster.merge(vec![sight("b", &["z:1"])], now, GRACE).unwrap();
            assert_eq!(listed(&roster), expected);
        }
    }

    #[test]
    fn an_address_is_kept_while_offered_or_unresolved() {
        let (mut roster, now) = (Roster::default(), Instant::now());
        roster.merge(vec![sight("a", &["x:1"]), sight("b", &["y:1"])], now, GRACE).unwrap();
        let seen = vec![sight("a", &["w:1", "x:1"]), sight("b", &[]), sight("c", &[])];
        roster.merge(seen, now, Duration::ZERO).unwrap();
        assert_eq!(listed(&roster), "a=x:1 b=y:1");
    }

    #[test]
    fn a_member_whose_addresses_come_by_turns_settles_on_one() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        let mut see = |address, seconds| {
            let now = start + Duration::from_secs(seconds);
            roster.merge(vec![sight("a", &[address])], now, GRACE).unwrap();
            listed(&roster)
        };
        let lists = Vec::from_iter((0..200).map(|n| see(["x:1", "y:1"][n % 2], 5 * n as u64)));
        assert_eq!(lists[2..], ["a=x:1"; 198]);
        assert_eq!(see("y:1", 1400), "a=y:1");
    }

    #[test]
    fn a_bad_answer_changes_nothing() {
        let (mut roster, now) = (Roster::default(), Instant::now());
        let many = |count| (0..count).map(|n| sight(&format!("n{n}"), &["y:1"])).collect();
        roster.merge(vec![sight("a", &["x:1"])], now, GRACE).unwrap();
        for seen in [vec![], vec![sight("b", &[])], many(MAX_MEMBERS + 1)] {
            assert!(roster.merge(seen, now, Duration::ZERO).is_err());
            assert_eq!(listed(&roster), "a=x:1");
        }
        roster.merge(many(MAX_MEMBERS), now, GRACE).unwrap();
        assert_eq!(roster.members().len(), MAX_MEMBERS);
    }
}
