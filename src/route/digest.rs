//! `route.digest`: a key that a server would refuse becomes a readable prefix and a SHA-256
//! digest, for every command. Other keys pass unchanged.

use std::rc::Rc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest as _, Sha256};

use super::{
    Answer, Context, Explanation, Invalidation, Node, Plan, Route, Traits, Walk, unlabelled,
};
use crate::protocol::{Key, Request};

pub const MAX_LONG_KEY: usize = 8192;
/// A stored format: this, the marker and the encoding are version 1.
const READABLE: usize = 128;
const MARKER: &[u8] = b"#d1#";

pub struct Digest(pub Rc<Node>);

/// The key itself if a server would take it, and otherwise its digest.
pub(super) fn shorten(key: Key) -> Key {
    if key.fits() || key.is_empty() {
        return key;
    }
    let readable = key.iter().take(READABLE).map(|&byte| if byte > b' ' { byte } else { b'_' });
    let digest = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&key[..]));
    Key::concat(&[&readable.collect::<Vec<_>>(), MARKER, digest.as_bytes()])
}

impl Route for Digest {
    fn describe(&self) -> String {
        "digest".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.0])
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if request.key.fits() { self.0.plan(request, walk) } else { Plan::call(this) }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async {
            self.0.call(&request.with_key(shorten(request.key.clone())), context).await
        })
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async { self.0.invalidate(&shorten(key.clone()), how, context).await })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let shortened = request.with_key(shorten(request.key.clone()));
        if shortened.key != request.key {
            explanation.rename(&shortened.key);
        }
        self.0.explain(&shortened, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.takes_long_keys = true;
    }
}
