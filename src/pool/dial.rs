//! Opens a byte stream to a server.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream, UnixSocket};

use super::discovery::resolve;
use super::{Descriptors, Remote};
use crate::net::{Address, Stream};

impl Remote {
    /// Where the server's name points. The time that this takes is not the server's.
    pub(super) async fn locate(&self) -> io::Result<Vec<SocketAddr>> {
        match &self.address {
            Address::Unix(_) => Ok(Vec::new()),
            Address::Tcp(host, port) | Address::Udp(host, port) => {
                resolve(host, *port, &self.nameservers).await
            }
        }
    }

    pub(super) async fn dial(&self, found: &[SocketAddr]) -> io::Result<Stream> {
        let stream: Stream = match &self.address {
            Address::Unix(path) => {
                Box::new(spared(UnixSocket::new_stream()?)?.connect(path).await?)
            }
            Address::Tcp(..) | Address::Udp(..) => {
                let stream = connect_to_any(found).await?;
                stream.set_nodelay(true)?;
                let socket = SockRef::from(&stream);
                socket
                    .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
                // Closing then discards unsent writes, which would otherwise arrive after an outage.
                socket.set_linger(Some(Duration::ZERO))?;
                Box::new(stream)
            }
        };
        Ok(match &self.tls {
            Some(tls) => Box::new(tls.connector.connect(tls.name.clone(), stream).await?),
            None => stream,
        })
    }
}

async fn connect_to_any(found: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for &address in found {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        result = async { spared(socket?)?.connect(address).await }.await;
        if result.is_ok() {
            break;
        }
    }
    result
}

fn spared<S: AsRawFd>(socket: S) -> io::Result<S> {
    match Descriptors::can_spare_for_server(&socket) {
        true => Ok(socket),
        false => Err(rustix::io::Errno::MFILE.into()),
    }
}
