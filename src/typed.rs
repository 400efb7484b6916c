//! Fills the file's structs from parsed TOML, and words what does not fit in the file's terms.
//!
//! toml's own deserializer flattens each error into serde's sentence about Rust's types. This one
//! is told by serde's calls which key was unknown or what kind of value was wanted.

use std::fmt;

use serde::de::value::StrDeserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Expected, MapAccess, SeqAccess,
    Unexpected, Visitor,
};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::logging::printable;
use crate::units::suggest;

const TABLE: &str = "a table";

#[derive(Debug)]
pub struct Error {
    /// In the file, of the innermost key or value.
    pub offset: Option<usize>,
    message: String,
    unknown_key: Option<String>,
    /// The value, if it was of the wrong kind.
    found: Option<String>,
}

pub fn read<T: DeserializeOwned>(file: Spanned<DeTable<'_>>) -> Result<T, Error> {
    let offset = file.span().start;
    T::deserialize(Node { value: DeValue::Table(file.into_inner()), offset, is_root: true })
}

/// What this word would stand for as a value in the file.
pub fn choose<T: DeserializeOwned>(word: &str) -> Result<T, Error> {
    T::deserialize(StrDeserializer::new(word))
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        let message = message.to_string().trim().replace('\n', "; ");
        Self { offset: None, message, unknown_key: None, found: None }
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Seq => "a list".into(),
            Unexpected::Map => TABLE.into(),
            other => other.to_string(),
        };
        Self {
            found: Some(found.clone()),
            ..Self::custom(format!("found {found}, expected {expected}"))
        }
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self { unknown_key: Some(key.into()), ..Self::unknown("key", key, known) }
    }

    fn unknown_variant(value: &str, known: &'static [&'static str]) -> Self {
        Self::unknown("value", value, known)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("this table needs the key `{key}`"))
    }
}

impl Error {
    fn unknown(kind: &str, wrong: &str, known: &[&str]) -> Self {
        let hint = suggest(wrong, known.iter().copied());
        de::Error::custom(format!("unknown {kind} `{}`; {hint}", printable(wrong.as_bytes())))
    }

    /// Only the innermost value places an error and says what was `wanted` of it.
    fn at(mut self, offset: usize, wanted: Option<&str>) -> Self {
        if self.offset.is_none() {
            self.offset = Some(offset);
            if let Some((found, wanted)) = self.found.as_ref().zip(wanted) {
                self.message = format!("found {found}, expected {wanted}");
            }
        }
        self
    }
}

/// A key or a value of the file.
struct Node<'a> {
    value: DeValue<'a>,
    offset: usize,
    is_root: bool,
}

impl<'a> Node<'a> {
    fn new<T>(spanned: Spanned<T>, value: impl FnOnce(T) -> DeValue<'a>) -> Self {
        Self { offset: spanned.span().start, value: value(spanned.into_inner()), is_root: false }
    }

    fn visit<V: Visitor<'a>>(self, visitor: V, wanted: Option<&str>) -> Result<V::Value, Error> {
        let too_large =
            |number: &dyn fmt::Display| de::Error::custom(format!("{number} is too large"));
        let node = |value| Self::new(value, |value| value);
        let result = match self.value {
            DeValue::String(text) => visitor.visit_str(&text),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| Err(too_large(&number)), |number| visitor.visit_i64(number)),
            DeValue::Float(number) => (number.as_str().parse())
                .map_or_else(|_| Err(too_large(&number)), |number| visitor.visit_f64(number)),
            DeValue::Boolean(flag) => visitor.visit_bool(flag),
            DeValue::Datetime(time) => Err(de::Error::custom(format!(
                "{time} is read as a date or time; put it in quotes"
            ))),
            // serde would fill a struct from a list, by position.
            DeValue::Array(list) if wanted == Some(TABLE) && !list.is_empty() => {
                Err(de::Error::invalid_type(Unexpected::Seq, &visitor))
            }
            DeValue::Array(list) => visitor.visit_seq(Children(list.into_iter().map(node))),
            DeValue::Table(table) => {
                let entry = |(key, value)| [Self::new(key, DeValue::String), node(value)];
                visitor.visit_map(Children(table.into_iter().flat_map(entry)))
            }
        };
        result.map_err(|error| error.at(self.offset, wanted))
    }
}

/// The items of a list, or the keys and values of a table by turns.
struct Children<I>(I);

impl<'a, I: Iterator<Item = Node<'a>>> SeqAccess<'a> for Children<I> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(node @ Node { offset, .. }) = self.0.next() else { return Ok(None) };
        seed.deserialize(node).map(Some).map_err(|error| error.at(offset, None))
    }
}

impl<'a, I: Iterator<Item = Node<'a>>> MapAccess<'a> for Children<I> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next_element_seed(seed)?.ok_or_else(|| de::Error::custom("a key has no value"))
    }
}

macro_rules! wanting {
    ($($method:ident: $wanted:expr,)*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
            self.visit(visitor, $wanted)
        }
    )*};
}

impl<'a> Deserializer<'a> for Node<'a> {
    type Error = Error;

    wanting! {
        deserialize_any: None,
        deserialize_u8: Some("a whole number from 0 to 255, without quotes"),
        deserialize_u16: Some("a whole number from 0 to 65535, without quotes"),
        deserialize_u32: Some("a whole number from 0 to 4294967295, without quotes"),
        deserialize_u64: Some("a whole number, 0 or more, without quotes"),
        deserialize_f64: Some("a number without quotes"),
        deserialize_bool: Some("true or false, without quotes"),
        deserialize_string: Some("text in quotes"),
        deserialize_seq: Some("a list: `[\"a\", \"b\"]`, or for tables `[[name]]`"),
        deserialize_map: Some(TABLE),
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &str,
        keys: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let is_root = self.is_root;
        self.visit(visitor, Some(TABLE)).map_err(|mut error| {
            if let Some(key) =
                error.unknown_key.as_deref().filter(|key| is_root && keys.contains(key))
            {
                error.message =
                    format!("unknown key `{key}` in this table; move it above the first table");
            }
            error
        })
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &str,
        known: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.value.as_str() {
            Some(text) => visitor.visit_enum(StrDeserializer::new(text)),
            None => {
                self.visit(visitor, Some(&format!("one of these in quotes: {}", known.join(", "))))
            }
        }
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        i8 i16 i32 i64 f32 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}
