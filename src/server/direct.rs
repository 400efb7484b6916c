//! Writes a large value from an embedded store straight to the socket, to spare it a copy.
//!
//! The item's shard stays locked for one write that does not block. Whatever the socket does not
//! take at once is copied, so a slow client never holds the store.

use std::task::Context;

use super::pipeline::{Pipeline, Turn};
use super::socket::Socket;
use crate::buffer::{self, LARGE, Output};
use crate::clock::Time;
use crate::net::Stream;
use crate::protocol::{Renderer, Request};
use crate::store::Store;

/// Past this, a socket takes too little of the value for the lock to be worth holding.
const LARGEST: usize = 1 << 20;

/// If all that is in flight is a get of one large value, and no output waits, answers it.
#[inline]
pub fn offer(
    cx: &mut Context<'_>,
    socket: &mut Socket,
    pipeline: &mut Pipeline,
    turn: &mut Turn<'_>,
) {
    let Socket { stream: Some(stream), out, .. } = socket else { return };
    if out.is_empty() {
        let (before, now) = (out.written(), turn.now);
        pipeline.offer_lone_get(turn, |store, request| get(store, request, now, cx, stream, out));
        turn.totals.bytes_written.add(out.written() - before);
    }
}

/// Answers a classic get of one key. Returns false, having done nothing, unless it is a large hit.
fn get(
    store: &Store,
    request: &Request,
    now: Time,
    cx: &mut Context<'_>,
    stream: &mut Stream,
    out: &mut Output,
) -> bool {
    let mut entry = store.entry(&request.key, now.seconds());
    let Some(item) =
        entry.item().filter(|it| (LARGE..=LARGEST).contains(&it.len) && buffer::has_room(it.len))
    else {
        return false;
    };
    entry.bump();
    Renderer::value_line(out, request, item.flags, item.len, item.cas);
    out.put_through(cx, stream, || entry.value().chain([&b"\r\nEND\r\n"[..]]));
    true
}
