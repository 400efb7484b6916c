//! Several real proxies over the same real servers: no stale value through any of them.

#[path = "../support/mod.rs"]
mod support;

mod boards;
mod copies;
mod cost;
mod gate;
mod members;
mod outages;
mod rig;
mod slow;
mod stopping;
mod upgrade;
