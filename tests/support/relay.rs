//! A real memcached behind a relay that injects faults and records what the proxy sends.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};

use super::{Client, Memcached, wait_until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// `kill -9`. The server comes back empty.
    Killed,
    /// Every connection is closed. The data stay.
    Cut,
    /// Requests are held, and delivered when the fault ends.
    Stalled,
    /// The same, except for the handshake.
    OnlyVersion,
    /// Requests are carried out, and their replies held.
    Mute,
    /// The same for a reply that has this text, and those behind it on its connection.
    Holding(&'static str),
    /// Each block of replies is held for up to this long.
    Late(Duration),
    /// Each block of requests is held for this long.
    Delayed(Duration),
    Pieces,
    Garbage,
}

const GARBAGE: [&[u8]; 5] = [
    b"ERROR\r\n",
    b"\xff\x00\xfe\n",
    b"VALUE stranger 0 1\r\nx\r\nEND\r\n",
    b"VA 99999999999999999999\r\n",
    b"VALU",
];

/// What came in on one connection.
type Transcript = Arc<Mutex<Vec<u8>>>;

/// What all the connections of a relay note together.
#[derive(Default)]
struct Notes {
    sent: Mutex<Vec<u8>>,
    has_held: AtomicBool,
}

pub struct Relay {
    port: u16,
    pub server: Memcached,
    fault: watch::Sender<Fault>,
    transcripts: Arc<Mutex<Vec<Transcript>>>,
    notes: Arc<Notes>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Relay {
    pub fn start() -> Self {
        let server = Memcached::start();
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (port, upstream) = (listener.local_addr().unwrap().port(), server.port);
        let ((fault, faults), (stop, stopped)) = (watch::channel(Fault::None), oneshot::channel());
        let transcripts = Arc::<Mutex<Vec<Transcript>>>::default();
        let notes = Arc::<Notes>::default();
        let (all, shared) = (transcripts.clone(), notes.clone());
        let accept = async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((proxy, _)) = listener.accept().await {
                let transcript = Transcript::default();
                all.lock().unwrap().push(transcript.clone());
                tokio::spawn(connection(
                    proxy,
                    upstream,
                    faults.clone(),
                    transcript,
                    shared.clone(),
                ));
            }
        };
        let thread = std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(accept);
            let _ = runtime.block_on(stopped);
        });
        Self { port, server, fault, transcripts, notes, running: Some((stop, thread)) }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// A connection that goes round the relay.
    pub fn direct(&self) -> Client {
        self.server.client()
    }

    pub fn fault(&self) -> Fault {
        *self.fault.borrow()
    }

    pub fn inject(&mut self, fault: Fault) {
        if self.fault() == Fault::Killed {
            self.server = Memcached::on(self.server.port, &[]);
        }
        if fault == Fault::Killed {
            self.server.process.kill();
        }
        self.fault.send_replace(fault);
        if matches!(fault, Fault::Cut | Fault::Killed) {
            let is_over = |transcript: &Transcript| Arc::strong_count(transcript) == 1;
            wait_until("the connections close", || {
                self.transcripts.lock().unwrap().iter().all(is_over)
            });
        }
    }

    /// What the proxy has sent, by connection, whether or not it was passed on.
    pub fn transcripts(&self) -> Vec<String> {
        let text = |it: &Transcript| String::from_utf8_lossy(&it.lock().unwrap()).into_owned();
        self.transcripts.lock().unwrap().iter().map(text).collect()
    }

    /// What the proxy has sent on any connection since the last call, in the order that it came.
    pub fn take_sent(&self) -> String {
        String::from_utf8(std::mem::take(&mut self.notes.sent.lock().unwrap())).unwrap()
    }

    /// Whether [`Fault::Holding`] has met its text.
    pub fn has_held(&self) -> bool {
        self.notes.has_held.load(SeqCst)
    }

    pub fn times_sent(&self, text: &str) -> usize {
        self.transcripts().iter().map(|transcript| transcript.matches(text).count()).sum()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn until(faults: &mut watch::Receiver<Fault>, holds: impl Fn(Fault) -> bool) -> Fault {
    faults.wait_for(|fault| holds(*fault)).await.map_or(Fault::Cut, |fault| *fault)
}

async fn connection(
    mut proxy: TcpStream,
    upstream: u16,
    mut faults: watch::Receiver<Fault>,
    transcript: Transcript,
    notes: Arc<Notes>,
) {
    let closes = |fault| matches!(fault, Fault::Cut | Fault::Killed);
    if closes(*faults.borrow()) {
        return;
    }
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", upstream)).await else { return };
    let _ = (proxy.set_nodelay(true), server.set_nodelay(true));
    let ((from_proxy, to_proxy), (from_server, to_server)) = (proxy.split(), server.split());
    let requests = pass_requests(from_proxy, to_server, faults.clone(), &transcript, &notes);
    let replies = pass_replies(from_server, to_proxy, faults.clone(), &notes.has_held);
    tokio::select! {
        biased;
        _ = until(&mut faults, closes) => {}
        () = requests => {}
        () = replies => {}
    }
    // Before the transcript, by which `inject` knows that it is closed.
    drop(proxy);
}

/// Never returns: as with a real server, the connection ends once its requests are carried out.
async fn pass_requests(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Fault>,
    transcript: &Transcript,
    notes: &Notes,
) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut buffer).await {
        let block = &buffer[..len];
        transcript.lock().unwrap().extend(block);
        notes.sent.lock().unwrap().extend(block);
        let passes = |fault| match fault {
            Fault::OnlyVersion => block == b"version\r\nmn\r\n",
            // What is held is lost with its connection.
            fault => !matches!(fault, Fault::Stalled | Fault::Cut | Fault::Killed),
        };
        if let Fault::Delayed(delay) = until(&mut faults, passes).await {
            tokio::time::sleep(delay).await;
        }
        let _ = to.write_all(block).await;
    }
    let _ = to.shutdown().await;
    std::future::pending().await
}

async fn pass_replies(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Fault>,
    has_held: &AtomicBool,
) {
    let (mut buffer, mut garbled) = (vec![0; 1 << 16], false);
    while let Ok(len @ 1..) = from.read(&mut buffer).await {
        let mut block = &buffer[..len];
        let mut piece = len;
        let passes = |fault| match fault {
            Fault::Holding(text) if block.windows(text.len()).any(|it| it == text.as_bytes()) => {
                has_held.store(true, SeqCst);
                false
            }
            fault => fault != Fault::Mute,
        };
        match until(&mut faults, passes).await {
            _ if garbled => continue,
            Fault::Late(most) => tokio::time::sleep(most.mul_f64(fastrand::f64())).await,
            Fault::Pieces => piece = fastrand::usize(1..8),
            Fault::Garbage => (block, garbled) = (GARBAGE[fastrand::usize(..GARBAGE.len())], true),
            _ => {}
        }
        for piece in block.chunks(piece) {
            let _ = to.write_all(piece).await;
            tokio::task::yield_now().await;
        }
    }
}
