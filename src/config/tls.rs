//! Builds TLS settings for listeners and for server connections from PEM files.
//!
//! Errors never quote a file, not even through the PEM parser's messages: it may hold a key.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, Error, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::trust::Trust;

type Roots = (RootCertStore, Vec<CertificateDer<'static>>);
/// Files are read through the caller, who watches them for changes.
type Read<'a> = &'a mut dyn FnMut(&Path) -> Result<Vec<u8>, String>;

/// With `client_ca`, every client must show a certificate that it signed.
pub fn acceptor(
    cert: &Path,
    key: &Path,
    client_ca: Option<&Path>,
    read: Read,
) -> Result<TlsAcceptor, String> {
    let identity = load_identity(cert, key, read)?;
    let provider = provider();
    let verifier = match client_ca {
        Some(ca) => {
            let (roots, authorities) = load_roots(ca, read)?;
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .build()
                    .map_err(|error| format!("{} cannot verify clients: {error}", ca.display()))?;
            Arc::new(Trust { verifier, authorities })
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| format!("cannot set up TLS: {error}"))?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(identity);
    Ok(Arc::new(config).into())
}

/// Trusts `ca`, or else the system's authorities. `identity` is a certificate and its key.
pub fn connector(
    ca: Option<&Path>,
    identity: Option<(&Path, &Path)>,
    read: Read,
) -> Result<TlsConnector, String> {
    let (roots, authorities) = ca.map_or_else(system_roots, |ca| load_roots(ca, read))?;
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider())
        .build()
        .map_err(|error| format!("cannot set up TLS: {error}"))?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| format!("cannot set up TLS: {error}"))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Trust { verifier, authorities }));
    let mut config = match identity {
        Some((cert, key)) => builder.with_client_cert_resolver(load_identity(cert, key, read)?),
        None => builder.with_no_client_auth(),
    };
    // memcached that demands a client certificate hands out session tickets, and then fails every
    // handshake that offers one.
    config.resumption = tokio_rustls::rustls::client::Resumption::disabled();
    Ok(Arc::new(config).into())
}

#[allow(deprecated, reason = "rustls deprecates ring for its lack of post-quantum key exchange")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn load_identity(cert: &Path, key: &Path, read: Read) -> Result<Arc<SingleCertAndKey>, String> {
    let (chain, secret) = (load_certificates(cert, read)?, load_key(key, read)?);
    let (cert, key) = (cert.display(), key.display());
    let signer = ring::sign::any_supported_type(&secret).map_err(|_| {
        format!(
            "{key} holds a key that cannot be used; give RSA of 2048 to 4096 bits, \
             ECDSA on P-256 or P-384, or Ed25519"
        )
    })?;
    let identity = CertifiedKey::new(chain, signer);
    identity.keys_match().map_err(|error| match error {
        Error::InconsistentKeys(_) => format!(
            "the key in {key} does not match the first certificate in {cert}; give the key that \
             it was issued for, and put intermediate certificates after it"
        ),
        _ => unusable(cert, &error),
    })?;
    Ok(Arc::new(identity.into()))
}

fn load_roots(path: &Path, read: Read) -> Result<Roots, String> {
    let (mut roots, certificates) = (RootCertStore::empty(), load_certificates(path, read)?);
    for certificate in &certificates {
        roots.add(certificate.clone()).map_err(|error| unusable(path.display(), &error))?;
    }
    Ok((roots, certificates))
}

fn system_roots() -> Result<Roots, String> {
    let found = rustls_native_certs::load_native_certs();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs.iter().cloned());
    if roots.is_empty() {
        return Err("this system trusts no certificate authority; give a CA file, \
                    or install the ca-certificates package"
            .into());
    }
    Ok((roots, found.certs))
}

fn load_certificates(path: &Path, read: Read) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = load_text(path, read)?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(format!(
            "{} has no certificate in it; give a PEM file with a BEGIN CERTIFICATE block",
            path.display()
        )),
        Ok(chain) => Ok(chain),
        Err(_) => Err(unreadable(path, &text)),
    }
}

fn load_key(path: &Path, read: Read) -> Result<PrivateKeyDer<'static>, String> {
    let text = load_text(path, read)?;
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound if !is_encrypted(&text) => format!(
            "{} has no private key in it; give a PEM file with a BEGIN PRIVATE KEY block",
            path.display()
        ),
        _ => unreadable(path, &text),
    })
}

/// Files joined with `cat` have byte-order marks in the middle too.
fn load_text(path: &Path, read: Read) -> Result<String, String> {
    Ok(String::from_utf8_lossy(&read(path)?).replace('\u{FEFF}', ""))
}

fn is_encrypted(text: &str) -> bool {
    text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED")
}

fn unreadable(path: &Path, text: &str) -> String {
    let path = path.display();
    if is_encrypted(text) {
        format!("{path} holds an encrypted key; decrypt it with `openssl pkey -in OLD -out NEW`")
    } else {
        format!("{path} has a PEM block that is damaged or cut short; write the file again")
    }
}

fn unusable(path: std::path::Display, error: &Error) -> String {
    format!("{path} holds a certificate that cannot be used ({error}); give an X.509 version 3 one")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(label: &str, body: &str) -> String {
        format!("\u{FEFF}-----BEGIN {label}-----\r\n{body}\r\n-----END {label}-----\r\n")
    }

    #[test]
    fn errors_name_the_file_and_the_cause_but_quote_nothing() {
        let cert = block("CERTIFICATE", "c2VjcmV0");
        let legacy = "Proc-Type: 4,ENCRYPTED\r\nDEK-Info: AES-128-CBC,00\r\n\r\nc2VjcmV0";
        for (cert, key, expected) in [
            ("", String::new(), "cert.pem has no certificate"),
            (&cert, cert.clone(), "key.pem has no private key"),
            (&cert, block("ENCRYPTED PRIVATE KEY", "c2VjcmV0"), "key.pem holds an encrypted"),
            (&cert, block("RSA PRIVATE KEY", legacy), "key.pem holds an encrypted"),
            (&cert, block("PRIVATE KEY", "c2VjcmV0"), "key.pem holds a key that cannot"),
            (&cert, "-----BEGIN PRIVATE KEY-----c2VjcmV0".into(), "key.pem has a PEM block"),
        ] {
            let mut read = |path: &Path| Ok(if path == "key.pem" { &key } else { cert }.into());
            let error =
                acceptor("cert.pem".as_ref(), "key.pem".as_ref(), None, &mut read).err().unwrap();
            assert!(error.contains(expected) && !error.contains("c2Vj"), "{error}");
        }
    }
}
