//! Stopping without an application noticing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::sleep;

use super::Supervisor;

impl Supervisor {
    /// `patient` first waits for load balancers to see `/readyz` fail.
    pub(super) async fn stop(&mut self, patient: bool) {
        self.proxy.ready.store(false, Relaxed);
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        tracing::info!("stopping");
        if patient {
            sleep(self.proxy.current.load_full().config.shutdown.delay.duration()).await;
        }
        self.listeners.clear();
        // Lets the listeners' tasks end, and so remove their socket files.
        sleep(Duration::from_millis(1)).await;
        self.service.stop().await;
        super::stores::save(&self.proxy.current.load_full()).await;
    }
}
