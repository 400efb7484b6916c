//! A real memcached that can fail for one proxy and serve another.
//!
//! Proxies must name a server alike, so all of them come through one Unix socket, which tells the
//! process at its other end.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::sync::{oneshot, watch};

use crate::support::{Client, Memcached, Proxy, wait_until};

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Connections are closed, and what they held is dropped. The data stay.
    Cut,
    /// Requests are held until the fault ends.
    Stalled,
    /// The same for a request that has this text, and those behind it on its connection.
    Holding(&'static str),
}

/// The fault, and the one process that has it if not all do.
#[derive(Clone, Copy, Default)]
struct Rule(Option<Fault>, Option<u32>);

impl Rule {
    fn of(self, process: u32) -> Option<Fault> {
        self.0.filter(|_| self.1.is_none_or(|only| only == process))
    }
}

#[derive(Default)]
struct Notes {
    sent: Vec<u8>,
    /// The process of each open connection.
    open: Vec<u32>,
}

pub struct Gate {
    pub server: Memcached,
    pub address: String,
    rule: watch::Sender<Rule>,
    notes: Arc<Mutex<Notes>>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    _folder: TempDir,
}

impl Gate {
    pub fn start() -> Self {
        let (server, folder) = (Memcached::start(), tempfile::tempdir().unwrap());
        let path = folder.path().join("socket");
        let address = format!("unix:{}", path.display());
        let listener = std::os::unix::net::UnixListener::bind(path).unwrap();
        listener.set_nonblocking(true).unwrap();
        let ((rule, rules), (stop, stopped)) =
            (watch::channel(Rule::default()), oneshot::channel());
        let notes = Arc::<Mutex<Notes>>::default();
        let (port, shared) = (server.port, notes.clone());
        let accept = async move {
            let listener = UnixListener::from_std(listener).unwrap();
            while let Ok((proxy, _)) = listener.accept().await {
                tokio::spawn(connection(proxy, port, rules.clone(), shared.clone()));
            }
        };
        let thread = std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(accept);
            let _ = runtime.block_on(stopped);
        });
        Self { server, address, rule, notes, running: Some((stop, thread)), _folder: folder }
    }

    /// A connection that goes round the gate.
    pub fn direct(&self) -> Client {
        self.server.client()
    }

    pub fn fail(&self, fault: Fault) {
        self.apply(Rule(Some(fault), None));
    }

    /// It works for every other proxy.
    pub fn fail_for(&self, proxy: &Proxy, fault: Fault) {
        self.apply(Rule(Some(fault), Some(proxy.process.0.id())));
    }

    pub fn heal(&self) {
        self.apply(Rule::default());
    }

    fn apply(&self, rule: Rule) {
        self.rule.send_replace(rule);
        wait_until("the connections that are cut close", || {
            self.notes.lock().unwrap().open.iter().all(|it| rule.of(*it) != Some(Fault::Cut))
        });
    }

    /// All that proxies have sent, whether or not it was passed on.
    pub fn sent(&self) -> String {
        String::from_utf8_lossy(&self.notes.lock().unwrap().sent).into()
    }

    pub fn forget_sent(&self) {
        self.notes.lock().unwrap().sent.clear();
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn connection(
    mut proxy: UnixStream,
    port: u16,
    mut rules: watch::Receiver<Rule>,
    notes: Arc<Mutex<Notes>>,
) {
    let process = proxy.peer_cred().unwrap().pid().unwrap() as u32;
    notes.lock().unwrap().open.push(process);
    let mut holds = rules.clone();
    let relay = async {
        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
        server.set_nodelay(true)?;
        let ((mut from_proxy, mut to_proxy), (mut from_server, mut to_server)) =
            (proxy.split(), server.split());
        let requests = async {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(len @ 1..) = from_proxy.read(&mut buffer).await {
                let block = &buffer[..len];
                notes.lock().unwrap().sent.extend(block);
                let passes = |rule: &Rule| match rule.of(process) {
                    Some(Fault::Holding(text)) => !String::from_utf8_lossy(block).contains(text),
                    fault => fault.is_none(),
                };
                let _ = holds.wait_for(passes).await;
                to_server.write_all(block).await?;
            }
            to_server.shutdown().await
        };
        tokio::try_join!(requests, tokio::io::copy(&mut from_server, &mut to_proxy))
    };
    tokio::select! {
        biased;
        _ = rules.wait_for(|rule| rule.of(process) == Some(Fault::Cut)) => {}
        _ = relay => {}
    }
    drop(proxy);
    let open = &mut notes.lock().unwrap().open;
    open.swap_remove(open.iter().position(|it| *it == process).unwrap());
}
