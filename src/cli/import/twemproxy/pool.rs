//! One twemproxy pool, as a listener and a pool of ours.

use serde_norway::{Mapping, Value};

use super::super::{quote, table_key};
use crate::net::Address;

const HASHES: [&str; 12] = [
    "fnv1a_64",
    "fnv1a_32",
    "fnv1_64",
    "fnv1_32",
    "md5",
    "one_at_a_time",
    "murmur",
    "crc16",
    "crc32",
    "crc32a",
    "hsieh",
    "jenkins",
];

/// twemproxy tries a server again at every request, so the probes, which slow to eight times
/// this, have to be frequent.
const PROBE_INTERVAL: &str = "100ms";
const MOST_CONNECTIONS: u32 = 64;
const MOST_FAILURES: u32 = 1000;

pub struct Pool {
    /// Of its listener.
    pub address: String,
    pub toml: String,
    pub notes: Vec<String>,
}

/// A pool's settings. Reading one removes it, so what remains was not carried over.
struct Settings(Mapping);

impl Settings {
    fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        let read = |value| scalar(&value).ok_or(format!("{key} must be one value; quote it"));
        self.0.shift_remove(key).map(read).transpose()
    }

    fn flag(&mut self, key: &str) -> Result<bool, String> {
        let text = self.text(key)?.unwrap_or("false".into());
        text.parse().map_err(|_| format!("{key} is {text:?}; write true or false"))
    }

    fn number(&mut self, key: &str) -> Result<Option<u32>, String> {
        let parse = |text: String| {
            text.parse().map_err(|_| format!("{key} is {text:?}; write a whole number"))
        };
        self.text(key)?.map(parse).transpose()
    }

    /// A number from 1 to `most`.
    fn count(
        &mut self,
        key: &str,
        most: u32,
        notes: &mut Vec<String>,
    ) -> Result<Option<u32>, String> {
        let number = self.number(key)?;
        if let Some(number) = number.filter(|&number| number > most) {
            notes
                .push(format!("{key} {number} is lowered to {most}, the most that shuntly allows"));
        }
        Ok(number.map(|number| number.clamp(1, most)))
    }
}

pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(flag.to_string()),
        _ => None,
    }
}

pub fn convert(name: &str, settings: Value) -> Result<Pool, String> {
    let Value::Mapping(settings) = settings else {
        return Err("it has no settings such as `listen` and `servers`".into());
    };
    let (mut settings, mut notes) = (Settings(settings), Vec::new());
    if settings.flag("redis")? {
        return Err("it is a Redis pool, and shuntly speaks only memcached's protocols".into());
    }
    let (address, listen) = listener(&settings.text("listen")?.ok_or("it has no `listen`")?)?;
    let placement = placement(&mut settings)?;
    let tuning = tuning(&mut settings, &mut notes)?;
    let servers = servers(&mut settings)?;
    for key in settings.0.keys() {
        let key = scalar(key).unwrap_or_default();
        notes.push(format!("{key:?} is left out: {}", why_left_out(&key)));
    }
    if name.is_empty() || name.contains("${") {
        return Err("its name is empty or reads as a variable; rename it".into());
    }
    let (key, name) = (table_key(name), quote(name));
    let toml = format!(
        "\n[[listen]]\n{listen}name = {name}\npool = {name}\nflush_all = false\n\
         \n[pools.{key}]\n{placement}{tuning}servers = [\n{servers}]\n"
    );
    Ok(Pool { address, toml, notes })
}

fn why_left_out(key: &str) -> &'static str {
    match key {
        "backlog" => "shuntly asks for the longest that the kernel allows",
        "client_connections" => {
            "twemproxy ignores it too; limits.max_connections would enforce one"
        }
        "server_failure_limit" => "twemproxy uses it only with auto_eject_hosts",
        "server_retry_timeout" => {
            "it times only twemproxy's ejections; shuntly takes a server back once it passes a probe"
        }
        "preconnect" => "shuntly decides itself when to connect to a server",
        "tcpkeepalive" => "shuntly always has it on",
        "reuseport" => "shuntly does not share its port with another process",
        "redis_auth" | "redis_db" => "it applies only to Redis",
        _ => "shuntly knows no such twemproxy setting",
    }
}

/// The address and TOML for `host:port`, or for `/path` with an optional octal mode.
fn listener(text: &str) -> Result<(String, String), String> {
    let (place, mode) = match text.rsplit_once(' ') {
        Some((path, mode)) if text.starts_with('/') => (path, Some(mode)),
        _ => (text, None),
    };
    let invalid = || format!("listen is {text:?}; write `host:port` or `/path [mode]`");
    let address = address(place).ok_or_else(invalid)?;
    let mut toml = format!("address = {}\n", quote(&address));
    match mode.map(|mode| u32::from_str_radix(mode, 8)) {
        // twemproxy takes a mode of zero to mean none.
        None | Some(Ok(0)) => {}
        Some(Ok(mode @ ..=0o777)) => toml += &format!("mode = \"{mode:04o}\"\n"),
        Some(_) => return Err(invalid()),
    }
    Ok((address, toml))
}

/// Our spelling of an address. twemproxy writes IPv6 without brackets.
fn address(text: &str) -> Option<String> {
    if text.starts_with('/') {
        return Some(Address::Unix(text.into()).to_string());
    }
    let (host, port) = text.rsplit_once(':')?;
    let address = Address::Tcp(host.into(), port.parse().ok().filter(|&port| port != 0)?);
    let text = address.to_string();
    (text.parse() == Ok(address)).then_some(text)
}

fn placement(settings: &mut Settings) -> Result<String, String> {
    let distribution = settings.text("distribution")?.unwrap_or("ketama".into());
    if !matches!(distribution.as_str(), "ketama" | "modula") {
        return Err(format!(
            "distribution {distribution:?} has no equivalent; only ketama and modula do"
        ));
    }
    let hash = settings.text("hash")?.unwrap_or("fnv1a_64".into());
    if !HASHES.contains(&hash.as_str()) {
        return Err(format!("hash {hash:?} is not one of twemproxy's: {}", HASHES.join(", ")));
    }
    let mut toml = format!("placement = \"twemproxy-{distribution}\"\nhash = \"{hash}\"\n");
    if let Some(tag) = settings.text("hash_tag")? {
        if tag.len() != 2 || !tag.is_ascii() {
            return Err(format!("hash_tag {tag:?} is not two ASCII characters"));
        }
        toml += &format!("hash_tag = {}\n", quote(&tag));
    }
    Ok(toml)
}

fn tuning(settings: &mut Settings, notes: &mut Vec<String>) -> Result<String, String> {
    let mut toml = format!("probe_interval = \"{PROBE_INTERVAL}\"\n");
    match settings.number("timeout")?.filter(|&millis| millis > 0) {
        Some(millis) => toml += &format!("timeout = \"{millis}ms\"\n"),
        None => notes.push(
            "without a timeout twemproxy waits forever; shuntly's default timeout applies".into(),
        ),
    }
    if let Some(count) = settings.count("server_connections", MOST_CONNECTIONS, notes)? {
        toml += &format!("connections = {count}\n");
    }
    if settings.flag("auto_eject_hosts")? {
        let count = settings.count("server_failure_limit", MOST_FAILURES, notes)?.unwrap_or(2);
        toml += &format!("max_failures = {count}\n");
        notes.push(
            "auto_eject_hosts is left out: rehashing a dead server's keys brings stale values \
             back, so they fail until it returns; use route.failover for a stand-in"
                .into(),
        );
    }
    Ok(toml)
}

fn servers(settings: &mut Settings) -> Result<String, String> {
    let list = match settings.0.shift_remove("servers") {
        Some(Value::Sequence(list)) if !list.is_empty() => list,
        _ => return Err("it has no list of `servers`".into()),
    };
    let convert = |(index, value): (usize, &Value)| {
        value.as_str().and_then(server).ok_or(format!(
            "server {} is not `host:port:weight [name]` or `/path:weight [name]` \
             with a weight of 1 or more",
            index + 1
        ))
    };
    list.iter().enumerate().map(convert).collect()
}

fn server(text: &str) -> Option<String> {
    let (rest, name) =
        text.rsplit_once(' ').map_or((text, None), |(rest, name)| (rest, Some(name)));
    let (place, weight) = rest.rsplit_once(':')?;
    let weight = weight.parse::<u32>().ok().filter(|&weight| weight > 0)?;
    let address = address(place)?;
    // twemproxy hashes a port as it is written, so only a name can keep one such as `011212`.
    let is_respelled = place.rsplit(':').next() != address.rsplit(':').next();
    let name = name.or((is_respelled && !address.ends_with(":11211")).then_some(place));
    let name = name.map(|name| format!(", name = {}", quote(name))).unwrap_or_default();
    Some(format!("  {{ address = {}{name}, weight = {weight} }},\n", quote(&address)))
}
