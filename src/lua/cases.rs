//! The Lua side of `shuntly test`: a file of cases, each run against a fresh set of pools.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use mlua::{Error, Function, Lua, Table, UserData, UserDataMethods, UserDataRef};

use super::sandbox::{Sandbox, describe};
use super::{Script, message};
use crate::meter::Outcome;
use crate::protocol::{Reply, Request};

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
}

struct LuaSubject(Rc<dyn Subject>);

impl UserData for LuaSubject {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_async_function("send", send);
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

pub struct Cases {
    sandbox: Sandbox,
    harness: Function,
    pub cases: Vec<(String, Function)>,
}

impl Cases {
    pub fn load(script: &Script) -> Result<Self, String> {
        let cases = Rc::new(RefCell::new(Vec::new()));
        let prepare = || {
            let (sandbox, cases) = (script.sandbox()?, cases.clone());
            let test = sandbox.lua.create_function(move |_, case: (String, Function)| {
                cases.borrow_mut().push(case);
                Ok(())
            })?;
            sandbox.lua.globals().set("test", test)?;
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
