//! Routes, health and Lua functions, against real memcached servers.

#[path = "../support/mod.rs"]
mod support;

mod commands;
mod faults;
mod functions;
mod history;
mod outages;
mod relay;
mod rig;
mod routes;
mod trees;
mod workload;
