//! A write that its client need not wait for, since other copies have taken it.
//!
//! If it is on its way by then, it goes on as a *late* write: its key is withheld here and posted
//! for the fleet, as if the server had missed it. Unlike a missed write it is not deleted afterwards,
//! provided that the server takes it. Nothing is ever left to be sent later, which could reorder it.

use std::rc::Rc;

use super::fleet::{Posting, Receipt};
use super::health::{LateId, Standing};
use super::server::Outgoing;
use super::{Mailbox, Server};
use crate::clock::Time;
use crate::protocol::{Cause, Command, Key, Reply, Request};

/// Late writes count towards `missed_writes`. Under a lower limit than this they would overflow
/// it, and could have a sound server flushed, so every write is waited for.
const LEAST_ROOM: usize = 1000;

pub enum Written {
    Answered(Reply),
    Late(LateWrite),
}

/// Dropping it ends it. The server then owes the key, unless it has been [kept](Self::keep).
pub struct LateWrite {
    server: Rc<Server>,
    key: Key,
    id: LateId,
    mailbox: Rc<Mailbox>,
    posting: Posting,
    is_kept: bool,
}

impl Server {
    /// Like [`Self::call`] for a `set`, `touch` or `delete`, but waits only until it is `excused`.
    pub async fn write_until(
        self: &Rc<Self>,
        request: &Request,
        since: Option<Time>,
        excused: impl Future<Output = ()>,
    ) -> Written {
        let (health, key, outgoing) = (&self.health, &request.key, Outgoing::default());
        if self.is_local() {
            return Written::Answered(self.call(request, since).await);
        }
        let has_room = || health.policy().missed_writes >= LEAST_ROOM;
        let is_excused = async {
            excused.await;
            has_room()
        };
        // It is sure to be late, so the post need not wait for the other copies.
        let early =
            (health.is_slow() && health.is_up() && has_room()).then(|| health.share_late(key));
        early.as_ref().inspect(|posting| health.host.fleet.post(posting.receipt));
        let answer = tokio::select! {
            biased;
            reply = self.call_by(&outgoing, request, since) => Some(reply),
            true = is_excused => self.send_now(&outgoing, request),
        };
        let (None, Some(wire)) = (&answer, outgoing.wire.get()) else {
            // One that has failed is posted as missed.
            early.into_iter().for_each(|mut posting| posting.withdraw());
            return Written::Answered(answer.unwrap_or_default());
        };
        Written::Late(LateWrite {
            server: self.clone(),
            key: key.clone(),
            id: health.begin_late(key.hash(), wire),
            mailbox: outgoing.mailbox,
            posting: early.unwrap_or_else(|| health.share_late(key)),
            is_kept: false,
        })
    }

    /// Sends a write that was still waiting, or returns why not. It needs no clearance, since its
    /// reply is not used and a delivery can only remove it.
    fn send_now(&self, outgoing: &Outgoing, request: &Request) -> Option<Reply> {
        if outgoing.wire.get().is_some() {
            return None;
        }
        let may_go = match self.health.standing(&request.key) {
            Standing::Clear => true,
            Standing::Late => self.keeps_order(&request.key),
            Standing::Owed | Standing::Unavailable => false,
        };
        match may_go && !self.is_pausing(&request.key) {
            true => self.send_by(outgoing, request),
            false => Some(Reply::failed(Cause::Down, false)),
        }
    }
}

impl LateWrite {
    /// To be waited for before the client's reply leaves.
    pub fn receipt(&self) -> Receipt {
        self.posting.receipt
    }

    pub async fn reply(&mut self) -> Reply {
        let (_, reply) = self.mailbox.next().await;
        if reply.is_ok() || reply.is_miss() {
            self.posting.withdraw();
            self.server.health.note_late_answer(self.id);
        }
        reply
    }

    /// What the server has under the key now.
    pub async fn read_back(&self) -> Reply {
        self.server.exchange(&Request::new(Command::Get, self.key.clone())).await
    }

    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for LateWrite {
    fn drop(&mut self) {
        let health = &self.server.health;
        if !self.is_kept {
            // Anew, since a delivery may have come before the write.
            health.host.fleet.post(health.share_missed(&self.key, &[]));
        }
        health.end_late(self.id);
    }
}
