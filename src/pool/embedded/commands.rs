//! memcached's commands, carried out on the embedded store with the meanings of release 1.6.45.
//!
//! Each command holds its key's entry throughout, which makes it atomic across workers.

use crate::buffer;
use crate::clock::Clock;
use crate::protocol::{
    Command, NOT_A_NUMBER, Reply, Request, Status, TOO_LARGE, Verb, exptime, unsigned,
};
use crate::store::{Entry, Item, Store};

/// An expiry that has passed on any clock.
const LONG_AGO: u32 = 1;

#[inline]
pub fn execute(
    entry: &mut Entry<'_>,
    store: &Store,
    request: &Request,
    now: u32,
    clock: &Clock,
) -> Reply {
    let mut run = Run { entry, store, request, now, clock };
    match (request.command, request.meta.verb) {
        (_, Some(Verb::Debug)) => run.describe(),
        (Command::Get | Command::Gets | Command::Gat | Command::Gats | Command::Touch, _) => {
            run.get()
        }
        (Command::Incr | Command::Decr, _) => run.count(),
        (Command::Delete, _) => run.delete(),
        _ => run.set(),
    }
}

pub fn flush(store: &Store, delay: i32, clock: &Clock) -> Reply {
    let now = clock.now().seconds();
    store.flush(expiry(delay, now, clock), now);
    Reply::default()
}

/// The store's time for a memcached expiry field.
#[inline]
fn expiry(ttl: i32, now: u32, clock: &Clock) -> u32 {
    match exptime::remaining(ttl, || clock.unix_seconds()) {
        None => 0,
        Some(0) => LONG_AGO,
        Some(seconds) => now.saturating_add(seconds),
    }
}

struct Run<'a, 'e> {
    entry: &'a mut Entry<'e>,
    store: &'a Store,
    request: &'a Request,
    now: u32,
    clock: &'a Clock,
}

impl Run<'_, '_> {
    #[inline]
    fn has(&self, flag: u8) -> bool {
        self.request.meta.has(flag)
    }

    #[inline]
    fn expiry(&self, ttl: i32) -> u32 {
        expiry(ttl, self.now, self.clock)
    }

    fn ttl(&self, item: &Item) -> Option<u32> {
        (item.expires != 0).then(|| item.expires.saturating_sub(self.now))
    }

    fn new_cas(&mut self) -> u64 {
        if self.has(b'E') { self.request.meta.new_cas } else { self.entry.next_cas() }
    }

    fn new_item(&mut self, flags: u32, expires: u32) -> Item {
        Item { flags, expires, cas: self.new_cas(), last_access: self.now, ..Item::default() }
    }

    #[inline]
    fn get(&mut self) -> Reply {
        let request = self.request;
        let found = self.entry.item();
        let mut item = match found {
            Some(item) => item,
            None if self.has(b'N') => {
                let item = self.new_item(0, 0);
                self.entry.put(&item, &[]);
                item
            }
            None => return Reply::miss(),
        };
        let wants_value = match request.meta.verb {
            Some(_) => self.has(b'v') && !(self.has(b'C') && request.cas == item.cas),
            None => request.command != Command::Touch,
        };
        if wants_value && !buffer::may_receive(item.len) {
            return Reply::no_room_for(item.len);
        }
        let mut reply = Reply {
            value: wants_value.then(|| self.entry.copy_value(&item)),
            flags: item.flags,
            cas: item.cas,
            size: Some(item.len as u32),
            ..Reply::default()
        };
        if request.meta.verb.is_some() {
            self.meta_get(&mut item, found.is_none(), &mut reply);
        } else if request.command.touches() {
            item.expires = self.expiry(request.ttl);
        }
        if !self.has(b'u') {
            self.entry.bump();
        }
        if reply.won || !request.is_read() {
            self.entry.update(&item);
        }
        reply
    }

    fn meta_get(&self, item: &mut Item, created: bool, reply: &mut Reply) {
        let meta = &self.request.meta;
        for flag in meta.flags() {
            match flag {
                b'T' => item.expires = self.expiry(self.request.ttl),
                b'N' if created => (item.expires, reply.won) = (self.expiry(meta.vivify_ttl), true),
                b'R' if !created && !item.token_sent && item.expires != 0 => {
                    reply.won |= item.expires < self.expiry(meta.recache_ttl);
                }
                b't' => reply.ttl = self.ttl(item),
                _ => {}
            }
        }
        reply.won |= item.stale && !item.token_sent;
        (reply.stale, reply.already_won) = (item.stale, item.token_sent);
        (reply.fetched, reply.base64_key) = (item.fetched, item.base64_key);
        reply.idle_seconds = self.now.saturating_sub(item.last_access);
        item.token_sent |= reply.won;
    }

    fn describe(&self) -> Reply {
        let Some(item) = self.entry.item() else { return Reply::miss() };
        let line = format!(
            "exp={} la={} cas={} fetch={} cls=1 size={}",
            self.ttl(&item).map_or(-1, i64::from),
            self.now.saturating_sub(item.last_access),
            item.cas,
            if item.fetched { "yes" } else { "no" },
            self.request.key.len() + item.len,
        );
        Reply { base64_key: item.base64_key, ..Reply::saying(Status::Ok, line.as_bytes()) }
    }

    fn set(&mut self) -> Reply {
        use Command::*;
        let request = self.request;
        if !self.store.fits(request.key.len(), request.value.len()) {
            if request.command == Set || request.meta.verb.is_some() {
                self.entry.remove();
            }
            return Reply::error(TOO_LARGE);
        }
        let mut item = self.new_item(request.flags, self.expiry(request.ttl));
        item.base64_key = self.has(b'b');
        match (request.command, self.entry.item()) {
            (Add, Some(_)) | (Replace, None) => return Reply::new(Status::NotStored),
            (Cas, None) => return Reply::miss(),
            (Cas, Some(old)) if old.cas == request.cas && request.cas != 0 => {}
            (Cas, Some(old)) if self.has(b'I') && (1..old.cas).contains(&request.cas) => {
                (item.expires, item.stale, item.token_sent) = (old.expires, true, old.token_sent);
            }
            (Cas, Some(_)) => return Reply::new(Status::Exists),
            (Append | Prepend, Some(old)) => return self.join(item, &old),
            (Append | Prepend, None) if !self.has(b'N') => return Reply::new(Status::NotStored),
            (Append | Prepend, None) => item.expires = self.expiry(request.meta.vivify_ttl),
            _ => {}
        }
        self.entry.put(&item, &[&request.value]);
        Reply { cas: item.cas, size: Some(request.value.len() as u32), ..Reply::default() }
    }

    fn join(&mut self, mut item: Item, old: &Item) -> Reply {
        let request = self.request;
        let size = old.len + request.value.len();
        if request.cas != 0 && request.cas != old.cas {
            return Reply::new(Status::Exists);
        }
        if !self.store.fits(request.key.len(), size) {
            return Reply::new(Status::NotStored);
        }
        (item.flags, item.expires, item.base64_key) = (old.flags, old.expires, false);
        let value = self.entry.copy_value(old);
        match request.command {
            Command::Append => self.entry.put(&item, &[&value, &request.value]),
            _ => self.entry.put(&item, &[&request.value, &value]),
        }
        Reply { cas: item.cas, size: Some(size as u32), ..Reply::default() }
    }

    fn delete(&mut self) -> Reply {
        let request = self.request;
        let Some(mut item) = self.entry.item() else { return Reply::miss() };
        if self.has(b'C') && request.cas != item.cas {
            return Reply::new(Status::Exists);
        }
        if self.has(b'x') {
            let cas = if self.has(b'E') { request.meta.new_cas } else { item.cas };
            item = Item { cas, ..self.new_item(request.flags, self.expiry(request.ttl)) };
            self.entry.put(&item, &[]);
        }
        if self.has(b'I') {
            if self.has(b'T') {
                item.expires = self.expiry(request.ttl);
            }
            (item.stale, item.token_sent, item.cas) = (true, false, self.new_cas());
            self.entry.update(&item);
        } else if !self.has(b'x') {
            self.entry.remove();
        }
        Reply::default()
    }

    fn count(&mut self) -> Reply {
        let request = self.request;
        let found = self.entry.item();
        let number = match found {
            None if self.has(b'N') => request.meta.initial,
            None => return Reply::miss(),
            Some(old) if old.len > 0 && request.cas != 0 && request.cas != old.cas => {
                return Reply::new(Status::Exists);
            }
            Some(old) => match (number_in(&self.entry.copy_value(&old)), request.command) {
                (None, _) => return Reply::error(NOT_A_NUMBER),
                (Some(number), Command::Incr) => number.wrapping_add(request.delta),
                (Some(number), _) => number.saturating_sub(request.delta),
            },
        };
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(number).as_bytes();
        // A number that shrinks keeps its item and is padded with spaces, as in memcached.
        let (mut item, padding) = match found {
            Some(old) if old.len >= digits.len() => {
                (Item { cas: self.new_cas(), last_access: self.now, ..old }, old.len - digits.len())
            }
            Some(old) => (self.new_item(old.flags, old.expires), 0),
            None => (self.new_item(0, 0), 0),
        };
        let mut reply = Reply { cas: item.cas, ..Reply::saying(Status::Ok, digits) };
        for flag in request.meta.flags() {
            match flag {
                b'T' => item.expires = self.expiry(request.ttl),
                b'N' if found.is_none() => item.expires = self.expiry(request.meta.vivify_ttl),
                b't' => reply.ttl = self.ttl(&item),
                _ => {}
            }
        }
        self.entry.put(&item, &[digits, &b" ".repeat(padding)]);
        reply
    }
}

/// The number that a value starts with, read as C's `strtoull` would.
fn number_in(value: &[u8]) -> Option<u64> {
    let is_space = |byte: &u8| b" \t\n\x0b\x0c\r".contains(byte);
    let value = &value[value.iter().position(|byte| !is_space(byte))?..];
    match value.split(|byte| is_space(byte) || *byte == 0).next()? {
        [b'-', digits @ ..] => {
            Some(unsigned::<u64>(digits)?.wrapping_neg()).filter(|n| *n >> 63 == 0)
        }
        [b'+', digits @ ..] | digits => unsigned(digits),
    }
}
