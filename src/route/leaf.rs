//! One server of one pool: where every route ends.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Outlook, Plan, Route, Traits, Walk,
};
use crate::clock::Time;
use crate::meter::{Meter, Outcome};
use crate::pool::curve::Curve;
use crate::pool::{Location, Mailbox, Server, Written};
use crate::protocol::{BAD_FORMAT, Cause, Command, Effect, Key, Reply, Request};

const RESERVED: &str = "CLIENT_ERROR keys that start with shuntly:b1: are reserved";

pub struct Leaf {
    pub server: Rc<Server>,
    pub pool: Rc<str>,
    pub zone: Option<Rc<str>>,
    pub meter: Arc<Meter>,
    pub curve: Arc<Curve>,
    /// Other proxies may write to it, and this one is to mind that.
    pub is_shared: bool,
    /// Set where a key can be served by more than one server, whose tokens must not mix.
    pub marks_tokens: Rc<std::cell::Cell<bool>>,
    /// Added to this server's CAS tokens; the same in every proxy.
    pub mark: u64,
}

impl Leaf {
    /// Tokens stay below 2^53, since some clients hold them as doubles.
    pub fn mark_for(name: &str) -> u64 {
        xxh3_64(name.as_bytes()) >> 12
    }

    /// Whether the request carries a token that differs from this server's own.
    #[inline]
    fn is_marked(&self, request: &Request) -> bool {
        self.marks_tokens.get() && (request.cas != 0 || request.meta.new_cas != 0)
    }

    #[inline(never)]
    fn unmarked(&self, request: &Request) -> Request {
        // Zero means "no token" to a server, so no other may turn into it.
        let unmark = |token: u64| if token == 0 { 0 } else { token.wrapping_sub(self.mark).max(1) };
        let mut request = request.clone();
        (request.cas, request.meta.new_cas) = (unmark(request.cas), unmark(request.meta.new_cas));
        request
    }

    /// Sends a planned request. Its reply, now or by mail, goes through [`Self::received`].
    #[inline(always)]
    pub fn send(
        &self,
        request: &Request,
        mailbox: &Rc<Mailbox>,
        number: u32,
        now: Time,
    ) -> Option<Reply> {
        if !self.is_marked(request) {
            return self.server.send(request, mailbox, number, now);
        }
        self.server.send(&self.unmarked(request), mailbox, number, now)
    }

    #[inline]
    pub fn received(&self, request: &Request, reply: &mut Reply, micros: u64) {
        if reply.cas != 0 && self.marks_tokens.get() {
            reply.cas = reply.cas.wrapping_add(self.mark);
        }
        self.meter.record(Outcome::of(request, reply), micros);
        if self.curve.samples(&request.key) {
            self.curve.record(request, reply, self.mark, &self.server.health.host.clock);
        }
    }

    /// When a read is overdue, under `hedge = "auto"`.
    #[inline]
    pub(super) fn overdue(&self) -> Option<Duration> {
        (!self.server.is_local()).then(|| self.server.health.waits().read)
    }

    /// Notes a failed write, after which the server must not go on serving the item.
    pub fn failed(&self, request: &Request, context: &Context) {
        if request.supersedes() {
            context.note_receipt(self.server.health.share_missed(&request.key, &[]));
        }
    }

    #[inline(always)]
    fn takes(&self, key: &Key) -> bool {
        key.fits() && !self.server.health.reserves(key)
    }

    async fn ask(&self, request: &Request, context: &Context) -> Reply {
        let is_ahead = context.journey.written_ahead.borrow().contains(&self.server.health.id);
        if is_ahead && request.is_read() {
            return Reply::failed(Cause::Closed, false);
        }
        let started = context.now();
        let unmarked = self.is_marked(request).then(|| Box::new(self.unmarked(request)));
        let (sent, since) = (unmarked.as_deref().unwrap_or(request), context.journey.since.get());
        let mut reply = match context.seat.as_ref().filter(|_| sent.effect() == Effect::Overwrite) {
            None => self.server.call(sent, since).await,
            Some(seat) => {
                let excused = seat.excuse(&self.server.health);
                match Box::pin(self.server.write_until(sent, since, excused)).await {
                    Written::Answered(reply) => reply,
                    // Routes on the way go on as if it had been taken, and the quorum knows better.
                    Written::Late(write) => {
                        seat.leave_late(write, sent, context);
                        Reply::default()
                    }
                }
            }
        };
        let micros = context.now().micros_since(started);
        self.received(request, &mut reply, micros);
        context.journey.note_wait(&self.server, &reply, micros);
        reply
    }

    /// The server's reply, after any second try that is safe.
    async fn obtain(&self, request: &Request, context: &Context) -> Reply {
        let mut reply = match context.replayed(self, request) {
            Some(replay) => Box::pin(replay.into_reply(context)).await,
            None => self.ask(request, context).await,
        };
        // The server may just have closed an idle connection, or been restarted.
        if reply.failed_by(Cause::Closed) && (request.is_repeatable() || !reply.sent) {
            reply = self.ask(request, context).await;
        }
        match reply.failed_by(Cause::Unsupported) && (request.is_repeatable() || !reply.sent) {
            true => Box::pin(self.make_do(request, context)).await.unwrap_or(reply),
            false => reply,
        }
    }

    /// Gets a request's effect from a server that lacks its form, if simpler commands can.
    async fn make_do(&self, request: &Request, context: &Context) -> Option<Reply> {
        if let Some(simpler) = request.simpler() {
            return Some(Reply { lacks_ttl: true, ..self.obtain(&simpler, context).await });
        } else if !(request.is_optional && matches!(request.command, Command::Gat | Command::Gats))
        {
            return None;
        }
        // A `gat` is a get and a touch. The get comes first, since the touch may end the item.
        let [get, touch] =
            [Command::Get, Command::Touch].map(|command| Request { command, ..request.clone() });
        let found = self.obtain(&get, context).await;
        let touched =
            if found.is_ok() { self.obtain(&touch, context).await } else { Reply::default() };
        Some(if touched.is_ok() { found } else { touched })
    }

    /// A stale item gives the one right to recompute it to the first `mg`, even to one that the
    /// proxy sent for its own ends. Marking the item stale again frees that right for a client.
    pub async fn free_right(&self, request: &Request, context: &Context) {
        let item = self.obtain(&Request::meta_get(request.key.clone(), b"cu"), context).await;
        if item.stale {
            let mark =
                Request { cas: item.cas, ..Request::new(Command::Delete, request.key.clone()) };
            self.obtain(&mark.asking(b"IC").unless_lacking(), context).await;
        }
    }

    async fn give_back(&self, request: &Request, reply: Reply, context: &Context) -> Reply {
        self.free_right(request, context).await;
        match request.simpler().filter(|it| it.wants_token && it.command.retrieves()) {
            // The mark has changed the item's token.
            Some(again) => {
                Reply { stale: true, ttl: reply.ttl, ..self.obtain(&again, context).await }
            }
            None => Reply { won: false, ..reply },
        }
    }

    async fn serve(&self, request: &Request, context: &Context) -> Reply {
        if !self.takes(&request.key) {
            return Reply::error(if request.key.fits() { RESERVED } else { BAD_FORMAT });
        }
        let mut reply = self.obtain(request, context).await;
        if reply.is_failed() {
            self.failed(request, context);
        } else if reply.won && (!request.can_win() || context.journey.is_decided.get()) {
            reply = Box::pin(self.give_back(request, reply, context)).await;
        }
        let in_doubt = reply.sent && !request.is_repeatable();
        if !request.is_read() && (!reply.is_failed() || in_doubt) {
            context.note_taken(self.server.health.id, &request.key);
        }
        reply
    }

    async fn remove(&self, key: &Key, how: &Invalidation, context: &Context) -> Reply {
        let health = &self.server.health;
        let is_here = |it: &Location| it.is(health.id, key);
        match (how.written.iter().any(is_here), how.passed_over) {
            (false, true) if self.takes(key) => {
                context.note_receipt(health.share_missed(key, &how.written))
            }
            // Posting is all that can be done for a phantom, so it is no failure.
            (false, _) if health.is_phantom && self.takes(key) => {
                context.note_receipt(health.share_missed(key, &[]))
            }
            (false, _) => {
                return self.serve(&Request::new(Command::Delete, key.clone()), context).await;
            }
            // This server owes nothing, so its next write would leave the others stale.
            (true, true) => context.release(how.written.iter().filter(|it| !is_here(it))),
            (true, false) => {}
        }
        Reply::miss()
    }
}

impl Route for Rc<Leaf> {
    fn describe(&self) -> String {
        self.server.health.address.clone()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        Vec::new()
    }

    #[inline(always)]
    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let (health, key) = (&self.server.health, &request.key);
        // The pipeline keeps a plain request behind the client's earlier calls on its key.
        match health.serves(key) && health.is_cleared(walk.now) && self.takes(key) {
            true => Plan::Send { leaf: self.clone(), fallback: this.clone() },
            false => Plan::call(this),
        }
    }

    fn outlook(&self, request: &Request, _: &Origin) -> Outlook {
        let health = &self.server.health;
        Outlook {
            is_slow: health.is_slow() || health.is_late_with(&request.key),
            overdue: self.overdue(),
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(self.serve(request, context))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(self.remove(key, how, context))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        explanation.arrive(&self.pool, &self.server.health, &request.key);
    }

    fn traits(&self, traits: &mut Traits) {
        (traits.zone, traits.is_shared) = (self.zone.clone(), self.is_shared);
    }
}
