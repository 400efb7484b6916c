//! Sends keys down two route trees, to find those that the routes take to another place.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use crate::generation::{Generation, Tree};
use crate::logging::printable;
use crate::protocol::{Command, Key, Request};
use crate::route::{Explanation, Node, Origin};

const MOST_PREFIXES: usize = 2000;
/// Shared among the prefixes, within these bounds for each.
const SAMPLE: usize = 40_000;
const KEYS_EACH: (usize, usize) = (20, 2000);

pub struct Comparison {
    trees: [Rc<Tree>; 2],
    /// The ways in that may be routed differently, each with a name if there are several.
    ways: Vec<(String, Command, [Rc<Origin>; 2])>,
}

/// What became of a set of keys that came in one way.
#[derive(Default, PartialEq)]
struct Outcome {
    moved: usize,
    /// A function on one side decides as it runs.
    unknown: usize,
    /// The paths of the first key that moved, or else of the first whose path changed.
    example: Option<[String; 2]>,
}

impl Comparison {
    pub fn new(old: &Arc<Generation>, new: &Arc<Generation>) -> Result<Self, String> {
        let trees = [Tree::apart(old.clone())?, Tree::apart(new.clone())?];
        let forks = trees.iter().any(|tree| tree.routes.root.traits.forks);
        let commands = [Command::Get, Command::Set, Command::Delete];
        let mut ways = Vec::new();
        let listeners = &new.config.listeners;
        for listener in listeners.iter().take(if forks { usize::MAX } else { 1 }) {
            // A client keeps to its address. One of a new listener is compared with the first.
            let before = old.config.listener(&listener.address).map(|it| Tree::origin(0, None, it));
            let before = before.map_or_else(|| old.origin(Some(&listener.name)), Ok);
            let origins = [before.or_else(|_| old.origin(None))?, Tree::origin(0, None, listener)];
            for command in commands.into_iter().take(if forks { commands.len() } else { 1 }) {
                let place = (listeners.len() > 1).then(|| format!(" on {}", listener.name));
                let name = format!("{}{}", command.name(), place.unwrap_or_default());
                ways.push((name, command, origins.clone()));
            }
        }
        Ok(Self { trees, ways })
    }

    /// For made-up keys under each prefix that a route names, and under none.
    pub fn of_samples(&self, is_rerouted: bool) -> Vec<String> {
        let (prefixes, mut lines) = (self.prefixes(), Vec::new());
        let each = (SAMPLE / (prefixes.len() * self.ways.len())).clamp(KEYS_EACH.0, KEYS_EACH.1);
        for prefix in &prefixes {
            // With the usual separators, so that a namespace takes it for one of its own.
            let key = |number| Key::concat(&[prefix, format!("~{number}:a/b.c_d-e").as_bytes()]);
            let name = match (prefix.is_empty(), prefixes.len()) {
                (true, 1) => "all keys".into(),
                (true, _) => "keys with no listed prefix".into(),
                (false, _) => format!("keys that start with \"{}\"", printable(prefix)),
            };
            let keys = Vec::from_iter((0..each).map(key));
            lines.extend(self.report(&name, &keys, false, is_rerouted));
        }
        let is_scripted = self.trees.iter().any(|tree| tree.routes.root.traits.scripted);
        if is_rerouted && is_scripted {
            lines.push(
                "routes: made-up keys may not reach all of a function; give real ones with --keys"
                    .into(),
            );
        } else if is_rerouted && lines.is_empty() {
            lines.push("routes: every sample key keeps its path".into());
        }
        lines
    }

    /// For real keys, which count as moved by a change of placement too.
    pub fn of_given(&self, keys: &[Key]) -> Vec<String> {
        let name = format!("the given keys ({})", keys.len());
        let lines = self.report(&name, keys, true, false);
        if lines.is_empty() { vec![format!("routes: {name}: none moves")] } else { lines }
    }

    /// Always has the empty one. Those that a route takes off may have any other behind them.
    fn prefixes(&self) -> BTreeSet<Vec<u8>> {
        let (mut all, mut outer) = (BTreeSet::from([Vec::new()]), BTreeSet::new());
        let mut next = Vec::from_iter(self.trees.iter().map(|tree| &tree.routes.root));
        let mut seen = HashSet::<*const Node>::new();
        while let Some(node) = next.pop() {
            if seen.insert(Rc::as_ptr(node)) {
                let (matched, removed) = node.route.prefixes();
                all.extend(matched.into_iter().map(Vec::from));
                outer.extend(removed);
                next.extend(node.route.branches().into_iter().map(|(_, child)| child));
            }
        }
        let nested =
            outer.iter().flat_map(|outer| all.iter().map(|inner| [*outer, inner].concat()));
        all.iter().cloned().chain(nested).take(MOST_PREFIXES).collect()
    }

    fn report(&self, name: &str, keys: &[Key], by_server: bool, with_paths: bool) -> Vec<String> {
        let outcomes = self.ways.iter().map(|(way, command, origins)| {
            (Some(way), self.follow(keys, *command, origins, by_server))
        });
        let mut outcomes = Vec::from_iter(outcomes);
        if outcomes.iter().all(|it| it.1 == outcomes[0].1) {
            outcomes.truncate(1);
            outcomes[0].0 = None;
        }
        let share = |count: usize| format!("{:.1}%", 100.0 * count as f64 / keys.len() as f64);
        let mut lines = Vec::new();
        for (way, Outcome { moved, unknown, example }) in outcomes {
            if moved > 0 || (with_paths && example.is_some()) || (by_server && unknown > 0) {
                let way = way.map(|way| format!(", for {way}")).unwrap_or_default();
                let open =
                    (unknown > 0).then(|| format!(", and a function decides {}", share(unknown)));
                lines.push(format!(
                    "routes: {name}{way}: {} move{}",
                    share(moved),
                    open.unwrap_or_default()
                ));
                if let Some([old, new]) = example.filter(|[old, new]| old != new) {
                    lines.extend([format!("  - {old}"), format!("  + {new}")]);
                }
            }
        }
        lines
    }

    fn follow(
        &self,
        keys: &[Key],
        command: Command,
        origins: &[Rc<Origin>; 2],
        by_server: bool,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        for key in keys {
            let request = Request::new(command, key.clone());
            let [old, new] = [0, 1].map(|it| self.trees[it].explain(&request, origins[it].clone()));
            let is_unknown = [&old, &new].iter().any(|it| it.is_open && it.pool.is_none());
            let has_moved = !is_unknown && has_moved(&old, &new, by_server);
            if (has_moved && outcome.moved == 0)
                || (outcome.example.is_none() && path(&old) != path(&new))
            {
                outcome.example = Some([path(&old), path(&new)]);
            }
            outcome.moved += usize::from(has_moved);
            outcome.unknown += usize::from(is_unknown);
        }
        outcome
    }
}

/// Whether the first place that a read would look in is another. Unless it is `by_server`, a move
/// within a pool is left to that pool's own line.
fn has_moved(old: &Explanation, new: &Explanation, by_server: bool) -> bool {
    let is_renamed = old.pool.is_some() && old.stored != new.stored;
    is_renamed
        || match old.home.zip(new.home) {
            Some((from, to)) => from != to && (by_server || old.pool != new.pool),
            None => old.pool != new.pool,
        }
}

/// A function's step is left without its place, which differs between any two files.
fn path(explanation: &Explanation) -> String {
    let steps = explanation.path.iter().map(|step| match step.split_once(' ') {
        Some((kind @ ("select" | "custom"), rest)) if !rest.contains(" fails: ") => kind,
        _ => step,
    });
    Vec::from_iter(steps).join(" > ")
}
