//! The kinds of value that flags and TOML keys take as text: sizes, durations and addresses.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use crate::net::Address;
use crate::units;

/// A value parsed from a string, or from a bare number's digits.
#[derive(Clone, Copy, PartialEq)]
pub struct Text<T>(pub T);

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text,
            other => other.to_string(),
        };
        text.parse().map(Self).map_err(de::Error::custom)
    }
}

/// Bytes; a bare number counts in `BARE`.
#[derive(Clone, Copy, PartialEq)]
pub struct Size<const BARE: usize>(pub usize);

impl<const BARE: usize> FromStr for Size<BARE> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        units::size(text, BARE).map(Self)
    }
}

impl<const BARE: usize> Text<Size<BARE>> {
    pub fn bytes(self) -> usize {
        self.0.0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Span(Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        units::duration(text).map(Self)
    }
}

impl Text<Span> {
    pub fn duration(self) -> Duration {
        self.0.0
    }
}

pub fn millis(count: u64) -> Text<Span> {
    Text(Span(Duration::from_millis(count)))
}

/// A TCP address, or `None` for "off".
#[derive(Clone, PartialEq)]
pub struct Admin(pub Option<Address>);

impl FromStr for Admin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "off" => Ok(Self(None)),
            _ => match text.parse()? {
                address @ Address::Tcp(..) => Ok(Self(Some(address))),
                _ => Err("the admin address must be `host:port` or `off`".into()),
            },
        }
    }
}

pub struct Network(pub ipnet::IpNet);

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(Into::into));
        network
            .map(Self)
            .map_err(|_| format!("{text:?} is not a network; write it like \"10.0.0.0/8\""))
    }
}

/// The keys that start with one of these. `true` is every key, and `false` none.
#[derive(Default)]
pub struct Prefixes(pub Vec<String>);

impl<'de> Deserialize<'de> for Prefixes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let hint = r#"write `true`, `false` or a list of prefixes, like ["session:"]"#;
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Boolean(all) => Ok(Self(Vec::from_iter(all.then(String::new)))),
            list => list.try_into().map(Self).map_err(|_| de::Error::custom(hint)),
        }
    }
}
