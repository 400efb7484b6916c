//! Self-signed certificates given as authorities, and TLS towards a configuration endpoint.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned, crypto::ring};

use crate::authority::{Authority, Identity, LOOPBACK};
use crate::program::{finish, listener, run, with_store};
use crate::support::{Memcached, Proxy, free_port, wait_until};

const CURRENT: &str = "-startdate 20200101000000Z -enddate 20990101000000Z";
const EXPIRED: &str = "-startdate 20200101000000Z -enddate 20210101000000Z";
const FUTURE: &str = "-startdate 20980101000000Z -enddate 20990101000000Z";

/// Marked as an authority, as by `openssl req -x509`, which cannot set dates.
fn self_signed(dates: &str) -> (TempDir, Identity) {
    let folder = tempfile::tempdir().unwrap();
    let settings = "[ca]\ndefault_ca = own\n[own]\ndatabase = index\nnew_certs_dir = .\n\
        rand_serial = yes\ndefault_md = sha256\ncopy_extensions = copy\npolicy = policy\n\
        [policy]\ncommonName = supplied\n";
    std::fs::write(folder.path().join("settings"), settings).unwrap();
    let script = format!(
        "touch index && openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -subj /CN=self -addext subjectAltName={LOOPBACK} -addext basicConstraints=critical,CA:TRUE \
         -keyout key -out request && chmod 644 key && openssl ca -batch -notext -config settings \
         -selfsign -keyfile key {dates} -in request -out cert"
    );
    finish(Command::new("sh").args(["-c", &script]).current_dir(&folder)).printed();
    let [cert, key] = ["cert", "key"].map(|it| folder.path().join(it).display().to_string());
    (folder, Identity { cert, key })
}

fn with_tls(identity: &Identity) -> Memcached {
    let options = format!("ssl_chain_cert={},ssl_key={}", identity.cert, identity.key);
    Memcached::on(free_port(), &["-Z", "-o", &options])
}

#[test]
fn a_server_may_show_the_self_signed_certificate_that_is_trusted_and_no_other() {
    let [own, other, expired, future] = [CURRENT, CURRENT, EXPIRED, FUTURE].map(self_signed);
    for (shown, trusted, name, refusal) in [
        (&own, &own, "", None),
        (&own, &own, ", name = 'cache.test'", Some("not valid for name")),
        (&other, &own, "", Some("invalid peer certificate")),
        (&expired, &expired, "", Some("expired")),
        (&future, &future, "", Some("not valid yet")),
    ] {
        let server = with_tls(&shown.1);
        let tls = format!("tls = {{ ca = {:?}{name} }}", trusted.1.cert);
        let pool = format!("servers = [{:?}]\ntimeout = '20s'\n{tls}", server.address());
        let proxy = Proxy::start(&format!("[pools.main]\n{pool}"), "");
        wait_until(&format!("the log says {refusal:?}"), || {
            assert_eq!(proxy.client().set("k", "v") == "STORED", refusal.is_none());
            refusal.is_none_or(|cause| proxy.log().contains(cause))
        });
    }
}

#[test]
fn a_client_may_show_the_self_signed_certificate_that_is_trusted_and_no_other() {
    let (authority, [own, other, expired]) =
        (Authority::new("ca"), [CURRENT, CURRENT, EXPIRED].map(self_signed));
    let identity = authority.issue("proxy", LOOPBACK).toml();
    for (shown, trusted, passes) in
        [(&own, &own, true), (&other, &own, false), (&expired, &expired, false)]
    {
        let tls = format!("tls = {{ {identity}, client_ca = {:?} }}", trusted.1.cert);
        let proxy = Proxy::with_files(&[("shuntly.toml", &with_store(&listener(&tls)))]);
        let arguments = [&*proxy.port.to_string(), &authority.ca(), &shown.1.cert, &shown.1.key];
        assert_eq!(run("python3 tls.py", &arguments).passed, passes);
    }
}

#[test]
fn a_configuration_endpoint_is_asked_with_the_pools_tls() {
    let authority = Authority::new("ca");
    let (own, node) = (authority.issue("endpoint", LOOPBACK), authority.issue("n", "DNS:n.test"));
    let (server, endpoint) = (with_tls(&node), TcpListener::bind("127.0.0.1:0").unwrap());
    #[allow(deprecated, reason = "it is the provider that shuntly is built with")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let chain = vec![CertificateDer::from_pem_file(&own.cert).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&own.key).unwrap();
    let config = Arc::new(config.with_single_cert(chain, key).unwrap());
    let reply = format!("CONFIG cluster 0 0\r\n1\nn.test|127.0.0.1|{}\n\r\nEND\r\n", server.port);
    let source = format!("discover = 'elasticache+{}'", endpoint.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in endpoint.incoming().flatten() {
            let session = ServerConnection::new(config.clone()).unwrap();
            let (mut stream, mut line) =
                (BufReader::new(StreamOwned::new(session, stream)), String::new());
            if stream.read_line(&mut line).is_ok() && line == "config get cluster\r\n" {
                let _ = stream.get_mut().write_all(reply.as_bytes());
            }
        }
    });
    let toml = |ca: &Authority| {
        let timing = "timeout = '20s'\ndiscover_interval = '50ms'";
        format!("[pools.main]\n{source}\n{timing}\ntls = {{ ca = {:?} }}", ca.ca())
    };
    let other = Authority::new("other");
    let proxy = Proxy::start(&toml(&other), "");
    wait_until("the endpoint is not trusted", || proxy.log().contains("UnknownIssuer"));
    proxy.write("shuntly.toml", &toml(&authority));
    wait_until("the node is found", || proxy.client().set("k", "v") == "STORED");
}
