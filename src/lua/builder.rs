//! The nodes that a script has made so far, and what its constructors need to make more.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::meter::Counter;
use crate::pool::Pool;
use crate::route::pool::{self, Site};
use crate::route::spelling::Spellings;
use crate::route::{MAX_DEPTH, Node, Outline, Route, Traits, WorkerState};
use crate::store::Store;
use crate::sys::breathe;

/// Nodes are Rust memory, which Lua's limit does not see.
const MOST_NODES: usize = 100_000;
const MOST_BRANCHES: usize = 1_000_000;
/// Leaves room below for a pool's own nodes, and above for a function's.
const DEEPEST: usize = MAX_DEPTH / 2;

/// Each listener's name, and the pool that it is tied to.
pub type Listeners = Vec<(Arc<str>, Option<Arc<str>>)>;

pub struct NamedPool {
    pub name: String,
    pub node: Rc<Node>,
    pub store: Option<Arc<Store>>,
}

struct Made {
    node: Rc<Node>,
    depth: usize,
}

pub struct Builder {
    pub worker: Rc<WorkerState>,
    /// The number of the config that the tree is for.
    revision: u64,
    pub pools: Vec<NamedPool>,
    pub listeners: Listeners,
    pub zone: Option<Rc<str>>,
    pub marks_tokens: Rc<Cell<bool>>,
    pub spellings: Rc<Spellings>,
    pub limits_made: Cell<usize>,
    pub counters: RefCell<HashMap<String, Arc<Counter>>>,
    made: RefCell<Vec<Made>>,
    numbers: RefCell<HashMap<*const Node, usize>>,
    branches: Cell<usize>,
    finished: Cell<bool>,
}

impl Drop for Builder {
    /// Parents go before their children, so each step frees one route.
    fn drop(&mut self) {
        while self.made.get_mut().pop().is_some() {
            breathe();
        }
    }
}

impl Builder {
    pub fn new(pools: &[Pool], listeners: Listeners, revision: u64, site: &mut Site) -> Self {
        let mut builder = Self {
            worker: site.worker.clone(),
            revision,
            pools: Vec::new(),
            listeners,
            zone: site.zone.clone(),
            marks_tokens: site.marks_tokens.clone(),
            spellings: Rc::default(),
            limits_made: Cell::default(),
            counters: RefCell::default(),
            made: RefCell::default(),
            numbers: RefCell::default(),
            branches: Cell::default(),
            finished: Cell::default(),
        };
        for pool in pools {
            breathe();
            let node = pool::build(pool, site, builder.next_counter());
            builder.record(Made { node: node.clone(), depth: 1 });
            builder.pools.push(NamedPool {
                name: pool.name.clone(),
                node,
                store: pool.store.clone(),
            });
        }
        builder
    }

    fn next_counter(&self) -> Arc<Counter> {
        self.worker.host().meters.nodes.get(&self.made.borrow().len().to_string())
    }

    fn record(&self, made: Made) {
        self.numbers.borrow_mut().insert(Rc::as_ptr(&made.node), self.made.borrow().len());
        self.made.borrow_mut().push(made);
    }

    pub fn number(&self, node: &Node) -> Option<usize> {
        self.numbers.borrow().get(&std::ptr::from_ref(node)).copied()
    }

    #[inline]
    pub fn node(&self, number: usize) -> Option<Rc<Node>> {
        self.made.borrow().get(number).map(|made| made.node.clone())
    }

    /// The pool that this node is, if it is one.
    pub fn pool_of(&self, node: &Rc<Node>) -> Option<&NamedPool> {
        self.pools.iter().find(|pool| Rc::ptr_eq(&pool.node, node))
    }

    /// Stands for one route of one config. Every worker's script makes the same routes in the same
    /// order. Nothing less would do, since what a function does cannot be seen from outside.
    pub fn identity(&self, node: &Node) -> u64 {
        let number = self.number(node).unwrap_or(usize::MAX);
        xxh3_64_with_seed(&number.to_le_bytes(), self.revision)
    }

    pub fn is_finished(&self) -> bool {
        self.finished.get()
    }

    pub fn add(&self, mut route: impl Route + 'static) -> Result<Rc<Node>, String> {
        if self.is_finished() {
            return Ok(Node::new(route, Arc::default()));
        }
        let mut depth = 1;
        for (_, child) in route.branches() {
            breathe();
            depth = depth
                .max(1 + self.number(child).map_or(0, |number| self.made.borrow()[number].depth));
            self.branches.update(|branches| branches + 1);
        }
        if depth > DEEPEST {
            return Err(format!("routes are nested more than {DEEPEST} deep"));
        } else if self.made.borrow().len() >= MOST_NODES || self.branches.get() > MOST_BRANCHES {
            return Err(format!(
                "the script makes more than {MOST_NODES} routes or {MOST_BRANCHES} branches"
            ));
        }
        let (nodes, number) = (&self.worker.host().meters.nodes, self.made.borrow().len());
        for (index, branch) in route.counted_branches().into_iter().enumerate() {
            breathe();
            branch.requests = nodes.get(&format!("{number}.{index}"));
        }
        let node = Node::new(route, self.next_counter());
        self.record(Made { node: node.clone(), depth });
        Ok(node)
    }

    /// Ends the load, and returns the traits of all nodes together.
    pub fn finish(&self) -> Traits {
        self.finished.set(true);
        Node::share_errands(self.pools.iter().map(|pool| &*pool.node));
        let mut all = Traits::default();
        self.made.borrow().iter().for_each(|made| all.absorb(&made.node.traits));
        all
    }

    /// Below a function, any pool may be.
    pub fn joined_pools(&self) -> HashSet<(&str, &str)> {
        let mut groups = BTreeSet::new();
        for made in self.made.borrow().iter().filter(|made| made.node.traits.joins) {
            let (mut next, mut seen) = (vec![&made.node], BTreeSet::new());
            while let Some(node) = next.pop() {
                // The pools were the first nodes to be made, and their own have no number.
                if self.number(node).is_some_and(|number| seen.insert(number)) {
                    next.extend(node.route.branches().into_iter().map(|(_, child)| child));
                }
            }
            let is_below = |pool: &usize| made.node.traits.scripted || seen.contains(pool);
            groups.insert(Vec::from_iter((0..self.pools.len()).filter(is_below)));
        }
        let name = |pool: &usize| self.pools[*pool].name.as_str();
        let pairs = groups.iter().flat_map(|all| {
            all.iter().flat_map(move |one| all.iter().map(move |other| (one, other)))
        });
        pairs.map(|(one, other)| (name(one), name(other))).collect()
    }

    pub fn outline(&self, root: &Node) -> Option<Outline> {
        Outline::of(root, &|node| self.number(node).map(|number| number.to_string()))
    }
}
