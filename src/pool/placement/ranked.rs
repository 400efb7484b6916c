//! The members that hold one key's copies, best first: distinct, and kept inline.

use std::ops::Deref;

pub const MAX_COPIES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Ranked {
    members: [u16; MAX_COPIES],
    len: u8,
}

impl Ranked {
    /// The first `copies` distinct candidates. No candidate beyond those is computed.
    pub(super) fn take(copies: usize, candidates: impl Iterator<Item = u16>) -> Ranked {
        let mut ranked = Ranked { members: [0; MAX_COPIES], len: 0 };
        for member in candidates {
            if !ranked.contains(&member) {
                ranked.members[usize::from(ranked.len)] = member;
                ranked.len += 1;
                if ranked.len() == copies {
                    break;
                }
            }
        }
        ranked
    }
}

impl Deref for Ranked {
    type Target = [u16];

    fn deref(&self) -> &[u16] {
        &self.members[..usize::from(self.len)]
    }
}

/// Every item once, beginning at `start` and wrapping round.
pub fn circle<T>(items: &[T], start: usize) -> impl Iterator<Item = &T> + Clone {
    items[start..].iter().chain(&items[..start])
}
