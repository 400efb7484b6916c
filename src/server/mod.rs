//! The client side: listeners, workers, connections, and the order of their replies.

mod admission;
mod client;
mod control;
mod direct;
mod limits;
pub mod listener;
mod parting;
mod pipeline;
mod session;
mod socket;
mod stats;
mod udp;
mod watch;
mod worker;

pub use worker::{Order, Workers};
