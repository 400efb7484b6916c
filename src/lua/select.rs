//! `route.select`: a Lua function picks the route, for every command.
//!
//! The call is made as cheap as it can be: the key is its one argument, the request table is
//! reused, other fields are fetched only if read, and the route comes back as a number.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use mlua::{BorrowedBytes, Function, Lua, Table, Value};

use super::builder::Builder;
use super::function::{failed, masked, place};
use super::message;
use super::sandbox::{Budget, describe};
use super::value::{LuaRoute, NUMBERS};
use crate::buffer::Bytes;
use crate::protocol::{Command, Key, Request};
use crate::route::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Plan, Route, Traits, Walk, fan_out,
};
use crate::sys::lua::TextFunction;

const CALLER: &str = "
local pick, numbers, field = ...
local req = setmetatable({}, { __index = function(_, name) return field(name) end })
return function(key)
  req.key = key
  local route = pick(req)
  return numbers[route] or { route }
end";

/// What the function may read of the request besides its key, overwritten for each call.
type Current = RefCell<(Request, Rc<Origin>)>;

pub struct Select {
    caller: TextFunction,
    place: String,
    current: Rc<Current>,
    builder: Weak<Builder>,
    budget: Budget,
}

impl Select {
    pub fn new(
        lua: &Lua,
        pick: Function,
        builder: &Rc<Builder>,
        budget: Budget,
    ) -> mlua::Result<Self> {
        let current = Rc::<Current>::default();
        let seen = current.clone();
        let field = lua.create_function(move |lua, name: BorrowedBytes| {
            let (request, origin) = &*seen.borrow();
            message::request_field(lua, request, origin, &name)
        })?;
        let numbers: Table = lua.named_registry_value(NUMBERS)?;
        let caller = lua.load(CALLER).set_name("=route.select").call((&pick, numbers, field))?;
        let caller = TextFunction::new(lua, caller)?;
        Ok(Self { caller, place: place(&pick), current, builder: Rc::downgrade(builder), budget })
    }

    async fn pick_in_turn(&self, request: &Request, context: &Context) -> Result<Rc<Node>, String> {
        let (scripts, origin) = (context.scripts(), &context.journey.origin);
        scripts.wait(origin.client).await;
        let picked = self.pick(request, origin);
        scripts.note(origin.client, self.budget.rings());
        if picked.is_err() {
            self.budget.clean_up().await;
        }
        picked
    }

    #[inline]
    fn pick(&self, request: &Request, origin: &Rc<Origin>) -> Result<Rc<Node>, String> {
        {
            let (seen, seen_origin) = &mut *self.current.borrow_mut();
            Request {
                command: seen.command,
                flags: seen.flags,
                ttl: seen.ttl,
                delta: seen.delta,
                ..
            } = *request;
            (seen.value, *seen_origin) = (request.value.clone(), origin.clone());
        }
        let picked = self.budget.run(|| self.caller.call(&request.key));
        self.current.borrow_mut().0.value = Bytes::default();
        let returned = match picked.map_err(|error| describe(&error))? {
            Value::Integer(number) => {
                let node = self.builder.upgrade().and_then(|builder| builder.node(number as usize));
                return node.ok_or_else(|| "the route is gone".into());
            }
            boxed => boxed
                .as_table()
                .and_then(|table| table.raw_get::<Value>(1).ok())
                .unwrap_or_default(),
        };
        LuaRoute::node(&returned).ok_or_else(|| {
            format!("{}: the function returned {}, not a route", self.place, returned.type_name())
        })
    }
}

impl Route for Select {
    fn describe(&self) -> String {
        format!("select {}", self.place)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        Vec::new()
    }

    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        let (scripts, client) = (&walk.worker.turns.scripts, walk.origin.client);
        if !scripts.is_open(client) {
            return Plan::call(this);
        }
        let picked = self.pick(request, walk.origin);
        scripts.note(client, self.budget.rings());
        match picked {
            Ok(route) => route.plan(request, walk),
            Err(cause) => {
                walk.reply = Some(failed(&cause, &self.place, walk.worker.host()));
                Plan::Answered
            }
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async {
            match self.pick_in_turn(request, context).await {
                Ok(route) => route.call(request, context).await,
                Err(cause) => failed(&cause, &self.place, context.host()),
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
            // Wherever a delete would go, and wherever a read would.
            let [delete, get] =
                [Command::Delete, Command::Get].map(|it| Request::new(it, key.clone()));
            let for_deletes = self.pick_in_turn(&delete, context).await;
            let for_reads = self.pick_in_turn(&get, context).await;
            let routes = for_reads.iter().chain(&for_deletes);
            let reply = fan_out(routes, |route| route.invalidate(key, how, context)).await;
            for_deletes.map_or_else(|cause| failed(&cause, &self.place, context.host()), |_| reply)
        })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        match self.pick(request, &explanation.origin) {
            Ok(route) => route.explain(request, explanation),
            Err(cause) => {
                let cause = if explanation.is_masked { masked(&cause, &self.place) } else { cause };
                explanation.remark(&format!("fails: {cause}"));
            }
        }
    }

    fn traits(&self, traits: &mut Traits) {
        (traits.scripted, traits.forks) = (true, true);
    }
}
