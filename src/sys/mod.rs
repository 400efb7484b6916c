//! The program's only `unsafe` code.

#![allow(unsafe_code)]

mod alarm;
mod hints;
mod input;
pub mod lua;
mod slices;

pub use alarm::{Alarm, Bell, tick};
pub use hints::*;
pub use input::watch_input;
pub use slices::{breathe, in_slices, is_sliced, sort, take_time_away};
