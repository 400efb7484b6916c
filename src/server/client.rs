//! One client's task: read, start requests, and write their replies in order.
//!
//! It reads only when it can act on what it reads, so a client that does not take its replies
//! is slowed by TCP itself. It outlives its socket until every request it started has ended.

use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::deadlines::{Deadlines, Parts};
use super::dormant::{self, Dormant, Idleness};
use super::pipeline::{FEW, FIRST_WINDOW, Pipeline, Turn};
use super::seat::Seat;
use super::session::{Pause, Phase, Session};
use super::socket::Socket;
use super::worker::Worker;
use super::{direct, pace};
use crate::clock::Time;
use crate::config::Listener;
use crate::generation::Tree;
use crate::net::Stream;
use crate::protocol::Renderer;
use crate::route::Origin;
use crate::turns::wake_after_look;

/// How many times a client may go round before the others get their turn.
const MOST_ROUNDS: usize = 16;
/// A poll that moves fewer bytes, in one round and with few requests, is not worth timing.
const TRIFLE: u64 = 2 << 10;
/// A stop spares a connection this young: its first request may not have been read yet.
const YOUTH: Duration = Duration::from_millis(250);

/// Why a client's task ends.
#[derive(PartialEq)]
pub enum End {
    Closed,
    /// It is to become dormant.
    Idle,
}

pub struct Client {
    pub(super) worker: Rc<Worker>,
    socket: Socket,
    session: Session,
    renderer: Renderer,
    pipeline: Option<Box<Pipeline>>,
    deadlines: Option<Box<Deadlines>>,
    origin: Rc<Origin>,
    generation: u64,
    window: usize,
    opened: Time,
    /// When a stop stops taking its commands.
    last_call: Option<Time>,
    idleness: Idleness,
    registered: bool,
}

impl Client {
    pub(super) fn new(
        worker: Rc<Worker>,
        stream: Stream,
        peer: Option<SocketAddr>,
        listener: Arc<Listener>,
    ) -> Self {
        let peer = peer.map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let origin = Tree::origin(worker.proxy.next_client(), peer, &listener);
        Self::of(worker, stream, origin, listener)
    }

    fn of(worker: Rc<Worker>, stream: Stream, origin: Rc<Origin>, listener: Arc<Listener>) -> Self {
        let opened = worker.clock.now();
        Self {
            last_call: worker.stopping.get().then(|| opened + YOUTH),
            origin,
            worker,
            socket: Socket::new(stream),
            session: Session::new(listener),
            renderer: Renderer::default(),
            pipeline: None,
            deadlines: None,
            generation: 0,
            window: FIRST_WINDOW,
            opened,
            idleness: Idleness::default(),
            registered: false,
        }
    }

    pub(super) fn into_dormant(mut self, seat: Seat) -> Option<Dormant> {
        Some(Dormant {
            socket: dormant::socket_of(self.socket.stream.take()?).ok()?,
            client: self.origin.client,
            peer: self.origin.peer,
            listener: self.session.listener.clone(),
            parser: self.session.parser.resting()?,
            idleness: self.idleness.after_waking(),
            seat,
        })
    }

    pub(super) fn from_dormant(worker: Rc<Worker>, dormant: Dormant) -> Option<(Self, Seat)> {
        let Dormant { socket, client, peer, listener, parser, idleness, seat } = dormant;
        let stream = dormant::stream_of(socket, &listener).ok()?;
        let mut woken = Self::of(worker, stream, Tree::origin(client, peer, &listener), listener);
        (woken.session.parser, woken.session.authenticated) = (parser.into(), true);
        woken.idleness = idleness;
        Some((woken, seat))
    }

    /// Whether it has been idle for long, and a [`Dormant`] would lose nothing of it.
    #[cold]
    fn may_be_dormant(&mut self) -> bool {
        let Self { worker, socket, session, .. } = self;
        self.idleness.is_long(worker.sweep.get(), socket.moved())
            && !worker.stopping.get()
            && socket.input.is_empty()
            && socket.out.is_empty()
            && socket.stream.as_ref().is_some_and(dormant::is_bare)
            && session.is_serving()
            && session.authenticated
            && session.parser.resting().is_some()
    }

    /// Moves to the newest tree, unless requests are still on an older one.
    #[inline]
    fn tree(&mut self, pipeline: &mut Pipeline) -> (Rc<Tree>, bool) {
        let newest = self.worker.tree();
        if let Some(tree) = pipeline.tree.take() {
            let is_newest = Rc::ptr_eq(&tree, &newest);
            return (tree, is_newest);
        }
        if self.generation != newest.generation.number {
            self.adopt(&newest);
            pipeline.find_stems(&newest);
        }
        (newest, true)
    }

    #[cold]
    fn adopt(&mut self, tree: &Tree) {
        let (config, listener) = (&tree.generation.config, &mut self.session.listener);
        // A client of a listener that has been removed keeps that listener's settings.
        *listener = config.listener(&listener.address).unwrap_or(listener).clone();
        self.origin = Tree::origin(self.origin.client, self.origin.peer, listener);
        self.session.authenticated |= listener.users.is_none();
        self.window = self.window.min(config.limits.client_requests);
        self.generation = tree.generation.number;
    }

    /// Takes replies, starts requests and writes. Returns whether there is more to do at once.
    #[inline]
    fn round(&mut self, cx: &mut Context<'_>, pipeline: &mut Pipeline, now: Time) -> bool {
        let (tree, is_newest) = self.tree(pipeline);
        let Self { worker, socket, session, renderer, origin, window, .. } = self;
        let unwritten = socket.backlog();
        let Worker { proxy, totals, stride, tap, .. } = &**worker;
        let tap = tap.open(tree.generation.config.log.slow.map(|it| it.duration()), now);
        let waited = self.deadlines.as_ref().map_or(Duration::ZERO, |it| it.waited(now));
        let turn = &mut Turn {
            proxy,
            totals,
            stride,
            tap,
            tree: &tree,
            origin,
            now,
            window,
            allowed: usize::MAX,
            unwritten,
            waited,
        };
        pipeline.collect(turn);
        let unanswered = pace::is_needed(pipeline, turn).then(|| pipeline.running());
        pipeline.is_in_line = false;
        let pause = match unanswered {
            None if is_newest => feed(cx, socket, session, pipeline, turn),
            _ if is_newest => feed_at_pace(cx, worker, socket, session, pipeline, turn),
            _ => Pause::Full,
        };
        if pipeline.has_backlog() && turn.allowed > 0 {
            if !renderer.is_mid_get() {
                direct::offer(cx, socket, pipeline, turn);
            }
            pipeline.resume(turn);
        }
        if let Some(unanswered) = unanswered {
            let (running, loan) = (pipeline.running(), &mut pipeline.loan);
            worker.allowance.settle(
                loan,
                pace::size(running, turn),
                unanswered,
                running - unanswered,
            );
        }
        let read_errors_miss = session.listener.read_errors_miss;
        let rendered = pipeline.render(&mut socket.out, renderer, read_errors_miss, turn);
        let wrote = socket.write(cx, pipeline.is_mid_batch(), worker);
        if let Some(deadlines) = self.deadlines.as_mut().filter(|_| rendered) {
            deadlines.fed(worker, now);
        }
        let is_done = pause == Pause::NeedsInput && worker.stopping.get() && self.is_idle(pipeline);
        if is_done || self.socket.stream.is_none() {
            self.session.phase = Phase::Closing;
        }
        if !is_newest {
            pipeline.abandon_plans();
        }
        if !pipeline.is_settled() {
            pipeline.tree = Some(tree);
        }
        match pause {
            Pause::NeedsInput => (rendered || wrote) && pipeline.has_backlog(),
            Pause::Full => rendered || wrote || (!is_newest && pipeline.is_settled()),
            Pause::Blocked => false,
            Pause::Again => true,
        }
    }

    /// Goes round while there is more to do, and charges the time to the heavy lane.
    #[inline]
    fn take_turn(&mut self, cx: &mut Context<'_>, pipeline: &mut Pipeline, now: Time) {
        let (moved, mut charged) = (self.socket.moved(), now);
        for round in 1.. {
            let has_more = self.round(cx, pipeline, now);
            if has_more || round > 1 || pipeline.len() > FEW || self.socket.moved() > moved + TRIFLE
            {
                let since = std::mem::replace(&mut charged, self.worker.clock.now());
                self.worker.heavy.charge(Duration::from_micros(charged.micros_since(since)));
            }
            if !has_more {
                return;
            } else if round == MOST_ROUNDS || (round > 2 && self.worker.heavy.is_spent()) {
                return wake_after_look(cx);
            }
        }
    }

    fn is_idle(&self, pipeline: &Pipeline) -> bool {
        self.worker.clock.now() >= self.opened + YOUTH
            && self.socket.input.is_empty()
            && pipeline.is_empty()
    }

    /// A client that never pauses is served for half of the deadline, which leaves time to answer it.
    #[cold]
    fn heed_stop(&mut self, now: Time) {
        let deadline = self.worker.tree().generation.config.shutdown.deadline.duration();
        self.session.is_ending = now >= *self.last_call.get_or_insert(now + deadline / 2);
    }

    #[cold]
    fn mind_deadlines(&mut self, cx: &mut Context<'_>, pipeline: &mut Pipeline, now: Time) {
        let login_by =
            self.opened + self.worker.tree().generation.config.limits.handshake.duration();
        let (worker, session, socket) = (&*self.worker, &mut self.session, &mut self.socket);
        let deadlines = self.deadlines.get_or_insert_with(|| Box::new(Deadlines::new()));
        deadlines.poll(cx, Parts { worker, session, socket, pipeline, login_by }, now);
        if self.socket.stream.is_none() {
            self.session.phase = Phase::Closing;
        }
    }
}

/// Starts what has been read, and reads on until the socket is known to be empty.
#[inline]
fn feed(
    cx: &mut Context<'_>,
    socket: &mut Socket,
    session: &mut Session,
    pipeline: &mut Pipeline,
    turn: &mut Turn<'_>,
) -> Pause {
    for _ in 0..2 {
        match session.start_requests(&mut socket.input, pipeline, turn) {
            Pause::NeedsInput => {}
            pause => return pause,
        }
        match socket.read(cx, session.parser.wanted(), pipeline.next_claim(turn), turn.totals) {
            Poll::Pending => return Pause::NeedsInput,
            Poll::Ready(true) => {}
            Poll::Ready(false) => session.phase = Phase::Closing,
        }
    }
    Pause::Again
}

/// The same, within what other clients leave to this one.
#[inline(never)]
fn feed_at_pace(
    cx: &mut Context<'_>,
    worker: &Worker,
    socket: &mut Socket,
    session: &mut Session,
    pipeline: &mut Pipeline,
    turn: &mut Turn<'_>,
) -> Pause {
    // It reads first, to see how much the client wants.
    turn.allowed = 0;
    let pause = feed(cx, socket, session, pipeline, turn);
    let more = if session.is_serving() { session.parser.guess_requests(&socket.input) } else { 0 };
    if more == 0 && !pipeline.has_backlog() {
        return pause;
    }
    turn.allowed = pace::allowed(worker, pipeline, more, turn, cx.waker());
    pipeline.is_in_line = turn.allowed == 0;
    if more == 0 || pipeline.is_in_line {
        return pause;
    }
    match feed(cx, socket, session, pipeline, turn) {
        // The next round asks for more, or joins a line.
        Pause::Full if pipeline.len() >= turn.allowed => Pause::Again,
        pause => pause,
    }
}

impl Future for Client {
    type Output = End;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<End> {
        let (now, client) = (self.worker.clock.now(), self.get_mut());
        if !std::mem::replace(&mut client.registered, true) {
            client.worker.clients.borrow_mut().insert(client.origin.client, cx.waker().clone());
        }
        if client.worker.stopping.get() {
            client.heed_stop(now);
        }
        let (was_idle, written) = (client.pipeline.is_none(), client.socket.out.written());
        let mut pipeline = client.pipeline.take().unwrap_or_else(|| client.worker.lend_pipeline());
        client.take_turn(cx, &mut pipeline, now);
        if was_idle && client.socket.out.written() > written {
            client.worker.nap.cancel();
        }
        client.socket.input.settle();
        let waits = client.socket.lacks_room || pipeline.is_starved() || pipeline.awaits_call();
        // To wait in line is neither to stall nor to starve.
        let is_excused = pipeline.is_in_line && client.socket.out.is_empty();
        if !client.session.authenticated || ((client.socket.holds_memory() || waits) && !is_excused)
        {
            client.mind_deadlines(cx, &mut pipeline, now);
        } else if let Some(deadlines) = &mut client.deadlines {
            deadlines.relax();
        }
        pipeline.charge_for_slots();
        if pipeline.is_empty() {
            client.worker.return_pipeline(pipeline);
            if client.idleness.sweep != client.worker.sweep.get() && client.may_be_dormant() {
                return Poll::Ready(End::Idle);
            }
        } else {
            pipeline.mailbox.listen(cx.waker());
            client.pipeline = Some(pipeline);
        }
        if !client.session.is_leaving() {
            return Poll::Pending;
        }
        let is_answered =
            matches!(client.session.phase, Phase::Closing) && client.pipeline.is_none();
        client.socket.close(cx, is_answered).map(|()| End::Closed)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.worker.clients.borrow_mut().remove(&self.origin.client);
    }
}
