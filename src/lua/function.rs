//! What `select` and `custom` share: naming a script's function, and failing for it.

use crate::logging::limited;
use crate::meter::Event;
use crate::pool::Host;
use crate::protocol::Reply;

/// Fails one request on behalf of a function. The client learns nothing of the script.
pub fn failed(cause: &str, place: &str, host: &Host) -> Reply {
    host.meters.count(Event::LuaError);
    // Whatever key the function got may be made from a masked one.
    let cause = if host.meters.mask.is_on() { &masked(cause, place) } else { cause };
    limited!(error, cause, "a Lua function failed");
    Reply::refused("the route script failed", true)
}

/// Only the line of a failure of the function at `place`, since the rest may quote a key.
pub fn masked(cause: &str, place: &str) -> String {
    let file = place.trim_end_matches(|it: char| it.is_ascii_digit());
    let line = cause.strip_prefix(file).and_then(|it| it.split_once(": ")?.0.parse::<u32>().ok());
    let place = line.map_or(place.into(), |line| format!("{file}{line}"));
    format!("{place}: `mask_keys` hides the cause")
}

/// Where a function is defined, as `file:line`.
pub fn place(function: &mlua::Function) -> String {
    let info = function.info();
    let file = info.source.unwrap_or_default();
    format!("{}:{}", file.trim_start_matches(['@', '=']), info.line_defined.unwrap_or(0))
}
