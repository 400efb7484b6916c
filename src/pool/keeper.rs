//! The background task that looks after one server: it probes it after a failure, delivers its
//! missed-write log, and puts it back in service. Live traffic is never the probe.

use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::server::is_unanswered;
use super::{Health, Location, Mailbox, Server};
use crate::buffer::Bytes;
use crate::clock::{Time, ceil_seconds};
use crate::protocol::{Cause, Command, Key, Request};

const PROBE_KEY: &[u8] = b"shuntly:probe";
/// The wait between probes doubles up to this multiple of `probe_interval`.
const MOST_BACKOFF: u32 = 8;
const BATCH: usize = 256;

/// Runs until the server has left every pool.
pub async fn keep(health: Weak<Health>) {
    let Some((work, host)) = health.upgrade().map(|it| (it.work.clone(), it.host.clone())) else {
        return;
    };
    let (mut backoff, mut rejoined) = (1, Time::default());
    // Kept while work keeps coming, so that a stream of missed writes is not a stream of connects.
    let mut server: Option<Server> = None;
    loop {
        let Some((down, interval)) = (health.upgrade())
            .map(|health| health.update(|state| (state.down, state.policy.probe_interval)))
        else {
            return;
        };
        if down {
            server = None;
            // A server that fails again soon after it returned is kept out for longer.
            if host.clock.now() > rejoined + interval * MOST_BACKOFF {
                backoff = 1;
            }
            let jitter = 0.8 + 0.2 * host.random().f64();
            tokio::time::sleep((interval * backoff).mul_f64(jitter)).await;
            backoff = MOST_BACKOFF.min(backoff * 2);
        } else if server.is_none() {
            work.notified().await;
        } else if tokio::time::timeout(Duration::from_secs(1), work.notified()).await.is_err() {
            server = None;
            continue;
        }
        let Some(health) = health.upgrade() else { return };
        if down || health.is_up() {
            let server = server.get_or_insert_with(|| reach(&health));
            if !tend_through(server, &health).await && health.is_up() {
                // Refusals that are not failures of the connection must not make this spin.
                tokio::time::sleep(interval / 10).await;
                work.notify_one();
            }
        }
        if down {
            rejoined = host.clock.now();
        }
    }
}

/// Probes the server if it needs it, and delivers what it is owed. Returns whether all went well.
pub async fn tend(health: &Arc<Health>) -> bool {
    tend_through(&reach(health), health).await
}

fn reach(health: &Arc<Health>) -> Server {
    Server::new(health.update(|state| state.policy.endpoint.clone()), health.clone(), None)
}

async fn tend_through(server: &Server, health: &Health) -> bool {
    let down = !health.is_up();
    if (down || health.is_suspect()) && !probe(server).await {
        return false;
    }
    let Some(emptied) = flush(server, health).await else { return false };
    let Some(is_settled) = settle(server, health).await else { return false };
    if down {
        health.mark_up(emptied);
    }
    is_settled
}

/// Does real work, since a stalled server may still answer `version`. The item expires at once.
async fn probe(server: &Server) -> bool {
    let key = Key::new(PROBE_KEY);
    let write = Request::store(Command::Set, key.clone(), Bytes::copy(b"1"), 0, -1);
    // A full server may refuse the write, and a proxy may fail this one key. Both serve the rest.
    !is_unanswered(&server.exchange(&write).await)
        && !is_unanswered(&server.exchange(&Request::new(Command::Get, key)).await)
}

/// Delivers the flush that is owed, if any. Returns whether the server is now empty, or `None`
/// if it failed.
async fn flush(server: &Server, health: &Health) -> Option<bool> {
    // Taken first, so that a flush which becomes owed while this one runs is not lost.
    let Some(at) = health.update(|state| state.flush_owed.take()) else { return Some(false) };
    let delay = ceil_seconds(Duration::from_micros(at.micros_since(health.host.clock.now())));
    let reply = server.exchange_flush(delay).await;
    if is_unanswered(&reply) {
        health.owe_flush(at);
        return None;
    }
    if !reply.is_ok() {
        tracing::warn!(
            server = health.address,
            "flush_all was refused; stale values may be served"
        );
    }
    Some(delay == 0)
}

/// One pass over the log. What is added meanwhile is owed, and so not served, until the next.
/// Returns whether the server took every delete, or `None` if it failed.
async fn settle(server: &Server, health: &Health) -> Option<bool> {
    let mut took_all = true;
    health.update(|state| state.log.start_pass());
    loop {
        let batch = health.update(|state| state.next_batch(BATCH));
        if batch.is_empty() {
            return Some(took_all);
        }
        let mailbox = Rc::new(Mailbox::default());
        for (number, (key, _)) in (0..).zip(&batch) {
            let delete = Request::new(Command::Delete, Key::new(key));
            if let Some(reply) = server.send(&delete, &mailbox, number, health.host.clock.now()) {
                mailbox.post(number, reply);
            }
        }
        let (mut sound, mut failures) = (true, 0);
        for _ in 0..batch.len() {
            let (number, reply) = mailbox.next().await;
            let (key, version) = &batch[number as usize];
            // A server that cannot be sent the key cannot serve it either.
            if reply.is_failed() && reply.cause != Cause::Unsupported {
                (failures, sound) = (failures + 1, sound && !is_unanswered(&reply));
                continue;
            }
            // The stand-ins come to owe the key before this server may take a newer write.
            Location::release(health.update(|state| state.log.take_holders(key)));
            health.update(|state| state.log.settle(key, *version));
        }
        health.settled.notify_waiters();
        took_all &= failures == 0;
        // A long log that is refused must not be sent whole at every try.
        if !sound || failures == BATCH {
            return sound.then_some(false);
        }
    }
}
