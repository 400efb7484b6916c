//! What the log holds in memory: its segments, and what has yet to be written to them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use super::files::File;
use super::format::{self, Head, MOST_RECORD_OVERHEAD, Trust};
use crate::store::Settings;

/// Records are written this many bytes at a time.
pub const BLOCK_BYTES: usize = 256 << 10;
/// Past this many unwritten bytes, the disk has fallen behind.
const MOST_BACKLOG: u64 = 16 << 20;
const SEGMENTS: u64 = 64;
/// Each start adds a segment, however short, and each segment takes a descriptor.
pub const MOST_SEGMENTS: usize = 128;
/// The headers of a segment's two files.
const SEGMENT_OVERHEAD: u64 = 48;
/// The write budget can be saved up for this long.
const BUDGET_SECONDS: u64 = 10;

pub struct Segment {
    pub start: u64,
    /// Absent until its first record is written.
    pub items: OnceLock<Box<dyn File>>,
}

pub struct Span {
    pub segment: Arc<Segment>,
    /// The position after its last record.
    pub end: u64,
    /// Of both its files, once all is written.
    pub bytes: u64,
}

pub struct Block {
    pub segment: Arc<Segment>,
    pub position: u64,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Refusal {
    Budget,
    Behind,
}

#[derive(Default)]
pub struct Queue {
    /// Oldest first. The last is being added to.
    pub spans: VecDeque<Span>,
    /// Those whose files are still to be removed.
    pub dropped: Vec<Span>,
    /// Of `spans` and `dropped` together.
    pub bytes: u64,
    pub blocks: VecDeque<Arc<Block>>,
    /// The last records, which are not in a block yet.
    pub open: Vec<u8>,
    /// Unwritten journal entries, by the start of their segment.
    pub entries: Vec<(u64, Vec<u8>)>,
    /// Counts the changes that a reply may have to wait for.
    pub ticket: u64,
    /// The floor that the next commit is to record.
    pub floor: u64,
    /// Each shard's delayed flush, in log time.
    pub flushes: Vec<Option<u64>>,
    pub trust: Trust,
    limit: u64,
    segment_bytes: u64,
    write_rate: Option<u64>,
    budget: u64,
    budget_second: u32,
}

impl Queue {
    pub fn new(settings: &Settings, shards: usize) -> Self {
        let (disk, write_rate) =
            settings.dir.as_ref().map_or((None, None), |it| (it.disk, it.write_rate));
        Self {
            flushes: vec![None; shards],
            limit: disk.map_or(u64::MAX, |disk| disk as u64),
            segment_bytes: disk.unwrap_or(2 * settings.memory) as u64 / SEGMENTS,
            write_rate: write_rate.map(|rate| rate as u64),
            budget: write_rate.map_or(0, |rate| (rate as u64).saturating_mul(BUDGET_SECONDS)),
            ..Self::default()
        }
    }

    pub fn newest(&self) -> &Span {
        self.spans.back().expect("a log has a segment from its start")
    }

    /// Kept free, so that new records need not wait for old files to be removed.
    fn headroom(&self) -> u64 {
        (self.limit / 8).min(MOST_BACKLOG).max(self.segment_bytes)
    }

    /// Records before this position would be dropped to make room for so many more bytes.
    pub fn floor_after(&self, bytes: u64) -> u64 {
        (self.newest().end + bytes + self.segment_bytes)
            .saturating_sub(self.limit - self.headroom())
    }

    /// A larger item would not fit the headroom.
    pub fn can_ever_hold(&self, len: usize) -> bool {
        self.limit == u64::MAX || len as u64 <= self.headroom() / 2
    }

    /// How much a save may add before it lets the files catch up.
    pub fn turn_bytes(&self) -> usize {
        (self.headroom() / 4) as usize
    }

    fn is_behind(&self, len: usize) -> bool {
        let unwritten = self.blocks.front().map_or(0, |it| self.newest().end - it.position);
        let entries: usize = self.entries.iter().map(|(_, bytes)| bytes.len()).sum();
        unwritten + entries as u64 > MOST_BACKLOG
            || self.bytes + len as u64 > self.limit - self.headroom() / 4
    }

    /// An item that is not `likely` to be read gets only the upper half of the budget.
    pub fn admit(&mut self, len: usize, likely: bool, now: u32) -> Result<(), Refusal> {
        if self.is_behind(len) {
            return Err(Refusal::Behind);
        }
        let Some(rate) = self.write_rate else { return Ok(()) };
        let (most, seconds) = (rate * BUDGET_SECONDS, now.saturating_sub(self.budget_second));
        self.budget = most.min(self.budget + rate * BUDGET_SECONDS.min(seconds.into()));
        self.budget_second += seconds;
        let kept = if likely { 0 } else { most / 2 };
        let left = self.budget.checked_sub((len + MOST_RECORD_OVERHEAD) as u64);
        self.budget = left.filter(|left| *left >= kept).ok_or(Refusal::Budget)?;
        Ok(())
    }

    /// Returns the record's position and length.
    pub fn append<'a>(
        &mut self,
        fingerprint: u64,
        head: &Head,
        key: &[u8],
        value: impl Iterator<Item = &'a [u8]>,
    ) -> (u64, usize) {
        let most = MOST_RECORD_OVERHEAD + key.len() + head.len;
        if self.newest().bytes >= self.segment_bytes {
            self.start_segment(self.newest().end + 1);
        } else if self.open.len() + most > BLOCK_BYTES {
            self.seal();
        }
        self.open.reserve_exact(most.max(BLOCK_BYTES.saturating_sub(self.open.len())));
        let (position, before) = (self.newest().end, self.open.len());
        format::put_record(&mut self.open, position, head, key, value);
        let len = self.open.len() - before;
        self.note(fingerprint, len);
        (position, len)
    }

    /// Adds a journal entry, and counts it with its record.
    pub fn note(&mut self, fingerprint: u64, len: usize) {
        let Some(span) = self.spans.back_mut() else { return };
        if self.entries.is_empty() {
            self.entries.push((span.segment.start, Vec::new()));
        }
        let Some((_, entries)) = self.entries.last_mut() else { return };
        let before = entries.len();
        format::put_entry(entries, fingerprint, len);
        let bytes = (entries.len() - before + len) as u64;
        span.end += len as u64;
        span.bytes += bytes;
        self.bytes += bytes;
    }

    pub fn seal(&mut self) {
        if !self.open.is_empty() {
            let (bytes, span) = (std::mem::take(&mut self.open), self.newest());
            let (segment, position) = (span.segment.clone(), span.end - bytes.len() as u64);
            self.blocks.push_back(Arc::new(Block { segment, position, bytes }));
        }
    }

    pub fn start_segment(&mut self, start: u64) {
        self.seal();
        let segment = Arc::new(Segment { start, items: OnceLock::new() });
        self.add(Span { segment, end: start, bytes: SEGMENT_OVERHEAD });
        self.entries.push((start, Vec::new()));
    }

    pub fn add(&mut self, span: Span) {
        self.bytes += span.bytes;
        self.spans.push_back(span);
    }

    /// Dooms every record so far.
    pub fn cut(&mut self) {
        if self.newest().end > self.newest().segment.start {
            self.start_segment(self.newest().end + 1);
        }
        self.floor = self.newest().segment.start;
    }

    /// Raises the floor until the segments above it fit.
    pub fn trim(&mut self) {
        let (mut bytes, room) = (0, self.limit - self.headroom());
        let kept = self.spans.iter().rev().take(MOST_SEGMENTS).take_while(|span| {
            bytes += span.bytes;
            bytes <= room
        });
        self.floor = self.floor.max(kept.last().unwrap_or(self.newest()).segment.start);
    }

    /// Unwritten bytes from this position on, as far as its block goes.
    pub fn unwritten(&self, position: u64) -> Option<&[u8]> {
        let open = (self.newest().end - self.open.len() as u64, &self.open);
        let blocks = self.blocks.iter().map(|block| (block.position, &block.bytes));
        let (start, bytes) = blocks.chain([open]).take_while(|it| it.0 <= position).last()?;
        bytes.get((position - start) as usize..)
    }
}
