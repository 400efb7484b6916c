//! What `shuntly watch` is fed: the requests that pass its filter, in a queue that drops when full.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Finished;
use crate::clock::Time;
use crate::meter::{Counter, Family, Mask, Outcome};
use crate::protocol::{Command, MAX_KEY};

pub const MOST_LINES: usize = 4096;

#[derive(Default)]
pub struct Filter {
    pub prefix: Vec<u8>,
    pub client: Option<IpAddr>,
    pub min_size: usize,
    pub min_micros: u64,
}

impl Filter {
    #[inline]
    fn passes(&self, request: &Finished<'_>, mask: &Mask) -> bool {
        request.size >= self.min_size
            && request.micros >= self.min_micros
            && self.client.is_none_or(|ip| request.client.is_some_and(|it| it.ip() == ip))
            && (self.prefix.is_empty() || mask.starts_with(request.key, &self.prefix))
    }
}

/// A [`Finished`] request that can be kept.
pub struct Line {
    pub at: Time,
    pub client: Option<SocketAddr>,
    pub command: Command,
    /// Unmasked, and cut to [`MAX_KEY`].
    pub key: Vec<u8>,
    pub size: usize,
    pub route: Option<String>,
    pub server: Option<String>,
    pub outcome: Outcome,
    pub cause: Option<&'static str>,
    pub micros: u64,
}

pub(super) fn cut(key: &[u8]) -> &[u8] {
    &key[..key.len().min(MAX_KEY)]
}

impl Line {
    pub(super) fn of(request: &Finished<'_>) -> Self {
        let Finished { at, client, command, size, outcome, cause, micros, .. } = *request;
        let (route, server) = (request.route.map(String::from), request.server.map(String::from));
        let key = cut(request.key).into();
        Self { at, client, command, key, size, route, server, outcome, cause, micros }
    }
}

#[derive(Default)]
pub struct Lines {
    pub(super) filter: Filter,
    queue: Mutex<Vec<Line>>,
    /// Lets a worker drop a line without the lock.
    is_full: AtomicBool,
    lost: Family<Counter>,
    told_of: AtomicU64,
}

impl Lines {
    pub fn new(filter: Filter) -> Arc<Self> {
        Arc::new(Self { filter, ..Self::default() })
    }

    pub(super) fn own_losses(&self) -> Arc<Counter> {
        self.lost.get("")
    }

    #[inline]
    pub(super) fn offer(&self, request: &Finished<'_>, mask: &Mask, lost: &Counter) {
        if self.filter.passes(request, mask) && (self.is_full.load(Relaxed) || !self.push(request))
        {
            lost.add(1);
        }
    }

    fn push(&self, request: &Finished<'_>) -> bool {
        let (line, mut queue) = (Line::of(request), self.queue.lock());
        let has_room = queue.len() < MOST_LINES;
        if has_room {
            queue.push(line);
        } else {
            self.is_full.store(true, Relaxed);
        }
        has_room
    }

    /// The lines since the last call, and how many more there was no room for.
    pub fn take(&self) -> (Vec<Line>, u64) {
        let mut queue = self.queue.lock();
        self.is_full.store(false, Relaxed);
        let lines = std::mem::take(&mut *queue);
        drop(queue);
        let lost = self.lost.sum(Counter::add_to).into_values().sum::<u64>();
        (lines, lost.saturating_sub(self.told_of.swap(lost, Relaxed)))
    }
}
