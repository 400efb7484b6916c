//! The Lua side of `shuntly test`: a file of cases, each run against a fresh set of pools.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use mlua::{Error, Function, Lua, Table, UserData, UserDataMethods, UserDataRef, Value, Variadic};

use super::sandbox::{Sandbox, describe};
use super::{Script, arguments, message};
use crate::logging::printable;
use crate::meter::Outcome;
use crate::protocol::{Reply, Request};
use crate::units;

pub type Step<'a, T> = LocalBoxFuture<'a, Result<T, String>>;

/// What a case acts on.
pub trait Subject {
    /// Through the routes, or straight to the named pool.
    fn send(
        &self,
        request: Request,
        listener: Option<String>,
        pool: Option<String>,
    ) -> Step<'_, Reply>;
    /// Takes a pool, or one server by its address or name, down or brings it back.
    fn set_up(&self, target: String, up: bool) -> Step<'_, ()>;
    fn advance(&self, by: Duration) -> Step<'_, ()>;
}

struct LuaSubject(Rc<dyn Subject>);

impl UserData for LuaSubject {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_async_function("send", send);
        methods.add_async_function("ttl", ttl);
        methods.add_async_function(
            "advance",
            |_, (this, by): (UserDataRef<Self>, Value)| async move {
                let text = arguments::number(&by)
                    .map_or_else(|| by.to_string(), |it| Ok(format!("{it}s")))?;
                let by = units::duration(&text).map_err(Error::runtime)?;
                this.0.advance(by).await.map_err(Error::runtime)
            },
        );
        methods.add_async_function(
            "set_up",
            |_, (this, target, up): (UserDataRef<Self>, String, bool)| async move {
                this.0.set_up(target, up).await.map_err(Error::runtime)
            },
        );
    }
}

/// Returns the reply's fields as a plain table.
async fn send(
    lua: Lua,
    (this, fields, listener, pool): (
        UserDataRef<LuaSubject>,
        Table,
        Option<String>,
        Option<String>,
    ),
) -> mlua::Result<Table> {
    let request = message::derive(&Request { delta: 1, ..Request::default() }, &fields)?;
    let reply = this.0.send(request.clone(), listener, pool).await.map_err(Error::runtime)?;
    let (table, outcome) = (lua.create_table()?, Outcome::of(&request, &reply));
    for name in message::REPLY_FIELDS {
        table.set(name, message::reply_field(&lua, outcome, &reply, name.as_bytes())?)?;
    }
    Ok(table)
}

/// The seconds that an item has left, which are infinite if it never expires.
async fn ttl(
    _: Lua,
    (this, fields, pool): (UserDataRef<LuaSubject>, Table, Option<String>),
) -> mlua::Result<Value> {
    let key = message::derive(&Request::default(), &fields)?.key;
    let sending = this.0.send(Request::meta_get(key, b"tu"), None, pool);
    let reply = sending.await.map_err(Error::runtime)?;
    Ok(match reply.ttl {
        _ if !reply.is_ok() => Value::Nil,
        Some(seconds) => Value::Integer(seconds.into()),
        None => Value::Number(f64::INFINITY),
    })
}

/// The line that `print` writes, in which a key or value cannot pass for anything else.
fn line(parts: &[Value]) -> mlua::Result<String> {
    let text = |part: &Value| match part.as_string() {
        Some(text) => Ok(printable(&text.as_bytes())),
        None => part.to_string().map(|text| printable(text.as_bytes())),
    };
    Ok(parts.iter().map(text).collect::<mlua::Result<Vec<_>>>()?.join("\t") + "\n")
}

pub struct Cases {
    sandbox: Sandbox,
    harness: Function,
    pub cases: Vec<(String, Function)>,
}

impl Cases {
    pub fn load(script: &Script, print: fn(&str) -> Result<(), String>) -> Result<Self, String> {
        let cases = Rc::new(RefCell::new(Vec::new()));
        let prepare = || {
            let (sandbox, cases) = (script.sandbox()?, cases.clone());
            let test = sandbox.lua.create_function(move |_, case: (String, Function)| {
                cases.borrow_mut().push(case);
                Ok(())
            })?;
            sandbox.lua.globals().set("test", test)?;
            let print = sandbox.lua.create_function(move |_, parts: Variadic<Value>| {
                print(&line(&parts)?).map_err(Error::runtime)
            })?;
            sandbox.lua.globals().set("print", print)?;
            let harness =
                sandbox.lua.load(include_str!("cases.lua")).set_name("=shuntly test").eval()?;
            Ok((sandbox, harness))
        };
        let (sandbox, harness) = prepare().map_err(|error| describe(&error))?;
        script.load(&sandbox)?;
        Ok(Self { sandbox, harness, cases: cases.take() })
    }

    pub async fn run(&self, case: &Function, subject: Rc<dyn Subject>) -> Result<(), String> {
        let running = self.harness.call_async((case, LuaSubject(subject)));
        self.sandbox.budget().run_async(running).await.map_err(|error| describe(&error))
    }
}
