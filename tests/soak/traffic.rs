//! A client that sends random pipelined batches in one protocol, and checks every reply.

use std::io::Cursor;
use std::net::UdpSocket;

use fastrand::Rng;

use crate::dialects::{binary, classic, meta, read_binary, read_classic, read_meta};
use crate::ledger::{Command, KEYS, LARGE_KEYS, Ledger, Totals};
use crate::support::{Client, PATIENCE};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Classic,
    Meta,
    Binary,
    Udp,
}

pub struct Traffic {
    protocol: Protocol,
    port: u16,
    rng: Rng,
    ledger: Ledger,
    client: Client,
    socket: UdpSocket,
    batches: u64,
    wide_gets: u64,
    reconnects: u64,
}

impl Traffic {
    /// `owner` sets this client's keys apart from the others'.
    pub fn new(protocol: Protocol, port: u16, owner: usize, rng: Rng) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let (ledger, client) = (Ledger::new(owner), Client::connect(port));
        Self {
            protocol,
            port,
            rng,
            ledger,
            client,
            socket,
            batches: 0,
            wide_gets: 0,
            reconnects: 0,
        }
    }

    /// Writes and reads every key, which takes the proxy's stores to their working size.
    pub fn fill(&mut self) {
        for key in self.first_key()..KEYS {
            let set = Command::Set(key, self.ledger.next_version());
            self.run(&[(set, false), (Command::Get(vec![key]), false)]);
        }
    }

    pub fn random_batch(&mut self) {
        self.batches += 1;
        self.ledger.retire(self.rng.usize(..KEYS));
        if self.protocol != Protocol::Udp && self.batches.is_multiple_of(20) {
            self.reconnect();
        }
        let len = self.rng.usize(1..16);
        let mut batch = Vec::from_iter((0..len).map(|_| (self.random_command(), self.rng.bool())));
        if self.batches.is_multiple_of(10) {
            let keys = (0..self.rng.usize(50..150)).map(|_| self.random_key());
            batch.insert(len / 2, (Command::Get(keys.collect()), true));
            self.wide_gets += 1;
        }
        self.run(&batch);
    }

    /// Every other time, the old connection leaves with replies on their way.
    fn reconnect(&mut self) {
        self.reconnects += 1;
        if self.reconnects.is_multiple_of(2) {
            let get = Command::Get((0..2 * LARGE_KEYS).collect());
            self.client.send(self.render(&get, true));
        }
        self.client = Client::connect(self.port);
    }

    /// Large values would overflow a UDP socket's buffer.
    fn first_key(&self) -> usize {
        if self.protocol == Protocol::Udp { LARGE_KEYS } else { 0 }
    }

    /// A few keys meet themselves within a batch. Most rest, so that a stale copy lives to be read.
    fn random_key(&mut self) -> usize {
        match self.rng.bool() {
            true => self.rng.usize(LARGE_KEYS..3 * LARGE_KEYS),
            false => self.rng.usize(self.first_key()..KEYS),
        }
    }

    fn random_command(&mut self) -> Command {
        match self.rng.usize(..12) {
            0 => Command::Delete(self.random_key()),
            1..4 => Command::Set(self.random_key(), self.ledger.next_version()),
            _ => Command::Get((0..self.rng.usize(1..4)).map(|_| self.random_key()).collect()),
        }
    }

    fn render(&self, command: &Command, quiet: bool) -> Vec<u8> {
        match self.protocol {
            Protocol::Classic | Protocol::Udp => classic(command, &self.ledger),
            Protocol::Meta => meta(command, &self.ledger, quiet),
            Protocol::Binary => binary(command, &self.ledger, quiet),
        }
    }

    /// Each command comes with whether it is quiet, where the protocol has that.
    fn run(&mut self, batch: &[(Command, bool)]) {
        let bytes =
            Vec::from_iter(batch.iter().map(|(it, quiet)| self.render(it, *quiet))).concat();
        let mut datagrams = Cursor::new(Vec::new());
        match self.protocol {
            Protocol::Udp => *datagrams.get_mut() = self.exchange_datagrams(&bytes),
            _ => self.client.send(bytes),
        }
        for (command, quiet) in batch {
            let (client, ledger) = (&mut self.client, &self.ledger);
            let outcomes = match self.protocol {
                Protocol::Classic => read_classic(&mut client.0, command, ledger),
                Protocol::Udp => read_classic(&mut datagrams, command, ledger),
                Protocol::Meta => read_meta(&mut client.0, command, ledger, *quiet),
                Protocol::Binary => read_binary(client, command, ledger, *quiet),
            };
            self.ledger.check(command, &outcomes);
        }
        assert_eq!(datagrams.position(), datagrams.get_ref().len() as u64, "a reply too many");
    }

    fn exchange_datagrams(&self, commands: &[u8]) -> Vec<u8> {
        let [high, low] = (self.batches as u16).to_be_bytes();
        self.socket.send(&[&[high, low, 0, 0, 0, 1, 0, 0], commands].concat()).unwrap();
        let (mut replies, mut datagram) = (Vec::new(), [0; 1400]);
        for sequence in 0.. {
            let len = self.socket.recv(&mut datagram).unwrap();
            assert_eq!(datagram[..4], [high, low, 0, sequence]);
            replies.extend_from_slice(&datagram[8..len]);
            if datagram[5] == sequence + 1 {
                break;
            }
        }
        replies
    }

    /// Whether every kind of traffic that this client has in it has happened.
    pub fn has_done_everything(&self) -> bool {
        let Totals { hits, large_hits, misses, writes, .. } = self.ledger.totals;
        let over_tcp = self.protocol == Protocol::Udp || (large_hits > 0 && self.reconnects > 1);
        over_tcp && !hits.contains(&0) && ![misses, writes, self.wide_gets].contains(&0)
    }

    pub fn summary(&self) -> String {
        let Self { protocol, batches, wide_gets, reconnects, .. } = self;
        let Totals { hits, large_hits, misses, writes, failures } = self.ledger.totals;
        format!(
            "{protocol:?}: {batches} batches, {wide_gets} wide gets, {reconnects} reconnects; \
             {} hits ({large_hits} large), {misses} misses, {writes} writes, {failures} failures",
            hits.iter().sum::<u64>()
        )
    }
}
