//! Opens a byte stream to a server.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream, UnixSocket};
use tokio::time::timeout;

use super::{Descriptors, Remote, Tls};
use crate::net::{Address, Stream};

const MOST_UNSENT: u32 = 256 << 10;

pub type Dialling<'a, T> = LocalBoxFuture<'a, io::Result<T>>;

/// The way that a proxy reaches its servers.
pub trait Network: Send + Sync {
    fn locate<'a>(&'a self, remote: &'a Remote) -> Dialling<'a, Vec<SocketAddr>>;
    fn dial<'a>(&'a self, remote: &'a Remote, found: &'a [SocketAddr]) -> Dialling<'a, Stream>;
}

/// The machine's own network.
pub struct Sockets;

impl Network for Sockets {
    fn locate<'a>(&'a self, remote: &'a Remote) -> Dialling<'a, Vec<SocketAddr>> {
        Box::pin(remote.locate())
    }

    fn dial<'a>(&'a self, remote: &'a Remote, found: &'a [SocketAddr]) -> Dialling<'a, Stream> {
        Box::pin(remote.dial(found))
    }
}

impl Remote {
    /// Where the server's name points. The time that this takes is not the server's.
    pub(super) async fn locate(&self) -> io::Result<Vec<SocketAddr>> {
        let (Address::Tcp(host, port) | Address::Udp(host, port)) = &self.address else {
            return Ok(Vec::new());
        };
        match &self.named {
            Some(named) => named.host.addresses(*port).await,
            None => Ok(vec![SocketAddr::new(host.parse().map_err(io::Error::other)?, *port)]),
        }
    }

    pub(super) async fn dial(&self, found: &[SocketAddr]) -> io::Result<Stream> {
        let stream: Stream = match &self.address {
            Address::Unix(path) => {
                Box::new(spared(UnixSocket::new_stream()?)?.connect(path).await?)
            }
            Address::Tcp(..) | Address::Udp(..) => connect_to_any(found, self.timeout).await?,
        };
        secure(stream, self.tls.as_ref()).await
    }
}

pub(super) async fn secure(stream: Stream, tls: Option<&Tls>) -> io::Result<Stream> {
    Ok(match tls {
        Some(tls) => Box::new(tls.connector.connect(tls.name.clone(), stream).await?),
        None => stream,
    })
}

/// Tries the addresses in order. A silent one has a third of `patience` to itself.
pub(super) async fn connect_to_any(found: &[SocketAddr], patience: Duration) -> io::Result<Stream> {
    let (mut untried, mut attempts) = (found.iter(), FuturesUnordered::new());
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        attempts.extend(untried.next().map(|&address| connect(address)));
        match timeout(patience / 3, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(Box::new(stream)),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    let stream = spared(socket?)?.connect(address).await?;
    stream.set_nodelay(true)?;
    let socket = SockRef::from(&stream);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    // What the kernel has yet to send stays small, so a server that reads slowly is seen to read.
    socket.set_tcp_notsent_lowat(MOST_UNSENT)?;
    // Closing then discards unsent writes, which would otherwise arrive after an outage.
    socket.set_linger(Some(Duration::ZERO))?;
    Ok(stream)
}

fn spared<S: AsRawFd>(socket: S) -> io::Result<S> {
    match Descriptors::can_spare_for_server(&socket) {
        true => Ok(socket),
        false => Err(rustix::io::Errno::MFILE.into()),
    }
}
