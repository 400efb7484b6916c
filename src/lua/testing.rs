//! Lets a unit test write its route tree in Lua, over children of its own making.

use std::rc::Rc;

use super::builder::Builder;
use super::{Limits, Routes, Script};
use crate::pool::Pool;
use crate::route::pool::Site;
use crate::route::{Node, Route};

/// Like [`super::compile`], but the script sees what `wrap` makes of each pool.
pub fn compile<R: Route + 'static>(
    source: String,
    pools: &[Pool],
    listeners: &[&str],
    site: &mut Site,
    wrap: impl Fn(&str, &Rc<Node>) -> R,
) -> Result<Routes, String> {
    let listeners = listeners.iter().map(|&name| (name.into(), None)).collect();
    let mut builder = Builder::new(pools, listeners, 1, site);
    for index in 0..pools.len() {
        let pool = &builder.pools[index];
        builder.pools[index].node = builder.add(wrap(&pool.name, &pool.node))?;
    }
    let script = Script {
        path: "routes.lua".into(),
        read: Rc::new(move |_| Ok(source.clone().into())),
        limits: Limits { memory: 64 << 20, time: std::time::Duration::from_secs(10) },
    };
    let (builder, sandbox) = (Rc::new(builder), script.sandbox().map_err(|it| it.to_string())?);
    let root = script.run(&sandbox, &builder)?;
    Ok(Routes { root, all: builder.finish(), builder, sandbox: Some(sandbox.into()) })
}
