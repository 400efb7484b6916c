//! The TOML file's keys and their defaults, as written. `docs/configuration.md` explains each.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::values::{Admin, Network, Prefixes, Size, Span, Text, millis};
use crate::logging::{Format, Level};
use crate::net::Address;
use crate::pool::discovery::{Label, Source};
use crate::pool::placement::{Hash, Scheme, Variant};
use crate::pool::{Hedge, Rejoin};
use crate::units::MIB;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub threads: Option<usize>,
    pub admin: Option<Text<Admin>>,
    pub routes: Option<PathBuf>,
    pub zone: Option<String>,
    pub read_errors: ReadErrors,
    pub buffer_memory: Option<Text<Size<MIB>>>,
    pub hot_keys: Option<bool>,
    pub mask_keys: Prefixes,
    pub tools_allow: Option<Vec<Text<Network>>>,
    pub nameservers: Vec<Text<SocketAddr>>,
    pub limits: Limits,
    pub log: Log,
    pub shutdown: Shutdown,
    pub listen: Vec<Listen>,
    pub pools: BTreeMap<String, Pool>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum ReadErrors {
    #[default]
    Error,
    Miss,
}

#[derive(Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_connections: usize,
    pub max_value: Option<Text<Size<1>>>,
    pub max_line: Text<Size<1>>,
    pub client_requests: usize,
    pub client_bytes: Text<Size<1>>,
    pub handshake: Text<Span>,
    pub lua_memory: Text<Size<MIB>>,
    pub lua_time: Text<Span>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: 65_536,
            max_value: None,
            max_line: Text(Size(4 * MIB)),
            client_requests: 256,
            client_bytes: Text(Size(4 * MIB)),
            handshake: millis(10_000),
            lua_memory: Text(Size(64 * MIB)),
            lua_time: millis(25),
        }
    }
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: Format,
    pub level: Level,
    pub slow: Option<Text<Span>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    pub delay: Text<Span>,
    pub deadline: Text<Span>,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { delay: millis(0), deadline: millis(10_000) }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    pub address: Option<Text<Address>>,
    pub name: Option<String>,
    pub pool: Option<String>,
    pub flush_all: Option<bool>,
    pub read_errors: Option<ReadErrors>,
    pub allow: Option<Vec<Text<Network>>>,
    pub mode: Option<String>,
    pub users: Option<PathBuf>,
    pub tls: Option<ListenTls>,
}

impl Listen {
    pub fn is_guarded(&self) -> bool {
        self.allow.is_some() || self.users.is_some() || self.tls.is_some()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListenTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

#[derive(Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub servers: Option<Vec<ServerEntry>>,
    pub discover: Option<Text<Source>>,
    pub embedded: Option<Embedded>,
    pub placement: Scheme,
    pub placement_variant: Option<Variant>,
    pub hash: Option<Hash>,
    pub hash_tag: Option<String>,
    pub hash_stop: Option<String>,
    pub hash_skip_prefix: Option<String>,
    pub salt: Option<String>,
    pub replicas: usize,
    pub min_writes: usize,
    pub repair: bool,
    pub hedge: Text<Hedge>,
    pub spread_reads: bool,
    pub down_if_slow: bool,
    pub zone: Option<String>,
    pub warm_for: Text<Span>,
    pub refill: bool,
    pub refill_rate: Text<Size<MIB>>,
    pub timeout: Text<Span>,
    pub probe_interval: Text<Span>,
    pub max_failures: u32,
    pub missed_writes: usize,
    pub share_missed_writes: bool,
    pub rejoin: Rejoin,
    pub connections: usize,
    pub max_requests: usize,
    pub max_bytes: Text<Size<1>>,
    pub discover_interval: Text<Span>,
    pub discover_grace: Text<Span>,
    pub discover_label: Label,
    pub tls: Option<PoolTls>,
    pub username: Option<String>,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            servers: None,
            discover: None,
            embedded: None,
            placement: Scheme::default(),
            placement_variant: None,
            hash: None,
            hash_tag: None,
            hash_stop: None,
            hash_skip_prefix: None,
            salt: None,
            replicas: 1,
            min_writes: 1,
            repair: false,
            hedge: Text(Hedge::Auto),
            spread_reads: false,
            down_if_slow: false,
            zone: None,
            warm_for: millis(0),
            refill: true,
            refill_rate: Text(Size(20 * MIB)),
            timeout: millis(1000),
            probe_interval: millis(1000),
            max_failures: 3,
            missed_writes: 100_000,
            share_missed_writes: true,
            rejoin: Rejoin::default(),
            connections: 1,
            max_requests: 16_384,
            max_bytes: Text(Size(16 * MIB)),
            discover_interval: millis(5000),
            discover_grace: millis(60_000),
            discover_label: Label::default(),
            tls: None,
            username: None,
            password: None,
            password_file: None,
        }
    }
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Embedded {
    pub memory: Option<Text<Size<MIB>>>,
    pub max_item: Option<Text<Size<1>>>,
    pub growth_factor: Option<f64>,
    pub min_chunk: Option<Text<Size<1>>>,
    pub dir: Option<PathBuf>,
    pub disk: Option<Text<Size<MIB>>>,
    pub disk_write_rate: Option<Text<Size<MIB>>>,
    pub max_downtime: Option<Text<Span>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct PoolTls {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub name: Option<String>,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Server {
    pub address: Text<Address>,
    pub name: Option<String>,
    pub weight: Option<f64>,
    /// `false` exempts it from the pool's `tls`.
    pub tls: Option<bool>,
    pub zone: Option<String>,
    #[serde(default)]
    pub drain: bool,
}

impl From<Address> for Server {
    fn from(address: Address) -> Self {
        Self {
            address: Text(address),
            name: None,
            weight: None,
            tls: None,
            zone: None,
            drain: false,
        }
    }
}

/// An address alone, or a table. An untagged enum would lose the place of an error.
#[derive(PartialEq)]
pub struct ServerEntry(pub Server);

impl<'de> Deserialize<'de> for ServerEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Server;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("\"host:port\" or { address = \"host:port\", ... }")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Server, E> {
                text.parse::<Address>().map(Server::from).map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Server, A::Error> {
                Server::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Either).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table under this heading of the manual, with each default that it gives spelt out.
    fn documented<T: de::DeserializeOwned>(heading: &str, count: usize) -> T {
        let manual = include_str!("../../docs/configuration.md");
        let section = manual.split("\n### ").find(|it| it.starts_with(heading)).unwrap();
        let setting = |row: &str| {
            let (key, rest) = row.strip_prefix("| `")?.split_once('`')?;
            let default = rest.split(" | ").nth(1)?.trim_matches('`');
            match default.split_once(' ') {
                Some((number, "MiB")) => Some(format!("{key} = \"{number}MiB\"")),
                None if default != "None" => Some(format!("{key} = {default}")),
                _ => None,
            }
        };
        let settings = Vec::from_iter(section.lines().filter_map(setting));
        assert_eq!(settings.len(), count, "{settings:?}");
        toml::from_str(&settings.join("\n")).unwrap()
    }

    #[test]
    fn the_manual_gives_the_real_defaults() {
        assert!(documented::<Pool>("`[pools.NAME]`", 21) == Pool::default());
        assert!(documented::<Limits>("`[limits]`", 7) == Limits::default());
        assert!(documented::<Log>("`[log]`", 2) == Log::default());
        assert!(documented::<Shutdown>("`[shutdown]`", 2) == Shutdown::default());
    }
}
