//! Clients that have been idle for a while, kept as a socket and a few fields.
//!
//! A task and its place in the event loop take over a kilobyte, which adds up with thousands of
//! pooled connections. A *dormant* client has neither. One `epoll` watches them all, and each gets
//! a task again with its next byte.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;

use super::parting::Thorough;
use super::seat::Seat;
use crate::config::Listener;
use crate::net::{Address, Stream};
use crate::protocol::Resting;
use crate::sys;

/// So many are woken in one turn.
const AT_ONCE: usize = 128;
/// The sweeps that a client must be idle for double each time that it is woken, so often at most.
const MOST_DOUBLINGS: u8 = 6;

/// Tells from a worker's sweeps when a client is to become dormant. That costs four system calls,
/// so one that pauses often is given longer.
#[derive(Default)]
pub struct Idleness {
    pub sweep: u8,
    idle_sweeps: u8,
    doublings: u8,
    moved: u32,
}

impl Idleness {
    /// Call once for each sweep, with the bytes that the client has moved.
    pub fn is_long(&mut self, sweep: u8, moved: u64) -> bool {
        let is_idle = std::mem::replace(&mut self.moved, moved as u32) == moved as u32;
        self.idle_sweeps = if is_idle { self.idle_sweeps.saturating_add(1) } else { 0 };
        self.sweep = sweep;
        self.idle_sweeps >= 1 << self.doublings
    }

    pub fn after_waking(&self) -> Self {
        Self {
            doublings: MOST_DOUBLINGS.min(self.doublings + 1),
            sweep: self.sweep,
            ..Self::default()
        }
    }
}

/// It holds no memory of its own, which would pin the pages that its task was on.
pub struct Dormant {
    pub socket: OwnedFd,
    pub client: u64,
    pub peer: Option<SocketAddr>,
    pub listener: Arc<Listener>,
    pub parser: Resting,
    pub idleness: Idleness,
    pub seat: Seat,
}

/// Whether the socket is all that there is to the stream, as it is without TLS.
pub fn is_bare(stream: &Stream) -> bool {
    let stream: &dyn Any = &**stream;
    stream.is::<Thorough>() || stream.is::<UnixStream>()
}

/// Takes a bare stream out of the event loop.
pub fn socket_of(stream: Stream) -> io::Result<OwnedFd> {
    match (stream as Box<dyn Any>).downcast::<Thorough>() {
        Ok(tcp) => Ok(tcp.0.into_std()?.into()),
        Err(other) => {
            let unix = other.downcast::<UnixStream>().or(Err(io::ErrorKind::Unsupported))?;
            Ok(unix.into_std()?.into())
        }
    }
}

/// Puts a socket into this thread's event loop.
pub fn stream_of(socket: OwnedFd, listener: &Listener) -> io::Result<Stream> {
    Ok(match listener.address {
        Address::Unix(_) => Box::new(UnixStream::from_std(socket.into())?),
        _ => Box::new(Thorough(TcpStream::from_std(socket.into())?)),
    })
}

/// One worker's dormant clients.
#[derive(Default)]
pub struct Dormitory {
    clients: RefCell<HashMap<RawFd, Dormant>>,
    /// Made for the first, since most workers never have one.
    epoll: OnceCell<AsyncFd<OwnedFd>>,
    has_opened: Notify,
}

impl Dormitory {
    /// Gives the client back if it cannot be watched.
    pub fn keep(&self, client: Dormant) -> Option<Dormant> {
        if self.watch(&client.socket).is_err() {
            return Some(client);
        }
        self.clients.borrow_mut().insert(client.socket.as_raw_fd(), client)
    }

    fn watch(&self, socket: &OwnedFd) -> io::Result<()> {
        if self.epoll.get().is_none() {
            let epoll = epoll::create(CreateFlags::CLOEXEC)?;
            _ = self.epoll.set(sys::watch_input(epoll)?);
            self.has_opened.notify_one();
        }
        let data = EventData::new_u64(socket.as_raw_fd() as u64);
        Ok(self
            .epoll
            .get()
            .into_iter()
            .try_for_each(|it| epoll::add(it, socket, data, EventFlags::IN))?)
    }

    fn take(&self, socket: RawFd) -> Option<Dormant> {
        let clients = &mut *self.clients.borrow_mut();
        let client = clients.remove(&socket)?;
        _ = epoll::delete(self.epoll.get()?, &client.socket);
        if clients.len() < clients.capacity() / 4 {
            clients.shrink_to_fit();
        }
        Some(client)
    }

    pub fn take_all(&self) -> Vec<Dormant> {
        let sockets = Vec::from_iter(self.clients.borrow().keys().copied());
        sockets.into_iter().filter_map(|it| self.take(it)).collect()
    }

    /// For ever: hands over each client that sends something, or leaves.
    pub async fn wake_on_input(&self, wake: impl Fn(Dormant)) -> Option<()> {
        self.has_opened.notified().await;
        let (epoll, mut events) = (self.epoll.get()?, Vec::with_capacity(AT_ONCE));
        loop {
            let mut ready = epoll.readable().await.ok()?;
            let found = epoll::wait(epoll, spare_capacity(&mut events), Some(&Timespec::default()));
            if found.is_ok_and(|count| count < AT_ONCE) {
                ready.clear_ready();
            }
            events.drain(..).filter_map(|it| self.take(it.data.u64() as RawFd)).for_each(&wake);
            tokio::task::yield_now().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_pauses_often_must_be_idle_for_longer() {
        let (mut idleness, mut waits) = (Idleness::default(), Vec::new());
        for _ in 0..8 {
            assert!(!idleness.is_long(0, 10) && !idleness.is_long(1, 20));
            waits.extend((1..).find(|&sweep| idleness.is_long(sweep, 20)));
            idleness = idleness.after_waking();
        }
        assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 64]);
    }
}
