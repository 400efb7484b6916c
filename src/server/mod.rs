//! The client side: listeners, workers, connections, and the order of their replies.

pub mod admission;
mod allowance;
mod client;
mod control;
mod deadlines;
mod direct;
mod dormant;
mod limits;
pub mod listener;
mod pace;
mod parting;
mod pipeline;
mod seat;
mod session;
mod socket;
mod udp;
mod worker;
mod workers;

pub use workers::{Job, Order, Workers};
