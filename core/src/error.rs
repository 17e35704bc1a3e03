//! The one error type.

use std::fmt;
use std::sync::Arc;

use crate::Name;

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
    /// The store did not answer, or cannot serve now. A later try may work.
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
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    name: Option<Name>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind. The message must hold no password.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            name: None,
            source: None,
        }))
    }

    /// An [`ErrorKind::Unavailable`] error, the only kind that the client retries.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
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

    /// Records the error that caused this one.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    pub(crate) fn about(mut self, name: &Name) -> Self {
        self.0.name = Some(name.clone());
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
        write!(f, "{}: {}", self.kind, self.message)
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
