//! Picks one client's commands.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::history::{Key, Kind, Kind::*, Operation, Protocol, is_counter};

const MAX_KEY: usize = 250;
const WRITES: [Kind; 14] =
    [Set, Set, Set, Set, Set, Delete, Delete, Add, Replace, Cas, Append, Append, Touch, Gat];

pub struct Workload {
    rng: Rng,
    keys: Vec<Key>,
    pub is_binary: bool,
    /// Whether it sends quiet commands, and items with a short life.
    pub is_varied: bool,
    /// Kinds that it sends besides the usual ones, each as often as a usual one.
    pub extras: Vec<Kind>,
    /// The last token of each key, and the value that it came with.
    tokens: BTreeMap<String, (Option<u64>, Option<String>)>,
}

impl Workload {
    pub fn new(rng: Rng, keys: Vec<Key>) -> Self {
        let (is_binary, is_varied, extras, tokens) = Default::default();
        Self { rng, keys, is_binary, is_varied, extras, tokens }
    }

    pub fn learn(&mut self, read: &Operation) {
        if read.kind.retrieves() && read.token.is_some() {
            self.tokens.insert(read.key.clone(), (read.token, read.value.clone()));
        }
    }

    /// One plain command on each key.
    pub fn sweep(&self, kind: Kind) -> Vec<Vec<Operation>> {
        let keys = self.keys.iter().filter(|key| self.can_send(key));
        keys.map(|key| vec![self.plain(kind, key)]).collect()
    }

    /// Makes some keys stale, and asks who recomputes them after a command that cannot.
    pub fn stale_batch(&mut self) -> Vec<Vec<Operation>> {
        let mut batch = Vec::new();
        for key in self.rng.choose_multiple(&self.keys, 2) {
            let between = if is_counter(&key.name) && self.rng.bool() { Incr } else { Get };
            let meta = |kind| Operation { protocol: Protocol::Meta, ..self.plain(kind, key) };
            let [set, between] = [Set, between].map(|kind| self.plain(kind, key));
            batch.extend([set, meta(MarkStale), between, meta(Get), meta(Get)].map(|it| vec![it]));
        }
        batch
    }

    /// Clients that give the same `focus` fight over the same key. `now` is in Unix seconds.
    pub fn batch(&mut self, focus: usize, now: u64) -> Vec<Vec<Operation>> {
        let (mut index, len) = (focus % self.keys.len(), self.rng.usize(1..8));
        let next = |_| {
            // Commands on one key in a row test the order within a pipeline.
            let mut stays = self.rng.usize(..5) < 2;
            while !(std::mem::replace(&mut stays, true) && self.can_send(&self.keys[index])) {
                index = self.rng.usize(..self.keys.len());
            }
            self.command(index, index == focus % self.keys.len(), now)
        };
        (0..len).map(next).collect()
    }

    /// The binary protocol has no long keys, and a client needs some key to send.
    pub fn can_be_binary(&self) -> bool {
        self.keys.iter().any(|key| key.name.len() <= MAX_KEY)
    }

    fn can_send(&self, key: &Key) -> bool {
        !self.is_binary || key.name.len() <= MAX_KEY
    }

    fn plain(&self, kind: Kind, key: &Key) -> Operation {
        let protocol = if self.is_binary { Protocol::Binary } else { Protocol::Classic };
        Operation { kind, key: key.name.clone(), protocol, ..Operation::default() }
    }

    /// The last keys are seldom written unless in focus, so that a stale copy lives to be read.
    fn kind(&mut self, index: usize, is_in_focus: bool) -> Kind {
        let key = &self.keys[index];
        if self.rng.usize(..if is_in_focus { 2 } else { 2 + index * index / 32 }) > 0 {
            return [Get, Get, Gets][self.rng.usize(..3)];
        }
        let choice = self.rng.usize(..WRITES.len() + self.extras.len());
        match *WRITES.iter().chain(&self.extras).nth(choice).unwrap() {
            Append if is_counter(&key.name) => Incr,
            Cas if !self.tokens.contains_key(&key.name) => Gets,
            MarkStale if self.is_binary => Get,
            Drop if !key.traits.has_namespace => Delete,
            Flush if self.rng.usize(..4) > 0 => Set,
            kind => kind,
        }
    }

    fn command(&mut self, index: usize, is_in_focus: bool, now: u64) -> Vec<Operation> {
        let kind = self.kind(index, is_in_focus);
        let (key, mut it) = (&self.keys[index], self.plain(kind, &self.keys[index]));
        let rng = &mut self.rng;
        if !self.is_binary && (kind == MarkStale || (kind != Flush && rng.bool())) {
            it.protocol = Protocol::Meta;
        }
        let can_be_quiet = match it.protocol {
            Protocol::Classic => !kind.retrieves(),
            _ => kind != Touch,
        };
        it.quiet = self.is_varied && can_be_quiet && rng.usize(..5) == 0;
        it.ttl = match kind {
            Add => now + 3600,
            Gat | Touch => 3000,
            Set if self.is_varied && rng.usize(..10) == 0 => rng.u64(1..4),
            _ => 0,
        };
        if kind.stores() && key.takes_large_values && !is_counter(&key.name) && rng.bool() {
            it.padding = if rng.usize(..16) == 0 { 17_000 } else { rng.usize(1600..3200) };
        }
        match kind {
            Cas => (it.token, it.value) = self.tokens[&key.name].clone(),
            Drop => it.key = format!("{}:*", key.name.rsplit_once(':').unwrap().0),
            Flush => it.key = "*".into(),
            _ => {}
        }
        let is_multiple = matches!(kind, Get | Gets) && it.protocol == Protocol::Classic;
        let others = self.keys.iter().cycle().skip(index + 1).take(self.keys.len() - 1);
        let others = others.take(if is_multiple { rng.usize(..3) } else { 0 });
        [it].into_iter().chain(others.map(|key| self.plain(kind, key))).collect()
    }
}
