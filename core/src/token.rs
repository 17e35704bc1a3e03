//! Fencing tokens.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A fencing token: greater than that of every earlier grant it conflicts with.
///
/// Send it with each write, and have the resource refuse a token lower than one it has seen. That
/// stops a holder that was paused past its lease. Only an exclusive lock's tokens fence writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(i64);

impl Token {
    /// The token with this value. Stores hand out positive values only.
    pub const fn new(value: i64) -> Self {
        Self(value)
    }

    /// The value, which fits a signed 64-bit column.
    pub const fn get(self) -> i64 {
        self.0
    }

    /// This token plus a store's token base. Fails if the sum does not fit.
    pub fn raised_by(self, base: i64) -> Result<Self> {
        self.0.checked_add(base).map(Self).ok_or_else(|| {
            Error::invalid(format!(
                "token_base={base} takes tokens past the limit of {}",
                i64::MAX
            ))
        })
    }
}

impl From<Token> for i64 {
    fn from(token: Token) -> Self {
        token.0
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self).map_err(|_| {
            Error::invalid(format!("{text:?} is not a token, which is a whole number"))
        })
    }
}
