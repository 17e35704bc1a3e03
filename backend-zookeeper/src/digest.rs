//! Digest logins, across changes of the password.
//!
//! A server does not check a digest password. The user and the password together are an identity,
//! which a node's ACL may name. Nodes made before a change name only the old identity, so a
//! connection logs in with the earlier passwords too.

use distlock_core::backend::Credentials;
use distlock_core::{Error, Result};
use parking_lot::Mutex;

/// Each one adds an entry to the ACL of every new node.
const MAX_IDENTITIES: usize = 8;

/// `user:password`. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq)]
pub(crate) struct Identity(String);

impl Identity {
    /// `None` for a client without a login.
    pub(crate) fn new(credentials: &Credentials) -> Result<Option<Self>> {
        match (credentials.user(), credentials.expose_password()) {
            (Some(user), Some(password)) => Ok(Some(Self(format!("{user}:{password}")))),
            (None, None) => Ok(None),
            _ => Err(incomplete_login()),
        }
    }

    pub(crate) fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

pub(crate) fn incomplete_login() -> Error {
    Error::invalid("a digest login needs a user and a password")
}

/// The identities that a store has logged in with most recently, the latest first.
#[derive(Default)]
pub(crate) struct Identities(Mutex<Vec<Identity>>);

impl Identities {
    /// Adds the one for these credentials, and returns them all.
    pub(crate) fn update(&self, credentials: &Credentials) -> Result<Vec<Identity>> {
        let mut identities = self.0.lock();
        if let Some(latest) = Identity::new(credentials)? {
            identities.retain(|identity| *identity != latest);
            identities.insert(0, latest);
            identities.truncate(MAX_IDENTITIES);
        }
        Ok(identities.clone())
    }
}
