//! The background task that talks to one server on behalf of its health: it probes, flushes and
//! delivers the missed-write log when it is told to. Live traffic is never the probe.

use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{sleep_until, timeout};

use super::health::{BATCH, Event, Task};
use super::server::is_unanswered;
use super::{Health, Mailbox, Rejoin, Server};
use crate::buffer::Bytes;
use crate::clock::{Time, ceil_seconds};
use crate::protocol::{Cause, Command, Key, Request};

const PROBE_KEY: &[u8] = b"shuntly:probe";
/// A connection outlasts its work, so that a stream of missed writes is not a stream of connects.
const KEEP_OPEN: Duration = Duration::from_secs(1);
/// The longest that a pass over the log waits for the fleet's notices to be delivered first.
const CATCH_UP: Duration = Duration::from_secs(1);

/// Runs until the server has left every pool.
pub async fn keep(health: Weak<Health>) {
    let Some((work, host)) = health.upgrade().map(|it| (it.work.clone(), it.host.clone())) else {
        return;
    };
    let mut server: Option<Server> = None;
    while let Some(health) = health.upgrade() {
        let jitter = host.random().f64();
        match health.handle(Event::Idle { jitter }) {
            Some(Task::SleepUntil(time)) => {
                server.take_if(|_| !health.is_up());
                drop(health);
                sleep_until(host.clock.instant(time)).await;
            }
            Some(task) => visit(server.get_or_insert_with(|| reach(&health)), Some(task)).await,
            None => {
                drop(health);
                if server.is_none() {
                    work.notified().await;
                } else if timeout(KEEP_OPEN, work.notified()).await.is_err() {
                    server = None;
                }
            }
        }
    }
}

/// Visits the server now. Only a proxy that is stopping may cancel this, since the keeper waits
/// for its end.
pub async fn tend(health: &Arc<Health>) {
    visit(&reach(health), health.handle(Event::VisitNow)).await;
}

fn reach(health: &Arc<Health>) -> Server {
    Server::new(health.endpoint(), health.clone(), None, Default::default())
}

/// Does each task and reports how it went, until no further one is given.
async fn visit(server: &Server, mut next: Option<Task>) {
    let (health, host) = (&server.health, &server.health.host);
    while let Some(task) = next {
        let outcome = match task {
            Task::SleepUntil(_) => return,
            Task::Probe => probe(server).await.then_some(Event::Probed),
            Task::Flush(at) => flush(server, at).await.map(|emptied| Event::Flushed { emptied }),
            Task::Deliver => deliver(server).await.map(|took_all| Event::Delivered { took_all }),
            Task::TellStandIns(ids) => {
                let stand_ins = ids.into_iter().filter_map(|id| host.directory.find(id));
                stand_ins.for_each(|stand_in| stand_in.owe_flush(host.clock.now()));
                Some(Event::StandInsTold)
            }
        };
        next = health.handle(outcome.unwrap_or(Event::VisitFailed));
    }
}

/// Does real work, since a stalled server may still answer `version`. The item expires at once.
async fn probe(server: &Server) -> bool {
    let key = Key::new(PROBE_KEY);
    let write = Request::store(Command::Set, key.clone(), Bytes::copy(b"1"), 0, -1);
    // A full server may refuse the write, and a proxy may fail this one key. Both serve the rest.
    !is_unanswered(&server.exchange(&write).await)
        && !is_unanswered(&server.exchange(&Request::new(Command::Get, key)).await)
}

/// Returns whether the server is now empty, or `None` if it failed.
async fn flush(server: &Server, at: Time) -> Option<bool> {
    let health = &server.health;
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
    if reply.is_ok() && delay == 0 && health.policy().rejoin == Rejoin::Flush {
        health.host.refills.note_flushed(health.id);
    }
    Some(delay == 0)
}

/// One pass over the log. What is added meanwhile is owed, and so not served, until the next.
/// Returns whether the server took every delete, or `None` if it failed.
async fn deliver(server: &Server) -> Option<bool> {
    let (health, mut took_all, mut refused) = (&server.health, true, 0);
    health.start_pass();
    health.catch_up(CATCH_UP).await;
    while let Some(batch) = health.next_batch() {
        // A batch may have nothing to wait for, and other tasks share this thread.
        tokio::task::coop::consume_budget().await;
        // Requests that are woken for nothing would ask for another pass at once.
        if batch.is_empty() {
            continue;
        }
        let mailbox = Rc::new(Mailbox::default());
        for (number, delete) in (0..).zip(&batch) {
            let delete = Request::new(Command::Delete, Key::new(&delete.key));
            if let Some(reply) = server.send(&delete, &mailbox, number, health.host.clock.now()) {
                mailbox.post(number, reply);
            }
        }
        let (mut sound, mut failures) = (true, 0);
        for _ in 0..batch.len() {
            let (number, reply) = mailbox.next().await;
            // A server that cannot be sent the key cannot serve it either.
            if reply.is_failed() && reply.cause != Cause::Unsupported {
                (failures, sound) = (failures + 1, sound && !is_unanswered(&reply));
                health.refuse(&batch[number as usize]);
            } else {
                health.host.refills.note_settled(health.id, &batch[number as usize].key);
                health.settle(&batch[number as usize]);
            }
        }
        health.settled.notify_waiters();
        refused = if failures == batch.len() { refused + failures } else { 0 };
        took_all &= failures == 0;
        // A long log that is refused must not be sent whole at every try.
        if !sound || refused >= BATCH {
            return sound.then_some(false);
        }
    }
    Some(took_all)
}
