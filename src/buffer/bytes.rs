//! Pooled bytes: `Buf` while they are written, `Bytes` once they are shared.

use std::fmt;
use std::ops::{Deref, Range};

use super::{Block, acquire, release, unshared};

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

    #[inline]
    pub fn put(&mut self, data: &[u8]) {
        if self.data.capacity() - self.data.len() < data.len() {
            self.grow(data.len());
        }
        self.data.extend_from_slice(data);
    }

    #[inline]
    pub fn put_number(&mut self, number: impl itoa::Integer) {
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
    fn grow(&mut self, more: usize) {
        let mut larger = Self::with_capacity((self.data.len() * 2 + more).max(8 << 10));
        larger.data.extend_from_slice(&self.data);
        *self = larger;
    }

    #[inline]
    fn take_block(&mut self) -> Option<Block> {
        let mut home = self.home.take()?;
        *unshared(&mut home) = std::mem::take(&mut self.data);
        Some(home)
    }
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
