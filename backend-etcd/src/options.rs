//! Reads `etcd://` and `etcds://` URLs.

use distlock_core::backend::StoreUrl;
use distlock_core::{Error, Result};
use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};

const DEFAULT_PORT: u16 = 2379;
const KEY_PREFIX: &str = "key_prefix";
const TLS_CA: &str = "tls_ca";
const TLS_CERT: &str = "tls_cert";
const TLS_KEY: &str = "tls_key";

/// Has no `Debug`, because the driver's options print the password.
pub(crate) struct Options {
    pub(crate) endpoints: Vec<String>,
    pub(crate) driver: ConnectOptions,
    pub(crate) key_prefix: String,
}

impl Options {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        let mut driver = ConnectOptions::new();
        match url.scheme() {
            "etcd" if url.options().any(|(key, _)| key.starts_with("tls_")) => {
                return Err(Error::invalid("the tls_ options need an etcds:// URL"));
            }
            "etcd" => url.allow_options(&[KEY_PREFIX])?,
            "etcds" => {
                url.allow_options(&[KEY_PREFIX, TLS_CA, TLS_CERT, TLS_KEY])?;
                driver = driver.with_tls(tls(url)?);
            }
            other => {
                return Err(Error::invalid(format!(
                    "an etcd URL starts with etcd:// or etcds://, not {other}://"
                )));
            }
        }

        let endpoints = url.endpoints()?;
        let first = &endpoints[0];
        if !first.path().is_empty() || url.fragment().is_some() {
            return Err(Error::invalid(
                "an etcd URL has no path or fragment; use the namespace or key_prefix option",
            ));
        }
        match (first.user(), first.password()) {
            (Some(user), Some(password)) => driver = driver.with_user(user, password),
            (None, None) => {}
            _ => return Err(Error::invalid("an etcd login needs a user and a password")),
        }

        Ok(Self {
            endpoints: endpoints
                .iter()
                .map(|at| format!("{}:{}", at.host(), at.port().unwrap_or(DEFAULT_PORT)))
                .collect(),
            driver,
            key_prefix: url.option(KEY_PREFIX)?.unwrap_or_default(),
        })
    }
}

fn tls(url: &StoreUrl) -> Result<TlsOptions> {
    let tls = match read_pem(url, TLS_CA)? {
        Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(ca)),
        None => TlsOptions::new().with_native_roots(),
    };
    let given = |option| url.options().any(|(key, _)| key == option);
    if given(TLS_CERT) != given(TLS_KEY) {
        return Err(Error::invalid("tls_cert and tls_key go together"));
    }
    match read_pem(url, TLS_CERT)?.zip(read_pem(url, TLS_KEY)?) {
        Some((cert, key)) => Ok(tls.identity(Identity::from_pem(cert, key))),
        None => Ok(tls),
    }
}

fn read_pem(url: &StoreUrl, option: &str) -> Result<Option<String>> {
    let read = |path: String| match std::fs::read_to_string(&path) {
        Ok(text) if text.contains("-----BEGIN ") => Ok(text),
        // The driver would take such a file for an empty list of certificates.
        Ok(_) => Err(Error::invalid(format!(
            "{option}={path:?} is not a PEM file"
        ))),
        Err(why) => Err(Error::invalid(format!(
            "cannot read {option}={path:?}: {why}"
        ))),
    };
    url.option(option)?.map(read).transpose()
}
