//! The threads that keep a store's files, and waiting for them without blocking a worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;
use xxhash_rust::xxh3::xxh3_64;

use crate::clock::Clock;
use crate::store::{Folder, Log, Moment, Store};

/// Records and the state are written at least this often.
const PERIOD: Duration = Duration::from_secs(1);
/// Patience is counted in ticks, so that a pause of the whole process uses up only one.
const TICK: Duration = Duration::from_millis(100);
const PATIENCE_TICKS: u32 = 30;
/// How long replies wait for the files of a failed disk to be revoked.
const REVOKING_TICKS: u32 = 10;
/// A stop may have much to sync in one call.
const SAVING_TICKS: u32 = 600;

type Job = fn(&Store, &Log, &Clock);

fn moment(clock: &Clock) -> Moment {
    Moment { millis: clock.now().0 / 1000, unix_millis: clock.unix_time().as_millis() as u64 }
}

/// Takes over a store's `dir`, and starts its threads, which end when it is saved or discarded.
pub fn open(store: &Arc<Store>, folder: Folder, clock: Clock) {
    let boot = procfs::sys::kernel::random::boot_id().map_or(0, |id| xxh3_64(id.as_bytes()));
    let Some(log) = store.open(Box::new(folder), boot, moment(&clock)) else { return };
    let jobs: [(_, Job); 3] =
        [("disk-guard", guard), ("disk-items", write), ("disk-journal", commit)];
    for (name, job) in jobs {
        let shared = (store.clone(), log.clone());
        let thread = std::thread::Builder::new().name(name.into());
        if let Err(error) = thread.spawn(move || job(&shared.0, &shared.1, &clock)) {
            log.fail(&format!("cannot start a thread: {error}"));
            store.discard();
        }
    }
}

fn is_in_use(log: &Log) -> bool {
    !log.has_failed() && !log.is_closed()
}

fn write(store: &Store, log: &Log, clock: &Clock) {
    while store.load(clock.now().seconds()) {}
    while is_in_use(log) {
        log.write(!log.await_block(PERIOD));
    }
}

fn commit(store: &Store, log: &Log, clock: &Clock) {
    while is_in_use(log) {
        log.await_change(PERIOD);
        store.commit(moment(clock));
    }
}

/// A thread of its own, since the others may be the ones that are stuck.
fn guard(store: &Store, log: &Log, _: &Clock) {
    log.await_end();
    if !log.has_failed() || discard(store) {
        return;
    }
    while !log.is_closed() && !store.discard() {
        std::thread::sleep(PERIOD);
    }
}

/// Returns false, and says so, if a later start might believe the files.
fn discard(store: &Store) -> bool {
    let is_discarded = store.discard();
    if let Some(dir) = store.settings().dir.as_ref().filter(|_| !is_discarded) {
        tracing::error!(
            dir = %dir.path.display(),
            "any files in `dir` are out of date, and cannot be removed; empty it before the next start"
        );
    }
    is_discarded
}

/// Waits for the work, unless `progress` stands still for so many ticks.
async fn patiently<T>(
    work: impl Future<Output = T>,
    ticks: u32,
    progress: impl Fn() -> u64,
) -> Option<T> {
    let (mut work, mut seen, mut idle) = (std::pin::pin!(work), progress(), 0);
    while idle < ticks {
        if let Ok(result) = timeout(TICK, &mut work).await {
            return Some(result);
        }
        let last = std::mem::replace(&mut seen, progress());
        idle = if last == seen { idle + 1 } else { 0 };
    }
    None
}

/// Runs a read on another thread. If the disk is stuck, gives it up.
pub async fn read<T: Send + 'static>(
    log: &Log,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let result =
        patiently(spawn_blocking(work), PATIENCE_TICKS, || log.counts.waited_reads.load(Relaxed));
    let result = result.await.and_then(Result::ok);
    if result.is_none() {
        log.fail("no read has ended for 3s");
    }
    result
}

/// Waits until a kill could not undo the change with this ticket. If the disk is stuck, gives it up.
pub async fn committed(log: &Log, ticket: u64) {
    let commit = || async {
        loop {
            let woken = log.on_commit.notified();
            if log.is_committed(ticket) {
                return;
            }
            woken.await;
        }
    };
    if !log.has_failed() && patiently(commit(), PATIENCE_TICKS, || 0).await.is_none() {
        log.fail("a write has not ended for 3s");
    }
    if patiently(commit(), REVOKING_TICKS, || 0).await.is_none() {
        log.release(u64::MAX);
    }
}

/// Saves the store if it `is_current`, and otherwise leaves nothing that a start would believe.
pub async fn close(store: Arc<Store>, is_current: bool, clock: Clock) -> bool {
    let Some(log) = store.log().cloned() else { return false };
    let work = spawn_blocking(move || {
        let is_saved = is_current && store.save(|| moment(&clock));
        _ = is_saved || discard(&store);
        is_saved
    });
    let counts = [&log.counts.bytes_written, &log.counts.waited_reads, &log.counts.synced_segments];
    let progress = || counts.iter().map(|count| count.load(Relaxed)).sum();
    matches!(patiently(work, SAVING_TICKS, progress).await, Some(Ok(true)))
}
