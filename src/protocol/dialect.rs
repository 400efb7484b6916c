//! What one server takes. Many hang up on anything else, which would fail every request on the
//! connection, so the rest is never sent.

use super::{Command, Request, Verb};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dialect {
    pub meta: bool,
    /// `md` heeds the token of `C`.
    pub delete_compares: bool,
    pub gat: bool,
    /// A key may hold a control character.
    pub control_keys: bool,
    /// Gets may share a line: one key's failure does not fail the others.
    pub merged_gets: bool,
    /// It answers `version` itself, after every earlier reply.
    pub version: bool,
    /// It has twemproxy's grammar: no `flush_all`, no negative expiry, and no `delete KEY 0`.
    pub is_twemproxy: bool,
}

impl Default for Dialect {
    fn default() -> Self {
        Self::WHOLE
    }
}

impl Dialect {
    const WHOLE: Self = Self {
        meta: true,
        delete_compares: true,
        gat: true,
        control_keys: true,
        merged_gets: true,
        version: true,
        is_twemproxy: false,
    };

    /// Of a server that gave these answers to `version` and `mn`, unless they leave it open.
    pub fn of_answers(version: &str, noop: &str) -> Option<Self> {
        let numbers = version.strip_prefix("VERSION ")?.split(['.', '-', ' ']);
        let release = Vec::from_iter(numbers.map_while(|number| number.parse::<u32>().ok()));
        let is_memcached = release.first() == Some(&1);
        let since = |first: [u32; 3]| !is_memcached || release[..] >= first[..];
        // The first releases with `mn` answer `EN`.
        (noop == "MN" || (is_memcached && matches!(noop, "ERROR" | "EN"))).then(|| Self {
            // Before that, `ms` had another syntax, and its value would be run as commands.
            meta: noop == "MN" && since([1, 6, 10]),
            delete_compares: since([1, 6, 13]),
            gat: since([1, 5, 3]),
            ..Self::WHOLE
        })
    }

    /// Of any other server, which is likely a proxy. `version` is empty if it gave no answer.
    pub fn without_meta(version: &str, gat: bool) -> Self {
        let is_mcrouter = version.contains("mcrouter");
        let is_twemproxy = !gat && !is_mcrouter;
        Self {
            meta: false,
            delete_compares: false,
            gat,
            control_keys: !is_mcrouter,
            merged_gets: false,
            version: version.starts_with("VERSION ") && !is_twemproxy,
            is_twemproxy,
        }
    }

    #[inline]
    pub fn takes(&self, request: &Request) -> bool {
        *self == Self::WHOLE || self.takes_after_all(request)
    }

    #[inline(never)]
    fn takes_after_all(&self, request: &Request) -> bool {
        let Request { key, meta, command, .. } = request;
        if meta.verb.is_some() || !key.is_text() {
            let compares = meta.verb == Some(Verb::Delete) && meta.has(b'C');
            return self.meta && (self.delete_compares || !compares);
        }
        (self.gat || !matches!(command, Command::Gat | Command::Gats))
            && (self.control_keys || !key.iter().any(u8::is_ascii_control))
            // It could not be deleted, so it must not be stored.
            && !(self.is_twemproxy && **key == *b"noreply")
    }
}
