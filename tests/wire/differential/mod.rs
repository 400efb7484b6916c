//! Random command streams get the same bytes from shuntly as from memcached.
//!
//! memcached answers a stream one command at a time. Each setup then gets it pipelined and cut at
//! random places. `WIRE_SEEDS=500` tries more streams than the usual few.

mod binary;
mod pattern;
mod text;

use std::collections::HashMap;
use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use fastrand::Rng;

use crate::setup::{Setup, is_old, memcached, pool};
use crate::support::{Client, Proxy};
use pattern::{Piece, Tokens};

const STEPS: usize = 2500;

/// Where Debian's 1.6.18 differs from 1.6.45. Against an old memcached these commands are left
/// out; `exact.rs` pins shuntly's answer to them.
#[derive(Clone, Copy, Debug)]
enum OldDiffers {
    /// A bare `ERROR` for a missing or extra word, or a line of under two bytes.
    WordCountIsError,
    /// The data of a malformed storage command runs as a command.
    RunsRefusedData,
    /// `noreply` does not silence an unknown command.
    UnknownCommandIsLoud,
    AcceptsLeadingSpace,
    AcceptsPlusSign,
    RefusesDeleteWithTime,
    /// Other words for a bad flag or mode.
    MetaErrorWording,
    /// The flags `E` and `x`.
    RefusesNewFlags,
    /// `s` on `ms`, `N` on an appending `ms`, and `C` on `mg`.
    IgnoresNewFlags,
    /// `ma` with `N` answers despite `q` when it creates the item.
    QuietCreateAnswers,
    /// `me` gives the time left with a minus sign.
    NegatesExpiry,
    /// A number from 2^63 up is refused if a `-` happens to lie in the memory after it.
    MisreadsLargeNumbers,
}

type Key = Vec<u8>;

#[derive(Default)]
struct Step {
    /// The bytes before the CAS token, if there is one, and after it.
    head: Vec<u8>,
    token: Option<u64>,
    tail: Vec<u8>,
    keys: Vec<Key>,
    reads: bool,
    counts: bool,
}

trait Dialect {
    /// A command that is always answered, and its answer.
    fn mark() -> (Vec<u8>, Vec<u8>);
    fn flush() -> Step;
    fn step(dice: &mut Dice) -> Step;
    fn token(token: u64) -> Vec<u8>;
    /// Reads memcached's replies up to that to the mark.
    fn replies(step: &Step, client: &mut Client) -> Vec<Piece>;

    fn bytes(step: &Step, translate: impl Fn(&Key, u64) -> u64) -> Vec<u8> {
        let token = step.token.map(|token| Self::token(translate(&step.keys[0], token)));
        [&step.head[..], &token.unwrap_or_default(), &step.tail].concat()
    }
}

struct Dice {
    random: Rng,
    /// The tokens that memcached has shown, oldest first.
    tokens: HashMap<Key, Vec<u64>>,
    /// Set by a choice that old memcached treats differently.
    old_differs: Option<OldDiffers>,
}

impl Dice {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn token(&mut self, key: &Key) -> u64 {
        let seen = self.tokens.get(key).map_or(&[][..], Vec::as_slice);
        match (self.random.u8(..10), seen) {
            (0, _) => 0,
            (1, _) | (_, []) => u64::MAX,
            (2 | 3, _) => seen[self.random.usize(..seen.len())],
            (_, [.., latest]) => *latest,
        }
    }

    fn value(&mut self) -> Vec<u8> {
        let odd = ["", "-5", "+7", " 12", "3 x", "007", "END\r\n", "MN\r\n"];
        match self.random.u32(..400) {
            // The largest two are refused: one by the server and one by the proxy.
            0..3 => vec![b'v'; self.pick(&[600_000, 1 << 20, (1 << 20) + 1])],
            3..12 => (0..self.random.usize(10_000..40_000)).map(|_| self.random.u8(..)).collect(),
            12..70 => (0..self.random.usize(..200)).map(|_| self.random.u8(..)).collect(),
            70..130 => self.pick(&odd).into(),
            130..140 => self.large_number().to_string().into(),
            _ => self.random.u32(..1200).to_string().into(),
        }
    }

    fn delta(&mut self) -> u64 {
        if self.one_in(8) {
            self.large_number()
        } else {
            self.pick(&[0, 1, 1, 7, 95, 1000, 1 << 40])
        }
    }

    fn large_number(&mut self) -> u64 {
        self.old_differs = Some(OldDiffers::MisreadsLargeNumbers);
        self.pick(&[1 << 63, u64::MAX])
    }

    fn flags(&mut self) -> u32 {
        self.pick(&[0, 0, 1, 458_752, u32::MAX])
    }
}

/// Steps that are sent without waiting, each with what memcached said to it.
type Batch = Vec<(Step, Vec<Piece>)>;

fn record<D: Dialect>(seed: u64, client: &mut Client, old: bool) -> Vec<Batch> {
    let mut dice = Dice { random: Rng::with_seed(seed), tokens: HashMap::new(), old_differs: None };
    let mut batches = vec![Batch::new()];
    for index in 0..STEPS {
        let step = if index == 0 { D::flush() } else { D::step(&mut dice) };
        if dice.old_differs.take().is_some() && old {
            continue;
        }
        client.send([D::bytes(&step, |_, token| token), D::mark().0].concat());
        let pieces = D::replies(&step, client);
        for (key, token) in pieces.iter().filter_map(Piece::token) {
            dice.tokens.entry(key.clone()).or_default().push(token);
        }
        if must_wait(&step, batches.last().unwrap()) {
            batches.push(Batch::new());
        }
        batches.last_mut().unwrap().push((step, pieces));
    }
    batches
}

/// A token must arrive before it is used. And memcached pads a number that shrinks only if no
/// unsent reply holds the item, so there the outcome of a pipeline depends on timing.
fn must_wait(step: &Step, batch: &Batch) -> bool {
    batch.iter().any(|(earlier, pieces)| {
        pieces.iter().filter_map(Piece::token).any(|(_, token)| step.token == Some(token))
            || (step.counts && earlier.reads && earlier.keys.contains(&step.keys[0]))
    })
}

fn send_in_pieces(mut stream: &TcpStream, mut bytes: &[u8], random: &mut Rng) {
    let longest = [8, 60, 1000, usize::MAX][random.usize(..4)].max(bytes.len() / 20);
    while !bytes.is_empty() {
        let (piece, rest) = bytes.split_at(random.usize(1..=longest.min(bytes.len())));
        if stream.write_all(piece).is_err() {
            return;
        }
        bytes = rest;
        // Lets the proxy read this piece by itself.
        std::thread::sleep(Duration::from_micros(20));
    }
}

fn replay<D: Dialect>(seed: u64, batches: &[Batch], mut client: Client) -> Result<(), String> {
    let (mut tokens, mut random) = (Tokens::default(), Rng::with_seed(seed));
    let stream = client.0.get_ref().try_clone().unwrap();
    let (mark, marked) = D::mark();
    for (index, batch) in batches.iter().enumerate() {
        let steps =
            batch.iter().map(|(step, _)| D::bytes(step, |key, token| tokens.ours(key, token)));
        let bytes = steps.chain([mark.clone()]).collect::<Vec<_>>().concat();
        let end = (Step::default(), vec![Piece::Exact(marked.clone())]);
        std::thread::scope(|scope| {
            scope.spawn(|| send_in_pieces(&stream, &bytes, &mut random));
            batch.iter().chain([&end]).enumerate().try_for_each(|(at, (step, pieces))| {
                pieces.iter().try_for_each(|piece| piece.read(&mut client, &mut tokens)).map_err(
                    |got| {
                        let _ = stream.shutdown(Shutdown::Both);
                        let earlier = batches[..index].iter().flatten().chain(&batch[..at]);
                        format!(
                            "{}{}\nbut {got}",
                            history::<D>(earlier, step),
                            describe::<D>(step, pieces)
                        )
                    },
                )
            })
        })?;
    }
    Ok(())
}

fn describe<D: Dialect>(step: &Step, pieces: &[Piece]) -> String {
    format!("{}  ->  {pieces:?}", pattern::excerpt(&D::bytes(step, |_, token| token)))
}

/// The last few steps on the key of the one that failed, and the step just before it.
fn history<'a, D: Dialect>(
    earlier: impl DoubleEndedIterator<Item = &'a (Step, Vec<Piece>)>,
    failed: &Step,
) -> String {
    let related = |step: &Step| step.keys.iter().any(|key| failed.keys.contains(key));
    let recent = earlier.rev().enumerate().filter(|(age, (step, _))| *age == 0 || related(step));
    let lines = recent.take(8).map(|(_, (step, pieces))| describe::<D>(step, pieces) + "\n");
    lines.fold(String::new(), |later, line| line + &later)
}

fn compare<D: Dialect>() {
    let seeds = std::env::var("WIRE_SEEDS").map_or(3, |count| count.parse().unwrap());
    let reference = memcached();
    let node = Setup::start(0, "");
    let proxy = Proxy::start(&pool(&format!("[\"127.0.0.1:{}\"]", node.proxy.port)), "");
    let chained = Setup { name: "in front of another shuntly", proxy, servers: Vec::new() };
    let setups = Vec::from_iter(Setup::each("").chain([chained]));
    for seed in 0..seeds {
        let batches = &record::<D>(seed, &mut reference.client(), is_old(&reference));
        std::thread::scope(|scope| {
            for setup in &setups {
                let (name, client) = (setup.name, setup.proxy.client());
                scope.spawn(move || {
                    if let Err(failure) = replay::<D>(seed, batches, client) {
                        panic!("seed {seed}, {name}:\n{failure}");
                    }
                });
            }
        });
    }
}

#[test]
fn classic_and_meta_streams_match_memcached() {
    compare::<text::Text>();
}

#[test]
fn binary_streams_match_memcached() {
    compare::<binary::Binary>();
}
