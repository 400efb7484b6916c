//! Replacing the generation, when files change, or a pool's members or their addresses do.
//!
//! Everything that can fail comes first, and changes nothing: loading, binding, and each
//! worker's build of its tree. Only then is the generation published.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::task::{spawn_blocking, spawn_local};

use super::{Supervisor, Task, stores, warn_of_descriptors};
use crate::config::{Config, Sources};
use crate::generation::{Backing, Discovered, Generation};
use crate::logging::limited;
use crate::meter::Event;
use crate::net::Address;
use crate::server::listener::{self, Bound};
use crate::sys;

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    spawn_blocking(work).await.unwrap_or_else(|error| Err(error.to_string()))
}

/// Frees a generation, and perhaps a large store with it, on a thread that no client waits for.
async fn free(generation: Arc<Generation>) {
    while Arc::strong_count(&generation) > 1 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    spawn_blocking(|| {
        drop(generation);
        sys::give_back();
    });
}

fn shares_port(a: &Address, b: &Address) -> bool {
    use Address::{Tcp, Udp};
    matches!((a, b), (Tcp(_, a), Tcp(_, b)) | (Udp(_, a), Udp(_, b)) if a == b)
}

impl Supervisor {
    /// `changed` carries what the last look saw. Files must look the same twice, so that one
    /// which is still being written is not loaded.
    pub(super) async fn look_for_changes(&mut self, changed: &mut Option<u64>) {
        if self.flags.config.is_some() {
            let watched = self.watched.clone();
            let look = move || Ok(Some(watched.on_disk()).filter(|it| *it != watched.loaded()));
            let seen = off_thread(look).await.ok().flatten();
            if std::mem::replace(changed, seen) == seen && seen.is_some() {
                return self.reload().await;
            }
        }
        let current = self.proxy.current.load_full();
        current.config.resolver.refresh();
        let has_moved = current.config.resolver.take_moved();
        if (self.members.have_changed()
            || has_moved
            || current.has_warmed(self.proxy.host.clock.now()))
            && let Err(error) = self.replace(current.config.clone(), self.members.found()).await
        {
            self.proxy.host.meters.count(Event::DiscoveryFailed);
            limited!(error, error, "cannot apply a change of members");
        }
    }

    pub(super) async fn reload(&mut self) {
        let since = NotifyState::monotonic_usec_now();
        let _ = since.and_then(|since| sd_notify::notify(&[NotifyState::Reloading, since]));
        let result = self.load().await;
        let current = self.proxy.current.load_full();
        let mut reloads = self.proxy.reloads.lock();
        reloads.error = result.err();
        if let Some(error) = &reloads.error {
            self.proxy.host.meters.count(Event::ReloadFailed);
            tracing::error!(error, "the new config is refused; the old one keeps serving");
        } else {
            self.proxy.host.meters.count(Event::Reload);
            reloads.loaded_at = self.proxy.host.clock.unix_seconds();
            reloads.needs_restart = current.needs_restart(&self.first);
            current.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            for setting in &reloads.needs_restart {
                tracing::warn!(setting, "this change needs a restart");
            }
            tracing::info!(generation = current.number, "reloaded");
        }
        let _ = sd_notify::notify(&[NotifyState::Ready]);
    }

    async fn load(&mut self) -> Result<(), String> {
        self.watched = Sources::default();
        let (flags, sources) = (self.flags.clone(), self.watched.clone());
        let mut config = off_thread(move || Config::load(&flags, &sources)).await?;
        let serving = self.proxy.current.load_full();
        if config.resolver.dns.nameservers == serving.config.resolver.dns.nameservers {
            config.resolver = serving.config.resolver.clone();
        }
        let config = Arc::new(config);
        let members = self.members.follow(&self.proxy.host, &config, Some(&serving)).await?;
        drop(serving);
        self.replace(config.clone(), members.found()).await?;
        members.adopt(&config);
        self.members = members;
        Ok(())
    }

    async fn replace(&mut self, config: Arc<Config>, found: Discovered) -> Result<(), String> {
        let previous = self.proxy.current.load_full();
        let state = previous.state.clone();
        let build =
            move || Generation::build(state, config, Some(&previous), &found, Backing::Real);
        let generation = off_thread(build).await?;
        let bound = self.bind(&generation.config)?;
        let (locked, new) = (stores::Locked::new(&generation)?, generation.clone());
        let previous = self.proxy.current.load_full();
        let open = async { spawn_blocking(move || locked.open(&new)).await };
        let replaced = self.service.replace_after(&generation, open).await;
        if replaced.is_ok() {
            stores::discard_removed(&previous, &generation);
            self.listen(&generation, bound);
        }
        spawn_local(free(if replaced.is_ok() { previous } else { generation }));
        replaced
    }

    /// Opens the sockets of the listeners that are new.
    pub(super) fn bind(&self, config: &Config) -> Result<Vec<(Address, Bound)>, String> {
        let listeners = config.listeners.iter().enumerate();
        let new = listeners.filter(|(_, it)| !self.listeners.contains_key(&it.address));
        new.map(|(index, it)| {
            let bound =
                listener::bind(&it.address, it.mode, &self.inherited, "--listen or `address`");
            let bound = bound.map_err(|mut cause| {
                if self.listeners.keys().any(|own| shares_port(own, &it.address)) {
                    cause +=
                        "; if it overlaps a listener that is open, this change needs a restart";
                }
                match self.flags.config.is_some() && self.flags.listen.is_empty() {
                    true => config.document.error(&format!("listen.{index}.address"), cause),
                    false => cause,
                }
            });
            Ok((it.address.clone(), bound?))
        })
        .collect()
    }

    /// Makes the listeners those of the generation that is now in service.
    pub(super) fn listen(&mut self, generation: &Generation, bound: Vec<(Address, Bound)>) {
        warn_of_descriptors(generation, self.proxy.threads);
        self.listeners.retain(|address, _| generation.config.listener(address).is_some());
        for listener in &generation.config.listeners {
            if let Err(error) = listener::set_mode(&listener.address, listener.mode) {
                tracing::warn!(listener = %listener.address, %error, "cannot set the socket's mode");
            }
        }
        for (address, bound) in bound {
            let serving = listener::serve(
                bound,
                address.clone(),
                self.service.workers.clone(),
                self.proxy.clone(),
            );
            self.listeners.insert(address, Task(spawn_local(serving)));
        }
    }
}
