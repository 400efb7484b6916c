//! Keeps the members of discovered pools up to date, off the request path.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Task;
use crate::config::{Config, Pool};
use crate::generation::{Discovered, Generation};
use crate::logging::limited;
use crate::meter::Event;
use crate::pool::Host;
use crate::pool::discovery::{Discovery, Found, Means, Source};

/// How long a pool that has no members holds up a start or a reload.
const FIRST_ANSWER: Duration = Duration::from_secs(6);

struct Findings {
    members: RefCell<Vec<Found>>,
    changed: Cell<bool>,
    interval: Cell<Duration>,
    means: RefCell<Means>,
}

struct Follower {
    source: Source,
    findings: Rc<Findings>,
    _task: Task<()>,
}

#[derive(Default)]
pub struct Members(HashMap<String, Rc<Follower>>);

impl Members {
    /// The followers for a config. Unchanged ones carry on; new ones have had their first try.
    pub async fn follow(
        &self,
        host: &Arc<Host>,
        config: &Config,
        serving: Option<&Generation>,
    ) -> Result<Self, String> {
        let discovered =
            config.pools.iter().filter_map(|pool| Some((pool, pool.settings.discover.as_ref()?)));
        let followers = discovered.map(async |(pool, source)| {
            let place =
                |cause| config.document.error(&format!("pools.{}.discover", pool.name), cause);
            let means = means(config, pool).map_err(place)?;
            if let Some(known) = self.0.get(&pool.name)
                && known.source == source.0
                && Arc::ptr_eq(&known.findings.means.borrow().resolver, &means.resolver)
            {
                return Ok((pool.name.clone(), known.clone()));
            }
            let old = serving.and_then(|serving| serving.pool(&pool.name));
            let has_members = old.is_some_and(|old| !old.layout.members.is_empty());
            let follower = Follower::start(host.clone(), pool, &source.0, means, has_members)
                .await
                .map_err(place)?;
            Ok((pool.name.clone(), follower))
        });
        join_all(followers).await.into_iter().collect::<Result<_, String>>().map(Self)
    }

    /// Applies the settings of a config that is now in service.
    pub fn adopt(&self, config: &Config) {
        for pool in &config.pools {
            if let (Some(follower), Ok(means)) = (self.0.get(&pool.name), means(config, pool)) {
                follower.findings.interval.set(pool.settings.discover_interval.duration());
                follower.findings.means.replace(means);
            }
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

fn means(config: &Config, pool: &Pool) -> Result<Means, String> {
    let tls = match pool.settings.discover.as_ref().map(|source| &source.0) {
        Some(Source::ElastiCache(host, _)) => pool.tls(Some(host))?,
        _ => None,
    };
    let grace = pool.settings.discover_grace.duration();
    Ok(Means { resolver: config.resolver.clone(), tls, grace })
}

impl Follower {
    /// `must_find` keeps a misspelt name from emptying a pool that is serving.
    async fn start(
        host: Arc<Host>,
        pool: &Pool,
        source: &Source,
        means: Means,
        must_find: bool,
    ) -> Result<Rc<Self>, String> {
        let findings = Rc::new(Findings {
            members: RefCell::default(),
            changed: Cell::default(),
            interval: Cell::new(pool.settings.discover_interval.duration()),
            means: RefCell::new(means),
        });
        let (mut discovery, (tried, first)) = (Discovery::new(source.clone()), oneshot::channel());
        let (pool, shared) = (pool.name.clone(), findings.clone());
        let task = Task(spawn_local(async move {
            let _ = tried.send(refresh(&host, &pool, &mut discovery, &shared).await);
            loop {
                tokio::time::sleep(shared.interval.get()).await;
                let _ = refresh(&host, &pool, &mut discovery, &shared).await;
            }
        }));
        if !must_find {
            let _ = timeout(FIRST_ANSWER, first).await;
        } else if let Ok(Err(cause)) = first.await {
            return Err(format!("{cause}; SIGHUP tries again"));
        }
        findings.changed.set(false);
        Ok(Rc::new(Self { source: source.clone(), findings, _task: task }))
    }
}

async fn refresh(
    host: &Host,
    pool: &str,
    discovery: &mut Discovery,
    findings: &Findings,
) -> Result<(), String> {
    let means = findings.means.borrow().clone();
    discovery.refresh(Instant::now(), &means).await.inspect_err(|error| {
        host.meters.count(Event::DiscoveryFailed);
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
