//! `shuntly top`, `watch` and `inspect`, which ask a running proxy through its admin port.

mod format;
pub mod inspect;
pub mod top;
pub mod watch;

use std::error::Error;
use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::{StatusCode, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::admin::tools::HEADER;
use crate::net::Address;
use crate::supervisor;
use crate::units::MIB;

/// A proxy that streams says something each second, so this much silence is worth a note.
const SILENCE: Duration = Duration::from_secs(3);
/// `inspect` may wait for several stalled servers in turn.
const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_LINE: usize = 16 * MIB;

#[derive(clap::Args)]
struct AdminPort {
    /// The proxy's admin port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9150")]
    admin: Address,
}

/// Each parameter's name, and its value if it was given.
type Parameters<'a> = &'a [(&'a str, Option<Vec<u8>>)];

fn text(value: Option<impl ToString>) -> Option<Vec<u8>> {
    value.map(|value| value.to_string().into())
}

impl AdminPort {
    /// Calls `on_open` once the proxy has agreed, and `each` with each line of JSON until it breaks.
    fn follow<T: DeserializeOwned>(
        &self,
        path: &str,
        parameters: Parameters<'_>,
        on_open: impl FnOnce(),
        mut each: impl FnMut(T) -> Result<ControlFlow<()>, String>,
    ) -> Result<(), String> {
        let following = async {
            let mut body = self.wait(self.open(path, parameters)).await??;
            on_open();
            let mut rest = Vec::new();
            while rest.len() < LONGEST_LINE
                && let Some(Ok(frame)) = self.wait(body.frame()).await?
            {
                rest.extend(frame.into_data().unwrap_or_default());
                let whole = memchr::memrchr(b'\n', &rest).map_or(0, |end| end + 1);
                for value in serde_json::Deserializer::from_slice(&rest[..whole]).into_iter() {
                    if each(value.map_err(|_| "its answer is not shuntly's")?)?.is_break() {
                        return Ok(());
                    }
                }
                rest.drain(..whole);
            }
            Err::<_, Box<dyn Error>>("it closed the connection".into())
        };
        let followed = supervisor::runtime()?.block_on(following);
        followed.map_err(|error| format::tame(&format!("{}: {error}", self.admin)))
    }

    /// Without the note, a frozen proxy would pass for an idle one, and its last view for the present.
    async fn wait<T>(&self, answer: impl Future<Output = T>) -> Result<T, &'static str> {
        let mut answer = pin!(answer);
        if let Ok(answer) = timeout(SILENCE, &mut answer).await {
            return Ok(answer);
        }
        eprintln!("{} has not answered for {} s; still waiting", self.admin, SILENCE.as_secs());
        timeout(PATIENCE - SILENCE, answer).await.map_err(|_| "it does not answer")
    }

    async fn open(
        &self,
        path: &str,
        parameters: Parameters<'_>,
    ) -> Result<Incoming, Box<dyn Error>> {
        let Address::Tcp(host, port) = &self.admin else {
            return Err("the admin address must be `host:port`".into());
        };
        let hint = |error| format!("{error}; give the proxy's admin port with --admin");
        let stream =
            TcpStream::connect((&**host, *port)).await.map_err(|it| hint(it.to_string()))?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::task::spawn_local(connection);
        let pairs = parameters.iter().filter_map(|(name, value)| {
            Some(format!("{name}={}", percent_encode(value.as_ref()?, NON_ALPHANUMERIC)))
        });
        let request = hyper::Request::get(format!("{path}?{}", Vec::from_iter(pairs).join("&")))
            .header(header::HOST, self.admin.to_string())
            .header(HEADER, "1")
            .body(Empty::<Bytes>::new())?;
        let response = sender.send_request(request).await.map_err(|it| hint(it.to_string()))?;
        match response.status() {
            StatusCode::OK => Ok(response.into_body()),
            StatusCode::NOT_FOUND => {
                Err(format!("it has no {path}; is it an older release?").into())
            }
            status => {
                let body = Limited::new(response.into_body(), 1024).collect().await;
                let body = body.map_or(status.to_string().into(), |it| it.to_bytes());
                Err(String::from_utf8_lossy(body.trim_ascii()).into())
            }
        }
    }
}

/// Prints text from the proxy.
fn show(text: &str) -> Result<(), String> {
    super::print(&format::tame(text))
}

fn show_json(value: &impl serde::Serialize) -> Result<(), String> {
    show(&(serde_json::to_string(value).map_err(|error| error.to_string())? + "\n"))
}
