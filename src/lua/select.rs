//! `route.select`: a Lua function picks the route, for every command.
//!
//! The call is made as cheap as it can be: the key is its one argument, the request table is
//! reused, other fields are fetched only if read, and the route comes back as a number.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use mlua::{BorrowedBytes, Function, IntoLua, Lua, Table, Value};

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
    caller: Function,
    place: String,
    current: Rc<Current>,
    builder: Weak<Builder>,
    budget: Budget,
}

struct KeyArgument<'a>(&'a [u8]);

impl IntoLua for KeyArgument<'_> {
    #[inline]
    fn into_lua(self, lua: &Lua) -> mlua::Result<Value> {
        lua.create_string(self.0).map(Value::String)
    }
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
        Ok(Self { caller, place: place(&pick), current, builder: Rc::downgrade(builder), budget })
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
        let picked = self.budget.run(|| self.caller.call::<Value>(KeyArgument(&request.key)));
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

    fn plan(&self, _: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        match self.pick(request, walk.origin) {
            Ok(route) => route.plan(request, walk),
            Err(cause) => {
                walk.reply = Some(failed(&cause, &self.place, walk.worker.host()));
                Plan::Answered
            }
        }
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(async {
            match self.pick(request, &context.journey.origin) {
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
            let [for_deletes, for_reads] = [Command::Delete, Command::Get]
                .map(|it| self.pick(&Request::new(it, key.clone()), &context.journey.origin));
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
