//! Reads the table that a constructor is given: routes by position, options by name.

use std::rc::Rc;
use std::time::Duration;

use mlua::{Table, Value};
use serde::de::DeserializeOwned;

use super::value::LuaRoute;
use crate::logging::printable;
use crate::route::Node;
use crate::typed::choose;
use crate::units::{self, suggest};

const MOST_CHILDREN: usize = 4096;
/// No option's text can be of use past the length of a key.
const LONGEST_TEXT: usize = 250;

pub struct Arguments {
    table: Table,
    pub children: Vec<Rc<Node>>,
}

pub fn route(value: &Value, what: &str) -> Result<Rc<Node>, String> {
    LuaRoute::node(value).ok_or_else(|| {
        format!("{what} must be a route, such as `pools.main`, not {}", value.type_name())
    })
}

pub fn text(value: &Value, what: &str) -> Result<Vec<u8>, String> {
    match value.as_string().map(|text| text.as_bytes()) {
        Some(text) if text.len() <= LONGEST_TEXT => Ok(text.to_vec()),
        Some(_) => Err(format!("{what} is longer than {LONGEST_TEXT} bytes")),
        None => Err(format!("{what} must be a string, not {}", value.type_name())),
    }
}

/// A table's own entries, whatever its metatable says.
pub fn entries(value: &Value, example: &str) -> Result<Vec<(Value, Value)>, String> {
    let table = value.as_table().ok_or_else(|| format!("expected a table, as in {example}"))?;
    table
        .pairs()
        .inspect(|_| crate::sys::breathe())
        .collect::<mlua::Result<_>>()
        .map_err(|error| error.to_string())
}

impl Arguments {
    pub fn new(value: &Value, options: &[&str]) -> Result<Self, String> {
        let mut positions = 0;
        for (key, _) in entries(value, "`{ pools.main }`")? {
            match key {
                Value::Integer(position @ 1..) => positions = positions.max(position as usize),
                _ => {
                    let name = printable(&text(&key, "an option's name")?);
                    if !options.contains(&name.as_str()) {
                        return Err(format!(
                            "unknown option `{name}`; {}",
                            suggest(&name, options.iter().copied())
                        ));
                    }
                }
            }
        }
        if positions > MOST_CHILDREN {
            return Err(format!("takes at most {MOST_CHILDREN} routes"));
        }
        let table = value.as_table().cloned().ok_or("expected a table")?;
        let child = |position| {
            route(&table.raw_get(position).unwrap_or_default(), &format!("item {position}"))
        };
        Ok(Self { children: (1..=positions).map(child).collect::<Result<_, _>>()?, table })
    }

    /// The positional routes, of which there must be exactly `N`.
    pub fn exactly<const N: usize>(&self) -> Result<[Rc<Node>; N], String> {
        let wrong = |_| {
            format!("takes {N} route{}, not {}", if N == 1 { "" } else { "s" }, self.children.len())
        };
        self.children.clone().try_into().map_err(wrong)
    }

    pub fn several(&self) -> Result<Vec<Rc<Node>>, String> {
        Some(self.children.clone())
            .filter(|it| !it.is_empty())
            .ok_or_else(|| "takes at least one route".into())
    }

    pub fn get(&self, name: &str) -> Option<Value> {
        self.table.raw_get(name).ok().filter(|value: &Value| !value.is_nil())
    }

    pub fn route(&self, name: &str) -> Result<Rc<Node>, String> {
        route(&self.get(name).unwrap_or_default(), &format!("`{name}`"))
    }

    pub fn flag(&self, name: &str) -> Result<bool, String> {
        self.get(name).map_or(Ok(false), |value| {
            value.as_boolean().ok_or(format!("`{name}` must be true or false"))
        })
    }

    pub fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>, String> {
        self.get(name).map(|value| text(&value, &format!("`{name}`"))).transpose()
    }

    pub fn string(&self, name: &str) -> Result<Option<String>, String> {
        Ok(self.bytes(name)?.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// One of the names that the TOML file would take for the same setting.
    pub fn choice<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        let parse = |word: String| choose(&word).map_err(|error| format!("`{name}`: {error}"));
        self.string(name)?.map(parse).transpose()
    }

    pub fn number(&self, name: &str, least: f64, most: f64) -> Result<Option<f64>, String> {
        let check = |value: Value| {
            number(&value)
                .filter(|number| (least..=most).contains(number))
                .ok_or(format!("`{name}` must be a number from {least} to {most}"))
        };
        self.get(name).map(check).transpose()
    }

    /// A string such as "200ms", or a number of seconds.
    pub fn duration(&self, name: &str) -> Result<Option<Duration>, String> {
        self.measure(name, "s", units::duration)
    }

    /// A string such as "1MiB", or a number of bytes.
    pub fn size(&self, name: &str) -> Result<Option<usize>, String> {
        self.measure(name, "", |text| units::size(text, 1))
    }

    /// A string, or a number in `unit`.
    pub fn measure<T>(
        &self,
        name: &str,
        unit: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let text = match self.get(name).as_ref().and_then(number) {
            Some(number) => Some(format!("{number}{unit}")),
            None => self.string(name)?,
        };
        text.map(|text| parse(&text).map_err(|cause| format!("`{name}`: {cause}"))).transpose()
    }
}

pub fn number(value: &Value) -> Option<f64> {
    value.as_number().or(value.as_integer().map(|integer| integer as f64))
}
