//! The one error type.

use std::error::Error as _;
use std::sync::Arc;
use std::{fmt, io};

/// A result whose error is distlock's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The same fault gives the same kind on every store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The lock was still busy when the wait ended.
    TimedOut,
    /// The lock is no longer held.
    Lost,
    /// The store did not answer or cannot serve now, or the client is overloaded. A later try may work.
    Unavailable,
    /// The store refused the credentials, or they lack a right.
    Denied,
    /// A name, option or URL is wrong.
    Invalid,
    /// The store, or this build, cannot do what was asked.
    Unsupported,
}

impl ErrorKind {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::TimedOut => "timed out",
            Self::Lost => "lost",
            Self::Unavailable => "store unavailable",
            Self::Denied => "access denied",
            Self::Invalid => "invalid",
            Self::Unsupported => "unsupported",
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A failure: its [kind](Error::kind), the lock it concerns, and the driver's error as its source.
///
/// `{}` prints what went wrong, and the remedy if there is one. `{:#}` adds the sources.
///
/// # Act on the kind
///
/// ```
/// # use distlock_core::{Client, ErrorKind, MemoryStore};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let locks = Client::new(MemoryStore::new())?;
/// let error = locks.lock("").acquire().await.unwrap_err();
/// match error.kind() {
///     ErrorKind::TimedOut | ErrorKind::Unavailable => println!("try again later"),
///     _ => println!("giving up: {error:#}"),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    name: Option<String>,
    server: Option<String>,
    unsent: bool,
    server_full: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind. The message must hold no password.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            name: None,
            server: None,
            unsent: false,
            server_full: false,
            source: None,
        }))
    }

    /// An [`ErrorKind::Unavailable`] error, the only kind that the client retries.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// The [`ErrorKind::Unavailable`] error for a store that has stayed silent.
    pub fn no_answer() -> Self {
        Self::unavailable("no answer came in time")
    }

    /// An [`ErrorKind::Denied`] error.
    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    /// An [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::Unsupported`] error.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An [`ErrorKind::Unavailable`] error that says in plain words how a connection failed.
    ///
    /// With the feature `rustls`, a certificate that either side refused is [`ErrorKind::Denied`].
    pub fn network(cause: &io::Error) -> Self {
        use io::ErrorKind::*;
        #[cfg(feature = "rustls")]
        if let Some(cause) = cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            return Self::tls(cause);
        }
        Self::unavailable(match cause.kind() {
            ConnectionRefused => "nothing listens there; check the port, and that the server runs",
            ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof | NotConnected => {
                "the connection was closed"
            }
            HostUnreachable | NetworkUnreachable | NetworkDown => "there is no route to it",
            TimedOut => return Self::no_answer(),
            NotFound => "its socket does not exist",
            PermissionDenied => "this process may not connect to it",
            // The standard library gives a failed lookup no kind.
            _ if cause.to_string().contains("lookup address") => "its name cannot be resolved",
            _ => "the connection failed",
        })
    }

    #[cfg(feature = "rustls")]
    fn tls(cause: &rustls::Error) -> Self {
        use rustls::CertificateError::*;
        use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
        match cause {
            InvalidCertificate(UnknownIssuer | BadSignature) => Self::denied(
                "no trusted authority signed its certificate; give the authority's file in tls_ca=",
            ),
            InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => Self::denied(
                "its certificate is for another name; give that name in tls_server_name=",
            ),
            InvalidCertificate(_) => {
                Self::denied("its certificate cannot be verified; check its dates, and tls_ca=")
            }
            AlertReceived(_) => {
                Self::denied("it refused the TLS handshake; check tls_cert= and tls_key=")
            }
            InvalidMessage(_) => Self::unavailable(
                "it did not answer with TLS; check the port, or use the URL's scheme without TLS",
            ),
            _ => Self::unavailable("the TLS connection failed"),
        }
    }

    /// Of the errors of two servers, the one to report. An outage says less than a refusal does, or
    /// a server that is full.
    #[must_use]
    pub fn or_more_specific(self, later: Self) -> Self {
        match self.kind() {
            ErrorKind::Unavailable if !self.is_server_full() => later,
            _ => self,
        }
    }

    /// Records the error that caused this one. The message should not repeat it.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    /// Pass `true` if nothing of the call can have reached the store, as when no connection could be
    /// made. By default, the client assumes that it may have.
    ///
    /// An unsent acquire needs no release. If the retry of an unsent release finds the claim gone,
    /// the first try cannot have removed it, so the lock was lost.
    #[must_use]
    pub fn with_unsent(mut self, unsent: bool) -> Self {
        self.0.unsent = unsent;
        self
    }

    /// Records what was reached, such as `Redis at cache:6379`, unless the error says so already.
    #[must_use]
    pub fn with_server(mut self, server: impl Into<String>) -> Self {
        self.0.server.get_or_insert_with(|| server.into());
        self
    }

    /// Records that the server runs, but has no room for another connection.
    #[must_use]
    pub fn with_server_full(mut self) -> Self {
        self.0.server_full = true;
        self
    }

    /// Whether the server runs, but had no room for another connection. There is room again as
    /// other clients finish, so a caller that would wait for a busy lock can wait for this too.
    pub fn is_server_full(&self) -> bool {
        self.0.server_full
    }

    /// Whether nothing of the call can have reached the store: see [`with_unsent`](Self::with_unsent).
    pub fn is_unsent(&self) -> bool {
        self.0.unsent
    }

    /// Records the lock concerned. The client does so for the errors of a store's requests.
    #[must_use]
    pub fn about(mut self, name: &str) -> Self {
        self.0.name = Some(name.to_owned());
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The lock concerned, if the error is about one.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            write!(f, "lock {name:?}: ")?;
        }
        write!(f, "{}: ", self.kind)?;
        if let Some(server) = &self.server {
            write!(f, "{server}: ")?;
        }
        let mut text = self.message.clone();
        let sources = std::iter::successors(self.source(), |&source| source.source());
        for source in sources.take_while(|_| f.alternate()) {
            let source = source.to_string();
            // Drivers often repeat their source in their own message.
            if !text.contains(&source) {
                text = format!("{text}: {source}");
            }
        }
        f.write_str(&text)
    }
}

impl std::error::Error for Details {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // Past the `Arc`, so that callers can downcast to the driver's type.
        self.source.as_deref().map(|source| source as _)
    }
}

/// Why [`Lock::run`](crate::Lock::run) has no value to give.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// The work never started.
    #[error(transparent)]
    NotAcquired(Error),
    /// The lock was lost, and the work was dropped at an `.await`.
    #[error(transparent)]
    Interrupted(Error),
}

impl RunError {
    /// The kind of the error inside.
    pub fn kind(&self) -> ErrorKind {
        let (Self::NotAcquired(error) | Self::Interrupted(error)) = self;
        error.kind()
    }
}

impl From<RunError> for Error {
    fn from(error: RunError) -> Self {
        let (RunError::NotAcquired(error) | RunError::Interrupted(error)) = error;
        error
    }
}

/// Why [`Lock::run_checked`](crate::Lock::run_checked) cannot vouch for its work.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CheckedRunError<T> {
    /// The work never started.
    #[error(transparent)]
    NotAcquired(Error),
    /// The lock was lost, and the work was dropped at an `.await`.
    #[error(transparent)]
    Interrupted(Error),
    /// The work finished, but the lock was lost before its release, so another holder may have
    /// worked at the same time.
    #[error("{error}")]
    Lost {
        /// What the work returned.
        value: T,
        /// How the lock was lost.
        error: Error,
    },
}

impl<T> CheckedRunError<T> {
    /// The kind of the error inside.
    pub fn kind(&self) -> ErrorKind {
        let (Self::NotAcquired(error) | Self::Interrupted(error) | Self::Lost { error, .. }) = self;
        error.kind()
    }
}

/// Leaves the value out, so that this is an error whatever the work returns.
impl<T> fmt::Debug for CheckedRunError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAcquired(error) => f.debug_tuple("NotAcquired").field(error).finish(),
            Self::Interrupted(error) => f.debug_tuple("Interrupted").field(error).finish(),
            Self::Lost { error, .. } => f
                .debug_struct("Lost")
                .field("error", error)
                .finish_non_exhaustive(),
        }
    }
}

impl<T> From<RunError> for CheckedRunError<T> {
    fn from(error: RunError) -> Self {
        match error {
            RunError::NotAcquired(error) => Self::NotAcquired(error),
            RunError::Interrupted(error) => Self::Interrupted(error),
        }
    }
}

impl<T> From<CheckedRunError<T>> for Error {
    fn from(error: CheckedRunError<T>) -> Self {
        use CheckedRunError::{Interrupted, Lost, NotAcquired};
        let (NotAcquired(error) | Interrupted(error) | Lost { error, .. }) = error;
        error
    }
}
