//! What a route script finds in its environment: `pools`, `route`, `zone`, `log` and `counter`.

use std::rc::Rc;
use std::sync::Arc;

use mlua::{
    Error, Function, Lua, LuaString, Result, Table, UserData, UserDataMethods, Value, Variadic,
};

use super::builder::Builder;
use super::call::Call;
use super::constructors;
use super::runner::Runner;
use super::sandbox::Sandbox;
use super::value::{LuaRoute, NUMBERS};
use crate::logging::{limited, printable};
use crate::meter::Counter;
use crate::units::suggest;

const MOST_COUNTERS: usize = 1000;
const LONGEST_LOG: usize = 1024;

pub fn install(sandbox: &Sandbox, builder: &Rc<Builder>) -> Result<()> {
    let (lua, globals) = (&sandbox.lua, sandbox.lua.globals());
    lua.set_named_registry_value(NUMBERS, lua.create_table()?)?;
    let (pools, route) = (lua.create_table()?, route_table(sandbox, builder)?);
    for pool in &builder.pools {
        pools.set(pool.name.as_str(), expose(lua, builder, LuaRoute(pool.node.clone()))?)?;
    }
    globals.set("pools", strict(lua, pools, "pool")?)?;
    globals.set("route", strict(lua, route, "route constructor")?)?;
    globals.set("zone", builder.zone.as_deref())?;
    let info = logger(lua, |line| limited!(info, line, "script"))?;
    let warn = logger(lua, |line| limited!(warn, line, "script"))?;
    globals.set("print", &info)?;
    globals.set(
        "log",
        strict(lua, lua.create_table_from([("info", info), ("warn", warn)])?, "log level")?,
    )?;
    let builder = builder.clone();
    globals.set("counter", lua.create_function(move |_, name: String| counter(&builder, name))?)
}

fn route_table(sandbox: &Sandbox, builder: &Rc<Builder>) -> Result<Table> {
    let (lua, table) = (&sandbox.lua, sandbox.lua.create_table()?);
    let runner = Runner::install(lua, sandbox.budget(), &table)?;
    for (name, construct) in constructors::ALL {
        let (builder, budget, runner) = (builder.clone(), sandbox.budget(), runner.clone());
        let function = lua.create_function(move |lua, (first, second, third)| {
            let made = match builder.is_finished() && !["miss", "reject"].contains(&name) {
                true => Err("make this route when the script loads, outside the function".into()),
                false => construct(&Call {
                    lua,
                    builder: &builder,
                    budget: &budget,
                    runner: &runner,
                    first,
                    second,
                    third,
                }),
            };
            let node = made.map_err(|cause| Error::runtime(format!("route.{name}: {cause}")))?;
            expose(lua, &builder, LuaRoute(node))
        })?;
        table.set(name, function)?;
    }
    Ok(table)
}

fn expose(lua: &Lua, builder: &Builder, route: LuaRoute) -> Result<Value> {
    let number = builder.number(&route.0);
    let value = lua.pack(route)?;
    lua.named_registry_value::<Table>(NUMBERS)?.raw_set(&value, number)?;
    Ok(value)
}

/// Makes a missing name an error with a suggestion, where Lua would give nil.
fn strict(lua: &Lua, table: Table, kind: &'static str) -> Result<Table> {
    let missing = lua.create_function(move |_, (table, name): (Table, Value)| -> Result<()> {
        let mut known = Vec::from_iter(
            table.pairs::<String, Value>().filter_map(|pair| Some(pair.ok()?.0)).take(100),
        );
        known.sort();
        let name: String = name.to_string()?.chars().take(100).collect();
        let hint = suggest(&name, known.iter().map(String::as_str));
        Err(Error::runtime(format!("there is no {kind} `{name}`; {hint}")))
    })?;
    table.set_metatable(Some(lua.create_table_from([("__index", missing)])?))?;
    Ok(table)
}

fn logger(lua: &Lua, write: fn(&str)) -> Result<Function> {
    lua.create_function(move |_, parts: Variadic<Value>| {
        let mut line = Vec::new();
        for part in parts {
            let text = part.as_string().map(LuaString::as_bytes);
            let other = if text.is_some() { String::new() } else { part.to_string()? };
            let part = text.as_deref().unwrap_or(other.as_bytes());
            line.extend(part.iter().chain(b" ").take(LONGEST_LOG - line.len()));
        }
        write(&printable(line.trim_ascii_end()));
        Ok(())
    })
}

struct LuaCounter(Arc<Counter>);

impl UserData for LuaCounter {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("add", |_, this, amount: Option<u32>| {
            this.0.add(amount.unwrap_or(1).into());
            Ok(())
        });
    }
}

/// Counters are named at load, so that no key can become a label.
fn counter(builder: &Builder, name: String) -> Result<LuaCounter> {
    let mut counters = builder.counters.borrow_mut();
    if !counters.contains_key(&name) {
        let is_word = (1..=64).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-:".contains(c));
        if builder.is_finished() {
            return Err(Error::runtime(
                "name a counter when the script loads, outside the function",
            ));
        } else if !is_word || counters.len() == MOST_COUNTERS {
            return Err(Error::runtime(
                "a script has up to 1000 counters, each named by up to 64 letters, digits or `_.-:`",
            ));
        }
    }
    let scripted = &builder.worker.host().meters.scripted;
    Ok(LuaCounter(counters.entry(name).or_insert_with_key(|name| scripted.get(name)).clone()))
}
