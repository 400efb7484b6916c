//! UDP listeners. Each datagram is served as a short-lived client over an in-memory stream.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, oneshot};

use super::client::Client;
use super::worker::Worker;
use crate::buffer::{self, Charge};
use crate::config::Listener;
use crate::meter::Event;
use crate::net::Address;
use crate::protocol::udp::{self, SPLIT_REQUEST};

const LARGEST_DATAGRAM: usize = 64 << 10;
/// Past this, datagrams wait in the kernel, which drops them when it must.
const MOST_IN_FLIGHT: usize = 256;
const LARGEST_REPLY: usize = 2 << 20;
const TOO_LONG: &[u8] = b"SERVER_ERROR reply too large for UDP\r\n";

pub(super) async fn serve(
    worker: Rc<Worker>,
    socket: std::net::UdpSocket,
    address: Address,
    mut end: oneshot::Receiver<()>,
) -> io::Result<()> {
    let socket = Rc::new(UdpSocket::from_std(socket)?);
    let (places, mut datagram) =
        (Arc::new(Semaphore::new(MOST_IN_FLIGHT)), vec![0; LARGEST_DATAGRAM]);
    loop {
        let next =
            async { (places.clone().acquire_owned().await, socket.recv_from(&mut datagram).await) };
        let (place, received) = tokio::select! {
            next = next => next,
            _ = &mut end => return Ok(()),
        };
        let Ok((len, peer)) = received else { continue };
        let listener = worker.tree().generation.config.listener(&address).cloned();
        let Some(listener) = listener.filter(|listener| listener.allows(peer.ip())) else {
            worker.count(Event::ConnectionRefused);
            continue;
        };
        let answer =
            answer(worker.clone(), listener, socket.clone(), datagram[..len].to_vec(), peer);
        let counted = worker.proxy.datagrams.clone();
        tokio::task::spawn_local(async move { (answer.await, place, counted) });
    }
}

async fn answer(
    worker: Rc<Worker>,
    listener: Arc<Listener>,
    socket: Rc<UdpSocket>,
    datagram: Vec<u8>,
    peer: SocketAddr,
) -> io::Result<()> {
    let Some(request) = udp::parse(&datagram) else { return Ok(()) };
    let (mut reply, mut charge) = (Vec::new(), Charge::default());
    if !buffer::may_copy(datagram.len()) {
        return Ok(());
    }
    // The stream holds a copy.
    let request_bytes = 2 * datagram.len();
    charge.set(request_bytes);
    if let Some(commands) = request.commands {
        let (mut ours, theirs) = tokio::io::duplex(LARGEST_DATAGRAM);
        ours.write_all(commands).await?;
        ours.shutdown().await?;
        let collect = async {
            let mut ours = ours;
            while ours.read_buf(&mut reply).await.is_ok_and(|len| len > 0) {
                charge.set(request_bytes + reply.capacity());
                if reply.len() > LARGEST_REPLY
                    || (reply.len() > LARGEST_DATAGRAM && !buffer::has_room(0))
                {
                    return reply = TOO_LONG.into();
                }
            }
        };
        tokio::join!(Client::new(worker, Box::new(theirs), Some(peer), listener), collect);
    } else {
        reply = SPLIT_REQUEST.into();
    }
    for (header, body) in udp::split(request.id, &reply) {
        socket.send_to(&[&header, body].concat(), peer).await?;
    }
    Ok(())
}
