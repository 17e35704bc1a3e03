//! `mysql://` and `mariadb://` URLs, and their options.

use std::num::NonZeroU32;

use distlock_core::backend::StoreUrl;
use distlock_core::{Error, Result};
use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use url::Url;

const DEFAULT_POOL_SIZE: NonZeroU32 = NonZeroU32::new(10).unwrap();

const OURS: &[&str] = &["pool_size", "ssl-verify"];
const TLS_FILES: &[&str] = &[
    "ssl-ca", "ssl-cert", "ssl-key", "sslca", "sslcert", "sslkey",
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

/// The driver's options, and the size of the pool.
pub(crate) fn from_url(url: &StoreUrl) -> Result<(MySqlConnectOptions, NonZeroU32)> {
    if !matches!(url.scheme(), "mysql" | "mariadb") {
        return Err(Error::invalid(format!(
            "MySQL's schemes are mysql:// and mariadb://, not {}://",
            url.scheme()
        )));
    }
    url.allow_options(&[OURS, TLS_FILES, DRIVERS].concat())?;
    let [server] = &url.endpoints()?[..] else {
        return Err(Error::invalid(
            "a MySQL URL names one server: the one that takes writes",
        ));
    };
    let mut drivers = Url::parse(server.expose_url())
        .map_err(|why| Error::invalid(format!("bad address in the URL: {why}")))?;
    (drivers.query_pairs_mut()).extend_pairs(url.options().filter(|(key, _)| !OURS.contains(key)));
    let options = MySqlConnectOptions::from_url(&drivers)
        .map_err(|why| Error::invalid("the driver refuses the URL").with_source(why))?;

    let ssl_mode = ssl_mode(url, options.get_ssl_mode())?;
    let pool_size = url.option("pool_size")?.unwrap_or(DEFAULT_POOL_SIZE);
    Ok((options.ssl_mode(ssl_mode), pool_size))
}

/// Whoever asks for TLS gets it, and a verified server unless they say otherwise. The driver alone
/// would accept plain text or any certificate in these modes, even when it is given a CA.
fn ssl_mode(url: &StoreUrl, given: MySqlSslMode) -> Result<MySqlSslMode> {
    let mut has_files = false;
    for (key, path) in url.options().filter(|(key, _)| TLS_FILES.contains(key)) {
        has_files = true;
        std::fs::File::open(path).map_err(|why| {
            Error::invalid(format!("cannot read the file that {key} names")).with_source(why)
        })?;
    }
    let verify = url.option::<bool>("ssl-verify")?;
    Ok(match (given, verify) {
        (MySqlSslMode::Disabled, Some(true))
        | (MySqlSslMode::VerifyCa | MySqlSslMode::VerifyIdentity, Some(false)) => {
            return Err(Error::invalid("ssl-verify contradicts ssl-mode"));
        }
        (MySqlSslMode::Preferred, Some(false)) => MySqlSslMode::Required,
        (MySqlSslMode::Preferred, None) if has_files => MySqlSslMode::VerifyIdentity,
        (MySqlSslMode::Preferred, Some(true)) | (MySqlSslMode::Required, None | Some(true)) => {
            MySqlSslMode::VerifyIdentity
        }
        _ => given,
    })
}
