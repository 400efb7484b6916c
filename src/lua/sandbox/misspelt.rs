//! Warns of global variables that are probably misspelt. Lua reads one as nil, which drops out of
//! the end of a list unnoticed.

use std::collections::{BTreeMap, BTreeSet};

use mlua::{Lua, LuaOptions, StdLib, Table, Value};

use super::bytecode::{self, Access, Names, Use};
use crate::logging::printable;

const MOST_WARNINGS: usize = 20;
/// Comparing two names takes the product of their lengths.
const LONGEST_NAME: usize = 100;
/// Given to scripts, but nil unless the config sets it.
const OPTIONAL: [&str; 1] = ["zone"];

/// A file that was loaded.
pub(super) struct Chunk {
    pub file: String,
    pub source: Vec<u8>,
}

/// Who reads and sets one global, in all the files.
#[derive(Default)]
struct Variable {
    is_read: bool,
    /// Each file that sets it, by its position; `None` stands for any function.
    writers: BTreeSet<Option<usize>>,
}

/// `given` is what scripts start with, and `environment` what they had made of it after loading.
pub(super) fn warnings(chunks: &[Chunk], given: &Table, environment: &Table) -> Vec<String> {
    let files = Vec::from_iter(chunks.iter().map(|chunk| compile(chunk).unwrap_or_default()));
    let mut variables = BTreeMap::<&str, Variable>::new();
    for (index, names) in files.iter().enumerate() {
        for found in &names.globals {
            let variable = variables.entry(&found.name).or_default();
            match found.access {
                Access::Write => drop(variable.writers.insert(found.is_top_level.then_some(index))),
                _ => variable.is_read = true,
            }
        }
    }
    let has = |table: &Table, name: &str| table.raw_get(name).is_ok_and(|it: Value| !it.is_nil());
    let (known, mut warnings) = (known_names(environment), Vec::new());
    for (index, (chunk, names)) in chunks.iter().zip(&files).enumerate() {
        let mut uses = Vec::from_iter(&names.globals);
        uses.sort_by_key(|found| (!found.is_top_level, found.line));
        let mut seen = BTreeSet::new();
        for found in uses.into_iter().filter(|found| seen.insert(&found.name)) {
            let (name, variable) = (found.name.as_str(), &variables[found.name.as_str()]);
            let is_unset = variable.writers.is_empty() && !has(environment, name);
            let is_early = found.is_top_level
                && found.access == Access::Read
                && variable.writers.iter().eq([&Some(index)]);
            let locals = names.locals.iter().map(String::as_str);
            let hint = |name: &str| format!("; did you mean `{name}`?");
            let problem = if OPTIONAL.contains(&name) || (has(given, name) && !is_unset) {
                continue;
            } else if is_unset && locals.clone().any(|local| local == name) {
                "is nil here, outside the scope of the local of that name".into()
            } else if is_unset {
                let nearest = nearest(name, locals.chain(known.iter().map(String::as_str)));
                format!("is never set, so it is nil{}", nearest.map(hint).unwrap_or_default())
            } else if is_early {
                "is nil here, as it is set only further down".into()
            } else if !variable.is_read
                && !variables.contains_key("_G")
                && let Some(nearest) = nearest(name, locals)
            {
                format!("is set but never read{}", hint(nearest))
            } else {
                continue;
            };
            if warnings.len() == MOST_WARNINGS {
                warnings.push(format!("{}: there are more warnings; fix these first", chunk.file));
                return warnings;
            }
            let name = printable(&name.as_bytes()[..name.len().min(LONGEST_NAME)]);
            warnings.push(format!("{}:{}: `{name}` {problem}", chunk.file, line(chunk, found)));
        }
    }
    warnings
}

/// In a state of its own, which costs the script none of its memory.
fn compile(chunk: &Chunk) -> Option<Names> {
    let lua = Lua::new_with(StdLib::NONE, LuaOptions::default()).ok()?;
    bytecode::names(&lua.load(&chunk.source).into_function().ok()?.dump(false))
}

/// The globals, and the pools as `pools.NAME`.
fn known_names(environment: &Table) -> BTreeSet<String> {
    let keys = |table: &Table| {
        Vec::from_iter(table.pairs::<String, Value>().filter_map(|pair| Some(pair.ok()?.0)))
    };
    let pools = environment.raw_get("pools").map(|pools| keys(&pools)).unwrap_or_default();
    let pools = pools.into_iter().map(|name| format!("pools.{name}"));
    pools.chain(keys(environment)).chain(OPTIONAL.map(String::from)).collect()
}

/// The first of the names that are closest to `wrong`, if any is close.
fn nearest<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let (wrong, most) = (wrong.to_lowercase(), (wrong.len() + 1) / 3);
    let distances = known.filter_map(|name| {
        let word = name.strip_prefix("pools.").unwrap_or(name);
        let is_plain = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        (is_plain && word.len() <= LONGEST_NAME && word.len().abs_diff(wrong.len()) <= most)
            .then(|| (strsim::osa_distance(&wrong, &word.to_lowercase()), name))
    });
    distances.filter(|(distance, _)| *distance <= most).min_by_key(|it| it.0).map(|it| it.1)
}

/// Lua gives the last item of a list the line of the closing brace, so look back for the name.
fn line(chunk: &Chunk, found: &Use) -> usize {
    let has_name = |line: &str| {
        let code = line.split("--").next().unwrap_or(line);
        code.split(|it: char| !it.is_alphanumeric() && it != '_').any(|word| word == found.name)
    };
    let source = String::from_utf8_lossy(&chunk.source);
    let lines = (1..=found.line).zip(source.lines()).filter(|(_, line)| has_name(line));
    lines.last().map_or(found.line, |(number, _)| number)
}
