//! Finds a pool's servers in DNS or through ElastiCache's configuration endpoint.

mod dns;
mod elasticache;
mod roster;
mod source;

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

pub use dns::resolve;
pub use roster::Found;
pub use source::Source;

use self::dns::Dns;
use self::roster::{Roster, Sighting};
use crate::net::Address;

/// A refresh has at most two steps: a lookup, then the targets or the endpoint that it names.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Discovery {
    source: Source,
    dns: Dns,
    roster: Roster,
}

impl Discovery {
    /// Uses the system's name servers if none are given.
    pub fn new(source: Source, nameservers: &[SocketAddr]) -> Result<Discovery, String> {
        let dns = Dns::new(nameservers)
            .map_err(|error| format!("{source}: cannot set up a DNS resolver: {error}"))?;
        Ok(Discovery { source, dns, roster: Roster::default() })
    }

    /// Asks again. On an error the members stay as they were.
    pub async fn refresh(&mut self, now: Instant, grace: Duration) -> Result<(), String> {
        let seen = self.ask().await;
        seen.and_then(|seen| self.roster.merge(seen, now, grace))
            .map_err(|cause| format!("{}: {cause}", self.source))
    }

    /// Sorted by name, or by address where there are no names.
    pub fn members(&self) -> Vec<Found> {
        self.roster.members()
    }

    async fn ask(&self) -> Result<Vec<Sighting>, String> {
        match &self.source {
            Source::Dns(host, port) => self.dns.hosts(host, *port).await,
            Source::Srv(name) => self.dns.services(name).await,
            Source::ElastiCache(host, port) => {
                elasticache::nodes(self.dns.ips(host).await?, *port).await
            }
        }
    }
}

fn silent(who: &str) -> String {
    format!("{who} did not answer within {STEP_TIMEOUT:?}")
}

fn tcp(ip: IpAddr, port: u16) -> Address {
    Address::Tcp(ip.to_string(), port)
}
