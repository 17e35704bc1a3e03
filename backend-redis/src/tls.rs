//! Gives the URL's certificates to the driver.

use distlock_core::backend::TlsOptions;
use distlock_core::{Error, ErrorKind, Result};
use redis::{ClientTlsConfig, ConnectionInfo, TlsCertificates};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

/// The process's provider. If none is installed, the driver panics in a build that has two.
pub(crate) fn install_provider() -> &'static CryptoProvider {
    if CryptoProvider::get_default().is_none() {
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let ring = ring::default_provider();
        _ = ring.install_default();
    }
    CryptoProvider::get_default().expect("one was installed")
}

/// Reads the files again. `if_unusable` is the kind of error for files that cannot be used.
pub(crate) fn with_certificates(
    server: ConnectionInfo,
    tls: &TlsOptions,
    if_unusable: ErrorKind,
) -> Result<ConnectionInfo> {
    let files = tls.read()?;
    let client_tls = files.cert_and_key.map(|(cert, key)| ClientTlsConfig {
        client_cert: cert.into(),
        client_key: key.into(),
    });
    if client_tls.as_ref().is_some_and(|it| pair(it).is_none()) {
        let message = "tls_cert and tls_key do not hold a certificate and its unencrypted key";
        return Err(Error::new(if_unusable, message));
    }
    let certificates = TlsCertificates {
        client_tls,
        root_cert: files.ca.map(Vec::from),
    };
    let client = redis::Client::build_with_tls(server, certificates).map_err(|why| {
        Error::new(if_unusable, "tls_ca holds a damaged certificate").with_source(why)
    })?;
    Ok(client.get_connection_info().clone())
}

/// Gives no reason, because the parser's errors can quote the key.
fn pair(files: &ClientTlsConfig) -> Option<CertifiedKey> {
    let chain = CertificateDer::pem_slice_iter(&files.client_cert).collect::<Result<_, _>>();
    let key = PrivateKeyDer::from_pem_slice(&files.client_key);
    CertifiedKey::from_der(chain.ok()?, key.ok()?, install_provider()).ok()
}
