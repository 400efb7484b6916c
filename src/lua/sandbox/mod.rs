//! A Lua state that a script can neither leave, fill nor hang.
//!
//! Scripts run in an environment of their own, filled from the state's globals at each `load`.
//! The proxy needs `coroutine` among the globals, and this keeps it from scripts. Only source text is
//! ever compiled. Loading is deterministic, so that every worker builds the same routes.

mod budget;
mod bytecode;
mod collector;
mod describe;
mod library;
mod misspelt;
mod pattern;
mod stopwatch;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use mlua::{Error, Function, Lua, LuaOptions, Result, StdLib, Table, Value};

pub use budget::Budget;
pub use describe::describe;
use misspelt::Chunk;

use crate::sys::{self, Alarm};

/// Loading builds tables that no request would, so it gets at least this long.
const LOAD_TIME: Duration = Duration::from_secs(2);

/// What a script may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Live bytes in the whole state.
    pub memory: usize,
    /// CPU time for one call.
    pub time: Duration,
}

/// One Lua state with its limits.
pub struct Sandbox {
    /// Globals set here are visible to scripts from the next `load` on.
    pub lua: Lua,
    budget: Budget,
    _alarm: Alarm,
    environment: Table,
    /// The prelude's switch for deterministic behaviour.
    set_loading: Function,
    loading: Loading,
    chunks: Chunks,
}

/// The chunks being run, outermost first: the loaded file, then the modules it is requiring.
type Loading = Rc<RefCell<Vec<String>>>;
/// Every chunk that has been run.
type Chunks = Rc<RefCell<Vec<Chunk>>>;

impl Sandbox {
    /// `modules(name)` gives the file name and source for `require`.
    pub fn new(
        limits: Limits,
        modules: impl Fn(&str) -> std::result::Result<(String, Vec<u8>), String> + 'static,
    ) -> Result<Sandbox> {
        let libraries =
            StdLib::COROUTINE | StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::UTF8;
        let lua = Lua::new_with(libraries, LuaOptions::default())?;
        let (budget, _alarm) = Budget::install(&lua, limits)?;
        let set_loading = library::install(&lua, &budget)?;
        let environment = lua.create_table()?;
        let (loading, chunks) = (Loading::default(), Chunks::default());
        lua.globals().set("require", require(&lua, &environment, &loading, &chunks, modules)?)?;
        // mlua takes zero to mean no limit.
        lua.set_memory_limit(limits.memory.max(1))?;
        Ok(Sandbox { lua, budget, _alarm, environment, set_loading, loading, chunks })
    }

    /// Runs a chunk of source text and returns its first result.
    pub fn load(&self, file: &str, source: &[u8]) -> Result<Value> {
        self.budget.run_load(file, LOAD_TIME, || {
            self.share_globals()?;
            self.set_loading.call::<()>((true, 0))?;
            self.loading.borrow_mut().push(file.to_owned());
            let result = execute(&self.lua, &self.environment, &self.chunks, file, source);
            self.loading.borrow_mut().pop();
            let seed = RandomState::new().hash_one(file).cast_signed();
            let restored = self.set_loading.call::<()>((false, seed));
            result.and_then(|value| restored.map(|()| value))
        })
    }

    /// Likely mistakes that loading found, each with its file and line.
    pub fn warnings(&self) -> Vec<String> {
        misspelt::warnings(&self.chunks.borrow(), &self.lua.globals(), &self.environment)
    }

    /// The handle through which every call into the script must go.
    pub fn budget(&self) -> Budget {
        self.budget.clone()
    }

    pub fn memory(&self) -> usize {
        self.budget.memory()
    }

    fn share_globals(&self) -> Result<()> {
        self.lua
            .globals()
            .for_each(|name: Value, value: Value| self.environment.raw_set(name, value))?;
        self.environment.raw_set("coroutine", Value::Nil)?;
        self.environment.raw_set("_G", &self.environment)
    }
}

impl Drop for Sandbox {
    /// Closing a state frees all of it at once, so sliced work collects what it can in steps first.
    fn drop(&mut self) {
        if !sys::is_sliced() || self.environment.clear().and(self.lua.globals().clear()).is_err() {
            return;
        }
        // One cycle may be under way. The next frees the routes, and the third their functions.
        for _ in 0..3 {
            while !self.lua.gc_step().unwrap_or(true) {
                sys::breathe();
            }
        }
    }
}

fn execute(
    lua: &Lua,
    environment: &Table,
    chunks: &Chunks,
    file: &str,
    source: &[u8],
) -> Result<Value> {
    let source = source.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(source);
    if source.starts_with(b"\x1b") {
        // Lua's own refusal names no file.
        let message = format!("{file}:1: attempt to load a binary chunk");
        return Err(Error::SyntaxError { message, incomplete_input: false });
    }
    if chunks.borrow().iter().all(|chunk| chunk.file != file) {
        chunks.borrow_mut().push(Chunk { file: file.into(), source: source.into() });
    }
    sys::lua::compile(lua, &format!("@{file}"), source, environment)
        .and_then(|chunk| chunk.call(()))
        .map_err(|error| describe::with_lookalike(error, source))
}

fn require(
    lua: &Lua,
    environment: &Table,
    loading: &Loading,
    chunks: &Chunks,
    modules: impl Fn(&str) -> std::result::Result<(String, Vec<u8>), String> + 'static,
) -> Result<Function> {
    let (environment, loading, cache) = (environment.clone(), loading.clone(), lua.create_table()?);
    let chunks = chunks.clone();
    lua.create_function(move |lua, name: String| {
        if loading.borrow().is_empty() {
            return Err(Error::runtime("require works only while the script loads"));
        }
        let cached: Value = cache.raw_get(name.as_str())?;
        if !cached.is_nil() {
            return Ok(cached);
        }
        let (file, source) = modules(&name).map_err(Error::runtime)?;
        if loading.borrow().contains(&file) {
            let chain = loading.borrow().join(" -> ");
            return Err(Error::runtime(format!("require cycle: {chain} -> {file}")));
        }
        loading.borrow_mut().push(file.clone());
        let result = execute(lua, &environment, &chunks, &file, &source);
        loading.borrow_mut().pop();
        let value = match result? {
            Value::Nil => Value::Boolean(true),
            value => value,
        };
        cache.raw_set(name, &value)?;
        Ok(value)
    })
}
