//! `mysql://` and `mariadb://` URLs, and their options.

use std::num::NonZeroU32;

use distlock_core::backend::{Login, StoreUrl, TlsOptions};
use distlock_core::{Error, Result};
use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use url::Url;

const DEFAULT_POOL_SIZE: NonZeroU32 = NonZeroU32::new(10).unwrap();

const OURS: &[&str] = &[
    "pool_size",
    "ssl-verify",
    "tls_server_name",
    Login::PASSWORD_FILE,
];
/// Each in the two spellings that the driver has.
const TLS_FILES: [[&str; 2]; 3] = [
    ["ssl-ca", "sslca"],
    ["ssl-cert", "sslcert"],
    ["ssl-key", "sslkey"],
];
/// With [`TLS_FILES`], all that the driver knows. It would ignore any other.
const DRIVERS: &[&str] = &[
    "ssl-mode",
    "sslmode",
    "tls-sni-servername",
    "socket",
    "charset",
    "collation",
    "timezone",
    "time-zone",
    "statement-cache-capacity",
];

/// It has no `Debug`, because the driver's would show the password.
#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) driver: MySqlConnectOptions,
    pub(crate) tls: Option<TlsOptions>,
    pub(crate) login: Login,
    pub(crate) pool_size: NonZeroU32,
}

impl Options {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        if !matches!(url.scheme(), "mysql" | "mariadb") {
            return Err(Error::invalid(format!(
                "MySQL's schemes are mysql:// and mariadb://, not {}://",
                url.scheme()
            )));
        }
        url.allow_options(&[OURS, TLS_FILES.as_flattened(), DRIVERS].concat())?;
        let [server] = &url.endpoints()?[..] else {
            return Err(Error::invalid(
                "a MySQL URL names one server: the one that takes writes",
            ));
        };
        let mut drivers_url = Url::parse(server.expose_url())
            .map_err(|why| Error::invalid(format!("bad address in the URL: {why}")))?;
        let drivers_options = url.options().filter(|(key, _)| DRIVERS.contains(key));
        drivers_url.query_pairs_mut().extend_pairs(drivers_options);
        let mut driver = MySqlConnectOptions::from_url(&drivers_url)
            .map_err(|why| Error::invalid("the driver refuses the URL").with_source(why))?;

        let has = |option: &str| url.options().any(|(key, _)| key == option);
        let files = TLS_FILES.map(|[usual, other]| if has(other) { other } else { usual });
        let tls = TlsOptions::with_file_options(url, files)?;
        if let Some(name) = tls.server_name() {
            if has("tls-sni-servername") {
                return Err(Error::invalid(
                    "tls_server_name and tls-sni-servername mean the same; keep one of them",
                ));
            }
            driver = driver.tls_sni_servername(name);
        }
        let implies_tls = files.into_iter().any(has) || tls.server_name().is_some();
        let ssl_mode = ssl_mode(
            driver.get_ssl_mode(),
            url.option("ssl-verify")?,
            implies_tls,
        )?;
        // `verify_ca` is not enough: it accepts any certificate that a public authority has issued.
        let is_verified = matches!(ssl_mode, MySqlSslMode::VerifyIdentity);
        Ok(Self {
            driver: driver
                .ssl_mode(ssl_mode)
                .enable_cleartext_plugin(is_verified),
            tls: Some(tls),
            login: url.login()?,
            pool_size: url.option("pool_size")?.unwrap_or(DEFAULT_POOL_SIZE),
        })
    }
}

/// Whoever asks for TLS gets it, and a verified server unless they say otherwise. The driver alone
/// would accept plain text or any certificate in these modes, even when it is given a CA.
fn ssl_mode(given: MySqlSslMode, verify: Option<bool>, implies_tls: bool) -> Result<MySqlSslMode> {
    use MySqlSslMode::*;
    Ok(match (given, verify) {
        (Disabled, Some(true)) | (VerifyCa | VerifyIdentity, Some(false)) => {
            return Err(Error::invalid("ssl-verify contradicts ssl-mode"));
        }
        (Preferred, Some(false)) => Required,
        (Preferred, None) if implies_tls => VerifyIdentity,
        (Preferred, Some(true)) | (Required, None | Some(true)) => VerifyIdentity,
        _ => given,
    })
}
