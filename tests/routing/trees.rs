//! Random pools and route trees.

use fastrand::Rng;

const POOLS: usize = 5;

/// Pools `p0` to `p4`, which in half of the configs share servers.
pub fn pools(rng: &mut Rng, addresses: &[String], settings: &str) -> String {
    let mut unused = addresses.to_vec();
    let shared = rng.bool();
    let mut toml = String::from("threads = 2\n[limits]\nlua_time = \"10s\"\n");
    for pool in 0..POOLS {
        let servers = if shared {
            let count = rng.usize(1..=3);
            rng.choose_multiple(addresses.to_vec(), count)
        } else {
            let spare = unused.len() - (POOLS - pool);
            unused.split_off(unused.len() - 1 - rng.usize(..=spare))
        };
        // Named, so that a seed places keys alike whatever the ports.
        let name = |address| addresses.iter().position(|known| known == address).unwrap();
        let entries =
            servers.iter().map(|it| format!("{{ address = {it:?}, name = \"s{}\" }}", name(it)));
        let replicas = rng.usize(1..=servers.len());
        toml += &format!(
            "[pools.p{pool}]\nservers = [{}]\nreplicas = {replicas}\nrepair = {}\n\
             connections = {}\nmax_failures = {}\n{settings}\n",
            Vec::from_iter(entries).join(", "),
            replicas > 1 && rng.bool(),
            rng.usize(1..=2),
            rng.usize(1..=3),
        );
    }
    toml
}

/// A route script. While `migrated` is false, each `warm` stands for its old route alone, which
/// is how the old routes come to hold data.
pub struct Script {
    setup: String,
    root: String,
}

impl Script {
    pub fn random(rng: &mut Rng) -> Self {
        let mut script = Self { setup: String::new(), root: String::new() };
        let depth = rng.usize(1..=3);
        script.root = script.route(rng, depth);
        script
    }

    pub fn of(root: &str) -> Self {
        Self { setup: String::new(), root: root.into() }
    }

    pub fn text(&self, migrated: bool) -> String {
        let warm = if migrated { "route.warm" } else { "function(it) return it.from end" };
        format!("local warm, r = {warm}, {{}}\n{}return {}\n", self.setup, self.root)
    }

    fn route(&mut self, rng: &mut Rng, depth: usize) -> String {
        if depth == 0 {
            return format!("pools.p{}", rng.usize(..POOLS));
        }
        let kind = rng.usize(..14);
        let count = match kind {
            0..=6 => rng.usize(2..=3),
            7..=11 => 2,
            _ => 1,
        };
        let children = Vec::from_iter((0..count).map(|_| {
            let depth = rng.usize(..depth).max(rng.usize(..depth));
            self.route(rng, depth)
        }));
        let (all, first, last) = (children.join(", "), &children[0], &children[count - 1]);
        let number = self.setup.lines().count() + 1;
        let route = match kind {
            0..=3 => format!("route.failover {{ {all}, on_miss = {} }}", kind == 3),
            4..=6 => {
                let min_writes = if kind == 6 { rng.usize(1..=2) } else { 1 };
                format!(
                    "route.replicate {{ {all}, min_writes = {min_writes}, repair = {} }}",
                    rng.bool()
                )
            }
            7 | 8 => format!("warm {{ {first}, from = {last} }}"),
            9 => format!("route.hash {{ {all}, placement = \"jump\" }}"),
            10 => format!("route.prefix({{ [\"a:\"] = {first} }}, {last})"),
            11 => format!(
                "route.select(function(req) return req.key:byte(-1) % 2 == 0 and {first} or {last} end)"
            ),
            12 => format!("route.ttl {{ {first}, max = \"2h\" }}"),
            _ => format!("route.rewrite {{ {first}, strip = \"b:\", prepend = \"r{number}:\" }}"),
        };
        self.setup += &format!("r[{number}] = {route}\n");
        format!("r[{number}]")
    }
}
