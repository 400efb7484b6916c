//! `shuntly diff`: what differs between two configs, and how many keys would move.

use std::collections::BTreeSet;

use crate::config::Config;
use crate::generation::Generation;
use crate::pool::{Layout, Pool};
use crate::protocol::Key;

const SAMPLE: u32 = 100_000;

/// `new` is built on `old`, as a reload would build it.
pub fn describe(old: &Generation, new: &Generation) -> String {
    let mut lines = settings(&old.config, &new.config);
    let scripts = |config: &Config| config.sources.scripts(config.routes.as_deref());
    if scripts(&old.config) != scripts(&new.config) {
        lines.push("~ the Lua routes differ, which may send keys to other pools".into());
    }
    if lines.is_empty() {
        lines.push("no changes".into());
    }
    lines.extend(new.needs_restart(&old.config).iter().map(|key| format!("{key} needs a restart")));
    for name in old.pools.iter().chain(&new.pools).map(|pool| &pool.name).collect::<BTreeSet<_>>() {
        lines.push(format!("pool {name}: {}", movement(old.pool(name), new.pool(name))));
    }
    lines.join("\n") + "\n"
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

fn movement(old: Option<&Pool>, new: Option<&Pool>) -> String {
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
    format!("{:.1}% of keys move", 100.0 * moved as f64 / f64::from(SAMPLE))
}

fn owner<'a>(layout: &'a Layout, key: &Key) -> Option<&'a str> {
    Some(&layout.members[layout.placement.as_ref()?.first(key, key.hash())].health.address)
}
