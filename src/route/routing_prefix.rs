//! `route.routing_prefix`: a leading `/region/cluster/` picks the child, and is taken off the key.
//!
//! A prefix with a `*` is a glob, which makes a broadcast to every child that it matches.

use std::collections::BTreeMap;
use std::rc::Rc;

use memchr::memmem;

use super::spelling::Spellings;
use super::{
    Answer, Context, Explanation, Invalidation, Node, Plan, Route, Traits, Walk, broadcast,
};
use crate::logging::printable;
use crate::pool::placement::{after_routing_prefix, is_routing_prefix};
use crate::protocol::{Key, Reply, Request};

pub struct Options {
    /// The prefix of a key that has none.
    pub default: Vec<u8>,
    pub unknown_to_default: bool,
    /// The child gets the key with its prefix.
    pub keep: bool,
}

pub struct RoutingPrefix {
    /// In the order that a glob takes them: the default, its region, then the rest.
    branches: Vec<(Vec<u8>, Rc<Node>)>,
    by_prefix: BTreeMap<Vec<u8>, usize>,
    /// By `/region/`.
    fallbacks: BTreeMap<Vec<u8>, usize>,
    options: Options,
}

/// The `/region/` of a routing prefix.
fn region(prefix: &[u8]) -> &[u8] {
    &prefix[..memchr::memchr(b'/', &prefix[1..]).map_or(0, |end| end + 2)]
}

/// Whether the text fits a pattern in which `*` stands for any bytes.
fn fits(pattern: &[u8], text: &[u8]) -> bool {
    let mut parts = pattern.split(|&byte| byte == b'*');
    let Some(rest) = parts.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let rest =
        parts.try_fold(rest, |rest, part| Some(&rest[memmem::find(rest, part)? + part.len()..]));
    rest.is_some_and(|rest| rest.ends_with(last))
}

fn no_route() -> Reply {
    Reply::refused("no route for this routing prefix", false)
}

impl RoutingPrefix {
    pub fn new(
        mut branches: Vec<(Vec<u8>, Rc<Node>)>,
        options: Options,
        spellings: &Rc<Spellings>,
    ) -> Result<Self, String> {
        let is_bad = |prefix: &&Vec<u8>| !is_routing_prefix(prefix) || prefix.contains(&b'*');
        if let Some(bad) = branches.iter().map(|(prefix, _)| prefix).find(is_bad) {
            let bad = printable(bad);
            return Err(format!(
                "\"{bad}\" is not a routing prefix; write it like \"/east/main/\""
            ));
        }
        let default = &options.default;
        if !branches.iter().any(|(prefix, _)| prefix == default) {
            return Err("`default` must be one of the prefixes in the map".into());
        }
        branches.sort_by_key(|(prefix, _)| (prefix != default, region(prefix) != region(default)));
        spellings.add_routing_prefixes();
        let later = branches.iter().filter(|(_, child)| !Rc::ptr_eq(child, &branches[0].1));
        if later.count() > 0 {
            branches[1..].iter().for_each(|(_, child)| _ = child.expect_errands(spellings));
        }
        let by_prefix = BTreeMap::from_iter(branches.iter().map(|it| it.0.clone()).zip(0..));
        let fallbacks =
            by_prefix.iter().filter(|(prefix, _)| prefix[region(prefix).len()..] == *b"fallback/");
        let fallbacks = fallbacks.map(|(prefix, &index)| (region(prefix).into(), index)).collect();
        Ok(Self { branches, by_prefix, fallbacks, options })
    }

    /// The key's routing prefix, and the key as a child gets it.
    #[inline]
    fn split<'a>(&self, key: &'a Key) -> Option<(&'a [u8], Key)> {
        let rest = after_routing_prefix(key)?;
        let sent = if self.options.keep { key.clone() } else { Key::new(rest) };
        Some((&key[..key.len() - rest.len()], sent))
    }

    /// The branches that a prefix leads to.
    fn find<'a>(&'a self, prefix: &[u8]) -> impl Iterator<Item = &'a (Vec<u8>, Rc<Node>)> {
        let is_glob = prefix.contains(&b'*');
        let named = self.by_prefix.get(prefix).or_else(|| self.fallbacks.get(region(prefix)));
        let named = named.filter(|_| !is_glob).map(|&index| &self.branches[index]);
        // Both have three slashes, so no `*` can cover one.
        let all = if is_glob { &self.branches[..] } else { &[] };
        let mut found = named.into_iter().chain(all.iter().filter(move |it| fits(prefix, &it.0)));
        let default = self.options.unknown_to_default.then(|| &self.branches[0]);
        found.next().or(default).into_iter().chain(found)
    }

    /// The distinct children that take the key, and the key as they get it.
    fn targets(&self, key: &Key) -> (Vec<&Rc<Node>>, Key) {
        let Some((prefix, sent)) = self.split(key) else {
            return (vec![&self.branches[0].1], key.clone());
        };
        let mut targets = Vec::<&Rc<Node>>::new();
        for (_, child) in self.find(prefix) {
            if !targets.iter().any(|known| Rc::ptr_eq(known, child)) {
                targets.push(child);
            }
        }
        (targets, sent)
    }
}

impl Route for RoutingPrefix {
    fn describe(&self) -> String {
        if self.options.keep { "routing_prefix keep" } else { "routing_prefix" }.into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        self.branches.iter().map(|(prefix, child)| (printable(prefix), child)).collect()
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let Some((prefix, sent)) = self.split(&request.key) else {
            return self.branches[0].1.plan(request, walk);
        };
        let mut children = self.find(prefix).map(|(_, child)| child);
        match children.next() {
            Some(first) if request.is_read() || children.all(|it| Rc::ptr_eq(it, first)) => {
                first.plan_changed(this, request.with_key(sent), walk)
            }
            _ => Plan::call(this),
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async {
            let (targets, key) = self.targets(&request.key);
            match targets[..] {
                [] => no_route(),
                [only] => only.call(&request.with_key(key), context).await,
                _ => broadcast::call(&targets, &request.with_key(key), context).await,
            }
        })
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async {
            match self.targets(key) {
                (targets, _) if targets.is_empty() => no_route(),
                (targets, key) => broadcast::invalidate(&targets, &key, how, context).await,
            }
        })
    }

    fn prefixes(&self) -> (Vec<&[u8]>, Vec<&[u8]>) {
        (Vec::new(), self.branches.iter().map(|(prefix, _)| &prefix[..]).collect())
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let prefix = self.split(&request.key).map_or(&self.options.default[..], |it| it.0);
        let found = Vec::from_iter(self.find(prefix).map(|(prefix, _)| printable(prefix)));
        let (targets, key) = self.targets(&request.key);
        if targets.is_empty() {
            return explanation.remark("(no route for this routing prefix)");
        }
        explanation.remark(&found.join(" "));
        if key != request.key {
            explanation.rename(&key);
        }
        broadcast::explain(&targets, &request.with_key(key), explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        let forks = self.branches.iter().any(|it| !Rc::ptr_eq(&it.1, &self.branches[0].1));
        traits.forks |= forks;
        traits.fills |= forks;
        traits.renames = true;
    }
}
