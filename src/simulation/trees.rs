//! Random route trees, and what each means for the keys that pass it.

use fastrand::Rng;
use xxhash_rust::xxh3::xxh3_64;

use super::history::{MIRRORED, Traits};
use crate::pool::placement::{Member, Options, Placement, Scheme};

/// Stands in a script for the number of its edition.
pub const EDITION: &str = "$EDITION";
/// A script starts with this, and with `warm`.
const PRELUDE: &str = "local r = {}
local function always(it) return route.select(function() return it end) end
";

#[derive(Clone)]
pub struct Route {
    /// A Lua expression.
    pub name: String,
    pub traits: Traits,
    /// A function is below, so routes above cannot tell what else is.
    pub is_opaque: bool,
    /// A bit for each server on which it keeps a key under the key's own name.
    pub servers: u32,
    /// A write to it can delete the key from some of those.
    pub invalidates: bool,
}

pub struct Script<'a> {
    rng: &'a mut Rng,
    pools: Vec<Route>,
    /// The routes that this script draws from. Few kinds meet each other more often than all.
    kinds: Vec<&'static str>,
    /// The kinds of the next routes, last first.
    pub next: Vec<&'static str>,
    lines: Vec<String>,
}

const KINDS: &str = "failover failover failover replicate replicate replicate warm warm hash \
    prefix select custom command command listener shadow ttl rewrite limit fixed lease lease near \
    near namespace namespace chunk chunk digest broadcast broadcast routing_prefix";

/// The traits of a route that may take a key to any of these.
fn any_of(routes: &[Route]) -> Traits {
    let any = |has: fn(&Traits) -> bool| routes.iter().any(|it| has(&it.traits));
    Traits {
        refuses: any(|it| it.refuses),
        forgets: any(|it| it.forgets),
        copies: any(|it| it.copies),
        copies_into_source: any(|it| it.copies_into_source),
        is_local: any(|it| it.is_local),
        lag: routes.iter().map(|it| it.traits.lag).max().unwrap_or(0),
        is_chunked: any(|it| it.is_chunked),
        has_namespace: any(|it| it.has_namespace),
        moves: any(|it| it.moves),
        drops: !any(|it| !it.drops),
        takes_long_keys: !any(|it| !it.takes_long_keys),
        min_writes: routes.iter().map(|it| it.traits.min_writes).min().unwrap_or(0),
    }
}

impl<'a> Script<'a> {
    pub fn new(rng: &'a mut Rng, pools: Vec<Route>) -> Self {
        let count = rng.usize(2..10);
        let kinds = rng.choose_multiple(KINDS.split_whitespace(), count);
        Self { rng, pools, kinds, next: Vec::new(), lines: Vec::new() }
    }

    pub fn text(&self, root: &str) -> String {
        format!("{PRELUDE}{}return {root}\n", self.lines.concat())
    }

    fn define(&mut self, lua: String, children: &[Route]) -> Route {
        let name = format!("r[{}]", self.lines.len() + 1);
        self.lines.push(format!("{name} = {lua}\n"));
        let is_function = lua.contains("function") || lua.starts_with("always");
        let mut route = Route {
            name,
            traits: any_of(children),
            is_opaque: is_function || children.iter().any(|it| it.is_opaque),
            servers: children.iter().fold(0, |all, it| all | it.servers),
            invalidates: children.iter().any(|it| it.invalidates),
        };
        route.traits.takes_long_keys &= !route.is_opaque;
        route
    }

    fn wrap(&mut self, kind: &str, child: &Route, options: &str) -> Route {
        let lua = format!("route.{kind} {{ {}, {options} }}", child.name);
        self.define(lua, std::slice::from_ref(child))
    }

    /// The same servers, under keys that no other route uses.
    fn apart(&mut self, child: &Route, mark: &str) -> Route {
        let options = format!("prepend = \"r{}{mark}:\"", self.lines.len() + 1);
        Route { servers: 0, ..self.wrap("rewrite", child, &options) }
    }

    fn one_of<'t>(&mut self, texts: &[&'t str]) -> &'t str {
        texts[self.rng.usize(..texts.len())]
    }

    fn near(&mut self, child: &Route) -> Route {
        let (ttl, only_hot) = ([50, 1000, 60_000][self.rng.usize(..3)], self.rng.usize(..8) == 0);
        let options = format!("cache = pools.near, ttl = \"{ttl}ms\", only_hot = {only_hot}");
        let mut near = self.wrap("near", child, &options);
        near.traits.lag += ttl;
        near
    }

    fn namespace(&mut self, child: &Route) -> Route {
        let life = [20, 1000, 60_000][self.rng.usize(..3)];
        let mut route = self.wrap("namespace", child, &format!("cache_for = \"{life}ms\""));
        let traits = &mut route.traits;
        traits.lag += life;
        (traits.has_namespace, traits.drops, traits.copies) = (true, true, true);
        route
    }

    /// `is_alone` says that no other branch takes the same keys.
    pub fn route(&mut self, depth: usize, is_alone: bool) -> Route {
        if depth == 0 {
            // Mostly in turn, so that branches differ.
            let turns =
                if self.rng.usize(..4) == 0 { self.rng.usize(..self.pools.len()) } else { 1 };
            self.pools.rotate_left(turns);
            return self.pools[0].clone();
        }
        let kind = self.next.pop().unwrap_or(self.kinds[self.rng.usize(..self.kinds.len())]);
        let (count, is_alone) = match kind {
            "failover" | "replicate" => (self.rng.usize(2..=3), false),
            "warm" | "shadow" | "broadcast" | "routing_prefix" => (2, false),
            "hash" | "prefix" | "select" => (2, is_alone),
            _ => (1, is_alone),
        };
        let children = Vec::from_iter((0..count).map(|_| {
            let below = if count == 1 { depth - 1 } else { self.rng.usize(..depth) };
            self.route(below, is_alone)
        }));
        match &children[..] {
            // A branch without the route would see its records in place of values.
            [child] if matches!(kind, "chunk" | "namespace") && !is_alone => {
                let child = self.apart(child, "");
                self.over_one(kind, &child)
            }
            [child] => self.over_one(kind, child),
            _ => self.over_several(kind, &children),
        }
    }

    fn over_several(&mut self, kind: &str, children: &[Route]) -> Route {
        let all = Vec::from_iter(children.iter().map(|it| &*it.name)).join(", ");
        let (first, last) = (&children[0].name, &children[1].name);
        let (min_writes, option) = (self.rng.usize(1..=2), self.rng.usize(..3) == 0);
        let lua = match kind {
            "broadcast" | "routing_prefix" => return self.broadcast(kind, children),
            // One in four fails over only from a server that is down.
            "failover" => {
                let only_if_down = self.lines.len() % 4 == 3;
                format!(
                    "route.failover {{ {all}, on_miss = {option}, only_if_down = {only_if_down} }}"
                )
            }
            "replicate" => {
                format!("route.replicate {{ {all}, min_writes = {min_writes}, repair = {option} }}")
            }
            "warm" => format!("warm {{ {first}, from = {last} }}"),
            "hash" => format!("route.hash {{ {all}, placement = \"jump\" }}"),
            "prefix" => format!("route.prefix({{ [\"a:p0x\"] = {first} }}, {last})"),
            "select" => format!(
                "route.select(function(req) return req.key:byte(-1) % 2 == 0 and {first} or {last} end)"
            ),
            _ => {
                let copy = self.apart(&children[1], &MIRRORED.to_string()).name;
                let options = format!("{copy}, percent = {}", if option { 50 } else { 100 });
                return self.wrap(kind, &children[0], &options);
            }
        };
        let mut route = self.define(lua, children);
        route.invalidates |= matches!(kind, "failover" | "warm");
        let traits = &mut route.traits;
        traits.copies |= matches!(kind, "replicate" | "warm");
        // A function may send a drop elsewhere than its keys, and hides a namespace from `hash`.
        traits.drops &= !(matches!(kind, "select" | "hash") && route.is_opaque);
        if kind == "replicate" {
            let mut counts = Vec::from_iter(children.iter().map(|it| it.traits.min_writes));
            counts.sort();
            traits.min_writes = counts[..min_writes].iter().sum();
            let places: u32 = children.iter().map(|it| it.servers.count_ones()).sum();
            traits.forgets |= route.invalidates && places > route.servers.count_ones();
        } else if let ("warm", [new, .., old]) = (kind, children) {
            let shares_server = new.servers & old.servers != 0;
            traits.forgets |= new.invalidates && shares_server;
            traits.copies_into_source |= shares_server;
        }
        route
    }

    /// Writes go to two places. Classic gets may read the second, which is written in the background.
    fn broadcast(&mut self, kind: &str, children: &[Route]) -> Route {
        let places = [children[0].clone(), self.apart(&children[1], "")];
        let [first, last] = [&places[0].name, &places[1].name];
        let (all, second) = if kind == "broadcast" {
            (format!("route.broadcast {{ {first}, {last} }}"), last.clone())
        } else {
            let map = format!("{{ [\"/a/x/\"] = {first}, [\"/b/x/\"] = {last} }}");
            let lua = format!("route.routing_prefix({map}, {{ default = \"/a/x/\" }})");
            let regions = self.define(lua, &places).name;
            let by = |prefix| format!("route.rewrite {{ {regions}, prepend = \"{prefix}\" }}");
            (by("/*/x/"), by("/b/x/"))
        };
        let reads_second = self.rng.bool();
        let lua = if reads_second {
            format!(
                "route.listener({{ second = route.command({{ get = {second} }}, {all}) }}, {all})"
            )
        } else {
            all
        };
        let mut route = self.define(lua, &places);
        route.traits.min_writes = places[0].traits.min_writes;
        route.traits.copies = true;
        // The second loses an item that the first counts or appends to, and a killed proxy's writes.
        route.traits.forgets |= reads_second;
        route.traits.is_local |= reads_second;
        route
    }

    fn over_one(&mut self, kind: &str, child: &Route) -> Route {
        let name = &child.name;
        let options = match kind {
            "near" => return self.near(child),
            "namespace" => return self.namespace(child),
            "command" | "listener" => return self.fork(kind, child),
            "fixed" => return self.beside_fixed(child),
            "rewrite" if self.rng.bool() => return self.apart(child, ""),
            "rewrite" => &format!("strip = \"b:\", prepend = \"r{}:\"", self.lines.len() + 1),
            "custom" => {
                let body = self.one_of(&[
                    "R",
                    "R:send(req)",
                    "route.all({ R }, req)[1]",
                    "(route.first({ R }, req))",
                ]);
                let body = body.replace('R', name);
                let lua = format!("route.custom(function(req) return {body} end)");
                return self.define(lua, std::slice::from_ref(child));
            }
            "ttl" => self.one_of(&["max = \"2h\"", "max = \"2h\"", "max = \"2s\""]),
            "limit" => self.one_of(&["per_second = 1e6", "per_second = 150, burst = 10"]),
            "lease" => self.one_of(&[
                "wait = \"25ms\", hold = \"100ms\"",
                "wait = \"25ms\", hold = \"1s\", refresh = \"2s\"",
            ]),
            "chunk" => "size = \"1KiB\", max = \"1MiB\"",
            _ => "",
        };
        let mut route = self.wrap(kind, child, options);
        route.traits.refuses |= options == "max = \"2s\"" || options.contains("burst");
        route.traits.is_chunked |= kind == "chunk";
        route.traits.takes_long_keys |= kind == "digest" && !route.is_opaque;
        route
    }

    /// Two ways to the same place, of which one keeps copies that the other must end.
    fn fork(&mut self, kind: &str, child: &Route) -> Route {
        let label = if kind == "listener" { "second" } else { self.one_of(&["read", "get"]) };
        let near = self.near(child);
        let lua = format!("route.{kind}({{ {label} = {} }}, {})", near.name, child.name);
        let fork = self.define(lua, &[near, child.clone()]);
        match self.rng.usize(..3) {
            0 => self.apart(&fork, ""),
            _ => fork,
        }
    }

    fn beside_fixed(&mut self, child: &Route) -> Route {
        let (name, choice) = (&child.name, self.rng.usize(..5));
        let lua = match choice {
            0 | 1 => format!("route.failover {{ {name}, route.miss() }}"),
            2 => format!("route.failover {{ route.reject(), {name} }}"),
            3 => format!("route.prefix({{ [\"a:p0y\"] = route.miss() }}, {name})"),
            _ => format!("route.prefix({{ [\"a:p0y\"] = route.reject(\"no\") }}, {name})"),
        };
        let mut route = self.define(lua, std::slice::from_ref(child));
        route.traits.refuses |= choice > 2;
        route.traits.takes_long_keys = false;
        route
    }

    /// Keeps copies of what a function finds, which each edition sends to a new place.
    pub fn edited(&mut self, child: &Route) -> Route {
        let place = self.apart(child, &format!("e{EDITION}"));
        let mut select = self.define(format!("always({})", place.name), &[place]);
        select.traits.moves = true;
        self.near(&select)
    }

    /// Routes for the prefixes `a:` and `b:` that look alike and see the same keys, but keep them
    /// in different places. The function tells for which stripped keys that is so.
    pub fn twins(&mut self, child: &Route) -> ([Route; 2], impl Fn(&str) -> bool + use<>) {
        let places = [self.apart(child, ""), self.apart(child, "")];
        let (by_hash, by_namespace) = (self.rng.bool(), self.rng.usize(..4) == 0);
        let by_hash = by_hash && !by_namespace;
        let twins = [(0, "a"), (1, "b")].map(|(index, letter)| {
            let [one, other] = [&places[0].name, &places[1].name];
            let mut choice = match by_hash {
                true => {
                    let options = format!("placement = \"jump\", salt = \"{letter}\"");
                    self.define(format!("route.hash {{ {one}, {other}, {options} }}"), &places)
                }
                false => self.define(format!("always({})", places[index].name), &places),
            };
            choice.traits.drops &= !(by_hash && choice.is_opaque);
            let keeper = if by_namespace { self.namespace(&choice) } else { self.near(&choice) };
            let mut twin = self.wrap("rewrite", &keeper, &format!("strip = \"{letter}:\""));
            // Under `hash` the drop of one twin reaches the places of both.
            twin.traits.forgets |= by_hash && twin.traits.has_namespace;
            twin
        });
        let pick = |salt: &str, key: &str| {
            let options =
                Options { scheme: Scheme::Jump, salt: Some(salt.into()), ..Options::default() };
            let members =
                ["#1", "#2"].map(|it| Member { address: it, name: Some(it), weight: None });
            Placement::new(&options, &members, 1)
                .unwrap()
                .first(key.as_bytes(), xxh3_64(key.as_bytes()))
        };
        (twins, move |key: &str| !by_hash || pick("a", key) != pick("b", key))
    }
}
