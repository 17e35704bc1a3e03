//! Lock names, and the rule for all text that users put in a store.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::{Error, Result};

/// A lock's name: non-empty UTF-8 of at most 512 bytes, without control characters.
///
/// Names that differ in any byte are different locks.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// The longest name, in bytes.
    pub const MAX_BYTES: usize = 512;

    /// Checks a name.
    pub fn new(text: &str) -> Result<Self> {
        check_text("name", text, Self::MAX_BYTES)?;
        Ok(Self(text.into()))
    }

    /// The name as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Control characters are refused so that backends can use them as separators.
pub(crate) fn check_text(what: &str, text: &str, max_bytes: usize) -> Result<()> {
    let problem = if text.is_empty() {
        format!("a {what} cannot be empty")
    } else if text.len() > max_bytes {
        format!(
            "a {what} can have at most {max_bytes} bytes, and this one has {}",
            text.len()
        )
    } else if text.contains(char::is_control) {
        format!("a {what} cannot hold control characters, as {text:?} does")
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem))
}
