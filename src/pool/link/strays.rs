//! A *stray* is a write that was sent on a connection which has been given up. It may yet arrive.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use crate::net::Stream;
use crate::pool::Health;
use crate::pool::patience::within;

/// Keeps the keys with these hashes from the server for as long as that may happen.
pub(super) fn fence(stream: Stream, health: &Arc<Health>, strays: Vec<u64>, timeout: Duration) {
    health.fence(&strays);
    tokio::task::spawn_local(outwait(stream, Arc::downgrade(health), strays, timeout));
}

/// Lifts the fences of an abandoned connection once its writes can no longer arrive: the server
/// has closed it, or has been answering on another for two timeouts.
async fn outwait(mut stream: Stream, health: Weak<Health>, strays: Vec<u64>, period: Duration) {
    within(period, stream.shutdown()).await;
    let mut sound_periods = 0;
    while sound_periods < 2
        && within(period, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await.is_none()
    {
        let Some(health) = health.upgrade() else { return };
        sound_periods = if health.is_up() && !health.is_suspect() { sound_periods + 1 } else { 0 };
    }
    drop(stream);
    health.upgrade().inspect(|health| health.unfence(&strays));
}
