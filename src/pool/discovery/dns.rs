//! Members from DNS records.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::roster::Sighting;
use super::source::is_host_name;
use super::tcp;
use crate::net::Address;
use crate::pool::resolver::{Dns, Unresolved};

const MAX_PARALLEL_LOOKUPS: usize = 64;
/// For all the targets of one answer. Those that miss it count as failed.
const TARGETS_DEADLINE: Duration = Duration::from_secs(15);

pub async fn hosts(dns: &Dns, host: &str, port: u16) -> Result<Vec<Sighting>, Unresolved> {
    let unnamed = |ip| Sighting { name: None, addresses: vec![tcp(ip, port)], unresolved: None };
    Ok(dns.one_family(host).await?.into_iter().map(unnamed).collect())
}

pub async fn services(dns: &Dns, name: &str) -> Result<Vec<Sighting>, Unresolved> {
    let mut targets = BTreeSet::from_iter(dns.services(name).await?);
    targets.retain(|(host, port)| is_host_name(host) && *port != 0);
    let hosts = BTreeSet::from_iter(targets.iter().map(|(host, _)| host));
    let answers: BTreeMap<_, _> = stream::iter(hosts)
        .map(async |host| (host, dns.one_family(host).await))
        .buffer_unordered(MAX_PARALLEL_LOOKUPS)
        .take_until(sleep(TARGETS_DEADLINE))
        .collect()
        .await;
    let sight = |(host, port): &(String, u16)| {
        let (addresses, unresolved) = match answers.get(host) {
            Some(Ok(ips)) => (ips.iter().map(|&ip| tcp(ip, *port)).collect(), None),
            Some(Err(Unresolved::Absent)) => (Vec::new(), None),
            _ => (Vec::new(), Some(Address::Tcp(host.clone(), *port))),
        };
        let name = Some(format!("{}:{port}", host.trim_end_matches('.')));
        Sighting { name, addresses, unresolved }
    };
    Ok(targets.iter().map(sight).collect())
}
