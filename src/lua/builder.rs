//! The nodes that a script has made so far, and what its constructors need to make more.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use mlua::{MetaMethod, UserData, UserDataMethods, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Listeners, custom};
use crate::meter::{Counter, NODES};
use crate::pool::Pool;
use crate::route::near::Copies;
use crate::route::pool::{self, Site};
use crate::route::{MAX_DEPTH, Node, Outline, Route, Traits};
use crate::store::Store;

/// Nodes are Rust memory, which Lua's limit does not see.
const MOST_NODES: usize = 100_000;
const MOST_BRANCHES: usize = 1_000_000;
/// Leaves room below for a pool's own nodes, and above for a function's.
const DEEPEST: usize = MAX_DEPTH / 2;

/// A route as a Lua value.
#[derive(Clone)]
pub struct LuaRoute(pub Rc<Node>);

impl LuaRoute {
    pub fn node(value: &Value) -> Option<Rc<Node>> {
        Some(value.as_userdata()?.borrow::<Self>().ok()?.0.clone())
    }
}

impl UserData for LuaRoute {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_meta_method(MetaMethod::ToString, |_, this, ()| Ok(this.0.route.describe()));
        methods.add_async_function("send", |_, arguments| custom::send(arguments));
    }
}

pub struct NamedPool {
    pub name: String,
    pub node: Rc<Node>,
    pub store: Option<Arc<Store>>,
}

struct Made {
    node: Rc<Node>,
    /// Equal for routes of the same shape over the same pools, on any worker and after a reload.
    identity: u64,
    depth: usize,
}

#[derive(Default)]
pub struct Builder {
    pub pools: Vec<NamedPool>,
    pub listeners: Listeners,
    pub zone: Option<Rc<str>>,
    pub marks_tokens: Rc<Cell<bool>>,
    pub near_copies: RefCell<Vec<Copies>>,
    pub limits_made: Cell<usize>,
    pub counters: RefCell<HashMap<String, Arc<Counter>>>,
    made: RefCell<Vec<Made>>,
    numbers: RefCell<HashMap<*const Node, usize>>,
    branches: Cell<usize>,
    finished: Cell<bool>,
}

impl Builder {
    pub fn new(pools: &[Pool], listeners: Listeners, site: &mut Site<'_>) -> Self {
        let (zone, marks_tokens) = (site.zone.clone(), site.marks_tokens.clone());
        let mut builder = Self { listeners, zone, marks_tokens, ..Self::default() };
        for pool in pools {
            let node = pool::build(pool, site, builder.next_counter());
            builder.record(Made {
                node: node.clone(),
                identity: xxh3_64_with_seed(pool.name.as_bytes(), 0),
                depth: 1,
            });
            builder.pools.push(NamedPool {
                name: pool.name.clone(),
                node,
                store: pool.store.clone(),
            });
        }
        builder
    }

    fn next_counter(&self) -> Arc<Counter> {
        NODES.get(&self.made.borrow().len().to_string())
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

    pub fn identity(&self, node: &Node) -> u64 {
        self.number(node).map_or(0, |number| self.made.borrow()[number].identity)
    }

    pub fn is_finished(&self) -> bool {
        self.finished.get()
    }

    pub fn add(&self, route: impl Route + 'static) -> Result<Rc<Node>, String> {
        if self.is_finished() {
            return Ok(Node::new(route, Arc::default()));
        }
        let (mut identity, mut depth) = (xxh3_64_with_seed(route.describe().as_bytes(), 0), 1);
        for (label, child) in route.branches() {
            identity =
                xxh3_64_with_seed(label.as_bytes(), identity.rotate_left(7) ^ self.identity(child));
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
        let node = Node::new(route, self.next_counter());
        self.record(Made { node: node.clone(), identity, depth });
        Ok(node)
    }

    /// Ends the load, and returns the traits of all nodes together.
    pub fn finish(&self) -> Traits {
        self.finished.set(true);
        let mut all = Traits::default();
        self.made.borrow().iter().for_each(|made| all.absorb(&made.node.traits));
        all
    }

    pub fn outline(&self, root: &Node) -> Option<Outline> {
        Outline::of(root, &|node| self.number(node).map(|number| number.to_string()))
    }
}
