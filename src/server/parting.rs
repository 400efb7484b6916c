//! Closing a client's connection without destroying its last replies.
//!
//! The kernel resets a closed socket that has unread input, or is sent more, and a reset throws
//! away what has not left yet. So input is read and dropped until the replies have left and the
//! client has had time to notice the end.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use crate::buffer::LARGE;
use crate::net::Stream;

/// A client that is silent for this long is taken to have finished sending.
const SILENCE: Duration = Duration::from_millis(100);
/// How many such periods a client may go on sending for. Only a reset stops one that never reads.
const MOST_PERIODS: u8 = 10;
const MOST_READS: usize = 16;

#[derive(Default)]
pub struct Parting {
    has_heard: bool,
    has_input_ended: bool,
    /// Set once the last reply has left.
    timer: Option<Pin<Box<Sleep>>>,
    periods: u8,
}

impl Parting {
    /// Drops input, so that a client which reads only after it has written gets to read.
    pub fn discard(&mut self, cx: &mut Context<'_>, stream: &mut Stream) {
        let mut scratch = [std::mem::MaybeUninit::uninit(); LARGE];
        for _ in 0..MOST_READS {
            if self.has_input_ended {
                return;
            }
            let mut read = ReadBuf::uninit(&mut scratch);
            let Poll::Ready(result) = Pin::new(&mut *stream).poll_read(cx, &mut read) else {
                return;
            };
            self.has_heard = true;
            self.has_input_ended = result.is_err() || read.filled().is_empty();
        }
        cx.waker().wake_by_ref();
    }

    /// Ends the output, and is ready when the stream may be dropped.
    pub fn poll_close(&mut self, cx: &mut Context<'_>, stream: &mut Stream) -> Poll<()> {
        if self.timer.is_none() {
            // TLS may still hold the last replies, and ends with a notice of its own.
            self.has_input_ended |= ready!(Pin::new(stream).poll_shutdown(cx)).is_err();
            self.has_heard = false;
        }
        while !self.has_input_ended {
            ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(SILENCE))).as_mut().poll(cx));
            self.periods += 1;
            if !std::mem::take(&mut self.has_heard) || self.periods == MOST_PERIODS {
                break;
            }
            self.timer = Some(Box::pin(sleep(SILENCE)));
        }
        Poll::Ready(())
    }
}

/// A TCP stream that takes all that the kernel has room for, and whose shutdown waits until the
/// kernel has sent what was written.
pub struct Thorough(pub TcpStream);

impl Thorough {
    /// A full socket is reported writable only once a third of its megabytes have left. Until
    /// then, a client that reads slowly would look like one that has stalled.
    #[cold]
    fn squeeze_in(&self, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        match SockRef::from(&self.0).send_vectored_with_flags(parts, libc::MSG_NOSIGNAL) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            sent => Poll::Ready(sent),
        }
    }

    /// Succeeds when nothing is unsent, or when no input can come that would cause a reset.
    fn check_sent(&self) -> io::Result<()> {
        // With this mark, the socket is writable only while nothing is unsent.
        SockRef::from(&self.0).set_tcp_notsent_lowat(1)?;
        let socket = PollFd::new(&self.0, PollFlags::OUT | PollFlags::RDHUP);
        match poll(&mut [socket], Some(&Timespec::default()))? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        }
    }
}

impl AsyncRead for Thorough {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Thorough {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.0).poll_write(cx, bytes);
        if written.is_pending() { self.squeeze_in(&[IoSlice::new(bytes)]) } else { written }
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.0).poll_write_vectored(cx, parts);
        if written.is_pending() { self.squeeze_in(parts) } else { written }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The first check is outside `try_io`, which makes none while the socket is full.
        let mut sent = self.check_sent();
        while sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            ready!(self.0.poll_write_ready(cx))?;
            sent = self.0.try_io(Interest::WRITABLE, || self.check_sent());
        }
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
