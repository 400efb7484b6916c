//! Finds the plain shuntly form of each handle.

mod copies;

use std::collections::{BTreeMap, HashMap};

use super::NO_PREFIX;
use super::handles::{Id, Kind, Source};
use super::json::Note;
use super::pools::Hashing;
use super::script::{Form, Item, Route, Value};
use super::settings::Pool;

const FAILOVER: &str = "a command such as incr or add fails over only if it never left the proxy, \
    and a stand-in gives up its copy of a key once the key's own server is back";
const ON_MISS: &str = "a write fails over too, and removes the key from the later routes, so that \
    no older value is found there";
const WARM: &str = "writes and deletes also remove the key from the warm route, so that no older \
    value is copied back; commands such as incr copy the item first";
const UNLISTED: &str = "commands without a policy, which mcrouter refused, are served too";
const SPLIT: &str = "reads, writes and deletes of a key take different routes, as in mcrouter, so \
    nothing keeps a read from finding an older value";

pub struct Translator<'a> {
    source: &'a Source,
    /// Each comes after those that it uses.
    pub routes: Vec<Route>,
    pub pools: Vec<Pool>,
    known: HashMap<Form, usize>,
    known_pools: HashMap<Pool, usize>,
    done: HashMap<(Id, bool), usize>,
}

fn flag(name: &str, is_set: bool) -> Option<Item> {
    is_set.then(|| Item::named(name, Value::Lua("true".into())))
}

fn text(name: &str, text: &str) -> Option<Item> {
    (!text.is_empty()).then(|| Item::named(name, Value::text(text)))
}

impl<'a> Translator<'a> {
    pub fn new(source: &'a Source) -> Self {
        let (routes, pools, known, known_pools, done) = Default::default();
        Self { source, routes, pools, known, known_pools, done }
    }

    pub fn root(&mut self, unknown_to_default: bool) -> usize {
        let source = self.source;
        let keep = source.aliases.values().any(|&id| source.handles[id].keeps_prefix);
        let (mut map, mut names) = (Vec::new(), Vec::new());
        for (alias, &id) in &source.aliases {
            let route = self.route(id, keep);
            map.push(Item::named(alias, Value::Route(route)));
            names.push((alias.len(), if alias == NO_PREFIX { "main" } else { alias }, route));
        }
        names.sort();
        for (_, name, route) in names {
            self.routes[route].name.get_or_insert_with(|| name.into());
        }
        let options = [
            text("default", &source.default),
            flag("unknown_to_default", unknown_to_default),
            flag("keep", keep),
        ];
        let options = Value::Table(options.into_iter().flatten().collect());
        let root = self.add(Form::Call("routing_prefix", vec![Value::Table(map), options]));
        self.routes[root].notes.extend(source.prefix_notes.iter().cloned());
        root
    }

    fn add(&mut self, form: Form) -> usize {
        *self.known.entry(form).or_insert_with_key(|form| {
            self.routes.push(Route { form: form.clone(), name: None, notes: Vec::new() });
            self.routes.len() - 1
        })
    }

    fn call(
        &mut self,
        name: &'static str,
        children: &[usize],
        options: impl IntoIterator<Item = Option<Item>>,
    ) -> usize {
        let children = children.iter().map(|&it| Item { key: None, value: Value::Route(it) });
        self.add(Form::Call(
            name,
            vec![Value::Table(children.chain(options.into_iter().flatten()).collect())],
        ))
    }

    /// `route.command` or `route.prefix`, unless there is nothing to choose.
    fn choose(
        &mut self,
        name: &'static str,
        map: BTreeMap<&str, usize>,
        otherwise: Option<usize>,
        option: Option<Item>,
    ) -> usize {
        if let Some(only) = otherwise.filter(|_| map.is_empty()) {
            return only;
        }
        let map = map.into_iter().map(|(key, route)| Item::named(key, Value::Route(route)));
        let mut arguments = vec![Value::Table(map.collect())];
        arguments.extend(
            otherwise.map(Value::Route).or(option.as_ref().map(|_| Value::Lua("nil".into()))),
        );
        arguments.extend(option.map(|it| Value::Table(vec![it])));
        self.add(Form::Call(name, arguments))
    }

    fn pool(&mut self, pool: Pool) -> usize {
        let index = *self.known_pools.entry(pool).or_insert_with_key(|pool| {
            self.pools.push(pool.clone());
            self.pools.len() - 1
        });
        self.add(Form::Pool(index))
    }

    /// A pool of these handles, if all are servers of one of mcrouter's.
    fn as_pool(&self, ids: &[Id]) -> Option<Pool> {
        let Kind::Server(source, _) = self.source.handles[*ids.first()?].kind else { return None };
        let server = |&id: &Id| match self.source.handles[id].kind {
            Kind::Server(pool, index) if pool == source => Some(index),
            _ => None,
        };
        Some(Pool {
            source,
            servers: ids.iter().map(server).collect::<Option<_>>()?,
            ..Pool::default()
        })
    }

    fn note(&mut self, route: usize, id: Id, text: &str) {
        let notes = &mut self.routes[route].notes;
        if !notes.iter().any(|note| note.text == text) {
            notes.push(Note { path: self.source.handles[id].path.clone(), text: text.into() });
        }
    }

    /// Puts a handle's notes beside the route that has taken its place.
    fn adopt(&mut self, route: usize, id: Id) {
        self.routes[route].notes.extend(self.source.handles[id].notes.iter().cloned());
    }

    fn all(&mut self, ids: &[Id], prefixed: bool) -> Vec<usize> {
        ids.iter().map(|&id| self.route(id, prefixed)).collect()
    }

    /// `prefixed` says that keys still have their routing prefix here.
    fn route(&mut self, id: Id, prefixed: bool) -> usize {
        let handle = &self.source.handles[id];
        if let Some(&done) = self.done.get(&(id, prefixed)) {
            return done;
        }
        let needs_key = !matches!(handle.kind, Kind::Null | Kind::Error(_));
        let route = if prefixed && !handle.keeps_prefix && needs_key {
            let inner = self.route(id, false);
            self.call("rewrite", &[inner], [flag("strip_routing_prefix", true)])
        } else {
            let route = self.translate(id, prefixed);
            self.adopt(route, id);
            self.routes[route].name = self.routes[route].name.take().or(handle.name.clone());
            route
        };
        self.done.insert((id, prefixed), route);
        route
    }

    fn translate(&mut self, id: Id, prefixed: bool) -> usize {
        let handle = &self.source.handles[id];
        let ids = &handle.children[..];
        let (name, option, note) = match &handle.kind {
            &Kind::Server(source, index) => {
                return self.pool(Pool { source, servers: vec![index], ..Pool::default() });
            }
            Kind::Null => return self.add(Form::Call("miss", vec![])),
            Kind::Error(message) => {
                let message = (!message.is_empty()).then(|| Value::text(message));
                return self.add(Form::Call("reject", Vec::from_iter(message)));
            }
            Kind::Hash(hashing) => return self.hash(hashing, ids, prefixed),
            Kind::All(_) | Kind::Any => return self.copied(id, prefixed),
            Kind::Operations(names) => return self.operations(id, names, prefixed),
            Kind::Prefixes(prefixes) => return self.prefixes(id, prefixes, prefixed),
            Kind::ModifyKey { routing_prefix, ensure, replace } => {
                return self.modify_key(
                    ids[0],
                    routing_prefix.as_deref(),
                    ensure,
                    replace.as_deref(),
                    prefixed,
                );
            }
            Kind::WarmUp => {
                let [cold, warm] = [0, 1].map(|at| self.route(ids[at], prefixed));
                let route =
                    self.call("warm", &[cold], [Some(Item::named("from", Value::Route(warm)))]);
                self.note(route, id, WARM);
                return route;
            }
            Kind::Failover { only_if_down } => {
                ("failover", flag("only_if_down", *only_if_down), Some(FAILOVER))
            }
            Kind::MissFailover => ("failover", flag("on_miss", true), Some(ON_MISS)),
            Kind::Ttl(seconds) => ("ttl", text("max", &format!("{seconds}s")), None),
            Kind::Shadow(percent) => {
                let option =
                    (percent != "100").then(|| Item::named("percent", Value::Lua(percent.clone())));
                ("shadow", option, None)
            }
        };
        let children = self.all(ids, prefixed);
        let route = self.call(name, &children, [option]);
        note.inspect(|note| self.note(route, id, note));
        route
    }

    fn hash(&mut self, hashing: &Hashing, ids: &[Id], prefixed: bool) -> usize {
        if let Some(pool) = self.as_pool(ids) {
            return self.pool(Pool { hashing: hashing.clone(), ..pool });
        }
        let options = hashing.options(!prefixed && self.source.uses_prefixes());
        let weights = format!("{{ {} }}", hashing.weights.join(", "));
        let weights =
            (!hashing.weights.is_empty()).then(|| Item::named("weights", Value::Lua(weights)));
        let children = self.all(ids, prefixed);
        self.call(
            "hash",
            &children,
            options.into_iter().map(|(name, it)| text(name, it)).chain([weights]),
        )
    }

    fn operations(&mut self, id: Id, names: &'a [String], prefixed: bool) -> usize {
        let ids = &self.source.handles[id].children;
        let policies = BTreeMap::from_iter(names.iter().map(|it| &**it).zip(ids.iter().copied()));
        let default = ids.get(names.len()).copied();
        let copies = self.as_copies(id, &policies, default, prefixed);
        let (handles, writer) = (&self.source.handles, policies.get("set").copied().or(default));
        let mut route = |policy| match &copies {
            Some((route, covered)) if covered.contains(&policy) => *route,
            _ if handles[policy].kind == Kind::Any && Some(policy) != writer => {
                self.any_reader(policy, prefixed)
            }
            _ => self.route(policy, prefixed),
        };
        let mut map = BTreeMap::from_iter(policies.into_iter().map(|(name, it)| (name, route(it))));
        let mut otherwise = default.map(route).or(copies.map(|(route, _)| route));
        // The same idiom over a single copy.
        if otherwise.is_none()
            && let (Some(&only), true) = (map.get("get"), map.contains_key("set"))
            && map.values().all(|&route| route == only)
        {
            otherwise = Some(only);
        }
        if let Some(route) = otherwise.filter(|_| default.is_none()) {
            self.note(route, id, UNLISTED);
        }
        map.retain(|_, route| Some(*route) != otherwise);
        let [get, set, delete] =
            ["get", "set", "delete"].map(|name| map.get(name).copied().or(otherwise));
        let route = self.choose("command", map, otherwise, None);
        if get != set || get != delete {
            self.note(route, id, SPLIT);
        }
        route
    }

    fn prefixes(&mut self, id: Id, prefixes: &'a [String], prefixed: bool) -> usize {
        let routes = self.all(&self.source.handles[id].children, prefixed);
        let otherwise = routes.get(prefixes.len()).copied();
        let mut map = BTreeMap::from_iter(prefixes.iter().map(|it| &**it).zip(routes));
        let is_idle = !map.is_empty() && map.values().all(|&route| Some(route) == otherwise);
        map.retain(|_, _| !is_idle);
        let route = self.choose("prefix", map, otherwise, flag("skip_routing_prefix", prefixed));
        if is_idle {
            self.note(
                route,
                id,
                "every prefix leads where the wildcard does, so they are left out",
            );
        }
        route
    }

    fn modify_key(
        &mut self,
        target: Id,
        routing_prefix: Option<&str>,
        ensure: &str,
        replace: Option<&'a str>,
        prefixed: bool,
    ) -> usize {
        // A new routing prefix matters only to a pool that keeps it.
        let kept =
            routing_prefix.filter(|it| !it.is_empty() && self.source.handles[target].keeps_prefix);
        let target = self.route(target, prefixed || kept.is_some());
        let prepend = format!("{}{ensure}", kept.unwrap_or_default());
        let mut stripping = |strip: &str| match strip.is_empty() && prepend.is_empty() {
            true => target,
            false => {
                self.call("rewrite", &[target], [text("strip", strip), text("prepend", &prepend)])
            }
        };
        match replace {
            None => stripping(ensure),
            Some(old) if old.is_empty() || ensure.is_empty() => stripping(old),
            Some(old) => {
                let (replaced, ensured) = (stripping(old), stripping(ensure));
                self.choose("prefix", [(old, replaced)].into(), Some(ensured), None)
            }
        }
    }
}
