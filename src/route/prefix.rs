//! `route.prefix`: the longest matching key prefix picks the child, for every command.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::{Answer, Context, Explanation, Invalidation, Node, Origin, Plan, Route, Walk};
use crate::logging::printable;
use crate::meter::{Meter, Meters};
use crate::pool::placement::after_routing_prefix;
use crate::protocol::{Key, Request};

struct Branch {
    child: Rc<Node>,
    meter: Rc<Arc<Meter>>,
}

pub struct Prefix {
    branches: HashMap<Box<[u8]>, Branch, foldhash::fast::RandomState>,
    /// The distinct prefix lengths, longest first: a lookup costs one probe for each at most.
    lengths: Vec<usize>,
    otherwise: Rc<Node>,
    /// Matches what follows the key's routing prefix.
    pub skips_routing_prefix: bool,
}

impl Prefix {
    pub fn new(meters: &Meters, branches: Vec<(Vec<u8>, Rc<Node>)>, otherwise: Rc<Node>) -> Self {
        let mut lengths: Vec<_> = branches.iter().map(|(prefix, _)| prefix.len()).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup();
        let branches = branches.into_iter().map(|(prefix, child)| {
            let meter = Rc::new(meters.routes.get(&printable(&prefix)));
            (prefix.into(), Branch { child, meter })
        });
        Self { branches: branches.collect(), lengths, otherwise, skips_routing_prefix: false }
    }

    #[inline]
    fn find(&self, key: &[u8]) -> Option<(&[u8], &Branch)> {
        let rest = self.skips_routing_prefix.then(|| after_routing_prefix(key));
        let key = rest.flatten().unwrap_or(key);
        let found =
            self.lengths.iter().find_map(|&len| self.branches.get_key_value(key.get(..len)?));
        found.map(|(prefix, branch)| (&**prefix, branch))
    }
}

impl Route for Prefix {
    fn describe(&self) -> String {
        if self.skips_routing_prefix { "prefix skip_routing_prefix" } else { "prefix" }.into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        let labelled = self.branches.iter().map(|(prefix, it)| (printable(prefix), &it.child));
        let mut branches: Vec<_> = labelled.collect();
        branches.sort_by(|a, b| a.0.cmp(&b.0));
        branches.push(("otherwise".into(), &self.otherwise));
        branches
    }

    fn plan(&self, _: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let Some((_, branch)) = self.find(&request.key) else {
            return self.otherwise.plan(request, walk);
        };
        walk.meter = Some(branch.meter.clone());
        branch.child.plan(request, walk)
    }

    fn choice(&self, request: &Request, _: &Origin) -> Option<&Rc<Node>> {
        Some(self.find(&request.key).map_or(&self.otherwise, |(_, branch)| &branch.child))
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        let branch = self.find(&request.key).map(|(_, branch)| branch);
        if let Some(branch) = branch {
            context.journey.meter.set(Some(branch.meter.clone()));
        }
        Box::pin(branch.map_or(&self.otherwise, |branch| &branch.child).call(request, context))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let child = self.find(key).map_or(&self.otherwise, |(_, branch)| &branch.child);
        Box::pin(child.invalidate(key, how, context))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let found = self.find(&request.key);
        let label = found.map(|(prefix, _)| format!("\"{}\"", printable(prefix)));
        explanation.remark(label.as_deref().unwrap_or("otherwise"));
        found.map_or(&self.otherwise, |(_, branch)| &branch.child).explain(request, explanation);
    }
}
