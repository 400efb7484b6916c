//! Gives a client its task: an accepted socket after its options and TLS, or a dormant one again.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};
use tokio::task::spawn_local;

use super::client::{Client, End};
use super::dormant::{Dormant, stream_of};
use super::seat::Seat;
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
        let own = listener.clone();
        let stream = move || {
            if !matches!(own.address, Address::Unix(_)) {
                socket.set_tcp_nodelay(true)?;
                socket
                    .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(300)))?;
            }
            stream_of(socket.into(), &own)
        };
        Self { stream: Box::new(stream), peer, listener }
    }
}

/// `seat` is kept until the client has gone.
pub(super) async fn serve(
    worker: Rc<Worker>,
    Accepted { stream, peer, listener }: Accepted,
    seat: Seat,
) {
    // Boxed, or every idle client would carry the handshake's state.
    let Ok(stream) = Box::pin(secure(&worker, stream(), &listener)).await else { return };
    worker.totals.opened.add(1);
    spawn_local(attend(Client::new(worker, stream, peer, listener), seat));
}

/// Not an `async fn`, which would have room for the client twice.
#[allow(clippy::manual_async_fn)]
fn attend(mut client: Client, seat: Seat) -> impl Future<Output = ()> {
    async move {
        let end = (&mut client).await;
        let worker = client.worker.clone();
        match (end == End::Idle).then(|| client.into_dormant(seat)).flatten() {
            Some(client) => {
                worker.dormitory.keep(client).into_iter().for_each(|it| wake(&worker, it))
            }
            None => worker.totals.closed.add(1),
        }
    }
}

pub(super) fn wake(worker: &Rc<Worker>, client: Dormant) {
    match Client::from_dormant(worker.clone(), client) {
        Some((client, seat)) => _ = spawn_local(attend(client, seat)),
        None => worker.totals.closed.add(1),
    }
}

pub(super) async fn wake_on_input(worker: Rc<Worker>) {
    worker.dormitory.wake_on_input(|client| wake(&worker, client)).await;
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
