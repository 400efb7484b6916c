//! A connection in memory, which behaves as TCP does: bytes are late, but never lost or reordered
//! while it lasts.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

/// One direction between two machines, which all their connections share.
pub struct Path {
    /// Nothing that is sent meanwhile arrives before this.
    pub cut_until: Instant,
    /// Until then, one write in eight is held up for as long as `most_hiccup`.
    pub lossy_until: Instant,
    pub most_hiccup: Duration,
    /// Between these times, one write in two takes so much longer, and holds up those behind it.
    pub lag: Option<(Range<Instant>, Duration)>,
    pub most_millis: u64,
    /// How many bytes a connection can have sent that have not been read.
    window: usize,
    rng: Rng,
}

pub type SharedPath = Arc<Mutex<Path>>;

impl Path {
    pub fn new(rng: &mut Rng, window: usize) -> SharedPath {
        let (now, most_millis) = (Instant::now(), [0, 1, 1, 2, 3, 6][rng.usize(..6)]);
        let (cut_until, lossy_until, most_hiccup) = (now, now, Duration::ZERO);
        let (rng, lag) = (rng.fork(), None);
        Arc::new(Mutex::new(Self {
            cut_until,
            lossy_until,
            most_hiccup,
            lag,
            most_millis,
            window,
            rng,
        }))
    }

    /// When something that is sent now arrives.
    pub fn arrival(&mut self) -> Instant {
        let (now, mut most) = (Instant::now(), self.most_millis);
        if now < self.lossy_until && self.rng.usize(..8) == 0 {
            most = self.most_hiccup.as_millis() as u64;
        }
        let lag = self
            .lag
            .as_ref()
            .filter(|it| it.0.contains(&now) && self.rng.bool())
            .map_or(Duration::ZERO, |it| it.1);
        now.max(self.cut_until) + lag + Duration::from_millis(self.rng.u64(..=most))
    }
}

/// What is on its way in one direction.
struct Wire {
    path: SharedPath,
    /// An empty segment ends the stream.
    segments: VecDeque<(Instant, Vec<u8>)>,
    unread: usize,
    /// When the reader learns that the connection was reset.
    reset: Option<Instant>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Wire {
    fn send(&mut self, bytes: &[u8]) {
        let arrival = self.path.lock().arrival();
        self.segments.push_back((arrival, bytes.into()));
        self.unread += bytes.len();
        self.reader.take().into_iter().for_each(Waker::wake);
    }

    /// Drops what has not arrived.
    fn reset(&mut self) {
        let now = Instant::now();
        self.segments.truncate(self.segments.iter().take_while(|it| it.0 <= now).count());
        self.reset.get_or_insert(self.path.lock().arrival());
        self.reader.take().into_iter().for_each(Waker::wake);
    }
}

/// Dropping it resets the connection, as closing a socket that does not linger does.
pub struct End {
    incoming: Arc<Mutex<Wire>>,
    outgoing: Arc<Mutex<Wire>>,
    timer: Pin<Box<Sleep>>,
}

/// The end that sends on `there`, and the end that sends on `back`.
pub fn pair(there: &SharedPath, back: &SharedPath) -> (End, End) {
    let [there, back] = [there, back].map(|path| {
        let (segments, unread, reset, reader, writer) = Default::default();
        Arc::new(Mutex::new(Wire { path: path.clone(), segments, unread, reset, reader, writer }))
    });
    let end = |incoming, outgoing| End {
        incoming,
        outgoing,
        timer: Box::pin(sleep_until(Instant::now())),
    };
    (end(back.clone(), there.clone()), end(there, back))
}

impl AsyncRead for End {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { incoming, timer, .. } = self.get_mut();
        let wire = &mut *incoming.lock();
        wire.reader = Some(cx.waker().clone());
        let Some(next) = wire.segments.front().map(|it| it.0).or(wire.reset) else {
            return Poll::Pending;
        };
        if next > Instant::now() {
            if timer.deadline() != next {
                timer.as_mut().reset(next);
            }
            ready!(timer.as_mut().poll(cx));
        }
        let Some((_, bytes)) = wire.segments.front_mut() else {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        };
        let len = bytes.len().min(buf.remaining());
        buf.put_slice(&bytes[..len]);
        if len < bytes.len() {
            *bytes = bytes.split_off(len);
        } else if len > 0 {
            wire.segments.pop_front();
        }
        wire.unread -= len;
        wire.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for End {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.incoming.lock().reset.is_some_and(|at| at <= Instant::now()) {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let wire = &mut *self.outgoing.lock();
        let len = {
            let path = &mut *wire.path.lock();
            let len = bytes.len().min(path.window.saturating_sub(wire.unread));
            if len > 1 && path.rng.usize(..8) == 0 { path.rng.usize(1..len) } else { len }
        };
        if len > 0 {
            wire.send(&bytes[..len]);
        } else if !bytes.is_empty() {
            wire.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.outgoing.lock().send(&[]);
        Poll::Ready(Ok(()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.outgoing.lock().reset();
        // A writer that waits for this end to read would wait for ever.
        let incoming = &mut *self.incoming.lock();
        incoming.unread = 0;
        incoming.writer.take().into_iter().for_each(Waker::wake);
    }
}
