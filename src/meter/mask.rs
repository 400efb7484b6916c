//! `mask_keys`: how a key is shown to an operator.
//!
//! A masked key is its listed prefix, `#` and a digest. The digest is keyed by a secret of the
//! process, so it can be followed from the log to `top`, but not looked up in a dictionary.

use arc_swap::ArcSwap;
use sha2::{Digest, Sha256};

use crate::logging::printable;

const MARK: u8 = b'#';

#[derive(Default)]
struct Rules {
    prefixes: Vec<String>,
    secret: u64,
}

#[derive(Default)]
pub struct Mask(ArcSwap<Rules>);

impl Mask {
    /// The empty prefix masks every key.
    pub fn set(&self, prefixes: &[String], secret: u64) {
        self.0.store(Rules { prefixes: prefixes.into(), secret }.into());
    }

    pub fn is_on(&self) -> bool {
        !self.0.load().prefixes.is_empty()
    }

    /// How many of its first bytes may be shown, unless all may.
    fn visible(&self, key: &[u8]) -> Option<usize> {
        let rules = self.0.load();
        let listed = rules.prefixes.iter().filter(|prefix| key.starts_with(prefix.as_bytes()));
        listed.map(String::len).min().filter(|len| *len < key.len())
    }

    pub fn hides(&self, key: &[u8]) -> bool {
        self.visible(key).is_some()
    }

    /// The key as one line of text.
    pub fn show(&self, key: &[u8]) -> String {
        let Some(len) = self.visible(key) else { return printable(key) };
        let secret = self.0.load().secret.to_le_bytes();
        let digest = Sha256::new_with_prefix(secret).chain_update(key).finalize();
        let digits = String::from_iter(digest[..6].iter().map(|byte| format!("{byte:02x}")));
        format!("{}{}{digits}", printable(&key[..len]), char::from(MARK))
    }

    /// The same without the digest, for an answer to a stranger, who could test guesses against it.
    pub fn blank(&self, key: &[u8]) -> String {
        match self.visible(key) {
            Some(len) => format!("{}{}", printable(&key[..len]), char::from(MARK)),
            None => printable(key),
        }
    }

    /// Goes by what is shown, or a filter could spell a masked key out a byte at a time.
    pub fn starts_with(&self, key: &[u8], prefix: &[u8]) -> bool {
        match self.visible(key).and_then(|len| prefix.get(len)) {
            None => key.starts_with(prefix),
            Some(&next) => next == MARK && self.show(key).as_bytes().starts_with(prefix),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(prefixes: &[&str], secret: u64) -> Mask {
        let mask = Mask::default();
        mask.set(&Vec::from_iter(prefixes.iter().map(|it| it.to_string())), secret);
        mask
    }

    #[test]
    fn only_the_shortest_listed_prefix_is_shown() {
        let some = mask(&["s:long:", "s:"], 1);
        assert_eq!([&b"user:\n"[..], b"s:"].map(|key| some.show(key)), [r"user:\n", "s:"]);
        let shown = some.show(b"s:long:1");
        assert!(shown.starts_with("s:#") && shown.len() == 15, "{shown}");
        assert_eq!(some.blank(b"s:long:1"), "s:#");
        assert_ne!(shown, some.show(b"s:long:2"));
        assert_ne!(shown, mask(&["s:"], 2).show(b"s:long:1"));
        assert_eq!(mask(&[""], 1).show(b"s:long:1"), shown[2..]);
    }

    #[test]
    fn a_filter_learns_nothing_that_is_not_shown() {
        let some = mask(&["s:"], 1);
        let passes = |prefix: &str| some.starts_with(b"s:abc", prefix.as_bytes());
        assert!(["", "s", "s:", "s:#", &some.show(b"s:abc")].into_iter().all(passes));
        assert!(!["t", "s:a", "s:abc", "s:#x"].into_iter().any(passes));
    }
}
