//! Starting from what an earlier process left in `dir`: the same way after a stop and after a kill.
//!
//! Only the state and the journals are read. Items stay where they are until they are asked for.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Moment;
use super::files::{File, Files};
use super::format::{self, HEADER_BYTES, Kind, Link, STATE_BYTES, STATE_NAME, State, Trust};
use super::log::{Journal, Log};
use super::queue::{Queue, Segment, Span};
use super::shelf::Shelf;
use super::slots::{Slot, Slots};
use crate::store::index::Hash;
use crate::store::settings::Geometry;
use crate::store::shard::Shard;
use crate::store::{Dir, Store};

/// More CAS values than a process can have given since it last wrote its state.
const UNSAVED_CAS: u64 = 1 << 32;
/// A wall clock may be set back this far while the store is stopped.
const CLOCK_SLACK_MILLIS: u64 = 1000;
const PAGES_PER_TABLE: usize = 64;
const SLOTS_PER_LOADING_TABLE: usize = 1 << 16;
/// Journal entries whose cache misses overlap.
const BATCH: usize = 32;

fn skip(dir: &str, file: &str, fault: &str) {
    tracing::warn!(dir, file, "a file {fault}, and is skipped");
}

/// The state to go on from. If the segments are not to be believed, it links to none.
fn inherit(files: &dyn Files, settings: &Dir, fresh: State, now: Moment) -> State {
    let dir = settings.path.display().to_string();
    let is_ours = |name: &String| name == STATE_NAME || format::segment_of(name).is_some();
    let state = match files.open(STATE_NAME).and_then(|it| it.read(0, STATE_BYTES + 1, true)) {
        Err(_) if !files.names().is_ok_and(|names| names.iter().any(is_ours)) => return fresh,
        Err(_) => Err("cannot be read"),
        Ok(bytes) => State::decode(&bytes),
    };
    let Ok(mut state) = state.map_err(|fault| skip(&dir, STATE_NAME, fault)) else {
        // Above any value that counting from 1, or from an earlier such start, is likely to reach.
        return State { next_cas: now.unix_millis << 10, ..fresh };
    };
    if state.trust != Trust::Always {
        state.next_cas += UNSAVED_CAS;
    }
    let downtime = now.unix_millis.saturating_sub(state.unix_millis);
    state.log_millis += downtime;
    let reason = match state.trust {
        Trust::Never => "it was not saved",
        Trust::ThisBoot if state.boot != fresh.boot || state.boot == 0 => {
            "it was not stopped before the machine was"
        }
        _ if u128::from(downtime) > settings.max_downtime.as_millis() => {
            "it was down for longer than max_downtime"
        }
        _ if state.unix_millis > now.unix_millis + CLOCK_SLACK_MILLIS => "the clock was set back",
        _ if (1..=state.log_millis / 1000).contains(&state.flush_at) => "a flush_all came due",
        _ => return State { boot: fresh.boot, ..state },
    };
    tracing::warn!(dir, "the store starts empty: {reason}");
    State { next_cas: state.next_cas, ..fresh }
}

impl Store {
    /// Takes over the files, before the store has had any request. `boot` tells this boot of the
    /// machine from others, and is 0 if unknown. If the files cannot be used, the log has failed.
    pub fn open(&self, files: Box<dyn Files>, boot: u64, now: Moment) -> Option<&Arc<Log>> {
        let settings = self.settings.dir.as_ref()?;
        let (seed, log_millis) = (self.seed.load(Relaxed), now.millis);
        let fresh = State { boot, seed, next_cas: 1, log_millis, ..State::default() };
        let state = inherit(&*files, settings, fresh, now);
        self.seed.store(state.seed, Relaxed);
        self.next_cas.store(state.next_cas, Relaxed);
        let log = self.log.get_or_init(|| {
            Arc::new(Log {
                files,
                dir: settings.path.display().to_string(),
                is_tier: settings.disk.is_some(),
                // Rounded so that items expire early rather than late.
                epoch: (state.log_millis as i64 - now.millis as i64 + 999).div_euclid(1000),
                queue: Queue::new(&self.settings, self.shards.len()).into(),
                journal: Journal {
                    state: State { trust: Trust::Never, ..state },
                    ..Journal::default()
                }
                .into(),
                writing: Default::default(),
                floor: Default::default(),
                committed: Default::default(),
                barrier: Default::default(),
                failed: Default::default(),
                closed: Default::default(),
                loading: settings.disk.is_none().into(),
                loaded: Default::default(),
                block_ready: Default::default(),
                commit_wanted: Default::default(),
                ended: Default::default(),
                on_commit: Default::default(),
                counts: Default::default(),
                #[cfg(test)]
                mask: u64::MAX.into(),
            })
        });
        let (links, items) = log.find_segments(&state);
        let mut shards = Vec::from_iter(self.shards.iter().map(|shard| shard.lock()));
        let mut shards = Vec::from_iter(shards.iter_mut().map(|shard| &mut **shard));
        for (number, shard) in shards.iter_mut().enumerate() {
            shard.index.seed = state.seed;
            self.shelve(shard, number, log, items / self.shards.len(), now.seconds());
            if state.flush_at != 0 {
                shard.flush_at = Some(log.store_time(state.flush_at));
                log.queue.lock().flushes[number] = Some(state.flush_at);
            }
        }
        let replayed =
            links.iter().try_for_each(|link| log.replay(*link, &mut shards, now.seconds()));
        shards.iter_mut().flat_map(|it| &mut it.shelf).for_each(|it| it.slots.may_shrink = true);
        log.check("open it", replayed.and_then(|()| log.take_over(now, self)));
        Some(log)
    }

    fn shelve(&self, shard: &mut Shard, number: usize, log: &Arc<Log>, items: usize, now: u32) {
        let Geometry { pages_per_shard: pages, page_bytes, .. } = Geometry::new(&self.settings);
        // The rest must have room for the largest item.
        let most_pages = (pages * 3 / 4).min(pages - self.settings.max_item * 3 / 2 / page_bytes);
        let tables = if log.is_tier { pages } else { items / SLOTS_PER_LOADING_TABLE };
        let tables = tables.clamp(1, (pages / PAGES_PER_TABLE).max(1));
        shard.shelf = Some(Box::new(Shelf {
            log: log.clone(),
            shard: number,
            slots: Slots::new(tables, page_bytes),
            most_pages_per_table: most_pages / tables,
            counts: Default::default(),
            evicted: 0,
            tombstones: Default::default(),
            last_ticket: 0,
        }));
        shard.fit_slots(items / tables, now);
    }
}

impl Log {
    fn read_journal(&self, link: Link) -> io::Result<Vec<u8>> {
        let file = self.files.open(&Kind::Journal.name(link.start))?;
        file.read(0, file.len()?.min(link.len) as usize, true)
    }

    /// Queues the segments that can be believed, and starts a new one. Returns their links, oldest
    /// first, and about how many items they hold. A bad journal may have had tombstones for any
    /// segment before it, so those go with it.
    fn find_segments(&self, state: &State) -> (Vec<Link>, usize) {
        let (mut found, mut link) = (Vec::<(Link, Span, isize)>::new(), state.newest);
        while link.len > 0 && link.start >= state.floor {
            let (name, journal) = (Kind::Journal.name(link.start), self.read_journal(link));
            let followed =
                journal.as_ref().map_err(|_| "cannot be read").and_then(|it| link.follow(it));
            let Ok((before, entries)) = followed.map_err(|fault| skip(&self.dir, &name, fault))
            else {
                break;
            };
            // Or a crash loop, whose every start adds a segment, would push the others out.
            if found.is_empty() && entries.clone().next().is_none() {
                link = before;
                continue;
            }
            let (len, items) = entries.fold((0, 0), |(bytes, items), (_, len)| {
                (bytes + len, items + if len > 0 { 1 } else { -1 })
            });
            if found.last().is_some_and(|(next, ..)| link.start + len >= next.start) {
                skip(&self.dir, &name, "is damaged");
                break;
            }
            let file = (len > 0).then(|| self.open_items(link.start, len, state.trust)).flatten();
            let segment =
                Segment { start: link.start, items: file.map(Into::into).unwrap_or_default() };
            let bytes = link.len + HEADER_BYTES as u64 + len;
            found.push((
                link,
                Span { segment: segment.into(), end: link.start + len, bytes },
                items,
            ));
            link = before;
        }
        let start = found.first().map_or(state.newest.start, |(_, span, _)| span.end) + 1;
        self.journal.lock().state.newest = found.first().map(|it| it.0).unwrap_or_default();
        let (mut queue, mut links) = (self.queue.lock(), Vec::new());
        for (link, span, items) in found.into_iter().rev() {
            links.push((link, items));
            queue.add(span);
        }
        queue.start_segment(start);
        queue.trim();
        self.floor.store(queue.floor, SeqCst);
        links.retain(|(link, _)| link.start >= queue.floor);
        let items = links.iter().map(|(_, items)| items).sum::<isize>().max(0);
        (links.into_iter().map(|(link, _)| link).collect(), items as usize)
    }

    fn open_items(&self, start: u64, len: u64, trust: Trust) -> Option<Box<dyn File>> {
        // After a kill, a journal may well be ahead of its items.
        let (name, was_saved) = (Kind::Items.name(start), trust == Trust::Always);
        let opened = self
            .files
            .open(&name)
            .and_then(|it| Ok((it.read(0, HEADER_BYTES, true)?, it.len()?, it)));
        if !was_saved && opened.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::NotFound) {
            return None;
        }
        let checked = opened.map_err(|_| "cannot be read").and_then(|(header, size, file)| {
            Kind::Items.body(&header)?;
            if was_saved && size < HEADER_BYTES as u64 + len {
                tracing::warn!(
                    dir = self.dir,
                    file = name,
                    "a file is truncated, and its last items are skipped"
                );
            }
            Ok(file)
        });
        checked.map_err(|fault| skip(&self.dir, &name, fault)).ok()
    }

    fn replay(&self, link: Link, shards: &mut [&mut Shard], now: u32) -> io::Result<()> {
        let journal = self.read_journal(link)?;
        let (_, mut entries) = link.follow(&journal).map_err(io::Error::other)?;
        let segment = self
            .queue
            .lock()
            .spans
            .iter()
            .map(|it| &it.segment)
            .find(|it| it.start == link.start)
            .cloned();
        let size = segment.as_ref().and_then(|it| it.items.get()).map_or(Ok(0), |it| it.len())?;
        let (mut position, end) =
            (link.start, link.start + size.saturating_sub(HEADER_BYTES as u64));
        let (mut batch, count) = (Vec::with_capacity(BATCH), shards.len());
        loop {
            batch.extend(entries.by_ref().take(BATCH));
            if batch.is_empty() {
                return Ok(());
            }
            for &(fingerprint, _) in &batch {
                let Shard { shelf, arena, .. } = &*shards[Hash::shard_of(fingerprint, count)];
                shelf.iter().for_each(|shelf| shelf.slots.prefetch(arena, fingerprint));
            }
            for (fingerprint, len) in batch.drain(..) {
                let shard = &mut *shards[Hash::shard_of(fingerprint, count)];
                shard.fit_slots(0, now);
                let Some(shelf) = &mut shard.shelf else { continue };
                if len > 0 && position + len <= end {
                    let slot = Slot::new(fingerprint, position, len as usize);
                    shelf.insert(&mut shard.arena, link.start, slot);
                } else {
                    let old = shelf.slots.remove(&mut shard.arena, fingerprint);
                    shelf.count(old, -1);
                }
                position += len;
                // No reply leaves before `take_over` has committed them.
                shelf.tombstones.clear();
            }
        }
    }

    /// Removes the files that were skipped, so that no later start can believe them, and replaces
    /// the state on the device, so that a crash cannot bring back one that says it was saved.
    fn take_over(&self, now: Moment, store: &Store) -> io::Result<()> {
        let mut queue = self.queue.lock();
        let old = queue.spans.iter().rev().skip(1).map(|span| &span.segment);
        let kept = Vec::from_iter(
            old.flat_map(|it| {
                [
                    Some(Kind::Journal.name(it.start)),
                    it.items.get().map(|_| Kind::Items.name(it.start)),
                ]
            })
            .flatten(),
        );
        queue.trust = if self.is_tier { Trust::ThisBoot } else { Trust::Never };
        drop(queue);
        for name in self.files.names()? {
            if name == STATE_NAME || (format::segment_of(&name).is_some() && !kept.contains(&name))
            {
                self.files.remove(&name)?;
            }
        }
        self.journal.lock().state_file = Some(self.files.create(STATE_NAME)?);
        self.commit(now, &store.next_cas);
        self.write(false);
        self.journal.lock().state_file.iter().try_for_each(|file| file.sync())?;
        self.files.sync()
    }
}
