//! What the stores on SQL servers share.

use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Certificates, Page, TlsOptions};
use crate::{Error, LockStatus, Name, Result};

/// How many names a page of [`list`](super::DistLock::list) reads.
pub const LOCKS_PER_PAGE: usize = 500;

/// Rows come with times relative to the server's clock, which is taken to show this.
pub const READ_AT: Duration = Duration::from_secs(1 << 32);

const COUNTERS: u16 = 4096;

/// Which of 4,096 counters gives a lock its tokens. Stored layouts depend on this.
pub fn token_counter(namespace: &str, name: &Name) -> u16 {
    let mut checksum = crc16::State::<crc16::XMODEM>::new();
    checksum.update(namespace.as_bytes());
    checksum.update(name.as_bytes());
    checksum.get() % COUNTERS
}

/// The moment that is this many microseconds after [`READ_AT`], or before it.
pub fn moment(micros: i64) -> Duration {
    match Duration::from_micros(micros.unsigned_abs()) {
        ago if micros < 0 => READ_AT.saturating_sub(ago),
        ahead => READ_AT + ahead,
    }
}

/// The items of an SQL list.
pub fn comma_separated(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(",")
}

/// A page of the names that a query for [`LOCKS_PER_PAGE`] found, without the locks that are free
/// or cannot be parsed.
pub async fn page<F: Future<Output = Result<Vec<Result<LockStatus>>>>>(
    stored_names: Vec<Vec<u8>>,
    describe: impl FnOnce(Vec<Name>) -> F,
) -> Result<Page> {
    let names = stored_names.iter().flat_map(|name| str::from_utf8(name));
    let names: Vec<_> = names.flat_map(Name::new).collect();
    let next = names
        .last()
        .filter(|_| stored_names.len() == LOCKS_PER_PAGE);
    let next = next.map(Name::to_string);
    let locks = describe(names).await?.into_iter().flatten();
    let held = locks.filter(|lock| !lock.is_free());
    Ok(Page::new(held.collect(), next))
}

/// Such a row may be a holder's, so it fails its lock, and no other.
pub fn unparsable_row(id: &str) -> Error {
    Error::invalid(format!(
        "the lock's row in distlock_claims with id {id:?} cannot be parsed; delete it"
    ))
}

/// Refuses tables that a newer client has made.
pub fn check_layout_version(found: i64, known: i64) -> Result<()> {
    if found <= known {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "the tables have layout version {found}, and this client knows only {known}: \
         upgrade distlock"
    )))
}

/// A driver's options, kept while the certificate files stay the same. With new options `sqlx` loads
/// all of the system's authorities again, and blocks the runtime as it does.
///
/// It has no `Debug`, because a driver's would show the password.
pub struct TlsCache<Options>(Mutex<Option<(Certificates, Options)>>);

impl<Options> Default for TlsCache<Options> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Options: Clone> TlsCache<Options> {
    /// Reads the files, and calls `apply` if they have changed.
    pub fn get(
        &self,
        tls: &TlsOptions,
        apply: impl FnOnce(&Certificates) -> Options,
    ) -> Result<Options> {
        let files = tls.read()?;
        let mut latest = self.0.lock();
        latest.take_if(|(known, _)| {
            (&known.ca, &known.cert_and_key) != (&files.ca, &files.cert_and_key)
        });
        let (_, options) = latest.get_or_insert_with(|| {
            let options = apply(&files);
            (files, options)
        });
        Ok(options.clone())
    }
}

/// A store's own spelling of the URL options that its TLS errors name.
#[derive(Clone, Copy, Debug)]
pub struct TlsSpelling {
    /// The options for the authority, the certificate and the key.
    pub files: [&'static str; 3],
    /// How to ask for plain text.
    pub plain_text: &'static str,
    /// How to encrypt without verifying.
    pub unverified: &'static str,
}

impl TlsSpelling {
    /// Explains a TLS failure of `sqlx`. It goes by the text, because the driver exports no type
    /// for these.
    pub fn explain(&self, cause: impl std::error::Error + Send + Sync + 'static) -> Error {
        let Self {
            files: [ca, cert, key],
            plain_text,
            unverified,
        } = self;
        let text = cause.to_string();
        let says = |words| text.contains(words);
        if says("Invalid certificate") {
            // The driver's words would quote the whole file, which may hold a key too.
            return Error::unavailable(format!("the certificate in {ca} cannot be parsed"));
        }
        if says("KeyMismatch") {
            // They may be in the middle of being replaced.
            return Error::unavailable(format!("{key} is not the key of {cert}"))
                .with_source(cause);
        }
        let message = if says("server does not support TLS") {
            format!(
                "the URL asks for TLS; turn it on in the server, or for plain text make \
                 {plain_text} the URL's only TLS option"
            )
        } else if says("not valid for name") || says("NotValidForName") {
            format!(
                "its certificate is for another name; give that name in tls_server_name=NAME, or \
                 encrypt without verifying with {unverified}"
            )
        } else if says("invalid peer certificate") {
            format!(
                "its certificate is not trusted; give its authority in {ca}=PATH, or encrypt \
                 without verifying with {unverified}"
            )
        } else if says("received fatal alert") {
            format!("it refused the TLS handshake; check {cert} and {key}")
        } else {
            "TLS failed".to_owned()
        };
        Error::denied(message).with_source(cause)
    }
}
