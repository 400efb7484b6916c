//! The placement settings of a pool, their spellings, and which scheme takes which.
//!
//! A setting that a scheme cannot honour is an error, never ignored.

use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_SALT_BYTES: usize = 256;

/// Declares an enum whose config spelling and displayed name cannot drift apart.
macro_rules! spelled {
    ($(#[$meta:meta])* $name:ident { $($(#[$attr:meta])* $case:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Debug, Deserialize, Serialize)]
        pub enum $name {
            $($(#[$attr])* #[serde(rename = $text)] $case,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(match self {
                    $(Self::$case => $text,)*
                })
            }
        }
    };
}

spelled! {
    /// The `placement` setting.
    #[derive(Default)]
    Scheme {
        #[default]
        Rendezvous = "rendezvous",
        Ketama = "ketama",
        Modulo = "modulo",
        Jump = "jump",
        MemcachedRing = "memcached-ring",
        TwemproxyKetama = "twemproxy-ketama",
        TwemproxyModula = "twemproxy-modula",
        LibmemcachedConsistent = "libmemcached-consistent",
        SpymemcachedKetama = "spymemcached-ketama",
        SpymemcachedModula = "spymemcached-modula",
        McrouterCh3 = "mcrouter-ch3",
        McrouterCrc32 = "mcrouter-crc32",
        Pymemcache = "pymemcache",
        PythonMemcached = "python-memcached",
        Gomemcache = "gomemcache",
        Dalli = "dalli",
        PhpMemcache = "php-memcache",
    }
}

spelled! {
    /// The `hash` setting.
    #[derive(Default)]
    Hash {
        #[default]
        Xxh3 = "xxh3",
        Md5 = "md5",
        OneAtATime = "one_at_a_time",
        #[serde(alias = "fnv")]
        Fnv1a32 = "fnv1a_32",
        Fnv1a64 = "fnv1a_64",
        Fnv1_32 = "fnv1_32",
        Fnv1_64 = "fnv1_64",
        Crc16 = "crc16",
        Hsieh = "hsieh",
        Jenkins = "jenkins",
        Murmur = "murmur",
        /// The whole CRC-32.
        Crc32a = "crc32a",
        /// twemproxy's name for [`Hash::Crc`], and PHP memcache's for [`Hash::Crc32a`].
        Crc32 = "crc32",
        /// Fifteen bits of the CRC-32.
        Crc = "crc",
    }
}

spelled! {
    /// The `placement_variant` setting: client behaviour that nothing else reveals.
    Variant {
        /// The application gives pymemcache its keys as `bytes`, not `str`.
        BytesKeys = "bytes-keys",
        /// spymemcached runs with its `LIBMEMCACHED` node key format.
        LibmemcachedLabels = "libmemcached-labels",
        /// Keys have lost their routing prefix already, so what looks like one is hashed.
        StrippedKeys = "stripped-keys",
        /// The `omode`s of the ring in memcached's proxy.
        Ketama = "ketama",
        Twemproxy = "twemproxy",
        Evcache = "evcache",
    }
}

/// Witnesses store it under these names; see `docs/formats.md`.
#[derive(Clone, Default, PartialEq, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub scheme: Scheme,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash: Option<Hash>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash_tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash_stop: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash_skip_prefix: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub salt: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<Variant>,
}

impl Options {
    pub(super) fn check(&self) -> Result<(), String> {
        self.check_hash()?;
        self.check_salt()?;
        self.check_variant()
    }

    /// The hash in force. Schemes with a function of their own never consult it.
    pub(super) fn key_hash(&self) -> Hash {
        match self.hash {
            Some(Hash::Crc32) if self.scheme == Scheme::PhpMemcache => Hash::Crc32a,
            chosen => chosen.or(self.scheme.default_hash()).unwrap_or_default(),
        }
    }

    fn check_hash(&self) -> Result<(), String> {
        use Scheme::*;
        let (Some(chosen), scheme) = (self.hash, self.scheme) else {
            return Ok(());
        };
        let fix = match scheme {
            Rendezvous | Jump | Ketama | Modulo | LibmemcachedConsistent => return Ok(()),
            TwemproxyKetama | TwemproxyModula | MemcachedRing => return Ok(()),
            _ if Some(self.key_hash()) == scheme.default_hash() => return Ok(()),
            PhpMemcache if chosen == Hash::Fnv1a32 => return Ok(()),
            PhpMemcache => "use \"crc32\" or \"fnv\"",
            _ => "its hash is fixed, so remove `hash`",
        };
        Err(format!("hash = \"{chosen}\" does not work with placement \"{scheme}\"; {fix}"))
    }

    fn check_salt(&self) -> Result<(), String> {
        use Scheme::*;
        let (Some(salt), scheme) = (&self.salt, self.scheme) else {
            return Ok(());
        };
        if !matches!(scheme, Rendezvous | Jump | McrouterCh3 | McrouterCrc32) {
            return Err(format!(
                "placement \"{scheme}\" has no salt; remove `salt`, or use \"rendezvous\", \
                 \"jump\", \"mcrouter-ch3\" or \"mcrouter-crc32\""
            ));
        }
        if !(1..=MAX_SALT_BYTES).contains(&salt.len()) {
            return Err(format!(
                "salt is {} bytes long; give 1 to {MAX_SALT_BYTES}, or remove it",
                salt.len()
            ));
        }
        if scheme == Jump && self.key_hash() != Hash::Xxh3 {
            return Err(format!(
                "the salt of placement \"jump\" seeds xxh3, but hash = \"{}\"; \
                 remove `salt` or `hash`",
                self.key_hash()
            ));
        }
        Ok(())
    }

    fn check_variant(&self) -> Result<(), String> {
        let Some(variant) = self.variant else {
            return Ok(());
        };
        let owner = match variant {
            Variant::BytesKeys => Scheme::Pymemcache,
            Variant::LibmemcachedLabels => Scheme::SpymemcachedKetama,
            Variant::StrippedKeys if self.scheme == Scheme::McrouterCrc32 => self.scheme,
            Variant::StrippedKeys => Scheme::McrouterCh3,
            Variant::Ketama | Variant::Twemproxy | Variant::Evcache => Scheme::MemcachedRing,
        };
        if owner == self.scheme {
            return Ok(());
        }
        Err(format!(
            "placement_variant = \"{variant}\" belongs to placement \"{owner}\", not \"{}\"; \
             remove it or change `placement`",
            self.scheme
        ))
    }
}

impl Scheme {
    /// `None` where the scheme's function is not one that `hash` can name.
    fn default_hash(self) -> Option<Hash> {
        use Scheme::*;
        match self {
            Rendezvous | Jump | MemcachedRing => Some(Hash::Xxh3),
            Ketama | SpymemcachedKetama => Some(Hash::Md5),
            Modulo | LibmemcachedConsistent => Some(Hash::OneAtATime),
            TwemproxyKetama | TwemproxyModula => Some(Hash::Fnv1a64),
            Gomemcache | Dalli | PhpMemcache => Some(Hash::Crc32a),
            PythonMemcached => Some(Hash::Crc),
            SpymemcachedModula | McrouterCh3 | McrouterCrc32 | Pymemcache => None,
        }
    }
}
