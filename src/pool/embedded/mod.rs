//! An embedded store as a server. It answers at once, unless the item lies in a slower [`Tier`].

mod commands;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use futures_util::future::LocalBoxFuture;

use super::Mailbox;
use crate::clock::{Clock, Time};
use crate::protocol::{Key, Reply, Request};
use crate::store::{Entry, PREFETCH_KEYS, Store};

/// Ends when the request may be tried again.
pub type Later = LocalBoxFuture<'static, ()>;

/// Where items can lie besides memory.
pub trait Tier: Send + Sync {
    /// Asked, with the key's shard locked, about an item that memory lacks. `None` lets the request
    /// run as it is.
    fn fetch(&self, request: &Request) -> Option<Later>;
}

/// Shared by all threads.
pub struct Embedded {
    pub store: Arc<Store>,
    pub tier: Option<Box<dyn Tier>>,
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

/// One thread's way to reach an embedded store.
pub(super) struct Local {
    embedded: Arc<Embedded>,
    clock: Clock,
    /// The requests that wait for a tier, and those behind them on the same key, by its hash.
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
        self.embedded.tier.is_some() && self.parked.borrow().contains_key(&key.hash())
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
        let later = match self.is_parked(&request.key) {
            true => None,
            false => match self.run(request, now) {
                Ok(reply) => return Some(reply),
                Err(later) => Some(later),
            },
        };
        self.park(Parked { request: request.clone(), mailbox: mailbox.clone(), number }, later);
        None
    }

    #[inline]
    fn run(&self, request: &Request, now: Time) -> Result<Reply, Later> {
        let Embedded { store, tier, .. } = &*self.embedded;
        let entry = store.entry(&request.key, now.seconds());
        match tier.as_ref().filter(|_| entry.item().is_none()).and_then(|it| it.fetch(request)) {
            Some(later) => Err(later),
            None => Ok(commands::execute(entry, store, request, now.seconds(), &self.clock)),
        }
    }

    #[cold]
    fn park(self: &Rc<Self>, parked: Parked, later: Option<Later>) {
        let hash = parked.request.key.hash();
        self.parked.borrow_mut().entry(hash).or_default().push_back(parked);
        if let Some(later) = later {
            let local = self.clone();
            tokio::task::spawn_local(async move {
                let mut next = Some(later);
                while let Some(later) = next {
                    later.await;
                    next = local.resume(hash);
                }
            });
        }
    }

    /// Runs a key's parked requests in order, until one must wait again.
    fn resume(&self, hash: u64) -> Option<Later> {
        let mut queue = self.parked.borrow_mut().remove(&hash)?;
        while let Some(Parked { request, mailbox, number }) = queue.front() {
            match self.run(request, self.clock.now()) {
                Ok(reply) => mailbox.post(*number, reply),
                Err(later) => {
                    self.parked.borrow_mut().insert(hash, queue);
                    return Some(later);
                }
            }
            queue.pop_front();
        }
        None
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
        let item = entry.item().filter(|item| sizes.contains(&item.len));
        let was_read = item.is_some_and(|it| {
            borrow(&Lent { flags: it.flags, cas: it.cas, len: it.len, entry: &entry })
        });
        if was_read {
            entry.bump();
        }
        was_read
    }

    pub fn flush(&self, delay: i32) -> Reply {
        commands::flush(&self.embedded.store, delay, &self.clock)
    }
}
