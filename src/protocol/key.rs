//! A key's bytes, with the XXH3 hash that placement and ordering both use.

use std::fmt;
use std::ops::Deref;

use xxhash_rust::xxh3::xxh3_64;

use super::MAX_KEY;
use crate::buffer::{Bytes, Output};

/// A key up to this long lies in the request itself, which spares it a buffer and a cache miss.
const SHORT: usize = 46;

#[derive(Clone)]
pub struct Key {
    storage: Storage,
    hash: u64,
}

/// With a tag of its own. One that shared a byte of `Short` would split every copy of it.
#[derive(Clone)]
#[repr(u64)]
enum Storage {
    Short(Short),
    Long(Bytes),
}

/// Laid out so that it is copied in whole words.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Short {
    /// What follows the first `len` means nothing.
    bytes: [u8; SHORT],
    len: u8,
    /// Known to hold no space or control character.
    is_graphic: bool,
}

/// The index of the first space or control character among eight bytes.
#[inline(always)]
fn first_blank(word: &[u8; 8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let word = u64::from_le_bytes(*word);
    // Only a byte below 0x21 borrows into a top bit that it did not have.
    let marks = word.wrapping_sub(ONES * 0x21) & !word & (ONES * 0x80);
    (marks != 0).then(|| marks.trailing_zeros() as usize / 8)
}

#[inline]
fn is_graphic(bytes: &[u8]) -> bool {
    match bytes.last_chunk() {
        Some(last) => bytes.as_chunks().0.iter().chain([last]).all(|it| first_blank(it).is_none()),
        None => bytes.iter().all(|&byte| byte > b' '),
    }
}

impl Key {
    #[inline]
    pub fn new(key: &[u8]) -> Self {
        let (hash, mut bytes) = (xxh3_64(key), [0; SHORT]);
        let Some(start) = bytes.get_mut(..key.len()) else {
            return Self { hash, storage: Storage::Long(Bytes::copy(key)) };
        };
        start.copy_from_slice(key);
        let short = Short { bytes, len: key.len() as u8, is_graphic: is_graphic(key) };
        Self { hash, storage: Storage::Short(short) }
    }

    /// The short key before `end` at the front of a long text, found and copied in one pass.
    #[inline(always)]
    pub(super) fn first_of(text: &[u8], end: &[u8]) -> Option<Self> {
        let words = text.first_chunk::<{ SHORT + 2 }>()?.as_chunks().0.iter();
        let len = words.zip(0..).find_map(|(word, index)| Some(index * 8 + first_blank(word)?))?;
        ((1..=SHORT).contains(&len) && text[len..].starts_with(end)).then_some(())?;
        let short = Short { bytes: *text.first_chunk()?, len: len as u8, is_graphic: true };
        Some(Self { hash: xxh3_64(&text[..len]), storage: Storage::Short(short) })
    }

    #[inline(always)]
    pub(super) fn put(&self, out: &mut Output) {
        match &self.storage {
            // A copy of a fixed size is a few moves, where any other is a call.
            Storage::Short(short) => {
                out.put(&short.bytes);
                out.unput(SHORT - usize::from(short.len));
            }
            Storage::Long(bytes) => out.put(bytes),
        }
    }

    #[inline]
    pub fn concat(parts: &[&[u8]]) -> Self {
        let (mut bytes, mut len) = ([0; SHORT], 0);
        for part in parts {
            let Some(room) = bytes.get_mut(len..len + part.len()) else {
                return Self::new(&Bytes::concat(parts));
            };
            room.copy_from_slice(part);
            len += part.len();
        }
        let (hash, is_graphic) = (xxh3_64(&bytes[..len]), is_graphic(&bytes[..len]));
        Self { hash, storage: Storage::Short(Short { bytes, len: len as u8, is_graphic }) }
    }

    #[inline]
    pub fn hash(&self) -> u64 {
        self.hash
    }

    #[inline(always)]
    pub fn prefetch_hash(&self) {
        crate::sys::prefetch(&self.hash);
    }

    /// Whether it can stand in a command line as it is. Older servers end a line at a zero byte.
    #[inline]
    pub fn is_text(&self) -> bool {
        matches!(self.storage, Storage::Short(Short { is_graphic: true, .. }))
            || self.is_text_after_all()
    }

    #[inline(never)]
    fn is_text_after_all(&self) -> bool {
        is_graphic(self) || !self.iter().any(|byte| b" \r\n\0".contains(byte))
    }

    /// Whether memcached's limit, which applies to the encoded text, allows it in base64.
    #[inline]
    pub fn fits_base64(&self) -> bool {
        self.len() <= MAX_KEY / 4 * 3
    }

    /// Whether a server would take it.
    #[inline]
    pub fn fits(&self) -> bool {
        !self.is_empty() && (self.fits_base64() || (self.len() <= MAX_KEY && self.is_text()))
    }

    #[inline]
    pub fn len(&self) -> usize {
        match &self.storage {
            Storage::Short(short) => short.len.into(),
            Storage::Long(bytes) => bytes.len(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Default for Key {
    #[inline]
    fn default() -> Self {
        Self {
            storage: Storage::Short(Short { bytes: [0; SHORT], len: 0, is_graphic: true }),
            hash: 0,
        }
    }
}

impl Deref for Key {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Short(short) => &short.bytes[..short.len.into()],
            Storage::Long(bytes) => bytes,
        }
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_separator_is_found_at_every_place_of_every_length() {
        for len in 1..=2 * SHORT {
            let mut bytes = vec![b'k'; len];
            assert!(Key::new(&bytes).is_text() && *Key::new(&bytes) == bytes);
            for at in 0..len {
                for (byte, is_text) in [(b' ', false), (b'\n', false), (0, false), (1, true)] {
                    bytes[at] = byte;
                    assert_eq!(Key::new(&bytes).is_text(), is_text, "{byte} at {at} of {len}");
                }
                bytes[at] = 0xff;
            }
        }
    }

    #[test]
    fn the_first_of_a_text_is_its_first_word_or_nothing() {
        for len in 0..=SHORT + 8 {
            let key = Vec::from_iter((0..len).map(|at| [b'!', 0xff, 0x80, 0xa0][at % 4]));
            let first = |end: u8| Key::first_of(&[&key[..], &[end], &[b'x'; SHORT]].concat(), b" ");
            let expected = (1..=SHORT).contains(&len).then(|| Key::new(&key));
            assert_eq!(first(b' ').map(|it| it.hash()), expected.as_ref().map(Key::hash));
            assert_eq!((first(b' '), first(b'\t')), (expected, None));
        }
    }
}
