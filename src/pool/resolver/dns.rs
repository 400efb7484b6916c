//! DNS lookups, cached for their TTL, by the rules of `/etc/hosts` and `/etc/resolv.conf`.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts};
use hickory_resolver::net::{NetError, runtime::TokioRuntimeProvider};
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use hickory_resolver::{Hosts, TokioResolver, system_conf};
use parking_lot::Mutex;
use tokio::time::timeout;

/// How long one family's addresses wait for the other's, as in RFC 8305.
const FAMILY_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq)]
pub enum Unresolved {
    Absent,
    /// Nothing was learnt of the name.
    Failed(String),
}

impl Unresolved {
    pub(super) fn failed(error: impl fmt::Display) -> Self {
        Self::Failed(error.to_string())
    }
}

impl fmt::Display for Unresolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("DNS has no such record; check the name"),
            Self::Failed(cause) => write!(f, "the DNS lookup failed: {cause}"),
        }
    }
}

pub struct Dns {
    /// Empty for the system's.
    pub nameservers: Vec<SocketAddr>,
    hosts: FromFile<Hosts>,
    client: FromFile<Client>,
}

struct Client {
    resolver: TokioResolver,
    search: Vec<Name>,
    ndots: usize,
    /// The full name that each short one was last found under.
    found_as: Mutex<HashMap<Name, Name>>,
}

impl Dns {
    pub(super) fn new(nameservers: Vec<SocketAddr>) -> Self {
        Self { nameservers, hosts: FromFile(Mutex::default()), client: FromFile(Mutex::default()) }
    }

    /// The target and port of each SRV record.
    pub async fn services(&self, name: &str) -> Result<Vec<(String, u16)>, Unresolved> {
        let records = self.client()?.search(&parse(name)?, &[RecordType::SRV]).await?;
        let target = |record| match record {
            RData::SRV(srv) => Some((srv.target.to_lowercase().to_ascii(), srv.port)),
            _ => None,
        };
        Ok(records.into_iter().filter_map(target).collect())
    }

    /// Sorted, and IPv6 only if IPv4 is known to be absent, so that a dual-stack host is not
    /// counted twice and a lost packet does not swap every address.
    pub async fn one_family(&self, host: &str) -> Result<Vec<IpAddr>, Unresolved> {
        let mut ips = match self.without_asking(host)? {
            ips if !ips.is_empty() => ips,
            _ => self.ips(host, &[RecordType::A, RecordType::AAAA]).await?,
        };
        ips.sort_unstable();
        ips.dedup();
        let is_ipv4 = ips.first().is_some_and(IpAddr::is_ipv4);
        ips.retain(|ip| ip.is_ipv4() == is_ipv4);
        Ok(ips)
    }

    /// IPv4 first. One family's silence does not hold up the other.
    pub(super) async fn both_families(&self, host: &str) -> Result<Vec<IpAddr>, Unresolved> {
        let mut ips = self.without_asking(host)?;
        if ips.is_empty() {
            let v4 = pin!(self.ips(host, &[RecordType::A]));
            let v6 = pin!(self.ips(host, &[RecordType::AAAA]));
            let (Either::Left((first, other)) | Either::Right((first, other))) =
                select(v4, v6).await;
            ips = match first {
                Ok(ips) => {
                    let more = timeout(FAMILY_DELAY, other).await.ok().and_then(Result::ok);
                    [ips, more.unwrap_or_default()].concat()
                }
                Err(Unresolved::Absent) => other.await?,
                Err(failure) => other.await.map_err(|_| failure)?,
            };
        }
        ips.sort_by_key(IpAddr::is_ipv6);
        Ok(ips)
    }

    fn without_asking(&self, host: &str) -> Result<Vec<IpAddr>, Unresolved> {
        if let Ok(ip) = host.parse() {
            return Ok(vec![ip]);
        }
        let name = parse(host)?;
        let Ok(hosts) = self.hosts.get(Some("/etc/hosts"), Hosts::from_system) else {
            return Ok(Vec::new());
        };
        let listed = |kind| hosts.lookup_static_host(&Query::query(name.clone(), kind));
        let lookups = [RecordType::A, RecordType::AAAA].map(listed);
        let records = lookups.iter().flatten().flat_map(|lookup| lookup.answers());
        Ok(records.filter_map(|record| record.data.ip_addr()).collect())
    }

    async fn ips(&self, host: &str, kinds: &[RecordType]) -> Result<Vec<IpAddr>, Unresolved> {
        let records = self.client()?.search(&parse(host)?, kinds).await?;
        Ok(records.iter().filter_map(RData::ip_addr).collect())
    }

    fn client(&self) -> Result<Arc<Client>, Unresolved> {
        let file = self.nameservers.is_empty().then_some("/etc/resolv.conf");
        let unusable = |error| Unresolved::Failed(format!("cannot use /etc/resolv.conf: {error}"));
        self.client.get(file, || Client::new(&self.nameservers)).map_err(unusable)
    }
}

impl Client {
    fn new(nameservers: &[SocketAddr]) -> Result<Self, NetError> {
        let configure = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let given = ResolverConfig::from_name_servers(nameservers.iter().map(configure).collect());
        let (config, mut options) = match nameservers {
            [] => system_conf::read_system_conf()?,
            _ => (given, ResolverOpts::default()),
        };
        let search = config.domain().into_iter().chain(config.search()).cloned().collect();
        let ndots = options.ndots;
        // A query is sent again within its timeout, and every caller comes back by itself.
        options.attempts = 0;
        options.timeout = options.timeout.max(ResolverOpts::default().timeout);
        options.use_hosts_file = ResolveHosts::Never;
        // A pod's name must be found as soon as it exists.
        options.negative_max_ttl = Some(Duration::ZERO);
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let resolver = builder.with_options(options).build()?;
        Ok(Self { resolver, search, ndots, found_as: Mutex::default() })
    }

    /// The full names that this one may stand for, in the order to try them.
    fn candidates(&self, name: &Name) -> Vec<Name> {
        let mut itself = name.clone();
        itself.set_fqdn(true);
        let domains = self.search.iter().filter(|_| !name.is_fqdn());
        let mut all = Vec::from_iter(domains.flat_map(|it| name.clone().append_domain(it)));
        all.dedup();
        let is_first = usize::from(name.num_labels()) > self.ndots || name.is_localhost();
        all.insert(if is_first { 0 } else { all.len() }, itself);
        all
    }

    /// The records of the first kind that has any. The library's own search would report only the
    /// last name's result, and so a failure as an absence.
    async fn search(&self, name: &Name, kinds: &[RecordType]) -> Result<Vec<RData>, Unresolved> {
        let (mut candidates, mut outcome) = (self.candidates(name), Unresolved::Absent);
        for &kind in kinds {
            for full in std::mem::take(&mut candidates) {
                match self.records(full.clone(), kind).await {
                    Ok(records) if records.is_empty() => candidates.push(full),
                    Ok(records) => {
                        if !name.is_fqdn() {
                            self.found_as.lock().insert(name.clone(), full);
                        }
                        return Ok(records);
                    }
                    Err(error) => {
                        // One broken domain is passed over, unless the name is known to be in it.
                        let is_its_own = self.found_as.lock().get(name) == Some(&full);
                        if is_its_own || matches!(error, NetError::Timeout) {
                            return Err(Unresolved::failed(error));
                        }
                        outcome = Unresolved::failed(error);
                    }
                }
            }
        }
        Err(outcome)
    }

    async fn records(&self, name: Name, kind: RecordType) -> Result<Vec<RData>, NetError> {
        match self.resolver.lookup(name, kind).await {
            Ok(found) => {
                let wanted = found.answers().iter().filter(|it| it.record_type() == kind);
                Ok(wanted.map(|record| record.data.clone()).collect())
            }
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }
}

fn parse(name: &str) -> Result<Name, Unresolved> {
    Name::from_str_relaxed(name).map_err(Unresolved::failed)
}

/// A file's inode, size and time of last change.
type Stamp = Option<(u64, u64, i64, i64)>;

/// A value that is made again when its file has changed.
struct FromFile<T>(Mutex<Option<(Stamp, Arc<T>)>>);

impl<T> FromFile<T> {
    fn get<E>(&self, path: Option<&str>, make: impl FnOnce() -> Result<T, E>) -> Result<Arc<T>, E> {
        let file = path.and_then(|path| std::fs::metadata(path).ok());
        let stamp = file.map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()));
        match &mut *self.0.lock() {
            Some((known, value)) if *known == stamp => Ok(value.clone()),
            slot => Ok(slot.insert((stamp, Arc::new(make()?))).1.clone()),
        }
    }
}
