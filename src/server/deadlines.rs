//! The deadlines of a client in an unusual state: not logged in, short of memory, or stalled.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::Sleep;

use super::pipeline::{LONGEST_MEMORY_WAIT, MEMORY_PATIENCE, Pipeline};
use super::session::Session;
use super::socket::Socket;
use super::worker::Worker;
use crate::buffer::{self, LARGE};
use crate::clock::Time;
use crate::logging::limited;
use crate::meter::Event;

/// How often a client that waits for buffer memory looks again.
const STARVED_RETRY: Duration = Duration::from_millis(10);
/// The least time between two such looks on a worker, so that a crowd does not keep it busy.
const LOOK_GAP: Duration = Duration::from_micros(50);
/// When memory is short, a client that holds some must move `LARGE` bytes in this time.
const STALL: Duration = Duration::from_secs(1);
/// A reader's kernel asks for more only once a sixteenth of its buffer is free, and that buffer can
/// hold all that it has been sent. So each of these earns it another `STALL`, up to a limit.
const BYTES_PER_STALL: u64 = 8 << 20;
const LONGEST_STALL: Duration = Duration::from_secs(6);

pub struct Deadlines {
    starved_since: Option<Time>,
    next_look: Time,
    /// When it was last seen to move, and how many bytes it had moved by then.
    progress: Option<(Time, u64)>,
    timer: Pin<Box<Sleep>>,
}

/// The parts of a client that a deadline acts on.
pub struct Parts<'a> {
    pub worker: &'a Worker,
    pub session: &'a mut Session,
    pub socket: &'a mut Socket,
    pub pipeline: &'a mut Pipeline,
    /// When it must have authenticated.
    pub login_by: Time,
}

impl Deadlines {
    pub fn new() -> Self {
        let timer = Box::pin(tokio::time::sleep(STALL));
        Self { starved_since: None, next_look: Time::default(), progress: None, timer }
    }

    /// The client has had a reply, so it is not starving.
    pub fn fed(&mut self, worker: &Worker, now: Time) {
        if self.starved_since.take().is_some() {
            worker.last_fed.set(now);
        }
    }

    /// How long it has been waiting for buffer memory.
    #[inline]
    pub fn waited(&self, now: Time) -> Duration {
        Duration::from_micros(self.starved_since.map_or(0, |since| now.micros_since(since)))
    }

    /// The client is in no unusual state.
    pub fn relax(&mut self) {
        self.progress = None;
    }

    /// Acts on the deadlines that have passed, and has the task woken by the next.
    pub fn poll(&mut self, cx: &mut Context<'_>, client: Parts<'_>, now: Time) {
        let clock = client.worker.clock;
        let Some(deadline) = self.act(client, now).map(|it| clock.instant(it)) else { return };
        if self.timer.is_elapsed() || deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
        if self.timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    fn next_look(&mut self, worker: &Worker, now: Time) -> Time {
        if now >= self.next_look {
            self.next_look =
                Time((now + STARVED_RETRY).0.max((worker.last_look.get() + LOOK_GAP).0));
            worker.last_look.set(self.next_look);
        }
        self.next_look
    }

    fn act(&mut self, client: Parts<'_>, now: Time) -> Option<Time> {
        let Parts { worker, session, socket, pipeline, login_by } = client;
        let cannot_read = session.is_serving() && socket.lacks_room;
        let starved = socket.out.is_empty()
            && (pipeline.is_starved() || (cannot_read && pipeline.is_empty()));
        let moved = socket.moved();
        let progress =
            self.progress.filter(|&(_, before)| moved < before + LARGE as u64 && !starved);
        self.progress = (socket.holds_memory() && !pipeline.is_running())
            .then(|| progress.unwrap_or((now, moved)));
        if pipeline.awaits_call() && socket.out.is_empty() {
            // The calls that it waits for end within their servers' timeouts.
            self.progress = None;
            Some(self.next_look(worker, now))
        } else if socket.stream.is_none() {
            let was_starved = pipeline.is_starved();
            pipeline.fail_dropped();
            was_starved.then_some(now)
        } else if !session.authenticated {
            if now >= login_by {
                worker.count(Event::AuthenticationFailed);
                socket.hang_up();
            }
            Some(login_by)
        } else if starved {
            let since = *self.starved_since.get_or_insert(now);
            let is_stuck = |since: Time| now >= since + MEMORY_PATIENCE;
            if (is_stuck(since) && is_stuck(worker.last_fed.get()))
                || now >= since + LONGEST_MEMORY_WAIT
            {
                limited!(warn, "refused a value: `buffer_memory` is used up");
                match pipeline.is_starved() {
                    true => pipeline.fail_dropped(),
                    false => session.parser.starve(),
                }
                self.starved_since = None;
            }
            Some(self.next_look(worker, now))
        } else {
            let (since, _) = self.progress?;
            if now >= since + patience(socket) && buffer::is_short() {
                worker.count(Event::ConnectionEvicted);
                limited!(warn, "closed a stalled client: `buffer_memory` is used up");
                socket.hang_up();
                return Some(now);
            } else if now >= since + STALL / 4 {
                socket.out.compact();
            }
            Some(now + STALL / 4)
        }
    }
}

fn patience(socket: &Socket) -> Duration {
    let sent = if socket.out.is_empty() { 0 } else { socket.out.written() };
    STALL.mul_f64(1.0 + sent as f64 / BYTES_PER_STALL as f64).min(LONGEST_STALL)
}
