//! What a finished move leaves in both its stores.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use tokio::time::timeout;

use super::{DIAL_TIMEOUT, DistLock};
use crate::{Error, ErrorKind, Result};

const VERSION: &str = "1";

/// On a sharded store, one dead server must not keep clients from the locks on the others.
const SHARD_TIMEOUT: Duration = Duration::from_secs(1);

/// The record that a [move](crate::moving) has finished. A namespace has at most one in each store.
///
/// A store keeps its text, such as `1 old 3000`, and reads that back with `parse`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Marker {
    /// The locks have moved away from this store.
    MovedAway {
        /// What the new store's clients add to its tokens.
        token_base: i64,
    },
    /// The locks have moved to this store.
    MovedHere {
        /// What its clients add to its tokens.
        token_base: i64,
    },
}

impl Marker {
    /// What the new store's clients add to its tokens.
    pub fn token_base(self) -> i64 {
        let (Self::MovedAway { token_base } | Self::MovedHere { token_base }) = self;
        token_base
    }

    /// Fails if a client with this token base may not lock in the marked store alone.
    pub fn admit(self, given_base: i64) -> Result<()> {
        match self {
            Self::MovedAway { .. } => Err(Error::invalid(
                "these locks have moved to another store; use the URL that `distlock move finish` \
                 printed, or put this store to use again with `distlock move clear`",
            )),
            Self::MovedHere { token_base } if given_base < token_base => {
                Err(Error::invalid(format!(
                    "these locks have moved here from a store with higher tokens; put \
                 token_base={token_base} in the URL, or tokens would fall"
                )))
            }
            Self::MovedHere { .. } => Ok(()),
        }
    }
}

/// Fails if the store's marker does not [admit](Marker::admit) a client of this store alone.
///
/// `distlock::connect` calls this. Call it yourself on a store that you build from its driver's
/// settings. It passes if the store has no markers, or the login may not read them.
pub async fn check_marker(store: &dyn DistLock) -> Result<()> {
    let is_sharded = store.limits().sharded;
    let patience = match is_sharded {
        true => SHARD_TIMEOUT,
        false => DIAL_TIMEOUT,
    };
    match within(patience, store.marker()).await {
        Ok(Some(marker)) => marker.admit(store.token_base()),
        Ok(None) => Ok(()),
        Err(error) => match error.kind() {
            ErrorKind::Denied | ErrorKind::Unsupported => Ok(()),
            ErrorKind::Unavailable if is_sharded => Ok(()),
            _ => Err(error),
        },
    }
}

pub(crate) async fn within<T>(time: Duration, read: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Err(Error::no_answer());
    timeout(time, read).await.unwrap_or_else(silent)
}

pub(super) fn no_markers() -> Error {
    Error::unsupported("this store cannot take part in a move, since it keeps no marker")
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MovedAway { token_base } => write!(f, "{VERSION} old {token_base}"),
            Self::MovedHere { token_base } => write!(f, "{VERSION} new {token_base}"),
        }
    }
}

impl FromStr for Marker {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (head, base) = text.rsplit_once(' ').unwrap_or_default();
        match (head.split_once(' '), base.parse()) {
            (Some((VERSION, "old")), Ok(token_base @ 0..)) => Ok(Self::MovedAway { token_base }),
            (Some((VERSION, "new")), Ok(token_base @ 0..)) => Ok(Self::MovedHere { token_base }),
            _ => Err(Error::invalid(format!(
                "the marker of a move, {text:?}, is damaged or from a later release; upgrade \
                 distlock, or remove it with `distlock move clear`"
            ))),
        }
    }
}
