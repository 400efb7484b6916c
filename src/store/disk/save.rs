//! Saving at a stop: the items in memory join the log, which is then made to outlast the machine.

use std::sync::atomic::Ordering::SeqCst;

use super::Moment;
use super::format::Trust;
use super::log::Log;
use super::queue::BLOCK_BYTES;
use crate::store::Store;
use crate::store::arena::Chunk;
use crate::store::shard::Shard;
use crate::store::slabs::Position;

/// One walk round a shard's items, none of which may move meanwhile.
struct Lap {
    start: Position,
    position: Position,
    has_wrapped: bool,
}

impl Lap {
    fn starting_at(start: Position) -> Self {
        Self { start, position: start, has_wrapped: false }
    }

    fn next(&mut self, shard: &Shard) -> Option<Chunk> {
        match shard.slabs.next_item(&shard.arena, &mut self.position) {
            chunk if self.has_wrapped => chunk.filter(|_| self.position <= self.start),
            None => {
                self.has_wrapped = true;
                self.next(shard)
            }
            chunk => chunk,
        }
    }
}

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
        let bytes: usize = shards.clone().map(|n| self.lock(n, now).hand.policy.bytes).sum();
        let mut queue = log.queue.lock();
        queue.trust = Trust::ThisBoot;
        let doomed = queue.floor_after(bytes as u64);
        log.ended.notify_all();
        drop(queue);
        let catch_up = |all| {
            self.commit(clock());
            log.write(all);
        };
        // The shards take turns and proven items come last, so that the newest records, which are
        // those that fit a smaller store, are the most valuable. Where the hand is, the oldest are.
        for proven in [false, true] {
            let start = |n| (n, Lap::starting_at(self.lock(n, now).hand.position));
            let mut laps = Vec::from_iter(shards.clone().map(start));
            while !laps.is_empty() && !log.has_failed() {
                laps.retain_mut(|(n, lap)| {
                    let mut turn = log.queue.lock().turn_bytes().min(BLOCK_BYTES);
                    let shard = self.lock(*n, now);
                    while turn > 0
                        && let Some(chunk) = lap.next(&shard)
                    {
                        if shard.is_proven(chunk) == proven {
                            turn = turn.saturating_sub(shard.arena.item_bytes(chunk));
                            shard.save(log, chunk, doomed, now);
                        }
                    }
                    drop(shard);
                    catch_up(false);
                    turn == 0
                });
            }
        }
        catch_up(true);
        !log.has_failed() && log.check("write", log.make_durable()).is_some()
    }
}

impl Shard {
    fn save(&self, log: &Log, chunk: Chunk, doomed: u64, now: u32) {
        let Some(shelf) = &self.shelf else { return };
        let (item, key) = (self.arena.item(chunk, now), self.arena.key(chunk));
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
