//! Turns another proxy's configuration into one of ours that keeps every key where it is.

mod mcrouter;
mod twemproxy;

use std::path::PathBuf;

use crate::config::Sources;

/// Both proxies leave the size of a value to the server. This is the most that fits the default
/// `buffer_memory`.
const LIMITS: &str = "\n[limits]\nmax_value = \"64MiB\"\n";

#[derive(clap::Subcommand)]
pub enum Peer {
    /// Print the equivalent of a twemproxy config
    Twemproxy { file: PathBuf },
    /// Write the equivalent of an mcrouter config to a folder
    Mcrouter(mcrouter::Arguments),
}

/// Returns what to print.
pub fn run(peer: Peer) -> Result<String, String> {
    match peer {
        Peer::Twemproxy { file } => {
            let yaml = Sources::default().read(&file)?;
            let imported = twemproxy::import(&String::from_utf8_lossy(&yaml));
            let imported = imported.map_err(|cause| format!("{}: {cause}", file.display()))?;
            imported.notes.iter().for_each(|note| eprintln!("note: {note}"));
            Ok(imported.toml)
        }
        Peer::Mcrouter(arguments) => mcrouter::run(&arguments),
    }
}

fn table_key(name: &str) -> String {
    let bare = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if bare { name.into() } else { quote(name) }
}

/// A one-line TOML string in which no variable expands.
fn quote(text: &str) -> String {
    // TOML's basic strings are JSON's, except that they escape DEL too.
    serde_json::Value::from(text.replace("${", "$${")).to_string().replace('\x7f', "\\u007F")
}
