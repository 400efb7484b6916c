//! How many requests a client may have in flight just now, for the sake of the others.
//!
//! It is asked only while the worker's heavy [lane](crate::turns) is spent, or the client's values
//! may be large and so need the [allowance](super::allowance). A lone request always starts.

use std::task::Waker;

use super::allowance::Size;
use super::pipeline::{FEW, FIRST_WINDOW, Pipeline, Turn};
use super::worker::Worker;

#[inline]
pub fn is_needed(pipeline: &Pipeline, turn: &Turn<'_>) -> bool {
    *turn.window < turn.tree.generation.config.limits.client_requests
        || turn.tree.worker.turns.heavy.is_spent()
        || pipeline.loan.is_open()
}

/// How many requests the client is trusted with. Its window has grown by one with each small reply.
fn trusted(turn: &Turn<'_>) -> usize {
    match *turn.window < turn.tree.generation.config.limits.client_requests {
        true => turn.window.saturating_sub(FIRST_WINDOW),
        false => usize::MAX,
    }
}

/// What to expect of so many requests at once. A window shrinks to fit the values that come.
pub fn size(requests: usize, turn: &Turn<'_>) -> Size {
    match *turn.window {
        _ if requests.max(1) <= trusted(turn) => Size::Small,
        FIRST_WINDOW.. => Size::Unknown,
        window => Size::About(turn.most_bytes() / window),
    }
}

/// The bound for a client that wants to start about `more`. With 0, its task is woken in its turn.
pub fn allowed(
    worker: &Worker,
    pipeline: &Pipeline,
    more: usize,
    turn: &Turn<'_>,
    task: &Waker,
) -> usize {
    let (heavy, client) = (&turn.tree.worker.turns.heavy, turn.origin.client);
    let wanted = pipeline.len() + more;
    if wanted <= 1 && !pipeline.has_dropped() {
        return 1;
    } else if heavy.is_spent() && wanted > FEW {
        heavy.join(client, task);
        return 0;
    }
    let allowed = match size(wanted, turn) {
        Size::Small => trusted(turn),
        size => match worker.allowance.ask(client, size, task) {
            0 => return 0,
            lent => pipeline.len() + lent,
        },
    };
    if heavy.is_spent() { allowed.min(FEW) } else { allowed }
}
