//! `lru_crawler metadump`: lists the items of the embedded pools, a step at a time.

use std::fmt::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::clock::Time;
use crate::generation::Generation;
use crate::protocol::Reply;
use crate::store::Cursor;

/// The bytes of a key that memcached's listing escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// How far `lru_crawler metadump` has come.
#[derive(Clone, Copy, Default)]
pub struct Dump {
    store: usize,
    cursor: Cursor,
}

impl Dump {
    /// One bounded step of the listing, and where to go on from.
    pub fn step(self, generation: &Generation, now: Time) -> (Reply, Option<Self>) {
        let Some((_, store)) = generation.stores().nth(self.store) else {
            return (Reply::text("END\r\n"), None);
        };
        let (mut lines, epoch) =
            (String::new(), generation.state.host.clock.unix_seconds() - i64::from(now.seconds()));
        let cursor = store.scan(self.cursor, now.seconds(), |key, item, class| {
            let _ = writeln!(
                lines,
                "key={} exp={} la={} cas={} fetch={} cls={class} size={} flags={}",
                percent_encode(key, ESCAPED),
                if item.expires == 0 { -1 } else { epoch + i64::from(item.expires) },
                epoch + i64::from(item.last_access),
                item.cas,
                if item.fetched { "yes" } else { "no" },
                key.len() + item.len,
                item.flags,
            );
        });
        let next = Self {
            store: self.store + usize::from(cursor.is_none()),
            cursor: cursor.unwrap_or_default(),
        };
        (Reply::text(&lines), Some(next))
    }
}
