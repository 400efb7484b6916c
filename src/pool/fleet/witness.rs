//! One witness: reading its board, and changing it.
//!
//! Everything is read with `gats`, which keeps the items from being evicted and which servers do
//! not count as a hit or a miss of a get. Only classic commands are used.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::{join, join_all};

use super::format::{self, Board, Count, Notice};
use crate::buffer::Bytes;
use crate::clock::Time;
use crate::pool::{Server, ServerId};
use crate::protocol::{Cause, Command, Key, Reply, Request, Status};

/// Seconds that a notice's items live on after their last use.
pub const LIFE: i32 = 7 * 24 * 60 * 60;
/// They linger this long once it is closed, for the proxies that have just seen it listed.
const CLOSED_LIFE: i32 = 60;
/// How often a change is tried while other proxies keep getting in first.
const MOST_TRIES: usize = 16;

/// A notice as it was read.
#[derive(Clone, Copy)]
pub struct Open {
    pub notice: Notice,
    /// `None` if it is lost, and with it the number of segments.
    pub head: Option<Count>,
    pub done: Count,
}

/// What the last answered reading found.
#[derive(Clone, Default)]
pub struct View {
    pub began: Time,
    /// The board's CAS token, or 0 if there is no board.
    pub token: u64,
    pub board: Board,
    pub is_garbled: bool,
    /// The notices for the servers that were asked about.
    pub open: Vec<Open>,
    /// The servers whose notices have left the board since the reading before, and whether each
    /// had been closed.
    pub ended: Vec<(ServerId, bool)>,
}

pub struct Witness {
    pub server: Rc<Server>,
    pub view: RefCell<View>,
    pub is_reading: Cell<bool>,
    /// It lacks what a board needs, as of its last answer.
    pub is_unfit: Cell<bool>,
    /// The notice that this proxy last posted to, for each server.
    pub posting: RefCell<BTreeMap<ServerId, Notice>>,
    /// How far this proxy has delivered each notice, in case the witness cannot store that.
    pub delivered: RefCell<BTreeMap<Notice, Count>>,
    /// The notices that take no more keys, with how far they had been delivered then.
    pub full: RefCell<BTreeMap<Notice, Count>>,
}

impl Witness {
    pub fn new(server: Rc<Server>) -> Rc<Self> {
        let (view, is_reading, is_unfit, posting, delivered, full) = Default::default();
        Rc::new(Self { server, view, is_reading, is_unfit, posting, delivered, full })
    }

    /// Whether an answer can be expected of it.
    pub fn is_sound(&self) -> bool {
        self.server.health.is_up() && !self.server.health.is_suspect() && !self.is_unfit.get()
    }

    /// `None` if it gave no verdict.
    pub async fn ask(&self, request: &Request) -> Option<Reply> {
        let reply = self.server.ask(request).await;
        if request.command == Command::Gats && !reply.is_failed()
            || reply.failed_by(Cause::Unsupported)
        {
            self.note_fitness(&request.key, &reply);
        }
        (!reply.is_failed() && reply.status != Status::Error).then_some(reply)
    }

    fn note_fitness(&self, key: &Key, reply: &Reply) {
        let lack = match reply.status {
            Status::Failed => "it has no `gats`",
            Status::Error => "it refuses the board's keys",
            Status::Ok if reply.cas == 0 => "it has CAS turned off",
            // A miss cannot tell whether CAS is on, but without a board it may be a new server.
            _ if reply.is_ok() || key.ends_with(b"board") => return self.is_unfit.set(false),
            _ => return,
        };
        if !self.is_unfit.replace(true) {
            tracing::warn!(
                server = self.server.health.address,
                "this server cannot be a witness, since {lack}. It is served all the same, but other \
                 proxies may not hear of missed writes; `share_missed_writes = false` accepts that"
            );
        }
    }

    pub async fn fetch(&self, key: Key, life: i32) -> Option<Reply> {
        let reply = self.ask(&Request { ttl: life, ..Request::new(Command::Gats, key) }).await?;
        (!self.is_unfit.get()).then_some(reply)
    }

    /// Stores the value if the item is still as it was `found`.
    pub async fn swap(&self, key: Key, found: &Reply, value: Bytes, life: i32) -> Option<bool> {
        let command = if found.is_ok() { Command::Cas } else { Command::Add };
        let store = Request { cas: found.cas, ..Request::store(command, key, value, 0, life) };
        Some(self.ask(&store).await?.is_ok())
    }

    pub async fn fetch_board(&self) -> Option<(Reply, Option<Board>)> {
        let found = self.fetch(format::key("board"), 0).await?;
        let board = if found.is_ok() { Board::parse(found.data()) } else { Some(Board::default()) };
        Some((found, board))
    }

    /// Applies `change` to the board, again and again until no other proxy gets in between.
    pub async fn change_board<T>(&self, mut change: impl FnMut(&mut Board) -> T) -> Option<T> {
        for _ in 0..MOST_TRIES {
            let (found, before) = self.fetch_board().await?;
            let mut board = before.clone().unwrap_or_default();
            let result = change(&mut board);
            if before.as_ref() == Some(&board)
                || self.swap(format::key("board"), &found, board.encode(), 0).await?
            {
                return Some(result);
            }
        }
        None
    }

    /// `done` is read first, so that it is never ahead of `head`.
    pub async fn fetch_notice(&self, notice: Notice) -> Option<Open> {
        let [done, head] = ["done", "head"].map(|part| self.fetch(notice.key(part), LIFE));
        let (done, head) = join(done, head).await;
        Some(Open { notice, head: Count::of(&head?), done: Count::of(&done?).unwrap_or_default() })
    }

    /// Reads the board and the notices of some servers: in one round trip, unless one is new.
    pub async fn read(&self, is_wanted: impl Fn(ServerId) -> bool) -> Option<()> {
        let began = self.server.health.host.clock.now();
        let known = Vec::from_iter(self.view.borrow().open.iter().map(|open| open.notice));
        let known = join_all(known.into_iter().map(|notice| self.fetch_notice(notice)));
        let (found, known) = join(self.fetch_board(), known).await;
        let (found, board) = found?;
        let (is_garbled, board) = (board.is_none(), board.unwrap_or_default());
        let open =
            board.notices().filter(|it| is_wanted(it.server)).map(async |notice| {
                match known.iter().flatten().find(|open| open.notice == notice) {
                    Some(open) => Some(*open),
                    None => self.fetch_notice(notice).await,
                }
            });
        let open = join_all(open).await.into_iter().collect::<Option<Vec<_>>>()?;
        let is_listed = |notice: &Notice, _: &mut Count| open.iter().any(|it| it.notice == *notice);
        self.delivered.borrow_mut().retain(is_listed);
        self.full.borrow_mut().retain(is_listed);
        let gone =
            known.iter().flatten().filter(|it| open.iter().all(|open| open.notice != it.notice));
        let ended = Vec::from_iter(
            gone.clone().map(|it| (it.notice.server, it.head.is_some_and(Count::is_closed))),
        );
        // This reading has just given them their long life again.
        join_all(gone.map(|it| self.let_expire(it.notice))).await;
        self.view.replace(View { began, token: found.cas, board, is_garbled, open, ended });
        Some(())
    }

    pub async fn let_expire(&self, notice: Notice) {
        let touch =
            |part| Request { ttl: CLOSED_LIFE, ..Request::new(Command::Touch, notice.key(part)) };
        join_all(["head", "done"].map(async |part| self.ask(&touch(part)).await)).await;
    }

    /// How far the notice has been delivered, by any proxy.
    pub fn progress(&self, open: &Open) -> Count {
        let own = self.delivered.borrow().get(&open.notice).copied().unwrap_or_default();
        if own.segments() > open.done.segments() { own } else { open.done }
    }

    /// The number of the last segment that is still to be delivered, if any is. For a lost head it
    /// is the highest that there can be.
    pub fn outstanding(&self, open: &Open) -> Option<u32> {
        let head = open.head.map_or(u32::MAX, |it| if it.is_closed() { 0 } else { it.segments() });
        (head > self.progress(open).segments()).then_some(head)
    }
}
