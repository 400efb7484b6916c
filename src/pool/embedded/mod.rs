//! An embedded store as a server. It answers at once, unless it has to wait for its disk.

mod commands;
pub mod disk;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;

use super::Mailbox;
use crate::clock::{Clock, Time};
use crate::protocol::{Cause, Command, Key, Reply, Request};
use crate::store::{Entry, Fetched, Log, PREFETCH_KEYS, Place, Store};

/// Shared by all threads.
pub struct Embedded {
    pub store: Arc<Store>,
    /// Lets a route test take the store down.
    pub unplugged: AtomicBool,
}

/// A hit, where it lies in the store.
pub struct Lent<'a> {
    pub flags: u32,
    pub cas: u64,
    pub len: usize,
    entry: &'a Entry<'a>,
}

impl Lent<'_> {
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.entry.value()
    }
}

struct Parked {
    request: Request,
    mailbox: Rc<Mailbox>,
    number: u32,
}

/// What a request waits for.
enum Wait {
    /// It cannot run until this has been read.
    Read(Place),
    /// It has run, and its reply must not leave before this ticket is committed.
    Commit(u64, Box<Reply>),
}

/// One thread's way to reach an embedded store.
pub(super) struct Local {
    embedded: Arc<Embedded>,
    clock: Clock,
    /// The requests that wait for a read from the disk, and those behind them on the same key, by its hash.
    parked: RefCell<HashMap<u64, VecDeque<Parked>>>,
}

impl Local {
    pub fn new(embedded: Arc<Embedded>, clock: Clock) -> Rc<Self> {
        Rc::new(Self { embedded, clock, parked: RefCell::default() })
    }

    #[inline]
    pub fn is_plugged(&self) -> bool {
        !self.embedded.unplugged.load(Relaxed)
    }

    #[inline]
    fn is_parked(&self, key: &Key) -> bool {
        let parked = self.parked.borrow();
        !parked.is_empty() && parked.contains_key(&key.hash())
    }

    /// As [`super::Server::send`].
    #[inline]
    pub fn send(
        self: &Rc<Self>,
        request: &Request,
        mailbox: &Rc<Mailbox>,
        number: u32,
        now: Time,
    ) -> Option<Reply> {
        let Some(log) = self.embedded.store.log() else {
            let (store, now) = (&*self.embedded.store, now.seconds());
            return Some(commands::execute(
                &mut store.entry(&request.key, now),
                store,
                request,
                now,
                &self.clock,
            ));
        };
        self.send_with_log(log, request, mailbox, number, now)
    }

    #[inline(never)]
    fn send_with_log(
        self: &Rc<Self>,
        log: &Arc<Log>,
        request: &Request,
        mailbox: &Rc<Mailbox>,
        number: u32,
        now: Time,
    ) -> Option<Reply> {
        if !self.is_parked(&request.key) {
            match self.run(log, request, None, now) {
                Ok(reply) => return Some(reply),
                Err(Wait::Commit(ticket, reply)) => {
                    post_after(log, ticket, mailbox, number, *reply);
                    return None;
                }
                Err(Wait::Read(place)) => {
                    tokio::task::spawn_local(self.clone().resume(
                        log.clone(),
                        request.key.hash(),
                        place,
                    ));
                }
            }
        }
        let parked = Parked { request: request.clone(), mailbox: mailbox.clone(), number };
        self.parked.borrow_mut().entry(request.key.hash()).or_default().push_back(parked);
        None
    }

    /// The item comes back to memory and the command runs under one lock, so it cannot be evicted
    /// in between.
    fn run(
        &self,
        log: &Log,
        request: &Request,
        mut fetched: Option<Fetched>,
        now: Time,
    ) -> Result<Reply, Wait> {
        let (store, now) = (&*self.embedded.store, now.seconds());
        loop {
            let mut entry = store.entry(&request.key, now);
            if log.is_closed() {
                return Ok(Reply::failed(Cause::Down, false));
            }
            if request.command != Command::Set
                && !fetched.is_some_and(|fetched| entry.restore(&fetched))
                && let Some(place) = entry.place()
            {
                drop(entry);
                fetched = Some(log.fetch_cached(place).ok_or(Wait::Read(place))?);
                continue;
            }
            let reply = commands::execute(&mut entry, store, request, now, &self.clock);
            return match entry.hold() {
                None => Ok(reply),
                Some(ticket) => Err(Wait::Commit(ticket, reply.into())),
            };
        }
    }

    /// Runs a key's parked requests in order, reading for them as often as it takes.
    async fn resume(self: Rc<Self>, log: Arc<Log>, hash: u64, mut place: Place) {
        'read: loop {
            let reader = log.clone();
            let mut fetched = disk::read(&log, move || reader.fetch(place)).await;
            let mut queue = self.parked.borrow_mut().remove(&hash).unwrap_or_default();
            while let Some(Parked { request, mailbox, number }) = queue.front() {
                match self.run(&log, request, fetched.take(), self.clock.now()) {
                    Ok(reply) => mailbox.post(*number, reply),
                    Err(Wait::Commit(ticket, reply)) => {
                        post_after(&log, ticket, mailbox, *number, *reply)
                    }
                    Err(Wait::Read(next)) => {
                        self.parked.borrow_mut().insert(hash, queue);
                        place = next;
                        continue 'read;
                    }
                }
                queue.pop_front();
            }
            return;
        }
    }

    /// As [`super::Server::prefetch`].
    #[inline]
    pub fn prefetch<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> usize {
        self.embedded.store.prefetch(keys);
        PREFETCH_KEYS
    }

    /// As [`super::Server::lend`].
    #[inline]
    pub fn lend(
        &self,
        key: &Key,
        sizes: RangeInclusive<usize>,
        now: Time,
        borrow: impl FnOnce(&Lent<'_>) -> bool,
    ) -> bool {
        if self.is_parked(key) {
            return false;
        }
        let mut entry = self.embedded.store.entry(key, now.seconds());
        let item = entry.item().filter(|item| sizes.contains(&item.len) && entry.hold().is_none());
        let was_read = item.is_some_and(|it| {
            borrow(&Lent { flags: it.flags, cas: it.cas, len: it.len, entry: &entry })
        });
        if was_read {
            entry.bump();
        }
        was_read
    }

    pub async fn flush(&self, delay: i32) -> Reply {
        let store = &self.embedded.store;
        let reply = commands::flush(store, delay, &self.clock);
        if let Some((log, ticket)) = store.log().zip(store.hold()) {
            disk::committed(log, ticket).await;
        }
        // A save may have passed it by.
        match store.log().is_some_and(|log| log.is_closed()) {
            true => Reply::failed(Cause::Down, false),
            false => reply,
        }
    }
}

fn post_after(log: &Arc<Log>, ticket: u64, mailbox: &Rc<Mailbox>, number: u32, reply: Reply) {
    let (log, mailbox) = (log.clone(), mailbox.clone());
    tokio::task::spawn_local(async move {
        disk::committed(&log, ticket).await;
        mailbox.post(number, reply);
    });
}
