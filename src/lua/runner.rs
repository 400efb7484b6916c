//! Runs `route.custom` functions in coroutines that are used again and again.
//!
//! To send, a function yields what it wants sent, and is resumed with the replies.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use mlua::{Error, Function, Lua, Result, Table, Thread, Value, WeakLua};

use super::arguments;
use super::exchange::{Call, Calls, Held, MOST_MESSAGES};
use super::sandbox::{Budget, describe};
use super::value::{LuaRoute, METHODS};
use crate::buffer::{self, Charge};
use crate::route::Node;

/// The first value of a yield is one of these.
const RETURNED: u8 = 0;
const SEND: u8 = 1;
const ALL: u8 = 2;

const LIBRARY: &str = r#"
local yield, can_yield, error = coroutine.yield, coroutine.isyieldable, error

local function answered(failure, reply, position)
  if failure then error(failure, 0) end
  if position then return reply, position end
  return reply
end

local function sending(kind)
  return function(to, req)
    if not can_yield() then error("sending takes a request of route.custom", 0) end
    return answered(yield(kind, to, req))
  end
end

local function serve(body, req)
  while true do body, req = yield(0, (body(req))) end
end

return serve, { send = sending(1) }, sending(2), sending(3)"#;

/// An idle coroutine takes about a kilobyte, so those that are kept take a 64th of the memory.
const MEMORY_PER_IDLE: usize = 64 << 10;

/// What an item of a list takes while it waits, and about what it takes once it is sent.
const TARGET_BYTES: usize = 512;
const SEND_BYTES: usize = 4 << 10;
/// How many of a list are sent at a time if there is no room for all.
const FEW: usize = 4;

pub struct Runner {
    lua: WeakLua,
    budget: Budget,
    pub calls: Rc<Calls>,
    serve: Function,
    idle: RefCell<Vec<Thread>>,
    most_idle: usize,
}

impl Runner {
    /// Gives routes their `send`, and the `route` table its `all` and `first`.
    pub fn install(lua: &Lua, budget: Budget, route: &Table) -> Result<Rc<Self>> {
        let (serve, methods, all, first): (Function, Table, Function, Function) =
            lua.load(LIBRARY).set_name("=route.custom").call(())?;
        lua.set_named_registry_value(METHODS, methods)?;
        route.set("all", all)?;
        route.set("first", first)?;
        let (calls, idle) = (Rc::<Calls>::default(), RefCell::default());
        calls.install(lua)?;
        Ok(Rc::new(Self {
            lua: lua.weak(),
            calls,
            serve,
            idle,
            most_idle: budget.memory() / MEMORY_PER_IDLE,
            budget,
        }))
    }

    /// Returns what the function does. A coroutine that fails, or is given up, is not used again.
    pub async fn run(&self, function: &Function, call: &Call) -> Result<Value> {
        let (scripts, client) = (call.context.scripts(), call.context.journey.origin.client);
        scripts.wait(client).await;
        let idle = self.idle.borrow_mut().pop();
        let thread =
            idle.map_or_else(|| self.lua.upgrade().create_thread(self.serve.clone()), Ok)?;
        let mut yielded = self.budget.resume(&thread, (function, call.given()));
        loop {
            scripts.note(client, self.budget.rings());
            let (kind, to, request): (u8, Value, Value) = yielded?;
            let answer = match kind {
                RETURNED => {
                    let mut idle = self.idle.borrow_mut();
                    if idle.len() < self.most_idle {
                        idle.push(thread);
                    }
                    return Ok(to);
                }
                SEND => self.send(to, request).await,
                ALL => Box::pin(self.all(to, request)).await,
                _ => Box::pin(self.first(to, request)).await,
            };
            scripts.wait(client).await;
            yielded = match answer {
                Ok((reply, position)) => self.budget.resume(&thread, (false, reply, position)),
                Err(error @ Error::MemoryError(_)) => return Err(error),
                Err(error) => self.budget.resume(&thread, describe(&error)),
            };
        }
    }

    /// `route:send(req)`
    async fn send(&self, route: Value, request: Value) -> Result<(Value, Option<usize>)> {
        let route = LuaRoute::node(&route)
            .ok_or_else(|| Error::runtime("`send` is a method, as in `pools.main:send(req)`"))?;
        let request = self.calls.request(&request)?;
        request.count_send()?;
        Ok((Value::LightUserData(request.answered(request.send(&route).await)?), None))
    }

    /// Each item of the list is a route, which gets `shared`, or a pair `{ route, req }`.
    fn targets(&self, list: Value, shared: Value) -> Result<Vec<(Rc<Node>, Held)>> {
        let list = list.as_table().ok_or_else(|| Error::runtime("expected a list of routes"))?;
        let target = |item: Result<Value>| {
            let (route, sent) = match item? {
                Value::Table(pair) => (pair.raw_get(1)?, pair.raw_get(2)?),
                route => (route, shared.clone()),
            };
            let route = arguments::route(&route, "each item").map_err(Error::runtime)?;
            Ok((route, self.calls.request(&sent)?))
        };
        let targets = list.sequence_values().take(MOST_MESSAGES + 1).map(target);
        let targets = targets.collect::<Result<Vec<_>>>()?;
        targets.iter().try_for_each(|(_, request)| request.count_send())?;
        Ok(targets)
    }

    /// `route.all(list, req)`: every reply, in the list's order.
    async fn all(&self, list: Value, shared: Value) -> Result<(Value, Option<usize>)> {
        let targets = self.targets(list, shared)?;
        let (count, mut replies) = (targets.len(), Vec::new());
        let _charge = Charge::new(count * TARGET_BYTES);
        let at_once = if buffer::has_room(count * SEND_BYTES) { count.max(FEW) } else { FEW };
        for group in targets.chunks(at_once) {
            replies.extend(join_all(group.iter().map(|(route, it)| it.send(route))).await);
        }
        let replies = targets.iter().zip(replies).map(|((_, it), reply)| it.answered(reply));
        let replies = replies.collect::<Result<Vec<_>>>()?;
        Ok((Value::Table(self.lua.upgrade().create_sequence_from(replies)?), None))
    }

    /// `route.first(list, req)`: the first reply that is no failure, and its position. The other
    /// requests still run to their end.
    async fn first(&self, list: Value, shared: Value) -> Result<(Value, Option<usize>)> {
        let start = |(position, (route, request)): (usize, (Rc<Node>, Held))| {
            tokio::task::spawn_local(async move { (position, request.send(&route).await, request) })
        };
        let mut running =
            FuturesUnordered::from_iter((1..).zip(self.targets(list, shared)?).map(start));
        let _charge = Charge::new(running.len() * SEND_BYTES);
        while let Some(Ok((position, reply, request))) = running.next().await {
            if !reply.is_failed() || running.is_empty() {
                return Ok((Value::LightUserData(request.answered(reply)?), Some(position)));
            }
        }
        Err(Error::runtime("route.first needs at least one route"))
    }
}
