//! The parameters of a request to the admin port.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::logging::printable;

#[derive(Clone)]
pub struct Query(pub String);

impl Query {
    /// A parameter's bytes, unless it is absent or empty.
    pub fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        let value =
            self.0.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
        (!value.is_empty()).then(|| percent_decode_str(&value.replace('+', " ")).collect())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.bytes(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn parsed<T: FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        let refuse = |text: &str| format!("`{name}` cannot be \"{}\"", printable(text.as_bytes()));
        self.text(name).map(|text| text.parse().map_err(|_| refuse(&text))).transpose()
    }
}
