//! Turns an accepted socket into a client: socket options, then TLS.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use super::client::Client;
use super::parting::Thorough;
use super::worker::Worker;
use crate::config::Listener;
use crate::logging::limited;
use crate::meter::Event;
use crate::net::{Address, Stream};

/// A client on its way to a worker.
pub struct Accepted {
    /// Run on the worker, since a stream belongs to the runtime that it is made on.
    pub stream: Box<dyn FnOnce() -> io::Result<Stream> + Send>,
    pub peer: Option<SocketAddr>,
    pub listener: Arc<Listener>,
}

impl Accepted {
    pub(super) fn new(socket: Socket, peer: Option<SocketAddr>, listener: Arc<Listener>) -> Self {
        let is_unix = matches!(listener.address, Address::Unix(_));
        Self { stream: Box::new(move || stream_of(socket, is_unix)), peer, listener }
    }
}

fn stream_of(socket: Socket, is_unix: bool) -> io::Result<Stream> {
    if is_unix {
        return Ok(Box::new(UnixStream::from_std(socket.into())?));
    }
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(300)))?;
    Ok(Box::new(Thorough(TcpStream::from_std(socket.into())?)))
}

/// `_seat` is kept until the client has gone.
pub(super) async fn serve(
    worker: Rc<Worker>,
    Accepted { stream, peer, listener }: Accepted,
    _seat: impl Sized,
) {
    // Boxed, or every idle client would carry the handshake's state.
    let Ok(stream) = Box::pin(secure(&worker, stream(), &listener)).await else { return };
    let totals = worker.totals.clone();
    totals.opened.add(1);
    Client::new(worker, stream, peer, listener).await;
    totals.closed.add(1);
}

async fn secure(
    worker: &Worker,
    stream: io::Result<Stream>,
    listener: &Listener,
) -> io::Result<Stream> {
    let stream = stream?;
    let Some(tls) = &listener.tls else { return Ok(stream) };
    let deadline = worker.tree().generation.config.limits.handshake.duration();
    let secured = tokio::time::timeout(deadline, tls.accept(stream))
        .await
        .unwrap_or_else(|late| Err(late.into()));
    Ok(Box::new(secured.inspect_err(|error| {
        worker.count(Event::AuthenticationFailed);
        limited!(warn, listener = %listener.address, %error, "a TLS handshake failed");
    })?))
}
