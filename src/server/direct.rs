//! Writes a large value from an embedded pool straight to the socket, to spare it a copy.
//!
//! The value is lent for one write that does not block. Whatever the socket does not take at once
//! is copied, so a slow client never holds the store.

use std::task::Context;

use super::pipeline::{Pipeline, Turn};
use super::socket::Socket;
use crate::buffer::{self, LARGE};
use crate::protocol::Renderer;

/// Past this, a socket takes too little of the value for the loan to be worth it.
const LARGEST: usize = 1 << 20;

/// If all that is in flight is a classic get of one large value, and no output waits, answers it.
#[inline]
pub fn offer(
    cx: &mut Context<'_>,
    socket: &mut Socket,
    pipeline: &mut Pipeline,
    turn: &mut Turn<'_>,
) {
    let Socket { stream: Some(stream), out, .. } = socket else { return };
    if !out.is_empty() {
        return;
    }
    let (before, now) = (out.written(), turn.now);
    pipeline.offer_lone_get(turn, |server, request| {
        let mut written = None;
        server.lend(&request.key, LARGE..=LARGEST, now, |hit| {
            let has_room = buffer::has_room(hit.len);
            if has_room {
                Renderer::value_line(out, request, hit.flags, hit.len, hit.cas);
                out.put_through(cx, stream, || hit.parts().chain([&b"\r\nEND\r\n"[..]]));
                written = Some(hit.len as u32);
            }
            has_room
        });
        written
    });
    turn.totals.bytes_written.add(out.written() - before);
}
