//! Keeps the members of discovered pools up to date, off the request path.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::spawn_local;

use super::Task;
use crate::config::Config;
use crate::generation::Discovered;
use crate::logging::limited;
use crate::meter::Event;
use crate::pool::discovery::{Discovery, Found, Source};

#[derive(PartialEq)]
struct Settings {
    source: Source,
    nameservers: Vec<SocketAddr>,
    grace: Duration,
}

#[derive(Default)]
struct Findings {
    members: RefCell<Vec<Found>>,
    changed: Cell<bool>,
    interval: Cell<Duration>,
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
    pub async fn follow(&self, config: &Config) -> Result<Self, String> {
        let discovered =
            config.pools.iter().filter_map(|pool| Some((pool, pool.settings.discover.as_ref()?)));
        let followers = discovered.map(async |(pool, source)| {
            let (source, nameservers) = (source.0.clone(), config.nameservers.clone());
            let settings =
                Settings { source, nameservers, grace: pool.settings.discover_grace.duration() };
            let interval = pool.settings.discover_interval.duration();
            let follower = match self.0.get(&pool.name).filter(|known| known.settings == settings) {
                Some(known) => known.clone(),
                None => {
                    let started = Follower::start(pool.name.clone(), settings, interval).await;
                    started.map_err(|cause| {
                        config.document.error(&format!("pools.{}.discover", pool.name), cause)
                    })?
                }
            };
            follower.findings.interval.set(interval);
            Ok((pool.name.clone(), follower))
        });
        join_all(followers).await.into_iter().collect::<Result<_, String>>().map(Self)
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

impl Follower {
    async fn start(
        pool: String,
        settings: Settings,
        interval: Duration,
    ) -> Result<Rc<Self>, String> {
        let mut discovery =
            Discovery::new(settings.source.clone(), &settings.nameservers, settings.grace)?;
        let findings = Rc::new(Findings { interval: interval.into(), ..Findings::default() });
        refresh(&pool, &mut discovery, &findings).await;
        findings.changed.set(false);
        let shared = findings.clone();
        let task = spawn_local(async move {
            loop {
                tokio::time::sleep(shared.interval.get()).await;
                refresh(&pool, &mut discovery, &shared).await;
            }
        });
        Ok(Rc::new(Self { settings, findings, _task: Task(task) }))
    }
}

async fn refresh(pool: &str, discovery: &mut Discovery, findings: &Findings) {
    if let Err(error) = discovery.refresh(Instant::now()).await {
        Event::DiscoveryFailed.count();
        limited!(warn, pool, error, "discovery failed; the last members stay");
    }
    let members = discovery.members();
    if *findings.members.borrow() != members {
        tracing::info!(pool, members = members.len(), "members changed");
        findings.members.replace(members);
        findings.changed.set(true);
    }
}
