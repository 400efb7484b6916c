//! The store's files: a log that takes evicted items, and every item at a stop. `docs/disk.md`
//! has the design.
//!
//! A key's *fingerprint* is the top 40 bits of its hash. The log holds at most one live *record*
//! for each fingerprint, at a *position* that counts bytes from the log's birth. Like the rest of
//! the store, this reads no clock and starts no thread; `pool::embedded::disk` does both.

pub(super) mod files;
pub(super) mod format;
mod log;
mod open;
mod queue;
mod save;
mod shelf;
mod slots;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use files::Folder;
use format::{Kind, Record};
pub use log::Log;
use queue::BLOCK_BYTES;
pub(super) use shelf::Shelf;

use super::{Entry, Item, Store};

/// Descriptors: one for each segment, and a few for the lock, the state and the journal.
pub const FILES_PER_DIR: usize = queue::MOST_SEGMENTS + 8;

/// One instant, in the store's time and in Unix time.
#[derive(Clone, Copy)]
pub struct Moment {
    pub millis: u64,
    pub unix_millis: u64,
}

impl Moment {
    pub fn seconds(self) -> u32 {
        (self.millis / 1000) as u32
    }
}

/// Where a record lies.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Place {
    position: u64,
    most_bytes: usize,
}

/// What was read from a place.
pub struct Fetched(Place, Vec<u8>);

impl Log {
    /// Reads a record, if that takes no waiting for the device.
    pub fn fetch_cached(&self, place: Place) -> Option<Fetched> {
        Some(Fetched(place, self.read(place.position, place.most_bytes, false).ok()?))
    }

    pub fn fetch(&self, place: Place) -> Fetched {
        Fetched(place, self.read_waiting(place.position, place.most_bytes))
    }

    /// The key's item and value in what was read, if they are there. They stay on disk.
    pub fn item_in<'a>(
        &self,
        Fetched(place, bytes): &'a Fetched,
        key: &[u8],
        now: u32,
    ) -> Option<(super::Item, &'a [u8])> {
        let record = format::record(bytes, place.position)?.1.filter(|it| it.key == key)?;
        Some((self.item(&record.head, now)?, record.value))
    }

    fn read_waiting(&self, position: u64, len: usize) -> Vec<u8> {
        let bytes = self.check("read", self.read(position, len, true));
        self.counts.waited_reads.fetch_add(1, Relaxed);
        bytes.unwrap_or_default()
    }

    fn note_damage(&self, position: u64) {
        if self.counts.damaged.fetch_add(1, Relaxed) == 0 {
            let queue = self.queue.lock();
            let start = queue.spans.iter().map(|it| it.segment.start).rfind(|it| *it <= position);
            let file = start.map(|start| Kind::Items.name(start));
            tracing::warn!(dir = self.dir, file, "a file is damaged; its bad items are dropped");
        }
    }

    /// Visits about a block of the records from a position on, and returns where to go on.
    fn walk(&self, from: u64, mut visit: impl FnMut(u64, &Record<'_>)) -> Option<u64> {
        let queue = self.queue.lock();
        let span = queue.spans.iter().find(|span| span.end > from.max(span.segment.start));
        let span = span.filter(|_| !self.has_failed())?;
        let (start, end) = (from.max(span.segment.start), span.end);
        drop(queue);
        let mut bytes = self.read_waiting(start, BLOCK_BYTES);
        if let Some((len, None)) = format::record(&bytes, start).filter(|it| it.0 > bytes.len()) {
            bytes = self.read_waiting(start, len);
        }
        let mut position = start;
        while let Some(rest) = bytes.get((position - start) as usize..)
            && let Some((len, record)) = format::record(rest, position)
            && len <= rest.len()
        {
            match record {
                Some(record) => visit(position, &record),
                None => self.note_damage(position),
            }
            position += len as u64;
        }
        // Past a record whose length is lost, the next one cannot be found.
        Some(if position == start { end } else { position })
    }
}

impl Entry<'_> {
    /// Where the key's item may lie, if memory lacks it.
    #[inline]
    pub fn place(&self) -> Option<Place> {
        let shelf = self.shard.shelf.as_ref().filter(|_| self.chunk.is_none())?;
        let (slot, position) = shelf.find(&self.shard.arena, self.hash)?;
        Some(Place { position, most_bytes: slot.most_bytes() })
    }

    /// Brings the item into memory, if it is this key's. Returns false if it no longer lies where
    /// it was read, so that [`Self::place`] must be asked again.
    pub fn restore(&mut self, Fetched(place, bytes): &Fetched) -> bool {
        let Some(log) = self.store.log().filter(|_| self.place() == Some(*place)) else {
            return false;
        };
        match format::record(bytes, place.position) {
            Some((_, Some(record))) if record.key != self.key => {}
            Some((_, Some(record))) => {
                self.promote(log, &record);
                log.counts.hits.fetch_add(self.chunk.is_some().into(), Relaxed);
            }
            _ => {
                log.note_damage(place.position);
                self.forget_record();
            }
        }
        true
    }

    /// A tier keeps the record, so that evicting the item again costs no write.
    fn promote(&mut self, log: &Log, record: &Record<'_>) {
        let item = log.item(&record.head, self.now);
        if let Some(item) = item.filter(|item| self.store.fits(self.key.len(), item.len)) {
            let key = (self.hash, self.key);
            self.chunk = self.shard.put(key, None, &item, &[record.value], self.now);
            self.shard.counters.total_items -= u64::from(self.chunk.is_some());
        }
        let shard = &mut *self.shard;
        match &mut shard.shelf {
            Some(shelf) if log.is_tier && self.chunk.is_some() => {
                shelf.set_in_memory(&mut shard.arena, self.hash, true);
            }
            _ => self.forget_record(),
        }
    }

    /// Comes before any change to the key.
    #[inline]
    pub(super) fn forget_record(&mut self) {
        let shard = &mut *self.shard;
        if let Some(shelf) = &mut shard.shelf {
            shelf.forget(&mut shard.arena, self.hash);
        }
    }

    /// The ticket that must be committed before a client may hear what this entry holds.
    #[inline]
    pub fn hold(&mut self) -> Option<u64> {
        self.shard.shelf.as_mut()?.hold(self.hash)
    }

    fn is_at(&self, position: u64) -> bool {
        let found = self.shard.shelf.as_ref().and_then(|it| it.find(&self.shard.arena, self.hash));
        found.is_some_and(|(_, at)| at == position)
    }
}

impl Store {
    #[inline]
    pub fn log(&self) -> Option<&Arc<Log>> {
        self.log.get()
    }

    /// The ticket that the reply to a flush must wait for.
    pub fn hold(&self) -> Option<u64> {
        let log = self.log()?;
        Some(log.barrier.load(SeqCst)).filter(|ticket| !log.is_committed(*ticket))
    }

    /// Records the changes so far, and that the store was alive at this moment.
    pub fn commit(&self, now: Moment) {
        self.log().inspect(|log| log.commit(now, &self.next_cas));
    }

    /// Gives the files up and removes them. Returns false if a later start may still believe them.
    pub fn discard(&self) -> bool {
        let Some(log) = self.log() else { return true };
        log.give_up();
        let is_revoked = log.revoke(self.next_cas.load(Relaxed));
        self.shards.iter().for_each(|shard| shard.lock().release_slots());
        is_revoked
    }

    /// As [`Self::scan`], for the items that it leaves out since they have a record. It starts at
    /// position 0, and waits for the disk.
    pub fn scan_log(
        &self,
        from: u64,
        now: u32,
        mut visit: impl FnMut(&[u8], &Item),
    ) -> Option<u64> {
        let log = self.log()?;
        log.walk(from, |position, record| {
            let entry = self.entry(record.key, now);
            let item = entry.item().or_else(|| log.item(&record.head, now));
            item.filter(|_| entry.is_at(position)).inspect(|item| visit(record.key, item));
        })
    }

    /// Without a tier, brings some saved items back to memory, and returns whether there are more.
    /// It waits for the disk, and at the end drops the log.
    pub fn load(&self, now: u32) -> bool {
        let Some(log) = self.log() else { return false };
        let mut loaded = log.loaded.lock();
        if !log.is_loading() {
            return false;
        }
        let next = log.walk(*loaded, |position, record| {
            let mut entry = self.entry(record.key, now);
            if entry.chunk.is_none() && entry.is_at(position) {
                entry.promote(log, record);
            }
        });
        if next.is_none() {
            log.queue.lock().cut();
            log.loading.store(false, SeqCst);
            self.shards.iter().for_each(|shard| shard.lock().release_slots());
        }
        next.inspect(|next| *loaded = *next).is_some()
    }
}
