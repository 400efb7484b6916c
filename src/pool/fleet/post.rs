//! Putting a server's missed writes on its witnesses.
//!
//! A segment takes two round trips on an open notice: `decr` gives it a number, and `add` stores it.
//! No proxy ever waits for another, however many post at once.

use std::rc::Rc;

use futures_util::future::{join, join_all};

use super::Lapse;
use super::deliver::GAP;
use super::format::{Count, Notice, Segment};
use super::gather::gather;
use super::witness::{LIFE, Witness};
use crate::pool::Health;
use crate::protocol::{Command, Key, Reply, Request};

/// How many notices may close under one segment before it is given up.
const MOST_TRIES: usize = 8;

pub enum Posted {
    At(Rc<Witness>, Key),
    /// The notice takes no more keys, and has a gap to show that.
    Full,
}

/// Posts the segments on each witness but the server itself. Returns whether any took them all.
pub async fn post(
    witnesses: &[Rc<Witness>],
    server: &std::sync::Arc<Health>,
    segments: Rc<[Segment]>,
    each: impl Fn(Posted) + Clone + 'static,
) -> bool {
    let others = witnesses.iter().filter(|it| it.is_sound() && it.server.health.id != server.id);
    let posts = others.map(|witness| {
        let (witness, server, segments, each) =
            (witness.clone(), server.clone(), segments.clone(), each.clone());
        (true, async move {
            let (first, rest) = segments.split_first()?;
            // The first may have to open the notice.
            each(witness.post(&server, first).await?);
            let rest = join_all(rest.iter().map(|segment| witness.post(&server, segment))).await;
            rest.into_iter().try_for_each(|posted| posted.map(&each))
        })
    });
    // Each witness holds a whole copy, so one is enough.
    !gather(posts, |_| 1).await.is_empty()
}

impl Witness {
    async fn post(self: &Rc<Self>, server: &Health, segment: &Segment) -> Option<Posted> {
        let (mut spent, mut was_late) = (None, false);
        for _ in 0..MOST_TRIES {
            let known =
                self.posting.borrow().get(&server.id).copied().filter(|it| Some(*it) != spent);
            let notice = match known {
                Some(notice) => notice,
                None => self.open(server, spent).await?,
            };
            if self.is_full(notice) {
                server.lapse(Lapse::Full);
                return Some(Posted::Full);
            }
            let late = server.host.clock.now() + GAP / 2;
            let delta = Count::new(1, segment.keys).0;
            let count = Request { delta, ..Request::new(Command::Decr, notice.key("head")) };
            let (head, done) = join(self.ask(&count), self.fetch(notice.key("done"), LIFE)).await;
            let (head, done) = (Count::of(&head?), Count::of(&done?).unwrap_or_default());
            let Some(head) = head.filter(|head| !head.is_closed()) else {
                // One whose head is lost stays listed, so that the loss is seen.
                spent = Some(notice);
                continue;
            };
            if head.keys().saturating_sub(done.keys()) as usize > server.policy().missed_writes {
                self.full.borrow_mut().insert(notice, done);
                server.lapse(Lapse::Full);
                return Some(Posted::Full);
            }
            let key = notice.key(head.segments());
            let add = Request::store(Command::Add, key.clone(), segment.encode(), 0, LIFE);
            let (added, board) = join(self.ask(&add), self.fetch_board()).await;
            // A deliverer may have given up on a segment that took this long.
            if added.is_some()
                && server.host.clock.now() >= late
                && !std::mem::replace(&mut was_late, true)
            {
                continue;
            }
            // The board may have been evicted, or the notice delivered and closed already.
            if added?.is_ok()
                && board?.1.is_some_and(|board| board.notices().any(|it| it == notice))
            {
                return Some(Posted::At(self.clone(), key));
            }
            if self.fetch_notice(notice).await?.head.is_some_and(Count::is_closed) {
                return Some(Posted::At(self.clone(), key));
            }
            spent = Some(notice);
        }
        None
    }

    /// Whether the notice was found full, and nothing of it has been seen delivered since.
    fn is_full(&self, notice: Notice) -> bool {
        let view = self.view.borrow();
        let open = view.open.iter().find(|open| open.notice == notice);
        let done = self.full.borrow().get(&notice).copied();
        let is_recent = self.server.health.host.clock.now() < view.began + super::clearance::LASTS;
        is_recent
            && open.zip(done).is_some_and(|(open, done)| open.done.segments() <= done.segments())
    }

    /// The server's newest notice, unless that is `spent`; otherwise a new one.
    async fn open(&self, server: &Health, spent: Option<Notice>) -> Option<Notice> {
        let fresh = Notice { server: server.id, id: server.host.random().u64(..) };
        let newest = |board: &super::format::Board| {
            board
                .notices()
                .filter(|it| it.server == server.id)
                .last()
                .filter(|it| Some(*it) != spent)
        };
        let notice = match newest(&self.fetch_board().await?.1.unwrap_or_default()) {
            Some(notice) => notice,
            None => {
                self.sweep(server).await;
                // Before it is listed, since a listed notice without a head counts as lost.
                let zero = Count::default().encode();
                self.swap(fresh.key("head"), &Reply::miss(), zero, LIFE).await?.then_some(())?;
                let list = |board: &mut _| match newest(board) {
                    Some(notice) => (notice, true),
                    None => (fresh, board.add("notice", [server.id.0, fresh.id])),
                };
                let (notice, had_room) = self.change_board(list).await?;
                if !had_room {
                    server.lapse(Lapse::Lost);
                }
                if notice != fresh {
                    self.ask(&Request::new(Command::Delete, fresh.key("head"))).await;
                }
                notice
            }
        };
        self.posting.borrow_mut().insert(server.id, notice);
        Some(notice)
    }

    /// Unlists the oldest notice if it is for a server that this proxy lacks, and has expired, as it
    /// does once every proxy lacks that server.
    async fn sweep(&self, server: &Health) -> Option<()> {
        let is_foreign = |it: &Notice| server.host.directory.find(it.server).is_none();
        let notice = self.view.borrow().board.notices().find(is_foreign)?;
        // A `gats` would keep it alive.
        self.ask(&Request::new(Command::Get, notice.key("head"))).await.filter(Reply::is_miss)?;
        self.change_board(|board| board.remove("notice", [notice.server.0, notice.id])).await
    }

    /// Empties a segment whose writes have been answered after all.
    pub async fn withdraw(&self, key: Key) {
        self.ask(&Request::store(Command::Replace, key, Segment::default().encode(), 0, LIFE))
            .await;
    }
}
