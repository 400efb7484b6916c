//! Log output, and the rate limit for lines that a peer can cause.

use std::io::IsTerminal;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use serde::Deserialize;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const LINES_PER_SECOND: u32 = 5;
/// The module that a route script's own lines come from.
const SCRIPT: &str = concat!(env!("CARGO_CRATE_NAME"), "::lua::globals");

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// Starts logging to standard error. Lines are flushed when the guard is dropped.
pub fn start(format: Format, level: Level) -> WorkerGuard {
    start_with(format, level, Targets::new())
}

/// Logs only errors, and what the route script prints.
pub fn start_for_cases() -> WorkerGuard {
    start_with(Format::Text, Level::Error, Targets::new().with_target(SCRIPT, LevelFilter::INFO))
}

fn start_with(format: Format, level: Level, targets: Targets) -> WorkerGuard {
    // A thread of its own writes, and drops lines when behind, so a full pipe stalls no worker.
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(1024).finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    let level = match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    let ours = targets.with_target(env!("CARGO_CRATE_NAME"), level);
    tracing_subscriber::registry().with(lines).with(ours).init();
    guard
}

/// The allowance of one logging statement.
pub struct Allowance(Mutex<(u64, u32, u64)>);

impl Allowance {
    pub const fn new() -> Self {
        Self(Mutex::new((0, 0, 0)))
    }

    /// Permits a line, with the number of lines suppressed since the last one.
    pub fn take(&self) -> Option<u64> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (second, lines, suppressed) = &mut *self.0.lock();
        if std::mem::replace(second, now) != now {
            *lines = 0;
        }
        if *lines == LINES_PER_SECOND {
            *suppressed += 1;
            return None;
        }
        *lines += 1;
        Some(std::mem::take(suppressed))
    }
}

/// Logs like the `tracing` macro that it names, a few times a second at most.
macro_rules! limited {
    ($level:ident, $($fields:tt)+) => {{
        // A process has one log, however many proxies it runs.
        static ALLOWANCE: $crate::logging::Allowance = $crate::logging::Allowance::new();
        if let Some(suppressed) = ALLOWANCE.take() {
            tracing::$level!(suppressed = (suppressed > 0).then_some(suppressed), $($fields)+);
        }
    }};
}
pub(crate) use limited;

/// Any bytes as one line of text that cannot pass for anything else.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' => text.push(character),
                '\0' => text.push_str("\\x00"),
                _ => text.extend(character.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_keeps_text_and_escapes_the_rest() {
        assert_eq!(printable("é\"k'".as_bytes()), "é\"k'");
        assert_eq!(printable(b"a\r\n\x1b\xff\\\0"), r"a\r\n\u{1b}\xff\\\x00");
    }
}
