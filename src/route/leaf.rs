//! One server of one pool: where every route ends.

use std::rc::Rc;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::{Answer, Context, Explanation, Node, Plan, Route, Traits, Walk};
use crate::clock::Time;
use crate::meter::{Meter, Outcome};
use crate::pool::{Holder, Mailbox, Server};
use crate::protocol::{BAD_FORMAT, Cause, Reply, Request};

pub struct Leaf {
    pub server: Rc<Server>,
    pub pool: Rc<str>,
    pub zone: Option<Rc<str>>,
    pub meter: Arc<Meter>,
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
        ticket: u32,
        now: Time,
    ) -> Option<Reply> {
        if !self.is_marked(request) {
            return self.server.send(request, mailbox, ticket, now);
        }
        self.server.send(&self.unmarked(request), mailbox, ticket, now)
    }

    #[inline]
    pub fn received(&self, request: &Request, reply: &mut Reply, micros: u64) {
        if reply.cas != 0 && self.marks_tokens.get() {
            reply.cas = reply.cas.wrapping_add(self.mark);
        }
        self.meter.record(Outcome::of(request, reply), micros);
    }

    /// Notes a failed write, after which the server must not go on serving the item.
    pub fn failed(&self, request: &Request) {
        if request.supersedes() {
            self.server.health.missed(&request.key, &[]);
        }
    }

    async fn ask(&self, request: &Request) -> Reply {
        let started = Time::now();
        let unmarked = self.is_marked(request).then(|| self.unmarked(request));
        let mut reply = self.server.call(unmarked.as_ref().unwrap_or(request)).await;
        self.received(request, &mut reply, Time::now().micros_since(started));
        reply
    }

    async fn serve(&self, request: &Request, context: &Context) -> Reply {
        let health = &self.server.health;
        if !request.key.fits() {
            return Reply::error(BAD_FORMAT);
        }
        if let Some(invalidation) = &context.invalidation {
            let is_here = |it: &Holder| {
                std::ptr::eq(it.server.as_ptr(), Arc::as_ptr(health)) && *it.key == *request.key
            };
            if invalidation.written.iter().any(is_here) {
                if invalidation.passed_over {
                    // This server owes nothing, so its next write would leave the others stale.
                    Holder::release(invalidation.written.iter().filter(|it| !is_here(it)).cloned());
                }
                return Reply::miss();
            } else if invalidation.passed_over {
                health.missed(&request.key, &invalidation.written);
                return Reply::miss();
            }
        }
        let mut reply = match context.replayed(self, request) {
            Some(reply) => reply,
            None => self.ask(request).await,
        };
        // The server may just have closed an idle connection, or been restarted.
        if reply.is_failed()
            && reply.cause == Cause::Closed
            && (request.is_repeatable() || !reply.sent)
        {
            reply = self.ask(request).await;
        }
        if reply.is_failed() {
            self.failed(request);
        }
        let in_doubt = reply.sent && !request.is_repeatable();
        if !request.is_read() && (!reply.is_failed() || in_doubt) {
            context.note_taken(health, &request.key);
        }
        reply
    }
}

impl Route for Rc<Leaf> {
    fn describe(&self) -> String {
        self.server.health.address.clone()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        Vec::new()
    }

    #[inline]
    fn plan(&self, this: &Rc<Node>, request: &Request, _: &mut Walk<'_>) -> Plan {
        match self.server.health.is_clear() && request.key.fits() {
            true => Plan::Send { leaf: self.clone(), fallback: this.clone(), on_miss: false },
            false => Plan::call(this),
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(self.serve(request, context))
    }

    fn explain(&self, _: &Request, explanation: &mut Explanation) {
        explanation.reach(&self.pool, Some(self.describe()));
    }

    fn traits(&self, traits: &mut Traits) {
        traits.zone = self.zone.clone();
    }
}
