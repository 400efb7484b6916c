//! A `[[listen]]` table, checked: where clients connect and who may.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use ipnet::IpNet;
use tokio_rustls::TlsAcceptor;

use super::file::{Listen, ReadErrors};
use super::users::Users;
use super::{Reader, tls};
use crate::net::Address;

pub struct Listener {
    pub address: Address,
    pub name: Arc<str>,
    pub pool: Option<Arc<str>>,
    pub flush_all: bool,
    pub read_errors_miss: bool,
    pub mode: Option<u32>,
    pub users: Option<Users>,
    pub tls: Option<TlsAcceptor>,
    allow: Option<Vec<IpNet>>,
}

impl Listener {
    pub(super) fn check(
        listen: Listen,
        read_errors: ReadErrors,
        reader: &mut Reader<'_>,
    ) -> Result<Self, String> {
        let address = listen.address.clone();
        let address =
            address.ok_or_else(|| reader.error("address", "a listener needs an address"))?.0;
        check_guards(&listen, &address, reader)?;
        let is_guarded = listen.is_guarded();
        let mode = listen.mode.map(|text| mode(&text).map_err(|cause| reader.error("mode", cause)));
        let users = listen
            .users
            .map(|path| users(&path, reader).map_err(|cause| reader.error("users", cause)));
        let tls = listen.tls.map(|it| {
            tls::acceptor(&it.cert, &it.key, it.client_ca.as_deref(), &mut |path| reader.read(path))
                .map_err(|cause| reader.error("tls", cause))
        });
        let listener = Self {
            name: listen
                .name
                .filter(|it| !it.is_empty())
                .unwrap_or_else(|| address.to_string())
                .into(),
            address,
            pool: listen.pool.map(Arc::from),
            flush_all: listen.flush_all.unwrap_or(true),
            read_errors_miss: listen.read_errors.unwrap_or(read_errors) == ReadErrors::Miss,
            mode: mode.transpose()?,
            users: users.transpose()?,
            tls: tls.transpose()?,
            allow: listen.allow.map(|networks| networks.into_iter().map(|it| it.0.0).collect()),
        };
        if !is_guarded && !is_local(&listener.address) {
            let open = "is open to the network with no `allow`, `users` or `tls`";
            reader.warn("address", format!("{} {open}", listener.address));
        }
        Ok(listener)
    }

    pub fn allows(&self, peer: IpAddr) -> bool {
        // An IPv4 client of an IPv6 socket comes with a mapped address.
        self.allow
            .as_ref()
            .is_none_or(|allow| allow.iter().any(|it| it.contains(&peer.to_canonical())))
    }
}

/// Refuses a guard that this kind of socket cannot have, and UDP without the one that it needs.
fn check_guards(listen: &Listen, address: &Address, reader: &Reader<'_>) -> Result<(), String> {
    let (key, cause) = match address {
        Address::Tcp(..) | Address::Udp(..) if listen.mode.is_some() => {
            ("mode", "only a Unix socket has a mode")
        }
        Address::Unix(_) if listen.allow.is_some() => {
            ("allow", "a Unix socket has no networks; use `mode`")
        }
        Address::Udp(..) if listen.tls.is_some() => ("tls", "UDP cannot carry TLS"),
        Address::Udp(..) if listen.users.is_some() => {
            ("users", "UDP cannot authenticate; use `allow`")
        }
        Address::Udp(..) if listen.allow.is_none() && !is_local(address) => (
            "address",
            "UDP beyond loopback can be used to flood others, so it needs an `allow` list",
        ),
        _ => return Ok(()),
    };
    Err(reader.error(key, cause))
}

fn mode(text: &str) -> Result<u32, &'static str> {
    let bits = u32::from_str_radix(text.trim_start_matches("0o"), 8);
    bits.ok().filter(|bits| *bits <= 0o777).ok_or("write the mode in octal, like \"0660\"")
}

fn users(path: &Path, reader: &Reader<'_>) -> Result<Users, String> {
    Users::parse(&reader.read(path)?).map_err(|cause| format!("{}: {cause}", path.display()))
}

fn is_local(address: &Address) -> bool {
    match address {
        Address::Unix(_) => true,
        Address::Tcp(host, _) | Address::Udp(host, _) => {
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        }
    }
}
