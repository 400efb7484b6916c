//! Waiting for a server without counting the time in which the proxy itself was not running.

use std::pin::pin;
use std::time::Duration;

/// A timeout is measured in this many parts, so a pause of any length uses up only one.
pub const TICKS: u32 = 8;

/// Like `tokio::time::timeout`, but the sockets are looked at again after a pause.
pub async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    for _ in 0..TICKS {
        if let Ok(done) = tokio::time::timeout(timeout / TICKS, &mut work).await {
            return Some(done);
        }
    }
    None
}
