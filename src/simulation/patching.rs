//! A seed of patch day: servers are restarted in turn, replaced or drained, while every proxy
//! overwrites and deletes keys that are being copied. No server is cut off, so nothing is excused.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, sleep};

use super::log::Log;
use super::memcached::Command;
use super::pipe::{self, Path};
use super::scenario::{Files, Scenario, address};
use super::world::World;

/// Seeds from here on are of this kind.
pub const FIRST_SEED: u64 = 1_000_000_000;
const KEYS: usize = 150;
const SERVERS: usize = 4;
/// The flags of the first values. The server's model takes those for the number of a write.
const OLD: &str = " f1\r\n";
const LONGEST_REFILL: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Chore {
    Restart,
    /// The same under `route.replicate`.
    RestartPools,
    Replace,
    Drain,
}

/// What has become of a key's first value.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Untouched,
    InDoubt,
    Replaced,
}

/// The files before and after the chore. Server 0 is the one that leaves, and 3 the one that joins.
fn editions(chore: Chore, rng: &mut Rng) -> [Files; 2] {
    let common = format!(
        "placement = \"jump\"\ntimeout = \"3s\"\nprobe_interval = \"20ms\"\nrefill_rate = \"{}KiB\"\n",
        rng.usize(10..200)
    );
    let pool = |name: &str, servers: &[usize], settings: &str| {
        let servers = Vec::from_iter(servers.iter().map(|it| address(*it)));
        format!("[pools.{name}]\nservers = {servers:?}\n{settings}\n{common}")
    };
    let warm = format!("replicas = {}\nwarm_for = \"1h\"", rng.usize(1..=2));
    let first = format!("{:?}", address(0));
    let [before, after] = match chore {
        Chore::Restart => [(); 2].map(|()| pool("main", &[0, 1, 2], "replicas = 2")),
        Chore::RestartPools => {
            [(); 2].map(|()| pool("main", &[0], "") + &pool("other", &[1, 2], ""))
        }
        Chore::Replace => [[0, 1, 2], [3, 1, 2]].map(|servers| pool("main", &servers, &warm)),
        Chore::Drain => [first.clone(), format!("{{ address = {first}, drain = true }}")]
            .map(|entry| pool("main", &[0, 1, 2], &warm).replace(&first, &entry)),
    };
    let script = match chore {
        Chore::RestartPools => "return route.replicate { pools.main, pools.other, repair = true }",
        _ => "return pools.main",
    };
    [before, after].map(|pools| Files {
        toml: format!("routes = \"routes.lua\"\nthreads = 1\n[limits]\nlua_time = \"1h\"\n{pools}"),
        script: script.into(),
    })
}

/// The one line that answers the command. It is empty if the proxy is not there, or ends.
async fn ask(world: &World, machine: usize, command: &str, rng: &mut Rng) -> String {
    let (near, far) = pipe::pair(&Path::new(rng, 1 << 20), &Path::new(rng, 1 << 20));
    if let Some(proxy) = world.proxy(machine).as_ref() {
        proxy.accept(far, 0);
    } else {
        drop(far);
    }
    let (mut stream, mut line) = (BufReader::new(near), String::new());
    _ = stream.write_all(format!("{command}\r\n").as_bytes()).await;
    _ = stream.read_line(&mut line).await;
    world.log.note(|| format!("machine {machine}: {command:?} -> {line:?}"));
    line
}

/// Machine 0 is the one that is asked, so its proxy is never replaced.
async fn await_safety(world: &World) -> Result<(), String> {
    // The clock stands still between events, so a patrol from before the chore would pass for a new one.
    sleep(Duration::from_millis(1)).await;
    let host = world.proxy(0).as_ref().unwrap().host();
    let deadline = Instant::now() + LONGEST_REFILL;
    loop {
        let remarks = host.refills.remarks(host.clock.now()).await;
        match remarks.ok_or("hang: no patrol ends")?.into_iter().find(|it| it.objects) {
            None => return Ok(()),
            Some(remark) if Instant::now() > deadline => {
                return Err(format!("no recovery: {}", remark.text));
            }
            Some(_) => sleep(Duration::from_millis(200)).await,
        }
    }
}

async fn do_chore(world: &World, chore: Chore, rng: &mut Rng) -> Result<(), String> {
    let kill = |server: usize, span| {
        world.log.note(|| format!("server {server} is killed for {span:?}"));
        world.servers[server].0.lock().kill(Instant::now() + span);
    };
    if matches!(chore, Chore::Restart | Chore::RestartPools) {
        for server in 0..3 {
            kill(server, Duration::from_millis([0, 0, 300][rng.usize(..3)]));
            await_safety(world).await?;
        }
        return Ok(());
    }
    world.edition.set(1);
    for machine in 0..world.machines.len() {
        world.reload(machine);
        sleep(Duration::from_millis(rng.u64(1..1000))).await;
    }
    await_safety(world).await?;
    kill(0, LONGEST_REFILL * 100);
    Ok(())
}

/// Writes each key once at most, so that no later write hides what a copy has undone.
async fn write(world: &World, fates: &RefCell<Vec<Fate>>, mut rng: Rng) {
    for _ in 0..KEYS / 10 {
        sleep(Duration::from_millis(rng.u64(..800))).await;
        let (key, machine) = (rng.usize(..KEYS), rng.usize(..world.machines.len()));
        if fates.borrow()[key] == Fate::Untouched {
            fates.borrow_mut()[key] = Fate::InDoubt;
            let commands = [format!("delete k{key}"), format!("set k{key} 2 0 3\r\nnew")];
            let reply = ask(world, machine, &commands[rng.usize(..3) / 2], &mut rng).await;
            if ["DELETED", "NOT_FOUND", "STORED"].contains(&reply.trim_end()) {
                fates.borrow_mut()[key] = Fate::Replaced;
            }
        }
    }
}

/// Returns the breaches.
pub async fn run(seed: u64, log: Log) -> Vec<String> {
    let rng = &mut Rng::with_seed(seed);
    let chore = [Chore::Restart, Chore::RestartPools, Chore::Replace, Chore::Drain][rng.usize(..4)];
    let scenario = Scenario {
        servers: vec![1 << 20; SERVERS],
        old_server: None,
        proxies: vec![Vec::new(); rng.usize(2..=3)],
        editions: editions(chore, rng).into(),
        ..Scenario::new(rng, true)
    };
    log.note(|| format!("{chore:?}\n{scenario}"));
    let world = &Rc::new(World::new(scenario, rng, log));
    for machine in 0..world.machines.len() {
        world.start(machine, world.files(), rng.u64(..)).await;
    }
    for key in 0..KEYS {
        assert_eq!(ask(world, 0, &format!("set k{key} 1 0 3\r\nold"), rng).await, "STORED\r\n");
    }
    // Until it has been checked, a late write falls with the copy that was in time.
    sleep(Duration::from_millis(500)).await;
    // Hiccups pull a write's copies apart, and a copy's read and its add.
    let hiccup = Duration::from_millis([0, 30, 120, 400][rng.usize(..4)]);
    let paths = || world.machines.iter().flat_map(|it| &it.uplink.servers).flat_map(|it| &it.1);
    let lose_until = |until| {
        paths()
            .map(|it| it.lock())
            .for_each(|mut it| (it.lossy_until, it.most_hiccup) = (until, hiccup))
    };
    lose_until(Instant::now() + Duration::from_secs(15));

    // A proxy that is killed may leave a copy unchecked, so that goes with no writes.
    let (fates, is_killed) = (RefCell::new(vec![Fate::Untouched; KEYS]), rng.usize(..6) == 0);
    let writers = (0..if is_killed { 0 } else { 8 }).map(|_| write(world, &fates, rng.fork()));
    let (writers, pause, next) = (join_all(writers), rng.u64(..6000), rng.u64(..));
    let deploy = async {
        sleep(Duration::from_millis(pause)).await;
        if let Some(proxy) = world.machines[1].proxy.take().filter(|_| !is_killed) {
            proxy.stop().await;
        }
        world.start(1, world.files(), next).await;
    };
    let (done, _) = join(do_chore(world, chore, rng), join(writers, deploy)).await;
    lose_until(Instant::now());
    sleep(Duration::from_secs(3)).await;

    let mut breaches = Vec::from_iter(done.err());
    for (key, fate) in fates.take().into_iter().enumerate() {
        let command = format!("mg k{key} f");
        let found = ask(world, key % world.machines.len(), &command, rng).await;
        let has_old = |server: &usize| {
            let (line, mut reply) = (format!("{command}\r\n"), Vec::new());
            let now = world.log.unix_time().as_secs() as i64;
            let memcached = &mut world.servers[*server].0.lock().memcached;
            memcached.run(&Command::parse(line.as_bytes()).unwrap(), now, &mut reply);
            reply.ends_with(OLD.as_bytes())
        };
        if fate == Fate::Untouched && !found.ends_with(OLD) {
            breaches.push(format!("needless miss: k{key} gives {found:?}"));
        } else if let Some(server) = (0..SERVERS).find(has_old).filter(|_| fate == Fate::Replaced) {
            breaches.push(format!("stale: server {server} has the first value of k{key}"));
        }
    }
    breaches
}
