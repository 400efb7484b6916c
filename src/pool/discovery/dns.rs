//! DNS lookups, for discovery and for servers' host names.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::{NetError, runtime::TokioRuntimeProvider};
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use tokio::time::{sleep, timeout};

use super::roster::Sighting;
use super::source::is_host_name;
use super::{STEP_TIMEOUT, silent, tcp};

const MAX_PARALLEL_LOOKUPS: usize = 16;
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
const NO_RECORDS: &str = "DNS has no such record; check the name";

pub struct Dns(TokioResolver);

impl Dns {
    pub fn new(nameservers: &[SocketAddr]) -> Result<Self, NetError> {
        resolver(nameservers).map(Self)
    }

    pub async fn hosts(&self, host: &str, port: u16) -> Result<Vec<Sighting>, String> {
        let unnamed = |ip| Sighting { name: None, addresses: vec![tcp(ip, port)] };
        Ok(self.ips(host).await?.into_iter().map(unnamed).collect())
    }

    pub async fn services(&self, name: &str) -> Result<Vec<Sighting>, String> {
        let name = Name::from_ascii(name).map_err(|error| error.to_string())?;
        let answer = ask_dns(self.0.srv_lookup(name)).await?;
        let targets: BTreeSet<(String, u16)> = answer
            .answers()
            .iter()
            .filter_map(|record| match &record.data {
                RData::SRV(srv) => Some((srv.target.to_lowercase().to_ascii(), srv.port)),
                _ => None,
            })
            .filter(|(target, port)| is_host_name(target) && *port != 0)
            .collect();
        let hosts: BTreeSet<String> = targets.iter().map(|(host, _)| host.clone()).collect();
        // Targets that miss the deadline count as unresolved; they must not hold up the rest.
        let resolved: BTreeMap<String, Vec<IpAddr>> = stream::iter(hosts)
            .map(|host| async move {
                let ips = self.ips(&host).await.unwrap_or_default();
                (host, ips)
            })
            .buffer_unordered(MAX_PARALLEL_LOOKUPS)
            .take_until(sleep(STEP_TIMEOUT))
            .collect()
            .await;
        let sight = |(host, port): (String, u16)| Sighting {
            name: Some(format!("{}:{port}", host.trim_end_matches('.'))),
            addresses: resolved.get(&host).into_iter().flatten().map(|&ip| tcp(ip, port)).collect(),
        };
        Ok(targets.into_iter().map(sight).collect())
    }

    /// Sorted, and of one family, so that a dual-stack host is not counted twice.
    pub async fn ips(&self, host: &str) -> Result<Vec<IpAddr>, String> {
        // The resolver would try the search domains on a literal first.
        if let Ok(ip) = host.parse() {
            return Ok(vec![ip]);
        }
        let name = Name::from_ascii(host).map_err(|error| error.to_string())?;
        // IPv6 only if IPv4 is known to be absent: a lost packet must not swap every member.
        let mut ips = ask_dns(async {
            let v4 = self.addresses(name.clone(), RecordType::A).await?;
            if v4.is_empty() { self.addresses(name, RecordType::AAAA).await } else { Ok(v4) }
        })
        .await?;
        ips.sort_unstable();
        if ips.is_empty() { Err(NO_RECORDS.into()) } else { Ok(ips) }
    }

    async fn addresses(&self, name: Name, kind: RecordType) -> Result<Vec<IpAddr>, NetError> {
        match self.0.lookup(name, kind).await {
            Ok(found) => Ok(found.answers().iter().filter_map(|r| r.data.ip_addr()).collect()),
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }
}

/// A server's addresses as of now, from these name servers or else as the system finds them.
pub async fn resolve(
    host: &str,
    port: u16,
    nameservers: &[SocketAddr],
) -> io::Result<Vec<SocketAddr>> {
    if nameservers.is_empty() || host.parse::<IpAddr>().is_ok() {
        return Ok(tokio::net::lookup_host((host, port)).await?.collect());
    }
    let resolver = resolver(nameservers).map_err(io::Error::other)?;
    let found = resolver.lookup_ip(host).await.map_err(io::Error::other)?;
    Ok(found.iter().map(|ip| SocketAddr::new(ip, port)).collect())
}

fn resolver(nameservers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let configure = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        server
    };
    let mut builder = match nameservers {
        [] => TokioResolver::builder_tokio()?,
        _ => TokioResolver::builder_with_config(
            ResolverConfig::from_name_servers(nameservers.iter().map(configure).collect()),
            TokioRuntimeProvider::default(),
        ),
    };
    let options = builder.options_mut();
    options.timeout = QUERY_TIMEOUT;
    // A pod's name must be found as soon as it exists.
    options.negative_max_ttl = Some(Duration::ZERO);
    builder.build()
}

async fn ask_dns<T>(query: impl Future<Output = Result<T, NetError>>) -> Result<T, String> {
    match timeout(STEP_TIMEOUT, query).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(error)) if error.is_no_records_found() => Err(NO_RECORDS.into()),
        Ok(Err(error)) => Err(format!("the DNS lookup failed: {error}")),
        Err(_) => Err(silent("DNS")),
    }
}
