//! mcrouter's pools, their servers' addresses, and the hash functions that spread keys over them.

use super::json::{Json, Note, Object, quoted};
use crate::net::Address;

/// Bounds `inherit`, and ends a cycle of it.
const MOST_ANCESTORS: usize = 16;

const TLS: &str = "shuntly always verifies a server's certificate, by the system's authorities and \
    the host in its address; put --pem-ca-path, --pem-cert-path and --pem-key-path into tls.ca, \
    tls.cert and tls.key, and any other name into tls.name";

pub struct Pool {
    pub name: String,
    /// Those given by address, with whether each takes TLS.
    pub servers: Vec<(Address, bool)>,
    pub timeout_millis: Option<i64>,
    pub keeps_prefix: bool,
    pub notes: Vec<Note>,
}

/// A pool's own settings, then those that it inherits.
pub struct Settings<'a>(Vec<Object<'a>>);

/// How keys are spread over a list. The default is `Ch3`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Hashing {
    pub is_crc32: bool,
    pub salt: Option<String>,
    /// As they are to be written; none if all are 1.
    pub weights: Vec<String>,
}

impl<'a> Settings<'a> {
    pub fn new(
        json: &Json<'a>,
        mut find: impl FnMut(&Json<'a>) -> Result<Json<'a>, String>,
    ) -> Result<Self, String> {
        let (mut chain, mut next) = (Vec::new(), Some(json.clone()));
        while let Some(pool) = next {
            if chain.len() > MOST_ANCESTORS {
                return Err(json.error(format!(
                    "inherits from itself, or through over {MOST_ANCESTORS} pools"
                )));
            }
            let mut object = pool.object()?;
            next = object.get("inherit").map(|parent| find(&parent)).transpose()?;
            chain.push(object);
        }
        Ok(Self(chain))
    }

    pub fn get(&mut self, key: &'static str) -> Option<Json<'a>> {
        self.0.iter_mut().fold(None, |found, object| found.or(object.get(key)))
    }

    /// A setting that may be given once for all servers, or for near and far ones.
    fn everywhere(
        &mut self,
        near: &'static str,
        far: &'static str,
    ) -> Result<Option<Json<'a>>, String> {
        match (self.get(near), self.get(far)) {
            (Some(near), Some(far)) if near.value == far.value => Ok(Some(near)),
            (Some(one), _) | (_, Some(one)) => Err(one.error(
                "cannot be carried over, since it depends on where mcrouter runs; put it in each server's address",
            )),
            (None, None) => Ok(None),
        }
    }

    /// `servers` are the entries of that list which are addresses.
    pub fn into_pool(mut self, name: &str, servers: &[Json<'a>]) -> Result<Pool, String> {
        for object in &mut self.0 {
            object.refuse(&["additional_fanout", "enable_compression"])?;
        }
        self.get("name");
        if let Some(protocol) = self.get("protocol") {
            check_protocol(&protocol.text()?.to_lowercase()).map_err(|it| protocol.error(it))?;
        }
        let mechanism = |json: Json<'_>| is_tls(json.text()?).map_err(|it| json.error(it));
        let forced = self
            .everywhere("security_mech_within_dc", "security_mech_cross_dc")?
            .map(mechanism)
            .transpose()?;
        let use_ssl = self.get("use_ssl").map(|it| it.flag()).transpose()?;
        let usual = self.get("security_mech").map(mechanism).transpose()?.or(use_ssl);
        let port = self.everywhere("port_override_within_dc", "port_override_cross_dc")?;
        let port = port.or(self.get("port_override")).map(|it| it.whole(1, 65_535)).transpose()?;
        let server = |json: &Json<'_>| {
            let (address, own) = address(json.text()?, port).map_err(|it| json.error(it))?;
            Ok((address, forced.or(own).or(usual).unwrap_or(false)))
        };
        let servers = servers.iter().map(server).collect::<Result<Vec<_>, String>>()?;
        let timeout_millis =
            self.get("server_timeout").map(|it| it.whole(1, 1_000_000)).transpose()?;
        let keeps_prefix = self.get("keep_routing_prefix").map(|it| it.flag()).transpose()?;
        let tls = servers.iter().any(|it| it.1).then(|| self.0[0].json.note(TLS));
        let notes = tls.into_iter().chain(self.0.into_iter().flat_map(Object::rest)).collect();
        Ok(Pool {
            name: name.into(),
            servers,
            timeout_millis,
            keeps_prefix: keeps_prefix == Some(true),
            notes,
        })
    }
}

fn check_protocol(name: &str) -> Result<(), String> {
    match name {
        "ascii" => Ok(()),
        _ => Err(format!(
            "protocol {} cannot be carried over; only ascii, which memcached speaks",
            quoted(name)
        )),
    }
}

fn is_tls(mechanism: &str) -> Result<bool, String> {
    match mechanism {
        "plain" => Ok(false),
        "ssl" | "fizz" | "ktls12" => Ok(true),
        _ => Err(format!(
            "security {} cannot be carried over; only plain and TLS",
            quoted(mechanism)
        )),
    }
}

/// Reads `host:port:protocol:security:compression`, of which the last three are optional.
fn address(text: &str, port: Option<i64>) -> Result<(Address, Option<bool>), String> {
    let invalid = || {
        format!(
            "{} is not an address such as \"host:11211\" or \"host:11211:ascii:ssl\"",
            quoted(text)
        )
    };
    let (start, end) = match text.strip_prefix("unix:") {
        Some(_) => ("unix:".len(), None),
        None => (0, text.find(']').filter(|_| text.starts_with('[')).map(|at| at + 1)),
    };
    let end = end.or_else(|| Some(start + text[start..].find(':')?)).unwrap_or(text.len());
    let (host, mut parts) = (&text[..end], text[end..].split(':'));
    if parts.next() != Some("") {
        return Err(invalid());
    }
    let plain = match start {
        0 => {
            let own = parts.next().unwrap_or_default();
            format!("{host}:{}", port.map_or(own.into(), |port| port.to_string()))
        }
        _ => host.into(),
    };
    let address =
        plain.parse().ok().filter(|it| matches!(it, Address::Tcp(_, 1..) | Address::Unix(_)));
    let address = address.ok_or_else(invalid)?;
    let [protocol, security, compression, extra] =
        [(); 4].map(|()| parts.next().filter(|it| !it.is_empty()));
    protocol.map(check_protocol).transpose()?;
    match (compression, extra) {
        (None | Some("notcompressed"), None) => Ok((address, security.map(is_tls).transpose()?)),
        (Some("compressed"), None) => Err("compression cannot be carried over".into()),
        _ => Err(invalid()),
    }
}

impl Hashing {
    /// `function` and `weights` are the ones in force, which a route may have from its pool.
    pub fn new(
        function: Option<&Json<'_>>,
        salt: Option<&str>,
        weights: Option<&Json<'_>>,
        count: usize,
    ) -> Result<Self, String> {
        let salt = salt.filter(|it| !it.is_empty()).map(String::from);
        let (name, function) = match function {
            Some(function) => (function.text()?, function),
            None => match weights {
                Some(weights) => ("WeightedCh3", weights),
                None => return Ok(Self { salt, ..Self::default() }),
            },
        };
        let weights = match (name, weights) {
            ("Ch3" | "Crc32", _) => Vec::new(),
            ("WeightedCh3", Some(weights)) => {
                // mcrouter makes up for a short list with halves.
                let given =
                    weights.items()?.map(|it| it.fraction()).chain(std::iter::repeat(Ok(0.5)));
                given.take(count).collect::<Result<_, _>>()?
            }
            ("WeightedCh3", None) => return Err(function.error("WeightedCh3 needs \"weights\"")),
            _ => {
                let known = "only Ch3, WeightedCh3 and Crc32";
                return Err(function.error(format!(
                    "hash function {} cannot be carried over; {known}",
                    quoted(name)
                )));
            }
        };
        let is_weighted = weights.iter().any(|&weight| weight != 1.0);
        if is_weighted && weights.iter().all(|&weight| weight == 0.0) {
            return Err(function.error("every weight is 0"));
        }
        let weights = weights.iter().filter(|_| is_weighted).map(|it| format!("{it:?}")).collect();
        Ok(Self { is_crc32: name == "Crc32", salt, weights })
    }

    /// The options of a pool or of `route.hash`, but for the weights.
    pub fn options(&self, is_stripped: bool) -> Vec<(&'static str, &str)> {
        let placement =
            ("placement", if self.is_crc32 { "mcrouter-crc32" } else { "mcrouter-ch3" });
        let variant = is_stripped.then_some(("placement_variant", "stripped-keys"));
        [Some(placement), variant, self.salt.as_deref().map(|it| ("salt", it))]
            .into_iter()
            .flatten()
            .collect()
    }
}
