//! Reads `etcd://` and `etcds://` URLs.

use distlock_core::backend::{Login, StoreUrl, TlsOptions};
use distlock_core::{Error, Result};

const DEFAULT_PORT: u16 = 2379;
const KEY_PREFIX: &str = "key_prefix";

#[derive(Clone)]
pub(crate) struct Options {
    /// Each `host:port`.
    pub(crate) endpoints: Vec<String>,
    pub(crate) login: Login,
    pub(crate) tls: Option<TlsOptions>,
    pub(crate) key_prefix: String,
}

impl Options {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        let common = [KEY_PREFIX, Login::PASSWORD_FILE];
        let tls = match url.scheme() {
            "etcd" if url.options().any(|(key, _)| key.starts_with("tls_")) => {
                return Err(Error::invalid("the tls_ options need an etcds:// URL"));
            }
            "etcd" => {
                url.allow_options(&common)?;
                None
            }
            "etcds" => {
                url.allow_options(&[&common, TlsOptions::NAMES].concat())?;
                Some(TlsOptions::from_url(url)?)
            }
            other => {
                return Err(Error::invalid(format!(
                    "an etcd URL starts with etcd:// or etcds://, not {other}://"
                )));
            }
        };

        let endpoints = url.endpoints()?;
        if !endpoints[0].path().is_empty() || url.fragment().is_some() {
            return Err(Error::invalid(
                "an etcd URL has no path or fragment; use the namespace or key_prefix option",
            ));
        }
        let login = url.login()?;
        if login.user().is_some() != login.has_password() && !login.has_callback() {
            return Err(incomplete_login());
        }
        Ok(Self {
            endpoints: endpoints
                .iter()
                .map(|at| format!("{}:{}", at.host(), at.port().unwrap_or(DEFAULT_PORT)))
                .collect(),
            login,
            tls,
            key_prefix: url.option(KEY_PREFIX)?.unwrap_or_default(),
        })
    }
}

pub(crate) fn incomplete_login() -> Error {
    Error::invalid(
        "an etcd login needs a user and a password, as in etcd://user:password@host or \
         etcd://user@host?password_file=PATH",
    )
}
