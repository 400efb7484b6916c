//! Reading one panel's boards, and turning what they say into clearances and deliveries.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{sleep_until, timeout};

use super::clearance::PAUSE;
use super::deliver::Delivery;
use super::format::Notice;
use super::gather::gather;
use super::witness::{Open, Witness};
use super::{Lapse, Panel};
use crate::clock::Time;
use crate::pool::{Health, Host, Member, Server, ServerId, Servers};

/// The least time from the start of one reading to the next, however many requests wait.
const SPACING: Duration = Duration::from_millis(1);
/// The pause between readings while a server is behind and another proxy has its lock.
const BEHIND_RETRY: Duration = Duration::from_millis(20);
/// Without traffic, open notices are still looked at this often.
const IDLE_RETRY: Duration = Duration::from_secs(5);
/// A delivery that shows no progress for this long, or a quarter of the timeout, is taken over.
const TURN: Duration = Duration::from_millis(250);
const MOST_MARKS: usize = 64;

/// What one reading found undelivered: for each notice its witness, and its last segment.
struct Mark {
    read: Time,
    heads: Vec<(usize, Notice, u32)>,
}

/// One server of the panel.
struct Charge {
    member: Member,
    /// Oldest first.
    marks: RefCell<VecDeque<Mark>>,
    /// The sum of its notices' progress, and since when it has been that.
    progress: Cell<(u64, Time)>,
    is_wanted: Cell<bool>,
    is_delivering: Cell<bool>,
    /// How many sets of this proxy's writes to it are posted while still in flight.
    doubts: Cell<usize>,
}

pub struct Reader {
    pub panel: Panel,
    pub witnesses: Vec<Rc<Witness>>,
    host: Arc<Host>,
    servers: Rc<RefCell<Servers>>,
    charges: BTreeMap<ServerId, Charge>,
    /// Keeps the connections of a delivery open for the next.
    reached: RefCell<BTreeMap<ServerId, Rc<Server>>>,
    /// Each board's token at the last reading.
    tokens: RefCell<Vec<Option<u64>>>,
    wanted: Notify,
    delivered: Notify,
    pub is_retired: Cell<bool>,
}

impl Reader {
    /// Its task runs until it is retired.
    pub fn start(panel: Panel, host: Arc<Host>, servers: Rc<RefCell<Servers>>) -> Rc<Self> {
        let witnesses = panel.witnesses.iter().map(|it| Witness::new(servers.borrow_mut().get(it)));
        let charges = panel.servers.iter().map(|member| {
            let (marks, progress, is_wanted, is_delivering, doubts) = Default::default();
            let member = member.clone();
            (member.health.id, Charge { member, marks, progress, is_wanted, is_delivering, doubts })
        });
        let (reached, tokens, wanted, delivered, is_retired) = Default::default();
        let (witnesses, charges) = (witnesses.collect(), charges.collect());
        let reader = Rc::new(Self {
            panel,
            witnesses,
            host,
            servers,
            charges,
            reached,
            tokens,
            wanted,
            delivered,
            is_retired,
        });
        spawn_local(reader.clone().run());
        reader
    }

    pub fn health(&self, server: ServerId) -> Option<&Arc<Health>> {
        self.charges.get(&server).map(|charge| &charge.member.health)
    }

    pub fn want(&self, server: ServerId) {
        self.charges.get(&server).inspect(|charge| charge.is_wanted.set(true));
        self.wanted.notify_one();
    }

    pub fn retire(&self) {
        self.is_retired.set(true);
        self.wanted.notify_one();
    }

    /// Its own delivery would remove the values of writes that are about to be answered.
    pub fn count_doubt(&self, server: ServerId, change: isize) {
        self.charges.get(&server).inspect(|it| it.doubts.update(|n| n.wrapping_add_signed(change)));
    }

    async fn run(self: Rc<Self>) {
        let mut clears = false;
        while !self.is_retired.get() {
            clears |= self.charges.values().any(|it| it.is_wanted.get());
            let (clock, began) = (&self.host.clock, self.host.clock.now());
            let found = self.read(clears).await;
            let rest = match found.has_notice {
                // A write under this clearance may have left a stand-in's copy stale, and nobody
                // else may come to read its notice.
                _ if clears && self.panel.has_stand_ins => PAUSE,
                true => IDLE_RETRY,
                false => Duration::MAX,
            };
            let wanted = async {
                let next =
                    if found.is_behind { clock.now() + BEHIND_RETRY } else { began + SPACING };
                sleep_until(clock.instant(next)).await;
                self.wanted.notified().await;
            };
            tokio::select! {
                biased;
                () = self.delivered.notified() => {}
                wanted = timeout(rest, wanted) => clears = wanted.is_ok(),
            }
        }
    }

    /// Reads the boards, and acts on them. Only a reading that `clears` gives clearances.
    async fn read(self: &Rc<Self>, clears: bool) -> Found {
        let began = self.host.clock.now();
        let wanted =
            BTreeMap::from_iter(self.charges.iter().map(|(id, it)| (id, it.is_wanted.take())));
        // A server that is returning may only be the first whose probe was due.
        let is_returning = |(id, it): (&ServerId, &Charge)| wanted[id] && !it.member.health.is_up();
        self.ask_witnesses(self.charges.iter().any(is_returning)).await;
        let views = Vec::from_iter(self.witnesses.iter().map(|it| it.view.borrow()));
        let tokens = Vec::from_iter(views.iter().map(|it| (it.began >= began).then_some(it.token)));
        let before = self.tokens.replace(tokens.clone());
        let mut found = Found::default();
        for (index, view) in views.iter().enumerate() {
            if view.is_garbled && tokens[index].is_some() && before.get(index) != tokens.get(index)
            {
                self.witnesses[index].server.health.lapse(Lapse::Lost);
            }
        }
        let mut open: BTreeMap<ServerId, Vec<(usize, Open)>> = BTreeMap::new();
        for (index, view) in views
            .iter()
            .enumerate()
            .filter(|(it, _)| tokens[*it].is_some() || self.witnesses[*it].is_sound())
        {
            view.open
                .iter()
                .for_each(|it| open.entry(it.notice.server).or_default().push((index, *it)));
        }
        for (id, charge) in &self.charges {
            let (health, open) = (&charge.member.health, open.remove(id).unwrap_or_default());
            let is_other = |(witness, token): (&Rc<Witness>, &Option<u64>)| {
                token.is_some() && witness.server.health.id != *id
            };
            if wanted[id]
                && !health.is_suspect()
                && !self.witnesses.iter().zip(&tokens).any(is_other)
            {
                health.lapse(Lapse::Unread);
            }
            let fresh = views.iter().zip(&tokens).filter(|(_, token)| token.is_some());
            let ended = fresh.flat_map(|(view, _)| &view.ended).filter(|it| it.0 == *id);
            if open.is_empty() && ended.map(|it| it.1).max() == Some(false) {
                health.lapse(Lapse::Lost);
            }
            let cleared = self.cleared(charge, began, &open);
            if clears {
                health.clearance.note(
                    [began, self.host.clock.now()],
                    cleared,
                    !open.is_empty(),
                    before != tokens,
                );
            } else if before != tokens || !open.is_empty() {
                health.clearance.note_news(!open.is_empty());
            }
            self.report(*id, !open.is_empty(), began);
            // A server that is down is wanted only once its probe has been answered.
            let is_usable = (health.is_up() || wanted[id]) && !health.is_suspect();
            if !open.is_empty() && is_usable && charge.doubts.get() == 0 {
                self.deliver(charge, &open, began);
            } else {
                charge.progress.take();
            }
            found.has_notice |= !open.is_empty();
            found.is_behind |= cleared != Some(began) && (is_usable || wanted[id]);
        }
        if !found.has_notice {
            self.reached.take();
        }
        found
    }

    /// Waits for every witness that is sound, or for `all`, but for a slow one only briefly.
    async fn ask_witnesses(self: &Rc<Self>, all: bool) {
        let usable = self.witnesses.iter().filter(|it| all || it.server.health.is_up());
        let reads = usable.filter(|it| !it.is_reading.replace(true)).map(|witness| {
            let (reader, witness) = (self.clone(), witness.clone());
            (all || witness.is_sound(), async move {
                let answered = witness.read(|server| reader.charges.contains_key(&server)).await;
                witness.is_reading.set(false);
                if answered.is_none() {
                    // Its notices can be neither followed nor delivered; the others have them too.
                    witness.view.borrow_mut().open.clear();
                }
                answered
            })
        });
        gather(reads, |_| self.witnesses.len()).await;
    }

    /// When the latest reading began whose notices for the server have all been delivered by now.
    fn cleared(&self, charge: &Charge, read: Time, open: &[(usize, Open)]) -> Option<Time> {
        let outstanding = |(index, open): &(usize, Open)| {
            Some((*index, open.notice, self.witnesses[*index].outstanding(open)?))
        };
        let heads = Vec::from_iter(open.iter().filter_map(outstanding));
        let is_delivered = |&(index, notice, head): &(usize, Notice, u32)| {
            let now = open.iter().find(|it| it.0 == index && it.1.notice == notice);
            now.is_none_or(|it| {
                outstanding(it).is_none()
                    || self.witnesses[index].progress(&it.1).segments() >= head
            })
        };
        let mut marks = charge.marks.borrow_mut();
        if marks.len() == MOST_MARKS {
            marks.pop_front();
        }
        marks.push_back(Mark { read, heads });
        let last = marks.iter().rposition(|mark| mark.heads.iter().all(is_delivered))?;
        marks.drain(..=last).next_back().map(|mark| mark.read)
    }

    fn report(&self, server: ServerId, has_notice: bool, now: Time) {
        let notices = &mut self.host.fleet.report.lock().notices;
        match has_notice {
            true => _ = notices.entry(server).or_insert(now),
            false => _ = notices.remove(&server),
        }
    }

    fn deliver(self: &Rc<Self>, charge: &Charge, open: &[(usize, Open)], now: Time) {
        let sum =
            open.iter().fold(0, |sum: u64, (_, it)| sum.wrapping_add(it.notice.id ^ it.done.0));
        let (_, since) = Some(charge.progress.get()).filter(|it| it.0 == sum).unwrap_or((sum, now));
        charge.progress.set((sum, since));
        if charge.is_delivering.replace(true) {
            return;
        }
        let each = TURN.min(charge.member.endpoint.patience() / 4);
        let turn = now.micros_since(since) / each.as_micros().max(1) as u64;
        let notices =
            Vec::from_iter(open.iter().map(|(index, it)| (self.witnesses[*index].clone(), *it)));
        let (reader, id) = (self.clone(), charge.member.health.id);
        spawn_local(async move {
            let charge = &reader.charges[&id];
            let reach = |health: &Arc<Health>| {
                let server = reader.servers.borrow_mut().reach(&health.endpoint(), health);
                reader.reached.borrow_mut().insert(health.id, server.clone());
                server
            };
            let server = reach(&charge.member.health);
            if (Delivery { server: &server, reach: &reach }).run(&notices, turn).await {
                reader.delivered.notify_one();
            }
            charge.is_delivering.set(false);
        });
    }
}

/// What a reading calls for.
#[derive(Default)]
struct Found {
    has_notice: bool,
    /// Some server that could be used has undelivered writes.
    is_behind: bool,
}
