//! Turns any Lua error into one line, "file:line: cause".
//!
//! The place is the innermost script line that is known, never one in the prelude or in mlua.
//! Scripts choose the text, and may put client data in it, so it is cut short and made printable.

use std::fmt;

use mlua::Error;

use crate::units::lookalike;

/// The prelude's chunk name, as messages show it.
pub(super) const PRELUDE: &str = "[sandbox]";
const TRACEBACK: &str = "stack traceback:";
const MAX_CHARS: usize = 400;

/// A message that already starts with its place.
#[derive(Debug)]
pub(super) struct Located(pub String);

impl fmt::Display for Located {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Located {}

/// One printable line of bounded length, without a traceback.
pub fn describe(error: &Error) -> String {
    let line = match dissect(error) {
        (Some(place), cause) => format!("{place}: {cause}"),
        (None, cause) => cause,
    };
    let mut characters = line.chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut short: String = characters.by_ref().take(MAX_CHARS).collect();
    if characters.next().is_some() {
        short.push_str("...");
    }
    short
}

/// Lua reports a pasted space or quote as a bare byte, such as `<\194>`.
pub(super) fn with_lookalike(mut error: Error, source: &[u8]) -> Error {
    if let Error::SyntaxError { message, .. } = &mut error
        && message.contains("'<\\")
    {
        let number =
            split_place(message).and_then(|(place, _)| place.rsplit(':').next()?.parse().ok());
        let source = String::from_utf8_lossy(source);
        let line = (1_usize..).zip(source.lines()).find(|(at, _)| Some(*at) == number);
        message.extend(line.and_then(|(_, line)| lookalike(line)));
    }
    error
}

pub(super) fn place_of(error: &Error) -> Option<String> {
    dissect(error).0
}

/// Whether Lua raised `error` with no script frame left, as after a tail call into the prelude.
pub(super) fn lost_its_place(error: &Error) -> bool {
    matches!(error, Error::RuntimeError(text) if text.contains(TRACEBACK))
        && place_of(error).is_none()
}

/// Splits an error into its place and its cause.
fn dissect(error: &Error) -> (Option<String>, String) {
    match error {
        Error::CallbackError { traceback, cause } => {
            let (place, cause) = dissect(cause);
            (place.or_else(|| script_frames(traceback).next().map(str::to_owned)), cause)
        }
        Error::WithContext { context, cause } => {
            let (place, cause) = dissect(cause);
            (place, format!("{context}: {cause}"))
        }
        Error::RuntimeError(text) | Error::MemoryError(text) => dissect_raised(text),
        Error::SyntaxError { message, .. } => dissect_located(message),
        _ => match error.downcast_ref::<Located>() {
            Some(Located(message)) => dissect_located(message),
            None => (None, error.to_string()),
        },
    }
}

fn dissect_located(message: &str) -> (Option<String>, String) {
    match split_place(message) {
        Some((place, cause)) => (Some(place.to_owned()), cause.to_owned()),
        None => (None, message.to_owned()),
    }
}

fn dissect_raised(text: &str) -> (Option<String>, String) {
    let (message, traceback) = text.rsplit_once(TRACEBACK).unwrap_or((text, ""));
    let message = message.trim_end();
    let (place, mut cause) = match split_place(message) {
        // "host:11211: refused" looks like a place too, so the file must be on the stack.
        Some((place, cause)) if script_frames(traceback).any(|at| file(at) == file(place)) => {
            (Some(place), cause)
        }
        _ => (script_frames(traceback).next(), message),
    };
    while let Some((_, rest)) = split_place(cause).filter(|(place, _)| is_internal(place)) {
        cause = rest;
    }
    (place.map(str::to_owned), cause.to_owned())
}

/// The places in a traceback that belong to scripts, innermost first.
fn script_frames(traceback: &str) -> impl Iterator<Item = &str> {
    let places = traceback.lines().filter_map(|line| Some(split_place(line.trim_start())?.0));
    places.filter(|place| !is_internal(place))
}

fn is_internal(place: &str) -> bool {
    [PRELUDE, "route.select", "route.custom", "shuntly test"].contains(&file(place))
        || place.contains("__mlua")
}

fn file(place: &str) -> &str {
    place.rsplit_once(':').map_or(place, |(file, _)| file)
}

/// Splits "file:line: rest" after the line.
fn split_place(text: &str) -> Option<(&str, &str)> {
    let (place, rest) = text.split_once(": ")?;
    let (_, line) = place.rsplit_once(':')?;
    line.parse::<u32>().is_ok().then_some((place, rest))
}
