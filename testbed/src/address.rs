//! The parts of a deployment's URL.

use std::fmt;
use std::net::SocketAddr;

/// The account of the URLs we give out, where a set-up has accounts.
pub(crate) const USER: &str = "distlock";
/// The password of every account.
pub(crate) const PASSWORD: &str = "testbed-secret";

#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) scheme: &'static str,
    /// User and password.
    pub(crate) login: Option<(String, &'static str)>,
    pub(crate) endpoints: Vec<SocketAddr>,
    pub(crate) path: String,
    /// Each is `key=value`.
    pub(crate) options: Vec<String>,
}

impl Address {
    pub(crate) fn new(scheme: &'static str, endpoints: Vec<SocketAddr>) -> Self {
        Self {
            scheme,
            login: None,
            endpoints,
            path: String::new(),
            options: Vec::new(),
        }
    }

    pub(crate) fn with_user(mut self, user: &str) -> Self {
        self.login = Some((user.to_owned(), PASSWORD));
        self
    }

    pub(crate) fn with_path(mut self, path: &str) -> Self {
        self.path = path.to_owned();
        self
    }

    pub(crate) fn with_options(mut self, options: Vec<String>) -> Self {
        self.options.extend(options);
        self
    }

    pub(crate) fn hosts(&self) -> String {
        self.endpoints
            .iter()
            .map(SocketAddr::to_string)
            .collect::<Vec<_>>()
            .join(",")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, url: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(url, "{}://", self.scheme)?;
        if let Some((user, password)) = &self.login {
            write!(url, "{user}:{password}@")?;
        }
        write!(url, "{}{}", self.hosts(), self.path)?;
        if !self.options.is_empty() {
            write!(url, "?{}", self.options.join("&"))?;
        }
        Ok(())
    }
}
