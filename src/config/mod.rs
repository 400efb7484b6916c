//! Flags and a TOML file, read and checked. Every error names the file, the line and the cause.

mod document;
pub mod file;
mod listener;
mod pool;
mod sources;
mod tls;
mod users;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use document::Document;
use file::{Admin, Embedded, File, Listen, ServerEntry, Size, Text};
pub use listener::Listener;
pub use pool::Pool;
pub use sources::Sources;

use crate::logging::{Format, Level};
use crate::net::Address;
use crate::units::{MIB, suggest};

/// The flags that choose and override a config.
#[derive(Clone, Default, clap::Args)]
pub struct Flags {
    /// A TOML config, reloaded when it changes and on SIGHUP
    #[arg(short, long, env = "SHUNTLY_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A memcached server of the one sharded pool; repeatable
    #[arg(
        short,
        long,
        env = "SHUNTLY_SERVER",
        value_name = "ADDR",
        value_delimiter = ',',
        conflicts_with = "config"
    )]
    pub server: Vec<Address>,
    /// host:port, unix:PATH or udp:host:port; repeatable [default: 127.0.0.1:11211]
    #[arg(short, long, env = "SHUNTLY_LISTEN", value_name = "ADDR", value_delimiter = ',')]
    pub listen: Vec<Address>,
    /// Where to serve metrics and the status page [default: 127.0.0.1:9150]
    #[arg(long, env = "SHUNTLY_ADMIN", value_name = "ADDR|off")]
    pub admin: Option<Admin>,
    /// Worker threads [default: the CPUs that the cgroup allows]
    #[arg(short, long, env = "SHUNTLY_THREADS", value_name = "N")]
    pub threads: Option<usize>,
    /// Memory of the embedded pool; a bare number is MiB [default: 64]
    #[arg(short, long, env = "SHUNTLY_MEMORY", value_name = "SIZE")]
    pub memory: Option<Size<MIB>>,
    /// [default: text]
    #[arg(long, env = "SHUNTLY_LOG_FORMAT")]
    pub log_format: Option<Format>,
    /// [default: info]
    #[arg(long, env = "SHUNTLY_LOG_LEVEL")]
    pub log_level: Option<Level>,
}

pub struct Config {
    pub threads: usize,
    pub admin: Option<Address>,
    pub routes: Option<PathBuf>,
    pub zone: Option<String>,
    pub buffer_memory: Option<usize>,
    pub max_value: usize,
    pub hot_keys: bool,
    pub nameservers: Vec<std::net::SocketAddr>,
    pub limits: file::Limits,
    pub log: file::Log,
    pub shutdown: file::Shutdown,
    pub listeners: Vec<Arc<Listener>>,
    pub pools: Vec<Pool>,
    pub warnings: Vec<String>,
    pub document: Document,
    pub sources: Sources,
}

/// Reads the files that a table names, and words errors about its keys.
struct Reader<'a> {
    document: &'a Document,
    sources: &'a Sources,
    folder: &'a Path,
    table: String,
    warnings: Vec<String>,
}

impl Reader<'_> {
    fn read(&self, path: &Path) -> Result<Vec<u8>, String> {
        self.sources.read(&self.folder.join(path))
    }

    fn error(&self, key: &str, cause: impl Display) -> String {
        self.document.error(format!("{}.{key}", self.table).trim_matches('.'), cause)
    }

    fn warn(&mut self, key: &str, cause: impl Display) {
        self.warnings.push(self.error(key, cause));
    }

    fn require(&self, holds: bool, key: &str, cause: &str) -> Result<(), String> {
        if holds { Ok(()) } else { Err(self.error(key, cause)) }
    }

    fn within<T: PartialOrd + Display>(
        &self,
        key: &str,
        value: T,
        range: RangeInclusive<T>,
    ) -> Result<(), String> {
        let cause = format!(
            "{value} is out of range; it must be from {} to {}",
            range.start(),
            range.end()
        );
        self.require(range.contains(&value), key, &cause)
    }
}

impl Config {
    /// `sources` records every file that was tried, whether or not loading succeeds.
    pub fn load(flags: &Flags, sources: &Sources) -> Result<Self, String> {
        let (document, mut file) = match &flags.config {
            Some(path) => Document::parse(path, &sources.read(path)?)?,
            None => (Document::default(), File::default()),
        };
        apply(flags, &mut file)?;
        let folder = flags.config.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        let mut reader =
            Reader { document: &document, sources, folder, table: String::new(), warnings: vec![] };
        check_top_level(&file, &reader)?;
        let listeners = check_listeners(&mut file, &mut reader)?;
        let mut pools = Vec::new();
        for (name, pool) in file.pools {
            reader.table = format!("pools.{name}");
            pools.push(Pool::check(name, pool, &mut reader)?);
        }
        let largest_item =
            pools.iter().filter_map(|pool| Some(pool.store.as_ref()?.max_item)).max();
        Ok(Self {
            threads: file
                .threads
                .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, Into::into)),
            admin: file
                .admin
                .map_or(Some(Address::Tcp("127.0.0.1".into(), 9150)), |admin| admin.0.0),
            routes: file.routes.map(|path| folder.join(path)),
            zone: file.zone.filter(|zone| !zone.is_empty()),
            buffer_memory: file.buffer_memory.map(Text::bytes),
            max_value: file
                .limits
                .max_value
                .map_or(largest_item.unwrap_or(0).max(MIB), Text::bytes),
            hot_keys: file.hot_keys.unwrap_or(true),
            nameservers: file.nameservers.into_iter().map(|address| address.0).collect(),
            limits: file.limits,
            log: file.log,
            shutdown: file.shutdown,
            listeners,
            pools,
            warnings: reader.warnings,
            sources: sources.clone(),
            document,
        })
    }

    pub fn listener(&self, address: &Address) -> Option<&Arc<Listener>> {
        self.listeners.iter().find(|listener| listener.address == *address)
    }

    /// The settings in which `newer` differs that only a restart can change.
    pub fn needs_restart(&self, newer: &Self) -> Vec<String> {
        let fixed = [
            ("threads", self.threads != newer.threads),
            ("admin", self.admin != newer.admin),
            ("log.format", self.log.format != newer.log.format),
            ("log.level", self.log.level != newer.log.level),
        ];
        fixed.into_iter().filter(|(_, changed)| *changed).map(|(key, _)| key.into()).collect()
    }
}

fn apply(flags: &Flags, file: &mut File) -> Result<(), String> {
    if flags.config.is_none() {
        let servers =
            Vec::from_iter(flags.server.iter().map(|address| ServerEntry(address.clone().into())));
        let pool = match servers.is_empty() {
            true => file::Pool { embedded: Some(Embedded::default()), ..file::Pool::default() },
            false => file::Pool { servers: Some(servers), ..file::Pool::default() },
        };
        file.pools.insert("main".into(), pool);
    }
    if let Some(memory) = flags.memory {
        let mut embedded = file.pools.values_mut().filter_map(|pool| pool.embedded.as_mut());
        match (embedded.next(), embedded.next()) {
            (Some(only), None) => only.memory = Some(Text(memory)),
            (None, _) => {
                return Err(
                    "--memory sizes the embedded pool, and there is none; leave it out".into()
                );
            }
            _ => {
                return Err(
                    "--memory cannot choose among several embedded pools; size them in the file"
                        .into(),
                );
            }
        }
    }
    if !flags.listen.is_empty() {
        file.listen = listen_on(&flags.listen, std::mem::take(&mut file.listen))?;
    } else if file.listen.is_empty() {
        file.listen = listen_on(&[Address::Tcp("127.0.0.1".into(), 11211)], Vec::new())?;
    }
    file.threads = flags.threads.or(file.threads);
    file.admin = flags.admin.clone().map(Text).or(file.admin.take());
    file.log.format = flags.log_format.unwrap_or(file.log.format);
    file.log.level = flags.log_level.unwrap_or(file.log.level);
    Ok(())
}

/// A flag moves a listener and keeps its other settings, so that it never sheds a guard.
fn listen_on(addresses: &[Address], mut configured: Vec<Listen>) -> Result<Vec<Listen>, String> {
    let guarded =
        configured.iter().any(|it| it.users.is_some() || it.tls.is_some() || it.allow.is_some());
    if configured.len() != addresses.len() {
        if guarded {
            return Err("--listen would drop a listener's `allow`, `users` or `tls`; give it once per [[listen]], in order".into());
        }
        configured = addresses.iter().map(|_| Listen::default()).collect();
    }
    let moved = configured.into_iter().zip(addresses);
    Ok(moved
        .map(|(listen, address)| Listen { address: Some(Text(address.clone())), ..listen })
        .collect())
}

fn check_top_level(file: &File, reader: &Reader<'_>) -> Result<(), String> {
    let limits = &file.limits;
    reader.require(
        !file.pools.is_empty(),
        "pools",
        "there is no pool; add a [pools.NAME] table",
    )?;
    let all_tied = file.listen.iter().all(|listen| listen.pool.is_some());
    let routed = file.routes.is_some() || file.pools.len() == 1 || all_tied;
    reader.require(
        routed,
        "routes",
        "with several pools, name a Lua file that chooses among them",
    )?;
    if let Some(routes) = &file.routes {
        reader.read(routes).map_err(|cause| reader.error("routes", cause))?;
    }
    reader.within("threads", file.threads.unwrap_or(1), 1..=1024)?;
    reader.within("limits.max_connections", limits.max_connections, 1..=1 << 24)?;
    reader.within("limits.max_value", limits.max_value.map_or(MIB, Text::bytes), 1..=512 * MIB)?;
    reader.within("limits.max_line", limits.max_line.bytes(), 1024..=64 * MIB)?;
    reader.within("limits.client_requests", limits.client_requests, 1..=4096)?;
    reader.within("limits.client_bytes", limits.client_bytes.bytes(), 1024..=1024 * MIB)?;
    reader.within("limits.lua_memory", limits.lua_memory.bytes(), MIB..=4096 * MIB)?;
    for (key, span) in
        [("limits.lua_time", limits.lua_time), ("limits.handshake", limits.handshake)]
    {
        reader.require(span.duration() >= Duration::from_millis(1), key, "must be at least 1ms")?;
    }
    Ok(())
}

fn check_listeners(file: &mut File, reader: &mut Reader<'_>) -> Result<Vec<Arc<Listener>>, String> {
    let mut listeners: Vec<Arc<Listener>> = Vec::new();
    for (index, listen) in std::mem::take(&mut file.listen).into_iter().enumerate() {
        reader.table = format!("listen.{index}");
        if let Some(pool) = listen.pool.as_ref().filter(|pool| !file.pools.contains_key(*pool)) {
            let known = file.pools.keys().map(String::as_str);
            return Err(reader
                .error("pool", format!("there is no pool {pool:?}; {}", suggest(pool, known))));
        }
        let listener = Listener::check(listen, file.read_errors, reader)?;
        let is_new = listeners.iter().all(|other| other.address != listener.address);
        reader.require(is_new, "address", "another listener has this address")?;
        listeners.push(listener.into());
    }
    Ok(listeners)
}
