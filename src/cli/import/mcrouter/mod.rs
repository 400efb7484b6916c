//! Turns an mcrouter configuration into a `shuntly.toml` and a `routes.lua` that keep every key on
//! the same servers, under the same name.
//!
//! `handles` and `pools` read the JSON as mcrouter does. `translate` finds our form of each handle,
//! and `script` and `settings` write it down. Whatever behaves differently gets a note, and
//! whatever cannot be carried over is an error.

mod handles;
mod json;
mod pools;
mod script;
mod settings;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use self::handles::Reader;
use self::json::{Json, Note};
use self::translate::Translator;
use crate::config::{Config, Flags, Sources};
use crate::generation::Generation;

const TOML: &str = "shuntly.toml";
const LUA: &str = "routes.lua";
/// mcrouter's own default for `--route-prefix`.
const NO_PREFIX: &str = "/././";

/// How every import differs from its original.
const DIFFERENCES: [&str; 6] = [
    "mcrouter's flags are not in its config: set the listener's address to its --port, and see \
     docs/migrating.md for the others",
    "a write that a server misses is logged, and the key is deleted there before that server is \
     read again; this replaces mcrouter's spool of deletes",
    "a get that no server could answer is an error, where mcrouter before April 2025 gave a miss; \
     read_errors = \"miss\" does that",
    "lease-get, lease-set, metaget and keys that start with __mcrouter__ are mcrouter's own and mean \
     nothing here; meta and binary commands are served",
    "a read with a glob such as /*/*/ asks only the route that answers, and a conditional command \
     such as incr is decided there alone",
    "mcrouter passes values of any size; raise limits.max_value if the servers take more than 64MiB",
];

#[derive(clap::Args, Default)]
pub struct Arguments {
    /// mcrouter's JSON config, with any macros expanded
    file: PathBuf,
    /// The folder to write shuntly.toml and routes.lua to; neither may exist
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// As given to mcrouter: the routing prefix of keys that have none, such as /east/main/
    #[arg(long, value_name = "P")]
    route_prefix: Option<String>,
    /// As given to mcrouter: an unknown routing prefix counts as the default
    #[arg(long)]
    send_invalid_route_to_default: bool,
}

#[derive(Debug)]
struct Imported {
    toml: String,
    lua: String,
    /// Each is also a comment in one of the two.
    notes: Vec<String>,
}

/// Returns what to tell the user.
pub fn run(arguments: &Arguments) -> Result<String, String> {
    let text = Sources::default().read(&arguments.file)?;
    let imported = import(&text, arguments)
        .map_err(|cause| format!("{}: {cause}", arguments.file.display()))?;
    let [toml, lua] = [TOML, LUA].map(|name| arguments.out.join(name));
    std::fs::create_dir_all(&arguments.out)
        .map_err(|error| format!("cannot make the folder {}: {error}", arguments.out.display()))?;
    create(&toml, &imported.toml)?;
    create(&lua, &imported.lua).inspect_err(|_| _ = std::fs::remove_file(&toml))?;
    imported.notes.iter().for_each(|note| eprintln!("note: {note}"));
    Ok(format!("wrote {} and {}\n", toml.display(), lua.display()))
}

fn create(path: &Path, text: &str) -> Result<(), String> {
    let failed = |error: std::io::Error| match error.kind() {
        std::io::ErrorKind::AlreadyExists => {
            format!("{} exists already; move it, or give another --out", path.display())
        }
        _ => format!("cannot write {}: {error}", path.display()),
    };
    let mut file = std::fs::File::create_new(path).map_err(failed)?;
    file.write_all(text.as_bytes()).map_err(failed).inspect_err(|_| _ = std::fs::remove_file(path))
}

fn import(text: &[u8], arguments: &Arguments) -> Result<Imported, String> {
    let document = json::parse(text)?;
    let given = arguments.route_prefix.as_deref().map(handles::routing_prefix).transpose();
    let given = given.map_err(|cause| format!("--route-prefix: {cause}"))?;
    let source = Reader::read(Json::root(&document), given.as_deref())?;
    let mut translator = Translator::new(&source);
    let root = translator.root(arguments.send_invalid_route_to_default);
    let Translator { routes, pools, .. } = translator;

    let names = settings::names(&source, &pools);
    let placed = Vec::from_iter(routes.iter().flat_map(|it| &it.notes));
    let of_pools = pools.iter().flat_map(|pool| &source.pools[pool.source].notes);
    let placed = Vec::from_iter(of_pools.chain(placed).map(Note::to_string));
    // Those on what became no route, or on the config as a whole, go at the top.
    let mut seen = HashSet::<String>::from_iter(placed.iter().cloned());
    let unplaced = source.all_notes().map(Note::to_string).filter(|it| seen.insert(it.clone()));
    let general = Vec::from_iter(unplaced.chain(DIFFERENCES.map(String::from)));

    let toml = settings::write(&source, &pools, &names, &routes, &general);
    let lua = script::write(&routes, root, &names);
    check(&toml, &lua).map_err(|cause| format!("shuntly would refuse the result: {cause:?}"))?;
    seen.clear();
    let notes = placed.into_iter().chain(general).filter(|it| seen.insert(it.clone())).collect();
    Ok(Imported { toml, lua, notes })
}

/// What `shuntly check` does.
fn check(toml: &str, lua: &str) -> Result<(), String> {
    let flags = Flags { config: Some(TOML.into()), ..Flags::default() };
    let config = Config::load(&flags, &Sources::of([(TOML, toml), (LUA, lua)]))?;
    Generation::offline(config.into()).map(drop)
}

/// A note as a comment. Notes hold the user's text only in `{:?}` form, which escapes line ends.
fn comment(mark: &str, note: &str) -> String {
    let (mut text, mut line) = (String::new(), format!("{mark} Note:"));
    for word in note.split(' ') {
        if line.len() + word.len() >= 100 {
            text += &(std::mem::replace(&mut line, format!("{mark}  ")) + "\n");
        }
        line = line + " " + word;
    }
    text + &line + "\n"
}

/// The name, or with the lowest number after it that makes it new.
fn unique(name: String, taken: &mut HashSet<String>) -> String {
    let numbered = (2..).map(|number| format!("{name}_{number}"));
    std::iter::once(name.clone())
        .chain(numbered)
        .find(|it| taken.insert(it.clone()))
        .unwrap_or(name)
}
