//! mcrouter's hash functions: `Crc32`, `Ch3` and `WeightedCh3`.
//!
//! Each hashes the key with the salt appended, and gives up after a fixed number of attempts.

use super::hash::murmur64a;
use super::key::with_scratch;
use super::members::Roster;
use super::spooky;

const ATTEMPTS: u8 = 32;
const MURMUR_SEED: u64 = 4_193_360_111;
const SPOOKY_SEED: u32 = 0xFACE_2014;
/// The distance between the bits of the stream that make up one position.
const BIT_STRIDE: usize = 23;
/// Enough for every attempt at the depth of 4096 members.
const STREAM_WORDS: usize = (12 + ATTEMPTS as usize * 12 * BIT_STRIDE).div_ceil(64);

#[derive(Debug)]
pub struct Picker {
    function: Function,
    salt: Vec<u8>,
}

#[derive(Debug)]
enum Function {
    Crc32,
    Ch3,
    /// A member keeps a key whose draw is below its threshold.
    WeightedCh3(Vec<u32>),
}

impl Picker {
    pub fn crc32(salt: Option<&str>) -> Picker {
        Picker::new(Function::Crc32, salt)
    }

    pub fn ch3(roster: &Roster, salt: Option<&str>) -> Picker {
        if !roster.is_weighted() {
            return Picker::new(Function::Ch3, salt);
        }
        let threshold = |weight: &f64| (weight * f64::from(u32::MAX)) as u32;
        let thresholds = roster.weights.iter().map(threshold).collect();
        Picker::new(Function::WeightedCh3(thresholds), salt)
    }

    fn new(function: Function, salt: Option<&str>) -> Picker {
        let salt = salt.unwrap_or_default().into();
        Picker { function, salt }
    }

    pub fn position(&self, key: &[u8], count: usize) -> usize {
        let len = key.len() + self.salt.len();
        // Two more bytes for the number of a weighted attempt.
        with_scratch(len + 2, |text| {
            text[..key.len()].copy_from_slice(key);
            text[key.len()..len].copy_from_slice(&self.salt);
            match &self.function {
                Function::Crc32 => (crc32fast::hash(&text[..len]) & 0x7FFF_FFFF) as usize % count,
                Function::Ch3 => ch3(&text[..len], count),
                Function::WeightedCh3(thresholds) => weighted_ch3(text, len, thresholds),
            }
        })
    }
}

/// The share of keys that every weighted attempt turns down, and that land regardless of weight.
pub fn unweighted_share(roster: &Roster) -> f64 {
    let refusal = 1.0 - roster.total_weight() / roster.weights.len() as f64;
    refusal.powi(ATTEMPTS.into())
}

/// The key is `text[..key_len]`. Retries append a counter to it, units digit first.
fn weighted_ch3(text: &mut [u8], key_len: usize, thresholds: &[u32]) -> usize {
    let mut len = key_len;
    let mut position = 0;
    for attempt in 0..ATTEMPTS {
        position = ch3(&text[..len], thresholds.len());
        if spooky::hash32(&text[..len], SPOOKY_SEED) < thresholds[position] {
            break;
        }
        text[key_len..].copy_from_slice(&[b'0' + attempt % 10, b'0' + attempt / 10]);
        len = key_len + if attempt < 10 { 1 } else { 2 };
    }
    position
}

fn ch3(key: &[u8], count: usize) -> usize {
    if count == 1 {
        return 0;
    }
    let mut stream = BitStream::new(key);
    let mut depth = (count - 1).ilog2() as usize + 1;
    let mut at = depth;
    for _ in 0..ATTEMPTS {
        while stream.bit(at) == 0 {
            depth -= 1;
            if depth == 0 {
                return 0;
            }
            at = depth;
        }
        let append = |bits, level| bits << 1 | stream.bit(at + BIT_STRIDE * level);
        let position = (1..depth).fold(1, append);
        if position < count {
            return position;
        }
        at += BIT_STRIDE * depth;
    }
    0
}

/// The key's hash, then the hash of that hash and so on, computed as far as they are read.
struct BitStream {
    words: [u64; STREAM_WORDS],
    known: usize,
}

impl BitStream {
    fn new(key: &[u8]) -> BitStream {
        let mut words = [0; STREAM_WORDS];
        words[0] = murmur64a(key, MURMUR_SEED);
        BitStream { words, known: 1 }
    }

    fn bit(&mut self, at: usize) -> usize {
        while self.known <= at / 64 {
            let previous = self.words[self.known - 1].to_le_bytes();
            self.words[self.known] = murmur64a(&previous, MURMUR_SEED);
            self.known += 1;
        }
        (self.words[at / 64] >> (at % 64) & 1) as usize
    }
}
