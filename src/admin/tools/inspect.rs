//! `/inspect`: a key's route, and what each server that may hold it has.
//!
//! The walk runs Lua, so it has a thread of its own. It asks this one to look at the servers.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::json_line;
use crate::admin::query::Query;
use crate::generation::{Proxy, Tree};
use crate::logging::printable;
use crate::pool::peek::{Ask, Found, Sight};
use crate::protocol::{Command, Key, Request};
use crate::route::digest::MAX_LONG_KEY;
use crate::route::inspection::{Holds, Inspection, Pieces, Role, Site};

type Errand = (Vec<Ask>, oneshot::Sender<Vec<Sight>>);

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub key: String,
    /// The routes that a get passes, as a list and as a tree.
    pub path: Vec<String>,
    pub text: String,
    pub verdict: Verdict,
    pub copies: Vec<Copy>,
}

/// What the copies come to, leaving out those that are owed, which no read can see.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Agree,
    Differ,
    /// They agree, but one that should be there is not, or lacks a piece.
    Partial,
    Absent,
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Found,
    Absent,
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub struct Copy {
    pub role: String,
    pub pool: Option<String>,
    pub server: Option<String>,
    /// What it is stored under, unless the key is masked.
    pub key: Option<String>,
    pub state: State,
    /// Why its state is unknown.
    pub reason: Option<String>,
    pub item: Option<Item>,
    pub up: bool,
    pub owed: bool,
    pub fenced: bool,
    pub notice: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Item {
    /// Equal for equal values and flags, and says nothing else of them.
    pub version: usize,
    pub size: usize,
    pub flags: u32,
    /// -1 for never. A server without meta commands tells none of these three.
    pub ttl_seconds: Option<i64>,
    pub age_seconds: Option<u32>,
    pub fetched: Option<bool>,
    pub stale: bool,
    pub on_disk: bool,
    pub pieces: Option<Pieces>,
}

/// Returns the walk, and the task that must run for as long as that does.
pub fn begin(
    query: Query,
) -> (impl FnOnce(&Proxy) -> Result<String, String> + Send, impl Future<Output = ()>) {
    let (errands, mut inbox) = mpsc::unbounded_channel::<Errand>();
    let may_get = query.bytes("get").is_some();
    let look = move |asks: Vec<Ask>| {
        let (reply, sights) = oneshot::channel();
        _ = errands.send((asks, reply));
        sights.blocking_recv().unwrap_or_default()
    };
    let looking = async move {
        while let Some((asks, reply)) = inbox.recv().await {
            _ = reply.send(look_at(&asks, may_get).await);
        }
    };
    (move |proxy: &Proxy| walk(proxy, &query, look), looking)
}

/// Asks all servers at once, each on one connection.
async fn look_at(asks: &[Ask], may_get: bool) -> Vec<Sight> {
    let mut by_server = BTreeMap::<_, Vec<_>>::new();
    asks.iter().for_each(|ask| by_server.entry(ask.server.id).or_default().push(ask));
    let seen = join_all(by_server.values().map(|asks| asks[0].server.peek(asks, may_get))).await;
    let mut seen = BTreeMap::from_iter(by_server.keys().zip(seen.into_iter().map(Vec::into_iter)));
    asks.iter().filter_map(|ask| seen.get_mut(&ask.server.id)?.next()).collect()
}

fn walk(
    proxy: &Proxy,
    query: &Query,
    look: impl Fn(Vec<Ask>) -> Vec<Sight> + 'static,
) -> Result<String, String> {
    let key = query.bytes("key").filter(|key| key.len() <= MAX_LONG_KEY);
    let key = Key::new(&key.ok_or(format!("give a key of 1 to {MAX_LONG_KEY} bytes"))?);
    let generation = proxy.current.load_full();
    let origin = generation.origin(query.text("listener").as_deref())?;
    let (tree, mask) = (Tree::apart(generation.clone())?, &proxy.host.meters.mask);
    let [get, set] = [Command::Get, Command::Set].map(|it| Request::new(it, key.clone()));
    let mut walk = tree.explanation(&key, origin);
    (walk.key, walk.inspection) =
        (mask.show(&key), Some(Inspection::new(generation.state.clone(), look)));
    tree.routes.root.explain(&get, &mut walk);
    // A write may reach places that a read does not.
    walk.aside(Holds::Item, |walk| tree.routes.root.explain(&set, walk));
    if walk.is_open {
        for pool in generation.pools.iter().filter_map(|pool| tree.routes.pool(&pool.name)) {
            walk.aside(Holds::Item, |walk| walk.down(Role::Guess, pool, &get));
        }
    }
    let (path, text) = (walk.path.clone(), walk.text());
    let mut sites = walk.inspection.map(Inspection::finish).unwrap_or_default();
    let mut seen = BTreeSet::new();
    sites.retain(|it| seen.insert((it.server.as_ref().map(|it| it.id), it.key.clone())));
    let (verdict, mut versions) = (verdict(&sites), Vec::new());
    let copies = sites.iter().map(|site| copy(site, mask.hides(&key), &mut versions)).collect();
    Ok(json_line(&Report { key: walk.key, path, text, verdict, copies }))
}

fn verdict(sites: &[Site]) -> Verdict {
    let items = || sites.iter().filter(|it| it.holds == Holds::Item && !it.standing.is_owed);
    let versions = BTreeSet::from_iter(items().filter_map(|it| Some(it.sight.found()?.version())));
    let is_lacking = |site: &Site| {
        (site.role == Role::Copy && matches!(site.sight, Sight::Absent))
            || site.pieces.is_some_and(|pieces| pieces.missing > 0)
    };
    match versions.len() {
        0 if sites.iter().any(|it| matches!(it.sight, Sight::Unknown(_))) => Verdict::Unknown,
        0 => Verdict::Absent,
        1 if items().any(is_lacking) => Verdict::Partial,
        1 => Verdict::Agree,
        _ => Verdict::Differ,
    }
}

fn copy(site: &Site, is_masked: bool, versions: &mut Vec<(u64, u32)>) -> Copy {
    let item = |found: &Found| {
        if !versions.contains(&found.version()) {
            versions.push(found.version());
        }
        Item {
            version: 1 + versions.iter().take_while(|it| **it != found.version()).count(),
            size: found.size,
            flags: found.flags,
            ttl_seconds: found.ttl.map(|ttl| ttl.map_or(-1, i64::from)),
            age_seconds: found.age,
            fetched: found.was_fetched,
            stale: found.is_stale,
            on_disk: found.is_on_disk,
            pieces: site.pieces,
        }
    };
    let (state, reason) = match &site.sight {
        Sight::Found(_) => (State::Found, None),
        Sight::Absent => (State::Absent, None),
        Sight::Unknown(reason) => (State::Unknown, Some(reason.clone())),
    };
    Copy {
        role: if site.holds == Holds::Stamp { "stamp" } else { site.role.name() }.into(),
        pool: site.pool.clone(),
        server: site.server.as_ref().map(|server| server.address.clone()),
        key: (!is_masked).then(|| printable(&site.key)),
        state,
        reason,
        item: site.sight.found().map(item),
        up: !site.standing.is_down,
        owed: site.standing.is_owed,
        fenced: site.standing.is_fenced,
        notice: site.standing.has_notice,
    }
}
