//! The seeded fault test: random trees, concurrent clients, and servers that fail in every way.
//!
//! `FAULT_SEED=7` runs one seed and `FAULT_SEED=100..200` a range. A seed fixes the tree, each
//! client's commands and the order of faults; how they interleave is up to the scheduler.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;

use crate::check::{Arrivals, check};
use crate::history::{Kind, Operation, Outcome, unrepeatable};
use crate::recorder::{KEYS, Recorder, keys};
use crate::support::relay::{Fault, Relay};
use crate::support::{Memcached, Proxy, Signal, wait_until};
use crate::trees::{Script, pools};

const SERVERS: usize = 6;
const CLIENTS: u64 = 4;
const STEPS: usize = 40;
const PATIENT: &str = "timeout = \"20s\"";
const HASTY: &str = "timeout = \"60ms\"\nprobe_interval = \"3ms\"";
const FAULTS: [Fault; 10] = [
    Fault::Killed,
    Fault::Cut,
    Fault::Cut,
    Fault::Cut,
    Fault::Stalled,
    Fault::OnlyVersion,
    Fault::Mute,
    Fault::Late(Duration::from_millis(120)),
    Fault::Pieces,
    Fault::Garbage,
];

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("FAULT_SEED") else { return default };
    let number = |text: &str| text.parse::<u64>().expect("FAULT_SEED is N or N..M");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

/// Fills the cache through the tree as it was before its migrations.
fn preload(toml: &str, script: &Script, clock: &AtomicU64) -> Vec<Operation> {
    let proxy = Proxy::start(toml, &script.text(false));
    let mut recorder = Recorder::new(proxy.client(), CLIENTS, 0, clock);
    assert_eq!(recorder.sweep(Kind::Set), KEYS);
    recorder.history
}

/// Starts and ends faults, each step lasting until the clients have got some way.
fn torment(rng: &mut Rng, relays: &mut [Relay], clock: &AtomicU64, midway: impl Fn()) {
    for step in 0..STEPS {
        if step == STEPS / 3 {
            midway();
        }
        for _ in 0..rng.usize(1..=3) {
            let relay = &mut relays[rng.usize(..SERVERS)];
            let fault = FAULTS[rng.usize(..FAULTS.len())];
            relay.inject(if relay.fault() == Fault::None { fault } else { Fault::None });
        }
        let goal = clock.load(SeqCst) + rng.u64(100..800);
        std::thread::sleep(Duration::from_millis(rng.u64(..40)));
        wait_until("the clients make progress", || clock.load(SeqCst) >= goal);
    }
    relays.iter_mut().for_each(|relay| relay.inject(Fault::None));
}

/// Returns the breaches of the promises in one run. A reload adds `later` to every pool.
fn run(seed: u64, script: Option<Script>, settings: &str, later: &str) -> Vec<String> {
    let mut rng = Rng::with_seed(seed);
    let mut relays = Vec::from_iter((0..SERVERS).map(|_| Relay::start()));
    let addresses = Vec::from_iter(relays.iter().map(Relay::address));
    let script = script.unwrap_or_else(|| Script::random(&mut rng));
    let clock = &AtomicU64::new(1);
    let mut history = preload(&pools(&mut rng.clone(), &addresses, PATIENT), &script, clock);
    let reloaded = pools(&mut rng.clone(), &addresses, &format!("{HASTY}\n{settings}\n{later}"));
    let toml = pools(&mut rng, &addresses, &format!("{HASTY}\n{settings}"));
    println!("FAULT_SEED={seed}\n{toml}{}", script.text(true));
    let proxy = Proxy::start(&toml, &script.text(true));
    let reload = || {
        proxy.write("shuntly.toml", &format!("routes = \"routes.lua\"\n{reloaded}"));
        proxy.process.signal(Signal::HUP);
    };

    std::thread::scope(|scope| {
        let tormentor =
            std::sync::Arc::new(scope.spawn(|| torment(&mut rng, &mut relays, clock, reload)));
        let clients = Vec::from_iter((0..CLIENTS).map(|number| {
            let (mut recorder, tormentor) =
                (Recorder::new(proxy.client(), number, seed, clock), tormentor.clone());
            scope.spawn(move || {
                while !tormentor.is_finished() {
                    recorder.random_batch();
                    std::thread::sleep(Duration::from_millis(1));
                }
                recorder.history
            })
        }));
        history.extend(clients.into_iter().flat_map(|client| client.join().unwrap()));
    });

    wait_until("it has reloaded", || proxy.metric("shuntly_reloads_total") >= 1.0);
    let mut recorder = Recorder::new(proxy.client(), CLIENTS, seed, clock);
    recorder.sweep(Kind::Get);
    wait_until("every key is served again", || {
        recorder.sweep(Kind::Set) + recorder.sweep(Kind::Get) == 2 * KEYS
    });
    wait_until("nothing is owed", || proxy.metric("shuntly_server_owed_keys") == 0.0);
    history.extend(recorder.history);

    let hits = history
        .iter()
        .filter(|operation| operation.is_done() && operation.kind.retrieves())
        .count();
    let errors =
        history.iter().filter(|operation| matches!(operation.outcome, Outcome::Failed(_))).count();
    println!("seed {seed}: {} operations, {hits} hits, {errors} errors", history.len());
    let mut arrivals = Arrivals::default();
    for transcript in relays.iter().flat_map(Relay::transcripts) {
        let lines = Vec::from_iter(transcript.split("\r\n"));
        let numbers = lines.windows(2).filter_map(|it| unrepeatable(it[0], it[1].as_bytes()));
        arrivals.unrepeatable.extend(numbers);
    }
    // Real servers all count their tokens from one, so two keys can have the same.
    history.iter_mut().for_each(|operation| operation.token = None);
    check(&history, &keys(), &arrivals)
}

fn assert_sound(seed: u64, breaches: &[String]) {
    let some = breaches[..breaches.len().min(3)].join("\n\n");
    assert!(breaches.is_empty(), "FAULT_SEED={seed} has {} breaches:\n{some}", breaches.len());
}

#[test]
fn random_trees_keep_the_promises_under_faults() {
    seeds(0..6).for_each(|seed| assert_sound(seed, &run(seed, None, "", "")));
}

#[test]
fn keys_that_move_under_warm_for_keep_them() {
    let moved = "warm_for = \"1h\"\nsalt = \"moved\"";
    seeds(6..9).for_each(|seed| assert_sound(seed, &run(seed, None, "", moved)));
}

#[test]
fn a_log_that_overflows_keeps_them_if_rejoin_is_flush() {
    let settings = "missed_writes = 4\nrejoin = \"flush\"";
    seeds(9..11).for_each(|seed| assert_sound(seed, &run(seed, None, settings, "")));
}

#[test]
fn without_the_log_the_checker_finds_resurrections() {
    let resurrects = |seed| {
        let script = Script::of("route.failover { pools.p0, pools.p1 }");
        run(seed, Some(script), "missed_writes = 0", "")
            .iter()
            .any(|it| it.starts_with("resurrection"))
    };
    assert!((0..10).any(resurrects));
}

/// With no faults and one client, misses have no excuse, so every reply is memcached's own.
#[test]
fn random_trees_answer_as_one_memcached_does() {
    let servers = Vec::from_iter((0..=SERVERS).map(|_| Memcached::start()));
    let addresses = Vec::from_iter(servers[1..].iter().map(Memcached::address));
    for seed in seeds(0..12) {
        servers.iter().for_each(|server| assert_eq!(server.client().ask("flush_all"), "OK"));
        let mut rng = Rng::with_seed(seed);
        let (script, toml) = (Script::random(&mut rng), pools(&mut rng, &addresses, PATIENT));
        let (clock, model_clock) = (AtomicU64::new(1), AtomicU64::new(1));
        preload(&toml, &script, &clock);
        Recorder::new(servers[0].client(), CLIENTS, 0, &model_clock).sweep(Kind::Set);
        let proxy = Proxy::start(&toml, &script.text(true));
        let mut ours = Recorder::new(proxy.client(), 0, seed, &clock);
        let mut model = Recorder::new(servers[0].client(), 0, seed, &model_clock);
        for _ in 0..100 {
            ours.random_batch();
            model.random_batch();
        }
        for (ours, model) in ours.history.iter().zip(&model.history) {
            let [ours, model] =
                [ours, model].map(|it| Operation { token: None, ttl: 0, ..it.clone() });
            assert_eq!(ours, model, "FAULT_SEED={seed}\n{toml}{}", script.text(true));
        }
    }
}
