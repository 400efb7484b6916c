//! The admin port: metrics, health checks and the status page, over read-only HTTP/1.
//!
//! It shares a thread with the loop that accepts clients, so reports are made on other threads.

mod explain;
mod history;
mod metrics;
mod page;
mod query;
mod refill;
mod sightings;
mod status;
pub mod tools;

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};

use self::history::History;
use self::query::Query;
use self::tools::Ends;
use crate::generation::Proxy;
use crate::logging::limited;

const MOST_CONNECTIONS: usize = 64;
const MOST_HEADER_BYTES: usize = 32 << 10;
/// Also how long a connection may sit idle between requests.
const HEADER_DEADLINE: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

type Body = UnsyncBoxBody<Bytes, Infallible>;
type Response = hyper::Response<Body>;

struct Admin {
    proxy: Arc<Proxy>,
    history: History,
    /// One report is made at a time, however many are asked for.
    reporting: Arc<Semaphore>,
    /// Apart from reports, so that a slow script delays no scrape.
    explaining: Arc<Semaphore>,
    /// Apart from both, since it waits for servers.
    inspecting: Arc<Semaphore>,
}

/// Serves until it is dropped. It must run in a `LocalSet`.
pub async fn serve(listener: TcpListener, proxy: Arc<Proxy>) {
    let [reporting, explaining, inspecting] = [(); 3].map(|()| Arc::new(Semaphore::new(1)));
    let admin =
        Rc::new(Admin { proxy, history: History::default(), reporting, explaining, inspecting });
    tokio::join!(admin.history.keep(&admin.proxy), accept(listener, admin.clone()));
}

async fn accept(listener: TcpListener, admin: Rc<Admin>) {
    let mut open: Vec<JoinHandle<()>> = Vec::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                open.retain(|connection| !connection.is_finished());
                // The oldest gives way, so that stalled clients cannot shut out a health check.
                if open.len() == MOST_CONNECTIONS {
                    open.remove(0).abort();
                }
                open.push(spawn_local(converse(stream, admin.clone())));
            }
            Err(error) => {
                limited!(warn, %error, "cannot accept on the admin port");
                // Descriptors have run out, most likely, and here too the oldest gives way.
                open.retain(|connection| !connection.is_finished());
                if open.len() > 1 {
                    let oldest = open.remove(0);
                    oldest.abort();
                    let _ = oldest.await;
                    continue;
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn converse(stream: TcpStream, admin: Rc<Admin>) {
    let (Ok(peer), Ok(own)) = (stream.peer_addr(), stream.local_addr()) else { return };
    let ends = Ends { peer: peer.ip(), own: own.ip() };
    let service = service_fn(|request: hyper::Request<hyper::body::Incoming>| {
        let (admin, (head, _)) = (admin.clone(), request.into_parts());
        async move { Ok::<_, Infallible>(admin.answer(&head, ends).await) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
    http.max_buf_size(MOST_HEADER_BYTES).half_close(true);
    // A client that leaves or talks nonsense harms only itself.
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}

impl Admin {
    async fn answer(&self, Parts { method, uri, headers, .. }: &Parts, ends: Ends) -> Response {
        if method != Method::GET && method != Method::HEAD {
            let mut refusal = plain(StatusCode::METHOD_NOT_ALLOWED, "the admin port is read-only");
            refusal.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return refusal;
        }
        let query = Query(uri.query().unwrap_or_default().into());
        match uri.path() {
            "/healthz" => plain(StatusCode::OK, "ok"),
            "/readyz" if self.proxy.ready.load(Relaxed) => plain(StatusCode::OK, "ready"),
            "/readyz" => plain(StatusCode::SERVICE_UNAVAILABLE, "not ready"),
            "/safe-to-restart" => {
                let (status, text) = refill::safety(&self.proxy, uri.query()).await;
                plain(status, &text)
            }
            "/metrics" => {
                self.make(&self.reporting, PROMETHEUS, |proxy| Ok(metrics::render(proxy))).await
            }
            "/status" => {
                let past = self.history.past();
                let status = move |proxy: &Proxy| Ok(status::of(proxy, &past).to_string());
                self.make(&self.reporting, JSON, status).await
            }
            "/explain" => {
                self.make(&self.explaining, JSON, move |proxy| explain::answer(proxy, &query)).await
            }
            tool @ ("/top" | "/watch" | "/inspect") => {
                match tools::refusal(&self.proxy, ends, headers) {
                    Some(refusal) => refusal,
                    None => self.serve_tool(tool, query).await,
                }
            }
            path => match page::FILES.iter().find(|file| file.0 == path) {
                Some(&(_, kind, text)) => respond(StatusCode::OK, kind, text),
                None => plain(
                    StatusCode::NOT_FOUND,
                    "try /, /metrics, /status, /explain, /safe-to-restart, /healthz or /readyz",
                ),
            },
        }
    }

    async fn serve_tool(&self, path: &str, query: Query) -> Response {
        let stream = match path {
            "/top" => tools::top::answer(&self.proxy, &query),
            "/watch" => tools::watch::answer(&self.proxy, &query),
            _ => {
                let (walk, looking) = tools::inspect::begin(query);
                return tokio::join!(self.make(&self.inspecting, JSON, walk), looking).0;
            }
        };
        stream.unwrap_or_else(|mistake| plain(StatusCode::BAD_REQUEST, &mistake))
    }

    /// Makes a body on another thread, once it is its turn. An error is the client's mistake.
    async fn make(
        &self,
        turns: &Arc<Semaphore>,
        kind: &'static str,
        body: impl FnOnce(&Proxy) -> Result<String, String> + Send + 'static,
    ) -> Response {
        let (proxy, turn) = (self.proxy.clone(), turns.clone().acquire_owned().await);
        let made = spawn_blocking(move || {
            // Held here, because the work goes on even if the client leaves.
            let _turn = turn;
            body(&proxy)
        });
        match made.await {
            Ok(Ok(text)) => respond(StatusCode::OK, kind, text),
            Ok(Err(mistake)) => plain(StatusCode::BAD_REQUEST, &mistake),
            Err(error) => plain(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        }
    }
}

fn plain(status: StatusCode, line: &str) -> Response {
    respond(status, TEXT, format!("{line}\n"))
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    respond_with(status, kind, Full::new(body.into()).boxed_unsync())
}

fn respond_with(status: StatusCode, kind: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
