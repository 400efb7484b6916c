//! `route.namespace`: a stamp stored on the servers is folded into every key of a namespace.
//!
//! - `delete name:*` deletes the stamp. The next write adds a new, random one, so a dropped
//!   or evicted stamp never returns.
//! - Reads go by a stamp up to `cache_for` old. Without one, the namespace is empty.
//! - Writes ask the servers for it, and add one if there is none: a write or delete under any
//!   other stamp would leave the older value in place.
//! - Keys without the separator, and other routes' records, pass unchanged.

use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::future::join;

use super::digest::shorten;
use super::inspection::Holds;
use super::near::Near;
use super::{
    Answer, Context, Explanation, Invalidation, Node, Plan, ProxyState, Route, Traits, Walk,
    unlabelled,
};
use crate::buffer::Bytes;
use crate::logging::printable;
use crate::pool::peek::Sight;
use crate::protocol::{BAD_FORMAT, Command, Key, MAX_KEY, Reply, Request, Status};
use crate::store::Settings;

/// Starts the key of every lock, piece and stamp.
const RECORD_PREFIX: &[u8] = b"shuntly:";
/// A stored format, with the stamp itself and the way it is folded into a key.
const STAMP_PREFIX: &[u8] = b"shuntly:n1:";
const STAMP_LEN: usize = 12;
/// For the stamps that a proxy has read lately.
const MEMORY: usize = 8 << 20;

pub struct Namespace {
    child: Rc<Node>,
    separator: Vec<u8>,
    /// One view of each stamp for all workers, or two could disagree after an eviction.
    stamps: Near,
}

fn stamp_key(name: &[u8]) -> Key {
    shorten(Key::concat(&[STAMP_PREFIX, name]))
}

/// Asking for a token sends the read to the authority of a replicated route.
fn read_of(stamp: Key) -> Request {
    Request { wants_token: true, ..Request::new(Command::Get, stamp) }
}

impl Namespace {
    /// `identity` stands for the child, as for [`Near::new`].
    pub fn new(
        proxy: &ProxyState,
        child: Rc<Node>,
        separator: Vec<u8>,
        cache_for: Duration,
        identity: u64,
    ) -> Result<Self, String> {
        let settings = Settings { memory: MEMORY, ..Settings::default() };
        let store = proxy.stamps.get_or_init(|| proxy.host.store(settings)).clone()?;
        let stamps = Near::new(proxy, child.clone(), identity, store, cache_for, false);
        Ok(Self { child, separator, stamps })
    }

    /// The namespace with its separator, and the rest of the key.
    fn split<'a>(&self, key: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let at = match self.separator[..] {
            [byte] => memchr::memrchr(byte, key),
            _ => memchr::memmem::rfind(key, &self.separator),
        }?;
        (!key.starts_with(RECORD_PREFIX)).then(|| key.split_at(at + self.separator.len()))
    }

    fn fold(&self, name: &[u8], stamp: &[u8], rest: &[u8]) -> Key {
        shorten(Key::concat(&[name, stamp, &self.separator, rest]))
    }

    /// A hit whose value is the stamp, a miss, or a failure.
    async fn known(&self, key: &Key, context: &Context) -> Reply {
        self.stamps.recall(&read_of(key.clone()), context).await
    }

    /// The stamp on the servers, which later reads go by too. It is never a miss.
    async fn current(&self, key: &Key, context: &Context) -> Reply {
        let read = Request::new(Command::Gets, key.clone());
        for _ in 0..4 {
            let (known, found) =
                join(self.known(key, context), self.child.call(&read, context)).await;
            if known.value != found.value {
                context.proxy().changes.note(key);
            }
            if !found.is_miss() {
                return found;
            }
            let random: [u8; STAMP_LEN / 4 * 3] =
                std::array::from_fn(|_| context.host().random().u8(..));
            let fresh = Bytes::copy(BASE64_URL_SAFE_NO_PAD.encode(random).as_bytes());
            let add = Request::store(Command::Add, key.clone(), fresh.clone(), 0, 0);
            match self.child.call(&add, context).await {
                added if added.is_ok() => return Reply::hit(fresh, 0),
                added if added.status != Status::NotStored => return added,
                _ => {}
            }
        }
        Reply::refused("the namespace's stamp could not be stored", false)
    }

    async fn stamp(&self, key: &Key, request: &Request, context: &Context) -> Reply {
        if request.is_read() {
            let known = self.known(key, context).await;
            // A lease below can only be taken on a key that has a name.
            if !(known.is_miss() && self.child.traits.leases) {
                return known;
            }
        }
        self.current(key, context).await
    }

    /// `send` takes the request, under the child's name for its key, to the child.
    async fn serve(
        &self,
        request: &Request,
        context: &Context,
        send: impl AsyncFn(&Request) -> Reply,
    ) -> Reply {
        let Some((name, rest)) = self.split(&request.key) else { return send(request).await };
        if request.key.len() > MAX_KEY && !self.child.traits.takes_long_keys {
            return Reply::error(BAD_FORMAT);
        }
        let drop = Request::new(Command::Delete, stamp_key(name));
        if request.command == Command::Delete && rest == b"*" {
            return send(&drop).await;
        }
        let stamp = self.stamp(&drop.key, request, &context.aside().feeding(context)).await;
        match stamp.status {
            Status::Ok => send(&request.with_key(self.fold(name, stamp.data(), rest))).await,
            Status::Miss => Reply::miss(),
            _ => {
                // The item cannot be named, so only dropping the namespace is sure to remove it.
                if request.supersedes() {
                    send(&drop).await;
                }
                Reply { sent: false, ..stamp }
            }
        }
    }
}

impl Route for Namespace {
    fn describe(&self) -> String {
        let cache_for = humantime::format_duration(self.stamps.ttl());
        format!("namespace separator=\"{}\" cache_for={cache_for}", printable(&self.separator))
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    /// A read needs no call while its stamp is known.
    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let Some((name, rest)) = self.split(&request.key) else {
            return self.child.plan(request, walk);
        };
        let is_plain = request.is_read() && request.key.len() <= MAX_KEY;
        let stamp = is_plain.then(|| self.stamps.at_hand(&read_of(stamp_key(name)), walk));
        let Some(stamp) = stamp.flatten() else { return Plan::call(this) };
        self.child.plan_changed(this, request.with_key(self.fold(name, stamp.data(), rest)), walk)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(self.serve(request, context, async |it| self.child.call(it, context).await))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async {
            let send = async |it: &Request| self.child.invalidate(&it.key, how, context).await;
            self.serve(&Request::new(Command::Delete, key.clone()), context, send).await
        })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let Some((name, rest)) = self.split(&request.key) else {
            return self.child.explain(request, explanation);
        };
        let for_stamp = Request::new(Command::Gets, stamp_key(name));
        if explanation.inspection.is_none() {
            explanation.remark("(the stamp's path; the item's depends on it)");
            return self.child.explain(&for_stamp, explanation);
        }
        let sites = explanation.aside(Holds::Stamp, |it| self.child.explain(&for_stamp, it));
        let folded = match explanation.read(sites) {
            Some(Sight::Found(stamp)) => self.fold(name, &stamp.record, rest),
            Some(_) => return explanation.remark("(it has no stamp, and so no items)"),
            None => return explanation.remark("(its stamp cannot be read)"),
        };
        explanation.rename(&folded);
        self.child.explain(&request.with_key(folded), explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.drops_namespaces = true;
    }
}
