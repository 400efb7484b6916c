//! Keeps the members of discovered pools up to date, off the request path.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::spawn_local;

use super::Task;
use crate::config::{Config, Pool};
use crate::generation::{Discovered, Generation};
use crate::logging::limited;
use crate::meter::Event;
use crate::pool::discovery::{Discovery, Found, Source};

#[derive(PartialEq)]
struct Settings {
    source: Source,
    nameservers: Vec<SocketAddr>,
}

#[derive(Default)]
struct Findings {
    members: RefCell<Vec<Found>>,
    changed: Cell<bool>,
    interval: Cell<Duration>,
    grace: Cell<Duration>,
}

struct Follower {
    settings: Settings,
    findings: Rc<Findings>,
    _task: Task<()>,
}

#[derive(Default)]
pub struct Members(HashMap<String, Rc<Follower>>);

impl Members {
    /// The followers for a config. Unchanged ones carry on; new ones have had their first try.
    pub async fn follow(
        &self,
        config: &Config,
        serving: Option<&Generation>,
    ) -> Result<Self, String> {
        let discovered =
            config.pools.iter().filter_map(|pool| Some((pool, pool.settings.discover.as_ref()?)));
        let followers = discovered.map(async |(pool, source)| {
            let settings =
                Settings { source: source.0.clone(), nameservers: config.nameservers.clone() };
            if let Some(known) = self.0.get(&pool.name).filter(|known| known.settings == settings) {
                return Ok((pool.name.clone(), known.clone()));
            }
            let old = serving.and_then(|serving| serving.pool(&pool.name));
            let has_members = old.is_some_and(|old| !old.layout.members.is_empty());
            let follower = Follower::start(pool, settings, has_members).await.map_err(|cause| {
                config.document.error(&format!("pools.{}.discover", pool.name), cause)
            })?;
            Ok((pool.name.clone(), follower))
        });
        join_all(followers).await.into_iter().collect::<Result<_, String>>().map(Self)
    }

    /// Applies the timing of a config that is now in service.
    pub fn retime(&self, config: &Config) {
        for pool in &config.pools {
            self.0.get(&pool.name).inspect(|follower| follower.findings.retime(pool));
        }
    }

    pub fn have_changed(&self) -> bool {
        self.0.values().filter(|follower| follower.findings.changed.take()).count() > 0
    }

    pub fn found(&self) -> Discovered {
        self.0
            .iter()
            .map(|(pool, follower)| (pool.clone(), follower.findings.members.borrow().clone()))
            .collect()
    }
}

impl Findings {
    fn retime(&self, pool: &Pool) {
        self.interval.set(pool.settings.discover_interval.duration());
        self.grace.set(pool.settings.discover_grace.duration());
    }
}

impl Follower {
    /// `must_find` keeps a misspelt name from emptying a pool that is serving.
    async fn start(pool: &Pool, settings: Settings, must_find: bool) -> Result<Rc<Self>, String> {
        let mut discovery = Discovery::new(settings.source.clone(), &settings.nameservers)?;
        let findings = Rc::new(Findings::default());
        findings.retime(pool);
        let first = refresh(&pool.name, &mut discovery, &findings).await;
        if let (Err(cause), true) = (first, must_find) {
            return Err(format!("{cause}; SIGHUP tries again"));
        }
        findings.changed.set(false);
        let (pool, shared) = (pool.name.clone(), findings.clone());
        let task = spawn_local(async move {
            loop {
                tokio::time::sleep(shared.interval.get()).await;
                let _ = refresh(&pool, &mut discovery, &shared).await;
            }
        });
        Ok(Rc::new(Self { settings, findings, _task: Task(task) }))
    }
}

async fn refresh(pool: &str, discovery: &mut Discovery, findings: &Findings) -> Result<(), String> {
    discovery.refresh(Instant::now(), findings.grace.get()).await.inspect_err(|error| {
        Event::DiscoveryFailed.count();
        limited!(warn, pool, error, "discovery failed; the last members stay");
    })?;
    let members = discovery.members();
    if *findings.members.borrow() != members {
        tracing::info!(pool, members = members.len(), "members changed");
        findings.members.replace(members);
        findings.changed.set(true);
    }
    Ok(())
}
