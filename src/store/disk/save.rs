//! Saving at a stop: the items in memory join the log, which is then made to outlast the machine.

use std::sync::atomic::Ordering::SeqCst;

use super::Moment;
use super::format::Trust;
use super::log::Log;
use super::queue::BLOCK_BYTES;
use crate::store::Store;
use crate::store::arena::Chunk;
use crate::store::shard::Shard;

impl Store {
    /// Closes the store to requests and saves it. Returns whether all went well. If it is cut
    /// short, a start on the same boot has what was written.
    pub fn save(&self, clock: impl Fn() -> Moment) -> bool {
        let Some(log) = self.log() else { return false };
        let now = clock().seconds();
        log.closed.store(true, SeqCst);
        while self.load(now) {}
        // Taking each lock also waits for the requests that began before it was closed.
        let shards = 0..self.shards.len();
        let sizes = Vec::from_iter(shards.map(|n| self.lock(n, now).queues.bytes()));
        let mut queue = log.queue.lock();
        queue.trust = Trust::ThisBoot;
        let doomed = queue.floor_after(sizes.iter().flatten().sum::<usize>() as u64);
        log.ended.notify_all();
        drop(queue);
        let catch_up = |all| {
            self.commit(clock());
            log.write(all);
        };
        // The shards take turns and the main queues come last, so that the newest records, which
        // are those that fit a smaller store, are the most valuable.
        for in_main in [false, true] {
            let mut left = Vec::from_iter(sizes.iter().map(|it| it[usize::from(in_main)]));
            while left.iter().any(|left| *left > 0) && !log.has_failed() {
                for (n, left) in left.iter_mut().enumerate() {
                    let turn = log.queue.lock().turn_bytes().min(BLOCK_BYTES);
                    let (mut shard, until) = (self.lock(n, now), left.saturating_sub(turn));
                    while *left > until {
                        let Shard { queues, arena, .. } = &mut *shard;
                        let chunk = queues.rotate(arena, in_main);
                        *left = chunk.map_or(0, |it| left.saturating_sub(arena.item_bytes(it)));
                        chunk.inspect(|chunk| shard.save(log, *chunk, doomed, now));
                    }
                    drop(shard);
                    catch_up(false);
                }
            }
        }
        catch_up(true);
        !log.has_failed() && log.check("write", log.make_durable()).is_some()
    }
}

impl Shard {
    fn save(&self, log: &Log, chunk: Chunk, doomed: u64, now: u32) {
        let Some(shelf) = &self.shelf else { return };
        let (item, key) = (self.arena.item(chunk), self.arena.key(chunk));
        let hash = self.index.hash_of(&self.arena, chunk);
        let found = shelf.find(&self.arena, hash);
        let is_safe = found.is_some_and(|(slot, position)| slot.in_memory() && position >= doomed);
        let mut queue = log.queue.lock();
        if !is_safe
            && !item.transient
            && !self.arena.is_expired(chunk, now)
            && queue.can_ever_hold(key.len() + item.len)
        {
            queue.append(shelf.fingerprint(hash), &log.head(&item), key, self.value(Some(chunk)));
        }
    }
}
