//! Hedged reads: a plain read that its copy is late with goes to the next copy too, once.
//!
//! The first hit wins. A miss of the second copy never does, since the first may have the item.
//! On the plain path, `pool::Lookout` says when; a read that is called has a timer of its own.

use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::task::spawn_local;

use super::failover::first_answer;
use super::{Context, Node};
use crate::meter::Event;
use crate::pool::Hedge;
use crate::protocol::{Reply, Request};

/// What can be expected of the server that a route would read a key from.
#[derive(Clone, Copy, Default)]
pub struct Outlook {
    /// The server is slow, or a late write to the key is under way there.
    pub is_slow: bool,
    /// When a read from it is overdue. Never, if it is no remote server.
    pub overdue: Option<Duration>,
}

/// The delay before a hedge, given that of `"auto"`.
#[inline]
pub(super) fn delay(hedge: Hedge, auto: impl FnOnce() -> Option<Duration>) -> Option<Duration> {
    match hedge {
        Hedge::Auto => auto(),
        Hedge::Off => None,
        Hedge::After(delay) => Some(delay),
    }
}

/// Like [`first_answer`], but the second copy does not wait for the first to fail.
pub(super) async fn read(
    hedge: Hedge,
    copies: &[&Rc<Node>],
    request: &Request,
    context: &Context,
) -> (usize, Reply) {
    let (journey, lookout) = (&context.journey, &context.journey.worker.lookout);
    let is_overdue = async {
        // The innermost route gets here first, whose copies are the nearest.
        if journey.is_overdue.take() {
            return true;
        }
        lookout.earn();
        let auto = || copies[0].route.outlook(request, &journey.origin).overdue;
        let Some(delay) = delay(hedge, auto) else { return false };
        tokio::time::sleep(delay).await;
        lookout.spend()
    };
    let is_worth_it =
        async { is_overdue.await && !copies[1].route.outlook(request, &journey.origin).is_slow };
    let mut first = ask(copies[0], request, context);
    let (index, reply) = tokio::select! {
        biased;
        reply = &mut first => (0, reply),
        true = is_worth_it => {
            context.count(Event::Hedge);
            race(first, ask(copies[1], request, context), request, context).await
        }
    };
    if !reply.is_failed() || index + 1 == copies.len() {
        return (index, reply);
    }
    context.count(Event::Failover);
    let (further, last) = first_answer(copies[index + 1..].iter().copied(), request, context).await;
    (index + 1 + further, Reply { sent: last.sent || (reply.sent && last.is_failed()), ..last })
}

type Asking = Pin<Box<dyn Future<Output = Reply>>>;

/// It owns all that it needs, so that it can run to its end after it has lost.
fn ask(copy: &Rc<Node>, request: &Request, context: &Context) -> Asking {
    let (copy, request, context) = (copy.clone(), request.clone(), context.clone());
    Box::pin(async move { copy.call(&request, &context).await })
}

async fn race(
    first: Asking,
    second: Asking,
    request: &Request,
    context: &Context,
) -> (usize, Reply) {
    // Any `mg` can take the right to recompute a stale item, which must not be lost with the loser.
    let may_lack_right =
        |it: &Reply| it.already_won || (it.is_miss() && request.meta.verb.is_some());
    let leave = |loser| {
        context.journey.is_decided.set(true);
        spawn_local(loser);
    };
    let (first, second) = match select(first, second).await {
        Either::Left((reply, second)) if !reply.is_failed() && !may_lack_right(&reply) => {
            leave(second);
            return (0, reply);
        }
        Either::Right((hit, first)) if hit.is_ok() && !hit.is_leased() => {
            context.count(Event::HedgeWon);
            leave(first);
            return (1, hit);
        }
        Either::Left((reply, second)) => (reply, second.await),
        Either::Right((reply, first)) => (first.await, reply),
    };
    match first.is_failed() || (second.won && may_lack_right(&first)) {
        true => (1, Reply { sent: second.sent || (first.sent && second.is_failed()), ..second }),
        false => (0, first),
    }
}
