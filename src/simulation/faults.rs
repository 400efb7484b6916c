//! What goes wrong, and what operators do, while clients work. Each fault ends by itself.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until};

use super::fleet::events::{PREFIX, Span, Trouble};
use super::scenario::Lag;
use super::server::Mischief::{self, *};
use super::world::World;

pub const LONGEST: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Between one proxy or all and a server, in one direction or both.
    Cut,
    /// Some connections on such paths are held up while others are not.
    Lossy,
    Stall,
    Misbehave(Mischief),
    Reset,
    KillServer,
    Evict,
    /// Some of the fleet's items on a server are overwritten with garbage.
    Damage,
    KillProxy,
    /// As in a deploy, the next may start before it has ended.
    StopProxy,
    Freeze,
    Reload,
}

use Fault::*;

const FAULTS: [Fault; 25] = [
    Cut,
    Cut,
    Cut,
    Cut,
    Cut,
    Lossy,
    Lossy,
    Stall,
    Stall,
    Misbehave(Garbage),
    Misbehave(AnotherKey),
    Misbehave(HangUp),
    Misbehave(HangUpMidway),
    Misbehave(Error),
    Reset,
    KillServer,
    KillServer,
    Evict,
    Evict,
    Damage,
    KillProxy,
    KillProxy,
    StopProxy,
    Freeze,
    Reload,
];

/// Goes on until it is dropped.
pub async fn torment(world: Rc<World>, mut rng: Rng) {
    // A few kinds in each run, so that one does not always hide what another would show.
    let (count, most_millis) = (rng.usize(2..10), rng.u64(100..500));
    let has_others = world.scenario.has_faults && world.scenario.lag != Lag::Alone;
    let faults = rng.choose_multiple(FAULTS, if has_others { count } else { 0 });
    let victim = rng.usize(..world.servers.len());
    if world.scenario.lag != Lag::None {
        lag(&world, victim, &mut rng);
    }
    loop {
        // Some faults show only when one server fails twice.
        let server = if rng.usize(..3) > 0 { victim } else { rng.usize(..world.servers.len()) };
        sleep(Duration::from_millis(rng.u64(1..most_millis)) * world.scenario.pace).await;
        if world.scenario.has_edits && rng.u64(..1200) < most_millis {
            inject(&world, Reload, server, &mut rng);
        } else if let Some(&fault) = rng.choice(&faults) {
            inject(&world, fault, server, &mut rng);
        }
    }
}

/// Makes the server late for seconds: by more for some proxies than for others, so that their
/// writes cross, and for some not at all, so that they read what the others pass over. It ends
/// with the clients' work at the latest.
fn lag(world: &World, server: usize, rng: &mut Rng) {
    if world.scenario.first.toml.contains("down_if_slow") {
        // A server whose paths are always long would be out for good.
        world.paths().map(|it| it.lock()).for_each(|mut it| it.most_millis = it.most_millis.min(1));
    }
    let from = Instant::now() + Duration::from_millis(rng.u64(..1000));
    let until = from + Duration::from_millis(rng.u64(2000..7000));
    for (number, machine) in world.machines.iter().enumerate() {
        let millis = [(); 2].map(|()| [0, rng.u64(5..40), rng.u64(40..150), 150][rng.usize(..4)]);
        for (path, millis) in machine.uplink.servers[server].1.iter().zip(millis) {
            path.lock().lag = Some((from..until, Duration::from_millis(millis)));
        }
        let span = [from, until].map(|it| world.log.millis(it));
        world
            .log
            .note(|| format!("Lag of {millis:?} in {span:?}: machine {number}, server {server}"));
    }
    // By itself it excuses nothing.
    if world.scenario.lag == Lag::WithOthers {
        let span = Span::new(world.log.millis(from), world.log.millis(until + LONGEST));
        world.log.events().troubles.push(Trouble {
            span,
            servers: 1 << server,
            machines: u32::MAX,
        });
    }
}

fn inject(world: &Rc<World>, fault: Fault, server: usize, rng: &mut Rng) {
    let machine = rng.usize(..world.machines.len());
    let hiccup = Duration::from_millis(rng.u64(5..LONGEST.as_millis() as u64));
    let span = hiccup * world.scenario.pace;
    let (until, seed) = (Instant::now() + span, rng.u64(..));
    let machines = if rng.bool() { machine..machine + 1 } else { 0..world.machines.len() };
    let ways = [("to", 0..1), ("from", 1..2), ("to and from", 0..2)];
    let (way, directions) = &ways[rng.usize(..3)];
    let uplinks = world.machines[machines.clone()].iter().map(|it| &it.uplink.servers[server].1);
    let paths = uplinks.flat_map(|paths| &paths[directions.clone()]).map(|path| path.lock());
    world.log.note(|| match fault {
        Cut | Lossy => {
            format!("{fault:?} for {span:?}: machines {machines:?} {way} server {server}")
        }
        KillProxy | StopProxy | Freeze => format!("{fault:?} for {span:?}: machine {machine}"),
        Reload => "the files change".into(),
        _ => format!("{fault:?} for {span:?}: server {server}"),
    });
    let (servers, machines, lasts) = match fault {
        Cut => (1 << server, machines.map(|it| 1 << it).sum(), span),
        Lossy => (1 << server, machines.map(|it| 1 << it).sum(), span + hiccup),
        Stall | Misbehave(_) | KillServer => (1 << server, u32::MAX, span),
        Reset => (1 << server, u32::MAX, Duration::ZERO),
        Freeze => (u32::MAX, 1 << machine, span),
        Evict | Damage | KillProxy | StopProxy | Reload => (0, 0, Duration::ZERO),
    };
    let span = Span::new(world.log.now(), world.log.millis(Instant::now() + lasts));
    world.log.events().troubles.push(Trouble { span, servers, machines });
    let server = || world.servers[server].0.lock();
    match fault {
        Cut => paths.for_each(|mut path| path.cut_until = path.cut_until.max(until)),
        Lossy => paths.for_each(|mut path| (path.lossy_until, path.most_hiccup) = (until, hiccup)),
        Stall => {
            let mut server = server();
            server.stalled_until = server.stalled_until.max(until);
        }
        Misbehave(mischief) => server().mischief = Some((mischief, until)),
        Reset => server().hang_up(),
        KillServer => server().kill(until),
        Evict => server().lose(|it| it.evict(|| rng.bool())),
        Damage => server().lose(|it| it.damage(PREFIX, || rng.bool())),
        Freeze => _ = world.proxy(machine).as_ref().map(|proxy| proxy.frozen_until.set(until)),
        KillProxy | StopProxy => {
            if let Some(proxy) = world.machines[machine].proxy.take() {
                if matches!(fault, StopProxy) {
                    let world = world.clone();
                    world.stopping.update(|count| count + 1);
                    spawn_local(async move {
                        proxy.stop().await;
                        world.stopping.update(|count| count - 1);
                    });
                }
                let world = world.clone();
                spawn_local(async move {
                    sleep_until(until).await;
                    world.start(machine, world.files(), seed).await;
                });
            }
        }
        Reload if world.edition.get() + 1 == world.scenario.editions.len() => {}
        Reload => {
            world.edition.update(|edition| edition + 1);
            for machine in 0..world.machines.len() {
                let (world, delay) = (world.clone(), Duration::from_millis(rng.u64(..100)));
                spawn_local(async move {
                    sleep(delay).await;
                    world.reload(machine);
                });
            }
        }
    }
}
