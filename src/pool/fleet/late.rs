//! Late writes on the witnesses. They are posted like missed ones, in segments of their own, which
//! are emptied again if the server takes them all.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::format::Segment;
use super::post::{Posted, post};
use super::witness::Witness;
use super::{Lapse, Receipt};
use crate::pool::{Health, ServerId};

/// One server's late writes in one batch.
pub(super) struct Group {
    segments: Vec<Segment>,
    /// Each write holds a sender, and sends only if the server has not taken it.
    sender: mpsc::Sender<()>,
    missed: mpsc::Receiver<()>,
}

pub(super) type Groups = BTreeMap<ServerId, Group>;

impl Default for Group {
    fn default() -> Self {
        let (sender, missed) = mpsc::channel(1);
        Self { segments: Vec::new(), sender, missed }
    }
}

/// One late write's place on the witnesses. Unless it is withdrawn, the write will be deleted.
#[derive(Default)]
pub struct Posting {
    pub receipt: Receipt,
    group: Option<mpsc::Sender<()>>,
}

impl Posting {
    pub fn withdraw(&mut self) {
        self.group = None;
    }
}

impl Drop for Posting {
    fn drop(&mut self) {
        self.group.take().inspect(|group| _ = group.try_send(()));
    }
}

impl Health {
    pub(in crate::pool) fn share_late(&self, key: &[u8]) -> Posting {
        let mut sender = None;
        let receipt = self.share_by(|inbox| {
            let group = inbox.late.entry(self.id).or_default();
            sender = Some(group.sender.clone());
            self.host.fleet.add_to(&mut group.segments, |segment| segment.add_write(key))
        });
        Posting { receipt, group: sender }
    }
}

impl Group {
    /// A post that fails is not tried again: the writes soon land, or are posted as missed.
    pub async fn post(self, witnesses: &[Rc<Witness>], health: &Arc<Health>) {
        let Self { segments, sender, mut missed } = self;
        drop(sender);
        let places = Places::default();
        if !places.post(witnesses, health, segments).await {
            health.lapse(Lapse::Unposted);
        }
        spawn_local(async move {
            if missed.recv().await.is_none() {
                places.withdraw().await;
            }
        });
    }
}

/// Where segments lie that may have to be withdrawn.
#[derive(Default)]
pub(super) struct Places(Rc<RefCell<Vec<Posted>>>);

impl Places {
    pub async fn post(
        &self,
        witnesses: &[Rc<Witness>],
        health: &Arc<Health>,
        segments: Vec<Segment>,
    ) -> bool {
        let places = self.0.clone();
        post(witnesses, health, segments.into(), move |posted| places.borrow_mut().push(posted))
            .await
    }

    pub async fn withdraw(self) {
        let withdrawals = self.0.take().into_iter().map(async |posted| {
            if let Posted::At(witness, key) = posted {
                witness.withdraw(key).await;
            }
        });
        join_all(withdrawals).await;
    }
}
