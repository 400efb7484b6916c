//! The flags for serving, and how they override the file.

use std::path::PathBuf;

use super::file::{Embedded, File, Listen, Pool, ServerEntry};
use super::values::{Admin, Size, Text};
use crate::logging::{Format, Level};
use crate::net::Address;
use crate::units::MIB;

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
        value_parser = list_item,
        conflicts_with = "config"
    )]
    pub server: Vec<Address>,
    /// host:port, unix:PATH or udp:host:port; repeatable [default: 127.0.0.1:11211]
    #[arg(
        short,
        long,
        env = "SHUNTLY_LISTEN",
        value_name = "ADDR",
        value_delimiter = ',',
        value_parser = list_item
    )]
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
    /// Where the embedded pool keeps its items over a restart
    #[arg(long, env = "SHUNTLY_DIR", value_name = "PATH")]
    pub dir: Option<PathBuf>,
    /// Room in that directory for items evicted from memory; a bare number is MiB
    #[arg(long, env = "SHUNTLY_DISK", value_name = "SIZE")]
    pub disk: Option<Size<MIB>>,
    /// How log lines are written [default: text]
    #[arg(long, env = "SHUNTLY_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<Format>,
    /// The least important lines to log [default: info]
    #[arg(long, env = "SHUNTLY_LOG_LEVEL", value_name = "LEVEL")]
    pub log_level: Option<Level>,
}

/// People put a space after each comma.
fn list_item(text: &str) -> Result<Address, String> {
    text.trim().parse()
}

impl Flags {
    pub(super) fn apply(&self, file: &mut File) -> Result<(), String> {
        if self.config.is_none() {
            file.pools.insert("main".into(), self.pool());
        }
        if let Some(memory) = self.memory {
            only_embedded(file, "--memory")?.memory = Some(Text(memory));
        }
        if let Some(dir) = &self.dir {
            // Unlike a path in the file, it is relative to the working directory.
            let dir = std::path::absolute(dir).map_err(|error| format!("--dir: {error}"))?;
            only_embedded(file, "--dir")?.dir = Some(dir);
        }
        if let Some(disk) = self.disk {
            only_embedded(file, "--disk")?.disk = Some(Text(disk));
        }
        if !self.listen.is_empty() {
            file.listen = listen_on(&self.listen, std::mem::take(&mut file.listen))?;
        } else if file.listen.is_empty() {
            file.listen = listen_on(&[Address::Tcp("127.0.0.1".into(), 11211)], Vec::new())?;
        }
        file.threads = self.threads.or(file.threads);
        file.admin = self.admin.clone().map(Text).or(file.admin.take());
        file.log.format = self.log_format.unwrap_or(file.log.format);
        file.log.level = self.log_level.unwrap_or(file.log.level);
        Ok(())
    }

    /// The one pool of a proxy that has no file.
    fn pool(&self) -> Pool {
        let servers = self.server.iter().map(|address| ServerEntry(address.clone().into()));
        match self.server.is_empty() {
            true => Pool { embedded: Some(Embedded::default()), ..Pool::default() },
            false => Pool { servers: Some(servers.collect()), ..Pool::default() },
        }
    }
}

fn only_embedded<'a>(file: &'a mut File, flag: &str) -> Result<&'a mut Embedded, String> {
    let mut embedded = file.pools.values_mut().filter_map(|pool| pool.embedded.as_mut());
    match (embedded.next(), embedded.next()) {
        (Some(only), None) => Ok(only),
        (None, _) => {
            Err(format!("{flag} is for the embedded pool, and there is none; leave it out"))
        }
        _ => Err(format!("{flag} cannot choose among several embedded pools; set it in the file")),
    }
}

/// A flag moves a listener and keeps its other settings, so that it never sheds a guard.
fn listen_on(addresses: &[Address], mut configured: Vec<Listen>) -> Result<Vec<Listen>, String> {
    if configured.len() != addresses.len() {
        if configured.iter().any(Listen::is_guarded) {
            return Err("--listen would drop a listener's `allow`, `users` or `tls`; \
                        give it once per [[listen]], in order"
                .into());
        }
        configured = addresses.iter().map(|_| Listen::default()).collect();
    }
    let moved = configured.into_iter().zip(addresses);
    Ok(moved
        .map(|(listen, address)| Listen { address: Some(Text(address.clone())), ..listen })
        .collect())
}
