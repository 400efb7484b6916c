//! The admin port's side of `shuntly top`, `watch` and `inspect`.
//!
//! They show every key and client, so unlike the rest of the port they are guarded.

pub mod inspect;
pub mod top;
pub mod watch;

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{HeaderMap, StatusCode};
use ipnet::IpNet;
use tokio::task::spawn_blocking;

use super::{Response, plain, respond_with};
use crate::generation::Proxy;
use crate::meter::tap::{MOST_WATCHERS, Watcher};

/// No web page can send a header whose name starts with `Sec-`, not even to its own origin. So this
/// also keeps out a page whose host name has been pointed at the proxy.
pub const HEADER: &str = "sec-shuntly-tool";
const JSON_LINES: &str = "application/x-ndjson";
/// The longest that a stream is silent. Only a write tells that its reader has gone.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// The two ends of a connection to the admin port.
#[derive(Clone, Copy)]
pub struct Ends {
    pub peer: IpAddr,
    pub own: IpAddr,
}

impl Ends {
    /// A service mesh hands other machines' requests on from a loopback address, but to the Pod's own.
    fn are_allowed(self, networks: Option<&[IpNet]>) -> bool {
        let [peer, own] = [self.peer, self.own].map(|ip| ip.to_canonical());
        match networks {
            Some(networks) => networks.iter().any(|network| network.contains(&peer)),
            None => peer.is_loopback() && own.is_loopback(),
        }
    }
}

/// The answer to a request that may not use the tools.
pub(super) fn refusal(proxy: &Proxy, ends: Ends, headers: &HeaderMap) -> Option<Response> {
    let reason = match proxy.current.load().config.tools_allow.as_deref() {
        networks if ends.are_allowed(networks) && headers.contains_key(HEADER) => return None,
        networks if ends.are_allowed(networks) => {
            "this is for `shuntly top`, `watch` and `inspect`, which send Sec-Shuntly-Tool".into()
        }
        Some(_) => format!("{} is not in `tools_allow`", ends.peer.to_canonical()),
        None => "only loopback may ask this; run it beside the proxy, or set `tools_allow`".into(),
    };
    Some(plain(StatusCode::FORBIDDEN, &reason))
}

/// Feeds the watcher until its reader leaves, and sends what `drain` makes of it after each period.
///
/// The body is asked for more only when the socket has room, so a slow reader costs nothing here.
fn stream(
    proxy: &Proxy,
    watcher: Watcher,
    period: Duration,
    drain: impl FnMut() -> String + Send + 'static,
) -> Response {
    let Some(watching) = proxy.host.meters.watchers.add(watcher) else {
        let reason = format!("{MOST_WATCHERS} of `top` and `watch` are running already; end one");
        return plain(StatusCode::SERVICE_UNAVAILABLE, &reason);
    };
    let (tick, start) = (period.min(HEARTBEAT), (watching, drain, Duration::ZERO));
    let texts = stream::unfold(start, move |(watching, mut drain, mut waited)| async move {
        let (mut text, mut silent) = (String::new(), Duration::ZERO);
        while text.is_empty() && silent < HEARTBEAT {
            tokio::time::sleep(tick).await;
            (waited, silent) = (waited + tick, silent + tick);
            if waited >= period {
                (text, drain) = spawn_blocking(move || (drain(), drain)).await.ok()?;
                waited = Duration::ZERO;
            }
        }
        let bytes = if text.is_empty() { Bytes::from("\n") } else { text.into() };
        Some((Ok::<_, Infallible>(Frame::data(bytes)), (watching, drain, waited)))
    });
    respond_with(StatusCode::OK, JSON_LINES, StreamBody::new(texts).boxed_unsync())
}

fn json_line(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_both_ends_must_be_loopback() {
        let listed = ["10.1.0.0/16".parse().unwrap()];
        for (peer, own, by_default, by_list) in [
            ("127.0.0.1", "127.0.0.1", true, false),
            ("::1", "::1", true, false),
            ("::ffff:127.0.0.1", "::ffff:127.0.0.1", true, false),
            ("::ffff:10.1.0.9", "::ffff:10.2.0.1", false, true),
            // Istio, a proxy in the same Pod, and Docker's published ports.
            ("127.0.0.6", "10.2.0.1", false, false),
            ("10.2.0.1", "10.2.0.1", false, false),
            ("172.17.0.1", "172.17.0.2", false, false),
        ] {
            let ends = Ends { peer: peer.parse().unwrap(), own: own.parse().unwrap() };
            let allowed = [None, Some(&listed[..]), Some(&[])].map(|it| ends.are_allowed(it));
            assert_eq!(allowed, [by_default, by_list, false], "{peer} to {own}");
        }
    }
}
