//! What a walk gathers for `shuntly inspect`: each place where a key may lie, and what lies there.
//!
//! Some places depend on what is stored, such as a namespace's stamp, so a route may look midway.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ProxyState;
use crate::pool::peek::{Ask, Sight, Standing};
use crate::pool::{Health, ServerId};
use crate::protocol::Key;

const MOST_SITES: usize = 4096;

/// Why a place may have the key. Below two routes that each give one, the later in this list holds.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    #[default]
    Copy,
    OldHome,
    StandIn,
    Shadow,
    Near,
    /// A function decides, and this is where one of the pools would put the key.
    Guess,
}

impl Role {
    pub fn name(self) -> &'static str {
        ["copy", "old home", "stand-in", "shadow", "near", "guess"][self as usize]
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holds {
    #[default]
    Item,
    Stamp,
    Piece,
}

/// Of a chunked value. `found` and `missing` leave out those that were not looked for, or not seen.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Pieces {
    pub count: usize,
    pub found: usize,
    pub missing: usize,
}

pub struct Site {
    pub role: Role,
    pub holds: Holds,
    /// These two are `None` for a near copy.
    pub pool: Option<String>,
    pub server: Option<Arc<Health>>,
    pub key: Vec<u8>,
    pub standing: Standing,
    pub sight: Sight,
    pub pieces: Option<Pieces>,
}

pub struct Inspection {
    pub(super) proxy: Arc<ProxyState>,
    pub(super) sites: Vec<Site>,
    /// Those of the sites that are being added.
    pub(super) role: Role,
    pub(super) holds: Holds,
    look: Box<dyn Fn(Vec<Ask>) -> Vec<Sight>>,
    /// How many of the sites have been looked at, and what was seen, so that none is asked twice.
    looked_at: usize,
    seen: BTreeMap<(ServerId, Vec<u8>), Sight>,
}

impl Inspection {
    /// `look` gives a sight for each ask, or none if nobody waits for the answer any more.
    pub fn new(proxy: Arc<ProxyState>, look: impl Fn(Vec<Ask>) -> Vec<Sight> + 'static) -> Self {
        let (sites, role, holds, looked_at, seen) = Default::default();
        Self { proxy, sites, role, holds, look: Box::new(look), looked_at, seen }
    }

    pub(super) fn add(&mut self, pool: &str, server: &Arc<Health>, key: &Key) {
        let sight = Sight::Unknown("it was not asked".into());
        let (pool, standing) = (Some(pool.into()), server.standing_of(key));
        self.push(Site { pool, server: Some(server.clone()), standing, ..self.site(key, sight) });
    }

    /// Routes read their own records from the servers, so only an item can have a near copy.
    pub(super) fn add_near(&mut self, key: &Key, sight: Sight) {
        if self.holds == Holds::Item {
            self.push(Site { role: Role::Near, ..self.site(key, sight) });
        }
    }

    fn site(&self, key: &Key, sight: Sight) -> Site {
        let (pool, server, standing, pieces) = Default::default();
        let Self { role, holds, .. } = *self;
        Site { role, holds, pool, server, key: key.to_vec(), standing, sight, pieces }
    }

    fn push(&mut self, site: Site) {
        self.sites.extend((self.sites.len() < MOST_SITES).then_some(site));
    }

    /// Looks at all new sites at once.
    pub(super) fn look(&mut self) {
        let from = std::mem::replace(&mut self.looked_at, self.sites.len());
        let name = |site: &Site| Some((site.server.as_ref()?.id, site.key.clone()));
        let ask = |site: &Site| {
            let (server, wants_value) = (site.server.clone()?, site.holds != Holds::Piece);
            let name = name(site).filter(|name| !self.seen.contains_key(name))?;
            Some((name, Ask { server, key: site.key.clone(), wants_value }))
        };
        let asks = BTreeMap::from_iter(self.sites[from..].iter().filter_map(ask));
        let (names, asks): (Vec<_>, _) = asks.into_iter().unzip();
        self.seen.extend(names.into_iter().zip((self.look)(asks)));
        for site in &mut self.sites[from..] {
            if let Some(sight) = name(site).and_then(|name| self.seen.get(&name)) {
                site.sight = sight.clone();
            }
        }
    }

    /// What a read that tries these sites would get, unless none of them can tell.
    pub(super) fn read(&mut self, sites: Range<usize>) -> Option<&Sight> {
        self.look();
        let mut miss = None;
        for site in &self.sites[sites] {
            let Standing { is_down, is_owed, is_fenced, .. } = site.standing;
            let is_passed =
                site.role == Role::Shadow || (site.role == Role::StandIn && miss.is_some());
            match &site.sight {
                _ if is_down || is_owed || is_fenced || is_passed => {}
                found @ Sight::Found(_) => return Some(found),
                absent @ Sight::Absent => miss = Some(absent),
                Sight::Unknown(_) => {}
            }
        }
        miss
    }

    /// The item at a site, if it is short enough to be a route's record.
    pub(super) fn record(&mut self, site: usize) -> Option<&[u8]> {
        self.look();
        let site = Some(&self.sites[site]).filter(|site| site.holds == Holds::Item)?;
        Some(&site.sight.found()?.record)
    }

    /// Puts the value that is made of these pieces in the place of its manifest.
    pub(super) fn join(&mut self, site: usize, size: usize, checksum: u64, pieces: Pieces) {
        let site = &mut self.sites[site];
        if let Sight::Found(found) = &mut site.sight {
            (found.size, found.checksum, site.pieces) = (size, checksum, Some(pieces));
            found.record.clear();
        }
    }

    /// Every site but those of pieces, which their manifests sum up.
    pub fn finish(mut self) -> Vec<Site> {
        self.look();
        self.sites.retain(|site| site.holds != Holds::Piece);
        self.sites
    }
}
