//! Writes `shuntly.toml`.

use std::collections::HashSet;

use super::super::{LIMITS, quote, table_key};
use super::handles::Source;
use super::pools::Hashing;
use super::script::{Form, Route};
use super::{LUA, comment, unique};

const LONGEST_NAME: usize = 100;

/// One of our pools. mcrouter's routes say how a pool is used, so one of its pools can make several.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Pool {
    /// Indexes of mcrouter's pool, and of the servers taken from it.
    pub source: usize,
    pub servers: Vec<usize>,
    pub hashing: Hashing,
    /// Every server has every key.
    pub is_replicated: bool,
    pub min_writes: Option<usize>,
    pub repair: bool,
}

/// Each pool has the name that it had, with its use added where that is needed to tell them apart.
pub fn names(source: &Source, pools: &[Pool]) -> Vec<String> {
    let mut uses = vec![0; source.pools.len()];
    pools.iter().for_each(|pool| uses[pool.source] += 1);
    let mut taken = HashSet::new();
    let name = |pool: &Pool| {
        let origin = &source.pools[pool.source];
        // These could not be told from a variable, or would break a line of a log.
        let name = origin.name.replace("${", "_").replace(char::is_control, "_");
        let name = if name.is_empty() {
            "pool".into()
        } else {
            String::from_iter(name.chars().take(LONGEST_NAME))
        };
        match pool.servers[..] {
            [only] if origin.servers.len() > 1 => format!("{name}_{}", only + 1),
            _ if pool.is_replicated && uses[pool.source] > 1 => format!("{name}_replicated"),
            _ => name,
        }
    };
    pools.iter().map(|pool| unique(name(pool), &mut taken)).collect()
}

pub fn write(
    source: &Source,
    pools: &[Pool],
    names: &[String],
    routes: &[Route],
    general: &[String],
) -> String {
    let mut toml = String::from("# Imported from mcrouter.\n");
    toml.extend(general.iter().map(|note| comment("#", note)));
    toml += &format!(
        "\nroutes = \"{LUA}\"\n\n[[listen]]\naddress = \"127.0.0.1:11211\"\nflush_all = false\n"
    );
    let mut explained = HashSet::new();
    for route in routes {
        let Form::Pool(index) = route.form else { continue };
        let pool = &pools[index];
        let own =
            if explained.insert(pool.source) { &source.pools[pool.source].notes[..] } else { &[] };
        toml.push('\n');
        toml.extend(own.iter().chain(&route.notes).map(|note| comment("#", &note.to_string())));
        toml += &format!("[pools.{}]\n{}", table_key(&names[index]), table(source, pool));
    }
    if pools.is_empty() {
        toml += "\n# No route leads to a server, but a config needs a pool.\n[pools.unused]\nembedded = {}\n";
    }
    toml + LIMITS
}

fn table(source: &Source, pool: &Pool) -> String {
    let origin = &source.pools[pool.source];
    let has_tls = pool.servers.iter().any(|&index| origin.servers[index].1);
    let server = |(at, &index): (usize, &usize)| {
        let (address, tls) = &origin.servers[index];
        let address = quote(&address.to_string());
        let weight = pool.hashing.weights.get(at).map(|weight| format!(", weight = {weight}"));
        match weight.unwrap_or_default() + if has_tls && !tls { ", tls = false" } else { "" } {
            options if options.is_empty() => address,
            options => format!("{{ address = {address}{options} }}"),
        }
    };
    let servers = Vec::from_iter(pool.servers.iter().enumerate().map(server));
    let mut lines = vec![format!("servers = [{}]", servers.join(", "))];
    if lines[0].len() > 100 {
        lines[0] = format!("servers = [\n  {},\n]", servers.join(",\n  "));
    }
    if servers.len() > 1 {
        let options = pool
            .hashing
            .options(source.uses_prefixes() && !origin.keeps_prefix && !pool.is_replicated);
        lines.extend(options.into_iter().map(|(key, value)| format!("{key} = {}", quote(value))));
    }
    lines.extend(pool.is_replicated.then(|| format!("replicas = {}", servers.len())));
    lines.extend(pool.min_writes.map(|count| format!("min_writes = {count}")));
    lines.extend(pool.repair.then(|| "repair = true".into()));
    lines.extend(origin.timeout_millis.map(|millis| format!("timeout = \"{millis}ms\"")));
    lines.extend(has_tls.then(|| "tls = {}".into()));
    lines.join("\n") + "\n"
}
