//! `/explain`: where the serving config sends a key. No server is contacted.

use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::generation::{Proxy, Tree};
use crate::logging::printable;
use crate::protocol::{Command, Key, Request};
use crate::units::no_such;

/// The explanation as JSON, or the mistake in the query.
pub fn answer(proxy: &Proxy, query: &str) -> Result<String, String> {
    let generation = proxy.current.load_full();
    let key = parameter(query, "key").ok_or("give a key, as in /explain?key=user:1")?;
    let command = parameter(query, "command").map_or(Ok(Command::Get), |name| command(&name))?;
    let listener =
        parameter(query, "listener").map(|name| String::from_utf8_lossy(&name).into_owned());
    let origin = generation.origin(listener.as_deref())?;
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

/// The bytes of a query's parameter, unless it is absent or empty.
fn parameter(query: &str, name: &str) -> Option<Vec<u8>> {
    let value = query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    (!value.is_empty()).then(|| percent_decode_str(&value.replace('+', " ")).collect())
}
