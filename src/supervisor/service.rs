//! A proxy without its sockets, files and signals: workers that serve streams, the keepers of its
//! servers, and the change from one generation to the next.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout_at};

use crate::generation::{Generation, Proxy, Refiller};
use crate::pool::fleet::Agent;
use crate::pool::{Survey, keep, tend};
use crate::server::{Job, Order, Workers};
use crate::{buffer, sys};

/// How often the stores are looked after while they have little to do.
const STORE_REST: Duration = Duration::from_millis(250);
/// How long the fleet's layouts may hold up a start.
const FIRST_READING: Duration = Duration::from_secs(2);

pub struct Service {
    pub proxy: Arc<Proxy>,
    pub workers: Rc<Workers>,
    agent: Rc<Agent>,
    refiller: Rc<Refiller>,
}

impl Service {
    /// Its background tasks run on the calling thread, and its workers wherever `launch` puts them.
    pub async fn start(
        generation: Arc<Generation>,
        threads: usize,
        launch: impl Fn(Job) -> std::io::Result<()>,
    ) -> Result<Self, String> {
        let proxy = Proxy::new(generation.clone(), threads);
        let workers = Rc::new(Workers::start(&proxy, launch).await?);
        let refiller = Refiller::new(generation.state.clone());
        let service = Self { workers, agent: Agent::start(proxy.host.clone()), refiller, proxy };
        service.publish(&generation, None);
        // So that the first clients do not wait for it.
        let layouts = generation.pools.iter().filter_map(|pool| pool.layouts.as_ref());
        let read = join_all(layouts.map(|it| it.await_clearance(service.proxy.host.clock.now())));
        let _ = timeout_at(Instant::now() + FIRST_READING, read).await;
        spawn_local(maintain_stores(service.proxy.clone()));
        spawn_local(survey_servers(service.proxy.clone()));
        spawn_local(tidy());
        Ok(service)
    }

    /// Has every worker build the generation's tree, and publishes it only if all succeed.
    #[cfg(test)]
    pub async fn replace(&self, generation: &Arc<Generation>) -> Result<(), String> {
        self.replace_after(generation, async {}).await
    }

    /// `last` runs once nothing can fail, and before any request meets the generation.
    pub async fn replace_after(
        &self,
        generation: &Arc<Generation>,
        last: impl Future,
    ) -> Result<(), String> {
        let prepared = self.workers.prepare(generation).await;
        if prepared.is_ok() {
            last.await;
            self.publish(generation, Some(&self.proxy.current.load_full()));
        }
        self.workers.tell(|| Order::Settle);
        self.proxy.host.meters.prune();
        prepared
    }

    fn publish(&self, generation: &Arc<Generation>, previous: Option<&Generation>) {
        let before = previous.iter().flat_map(|it| &it.servers);
        let kept: HashSet<_> = before.map(|(health, _)| Arc::as_ptr(health)).collect();
        for (health, _) in &generation.servers {
            if !kept.contains(&Arc::as_ptr(health)) {
                spawn_local(keep(Arc::downgrade(health)));
            }
        }
        self.agent.adopt(&generation.pools, &generation.panels);
        self.proxy.current.store(generation.clone());
        generation.commit(previous);
        self.refiller.adopt(generation);
    }

    /// Lets the clients finish and delivers the missed-write logs, within `shutdown.deadline`.
    pub async fn stop(&self) {
        let generation = self.proxy.current.load_full();
        let (now, deadline) = (Instant::now(), generation.config.shutdown.deadline.duration());
        let drained = async {
            while self.workers.clients() > 0 || Arc::strong_count(&self.proxy.datagrams) > 1 {
                // Again and again, for the clients that were too young or too busy the last time.
                self.workers.tell(|| Order::Stop);
                sleep(Duration::from_millis(20)).await;
            }
            generation.state.errands.finish().await;
            while generation.servers.iter().any(|(health, _)| health.has_late_writes()) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        // The last quarter is kept for the missed-write logs.
        if timeout_at(now + deadline / 4 * 3, drained).await.is_err() {
            tracing::warn!(
                clients = self.workers.clients(),
                "the deadline is near; closing clients that have not finished"
            );
        }
        let _ = tokio::time::timeout(deadline / 16, self.refiller.stop()).await;
        let _ = timeout_at(now + deadline, self.agent.finish(deadline / 8)).await;
        let behind =
            || generation.servers.iter().map(|(health, _)| health).filter(|it| it.is_behind());
        // Twice, since settling a server makes its stand-ins owe their copies.
        for _ in 0..2 {
            let _ = timeout_at(now + deadline, join_all(behind().map(tend))).await;
        }
        if let writes @ 1.. = generation.state.errands.pending() {
            tracing::warn!(writes, "broadcast writes were not delivered; flush their servers");
        }
        for health in behind() {
            tracing::warn!(
                server = health.address,
                keys = health.owed(),
                "missed writes were not delivered; flush this server"
            );
        }
    }
}

async fn survey_servers(proxy: Arc<Proxy>) {
    let mut survey = Survey::new(proxy.host.clone());
    loop {
        sleep(Survey::STEP).await;
        let generation = proxy.current.load();
        survey.take(generation.servers.iter().map(|(health, _)| health), &generation.peers);
    }
}

/// Gives back the buffers that refills and deliveries have left on this thread.
async fn tidy() {
    loop {
        sleep(Duration::from_secs(1)).await;
        if buffer::trim() {
            sys::give_back();
        }
    }
}

/// Reclaims expired items, in steps short enough to keep accepting between them.
async fn maintain_stores(proxy: Arc<Proxy>) {
    loop {
        let now = proxy.host.clock.now().seconds();
        let busy = proxy.current.load().stores().filter(|(_, store)| store.maintain(now)).count();
        sleep(if busy > 0 { Duration::from_millis(1) } else { STORE_REST }).await;
    }
}
