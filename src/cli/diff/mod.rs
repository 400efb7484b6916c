//! `shuntly diff`: what differs between two configs, and how many keys would move.

mod routes;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;
use std::sync::Arc;

use super::{keys_in, load, print, read};
use crate::config::Config;
use crate::generation::{Backing, Discovered, Generation};
use crate::pool::{Layout, Pool};
use crate::protocol::Key;

const SAMPLE: u32 = 100_000;

#[derive(clap::Args)]
pub struct Arguments {
    old: PathBuf,
    new: PathBuf,
    /// Also route these keys both ways, one per line
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<(), String> {
    let (old, config) = (load(&arguments.old)?, read(&arguments.new)?);
    // As a reload would build it.
    let new = Generation::build(
        old.state.clone(),
        config,
        Some(&old),
        &Discovered::new(),
        Backing::Real,
    )?;
    let keys = arguments.keys.map(|path| {
        let file = File::open(&path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        keys_in(BufReader::new(file))
            .take(SAMPLE as usize)
            .map(|key| Ok(Key::new(&key?)))
            .collect::<Result<Vec<_>, String>>()
    });
    print(&describe(&old, &new, keys.transpose()?)?)
}

fn describe(
    old: &Arc<Generation>,
    new: &Arc<Generation>,
    keys: Option<Vec<Key>>,
) -> Result<String, String> {
    let mut lines = settings(&old.config, &new.config);
    let scripts = |config: &Config| config.sources.scripts(config.routes.as_deref());
    let is_rerouted = scripts(&old.config) != scripts(&new.config);
    if is_rerouted {
        lines.push("~ the Lua routes differ".into());
    }
    let routes = routes::Comparison::new(old, new)?;
    let rerouted = if lines.is_empty() { Vec::new() } else { routes.of_samples(is_rerouted) };
    if lines.is_empty() {
        lines.push("no changes".into());
    }
    lines.extend(new.needs_restart(&old.config).iter().map(|key| format!("{key} needs a restart")));
    for name in old.pools.iter().chain(&new.pools).map(|pool| &pool.name).collect::<BTreeSet<_>>() {
        let movement = movement(old.pool(name), new.pool(name), !rerouted.is_empty());
        lines.push(format!("pool {name}: {movement}"));
    }
    lines.extend(rerouted);
    lines.extend(keys.iter().flat_map(|keys| routes.of_given(keys)));
    Ok(lines.join("\n") + "\n")
}

fn settings(old: &Config, new: &Config) -> Vec<String> {
    let (before, after) = (old.document.settings(), new.document.settings());
    let mut lines = Vec::new();
    for key in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let show = |value| if key.ends_with(".password") { "(hidden)" } else { value };
        match (before.get(key), after.get(key)) {
            (Some(from), Some(to)) if from != to => {
                lines.push(format!("~ {key}: {} -> {}", show(from), show(to)))
            }
            (Some(from), None) => lines.push(format!("- {key}: {}", show(from))),
            (None, Some(to)) => lines.push(format!("+ {key}: {}", show(to))),
            _ => {}
        }
    }
    lines
}

fn movement(old: Option<&Pool>, new: Option<&Pool>, is_rerouted: bool) -> String {
    let (old, new) = match (old, new) {
        (Some(old), Some(new)) => (&old.layout, &new.layout),
        (None, _) => return "added".into(),
        (_, None) => return "removed".into(),
    };
    if old.placement.is_none() || new.placement.is_none() {
        return "its members are discovered at run time".into();
    }
    let keys = (0..SAMPLE).map(|number| Key::new(format!("key:{number}").as_bytes()));
    let moved = keys.filter(|key| owner(old, key) != owner(new, key)).count();
    let scope = if is_rerouted { " between its servers" } else { "" };
    format!("{:.1}% of keys move{scope}", 100.0 * moved as f64 / f64::from(SAMPLE))
}

fn owner<'a>(layout: &'a Layout, key: &Key) -> Option<&'a str> {
    Some(&layout.members[layout.placement.as_ref()?.first(key, key.hash())].health.address)
}
