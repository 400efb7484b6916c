//! Real clients against shuntly: their commands, their placement of keys, and who is let in.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod adoption;
mod authority;
mod libraries;
mod pipelined;
mod program;
mod servers;
mod tls;
mod users;
