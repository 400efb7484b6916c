//! One client's pipeline, with in-memory streams for the client and its two servers.
//!
//! In each row of a table one party speaks, and the others hear exactly what follows. `/` ends a line.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::{LocalSet, spawn_local};

use super::client::Client;
use super::worker::Worker;
use crate::clock::Clock;
use crate::config::Config;
use crate::generation::{Backing, Discovered, Generation, Proxy};
use crate::net::Stream;
use crate::pool::dial::{Dialling, Network};
use crate::pool::{Host, Remote};
use crate::route::ProxyState;

const POOLS: &str = "pools.a = { servers = ['127.0.0.1:1'], timeout = '60s' }
    pools.b = { servers = ['127.0.0.1:2'], timeout = '60s' }";

/// The test's end of each stream, by the name of its party.
#[derive(Clone, Default)]
struct Ends(Arc<Mutex<Vec<(&'static str, DuplexStream)>>>);

impl Network for Ends {
    fn locate<'a>(&'a self, _: &'a Remote) -> Dialling<'a, Vec<SocketAddr>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    fn dial<'a>(&'a self, remote: &'a Remote, _: &'a [SocketAddr]) -> Dialling<'a, Stream> {
        let (mut ours, theirs) = duplex(1 << 16);
        Box::pin(async move {
            ours.write_all(b"VERSION 1.6.45\r\nMN\r\n").await?;
            let name = if remote.address.to_string().ends_with('1') { "a" } else { "b" };
            self.0.lock().push((name, ours));
            Ok(Box::new(theirs) as Stream)
        })
    }
}

impl Ends {
    fn say(&self, party: &str, text: &str) {
        let (mut ends, text) = (self.0.lock(), text.replace('/', "\r\n"));
        let (_, end) = ends.iter_mut().find(|(name, _)| *name == party).unwrap();
        end.write_all(text.as_bytes()).now_or_never().unwrap().unwrap();
    }

    fn heard(&self) -> String {
        let mut heard = Vec::new();
        for (name, end) in self.0.lock().iter_mut() {
            let mut bytes = Vec::new();
            end.read_to_end(&mut bytes).now_or_never();
            let text = String::from_utf8(bytes).unwrap().replace("\r\n", "/");
            if !text.is_empty() {
                heard.push(format!("{name}: {}", text.trim_start_matches("version/mn/")));
            }
        }
        heard.sort();
        heard.join("; ")
    }
}

fn play(tree: &str, table: &str) {
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, format!("local a, b = pools.a, pools.b return route.{tree}")).unwrap();
    let near = "pools.cache.embedded.memory = '8MiB'";
    let config = Config::from_text(&format!("routes = {:?}\n{POOLS}\n{near}", script.path()));
    let (config, ends) = (Arc::new(config.unwrap()), Ends::default());
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let host = Host::new(Clock::starting_at(Duration::ZERO), 1, Box::new(ends.clone()));
        let (state, listener) = (ProxyState::new(host), config.listeners[0].clone());
        let generation = Generation::build(state, config, None, &Discovered::new(), Backing::Real);
        let worker = Worker::start(Proxy::new(generation.unwrap(), 1), Arc::default()).unwrap();
        let (ours, theirs) = duplex(1 << 16);
        ends.0.lock().push(("client", ours));
        spawn_local(Client::new(worker, Box::new(theirs), None, listener));
        for row in table.lines() {
            let (said, heard) = row.split_once('|').unwrap();
            let (party, text) = said.trim().split_once(": ").unwrap();
            ends.say(party, text);
            // Longer than finished replies wait for the rest of their batch.
            tokio::time::sleep(Duration::from_millis(20)).await;
            assert_eq!(ends.heard(), heard.trim(), "after {}", said.trim());
        }
    });
}

#[test]
fn replies_leave_in_the_order_of_their_requests() {
    play(
        "prefix({ a = a, b = b }, route.miss())",
        "client: get a/get c/bogus/delete b/get a2/ | a: get a a2/; b: delete b/
         b: DELETED/                                |
         a: VALUE a2 0 1/x/END/ | client: END/END/ERROR/DELETED/VALUE a2 0 1/x/END/",
    );
}

#[test]
fn a_key_keeps_its_order_between_the_plain_path_and_calls() {
    // Reads take the plain path here, and writes are calls.
    play(
        "replicate { a, b }",
        "client: get k/delete k/get k/get j/ | a: get k j/
         a: VALUE k 0 1/x/END/ | a: delete k/; b: delete k/; client: VALUE k 0 1/x/END/
         a: DELETED/           |
         b: DELETED/           | a: get k/; client: DELETED/
         a: END/               | client: END/END/",
    );
}

#[test]
fn a_changed_key_is_the_servers_and_the_client_hears_its_own() {
    play(
        "rewrite { route.failover { a, b }, prepend = 'p:' }",
        "client: get k j/         | a: get p:k p:j/
         a: VALUE p:j 0 1/x/END/  | client: VALUE j 0 1/x/END/
         client: mg k k v/        | a: mg p:k v k/
         a: SERVER_ERROR busy/    | b: mg p:k v k/
         b: VA 1 kp:k/y/          | client: VA 1 kk/y/",
    );
}

#[test]
fn a_reply_that_a_route_does_not_accept_leads_to_a_call_without_a_second_request() {
    play(
        "failover { a, b, on_miss = true }",
        "client: get j k/delete k/ | a: get j k/
         a: VALUE j 0 1/x/END/     | b: get k/; client: VALUE j 0 1/x/
         b: VALUE k 0 1/y/END/     | a: delete k/; client: VALUE k 0 1/y/END/
         a: NOT_FOUND/             | b: delete k/
         b: DELETED/               | client: DELETED/",
    );
}

#[test]
fn a_failed_write_is_not_sent_elsewhere_once_a_later_one_has_gone() {
    play(
        "failover { a, b }",
        "client: touch k 1/touch k 2/  | a: touch k 1/touch k 2/
         a: SERVER_ERROR busy/TOUCHED/ | client: SERVER_ERROR busy/TOUCHED/",
    );
}

#[test]
fn a_near_copy_does_not_answer_ahead_of_a_write_on_the_plain_path() {
    play(
        "rewrite { route.near { a, cache = pools.cache }, prepend = 'p:' }",
        "client: get k/                | a: mg p:k v f t k/
         a: VA 1 f0 t-1 kp:k/x/        | client: VALUE k 0 1/x/END/
         client: get k/delete k/get k/ | a: delete p:k/; client: VALUE k 0 1/x/END/
         a: DELETED/                   | a: mg p:k v f t k/; client: DELETED/",
    );
}

#[test]
fn a_right_to_recompute_that_a_classic_get_won_on_the_plain_path_is_given_back() {
    play(
        "lease { a, refresh = '5s' }",
        "client: get k/mg k v/    | a: mg k v f t k/
         a: VA 1 f0 t9 kk W X/x/  | a: mg k c u k/
         a: HD c7 kk X Z/         | a: md k I C7/
         a: HD/                   | a: mg k v t k/; client: VALUE k 0 1/x/END/
         a: VA 1 t9 kk W X/x/     | client: VA 1 X W/x/",
    );
}
