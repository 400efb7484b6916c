//! memcached's reply as a pattern: exact bytes, but for CAS tokens and readings of the clock.

use std::collections::HashMap;
use std::fmt;
use std::io::{BufRead, Read};

use super::Key;
use crate::packet::big_endian;
use crate::support::Client;

/// Tokens from here up are chosen by the client, so they are the same everywhere.
pub const CHOSEN_TOKENS: u64 = 1 << 40;
/// Less than the gap between any two lifetimes in a stream, and more than a slow replay takes.
const CLOCK_SLACK: u64 = 400;

pub enum Piece {
    Exact(Vec<u8>),
    DecimalToken(Key, u64),
    BinaryToken(Key, u64),
    Seconds(u64),
    /// A slab class or an item's size in memory.
    AnyNumber,
}

/// memcached's tokens and shuntly's, which must pair off one to one for each key.
#[derive(Default)]
pub struct Tokens {
    ours: HashMap<(Key, u64), u64>,
    theirs: HashMap<(Key, u64), u64>,
}

fn is_fixed(token: u64) -> bool {
    !(1..CHOSEN_TOKENS).contains(&token)
}

impl Tokens {
    pub fn ours(&self, key: &Key, theirs: u64) -> u64 {
        if is_fixed(theirs) { theirs } else { self.ours[&(key.clone(), theirs)] }
    }

    fn pair(&mut self, key: &Key, theirs: u64, ours: u64) -> bool {
        if is_fixed(theirs) || is_fixed(ours) {
            return ours == theirs;
        }
        *self.ours.entry((key.clone(), theirs)).or_insert(ours) == ours
            && *self.theirs.entry((key.clone(), ours)).or_insert(theirs) == theirs
    }
}

impl Piece {
    pub fn token(&self) -> Option<(&Key, u64)> {
        match self {
            Self::DecimalToken(key, token) | Self::BinaryToken(key, token) => Some((key, *token)),
            _ => None,
        }
    }

    /// Reads this piece, or says what came in its place.
    pub fn read(&self, client: &mut Client, tokens: &mut Tokens) -> Result<(), String> {
        let (number, fits) = match self {
            Self::Exact(bytes) => return exact(client, bytes),
            Self::BinaryToken(key, theirs) => {
                let mut field = [0; 8];
                client.0.read_exact(&mut field).map_err(|error| error.to_string())?;
                (big_endian(&field), tokens.pair(key, *theirs, big_endian(&field)))
            }
            Self::DecimalToken(key, theirs) => {
                decimal(client).map(|n| (n, tokens.pair(key, *theirs, n)))?
            }
            Self::Seconds(theirs) => {
                decimal(client).map(|n| (n, n.abs_diff(*theirs) <= CLOCK_SLACK))?
            }
            Self::AnyNumber => (decimal(client)?, true),
        };
        if fits { Ok(()) } else { Err(format!("shuntly sent {number} for {self:?}")) }
    }
}

fn exact(client: &mut Client, expected: &[u8]) -> Result<(), String> {
    let mut rest = expected;
    while !rest.is_empty() {
        let got = client.0.fill_buf().map_err(|error| error.to_string())?;
        let len = got.len().min(rest.len());
        if len == 0 || got[..len] != rest[..len] {
            return Err(format!("shuntly sent {} for {}", excerpt(got), excerpt(rest)));
        }
        client.0.consume(len);
        rest = &rest[len..];
    }
    Ok(())
}

fn decimal(client: &mut Client) -> Result<u64, String> {
    let mut digits = String::new();
    loop {
        match client.0.fill_buf().map_err(|error| error.to_string())? {
            [digit @ b'0'..=b'9', ..] => digits.push(char::from(*digit)),
            rest => {
                return digits
                    .parse()
                    .map_err(|_| format!("shuntly sent {} for a number", excerpt(rest)));
            }
        }
        client.0.consume(1);
    }
}

/// Printable, with each long run of one byte shortened.
pub fn excerpt(bytes: &[u8]) -> String {
    let runs = bytes.chunk_by(|a, b| a == b).take(120).map(|run| match run.len() {
        ..12 => run.escape_ascii().to_string(),
        len => format!("{}{{{len}}}", run[0].escape_ascii()),
    });
    format!("\"{}\"", runs.collect::<String>())
}

impl fmt::Debug for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(bytes) => f.write_str(&excerpt(bytes)),
            Self::DecimalToken(_, token) | Self::BinaryToken(_, token) => {
                write!(f, "token {token}")
            }
            Self::Seconds(seconds) => write!(f, "{seconds}s"),
            Self::AnyNumber => f.write_str("number"),
        }
    }
}
