//! Pooled bytes: `Buf` while they are written, `Bytes` once they are shared.

use std::fmt;
use std::ops::{Deref, Range};

use super::{Block, acquire, release, unshared};
use crate::sys;

/// An immutable, cheaply cloned part of a pooled block. It stays on its thread.
#[derive(Clone, Default)]
pub struct Bytes {
    pub(super) block: Option<Block>,
    pub(super) start: u32,
    pub(super) len: u32,
}

impl Bytes {
    #[inline(always)]
    pub fn copy(data: &[u8]) -> Self {
        if data.is_empty() {
            return Self::default();
        }
        let mut block = acquire(data.len());
        unshared(&mut block).extend_from_slice(data);
        Self { block: Some(block), start: 0, len: data.len() as u32 }
    }

    pub fn concat(parts: &[&[u8]]) -> Self {
        let mut joined = Buf::with_capacity(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| joined.put(part));
        joined.freeze()
    }

    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let len = self[range.clone()].len() as u32;
        Self { block: self.block.clone(), start: self.start + range.start as u32, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.block {
            Some(block) => &block[self.start as usize..self.start as usize + self.len as usize],
            None => &[],
        }
    }
}

impl Drop for Bytes {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            release(block);
        }
    }
}

impl PartialEq for Bytes {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.escape_ascii())
    }
}

/// A growable pooled buffer. It holds no memory until it is written.
#[derive(Default)]
pub struct Buf {
    /// Taken out of `home`, so that a write does not check for other owners.
    data: Vec<u8>,
    home: Option<Block>,
}

impl Buf {
    #[inline]
    pub fn with_capacity(capacity: usize) -> Self {
        let mut home = acquire(capacity);
        Self { data: std::mem::take(unshared(&mut home)), home: Some(home) }
    }

    #[inline(always)]
    pub fn put(&mut self, data: &[u8]) {
        if !sys::append(&mut self.data, data) {
            self.grow_and_put(data);
        }
    }

    #[inline(always)]
    pub fn put_number(&mut self, number: impl itoa::Integer + TryInto<u32>) {
        match number.try_into() {
            Ok(digit @ ..10) => self.put(&[b'0' + digit as u8]),
            Ok(short @ ..100_000_000) => {
                let digits = eight_digits(short);
                let zeros = digits.trailing_zeros() / 8;
                // Stored whole, which spares a call to copy so few bytes.
                self.put(&((digits | u64::from_le_bytes([b'0'; 8])) >> (8 * zeros)).to_le_bytes());
                self.data.truncate(self.data.len() - zeros as usize);
            }
            _ => self.put_long_number(number),
        }
    }

    #[inline(never)]
    fn put_long_number(&mut self, number: impl itoa::Integer) {
        self.put(itoa::Buffer::new().format(number).as_bytes());
    }

    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.data.truncate(len);
    }

    #[inline]
    pub fn freeze(mut self) -> Bytes {
        let len = self.data.len() as u32;
        Bytes { block: self.take_block(), start: 0, len }
    }

    #[inline(never)]
    fn grow_and_put(&mut self, data: &[u8]) {
        let mut larger = Self::with_capacity((self.data.len() * 2 + data.len()).max(8 << 10));
        if !self.data.is_empty() {
            larger.data.extend_from_slice(&self.data);
        }
        larger.data.extend_from_slice(data);
        *self = larger;
    }

    #[inline]
    fn take_block(&mut self) -> Option<Block> {
        let mut home = self.home.take()?;
        *unshared(&mut home) = std::mem::take(&mut self.data);
        Some(home)
    }
}

/// One decimal digit in each byte, the first lowest. Each step splits every lane in two at once.
#[inline(always)]
fn eight_digits(number: u32) -> u64 {
    let fours = u64::from(number / 10_000) | u64::from(number % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let twos = hundreds | (fours - 100 * hundreds) << 16;
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (twos - 10 * tens) << 8
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.take_block() {
            release(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_length_are_spelt_in_full() {
        let edges = (0..19).flat_map(|power| [-1, 0, 1].map(|step| 10i64.pow(power) + step));
        let (mut buf, mut expected) = (Buf::default(), String::new());
        for number in
            edges.flat_map(|number| [number, -number]).chain((0..10_000).map(|it| it * 10_001))
        {
            buf.put_number(number);
            expected += &number.to_string();
        }
        assert_eq!(*buf, *expected.as_bytes());
    }
}
