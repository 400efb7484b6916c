//! A key in the log. A short one takes no allocation, which would be larger than the key.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::ops::Deref;

/// As much as fits beside the length and the tag in the space of a long key.
const SHORT: usize = 22;

#[derive(PartialEq, Eq)]
pub enum LoggedKey {
    Short(u8, [u8; SHORT]),
    Long(Box<[u8]>),
}

impl From<&[u8]> for LoggedKey {
    fn from(key: &[u8]) -> Self {
        let mut bytes = [0; SHORT];
        let Some(start) = bytes.get_mut(..key.len()) else { return Self::Long(key.into()) };
        start.copy_from_slice(key);
        Self::Short(key.len() as u8, bytes)
    }
}

impl Deref for LoggedKey {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(len, bytes) => &bytes[..usize::from(*len)],
            Self::Long(bytes) => bytes,
        }
    }
}

impl Borrow<[u8]> for LoggedKey {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl Ord for LoggedKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self[..].cmp(&other[..])
    }
}

impl PartialOrd for LoggedKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
