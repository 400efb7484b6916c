//! shuntly, a memcached proxy. The product is the program; this crate has no other interface.
//!
//! A request flows `server -> route -> pool -> (socket | store)`, and imports point that way.
//! `docs/architecture.md` follows one through, and `tests/operate/layers.rs` has the whole order.

mod admin;
mod buffer;
mod cli;
mod clock;
mod config;
mod gate;
mod generation;
mod logging;
mod lua;
mod meter;
mod net;
mod pool;
mod protocol;
mod report;
mod route;
mod server;
#[cfg(test)]
mod simulation;
mod store;
mod supervisor;
mod sys;
mod turns;
mod typed;
mod units;

#[doc(hidden)]
pub use cli::main;
