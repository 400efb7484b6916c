//! Scripted children, and the player of the tables.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::Notify;
use tokio::task::{LocalSet, spawn_local};

use super::text;
use crate::clock::Clock;
use crate::config::Config;
use crate::generation::{Backing, Discovered, Generation};
use crate::lua::{Routes, testing};
use crate::pool::Host;
use crate::pool::dial::Sockets;
use crate::protocol::{Key, Reply, Request};
use crate::route::pool::Site;
use crate::route::{
    Answer, Context, Invalidation, Node, Origin, Plan, ProxyState, Route, Traits, Walk, WorkerState,
};

/// Every server is simulated by a store.
const CONFIG: &str = "
    listen = [{ address = '127.0.0.1:1', pool = 'a' }]
    [pools]
    a.servers = ['127.0.0.1:2']
    b.servers = ['127.0.0.1:3']
    c.servers = ['127.0.0.1:4']
    three = { servers = ['127.0.0.1:5', '127.0.0.1:6', '127.0.0.1:7'], replicas = 2 }
    cache.embedded.memory = '8MiB'";
const NAMES: &str = "local a, b, c, cache = pools.a, pools.b, pools.c, pools.cache";
/// The Unix time at which each test starts.
const START: Duration = Duration::from_secs(2_000_000_000);

#[derive(Default)]
struct Script {
    /// The rest of the row's second column.
    expected: RefCell<VecDeque<String>>,
    sent: RefCell<Vec<String>>,
    replies: RefCell<Vec<String>>,
    released: Notify,
    /// What lies behind each child.
    pools: RefCell<HashMap<String, Rc<Node>>>,
}

impl Script {
    /// Records what a child was sent. Returns whether to hold the reply, and the reply if one is set.
    fn hear(&self, sent: String) -> (bool, Option<Reply>) {
        let expected = self.expected.borrow_mut().pop_front().unwrap_or_default();
        let Some((_, reply)) = expected.split_once(" = ") else {
            self.sent.borrow_mut().push(sent);
            return (false, None);
        };
        self.sent.borrow_mut().push(format!("{sent} = {reply}"));
        let set = Some(reply.trim_start_matches("later").trim()).filter(|it| !it.is_empty());
        (reply.starts_with("later"), set.map(text::reply))
    }

    async fn answer(&self, sent: String, stored: impl Future<Output = Reply>) -> Reply {
        let (is_held, set) = self.hear(sent);
        let reply = if let Some(reply) = set { reply } else { stored.await };
        if is_held {
            self.released.notified().await;
        }
        reply
    }
}

struct Child {
    name: String,
    pool: Rc<Node>,
    script: Rc<Script>,
}

impl Route for Child {
    fn describe(&self) -> String {
        self.name.clone()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        Vec::new()
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        self.pool.plan(request, walk).under(this)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        let sent = format!("{} {}", self.name, text::of_request(request));
        Box::pin(self.script.answer(sent, self.pool.call(request, context)))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let verb = if how.passed_over { "owe" } else { "invalidate" };
        let mut sent = format!("{} {verb} {}", self.name, String::from_utf8_lossy(key));
        if !how.written.is_empty() {
            sent += &format!(" +{}", how.written.len());
        }
        Box::pin(self.script.answer(sent, async move {
            // No keeper runs here, so a key that the pool really owed would be owed for good.
            if how.passed_over {
                return Reply::miss();
            }
            self.pool.invalidate(key, how, context).await
        }))
    }

    fn traits(&self, traits: &mut Traits) {
        traits.zone = Some(self.name.as_str().into());
    }
}

/// One worker of one proxy, which is in the zone of `c`.
pub struct Rig {
    tasks: LocalSet,
    routes: Routes,
    pub worker: Rc<WorkerState>,
    script: Rc<Script>,
    runtime: Rc<Runtime>,
}

/// Plays the table through `route.` and `tree`.
#[track_caller]
pub fn play(tree: &str, table: &str) {
    Rig::new(tree).play(table);
}

impl Rig {
    pub fn new(tree: &str) -> Self {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let clock = runtime.block_on(async { Clock::starting_at(START) });
        Self::of(ProxyState::new(Host::new(clock, 1, Box::new(Sockets))), runtime.into(), tree)
    }

    /// Another worker of the same proxy, with children of its own.
    pub fn sibling(&self, tree: &str) -> Self {
        Self::of(self.worker.proxy.clone(), self.runtime.clone(), tree)
    }

    fn of(proxy: Arc<ProxyState>, runtime: Rc<Runtime>, tree: &str) -> Self {
        let _paused = runtime.enter();
        let (config, none) = (Config::from_text(CONFIG).unwrap().into(), Discovered::new());
        let built = Generation::build(proxy.clone(), config, None, &none, Backing::Simulated);
        let (worker, script) = (WorkerState::new(proxy), Rc::<Script>::default());
        let (zone, marks_tokens) = (Some("c".into()), Rc::default());
        let site = &mut Site { worker: worker.clone(), zone, marks_tokens, reached: Vec::new() };
        let child = |name: &str, pool: &Rc<Node>| {
            script.pools.borrow_mut().insert(name.into(), pool.clone());
            Child { name: name.into(), pool: pool.clone(), script: script.clone() }
        };
        let (source, pools) = (format!("{NAMES} return route.{tree}"), &built.unwrap().pools);
        let routes = testing::compile(source, pools, &["first", "second"], site, child).unwrap();
        Self { tasks: LocalSet::new(), routes, worker, script, runtime: runtime.clone() }
    }

    pub fn run<T>(&self, future: impl Future<Output = T>) -> T {
        self.tasks.block_on(&self.runtime, future)
    }

    pub fn context(&self, client: u64) -> Context {
        let _paused = self.runtime.enter();
        let listener = if client == 1 { "first" } else { "second" }.into();
        let origin = Rc::new(Origin { client, peer: None, listener, pool: None });
        Context::new(self.worker.clone(), origin, self.worker.host().clock.now())
    }

    /// Calls the tree outside a table. Returns what the children were sent, and the reply.
    pub fn ask(&self, command: &str) -> (String, Reply) {
        let reply = self.run(self.routes.root.call(&text::request(command), &self.context(1)));
        (self.script.sent.take().join("; "), reply)
    }

    /// The replies of a pool's servers, sorted.
    pub fn on_each_server(&self, pool: &str, command: &str) -> Vec<String> {
        let (pool, request) = (self.script.pools.borrow()[pool].clone(), text::request(command));
        let ask =
            |server: &Node| text::of_reply(&self.run(server.call(&request, &self.context(1))));
        let mut replies = Vec::from_iter(pool.route.branches().iter().map(|(_, it)| ask(it)));
        replies.sort();
        replies
    }

    #[track_caller]
    pub fn play(&self, table: &str) -> &Self {
        let mut rows = Vec::<[String; 3]>::new();
        for line in text::expand(table).lines().filter(|line| !line.trim().is_empty()) {
            let cells = Vec::from_iter(line.split('|').map(str::trim));
            if !cells[0].is_empty() {
                rows.push(Default::default());
            }
            for (column, cell) in rows.last_mut().unwrap().iter_mut().zip(cells) {
                *column += if column.is_empty() || cell.is_empty() { "" } else { "; " };
                *column += cell;
            }
        }
        for (number, [step, sent, replies]) in (1..).zip(rows) {
            self.script.expected.replace(sent.split("; ").map(String::from).collect());
            self.run(self.step(&step));
            let got = [&self.script.sent, &self.script.replies].map(|it| it.take().join("; "));
            assert!(
                text::matches(&sent, &got[0]) && text::matches(&replies, &got[1]),
                "row {number}, {step}\nwanted {sent} | {replies}\n   got {}",
                got.join(" | ")
            );
        }
        self
    }

    async fn step(&self, step: &str) {
        let named = step.strip_prefix('@').and_then(|it| it.split_once(' '));
        let (client, step) = named.map_or((1, step), |(client, it)| (client.parse().unwrap(), it));
        let (root, script, context) =
            (self.routes.root.clone(), self.script.clone(), self.context(client));
        let end = move |reply| script.replies.borrow_mut().push(text::of_reply(&reply));
        match step.split_once(' ').unwrap_or((step, "")) {
            ("release", _) => self.script.released.notify_waiters(),
            ("wait", time) => tokio::time::sleep(humantime::parse_duration(time).unwrap()).await,
            ("plan", command) => {
                let outcome = self.plan(&text::request(command), &context);
                self.script.replies.borrow_mut().push(outcome);
            }
            (verb @ ("invalidate" | "owe"), key) => {
                let how = Invalidation { written: Vec::new(), passed_over: verb == "owe" };
                let key = Key::new(key.as_bytes());
                spawn_local(
                    async move { end(root.invalidate(&key, &how, &context.aside()).await) },
                );
            }
            _ => {
                let request = text::request(step);
                spawn_local(async move { end(root.call(&request, &context).await) });
            }
        }
        // A paused clock moves on only once every task waits.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }

    fn plan(&self, request: &Request, context: &Context) -> String {
        let name = |node: &Node| node.route.describe().split(' ').next().unwrap().to_owned();
        let mut walk = Walk::new(&self.worker, &context.journey.origin, context.now());
        let (leaf, fallback) = match self.routes.root.plan(request, &mut walk) {
            Plan::Answered => return text::of_reply(&walk.reply.unwrap()),
            Plan::Call(called) => return format!("call {}", name(&called.route)),
            Plan::Send { leaf, fallback } => (leaf, fallback),
        };
        let terms = walk.terms.unwrap_or_default();
        let sent = text::of_request(terms.request.as_ref().unwrap_or(request));
        let reply = self.script.hear(format!("{} {sent}", leaf.pool)).1.unwrap_or_default();
        let verdict = match (terms.has_checks(), terms.accept(&reply)) {
            (false, _) => "plain",
            (true, true) => "accepted",
            (true, false) => "refused",
        };
        format!("{verdict} {}", name(&fallback))
    }
}
