//! Makes TLS records end where requests do.
//!
//! If memcached before 1.6.39 takes only part of a record, as it does for the end of a value, the
//! rest lies decrypted in OpenSSL while it waits for the socket. So a record holds either whole
//! requests, which it reads in one go, or a part of one request and nothing more.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;

use super::{Owner, Queue};
use crate::net::Stream;
use crate::protocol::Expected;

/// The most that a record holds, and the size of memcached's read buffer.
const RECORD: u64 = 16 << 10;

/// Shortens each write, since the end of a write is the end of a record.
pub(super) struct Records<'a> {
    stream: &'a mut Stream,
    waiting: &'a VecDeque<(Expected, Owner)>,
    audit_offset: u64,
    written: u64,
    end: u64,
}

impl Records<'_> {
    pub fn write(
        cx: &mut Context<'_>,
        queue: &mut Queue,
        stream: &mut Stream,
    ) -> Poll<io::Result<()>> {
        let (written, end, audit_offset) = (queue.out.written(), queue.end(), queue.audit_offset);
        let mut records = Records { stream, waiting: &queue.waiting, audit_offset, written, end };
        queue.out.poll_write(cx, &mut records)
    }

    /// How much the next write may take.
    fn allowance(&self) -> usize {
        let unwritten = self.waiting.partition_point(|(_, owner)| owner.offset < self.written);
        let lines = self.waiting.range(unwritten..).filter(|(next, _)| !next.is_merged());
        let audit = Some(self.audit_offset).filter(|&offset| offset >= self.written.max(1));
        let mut starts = lines.map(|(_, owner)| owner.offset).chain(audit).chain([self.end]);
        let mut cut = starts.next().unwrap_or(self.end);
        if cut == self.written {
            cut = starts.next().unwrap_or(self.end);
            cut = starts.take_while(|&start| start <= self.written + RECORD).last().unwrap_or(cut);
        }
        (cut - self.written) as usize
    }
}

impl AsyncWrite for Records<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // A large value and the text on both sides of it.
        let (mut allowed, mut left) = ([IoSlice::new(&[]); 3], self.allowance());
        for (slice, part) in allowed.iter_mut().zip(parts) {
            *slice = IoSlice::new(&part[..part.len().min(left)]);
            left -= slice.len();
        }
        let taken = ready!(Pin::new(&mut *self.stream).poll_write_vectored(cx, &allowed))?;
        self.written += taken as u64;
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
