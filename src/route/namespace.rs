//! `route.namespace`: a generation stored on the servers is folded into every key of a namespace.
//!
//! - `delete name:*` deletes the generation. The next write adds a new, random one, so a dropped
//!   or evicted generation never returns.
//! - Without a generation a namespace is empty, and only a command that can create an item adds one.
//! - Keys without the separator pass unchanged.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::digest::shorten;
use super::fixed::Miss;
use super::near::{Copies, Near};
use super::{Answer, Context, Explanation, Node, Route, Traits, unlabelled};
use crate::buffer::Bytes;
use crate::logging::printable;
use crate::protocol::{BAD_FORMAT, Command, Key, MAX_KEY, Reply, Request, Status};
use crate::store::{Settings, Store};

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
        Some(key.split_at(memchr::memmem::rfind(key, &self.separator)? + self.separator.len()))
    }

    /// A hit whose value is the generation, a miss, or a failure.
    async fn generation(&self, key: &Key, create: bool, context: &Context) -> Reply {
        // Asking for a token sends the read to the authority of a replicated route.
        let read = Request { wants_token: true, ..Request::new(Command::Get, key.clone()) };
        for _ in 0..4 {
            let found = self.generations.call(&read, context).await;
            if !found.is_miss() || !create {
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

    async fn serve(&self, request: &Request, context: &Context) -> Reply {
        let Some((name, rest)) = self.split(&request.key) else {
            return self.child.call(request, context).await;
        };
        if request.key.len() > MAX_KEY && !self.child.traits.takes_long_keys {
            return Reply::error(BAD_FORMAT);
        }
        let generation_key = shorten(Key::concat(&[GENERATION_PREFIX, name]));
        let drop = Request::new(Command::Delete, generation_key.clone());
        if request.command == Command::Delete && rest == b"*" {
            return self.generations.call(&drop, context).await;
        }
        let creates =
            matches!(request.command, Command::Set | Command::Add) || request.meta.has(b'N');
        let generation = self.generation(&generation_key, creates, &context.aside()).await;
        match generation.status {
            Status::Ok => {
                let folded = Key::concat(&[name, generation.data(), &self.separator, rest]);
                self.child.call(&request.with_key(shorten(folded)), context).await
            }
            Status::Miss => Miss.call(request, context).await,
            _ => {
                // The item cannot be named, so only dropping the namespace is sure to remove it.
                if request.supersedes() {
                    self.generations.call(&drop, context).await;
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
        let generation_key = shorten(Key::concat(&[GENERATION_PREFIX, name]));
        self.child.explain(&Request::new(Command::Gets, generation_key), explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.drops_namespaces = true;
    }
}
