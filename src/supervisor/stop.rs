//! Stopping without an application noticing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use sd_notify::NotifyState;
use tokio::time::{Instant, sleep, timeout_at};

use super::Supervisor;
use crate::pool::tend;
use crate::server::Order;

impl Supervisor {
    /// `patient` first waits for load balancers to see `/readyz` fail.
    pub(super) async fn stop(&mut self, patient: bool) {
        let generation = self.live.current.load_full();
        let shutdown = &generation.config.shutdown;
        self.live.ready.store(false, Relaxed);
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        tracing::info!("stopping");
        if patient {
            sleep(shutdown.delay.duration()).await;
        }
        let (now, deadline) = (Instant::now(), shutdown.deadline.duration());
        self.listeners.clear();
        let drained = async {
            // The first pause lets the listeners' tasks end, and so remove their socket files.
            sleep(Duration::from_millis(1)).await;
            while self.workers.clients() > 0 {
                // Again and again, for the clients that were too young or too busy the last time.
                self.workers.tell(|| Order::Stop);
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
        let behind =
            || generation.servers.iter().map(|(health, _)| health).filter(|it| it.is_behind());
        // Twice, since settling a server makes its stand-ins owe their copies.
        for _ in 0..2 {
            let _ = timeout_at(now + deadline, join_all(behind().map(tend))).await;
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
