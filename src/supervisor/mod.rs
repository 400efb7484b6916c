//! The control thread: it starts the workers, accepts clients, reloads, and stops in good order.

mod members;
mod reload;
mod service;
mod stop;
mod stores;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::runtime::LocalRuntime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinHandle, spawn_local};

use self::members::Members;
pub use self::service::Service;
use crate::config::{Config, Flags, Sources};
use crate::generation::{Backing, Generation, Proxy};
use crate::net::Address;
use crate::pool::Host;
use crate::route::ProxyState;
use crate::server::Job;
use crate::server::listener::{self, Inherited};
use crate::{admin, logging};

const POLL: Duration = Duration::from_millis(250);

/// A task that ends when this is dropped.
struct Task<T>(JoinHandle<T>);

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Supervisor {
    flags: Flags,
    proxy: Arc<Proxy>,
    /// The config that the process started with, whose fixed settings still hold.
    first: Arc<Config>,
    service: Service,
    inherited: Inherited,
    listeners: HashMap<Address, Task<std::io::Result<()>>>,
    members: Members,
    /// The files of the last attempt to load, good or bad.
    watched: Sources,
}

/// A runtime for the calling thread.
pub fn runtime() -> Result<LocalRuntime, String> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // Counters are kept per thread, so the threads that build trees must not come and go.
    builder
        .enable_all()
        .max_blocking_threads(16)
        .thread_keep_alive(Duration::from_secs(1 << 30))
        .thread_stack_size(8 << 20);
    builder.build_local(Default::default()).map_err(|error| format!("cannot start: {error}"))
}

pub fn run(flags: Flags) -> Result<(), String> {
    let inherited = Inherited::take();
    let descriptors = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
    let config = Arc::new(Config::load(&flags, &Sources::default())?);
    let _flush_logs = logging::start(config.log.format, config.log.level);
    let runtime = runtime()?;
    let result = runtime.block_on(supervise(flags, config, inherited));
    runtime.shutdown_background();
    result
}

async fn supervise(flags: Flags, config: Arc<Config>, inherited: Inherited) -> Result<(), String> {
    let listen = |kind| signal(kind).map_err(|error| format!("cannot handle signals: {error}"));
    let (mut hangup, mut terminate) =
        (listen(SignalKind::hangup())?, listen(SignalKind::terminate())?);
    let mut interrupt = listen(SignalKind::interrupt())?;
    // Past `ulimit -f` a write then fails, where this would end the process.
    let _too_large = listen(SignalKind::from_raw(libc::SIGXFSZ))?;
    // A signal cuts short a start or a reload, which may be waiting for a name server.
    let mut supervisor = tokio::select! {
        started = Supervisor::start(flags, config, inherited) => started?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    let (mut poll, mut changed) = (tokio::time::interval(POLL), None);
    poll.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let serve = async {
        loop {
            tokio::select! {
                _ = hangup.recv() => supervisor.reload().await,
                _ = poll.tick() => supervisor.look_for_changes(&mut changed).await,
            }
        }
    };
    let patient = tokio::select! {
        never = serve => never,
        _ = terminate.recv() => true,
        _ = interrupt.recv() => false,
    };
    tokio::select! {
        () = supervisor.stop(patient) => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

impl Supervisor {
    async fn start(
        flags: Flags,
        config: Arc<Config>,
        inherited: Inherited,
    ) -> Result<Self, String> {
        let state = ProxyState::new(Host::real());
        let members = Members::default().follow(&state.host, &config, None).await?;
        let generation =
            Generation::build(state, config.clone(), None, &members.found(), Backing::Real)?;
        // Fewer workers can serve every request, where all of them would run out of descriptors.
        let threads = generation.descriptors().most_workers().clamp(1, config.threads);
        let service = Service::start(generation.clone(), threads, Job::on_thread).await?;
        let proxy = service.proxy.clone();
        let mut supervisor = Self {
            flags,
            service,
            proxy: proxy.clone(),
            first: config.clone(),
            inherited,
            listeners: HashMap::new(),
            members,
            watched: config.sources.clone(),
        };
        let locked = stores::Locked::new(&generation)?;
        let bound = supervisor.bind(&config)?;
        if let Some(address) = &config.admin {
            supervisor.open_admin_port(address)?;
        }
        for address in supervisor.inherited.unused() {
            tracing::warn!(
                address,
                "no listener has the address of an inherited socket; its clients will wait"
            );
        }
        generation.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        stores::warn_of_memory(&generation);
        locked.open(&generation);
        supervisor.listen(&generation, bound);
        proxy.ready.store(true, Relaxed);
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        log_ready(&config, threads);
        Ok(supervisor)
    }

    fn open_admin_port(&self, address: &Address) -> Result<(), String> {
        let bound = listener::bind(address, None, &self.inherited, "--admin (or `--admin off`)")?;
        let socket =
            TcpListener::from_std(bound.socket.into()).map_err(|error| error.to_string())?;
        spawn_local(admin::serve(socket, self.proxy.clone()));
        Ok(())
    }
}

fn warn_of_descriptors(generation: &Generation, running: usize) {
    let (descriptors, threads) = (generation.descriptors(), generation.config.threads);
    if descriptors.most_workers() >= threads.max(running) {
        return;
    }
    let (limit, links) = (descriptors.limit, descriptors.links);
    let (threads, clients) = (threads.max(running), descriptors.most_clients(running));
    let needed = descriptors.needed(threads);
    let effect = match descriptors.needed(running) + clients > limit {
        true => "some requests will fail",
        false => "every server can be reached",
    };
    tracing::warn!(
        "the limit of {limit} open files is too low: {threads} workers with {links} server \
         connections each need {needed} before the first client. With the {running} now running, \
         at most {clients} clients are let in and {effect}. Raise the hard limit to {} or more \
         (`ulimit -n`, or systemd's `LimitNOFILE`) or lower `threads` or `connections`, and restart",
        2 * needed
    );
}

fn log_ready(config: &Config, threads: usize) {
    let listen = Vec::from_iter(config.listeners.iter().map(|it| it.address.to_string())).join(" ");
    let admin = config.admin.as_ref().map_or("off".into(), Address::to_string);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), listen, admin, threads, "ready");
}
