//! One call of a constructor, and the shapes that its parameters can take.

use std::rc::Rc;

use mlua::{Lua, Value};

use super::arguments::{self, Arguments, entries};
use super::builder::Builder;
use super::runner::Runner;
use super::sandbox::Budget;
use crate::logging::printable;
use crate::route::Node;
use crate::route::fixed::Reject;
use crate::sys::{self, breathe};
use crate::units::no_such;

type Branches<T> = Vec<(T, Rc<Node>)>;

pub struct Call<'a> {
    pub lua: &'a Lua,
    pub builder: &'a Rc<Builder>,
    pub budget: &'a Budget,
    pub runner: &'a Rc<Runner>,
    pub first: Value,
    pub second: Value,
    pub third: Value,
}

impl Call<'_> {
    pub fn arguments(&self, options: &[&str]) -> Result<Arguments, String> {
        match self.second {
            Value::Nil => Arguments::new(&self.first, options),
            _ => Err("takes one table, as in `{ pools.a, pools.b }`".into()),
        }
    }

    /// The routes of the first parameter, sorted by name.
    pub fn map(&self) -> Result<Branches<Vec<u8>>, String> {
        let branch = |(key, value)| {
            breathe();
            let label = arguments::text(&key, "each key of the map")?;
            let route = arguments::route(&value, &format!("\"{}\"", printable(&label)))?;
            Ok((label, route))
        };
        let entries = entries(&self.first, "`({ name = pools.a }, pools.b)`")?;
        let mut branches = entries.into_iter().map(branch).collect::<Result<Vec<_>, String>>()?;
        sys::sort(&mut branches, |it| &it.0);
        Ok(branches)
    }

    /// The `(map, otherwise)` of a route that picks a branch by name.
    pub fn branches(&self) -> Result<(Branches<Vec<u8>>, Rc<Node>), String> {
        let branches = self.map()?;
        let otherwise = match self.second {
            Value::Nil => self.builder.add(Reject::no_route())?,
            _ => arguments::route(&self.second, "the second argument")?,
        };
        Ok((branches, otherwise))
    }

    pub fn named_branches(
        &self,
        kind: &str,
        known: &[&str],
    ) -> Result<(Branches<String>, Rc<Node>), String> {
        let (branches, otherwise) = self.branches()?;
        let check = |(label, route): (Vec<u8>, _)| match String::from_utf8_lossy(&label) {
            name if known.contains(&&*name) => Ok((name.into_owned(), route)),
            name => Err(no_such(kind, &name, known.iter().copied())),
        };
        Ok((branches.into_iter().map(check).collect::<Result<_, _>>()?, otherwise))
    }

    /// For a route that can serve one key from several servers.
    pub fn marking_tokens(&self) -> &Rc<Builder> {
        self.builder.marks_tokens.set(true);
        self.builder
    }

    pub fn function(&self) -> Result<mlua::Function, String> {
        self.first.as_function().cloned().ok_or_else(|| "takes a function of the request".into())
    }
}
