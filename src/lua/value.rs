//! A route as a script holds it.

use std::rc::Rc;

use mlua::{MetaMethod, Table, UserData, UserDataFields, UserDataMethods, Value};

use crate::route::Node;

/// The registry's table from each route made at load to its number.
pub const NUMBERS: &str = "route numbers";
/// The registry's table of what a route can do.
pub const METHODS: &str = "route methods";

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
    }

    fn add_fields<F: UserDataFields<Self>>(fields: &mut F) {
        fields.add_meta_field_with(MetaMethod::Index, |lua| {
            lua.named_registry_value::<Table>(METHODS)
        });
    }
}
