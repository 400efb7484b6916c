//! Turns a twemproxy configuration into one of ours that places every key on the same server.
//!
//! A pool whose placement cannot be matched, or that `shuntly check` would refuse, is left out.
//! Whatever is left out or behaves differently gets a note.

mod pool;

use serde_norway::Mapping;

use self::pool::{Pool, scalar};
use super::LIMITS;
use crate::config::Config;
use crate::generation::Generation;

/// How every import differs from its original.
const DIFFERENCES: [&str; 7] = [
    "twemproxy passes values of any size; raise limits.max_value if the servers take more than 64MiB",
    "twemproxy queues without bound; here clients, lines and queues have limits, which \
     limits.max_connections, limits.max_line and each pool's max_requests and max_bytes raise",
    "flush_all is refused with an error, where twemproxy hangs up; gat, stats, and meta and binary \
     commands are served",
    "a get of several keys returns the hits of the servers that answered, where twemproxy fails all of it",
    "a server that refuses connections, or fails max_failures times in a row, is not asked until it \
     passes a probe; the keys whose writes it missed are then deleted from it",
    "twemproxy has one thread; shuntly has one for each CPU unless `threads` is set, and each has its \
     own connections to every server",
    "twemproxy's stats port is replaced by HTTP on `admin`, which is 127.0.0.1:9150 unless set",
];

#[derive(Debug)]
pub struct Imported {
    pub toml: String,
    /// Also written as comments at the top of `toml`.
    pub notes: Vec<String>,
}

pub fn import(yaml: &str) -> Result<Imported, String> {
    let document: Mapping = serde_norway::from_str(yaml.trim_start_matches('\u{FEFF}'))
        .map_err(|error| format!("this is not a twemproxy configuration: {error}"))?;
    let (mut pools, mut notes) = (Vec::<Pool>::new(), Vec::new());
    for (name, settings) in document {
        let name = scalar(&name).ok_or("every top-level key must be the name of a pool")?;
        let vet = |pool: Pool| match pools.iter().any(|other| other.address == pool.address) {
            true => Err("an earlier pool listens on the same address".into()),
            false => check(&pool.toml).map(|()| pool),
        };
        match pool::convert(&name, settings).and_then(vet) {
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
    notes.extend(DIFFERENCES.map(String::from));
    let mut toml = String::from("# Imported from twemproxy.\n");
    // Notes hold the user's text only in `{:?}` form, which escapes line ends.
    toml.extend(notes.iter().map(|note| format!("# Note: {note}\n")));
    toml.extend(pools.into_iter().map(|pool| pool.toml).chain([LIMITS.into()]));
    check(&toml)?;
    Ok(Imported { toml, notes })
}

/// What `shuntly check` does.
fn check(toml: &str) -> Result<(), String> {
    let built = Config::from_text(toml).and_then(|config| Generation::offline(config.into()));
    built.map(drop).map_err(|cause| format!("shuntly would refuse it: {cause:?}"))
}

#[cfg(test)]
mod tests {
    fn import(yaml: &str) -> (toml::Table, String) {
        let imported = super::import(yaml).unwrap();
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
            listen = [{ address = "127.0.0.1:22123", name = "gamma", pool = "gamma", flush_all = false }]
            limits = { max_value = "64MiB" }
            [pools.gamma]
            placement = "twemproxy-modula"
            hash = "md5"
            hash_tag = "{}"
            timeout = "400ms"
            connections = 2
            probe_interval = "100ms"
            max_failures = 3
            servers = [
                { address = "127.0.0.1:11212", weight = 1 },
                { address = "cache:11211", name = "b", weight = 2 },
            ]
        };
        let (config, notes) = import(&yaml.replace('\n', "\r\n"));
        assert_eq!(config, expected);
        for key in ["backlog", "auto_eject_hosts", "server_retry_timeout", "client_connections"] {
            assert!(notes.contains(key), "{key}: {notes}");
        }
    }

    #[test]
    fn numbers_are_brought_into_range_or_left_out_with_a_note() {
        let eject = "auto_eject_hosts: true";
        for (settings, key, expected, note) in [
            ("server_connections: 100", "connections", Some(64), "100 is lowered to 64"),
            (
                &format!("{eject}, server_failure_limit: 5000"),
                "max_failures",
                Some(1000),
                "lowered",
            ),
            (&format!("{eject}, server_failure_limit: 0"), "max_failures", Some(1), "auto_eject"),
            (eject, "max_failures", Some(2), "auto_eject"),
            ("server_failure_limit: 1", "max_failures", None, "only with auto_eject_hosts"),
            ("timeout: 0", "timeout", None, "waits forever"),
        ] {
            let (config, notes) =
                import(&format!("a: {{listen: 'a:1', servers: ['b:1:1'], {settings}}}"));
            assert_eq!(config["pools"]["a"].get(key), expected.map(toml::Value::Integer).as_ref());
            assert!(notes.contains(note), "{settings}: {notes}");
        }
    }

    #[test]
    fn a_pool_that_check_would_refuse_is_left_out() {
        let long_name = format!("'b:1:1 {}'", "n".repeat(600));
        for (port, servers, cause) in [
            (1, "'b:1:1'", "same address"),
            (2, "'b:1:1', 'b:1:2'", "both placed as"),
            (2, "'b:1:2000000000', 'c:1:2000000000', 'd:1:2000000000'", "weights add up"),
            (2, &long_name, "600 bytes"),
        ] {
            let (config, notes) = import(&format!(
                "good: {{listen: 'a:1', servers: ['b:1:1']}}\nbad: {{listen: 'a:{port}', servers: [{servers}]}}"
            ));
            assert!(notes.contains("\"bad\" is left out") && notes.contains(cause), "{notes}");
            assert!(config["pools"].get("bad").is_none());
        }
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
            ("hash: sha1", "sha1"),
            ("hash_tag: {}", "quote it"),
            ("timeout: soon", "soon"),
        ] {
            let bad = format!("bad: {{listen: 'a:1', servers: ['b:1:1'], {setting}}}\n");
            assert!(super::import(&bad).unwrap_err().contains(expected));
            let (config, notes) = import(&(bad + "good: {listen: 'a:2', servers: ['b:1:1']}"));
            assert!(notes.contains("\"bad\" is left out") && notes.contains(expected), "{notes}");
            assert!(config["pools"].get("bad").is_none() && config["pools"].get("good").is_some());
        }
        for yaml in ["", "[", "- a", "a: 1", "a: {listen: 'a:1', servers: ['b:1']}"] {
            assert!(super::import(yaml).is_err(), "{yaml}");
        }
    }

    #[test]
    fn user_text_stays_inside_strings_and_comments() {
        let yaml = r#""a\"]\nx=1": {listen: "a:1", "k\ny=1\x7f": 1, servers: ["b:1:1 ${N}\\\""]}"#;
        let (config, _) = import(yaml);
        assert_eq!(config.keys().collect::<Vec<_>>(), ["limits", "listen", "pools"]);
        assert_eq!(config["pools"]["a\"]\nx=1"]["servers"][0]["name"].as_str(), Some("$${N}\\\""));
    }
}
