//! One thread's route tree for a generation.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::Generation;
use crate::config::Listener;
use crate::lua::{self, Routes, Script};
use crate::meter::{Event, Meter};
use crate::pool::Server;
use crate::protocol::{Key, Reply, Request};
use crate::route::pool::Site;
use crate::route::{Explanation, Origin, WorkerState};
use crate::units::no_such;

pub struct Tree {
    pub generation: Arc<Generation>,
    pub worker: Rc<WorkerState>,
    pub routes: Routes,
    /// For requests that no prefix claims.
    pub meter: Arc<Meter>,
    servers: Vec<Rc<Server>>,
}

impl Generation {
    pub(super) fn compile(
        &self,
        worker: &Rc<WorkerState>,
    ) -> Result<(Routes, Vec<Rc<Server>>), String> {
        let config = &self.config;
        let zone = config.zone.as_deref().map(Rc::from);
        let mut site =
            Site { worker: worker.clone(), zone, marks_tokens: Rc::default(), reached: Vec::new() };
        let sources = config.sources.clone();
        let script = config.routes.clone().map(|path| Script {
            path,
            read: Rc::new(move |path| sources.read(path)),
            limits: lua::Limits {
                memory: config.limits.lua_memory.bytes(),
                time: config.limits.lua_time.duration(),
            },
        });
        let listeners =
            config.listeners.iter().map(|it| (it.name.clone(), it.pool.clone())).collect();
        let routes = lua::compile(script, &self.pools, listeners, self.number, &mut site)?;
        let mut seen = HashSet::new();
        site.reached.retain(|server| seen.insert(server.health.id));
        Ok((routes, site.reached))
    }

    /// The listener of that name, or the first if there is no name.
    pub fn origin(&self, listener: Option<&str>) -> Result<Rc<Origin>, String> {
        let listeners = &self.config.listeners;
        let found = listeners.iter().find(|it| listener.is_none_or(|name| *it.name == *name));
        let known = listeners.iter().map(|it| &*it.name);
        let found =
            found.ok_or_else(|| no_such("listener", listener.unwrap_or_default(), known))?;
        Ok(Tree::origin(0, None, found))
    }
}

impl Tree {
    pub fn new(generation: Arc<Generation>, worker: Rc<WorkerState>) -> Result<Rc<Self>, String> {
        let (routes, servers) = generation.compile(&worker)?;
        let meter = worker.host().meters.route("default");
        Ok(Rc::new(Self { generation, worker, routes, meter, servers }))
    }

    /// A tree that shares no connection with a worker's.
    pub fn apart(generation: Arc<Generation>) -> Result<Rc<Self>, String> {
        let worker = WorkerState::new(generation.state.clone());
        Self::new(generation, worker)
    }

    pub fn origin(client: u64, peer: Option<SocketAddr>, listener: &Listener) -> Rc<Origin> {
        Rc::new(Origin {
            client,
            peer,
            listener: listener.name.clone(),
            pool: listener.pool.clone(),
        })
    }

    pub fn explain(&self, request: &Request, origin: Rc<Origin>) -> Explanation {
        let mut explanation = self.explanation(&request.key, origin);
        self.routes.root.explain(request, &mut explanation);
        explanation
    }

    /// One that has yet to walk.
    pub fn explanation(&self, key: &Key, origin: Rc<Origin>) -> Explanation {
        Explanation::new(key, origin, &self.worker.host().meters.mask)
    }

    /// `flush_all` on every server of every pool, or of the one pool that the listener is tied to.
    pub async fn flush(&self, delay: i32, origin: &Origin) -> Reply {
        let proxy = &self.worker.proxy;
        proxy.host.meters.count(Event::Flush);
        let pool = origin.pool.as_deref().and_then(|name| self.generation.pool(name));
        let servers = self.servers.iter().filter(|server| {
            pool.is_none_or(|pool| pool.all_members().any(|it| it.health.id == server.health.id))
        });
        let servers = Vec::from_iter(servers);
        proxy.errands.finish().await;
        let pools =
            self.generation.pools.iter().filter(|it| pool.is_none_or(|own| own.name == it.name));
        pools.clone().for_each(|it| it.curve.flush(delay, &proxy.host.clock));
        let layouts = Vec::from_iter(pools.filter_map(|it| it.layouts.as_ref()));
        // The flush empties the witnesses: they are read before it, and posted to after it.
        join_all(layouts.iter().map(|it| it.await_clearance(proxy.host.clock.now()))).await;
        let reply = proxy.overlaps.flushing(Server::flush_all(&servers, delay)).await;
        join_all(layouts.iter().map(|it| it.flush_phantoms(proxy.host.clock.now()))).await;
        proxy.changes.note_flush();
        reply
    }
}
