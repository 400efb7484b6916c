//! `shuntly explain`: the path and servers of each key.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;

use super::{keys_in, load, print};
use crate::generation::Tree;
use crate::protocol::{Command, Key, Request};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// The command; meta and binary commands go by their classic twin
    #[arg(long, default_value = "get", value_parser = PossibleValuesParser::new(Command::ALL.map(Command::name)))]
    command: String,
    /// The listener's name [default: the first]
    #[arg(long)]
    listener: Option<String>,
    /// Print one line of JSON per key
    #[arg(long)]
    json: bool,
    /// Read from standard input, one per line, if none is given
    keys: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<(), String> {
    let generation = load(&arguments.file)?;
    let origin = generation.origin(arguments.listener.as_deref())?;
    let tree = Tree::apart(generation)?;
    let command = Command::named(arguments.command.as_bytes()).unwrap_or_default();
    let explain = |key: &[u8]| {
        let explanation = tree.explain(&Request::new(command, Key::new(key)), origin.clone());
        match arguments.json {
            true => print(
                &(serde_json::to_string(&explanation).map_err(|error| error.to_string())? + "\n"),
            ),
            false => print(&explanation.text()),
        }
    };
    if !arguments.keys.is_empty() {
        return arguments.keys.iter().try_for_each(|key| explain(key.as_bytes()));
    }
    keys_in(std::io::stdin().lock()).try_for_each(|key| explain(&key?))
}
