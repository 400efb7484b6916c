//! The work of the one proxy that has a pool's lock: it copies from one source after another.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Term;
use super::copier::{Copier, LEAST_SIZE, Setback, UNSIZED_AT_ONCE};
use super::patrol::LONGEST_WAIT;
use super::subject::{Subject, homes, is_home};
use crate::buffer;
use crate::logging::limited;
use crate::pool::refill::{Record, Records, Refusal, Slice};
use crate::pool::{Member, ServerId};
use crate::protocol::Key;
use crate::units::MIB;

/// The lock is renewed and the progress is written this often.
const BEAT: Duration = Duration::from_millis(500);
const MOST_KEYS: usize = 256;
const MOST_BYTES: usize = MIB;
/// At a low rate batches are smaller, so that there are at least so many in a second.
const LEAST_BATCHES: usize = 20;
/// How often transfers are tried again that a write or a failure got in the way of.
const RETRIES: usize = 3;

pub struct Job {
    pub subject: Rc<Subject>,
    /// On the first witness that is up.
    pub lock: Records,
    /// Each with its record, as the patrol found it.
    pub targets: BTreeMap<ServerId, Record>,
}

/// How far the job has come.
struct Tally {
    began: Instant,
    /// How many sources it has, and how many it is through with.
    sources: usize,
    done: Cell<usize>,
    /// The one that it is at, and the share of its keys that it has copied.
    current: Cell<Option<(ServerId, f64)>>,
    copied: Rc<RefCell<BTreeMap<ServerId, u64>>>,
    /// One change of the records at a time, or they would spoil each other's tokens.
    writing: tokio::sync::Mutex<()>,
}

impl Job {
    pub async fn run(&self, term: &Term) {
        let owner = term.refiller.owner;
        if !self.lock.lock(owner).await {
            return;
        }
        let ids = self.targets.iter().map(|(server, record)| (*server, record.id)).collect();
        let mut copier = Copier::new(term, self.subject.clone(), ids);
        let left = BTreeSet::from_iter(self.targets.values().flat_map(Record::listable));
        let mut sources = self.subject.source_servers();
        sources.retain(|id, it| left.contains(id) && it.health.is_up());
        let (done, current, writing) = Default::default();
        let (began, copied) = (Instant::now(), copier.copied.clone());
        let tally = Tally { began, sources: sources.len(), done, current, copied, writing };
        let work = async {
            for source in sources.values() {
                self.work_through(term, source, &mut copier, &tally).await?;
                tally.done.update(|it| it + 1);
            }
            Some(())
        };
        let renew = async {
            sleep(BEAT).await;
            while self.lock.lock(owner).await && self.write(&tally, |_| {}).await.is_some() {
                sleep(BEAT).await;
            }
        };
        tokio::select! {
            biased;
            _ = work => {}
            () = renew => {}
        }
        self.lock.unlock(owner).await;
    }

    /// Brings the targets' records up to date. Fails if one has restarted, or has a newer refill.
    async fn write(&self, tally: &Tally, change: impl Fn(&mut Record)) -> Option<()> {
        let _turn = tally.writing.lock().await;
        let (source, share) = tally.current.get().unzip();
        let done = tally.done.get() as f64 + share.unwrap_or(0.0);
        let seconds = tally.began.elapsed().as_secs_f64() * (tally.sources as f64 - done) / done;
        let writes = self.targets.iter().map(|(server, Record { id, .. })| {
            self.subject.records[server].change(*id, |record| {
                change(record);
                let share = share.filter(|_| source.is_some_and(|it| record.left.contains(&it.0)));
                let done = (record.sources - record.left.len()) as f64 + share.unwrap_or(0.0);
                record.percent = (100.0 * done / record.sources as f64) as u8;
                record.seconds_left = seconds.is_finite().then_some(seconds.ceil() as u64);
                let copied = tally.copied.borrow_mut().remove(server).unwrap_or(0);
                record.items = record.items.saturating_add(copied);
            })
        });
        join_all(writes).await.iter().all(Option::is_some).then_some(())
    }

    /// Copies what the targets need from one source, and notes the result in their records.
    async fn work_through(
        &self,
        term: &Term,
        source: &Member,
        copier: &mut Copier<'_>,
        tally: &Tally,
    ) -> Option<()> {
        let (id, server) = (source.health.id, &source.health.address);
        // Another proxy may have done it between the patrol and the lock.
        let is_needed = Cell::new(false);
        tally.current.set(Some((id, 0.0)));
        self.write(tally, |it| is_needed.update(|was| was || it.listable().any(|it| it == id)))
            .await?;
        let copied = match is_needed.get() {
            true => self.copy_from(source, copier, tally).await,
            false => return Some(()),
        };
        let copied = match copied {
            Err(Refusal::Failed) => Err(self.back_off(term, id).await),
            other => other,
        };
        match copied {
            Ok(()) => {
                tally.current.set(Some((id, 1.0)));
                let strike = |it: &mut Record| {
                    it.left.retain(|it| *it != id.0);
                    it.unlisted.retain(|it| *it != id.0);
                };
                self.write(tally, strike).await?;
                term.host().refills.wanted.notify_one();
            }
            Err(Refusal::Failed) => {
                limited!(
                    info,
                    server,
                    "a refill from this server was cut short, and is tried again"
                );
                copier.finish().await;
            }
            Err(Refusal::Never(cause)) => {
                if term.refiller.told.borrow_mut().insert(id) {
                    tracing::warn!(
                        server,
                        cause,
                        "the keys of this server cannot be listed, so only those that are read are refilled"
                    );
                }
                let mark = |it: &mut Record| {
                    if it.listable().any(|it| it == id) {
                        it.unlisted.push(id.0);
                    }
                };
                self.write(tally, mark).await?;
            }
        }
        tally.current.set(None);
        Some(())
    }

    /// Waits the longer, the longer the source has failed. In the end it counts as refusing.
    async fn back_off(&self, term: &Term, source: ServerId) -> Refusal {
        let (now, refill) = (term.host().clock.now(), self.targets.values().map(|it| it.id).min());
        let failing = &term.refiller.failing;
        let since = *failing.borrow_mut().entry((refill.unwrap_or(0), source)).or_insert(now);
        if now >= since + LONGEST_WAIT {
            return Refusal::Never("every try has failed".into());
        }
        sleep(Duration::from_micros(now.micros_since(since) / 20)).await;
        Refusal::Failed
    }

    /// Whether the server is a target that may lack the key.
    fn lacks(&self, server: ServerId, key: &Key) -> bool {
        self.targets.get(&server).is_some_and(|record| {
            let had = self.subject.sources[..self.subject.formers].iter().map(|it| &it.layout);
            !had.filter(|it| it.id.0 == record.had).any(|it| is_home(it, key, server))
        })
    }

    async fn copy_from(
        &self,
        source: &Member,
        copier: &mut Copier<'_>,
        tally: &Tally,
    ) -> Result<(), Refusal> {
        let (subject, id) = (&self.subject, source.health.id);
        let is_wanted = |key: &Key| {
            let mut homes = homes(&subject.home, key).map(|it| it.health.id);
            homes.any(|it| it != id && self.lacks(it, key))
                && subject.sources.iter().any(|it| is_home(&it.layout, key, id))
        };
        let most_bytes = MOST_BYTES.min(subject.refill.rate / LEAST_BATCHES);
        let mut next = Some(0);
        while let Some(first) = next {
            // The slices of several pools' refills leave clients half of the budget between them.
            let room = (buffer::limit() / 2).saturating_sub(buffer::used()) / 2;
            let mut slice = Slice::new(first, room.max(buffer::limit() / 16));
            slice.list(&source.health, is_wanted).await?;
            let (mut batch, mut bytes) = (Vec::new(), 0);
            for (number, (key, size)) in (1..).zip(slice.iter()) {
                let transfers = copier.transfers(&key, Some(id), |it| self.lacks(it, &key));
                bytes += transfers.len() * size.max(LEAST_SIZE);
                batch.extend(transfers);
                if number % MOST_KEYS == 0 || number == slice.count || bytes >= most_bytes {
                    copier.send(std::mem::take(&mut batch)).await?;
                    let span = (slice.last - first) as f64 * number as f64 / slice.count as f64;
                    tally.current.set(Some((id, (first as f64 + span) / u64::MAX as f64)));
                    bytes = 0;
                }
            }
            next = slice.last.checked_add(1);
        }
        for _ in 0..RETRIES {
            for batch in copier.finish().await.chunks(UNSIZED_AT_ONCE) {
                copier.send(batch.to_vec()).await?;
            }
        }
        // What is left may just be written all the time, and then the writes fill it.
        match copier.finish().await.iter().any(|it| it.has_failed) {
            true => Err(Refusal::Failed),
            false => Ok(()),
        }
    }
}

impl From<Setback> for Refusal {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Interrupted => Self::Failed,
            Setback::Impossible => Self::Never("it or a target lacks meta commands or CAS".into()),
        }
    }
}
