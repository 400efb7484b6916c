//! The control thread's part in the fleet: it takes what workers leave, and hands it to the panels.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::format::Segment;
use super::late::Places;
use super::layouts::Tracker;
use super::post::post;
use super::reader::Reader;
use super::{Batch, Lapse, MOST_SEGMENTS, Panel};
use crate::pool::{Host, Pool, ServerId, Servers};

/// How soon missed writes that no witness took are offered again.
const POST_RETRY: Duration = Duration::from_millis(200);

pub struct Agent {
    host: Arc<Host>,
    servers: Rc<RefCell<Servers>>,
    /// The reader of each server's panel.
    readers: RefCell<BTreeMap<ServerId, Rc<Reader>>>,
    unposted: RefCell<Batch>,
    trackers: RefCell<Vec<Rc<Tracker>>>,
    /// As the generation has them.
    panels: RefCell<Vec<Panel>>,
}

impl Agent {
    /// Starts its tasks on this thread.
    pub fn start(host: Arc<Host>) -> Rc<Self> {
        let (readers, unposted, trackers, panels) = Default::default();
        let servers = Rc::new(RefCell::new(Servers::for_the_fleet()));
        let agent = Rc::new(Self { host, servers, readers, unposted, trackers, panels });
        spawn_local(agent.clone().post_batches());
        spawn_local(agent.clone().post_again());
        spawn_local(agent.clone().pass_on_wishes());
        spawn_local(agent.clone().widen_panels());
        agent
    }

    /// Takes up a generation's pools and panels. Call it before any request uses that generation.
    pub fn adopt(&self, pools: &[Pool], panels: &[Panel]) {
        self.follow(pools);
        self.panels.replace(panels.to_vec());
        self.appoint_readers();
    }

    async fn widen_panels(self: Rc<Self>) {
        loop {
            self.host.fleet.to_widen.notified().await;
            self.appoint_readers();
        }
    }

    fn appoint_readers(&self) {
        let mut panels = self.panels.borrow().clone();
        for tracker in self.trackers.borrow().iter() {
            panels.iter_mut().for_each(|panel| tracker.widen(panel));
        }
        let before = self.readers.take();
        let mut readers = self.readers.borrow_mut();
        for panel in &panels {
            let known = panel.servers.first().and_then(|it| before.get(&it.health.id));
            let reader = known.filter(|it| it.panel.is_same(panel)).cloned().unwrap_or_else(|| {
                Reader::start(panel.clone(), self.host.clone(), self.servers.clone())
            });
            for member in &panel.servers {
                member.health.clearance.cover(true);
                readers.insert(member.health.id, reader.clone());
            }
        }
        for (id, reader) in before {
            if readers.get(&id).is_none_or(|it| !Rc::ptr_eq(it, &reader)) {
                reader.retire();
                // So that a request which was waiting on that reader asks the new one.
                reader.health(id).inspect(|it| it.clearance.cover(readers.contains_key(&id)));
                self.host.fleet.report.lock().notices.remove(&id);
            }
        }
        self.servers.borrow_mut().prune();
    }

    fn follow(&self, pools: &[Pool]) {
        let mut before = self.trackers.take();
        for (pool, layouts) in pools.iter().filter_map(|it| Some((it, it.layouts.as_ref()?))) {
            let known = before.iter().position(|it| Arc::ptr_eq(&it.layouts, layouts));
            let known = known.map(|index| before.remove(index)).inspect(|it| it.adopt(pool));
            self.trackers.borrow_mut().push(known.unwrap_or_else(|| {
                Tracker::start(pool, layouts.clone(), self.host.clone(), self.servers.clone())
            }));
        }
        before.iter().for_each(|tracker| tracker.retire());
    }

    /// Posts what is still to be posted, and delivers what this proxy's last writes may have made
    /// urgent.
    pub async fn finish(&self, patience: Duration) {
        self.post_unposted().await;
        let readers =
            Vec::from_iter(self.readers.borrow().iter().map(|(id, it)| (*id, it.clone())));
        let usable = readers.iter().filter(|(_, reader)| reader.panel.has_stand_ins);
        let servers = usable.filter_map(|(id, reader)| reader.health(*id).filter(|it| it.is_up()));
        let fleet = &self.host.fleet;
        join(fleet.posted(fleet.latest()), join_all(servers.map(|it| it.catch_up(patience)))).await;
    }

    fn reader(&self, server: ServerId) -> Option<Rc<Reader>> {
        self.readers.borrow().get(&server).cloned()
    }

    async fn pass_on_wishes(self: Rc<Self>) {
        let fleet = &self.host.fleet;
        loop {
            fleet.to_read.notified().await;
            let (wanted, doubts) = {
                let mut inbox = fleet.inbox.lock();
                // The list keeps its room, so that a worker allocates nothing to ask.
                (Vec::from_iter(inbox.wanted.drain(..)), std::mem::take(&mut inbox.doubts))
            };
            for server in wanted {
                let health = self.host.directory.find(server);
                health.inspect(|it| it.clearance.is_wanted.store(false, SeqCst));
                self.reader(server).inspect(|reader| reader.want(server));
            }
            for (server, segments, ended) in doubts {
                self.reader(server).map(|it| spawn_local(post_doubt(it, server, segments, ended)));
            }
        }
    }

    /// One batch is posted at a time, and the next gathers meanwhile.
    async fn post_batches(self: Rc<Self>) {
        let fleet = &self.host.fleet;
        loop {
            fleet.to_post.notified().await;
            let (batch, late, number) = {
                let mut inbox = fleet.inbox.lock();
                (inbox.segments, inbox.taken) = (0, inbox.taken + 1);
                inbox.writes = Default::default();
                (std::mem::take(&mut inbox.batch), std::mem::take(&mut inbox.late), inbox.taken)
            };
            let late = late.into_iter().map(async |(server, group)| {
                let reader = self.reader(server)?;
                group.post(&reader.witnesses, reader.health(server)?).await;
                Some(())
            });
            join(self.post(batch, true), join_all(late)).await;
            fleet.posted.store(number, SeqCst);
            fleet.has_posted.notify_waiters();
        }
    }

    async fn post(&self, batch: Batch, is_first_try: bool) {
        let posts = batch.into_iter().map(async |(server, segments)| {
            let (witnesses, health) = match self.reader(server) {
                Some(reader) => (reader.witnesses.clone(), reader.health(server)?.clone()),
                None => self.trackers.borrow().iter().find_map(|it| it.phantom(server))?,
            };
            let segments = Rc::<[Segment]>::from(segments);
            // This proxy may have delivered them by itself since.
            if !(is_first_try || health.is_behind() || health.is_phantom)
                || post(&witnesses, &health, segments.clone(), drop).await
            {
                return None;
            }
            if is_first_try {
                health.lapse(Lapse::Unposted);
            }
            let mut unposted = self.unposted.borrow_mut();
            let room = MOST_SEGMENTS.saturating_sub(unposted.values().map(Vec::len).sum());
            let kept = unposted.entry(server).or_default();
            segments.iter().take(room).for_each(|it| super::last_with_room(kept).append(it));
            self.host.fleet.has_failed.notify_one();
            Some(())
        });
        join_all(posts).await;
    }

    async fn post_again(self: Rc<Self>) {
        loop {
            self.host.fleet.has_failed.notified().await;
            sleep(POST_RETRY).await;
            self.post_unposted().await;
        }
    }

    async fn post_unposted(&self) {
        self.post(self.unposted.take(), false).await;
    }
}

/// Keeps writes posted while they are in flight. Those that then fail are posted anew, for good.
async fn post_doubt(
    reader: Rc<Reader>,
    server: ServerId,
    segments: Vec<Segment>,
    ended: oneshot::Receiver<()>,
) {
    let Some(health) = reader.health(server) else { return };
    reader.count_doubt(server, 1);
    let places = Places::default();
    places.post(&reader.witnesses, health, segments).await;
    let _ = ended.await;
    if !health.is_suspect() && health.is_up() {
        let _ = timeout(POST_RETRY, places.withdraw()).await;
    }
    reader.count_doubt(server, -1);
    if health.is_up() {
        reader.want(server);
    }
}
