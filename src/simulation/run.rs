//! One seed, from the first write to the verdict.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::check::{Arrivals, check};
use super::client::Client;
use super::faults::{LONGEST, torment};
use super::fleet::events::{Span, Trouble};
use super::fleet::{Run, Tally};
use super::history::Kind;
use super::log::Log;
use super::scenario::Scenario;
use super::world::World;
use crate::meter::Event;

/// The batches of all clients together, and about how many milliseconds they take.
const BATCHES: u64 = 72;
const MILLIS: u64 = 1600;
/// How long after the last fault every server must be back, with nothing owed.
const RECOVERY: Duration = Duration::from_secs(10);

/// Returns the breaches of the promises.
pub async fn run(seed: u64, may_share: bool, log: Log) -> (Vec<String>, Tally) {
    let rng = &mut Rng::with_seed(seed);
    let scenario = Scenario::new(rng, may_share);
    log.note(|| scenario.to_string());
    let world = &Rc::new(World::new(scenario, rng, log));
    let machines = 0..world.machines.len();
    for machine in machines.clone() {
        world.start(machine, world.scenario.first.clone(), rng.u64(..)).await;
    }
    sweep(world, Kind::Set, rng).await;
    if world.scenario.first != world.files() {
        machines.clone().for_each(|machine| world.reload(machine));
        sleep(Duration::from_millis(1)).await;
    }

    let tormentor = spawn_local(torment(world.clone(), rng.fork()));
    let clients = rng.usize(2..=3) * machines.len();
    let work = |number| {
        let client = Client::new(world, number % machines.len(), rng.fork());
        let batches = BATCHES.div_ceil(clients as u64);
        spawn_local(client.work(batches, MILLIS * u64::from(world.scenario.pace) / batches))
    };
    join_all(Vec::from_iter((0..clients).map(work))).await;
    tormentor.abort();
    world.paths().for_each(|path| path.lock().lag = None);

    if world.scenario.has_faults {
        recover(world, rng).await;
    } else {
        sleep(3 * LONGEST).await;
    }
    let late_writes = if world.scenario.has_faults { world.total(Event::LateWrite) } else { 0 };
    for kind in [Kind::Get, Kind::Set, Kind::Get] {
        sweep(world, kind, rng).await;
    }
    Client::new(world, 0, rng.fork()).make_stale().await;
    // A hedge that has lost may still be giving back the right to recompute.
    sleep(3 * LONGEST).await;
    // A server can be slow with no fault, by its paths, and a late write may be deleted there.
    let (mut keys, has_late) =
        (world.scenario.keys.clone(), world.total(Event::LateWrite) > late_writes);
    keys.iter_mut().for_each(|key| key.traits.forgets |= has_late && key.traits.copies);
    let (mut arrivals, has_hedged) = (Arrivals::default(), world.total(Event::Hedge) > 0);
    for mut server in world.servers.iter().map(|server| server.0.lock()) {
        arrivals.unrepeatable.append(&mut server.arrivals.unrepeatable);
        arrivals.stored.append(&mut server.arrivals.stored);
        arrivals.has_borrowed |=
            server.arrivals.has_borrowed || (has_hedged && server.has_got_right_back);
    }
    // A proxy tells of its lapses as it ends.
    world.machines.iter().for_each(|it| drop(it.proxy.take()));
    let (history, scenario) = (world.history.take(), &world.scenario);
    let (times, machines) = (&world.times.take(), &world.starts.take());
    let run = Run { scenario, events: &world.log.events(), times, machines };
    let (stale, tally) = if scenario.shares { run.check(&history) } else { Default::default() };
    ([world.breaches.take(), check(&history, &keys, &arrivals), stale].concat(), tally)
}

/// One command on every key, through one proxy after another.
async fn sweep(world: &Rc<World>, kind: Kind, rng: &mut Rng) {
    for machine in 0..world.machines.len() {
        Client::new(world, machine, rng.fork()).sweep(kind).await;
    }
}

async fn recover(world: &Rc<World>, rng: &mut Rng) {
    if let Some(old) = world.scenario.old_server {
        let server = &mut *world.servers[old].0.lock();
        server.kill(Instant::now());
        server.memcached.is_old = false;
        let span = Span::new(world.log.now(), world.log.now());
        world.log.events().troubles.push(Trouble { span, servers: 1 << old, machines: u32::MAX });
    }
    // What a fault held up can be held up once more on its way back.
    sleep((world.scenario.pace + 2) * LONGEST).await;
    // Every write is over a second old, and the proxies have been idle.
    catch_up(world, rng).await;
    // A server that hung up on handshakes is taken to lack commands until it is greeted again, and
    // the notices on its board are found only then.
    if world.servers.iter().any(|it| it.0.lock().mischief.is_some()) {
        sleep(Duration::from_secs(2) * world.scenario.pace).await;
        catch_up(world, rng).await;
    }
    world.log.note(|| "all is calm".into());
    world.is_calm.set(true);
    // Commands whose clients went away have ended by now.
    let now = world.tick();
    world.history.borrow_mut().iter_mut().for_each(|it| it.answered = it.answered.min(now));
}

/// Reads every key, and waits until no proxy has anything left to deliver.
async fn catch_up(world: &Rc<World>, rng: &mut Rng) {
    sweep(world, Kind::Get, rng).await;
    let deadline = Instant::now() + RECOVERY;
    let troubles = || {
        let of = |machine| world.proxy(machine).as_ref().unwrap().troubles();
        Vec::from_iter((0..world.machines.len()).flat_map(of))
    };
    while !troubles().is_empty() || world.stopping.get() > 0 {
        if Instant::now() > deadline {
            return world.breaches.borrow_mut().push(format!("no recovery: {:?}", troubles()));
        }
        sleep(Duration::from_millis(100)).await;
    }
}
