//! The functions of the `route` table: each checks its arguments and makes one node.

use std::rc::Rc;
use std::time::Duration;

use mlua::Value;

use super::arguments::{self, Arguments};
use super::call::Call;
use super::custom::Custom;
use super::select::Select;
use crate::clock::ceil_seconds;
use crate::logging::printable;
use crate::pool::placement::{Member, Options, Placement};
use crate::protocol::Command;
use crate::route::Node;
use crate::route::broadcast::Broadcast;
use crate::route::chunk::{self, Chunk};
use crate::route::digest::Digest;
use crate::route::failover::Failover;
use crate::route::fixed::{Miss, Reject};
use crate::route::hash::Hash;
use crate::route::lease::Lease;
use crate::route::limit::Limit;
use crate::route::namespace::Namespace;
use crate::route::near::Near;
use crate::route::prefix::Prefix;
use crate::route::replicate::{Replicate, Rules};
use crate::route::rewrite::Rewrite;
use crate::route::routing_prefix::{self, RoutingPrefix};
use crate::route::shadow::Shadow;
use crate::route::steps::Steps;
use crate::route::switch::Switch;
use crate::route::ttl::Ttl;
use crate::route::warm::Warm;
use crate::units::MIB;

type Made = Result<Rc<Node>, String>;

type Constructor = fn(&Call<'_>) -> Made;

pub const ALL: [(&str, Constructor); 22] = [
    ("routing_prefix", routing_prefix),
    ("broadcast", broadcast),
    ("prefix", prefix),
    ("command", command),
    ("listener", listener),
    ("hash", hash),
    ("failover", failover),
    ("replicate", replicate),
    ("warm", warm),
    ("shadow", shadow),
    ("ttl", ttl),
    ("rewrite", rewrite),
    ("limit", limit),
    ("miss", |call| call.builder.add(Miss)),
    ("reject", reject),
    ("select", select),
    ("custom", custom),
    ("lease", lease),
    ("near", near),
    ("namespace", namespace),
    ("chunk", chunk),
    ("digest", digest),
];

fn prefix(call: &Call<'_>) -> Made {
    let (branches, otherwise) = call.branches()?;
    let mut prefix = Prefix::new(&call.builder.worker.host().meters, branches, otherwise);
    if !call.third.is_nil() {
        let options = Arguments::new(&call.third, &["skip_routing_prefix"])?;
        let [] = options.exactly()?;
        prefix.skips_routing_prefix = options.flag("skip_routing_prefix")?;
    }
    call.builder.add(prefix)
}

fn routing_prefix(call: &Call<'_>) -> Made {
    let needs_default = "needs a `default`, as in `(map, { default = \"/east/main/\" })`";
    call.second.as_table().ok_or(needs_default)?;
    let given = Arguments::new(&call.second, &["default", "unknown_to_default", "keep"])?;
    let [] = given.exactly()?;
    let options = routing_prefix::Options {
        default: given.bytes("default")?.ok_or(needs_default)?,
        unknown_to_default: given.flag("unknown_to_default")?,
        keep: given.flag("keep")?,
    };
    let route = RoutingPrefix::new(call.map()?, options, &call.builder.spellings)?;
    call.marking_tokens().add(route)
}

fn broadcast(call: &Call<'_>) -> Made {
    let targets = call.arguments(&[])?.several()?;
    call.marking_tokens().add(Broadcast::new(targets, &call.builder.spellings))
}

fn command(call: &Call<'_>) -> Made {
    let known = [&Command::ALL.map(Command::name)[..], &["read", "write"]].concat();
    let (branches, otherwise) = call.named_branches("command or class", &known)?;
    call.marking_tokens().add(Switch::by_command(branches, otherwise))
}

fn listener(call: &Call<'_>) -> Made {
    let known = Vec::from_iter(call.builder.listeners.iter().map(|(name, _)| &**name));
    let (branches, otherwise) = call.named_branches("listener", &known)?;
    call.marking_tokens().add(Switch::by_listener(branches, otherwise))
}

fn hash(call: &Call<'_>) -> Made {
    let known = [
        "placement",
        "placement_variant",
        "hash",
        "hash_tag",
        "hash_stop",
        "hash_skip_prefix",
        "salt",
        "weights",
    ];
    let arguments = call.arguments(&known)?;
    let children = arguments.several()?;
    let options = Options {
        scheme: arguments.choice("placement")?.unwrap_or_default(),
        hash: arguments.choice("hash")?,
        hash_tag: arguments.string("hash_tag")?,
        hash_stop: arguments.string("hash_stop")?,
        hash_skip_prefix: arguments.string("hash_skip_prefix")?,
        salt: arguments.string("salt")?,
        variant: arguments.choice("placement_variant")?,
    };
    let weight = |position: usize| {
        let weight =
            |weights: Value| arguments::number(&weights.as_table()?.raw_get(position).ok()?);
        arguments
            .get("weights")
            .map(|it| weight(it).ok_or("`weights` must list a number per route"))
            .transpose()
    };
    // A pool is placed by its name, so that it keeps its keys when the list changes.
    let name = |(index, child): (usize, &Rc<Node>)| {
        let pool = call.builder.pool_of(child);
        pool.map_or_else(|| format!("#{}", index + 1), |pool| pool.name.clone())
    };
    let names = Vec::from_iter(children.iter().enumerate().map(name));
    let members = (1..).zip(&names).map(|(position, name)| {
        Ok(Member { address: name, name: Some(name), weight: weight(position)? })
    });
    let placement = Placement::new(&options, &members.collect::<Result<Vec<_>, String>>()?, 1)?;
    call.builder.add(Hash { children, scheme: options.scheme, placement })
}

fn failover(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["on_miss", "only_if_down"])?;
    let (on_miss, only_if_down) = (arguments.flag("on_miss")?, arguments.flag("only_if_down")?);
    call.marking_tokens().add(Failover::new(arguments.several()?, on_miss, only_if_down))
}

fn replicate(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["min_writes", "repair", "hedge", "spread_reads"])?;
    let copies = arguments.several()?;
    let min_writes = arguments
        .number("min_writes", 1.0, copies.len() as f64)?
        .map_or(1, |it| it.ceil() as usize);
    let hedge = arguments.measure("hedge", "s", str::parse)?.unwrap_or_default();
    let rules = Rules {
        min_writes,
        repair: arguments.flag("repair")?,
        zone: call.builder.zone.clone(),
        hedge,
        spread: arguments.flag("spread_reads")?.then_some(call.builder.worker.proxy.id),
    };
    call.marking_tokens().add(Replicate::new(copies, rules))
}

fn warm(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["from", "percent"])?;
    let [new] = arguments.exactly()?;
    let warm = Warm {
        new,
        old: arguments.route("from")?,
        old_in_use: std::sync::Weak::new(),
        is_former: false,
    };
    match arguments.number("percent", 0.0, 100.0)?.filter(|it| *it < 100.0) {
        Some(percent) => call.marking_tokens().add(Steps::new(warm, percent)),
        None => call.marking_tokens().add(warm),
    }
}

fn shadow(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["percent"])?;
    let [main, copy] = arguments.exactly()?;
    let percent = arguments.number("percent", 0.0, 100.0)?.unwrap_or(100.0);
    call.builder.add(Shadow { main, copy, percent, in_flight: Rc::default() })
}

fn ttl(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["max"])?;
    let [child] = arguments.exactly()?;
    let max = arguments
        .duration("max")?
        .filter(|max| max.as_secs() > 0)
        .ok_or("needs a `max` of at least \"1s\"")?;
    call.builder.add(Ttl { child, max_seconds: max.as_secs() as u32 })
}

fn rewrite(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["strip_routing_prefix", "strip", "prepend"])?;
    let [child] = arguments.exactly()?;
    let (strip, prepend) = (arguments.bytes("strip")?, arguments.bytes("prepend")?);
    let strip_routing_prefix = arguments.flag("strip_routing_prefix")?;
    strip.iter().chain(&prepend).for_each(|word| call.builder.spellings.add(word));
    if strip_routing_prefix {
        call.builder.spellings.add_routing_prefixes();
    }
    call.builder.add(Rewrite {
        child,
        strip_routing_prefix,
        strip: strip.unwrap_or_default(),
        prepend: prepend.unwrap_or_default(),
    })
}

fn limit(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["per_second", "burst"])?;
    let [child] = arguments.exactly()?;
    let per_second = arguments.number("per_second", 0.001, 1e9)?.ok_or("needs `per_second`")?;
    let burst = arguments.number("burst", 1.0, 1e9)?.unwrap_or(per_second.max(1.0));
    let ordinal = call.builder.limits_made.replace(call.builder.limits_made.get() + 1);
    call.builder.add(Limit::new(&call.builder.worker.proxy, child, per_second, burst, ordinal))
}

fn reject(call: &Call<'_>) -> Made {
    let message = match call.first {
        Value::Nil => "rejected".into(),
        _ => printable(&arguments::text(&call.first, "the message")?),
    };
    call.builder.add(Reject(message))
}

fn select(call: &Call<'_>) -> Made {
    let select = Select::new(call.lua, call.function()?, call.builder, call.budget.clone());
    call.marking_tokens().add(select.map_err(|error| error.to_string())?)
}

fn custom(call: &Call<'_>) -> Made {
    call.marking_tokens().add(Custom::new(
        call.function()?,
        call.budget.clone(),
        call.runner.clone(),
    ))
}

fn lease(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["wait", "hold", "refresh"])?;
    let [child] = arguments.exactly()?;
    let wait = arguments.duration("wait")?.unwrap_or(Duration::from_millis(500));
    let hold = arguments.duration("hold")?.unwrap_or(Duration::from_secs(5));
    if wait > Duration::from_secs(60) || !(1..=86_400).contains(&ceil_seconds(hold)) {
        return Err("`wait` can be up to a minute, and `hold` from 1ms to a day".into());
    }
    call.builder.add(Lease { child, wait, hold, refresh: arguments.duration("refresh")? })
}

fn near(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["cache", "ttl", "only_hot"])?;
    let ([child], cache) = (arguments.exactly()?, arguments.route("cache")?);
    let pool = call.builder.pool_of(&cache);
    let store =
        pool.and_then(|pool| pool.store.clone()).ok_or("`cache` must be an embedded pool")?;
    let ttl = arguments.duration("ttl")?.unwrap_or(Duration::from_secs(1));
    let (proxy, identity) = (&call.builder.worker.proxy, call.builder.identity(&child));
    call.builder.add(Near::new(proxy, child, identity, store, ttl, arguments.flag("only_hot")?))
}

fn namespace(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["separator", "cache_for"])?;
    let [child] = arguments.exactly()?;
    let separator = arguments.bytes("separator")?.unwrap_or(b":".into());
    if separator.is_empty() || separator.contains(&b'*') {
        return Err("`separator` cannot be empty or hold `*`".into());
    }
    let cache_for = arguments.duration("cache_for")?.unwrap_or(Duration::from_secs(1));
    let identity = call.builder.identity(&child);
    call.builder.add(Namespace::new(
        &call.builder.worker.proxy,
        child,
        separator,
        cache_for,
        identity,
    )?)
}

fn chunk(call: &Call<'_>) -> Made {
    let arguments = call.arguments(&["size", "max"])?;
    let [child] = arguments.exactly()?;
    // Leaves room in memcached's default 1 MiB for the key and the item's header.
    let size = arguments.size("size")?.unwrap_or(MIB - 1024);
    let max = arguments.size("max")?.unwrap_or(64 * MIB);
    if size < chunk::MIN_SIZE || size > max || max > chunk::MAX_MAX {
        return Err("`size` must be at least 1KiB, and `max` from `size` to 512MiB".into());
    }
    call.builder.add(Chunk { child, size, max })
}

fn digest(call: &Call<'_>) -> Made {
    let [child] = call.arguments(&[])?.exactly()?;
    call.builder.add(Digest(child))
}
