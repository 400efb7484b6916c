//! pymemcache's rendezvous: every member scores `<label>-<key>`, and higher scores rank first.
//!
//! The client hashes Python text, one byte per code point, so the key is first spelled as Python
//! would show it. Nothing can be precomputed: a lookup costs one hash per member.

use murmur3::murmur3_32_of_slice;

use super::Variant;
use super::key::with_scratch;
use super::members::Roster;
use super::ranked::{MAX_COPIES, Ranked};

#[derive(Debug)]
pub struct Scorer {
    /// Each member with its `<label>-`, greatest label first, since that one wins a tie.
    stems: Vec<(u16, Vec<u8>)>,
    longest_stem: usize,
    bytes_keys: bool,
}

impl Scorer {
    pub fn new(roster: &Roster, variant: Option<Variant>) -> Scorer {
        let label = |member: u16| &roster.labels[usize::from(member)];
        let mut order = roster.listed();
        order.sort_by(|&a, &b| label(b).cmp(label(a)));
        let stem = |member| code_points(label(member).as_bytes()).chain(*b"-").collect();
        let stems: Vec<(u16, Vec<u8>)> = order.iter().map(|&it| (it, stem(it))).collect();
        Scorer {
            longest_stem: stems.iter().map(|(_, stem)| stem.len()).max().unwrap_or(0),
            stems,
            bytes_keys: variant == Some(Variant::BytesKeys),
        }
    }

    pub fn ranked(&self, key: &[u8], copies: usize) -> Ranked {
        if self.bytes_keys {
            self.rank(bytes_literal(key), 4 * key.len() + 3, copies)
        } else {
            self.rank(code_points(key), key.len(), copies)
        }
    }

    fn rank(&self, spelling: impl Iterator<Item = u8>, max_len: usize, copies: usize) -> Ranked {
        let mut best = [None; MAX_COPIES];
        with_scratch(self.longest_stem + max_len, |text| {
            let mut end = self.longest_stem;
            for byte in spelling {
                text[end] = byte;
                end += 1;
            }
            for (member, stem) in &self.stems {
                let start = self.longest_stem - stem.len();
                text[start..self.longest_stem].copy_from_slice(stem);
                let score = murmur3_32_of_slice(&text[start..end], 0);
                keep_best(&mut best[..copies], score, *member);
            }
        });
        Ranked::take(copies, best.iter().flatten().map(|&(_, member)| member))
    }
}

/// Keeps `best` sorted by falling score. On a tie the earlier entry stays ahead.
fn keep_best(best: &mut [Option<(u32, u16)>], score: u32, member: u16) {
    let beaten = |entry: &Option<(u32, u16)>| entry.is_none_or(|(other, _)| score > other);
    if let Some(at) = best.iter().position(beaten) {
        best[at..].rotate_right(1);
        best[at] = Some((score, member));
    }
}

/// The low byte of each code point. Bytes that are not UTF-8 stand for themselves.
fn code_points(text: &[u8]) -> impl Iterator<Item = u8> {
    text.utf8_chunks().flat_map(|chunk| {
        let valid = chunk.valid().chars().map(|point| point as u8);
        valid.chain(chunk.invalid().iter().copied())
    })
}

/// Python's `repr` of a `bytes` value.
fn bytes_literal(key: &[u8]) -> impl Iterator<Item = u8> {
    let double = key.contains(&b'\'') && !key.contains(&b'"');
    let quote = if double { b'"' } else { b'\'' };
    // Rust escapes as Python does, except that it also escapes the quote that is not in use.
    let body = key.iter().flat_map(move |&byte| {
        let bare = matches!(byte, b'"' | b'\'') && byte != quote;
        byte.escape_ascii().skip(usize::from(bare))
    });
    [b'b', quote].into_iter().chain(body).chain([quote])
}

#[cfg(test)]
mod tests {
    use super::bytes_literal;

    #[test]
    fn bytes_are_spelled_as_python_prints_them() {
        for (key, printed) in [
            (&b"it's"[..], r#"b"it's""#),
            (b"\"a\"", r#"b'"a"'"#),
            (b"'\"\\", r#"b'\'"\\'"#),
            (b"\t\r\n\0\x7f\xff", r"b'\t\r\n\x00\x7f\xff'"),
        ] {
            assert_eq!(bytes_literal(key).collect::<Vec<u8>>(), printed.as_bytes());
        }
    }
}
