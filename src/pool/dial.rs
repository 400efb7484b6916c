//! Opens a byte stream to a server.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use super::Remote;
use super::discovery::resolve;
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
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Tcp(..) | Address::Udp(..) => {
                let stream = TcpStream::connect(found).await?;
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
