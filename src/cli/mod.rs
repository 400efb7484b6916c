//! Flags and subcommands.

mod diff;
mod explain;
mod import;
mod test;

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::{Config, Flags, Sources};
use crate::generation::{Backing, Discovered, Generation};
use crate::supervisor;

/// A memcached proxy with sharding, failover, replication and an embedded store.
///
/// With no flags it serves a 64 MiB embedded store on 127.0.0.1:11211.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Validate a config and run its Lua, starting nothing
    Check { file: PathBuf },
    /// Show where keys go, contacting no server
    Explain(explain::Arguments),
    /// List what changes between two configs, and the share of keys that would move
    Diff { old: PathBuf, new: PathBuf },
    /// Run route tests against in-memory pools
    Test { file: PathBuf, cases: PathBuf },
    /// Convert another proxy's config
    #[command(subcommand)]
    Import(import::Peer),
}

pub fn main() -> ExitCode {
    let result = match parse() {
        Ok(Arguments { flags, action: None }) => supervisor::run(flags),
        Ok(Arguments { action: Some(action), .. }) => act(action),
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    result
        .inspect_err(|error| eprintln!("shuntly: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// An empty variable counts as unset, which is what a Compose file or a chart means by one.
fn parse() -> Result<Arguments, clap::Error> {
    let is_empty =
        |flag: &Arg| flag.get_env().and_then(std::env::var_os).is_some_and(|it| it.is_empty());
    let command =
        Arguments::command().mut_args(|flag| if is_empty(&flag) { flag.env(None) } else { flag });
    Arguments::from_arg_matches(&command.try_get_matches()?)
}

fn act(action: Action) -> Result<(), String> {
    match action {
        Action::Check { file } => {
            load(&file)?.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
            print(&format!("{}: ok\n", file.display()))
        }
        Action::Explain(arguments) => explain::run(arguments),
        Action::Diff { old, new } => {
            let old = load(&old)?;
            let new = Generation::build(
                old.state.clone(),
                read(&new)?,
                Some(&old),
                &Discovered::new(),
                Backing::Real,
            )?;
            print(&diff::describe(&old, &new))
        }
        Action::Test { file, cases } => test::run(read(&file)?, cases),
        Action::Import(peer) => print(&import::run(peer)?),
    }
}

fn read(file: &Path) -> Result<Arc<Config>, String> {
    Config::load(&Flags { config: Some(file.into()), ..Flags::default() }, &Sources::default())
        .map(Arc::new)
}

fn load(file: &Path) -> Result<Arc<Generation>, String> {
    Generation::offline(read(file)?)
}

/// Unlike `print!`, ends quietly when the reader has gone, as `head` does early.
fn print(text: &str) -> Result<(), String> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(1),
        written => written.map_err(|error| format!("cannot write the output: {error}")),
    }
}
