//! The `discover` setting: where a pool's members are looked up.

use std::fmt;
use std::str::FromStr;

use crate::net::Address;

const MAX_NAME_BYTES: usize = 254;

#[derive(Clone, PartialEq, Debug)]
pub enum Source {
    Dns(String, u16),
    Srv(String),
    ElastiCache(String, u16),
}

/// The `discover_label` setting: what a member that has a name is placed by.
#[derive(Clone, Copy, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Label {
    /// `host:port`, under every scheme.
    #[default]
    Exact,
    /// As if `servers` listed it by its host name.
    Host,
    /// As if `servers` listed it by its IP address.
    Ip,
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
pub fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    name.len() <= MAX_NAME_BYTES && name.strip_suffix('.').unwrap_or(name).split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_round_trip_or_are_refused() {
        for text in ["dns+a.b:1", "dnssrv+_mc._tcp.a.", "elasticache+[::1]:11211"] {
            assert_eq!(text.parse::<Source>().unwrap().to_string(), text);
        }
        for text in ["", "a:1", "dns+a", "dns+a:0", "dns+a..b:1", "dns+/a", "dnssrv+a:1"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }
}
