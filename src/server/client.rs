//! One client connection: read, parse, start requests, and write their replies in order.
//!
//! It reads only when it can act on what it reads, so a client that does not take its replies
//! is slowed by TCP itself. It outlives its socket until every request it started has ended.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::AsyncWrite;
use tokio::time::Sleep;

use super::control::Dump;
use super::direct;
use super::limits::ClientLimits;
use super::pipeline::{Pipeline, Turn};
use super::worker::Worker;
use crate::buffer::{self, Input, LARGE, Output};
use crate::clock::Time;
use crate::config::Listener;
use crate::generation::Tree;
use crate::logging::limited;
use crate::meter::Event;
use crate::net::Stream;
use crate::protocol::{Control, Form, Frame, Parser, Renderer};
use crate::route::Origin;

/// Before anything is known of a client's values; enough for a usual multi-key get.
const FIRST_WINDOW: usize = 64;
/// How many times a client may go round before the others get their turn.
const MOST_ROUNDS: usize = 16;
/// How often a client that waits for buffer memory looks again, and for how long.
const STARVED_RETRY: Duration = Duration::from_millis(10);
const STARVED_PATIENCE: Duration = Duration::from_secs(3);
/// When memory is short, a client that holds some must move `LARGE` bytes in this time.
const STALL: Duration = Duration::from_secs(1);
/// A stop spares a connection this young: its first request may not have been read yet.
const YOUTH: Duration = Duration::from_millis(250);

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub enum Phase {
    Serving,
    /// Starts nothing until every earlier request is answered, and then this command first.
    Draining(Option<Box<(Control, Form)>>),
    Dumping(Dump),
    /// Writes what is owed and closes.
    Closing,
}

/// Why no more requests were started.
#[derive(PartialEq)]
enum Pause {
    NeedsInput,
    /// Until replies have left.
    Full,
    /// Until the mailbox says otherwise.
    Blocked,
    Again,
}

pub struct Client {
    pub(super) listener: Arc<Listener>,
    pub(super) phase: Phase,
    pub(super) authenticated: bool,
    pub(super) wrong_passwords: u8,
    worker: Rc<Worker>,
    /// `None` once the socket has failed.
    stream: Option<Stream>,
    input: Input,
    out: Output,
    parser: Parser,
    renderer: Renderer,
    pipeline: Option<Box<Pipeline>>,
    origin: Rc<Origin>,
    generation: u64,
    window: usize,
    opened: Time,
    /// When the command being parsed came in.
    started: Time,
    /// The worker's count of releases when replies were last held back.
    hold: Option<u64>,
    holding: bool,
    starved_since: Option<Time>,
    /// When it was last seen to move, and how many bytes it had moved by then.
    progress: Option<(Time, u64)>,
    bytes_read: u64,
    timer: Option<Pin<Box<Sleep>>>,
    registered: bool,
}

impl Client {
    pub(super) fn new(worker: Rc<Worker>, stream: Stream, listener: Arc<Listener>) -> Self {
        Self {
            origin: Tree::origin(NEXT_ID.fetch_add(1, Relaxed), &listener),
            authenticated: listener.users.is_none(),
            listener,
            phase: Phase::Serving,
            wrong_passwords: 0,
            worker,
            stream: Some(stream),
            input: Input::default(),
            out: Output::default(),
            parser: Parser::default(),
            renderer: Renderer::default(),
            pipeline: None,
            generation: 0,
            window: FIRST_WINDOW,
            opened: Time::now(),
            started: Time::default(),
            hold: None,
            holding: false,
            starved_since: None,
            progress: None,
            bytes_read: 0,
            timer: None,
            registered: false,
        }
    }

    /// Moves to the newest tree, unless requests are still on an older one.
    fn tree(&mut self, pipeline: &mut Pipeline) -> (Rc<Tree>, bool) {
        let newest = self.worker.tree();
        if let Some(tree) = pipeline.tree.as_ref().filter(|_| !pipeline.is_settled()) {
            return (tree.clone(), Rc::ptr_eq(tree, &newest));
        }
        if std::mem::replace(&mut self.generation, newest.generation.number) != self.generation {
            let config = &newest.generation.config;
            // A client of a listener that has been removed keeps that listener's settings.
            self.listener =
                config.listener(&self.listener.address).unwrap_or(&self.listener).clone();
            self.origin = Tree::origin(self.origin.client, &self.listener);
            self.authenticated |= self.listener.users.is_none();
            self.window = self.window.min(config.limits.client_requests);
        }
        pipeline.tree = Some(newest.clone());
        (newest, true)
    }

    /// Takes replies, starts requests and writes. Returns whether there is more to do at once.
    fn round(
        &mut self,
        cx: &mut Context<'_>,
        worker: &Worker,
        pipeline: &mut Pipeline,
        now: Time,
    ) -> bool {
        let (tree, is_newest) = self.tree(pipeline);
        let (origin, mut window) = (self.origin.clone(), self.window);
        let turn = &mut Turn {
            worker,
            tree: &tree,
            origin: &origin,
            now,
            window: &mut window,
            unwritten: self.out.len(),
        };
        let read_errors_miss = self.listener.read_errors_miss;
        pipeline.collect(turn);
        let pause = if is_newest { self.start_requests(pipeline, turn) } else { Pause::Full };
        if let Some(stream) =
            self.stream.as_mut().filter(|_| self.out.is_empty() && !self.renderer.is_mid_get())
        {
            let (before, out) = (self.out.written(), &mut self.out);
            pipeline
                .offer_lone_get(turn, |store, get| direct::get(store, get, now, cx, stream, out));
            worker.totals.bytes_written.add(self.out.written() - before);
        }
        pipeline.resume(turn);
        let rendered = pipeline.render(&mut self.out, &mut self.renderer, read_errors_miss, turn);
        let wrote = self.write(cx, pipeline);
        self.window = window;
        if rendered {
            self.starved_since = None;
        }
        match pause {
            Pause::NeedsInput => {
                self.read(cx, pipeline) || ((rendered || wrote) && pipeline.has_backlog())
            }
            Pause::Full => rendered || wrote || (!is_newest && pipeline.is_settled()),
            Pause::Blocked => false,
            Pause::Again => true,
        }
    }

    #[inline]
    fn start_requests(&mut self, pipeline: &mut Pipeline, turn: &mut Turn<'_>) -> Pause {
        loop {
            if !matches!(self.phase, Phase::Serving) {
                return self.leave_phase(pipeline, turn);
            } else if self.input.is_empty() {
                return Pause::NeedsInput;
            } else if !pipeline.has_room(turn) {
                return Pause::Full;
            } else if !self.parser.is_mid_command() {
                self.started = turn.now;
            }
            let limits = ClientLimits {
                tree: turn.tree,
                origin: turn.origin,
                authenticated: self.authenticated,
            };
            let Some(mut frame) = self.parser.next(&mut self.input, &limits) else {
                return Pause::NeedsInput;
            };
            if !self.authenticated {
                frame = self.screen(frame);
            }
            match frame {
                Frame::Request(request, form) => {
                    if !pipeline.start(request, form, self.started, turn) {
                        return Pause::Blocked;
                    }
                }
                Frame::Answer(reply, form) => pipeline.answer(reply, form, turn.now),
                Frame::Control(control, form) => {
                    self.phase = Phase::Draining(Some((control, form).into()))
                }
            }
        }
    }

    #[cold]
    fn leave_phase(&mut self, pipeline: &mut Pipeline, turn: &Turn<'_>) -> Pause {
        if matches!(self.phase, Phase::Closing) || !pipeline.is_empty() || self.out.len() >= LARGE {
            return Pause::Full;
        }
        match std::mem::replace(&mut self.phase, Phase::Serving) {
            Phase::Draining(Some(command)) => self.control(command.0, command.1, pipeline, turn),
            Phase::Dumping(dump) => {
                let (lines, rest) = dump.step(&turn.tree.generation, turn.now);
                pipeline.answer(lines, Form::default(), turn.now);
                self.phase = rest.map_or(Phase::Serving, Phase::Dumping);
            }
            _ => {}
        }
        Pause::Again
    }

    /// Returns whether anything changed.
    #[inline]
    fn read(&mut self, cx: &mut Context<'_>, pipeline: &Pipeline) -> bool {
        let Some(stream) =
            self.stream.as_mut().filter(|_| self.input.can_read(self.parser.wanted()))
        else {
            return false;
        };
        match self.input.poll_read(cx, stream, self.parser.wanted()) {
            Poll::Ready(Ok(len @ 1..)) => {
                self.worker.totals.bytes_read.add(len as u64);
                self.bytes_read += len as u64;
            }
            Poll::Pending
                if !(self.worker.stopping.get()
                    && Time::now() >= self.opened + YOUTH
                    && self.input.is_empty()
                    && pipeline.is_empty()) =>
            {
                return false;
            }
            _ => self.phase = Phase::Closing,
        }
        true
    }

    /// Returns whether anything was written.
    #[inline]
    fn write(&mut self, cx: &mut Context<'_>, pipeline: &Pipeline) -> bool {
        // A write costs as much as many requests, so a batch's replies leave together if they can.
        if !self.out.is_empty() && self.out.len() < LARGE && pipeline.is_mid_batch() {
            let releases = Some(self.worker.releases.get());
            if !std::mem::replace(&mut self.holding, true) && self.hold != releases {
                self.hold = releases;
                self.worker.hold(cx.waker());
            }
            if self.hold == releases {
                return false;
            }
        }
        self.holding = false;
        let (before, unwritten) = (self.out.written(), self.out.len());
        match self.stream.as_mut().map(|stream| self.out.poll_write(cx, stream)) {
            None | Some(Poll::Ready(Err(_))) => self.hang_up(),
            _ => self.worker.totals.bytes_written.add(self.out.written() - before),
        }
        self.out.len() < unwritten
    }

    fn hang_up(&mut self) {
        (self.stream, self.phase) = (None, Phase::Closing);
        (self.input, self.out) = Default::default();
    }

    /// Acts on the deadlines of a client in an unusual state, and returns the next one.
    fn watch(&mut self, pipeline: &mut Pipeline, now: Time) -> Option<Time> {
        let cannot_read =
            matches!(self.phase, Phase::Serving) && !self.input.can_read(self.parser.wanted());
        let starved =
            self.out.is_empty() && (pipeline.is_starved() || (cannot_read && pipeline.is_empty()));
        let holds_memory = self.input.len() >= LARGE || (!self.out.is_empty() && !self.holding);
        let moved = self.bytes_read + self.out.written();
        let progress =
            self.progress.filter(|&(_, before)| moved < before + LARGE as u64 && !starved);
        self.progress =
            (holds_memory && !pipeline.is_running()).then(|| progress.unwrap_or((now, moved)));
        if self.stream.is_none() {
            let was_starved = pipeline.is_starved();
            pipeline.fail_dropped();
            was_starved.then_some(now)
        } else if !self.authenticated {
            let deadline =
                self.opened + self.worker.tree().generation.config.limits.handshake.duration();
            if now >= deadline {
                Event::AuthenticationFailed.count();
                self.hang_up();
            }
            Some(deadline)
        } else if starved {
            if now >= *self.starved_since.get_or_insert(now) + STARVED_PATIENCE {
                limited!(warn, "refused a value: `buffer_memory` is used up");
                if pipeline.is_starved() {
                    pipeline.fail_dropped()
                } else {
                    self.parser.starve()
                }
                self.starved_since = None;
            }
            Some(now + STARVED_RETRY)
        } else {
            let (since, _) = self.progress?;
            if now >= since + STALL && buffer::is_short() {
                Event::ConnectionEvicted.count();
                limited!(warn, "closed a stalled client: `buffer_memory` is used up");
                self.hang_up();
                return Some(now);
            }
            Some(now + STALL / 4)
        }
    }

    fn wake_by(&mut self, cx: &mut Context<'_>, deadline: Time) {
        let deadline = deadline.instant();
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        if timer.is_elapsed() || deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        if timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }
}

impl Future for Client {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let (client, now) = (self.get_mut(), Time::now());
        let worker = client.worker.clone();
        if !std::mem::replace(&mut client.registered, true) {
            worker.clients.borrow_mut().insert(client.origin.client, cx.waker().clone());
        }
        let mut pipeline = client
            .pipeline
            .take()
            .or_else(|| worker.spare_pipelines.borrow_mut().pop())
            .unwrap_or_default();
        if (0..MOST_ROUNDS).all(|_| client.round(cx, &worker, &mut pipeline, now)) {
            cx.waker().wake_by_ref();
        }
        client.input.settle();
        let is_plain = client.authenticated
            && client.input.len() < LARGE
            && client.out.is_empty()
            && !pipeline.is_starved();
        if is_plain {
            client.progress = None;
        } else if let Some(deadline) = client.watch(&mut pipeline, now) {
            client.wake_by(cx, deadline);
        }
        if pipeline.is_settled() {
            pipeline.tree = None;
        }
        if !pipeline.is_empty() {
            pipeline.mailbox.listen(cx.waker());
            client.pipeline = Some(pipeline);
            return Poll::Pending;
        }
        worker.spare_pipelines.borrow_mut().push(pipeline);
        if !(matches!(client.phase, Phase::Closing) && client.out.is_empty()) {
            return Poll::Pending;
        }
        // TLS may still hold the last replies, and ends with a notice of its own.
        match client.stream.as_mut().map(|stream| Pin::new(stream).poll_shutdown(cx)) {
            Some(Poll::Pending) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.worker.clients.borrow_mut().remove(&self.origin.client);
    }
}
