//! Listening sockets: binding them, or adopting systemd's, and accepting from them.

use std::cell::Cell;
use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::admission::Accepted;
use super::workers::{Order, Workers};
use crate::generation::{Generation, Proxy};
use crate::logging::limited;
use crate::meter::Event;
use crate::net::Address;
use crate::pool::Descriptors;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

/// The sockets that systemd passed in, and whether each has been asked for.
pub struct Inherited(Vec<(Socket, Cell<bool>)>);

impl Inherited {
    /// Edits the environment, so it must come before any thread starts.
    pub fn take() -> Self {
        let mut passed = listenfd::ListenFd::from_env();
        let socket = |index| {
            let tcp = passed.take_tcp_listener(index).ok().flatten().map(Socket::from);
            let stream = tcp.or_else(|| Some(passed.take_unix_listener(index).ok()??.into()));
            stream.or_else(|| Some(passed.take_udp_socket(index).ok()??.into()))
        };
        Self((0..64).filter_map(socket).map(|socket| (socket, Cell::new(false))).collect())
    }

    pub fn unused(&self) -> impl Iterator<Item = String> {
        let unused = self.0.iter().filter(|(_, used)| !used.get());
        unused.filter_map(|(socket, _)| {
            let address = socket.local_addr().ok()?;
            let path = address.as_pathname().map(|path| path.display().to_string());
            path.or(address.as_socket().map(|it| it.to_string()))
        })
    }

    /// A copy, so that the socket outlives a listener that a reload removes and adds again.
    fn find(&self, address: &SockAddr, kind: Type) -> Option<io::Result<Socket>> {
        let same_ip = |a: SocketAddr, b: SocketAddr| {
            a == b || (a.port() == b.port() && a.ip().is_unspecified() && b.ip().is_unspecified())
        };
        let matches = |socket: &Socket| {
            let Ok(bound) = socket.local_addr() else { return false };
            let same = match bound.as_socket().zip(address.as_socket()) {
                Some((a, b)) => same_ip(a, b),
                None => {
                    bound.as_pathname().is_some() && bound.as_pathname() == address.as_pathname()
                }
            };
            same && socket.r#type().is_ok_and(|it| it == kind)
        };
        let (socket, used) = self.0.iter().find(|(socket, _)| matches(socket))?;
        used.set(true);
        Some(socket.try_clone())
    }
}

pub struct Bound {
    pub socket: Socket,
    _file: Option<SocketFile>,
}

/// A Unix socket's file, removed when the listener goes.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

pub fn bind(
    address: &Address,
    mode: Option<u32>,
    inherited: &Inherited,
    flag: &str,
) -> Result<Bound, String> {
    open(address, mode, inherited).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::AddrInUse => "stop the program that has it, or choose another address",
            ErrorKind::PermissionDenied => {
                "choose a port above 1023, or a folder that this user may write"
            }
            ErrorKind::NotFound => "create the folder, or choose another path",
            _ => "choose an address of this machine",
        };
        format!("cannot listen on {address}: {error}; {fix} with {flag}")
    })
}

fn open(address: &Address, mode: Option<u32>, inherited: &Inherited) -> io::Result<Bound> {
    let kind = if matches!(address, Address::Udp(..)) { Type::DGRAM } else { Type::STREAM };
    let local = match address {
        Address::Unix(path) => SockAddr::unix(path)?,
        Address::Tcp(host, port) | Address::Udp(host, port) => {
            let found = (host.as_str(), *port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
            found.ok_or(ErrorKind::AddrNotAvailable)?.into()
        }
    };
    let bound = match inherited.find(&local, kind) {
        Some(socket) => Bound { socket: socket?, _file: None },
        None => {
            let socket = Socket::new(local.domain(), kind, None)?;
            socket.set_reuse_address(kind == Type::STREAM)?;
            local.as_pathname().map(remove_if_abandoned).transpose()?;
            socket.bind(&local)?;
            let file = local.as_pathname().map(|path| SocketFile(path.into()));
            // Before `listen`, so that nobody connects under the looser default.
            set_mode(address, mode)?;
            if kind == Type::STREAM {
                socket.listen(BACKLOG)?;
            }
            Bound { socket, _file: file }
        }
    };
    bound.socket.set_nonblocking(true)?;
    Ok(bound)
}

pub fn set_mode(address: &Address, mode: Option<u32>) -> io::Result<()> {
    match (address, mode) {
        (Address::Unix(path), Some(mode)) => {
            std::fs::set_permissions(path, Permissions::from_mode(mode))
        }
        _ => Ok(()),
    }
}

/// A socket file that nothing listens on was left by a crash.
fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    if !path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
        return Ok(());
    }
    let probe = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    match probe.connect(&SockAddr::unix(path)?) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => std::fs::remove_file(path),
        _ => Ok(()),
    }
}

/// Serves the socket until this future is dropped.
pub async fn serve(
    bound: Bound,
    address: Address,
    workers: Rc<Workers>,
    proxy: Arc<Proxy>,
) -> io::Result<()> {
    if matches!(address, Address::Udp(..)) {
        let (_alive, end) = tokio::sync::oneshot::channel();
        workers.deal(|_| Order::ServeUdp(bound.socket.into(), address, end));
        return std::future::pending().await;
    }
    // Only its readiness is used: a client is accepted unregistered, for a worker's runtime.
    let (watched, _file) = (TcpStream::from_std(bound.socket.into())?, bound._file);
    loop {
        match watched.async_io(Interest::READABLE, || SockRef::from(&watched).accept()).await {
            Ok((client, peer)) => admit(client, &peer, &address, &workers, &proxy),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                limited!(warn, listener = %address, %error, "cannot accept");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

fn admit(socket: Socket, peer: &SockAddr, address: &Address, workers: &Workers, proxy: &Proxy) {
    let generation = proxy.current.load();
    let Some(listener) = generation.config.listener(address).cloned() else { return };
    let from = peer.as_socket();
    let peer = from.map(|from| from.ip());
    if socket.set_nonblocking(true).is_err() {
    } else if peer.is_some_and(|peer| !listener.allows(peer)) {
        proxy.host.meters.count(Event::ConnectionRefused);
        limited!(warn, listener = %address, peer = peer.map(tracing::field::display), "refused a client that is not in `allow`");
    } else if workers.clients() >= most_clients(&generation, proxy.threads)
        || !Descriptors::can_spare_for_client(&socket)
    {
        proxy.host.meters.count(Event::ConnectionRefused);
        limited!(warn, listener = %address, "refused a client: too many connections");
        let _ = socket.send(b"ERROR Too many open connections\r\n");
    } else {
        workers.deal(|seat| Order::Serve(Accepted::new(socket, from, listener), seat));
    }
}

/// Clients must not take the descriptors that servers, reloads and the admin port need.
fn most_clients(generation: &Generation, workers: usize) -> usize {
    generation.config.limits.max_connections.min(generation.descriptors().most_clients(workers))
}
