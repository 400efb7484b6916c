//! `route.prefix`: the longest matching key prefix picks the child, for every command.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::{Answer, Branch, Context, Explanation, Invalidation, Node, Origin, Plan, Route, Walk};
use crate::logging::printable;
use crate::meter::{Meter, Meters};
use crate::pool::placement::after_routing_prefix;
use crate::protocol::{Key, Request};
use crate::sys::{self, breathe};

struct Claim {
    branch: Branch,
    meter: Rc<Arc<Meter>>,
}

pub struct Prefix {
    branches: HashMap<Box<[u8]>, Claim, foldhash::fast::RandomState>,
    /// The distinct prefix lengths, longest first: a lookup costs one probe for each at most.
    lengths: Vec<usize>,
    otherwise: Branch,
    /// Matches what follows the key's routing prefix.
    pub skips_routing_prefix: bool,
}

impl Prefix {
    pub fn new(meters: &Meters, branches: Vec<(Vec<u8>, Rc<Node>)>, otherwise: Rc<Node>) -> Self {
        let mut lengths: Vec<_> = branches.iter().map(|(prefix, _)| prefix.len()).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup();
        let branches = branches.into_iter().map(|(prefix, child)| {
            breathe();
            let meter = Rc::new(meters.route(&printable(&prefix)));
            (prefix.into(), Claim { branch: Branch::to(child), meter })
        });
        let otherwise = Branch::to(otherwise);
        Self { branches: branches.collect(), lengths, otherwise, skips_routing_prefix: false }
    }

    #[inline]
    fn find(&self, key: &[u8]) -> Option<(&[u8], &Claim)> {
        let rest = self.skips_routing_prefix.then(|| after_routing_prefix(key));
        let key = rest.flatten().unwrap_or(key);
        let found =
            self.lengths.iter().find_map(|&len| self.branches.get_key_value(key.get(..len)?));
        found.map(|(prefix, claim)| (&**prefix, claim))
    }

    fn child(&self, key: &[u8]) -> &Rc<Node> {
        &self.find(key).map_or(&self.otherwise, |(_, claim)| &claim.branch).child
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        self.branches.drain().for_each(|_| breathe());
    }
}

impl Route for Prefix {
    fn describe(&self) -> String {
        if self.skips_routing_prefix { "prefix skip_routing_prefix" } else { "prefix" }.into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        let labelled =
            self.branches.iter().map(|(prefix, it)| (printable(prefix), &it.branch.child));
        let mut branches: Vec<_> = labelled.inspect(|_| breathe()).collect();
        sys::sort(&mut branches, |it| &it.0);
        branches.push(("otherwise".into(), &self.otherwise.child));
        branches
    }

    fn counted_branches(&mut self) -> Vec<&mut Branch> {
        let labelled = self.branches.iter_mut().map(|(prefix, it)| (printable(prefix), it));
        let mut claims = Vec::from_iter(labelled.inspect(|_| breathe()));
        sys::sort(&mut claims, |it| &it.0);
        claims.into_iter().map(|(_, it)| &mut it.branch).chain([&mut self.otherwise]).collect()
    }

    fn plan(&self, _: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let Some((_, claim)) = self.find(&request.key) else {
            return self.otherwise.plan(request, walk);
        };
        walk.meter = Some(claim.meter.clone());
        claim.branch.plan(request, walk)
    }

    fn choice(&self, request: &Request, _: &Origin) -> Option<&Rc<Node>> {
        Some(self.child(&request.key))
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        let Some((_, claim)) = self.find(&request.key) else {
            return self.otherwise.call(request, context);
        };
        context.journey.meter.set(Some(claim.meter.clone()));
        claim.branch.call(request, context)
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(self.child(key).invalidate(key, how, context))
    }

    fn prefixes(&self) -> (Vec<&[u8]>, Vec<&[u8]>) {
        (self.branches.keys().map(|prefix| &**prefix).collect(), Vec::new())
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let found = self.find(&request.key);
        let label = found.map(|(prefix, _)| format!("\"{}\"", printable(prefix)));
        explanation.remark(label.as_deref().unwrap_or("otherwise"));
        self.child(&request.key).explain(request, explanation);
    }
}
