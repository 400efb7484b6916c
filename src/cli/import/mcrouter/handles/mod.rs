//! Reads a config's route handles into a graph in which equal handles are one.

mod kinds;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use serde_json::Value;

use super::NO_PREFIX;
use super::json::{Json, Note, Object, quoted};
use super::pools::{Hashing, Pool, Settings};
use crate::pool::placement::is_routing_prefix;

const DEEPEST: usize = 28;
const MOST_CHILDREN: usize = 4096;
/// Bounds the work, since a short config can name a long list many times over.
const MOST_STEPS: usize = 500_000;

/// An index into [`Source::handles`].
pub type Id = usize;

/// Which reply a route that sends to all its children gives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Wait {
    All,
    Fastest,
    Majority,
    Initial,
    None,
}

/// What a handle does with its children.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Indexes of a pool and of one of its servers.
    Server(usize, usize),
    Null,
    Error(String),
    Hash(Hashing),
    All(Wait),
    Failover {
        only_if_down: bool,
    },
    MissFailover,
    /// Takes a child by something other than the key.
    Any,
    /// The cold child, then the warm one.
    WarmUp,
    Ttl(i64),
    /// The main child, then the copy, which gets this percentage.
    Shadow(String),
    ModifyKey {
        routing_prefix: Option<String>,
        ensure: String,
        replace: Option<String>,
    },
    /// A child for each name, and perhaps one more for the rest.
    Operations(Vec<String>),
    Prefixes(Vec<String>),
}

pub struct Handle {
    pub kind: Kind,
    pub children: Vec<Id>,
    /// Where it first appears.
    pub path: Rc<str>,
    pub name: Option<String>,
    pub notes: Vec<Note>,
    /// Some server below gets the routing prefix that the key has here.
    pub keeps_prefix: bool,
    /// It answers every `set` with `NOT_STORED`, whatever becomes of the item.
    pub never_confirms: bool,
    depth: usize,
}

/// An mcrouter config, as read.
#[derive(Default)]
pub struct Source {
    pub pools: Vec<Pool>,
    pub handles: Vec<Handle>,
    pub aliases: BTreeMap<String, Id>,
    pub default: String,
    /// On the choice of the default.
    pub prefix_notes: Vec<Note>,
    other_notes: Vec<Note>,
}

/// A pool's handles, and the weights that its routes have unless they bring their own.
#[derive(Clone)]
struct Members<'a> {
    handles: Vec<Id>,
    weights: Option<Json<'a>>,
    is_null_if_empty: bool,
}

#[derive(Default)]
pub struct Reader<'a> {
    source: Source,
    known: HashMap<(Kind, Vec<Id>), Id>,
    noted: HashSet<(Id, String)>,
    /// By name, as written and once read.
    declared_pools: BTreeMap<&'a str, Json<'a>>,
    pools: HashMap<&'a str, Members<'a>>,
    declared: BTreeMap<&'a str, Json<'a>>,
    named: HashMap<&'a str, Vec<Id>>,
    /// What each name of a handle was first given to.
    definitions: HashMap<&'a str, &'a Value>,
    /// Pools that another inherits from.
    parents: HashSet<&'a str>,
    depth: usize,
    steps: usize,
}

/// mcrouter adds the outer slashes if they are missing.
pub fn routing_prefix(text: &str) -> Result<String, String> {
    let inner = text.strip_prefix('/').unwrap_or(text);
    let prefix = format!("/{}/", inner.strip_suffix('/').unwrap_or(inner));
    match is_routing_prefix(prefix.as_bytes()) {
        true => Ok(prefix),
        false => Err(format!("{} is not of the form /region/cluster/", quoted(text))),
    }
}

impl Source {
    pub fn all_notes(&self) -> impl Iterator<Item = &Note> {
        let of_pools = self.pools.iter().flat_map(|it| &it.notes);
        self.other_notes.iter().chain(of_pools).chain(self.handles.iter().flat_map(|it| &it.notes))
    }

    /// Whether its clients are likely to send routing prefixes.
    pub fn uses_prefixes(&self) -> bool {
        self.aliases.keys().any(|alias| alias != NO_PREFIX)
    }
}

impl<'a> Reader<'a> {
    /// `default` is mcrouter's `--route-prefix`.
    pub fn read(json: Json<'a>, default: Option<&str>) -> Result<Source, String> {
        let (mut reader, mut config) = (Self::default(), json.object()?);
        config.get("macros");
        if let Some(pools) = config.get("pools") {
            reader.declared_pools.extend(pools.entries()?);
        }
        match config.get("named_handles") {
            Some(handles) if handles.value.is_object() => {
                reader.declared.extend(handles.entries()?)
            }
            Some(handles) => {
                for handle in handles.items()? {
                    let name = handle.object()?.need("name")?.text()?;
                    let first = reader.declared.entry(name).or_insert(handle.clone()).value;
                    reader.repeated(name, first, &handle);
                }
            }
            None => {}
        }
        match (config.get("route"), config.get("routes")) {
            (Some(route), None) => {
                reader.source.default = default.unwrap_or(NO_PREFIX).into();
                let id = reader.one(&route)?;
                reader.source.aliases.insert(reader.source.default.clone(), id);
                reader.source.prefix_notes.extend(default.is_none().then(|| route.note(
                    "as in mcrouter, a key that starts like /region/cluster/ is refused unless that \
                     prefix is listed here; if mcrouter runs with --route-prefix, import with it",
                )));
            }
            (None, Some(routes)) => reader.routes(&routes, default)?,
            _ => return Err(json.error("an mcrouter config has one of \"route\" and \"routes\"")),
        }
        let Self { mut source, declared, declared_pools, pools, parents, .. } = reader;
        let is_idle = |(name, _): &(&str, _)| !pools.contains_key(name) && !parents.contains(name);
        let unused = declared_pools.into_iter().filter(is_idle).chain(declared);
        source
            .other_notes
            .extend(unused.map(|(_, json)| json.note("is left out, since no route uses it")));
        source.other_notes.extend(config.rest());
        Ok(source)
    }

    fn routes(&mut self, routes: &Json<'a>, default: Option<&str>) -> Result<(), String> {
        let mut listed = Vec::new();
        if routes.value.is_object() {
            for (alias, route) in routes.entries()? {
                listed.push((alias, route.clone(), self.one(&route)?));
            }
        } else {
            for entry in routes.items()? {
                let mut entry = entry.object()?;
                let id = self.one(&entry.need("route")?)?;
                for alias in entry.need("aliases")?.items()? {
                    listed.push((alias.text()?, alias, id));
                }
                self.source.other_notes.extend(entry.rest());
            }
        }
        let (source, mut first) = (&mut self.source, None);
        for (alias, json, id) in listed {
            if !is_routing_prefix(alias.as_bytes()) || alias.contains('*') || alias.len() > 250 {
                return Err(
                    json.error("an alias must be of the form /region/cluster/, with no `*`")
                );
            }
            first.get_or_insert(alias);
            if source.aliases.insert(alias.into(), id).is_some_and(|earlier| earlier != id) {
                source
                    .prefix_notes
                    .push(json.note("replaces the earlier route of this alias, as in mcrouter"));
            }
        }
        let first = first.ok_or_else(|| routes.error("has no alias"))?;
        source.default = match default.unwrap_or(NO_PREFIX) {
            known if source.aliases.contains_key(known) => known.into(),
            unknown if default.is_some() => {
                let (unknown, first) = (quoted(unknown), quoted(first));
                return Err(routes.error(format!(
                    "--route-prefix {unknown} is none of its aliases, such as {first}"
                )));
            }
            _ => {
                source.prefix_notes.push(routes.note(format!(
                    "no --route-prefix was given, so keys without a routing prefix go to the first \
                     alias, {}; make sure that this is the one that mcrouter runs with",
                    quoted(first)
                )));
                first.into()
            }
        };
        Ok(())
    }

    fn step(&mut self, count: usize, json: &Json<'_>) -> Result<(), String> {
        self.steps += count;
        match self.steps > MOST_STEPS {
            true => Err(json.error(format!("the config expands to over {MOST_STEPS} routes"))),
            false => Ok(()),
        }
    }

    fn add(&mut self, kind: Kind, children: Vec<Id>, json: &Json<'_>) -> Result<Id, String> {
        self.step(1 + children.len(), json)?;
        let (handles, key) = (&mut self.source.handles, (kind, children));
        if let Some(&known) = self.known.get(&key) {
            return Ok(known);
        }
        let (kind, children) = key.clone();
        let depth = 1 + children.iter().map(|&it| handles[it].depth).max().unwrap_or(0);
        if depth > DEEPEST {
            return Err(too_deep(json));
        }
        let keeps_prefix = match kind {
            Kind::Server(pool, _) => self.source.pools[pool].keeps_prefix,
            Kind::ModifyKey { routing_prefix: Some(_), .. } => false,
            _ => children.iter().any(|&it| handles[it].keeps_prefix),
        };
        let silent = |id: &Id| handles[*id].never_confirms;
        let never_confirms = match &kind {
            Kind::Null | Kind::All(Wait::None) => true,
            Kind::All(Wait::All | Wait::Fastest | Wait::Majority)
            | Kind::Any
            | Kind::Hash(_)
            | Kind::Prefixes(_) => children.iter().all(silent),
            Kind::Operations(names) => {
                let at = names.iter().position(|it| it == "set").unwrap_or(names.len());
                children.get(at).is_some_and(silent)
            }
            _ => children.first().is_some_and(silent),
        };
        let path = json.path.clone();
        handles.push(Handle {
            kind,
            children,
            path,
            name: None,
            notes: Vec::new(),
            keeps_prefix,
            never_confirms,
            depth,
        });
        self.known.insert(key, handles.len() - 1);
        Ok(handles.len() - 1)
    }

    /// Each thing is said of a handle once, however often the config repeats the handle.
    fn note(&mut self, id: Id, notes: impl IntoIterator<Item = Note>) {
        let new = notes.into_iter().filter(|it| self.noted.insert((id, it.text.clone())));
        self.source.handles[id].notes.extend(new);
    }

    fn one(&mut self, json: &Json<'a>) -> Result<Id, String> {
        match self.list(json)?[..] {
            [only] => Ok(only),
            ref all => Err(json.error(format!("must be one route, not a list of {}", all.len()))),
        }
    }

    fn list(&mut self, json: &Json<'a>) -> Result<Vec<Id>, String> {
        self.nested(json, |reader| match json.value {
            Value::Array(_) => {
                let mut all = Vec::new();
                for item in json.items()? {
                    all.extend(reader.list(&item)?);
                }
                Ok(all)
            }
            Value::String(text) => reader.shorthand(text, json),
            Value::Object(_) => reader.object(json),
            _ => Err(json.error("a route must be a string, an object or a list")),
        })
    }

    fn nested(
        &mut self,
        json: &Json<'_>,
        read: impl FnOnce(&mut Self) -> Result<Vec<Id>, String>,
    ) -> Result<Vec<Id>, String> {
        self.depth += 1;
        let list = if self.depth > 3 * DEEPEST { Err(too_deep(json)) } else { read(self) }?;
        self.depth -= 1;
        self.step(1 + list.len(), json)?;
        match list.len() > MOST_CHILDREN {
            true => Err(json.error(format!("has more than {MOST_CHILDREN} children"))),
            false => Ok(list),
        }
    }

    /// The handles with this name, if it has been given to any.
    fn by_name(&mut self, name: &'a str) -> Result<Option<Vec<Id>>, String> {
        if let Some(json) = self.declared.remove(name) {
            self.definitions.insert(name, json.value);
            let list = self.list(&json)?;
            self.christen(name, list);
        }
        Ok(self.named.get(name).cloned())
    }

    fn christen(&mut self, name: &'a str, list: Vec<Id>) {
        if let [only] = list[..] {
            self.source.handles[only].name.get_or_insert_with(|| name.into());
        }
        self.named.insert(name, list);
    }

    /// A handle's name, or `Type` or `Type|argument`.
    fn shorthand(&mut self, text: &'a str, json: &Json<'a>) -> Result<Vec<Id>, String> {
        if let Some(list) = self.by_name(text)?.or(text.is_empty().then(Vec::new)) {
            return Ok(list);
        }
        let (kind, argument) =
            text.split_once('|').map_or((text, None), |(kind, it)| (kind, Some(it)));
        self.nested(json, |reader| reader.short(kind, argument, json))
    }

    fn object(&mut self, json: &Json<'a>) -> Result<Vec<Id>, String> {
        let mut object = json.object()?;
        let name = object.text("name")?;
        // The first handle to have a name keeps it, and a later one with that name is the same.
        if let Some(name) = name {
            let known = self.by_name(name)?;
            let first = *self.definitions.entry(name).or_insert(json.value);
            if let Some(list) = known {
                self.repeated(name, first, json);
                return Ok(list);
            }
        }
        let kind = object.need("type")?.text()?;
        let list = if kind == "Pool" { self.pool(json)?.handles } else { self.full(kind, object)? };
        name.inspect(|name| self.christen(name, list.clone()));
        Ok(list)
    }

    /// A pool by its name, or one that is declared in place.
    fn pool(&mut self, json: &Json<'a>) -> Result<Members<'a>, String> {
        if !json.value.is_object() {
            return self.pool_named(json.text()?, json);
        }
        let name = json.object()?.need("name")?.text()?;
        let first = self.declared_pools.entry(name).or_insert_with(|| json.clone()).value;
        self.repeated(name, first, json);
        self.pool_named(name, json)
    }

    /// Notes a later use of a name that says something which its definition does not.
    fn repeated(&mut self, name: &str, first: &Value, later: &Json<'_>) {
        let is_new = |(key, value): (&String, &Value)| {
            key != "name" && first.get(key).map_or(key != "type", |it| it != value)
        };
        if later.value.as_object().is_some_and(|it| it.iter().any(is_new)) {
            self.source.other_notes.push(later.note(format!(
                "is left out: as in mcrouter, the name {} keeps its first meaning",
                quoted(name)
            )));
        }
    }

    fn declared_pool(&self, name: &str, at: &Json<'_>) -> Result<Json<'a>, String> {
        let missing = || at.error(format!("there is no pool {} in \"pools\"", quoted(name)));
        self.declared_pools.get(name).cloned().ok_or_else(missing)
    }

    fn pool_named(&mut self, name: &'a str, at: &Json<'a>) -> Result<Members<'a>, String> {
        if let Some(members) = self.pools.get(name) {
            return Ok(members.clone());
        }
        let (json, mut parents) = (self.declared_pool(name, at)?, Vec::new());
        let mut settings = Settings::new(&json, |parent| {
            parents.push(parent.text()?);
            self.declared_pool(parent.text()?, parent)
        })?;
        self.parents.extend(parents);
        let list = settings.get("servers").ok_or_else(|| json.error("needs \"servers\""))?;
        let entries = Vec::from_iter(list.items()?.take(MOST_CHILDREN + 1));
        if entries.len() > MOST_CHILDREN {
            return Err(list.error(format!("has more than {MOST_CHILDREN} servers")));
        }
        settings.get("type");
        let weights = settings.get("weights");
        let is_null_if_empty = settings.get("error_on_empty").is_some_and(|it| *it.value == false);
        let addresses = Vec::from_iter(entries.iter().filter(|it| !it.value.is_object()).cloned());
        let pool = settings.into_pool(name, &addresses)?;
        self.step(pool.notes.len(), &json)?;
        self.source.pools.push(pool);
        let (pool, mut servers, mut handles) = (self.source.pools.len() - 1, 0.., Vec::new());
        for entry in &entries {
            handles.push(match entry.value.is_object() {
                true => self.one(entry)?,
                false => {
                    self.add(Kind::Server(pool, servers.next().unwrap_or_default()), vec![], entry)?
                }
            });
        }
        let members = Members { handles, weights, is_null_if_empty };
        self.pools.insert(name, members.clone());
        Ok(members)
    }

    fn children(&mut self, object: &mut Object<'a>) -> Result<Vec<Id>, String> {
        Ok(object.get("children").map(|it| self.list(&it)).transpose()?.unwrap_or_default())
    }
}

fn too_deep(json: &Json<'_>) -> String {
    json.error(format!("routes are nested more than {DEEPEST} deep, or one contains itself"))
}
