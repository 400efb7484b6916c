//! Asks an ElastiCache configuration endpoint for its cluster's nodes.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::roster::Sighting;
use super::source::is_host_name;
use super::tcp;
use crate::net::Address;
use crate::pool::Tls;
use crate::pool::dial::{connect_to_any, secure};

const MAX_REPLY_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(3);
/// A cluster that is made anew counts from 1 again, so an older version is not refused for ever.
const LONGEST_LAG: Duration = Duration::from_secs(60);

/// The version of a cluster's list of nodes, and the nodes.
type Cluster = (u64, Vec<Sighting>);

/// Keeps a node that lags from undoing a change.
#[derive(Default)]
pub struct Versions {
    current: u64,
    older_since: Option<Instant>,
}

impl Versions {
    pub fn at(current: u64) -> Self {
        Self { current, older_since: None }
    }

    pub fn check(&mut self, version: u64, now: Instant) -> Result<(), String> {
        if version < self.current && now < *self.older_since.get_or_insert(now) + LONGEST_LAG {
            return Err(format!("the reply has version {version}, older than {}", self.current));
        }
        Ok(())
    }
}

pub async fn nodes(ips: Vec<IpAddr>, port: u16, tls: Option<&Tls>) -> Result<Cluster, String> {
    let mut nodes = Vec::from_iter(ips.into_iter().map(|ip| SocketAddr::new(ip, port)));
    // Any node can answer, and a silent one must not be asked first every time.
    fastrand::shuffle(&mut nodes);
    let ask = async {
        let stream = connect_to_any(&nodes, PATIENCE).await.map_err(unreachable)?;
        let mut stream = secure(stream, tls).await.map_err(unreachable)?;
        stream.write_all(b"config get cluster\r\n").await.map_err(unreachable)?;
        stream.flush().await.map_err(unreachable)?;
        read_cluster(stream).await
    };
    let silent = |_| format!("the endpoint did not answer within {PATIENCE:?}");
    timeout(PATIENCE, ask).await.map_err(silent)?
}

fn unreachable(error: std::io::Error) -> String {
    format!("cannot ask the endpoint: {error}")
}

/// Reads `CONFIG cluster 0 <length>`, a version line, a line of nodes, a blank line and `END`.
///
/// It goes by lines, since the length is wrong even in the example that AWS documents.
async fn read_cluster(stream: impl AsyncRead + Unpin) -> Result<Cluster, String> {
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
    let version = next().await?.trim().parse().unwrap_or(0);
    let nodes = next().await?;
    loop {
        match next().await?.trim() {
            "" => {}
            "END" => break,
            other => return Err(format!("the reply has {:?} in place of END", excerpt(other))),
        }
    }
    Ok((version, nodes.split_ascii_whitespace().map(parse_node).collect::<Result<_, _>>()?))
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
    Ok(Sighting {
        name: Some(format!("{host}:{port}")),
        addresses: vec![address],
        unresolved: None,
    })
}

fn excerpt(text: &str) -> String {
    text.chars().take(100).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sight(name: &str, address: &str) -> Sighting {
        Sighting {
            name: Some(name.into()),
            addresses: vec![address.parse().unwrap()],
            unresolved: None,
        }
    }

    #[test]
    fn an_older_version_is_refused_until_it_has_lasted() {
        let (mut versions, start) = (Versions::at(5), Instant::now());
        assert!(versions.check(5, start).is_ok() && versions.check(6, start).is_ok());
        assert!(versions.check(4, start + LONGEST_LAG).is_err());
        assert!(versions.check(1, start + LONGEST_LAG * 3 / 2).is_err());
        assert!(versions.check(1, start + LONGEST_LAG * 2).is_ok());
    }

    #[tokio::test]
    async fn a_cluster_reply_is_read_whole_or_not_at_all() {
        let reply = b"CONFIG cluster 0 31\r\n12\na.c|10.0.0.1|11211 b.c||7\n\r\nEND\r\n";
        let nodes = [sight("a.c:11211", "10.0.0.1:11211"), sight("b.c:7", "b.c:7")];
        assert_eq!(read_cluster(&reply[..]).await.unwrap(), (12, nodes.into()));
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
