//! `route.chunk`: a big value is stored as pieces, and a manifest under the client's key.
//!
//! - Pieces have random, never reused names and are written before their manifest, so a reader
//!   gets one whole version or a miss.
//! - Flags, expiry and token are the manifest's, so `add`, `replace` and `cas` are decided on it.
//! - `touch` and `delete` reach the pieces too. `append` and `prepend` work on small values only.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use xxhash_rust::xxh3::xxh3_64;

use super::inspection::{Holds, Pieces};
use super::{Answer, Context, Explanation, Node, Plan, Route, Traits, Walk, unlabelled};
use crate::buffer::{self, Buf, Bytes, Claim};
use crate::clock::Time;
use crate::pool::peek::Sight;
use crate::protocol::{Cause, Command, Key, Reply, Request, Status, TOO_LARGE, Verb};

/// A stored format, with the layout in [`Manifest::encode`] and the names of the pieces.
const MAGIC: &[u8; 16] = b"\0\xffshuntly:c1\xff\0\r\n";
/// How much is on its way to or from the servers at once.
const WINDOW_BYTES: usize = 4 << 20;
/// How often a wait for buffer memory or a full connection looks again, and for how long.
const ROOM_RETRY: Duration = Duration::from_millis(5);
const ROOM_PATIENCE: Duration = Duration::from_secs(3);
pub const MIN_SIZE: usize = 1024;
pub const MAX_MAX: usize = 512 << 20;
/// How many versions a read tries before it gives up on a key that keeps being replaced.
const ATTEMPTS: usize = 4;
/// `shuntly inspect` looks for the first so many pieces.
const MOST_INSPECTED: usize = 256;
const CANNOT_JOIN: &str = "CLIENT_ERROR cannot append or prepend to a chunked value";

pub struct Chunk {
    pub child: Rc<Node>,
    pub size: usize,
    pub max: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct Manifest {
    id: u128,
    len: u32,
    size: u32,
    checksum: u64,
}

fn wants_value(request: &Request) -> bool {
    if request.meta.verb.is_some() { request.meta.has(b'v') } else { request.command.retrieves() }
}

fn window_bytes() -> usize {
    WINDOW_BYTES.min(buffer::limit() / 16)
}

/// Waits a moment for room, or refuses once the deadline has passed.
async fn pause(deadline: Time, lacking: Cause, context: &Context) -> Result<(), Reply> {
    if context.now() >= deadline {
        // A refusal, since a read that fails for memory is tried again at once.
        return Err(Reply::refused(lacking.message(), false));
    }
    tokio::time::sleep(ROOM_RETRY).await;
    Ok(())
}

impl Manifest {
    fn encode(&self) -> Bytes {
        let (len, size) = (self.len.to_be_bytes(), self.size.to_be_bytes());
        Bytes::concat(&[MAGIC, &self.id.to_be_bytes(), &len, &size, &self.checksum.to_be_bytes()])
    }

    fn of(reply: &Reply) -> Option<Self> {
        Self::decode(reply.data()).filter(|_| reply.is_ok())
    }

    fn decode(value: &[u8]) -> Option<Self> {
        let (id, rest) = value.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let (size, checksum) = rest.split_first_chunk()?;
        let (len, size) = (u32::from_be_bytes(*len), u32::from_be_bytes(*size));
        let checksum = u64::from_be_bytes(checksum.try_into().ok()?);
        let sane = size as usize >= MIN_SIZE && len as usize <= MAX_MAX;
        sane.then_some(Self { id: u128::from_be_bytes(*id), len, size, checksum })
    }

    /// Each piece's key and its place in the value, in groups to be sent together.
    fn windows(self) -> impl Iterator<Item = Vec<(Key, std::ops::Range<usize>)>> {
        let (len, size) = (self.len as usize, self.size as usize);
        let mut pieces = (0..len.div_ceil(size)).map(move |index| {
            let key = Key::new(format!("shuntly:c1:{:032x}:{index}", self.id).as_bytes());
            (key, index * size..len.min((index + 1) * size))
        });
        std::iter::from_fn(move || {
            let window = if buffer::is_short() { 1 } else { (window_bytes() / size).clamp(1, 64) };
            Some(Vec::from_iter(pieces.by_ref().take(window))).filter(|it| !it.is_empty())
        })
    }
}

impl Chunk {
    async fn head(&self, key: &Key, context: &Context) -> Reply {
        self.child.call(&Request::new(Command::Gets, key.clone()), &context.aside()).await
    }

    /// Sends a command that is to act only on the item with its token. A server that cannot be told
    /// that gets the command as it is.
    async fn under_token(&self, request: &Request, context: &Context) -> Reply {
        let is_classic = request.meta.verb.is_none();
        self.child
            .call(&Request { is_optional: is_classic, ..request.clone() }.asking(b"C"), context)
            .await
    }

    /// Every command on a piece is repeatable, so a lack of room in the proxy only delays it.
    async fn piece(&self, request: &Request, context: &Context) -> Reply {
        let deadline = context.now() + ROOM_PATIENCE;
        loop {
            // A journey of its own, as small pieces outnumber what one may call.
            let own = context.detached().aside();
            let reply = own.journey.unmask(self.child.call(request, &own).await);
            if !(reply.is_failed() && matches!(reply.cause, Cause::Memory | Cause::Busy)) {
                return reply;
            } else if let Err(refusal) = pause(deadline, reply.cause, context).await {
                return refusal;
            }
        }
    }

    /// Sends one command per piece. Returns the first reply that is not a success.
    async fn for_pieces(
        &self,
        manifest: Manifest,
        context: &Context,
        command: impl Fn(Key, std::ops::Range<usize>) -> Request,
        mut each: impl FnMut(&Reply),
    ) -> Result<(), Reply> {
        for window in manifest.windows() {
            let requests =
                Vec::from_iter(window.into_iter().map(|(key, range)| command(key, range)));
            for (request, reply) in requests
                .iter()
                .zip(join_all(requests.iter().map(|it| self.piece(it, context))).await)
            {
                if !reply.is_ok() && request.command != Command::Delete {
                    return Err(reply);
                }
                each(&reply);
            }
        }
        Ok(())
    }

    async fn discard(&self, manifest: Option<Manifest>, context: &Context) {
        if let Some(manifest) = manifest {
            let delete = |key, _| Request::new(Command::Delete, key);
            let _ = self.for_pieces(manifest, context, delete, |_| ()).await;
        }
    }

    /// With a `claim`, a lack of room is left for the client to wait out, which holds no call open.
    async fn assemble(
        &self,
        manifest: Manifest,
        claim: Option<Claim>,
        context: &Context,
    ) -> Result<Bytes, Reply> {
        let len = manifest.len as usize;
        if len > self.max {
            return Err(Reply::error(TOO_LARGE));
        }
        let deadline = context.now() + ROOM_PATIENCE;
        let waited = || Duration::from_micros(context.now().micros_since(context.journey.started));
        while !claim.unwrap_or_else(|| Claim::Next(waited())).fits_value(len) {
            if claim.is_some() {
                context.journey.note_lack(len);
                return Err(Reply::no_room_for(len));
            }
            pause(deadline, Cause::Memory, context).await?;
        }
        let mut value = Buf::with_capacity(len);
        let append =
            |piece: &Reply| value.put(&piece.data()[..piece.data().len().min(len - value.len())]);
        self.for_pieces(manifest, context, |key, _| Request::new(Command::Get, key), append)
            .await?;
        if xxh3_64(&value) == manifest.checksum { Ok(value.freeze()) } else { Err(Reply::miss()) }
    }

    /// Reads and touches.
    async fn read(&self, request: &Request, context: &Context) -> Reply {
        let wants_value = wants_value(request);
        let for_head = match request.command {
            _ if request.meta.verb.is_some() => request.clone().asking(b"v"),
            Command::Touch => Request { command: Command::Gat, ..request.clone() }.unless_lacking(),
            _ => request.clone(),
        };
        let (aside, mut replaced) = (context.aside().feeding(context), false);
        for _ in 0..ATTEMPTS {
            // A near copy below may be out of date, and a mere check must not take a lease.
            let own = replaced || (request.is_read() && !wants_value);
            let head = self.child.call(&for_head, if own { &aside } else { context }).await;
            let Some(manifest) = Manifest::of(&head) else { return head };
            let journey = &context.journey;
            let claim = journey.claim.get().filter(|_| !head.won && !journey.is_final.get());
            let mut whole = match wants_value {
                true => self.assemble(manifest, claim, context).await.map(Some),
                false => Ok(None),
            };
            if whole.is_ok() && request.command.touches() {
                let touch =
                    |key, _| Request { ttl: request.ttl, ..Request::new(Command::Touch, key) };
                whole = self.for_pieces(manifest, context, touch, |_| ()).await.and(whole);
            }
            match whole {
                Ok(value) => return Reply { value, size: Some(manifest.len), ..head },
                // A writer may have replaced it meanwhile, and a lease below must see the miss.
                Err(reply) if reply.is_miss() && request.is_repeatable() => {
                    replaced = self.forget(&request.key, manifest, context).await
                }
                Err(reply) => return reply,
            }
        }
        Reply::miss()
    }

    /// Removes a manifest that has lost a piece, or `add` would fail on a key that reads as absent.
    /// Returns whether another value had taken its place.
    async fn forget(&self, key: &Key, manifest: Manifest, context: &Context) -> bool {
        let head = self.head(key, context).await;
        let is_there = Manifest::of(&head) == Some(manifest);
        if is_there {
            let delete = Request { cas: head.cas, ..Request::new(Command::Delete, key.clone()) };
            self.under_token(&delete, &context.aside()).await;
            self.discard(Some(manifest), context).await;
        }
        head.is_ok() && !is_there
    }

    async fn store(&self, request: &Request, context: &Context) -> Reply {
        let value = &request.value;
        let (id, len, size) =
            (context.host().random().u128(..), value.len() as u32, self.size as u32);
        let manifest = Manifest { id, len, size, checksum: xxh3_64(value) };
        let piece =
            |key, range| Request::store(Command::Set, key, value.slice(range), 0, request.ttl);
        let pieces = match value.len() > self.max {
            true => Err(Reply::error(TOO_LARGE)),
            false => self.for_pieces(manifest, context, piece, |_| ()).await,
        };
        if let Err(failure) = pieces {
            if request.command == Command::Set {
                self.child.call(&Request::new(Command::Delete, request.key.clone()), context).await;
            }
            self.discard(Some(manifest).filter(|_| value.len() <= self.max), context).await;
            return match (failure.status, request.command) {
                // From `route.miss`. No client expects that of a `cas`.
                (Status::NotStored, Command::Cas) => Reply::miss(),
                _ => Reply { sent: false, ..failure },
            };
        }
        let replaced = Manifest::of(&self.head(&request.key, context).await);
        let reply = self
            .child
            .call(&Request { value: manifest.encode(), ..request.clone() }, context)
            .await;
        if !reply.is_failed() {
            self.discard(if reply.is_ok() { replaced } else { Some(manifest) }, context).await;
        }
        reply
    }

    /// Appends or prepends under the token of a value that was seen not to be a manifest.
    async fn join(&self, request: &Request, context: &Context) -> Reply {
        for _ in 0..64 {
            let head = self.head(&request.key, context).await;
            if Manifest::of(&head).is_some() || self.must_chunk(&request.value) {
                return Reply::error(CANNOT_JOIN);
            } else if head.is_miss() && !request.meta.has(b'N') {
                return Reply::new(Status::NotStored);
            } else if head.is_failed() {
                return Reply { sent: false, ..head };
            } else if request.cas != 0 || !head.is_ok() {
                return self.child.call(request, context).await;
            }
            match self.under_token(&Request { cas: head.cas, ..request.clone() }, context).await {
                reply if reply.status == Status::Exists => {}
                reply => return reply,
            }
        }
        Reply::refused("the value kept changing", false)
    }

    async fn delete(&self, request: &Request, context: &Context) -> Reply {
        let removed = Manifest::of(&self.head(&request.key, context).await);
        let reply = self.child.call(request, context).await;
        self.discard(removed.filter(|_| reply.is_ok()), context).await;
        reply
    }

    fn inspect_pieces(&self, manifest: Manifest, explanation: &mut Explanation) -> Pieces {
        let sites = manifest.windows().flatten().take(MOST_INSPECTED).map(|(key, _)| {
            let get = Request::new(Command::Get, key);
            explanation.aside(Holds::Piece, |it| self.child.explain(&get, it))
        });
        let count = manifest.len.div_ceil(manifest.size) as usize;
        let mut pieces = Pieces { count, ..Pieces::default() };
        for sites in Vec::from_iter(sites) {
            match explanation.read(sites) {
                Some(Sight::Found(_)) => pieces.found += 1,
                Some(_) => pieces.missing += 1,
                None => {}
            }
        }
        pieces
    }

    /// A small value that looks like a manifest is chunked too, so that none is ever mistaken.
    fn must_chunk(&self, value: &[u8]) -> bool {
        value.len() > self.size || value.starts_with(MAGIC)
    }
}

impl Route for Chunk {
    fn describe(&self) -> String {
        format!("chunk size={} max={}", self.size, self.max)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.child])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        use Command::*;
        match request.command {
            Get | Gets if request.is_read() && wants_value(request) => {
                self.child.plan(request, walk).checked_by(this, walk)
            }
            Set | Add | Replace | Cas | Incr | Decr if !self.must_chunk(&request.value) => {
                self.child.plan(request, walk).under(this)
            }
            _ => Plan::call(this),
        }
    }

    fn accepts(&self, reply: &Reply) -> bool {
        Manifest::of(reply).is_none()
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        match request.command {
            _ if request.meta.verb == Some(Verb::Debug) => {
                Box::pin(self.child.call(request, context))
            }
            Command::Append | Command::Prepend => Box::pin(self.join(request, context)),
            Command::Delete if !request.meta.has(b'I') => Box::pin(self.delete(request, context)),
            it if it.retrieves() || it.touches() => Box::pin(self.read(request, context)),
            _ if self.must_chunk(&request.value) => Box::pin(self.store(request, context)),
            _ => Box::pin(self.child.call(request, context)),
        }
    }

    /// An inspection shows the value that a manifest stands for.
    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        for site in explanation.sites_of(|it| self.child.explain(request, it)) {
            let record = explanation.inspection.as_mut().and_then(|it| it.record(site));
            if let Some(manifest) = record.and_then(Manifest::decode) {
                let pieces = self.inspect_pieces(manifest, explanation);
                if let Some(inspection) = &mut explanation.inspection {
                    inspection.join(site, manifest.len as usize, manifest.checksum, pieces);
                }
            }
        }
    }

    fn traits(&self, traits: &mut Traits) {
        traits.max_value = self.max;
    }
}
