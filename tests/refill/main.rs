//! Servers are restarted, replaced and drained under real proxies, and no key is lost.

#[path = "../support/mod.rs"]
mod support;

mod chart;
mod moves;
mod restarts;
mod rig;
mod steps;
