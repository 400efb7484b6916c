//! Walks of the tree that send nothing: one request's path, and the outline of the whole.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;

use super::inspection::{Holds, Inspection, Role};
use super::{MAX_DEPTH, Node, Origin};
use crate::logging::printable;
use crate::meter::Mask;
use crate::pool::peek::Sight;
use crate::pool::{Health, ServerId};
use crate::protocol::{Key, Request};

/// Bounds a walk of a tree that names one subtree many times over.
const MOST_STEPS: usize = 2000;

#[derive(Default, Serialize)]
pub struct Explanation {
    pub key: String,
    /// The routes passed, parents before their children.
    pub path: Vec<String>,
    /// The first pool reached.
    pub pool: Option<String>,
    /// In the order that they would be tried.
    pub servers: Vec<String>,
    /// How deep each step of `path` is, and how many of `servers` came before it.
    #[serde(skip)]
    places: Vec<(usize, usize)>,
    #[serde(skip)]
    depth: usize,
    #[serde(skip)]
    pub origin: Rc<Origin>,
    /// Nothing that is made from the key may be shown.
    #[serde(skip)]
    pub is_masked: bool,
    /// It met a function that decides as it runs, so there may be more servers.
    #[serde(skip)]
    pub is_open: bool,
    /// The key as `pool` gets it, and its first server there, unless the pool has none yet.
    #[serde(skip)]
    pub stored: Key,
    #[serde(skip)]
    pub home: Option<ServerId>,
    #[serde(skip)]
    pub inspection: Option<Inspection>,
}

impl Explanation {
    pub fn new(key: &Key, origin: Rc<Origin>, mask: &Mask) -> Self {
        Self { key: mask.blank(key), is_masked: mask.hides(key), origin, ..Self::default() }
    }

    /// Adds a remark to the step of the route being explained.
    pub fn remark(&mut self, remark: &str) {
        if let Some(step) = self.path.last_mut() {
            *step = format!("{step} {remark}");
        }
    }

    /// Says what the route being explained makes of the key.
    pub(super) fn rename(&mut self, key: &Key) {
        if !self.is_masked {
            self.remark(&format!("as {}", printable(key)));
        }
    }

    /// Goes down to a child that has the key for this reason.
    pub fn down(&mut self, role: Role, child: &Node, request: &Request) {
        let outer = self.inspection.as_ref().map(|it| it.role).unwrap_or_default();
        self.inspection.iter_mut().for_each(|it| it.role = outer.max(role));
        child.explain(request, self);
        self.inspection.iter_mut().for_each(|it| it.role = outer);
    }

    /// Returns the sites that a walk adds to the inspection.
    pub(super) fn sites_of(&mut self, walk: impl FnOnce(&mut Self)) -> Range<usize> {
        let count = |this: &Self| this.inspection.as_ref().map_or(0, |it| it.sites.len());
        let from = count(self);
        walk(self);
        from..count(self)
    }

    /// The same for a walk that is no part of the path.
    pub fn aside(&mut self, holds: Holds, walk: impl FnOnce(&mut Self)) -> Range<usize> {
        let (steps, servers) = (self.path.len(), self.servers.len());
        let outer = self.inspection.as_ref().map(|it| it.holds).unwrap_or_default();
        self.inspection.iter_mut().for_each(|it| it.holds = outer.max(holds));
        let sites = self.sites_of(walk);
        self.inspection.iter_mut().for_each(|it| it.holds = outer);
        self.path.truncate(steps);
        self.places.truncate(steps);
        self.servers.truncate(servers);
        sites
    }

    /// What an inspection finds that a read of these sites would get.
    pub(super) fn read(&mut self, sites: Range<usize>) -> Option<&Sight> {
        self.inspection.as_mut()?.read(sites)
    }

    pub(super) fn arrive(&mut self, pool: &str, server: &Arc<Health>, key: &Key) {
        self.reach(pool, Some(server.address.clone()));
        self.home = self.home.or((self.pool.as_deref() == Some(pool)).then_some(server.id));
        if let Some(inspection) = self.inspection.as_mut().filter(|_| key.fits()) {
            inspection.add(pool, server, key);
        }
    }

    pub(super) fn reach(&mut self, pool: &str, server: Option<String>) {
        self.pool.get_or_insert_with(|| pool.into());
        self.servers.extend(server.filter(|server| !self.servers.contains(server)));
    }

    /// The path as an indented tree.
    pub fn text(&self) -> String {
        let mut text = format!("{}\n", self.key);
        for (index, (step, &(depth, from))) in self.path.iter().zip(&self.places).enumerate() {
            let to = self.places.get(index + 1).map_or(self.servers.len(), |next| next.1);
            text += &format!("{:1$}{step}", "", 2 * depth + 2);
            if to > from {
                text += &format!(" -> {}", self.servers[from..to].join(", "));
            }
            text.push('\n');
        }
        text
    }
}

impl Node {
    pub fn explain(&self, request: &Request, explanation: &mut Explanation) {
        if explanation.depth < MAX_DEPTH && explanation.path.len() < MOST_STEPS {
            explanation.path.push(self.route.describe());
            explanation.places.push((explanation.depth, explanation.servers.len()));
            if explanation.pool.is_none() {
                explanation.stored = request.key.clone();
            }
            explanation.depth += 1;
            self.route.explain(request, explanation);
            explanation.depth -= 1;
        }
    }
}

/// The shape of a tree, for threads that do not own one.
#[derive(Clone)]
pub struct Outline {
    pub branch: String,
    pub route: String,
    /// The node's label in [`crate::meter::NODES`].
    pub id: String,
    pub children: Vec<Outline>,
}

impl Outline {
    pub fn of(root: &Node, id: &impl Fn(&Node) -> Option<String>) -> Option<Self> {
        Self::within(String::new(), root, id, &mut { MOST_STEPS })
    }

    fn within(
        branch: String,
        node: &Node,
        id: &impl Fn(&Node) -> Option<String>,
        steps: &mut usize,
    ) -> Option<Self> {
        let own_id = id(node)?;
        *steps = steps.checked_sub(1)?;
        let branches = node.route.branches().into_iter();
        let children =
            branches.filter_map(|(label, child)| Self::within(label, child, id, steps)).collect();
        Some(Self { branch, route: node.route.describe(), id: own_id, children })
    }
}
