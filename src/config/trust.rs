//! Trust in a peer whose own certificate is among the authorities.
//!
//! `openssl req -x509` marks a self-signed certificate as an authority, and webpki lets no
//! authority act as a peer. Its key could sign any certificate, so nothing is lost by allowing it.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
};

#[derive(Debug)]
pub struct Trust<V: ?Sized> {
    pub verifier: Arc<V>,
    pub authorities: Vec<CertificateDer<'static>>,
}

impl<V: ?Sized> Trust<V> {
    /// webpki checks a certificate's dates before its role, so this error means that they hold.
    fn excuses(&self, error: &Error, peer: &CertificateDer<'_>) -> bool {
        let Error::InvalidCertificate(CertificateError::Other(cause)) = error else { return false };
        matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
            && self.authorities.iter().any(|authority| authority == peer)
    }
}

/// The proof that the peer holds the certificate's key, which is left to the verifier.
macro_rules! signatures {
    ($($method:ident),*) => {
        $(fn $method(
            &self,
            message: &[u8],
            peer: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.verifier.$method(message, peer, signature)
        })*

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.verifier.supported_verify_schemes()
        }
    };
}

impl<V: ServerCertVerifier + ?Sized> ServerCertVerifier for Trust<V> {
    fn verify_server_cert(
        &self,
        peer: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.verifier.verify_server_cert(peer, intermediates, name, ocsp, now) {
            Err(error) if self.excuses(&error, peer) => {
                verify_server_name(&ParsedCertificate::try_from(peer)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    signatures!(verify_tls12_signature, verify_tls13_signature);
}

impl<V: ClientCertVerifier + ?Sized> ClientCertVerifier for Trust<V> {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.verifier.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        peer: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.verifier.verify_client_cert(peer, intermediates, now) {
            Err(error) if self.excuses(&error, peer) => Ok(ClientCertVerified::assertion()),
            verdict => verdict,
        }
    }

    signatures!(verify_tls12_signature, verify_tls13_signature);
}
