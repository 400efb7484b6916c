//! A client that pipelines the simulation's commands over a real socket, and records what comes
//! back. A reply that is not one that its command can have ends the test at once.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{SystemTime, UNIX_EPOCH};

use fastrand::Rng;

use crate::history::{Key, Kind, Operation};
use crate::support::Client;
use crate::wire::{self, Unread};
use crate::workload::Workload;

pub const KEYS: usize = 48;

pub fn keys() -> Vec<Key> {
    let name = |index: usize| {
        format!("{}:{}{index}", ["a", "b", "c"][index % 3], if index % 4 == 3 { "n" } else { "t" })
    };
    (0..KEYS).map(|index| Key { name: name(index), ..Key::default() }).collect()
}

pub struct Recorder<'a> {
    client: Client,
    number: u64,
    workload: Workload,
    /// Gives both the times and the numbers of operations.
    clock: &'a AtomicU64,
    pub history: Vec<Operation>,
}

impl<'a> Recorder<'a> {
    pub fn new(client: Client, number: u64, seed: u64, clock: &'a AtomicU64) -> Self {
        let workload = Workload::new(Rng::with_seed(seed * 100 + number), keys());
        Self { client, number, workload, clock, history: Vec::new() }
    }

    pub fn random_batch(&mut self) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let batch = self.workload.batch(self.history.len() % 4, now);
        self.run(batch);
    }

    /// One pipelined command on each key. Returns how many were acknowledged or hit.
    pub fn sweep(&mut self, kind: Kind) -> usize {
        self.run(self.workload.sweep(kind));
        self.history.iter().rev().take(KEYS).filter(|it| it.is_done()).count()
    }

    fn run(&mut self, mut batch: Vec<Vec<Operation>>) {
        let (mut bytes, tick) = (Vec::new(), || self.clock.fetch_add(1, SeqCst));
        batch.iter_mut().flatten().for_each(|it| (it.id, it.connection) = (tick(), self.number));
        batch.iter().for_each(|command| wire::render(&mut bytes, command));
        wire::render_end(&mut bytes, false);
        let sent = tick();
        self.client.send(bytes);
        for mut command in batch {
            let mut input = String::new();
            while let Err(unread) = wire::read(input.as_bytes(), &mut command) {
                if let Unread::Wrong(what) = unread {
                    panic!("wrong reply: {what}, in {input:?} to {}", command[0]);
                }
                input += &(self.client.line() + "\r\n");
            }
            let answered = tick();
            command.iter().for_each(|it| self.workload.learn(it));
            self.history.extend(command.into_iter().map(|it| Operation { sent, answered, ..it }));
        }
        assert_eq!(self.client.line(), "MN");
    }
}
