//! What routes remember between requests. It outlives a reload, and belongs to one proxy.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use super::background::{Errands, Load};
use super::calls::Calls;
use super::changes::Changes;
use super::flight::Flights;
use super::overlap::Overlaps;
use super::plan::Spares;
use super::{lease, limit, near};
use crate::meter::Sampler;
use crate::pool::{Host, Lookout, Servers};
use crate::store::Store;
use crate::turns::Turns;

/// Shared by all the workers of a proxy.
pub struct ProxyState {
    pub host: Arc<Host>,
    pub changes: Changes,
    pub overlaps: Overlaps,
    pub errands: Errands,
    /// Tells this proxy from others.
    pub id: u64,
    pub(super) buckets: limit::Buckets,
    pub(super) near_fills: Flights<Arc<near::Shared>>,
    pub(super) near_reads: Sampler,
    /// The stamps of namespaces that were read lately.
    pub(super) stamps: OnceLock<Result<Arc<Store>, String>>,
}

impl ProxyState {
    pub fn new(host: Host) -> Arc<Self> {
        let id = host.random().u64(..);
        Arc::new(Self {
            host: Arc::new(host),
            id,
            changes: Changes::default(),
            overlaps: Overlaps::default(),
            errands: Errands::default(),
            buckets: limit::Buckets::default(),
            near_fills: Flights::default(),
            near_reads: Sampler::default(),
            stamps: OnceLock::new(),
        })
    }
}

/// One worker's own.
pub struct WorkerState {
    pub proxy: Arc<ProxyState>,
    pub servers: RefCell<Servers>,
    pub turns: Turns,
    pub spares: Spares,
    pub lookout: Rc<Lookout>,
    pub calls: Calls,
    pub(super) leases: lease::Waiting,
    /// How many copies and late writes wait to be checked again.
    pub(super) rechecks: std::cell::Cell<usize>,
    pub(super) errands: Load,
}

impl WorkerState {
    pub fn new(proxy: Arc<ProxyState>) -> Rc<Self> {
        let (servers, spares, lookout, calls, leases, rechecks, errands) = Default::default();
        let turns = Turns::default();
        Rc::new(Self { proxy, turns, servers, spares, lookout, calls, leases, rechecks, errands })
    }

    #[inline]
    pub fn host(&self) -> &Host {
        &self.proxy.host
    }
}
