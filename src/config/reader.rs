//! What checking one table of the file needs.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use super::values::{Span, Text};
use super::{Document, Sources};

/// Reads the files that a table names, and words errors about its keys.
pub struct Reader<'a> {
    pub document: &'a Document,
    pub sources: &'a Sources,
    pub folder: &'a Path,
    pub table: String,
    pub warnings: Vec<String>,
}

impl Reader<'_> {
    pub fn read(&self, path: &Path) -> Result<Vec<u8>, String> {
        self.sources.read(&self.folder.join(path))
    }

    pub fn error(&self, key: &str, cause: impl Display) -> String {
        self.document.error(format!("{}.{key}", self.table).trim_matches('.'), cause)
    }

    pub fn warn(&mut self, key: &str, cause: impl Display) {
        self.warnings.push(self.error(key, cause));
    }

    pub fn require(&self, holds: bool, key: &str, cause: &str) -> Result<(), String> {
        if holds { Ok(()) } else { Err(self.error(key, cause)) }
    }

    pub fn within<T: PartialOrd + Display>(
        &self,
        key: &str,
        value: T,
        range: RangeInclusive<T>,
    ) -> Result<(), String> {
        let cause = format!(
            "{value} is out of range; it must be from {} to {}",
            range.start(),
            range.end()
        );
        self.require(range.contains(&value), key, &cause)
    }

    pub fn at_least_a_millisecond(&self, key: &str, span: Text<Span>) -> Result<(), String> {
        self.require(span.duration() >= Duration::from_millis(1), key, "must be at least 1ms")
    }
}
