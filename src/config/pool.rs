//! A `[pools.NAME]` table, checked.

use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::file::{self, Embedded, PoolTls, Server};
use super::values::Text;
use super::{Reader, tls};
use crate::net::Address;
use crate::pool::placement::Options;
use crate::pool::{Named, Remote, Resolver, Tls};
use crate::store;

pub const MOST_REPLICAS: usize = 8;
/// Enough for an upgrade or a reboot.
const MAX_DOWNTIME: Duration = Duration::from_secs(600);

pub struct Pool {
    pub name: String,
    pub settings: file::Pool,
    pub placement: Options,
    pub store: Option<store::Settings>,
    /// With a fingerprint of its files.
    tls: Option<(TlsConnector, u64)>,
    credentials: Option<String>,
}

impl Pool {
    pub(super) fn check(
        name: String,
        pool: file::Pool,
        reader: &mut Reader<'_>,
    ) -> Result<Self, String> {
        check_servers(&pool, reader)?;
        check_ranges(&pool, reader)?;
        let placement = Options {
            scheme: pool.placement,
            hash: pool.hash,
            hash_tag: pool.hash_tag.clone(),
            hash_stop: pool.hash_stop.clone(),
            hash_skip_prefix: pool.hash_skip_prefix.clone(),
            salt: pool.salt.clone(),
            variant: pool.placement_variant,
        };
        Ok(Self {
            name,
            placement,
            store: pool.embedded.as_ref().map(|it| store_settings(it, reader)).transpose()?,
            tls: pool.tls.as_ref().map(|it| connector(it, reader)).transpose()?,
            credentials: credentials(&pool, reader)?,
            settings: pool,
        })
    }

    /// How to secure a connection to this host, if the pool has `tls`.
    pub fn tls(&self, host: Option<&str>) -> Result<Option<Tls>, String> {
        let Some((connector, fingerprint)) = &self.tls else { return Ok(None) };
        let name = self.settings.tls.as_ref().and_then(|tls| tls.name.as_deref()).or(host);
        let name = name.and_then(|name| ServerName::try_from(name.to_owned()).ok());
        let name = name.ok_or("set `tls.name` to the name in the servers' certificates")?;
        Ok(Some(Tls { connector: connector.clone(), name, fingerprint: *fingerprint }))
    }

    /// How to reach one of its servers. `discovered_as` is the host that an SRV record named.
    pub fn remote(
        &self,
        server: &Server,
        discovered_as: Option<&str>,
        resolver: &Arc<Resolver>,
    ) -> Result<Remote, String> {
        let settings = &self.settings;
        let host = match &server.address.0 {
            Address::Tcp(host, _) => Some(host.as_str()),
            _ => None,
        };
        Ok(Remote {
            address: server.address.0.clone(),
            named: Named::of(&server.address.0, resolver),
            timeout: settings.timeout.duration(),
            connections: settings.connections,
            max_requests: settings.max_requests,
            max_bytes: settings.max_bytes.bytes(),
            tls: if server.tls == Some(false) { None } else { self.tls(discovered_as.or(host))? },
            credentials: self.credentials.clone(),
        })
    }
}

fn check_servers(pool: &file::Pool, reader: &Reader<'_>) -> Result<(), String> {
    let kinds = [pool.servers.is_some(), pool.discover.is_some(), pool.embedded.is_some()];
    let one_kind = "a pool needs exactly one of `servers`, `discover` and `embedded`";
    reader.require(kinds.iter().filter(|&&given| given).count() == 1, "", one_kind)?;
    let most_replicas = pool.servers.as_ref().map_or(MOST_REPLICAS, Vec::len);
    reader.require(most_replicas > 0, "servers", "list at least one server")?;
    let most_replicas = if pool.embedded.is_some() { 1 } else { most_replicas.min(MOST_REPLICAS) };
    reader.within("replicas", pool.replicas, 1..=most_replicas)?;
    for (index, entry) in pool.servers.iter().flatten().enumerate() {
        let reachable = matches!(entry.0.address.0, Address::Tcp(_, 1..) | Address::Unix(_));
        reader.require(
            reachable,
            &format!("servers.{index}"),
            "a server needs a TCP port or a Unix socket",
        )?;
        let can_secure = entry.0.tls != Some(true) || pool.tls.is_some();
        reader.require(can_secure, &format!("servers.{index}.tls"), "give the pool `tls = {}`")?;
        if entry.0.drain {
            let key = format!("servers.{index}.drain");
            let staying = pool.servers.iter().flatten().filter(|it| !it.0.drain).count();
            reader.require(
                staying >= pool.replicas,
                &key,
                "leaves fewer servers than `replicas`",
            )?;
            let can_move = pool.refill && pool.share_missed_writes;
            reader.require(can_move, &key, "needs `refill` and `share_missed_writes`")?;
        }
    }
    Ok(())
}

fn check_ranges(pool: &file::Pool, reader: &Reader<'_>) -> Result<(), String> {
    reader.within("min_writes", pool.min_writes, 1..=pool.replicas)?;
    reader.within("refill_rate", pool.refill_rate.bytes(), 1024..=1 << 40)?;
    reader.within("connections", pool.connections, 1..=64)?;
    reader.within("max_failures", pool.max_failures, 1..=1000)?;
    reader.within("missed_writes", pool.missed_writes, 0..=100_000_000)?;
    reader.within("max_requests", pool.max_requests, 1..=1 << 24)?;
    reader.within("max_bytes", pool.max_bytes.bytes(), 1024..=1 << 30)?;
    reader.at_least_a_millisecond("timeout", pool.timeout)?;
    reader.at_least_a_millisecond("probe_interval", pool.probe_interval)?;
    reader.at_least_a_millisecond("discover_interval", pool.discover_interval)
}

fn store_settings(embedded: &Embedded, reader: &Reader<'_>) -> Result<store::Settings, String> {
    let default = store::Settings::default();
    for (key, is_given, needed, has_it) in [
        ("disk", embedded.disk.is_some(), "dir", embedded.dir.is_some()),
        ("max_downtime", embedded.max_downtime.is_some(), "dir", embedded.dir.is_some()),
        ("disk_write_rate", embedded.disk_write_rate.is_some(), "disk", embedded.disk.is_some()),
    ] {
        reader.require(has_it || !is_given, "embedded", &format!("`{key}` needs `{needed}`"))?;
    }
    let is_named = embedded.dir.as_ref().is_none_or(|dir| !dir.as_os_str().is_empty());
    reader.require(is_named, "embedded", "`dir` is empty; name a directory")?;
    let settings = store::Settings {
        memory: embedded.memory.map_or(default.memory, Text::bytes),
        max_item: embedded.max_item.map_or(default.max_item, Text::bytes),
        growth_factor: embedded.growth_factor.unwrap_or(default.growth_factor),
        min_chunk: embedded.min_chunk.map_or(default.min_chunk, Text::bytes),
        dir: embedded.dir.as_ref().map(|dir| store::Dir {
            path: reader.folder.join(dir),
            disk: embedded.disk.map(Text::bytes),
            write_rate: embedded.disk_write_rate.map(Text::bytes),
            max_downtime: embedded.max_downtime.map_or(MAX_DOWNTIME, Text::duration),
        }),
    };
    settings.check().map_err(|cause| reader.error("embedded", cause))?;
    Ok(settings)
}

fn connector(settings: &PoolTls, reader: &Reader<'_>) -> Result<(TlsConnector, u64), String> {
    let paired = settings.cert.is_some() == settings.key.is_some();
    reader.require(paired, "tls", "give both `cert` and `key`, or neither")?;
    let (identity, mut fingerprint) = (settings.cert.as_deref().zip(settings.key.as_deref()), 0);
    let connector = tls::connector(settings.ca.as_deref(), identity, &mut |path| {
        reader.read(path).inspect(|bytes| fingerprint = xxh3_64_with_seed(bytes, fingerprint))
    });
    Ok((connector.map_err(|cause| reader.error("tls", cause))?, fingerprint))
}

fn credentials(pool: &file::Pool, reader: &Reader<'_>) -> Result<Option<String>, String> {
    let password = match (&pool.username, &pool.password, &pool.password_file) {
        (None, None, None) => return Ok(None),
        (Some(_), Some(password), None) => password.clone(),
        (Some(_), None, Some(path)) => {
            let file = reader.read(path).map_err(|cause| reader.error("password_file", cause))?;
            String::from_utf8_lossy(&file)
                .trim_start_matches('\u{feff}')
                .trim_end_matches(['\r', '\n'])
                .into()
        }
        _ => {
            return Err(reader
                .error("username", "give `username` with either `password` or `password_file`"));
        }
    };
    let username = pool.username.as_deref().unwrap_or_default();
    reader.require(!username.contains([' ', '\r', '\n']), "username", "cannot hold a space")?;
    reader.require(!password.contains(['\r', '\n']), "password", "must be one line")?;
    Ok(Some(format!("{username} {password}")))
}
