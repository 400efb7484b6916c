//! What clients and servers see on the wire, byte for byte.

#[path = "../support/mod.rs"]
mod support;

mod atomic;
mod binary;
mod differential;
mod exact;
mod packet;
mod peers;
mod recording;
mod servers;
mod setup;
mod slow;
mod sockets;
mod udp;
