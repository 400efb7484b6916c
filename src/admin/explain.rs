//! `/explain`: where the serving config sends a key. No server is contacted.
//!
//! Trees are built on one lasting thread, because the meters keep a copy of every counter for
//! each thread that has ever built one.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use hyper::StatusCode;
use serde_json::json;
use tokio::sync::oneshot;

use crate::generation::{Generation, Tree};
use crate::logging::printable;
use crate::pool::Servers;
use crate::protocol::{Command, Key, Request};
use crate::units::suggest;

const MOST_WAITING: usize = 16;

type Answer = Result<String, (StatusCode, String)>;
type Job = (Arc<Generation>, String, oneshot::Sender<Answer>);

#[derive(Default)]
pub struct Explainer(OnceCell<SyncSender<Job>>);

impl Explainer {
    /// The explanation as JSON, or why there is none.
    pub async fn explain(&self, generation: Arc<Generation>, query: &str) -> Answer {
        let busy =
            || (StatusCode::SERVICE_UNAVAILABLE, "too busy to explain; try again".to_owned());
        let (answer, answered) = oneshot::channel();
        self.0
            .get_or_init(start)
            .try_send((generation, query.into(), answer))
            .map_err(|_| busy())?;
        answered.await.map_err(|_| busy())?
    }
}

fn start() -> SyncSender<Job> {
    let (jobs, queue) = mpsc::sync_channel::<Job>(MOST_WAITING);
    let work = move || {
        for (generation, query, answer) in queue {
            let explained = explain(generation, &query);
            let _ = answer.send(explained.map_err(|cause| (StatusCode::BAD_REQUEST, cause)));
        }
    };
    if let Err(error) = std::thread::Builder::new().name("explain".into()).spawn(work) {
        tracing::error!(%error, "cannot start the thread that explains keys");
    }
    jobs
}

fn explain(generation: Arc<Generation>, query: &str) -> Result<String, String> {
    let key = parameter(query, "key").ok_or("give a key, as in /explain?key=user:1")?;
    let command = parameter(query, "command").map_or(Ok(Command::Get), |name| command(&name))?;
    let listener =
        parameter(query, "listener").map(|name| String::from_utf8_lossy(&name).into_owned());
    let origin = generation.origin(listener.as_deref())?;
    let tree = Tree::new(generation, &mut Servers::default())?;
    let explanation = tree.explain(&Request::new(command, Key::new(&key)), origin);
    let mut answer = json!(explanation);
    answer["text"] = explanation.text().into();
    Ok(answer.to_string())
}

fn command(name: &[u8]) -> Result<Command, String> {
    Command::named(name).ok_or_else(|| {
        let (name, known) = (printable(name), Command::ALL.into_iter().map(Command::name));
        format!("there is no command {name:?}; {}", suggest(&name, known))
    })
}

/// The bytes of a query's parameter, unless it is absent or empty.
fn parameter(query: &str, name: &str) -> Option<Vec<u8>> {
    let (_, value) = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name)?;
    Some(value.as_bytes().to_vec()).filter(|value| !value.is_empty())
}
