//! Runs the route script and turns what it returns into a tree of Rust routes.
//!
//! Each worker runs it in a Lua state of its own. After that, Lua runs only inside
//! `route.select` and `route.custom`.

mod arguments;
mod builder;
mod call;
pub mod cases;
mod constructors;
mod custom;
mod exchange;
mod function;
mod globals;
mod message;
mod runner;
mod sandbox;
mod select;
#[cfg(test)]
pub mod testing;
mod value;

use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use sandbox::Limits;

use self::builder::{Builder, Listeners};
use self::sandbox::{Sandbox, describe};
use self::value::LuaRoute;
use crate::pool::Pool;
use crate::protocol::Key;
use crate::route::fixed::Reject;
use crate::route::pool::Site;
use crate::route::switch::Switch;
use crate::route::{Node, Outline, Traits};

/// A `custom` function that waits for a server takes under 2 KiB, so these leave most memory free.
const MEMORY_PER_CALL: usize = 8 << 10;

pub type ReadFile = Rc<dyn Fn(&Path) -> Result<Vec<u8>, String>>;

pub struct Script {
    pub path: PathBuf,
    pub read: ReadFile,
    pub limits: Limits,
}

pub struct Routes {
    pub root: Rc<Node>,
    /// The traits of all routes together, for those that only a function leads to.
    pub all: Traits,
    builder: Rc<Builder>,
    sandbox: Option<Rc<Sandbox>>,
}

impl Routes {
    pub fn pool(&self, name: &str) -> Option<&Rc<Node>> {
        self.builder.pools.iter().find(|pool| pool.name == name).map(|pool| &pool.node)
    }

    /// Every route that the script has made, and the pools.
    pub fn nodes(&self) -> impl Iterator<Item = Rc<Node>> {
        (0..).map_while(|number| self.builder.node(number))
    }

    /// The hash of what all [spellings](crate::route::spelling) of the key have in common.
    pub fn stem(&self, key: &Key) -> u64 {
        self.builder.spellings.stem(key)
    }

    /// The routes' functions can be called only while this is held.
    pub fn script(&self) -> Option<Rc<dyn std::any::Any>> {
        Some(self.sandbox.clone()?)
    }

    /// Whether so many calls hold the script that its memory should take no more.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        let is_crowded = |it: &Rc<Sandbox>| Rc::strong_count(it) > it.memory() / MEMORY_PER_CALL;
        self.all.scripted && self.sandbox.as_ref().is_some_and(is_crowded)
    }

    pub fn warnings(&self) -> Vec<String> {
        self.sandbox.iter().flat_map(|it| it.warnings()).collect()
    }

    /// Each pair of pools, both ways round, that can stand in for one another.
    pub fn joined_pools(&self) -> std::collections::HashSet<(&str, &str)> {
        self.builder.joined_pools()
    }

    pub fn outline(&self) -> Option<Outline> {
        self.builder.outline(&self.root)
    }
}

pub fn compile(
    script: Option<Script>,
    pools: &[Pool],
    listeners: Listeners,
    revision: u64,
    site: &mut Site,
) -> Result<Routes, String> {
    let builder = Rc::new(Builder::new(pools, listeners, revision, site));
    let (mut root, sandbox) = match (&script, builder.pools.as_slice()) {
        (Some(script), _) => {
            let sandbox = script.sandbox().map_err(|error| describe(&error))?;
            (script.run(&sandbox, &builder)?, Some(Rc::new(sandbox)))
        }
        (None, [only]) => (only.node.clone(), None),
        (None, _) => (builder.add(Reject::no_route())?, None),
    };
    let tied = Vec::from_iter(builder.pools.iter().filter_map(|pool| {
        let own = builder.listeners.iter().filter(|(_, to)| to.as_deref() == Some(&pool.name));
        let names = Vec::from_iter(own.map(|(name, _)| &**name));
        (!names.is_empty()).then(|| (pool.name.clone(), (names.join(", "), pool.node.clone())))
    }));
    if !tied.is_empty() {
        root = builder.add(Switch::by_pool(tied, root))?;
    }
    Ok(Routes { root, all: builder.finish(), builder, sandbox })
}

impl Script {
    /// A fresh state whose `require` finds modules in the script's folder.
    fn sandbox(&self) -> mlua::Result<Sandbox> {
        let (folder, read) = (self.path.with_file_name(""), self.read.clone());
        Sandbox::new(self.limits, move |name| {
            let is_word = |part: &str| {
                !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
            };
            if !name.split(['.', '/']).all(is_word) {
                return Err(format!("{name:?} is not a module name; write it like \"lib.zones\""));
            }
            let path = folder.join(name.replace('.', "/") + ".lua");
            Ok((path.display().to_string(), read(&path)?))
        })
    }

    fn load(&self, sandbox: &Sandbox) -> Result<mlua::Value, String> {
        let source = (self.read)(&self.path)?;
        sandbox.load(&self.path.display().to_string(), &source).map_err(|error| describe(&error))
    }

    fn run(&self, sandbox: &Sandbox, builder: &Rc<Builder>) -> Result<Rc<Node>, String> {
        globals::install(sandbox, builder).map_err(|error| describe(&error))?;
        let returned = self.load(sandbox)?;
        LuaRoute::node(&returned).ok_or_else(|| {
            let source = (self.read)(&self.path).unwrap_or_default();
            let last_line = source.trim_ascii_end().split(|&byte| byte == b'\n').count();
            let (file, kind) = (self.path.display(), returned.type_name());
            let fix = "end it with `return` and a route, such as `pools.main`";
            format!("{file}:{last_line}: the script returned {kind}; {fix}")
        })
    }
}
