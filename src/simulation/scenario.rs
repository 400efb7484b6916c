//! What a seed fixes before a run starts: the machines, the files and the keys.

use std::fmt::{self, Write};

use fastrand::Rng;

use super::history::{Key, Kind, Traits};
use super::trees::{EDITION, Route, Script};

const MOST_PROXIES: usize = 8;
pub const MOST_SERVERS: usize = 5;
/// Takes a piece of a chunked value, but no large value.
pub const SMALL_ITEMS: usize = 1536;
/// A pool fills from no more than four earlier sets of members.
const EDITIONS: usize = 4;
/// A third of the trees are one of these, outermost route first: those in common use, and those
/// that have had faults.
const RECIPES: [&str; 10] = [
    "failover",
    "failover",
    "failover",
    "replicate",
    "warm",
    "lease",
    "near",
    "namespace command",
    "rewrite command",
    "digest near namespace lease chunk failover",
];

#[derive(Clone, PartialEq)]
pub struct Files {
    pub toml: String,
    pub script: String,
}

/// Whether one server is late for seconds, though within its timeout, and whether that is all.
#[derive(Clone, Copy, PartialEq)]
pub enum Lag {
    None,
    Alone,
    WithOthers,
}

pub struct Scenario {
    pub has_faults: bool,
    pub lag: Lag,
    /// How many times longer than usual the run and its faults last.
    pub pace: u32,
    /// The pools' longest, in milliseconds, if there are faults.
    pub timeout: u64,
    /// Every pool shares its missed writes, so the promise across proxies holds.
    pub shares: bool,
    pub members_change: bool,
    /// A bit for each server that is at some time the only one of a pool.
    pub lone_servers: u32,
    /// Each pool's servers in each edition, as such bits.
    pub layouts: Vec<Vec<u32>>,
    /// Its editions differ in where keys go.
    pub has_edits: bool,
    /// Each server's item limit.
    pub servers: Vec<usize>,
    /// A server that lacks meta commands until the faults end.
    pub old_server: Option<usize>,
    /// The keys that each proxy's clients use.
    pub proxies: Vec<Vec<Key>>,
    pub keys: Vec<Key>,
    /// What the proxies start with. Each `warm` stands for its old route, which so gets data.
    pub first: Files,
    /// What they reload, in turn.
    pub editions: Vec<Files>,
    pub extras: Vec<Kind>,
}

struct Pool {
    servers: Vec<usize>,
    replicas: usize,
    min_writes: usize,
    settings: String,
    salt: usize,
    /// A server that has left, and is still listed at its place with `drain`.
    draining: Option<(usize, usize)>,
}

pub fn address(server: usize) -> String {
    format!("10.0.0.{}:11211", server + 1)
}

fn one_in(rng: &mut Rng, many: usize) -> bool {
    rng.usize(..many) == 0
}

impl Pool {
    fn random(rng: &mut Rng, candidates: Vec<usize>) -> Self {
        let count = rng.usize(1..=candidates.len().min(3));
        let (servers, replicas) = (rng.choose_multiple(candidates, count), rng.usize(1..=count));
        let settings = format!(
            "repair = {}\nconnections = {}\nmax_failures = {}\nplacement = \"{}\"\n",
            replicas > 1 && rng.bool(),
            rng.usize(1..=2),
            rng.usize(1..=3),
            // Building the table of the default costs as much as a whole run.
            if one_in(rng, 100) { "rendezvous" } else { "jump" },
        );
        let min_writes = if one_in(rng, 3) { replicas.min(2) } else { 1 };
        Self { servers, replicas, min_writes, settings, salt: 0, draining: None }
    }

    fn change_members(&mut self, rng: &mut Rng, servers: usize, may_drain: bool) {
        let (spare, index) = (rng.usize(..servers), rng.usize(..self.servers.len()));
        let before = self.servers[index];
        match (self.servers.contains(&spare), rng.bool()) {
            (false, true) => self.servers.push(spare),
            (false, false) => self.servers[index] = spare,
            (true, true) if self.servers.len() > self.replicas => _ = self.servers.remove(index),
            (true, _) => self.salt += 1,
        }
        if may_drain && !self.servers.contains(&before) && rng.clone().bool() {
            self.draining = Some((index, before));
        }
        self.draining.take_if(|it| self.servers.contains(&it.1));
    }

    fn write(&self, toml: &mut String, number: usize, common: &str) {
        let Self { servers, replicas, min_writes, settings, salt, draining } = self;
        let entry =
            |&it: &usize| format!("{{ address = \"{}\", zone = \"z{}\" }}", address(it), it % 2);
        let mut servers = Vec::from_iter(servers.iter().map(entry));
        if let Some((index, server)) = draining {
            let entry = entry(server).replace(" }", ", drain = true }");
            servers.insert(servers.len().min(*index), entry);
        }
        let servers = servers.join(", ");
        _ = write!(
            toml,
            "[pools.p{number}]\nservers = [{servers}]\nreplicas = {replicas}\n\
             min_writes = {min_writes}\nsalt = \"{salt}\"\n{settings}{common}"
        );
    }
}

/// All but the pools of servers.
fn preamble(rng: &mut Rng, script: &str) -> String {
    let mut toml = format!("routes = \"routes.lua\"\nthreads = {}\n", rng.usize(1..=2));
    toml += ["", "", "zone = \"z0\"\n", "zone = \"z1\"\n"][rng.usize(..4)];
    toml += "[[listen]]\naddress = \"127.0.0.1:1\"\nname = \"first\"\n\
             [[listen]]\naddress = \"127.0.0.1:2\"\nname = \"second\"\n\
             [limits]\nlua_time = \"1h\"\n";
    toml += ["", "", "", "client_requests = 3\n"][rng.usize(..4)];
    toml += "[shutdown]\ndeadline = \"2s\"\n";
    for name in ["near", "own"].iter().filter(|name| script.contains(&format!("pools.{name}"))) {
        _ = writeln!(
            toml,
            "[pools.{name}]\nplacement = \"jump\"\nembedded = {{ memory = \"32MiB\", max_item = \"64KiB\" }}"
        );
    }
    toml
}

type Family = (&'static str, Traits);

/// A script, the traits of each prefix, and which keys may follow a prefix.
fn script(
    rng: &mut Rng,
    pools: Vec<Route>,
) -> (String, [Family; 2], impl Fn(&str) -> bool + use<>) {
    let (shape, depth) = (rng.usize(..12), rng.usize(1..=3));
    let recipe = RECIPES[rng.usize(..RECIPES.len())];
    let mut script = Script::new(rng, pools);
    let mut depth = if shape < 2 { depth - 1 } else { depth };
    if shape > 7 {
        script.next = recipe.rsplit(' ').collect();
        depth = script.next.len();
    }
    let route = script.route(depth, true);
    let mut is_apart = None;
    let [a, b] = match shape {
        0 => {
            let twins = script.twins(&route);
            is_apart = Some(twins.1);
            twins.0
        }
        1 => [script.edited(&route), route],
        2 | 3 => [route, script.route(1, true)],
        _ => [route.clone(), route],
    };
    let root = match a.name == b.name {
        true => a.name,
        false => format!("route.prefix({{ [\"a:\"] = {} }}, {})", a.name, b.name),
    };
    let families = [("a", a.traits), ("b", b.traits)];
    (script.text(&root), families, move |key: &str| is_apart.as_ref().is_none_or(|it| it(key)))
}

impl Scenario {
    /// Unless it `may_share`, no pool shares its missed writes, whatever the checker is told.
    pub fn new(rng: &mut Rng, may_share: bool) -> Self {
        let has_faults = !one_in(rng, 4);
        let (count, has_small) = (rng.usize(2..=MOST_SERVERS), one_in(rng, 3));
        let limit = |_| if has_small && rng.bool() { SMALL_ITEMS } else { 1 << 20 };
        let servers = Vec::from_iter((0..count).map(limit));
        let (pools, are_apart) = (rng.usize(2..=count.min(3)), rng.bool());
        let candidates = |pool| (0..count).filter(|it| !are_apart || it % pools == pool).collect();
        let mut pools = Vec::from_iter((0..pools).map(|it| Pool::random(rng, candidates(it))));
        let members_change = one_in(rng, 4);

        let leaf = |name, traits, servers| Route {
            name,
            traits,
            servers,
            is_opaque: false,
            invalidates: members_change,
        };
        let mut leaves = Vec::from_iter(pools.iter().enumerate().map(|(number, pool)| {
            let (copies, min_writes) = (pool.replicas > 1 || members_change, pool.min_writes);
            let may_join = |it: &usize| members_change || pool.servers.contains(it);
            let servers = (0..count).filter(may_join).map(|it| 1 << it).sum();
            leaf(
                format!("pools.p{number}"),
                Traits { copies, min_writes, ..Traits::default() },
                servers,
            )
        }));
        if one_in(rng, 5) {
            leaves.push(leaf(
                "pools.own".into(),
                Traits { is_local: true, ..Traits::default() },
                1 << count,
            ));
        }
        let (script, families, is_apart) = script(rng, leaves);

        let preamble = preamble(rng, &script);
        let (shares, pace) = (!one_in(rng, 8), if rng.bool() { 4 } else { 1 });
        for pool in &mut pools {
            let shares = (one_in(rng, 3) || shares) && may_share;
            _ = writeln!(pool.settings, "share_missed_writes = {shares}");
        }
        let (mut common, mut layouts) = (String::new(), vec![Vec::new(); pools.len()]);
        common += if members_change { "warm_for = \"1h\"\n" } else { "" };
        // Slow enough for a refill to go on while clients write.
        common += ["", "refill_rate = \"4KiB\"\n"][rng.clone().usize(..2)];
        if has_faults {
            _ = writeln!(common, "probe_interval = \"{}ms\"", rng.usize(5..30));
            common += if one_in(rng, 8) { "missed_writes = 2\nrejoin = \"flush\"\n" } else { "" };
        }
        let mut timeout = if has_faults { rng.u64(40..80) } else { 10_000 };
        // Long enough for a write to be posted while it is in flight.
        timeout += if pace > 1 && one_in(rng, 4) { 350 } else { 0 };
        let mut aside = rng.clone().fork();
        let lag = match aside.usize(..4) {
            0 if has_faults && pace > 1 => Lag::Alone,
            1 if has_faults && pace > 1 => Lag::WithOthers,
            _ => Lag::None,
        };
        timeout += [0, 3000, 350][lag as usize];
        for pool in &mut pools {
            let options =
                ["", "", "", "hedge = \"2ms\"\n", "hedge = \"off\"\n", "spread_reads = true\n"];
            pool.settings += options[aside.usize(..options.len())];
        }
        common += if lag == Lag::WithOthers && one_in(&mut aside, 4) {
            "down_if_slow = true\n"
        } else {
            ""
        };
        let editions = Vec::from_iter((0..EDITIONS).map(|edition| {
            if edition > 0 && members_change {
                rng.choice(pools.iter_mut()).unwrap().change_members(
                    rng,
                    count,
                    shares && may_share,
                );
            }
            // A server with new settings gets new connections.
            timeout += u64::from(one_in(rng, 3));
            for (pool, layouts) in pools.iter().zip(&mut layouts) {
                layouts.push(pool.servers.iter().map(|it| 1u32 << it).sum::<u32>());
            }
            let (mut toml, common) =
                (preamble.clone(), format!("{common}timeout = \"{timeout}ms\"\n"));
            pools.iter().enumerate().for_each(|(number, it)| it.write(&mut toml, number, &common));
            let script = script.replace(EDITION, &edition.to_string());
            Files { toml, script: format!("local warm = route.warm\n{script}") }
        }));
        let lone = layouts.iter().flatten().filter(|it| it.count_ones() == 1);
        let lone_servers = lone.fold(0, |all, it| all | it);
        let mut first = editions[0].clone();
        if script.contains("warm {") {
            first.script = first.script.replace("route.warm", "function(it) return it.from end");
        }

        let fleet = [1, 1, 2, 2, 2, 3, 3, 4, rng.usize(5..=MOST_PROXIES)][rng.usize(..9)];
        let shared = if fleet > 1 { rng.usize(1..=3) } else { 0 };
        let has_large = has_small || script.contains("chunk") || one_in(rng, 4);
        let mut keys_of = |owner: &str, count: usize| {
            let names = (0..).map(|it| {
                format!("{owner}{}:{}{it}", ["x", "y"][it / 2 % 2], ["k", "k", "n"][it % 3])
            });
            let names = names.filter(|name| is_apart(name)).take(count);
            let pairs = names.flat_map(|name| families.map(|family| (name.clone(), family)));
            let mut keys = Vec::from_iter(pairs.map(|(name, (prefix, mut traits))| {
                let takes_large_values = has_large && rng.bool();
                traits.refuses |= takes_large_values && has_small;
                let is_long = traits.takes_long_keys && !script.contains("salt") && one_in(rng, 3);
                let name = format!("{prefix}:{name}{}", "-".repeat(if is_long { 300 } else { 0 }));
                Key { name, is_shared: owner == "s", takes_large_values, traits }
            }));
            rng.shuffle(&mut keys);
            keys
        };
        let mut keys = keys_of("s", shared);
        let shared = keys.clone();
        let proxies = Vec::from_iter((0..fleet).map(|proxy| {
            let own = keys_of(&format!("p{proxy}"), (5 / fleet).max(1));
            keys.extend(own.clone());
            [own, shared.clone()].concat()
        }));

        let extras = [Kind::MarkStale, Kind::MarkStale, Kind::Drop, Kind::Flush];
        let extras = extras.into_iter().filter(|_| rng.bool()).collect();
        let old_server = (has_faults && one_in(rng, 12)).then(|| rng.usize(..count));
        let has_edits = members_change || script.contains(EDITION);
        let timeout = if has_faults { timeout } else { 0 };
        Self {
            has_faults,
            lag,
            pace,
            timeout,
            shares,
            members_change,
            lone_servers,
            layouts,
            has_edits,
            servers,
            old_server,
            proxies,
            keys,
            first,
            editions,
            extras,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { has_faults, servers, old_server, editions, .. } = self;
        writeln!(f, "faults: {has_faults}, item limits: {servers:?}, old server: {old_server:?}")?;
        write!(f, "{}{}", editions[0].toml, editions[0].script)?;
        for (edition, pair) in (1..).zip(editions.windows(2)) {
            let [old, new] =
                [&pair[0], &pair[1]].map(|it| it.toml.lines().chain(it.script.lines()));
            let mut changes = old.zip(new).filter(|(old, new)| old != new);
            changes.try_for_each(|(_, line)| writeln!(f, "edition {edition}: {line}"))?;
        }
        Ok(())
    }
}
