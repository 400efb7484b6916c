//! The routes that protect a database or lift a limit, against real memcached servers.

mod chunk;
mod classic;
mod composed;
mod digest;
mod formats;
mod lease;
mod namespace;
mod near;
mod recipes;
mod rig;
mod spellings;
mod stale;
#[path = "../support/mod.rs"]
mod support;
mod wire;
