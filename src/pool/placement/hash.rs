//! The key hashes, as the programs that we match compute them on x86-64.
//!
//! Their quirks are part of the format: several read bytes as signed, on every platform here.

use md5::{Digest, Md5};
use xxhash_rust::xxh3::xxh3_64;

use super::{Hash, lookup3};

impl Hash {
    /// Only `xxh3` fills more than the low 32 bits.
    pub(super) fn of(self, bytes: &[u8]) -> u64 {
        u64::from(match self {
            Hash::Xxh3 => return xxh3_64(bytes),
            Hash::Md5 => md5_words(bytes)[0],
            Hash::OneAtATime => one_at_a_time(bytes),
            Hash::Fnv1a32 => fnv1a(bytes, 0x811C_9DC5, 0x0100_0193),
            // The low half of the 64-bit function needs only the low halves of its constants.
            Hash::Fnv1a64 => fnv1a(bytes, 0x8422_2325, 0x1B3),
            Hash::Fnv1_32 => fnv1(bytes, 0x811C_9DC5, 0x0100_0193),
            Hash::Fnv1_64 => fnv1(bytes, 0x8422_2325, 0x1B3),
            Hash::Crc16 => crc16(bytes),
            Hash::Hsieh => hsieh(bytes),
            Hash::Jenkins => lookup3::hash(bytes, 13),
            Hash::Murmur => murmur2(bytes),
            Hash::Crc32a => crc32fast::hash(bytes),
            Hash::Crc32 | Hash::Crc => (crc32fast::hash(bytes) >> 16) & 0x7FFF,
        })
    }

    /// How many values the hash takes once it is cut to 32 bits.
    pub(super) fn range(self) -> u64 {
        match self {
            Hash::Crc32 | Hash::Crc => 1 << 15,
            _ => 1 << 32,
        }
    }
}

pub fn md5_words(bytes: &[u8]) -> [u32; 4] {
    let digest = u128::from_le_bytes(Md5::digest(bytes).into());
    [0, 32, 64, 96].map(|shift| (digest >> shift) as u32)
}

/// Up to eight bytes as a little-endian number.
pub fn little_endian(bytes: &[u8]) -> u64 {
    let shift_in = |number, &byte| number << 8 | u64::from(byte);
    bytes.iter().rev().fold(0, shift_in)
}

fn signed(byte: u8) -> u32 {
    byte as i8 as u32
}

fn one_at_a_time(bytes: &[u8]) -> u32 {
    let mut hash = 0u32;
    for &byte in bytes {
        hash = hash.wrapping_add(signed(byte));
        hash = hash.wrapping_add(hash << 10);
        hash ^= hash >> 6;
    }
    hash = hash.wrapping_add(hash << 3);
    hash ^= hash >> 11;
    hash.wrapping_add(hash << 15)
}

fn fnv1a(bytes: &[u8], basis: u32, prime: u32) -> u32 {
    let step = |hash: u32, &byte| (hash ^ signed(byte)).wrapping_mul(prime);
    bytes.iter().fold(basis, step)
}

fn fnv1(bytes: &[u8], basis: u32, prime: u32) -> u32 {
    bytes.iter().fold(basis, |hash, &byte| hash.wrapping_mul(prime) ^ signed(byte))
}

/// CRC-16/XMODEM in a register of 32 bits, whose upper half twemproxy never clears.
fn crc16(bytes: &[u8]) -> u32 {
    let shift = |rest: u16, _| rest << 1 ^ if rest >> 15 == 1 { 0x1021 } else { 0 };
    let remainder = |byte: u8| u32::from((0..8).fold(u16::from(byte) << 8, shift));
    bytes.iter().fold(0, |crc, &byte| crc << 8 ^ remainder((crc >> 8) as u8 ^ byte))
}

/// Paul Hsieh's SuperFastHash, which twemproxy starts from zero rather than from the length.
fn hsieh(bytes: &[u8]) -> u32 {
    let number = |bytes: &[u8]| little_endian(bytes) as u32;
    let stir = |hash: u32, left: u32, extra: u32, right: u32| {
        let hash = hash ^ hash << left ^ extra;
        hash.wrapping_add(hash >> right)
    };
    let hash = bytes.chunks(4).fold(0, |hash: u32, part| {
        let (low, high) = part.split_at(part.len().min(2));
        let hash = hash.wrapping_add(number(low));
        match part.len() {
            1 => stir(hash, 10, 0, 1),
            2 => stir(hash, 11, 0, 17),
            3 => stir(hash, 16, signed(high[0]) << 18, 11),
            _ => stir(hash, 16, number(high) << 11, 11),
        }
    });
    [(3, 5), (4, 17), (25, 6)].iter().fold(hash, |hash, &(left, right)| stir(hash, left, 0, right))
}

/// MurmurHash2, seeded from the length as twemproxy does.
fn murmur2(bytes: &[u8]) -> u32 {
    const M: u32 = 0x5BD1_E995;
    let len = bytes.len() as u32;
    let mut hash = len.wrapping_mul(0xDEAD_BEEF) ^ len;
    let (words, tail) = bytes.as_chunks();
    for &word in words {
        let word = u32::from_le_bytes(word).wrapping_mul(M);
        hash = hash.wrapping_mul(M) ^ (word ^ word >> 24).wrapping_mul(M);
    }
    if !tail.is_empty() {
        hash = (hash ^ little_endian(tail) as u32).wrapping_mul(M);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(M);
    hash ^ hash >> 15
}

pub fn murmur64a(bytes: &[u8], seed: u64) -> u64 {
    const M: u64 = 0xC6A4_A793_5BD1_E995;
    let mut hash = seed ^ (bytes.len() as u64).wrapping_mul(M);
    let (words, tail) = bytes.as_chunks();
    for &word in words {
        let word = u64::from_le_bytes(word).wrapping_mul(M);
        hash = (hash ^ (word ^ word >> 47).wrapping_mul(M)).wrapping_mul(M);
    }
    if !tail.is_empty() {
        hash = (hash ^ little_endian(tail)).wrapping_mul(M);
    }
    hash = (hash ^ hash >> 47).wrapping_mul(M);
    hash ^ hash >> 47
}

/// Java's `String.hashCode` of the key read as UTF-8. An invalid sequence counts as U+FFFD.
pub fn java_string(bytes: &[u8]) -> u32 {
    let units = bytes.utf8_chunks().flat_map(|chunk| {
        let replacement = (!chunk.invalid().is_empty()).then_some(0xFFFD);
        chunk.valid().encode_utf16().chain(replacement)
    });
    units.fold(0, |hash: u32, unit| hash.wrapping_mul(31).wrapping_add(u32::from(unit)))
}
