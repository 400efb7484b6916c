//! A client that pipelines random classic and meta commands, and records what comes back.
//!
//! A reply that is not one that its command can have ends the test at once.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{SystemTime, UNIX_EPOCH};

use fastrand::Rng;

use crate::history::{Kind, Operation, UNIT, is_counter, parts};
use crate::support::Client;

pub const KEYS: usize = 48;

pub fn key(index: usize) -> String {
    format!("{}:{}{index}", ["a", "b", "c"][index % 3], if index % 4 == 3 { "n" } else { "t" })
}

pub struct Worker<'a> {
    client: Client,
    number: usize,
    rng: Rng,
    /// Gives both the times and the numbers of operations.
    clock: &'a AtomicU64,
    tokens: HashMap<String, u64>,
    pub history: Vec<Operation>,
}

impl<'a> Worker<'a> {
    pub fn new(client: Client, number: usize, seed: u64, clock: &'a AtomicU64) -> Self {
        let rng = Rng::with_seed(seed * 100 + number as u64);
        Self { client, number, rng, clock, tokens: HashMap::new(), history: Vec::new() }
    }

    fn operation(&self, kind: Kind, key: String, meta: bool) -> Operation {
        let (id, client, reply) = (self.clock.fetch_add(1, SeqCst), self.number, String::new());
        Operation {
            id,
            client,
            kind,
            meta,
            key,
            sent: 0,
            answered: 0,
            reply,
            acknowledged: false,
            value: None,
        }
    }

    /// A few keys are fought over. Most are seldom written, so that a stale copy lives to be read.
    fn random_command(&mut self) -> Vec<Operation> {
        use Kind::*;
        const WRITES: [Kind; 12] =
            [Set, Set, Set, Set, Delete, Add, Add, Replace, Cas, Append, Append, Touch];
        let index = if self.rng.bool() { self.rng.usize(..4) } else { self.rng.usize(..KEYS) };
        let (key, meta) = (key(index), self.rng.bool());
        let kind = match self.rng.usize(..2 + index * index / 32) {
            0 => WRITES[self.rng.usize(..WRITES.len())],
            _ => [Get, Get, Gets][self.rng.usize(..3)],
        };
        let kind = match kind {
            Append if is_counter(&key) => Incr,
            Touch if self.rng.bool() => Gat,
            Cas if !self.tokens.contains_key(&key) => Gets,
            kind => kind,
        };
        let mut command = vec![self.operation(kind, key, meta)];
        if kind == Get && !meta {
            let more = (1..self.rng.usize(..5)).map(|step| self::key((index + 7 * step) % KEYS));
            command.extend(more.map(|key| self.operation(Get, key, false)));
        }
        command
    }

    pub fn random_batch(&mut self) {
        let commands = Vec::from_iter((0..self.rng.usize(1..12)).map(|_| self.random_command()));
        self.run(commands);
    }

    /// One pipelined command on each key. Returns how many were acknowledged or hit.
    pub fn sweep(&mut self, kind: Kind) -> usize {
        self.run(Vec::from_iter(
            (0..KEYS).map(|index| vec![self.operation(kind, key(index), false)]),
        ));
        self.history
            .iter()
            .rev()
            .take(KEYS)
            .filter(|it| it.acknowledged || it.value.is_some())
            .count()
    }

    fn run(&mut self, commands: Vec<Vec<Operation>>) {
        let text = String::from_iter(commands.iter().map(|command| self.render(command)));
        let sent = self.clock.fetch_add(1, SeqCst);
        self.client.send(text + "mn\r\n");
        for mut command in commands {
            match command[0].kind {
                _ if command[0].meta => self.read_meta(&mut command[0]),
                Kind::Get | Kind::Gets | Kind::Gat => self.read_values(&mut command),
                _ => self.read_line(&mut command[0]),
            }
            let answered = self.clock.fetch_add(1, SeqCst);
            self.history.extend(command.into_iter().map(|it| Operation { sent, answered, ..it }));
        }
        assert_eq!(self.client.line(), "MN");
    }

    fn render(&self, command: &[Operation]) -> String {
        let Operation { id, kind, meta, ref key, .. } = command[0];
        let value = match kind {
            Kind::Append => format!(",{id}"),
            _ => (id * if is_counter(key) { UNIT } else { 1 }).to_string(),
        };
        let in_an_hour = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 3600;
        let ttl = if kind == Kind::Add { in_an_hour } else { 0 };
        let (len, token) = (value.len(), self.tokens.get(key).unwrap_or(&0));
        let keys = Vec::from_iter(command.iter().map(|it| &*it.key)).join(" ");
        let ms = |mode: &str| format!("ms {key} {len} F{id} T{ttl} {mode} k O{id}\r\n{value}\r\n");
        match (kind, meta) {
            (Kind::Get, false) => format!("get {keys}\r\n"),
            (Kind::Get, true) => format!("mg {key} v f k O{id}\r\n"),
            (Kind::Gets, false) => format!("gets {key}\r\n"),
            (Kind::Gets, true) => format!("mg {key} v f c k O{id}\r\n"),
            (Kind::Gat, false) => format!("gat 3000 {key}\r\n"),
            (Kind::Gat, true) => format!("mg {key} v f T3000 k O{id}\r\n"),
            (Kind::Touch, false) => format!("touch {key} 3000\r\n"),
            (Kind::Touch, true) => format!("mg {key} T3000 k O{id}\r\n"),
            (Kind::Incr, false) => format!("incr {key} {id}\r\n"),
            (Kind::Incr, true) => format!("ma {key} D{id} v k O{id}\r\n"),
            (Kind::Delete, false) => format!("delete {key}\r\n"),
            (Kind::Delete, true) => format!("md {key} k O{id}\r\n"),
            (Kind::Cas, false) => format!("cas {key} {id} 0 {len} {token}\r\n{value}\r\n"),
            (Kind::Cas, true) => ms(&format!("C{token}")),
            (Kind::Set, true) => ms("MS"),
            (Kind::Add, true) => ms("ME"),
            (Kind::Replace, true) => ms("MR"),
            (Kind::Append, true) => ms("MA"),
            (_, false) => format!(
                "{} {key} {id} {ttl} {len}\r\n{value}\r\n",
                format!("{kind:?}").to_lowercase()
            ),
        }
    }

    fn read_value(
        &mut self,
        operation: &mut Operation,
        len: &str,
        flags: Option<&str>,
        token: Option<&str>,
    ) {
        let value = self.client.line();
        assert_eq!(value.len().to_string(), len, "{operation:?}");
        if operation.kind != Kind::Incr {
            let written_by = parts(&operation.key, &value).map(|parts| parts[0].to_string());
            assert_eq!(flags, written_by.as_deref(), "the flags of {value} in {operation:?}");
        }
        assert_eq!(token.is_some(), operation.kind == Kind::Gets, "{operation:?}");
        self.tokens.extend(token.map(|token| (operation.key.clone(), token.parse().unwrap())));
        operation.value = Some(value);
    }

    fn read_values(&mut self, command: &mut [Operation]) {
        let mut line = self.client.line();
        if line.starts_with("SERVER_ERROR ") {
            return command.iter_mut().for_each(|operation| operation.reply = line.clone());
        }
        for operation in command.iter_mut() {
            let words = Vec::from_iter(line.split(' '));
            if words.len() >= 4 && words[..2] == ["VALUE", &operation.key] {
                operation.reply = "VALUE".into();
                self.read_value(operation, words[3], Some(words[2]), words.get(4).copied());
                line = self.client.line();
            }
        }
        assert_eq!(line, "END", "{command:?}");
    }

    fn read_line(&mut self, operation: &mut Operation) {
        use Kind::*;
        operation.reply = self.client.line();
        operation.acknowledged = match (operation.kind, &*operation.reply) {
            (_, line) if line.starts_with("SERVER_ERROR ") => false,
            (Set | Add | Replace | Cas | Append, "STORED") => true,
            (Delete, "DELETED" | "NOT_FOUND") | (Touch, "TOUCHED") => true,
            (Add | Replace | Append, "NOT_STORED") | (Cas, "EXISTS") => false,
            (Cas | Incr | Touch, "NOT_FOUND") => false,
            (Incr, line) if line.parse::<u64>().is_ok() => {
                operation.value = Some(line.into());
                true
            }
            _ => panic!("wrong reply: {operation:?}"),
        };
    }

    fn read_meta(&mut self, operation: &mut Operation) {
        use Kind::*;
        let line = self.client.line();
        let words = Vec::from_iter(line.split(' '));
        let flag = |name: char| words[1..].iter().find_map(|word| word.strip_prefix(name));
        operation.reply = if words[0] == "SERVER_ERROR" { &line } else { words[0] }.into();
        operation.acknowledged = match (operation.kind, words[0]) {
            (_, "SERVER_ERROR") => return,
            (Get | Gets | Gat | Incr, "VA") => {
                self.read_value(operation, words[1], flag('f'), flag('c'));
                operation.kind == Incr
            }
            (Set | Add | Replace | Cas | Append | Touch | Delete, "HD") | (Delete, "NF") => true,
            (Get | Gets | Gat | Touch, "EN") | (Add | Replace | Append, "NS") => false,
            (Cas, "EX") | (Cas | Incr, "NF") => false,
            _ => panic!("wrong reply: {operation:?}"),
        };
        let echo = format!(" k{} O{}", operation.key, operation.id);
        assert!(line.ends_with(&echo), "wrong reply: {line} to {operation:?}");
    }
}
