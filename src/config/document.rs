//! A parsed TOML file that can say where each of its keys is.

use std::collections::BTreeMap;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::file::File;
use crate::logging::printable;
use crate::typed;
use crate::units::lookalike;

#[derive(Default)]
pub struct Document {
    /// Empty when the settings came from flags alone.
    name: String,
    /// Each dotted key, such as `pools.main.servers.0`, with its line and, for a leaf, its value.
    keys: BTreeMap<String, (usize, Option<String>)>,
}

impl Document {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<(Self, File), String> {
        let mut document = Self { name: path.display().to_string(), ..Self::default() };
        let text =
            str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
                let line = 1 + bytes
                    .utf8_chunks()
                    .next()
                    .map_or(0, |chunk| chunk.valid().matches('\n').count());
                document.at(line, "the file is not UTF-8 text; save it as UTF-8")
            })?;
        let ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line_of = |offset: usize| 1 + ends.partition_point(|&end| end < offset);
        let mut table = DeTable::parse(text).map_err(|error| {
            let line = line_of(error.span().map_or(0, |span| span.start));
            let hint = text.lines().nth(line - 1).and_then(lookalike).unwrap_or_default();
            document.at(line, &(error.message().trim().replace('\n', "; ") + &hint))
        })?;
        for (key, value) in table.get_mut().iter_mut() {
            document.visit(key.get_ref().to_string(), value, &line_of)?;
        }
        let file = typed::read(table)
            .map_err(|error| document.at(line_of(error.offset.unwrap_or(0)), &error.to_string()))?;
        Ok((document, file))
    }

    /// Expands variables and records the keys.
    fn visit(
        &mut self,
        key: String,
        value: &mut Spanned<DeValue<'_>>,
        line_of: &impl Fn(usize) -> usize,
    ) -> Result<(), String> {
        let line = line_of(value.span().start);
        let mut leaf = None;
        match value.get_mut() {
            DeValue::Table(table) => {
                for (name, value) in table.iter_mut() {
                    self.visit(format!("{key}.{}", name.get_ref()), value, line_of)?;
                }
            }
            DeValue::Array(array) => {
                for (index, value) in array.iter_mut().enumerate() {
                    self.visit(format!("{key}.{index}"), value, line_of)?;
                }
            }
            DeValue::String(text) => {
                let expanded = expand(text, |name| std::env::var(name).ok());
                *text = expanded.map_err(|cause| self.at(line, &cause))?.into();
                leaf = Some(format!("{text:?}"));
            }
            // Refused here, as the usual message would quote it.
            _ if key.ends_with(".password") => return Err(self.at(line, "`password` needs quotes")),
            DeValue::Integer(number) => leaf = Some(number.to_string()),
            DeValue::Float(number) => leaf = Some(number.to_string()),
            DeValue::Boolean(flag) => leaf = Some(flag.to_string()),
            DeValue::Datetime(time) => leaf = Some(time.to_string()),
        }
        self.keys.insert(key, (line, leaf));
        Ok(())
    }

    fn at(&self, line: usize, cause: &str) -> String {
        format!("{}:{line}: {cause}", self.name)
    }

    /// A message about a key, placed at its line or at that of the nearest table around it.
    pub fn error(&self, key: &str, cause: impl std::fmt::Display) -> String {
        let mut around = std::iter::successors(Some(key), |key| Some(key.rsplit_once('.')?.0));
        let message = format!("{}: {cause}", printable(key.as_bytes()));
        match around.find_map(|key| self.keys.get(key)) {
            _ if self.name.is_empty() => message,
            found => self.at(found.map_or(1, |(line, _)| *line), &message),
        }
    }

    /// Every setting that the file spells out, by its dotted key.
    pub fn settings(&self) -> BTreeMap<&str, &str> {
        self.keys
            .iter()
            .filter_map(|(key, (_, leaf))| Some((key.as_str(), leaf.as_deref()?)))
            .collect()
    }
}

/// Replaces `${NAME}` and `${NAME:-default}`. `$${` is a literal `${`, and a lone `$` is itself.
fn expand(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let (inside, after) = after
            .split_once('}')
            .ok_or("`${` has no closing `}`; write `$${` for the text itself")?;
        let value = match inside.split_once(":-") {
            Some((name, default)) => {
                lookup(name).filter(|it| !it.is_empty()).or(Some(default.into()))
            }
            None => lookup(inside),
        };
        let fix = "set it, or give a default as in `${NAME:-value}`";
        expanded += &value.ok_or_else(|| format!("the variable {inside:?} is not set; {fix}"))?;
        rest = after;
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_expand_once_and_other_dollars_stay() {
        let lookup = |name: &str| (name == "A").then(|| "${B}".to_owned());
        assert_eq!(expand("$$ ${A} ${B:-x} $${A} $A", lookup).unwrap(), "$$ ${B} x ${A} $A");
        assert!(expand("${B}", lookup).unwrap_err().contains("\"B\" is not set"));
        assert!(expand("${A", lookup).is_err());
    }
}
