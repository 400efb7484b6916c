//! Whole proxies, their clients and model servers on one thread, under a simulated clock and
//! network. A seed fixes everything. `docs/testing.md` says how to run and replay it.

mod check;
mod client;
mod faults;
mod fleet;
mod history;
mod log;
mod memcached;
mod patching;
mod pipe;
mod proxy;
mod run;
mod scenario;
mod server;
mod trees;
mod wire;
mod workload;
mod world;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Once, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::LocalSet;

use self::fleet::Tally;
use self::log::Log;

const SEEDS: Range<u64> = 0..300;
/// A plain `cargo test` runs only the seeds below this.
const QUICK: u64 = 50;
/// Seeds beyond those that have found a fault. A change to the generator gives them other runs.
const PINNED: &[u64] = &[
    1415, 1585, 1591, 1711, 1872, 2967, 7232, 11366, 11477, 12399, 12803, 14944, 16443, 17794,
    20515, 20858, 20995, 22010, 31573, 39525, 44306, 52416, 55132, 59756, 62115, 65032, 67089,
    86330,
];
/// The percentage of reads across proxies that must have no excuse for a stale value.
const LEAST_HELD: u64 = 18;
/// Real time, for a loop that never yields.
const PATIENCE: Duration = Duration::from_secs(120);

thread_local! {
    /// Tokio swallows the panic of a task, so a hook notes it for the run on that thread.
    static PANICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

fn note_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            _ = PANICS.try_with(|panics| panics.borrow_mut().push(format!("panic: {panic}")));
            report(panic);
        }));
    });
}

struct Verdict {
    breaches: Vec<String>,
    tally: Tally,
    /// Empty unless it was wanted.
    history: String,
}

fn simulate(seed: u64, may_share: bool, wants_history: bool) -> Verdict {
    note_panics();
    let (history, (finished, breaches)) = (Arc::<Mutex<String>>::default(), mpsc::channel());
    let text = wants_history.then(|| history.clone());
    // A thread of its own, so that nothing thread-local passes from one run to the next.
    let thread = std::thread::Builder::new().stack_size(8 << 20).spawn(move || {
        let breaches = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            let runtime = builder.enable_time().start_paused(true).build().unwrap();
            let _entered = runtime.enter();
            LocalSet::new().block_on(&runtime, async {
                match seed < patching::FIRST_SEED {
                    true => run::run(seed, may_share, Log::new(text)).await,
                    false => (patching::run(seed, Log::new(text)).await, Tally::default()),
                }
            })
        }));
        let (breaches, tally) = breaches.unwrap_or_default();
        _ = finished.send(([PANICS.take(), breaches].concat(), tally));
    });
    thread.unwrap();
    let hang = |_| (vec!["hang: the run does not end".into()], Tally::default());
    let (breaches, tally) = breaches.recv_timeout(PATIENCE).unwrap_or_else(hang);
    let history = history.lock().clone();
    Verdict { breaches, tally, history }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIM_SEED") else { return 0..QUICK };
    let number = |text: &str| text.parse::<u64>().expect("SIM_SEED is N or N..M");
    let (from, to) = text.split_once("..").unwrap_or((&text, ""));
    number(from)..if to.is_empty() { number(from) + 1 } else { number(to) }
}

#[test]
fn every_seed_keeps_the_promises() {
    keep_the_promises(seeds());
}

#[test]
#[ignore = "slow; scripts/test runs it"]
fn more_seeds_keep_the_promises() {
    keep_the_promises(QUICK..SEEDS.end);
}

fn keep_the_promises(seeds: Range<u64>) {
    let (started, wants_history) = (Instant::now(), std::env::var_os("SIM_HISTORY").is_some());
    let (mut failed, mut all) = (Vec::new(), Tally::default());
    for seed in seeds.clone() {
        let Verdict { breaches, tally, history } = simulate(seed, true, wants_history);
        all.add(&tally);
        print!("{history}");
        if let Some(first) = breaches.first() {
            println!("seed {seed}, the first of {} breaches: {first}", breaches.len());
            println!("  SIM_SEED={seed} SIM_HISTORY=1 cargo test --lib every_seed -- --nocapture");
            failed.push(seed);
        }
    }
    let (count, seconds) = (seeds.end - seeds.start, started.elapsed().as_secs_f64());
    println!("{count} seeds in {seconds:.1} s, {:.1} a second", count as f64 / seconds);
    println!("{all}");
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
    let is_counted = count >= SEEDS.end - QUICK && seeds.start < patching::FIRST_SEED;
    assert!(!is_counted || all.percent_held() >= LEAST_HELD, "too much is excused");
}

#[test]
fn pinned_seeds_keep_the_promises() {
    for &seed in PINNED {
        assert_eq!(simulate(seed, true, false).breaches, [""; 0], "seed {seed}");
    }
}

#[test]
#[ignore = "slow; scripts/test runs it"]
fn patch_day_loses_no_key_and_undoes_no_write() {
    for seed in (patching::FIRST_SEED..).take(60) {
        assert_eq!(simulate(seed, true, false).breaches, [""; 0], "seed {seed}");
    }
}

#[test]
fn proxies_that_do_not_share_missed_writes_serve_stale_values() {
    let is_stale = |it: &String| it.starts_with("stale:");
    let fails = |&seed: &u64| simulate(seed, false, false).breaches.iter().any(is_stale);
    let failed = SEEDS.into_iter().find(fails).expect("some seed must fail");
    println!("without sharing, seed {failed} is the first to fail");
}

/// Another process has other addresses, and other seeds for its hash maps.
#[test]
fn a_seed_gives_the_same_history_in_another_process() {
    let seeds = 1000..1030;
    let mut other = std::process::Command::new(std::env::current_exe().unwrap());
    other.args(["every_seed_keeps_the_promises", "--nocapture"]).env("SIM_HISTORY", "1");
    let output = other.env("SIM_SEED", format!("{seeds:?}")).output().unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    let mut rest = &output[..];
    for seed in seeds {
        let history = simulate(seed, true, true).history;
        assert!(history.lines().count() > 500, "seed {seed} did next to nothing");
        let found = rest.split_once(&history);
        rest = found.unwrap_or_else(|| panic!("seed {seed} has two histories")).1;
    }
}
