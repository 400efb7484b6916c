//! `route.namespace`: a generation stored on the servers is folded into every key of a namespace.
//!
//! - `delete name:*` deletes the generation. The next write adds a new, random one, so a dropped
//!   or evicted generation never returns.
//! - Reads go by a generation up to `cache_for` old. Without one, the namespace is empty.
//! - Writes ask the servers for it, and add one if there is none: a write or delete under any
//!   other generation would leave the older value in place.
//! - Keys without the separator, and other routes' records, pass unchanged.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::future::join;

use super::digest::shorten;
use super::near::{Copies, Near};
use super::{Answer, Context, Explanation, Node, Route, Traits, overlap, unlabelled};
use crate::buffer::Bytes;
use crate::logging::printable;
use crate::protocol::{BAD_FORMAT, Command, Key, MAX_KEY, Reply, Request, Status};
use crate::store::{Settings, Store};

/// Starts the key of every lock, piece and generation.
const RECORD_PREFIX: &[u8] = b"shuntly:";
/// A stored format, with the generation itself and the way it is folded into a key.
const GENERATION_PREFIX: &[u8] = b"shuntly:n1:";
const GENERATION_LEN: usize = 12;

/// The generations that this process has read lately.
static KNOWN: LazyLock<Result<Arc<Store>, String>> =
    LazyLock::new(|| Store::new(Settings { memory: 8 << 20, ..Settings::default() }).map(Arc::new));

pub struct Namespace {
    child: Rc<Node>,
    separator: Vec<u8>,
    /// One view of each generation for all workers, or two could disagree after an eviction.
    generations: Near,
}

fn generation_key(name: &[u8]) -> Key {
    shorten(Key::concat(&[GENERATION_PREFIX, name]))
}

impl Namespace {
    /// `identity` tells its servers from those of other namespace routes.
    pub fn new(
        child: Rc<Node>,
        separator: Vec<u8>,
        cache_for: Duration,
        identity: u64,
    ) -> Result<Self, String> {
        let copies = Copies { store: KNOWN.clone()?, identity };
        let generations = Near { child: child.clone(), copies, ttl: cache_for, only_hot: false };
        Ok(Self { child, separator, generations })
    }

    /// The namespace with its separator, and the rest of the key.
    fn split<'a>(&self, key: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let at = memchr::memmem::rfind(key, &self.separator)?;
        (!key.starts_with(RECORD_PREFIX)).then(|| key.split_at(at + self.separator.len()))
    }

    /// A hit whose value is the generation, a miss, or a failure.
    async fn known(&self, key: &Key, context: &Context) -> Reply {
        // Asking for a token sends the read to the authority of a replicated route.
        let read = Request { wants_token: true, ..Request::new(Command::Get, key.clone()) };
        self.generations.recall(&read, context).await
    }

    /// The generation on the servers, which later reads go by too. It is never a miss.
    async fn current(&self, key: &Key, context: &Context) -> Reply {
        let read = Request::new(Command::Gets, key.clone());
        for _ in 0..4 {
            let (known, found) =
                join(self.known(key, context), self.child.call(&read, context)).await;
            if known.value != found.value {
                self.generations.forget(key, context).await;
            }
            if !found.is_miss() {
                return found;
            }
            let random: [u8; GENERATION_LEN / 4 * 3] = std::array::from_fn(|_| fastrand::u8(..));
            let fresh = Bytes::copy(BASE64_URL_SAFE_NO_PAD.encode(random).as_bytes());
            let add = Request::store(Command::Add, key.clone(), fresh.clone(), 0, 0);
            match self.generations.call(&add, context).await {
                added if added.is_ok() => return Reply::hit(fresh, 0),
                added if added.status != Status::NotStored => return added,
                _ => {}
            }
        }
        Reply::refused("the namespace's generation could not be stored", false)
    }

    async fn generation(&self, key: &Key, request: &Request, context: &Context) -> Reply {
        if request.is_read() {
            let known = self.known(key, context).await;
            // A lease below can only be taken on a key that has a name.
            if !(known.is_miss() && self.child.traits.leases) {
                return known;
            }
        }
        self.current(key, context).await
    }

    async fn drop_all(&self, key: Key, context: &Context) -> Reply {
        let reply = self.generations.call(&Request::new(Command::Delete, key), context).await;
        overlap::note_drop();
        reply
    }

    async fn serve(&self, request: &Request, context: &Context) -> Reply {
        let Some((name, rest)) = self.split(&request.key) else {
            return self.child.call(request, context).await;
        };
        if request.key.len() > MAX_KEY && !self.child.traits.takes_long_keys {
            return Reply::error(BAD_FORMAT);
        }
        let key = generation_key(name);
        if request.command == Command::Delete && rest == b"*" {
            return self.drop_all(key, context).await;
        }
        let generation = self.generation(&key, request, &context.aside()).await;
        match generation.status {
            Status::Ok => {
                let folded = Key::concat(&[name, generation.data(), &self.separator, rest]);
                self.child.call(&request.with_key(shorten(folded)), context).await
            }
            Status::Miss => Reply::miss(),
            _ => {
                // The item cannot be named, so only dropping the namespace is sure to remove it.
                if request.supersedes() {
                    self.drop_all(key, context).await;
                }
                Reply { sent: false, ..generation }
            }
        }
    }
}

impl Route for Namespace {
    fn describe(&self) -> String {
        let cache_for = humantime::format_duration(self.generations.ttl);
        format!("namespace separator=\"{}\" cache_for={cache_for}", printable(&self.separator))
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(self.serve(request, context))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let Some((name, _)) = self.split(&request.key) else {
            return self.child.explain(request, explanation);
        };
        explanation.remark("(the generation's path; the item's depends on it)");
        self.child.explain(&Request::new(Command::Gets, generation_key(name)), explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.drops_namespaces = true;
    }
}
