//! How a server is reached.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::embedded::Embedded;
use super::resolver::{HostName, Resolver};
use crate::net::Address;
use crate::store::Store;

pub enum Endpoint {
    Remote(Remote),
    Embedded(Arc<Embedded>),
}

impl Endpoint {
    /// How long a request may wait for it.
    pub fn patience(&self) -> Duration {
        match self {
            Self::Remote(remote) => remote.timeout,
            Self::Embedded(_) => Duration::from_secs(1),
        }
    }

    pub fn embedded(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self::Embedded(Arc::new(Embedded { store, unplugged: AtomicBool::new(false) })))
    }
}

/// Two pools that agree on all of this share their connections to the server.
#[derive(Clone, PartialEq)]
pub struct Remote {
    pub address: Address,
    /// `None` unless the address has a host name.
    pub named: Option<Named>,
    pub timeout: Duration,
    pub connections: usize,
    pub max_requests: usize,
    pub max_bytes: usize,
    pub tls: Option<Tls>,
    /// The user name, a space and the password.
    pub credentials: Option<String>,
}

/// A host name. Once it has moved, it makes for another endpoint, and so for new connections.
#[derive(Clone)]
pub struct Named {
    pub(super) host: Arc<HostName>,
    moves: u64,
}

impl Named {
    pub fn of(address: &Address, resolver: &Arc<Resolver>) -> Option<Self> {
        let Address::Tcp(name, _) = address else { return None };
        let host = name.parse::<std::net::IpAddr>().is_err().then(|| resolver.host(name))?;
        Some(Self { moves: host.moves(), host })
    }
}

impl PartialEq for Named {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.host, &other.host) && self.moves == other.moves
    }
}

#[derive(Clone)]
pub struct Tls {
    pub connector: TlsConnector,
    pub name: ServerName<'static>,
    /// Of the files that the connector was built from.
    pub fingerprint: u64,
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, self.fingerprint) == (&other.name, other.fingerprint)
    }
}
