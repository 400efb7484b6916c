//! Writes `routes.lua`. A route that is used twice, has a note or is long gets a local of its own.

use std::collections::HashSet;

use super::json::{Note, is_word};
use super::{comment, unique};

const WIDTH: usize = 100;
const LONGEST_INLINE: usize = 64;
const LONGEST_NAME: usize = 40;
/// Lua allows 200 in a file. With more, the routes go into a table.
const MOST_LOCALS: usize = 180;
const KEYWORDS: &str = "and break do else elseif end false for function goto if in local nil not or \
    repeat return then true until while";
const GLOBALS: &str = "route routes pools zone log counter _ENV";

pub struct Route {
    pub form: Form,
    /// What the config called it.
    pub name: Option<String>,
    pub notes: Vec<Note>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Form {
    Pool(usize),
    /// A constructor and its arguments.
    Call(&'static str, Vec<Value>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Value {
    Route(usize),
    Lua(String),
    Table(Vec<Item>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Item {
    pub key: Option<String>,
    pub value: Value,
}

impl Item {
    pub fn named(key: &str, value: Value) -> Self {
        Self { key: Some(key.into()), value }
    }
}

impl Value {
    pub fn text(text: &str) -> Self {
        Self::Lua(quote(text))
    }

    fn routes(&self) -> Vec<usize> {
        match self {
            Self::Route(route) => vec![*route],
            Self::Lua(_) => Vec::new(),
            Self::Table(items) => items.iter().flat_map(|it| it.value.routes()).collect(),
        }
    }

    /// `texts` has what to write for each earlier route.
    fn write(&self, texts: &[String], in_lines: bool) -> String {
        let item = |Item { key, value }: &Item| match (key, value.write(texts, false)) {
            (None, value) => value,
            (Some(key), value) if is_name(key) => format!("{key} = {value}"),
            (Some(key), value) => format!("[{}] = {value}", quote(key)),
        };
        match self {
            Self::Route(route) => texts[*route].clone(),
            Self::Lua(text) => text.clone(),
            Self::Table(items) if in_lines => {
                format!(
                    "{{\n{}}}",
                    String::from_iter(items.iter().map(|it| format!("  {},\n", item(it))))
                )
            }
            Self::Table(items) => {
                format!("{{ {} }}", Vec::from_iter(items.iter().map(item)).join(", "))
            }
        }
    }
}

fn is_name(text: &str) -> bool {
    is_word(text) && !KEYWORDS.split(' ').any(|keyword| keyword == text)
}

fn quote(text: &str) -> String {
    let escape = |it: char| match it {
        '"' | '\\' => format!("\\{it}"),
        _ if it.is_control() => it.escape_unicode().to_string(),
        _ => it.into(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

/// The words of a name, as one for Lua.
fn identifier(name: &str) -> String {
    let words = name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let mut name = Vec::from_iter(words).join("_").to_lowercase();
    name.truncate(LONGEST_NAME);
    name
}

/// For a route that had no name. `first` is the first pool that it leads to.
fn describe(constructor: &str, first: &str) -> String {
    let what = match constructor {
        "replicate" => "replicated",
        "failover" => "with_failover",
        "command" => "by_command",
        "prefix" => "by_prefix",
        "hash" => "sharded",
        "warm" => "warming",
        "shadow" => "shadowed",
        "rewrite" => "rewritten",
        "ttl" => "capped",
        other => other,
    };
    if first.is_empty() { what.into() } else { format!("{first}_{what}") }
}

fn call(constructor: &str, arguments: &[Value], texts: &[String], in_lines: bool) -> String {
    let mut written = (0..).zip(arguments).map(|(at, it)| it.write(texts, in_lines && at == 0));
    match arguments {
        [Value::Table(items)] if items.first().is_some_and(|it| it.key.is_none()) => {
            format!("route.{constructor} {}", written.next().unwrap_or_default())
        }
        _ => format!("route.{constructor}({})", Vec::from_iter(written).join(", ")),
    }
}

pub fn write(routes: &[Route], root: usize, pools: &[String]) -> String {
    let children = Vec::from_iter(routes.iter().map(|route| match &route.form {
        Form::Pool(_) => Vec::new(),
        Form::Call(_, arguments) => arguments.iter().flat_map(Value::routes).collect(),
    }));
    let mut uses = vec![0; routes.len()];
    children.iter().flatten().for_each(|&child| uses[child] += 1);
    let in_table = children.iter().filter(|it| !it.is_empty()).count()
        + routes.iter().filter(|it| matches!(it.form, Form::Call("reject", _))).count()
        > MOST_LOCALS;

    let mut script = String::from(
        "-- Imported from mcrouter. The pools, and more notes, are in shuntly.toml.\n",
    );
    script += if in_table { "\nlocal routes = {}\n" } else { "" };
    let mut taken =
        HashSet::from_iter(KEYWORDS.split(' ').chain(GLOBALS.split(' ')).map(String::from));
    let (mut texts, mut firsts) = (Vec::<String>::new(), Vec::<String>::new());
    for (index, route) in routes.iter().enumerate() {
        let (constructor, arguments) = match &route.form {
            Form::Call(constructor, arguments) => (*constructor, arguments),
            Form::Pool(pool) => {
                let name = &pools[*pool];
                texts.push(if is_name(name) {
                    format!("pools.{name}")
                } else {
                    format!("pools[{}]", quote(name))
                });
                firsts.push(identifier(name));
                continue;
            }
        };
        let first = children[index].iter().map(|&it| &firsts[it]).find(|it| !it.is_empty());
        firsts.push(first.cloned().unwrap_or_default());
        let line = call(constructor, arguments, &texts, false);
        let is_shared = uses[index] > 1 && !arguments.is_empty();
        if index != root && !is_shared && route.notes.is_empty() && line.len() <= LONGEST_INLINE {
            texts.push(line);
            continue;
        }
        let given = route.name.as_deref().map(identifier).filter(|it| is_word(it));
        let made = Some(describe(constructor, &firsts[index])).filter(|it| is_word(it));
        let name = unique(given.or(made).unwrap_or_else(|| describe(constructor, "")), &mut taken);
        let (start, name) = match in_table {
            _ if index == root => ("return".into(), name),
            true => (format!("routes.{name} ="), format!("routes.{name}")),
            false => (format!("local {name} ="), name),
        };
        let in_lines =
            start.len() + line.len() >= WIDTH || (index == root && children[index].len() > 1);
        script.push('\n');
        script.extend(route.notes.iter().map(|note| comment("--", &note.to_string())));
        script += &format!("{start} {}\n", call(constructor, arguments, &texts, in_lines));
        texts.push(name);
    }
    script
}
