//! Flags and a TOML file, read and checked. Every error names the file, the line and the cause.

mod document;
pub mod file;
mod flags;
mod listener;
mod pool;
mod reader;
mod sources;
mod tls;
mod trust;
mod users;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use document::Document;
pub use flags::Flags;
pub use listener::Listener;
pub use pool::{MOST_REPLICAS, Pool};
pub use sources::Sources;

use self::file::File;
use self::reader::Reader;
use self::values::Text;
use crate::net::Address;
use crate::pool::Resolver;
use crate::units::{MIB, no_such};

pub struct Config {
    pub threads: usize,
    pub admin: Option<Address>,
    pub routes: Option<PathBuf>,
    pub zone: Option<String>,
    pub buffer_memory: Option<usize>,
    pub max_value: usize,
    pub hot_keys: bool,
    pub mask_keys: Vec<String>,
    /// `None` is loopback.
    pub tools_allow: Option<Vec<ipnet::IpNet>>,
    pub resolver: Arc<Resolver>,
    pub limits: file::Limits,
    pub log: file::Log,
    pub shutdown: file::Shutdown,
    pub listeners: Vec<Arc<Listener>>,
    pub pools: Vec<Pool>,
    pub warnings: Vec<String>,
    pub document: Document,
    pub sources: Sources,
}

impl Config {
    /// `sources` records every file that was tried, whether or not loading succeeds.
    pub fn load(flags: &Flags, sources: &Sources) -> Result<Self, String> {
        let parsed = match &flags.config {
            Some(path) => Document::parse(path, &sources.read(path)?)?,
            None => (Document::default(), File::default()),
        };
        Self::check(parsed, flags, sources)
    }

    /// A config that is in no file, so its errors name keys without lines.
    pub fn from_text(toml: &str) -> Result<Self, String> {
        let flags = Flags { config: Some(PathBuf::new()), ..Flags::default() };
        Self::check(Document::parse(Path::new(""), toml.as_bytes())?, &flags, &Sources::default())
    }

    fn check(
        (document, mut file): (Document, File),
        flags: &Flags,
        sources: &Sources,
    ) -> Result<Self, String> {
        flags.apply(&mut file)?;
        let folder = flags.config.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        let mut reader =
            Reader { document: &document, sources, folder, table: String::new(), warnings: vec![] };
        check_top_level(&file, &reader)?;
        let listeners = check_listeners(&mut file, &mut reader)?;
        let pools = check_pools(&mut file, &mut reader)?;
        let largest_item =
            pools.iter().filter_map(|pool| Some(pool.store.as_ref()?.max_item)).max();
        let max_value = largest_item.unwrap_or(0).max(MIB);
        let cpus = || std::thread::available_parallelism().map_or(1, Into::into);
        let admin = Some(Address::Tcp("127.0.0.1".into(), 9150));
        Ok(Self {
            threads: file.threads.unwrap_or_else(cpus),
            admin: file.admin.map_or(admin, |given| given.0.0),
            routes: file.routes.map(|path| folder.join(path)),
            zone: file.zone.filter(|zone| !zone.is_empty()),
            buffer_memory: file.buffer_memory.map(Text::bytes),
            max_value: file.limits.max_value.map_or(max_value, Text::bytes),
            hot_keys: file.hot_keys.unwrap_or(true),
            mask_keys: file.mask_keys.0,
            tools_allow: file.tools_allow.map(|all| all.into_iter().map(|it| it.0.0).collect()),
            resolver: Resolver::new(file.nameservers.into_iter().map(|it| it.0).collect()),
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
    reader.at_least_a_millisecond("limits.lua_time", limits.lua_time)?;
    reader.at_least_a_millisecond("limits.handshake", limits.handshake)
}

fn check_listeners(file: &mut File, reader: &mut Reader<'_>) -> Result<Vec<Arc<Listener>>, String> {
    let mut listeners: Vec<Arc<Listener>> = Vec::new();
    for (index, listen) in std::mem::take(&mut file.listen).into_iter().enumerate() {
        reader.table = format!("listen.{index}");
        if let Some(pool) = listen.pool.as_ref().filter(|pool| !file.pools.contains_key(*pool)) {
            let known = file.pools.keys().map(String::as_str);
            return Err(reader.error("pool", no_such("pool", pool, known)));
        }
        if let Some((pool, routes)) = listen.pool.as_ref().zip(file.routes.as_ref()) {
            let fix = "remove `pool`, and choose by listener in the script with route.listener";
            let cause = format!("requests go straight to pool {pool:?} and never reach {routes:?}");
            reader.warn("pool", format!("{cause}; to apply the script, {fix}"));
        }
        let listener = Listener::check(listen, file.read_errors, reader)?;
        let is_new = listeners.iter().all(|other| other.address != listener.address);
        reader.require(is_new, "address", "another listener has this address")?;
        listeners.push(listener.into());
    }
    Ok(listeners)
}

fn check_pools(file: &mut File, reader: &mut Reader<'_>) -> Result<Vec<Pool>, String> {
    let check = |(name, pool)| {
        reader.table = format!("pools.{name}");
        Pool::check(name, pool, reader)
    };
    std::mem::take(&mut file.pools).into_iter().map(check).collect()
}
