//! What a proxy tells its clients about itself and its embedded pools: `stats`, and the list of keys.

mod dump;
pub mod stats;

pub use dump::Dump;
