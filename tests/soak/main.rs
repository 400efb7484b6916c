//! The soak: every protocol at once, through reloads and server faults, with every reply checked
//! and the proxy's memory watched.
//!
//! `SOAK_SECONDS` sets its length. `SOAK_SEED` fixes the commands and the order of faults, but
//! not their timing. `tools/soak` runs the long form.

mod dialects;
mod ledger;
mod loss;
#[allow(dead_code)]
#[path = "../wire/packet.rs"]
mod packet;
mod rig;
#[path = "../support/mod.rs"]
mod support;
mod traffic;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{ScopedJoinHandle, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rig::{FAULTS, Rig};
use traffic::Protocol::{self, Binary, Classic, Meta, Udp};
use traffic::Traffic;

const CLIENTS: [Protocol; 7] = [Classic, Classic, Meta, Meta, Binary, Binary, Udp];
/// Between a client's batches, which keeps the whole test to about one core.
const PAUSE: Duration = Duration::from_millis(5);
/// However slow the machine, each fault comes this often.
const LEAST_ROUNDS: usize = 4;
/// What free lists, the allocator and connections in passing may add without being a leak.
const SLACK_KIB: usize = 4096;
const SLACK_DESCRIPTORS: usize = 8;
/// Each shows that a fault, or the route that answers it, came into play.
const MUST_RISE: [&str; 10] = [
    "shuntly_reloads_total",
    "shuntly_reload_failures_total",
    "shuntly_server_errors_total",
    "shuntly_server_state_changes_total",
    "shuntly_server_missed_writes_total",
    "shuntly_failovers_total",
    "shuntly_replica_writes_total",
    "shuntly_replica_write_failures_total",
    "shuntly_near_hits_total",
    "shuntly_refetches_total",
];

struct Sample {
    resident_kib: usize,
    descriptors: usize,
}

impl Sample {
    fn median(samples: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> usize| {
            *Vec::from_iter(samples.iter().map(figure)).select_nth_unstable(samples.len() / 2).1
        };
        Self {
            resident_kib: median(|it| it.resident_kib),
            descriptors: median(|it| it.descriptors),
        }
    }

    fn print(&self, when: &str) {
        println!("{when}: {} KiB resident, {} descriptors", self.resident_kib, self.descriptors);
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

/// Inflicts rounds of every fault in random order, with a sample after each, until the time is
/// up or a client has found something wrong.
fn torment(rig: &mut Rig, mut rng: Rng, is_spoilt: impl Fn() -> bool) -> Vec<Sample> {
    let (start, length) = (Instant::now(), Duration::from_secs(setting("SOAK_SECONDS", 12)));
    let (mut samples, mut faults) = (Vec::new(), FAULTS);
    let (mut minutes, mut printed) = (0, 0);
    while !is_spoilt() && (start.elapsed() < length || samples.len() < LEAST_ROUNDS * FAULTS.len())
    {
        rng.shuffle(&mut faults);
        for fault in faults {
            rig.inflict(fault);
            sleep(Duration::from_millis(rng.u64(..200)));
            let process = &rig.proxy.process;
            let (resident_kib, descriptors) = (process.kib("VmRSS"), process.descriptors());
            samples.push(Sample { resident_kib, descriptors });
            if start.elapsed().as_secs() / 60 > minutes {
                minutes += 1;
                let stores = rig.proxy.metric("shuntly_store_allocated_bytes") / 1024.0;
                let when = format!("minute {minutes}, with {stores:.0} KiB given to stores");
                Sample::median(&samples[printed..]).print(&when);
                printed = samples.len();
            }
        }
    }
    println!("{} of each of {FAULTS:?} in {:.0?}", samples.len() / FAULTS.len(), start.elapsed());
    samples
}

/// The first quarter is the warm-up. The last must be no higher than the second.
fn assert_flat(samples: &[Sample]) {
    let quarter = samples.len() / 4;
    let (early, late) =
        (Sample::median(&samples[quarter..2 * quarter]), Sample::median(&samples[3 * quarter..]));
    early.print("second quarter");
    late.print("last quarter");
    assert!(late.resident_kib <= early.resident_kib + SLACK_KIB, "memory grew");
    assert!(late.descriptors <= early.descriptors + SLACK_DESCRIPTORS, "descriptors leaked");
}

/// Runs the clients for as long as the faults last.
fn soak(rig: &mut Rig, rng: Rng, clients: &mut [Traffic]) -> Vec<Sample> {
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(clients.iter_mut().map(|client| {
            scope.spawn(move || {
                while !is_over.load(SeqCst) {
                    client.random_batch();
                    sleep(PAUSE);
                }
            })
        }));
        // On a thread of its own, so that the clients are stopped even if it panics.
        let is_spoilt = move || threads.iter().any(ScopedJoinHandle::is_finished);
        let samples = scope.spawn(move || torment(rig, rng, is_spoilt)).join();
        is_over.store(true, SeqCst);
        samples.unwrap()
    })
}

#[test]
fn mixed_traffic_through_faults_gets_no_wrong_reply_and_memory_stays_flat() {
    let seed = setting("SOAK_SEED", 1);
    println!("SOAK_SEED={seed}");
    let mut rng = Rng::with_seed(seed);
    let mut rig = Rig::start(rng.fork());
    let port = rig.proxy.port;
    let client = |(owner, protocol)| Traffic::new(protocol, port, owner, rng.fork());
    let mut clients = Vec::from_iter(CLIENTS.into_iter().enumerate().map(client));
    clients.iter_mut().for_each(Traffic::fill);

    let samples = soak(&mut rig, rng, &mut clients);

    rig.await_recovery();
    for client in clients {
        println!("{}", client.summary());
        assert!(client.has_done_everything(), "some kind of traffic never happened");
    }
    for series in MUST_RISE {
        let count = rig.proxy.metric(series);
        println!("{series} {count}");
        assert!(count > 0.0, "{series} never rose");
    }
    assert_flat(&samples);
    rig.await_metric("shuntly_connections", |connections| connections == 0.0);
    rig.await_metric("shuntly_buffer_bytes", |bytes| bytes < 1e6);
    assert_eq!(rig.proxy.metric("shuntly_lua_errors_total"), 0.0);
    assert!(!rig.proxy.log().contains("panicked"));
}
