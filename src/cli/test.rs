//! `shuntly test`: runs a user's cases through the real routes, over in-memory servers.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::print;
use crate::clock::Clock;
use crate::config::{Config, Sources};
use crate::generation::{Backing, Generation, Tree};
use crate::lua::cases::{Cases, Step, Subject};
use crate::lua::{Limits, Script};
use crate::net::Address;
use crate::pool::dial::Sockets;
use crate::pool::discovery::Found;
use crate::pool::{Endpoint, Host, keep, tend};
use crate::protocol::{Reply, Request};
use crate::route::{Context, ProxyState};
use crate::units::{MIB, no_such};
use crate::{logging, supervisor};

/// How many servers stand for the members of a discovered pool.
const DISCOVERED: u16 = 3;
const LONGEST_CASE: Duration = Duration::from_secs(365 * 24 * 3600);

struct Simulation(Rc<Tree>);

pub fn run(config: Arc<Config>, path: PathBuf) -> Result<(), String> {
    let _flush_logs = logging::start_for_cases();
    let limits = Limits { memory: 256 * MIB, time: Duration::from_secs(10) };
    let script = Script { path, read: Rc::new(|path| Sources::default().read(path)), limits };
    let cases = Cases::load(&script, print)?;
    if cases.cases.is_empty() {
        return Err(format!(
            "{} has no case; add `test(\"name\", function(t) ... end)`",
            script.path.display()
        ));
    }
    let mut failed = 0;
    for (name, case) in &cases.cases {
        let result = supervisor::runtime()?
            .block_on(async { cases.run(case, Simulation::start(&config)?).await });
        failed += usize::from(result.is_err());
        print(&result.map_or_else(
            |error| format!("FAILED {name}\n       {error}\n"),
            |()| format!("ok     {name}\n"),
        ))?;
    }
    print(&format!("{} passed, {failed} failed\n", cases.cases.len() - failed))?;
    if failed == 0 { Ok(()) } else { Err("some cases failed".into()) }
}

impl Simulation {
    fn start(config: &Arc<Config>) -> Result<Rc<Self>, String> {
        let members = |pool: &str| {
            (1..=DISCOVERED)
                .map(|number| Found {
                    name: None,
                    address: Address::Tcp(format!("{pool}-{number}"), 11211),
                })
                .collect()
        };
        let discovered = config.pools.iter().filter(|pool| pool.settings.discover.is_some());
        let discovered = discovered.map(|pool| (pool.name.clone(), members(&pool.name))).collect();
        // Time now passes only when the case moves it, or when all that is left to do is to wait.
        tokio::time::pause();
        let clock = Clock::starting_at(Clock::real().started());
        let state = ProxyState::new(Host::new(clock, 0, Box::new(Sockets)));
        let generation =
            Generation::build(state, config.clone(), None, &discovered, Backing::Simulated)?;
        generation.commit(None);
        // A case's keys are no secret, and its errors must be told in full.
        generation.state.host.mask_keys(&[]);
        for (health, _) in &generation.servers {
            tokio::task::spawn_local(keep(Arc::downgrade(health)));
        }
        Ok(Rc::new(Self(Tree::apart(generation)?)))
    }

    fn no_such(&self, name: &str) -> String {
        let pools = self.0.generation.pools.iter().map(|pool| pool.name.as_str());
        no_such("pool or server", name, pools)
    }

    /// Lets background work end, so that a case sees the same thing on every run.
    async fn settle(&self) {
        tokio::task::yield_now().await;
        // Twice, since settling a server makes its stand-ins owe their copies.
        for _ in 0..2 {
            for (health, _) in
                self.0.generation.servers.iter().filter(|(health, _)| !health.is_clear())
            {
                tend(health).await;
            }
        }
    }
}

impl Subject for Simulation {
    fn send(
        &self,
        request: Request,
        listener: Option<String>,
        pool: Option<String>,
    ) -> Step<'_, Reply> {
        Box::pin(async move {
            let routes = &self.0.routes;
            let route = pool.map_or(Ok(&routes.root), |name| {
                routes.pool(&name).ok_or_else(|| self.no_such(&name))
            })?;
            let (worker, origin) = (&self.0.worker, self.0.generation.origin(listener.as_deref())?);
            let context = Context::new(worker.clone(), origin, worker.host().clock.now());
            let reply = route.call(&request, &context).await;
            self.settle().await;
            Ok(reply)
        })
    }

    fn advance(&self, by: Duration) -> Step<'_, ()> {
        Box::pin(async move {
            if self.0.worker.host().clock.uptime() + by > LONGEST_CASE {
                return Err("a case may move the clock by 365 days in all".into());
            }
            tokio::time::advance(by).await;
            self.settle().await;
            Ok(())
        })
    }

    fn set_up(&self, target: String, up: bool) -> Step<'_, ()> {
        Box::pin(async move {
            let pools = self.0.generation.pools.iter();
            let members = pools.flat_map(|pool| pool.all_members().map(move |it| (pool, it)));
            let named = members.filter(|(pool, it)| {
                pool.name == target
                    || it.health.address == target
                    || it.name.as_ref() == Some(&target)
            });
            let switched = named.inspect(|(_, member)| {
                if let Endpoint::Embedded(embedded) = &*member.endpoint {
                    embedded.unplugged.store(!up, Relaxed);
                }
            });
            if switched.count() == 0 {
                return Err(self.no_such(&target));
            }
            self.settle().await;
            Ok(())
        })
    }
}
