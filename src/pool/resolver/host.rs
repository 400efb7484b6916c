//! A server's host name, and where it was last known to point.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Resolver, Trail, Unresolved};
use crate::logging::limited;

const REFRESH: Duration = Duration::from_secs(5);
/// How old an answer may be for a new connection, and how long that waits for a newer one.
const MOMENT: Duration = Duration::from_millis(100);
/// How long connections wait for a name's first answer.
const PATIENCE: Duration = Duration::from_secs(3);
/// After this, a first lookup by the system may be waiting for an AAAA reply that was dropped.
const OVERDUE: Duration = Duration::from_secs(1);

pub struct HostName {
    name: String,
    resolver: Arc<Resolver>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// The last that it had, with port 0.
    addresses: Vec<SocketAddr>,
    /// Why the latest lookup found none.
    error: Option<Unresolved>,
    /// When the lookup under way began.
    asked: Option<Instant>,
    answered: Option<Instant>,
    trail: Trail<SocketAddr>,
    moves: u64,
}

impl State {
    /// A resolver that fails changes nothing, but an address that was withdrawn may be another's.
    fn usable(&self) -> &[SocketAddr] {
        if matches!(self.error, Some(Unresolved::Absent)) { &[] } else { &self.addresses }
    }
}

impl HostName {
    pub(super) fn new(name: String, resolver: Arc<Resolver>) -> Self {
        Self { name, resolver, state: watch::Sender::default() }
    }

    /// How many times it has moved, as its [`Trail`] judges.
    pub fn moves(&self) -> u64 {
        self.state.borrow().moves
    }

    /// The lookup goes on if this gives up, and its answer serves the next call.
    pub async fn addresses(self: &Arc<Self>, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.ask_if_older(MOMENT);
        let mut changes = self.state.subscribe();
        let deadline = {
            let state = changes.borrow();
            let is_first = state.answered.is_none() && state.addresses.is_empty();
            state.asked.map(|asked| (asked + if is_first { PATIENCE } else { MOMENT }, is_first))
        };
        if let Some((deadline, is_first)) = deadline {
            let is_over = |it: &State| it.asked.is_none() || (is_first && !it.addresses.is_empty());
            let _ = timeout_at(deadline, changes.wait_for(is_over)).await;
        }
        let state = self.state.borrow();
        let mut found = state.usable().to_vec();
        if found.is_empty() {
            let cause = state.error.as_ref().map_or("no answer yet".into(), Unresolved::to_string);
            let message = format!("cannot resolve {}: {cause}", self.name);
            return Err(io::Error::new(io::ErrorKind::NotFound, message));
        }
        found.iter_mut().for_each(|address| address.set_port(port));
        Ok(found)
    }

    pub(super) fn refresh(self: Arc<Self>) {
        self.ask_if_older(REFRESH);
    }

    /// One lookup runs at a time, however many connections want it.
    fn ask_if_older(self: &Arc<Self>, age: Duration) {
        let now = Instant::now();
        let is_due = self.state.send_if_modified(|state| {
            let is_due = state.asked.is_none() && state.answered.is_none_or(|at| now >= at + age);
            state.asked = state.asked.or(is_due.then_some(now));
            is_due
        });
        if is_due {
            let host = self.clone();
            tokio::spawn(async move { host.note(host.look_up().await) });
        }
    }

    async fn look_up(&self) -> Result<Vec<SocketAddr>, Unresolved> {
        let dns = &self.resolver.dns;
        let unbound =
            |ips: Vec<_>| Vec::from_iter(ips.into_iter().map(|ip| SocketAddr::new(ip, 0)));
        if !dns.nameservers.is_empty() {
            return dns.both_families(&self.name).await.map(unbound);
        }
        let meanwhile = async {
            sleep(OVERDUE).await;
            let is_unknown = self.state.borrow().usable().is_empty();
            if is_unknown && let Ok(ips) = dns.one_family(&self.name).await {
                self.state.send_modify(|state| self.adopt(state, unbound(ips), Instant::now()));
            }
            std::future::pending().await
        };
        tokio::select! {
            found = self.ask_the_system() => found,
            never = meanwhile => never,
        }
    }

    /// Only the C library knows every source in `nsswitch.conf`. It blocks and cannot be cancelled,
    /// so it gets a thread that neither the admin port nor a stop waits for.
    async fn ask_the_system(&self) -> Result<Vec<SocketAddr>, Unresolved> {
        let turn = self.resolver.threads.clone().acquire_owned().await;
        let ((sender, answer), name) = (oneshot::channel(), self.name.clone());
        let ask = move || _ = (sender.send((name, 0).to_socket_addrs()), turn);
        std::thread::Builder::new()
            .name("resolver".into())
            .spawn(ask)
            .map_err(Unresolved::failed)?;
        answer.await.map_err(Unresolved::failed)?.map(Vec::from_iter).map_err(|error| {
            // The standard library keeps only the text of `EAI_NONAME` and `EAI_NODATA`.
            let text = error.to_string();
            let absent = ["not known", "does not resolve", "No address", "no usable address"];
            match absent.iter().any(|words| text.contains(words)) {
                true => Unresolved::Absent,
                false => Unresolved::Failed(text),
            }
        })
    }

    fn adopt(&self, state: &mut State, found: Vec<SocketAddr>, now: Instant) {
        if state.trail.follow(&found, now.into_std()) {
            tracing::info!(host = self.name, "a server's name has a new address");
            state.moves += 1;
            self.resolver.has_moved.store(true, Relaxed);
        }
        (state.addresses, state.error) = (found, None);
    }

    fn note(&self, answer: Result<Vec<SocketAddr>, Unresolved>) {
        let now = Instant::now();
        self.state.send_modify(|state| {
            (state.asked, state.answered) = (None, Some(now));
            match answer {
                Ok(found) => self.adopt(state, found, now),
                // A failure does not bring back what was withdrawn.
                Err(_) if matches!(state.error, Some(Unresolved::Absent)) => {}
                Err(error) => {
                    let is_kept = error != Unresolved::Absent && !state.addresses.is_empty();
                    if is_kept && state.error.is_none() {
                        limited!(warn, host = self.name, %error, "the last known address stays");
                    }
                    state.error = Some(error);
                }
            }
        });
    }
}
