//! Picks the part of a key that is hashed.
//!
//! The steps run in a fixed order: mcrouter's own trimming, `hash_skip_prefix`, `hash_stop`,
//! `hash_tag`. Each only narrows the key, so an unchanged length means an unchanged key.

use memchr::{memchr, memmem};

use super::{Hash, Options, Scheme, Variant};

#[derive(Debug)]
pub struct KeyFilter {
    /// False when no step applies, which is the common case and must cost one branch.
    pub active: bool,
    mcrouter: bool,
    skips_routing_prefix: bool,
    skip_prefix: Option<String>,
    stop: Option<String>,
    tag: Option<[u8; 2]>,
    /// memcached's proxy hashes the empty tag of `a{}b`; twemproxy hashes the whole key.
    empty_tag_counts: bool,
}

/// The hashed part of a key.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub bytes: &'a [u8],
    /// The caller's XXH3, if it is still the hash of `bytes`.
    xxh3: Option<u64>,
}

impl Key<'_> {
    #[inline]
    pub fn hash(self, hash: Hash) -> u64 {
        match self.xxh3 {
            Some(known) if hash == Hash::Xxh3 => known,
            _ => hash.of(self.bytes),
        }
    }
}

impl KeyFilter {
    pub fn new(options: &Options) -> Result<KeyFilter, String> {
        let mcrouter = matches!(options.scheme, Scheme::McrouterCh3 | Scheme::McrouterCrc32);
        let skip_prefix = not_empty("hash_skip_prefix", &options.hash_skip_prefix)?;
        let stop = not_empty("hash_stop", &options.hash_stop)?;
        let tag = options.hash_tag.as_deref().map(delimiters).transpose()?;
        Ok(KeyFilter {
            active: mcrouter || skip_prefix.is_some() || stop.is_some() || tag.is_some(),
            mcrouter,
            skips_routing_prefix: mcrouter && options.variant != Some(Variant::StrippedKeys),
            skip_prefix,
            stop,
            tag,
            empty_tag_counts: matches!(options.scheme, Scheme::Jump | Scheme::MemcachedRing),
        })
    }

    #[inline]
    pub fn apply<'a>(&self, key: &'a [u8], xxh3: u64) -> Key<'a> {
        let bytes = if self.active { self.narrow(key) } else { key };
        let xxh3 = (bytes.len() == key.len()).then_some(xxh3);
        Key { bytes, xxh3 }
    }

    fn narrow<'a>(&self, mut key: &'a [u8]) -> &'a [u8] {
        if self.skips_routing_prefix {
            key = after_routing_prefix(key).unwrap_or(key);
        }
        if self.mcrouter {
            key = before(key, b"|#|");
        }
        if let Some(prefix) = &self.skip_prefix {
            key = key.strip_prefix(prefix.as_bytes()).unwrap_or(key);
        }
        if let Some(stop) = &self.stop {
            key = before(key, stop.as_bytes());
        }
        self.tag
            .and_then(|[open, close]| between(key, open, close))
            .filter(|tag| self.empty_tag_counts || !tag.is_empty())
            .unwrap_or(key)
    }
}

fn not_empty(setting: &str, value: &Option<String>) -> Result<Option<String>, String> {
    match value.as_deref() {
        Some("") => Err(format!("{setting} is empty; give it text, or remove it")),
        _ => Ok(value.clone()),
    }
}

fn delimiters(tag: &str) -> Result<[u8; 2], String> {
    match *tag.as_bytes() {
        [open, close] if tag.is_ascii() => Ok([open, close]),
        _ => Err(format!(
            "hash_tag = {tag:?} is not two ASCII characters; give the opening and the closing \
             one, such as \"{{}}\""
        )),
    }
}

/// What follows a leading `/region/cluster/`.
#[inline]
pub fn after_routing_prefix(key: &[u8]) -> Option<&[u8]> {
    after(after(key.strip_prefix(b"/")?, b'/')?, b'/')
}

/// Whether the text is a `/region/cluster/` and no more, with neither part empty.
pub fn is_routing_prefix(text: &[u8]) -> bool {
    after_routing_prefix(text).is_some_and(<[u8]>::is_empty) && memmem::find(text, b"//").is_none()
}

fn after(key: &[u8], mark: u8) -> Option<&[u8]> {
    Some(&key[memchr(mark, key)? + 1..])
}

fn before<'a>(key: &'a [u8], stop: &[u8]) -> &'a [u8] {
    memmem::find(key, stop).map_or(key, |end| &key[..end])
}

fn between(key: &[u8], open: u8, close: u8) -> Option<&[u8]> {
    let rest = after(key, open)?;
    Some(&rest[..memchr(close, rest)?])
}

/// Lends `len` bytes in which to spell a key the way a scheme hashes it.
///
/// Two stack sizes spare ordinary keys the zeroing of the large one, which fits a 4096-byte key
/// with every byte escaped. Only a key beyond the proxy's limit reaches the heap.
pub fn with_scratch<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    const SMALL: usize = 512;
    const LARGE: usize = 17 * 1024;
    if len <= SMALL {
        work(&mut [0; SMALL][..len])
    } else if len <= LARGE {
        work(&mut [0; LARGE][..len])
    } else {
        work(&mut vec![0; len])
    }
}
