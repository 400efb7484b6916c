//! Runs the prelude, giving it the Rust functions that its guards rest on.
//!
//! These functions are upvalues of the prelude; no script can reach them directly.

use mlua::{Error, Function, Lua, LuaString, Result, Value};

use super::Budget;
use super::describe::PRELUDE;
use super::pattern::{self, Search};

/// The most replacement text that one `gsub` may scan. "%1" can expand to nothing, so the memory
/// limit does not bound it.
const MAX_REPLACEMENT_WORK: usize = 1 << 26;

/// Returns the prelude's `set_loading(on, seed)`.
pub(super) fn install(lua: &Lua, budget: &Budget) -> Result<Function> {
    let host = lua.create_table()?;
    host.set("memory", budget.memory() as f64)?;
    host.set("metatables", budget.metatables())?;

    let meter = budget.clone();
    host.set("check", lua.create_function(move |lua, ()| meter.check(lua))?)?;
    let meter = budget.clone();
    let make_room = move |lua: &Lua, len: f64| meter.make_room(lua, len as usize);
    host.set("make_room", lua.create_function(make_room)?)?;
    let meter = budget.clone();
    let check_caught = move |lua: &Lua, caught: Value| meter.check_caught(lua, &caught);
    host.set("check_caught", lua.create_function(check_caught)?)?;
    let meter = budget.clone();
    let out_of_memory = move |lua: &Lua, ()| Err::<(), _>(meter.stop_for_memory(lua));
    host.set("out_of_memory", lua.create_function(out_of_memory)?)?;

    let safe_length = |_: &Lua, text: LuaString| Ok(pattern::safe_length(&text.as_bytes()));
    host.set("safe_length", lua.create_function(safe_length)?)?;
    host.set("find_plain", lua.create_function(find_plain)?)?;
    host.set("rehearse", rehearse(lua, budget.clone())?)?;

    lua.load(include_str!("prelude.lua")).set_name(format!("={PRELUDE}")).call(host)
}

/// The one-based start of `needle`, in linear time; Lua's own search is quadratic.
fn find_plain(
    _: &Lua,
    (subject, needle, init): (LuaString, LuaString, i64),
) -> Result<Option<usize>> {
    let subject = subject.as_bytes();
    let start = offset(init, subject.len());
    let rest = subject.get(start..);
    Ok(rest
        .and_then(|rest| memchr::memmem::find(rest, &needle.as_bytes()))
        .map(|at| start + at + 1))
}

fn rehearse(lua: &Lua, budget: Budget) -> Result<Function> {
    type Arguments = (LuaString, LuaString, i64, i64, bool, usize);
    lua.create_function(move |lua, (subject, text, init, most, anchors, replacement): Arguments| {
        let subject = subject.as_bytes();
        let most = usize::try_from(most).unwrap_or(0);
        let search = Search { start: offset(init, subject.len()), most, anchors };
        let matches = pattern::rehearse(&subject, &text.as_bytes(), search, &|| budget.check(lua))?;
        if matches.saturating_mul(replacement) > MAX_REPLACEMENT_WORK {
            return Err(Error::runtime("too much replacement text in 'gsub'"));
        }
        Ok(())
    })
}

/// Lua's one-based position, negative from the end, as an offset.
fn offset(init: i64, length: usize) -> usize {
    let distance = usize::try_from(init.unsigned_abs()).unwrap_or(usize::MAX);
    if init < 0 { length.saturating_sub(distance) } else { distance.saturating_sub(1) }
}
