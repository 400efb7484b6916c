//! Real clients against shuntly: their commands, their placement of keys, and who is let in.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod adoption;
mod authority;
mod libraries;
mod mcrouter;
mod parting;
mod program;
mod server_tls;
mod servers;
mod tls;
mod trust;
mod users;
