//! A pool's *record* on each of its servers, and the lock of the proxy that refills them. This is
//! version 1 of a stored format; see `docs/formats.md`.
//!
//! A record is lost with the server's items, so a server without one has come back empty.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{PoolId, listing};
use crate::buffer::Bytes;
use crate::pool::{Server, ServerId};
use crate::protocol::{Cause, Command, Key, Reply, Request, Status};

/// Seconds that a lock outlives its last renewal.
const LOCK_LIFE: i32 = 4;
/// Twice the members of a pool, for one that is replaced whole.
const MOST_SOURCES: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// Random, and new for each refill.
    pub id: u64,
    /// The layout whose keys the server has, or is being given; 0 for none in particular.
    pub layout: u64,
    /// The layout whose keys it had before; 0 if it was empty.
    pub had: u64,
    /// How many sources there were, and those that are still to be copied from.
    pub sources: usize,
    pub left: Vec<u64>,
    /// Those of them that cannot list their keys.
    pub unlisted: Vec<u64>,
    pub items: u64,
    pub percent: u8,
    pub seconds_left: Option<u64>,
}

impl Record {
    fn parse(value: &[u8]) -> Option<Self> {
        let is_sane = |it: &Self| {
            it.unlisted.len() <= it.left.len()
                && it.left.len() <= it.sources
                && it.sources <= MOST_SOURCES
                && it.percent <= 100
        };
        serde_json::from_slice(value).ok().filter(is_sane)
    }

    fn encode(&self) -> Bytes {
        Bytes::copy(&serde_json::to_vec(self).expect("it has only numbers and lists"))
    }

    pub fn is_whole(&self) -> bool {
        self.left.is_empty()
    }

    /// The sources that are left, and not known to refuse a listing.
    pub fn listable(&self) -> impl Iterator<Item = ServerId> {
        self.left.iter().filter(|it| !self.unlisted.contains(it)).map(|it| ServerId(*it))
    }
}

#[derive(Clone)]
pub enum Fetched {
    /// A damaged record counts as none. `token` is 0 if there is no item.
    Item {
        record: Option<Record>,
        token: u64,
    },
    /// The server lacks `gats` or CAS, or refuses the key.
    Unfit,
    Silent,
}

impl Fetched {
    pub fn record(&self) -> Option<&Record> {
        match self {
            Self::Item { record, .. } => record.as_ref(),
            _ => None,
        }
    }
}

/// One pool's items on one server.
#[derive(Clone)]
pub struct Records {
    pub server: Rc<Server>,
    pub pool: PoolId,
    /// Seconds that the record outlives its last reading; 0 for ever.
    pub life: i32,
}

fn key(pool: PoolId, part: &str) -> Key {
    Key::new(format!("shuntly:b1:refill1:{:016x}{part}", pool.0).as_bytes())
}

impl Records {
    /// With `gats`, which servers count as neither a hit nor a miss.
    async fn read(&self, part: &str, life: i32) -> Reply {
        self.server
            .ask(&Request { ttl: life, ..Request::new(Command::Gats, key(self.pool, part)) })
            .await
    }

    /// Stores the value if the item still has this token, or with 0 if there is none.
    async fn write(&self, part: &str, token: u64, value: Bytes, life: i32) -> bool {
        let command = if token == 0 { Command::Add } else { Command::Cas };
        let store = Request::store(command, key(self.pool, part), value, 0, life);
        self.server.ask(&Request { cas: token, ..store }).await.is_ok()
    }

    pub async fn fetch(&self) -> Fetched {
        if !self.server.health.is_up() {
            return Fetched::Silent;
        }
        let reply = self.read("", self.life).await;
        match reply.status {
            Status::Ok if reply.cas != 0 => {
                Fetched::Item { record: Record::parse(reply.data()), token: reply.cas }
            }
            Status::Miss => Fetched::Item { record: None, token: 0 },
            Status::Failed if reply.cause != Cause::Unsupported => Fetched::Silent,
            _ => Fetched::Unfit,
        }
    }

    pub async fn swap(&self, token: u64, record: &Record) -> bool {
        self.write("", token, record.encode(), self.life).await
    }

    pub async fn remove(&self) {
        self.server.ask(&Request::new(Command::Delete, key(self.pool, ""))).await;
    }

    /// Changes the record of the refill `id`. Fails if the server has lost that, or has another.
    /// Tokens cannot tell, since a server that restarts hands out the same ones again.
    pub async fn change(&self, id: u64, change: impl FnOnce(&mut Record)) -> Option<Record> {
        let Fetched::Item { record, token } = self.fetch().await else { return None };
        let mut record = record.filter(|it| it.id == id)?;
        change(&mut record);
        self.swap(token, &record).await.then_some(record)
    }

    /// Takes the lock or renews it. Returns whether `owner` has it.
    pub async fn lock(&self, owner: u64) -> bool {
        let name = Bytes::copy(format!("{owner:016x}").as_bytes());
        // A `gats` would keep a dead proxy's lock alive.
        let found = self.server.ask(&Request::new(Command::Gets, key(self.pool, ":lock"))).await;
        (found.is_miss() || (found.is_ok() && found.data() == &name[..]))
            && self.write(":lock", found.cas, name, LOCK_LIFE).await
    }

    pub async fn unlock(&self, owner: u64) {
        if self.lock(owner).await {
            self.server.ask(&Request::new(Command::Delete, key(self.pool, ":lock"))).await;
        }
    }

    /// Whether the server may have lost its record without a restart: to a flush, or to make room.
    pub async fn has_dropped_items(&self) -> Option<bool> {
        listing::has_counted(&self.server.health, &["cmd_flush", "evictions"]).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = concat!(
        r#"{"id":7,"layout":8,"had":0,"sources":3,"left":[11,12],"unlisted":[12],"#,
        r#""items":5000,"percent":40,"seconds_left":9}"#
    );

    #[test]
    fn a_record_and_its_keys_keep_their_bytes() {
        let record = Record::parse(STORED.as_bytes()).unwrap();
        assert_eq!(&record.encode()[..], STORED.as_bytes());
        assert_eq!(Vec::from_iter(record.listable()), [ServerId(11)]);
        assert_eq!(&key(PoolId(0xa), "")[..], b"shuntly:b1:refill1:000000000000000a");
        assert_eq!(&key(PoolId(0xa), ":lock")[..], b"shuntly:b1:refill1:000000000000000a:lock");
    }

    #[test]
    fn a_damaged_record_counts_as_none() {
        for (from, to) in
            [(":3,", ":1,"), (":3,", ":9000,"), ("[12]", "[1,2,3]"), (":40", ":101"), ("}", "")]
        {
            assert_eq!(Record::parse(STORED.replace(from, to).as_bytes()), None, "{to}");
        }
    }
}
