//! Finds a pool's servers in DNS or through ElastiCache's configuration endpoint.
//!
//! Only a good answer changes the list. A member that it lacks stays for a grace period, so that
//! a restarting pod does not move keys twice.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::{NetError, runtime::TokioRuntimeProvider};
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::net::Address;

const MAX_MEMBERS: usize = 4096;
const MAX_NAME_BYTES: usize = 254;
const MAX_REPLY_BYTES: u64 = 1 << 20;
const MAX_PARALLEL_LOOKUPS: usize = 16;
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
/// A refresh has at most two steps: a lookup, then the targets or the endpoint that it names.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
const NO_RECORDS: &str = "DNS has no such record; check the name";

#[derive(Clone, PartialEq, Debug)]
pub enum Source {
    Dns(String, u16),
    Srv(String),
    ElastiCache(String, u16),
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let source = match text.split_once('+') {
            Some(("dns", rest)) => endpoint(rest).map(|(host, port)| Self::Dns(host, port)),
            Some(("dnssrv", name)) => is_host_name(name).then(|| Self::Srv(name.into())),
            Some(("elasticache", rest)) => {
                endpoint(rest).map(|(host, port)| Self::ElastiCache(host, port))
            }
            _ => None,
        };
        source.ok_or_else(|| {
            format!(
                "{text:?} is not a way to discover servers; write `dns+name:port`, \
                 `dnssrv+name` or `elasticache+name:port`"
            )
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(host, port) => write!(f, "dns+{}", Address::Tcp(host.clone(), *port)),
            Self::Srv(name) => write!(f, "dnssrv+{name}"),
            Self::ElastiCache(host, port) => {
                write!(f, "elasticache+{}", Address::Tcp(host.clone(), *port))
            }
        }
    }
}

fn endpoint(text: &str) -> Option<(String, u16)> {
    match text.parse() {
        Ok(Address::Tcp(host, port @ 1..)) if host.contains(':') || is_host_name(&host) => {
            Some((host, port))
        }
        _ => None,
    }
}

/// Names end up in logs and metric labels, so DNS's freedom to hold any byte is refused.
fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    name.len() <= MAX_NAME_BYTES && name.strip_suffix('.').unwrap_or(name).split('.').all(is_label)
}

#[derive(Clone, PartialEq, Debug)]
pub struct Found {
    pub name: Option<String>,
    pub address: Address,
}

/// One member as an answer gives it.
#[derive(PartialEq, Debug)]
struct Sighting {
    name: Option<String>,
    /// Best first; empty if the name did not resolve.
    addresses: Vec<Address>,
}

struct Member {
    found: Found,
    missing_since: Option<Instant>,
}

/// Members by name, or by address where they have none.
#[derive(Default)]
struct Roster(BTreeMap<String, Member>);

impl Roster {
    fn merge(&mut self, seen: Vec<Sighting>, now: Instant, grace: Duration) -> Result<(), String> {
        if seen.iter().all(|sighting| sighting.addresses.is_empty()) {
            return Err("the answer holds no server with an address".into());
        }
        let mut next: BTreeMap<_, _> = seen.into_iter().filter_map(|s| self.admit(s)).collect();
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

    /// Keeps the address in use while it is still offered, or while none is.
    fn admit(&self, Sighting { name, addresses }: Sighting) -> Option<(String, Member)> {
        let key = name.clone().or_else(|| addresses.first().map(Address::to_string))?;
        let last = self.0.get(&key).map(|member| &member.found.address);
        let address =
            last.filter(|last| addresses.contains(last)).or(addresses.first()).or(last)?;
        let found = Found { name, address: address.clone() };
        Some((key, Member { found, missing_since: None }))
    }

    fn members(&self) -> Vec<Found> {
        self.0.values().map(|member| member.found.clone()).collect()
    }
}

pub struct Discovery {
    source: Source,
    resolver: TokioResolver,
    roster: Roster,
}

impl Discovery {
    /// Uses the system's name servers if none are given.
    pub fn new(source: Source, nameservers: &[SocketAddr]) -> Result<Discovery, String> {
        let resolver = resolver(nameservers)
            .map_err(|error| format!("{source}: cannot set up a DNS resolver: {error}"))?;
        Ok(Discovery { source, resolver, roster: Roster::default() })
    }

    /// Asks again. On an error the members stay as they were.
    pub async fn refresh(&mut self, now: Instant, grace: Duration) -> Result<(), String> {
        let seen = match &self.source {
            Source::Dns(host, port) => self.hosts(host, *port).await,
            Source::Srv(name) => self.services(name).await,
            Source::ElastiCache(host, port) => self.cluster(host, *port).await,
        };
        seen.and_then(|seen| self.roster.merge(seen, now, grace))
            .map_err(|cause| format!("{}: {cause}", self.source))
    }

    /// Sorted by name, or by address where there are no names.
    pub fn members(&self) -> Vec<Found> {
        self.roster.members()
    }

    async fn hosts(&self, host: &str, port: u16) -> Result<Vec<Sighting>, String> {
        let unnamed = |ip| Sighting { name: None, addresses: vec![tcp(ip, port)] };
        Ok(self.ips(host).await?.into_iter().map(unnamed).collect())
    }

    async fn services(&self, name: &str) -> Result<Vec<Sighting>, String> {
        let name = Name::from_ascii(name).map_err(|error| error.to_string())?;
        let answer = ask_dns(self.resolver.srv_lookup(name)).await?;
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

    async fn cluster(&self, host: &str, port: u16) -> Result<Vec<Sighting>, String> {
        let mut nodes: Vec<_> =
            self.ips(host).await?.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
        // Any node can answer, and a silent one must not be asked first every time.
        fastrand::shuffle(&mut nodes);
        let ask = async {
            let mut stream = TcpStream::connect(nodes.as_slice()).await.map_err(unreachable)?;
            stream.write_all(b"config get cluster\r\n").await.map_err(unreachable)?;
            read_cluster(stream).await
        };
        timeout(STEP_TIMEOUT, ask).await.map_err(|_| silent("the endpoint"))?
    }

    /// Sorted, and of one family, so that a dual-stack host is not counted twice.
    async fn ips(&self, host: &str) -> Result<Vec<IpAddr>, String> {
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
        match self.resolver.lookup(name, kind).await {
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

fn silent(who: &str) -> String {
    format!("{who} did not answer within {STEP_TIMEOUT:?}")
}

fn unreachable(error: std::io::Error) -> String {
    format!("cannot ask the endpoint: {error}")
}

fn tcp(ip: IpAddr, port: u16) -> Address {
    Address::Tcp(ip.to_string(), port)
}

/// Reads `CONFIG cluster 0 <length>`, a version line, a line of nodes, a blank line and `END`.
///
/// It goes by lines, since the length is wrong even in the example that AWS documents.
async fn read_cluster(stream: impl AsyncRead + Unpin) -> Result<Vec<Sighting>, String> {
    let mut lines = BufReader::new(stream.take(MAX_REPLY_BYTES)).lines();
    let mut next = async || {
        let line = lines.next_line().await.map_err(unreachable)?;
        line.ok_or(format!("the reply ended early or is over {MAX_REPLY_BYTES} bytes"))
    };
    let header = next().await?;
    if !header.starts_with("CONFIG cluster ") {
        return Err(format!(
            "`config get cluster` was answered with {:?}; give the cluster's configuration endpoint",
            excerpt(&header)
        ));
    }
    let _version = next().await?;
    let nodes = next().await?;
    loop {
        match next().await?.trim() {
            "" => {}
            "END" => return nodes.split_ascii_whitespace().map(parse_node).collect(),
            other => return Err(format!("the reply has {:?} in place of END", excerpt(other))),
        }
    }
}

fn parse_node(node: &str) -> Result<Sighting, String> {
    let invalid = || format!("the reply lists {:?}, which is not `host|ip|port`", excerpt(node));
    let [host, ip, port] = node.splitn(3, '|').collect::<Vec<_>>()[..] else {
        return Err(invalid());
    };
    let (true, Ok(port @ 1..)) = (is_host_name(host), port.parse::<u16>()) else {
        return Err(invalid());
    };
    let address = match ip {
        "" => Address::Tcp(host.into(), port),
        _ => tcp(ip.parse().map_err(|_| invalid())?, port),
    };
    Ok(Sighting { name: Some(format!("{host}:{port}")), addresses: vec![address] })
}

fn excerpt(text: &str) -> String {
    text.chars().take(100).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(30);

    fn sight(name: &str, addresses: &[&str]) -> Sighting {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        Sighting { name: Some(name.into()), addresses }
    }

    fn listed(roster: &Roster) -> String {
        let show = |found: Found| format!("{}={}", found.name.unwrap(), found.address);
        roster.members().into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn sources_round_trip_or_are_refused() {
        for text in ["dns+a.b:1", "dnssrv+_mc._tcp.a.", "elasticache+[::1]:11211"] {
            assert_eq!(text.parse::<Source>().unwrap().to_string(), text);
        }
        for text in ["", "a:1", "dns+a", "dns+a:0", "dns+a..b:1", "dns+/a", "dnssrv+a:1"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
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

    #[tokio::test]
    async fn a_cluster_reply_is_read_whole_or_not_at_all() {
        let reply = b"CONFIG cluster 0 31\r\n12\na.c|10.0.0.1|11211 b.c||7\n\r\nEND\r\n";
        let nodes = [sight("a.c:11211", &["10.0.0.1:11211"]), sight("b.c:7", &["b.c:7"])];
        assert_eq!(read_cluster(&reply[..]).await.unwrap(), nodes);
        for cut in 0..reply.len() - 2 {
            assert!(read_cluster(&reply[..cut]).await.is_err(), "{cut}");
        }
        assert!(read_cluster(&b"ERROR\r\n"[..]).await.unwrap_err().contains("ERROR"));
        assert!(read_cluster(tokio::io::repeat(b'a')).await.is_err());
        for node in ["a", "a|1", "a|x|1", "a||0", "a||1|2", "|10.0.0.1|1", "a\"||1"] {
            assert!(parse_node(node).is_err(), "{node}");
        }
    }
}
