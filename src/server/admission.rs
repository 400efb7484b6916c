//! Turns an accepted socket into a client: socket options, then TLS.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use super::client::Client;
use super::parting::Thorough;
use super::worker::{Seat, Worker};
use crate::config::Listener;
use crate::logging::limited;
use crate::meter::Event;
use crate::net::{Address, Stream};

pub struct Accepted {
    pub socket: Socket,
    pub listener: Arc<Listener>,
}

pub(super) async fn serve(
    worker: Rc<Worker>,
    Accepted { socket, listener }: Accepted,
    _seat: Seat,
) {
    // Boxed, or every idle client would carry the handshake's state.
    let Ok(stream) = Box::pin(open(&worker, socket, &listener)).await else { return };
    let totals = worker.totals.clone();
    totals.opened.add(1);
    Client::new(worker, stream, listener).await;
    totals.closed.add(1);
}

async fn open(worker: &Worker, socket: Socket, listener: &Listener) -> io::Result<Stream> {
    let stream: Stream = match listener.address {
        Address::Unix(_) => Box::new(UnixStream::from_std(socket.into())?),
        _ => {
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(300)))?;
            Box::new(Thorough(TcpStream::from_std(socket.into())?))
        }
    };
    let Some(tls) = &listener.tls else { return Ok(stream) };
    let deadline = worker.tree().generation.config.limits.handshake.duration();
    let secured = tokio::time::timeout(deadline, tls.accept(stream))
        .await
        .unwrap_or_else(|late| Err(late.into()));
    Ok(Box::new(secured.inspect_err(|error| {
        Event::AuthenticationFailed.count();
        limited!(warn, listener = %listener.address, %error, "a TLS handshake failed");
    })?))
}
