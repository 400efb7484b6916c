//! Opening and saving the stores that have a `dir`. Building a generation does neither, so a check
//! or a reload that fails leaves the files alone.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::generation::Generation;
use crate::pool::{Pool, disk, tend};
use crate::store::{Dir, Folder, Store};

/// The stores whose `dir` has been locked and is still to be opened.
pub struct Locked(Vec<(String, Arc<Store>, Folder)>);

impl Locked {
    pub fn new(generation: &Generation) -> Result<Self, String> {
        let new = generation.stores().filter(|(_, store)| store.log().is_none());
        let locked = new.filter_map(|(pool, store)| {
            let path = &store.settings().dir.as_ref()?.path;
            let folder = Folder::lock(path).ok_or_else(|| {
                let cause =
                    format!("{path:?} is in use by another process or pool; give each its own");
                generation.config.document.error(&format!("pools.{pool}.embedded.dir"), cause)
            });
            Some(folder.map(|folder| (pool.to_owned(), store.clone(), folder)))
        });
        locked.collect::<Result<_, _>>().map(Self)
    }

    /// Must come before the stores' first request.
    pub fn open(self, generation: &Generation) {
        let clock = generation.state.host.clock;
        for (pool, store, folder) in self.0 {
            let began = clock.uptime();
            disk::open(&store, folder, clock);
            let stats = store.stats();
            if let Some((dir, disk)) =
                store.settings().dir.as_ref().zip(stats.disk.filter(|it| it.is_up))
            {
                let took = clock.uptime() - began;
                tracing::info!(pool, items = stats.curr_items, ?took, "opened the store's dir");
                warn_of_space(&pool, dir, store.settings().memory, disk.bytes);
            }
        }
    }
}

fn warn_of_space(pool: &str, dir: &Dir, memory: usize, held: u64) {
    let Ok(system) = rustix::fs::statvfs(&dir.path) else { return };
    let (setting, needed) = dir.disk.map_or(("memory", memory), |disk| ("disk", disk));
    let available = system.f_bavail.saturating_mul(system.f_frsize) + held;
    if needed as u64 > available {
        tracing::warn!(
            pool,
            needed,
            available,
            "`{setting}` is more than the file system of `dir` has room for"
        );
    }
}

pub fn warn_of_memory(generation: &Generation) {
    let needed: usize = generation.stores().map(|(_, store)| store.settings().memory).sum();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = memory_limit(Path::new("/sys/fs/cgroup"), &groups);
    if let Some(limit) = limit.filter(|limit| needed > *limit) {
        tracing::warn!(
            needed,
            limit,
            "`memory` is more than the cgroup allows; the process will be killed as the store fills"
        );
    }
}

/// The lowest limit of the process's cgroup and those above it, in version 2 or 1.
fn memory_limit(root: &Path, groups: &str) -> Option<usize> {
    let files =
        groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => Some((root.to_owned(), group, "memory.max")),
            ("memory", group) => Some((root.join("memory"), group, "memory.limit_in_bytes")),
            _ => None,
        });
    let files = files.flat_map(|(root, group, name)| {
        Path::new(group).ancestors().map(move |group| root.join(group).join(name))
    });
    files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// A pool that has left the config misses every write from now on, so its files must go.
pub fn discard_removed(previous: &Generation, current: &Generation) {
    for (_, store) in previous.stores() {
        if !current.stores().any(|(_, kept)| Arc::ptr_eq(kept, store)) {
            store.log().inspect(|log| _ = log.give_up());
        }
    }
}

/// Comes after the missed-write logs have been delivered as far as they can be.
pub async fn save(generation: &Generation) {
    let has_dir = |pool: &&Pool| pool.store.as_ref().is_some_and(|store| store.log().is_some());
    let servers =
        || generation.servers.iter().map(|(health, _)| health).filter(|it| it.is_behind());
    // The next process will not know which stores stood in for a server that is still away.
    let has_forgotten = servers().any(|health| health.counts.forgotten.load(Relaxed) > 0);
    for pool in generation.pools.iter().filter(has_dir) {
        servers().for_each(|health| health.release_stand_ins());
        let (Some(store), [member]) = (&pool.store, &pool.layout.members[..]) else { continue };
        if member.health.is_behind() {
            tend(&member.health).await;
        }
        let is_current = !has_forgotten && !member.health.is_behind();
        let clock = generation.state.host.clock;
        let began = clock.uptime();
        match disk::close(store.clone(), is_current, clock).await {
            true => {
                tracing::info!(pool = pool.name, took = ?clock.uptime() - began, "saved the store")
            }
            false if is_current => tracing::warn!(
                pool = pool.name,
                "the store is not saved, since its disk has failed"
            ),
            false => tracing::warn!(
                pool = pool.name,
                "the store is not saved, since it may have missed writes"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_on_the_way_to_the_root_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "5000\n"),
            ("memory.max", "9000\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, limit).unwrap();
        }
        assert_eq!(memory_limit(root.path(), "0::/a/b\n"), Some(5000));
        assert_eq!(memory_limit(root.path(), "3:cpu:/a\n4:memory:/docker/c\n"), Some(700));
        assert_eq!(memory_limit(root.path(), ""), None);
    }
}
