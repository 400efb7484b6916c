//! A model memcached as a machine on the network, which can stall, misbehave and die.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::check::Arrivals;
use super::fleet::events::Landing;
use super::history::{MIRRORED, unrepeatable};
use super::log::Log;
use super::memcached::{Command, Memcached};
use super::pipe::{self, End, SharedPath};

/// What a server does to one reply in four.
#[derive(Clone, Copy, Debug)]
pub enum Mischief {
    Garbage,
    AnotherKey,
    HangUp,
    HangUpMidway,
    /// Does not carry the command out.
    Error,
}

pub struct Machine {
    number: usize,
    pub memcached: Memcached,
    pub dead_until: Instant,
    pub stalled_until: Instant,
    pub mischief: Option<(Mischief, Instant)>,
    pub arrivals: Arrivals,
    /// A proxy has given back the right to recompute an item.
    pub has_got_right_back: bool,
    connections: JoinSet<io::Result<()>>,
    rng: Rng,
    log: Log,
}

#[derive(Clone)]
pub struct Server(pub Arc<Mutex<Machine>>);

impl Machine {
    /// Resets every connection, and with it what was sent but not yet carried out.
    pub fn hang_up(&mut self) {
        self.connections.abort_all();
    }

    pub fn kill(&mut self, until: Instant) {
        self.hang_up();
        self.lose(Memcached::restart);
        self.dead_until = until;
    }

    pub fn lose(&mut self, items: impl FnOnce(&mut Memcached)) {
        items(&mut self.memcached);
        self.log.events().losses.push((self.number, self.log.now()));
    }

    /// Returns whether the connection goes on.
    fn answer(&mut self, proxy: usize, command: &Command<'_>, out: &mut Vec<u8>) -> bool {
        let (line, start) = (command.line, out.len());
        let mischief = self.mischief.filter(|it| Instant::now() < it.1 && self.rng.usize(..4) == 0);
        match mischief {
            // A server that refuses a flush is known to serve stale values.
            Some((Mischief::Error, _)) if line.contains(':') => {
                out.extend(b"SERVER_ERROR busy\r\n")
            }
            _ => self.memcached.run(command, self.log.unix_time().as_secs() as i64, out),
        }
        self.record(proxy, command, &out[start..]);
        self.log.events().watch([self.number, proxy], command, &out[start..], self.log.now());
        self.log.note(|| {
            let reply = out[start..].split(|&byte| byte == b'\r').next().unwrap_or_default();
            let (reply, mischief) =
                (reply.escape_ascii(), mischief.map(|it| format!(" but {:?}", it.0)));
            format!(
                "    server {} from {proxy}: {line} -> {reply}{}",
                self.number,
                mischief.unwrap_or_default()
            )
        });
        match mischief.map(|it| it.0) {
            None | Some(Mischief::Error) => return true,
            Some(Mischief::Garbage) => _ = out.splice(start.., *b"\x01garbage\r\n"),
            Some(Mischief::AnotherKey) => {
                _ = out.splice(start.., *b"VALUE other 0 1\r\n0\r\nEND\r\n")
            }
            Some(Mischief::HangUp) => out.truncate(start),
            Some(Mischief::HangUpMidway) => out.truncate(self.rng.usize(start..out.len())),
        }
        matches!(mischief, Some((Mischief::Garbage | Mischief::AnotherKey, _)))
    }

    fn record(&mut self, machine: usize, command: &Command<'_>, reply: &[u8]) {
        let line = command.line;
        let flags = line.splitn(3, ' ').nth(2);
        let is_background = matches!(flags, Some("c t u k" | "v f t u c k" | "u k"));
        self.arrivals.has_borrowed |= is_background && reply.windows(3).any(|it| it == b" W\r");
        self.has_got_right_back |= line.starts_with("md ") && line.contains(" I C");
        // `chunk` appends under a token, and again if that is refused.
        if !(line.starts_with("get") || (line.ends_with(" MA") && reply.starts_with(b"EX"))) {
            self.arrivals.unrepeatable.extend(unrepeatable(line, command.data));
        }
        if !command.data.is_empty()
            && matches!(&reply[..2], b"ST" | b"HD")
            && !line.contains(MIRRORED)
        {
            let id = command.item_flags().into();
            self.arrivals.stored.push(id);
            let adds = line.starts_with("add") || line.contains(" ME");
            let is_copy = adds && unrepeatable(line, command.data).is_none();
            let landing = Landing { server: self.number, machine, at: self.log.now(), is_copy };
            self.log.events().landings.entry(id).or_default().push(landing);
        }
    }
}

impl Server {
    pub fn new(number: usize, item_limit: usize, rng: &mut Rng, log: &Log) -> Self {
        Self(Arc::new(Mutex::new(Machine {
            number,
            memcached: Memcached::new(item_limit, (number as u64 + 1) * 1_000_000_000),
            dead_until: Instant::now(),
            stalled_until: Instant::now(),
            mischief: None,
            arrivals: Arrivals::default(),
            has_got_right_back: false,
            connections: JoinSet::new(),
            rng: rng.fork(),
            log: log.clone(),
        })))
    }

    pub async fn connect(&self, proxy: usize, [there, back]: &[SharedPath; 2]) -> io::Result<End> {
        for path in [there, back] {
            let arrival = path.lock().arrival();
            sleep_until(arrival).await;
        }
        let machine = &mut *self.0.lock();
        if Instant::now() < machine.dead_until {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (near, far) = pipe::pair(there, back);
        machine.connections.spawn(self.clone().serve(proxy, far));
        Ok(near)
    }

    async fn serve(self, proxy: usize, mut stream: End) -> io::Result<()> {
        let (mut input, mut out, mut is_open) = (Vec::with_capacity(1024), Vec::new(), true);
        while is_open && stream.read_buf(&mut input).await? > 0 {
            while let Some(end) = self.end_of_stall() {
                sleep_until(end).await;
            }
            let mut used = 0;
            while let Some(command) = Command::parse(&input[used..]).filter(|_| is_open) {
                is_open = self.0.lock().answer(proxy, &command, &mut out);
                used += command.len;
            }
            input.drain(..used);
            stream.write_all(&std::mem::take(&mut out)).await?;
        }
        // Dropping the stream now would take back the last replies.
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
    }

    /// After a stall its connections go on in any order.
    fn end_of_stall(&self) -> Option<Instant> {
        let Machine { stalled_until, rng, .. } = &mut *self.0.lock();
        (Instant::now() < *stalled_until)
            .then(|| *stalled_until + Duration::from_millis(rng.u64(..3)))
    }
}
