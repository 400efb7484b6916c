//! Turns a twemproxy configuration into one of ours that places every key on the same server.
//!
//! A pool whose placement cannot be matched is left out. Whatever is left out or behaves
//! differently gets a note.

mod pool;

use serde_norway::Mapping;

use self::pool::{Pool, scalar};

#[derive(Debug)]
pub struct Imported {
    pub toml: String,
    /// Also written as comments at the top of `toml`.
    pub notes: Vec<String>,
}

pub fn twemproxy(yaml: &str) -> Result<Imported, String> {
    let document: Mapping = serde_norway::from_str(yaml.trim_start_matches('\u{FEFF}'))
        .map_err(|error| format!("this is not a twemproxy configuration: {error}"))?;
    let (mut pools, mut notes) = (Vec::new(), Vec::new());
    for (name, settings) in document {
        let name = scalar(&name).ok_or("every top-level key must be the name of a pool")?;
        match pool::convert(&name, settings) {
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
