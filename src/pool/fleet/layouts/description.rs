//! A layout as witnesses store it, byte for byte; see `docs/formats.md`.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::pool::placement::{self, Options, Placement};

const MOST_BYTES: usize = 512 << 10;
const LONGEST_ADDRESS: usize = 512;

/// The hash of a description's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayoutId(pub u64);

/// All that it takes to place keys as some proxy does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    pub options: Options,
    pub replicas: usize,
    pub members: Vec<Place>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    /// The address that is dialled.
    pub server: String,
    /// What placement takes for its address, if that is something else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// As text, which comes back as exactly the same number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<String>,
}

impl Description {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it has only strings, numbers and lists")
    }

    pub fn id(&self) -> LayoutId {
        LayoutId(xxh3_64(&self.encode()))
    }

    /// Refuses all but the bytes that this release would write for the layout `id`.
    pub(super) fn parse(id: LayoutId, value: &[u8]) -> Option<(Self, Placement)> {
        (value.len() <= MOST_BYTES && xxh3_64(value) == id.0).then_some(())?;
        let parsed = serde_json::from_slice::<Self>(value).ok().filter(|it| it.id() == id)?;
        let members = parsed.members.iter().map(|it| {
            (it.server.len() <= LONGEST_ADDRESS).then_some(placement::Member {
                address: it.label.as_ref().unwrap_or(&it.server),
                name: it.name.as_deref(),
                weight: it.weight.as_deref().map(str::parse).transpose().ok()?,
            })
        });
        let members = members.collect::<Option<Vec<_>>>()?;
        let placement = Placement::new(&parsed.options, &members, parsed.replicas).ok()?;
        Some((parsed, placement))
    }

    /// Whether it is the other with some members left out.
    pub(super) fn is_part_of(&self, other: &Self) -> bool {
        (&self.options, self.replicas) == (&other.options, other.replicas)
            && self.members.len() < other.members.len()
            && self.members.iter().all(|it| other.members.contains(it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = concat!(
        r#"{"options":{"scheme":"rendezvous","salt":"s"},"replicas":2,"members":["#,
        r#"{"server":"10.0.0.1:11211"},"#,
        r#"{"server":"10.0.0.2:11211","label":"b:11211","name":"b","weight":"0.1"}]}"#
    );

    fn parse(text: &str) -> Option<Description> {
        Description::parse(LayoutId(xxh3_64(text.as_bytes())), text.as_bytes()).map(|it| it.0)
    }

    #[test]
    fn a_description_keeps_its_bytes() {
        let place = |server: &str, [label, name, weight]: [Option<&str>; 3]| {
            let [label, name, weight] = [label, name, weight].map(|it| it.map(String::from));
            Place { server: server.into(), label, name, weight }
        };
        let description = Description {
            options: Options { salt: Some("s".into()), ..Options::default() },
            replicas: 2,
            members: vec![
                place("10.0.0.1:11211", [None; 3]),
                place("10.0.0.2:11211", ["b:11211", "b", "0.1"].map(Some)),
            ],
        };
        assert_eq!(description.encode(), STORED.as_bytes());
        assert_eq!(description.id(), LayoutId(xxh3_64(STORED.as_bytes())));
        assert_eq!(parse(STORED), Some(description));
    }

    #[test]
    fn one_that_is_damaged_or_cannot_be_followed_is_refused() {
        assert!(Description::parse(LayoutId(1), STORED.as_bytes()).is_none());
        for (from, to) in [
            ("rendezvous", "later"),
            ("\"salt\"", "\"later\""),
            (":2,", ":0,"),
            (":2,", ": 2,"),
            ("0.1", "NaN"),
            ("0.1", "-1"),
            ("0.1", "x"),
            ("10.0.0.2", &"x".repeat(600)),
            ("]}", "]"),
        ] {
            assert_eq!(parse(&STORED.replace(from, to)), None, "{to}");
        }
        assert_eq!(parse(r#"{"options":{"scheme":"jump"},"replicas":1,"members":[]}"#), None);
    }
}
