//! `/explain`: where the serving config sends a key. No server is contacted.

use serde_json::json;

use super::query::Query;
use crate::generation::{Proxy, Tree};
use crate::logging::printable;
use crate::protocol::{Command, Key, Request};
use crate::units::no_such;

/// The explanation as JSON, or the mistake in the query.
pub fn answer(proxy: &Proxy, query: &Query) -> Result<String, String> {
    let generation = proxy.current.load_full();
    let key = query.bytes("key").ok_or("give a key, as in /explain?key=user:1")?;
    let command = query.bytes("command").map_or(Ok(Command::Get), |name| command(&name))?;
    let origin = generation.origin(query.text("listener").as_deref())?;
    let tree = Tree::apart(generation)?;
    let explanation = tree.explain(&Request::new(command, Key::new(&key)), origin);
    let mut answer = json!(explanation);
    answer["text"] = explanation.text().into();
    Ok(answer.to_string())
}

fn command(name: &[u8]) -> Result<Command, String> {
    Command::named(name)
        .ok_or_else(|| no_such("command", &printable(name), Command::ALL.map(Command::name)))
}
