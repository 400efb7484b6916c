//! What one proxy knows of a pool's layouts, and which of them it takes as its home.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::super::clearance::LASTS;
use super::register::{Errand, Sight};
use super::{Description, FADE, LayoutId, Other, Phase, View};
use crate::clock::{Time, ceil_seconds};
use crate::pool::placement::Placement;
use crate::pool::{Endpoint, Former, Health, Layout, Member, Policy, Pool};

/// With one layout listed, a proxy with traffic counts and renews this often.
const BEAT: Duration = Duration::from_secs(1);
/// A proxy with traffic has counted within this time.
const LATELY: Duration = Duration::from_secs(2);
/// The longest that a proxy keeps to its old home for the sake of others.
const DEADLINE: Duration = Duration::from_secs(10);
/// A longer life would be taken for a date.
const LONGEST_LIFE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

struct Known {
    layout: Arc<Layout>,
    /// When it was last seen on a list, and its place there.
    listed: Time,
    rank: Option<usize>,
    /// From when it counts as out of use, unless it is in use.
    unused: Option<Time>,
    /// When another proxy was last seen to have counted on it.
    moved: Option<Time>,
    /// The witnesses lack it, so other proxies may not be invalidating it.
    is_lost: bool,
}

pub struct Course {
    pub pool: Pool,
    home: LayoutId,
    /// The fleet's layout, while it stands in for the config's, and until when it may.
    borrowed: Option<(LayoutId, Time)>,
    /// When the wanted layout was put on the witnesses.
    announced: Option<Time>,
    renewed: Time,
    /// The layouts to keep in use with the next reading, beside the wanted one and the home.
    parting: Vec<LayoutId>,
    known: BTreeMap<LayoutId, Known>,
    /// Listed, with a description that cannot be followed.
    refused: Vec<LayoutId>,
    /// The last line of the lists, if they agree on it.
    newest: Option<LayoutId>,
    pub phantoms: BTreeMap<String, Member>,
}

impl Course {
    pub fn new(pool: Pool, now: Time) -> Self {
        let (known, refused, phantoms) = Default::default();
        let mut course = Self {
            home: pool.layout.id,
            borrowed: None,
            announced: None,
            renewed: Time::default(),
            parting: Vec::from_iter(pool.formers.iter().rev().map(|it| it.layout.id)),
            newest: None,
            pool,
            known,
            refused,
            phantoms,
        };
        course.resolve(now);
        course
    }

    /// Takes up the pool of a new generation. Returns whether another layout is now wanted.
    pub fn adopt(&mut self, pool: Pool, now: Time) -> bool {
        let before = self.wanted();
        self.pool = pool;
        self.resolve(now);
        self.borrowed.take_if(|(id, _)| !can_borrow(&self.pool, &self.known[id].layout));
        if self.known[&self.home].layout.members.is_empty() || self.pool.warm_for.is_zero() {
            self.home = self.wanted();
        }
        let has_changed = self.wanted() != before;
        self.announced.take_if(|_| has_changed);
        has_changed
    }

    fn wanted(&self) -> LayoutId {
        self.borrowed.map_or(self.pool.layout.id, |it| it.0)
    }

    pub fn is_waiting(&self) -> bool {
        self.home != self.wanted()
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Arc<Layout>> {
        self.known.values().map(|it| &it.layout)
    }

    /// Gives every known layout the members of the present config.
    fn resolve(&mut self, now: Time) {
        let own =
            [&self.pool.layout].into_iter().chain(self.pool.formers.iter().map(|it| &it.layout));
        let own = BTreeMap::from_iter(own.rev().map(|it| (it.id, it.clone())));
        for (id, mut known) in std::mem::take(&mut self.known) {
            let Layout { description, placement, .. } = &*known.layout;
            known.layout = match own.get(&id) {
                Some(layout) => layout.clone(),
                None => self.lay_out(description.clone(), placement.clone()),
            };
            self.known.insert(id, known);
        }
        own.into_values().for_each(|layout| self.learn(layout, now));
    }

    fn learn(&mut self, layout: Arc<Layout>, now: Time) {
        // If it is out of use, that may be only because its proxies are idle.
        let unused = Some(now + self.pool.warm_for);
        let known = Known { layout, listed: now, rank: None, unused, moved: None, is_lost: false };
        self.known.entry(known.layout.id).or_insert(known);
    }

    /// A member that the config lacks becomes a phantom, since a witness may not name a server to dial.
    fn lay_out(
        &mut self,
        description: Description,
        placement: Option<Arc<Placement>>,
    ) -> Arc<Layout> {
        let mut real = BTreeMap::new();
        self.pool.all_members().for_each(|it| _ = real.entry(&it.health.address).or_insert(it));
        let members = description.members.iter().filter_map(|place| {
            if let Some(&member) = real.get(&place.server) {
                return Some(member.clone());
            }
            if !self.phantoms.contains_key(&place.server) {
                let phantom = phantom(&place.server, real.values().next()?)?;
                self.phantoms.insert(place.server.clone(), phantom);
            }
            self.phantoms.get(&place.server).cloned()
        });
        let members = Vec::from_iter(members);
        let placement = placement.filter(|_| members.len() == description.members.len());
        let (id, fingerprint) = (description.id(), String::new());
        Arc::new(Layout { members, placement, fingerprint, description, id })
    }

    /// What a reading that only looks is to do.
    pub fn survey(&self) -> Errand {
        let known = self.known.keys().chain(&self.refused).copied().collect();
        Errand { known, ..Errand::default() }
    }

    /// Decides where a starting proxy begins, once it has seen what the fleet uses.
    pub fn arrive(&mut self, now: Time) {
        let Some(newest) = self.newest.and_then(|id| self.known.get(&id)) else { return };
        if newest.unused.is_none() && can_borrow(&self.pool, &newest.layout) {
            self.home = newest.layout.id;
            self.borrowed = Some((self.home, now + self.pool.discover_grace));
            tracing::info!(
                pool = self.pool.name,
                "a member is away; keys stay where the fleet has them"
            );
        }
    }

    pub fn errand(&mut self, now: Time) -> Errand {
        let has_moved_on = |id| self.newest.is_some_and(|newest| newest != id);
        if self.borrowed.is_some_and(|(id, until)| now >= until || has_moved_on(id)) {
            (self.borrowed, self.announced) = (None, None);
        }
        let wanted = self.wanted();
        let mut kept = std::mem::take(&mut self.parting);
        let draining = self.pool.formers.iter().filter(|it| it.until == Former::DRAINING);
        let draining = Vec::from_iter(draining.rev().map(|it| it.layout.id));
        kept.retain(|id| !draining.contains(id));
        kept.extend(draining.into_iter().filter(|id| *id != self.home));
        kept.push(self.home);
        kept.retain(|id| *id != wanted);
        kept.push(wanted);
        let renews = kept.len() > 1 || self.announced.is_none() || now >= self.renewed + BEAT;
        if renews {
            self.renewed = now;
        }
        let has_faded = |(id, known): &(&LayoutId, &Known)| {
            !kept.contains(id) && known.unused.is_some_and(|since| now >= since + FADE)
        };
        let life = if self.pool.warm_for.is_zero() {
            self.pool.discover_grace
        } else {
            self.pool.warm_for
        };
        Errand {
            announces: self.announced.is_none() && self.borrowed.is_none(),
            renews,
            // A server's clock may be a second ahead of an item's, and a renewal may be one away.
            life: ceil_seconds((life + 2 * BEAT).min(LONGEST_LIFE)),
            faded: self.known.iter().filter(has_faded).map(|it| *it.0).collect(),
            kept: kept.iter().filter_map(|id| Some(self.known.get(id)?.layout.clone())).collect(),
            ..self.survey()
        }
    }

    /// Takes in what the witnesses had.
    pub fn note(&mut self, errand: &Errand, mut sights: Vec<Sight>, now: Time) {
        for (id, found) in sights.iter_mut().flat_map(|it| it.learned.drain(..)) {
            // Each witness gives it, and building its placement is costly.
            if self.known.contains_key(&id) {
                continue;
            }
            match Description::parse(id, found.data()) {
                Some((description, placement)) => {
                    let layout = self.lay_out(description, Some(Arc::new(placement)));
                    self.learn(layout, now);
                }
                None => self.refused.push(id),
            }
        }
        // One witness's copy may be damaged, or be mended.
        self.refused.retain(|_| !errand.renews || errand.kept.is_empty());
        let mut lasts = sights.iter().filter_map(|it| it.listed.last().copied());
        self.newest = lasts.next().filter(|first| lasts.all(|it| it == *first));
        for (id, known) in &mut self.known {
            // With no witness in reach, what was listed must be taken to be so still.
            let rank =
                sights.iter().filter_map(|it| it.listed.iter().position(|it| it == id)).max();
            if let Some(rank) = rank.or(known.rank.filter(|_| sights.is_empty())) {
                (known.listed, known.rank) = (now, Some(rank));
            }
            if !sights.is_empty() {
                known.is_lost = rank.is_none();
            }
            let is_kept = errand.kept.iter().any(|it| it.id == *id);
            match is_kept || sights.iter().any(|it| it.in_use.contains(id)) {
                true => known.unused = None,
                // Witnesses that are silent say nothing of how long it has been out of use.
                false if sights.is_empty() => {
                    known.unused = known.unused.filter(|it| *it > now).or(Some(now))
                }
                false => _ = known.unused.get_or_insert(now),
            }
            if sights.iter().any(|it| it.moved.contains(id)) {
                known.moved = Some(now);
            }
        }
        let (pool, needed) = (&self.pool, [self.home, self.wanted(), self.pool.layout.id]);
        self.known.retain(|id, known| {
            now < known.listed + FADE
                || needed.contains(id)
                || pool.formers.iter().any(|it| it.layout.id == *id)
        });
        let members = self.known.values().flat_map(|it| &it.layout.members);
        let phantoms = members.filter(|it| it.health.is_phantom);
        self.phantoms = phantoms.map(|it| (it.health.address.clone(), it.clone())).collect();
    }

    /// Switches to the wanted layout if it is time. Call it after a reading that did not only look.
    pub fn steer(&mut self, is_answered: bool, now: Time) {
        if is_answered {
            self.announced.get_or_insert(now);
        }
        let home = &self.known[&self.home];
        let is_due = self.announced.is_none_or(|since| {
            let last = home.moved.filter(|it| *it > since).unwrap_or(since);
            // Keys on a phantom fail, so it is left as soon as every proxy has had a reading.
            let has_phantom = home.layout.members.iter().any(|it| it.health.is_phantom);
            now >= last + LATELY
                || now >= since + if has_phantom { LASTS } else { DEADLINE }
                || !self.has_company(since, |_| true)
        });
        if is_due || self.pool.warm_for.is_zero() {
            self.home = self.wanted();
        }
    }

    /// Whether another proxy has counted on some such layout since shortly before `time`.
    fn has_company(&self, time: Time, such: impl Fn(LayoutId) -> bool) -> bool {
        let mut known = self.known.iter().filter(|(id, _)| such(**id));
        known.any(|(_, it)| it.moved.is_some_and(|moved| time < moved + LATELY))
    }

    /// Whether proxies with traffic have another home, and so must hear of this one before it is used.
    pub fn has_strangers(&self, now: Time) -> bool {
        !self.pool.warm_for.is_zero() && self.has_company(now, |id| id != self.home)
    }

    pub fn home(&self) -> LayoutId {
        self.home
    }

    pub fn view(&self, now: Time) -> View {
        // Until the reading that decides, a proxy that has seen no other expects to switch.
        let is_alone = self.announced.is_none() && !self.has_company(now, |_| true);
        let home = if is_alone { self.wanted() } else { self.home };
        let phase = match self.borrowed {
            _ if home != self.wanted() => Phase::Waiting,
            Some(_) => Phase::Borrowed,
            None => Phase::Own,
        };
        let former = |id: &LayoutId| {
            let former = self.pool.formers.iter().find(|it| it.layout.id == *id);
            former.filter(|_| *id != self.pool.layout.id)
        };
        let is_recent = |id| former(id).is_some_and(|it| now < it.until);
        let mut others = Vec::from_iter(self.known.iter().filter(|(id, known)| {
            **id != home && known.layout.placement.is_some() && !self.pool.warm_for.is_zero()
        }));
        let is_listed = |known: &Known| known.rank.is_some() && now < known.listed + FADE;
        others.retain(|(id, known)| is_listed(known) || is_recent(id));
        others.sort_by_key(|(_, known)| std::cmp::Reverse(known.rank));
        let others = others.into_iter().map(|(id, known)| Other {
            layout: known.layout.clone(),
            fills: !known.is_lost && (known.unused.is_none() || is_recent(id)),
            in_use: former(id).map(|it| it.in_use.clone()).unwrap_or_default(),
        });
        View { home: self.known[&home].layout.clone(), others: others.collect(), phase }
    }
}

fn can_borrow(pool: &Pool, layout: &Layout) -> bool {
    !pool.discover_grace.is_zero() && pool.layout.description.is_part_of(&layout.description)
}

/// It has the endpoint of the member that it is `like`, so that not even a fault could dial it.
fn phantom(address: &str, like: &Member) -> Option<Member> {
    let Endpoint::Remote(remote) = &*like.endpoint else { return None };
    let endpoint = Arc::new(Endpoint::Remote(remote.clone()));
    let policy = Policy { endpoint: endpoint.clone(), ..like.health.policy() };
    let health = Health::phantom(like.health.host.clone(), address.into(), policy);
    health.clearance.cover(true);
    Some(Member { name: None, weight: None, zone: None, endpoint, health })
}
