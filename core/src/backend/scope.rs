//! The two settings that every store has.

use crate::name::check_text;
use crate::{Error, Result};

/// The namespace and the token base: `namespace=` and `token_base=` in any URL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    namespace: Option<String>,
    token_base: i64,
}

impl Scope {
    /// The longest namespace, in bytes.
    pub const MAX_NAMESPACE_BYTES: usize = 128;

    /// Sets the namespace: non-empty text without control characters.
    pub fn with_namespace(mut self, namespace: &str) -> Result<Self> {
        check_text("namespace", namespace, Self::MAX_NAMESPACE_BYTES)?;
        self.namespace = Some(namespace.to_owned());
        Ok(self)
    }

    /// Sets the token base, which cannot be negative.
    pub fn with_token_base(mut self, token_base: i64) -> Result<Self> {
        if token_base < 0 {
            return Err(Error::invalid(format!(
                "token_base runs from 0 to {}, so it cannot be {token_base}",
                i64::MAX
            )));
        }
        self.token_base = token_base;
        Ok(self)
    }

    /// Keeps applications apart: no lock is shared between two namespaces, or with none.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// Added to every token, so that tokens keep rising after a move from another store.
    pub fn token_base(&self) -> i64 {
        self.token_base
    }
}
