//! Turns a twemproxy configuration into one of ours that places every key on the same server.
//!
//! A pool whose placement cannot be matched is left out. Whatever is left out or behaves
//! differently gets a note.

use serde_norway::{Mapping, Value};

use crate::net::Address;

const HASHES: [&str; 7] =
    ["fnv1a_64", "fnv1a_32", "md5", "one_at_a_time", "murmur", "crc32", "crc32a"];

#[derive(Debug)]
pub struct Imported {
    pub toml: String,
    /// Also written as comments at the top of `toml`.
    pub notes: Vec<String>,
}

struct Pool {
    toml: String,
    notes: Vec<String>,
    max_clients: Option<u32>,
}

pub fn twemproxy(yaml: &str) -> Result<Imported, String> {
    let document: Mapping = serde_norway::from_str(yaml.trim_start_matches('\u{FEFF}'))
        .map_err(|error| format!("this is not a twemproxy configuration: {error}"))?;
    let (mut pools, mut notes) = (Vec::new(), Vec::new());
    for (name, settings) in document {
        let name = scalar(&name).ok_or("every top-level key must be the name of a pool")?;
        match pool(&name, settings) {
            Ok(pool) => {
                notes.extend(pool.notes.iter().map(|note| format!("pool {name:?}: {note}")));
                pools.push(pool);
            }
            Err(cause) => notes.push(format!("pool {name:?} is left out: {cause}")),
        }
    }
    if pools.is_empty() {
        notes.insert(0, "there is no memcached pool that can be imported".into());
        return Err(notes.join("\n"));
    }
    let limits = limits(&pools, &mut notes);
    let mut toml = String::from("# Imported from twemproxy.\n");
    // Notes hold the user's text only in `{:?}` form, which escapes line ends.
    toml.extend(notes.iter().map(|note| format!("# Note: {note}\n")));
    toml.extend(pools.into_iter().map(|pool| pool.toml).chain(limits));
    Ok(Imported { toml, notes })
}

/// Our limit on clients covers the process, so it exists only if every pool had one.
fn limits(pools: &[Pool], notes: &mut Vec<String>) -> Option<String> {
    let total: Option<u64> = pools.iter().map(|pool| pool.max_clients.map(u64::from)).sum();
    if pools.len() > 1 && pools.iter().any(|pool| pool.max_clients.is_some()) {
        let outcome = match total {
            Some(_) => "is the sum over all pools",
            None => "is left out, since only some pools set it",
        };
        notes.push(format!("client_connections {outcome}: max_connections covers all listeners"));
    }
    total.map(|total| format!("\n[limits]\nmax_connections = {total}\n"))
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

    /// Zero counts as unset.
    fn number(&mut self, key: &str) -> Result<Option<u32>, String> {
        let text = self.text(key)?.unwrap_or("0".into());
        let number =
            text.parse().map_err(|_| format!("{key} is {text:?}; write a whole number"))?;
        Ok((number > 0).then_some(number))
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(flag.to_string()),
        _ => None,
    }
}

fn pool(name: &str, settings: Value) -> Result<Pool, String> {
    let Value::Mapping(settings) = settings else {
        return Err("it has no settings such as `listen` and `servers`".into());
    };
    let (mut settings, mut notes) = (Settings(settings), Vec::new());
    if settings.flag("redis")? {
        return Err("it is a Redis pool, and shuntly speaks only memcached's protocols".into());
    }
    let listen = listener(&settings.text("listen")?.ok_or("it has no `listen`")?)?;
    let placement = placement(&mut settings)?;
    let tuning = tuning(&mut settings, &mut notes)?;
    let servers = servers(&mut settings)?;
    let max_clients = settings.number("client_connections")?;
    for key in settings.0.keys() {
        let key = scalar(key).unwrap_or_default();
        notes.push(format!("{key:?} is left out: {}", why_left_out(&key)));
    }
    let (key, name) = (table_key(name)?, quote(name));
    let toml = format!(
        "\n[[listen]]\n{listen}name = {name}\npool = {name}\n\
         \n[pools.{key}]\n{placement}{tuning}servers = [\n{servers}]\n"
    );
    Ok(Pool { toml, notes, max_clients })
}

fn why_left_out(key: &str) -> &'static str {
    match key {
        "backlog" => "shuntly sets the listen backlog itself",
        "preconnect" => "shuntly decides itself when to connect to a server",
        "tcpkeepalive" | "reuseport" => "shuntly sets socket options itself",
        "redis_auth" | "redis_db" => "it applies only to Redis",
        _ => "shuntly knows no such twemproxy setting",
    }
}

/// `host:port`, or `/path` with an optional octal mode.
fn listener(text: &str) -> Result<String, String> {
    let (place, mode) = match text.rsplit_once(' ') {
        Some((path, mode)) if text.starts_with('/') => (path, Some(mode)),
        _ => (text, None),
    };
    let invalid = || format!("listen is {text:?}; write `host:port` or `/path [mode]`");
    let mut toml = format!("address = {}\n", quote(&address(place).ok_or_else(invalid)?));
    match mode.map(|mode| u32::from_str_radix(mode, 8)) {
        // twemproxy takes a mode of zero to mean none.
        None | Some(Ok(0)) => {}
        Some(Ok(mode @ ..=0o777)) => toml += &format!("mode = \"{mode:04o}\"\n"),
        Some(_) => return Err(invalid()),
    }
    Ok(toml)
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
        return Err(format!("hash {hash:?} has no equivalent; only {} do", HASHES.join(", ")));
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
    let mut toml = String::new();
    match settings.number("timeout")? {
        Some(millis) => toml += &format!("timeout = \"{millis}ms\"\n"),
        None => notes.push(
            "without a timeout twemproxy waits forever; shuntly's default timeout applies".into(),
        ),
    }
    if let Some(count) = settings.number("server_connections")? {
        toml += &format!("connections = {count}\n");
    }
    if let Some(millis) = settings.number("server_retry_timeout")? {
        toml += &format!("probe_interval = \"{millis}ms\"\n");
    }
    if let Some(count) = settings.number("server_failure_limit")? {
        toml += &format!("max_failures = {count}\n");
    }
    if settings.flag("auto_eject_hosts")? {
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

fn table_key(name: &str) -> Result<String, String> {
    if name.is_empty() || name.contains("${") {
        return Err("its name is empty or reads as a variable; rename it".into());
    }
    let bare = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    Ok(if bare { name.into() } else { quote(name) })
}

/// A one-line TOML string in which no variable expands.
fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_control() => format!("\\u{:04X}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.replace("${", "$${").chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn import(yaml: &str) -> (toml::Table, String) {
        let imported = twemproxy(yaml).unwrap();
        (imported.toml.parse().unwrap(), imported.notes.join("\n"))
    }

    #[test]
    fn a_usual_pool_is_carried_over() {
        let yaml = "\u{FEFF}gamma:
  listen: 127.0.0.1:22123
  hash: md5
  hash_tag: \"{}\"
  distribution: modula
  timeout: 400
  backlog: 1024
  auto_eject_hosts: true
  server_retry_timeout: 2000
  server_failure_limit: 3
  server_connections: 2
  client_connections: 500
  servers:
   - 127.0.0.1:11212:1
   - cache:11211:2 b
";
        let expected = toml::toml! {
            listen = [{ address = "127.0.0.1:22123", name = "gamma", pool = "gamma" }]
            limits = { max_connections = 500 }
            [pools.gamma]
            placement = "twemproxy-modula"
            hash = "md5"
            hash_tag = "{}"
            timeout = "400ms"
            connections = 2
            probe_interval = "2000ms"
            max_failures = 3
            servers = [
                { address = "127.0.0.1:11212", weight = 1 },
                { address = "cache:11211", name = "b", weight = 2 },
            ]
        };
        let (config, notes) = import(&yaml.replace('\n', "\r\n"));
        assert_eq!(config, expected);
        assert!(notes.contains("backlog") && notes.contains("auto_eject_hosts"), "{notes}");
    }

    #[test]
    fn sockets_and_ipv6_keep_their_labels() {
        let (config, _) =
            import("a: {listen: /tmp/a 666, servers: ['/run/m:1', '::1:11211:1', '::1:07:1']}");
        assert_eq!(config["listen"][0]["mode"].as_str(), Some("0666"));
        let expected = toml::toml! {
            servers = [
                { address = "unix:/run/m", weight = 1 },
                { address = "[::1]:11211", weight = 1 },
                { address = "[::1]:7", name = "::1:07", weight = 1 },
            ]
        };
        assert_eq!(config["pools"]["a"]["servers"], expected["servers"]);
    }

    #[test]
    fn a_pool_that_cannot_be_matched_is_left_out_by_name() {
        for (setting, expected) in [
            ("redis: true", "Redis"),
            ("distribution: random", "random"),
            ("hash: hsieh", "hsieh"),
            ("hash_tag: {}", "quote it"),
            ("timeout: soon", "soon"),
        ] {
            let bad = format!("bad: {{listen: 'a:1', servers: ['b:1:1'], {setting}}}\n");
            assert!(twemproxy(&bad).unwrap_err().contains(expected));
            let (config, notes) = import(&(bad + "good: {listen: 'a:2', servers: ['b:1:1']}"));
            assert!(notes.contains("\"bad\" is left out") && notes.contains(expected), "{notes}");
            assert!(config["pools"].get("bad").is_none() && config["pools"].get("good").is_some());
        }
        for yaml in ["", "[", "- a", "a: 1", "a: {listen: 'a:1', servers: ['b:1']}"] {
            assert!(twemproxy(yaml).is_err(), "{yaml}");
        }
    }

    #[test]
    fn user_text_stays_inside_strings_and_comments() {
        let yaml = r#""a\"]\nx=1": {listen: "a:1", "k\ny=1\x7f": 1, servers: ["b:1:1 ${N}\\\""]}"#;
        let (config, _) = import(yaml);
        assert_eq!(config.keys().collect::<Vec<_>>(), ["listen", "pools"]);
        assert_eq!(config["pools"]["a\"]\nx=1"]["servers"][0]["name"].as_str(), Some("$${N}\\\""));
    }
}
