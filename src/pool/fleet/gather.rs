//! Asking the witnesses all at once, without letting a slow one hold up the rest.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

/// Once enough witnesses have answered, the others get this much longer.
const GRACE: Duration = Duration::from_millis(50);
/// After the first answer, those that are still short of a majority get this long.
const MINORITY_GRACE: Duration = Duration::from_millis(300);

/// Starts each exchange, and returns the answers of those that are marked as worth waiting for.
/// Every exchange runs to its end, even if it is too late.
///
/// `voters` is given the number that are waited for. An answer from over half of them is enough.
pub async fn gather<T: 'static>(
    exchanges: impl Iterator<Item = (bool, impl Future<Output = Option<T>> + 'static)>,
    voters: impl FnOnce(usize) -> usize,
) -> Vec<T> {
    let awaited = exchanges.filter_map(|(is_awaited, it)| is_awaited.then_some(spawn_local(it)));
    let mut awaited = FuturesUnordered::from_iter(awaited);
    let (mut answers, mut deadline, voters) = (Vec::new(), None::<Instant>, voters(awaited.len()));
    loop {
        let next = match deadline {
            Some(deadline) => timeout_at(deadline, awaited.next()).await.ok().flatten(),
            None => awaited.next().await,
        };
        let Some(result) = next else { return answers };
        if let Ok(Some(answer)) = result {
            answers.push(answer);
            let grace = if 2 * answers.len() > voters { GRACE } else { MINORITY_GRACE };
            let end = Instant::now() + grace;
            deadline = Some(deadline.map_or(end, |earlier| earlier.min(end)));
        }
    }
}
