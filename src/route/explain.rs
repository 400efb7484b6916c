//! Walks of the tree that send nothing: one request's path, and the outline of the whole.

use std::rc::Rc;

use serde::Serialize;

use super::{MAX_DEPTH, Node, Origin};
use crate::logging::printable;
use crate::protocol::Request;

/// Bounds a walk of a tree that names one subtree many times over.
const MOST_STEPS: usize = 2000;

#[derive(Serialize)]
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
}

impl Explanation {
    pub fn of(root: &Node, request: &Request, origin: Rc<Origin>) -> Self {
        let (key, path, servers, places) = (printable(&request.key), vec![], vec![], vec![]);
        let mut explanation = Self { key, path, pool: None, servers, places, depth: 0, origin };
        root.explain(request, &mut explanation);
        explanation
    }

    /// Adds a remark to the step of the route being explained.
    pub fn remark(&mut self, remark: &str) {
        if let Some(step) = self.path.last_mut() {
            *step = format!("{step} {remark}");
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
