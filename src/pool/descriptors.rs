//! Shares out the process's file descriptors, so that neither servers nor clients lock out the rest.

use std::os::fd::AsRawFd;

use rustix::process::{Resource, getrlimit};

/// For listeners, reloads, lookups and the admin port.
const OWN: usize = 64;
/// For each worker's event loop.
const PER_WORKER: usize = 4;

pub struct Descriptors {
    pub limit: usize,
    /// The connections that one worker may open to servers.
    pub links: usize,
    /// The files that stores may hold open.
    files: usize,
}

impl Descriptors {
    pub fn with(links: usize, files: usize) -> Self {
        Self { limit: limit(), links, files }
    }

    /// What this many workers take before the first client.
    pub fn needed(&self, workers: usize) -> usize {
        OWN + self.files + workers * (PER_WORKER + self.links)
    }

    /// How many workers leave half of the limit to clients. It may be none.
    pub fn most_workers(&self) -> usize {
        (self.limit / 2).saturating_sub(OWN + self.files) / (PER_WORKER + self.links)
    }

    pub fn most_clients(&self, workers: usize) -> usize {
        let spare = self.limit.saturating_sub(self.needed(workers));
        // Probes have connections of their own, but seldom to every server at once.
        let beside_probes = spare.saturating_sub(self.links).max(spare.min(self.limit / 2));
        beside_probes.max(self.limit / 8)
    }

    /// Whether a new server connection leaves some for clients and the admin port.
    pub fn can_spare_for_server(socket: &impl AsRawFd) -> bool {
        leaves(socket, 48)
    }

    /// Whether a new client leaves some for the admin port and reloads.
    pub fn can_spare_for_client(socket: &impl AsRawFd) -> bool {
        leaves(socket, 16)
    }
}

/// The kernel gives out the lowest free number, so refusing the highest keeps those free.
fn leaves(socket: &impl AsRawFd, kept: usize) -> bool {
    let limit = limit();
    // A tiny limit keeps fewer, in proportion.
    (socket.as_raw_fd() as usize) < limit - kept * limit.min(512) / 512
}

fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}
