//! `lru_crawler metadump`: lists the items of the embedded pools, a step at a time.

use std::cell::Cell;
use std::fmt::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::clock::Clock;
use crate::generation::Generation;
use crate::pool::disk;
use crate::protocol::Reply;
use crate::store::{Cursor, Item, Store};

/// The bytes of a key that memcached's listing escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// How far `lru_crawler metadump` has come. Each step moves it on once its lines are ready.
#[derive(Clone, Default)]
pub struct Dump(Rc<Cell<(usize, Stage)>>);

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Start,
    Memory(Cursor),
    Log(u64),
}

impl Dump {
    /// One bounded step of the listing; `None` once all is listed.
    pub fn step(&self, generation: &Generation) -> Option<impl Future<Output = Reply> + use<>> {
        let (dump, (number, stage)) = (self.0.clone(), self.0.get());
        let (store, clock) =
            (generation.stores().nth(number)?.1.clone(), generation.state.host.clock);
        Some(async move {
            let (lines, next) = list(store, stage, clock).await;
            dump.set(next.map_or((number + 1, Stage::Start), |stage| (number, stage)));
            Reply::text(&lines)
        })
    }
}

async fn list(store: Arc<Store>, stage: Stage, clock: Clock) -> (String, Option<Stage>) {
    let (mut lines, now) = (String::new(), clock.now().seconds());
    let epoch = clock.unix_seconds() - i64::from(now);
    match (stage, store.log().cloned()) {
        // Items that are on their way back to memory would be missed.
        (Stage::Start, Some(log)) if log.is_loading() => {
            tokio::time::sleep(Duration::from_millis(10)).await;
            (lines, Some(Stage::Start))
        }
        (Stage::Start, _) => (lines, Some(Stage::Memory(Cursor::default()))),
        (Stage::Memory(cursor), _) => {
            let next = store
                .scan(cursor, now, |key, item, class| line(&mut lines, key, item, class, epoch));
            (lines, Some(next.map_or(Stage::Log(0), Stage::Memory)))
        }
        (Stage::Log(from), Some(log)) => {
            let scan = move || {
                let next =
                    store.scan_log(from, now, |key, item| line(&mut lines, key, item, 0, epoch));
                (lines, next.map(Stage::Log))
            };
            disk::read(&log, scan).await.unwrap_or_default()
        }
        (Stage::Log(_), None) => (lines, None),
    }
}

fn line(lines: &mut String, key: &[u8], item: &Item, class: usize, epoch: i64) {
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
}
