//! Pools of servers: where a key belongs, whether that server can be trusted with it, and the
//! connections that reach it.
//!
//! [`Pool`], [`Health`] and [`Endpoint`] are shared by all threads. A [`Server`] is one thread's
//! way to reach a member.

mod connect;
pub mod curve;
mod descriptors;
pub mod dial;
mod directory;
pub mod discovery;
mod embedded;
mod endpoint;
pub mod fleet;
mod health;
mod host;
mod identity;
mod keeper;
mod late;
mod linger;
mod link;
mod mailbox;
mod patience;
pub mod peek;
pub mod placement;
pub mod refill;
mod resolver;
mod server;
mod servers;
mod survey;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use descriptors::Descriptors;
#[cfg(test)]
pub use dial::{Dialling, Network};
pub use embedded::disk;
pub use endpoint::{Endpoint, Named, Remote, Tls};
pub use health::{Health, Policy, Rejoin};
pub use host::Host;
pub use identity::{Location, ServerId};
pub use keeper::{keep, tend};
pub use late::{LateWrite, Written};
pub use link::Lookout;
pub use mailbox::Mailbox;
pub use resolver::Resolver;
pub use server::Server;
pub use servers::Servers;
pub use survey::{Hedge, Peers, Survey};

use self::curve::{Curve, Point};
use self::fleet::{Description, LayoutId, Layouts};
use self::placement::Placement;
use crate::clock::Time;
use crate::meter::Reading;
use crate::store::Store;

#[derive(Clone)]
pub struct Member {
    /// What placement knows it by, if not its address.
    pub name: Option<String>,
    pub weight: Option<f64>,
    pub zone: Option<String>,
    pub endpoint: Arc<Endpoint>,
    pub health: Arc<Health>,
}

/// A pool's members and the placement of keys on them.
pub struct Layout {
    pub members: Vec<Member>,
    /// `None` while discovery has found no member.
    pub placement: Option<Arc<Placement>>,
    /// Equal for layouts that place every key alike.
    pub fingerprint: String,
    /// What other proxies are told of it, and know it by.
    pub description: Description,
    pub id: LayoutId,
}

/// A layout that moved keys are still filled from.
#[derive(Clone)]
pub struct Former {
    pub layout: Arc<Layout>,
    pub until: Time,
    /// Alive while some request may still write to the layout as the current one.
    pub in_use: std::sync::Weak<()>,
}

impl Former {
    /// The `until` of one that has a server with `drain`, and so lasts as long as that is there.
    pub const DRAINING: Time = Time(u64::MAX);

    /// Whether `warm_for` has run out, here and in the fleet.
    pub fn is_over(&self, layouts: Option<&Layouts>, now: Time) -> bool {
        self.until <= now && !layouts.is_some_and(|it| it.holds(self.layout.id, now))
    }
}

#[derive(Clone)]
pub struct Pool {
    pub name: String,
    pub layout: Arc<Layout>,
    /// Newest first.
    pub formers: Vec<Former>,
    /// Held by every generation in which this layout is current.
    pub in_use: Arc<()>,
    pub replicas: usize,
    pub min_writes: usize,
    pub repair: bool,
    pub hedge: Hedge,
    pub spread_reads: bool,
    pub warm_for: Duration,
    /// Zero unless its members are discovered.
    pub discover_grace: Duration,
    /// What the fleet makes of its layouts, if it has a say.
    pub layouts: Option<Arc<Layouts>>,
    pub share_missed_writes: bool,
    /// `None` unless it is refilled.
    pub refill: Option<refill::Refill>,
    /// The servers with `drain`, which are members only of its formers.
    pub draining: Vec<Member>,
    /// The store of an embedded pool.
    pub store: Option<Arc<Store>>,
    pub curve: Arc<Curve>,
}

impl Pool {
    /// Its miss-ratio curve, given the readings of all pools' meters.
    pub fn predict(&self, readings: &BTreeMap<String, Reading>, now: Time) -> Vec<Point> {
        readings.get(&self.name).map(|it| self.curve.read(it, now)).unwrap_or_default()
    }

    /// The members of its layout and of those that it is warmed from.
    pub fn all_members(&self) -> impl Iterator<Item = &Member> {
        let layouts =
            [&self.layout].into_iter().chain(self.formers.iter().map(|former| &former.layout));
        layouts.flat_map(|layout| &layout.members)
    }
}
