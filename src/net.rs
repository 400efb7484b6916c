//! The byte streams that clients and servers are reached over.

use std::any::Any;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use tokio::io::{AsyncRead, AsyncWrite};

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Unpin + Any> Duplex for T {}

/// TCP or a Unix socket, with or without TLS.
pub type Stream = Box<dyn Duplex>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(String, u16),
    Udp(String, u16),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("unix:").or(text.starts_with('/').then_some(text)) {
            return match path {
                "" => Err("`unix:` needs a path, as in `unix:/run/memcached.sock`".into()),
                _ => Ok(Self::Unix(path.into())),
            };
        }
        let udp = text.strip_prefix("udp:").filter(|rest| rest.contains(':'));
        let invalid = || {
            format!(
                "{text:?} is not an address; write `host:port`, `[::1]:port` or `unix:/path`, \
                 as in `127.0.0.1:11211`"
            )
        };
        let (host, port) = udp.unwrap_or(text).rsplit_once(':').ok_or_else(invalid)?;
        let port = port.parse().map_err(|_| invalid())?;
        let is_name = |host: &str| {
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c))
        };
        let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(inner) if inner.parse::<std::net::Ipv6Addr>().is_ok() => inner,
            None if is_name(host) => host,
            _ => return Err(invalid()),
        };
        Ok(if udp.is_some() { Self::Udp(host.into(), port) } else { Self::Tcp(host.into(), port) })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Udp(host, port) => write!(f, "udp:{}", Self::Tcp(host.clone(), *port)),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}
