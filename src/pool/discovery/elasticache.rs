//! Asks an ElastiCache configuration endpoint for its cluster's nodes.

use std::net::{IpAddr, SocketAddr};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::roster::Sighting;
use super::source::is_host_name;
use super::{STEP_TIMEOUT, silent, tcp};
use crate::net::Address;

const MAX_REPLY_BYTES: u64 = 1 << 20;

pub async fn nodes(ips: Vec<IpAddr>, port: u16) -> Result<Vec<Sighting>, String> {
    let mut nodes = Vec::from_iter(ips.into_iter().map(|ip| SocketAddr::new(ip, port)));
    // Any node can answer, and a silent one must not be asked first every time.
    fastrand::shuffle(&mut nodes);
    let ask = async {
        let mut stream = TcpStream::connect(nodes.as_slice()).await.map_err(unreachable)?;
        stream.write_all(b"config get cluster\r\n").await.map_err(unreachable)?;
        read_cluster(stream).await
    };
    timeout(STEP_TIMEOUT, ask).await.map_err(|_| silent("the endpoint"))?
}

fn unreachable(error: std::io::Error) -> String {
    format!("cannot ask the endpoint: {error}")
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

    fn sight(name: &str, address: &str) -> Sighting {
        Sighting { name: Some(name.into()), addresses: vec![address.parse().unwrap()] }
    }

    #[tokio::test]
    async fn a_cluster_reply_is_read_whole_or_not_at_all() {
        let reply = b"CONFIG cluster 0 31\r\n12\na.c|10.0.0.1|11211 b.c||7\n\r\nEND\r\n";
        let nodes = [sight("a.c:11211", "10.0.0.1:11211"), sight("b.c:7", "b.c:7")];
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
