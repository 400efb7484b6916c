//! Bytes read from a socket and not yet parsed.
//!
//! The block is borrowed for a read and returned once parsed, so an idle connection holds none.
//! It grows with the bytes that have arrived, never to a size that a peer merely claims.

use std::io;
use std::ops::Deref;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt};

use super::budget::{Claim, has_reserve, has_room, is_ample, is_short, may_receive};
use super::{Block, Bytes, LARGE, acquire, release, unshared};

/// How many times the bytes in hand a block may grow to, or be pinned by.
const SLACK: usize = 8;

#[derive(Default)]
pub struct Input {
    block: Option<Block>,
    start: usize,
}

impl Input {
    pub const READ_SIZE: usize = 256 << 10;
    /// What any client may hold, whatever the budget: enough to tell what it wants.
    pub const SIP: usize = 2 << 10;

    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.start += len;
    }

    /// Consumes `len` bytes and returns them, without a copy if they fill enough of the block.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Bytes {
        let taken = match &self.block {
            Some(block) if len >= LARGE && len * SLACK >= block.capacity() => {
                Bytes { block: Some(block.clone()), start: self.start as u32, len: len as u32 }
            }
            _ => Bytes::copy(&self[..len]),
        };
        self.start += len;
        taken
    }

    /// Whether the budget allows reading on towards a server's reply of `wanted` bytes.
    #[inline]
    pub fn can_read(&self, wanted: usize) -> bool {
        self.len() < LARGE || self.next_capacity(wanted).is_none_or(may_receive)
    }

    /// The `size` for a read towards a client's frame of `wanted` bytes, unless it must wait for room.
    #[inline]
    pub fn affordable_size(&self, wanted: usize, claim: Claim) -> Option<usize> {
        match self.len() < LARGE && is_ample(Self::READ_SIZE) {
            true => Some(Self::READ_SIZE),
            false => self.rationed_size(wanted, claim),
        }
    }

    /// A block that holds part of a frame is granted only if there is room for the rest too. So the
    /// last client to get one can finish, and half-read frames never wait for each other.
    fn rationed_size(&self, wanted: usize, claim: Claim) -> Option<usize> {
        let affords = |block: usize| {
            let needed = if block < wanted { wanted + block.max(wanted / SLACK) } else { block };
            claim.fits(needed)
        };
        if self.len() >= LARGE {
            self.next_capacity(wanted).is_none_or(affords).then_some(Self::READ_SIZE)
        } else if wanted > LARGE {
            Some(wanted.min(Self::READ_SIZE)).filter(|&size| affords(size))
        } else if !is_short() {
            Some(LARGE)
        } else if self.len() < Self::SIP && wanted <= Self::SIP {
            Some(Self::SIP)
        } else {
            let fits = if matches!(claim, Claim::Behind) { has_room } else { has_reserve };
            fits(LARGE).then_some(if wanted > self.len() { wanted } else { LARGE })
        }
    }

    /// Reads once. `wanted` is the size of the frame under way, or 0 if that is not known.
    /// Unless that frame is large, a block of `size` bytes is read into.
    #[inline]
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
        wanted: usize,
        size: usize,
    ) -> Poll<io::Result<usize>> {
        pin!(stream.read_buf(self.room(wanted, size))).poll(cx)
    }

    /// The same for a client. Unless memory is ample, a read stops at the end of a large frame: the
    /// start of the next would keep its block in use, with no room granted to finish it.
    #[inline]
    pub fn poll_read_frame(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
        wanted: usize,
        size: usize,
    ) -> Poll<io::Result<usize>> {
        match wanted > LARGE && wanted > self.len() && !is_ample(0) {
            true => {
                self.poll_read(cx, &mut stream.take((wanted - self.len()) as u64), wanted, size)
            }
            false => self.poll_read(cx, stream, wanted, size),
        }
    }

    /// Gives back what a waiting connection does not need.
    #[inline]
    pub fn settle(&mut self) {
        match (&self.block, self.len()) {
            (None, _) => {}
            (_, 0) => self.replace(None),
            (Some(block), len) if len < LARGE && block.capacity() >= LARGE => self.move_to(len),
            _ => {}
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn feed(&mut self, data: &[u8]) {
        self.move_to(self.len() + data.len());
        self.block.iter_mut().for_each(|block| unshared(block).extend_from_slice(data));
    }

    /// The size of the block that a large frame needs next, unless the present one will do.
    fn next_capacity(&self, wanted: usize) -> Option<usize> {
        let (block, len) = (self.block.as_ref()?, self.len());
        let spare = block.capacity() - block.len();
        let fits = wanted > len && spare >= wanted - len;
        if Rc::strong_count(block) == 1 && (fits || (spare > 0 && self.start == 0)) {
            return None;
        }
        let next = match wanted {
            _ if wanted <= len => len * 2,
            _ if wanted <= len * SLACK => wanted,
            // The last step is the long one, which leaves the least to copy.
            _ => wanted.div_ceil(SLACK).min(len * SLACK),
        };
        Some(next.max(Self::READ_SIZE))
    }

    #[inline]
    fn room(&mut self, wanted: usize, size: usize) -> &mut Vec<u8> {
        let len = self.len();
        match self.block.as_mut().map(Rc::get_mut) {
            None => self.block = Some(acquire(size)),
            // Parsed to its end, so it can be read into again while it is warm.
            Some(Some(block)) if block.len() == self.start && block.capacity() == size => {
                block.clear();
                self.start = 0;
            }
            Some(_) if len < LARGE => self.move_to(size),
            Some(_) => self.next_capacity(wanted).into_iter().for_each(|it| self.move_to(it)),
        }
        unshared(self.block.as_mut().expect("a block was just provided"))
    }

    fn move_to(&mut self, capacity: usize) {
        if self.is_empty() {
            // Released first, so that the same block comes back still warm.
            self.replace(None);
        }
        let mut block = acquire(capacity);
        unshared(&mut block).extend_from_slice(self);
        self.replace(Some(block));
    }

    #[inline]
    fn replace(&mut self, block: Option<Block>) {
        self.start = 0;
        if let Some(old) = std::mem::replace(&mut self.block, block) {
            release(old);
        }
    }
}

impl Deref for Input {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.block.as_ref().map_or(&[], |block| &block[self.start..])
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        self.replace(None);
    }
}
