//! Finds a pool's servers in DNS or through ElastiCache's configuration endpoint.

mod dns;
mod elasticache;
mod roster;
mod source;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use roster::Found;
pub use source::{Label, Source};

use self::elasticache::Versions;
use self::roster::Roster;
use super::{Resolver, Tls};
use crate::net::Address;

pub struct Discovery {
    source: Source,
    roster: Roster,
    versions: Versions,
}

/// What a refresh needs of the config, which a reload may change under it.
#[derive(Clone)]
pub struct Means {
    pub resolver: Arc<Resolver>,
    /// For a configuration endpoint.
    pub tls: Option<Tls>,
    pub grace: Duration,
}

impl Discovery {
    pub fn new(source: Source) -> Self {
        Self { source, roster: Roster::default(), versions: Versions::default() }
    }

    /// Asks again. On an error the members stay as they were.
    pub async fn refresh(&mut self, now: Instant, means: &Means) -> Result<(), String> {
        self.ask(now, means).await.map_err(|cause| format!("{}: {cause}", self.source))
    }

    /// Sorted by name, or by address where there are no names.
    pub fn members(&self) -> Vec<Found> {
        self.roster.members()
    }

    async fn ask(&mut self, now: Instant, means: &Means) -> Result<(), String> {
        let dns = &means.resolver.dns;
        let seen = match &self.source {
            Source::Dns(host, port) => dns::hosts(dns, host, *port).await,
            Source::Srv(name) => dns::services(dns, name).await,
            Source::ElastiCache(host, port) => {
                let ips = dns.one_family(host).await.map_err(|error| error.to_string())?;
                let (version, seen) = elasticache::nodes(ips, *port, means.tls.as_ref()).await?;
                self.versions.check(version, now)?;
                self.roster.merge(seen, now, means.grace)?;
                self.versions = Versions::at(version);
                return Ok(());
            }
        };
        self.roster.merge(seen.map_err(|error| error.to_string())?, now, means.grace)
    }
}

fn tcp(ip: IpAddr, port: u16) -> Address {
    Address::Tcp(ip.to_string(), port)
}
