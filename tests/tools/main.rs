//! The tools of an operator on call: `top`, `watch` and `inspect`, the slow log, and what guards them.

mod cases;
mod diff;
mod guards;
mod incidents;
mod inspect;
mod rig;
#[path = "../support/mod.rs"]
mod support;
mod top;
mod watch;
