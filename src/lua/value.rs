//! A route as a script holds it.

use std::rc::Rc;

use mlua::{MetaMethod, Result, UserData, UserDataMethods, UserDataRef, Value};

use super::exchange::{LuaReply, LuaRequest};
use crate::route::Node;

/// The registry's table from each route made at load to its number.
pub const NUMBERS: &str = "route numbers";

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
        methods.add_async_function("send", |_, arguments| send(arguments));
    }
}

/// `route:send(req)`
async fn send((route, sent): (UserDataRef<LuaRoute>, Value)) -> Result<LuaReply> {
    let request = LuaRequest::of(&sent)?;
    let reply = request.send(route.0.clone())?.await;
    request.answered(reply)
}
