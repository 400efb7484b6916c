//! The memcached protocols: bytes to and from [`Request`] and [`Reply`]. No sockets, no clock.
//!
//! Classic, meta and binary commands all become one `Request`, with one key each. Its [`Form`]
//! remembers how the client wants to be answered, and never reaches a route or a server.

mod audit;
pub mod binary;
mod classic;
mod decode;
mod dialect;
mod encode;
pub mod exptime;
mod frame;
mod gather;
mod key;
mod meta;
mod render;
mod reply;
mod request;
#[cfg(test)]
mod tests;
pub mod udp;

pub use decode::{Decoder, Expected};
pub use dialect::Dialect;
pub use encode::Encoder;
pub use frame::{Control, Form, Frame, Limits, Parser, Resting, Style};
pub use key::Key;
pub use meta::{Meta, Verb};
pub use render::Renderer;
pub use reply::{Cause, Reply, Status};
pub use request::{Command, Effect, Request};

/// The longest key that memcached accepts.
pub const MAX_KEY: usize = 250;

/// What `version` answers: that of the memcached whose protocol this is, and nothing more.
/// libmemcached reads the first three numbers, and Node's `memcached` the last three.
pub const VERSION: &str = "1.6.45";

pub const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format";
pub const TOO_LARGE: &str = "SERVER_ERROR object too large for cache";
pub const NO_MEMORY: &str = "SERVER_ERROR out of memory storing object";
pub const NOT_A_NUMBER: &str = "CLIENT_ERROR cannot increment or decrement non-numeric value";
pub const UNAUTHENTICATED: &str = "CLIENT_ERROR unauthenticated";
pub const WRONG_PASSWORD: &str = "CLIENT_ERROR authentication failure";
pub const NO_FLUSH: &str = "CLIENT_ERROR flush_all not allowed";

/// The words of a line. Only spaces separate them.
#[derive(Clone)]
struct Words<'a>(&'a [u8]);

impl<'a> Iterator for Words<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let rest = &self.0[self.0.iter().position(|&byte| byte != b' ')?..];
        let end = rest.iter().position(|&byte| byte == b' ').unwrap_or(rest.len());
        self.0 = &rest[end..];
        Some(&rest[..end])
    }
}

/// A number made of digits alone.
#[inline]
pub fn unsigned<T: TryFrom<u64>>(word: &[u8]) -> Option<T> {
    if word.is_empty() {
        return None;
    }
    let number = word.iter().try_fold(0u64, |sum, byte| {
        let digit = byte.checked_sub(b'0').filter(|digit| *digit < 10)?;
        sum.checked_mul(10)?.checked_add(digit.into())
    })?;
    number.try_into().ok()
}

#[inline]
fn signed<T: TryFrom<i64>>(word: &[u8]) -> Option<T> {
    let number = match word {
        [b'-', digits @ ..] => -unsigned::<i64>(digits)?,
        digits => unsigned(digits)?,
    };
    number.try_into().ok()
}
