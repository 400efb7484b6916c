//! The log: records in segments, the journals that say which of them are live, and the state file
//! that vouches for the journals.
//!
//! Workers only add to the queue. Two other threads call [`Log::write`] and [`Log::commit`], and
//! hold no lock that a worker needs while they wait for the disk.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::Moment;
use super::files::{File, Files};
use super::format::{self, HEADER_BYTES, Head, Kind, Link, STATE_NAME, State, Trust};
use super::queue::{Queue, Refusal, Span};
use crate::store::{DiskStats, Item};

/// A log that has failed records no more CAS values, so it leaves room for this many.
const UNRECORDED_CAS: u64 = 1 << 40;

#[derive(Default)]
pub struct Counts {
    pub hits: AtomicU64,
    /// Reads that had to wait for the device, once they have ended.
    pub waited_reads: AtomicU64,
    pub synced_segments: AtomicU64,
    pub damaged: AtomicU64,
    pub items_written: AtomicU64,
    pub bytes_written: AtomicU64,
    pub over_budget: AtomicU64,
    pub behind: AtomicU64,
}

#[derive(Default)]
pub(super) struct Journal {
    pub state_file: Option<Box<dyn File>>,
    pub file: Option<Box<dyn File>>,
    pub state: State,
}

pub struct Log {
    pub(super) files: Box<dyn Files>,
    /// For messages.
    pub(super) dir: String,
    /// Whether evicted items come here. If not, it only carries items over a restart.
    pub(super) is_tier: bool,
    /// Log time less the store's, in seconds.
    pub(super) epoch: i64,
    pub(super) queue: Mutex<Queue>,
    pub(super) journal: Mutex<Journal>,
    pub(super) writing: Mutex<()>,
    /// As last recorded. A write must not pass over a record that a crash could bring back.
    pub(super) floor: AtomicU64,
    /// The last ticket whose change a kill cannot undo.
    pub(super) committed: AtomicU64,
    /// The ticket that every reply waits for.
    pub(super) barrier: AtomicU64,
    pub(super) failed: AtomicBool,
    pub(super) closed: AtomicBool,
    /// Whether saved items are still on their way back to memory.
    pub(super) loading: AtomicBool,
    /// The position that they have come back up to.
    pub(super) loaded: Mutex<u64>,
    pub(super) block_ready: Condvar,
    pub(super) commit_wanted: Condvar,
    pub(super) ended: Condvar,
    /// Wakes those who wait for a ticket.
    pub on_commit: Notify,
    pub counts: Counts,
    /// Leaves only these bits of a fingerprint, to force collisions.
    #[cfg(test)]
    pub(in crate::store) mask: AtomicU64,
}

impl Log {
    pub fn has_failed(&self) -> bool {
        self.failed.load(SeqCst)
    }

    /// Whether the store is being saved, and so must take no more requests.
    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub fn is_loading(&self) -> bool {
        self.loading.load(SeqCst) && !self.has_failed()
    }

    pub fn is_committed(&self, ticket: u64) -> bool {
        ticket <= self.committed.load(SeqCst)
    }

    /// All but the figures that the shards add.
    pub(in crate::store) fn stats(&self) -> DiskStats {
        let counts = &self.counts;
        DiskStats {
            is_up: !self.has_failed(),
            bytes: if self.has_failed() { 0 } else { self.queue.lock().bytes },
            hits: counts.hits.load(Relaxed),
            waited_reads: counts.waited_reads.load(Relaxed),
            damaged: counts.damaged.load(Relaxed),
            items_written: counts.items_written.load(Relaxed),
            bytes_written: counts.bytes_written.load(Relaxed),
            over_budget: counts.over_budget.load(Relaxed),
            behind: counts.behind.load(Relaxed),
            ..DiskStats::default()
        }
    }

    pub(super) fn head(&self, item: &Item) -> Head {
        let time = |seconds| (i64::from(seconds) + self.epoch).max(1) as u64;
        Head {
            marks: [item.fetched, item.stale, item.token_sent, item.base64_key],
            flags: item.flags,
            expires: if item.expires == 0 { 0 } else { time(item.expires) },
            last_access: time(item.last_access),
            cas: item.cas,
            len: item.len,
        }
    }

    /// `None` if it has expired.
    pub(super) fn item(&self, head: &Head, now: u32) -> Option<Item> {
        let [fetched, stale, token_sent, base64_key] = head.marks;
        let item = Item {
            flags: head.flags,
            expires: if head.expires == 0 { 0 } else { self.store_time(head.expires) },
            cas: head.cas,
            len: head.len,
            last_access: self.store_time(head.last_access).min(now),
            fetched,
            stale,
            token_sent,
            base64_key,
            transient: false,
        };
        (item.expires == 0 || item.expires > now).then_some(item)
    }

    pub(super) fn store_time(&self, log_time: u64) -> u32 {
        (i128::from(log_time) - i128::from(self.epoch)).clamp(1, u32::MAX.into()) as u32
    }

    /// Queues an evicted item. Returns its segment's start, its position and its length.
    pub(super) fn offer<'a>(
        &self,
        (fingerprint, key): (u64, &[u8]),
        item: &Item,
        value: impl Iterator<Item = &'a [u8]>,
        (likely, now): (bool, u32),
    ) -> Option<(u64, u64, usize)> {
        let (mut queue, len) = (self.queue.lock(), key.len() + item.len);
        if !queue.can_ever_hold(len) {
            return None;
        }
        if let Err(refusal) = queue.admit(len, likely, now) {
            if refusal == Refusal::Budget {
                self.counts.over_budget.fetch_add(1, Relaxed);
            } else if self.counts.behind.fetch_add(1, Relaxed) == 0 {
                tracing::warn!(
                    dir = self.dir,
                    "the disk is too slow; evicted items are dropped while it is behind"
                );
            }
            return None;
        }
        let blocks = queue.blocks.len();
        let (position, len) = queue.append(fingerprint, &self.head(item), key, value);
        if queue.blocks.len() > blocks {
            self.block_ready.notify_one();
            self.commit_wanted.notify_one();
        }
        self.counts.items_written.fetch_add(1, Relaxed);
        Some((queue.newest().segment.start, position, len))
    }

    /// Makes a change that a kill must not undo once a client has seen its effect. Returns the
    /// ticket to wait for. Only a tier is believed after a kill, so only its replies wait.
    fn change(&self, change: impl FnOnce(&mut Queue)) -> u64 {
        if self.has_failed() {
            return 0;
        }
        let mut queue = self.queue.lock();
        change(&mut queue);
        queue.ticket += 1;
        self.commit_wanted.notify_one();
        if self.is_tier { queue.ticket } else { 0 }
    }

    pub(super) fn bury(&self, fingerprint: u64) -> u64 {
        if self.is_tier { self.change(|queue| queue.note(fingerprint, 0)) } else { 0 }
    }

    pub(in crate::store) fn schedule_flush(&self, shard: usize, at: u32) {
        let at = (i64::from(at) + self.epoch).max(1) as u64;
        self.barrier.fetch_max(self.change(|queue| queue.flushes[shard] = Some(at)), SeqCst);
    }

    /// A shard has been flushed. The others are about to be, so the whole log goes.
    pub(super) fn flushed(&self, shard: usize) {
        let ticket = self.change(|queue| {
            queue.flushes[shard] = None;
            queue.cut();
        });
        self.barrier.fetch_max(ticket, SeqCst);
    }

    /// Up to `len` bytes from a position, which may stop short at the end of a record.
    pub(super) fn read(&self, position: u64, len: usize, wait: bool) -> io::Result<Vec<u8>> {
        let queue = self.queue.lock();
        if let Some(bytes) = queue.unwritten(position) {
            return Ok(bytes[..len.min(bytes.len())].to_vec());
        }
        let after = queue.spans.partition_point(|span| span.segment.start <= position);
        let Some(span) = after.checked_sub(1).map(|at| &queue.spans[at]) else { return Ok(vec![]) };
        let (segment, left) = (span.segment.clone(), span.end.saturating_sub(position));
        drop(queue);
        let offset = HEADER_BYTES as u64 + position - segment.start;
        segment.items.get().map_or(Ok(vec![]), |it| it.read(offset, len.min(left as usize), wait))
    }

    /// Waits until [`Self::write`] has a whole block to write, or at most this long.
    pub fn await_block(&self, most: Duration) -> bool {
        let mut queue = self.queue.lock();
        !queue.blocks.is_empty() || !self.block_ready.wait_for(&mut queue, most).timed_out()
    }

    /// Waits until [`Self::commit`] is needed, or at most this long.
    pub fn await_change(&self, most: Duration) {
        let mut queue = self.queue.lock();
        if self.is_committed(queue.ticket) {
            self.commit_wanted.wait_for(&mut queue, most);
        }
    }

    /// Waits until the log fails or closes.
    pub fn await_end(&self) {
        self.ended.wait_while(&mut self.queue.lock(), |_| !self.has_failed() && !self.is_closed());
    }

    /// Removes dropped segments and writes the whole blocks, or `all` records.
    pub fn write(&self, all: bool) {
        let _writing = self.writing.lock();
        if all {
            self.queue.lock().seal();
        }
        while !self.has_failed() && self.check("write", self.write_block()) == Some(true) {}
    }

    fn write_block(&self) -> io::Result<bool> {
        // Closing a removed file can take long, so it must not fall to a worker that is reading it.
        let unused = |span: &mut Span| Arc::strong_count(&span.segment) == 1;
        let dropped = Vec::from_iter(self.queue.lock().dropped.extract_if(.., unused));
        for span in dropped {
            self.files.remove(&Kind::Items.name(span.segment.start))?;
            self.files.remove(&Kind::Journal.name(span.segment.start))?;
            self.queue.lock().bytes -= span.bytes;
        }
        let Some(block) = self.queue.lock().blocks.front().cloned() else { return Ok(false) };
        let segment = &block.segment;
        let file = match segment.items.get() {
            Some(file) => file,
            None => {
                let file = self.files.create(&Kind::Items.name(segment.start))?;
                self.put(&*file, &Kind::Items.header(), 0)?;
                segment.items.get_or_init(|| file)
            }
        };
        self.put(&**file, &block.bytes, HEADER_BYTES as u64 + block.position - segment.start)?;
        self.queue.lock().blocks.pop_front();
        Ok(true)
    }

    /// Writes the journal's new entries and then the state, which lets the replies that wait go.
    pub(super) fn commit(&self, moment: Moment, next_cas: &AtomicU64) {
        let journal = &mut *self.journal.lock();
        if self.has_failed() || journal.state.trust == Trust::Always {
            return;
        }
        let mut queue = self.queue.lock();
        queue.trim();
        let (entries, ticket) = (std::mem::take(&mut queue.entries), queue.ticket);
        journal.state = State {
            trust: queue.trust,
            next_cas: next_cas.load(Relaxed),
            log_millis: moment.millis.saturating_add_signed(self.epoch * 1000),
            unix_millis: moment.unix_millis,
            flush_at: queue.flushes.iter().flatten().min().copied().unwrap_or(0),
            floor: queue.floor,
            ..journal.state
        };
        drop(queue);
        if self.check("write", self.record(journal, entries)).is_none() {
            return;
        }
        let floor = journal.state.floor;
        self.floor.store(floor, SeqCst);
        self.release(ticket);
        let mut queue = self.queue.lock();
        while let Some(span) = queue.spans.pop_front_if(|span| span.segment.start < floor) {
            queue.dropped.push(span);
            self.block_ready.notify_one();
        }
    }

    fn record(&self, journal: &mut Journal, entries: Vec<(u64, Vec<u8>)>) -> io::Result<()> {
        let link = &mut journal.state.newest;
        for (start, mut bytes) in entries {
            let file = match &journal.file {
                Some(file) if link.start == start => file,
                _ => {
                    bytes.splice(..0, link.next_header());
                    *link = Link { start, ..Link::default() };
                    journal.file.insert(self.files.create(&Kind::Journal.name(start))?)
                }
            };
            self.put(&**file, &bytes, link.len)?;
            link.extend(&bytes);
        }
        journal.state_file.iter().try_for_each(|it| self.put(&**it, &journal.state.encode(), 0))
    }

    /// Once all is committed, has it reach the device, and only then says so in the state.
    pub(super) fn make_durable(&self) -> io::Result<()> {
        let (_writing, journal) = (self.writing.lock(), &mut *self.journal.lock());
        let segments = Vec::from_iter(self.queue.lock().spans.iter().map(|it| it.segment.clone()));
        for segment in segments {
            segment.items.get().map_or(Ok(()), |file| file.sync())?;
            self.files.open(&Kind::Journal.name(segment.start))?.sync()?;
            self.counts.synced_segments.fetch_add(1, Relaxed);
        }
        self.files.sync()?;
        journal.state.trust = Trust::Always;
        self.record(journal, Vec::new())?;
        journal.state_file.iter().try_for_each(|file| file.sync())
    }

    fn put(&self, file: &dyn File, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.counts.bytes_written.fetch_add(bytes.len() as u64, Relaxed);
        file.write(bytes, offset)
    }

    /// Lets the replies go that wait for this ticket or an earlier one.
    pub fn release(&self, ticket: u64) {
        self.committed.fetch_max(ticket, SeqCst);
        self.on_commit.notify_waiters();
    }

    pub(super) fn check<T>(&self, action: &str, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| self.fail(&format!("cannot {action}: {error}"))).ok()
    }

    pub fn fail(&self, cause: &str) {
        if self.give_up() {
            tracing::error!(
                dir = self.dir,
                cause,
                "the disk is given up; the store goes on in memory alone"
            );
        }
    }

    /// Stops using the files for good. From now on they fall out of date, so replies wait for
    /// [`Self::revoke`]. Returns false if this was done before.
    pub fn give_up(&self) -> bool {
        self.barrier.store(u64::MAX, SeqCst);
        let is_first = !self.failed.swap(true, SeqCst);
        let mut queue = self.queue.lock();
        queue.blocks.clear();
        self.ended.notify_all();
        is_first
    }

    /// Makes sure that no later start believes the files of a log that was given up, and removes
    /// them. Returns whether the first part succeeded.
    pub(super) fn revoke(&self, next_cas: u64) -> bool {
        // A commit that is stuck may yet write to the old state file, so that must lose its name.
        let is_revoked = self.files.remove(STATE_NAME).is_ok();
        let state = State { next_cas: next_cas + UNRECORDED_CAS, ..State::default() }.encode();
        let file = match is_revoked {
            true => self.files.create(STATE_NAME).ok(),
            false => self.journal.try_lock().and_then(|_| self.files.open(STATE_NAME).ok()),
        };
        let is_revoked = file.is_some_and(|file| file.write(&state, 0).is_ok()) || is_revoked;
        self.release(u64::MAX);
        if is_revoked {
            let _writing = self.writing.lock();
            let names = self.files.names().unwrap_or_default();
            names
                .iter()
                .filter(|it| format::segment_of(it).is_some())
                .for_each(|name| _ = self.files.remove(name));
            let _ = self.files.sync();
            // Their space is free only once they are closed, which is not done under the lock.
            let mut queue = self.queue.lock();
            let (end, spans) = (
                queue.newest().end,
                (std::mem::take(&mut queue.spans), std::mem::take(&mut queue.dropped)),
            );
            (queue.open, queue.bytes) = (Vec::new(), 0);
            queue.start_segment(end + 1);
            queue.entries.clear();
            drop(queue);
            drop(spans);
        }
        is_revoked
    }
}
