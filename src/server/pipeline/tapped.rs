//! Describes finished requests to the tap.

use std::rc::Rc;

use super::Turn;
use super::slots::Slot;
use crate::meter::Outcome;
use crate::meter::tap::{Finished, Tap};
use crate::pool::Server;
use crate::protocol::Reply;

#[inline(never)]
pub(super) fn pass(
    tap: &Tap,
    slot: &Slot,
    reply: &Reply,
    outcome: Outcome,
    server: Option<&Rc<Server>>,
    turn: &Turn<'_>,
) {
    // It was passed when it was refused, while its size was known.
    if slot.form.is_too_large() {
        return;
    }
    let (request, micros) = (&slot.request, turn.now.micros_since(slot.started));
    let size = match outcome {
        Outcome::Hit => reply.size.map_or(reply.len(), |size| size as usize),
        _ => request.value.len(),
    };
    tap.pass(size, outcome, micros, || Finished {
        at: turn.now,
        client: turn.origin.peer,
        listener: &turn.origin.listener,
        command: slot.form.refused().unwrap_or(request.command),
        key: &request.key,
        size,
        route: slot.meter.as_deref().unwrap_or(&turn.tree.meter).route(),
        server: server.map(|server| &*server.health.address),
        outcome,
        cause: reply.is_failed().then(|| reply.cause.message()),
        micros,
    });
}
