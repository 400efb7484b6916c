//! One pool's items on one witness: its list of layouts, their descriptions and their counters.
//!
//! Proxies count on the layout that they want, and keep that counter alive. A layout is *in use*
//! while its counter lives, so that proxies agree on the end of warming without comparing clocks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::{join, join_all, join3};

use super::super::format::{self, Board};
use super::super::witness::{LIFE, Witness};
use super::LayoutId;
use crate::buffer::Bytes;
use crate::pool::{Layout, Server};
use crate::protocol::{Command, Key, Reply, Request, unsigned};

/// Only so many of a list's last lines are followed.
pub const MOST_LAYOUTS: usize = 16;
const MOST_TRIES: usize = 16;

/// What a reading is to do on each witness. The default only looks.
#[derive(Default)]
pub struct Errand {
    /// The layouts to keep listed and in use, oldest first. This proxy counts on the last.
    pub kept: Vec<Arc<Layout>>,
    /// Whether to put the last of them at the end of the list.
    pub announces: bool,
    /// Whether to count and renew even if the list has nothing else.
    pub renews: bool,
    /// Of a counter, in seconds.
    pub life: i32,
    /// Layouts to take off the list.
    pub faded: Vec<LayoutId>,
    /// Those whose descriptions are not needed.
    pub known: Vec<LayoutId>,
}

/// What a witness had.
#[derive(Default)]
pub struct Sight {
    /// Oldest first.
    pub listed: Vec<LayoutId>,
    pub in_use: Vec<LayoutId>,
    /// Those that another proxy has counted on since the last look.
    pub moved: Vec<LayoutId>,
    /// Those that this reading had to put on the list.
    pub added: Vec<LayoutId>,
    /// The descriptions of those that were not known.
    pub learned: Vec<(LayoutId, Reply)>,
}

pub struct Register {
    pub witness: Rc<Witness>,
    pub is_busy: Cell<bool>,
    pool: u64,
    listed: RefCell<Vec<LayoutId>>,
    /// Each counter as this proxy left it.
    counts: RefCell<BTreeMap<LayoutId, u64>>,
}

fn list_key(pool: u64) -> Key {
    format::key(format_args!("layouts:{pool:016x}"))
}

fn counter_key(pool: u64, id: LayoutId) -> Key {
    format::key(format_args!("use:{pool:016x}:{:016x}", id.0))
}

fn description_key(id: LayoutId) -> Key {
    format::key(format_args!("layout:{:016x}", id.0))
}

impl Register {
    pub fn new(server: Rc<Server>, pool: u64) -> Rc<Self> {
        let (is_busy, listed, counts) = Default::default();
        Rc::new(Self { witness: Witness::new(server), is_busy, pool, listed, counts })
    }

    /// One round trip, unless the list has changed or is to change.
    pub async fn visit(&self, errand: &Errand) -> Option<Sight> {
        let before = self.listed.borrow().clone();
        let renews = errand.renews || before.len() > 1;
        let mut sight = Sight::default();
        let renewed = errand.kept.iter().filter(|_| renews).map(|it| self.renew(it, errand.life));
        let counted = self.count(if renews { &before } else { &[] }, errand, &mut sight);
        let (renewed, counted, list) = join3(join_all(renewed), counted, self.fetch_list()).await;
        let (mut list, is_whole) = (list?.1, renewed.iter().all(|it| *it == Some(true)));
        counted?;
        let listed = self.ids(&list);
        sight.added.extend(errand.kept.iter().map(|it| it.id).filter(|id| !listed.contains(id)));
        let has_faded = errand.faded.iter().any(|id| listed.contains(id));
        let changes = errand.announces || !is_whole || has_faded || !sight.added.is_empty();
        if changes {
            // Before they are listed, or another proxy would find them out of use.
            let stored = join_all(errand.kept.iter().map(|it| self.store(it, errand.life))).await;
            stored.into_iter().collect::<Option<()>>()?;
            list = self.change_list(errand, &sight.in_use).await?;
        }
        let listed = self.ids(&list);
        if changes || listed != before {
            // After the change, so that a proxy that has not counted by now will see it.
            self.count(&listed, errand, &mut sight).await?;
        }
        for &id in listed.iter().filter(|id| !errand.known.contains(id)) {
            let found = self.witness.fetch(description_key(id), LIFE).await?;
            if found.is_ok() {
                sight.learned.push((id, found));
            }
        }
        self.counts.borrow_mut().retain(|id, _| listed.contains(id));
        self.listed.replace(listed.clone());
        Some(Sight { listed, ..sight })
    }

    fn ids(&self, list: &Board) -> Vec<LayoutId> {
        let lines = list.lines("layout").filter(|it| it[0] == self.pool);
        let ids = Vec::from_iter(lines.map(|it| LayoutId(it[1])));
        ids[ids.len().saturating_sub(MOST_LAYOUTS)..].to_vec()
    }

    /// A list that is garbled counts as empty, and its users fill it again.
    async fn fetch_list(&self) -> Option<(Reply, Board)> {
        let found = self.witness.fetch(list_key(self.pool), LIFE).await?;
        let list = Board::parse(found.data()).unwrap_or_default();
        Some((found, list))
    }

    async fn change_list(&self, errand: &Errand, in_use: &[LayoutId]) -> Option<Board> {
        for _ in 0..MOST_TRIES {
            let (found, before) = self.fetch_list().await?;
            let mut list = before.clone();
            for id in errand.faded.iter().filter(|id| !in_use.contains(id)) {
                list.remove("layout", [self.pool, id.0]);
            }
            for (index, layout) in errand.kept.iter().enumerate() {
                let moves = errand.announces && index + 1 == errand.kept.len();
                if moves || !self.ids(&list).contains(&layout.id) {
                    list.add("layout", [self.pool, layout.id.0]);
                }
            }
            if list == before
                || self.witness.swap(list_key(self.pool), &found, list.encode(), LIFE).await?
            {
                return Some(list);
            }
        }
        None
    }

    /// Reads the counters with `incr`, which neither prolongs them nor counts as a get.
    async fn count(&self, ids: &[LayoutId], errand: &Errand, sight: &mut Sight) -> Option<()> {
        let counts = join_all(ids.iter().map(async |&id| {
            let delta = u64::from(errand.kept.last().is_some_and(|it| it.id == id));
            let count =
                Request { delta, ..Request::new(Command::Incr, counter_key(self.pool, id)) };
            let reply = self.witness.ask(&count).await.filter(Reply::is_ok);
            (id, delta, reply.and_then(|it| unsigned(it.data().trim_ascii_end())))
        }));
        for (id, delta, count) in counts.await {
            let last = self.counts.borrow_mut().insert(id, count.unwrap_or(0));
            if let Some(count) = count {
                sight.in_use.push(id);
                sight.moved.extend((count != last.unwrap_or(0).wrapping_add(delta)).then_some(id));
            }
        }
        self.witness.server.health.is_up().then_some(())
    }

    /// Returns whether the layout's items were there.
    async fn renew(&self, layout: &Layout, life: i32) -> Option<bool> {
        let touch = async |key, ttl| {
            self.witness.ask(&Request { ttl, ..Request::new(Command::Touch, key) }).await
        };
        let counter = touch(counter_key(self.pool, layout.id), life);
        let (counter, description) = join(counter, touch(description_key(layout.id), LIFE)).await;
        Some(counter?.is_ok() && description?.is_ok())
    }

    async fn store(&self, layout: &Layout, life: i32) -> Option<()> {
        let (zero, text) = (Bytes::copy(b"0"), Bytes::copy(&layout.description.encode()));
        let counter =
            Request::store(Command::Add, counter_key(self.pool, layout.id), zero, 0, life);
        let description = Request::store(Command::Set, description_key(layout.id), text, 0, LIFE);
        let (counter, _) = join(self.witness.ask(&counter), self.witness.ask(&description)).await;
        counter.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_keep_their_bytes() {
        let keys = [list_key(0xa), counter_key(0xa, LayoutId(0xb)), description_key(LayoutId(0xb))];
        assert_eq!(
            keys.map(|it| String::from_utf8(it.to_vec()).unwrap()),
            [
                "shuntly:b1:layouts:000000000000000a",
                "shuntly:b1:use:000000000000000a:000000000000000b",
                "shuntly:b1:layout:000000000000000b"
            ]
        );
    }
}
