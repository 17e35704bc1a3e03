//! The URL options for TLS, and the certificate files that they name.

use std::fmt;
use std::path::PathBuf;

use super::StoreUrl;
use super::secret_file::SecretFile;
use crate::{Error, Result};

const CA: &str = "tls_ca";
const CERT: &str = "tls_cert";
const KEY: &str = "tls_key";
const SERVER_NAME: &str = "tls_server_name";

/// What a URL says about TLS. Call [`read`](Self::read) at each dial, so that renewed certificates
/// are used.
#[derive(Clone, Debug)]
pub struct TlsOptions {
    ca: Option<SecretFile>,
    cert_and_key: Option<(SecretFile, SecretFile)>,
    server_name: Option<String>,
}

/// The text of the certificate files, as PEM. `Debug` shows none of it.
#[non_exhaustive]
pub struct Certificates {
    /// The authorities to trust, in place of the system's.
    pub ca: Option<String>,
    /// The client's certificate and its private key.
    pub cert_and_key: Option<(String, String)>,
}

impl TlsOptions {
    /// The options that it reads, for [`StoreUrl::allow_options`].
    pub const NAMES: &[&str] = &[CA, CERT, KEY, SERVER_NAME];

    /// Fails if a file cannot be read now.
    pub fn from_url(url: &StoreUrl) -> Result<Self> {
        Self::with_file_options(url, [CA, CERT, KEY])
    }

    /// Like [`from_url`](Self::from_url), for a store whose own names for the options stand in for
    /// `tls_ca`, `tls_cert` and `tls_key`.
    pub fn with_file_options(url: &StoreUrl, names: [&'static str; 3]) -> Result<Self> {
        let [ca_option, cert_option, key_option] = names;
        let file = |option| {
            let path = url.option::<PathBuf>(option)?;
            path.map(|path| SecretFile::new(option, &path)).transpose()
        };
        let (cert, key) = (file(cert_option)?, file(key_option)?);
        if cert.is_some() != key.is_some() {
            return Err(Error::invalid(format!(
                "{cert_option} and {key_option} go together"
            )));
        }
        let options = Self {
            ca: file(ca_option)?,
            cert_and_key: cert.zip(key),
            server_name: url.option(SERVER_NAME)?,
        };
        if let Some(name) = &options.server_name {
            url::Host::parse(name).map_err(|why| {
                Error::invalid(format!(
                    "{SERVER_NAME} is a host's name, with no port: {why}"
                ))
            })?;
        }
        options.read_files().map_err(Error::invalid)?;
        Ok(options)
    }

    /// The name to expect in every server's certificate, in place of the host that is dialled. An
    /// IPv6 address has no brackets, as in a certificate.
    pub fn server_name(&self) -> Option<&str> {
        (self.server_name.as_deref()).map(|name| name.trim_matches(['[', ']']))
    }

    /// Reads the files. A failure is [`Unavailable`](crate::ErrorKind::Unavailable), so that the
    /// client tries again: they may be in the middle of being replaced.
    pub fn read(&self) -> Result<Certificates> {
        self.read_files().map_err(Error::unavailable)
    }

    fn read_files(&self) -> Result<Certificates, String> {
        Ok(Certificates {
            ca: self.ca.as_ref().map(read_pem).transpose()?,
            cert_and_key: match &self.cert_and_key {
                Some((cert, key)) => Some((read_pem(cert)?, read_pem(key)?)),
                None => None,
            },
        })
    }
}

/// Drivers would read a file that is not PEM as an empty list of certificates, with no error.
fn read_pem(file: &SecretFile) -> Result<String, String> {
    let text = file.read()?;
    match text.contains("-----BEGIN ") {
        true => Ok(text),
        false => Err(format!("{file} is not a PEM file")),
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificates").finish_non_exhaustive()
    }
}
