//! Routes, health and Lua functions, against real memcached servers.

#[path = "../support/mod.rs"]
mod support;

mod broadcasts;
mod commands;
mod faults;
mod functions;
mod outages;
mod recorder;
mod rig;
mod routes;
mod trees;

// The fault test has the simulation's commands and checker, of which it uses a part.
#[allow(dead_code)]
#[path = "../../src/simulation/check/mod.rs"]
mod check;
#[allow(dead_code)]
#[path = "../../src/simulation/history.rs"]
mod history;
#[allow(dead_code)]
#[path = "../../src/simulation/wire.rs"]
mod wire;
#[allow(dead_code)]
#[path = "../../src/simulation/workload.rs"]
mod workload;
