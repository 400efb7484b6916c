//! Looks at items without using them, for `shuntly inspect`.
//!
//! It has a connection of its own, so it reaches a server that is down or owes the key, and no
//! failure counts against the server. It does not mark an item as read, or bring it back from disk.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::connect::Connection;
use super::health::Standing as Access;
use super::patience::within;
use super::{Endpoint, Health, Remote, disk};
use crate::buffer::{Input, Output};
use crate::logging::printable;
use crate::protocol::{Cause, Command, Decoder, Encoder, Key, Reply, Request};
use crate::store::{Item, Store};

/// Somebody is waiting, so a server's long `timeout` is cut to this.
const PATIENCE: Duration = Duration::from_secs(5);
/// Enough for the records that routes store.
const MOST_KEPT: usize = 64;
const NO_META: &str =
    "it lacks meta commands, and a get would count as a read; allow one with --get";

pub struct Ask {
    pub server: Arc<Health>,
    pub key: Vec<u8>,
    pub wants_value: bool,
}

#[derive(Clone)]
pub enum Sight {
    Found(Found),
    Absent,
    Unknown(String),
}

#[derive(Clone, Default)]
pub struct Found {
    pub size: usize,
    pub flags: u32,
    /// The XXH3 hash of the value.
    pub checksum: u64,
    /// The value if it is short enough to be a route's own record, and otherwise empty.
    pub record: Vec<u8>,
    /// As in a reply, if the server tells it.
    pub ttl: Option<Option<u32>>,
    /// Seconds since it was last written or read.
    pub age: Option<u32>,
    pub was_fetched: Option<bool>,
    pub is_stale: bool,
    pub is_on_disk: bool,
}

/// What keeps a server from serving a key.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub is_down: bool,
    pub is_owed: bool,
    pub is_fenced: bool,
    /// Some proxy has posted missed writes for the server, which may include this key.
    pub has_notice: bool,
}

impl Sight {
    pub fn found(&self) -> Option<&Found> {
        if let Self::Found(found) = self { Some(found) } else { None }
    }
}

impl Found {
    fn of_value(value: &[u8], flags: u32) -> Self {
        let record = if value.len() <= MOST_KEPT { value.into() } else { Vec::new() };
        Self { size: value.len(), flags, checksum: xxh3_64(value), record, ..Self::default() }
    }

    pub fn of_hit(reply: &Reply) -> Self {
        Self {
            size: reply.size.map_or(reply.len(), |size| size as usize),
            ttl: (!reply.lacks_ttl).then_some(reply.ttl),
            is_stale: reply.stale,
            ..Self::of_value(reply.data(), reply.flags)
        }
    }

    fn of_item(item: &Item, value: &[u8], now: u32) -> Self {
        Self {
            ttl: Some((item.expires != 0).then(|| item.expires.saturating_sub(now))),
            age: Some(now.saturating_sub(item.last_access)),
            was_fetched: Some(item.fetched),
            is_stale: item.stale,
            ..Self::of_value(value, item.flags)
        }
    }

    /// Equal for two copies that a client could not tell apart.
    pub fn version(&self) -> (u64, u32) {
        (self.checksum, self.flags)
    }
}

impl Health {
    pub fn standing_of(&self, key: &Key) -> Standing {
        Standing {
            is_down: !self.is_up(),
            is_owed: self.refusals(key).is_some(),
            is_fenced: self.is_up() && self.standing(key) == Access::Unavailable,
            has_notice: self.host.fleet.report.lock().notices.contains_key(&self.id),
        }
    }

    /// A sight for each ask. With `may_get`, a server without meta commands is sent a get.
    pub async fn peek(&self, asks: &[&Ask], may_get: bool) -> Vec<Sight> {
        let mut sights = Vec::new();
        let looking = async {
            match &*self.endpoint() {
                // Only the config may say where this proxy connects to.
                _ if self.is_phantom => {
                    return Err(io::Error::other("it is in another proxy's config only"));
                }
                Endpoint::Embedded(embedded) => {
                    for ask in asks {
                        sights.push(self.peek_in(&embedded.store, &ask.key).await?);
                    }
                }
                Endpoint::Remote(remote) => {
                    let mut visit = Visit::open(remote, self).await?;
                    for ask in asks {
                        sights.push(visit.peek(ask, may_get).await?);
                    }
                }
            }
            Ok(())
        };
        if let Err(error) = looking.await {
            sights.resize(asks.len(), Sight::Unknown(error.to_string()));
        }
        sights
    }

    async fn peek_in(&self, store: &Store, key: &[u8]) -> io::Result<Sight> {
        let now = self.host.clock.now().seconds();
        let place = {
            let entry = store.entry(key, now);
            if let Some(item) = entry.item() {
                return Ok(Sight::Found(Found::of_item(&item, &entry.copy_value(&item), now)));
            }
            entry.place()
        };
        let Some((log, place)) = store.log().zip(place) else { return Ok(Sight::Absent) };
        let reader = log.clone();
        let fetched = disk::read(log, move || reader.fetch(place)).await;
        let fetched = fetched.ok_or_else(|| io::Error::other("the disk does not answer"))?;
        Ok(log.item_in(&fetched, key, now).map_or(Sight::Absent, |(item, value)| {
            Sight::Found(Found { is_on_disk: true, ..Found::of_item(&item, value, now) })
        }))
    }
}

/// A connection that carries one request at a time.
struct Visit {
    connection: Connection,
    decoder: Decoder,
    input: Input,
    patience: Duration,
}

impl Visit {
    async fn open(remote: &Remote, health: &Health) -> io::Result<Self> {
        let connecting = within(PATIENCE, remote.connect(&*health.host.network));
        let connection = connecting.await.ok_or(io::ErrorKind::TimedOut)??;
        let (decoder, patience) = (Decoder::new(connection.dialect), remote.timeout.min(PATIENCE));
        Ok(Self { connection, decoder, input: Input::default(), patience })
    }

    async fn peek(&mut self, ask: &Ask, may_get: bool) -> io::Result<Sight> {
        let key = Key::new(&ask.key);
        let flags: &[u8] = if ask.wants_value { b"ufstlhcv" } else { b"ufstlhc" };
        let mut reply = self.exchange(&Request::meta_get(key.clone(), flags)).await?;
        let lacks_meta = reply.failed_by(Cause::Unsupported);
        if lacks_meta && !may_get {
            return Ok(Sight::Unknown(NO_META.into()));
        } else if lacks_meta {
            reply = self.exchange(&Request::new(Command::Get, key)).await?;
        } else if reply.won {
            self.give_back(key, reply.cas).await?;
        }
        Ok(match reply {
            _ if reply.is_miss() => Sight::Absent,
            _ if !reply.is_ok() => Sight::Unknown(printable(reply.message())),
            _ if lacks_meta => Sight::Found(Found { ttl: None, ..Found::of_hit(&reply) }),
            Reply { idle_seconds, fetched, .. } => Sight::Found(Found {
                age: Some(idle_seconds),
                was_fetched: Some(fetched),
                ..Found::of_hit(&reply)
            }),
        })
    }

    /// No `mg` can decline the right to recompute a stale item. Marking it again frees that right.
    async fn give_back(&mut self, key: Key, cas: u64) -> io::Result<()> {
        let mark = Request { cas, ..Request::new(Command::Delete, key) };
        let mark = mark.asking(b"IC").unless_lacking();
        let simpler = mark.simpler().filter(|_| !self.connection.dialect.takes(&mark));
        self.exchange(&simpler.unwrap_or(mark)).await.map(drop)
    }

    async fn exchange(&mut self, request: &Request) -> io::Result<Reply> {
        let Self { connection: Connection { stream, dialect }, decoder, input, patience } = self;
        if !dialect.takes(request) {
            return Ok(Reply::failed(Cause::Unsupported, false));
        }
        let (mut encoder, mut out) = (Encoder::new(*dialect), Output::default());
        let mut waiting = VecDeque::from([(encoder.encode(&mut out, request), ())]);
        let fault = |cause: Cause| io::Error::other(cause.message());
        let talking = async {
            let mut answer = None;
            loop {
                poll_fn(|cx| out.poll_write(cx, stream)).await?;
                let (wanted, was_auditing) = (decoder.wanted(), decoder.is_auditing());
                if !input.can_read(wanted) {
                    return Err(fault(Cause::Memory));
                } else if poll_fn(|cx| input.poll_read(cx, stream, wanted, Input::READ_SIZE))
                    .await?
                    == 0
                {
                    return Err(fault(Cause::Closed));
                }
                let decoded = decoder.decode(input, &mut waiting, |(), reply| answer = Some(reply));
                decoded.map_err(|_| fault(Cause::Garbled))?;
                if decoder.is_auditing() && !was_auditing {
                    encoder.end_audit(&mut out);
                } else if let Some(reply) = answer.take_if(|_| !decoder.is_mid_reply()) {
                    return Ok(reply);
                }
            }
        };
        within(*patience, talking).await.ok_or(io::ErrorKind::TimedOut)?
    }
}
