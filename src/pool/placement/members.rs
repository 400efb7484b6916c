//! Turns a pool's members into the labels and weights that a scheme places by.
//!
//! A `Roster` is never empty, its indexes fit a `u16`, and its weights suit the scheme, so the
//! layouts built from it need no checks of their own.

use std::collections::HashMap;

use super::{Options, Scheme, Variant};

const MAX_MEMBERS: usize = 4096;
const MAX_LABEL_BYTES: usize = 512;
/// The programs that we match add weights up in 32 bits.
const MAX_TOTAL_WEIGHT: f64 = u32::MAX as f64;

#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    /// `host:port`, `[v6]:port` or `unix:/path`.
    pub address: &'a str,
    /// Replaces the label that the scheme would derive from the address.
    pub name: Option<&'a str>,
    pub weight: Option<f64>,
}

/// Labels and weights, in the order of the members.
pub struct Roster {
    pub labels: Vec<String>,
    /// All 1 if the scheme has no weights.
    pub weights: Vec<f64>,
}

/// The weights that a scheme can honour.
#[derive(Clone, Copy, PartialEq)]
pub enum Weights {
    Ignored,
    Whole,
    UpToOne,
    Any,
}

/// How a scheme spells a member that has no name.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    /// Only the position in the list matters, so a member may be listed twice.
    Unused,
    Address,
    HostAndPort,
    /// `host/host:port`.
    HostTwice,
    WithoutDefaultPort,
    /// The same, but a socket's path is followed by a colon, as if a port were to come.
    Twemproxy,
}

impl Roster {
    pub fn new(options: &Options, members: &[Member]) -> Result<Roster, String> {
        if !(1..=MAX_MEMBERS).contains(&members.len()) {
            return Err(format!("servers has {} entries; list 1 to {MAX_MEMBERS}", members.len()));
        }
        Ok(Roster { labels: labels(options, members)?, weights: weights(options.scheme, members)? })
    }

    pub fn is_weighted(&self) -> bool {
        self.weights.iter().any(|&weight| weight != 1.0)
    }

    pub fn total_weight(&self) -> f64 {
        self.weights.iter().sum()
    }

    pub fn listed(&self) -> Vec<u16> {
        (0..self.labels.len() as u16).collect()
    }

    /// twemproxy's order: shorter labels first, then bytewise.
    pub fn by_label(&self) -> Vec<u16> {
        let mut order = self.listed();
        order.sort_by_key(|&member| {
            let label = &self.labels[usize::from(member)];
            (label.len(), label)
        });
        order
    }
}

fn labels(options: &Options, members: &[Member]) -> Result<Vec<String>, String> {
    let form = Label::of(options);
    let labels: Vec<String> = members.iter().map(|member| form.spell(member)).collect();
    if form == Label::Unused {
        return Ok(labels);
    }
    let mut seen = HashMap::new();
    for (label, Member { address, .. }) in labels.iter().zip(members) {
        if !(1..=MAX_LABEL_BYTES).contains(&label.len()) {
            return Err(format!(
                "server {address} has a name of {} bytes; give it a `name` of 1 to \
                 {MAX_LABEL_BYTES}",
                label.len()
            ));
        }
        if let Some(other) = seen.insert(label, address) {
            return Err(format!(
                "servers {other} and {address} are both placed as \"{label}\"; \
                 remove one or give it another `name`"
            ));
        }
    }
    Ok(labels)
}

fn weights(scheme: Scheme, members: &[Member]) -> Result<Vec<f64>, String> {
    let kind = Weights::of(scheme);
    let weights = members
        .iter()
        .map(|member| {
            let weight = member.weight.unwrap_or(1.0);
            kind.accept(weight).map_err(|range| {
                format!(
                    "server {} has weight = {weight:?}, which placement \"{scheme}\" cannot \
                     honour; use {range}",
                    member.address
                )
            })
        })
        .collect::<Result<Vec<f64>, String>>()?;
    let total: f64 = weights.iter().sum();
    if total == 0.0 {
        return Err("every server has weight = 0; give at least one a weight above 0".into());
    }
    if total > MAX_TOTAL_WEIGHT {
        return Err(format!(
            "the servers' weights add up to more than {MAX_TOTAL_WEIGHT}; scale them down"
        ));
    }
    Ok(weights)
}

impl Weights {
    pub fn of(scheme: Scheme) -> Weights {
        use Scheme::*;
        match scheme {
            Rendezvous => Weights::Any,
            McrouterCh3 => Weights::UpToOne,
            Ketama | LibmemcachedConsistent | TwemproxyKetama | TwemproxyModula => Weights::Whole,
            SpymemcachedKetama | PythonMemcached | Dalli | PhpMemcache => Weights::Whole,
            Modulo | Jump | SpymemcachedModula | McrouterCrc32 => Weights::Ignored,
            Pymemcache | Gomemcache | MemcachedRing => Weights::Ignored,
        }
    }

    /// The weight to place by, or the range that `weight` should have been in.
    fn accept(self, weight: f64) -> Result<f64, &'static str> {
        match self {
            Weights::Whole if weight < 1.0 || weight.fract() != 0.0 => {
                Err("a whole number, 1 or more")
            }
            Weights::UpToOne if !(0.0..=1.0).contains(&weight) => Err("a number from 0 to 1"),
            _ if !weight.is_finite() || weight < 0.0 => Err("a finite number, 0 or more"),
            Weights::Ignored => Ok(1.0),
            // Negative zero would sort apart from zero.
            _ => Ok(weight.abs()),
        }
    }
}

impl Label {
    fn of(options: &Options) -> Label {
        use Scheme::*;
        match options.scheme {
            Rendezvous => Label::Address,
            SpymemcachedKetama if options.variant == Some(Variant::LibmemcachedLabels) => {
                Label::WithoutDefaultPort
            }
            MemcachedRing => match options.variant {
                Some(Variant::Twemproxy) => Label::WithoutDefaultPort,
                Some(Variant::Evcache) => Label::HostTwice,
                _ => Label::HostAndPort,
            },
            Ketama | LibmemcachedConsistent => Label::WithoutDefaultPort,
            TwemproxyKetama | TwemproxyModula => Label::Twemproxy,
            SpymemcachedKetama | Pymemcache | Dalli | PhpMemcache => Label::HostAndPort,
            Modulo | Jump | SpymemcachedModula | McrouterCh3 | McrouterCrc32 => Label::Unused,
            PythonMemcached | Gomemcache => Label::Unused,
        }
    }

    fn spell(self, member: &Member) -> String {
        let address = member.address;
        if member.name.is_some() || matches!(self, Label::Unused | Label::Address) {
            return member.name.unwrap_or(address).to_owned();
        }
        let path = address.strip_prefix("unix:").unwrap_or(address);
        match host_and_port(address) {
            Some((host, port)) if self == Label::HostTwice => format!("{host}/{host}:{port}"),
            Some((host, "11211")) if self != Label::HostAndPort => host.to_owned(),
            Some((host, port)) => format!("{host}:{port}"),
            None if self == Label::Twemproxy => format!("{path}:"),
            None => path.to_owned(),
        }
    }
}

/// The host without its IPv6 brackets, and the port. `None` for a Unix socket.
pub fn host_and_port(address: &str) -> Option<(&str, &str)> {
    if address.starts_with("unix:") {
        return None;
    }
    let (host, port) = address.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']), port))
}
