//! JSON values that know their path, so that each note and error can name its place.

use std::collections::HashSet;
use std::fmt;
use std::rc::Rc;

use serde_json::{Map, Value};

/// Of the user's text in a path or a note.
const LONGEST_QUOTE: usize = 80;

const MACROS: &str = "this config uses macros, which only mcrouter can expand; send a running \
    mcrouter `get __mcrouter__.preprocessed_config`, and import the JSON that it returns";
/// The `type`s of the preprocessor's own objects.
const MACRO_TYPES: [&str; 12] = [
    "macroDef",
    "constDef",
    "foreach",
    "if",
    "merge",
    "transform",
    "process",
    "select",
    "set",
    "slice",
    "shuffle",
    "define",
];

#[derive(Clone)]
pub struct Json<'a> {
    pub value: &'a Value,
    pub path: Rc<str>,
}

/// An object that remembers which keys were asked for, so that none is dropped in silence.
pub struct Object<'a> {
    pub json: Json<'a>,
    entries: &'a Map<String, Value>,
    asked: HashSet<&'static str>,
}

/// A way in which shuntly will behave differently.
#[derive(Clone)]
pub struct Note {
    pub path: Rc<str>,
    pub text: String,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.text)
    }
}

/// Takes comments and trailing commas, as mcrouter does. The parser bounds the nesting.
pub fn parse(text: &[u8]) -> Result<Value, String> {
    let text = text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text);
    let document: Value = serde_json_lenient::from_slice(text)
        .map_err(|error| format!("this is not JSON in UTF-8: {error}"))?;
    let root = Json::root(&document);
    let macros = root
        .entries()?
        .into_iter()
        .find(|(key, it)| *key == "macros" && *it.value != Value::Object(Map::new()));
    match macros.map(|(_, it)| it).or_else(|| root.find_macro()) {
        Some(found) => Err(found.error(MACROS)),
        None => Ok(document),
    }
}

/// The user's text on one line, in quotes and not too long.
pub fn quoted(text: &str) -> String {
    let (start, is_cut) = match text.char_indices().nth(LONGEST_QUOTE) {
        Some((end, _)) => (&text[..end], true),
        None => (text, false),
    };
    format!("{start:?}{}", if is_cut { "..." } else { "" })
}

pub fn is_word(text: &str) -> bool {
    text.starts_with(|it: char| !it.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Whether it is an `@call(...)` or holds a `%name%`.
fn is_macro(text: &str) -> bool {
    let is_name = |name: &str| is_word(&name.replace('-', "_"));
    let call = text.strip_prefix('@').and_then(|it| it.split_once('('));
    let mut parts = text.rsplit_once('%').unwrap_or_default().0.split('%').skip(1);
    call.is_some_and(|(name, _)| is_name(name)) || parts.any(is_name)
}

impl<'a> Json<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: "$".into() }
    }

    fn find_macro(&self) -> Option<Self> {
        match self.value {
            Value::String(text) => is_macro(text).then(|| self.clone()),
            Value::Array(items) => {
                (0..).zip(items).find_map(|(at, it)| self.item(at, it).find_macro())
            }
            Value::Object(entries) => entries.iter().find_map(|(key, it)| {
                let is_own = key == "type" && MACRO_TYPES.iter().any(|name| it == name);
                let child = self.child(key, it);
                if is_own || is_macro(key) { Some(child) } else { child.find_macro() }
            }),
            _ => None,
        }
    }

    fn child(&self, key: &str, value: &'a Value) -> Self {
        let path = match key.len() <= LONGEST_QUOTE && is_word(key) {
            true => format!("{}.{key}", self.path),
            false => format!("{}[{}]", self.path, quoted(key)),
        };
        Self { value, path: path.into() }
    }

    fn item(&self, index: usize, value: &'a Value) -> Self {
        Self { value, path: format!("{}[{index}]", self.path).into() }
    }

    pub fn error(&self, cause: impl fmt::Display) -> String {
        format!("{}: {cause}", self.path)
    }

    pub fn note(&self, text: impl Into<String>) -> Note {
        Note { path: self.path.clone(), text: text.into() }
    }

    pub fn text(&self) -> Result<&'a str, String> {
        self.value.as_str().ok_or_else(|| self.error("must be a string"))
    }

    pub fn flag(&self) -> Result<bool, String> {
        self.value.as_bool().ok_or_else(|| self.error("must be true or false"))
    }

    pub fn whole(&self, least: i64, most: i64) -> Result<i64, String> {
        let number = self.value.as_i64().filter(|it| (least..=most).contains(it));
        number.ok_or_else(|| self.error(format!("must be a whole number from {least} to {most}")))
    }

    pub fn fraction(&self) -> Result<f64, String> {
        let number = self.value.as_f64().filter(|it| (0.0..=1.0).contains(it));
        number.ok_or_else(|| self.error("must be a number from 0 to 1"))
    }

    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>, String> {
        let (items, this) =
            (self.value.as_array().ok_or_else(|| self.error("must be a list"))?, self.clone());
        Ok((0..).zip(items).map(move |(index, value)| this.item(index, value)))
    }

    /// A `[start, end]`.
    pub fn range<T: PartialOrd>(
        &self,
        read: impl Fn(&Self) -> Result<T, String>,
    ) -> Result<(T, T), String> {
        let mut items = self.items()?.map(|it| read(&it));
        match (items.next().transpose()?, items.next().transpose()?, items.next()) {
            (Some(start), Some(end), None) if start <= end => Ok((start, end)),
            _ => Err(self.error("must be [start, end]")),
        }
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, String> {
        let entries = self.object()?.entries;
        Ok(entries.iter().map(|(key, value)| (key.as_str(), self.child(key, value))).collect())
    }

    pub fn object(&self) -> Result<Object<'a>, String> {
        let entries = self.value.as_object().ok_or_else(|| self.error("must be an object"))?;
        Ok(Object { json: self.clone(), entries, asked: HashSet::new() })
    }
}

impl<'a> Object<'a> {
    pub fn get(&mut self, key: &'static str) -> Option<Json<'a>> {
        self.asked.insert(key);
        self.entries.get(key).map(|value| self.json.child(key, value))
    }

    pub fn need(&mut self, key: &'static str) -> Result<Json<'a>, String> {
        self.get(key).ok_or_else(|| self.json.error(format!("needs \"{key}\"")))
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<&'a str>, String> {
        self.get(key).map(|it| it.text()).transpose()
    }

    /// Fails if any of these is switched on, since each changes which key lies where.
    pub fn refuse(&mut self, keys: &[&'static str]) -> Result<(), String> {
        let is_on = |it: &Json<'_>| *it.value != false && *it.value != 0 && *it.value != "";
        match keys.iter().filter_map(|key| self.get(key)).find(is_on) {
            Some(found) => Err(found.error("cannot be carried over: shuntly has nothing like it")),
            None => Ok(()),
        }
    }

    /// A note for each key that nobody asked for.
    pub fn rest(self) -> impl Iterator<Item = Note> {
        let Self { json, entries, asked } = self;
        let rest = entries.iter().filter(move |(key, _)| !asked.contains(key.as_str()));
        rest.map(move |(key, value)| {
            json.child(key, value).note(format!(
                "{key} is left out: {}",
                why_left_out(key),
                key = quoted(key)
            ))
        })
    }
}

fn why_left_out(key: &str) -> &'static str {
    match key {
        "hash" | "hash_func" | "salt" => "it places no key here, in mcrouter either",
        "connect_timeout" => "the pool's timeout covers connecting too",
        "region" | "cluster" => "it chose among mcrouter's timeout flags; set the pool's timeout",
        "asynclog" | "asynclog_name" => "every server has a missed-write log",
        "max_outstanding" => "the pool's max_requests bounds each connection",
        "rates" => "nothing limits the rate; route.limit can",
        "failover_limit" => "nothing limits the rate of failovers; route.limit on the stand-in can",
        "failover_tag" => "a stand-in gets keys with `|#|` as they are, so it starts without those",
        "failover_count" => "every child can be tried",
        "failover_policy" => {
            "the children are tried in the order listed, so a stand-in may start cold"
        }
        "exptime" | "enable_metaget" => {
            "a copied item keeps the lifetime that it has left; route.ttl on the first route caps it"
        }
        "slow_warmup" => "a server that returns empty takes all its reads at once",
        "key_fraction_range_rv" => "there are no runtime variables; edit `percent`",
        _ => "shuntly has no such setting",
    }
}
