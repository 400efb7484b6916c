//! One client's keys, and what a read of each may return.
//!
//! Nobody else writes them, so the client knows their history. Every write has a version, which
//! is the item's flags and fixes every byte of its value.

use std::sync::LazyLock;

use fastrand::Rng;

/// The key prefixes of the route tree. No fault is aimed at the first [`SOUND`] of them.
pub const ROUTES: [&str; 7] =
    ["steady", "embedded", "plain", "replicas", "failover", "near", "select"];
const SOUND: usize = 2;
pub const KEYS: usize = 40 * ROUTES.len();
/// The keys below this index have large values.
pub const LARGE_KEYS: usize = ROUTES.len();
const LARGEST: usize = 200_000;

/// Value bytes, with line ends and replies among them for a parser that has lost its place.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    let mut piece = || [&rng.u128(..).to_le_bytes()[..], b"\r\nEND\r\n"].concat();
    (0..LARGEST / 16).flat_map(|_| piece()).collect()
});

pub enum Command {
    Get(Vec<usize>),
    Set(usize, u32),
    Delete(usize),
}

/// What came of one key of a command.
pub enum Outcome {
    Hit {
        flags: u32,
        value: Vec<u8>,
    },
    /// Or a failure, where the protocol does not tell them apart.
    Miss,
    Acknowledged,
    Failed,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub hits: [u64; ROUTES.len()],
    pub large_hits: u64,
    pub misses: u64,
    pub writes: u64,
    pub failures: u64,
}

struct Key {
    name: String,
    /// The last acknowledged write and those that failed since; `None` is a delete.
    possible: Vec<Option<u32>>,
}

pub struct Ledger {
    owner: usize,
    keys: Vec<Key>,
    versions: u32,
    pub totals: Totals,
}

impl Ledger {
    pub fn new(owner: usize) -> Self {
        let mut ledger = Self { owner, keys: Vec::new(), versions: 0, totals: Totals::default() };
        ledger.keys = (0..KEYS).map(|index| ledger.new_key(index)).collect();
        ledger
    }

    fn new_key(&mut self, index: usize) -> Key {
        let (route, serial) = (ROUTES[index % ROUTES.len()], self.next_version());
        Key { name: format!("{route}:{}:{serial}", self.owner), possible: vec![None] }
    }

    /// Swaps a deleted key for a new one, so that whatever the proxy keeps per key adds up.
    pub fn retire(&mut self, index: usize) {
        if self.keys[index].possible == [None] {
            self.keys[index] = self.new_key(index);
        }
    }

    pub fn next_version(&mut self) -> u32 {
        self.versions += 1;
        self.versions
    }

    pub fn name(&self, index: usize) -> &str {
        &self.keys[index].name
    }

    pub fn value(&self, index: usize, version: u32) -> Vec<u8> {
        let len = match index < LARGE_KEYS {
            true => LARGEST >> ((index + self.owner) % 4),
            false => index,
        };
        let noise = &NOISE[version as usize % 4096..][..len + version as usize % 16];
        [format!("{} {version} ", self.name(index)).as_bytes(), noise].concat()
    }

    /// Takes a command's outcomes, in the order that commands were sent. Panics at a wrong one.
    pub fn check(&mut self, command: &Command, outcomes: &[Outcome]) {
        match (command, outcomes) {
            (Command::Get(keys), _) => {
                assert_eq!(keys.len(), outcomes.len());
                keys.iter().zip(outcomes).for_each(|(&index, it)| self.read(index, it));
            }
            (&Command::Set(index, version), [outcome]) => self.wrote(index, Some(version), outcome),
            (&Command::Delete(index), [outcome]) => self.wrote(index, None, outcome),
            _ => panic!("a write has one outcome"),
        }
    }

    fn read(&mut self, index: usize, outcome: &Outcome) {
        let (Key { name, possible }, route) = (&self.keys[index], index % ROUTES.len());
        match outcome {
            Outcome::Hit { flags, value } => {
                let start = value[..value.len().min(60)].escape_ascii();
                assert!(*value == self.value(index, *flags), "{name} {flags} is damaged: {start}");
                let is_current = possible.contains(&Some(*flags));
                assert!(is_current, "{name} is stale: {flags} is not among {possible:?}");
                self.totals.hits[route] += 1;
                self.totals.large_hits += u64::from(index < LARGE_KEYS);
            }
            Outcome::Miss => {
                assert!(route >= SOUND || *possible == [None], "{name} lost {possible:?}");
                self.totals.misses += 1;
            }
            _ => self.failed(index),
        }
    }

    fn wrote(&mut self, index: usize, version: Option<u32>, outcome: &Outcome) {
        if matches!(outcome, Outcome::Acknowledged) {
            self.keys[index].possible.clear();
            self.totals.writes += 1;
        } else {
            self.failed(index);
        }
        self.keys[index].possible.push(version);
    }

    fn failed(&mut self, index: usize) {
        assert!(index % ROUTES.len() >= SOUND, "{} failed on a sound pool", self.name(index));
        self.totals.failures += 1;
    }
}

#[test]
fn the_ledger_rejects_stale_damaged_foreign_and_lost_values() {
    let accepts = |read: fn(&Ledger) -> Outcome| {
        let run = || {
            let mut ledger = Ledger::new(0);
            ledger.check(&Command::Set(0, 1), &[Outcome::Acknowledged]);
            ledger.check(&Command::Set(0, 2), &[Outcome::Acknowledged]);
            ledger.check(&Command::Get(vec![0]), &[read(&ledger)]);
        };
        std::panic::catch_unwind(run).is_ok()
    };
    assert!(accepts(|it| Outcome::Hit { flags: 2, value: it.value(0, 2) }));
    assert!(!accepts(|it| Outcome::Hit { flags: 1, value: it.value(0, 1) }));
    assert!(!accepts(|it| Outcome::Hit { flags: 2, value: it.value(0, 2)[1..].into() }));
    assert!(!accepts(|it| Outcome::Hit { flags: 2, value: it.value(7, 2) }));
    assert!(!accepts(|_| Outcome::Miss));
    assert!(!accepts(|_| Outcome::Failed));
}
