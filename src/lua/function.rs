//! What `select` and `custom` share: naming a script's function, and failing for it.

use crate::logging::limited;
use crate::meter::Event;
use crate::pool::Host;
use crate::protocol::Reply;

/// Fails one request on behalf of a function. The client learns nothing of the script.
pub fn failed(cause: &str, host: &Host) -> Reply {
    host.meters.count(Event::LuaError);
    limited!(error, cause, "a Lua function failed");
    Reply::refused("the route script failed", true)
}

/// Where a function is defined, as `file:line`.
pub fn place(function: &mlua::Function) -> String {
    let info = function.info();
    let file = info.source.unwrap_or_default();
    format!("{}:{}", file.trim_start_matches(['@', '=']), info.line_defined.unwrap_or(0))
}
