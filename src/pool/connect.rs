//! How a server is reached, and the opening of a connection to it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::discovery::resolve;
use crate::net::{Address, Stream};
use crate::store::Store;

/// The first release whose meta commands have their final syntax.
const FIRST_META: [u32; 3] = [1, 6, 10];

pub enum Endpoint {
    Remote(Remote),
    /// `unplugged` lets a route test take the store down.
    Embedded {
        store: Arc<Store>,
        unplugged: AtomicBool,
    },
}

impl Endpoint {
    pub fn embedded(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self::Embedded { store, unplugged: AtomicBool::new(false) })
    }
}

/// Two pools that agree on all of this share their connections to the server.
#[derive(Clone, PartialEq)]
pub struct Remote {
    pub address: Address,
    /// Empty for the system's resolver.
    pub nameservers: Vec<SocketAddr>,
    pub timeout: Duration,
    pub connections: usize,
    pub max_requests: usize,
    pub max_bytes: usize,
    pub tls: Option<Tls>,
    /// The user name, a space and the password.
    pub credentials: Option<String>,
}

#[derive(Clone)]
pub struct Tls {
    pub connector: TlsConnector,
    pub name: ServerName<'static>,
    /// Of the files that the connector was built from.
    pub fingerprint: u64,
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, self.fingerprint) == (&other.name, other.fingerprint)
    }
}

pub struct Connection {
    pub stream: Stream,
    pub speaks_meta: bool,
}

impl Remote {
    /// Connects and waits for an answer to `version`, so that a stalled server is sent no write.
    pub async fn connect(&self) -> io::Result<Connection> {
        tokio::time::timeout(self.timeout, async {
            let mut stream = self.dial().await?;
            if let Some(credentials) = &self.credentials {
                // memcached takes a set as the login; the expiry keeps other servers from storing it.
                let login =
                    format!("set shuntly:login 0 -1 {}\r\n{credentials}\r\n", credentials.len());
                if exchange(&mut stream, &login).await? != "STORED" {
                    return Err(refusal("the server refused the user name or password"));
                }
            }
            let version = exchange(&mut stream, "version\r\n").await?;
            if version.contains("unauthenticated") {
                return Err(refusal("the server requires a user name and password"));
            }
            Ok(Connection { stream, speaks_meta: speaks_meta(&version) })
        })
        .await?
    }

    async fn dial(&self) -> io::Result<Stream> {
        let stream: Stream = match &self.address {
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Tcp(host, port) | Address::Udp(host, port) => {
                let found = resolve(host, *port, &self.nameservers).await?;
                let stream = TcpStream::connect(found.as_slice()).await?;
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

fn refusal(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason)
}

/// Sends one command and returns its one-line reply.
async fn exchange(stream: &mut Stream, command: &str) -> io::Result<String> {
    stream.write_all(command.as_bytes()).await?;
    stream.flush().await?;
    let mut line = Vec::with_capacity(128);
    while !line.contains(&b'\n') {
        if line.len() > 1024 || stream.read_buf(&mut line).await? == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "no answer to the handshake"));
        }
    }
    Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
}

/// An older server would run the value of an `ms` as commands. Other programs get the benefit
/// of the doubt.
fn speaks_meta(version: &str) -> bool {
    let numbers = version.trim_start_matches("VERSION ").split(['.', '-', ' ']);
    let release: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
    release.first() != Some(&1) || release.as_slice() >= FIRST_META.as_slice()
}
