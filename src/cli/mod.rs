//! Flags and subcommands.

mod demo;
mod diff;
mod explain;
mod import;
mod test;
mod tools;

use std::io::{BufRead, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::{Config, Flags, Sources};
use crate::generation::Generation;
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
    /// Try it out: three caches, a proxy and traffic on loopback, with servers to kill
    Demo(demo::Arguments),
    /// Validate a config and run its Lua, starting nothing
    Check { file: PathBuf },
    /// Show where keys go, contacting no server
    Explain(explain::Arguments),
    /// List what changes between two configs, and the share of keys that would move
    Diff(diff::Arguments),
    /// Run route tests against in-memory pools
    Test { file: PathBuf, cases: PathBuf },
    /// Convert another proxy's config
    #[command(subcommand)]
    Import(import::Peer),
    /// Show a running proxy's busiest keys, clients and servers, and its largest values
    Top(tools::top::Arguments),
    /// Print a running proxy's requests as they end, without their values
    Watch(tools::watch::Arguments),
    /// Show a key's route and each of its copies, using none of them
    Inspect(tools::inspect::Arguments),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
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
        Action::Demo(arguments) => demo::run(arguments),
        Action::Check { file } => {
            load(&file)?.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
            print(&format!("{}: ok\n", file.display()))
        }
        Action::Explain(arguments) => explain::run(arguments),
        Action::Diff(arguments) => diff::run(arguments),
        Action::Test { file, cases } => test::run(read(&file)?, cases),
        Action::Import(peer) => print(&import::run(peer)?),
        Action::Top(arguments) => tools::top::run(arguments),
        Action::Watch(arguments) => tools::watch::run(arguments),
        Action::Inspect(arguments) => tools::inspect::run(arguments),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "shuntly", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Action::Man { folder } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(Arguments::command(), &folder))
            .map_err(|error| format!("cannot write to {}: {error}", folder.display())),
    }
}

fn read(file: &Path) -> Result<Arc<Config>, String> {
    Config::load(&Flags { config: Some(file.into()), ..Flags::default() }, &Sources::default())
        .map(Arc::new)
}

fn load(file: &Path) -> Result<Arc<Generation>, String> {
    Generation::offline(read(file)?)
}

/// The keys of a list that has one on each line.
fn keys_in(list: impl BufRead) -> impl Iterator<Item = Result<Vec<u8>, String>> {
    let keys = list.split(b'\n').map(|line| {
        let line = line.map_err(|error| format!("cannot read the keys: {error}"))?;
        let key = line.strip_suffix(b"\r").unwrap_or(&line);
        Ok(key.strip_prefix("\u{feff}".as_bytes()).unwrap_or(key).to_vec())
    });
    keys.filter(|key| !key.as_ref().is_ok_and(Vec::is_empty))
}

/// Unlike `print!`, ends quietly when the reader has gone, as `head` does early.
fn print(text: &str) -> Result<(), String> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(1),
        written => written.map_err(|error| format!("cannot write the output: {error}")),
    }
}
