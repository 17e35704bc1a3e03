//! The user and password for each new connection, wherever they come from.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::secret_file::SecretFile;
use crate::{Error, Result};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A user and a password, for one login. `Debug` shows neither.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    user: Option<String>,
    password: Option<String>,
}

impl Credentials {
    /// A password or a token, for the user that the URL names.
    pub fn new(password: impl Into<String>) -> Self {
        Self {
            user: None,
            password: Some(password.into()),
        }
    }

    /// Logs in as this user, in place of the URL's.
    #[must_use]
    pub fn with_user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// The user, if there is one.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The password, if there is one. Give it to the driver and to nothing else.
    pub fn expose_password(&self) -> Option<&str> {
        self.password.as_deref()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// The application's function that gives credentials.
#[derive(Clone)]
pub(super) struct Callback(Arc<AssertUnwindSafe<Box<CallbackFn>>>);

type CallbackFn = dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync;

impl Callback {
    pub(super) fn new<F, E>(callback: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let boxed = move || callback().map(|got| got.map_err(Into::into)).boxed();
        // Keeps `StoreUrl` unwind-safe. A panic in the callback leaves none of our state broken.
        Self(Arc::new(AssertUnwindSafe(Box::new(boxed))))
    }

    /// A panic's message is left out, because it may quote the token.
    async fn call(&self) -> Result<Credentials> {
        let calling = AssertUnwindSafe(async { (self.0.0)().await }).catch_unwind();
        (calling.await)
            .map_err(|_| Error::unavailable("the credentials callback panicked"))?
            .map_err(|why| Error::unavailable("the credentials callback failed").with_source(why))
    }
}

/// Where a store's credentials come from: the URL, a file, or the application's callback.
///
/// [`StoreUrl::login`](super::StoreUrl::login) makes one. The default has no user and no password.
#[derive(Clone, Default)]
pub struct Login {
    user: Option<String>,
    password: PasswordSource,
}

#[derive(Clone, Default)]
enum PasswordSource {
    #[default]
    None,
    Fixed(String),
    File(SecretFile),
    Callback(Callback),
}

impl Login {
    /// The URL option that names a file with the password in it.
    pub const PASSWORD_FILE: &str = "password_file";

    /// A login that never changes.
    pub fn fixed(user: Option<String>, password: Option<String>) -> Self {
        let password = password.map_or(PasswordSource::None, PasswordSource::Fixed);
        Self { user, password }
    }

    /// Reads the password from a file at each login. `option` is the URL option that named it.
    ///
    /// Fails if the file cannot be read now, or if the login has a password already.
    pub fn with_password_file(self, option: &'static str, path: &Path) -> Result<Self> {
        self.refuse_second_password(option)?;
        let file = SecretFile::new(option, path)?;
        read_password(&file).map_err(Error::invalid)?;
        let password = PasswordSource::File(file);
        Ok(Self { password, ..self })
    }

    pub(super) fn with_callback(self, callback: Callback) -> Result<Self> {
        self.refuse_second_password("a credentials callback")?;
        let password = PasswordSource::Callback(callback);
        Ok(Self { password, ..self })
    }

    fn refuse_second_password(&self, second: &str) -> Result<()> {
        let first = match &self.password {
            PasswordSource::None => return Ok(()),
            PasswordSource::File(file) => file.option(),
            _ => "the URL",
        };
        Err(Error::invalid(format!(
            "both {first} and {second} give the password; keep one of them"
        )))
    }

    /// The user that the URL names. A callback may give another.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// Whether a password is given, in any way.
    pub fn has_password(&self) -> bool {
        !matches!(self.password, PasswordSource::None)
    }

    /// Whether the credentials come from the application's callback, and so may name the user.
    pub fn has_callback(&self) -> bool {
        matches!(self.password, PasswordSource::Callback(_))
    }

    /// Reads the file or calls the callback, for one login.
    ///
    /// A failure is [`Unavailable`](crate::ErrorKind::Unavailable), so that the client tries again:
    /// a file may be half written, and a token service may be down.
    pub async fn credentials(&self) -> Result<Credentials> {
        let mut credentials = match &self.password {
            PasswordSource::None => Credentials::default(),
            PasswordSource::Fixed(password) => Credentials::new(password),
            PasswordSource::File(file) => {
                Credentials::new(read_password(file).map_err(Error::unavailable)?)
            }
            PasswordSource::Callback(callback) => callback.call().await?,
        };
        credentials.user = credentials.user.or_else(|| self.user.clone());
        Ok(credentials)
    }
}

/// Line ends and a byte order mark come from `echo` or an editor. Spaces may be the password's own.
fn read_password(file: &SecretFile) -> Result<String, String> {
    let text = file.read()?;
    match text.trim_matches(['\r', '\n']) {
        "" => Err(format!("{file} is empty")),
        lines if lines.contains(['\r', '\n']) => Err(format!(
            "{file} has several lines; it must hold the password alone"
        )),
        password => Ok(password.to_owned()),
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").finish_non_exhaustive()
    }
}
